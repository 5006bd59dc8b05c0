"""What padding costs an export in transformers: 32 left-padded prompts of 2 to 64 tokens, against 32 of 64.

    python bench/exports.py

The models are untrained, since only their speed counts. Run it on a quiet machine.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from common import run, table, train

TEXT = ["--data=stdlib", "--max_tokens=100000", "--val_fraction=0.005", "--max_steps=1", "--batch_size=2"]
NEW = [*TEXT, "--tokenizer=bytes", "--dim=256", "--n_heads=4", "--n_kv_heads=2", "--seq_len=128"]
NEW_TOKENS, ROUNDS = 64, 5


def exports(scratch: Path) -> dict[str, Path]:
    common = [f"--data_dir={scratch}", "--device=cpu"]
    train(scratch / "ultron", *NEW, *common, "--arch=ultron", "--n_experts=8", "--recurrent_layers=2", "--n_loops=4")
    train(scratch / "base", *NEW, *common, "--n_layers=6")
    train(scratch / "qwen", *TEXT, *common, "--arch=looped_qwen", f"--init_from={scratch / 'base'}")
    models = {
        "Ultron with experts and halting": ["ultron"],
        "damped repeated layers": ["base", "--loop_layers=2:4", "--between_loops=damped"],
        "looped Qwen": ["qwen"],
    }
    for folder, *flags in models.values():
        run("export.py", f"--model={scratch / folder}", f"--out_dir={scratch}/exported_{folder}", *flags)
    return {name: scratch / f"exported_{folder}" for name, (folder, *_) in models.items()}


def seconds(folder: Path) -> list[float]:
    """For the equal prompts and for the padded ones, which take turns."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokens = torch.randint(256, (32, 64))
    masks = torch.ones_like(tokens), (torch.arange(64) >= 2 * torch.arange(32)[:, None]).long()
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for mask, taken in zip(masks, times, strict=True):
            start = time.perf_counter()
            model.generate(tokens, attention_mask=mask, **greedy)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_MODULES_CACHE"] = f"{scratch}/modules"
        timed = {name: seconds(folder) for name, folder in exports(Path(scratch)).items()}
    rows = [
        [name, f"{equal:.2f}", f"{padded:.2f}", f"{padded / equal:.2f}x"] for name, (equal, padded) in timed.items()
    ]
    table(["", "equal, seconds", "padded", "ratio"], rows)


if __name__ == "__main__":
    main()
