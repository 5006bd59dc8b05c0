"""The two Sudoku recipes on real puzzles, with their untied controls and ablations.

    python bench/sudoku.py DATA [generated] [17_clues] [controls] [attention]

Runs go one to a core; set LOOPLAB_JOBS to change how many. They are kept in runs/bench_sudoku/, and not repeated.
"""

import csv
import json
import os
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import Any

import torch
from common import ROOT, run, table

from model import ModelConfig
from support.attention import Mask, attend
from support.board_attention import on_board
from support.hardware import World

OUT = Path("runs/bench_sudoku")
GENERATED, HARD = ROOT / "config/sudoku.py", ROOT / "config/sudoku_17.py"
RECIPE = runpy.run_path(str(HARD))
JOBS = int(os.environ.get("LOOPLAB_JOBS", os.cpu_count() or 1))
SEEDS = [100, 101]  # the recipes were not tuned on these
DEPTHS = [8, 16, 32, 64, 128]
SHORT = RECIPE["max_steps"] // 8  # the steps of the runs that tune the controls, and of the ablations
ABLATIONS = {
    "Ultron": [],
    "with loop_loss=last": ["--loop_loss=last"],
    "with full attention and RoPE": ["--attend_to=", "--rope_theta=100"],
}
EQUAL_FLOPS = ["--arch=untied", "--n_layers=14"]  # a step costs as much as Ultron's
EQUAL_PARAMETERS = ["--arch=untied", "--n_layers=4", "--dim=48", "--intermediate_dim=95"]


def write_test_sets(puzzles: Path) -> None:
    """Puzzles that nothing was trained or tuned on: as they are, and with 13 more of their cells shown."""
    with puzzles.open(newline="") as file:
        rows = list(csv.DictReader(file))
    OUT.mkdir(parents=True, exist_ok=True)
    for clues in (17, 30):
        rng, lines = Random(0), []
        for row in rows:
            shown = rng.sample([i for i, cell in enumerate(row["question"]) if cell == "."], clues - 17)
            question = "".join(row["answer" if i in shown else "question"][i] for i in range(81))
            lines.append(json.dumps({"question": question, "answer": row["answer"]}) + "\n")
        (OUT / f"{clues}.jsonl").write_text("".join(lines))


def fit(name: str, *arguments: object) -> dict[str, Any]:
    run("bench/untied.py", "train", *arguments, f"--out_dir={OUT / name}")
    return json.loads((OUT / name / "summary.json").read_text()) | {"folder": OUT / name}


def solved(result: dict[str, Any], clues: int, depths: list[int]) -> list[float]:
    flags = [f"--model={result['folder']}", f"--data={OUT}/{clues}.jsonl", f"--n_loops={','.join(map(str, depths))}"]
    return [json.loads(line)["exact_match"] for line in run("bench/untied.py", "eval", *flags, "--json").splitlines()]


def size(result: dict[str, Any]) -> list[str]:
    return [f"{result['params']:,}", f"{result['flops'] / 1e12:.1f}", f"{result['train_seconds']:.0f}"]


def by_depth(pool: ThreadPoolExecutor, name: str, *arguments: object) -> None:
    def rows(seed: int) -> list[list[Any]]:
        result = fit(f"{name}-seed{seed}", *arguments, f"--seed={seed}")
        return [[name, seed, *size(result), clues, *solved(result, clues, DEPTHS)] for clues in (30, 17)]

    header = ["recipe", "seed", "parameters", "TFLOP", "seconds", "clues", *(f"{n} loops" for n in DEPTHS)]
    table(header, [row for each in pool.map(rows, SEEDS) for row in each])


def controls(pool: ThreadPoolExecutor, data: str) -> None:
    def train(name: str, *flags: str) -> dict[str, Any]:
        return fit(name, HARD, data, f"--seed={SEEDS[0]}", *flags)

    def row(name: str, result: dict[str, Any], depths: list[int]) -> list[Any]:
        return [name, *size(result), *solved(result, 30, depths), *solved(result, 17, depths)]

    def tuned(name: str, flags: list[str]) -> list[list[Any]]:
        """Both learning rates are doubled or halved, in short runs, until each neighbour is worse."""

        def attempt(octave: int, steps: int) -> dict[str, Any]:
            rates = [f"--{key}={RECIPE[key] * 2**octave}" for key in ("lr", "muon_lr")]
            return train(f"{name}/lr{octave:+d}, {steps} steps", *flags, *rates, f"--max_steps={steps}")

        losses = {0: attempt(0, SHORT)["val_loss"]}
        while untried := sorted({(best := min(losses, key=losses.__getitem__)) - 1, best + 1} - losses.keys()):
            losses[untried[0]] = attempt(untried[0], SHORT)["val_loss"]
        print(name, "val_loss by octave", losses, flush=True)
        return [row(f"{name}, rates x{2**best}", attempt(best, steps), []) for steps in (SHORT, RECIPE["max_steps"])]

    def ablation(name: str, flags: list[str]) -> list[list[Any]]:
        return [row(f"{name}, 128 loops", train(f"short/{name}", *flags, f"--max_steps={SHORT}"), [128])]

    jobs = [pool.submit(tuned, "equal FLOPs", EQUAL_FLOPS), pool.submit(tuned, "equal parameters", EQUAL_PARAMETERS)]
    jobs += [pool.submit(ablation, name, flags) for name, flags in ABLATIONS.items()]
    rows = [each for job in jobs for each in job.result()]
    table(["model", "parameters", "TFLOP", "seconds", "30 clues", "17 clues"], rows)


def attention() -> None:
    """A forward and backward pass of attention alone, with six heads of 16 channels: the best of 30 turns."""
    torch.set_num_threads(1)
    World.detect("cpu").keep_freed_memory()
    kinds, rows = ["all", "row,column,box", "peers", "neighbours"], []
    for side, boards in ((9, 16), (16, 4), (30, 2)):
        shape = {"dim": 96, "n_heads": 6, "causal": False, "grid": f"{side}x{side}"}
        configs = [ModelConfig(**shape, attend_to=tuple(kind.split(","))) for kind in kinds]
        masks = [on_board(Mask(causal=False), config, torch.zeros(1, side**2)) for config in configs]
        inputs = [torch.randn(boards, side**2, 6, 16, requires_grad=True) for _ in "qkv"]

        def milliseconds(mask: Mask, inputs: list[torch.Tensor] = inputs) -> float:
            start = time.perf_counter()
            out = attend(*(x.transpose(1, 2) for x in inputs), 0, mask).transpose(1, 2).contiguous()
            torch.autograd.grad(out, inputs, out.detach())
            return 1000 * (time.perf_counter() - start)

        turns = [list(map(milliseconds, masks)) for _ in range(30)]
        rows.append([shape["grid"], boards, *(f"{min(times):.1f}" for times in zip(*turns, strict=True))])
    table(["grid", "boards", *(f"{kind}, ms" for kind in kinds)], rows)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.environ["OMP_NUM_THREADS"] = "1"
    folder, wanted = Path(sys.argv[1], "sudoku"), sys.argv[2:] or ["generated", "17_clues", "controls", "attention"]
    write_test_sets(folder / "17_clue_val.csv")
    data = f"--data={folder / '17_clue_train.csv'}"
    with ThreadPoolExecutor(JOBS) as pool:
        if "generated" in wanted:
            by_depth(pool, "generated", GENERATED)
        if "17_clues" in wanted:
            by_depth(pool, "17_clues", HARD, data)
        if "controls" in wanted:
            controls(pool, data)
    if "attention" in wanted:
        attention()


if __name__ == "__main__":
    main()
