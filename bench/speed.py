"""Us and a peer in turn, in fresh processes. Run it on a quiet machine.

    python bench/speed.py --data=FOLDER --nanogpt=CHECKOUT --parcae=CHECKOUT --release=CHECKOUT [LINE...]

FOLDER has the files that docs/development.md lists. Parcae needs `pip install einops`. --release is an earlier looplab.
A side whose checkout is not given is left out.
--dtype is ours alone: the peers run in float32, as they do on a CPU by default.
Times are of training only, with compilation and without start-up, evaluation or saving.

Tried, and none gains 5% of an uncompiled looped step on a CPU:
- joined matmuls for queries, keys and values, or for the SwiGLU; or its activation fused into them;
- one matmul for a shared weight's gradient over all the loops; or that gradient without its transposed copy;
- attention in pieces, or as batched matmuls;
- logits in pieces that fit the cache, a reused buffer for them, or huge pages.
"""

import argparse
import json
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import ROOT, measured, run, spread, table, worker

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP = ["--batch_size=16", "--micro_batch=16", "--seq_len=256", "--dim=256", "--n_heads=4", "--max_steps=6"]
LOOPED = [*STEP, "--arch=ultron", "--tokenizer=bytes", "--recurrent_layers=2", "--intermediate_dim=684"]
LOOPED += ["--backprop_loops=4", "--act_threshold=0"]
NANOGPT_SHAPE = ["--block_size=256", "--n_layer=4", "--n_head=4", "--n_embd=256"]
NOVELS_TRIES = [(4, 660, 1e-3), (4, 660, 2e-3), (2, 1150, 1e-3)]  # nanoGPT's batch, steps in ten minutes, and lr
RACES = ["shakespeare", "novels"]  # lines that compare the seconds to a loss; the others compare tokens/s
Figures = dict[str, float]  # `seconds`, `gb`, and perhaps `tokens`, `flops` and `val_loss`
Side = Callable[[int], Figures]  # of a seed


def rate(peak: float) -> list[str]:
    return [f"--learning_rate={peak}", f"--min_lr={peak / 10}"]


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.data, self.scratch = options, Path(options.data).resolve(), scratch

    def with_release(self, side: Callable[..., Figures]) -> dict[str, Side]:
        """`side` takes the checkout to run, and the seed."""
        release = {"the release": partial(side, Path(self.options.release).resolve())} if self.options.release else {}
        return {"looplab": partial(side, ROOT)} | release

    def ours(self, flags: list[str], root: Path, seed: int, script: str = "train.py", skip: int = 0) -> Figures:
        """A real run, counted from the end of step `skip`."""
        out = self.scratch / "run"
        common = [f"--out_dir={out}", f"--data_dir={self.scratch}", f"--dtype={self.options.dtype}"]
        shutil.rmtree(out, ignore_errors=True)
        _, gb = measured(
            script, *flags, *common, "--device=cpu", f"--seed={seed}", *self.options.flags.split(), cwd=root
        )
        summary = json.loads((out / "summary.json").read_text())
        first = json.loads((out / "metrics.jsonl").read_text().partition("\n")[0])
        seconds, tokens, flops = (summary[key] - skip * first[key] for key in ("train_seconds", "tokens", "flops"))
        return {"seconds": seconds, "tokens": tokens, "flops": flops, "val_loss": summary["val_loss"], "gb": gb}

    def nanogpt(self, shards: Path, steps: int, flags: list[str], seed: int, score: bool = True) -> Figures:
        """Its own train.py, whose seed is fixed, with its evaluations left out of the time."""
        out, checkout = self.scratch / "nanogpt", Path(self.options.nanogpt).resolve()
        common = [f"--dataset={shards}", f"--out_dir={out}", "--device=cpu", "--compile=False", "--log_interval=1"]
        common += [f"--{key}={steps + 1}" for key in ("max_iters", "lr_decay_iters", "eval_interval")]
        common += ["--eval_iters=1", "--always_save_checkpoint=True", "--gradient_accumulation_steps=1"]
        said, gb = measured("train.py", *flags, *common, cwd=checkout)
        seconds = sum(map(float, re.findall(r"time ([\d.]+)ms", said)[1:-1])) / 1000
        tokens = steps * int(re.findall(r"tokens per iteration will be: ([\d,]+)", said)[0].replace(",", ""))
        scores = worker("nanogpt_loss", checkout, out, shards) if score else {}
        return scores | {"seconds": seconds, "tokens": tokens, "gb": gb}

    def shards_for_nanogpt(self, data: Path, *flags: str) -> Path:
        folder = self.scratch / "shards"
        run("prepare_data.py", f"--data={data}", f"--out_dir={folder}", *flags)
        for split in ("train", "val"):
            shutil.copy(folder / f"{split}_000000.bin", folder / f"{split}.bin")
        return folder

    def shakespeare(self) -> dict[str, Side]:
        text = self.data / "tinyshakespeare.txt"
        shards = self.shards_for_nanogpt(text, "--tokenizer=char")
        worker("write_vocab_size", shards)
        recipe = ["config/train_shakespeare_char.py", "--block_size=64", "--batch_size=12", "--n_layer=4"]
        recipe += ["--n_head=4", "--n_embd=128", "--dropout=0.0"]
        return {
            **self.with_release(partial(self.ours, ["config/shakespeare_cpu.py", f"--data={text}"])),
            "nanoGPT, its README's recipe": partial(self.nanogpt, shards, 2000, recipe),
            "nanoGPT, tuned": partial(self.nanogpt, shards, 1280, [*recipe, *rate(4.5e-3)]),
        }

    def novels(self) -> dict[str, Side]:
        """Both sides have 4 layers x 256. nanoGPT has no seed to vary, so each round tries another setting."""
        shards = self.shards_for_nanogpt(self.data / "novels", "--val_fraction=0.01")

        def theirs(n: int) -> Figures:
            batch, steps, peak = NOVELS_TRIES[n % len(NOVELS_TRIES)]
            flags = [*NANOGPT_SHAPE, f"--batch_size={batch}", f"--warmup_iters={steps // 10}", *rate(peak)]
            return self.nanogpt(shards, steps, flags, n)

        return self.with_release(partial(self.ours, ["bench/novels.py", f"--data={shards}"])) | {"nanoGPT": theirs}

    def step(self) -> dict[str, Side]:
        shards = self.shards_for_nanogpt(self.data / "tinyshakespeare.txt", "--val_fraction=0.005")
        return {
            **self.with_release(partial(self.ours, [*STEP, "--n_layers=4", f"--data={shards}"], skip=1)),
            "nanoGPT": partial(self.nanogpt, shards, 5, [*NANOGPT_SHAPE, "--batch_size=16"], score=False),
        }

    def looped(self) -> dict[str, Side]:
        flags = [*LOOPED, f"--data={self.data / 'tinyshakespeare.txt'}", "--val_fraction=0.001"]
        return {
            **self.with_release(partial(self.ours, flags, skip=1)),
            "Parcae": partial(worker, "parcae", self.options.parcae),
            "looplab, depth_per=update": partial(self.ours, [*flags, "--depth_per=update"], ROOT, skip=1),
            "looplab with 8 + 1 experts": partial(self.ours, [*flags, "--n_experts=8"], ROOT, skip=1),
        }

    def lora(self) -> dict[str, Side]:
        lines = (self.data / "sft/dolly_hhrlhf_train_small.jsonl").read_text("utf-8").split("\n")
        (rows := self.scratch / "rows.jsonl").write_text("\n".join(lines[:32]), "utf-8")
        (val := self.scratch / "val.jsonl").write_text(lines[32], "utf-8")
        flags = ["config/sft_smollm.py", f"--data={rows}", f"--val_data={val}", "--test_fraction=0", "--batch_size=4"]
        return {
            **self.with_release(partial(self.ours, flags, script="sft_lora.py")),
            "TRL": partial(worker, "trl", SMOLLM, rows, self.scratch / "trl", self.options.trl),
        }

    def decoding(self) -> dict[str, Side]:
        return {
            **self.with_release(partial(worker, "our_decoding", SMOLLM, self.options.dtype)),
            "transformers": partial(worker, "their_decoding", SMOLLM),
        }

    def batch(self) -> dict[str, Side]:
        text = self.data / "wikitext-2/test.txt"
        return {
            "looplab": partial(worker, "our_batch", SMOLLM, text, 32),
            "looplab, one at a time": partial(worker, "our_batch", SMOLLM, text, 1),
            "transformers": partial(worker, "their_batch", SMOLLM, text),
        }

    def halting(self) -> dict[str, Side]:
        """An Ultron of 643k parameters at 8 loops, untrained, so that every token takes them all."""
        halting = self.with_release(partial(worker, "looped_decoding", 0.99))
        return {"no halting": partial(worker, "looped_decoding", 0, ROOT)} | halting

    def sides(self, line: str) -> dict[str, Side]:
        absent = tuple(peer for peer in ("nanoGPT", "Parcae") if not getattr(self.options, peer.lower()))
        return {name: side for name, side in getattr(self, line)().items() if not name.startswith(absent)}


def report(sides: dict[str, Side], options: argparse.Namespace, race: bool) -> None:
    """Medians and ranges. "Our speed" is that of the first row over that of each."""
    results: dict[str, list[Figures]] = {name: [] for name in sides}
    peak = 0.0
    for seed in range(options.rounds):
        peak = max(peak, worker("matmul_peak", options.dtype)["flops"])  # a shared machine's varies
        for name, side in sides.items():
            results[name].append(side(seed))
            print(name, results[name][-1], file=sys.stderr, flush=True)
    print(f"{options.dtype} matmuls reached {peak / 1e9:.0f} GFLOP/s")
    rows, speeds = [], []
    for name, runs in results.items():
        figures = [r["seconds"] if race else r["tokens"] / r["seconds"] for r in runs]
        speeds.append(1 / statistics.median(figures) if race else statistics.median(figures))
        gb = statistics.median(r["gb"] for r in runs)
        share = f"{statistics.median(r['flops'] / r['seconds'] for r in runs) / peak:.0%}" if "flops" in runs[0] else ""
        loss = [spread([r["val_loss"] for r in runs], ".3f")] if race else []
        rows.append([name, spread(figures, ",.1f"), f"{speeds[0] / speeds[-1]:.2f}x", f"{gb:.2f}", share, *loss])
    columns = ["our speed", "GB", "of the peak"]
    table(["", "seconds", *columns, "val_loss"] if race else ["", "tokens/s", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lines", nargs="*", default=[*RACES, "step", "looped", "lora", "decoding", "batch", "halting"])
    parser.add_argument("--data", required=True)
    parser.add_argument("--nanogpt", default="")
    parser.add_argument("--parcae", default="")
    parser.add_argument("--release", default="")
    parser.add_argument("--trl", default="{}", help="JSON: settings of SFTConfig to try instead of the fastest known")
    parser.add_argument("--flags", default="", help="more options for our training runs, and the release's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    options = parser.parse_args()
    for line in options.lines:
        with tempfile.TemporaryDirectory() as scratch:
            print(line)
            report(Bench(options, Path(scratch)).sides(line), options, line in RACES)


if __name__ == "__main__":
    main()
