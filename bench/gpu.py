"""The full-size pretraining configs on one GPU, on random tokens: tokens/s, MFU and memory. Downloads nothing.

python bench/gpu.py [config names...] [--key=value for train.py...]
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import train

from support.data.tokenizer import char_tokenizer
from support.runs.run_folder import read_metrics

VOCAB = 50_257  # GPT-2's size


def random_shards(folder: Path) -> None:
    char_tokenizer("".join(map(chr, range(256, 255 + VOCAB)))).save(folder / "tokenizer")
    listed = {}
    for split, count in (("train", 8_000_000), ("val", 10_000)):
        np.random.default_rng(0).integers(VOCAB, size=count, dtype=np.uint16).tofile(folder / f"{split}_000000.bin")
        listed[split] = [{"file": f"{split}_000000.bin", "tokens": count, "sha256": ""}]
    (folder / "meta.json").write_text(json.dumps({"format": 1, "dtype": "uint16", "shards": listed}))


def main() -> None:
    flags = [word for word in sys.argv[1:] if word.startswith("--")]
    names = [word for word in sys.argv[1:] if word not in flags] or ["transformer", "ultron_small", "ultron_moe"]
    with tempfile.TemporaryDirectory() as scratch:
        random_shards(data := Path(scratch) / "data")
        for name in names:
            run = Path(scratch) / name
            settings = ["--tokenizer=none", "--device=cuda", "--compile=True", "--max_steps=20", "--log_interval=4"]
            train(run, f"config/{name}.py", f"--data={data}", *settings, *flags)
            rows = [row for row in read_metrics(run) if "loss" in row]
            rate, mfu = (
                statistics.median(row.get(key, 0) for row in rows[-3:]) for key in ("tokens_per_second", "mfu")
            )
            warm_up = rows[-1]["train_seconds"] - rows[-1]["tokens"] / rate
            print(f"{name}: {rate:,.0f} tokens/s, MFU {mfu:.1%}, {rows[-1]['peak_memory_gb']:.1f} GB,", end=" ")
            print(f"{warm_up:.0f} s of compiling and warming up", flush=True)


if __name__ == "__main__":
    main()
