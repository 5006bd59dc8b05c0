"""Did looping pay? Three Ultrons against a transformer of equal parameters, and against it given equal FLOPs.

    python bench/study.py --data=TEXT [--key=value for train.py...]

The models and the budget are in config/study/. Every arm gets the same search for its learning rate, on seed 0, and
the winner is trained again on the other seeds. Then halting is priced at 8 loops. Runs go one to a core; set
LOOPLAB_JOBS to change how many. Finished runs are not repeated. The picture is runs/study/study.png.
"""

import os
import re
import runpy
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import ROOT, run, score, table, train

OUT = Path("runs/study")
SHARED, ULTRON, TRANSFORMER = (ROOT / f"config/study/{name}.py" for name in ("shared", "ultron", "transformer"))
RATES = runpy.run_path(str(SHARED))
SEEDS = [0, 1]
PONDER_COSTS = [0, 0.001, 0.01]
JOBS = int(os.environ.get("LOOPLAB_JOBS", os.cpu_count() or 1))


def fit(name: str, arm: list[Any], octave: int, seed: int) -> dict[str, Any]:
    """One run, with both learning rates at 2 ** octave times those of shared.py."""
    folder, rates = (
        OUT / f"lr{octave:+d}" / f"{name}-seed{seed}",
        [f"--{k}={RATES[k] * 2**octave}" for k in ("lr", "muon_lr")],
    )
    return train(folder, SHARED, *sys.argv[1:], *arm, *rates, f"--seed={seed}") | {"folder": folder, "octave": octave}


def tune(name: str, arm: list[Any]) -> list[dict[str, Any]]:
    """Double or halve the rates until both neighbours of the best are worse. Returns the best on every seed."""
    tried, best = {}, 0
    while todo := [octave for octave in (best, best - 1, best + 1) if octave not in tried]:
        tried[todo[0]] = fit(name, arm, todo[0], SEEDS[0])
        best = min(tried, key=lambda octave: tried[octave]["val_loss"])
    print(name, {f"x{2**octave}": round(tried[octave]["val_loss"], 4) for octave in sorted(tried)}, flush=True)
    return [tried[best], *(fit(name, arm, best, seed) for seed in SEEDS[1:])]


def tokens_per_second(folder: Path) -> float:
    """Of sample.py, at batch 1."""
    said = run("sample.py", f"--model={folder}", "--prompt=It was ", "--max_new_tokens=1000", stream="stderr")
    return float(re.findall(r"([\d.]+) tokens/s", said)[0])


def price_halting(pool: ThreadPoolExecutor, octave: int) -> None:
    arms = {"no halting": ["--act_threshold=0"]} | {f"ponder_cost={c}": [f"--ponder_cost={c}"] for c in PONDER_COSTS}
    runs = list(pool.map(lambda name: fit(f"8 loops, {name}", [ULTRON, "--n_loops=8", *arms[name]], octave, 0), arms))
    scores = list(pool.map(lambda result: score(result["folder"])[0], runs))
    depths = sorted({min(int(s["mean_depth"]) + up, 8) for s in scores[1:] for up in (0, 1)})
    cut = score(runs[0]["folder"], f"--n_loops={','.join(map(str, depths))}")
    rounds = [[tokens_per_second(result["folder"]) for result in runs] for _ in range(3)]  # in turn, with all else done
    speeds = [round(statistics.median(column)) for column in zip(*rounds, strict=True)]
    rows = [
        [name, s["loss"], f"{s['mean_depth']:.2f}", speed] for name, s, speed in zip(arms, scores, speeds, strict=True)
    ]
    rows += [[f"no halting, cut to {s['n_loops']}", s["loss"], s["n_loops"], ""] for s in cut]
    table(["at 8 loops", "val_loss", "mean depth", "tokens/s"], rows)


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // JOBS, 1))
    arms: dict[str, list[Any]] = {
        "Ultron": [ULTRON],
        "Ultron, experts": [ULTRON, "--n_experts=8"],
        "Ultron, no halting": [ULTRON, "--act_threshold=0"],
        "transformer, equal parameters": [TRANSFORMER],
    }
    with ThreadPoolExecutor(JOBS) as pool:
        tuned = {name: pool.submit(tune, name, arm) for name, arm in arms.items()}
        name, flops = "transformer, equal FLOPs", tuned["Ultron"].result()[0]["flops"]
        tuned[name] = pool.submit(tune, name, [TRANSFORMER, f"--max_flops={flops}"])
        results = {name: future.result() for name, future in tuned.items()}
        header = ["params", "params_active", "tokens", "flops", "train_seconds"]
        rows = [
            [
                name,
                *(f"{runs[0][key]:.3g}" for key in header),
                f"x{2 ** runs[0]['octave']}",
                *(r["val_loss"] for r in runs),
            ]
            for name, runs in results.items()
        ]
        table(["model", *header, "rates", *(f"val_loss, seed {seed}" for seed in SEEDS)], rows)
        looped = [result["folder"] for name, arm in arms.items() if ULTRON in arm for result in results[name]]
        sweeps = pool.map(lambda folder: score(folder, "--n_loops=1,2,4,8,16", "--eval_tokens=32768"), looped)
        rows = [[folder.name, *(s["loss"] for s in sweep)] for folder, sweep in zip(looped, sweeps, strict=True)]
        table(["loops at test time", *["1", "2", "4", "8", "16"]], rows)
        price_halting(pool, results["Ultron"][0]["octave"])
    top = max(runs[0]["val_loss"] for runs in results.values()) + 0.35
    run(
        "plot.py",
        *(r["folder"] for runs in results.values() for r in runs),
        f"--max_loss={top}",
        f"--out={OUT}/study.png",
    )


if __name__ == "__main__":
    main()
