"""Does one depth for a whole update learn as well as a depth for each sequence? On a shrunk config/ultron_moe.py.

    python bench/depth_per.py TEXT [--key=value for train.py...]

Both get the same budget of FLOPs. Under one seed they also start from the same weights and read the same batches.
"""

import statistics
import sys
from pathlib import Path

from common import score, table, train

SHRUNK = ["--dim=64", "--n_heads=4", "--n_kv_heads=2", "--expert_dim=32", "--seq_len=64", "--batch_size=16"]
SHRUNK += ["--prelude_layers=1", "--recurrent_layers=1", "--coda_layers=1", "--micro_batch=16", "--lr=6e-3"]
SETTINGS = ["--tokenizer=char", "--val_fraction=0.05", "--max_flops=3.5e12", "--dtype=float32", "--eval_interval=1e6"]
SEEDS = [0, 1, 2]
DEPTHS = [2, 8, 16]  # a quarter of n_loops, n_loops, and twice that


def validation_losses(depth_per: str, seed: int, text: str, flags: list[str]) -> list[float]:
    folder = Path(f"runs/depth_per/{depth_per}-{seed}")
    flags = [*SHRUNK, *SETTINGS, f"--data={text}", f"--depth_per={depth_per}", f"--seed={seed}", *flags]
    train(folder, "config/ultron_moe.py", *flags)
    return [line["loss"] for line in score(folder, f"--n_loops={','.join(map(str, DEPTHS))}")]


def mean_and_range(values: tuple[float, ...]) -> str:
    return f"{statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def main() -> None:
    text, *flags = sys.argv[1:]
    by_seed = {way: [validation_losses(way, seed, text, flags) for seed in SEEDS] for way in ("sequence", "update")}
    pairs = zip(by_seed["update"], by_seed["sequence"], strict=True)
    by_seed["update - sequence"] = [[a - b for a, b in zip(*pair, strict=True)] for pair in pairs]
    rows = [[name, *map(mean_and_range, zip(*losses, strict=True))] for name, losses in by_seed.items()]
    table(["depth_per", *(f"{depth} loops" for depth in DEPTHS)], rows)


if __name__ == "__main__":
    main()
