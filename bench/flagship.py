"""What can be measured of a GPU run without a GPU: the host's time, the kernels launched, and the memory estimate.

    python bench/flagship.py [host] [kernels] [memory] [--release=CHECKOUT]

At 32 channels and 8 positions, a rank's 8 sequences of config/ultron_moe.py are next to no arithmetic. What a step then
takes is what the host spends on launching it. Run it on a quiet machine.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from common import ROOT, measured, run, spread, table, worker

SHAPE = ["--dim=32", "--n_heads=4", "--n_kv_heads=2", "--expert_dim=16", "--seq_len=8"]
TEXT = ["--data=stdlib", "--tokenizer=bytes", "--max_tokens=300000", "--val_fraction=0.005", "--device=cpu"]
WARM, TIMED = 20, 50  # steps
DTYPES, ROUNDS = ["float32", "bfloat16"], 3
MEMORY = {  # each config is shrunk to what a CPU can run
    "transformer": ["--n_layers=6", "--seq_len=512", "--batch_size=6"],
    "ultron_small": ["--dim=384", "--n_heads=6", "--n_kv_heads=2", "--seq_len=256", "--batch_size=8"],
    "ultron_moe": ["--dim=384", "--n_heads=6", "--n_kv_heads=2", "--seq_len=192", "--batch_size=8", "--micro_batch=4"],
}


def metrics(checkout: Path, *flags: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = [f"--out_dir={scratch}/run", f"--data_dir={scratch}"]
        measured("train.py", *flags, *TEXT, *folders, "--log_interval=1", cwd=checkout)
        lines = map(json.loads, Path(scratch, "run/metrics.jsonl").read_text().splitlines())
        return [line for line in lines if "loss" in line]


def step_seconds(checkout: Path, dtype: str) -> float:
    flags = [*SHAPE, "--batch_size=8", "--compile=True", f"--dtype={dtype}", f"--max_steps={WARM + TIMED}"]
    ends = [line["train_seconds"] for line in metrics(checkout, "config/ultron_moe.py", *flags)]
    return statistics.median(end - start for start, end in itertools.pairwise(ends[WARM - 1 :]))


def host(checkouts: dict[str, Path]) -> None:
    """In float32 the experts run one by one, as on an A100. In bfloat16 they are one call, as on an H100."""
    times = defaultdict(list)
    for dtype, _, (name, checkout) in itertools.product(DTYPES, range(ROUNDS), checkouts.items()):
        times[name, dtype].append(1000 * step_seconds(checkout, dtype))
    rows = [[name, *(spread(times[name, dtype], ".0f") for dtype in DTYPES)] for name in checkouts]
    table(["ms a step", *DTYPES], rows)


def kernels(checkouts: dict[str, Path]) -> None:
    flags = [*SHAPE, *TEXT, "--micro_batch=8", "--compile=True", "--dtype=bfloat16", f"--max_steps={WARM + TIMED}"]
    rows = []
    for name, checkout in checkouts.items():
        with tempfile.TemporaryDirectory() as scratch:
            folders = [f"--out_dir={scratch}/run", f"--data_dir={scratch}"]
            config = checkout / "config/ultron_moe.py"
            mean = worker("launches", checkout, WARM, config, *flags, *folders, checkout=checkout)
        rows.append([name, f"{mean['kernels']:,.0f}", f"{mean['fused']:,.0f}", f"{mean['loops']:.1f}"])
    table(["the slowest of 8 ranks", "kernels in an update", "of which fused", "loops"], rows)


def memory() -> None:
    rows = []
    for name, flags in MEMORY.items():
        flags = [f"config/{name}.py", *flags, "--max_steps=4", "--warmup_steps=0", "--compile=False"]
        with tempfile.TemporaryDirectory() as scratch:
            plan = json.loads(run("train.py", *flags, *TEXT, f"--data_dir={scratch}", "--dry_run").splitlines()[-1])
        peak = metrics(ROOT, *flags)[-1]["peak_memory_gb"]
        rows.append([name, f"{plan['memory_gb']:.2f}", f"{peak:.2f}", f"{plan['memory_gb'] / peak - 1:+.0%}"])
    table(["config", "estimate, GB", "measured peak", "error"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lines", nargs="*", default=["host", "kernels", "memory"])
    parser.add_argument("--release", default="")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does for each rank
    checkouts = {"looplab": ROOT} | ({"the release": Path(options.release).resolve()} if options.release else {})
    for line in (host, kernels):
        if line.__name__ in options.lines:
            line(checkouts)
    if "memory" in options.lines:
        memory()


if __name__ == "__main__":
    main()
