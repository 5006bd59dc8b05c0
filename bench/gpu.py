"""The full-size pretraining configs on one GPU, on random tokens: tokens/s, MFU and memory. Downloads nothing.

    python bench/gpu.py [config names...] [--key=value for train.py...]

A config that you name is timed with 8 sequences an update, and with 64.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import table, train

from support.data.char_tokenizer import char_tokenizer
from support.run_files import read_metrics

VOCAB = 50_257  # GPT-2's size
RUNS = [("ultron_moe", 8), ("ultron_moe", 64), ("transformer", 64)]  # one of the flagship's 8 ranks has 8 sequences
WARM, TIMED = 10, 40  # steps


def random_shards(folder: Path) -> None:
    char_tokenizer("".join(map(chr, range(256, 255 + VOCAB)))).save(folder / "tokenizer")
    listed, rng = {}, np.random.default_rng(0)
    for split, count in (("train", 8_000_000), ("val", 10_000)):
        rng.integers(VOCAB, size=count, dtype=np.uint16).tofile(folder / f"{split}_000000.bin")
        listed[split] = [{"file": f"{split}_000000.bin", "tokens": count, "sha256": ""}]
    (folder / "meta.json").write_text(json.dumps({"format": 1, "dtype": "uint16", "shards": listed}))


def measure(config: str, batch_size: int, data: Path, flags: list[str]) -> list[object]:
    """The steps after the warm-up, taken together, since their depths differ."""
    run = data.with_name(f"{config}_{batch_size}")
    settings = ["--tokenizer=none", "--device=cuda", "--compile=True", f"--batch_size={batch_size}"]
    settings += [f"--max_steps={WARM + TIMED}", f"--log_interval={WARM}"]
    train(run, f"config/{config}.py", f"--data={data}", *settings, *flags)
    _, warm, *_, last = (line for line in read_metrics(run) if "loss" in line)  # the first line is step 1's
    tokens, flops, seconds = (last[key] - warm[key] for key in ("tokens", "flops", "train_seconds"))
    mfu = f"{flops / seconds * last['mfu'] / last['flops_per_second']:.1%}" if "mfu" in last else "unknown peak"
    compiling = max(0, warm["train_seconds"] - warm["flops"] * seconds / flops)
    return [
        f"`{config}`",
        batch_size,
        f"{tokens / seconds:,.0f}",
        mfu,
        f"{last['peak_memory_gb']:.1f}",
        f"{compiling:.0f}",
    ]


def main() -> None:
    flags = [word for word in sys.argv[1:] if word.startswith("--")]
    names = [word for word in sys.argv[1:] if word not in flags]
    runs = [(name, size) for name in names for size in (8, 64)] or RUNS
    with tempfile.TemporaryDirectory() as scratch:
        random_shards(data := Path(scratch) / "data")
        rows = [measure(config, batch_size, data, flags) for config, batch_size in runs]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{device}, torch {torch.__version__}; steps {WARM + 1} to {WARM + TIMED}", *flags, end="\n\n")
    table(["config", "sequences an update", "tokens/s", "MFU", "peak GB", "compiling, s"], rows)


if __name__ == "__main__":
    main()
