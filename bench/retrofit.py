"""What does looping a published model add to tuning its norms? Four ways to train it, on the same tokens each.

    python bench/retrofit.py TRAIN_TEXT TEST_TEXT... [--key=value for train.py...]

Where there are several learning rates, one is chosen on the tail of the training text, which is held out.
"""

import sys
from pathlib import Path

from common import score, table, train

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = [f"--init_from={BASE}", "--batch_size=2", "--micro_batch=1", "--max_steps=24", "--val_fraction=0.012"]
WAYS = {  # the flags, and the learning rates to try
    "norms only": (["--n_loops=1", "--trainable=norms"], [3e-3, 2e-2]),
    "gates only": (["--trainable=gates"], [2e-2]),
    "both": ([], [3e-3]),
    "both, loop_input=hidden": (["--loop_input=hidden"], [2e-2]),
}


def main() -> None:
    flags = [word for word in sys.argv[1:] if word.startswith("--")]
    text, *tests = (word for word in sys.argv[1:] if word not in flags)

    def losses(model: object) -> list[float]:
        return [score(model, f"--data={test}", "--eval_tokens=8192")[0]["loss"] for test in tests]

    rows: list[list[object]] = []
    for i, (name, (way, rates)) in enumerate(WAYS.items()):
        folders = {lr: Path(f"runs/retrofit/{i}-{lr}") for lr in rates}
        settings = ["config/looped_qwen.py", *SETTINGS, f"--data={text}", *way, *flags]
        runs = {lr: train(folder, *settings, f"--lr={lr}") for lr, folder in folders.items()}
        lr = min(rates, key=lambda lr: runs[lr]["val_loss"])
        rows = rows or [["base", 0, "", runs[lr]["base_val_loss"], *losses(BASE)]]
        rows.append([name, f"{runs[lr]['params_trainable']:,}", f"{lr:g}", runs[lr]["val_loss"], *losses(folders[lr])])
    table(["trained", "parameters", "lr", "held-out tail", *(Path(test).name for test in tests)], rows)


if __name__ == "__main__":
    main()
