"""Trained on short problems and scored on long ones: config/think.py, its controls, halting, and the other tasks.

    python bench/think.py [controls] [halting] [s4] [addition] [pointers]

Runs go one to a core; set LOOPLAB_JOBS to change how many. LOOPLAB_SEEDS=3 gives each tuned control three seeds.
Finished runs are not repeated. They and the pictures are in runs/bench_think/.
"""

import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import ROOT, run, score, table, train

OUT = Path("runs/bench_think")
THINK = ROOT / "config/think.py"
RECIPE = runpy.run_path(str(THINK))
JOBS = int(os.environ.get("LOOPLAB_JOBS", os.cpu_count() or 1))
TUNING_SEED, SEEDS = 0, [100, 101, 102]  # nothing was tuned on the latter
CONTROL_SEEDS = int(os.environ.get("LOOPLAB_SEEDS", 1))  # how many of those each tuned control gets
LENGTHS = [8, 12, 16, 24, 72]
ATTENTION = {
    "window 2": ["--sliding_window=2"],
    "window 4": ["--sliding_window=4"],
    "rotary, no window": ["--sliding_window=0", "--rope_theta=10000"],
}
HALTING = ["--act_threshold=0.99", "--ponder_cost=0.001", "--depth_slack=4", "--n_loops=16", "--sliding_window=4"]
POINTERS = ["--difficulty=1..4", "--n_loops=6", "--seq_len=48", "--sliding_window=0", "--rope_theta=10000"]
OTHER_TASKS = {  # flags on top of config/think.py, and the difficulties to score
    "pointers": ([*POINTERS, "--muon_lr=0.02", "--schedule=wsd", "--max_steps=6000"], [2, 4, 6, 8]),
    "s4": (["--max_steps=7000"], [12, 24, 72]),
    "addition": (["--seq_len=40", "--max_steps=2500"], [12, 24, 72]),
}


def fit(name: str, *flags: str) -> dict[str, Any]:
    return train(OUT / name, THINK, *flags) | {"folder": OUT / name}


def solved(result: dict[str, Any], difficulties: list[int], depths: list[int]) -> dict[tuple[int, int], float]:
    grid = [f"--{key}={','.join(map(str, n))}" for key, n in (("difficulty", difficulties), ("n_loops", depths))]
    lines = score(result["folder"], *grid, "--micro_batch=64")
    return {(line["difficulty"], line["n_loops"]): line["exact_match"] for line in lines}


def tune(name: str, arm: list[str]) -> list[Any]:
    """The best kind of attention, and then both rates doubled or halved until each neighbour is worse."""

    def attempt(attention: str, octave: int, seed: int = TUNING_SEED) -> dict[str, Any]:
        rates = [f"--{key}={RECIPE[key] * 2**octave}" for key in ("lr", "muon_lr")]
        flags = ["--arch=transformer", *arm, *ATTENTION[attention], *rates, f"--seed={seed}"]
        return fit(f"{name}/{attention}, lr{octave:+d}-seed{seed}", *flags)

    tried = {(attention, 0): attempt(attention, 0) for attention in ATTENTION}
    while True:
        attention, best = min(tried, key=lambda setting: tried[setting]["val_loss"])
        untried = [octave for octave in (best - 1, best + 1) if (attention, octave) not in tried]
        if not untried:
            break
        tried[attention, untried[0]] = attempt(attention, untried[0])
    for setting, result in tried.items():
        print(name, setting, f"val_loss {result['val_loss']:.4f}", solved(result, [12, 24], [1]), flush=True)
    runs = [attempt(attention, best, seed) for seed in SEEDS[:CONTROL_SEEDS]]
    grids = [solved(result, LENGTHS, [1]) for result in runs]
    return row(f"{name} ({attention}, rates x{2**best})", runs[0], [[g[n, 1] for g in grids] for n in LENGTHS])


def row(name: str, result: dict[str, Any], by_length: list[list[float]]) -> list[Any]:
    cells = [", ".join(f"{share:.2f}" for share in by_seed) for by_seed in by_length]
    return [name, f"{result['params']:,}", f"{result['flops'] / 1e12:.2f}", *cells]


def controls(pool: ThreadPoolExecutor) -> None:
    looped = list(pool.map(lambda seed: fit(f"think-seed{seed}", f"--seed={seed}"), SEEDS))
    arms = {
        "14 untied layers": ["--n_layers=14"],
        "equal FLOPs": ["--n_layers=8", f"--max_flops={looped[0]['flops']}"],
        "equal parameters": ["--n_layers=4", "--dim=32", "--intermediate_dim=76"],
    }
    tuned = [pool.submit(tune, name, arm) for name, arm in arms.items()]
    grids = list(pool.map(lambda result: solved(result, LENGTHS, [12, 108]), looped))
    rows = [row(f"Ultron, {k} loops", looped[0], [[g[n, k] for g in grids] for n in LENGTHS]) for k in (108, 12)]
    table(["model", "parameters", "TFLOP", *map(str, LENGTHS)], rows + [future.result() for future in tuned])


def halting() -> None:
    result = fit("halting", *HALTING)
    print("halting", solved(result, [12, 24], [16, 36]))
    run("plot.py", result["folder"], "--panels=loops_taken", f"--out={OUT}/halting.png")


def other_task(name: str) -> None:
    flags, difficulties = OTHER_TASKS[name]
    result = fit(name, f"--data=task:{name}", *flags)
    depths = [n + max(n // 2, 2) for n in difficulties]
    grid = solved(result, difficulties, depths)
    print(f"{name}: {result['params']:,} parameters, {result['train_seconds']:.0f} s")
    table(["difficulty", *(f"{k} loops" for k in depths)], [[n, *(grid[n, k] for k in depths)] for n in difficulties])


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # these models are too small to gain from more
    wanted = sys.argv[1:] or ["controls", "halting", *OTHER_TASKS]
    others = [name for name in wanted if name != "controls"]
    with ThreadPoolExecutor(JOBS) as pool:
        if "controls" in wanted:
            controls(pool)
        list(pool.map(lambda name: halting() if name == "halting" else other_task(name), others))


if __name__ == "__main__":
    main()
