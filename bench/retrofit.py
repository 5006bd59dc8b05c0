"""Does looping a pretrained model help it? By repeating its layers, and by a second pass behind gates.

    python bench/retrofit.py TRAIN_TEXT TEST_TEXT... [--only=layers or gates] [--key=value for train.py...]

Ranges and learning rates are chosen on the training text, never on a test text.
"""

import sys
from pathlib import Path
from typing import Any

from common import score, table, train

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = [f"--init_from={BASE}", "--micro_batch=1", "--val_fraction=0.012"]
RANGES = ["4:8", "13:17", "22:26"]  # of its 30 layers
RATES = [1e-4, 3e-4]
GATED = {  # the flags, and the learning rates to try
    "norms only": (["--n_loops=1", "--trainable=norms"], [3e-3, 2e-2]),
    "gates only": (["--trainable=gates"], [2e-2]),
    "both": ([], [3e-3]),
    "both, loop_input=hidden": (["--loop_input=hidden"], [2e-2]),
}


def losses(model: object, texts: list[str], tokens: int, *flags: str) -> list[float]:
    return [score(model, f"--data={text}", f"--eval_tokens={tokens}", *flags)[0]["loss"] for text in texts]


def tuned(name: str, rates: list[float], *settings: str) -> dict[str, Any]:
    """The summary of the run whose rate is best on the held-out tail of the training text."""
    folders = {lr: Path(f"runs/retrofit/{name}-{lr}") for lr in rates}
    runs = [train(folder, *settings, f"--lr={lr}") | {"lr": lr, "folder": folder} for lr, folder in folders.items()]
    print(name, {run["lr"]: round(run["val_loss"], 4) for run in runs}, flush=True)
    return min(runs, key=lambda run: run["val_loss"])


def layers(text: str, tests: list[str], flags: list[str]) -> None:
    names = [Path(test).name for test in tests]
    loops = [(f"--loop_layers={a_b}", f"--between_loops={way}") for a_b in RANGES for way in ("identity", "damped")]
    untrained = {loop: losses(BASE, [text, *tests], 4096, *loop) for loop in [(), *loops]}
    rows = [[" ".join(loop) or "unlooped", *found] for loop, found in untrained.items()]
    table(["with no training", "training text", *names], rows)

    best = min(loops, key=lambda loop: untrained[loop][0])
    settings = [*SETTINGS, f"--data={text}", "--batch_size=1", "--warmup_steps=2", "--keep_last=1", *flags]
    looped = tuned("looped", RATES, *settings, *best, "--max_steps=9")
    unlooped = tuned("unlooped", RATES, *settings, f"--max_flops={looped['flops']}")
    rows = [
        [name, run["steps"], f"{run['flops']:.3g}", f"{run['lr']:g}", *losses(run["folder"], tests, 4096)]
        for name, run in {" ".join(best): looped, "unlooped": unlooped}.items()
    ]
    table(["all weights trained", "steps", "FLOPs", "lr", *names], rows)


def gates(text: str, tests: list[str], flags: list[str]) -> None:
    rows: list[list[object]] = [["nothing", 0, "", *losses(BASE, tests, 8192)]]
    settings = ["config/looped_qwen.py", *SETTINGS, f"--data={text}", "--batch_size=2", "--max_steps=24"]
    for i, (name, (way, rates)) in enumerate(GATED.items()):
        run = tuned(str(i), rates, *settings, *way, *flags)
        rows.append([name, f"{run['params_trainable']:,}", f"{run['lr']:g}", *losses(run["folder"], tests, 8192)])
    table(["trained", "parameters", "lr", *(Path(test).name for test in tests)], rows)


def main() -> None:
    text, *tests = (word for word in sys.argv[1:] if not word.startswith("--"))
    only = [word for word in sys.argv[1:] if word.startswith("--only=")]
    flags = [word for word in sys.argv[1:] if word.startswith("--") and word not in only]
    for part in (layers, gates):
        if not only or f"--only={part.__name__}" in only:
            part(text, tests, flags)


if __name__ == "__main__":
    main()
