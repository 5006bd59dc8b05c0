"""Time and memory at one size of input and at ten times that, each in a fresh process under a cap on its memory.

python bench/growth.py [case...]

The seconds leave out making the input and importing. They are the processor's, and the least of a few tries if short.
"""

import gzip
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import measured, table

CAP = 2 << 30  # bytes that a process may allocate
MB = 1_000_000
Work = Callable[[], object]


def words(length: int) -> str:
    return ("the loop runs again " * (length // 20 + 1))[:length]


def preparing(name: str) -> Work:
    from loading.data import prepare
    from support.data.settings import DataSettings

    Path("val.txt").write_text("held out")
    return partial(prepare, DataSettings(name, val_data="val.txt", tokenizer="bytes"), out_dir="shards", overwrite=True)


def fine_tuning(row: dict, seq_len: int) -> Work:
    from loading.data import open_data
    from loading.tokenizers import load_tokenizer
    from model import ModelConfig
    from support.data.settings import DataSettings

    Path("rows.jsonl").write_text(json.dumps(row))
    s = DataSettings("rows.jsonl", train_on="assistant")
    return partial(open_data, s, ModelConfig(seq_len=seq_len), load_tokenizer("bytes"))


def packing(size: int) -> Work:
    """20,000 examples"""
    import numpy as np

    from extras.chat.examples import Chats
    from model import ModelConfig
    from support.data.micro_batches import micro_batches
    from support.data.sequences import Draw
    from support.hardware import World

    lengths = np.random.default_rng(0).integers(20, 400, 20_000 * size)
    rows = Chats([(np.zeros(n, np.int32), np.ones(n, bool)) for n in lengths])
    draws, config, world = [Draw(rows, i, 1) for i in range(len(rows))], ModelConfig(seq_len=1024), World.detect("cpu")
    return lambda: sum(1 for _ in micro_batches(draws, 1, config, world, "packed"))


def long_chat(size: int) -> Work:
    """500 rounds after a system prompt of 10 KB"""
    turns = [{"role": "system", "content": words(10_000 * size)}]
    turns += [{"role": role, "content": words(40)} for _ in range(500 * size) for role in ("user", "assistant")]
    return fine_tuning({"messages": turns}, seq_len=MB)


def long_answer(size: int) -> Work:
    """1 MB, cut to 65 tokens"""
    return fine_tuning({"prompt": "say", "response": words(size * MB)}, seq_len=64)


def long_json_row(size: int) -> Work:
    """6 MB"""
    Path("rows.jsonl").write_text(json.dumps({"text": words(6 * size * MB)}))
    return preparing("rows.jsonl")


def long_csv_row(size: int) -> Work:
    """6 MB"""
    Path("rows.csv").write_text(f"id,text\n1,{words(6 * size * MB)}\n")
    return preparing("rows.csv")


def repeated_parquet_rows(size: int) -> Work:
    """26 rows of 10 MB"""
    import pyarrow
    import pyarrow.parquet

    column = pyarrow.DictionaryArray.from_arrays([0] * 26 * size, [words(10 * MB)])
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), "rows.parquet", compression="zstd", store_schema=False)
    return preparing("rows.parquet")


def gzipped_rows(size: int) -> Work:
    """10 rows of 30 MB"""
    Path("rows.jsonl.gz").write_bytes(10 * size * gzip.compress(json.dumps({"text": words(30 * MB)}).encode() + b"\n"))
    return preparing("rows.jsonl.gz")


CASES = [packing, long_chat, long_answer, long_json_row, long_csv_row, repeated_parquet_rows, gzipped_rows]


def measure(name: str, size: int) -> None:
    work, times = globals()[name](size), []
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    while sum(times) < 2:
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    print(min(times))


def main() -> None:
    rows = []
    for case in [case for case in CASES if case.__name__ in sys.argv[1:] or not sys.argv[1:]]:
        seconds, gb = [], []
        for size in (1, 10):
            with tempfile.TemporaryDirectory() as scratch:
                said, peak = measured(Path(__file__).resolve(), "--measure", case.__name__, size, cwd=Path(scratch))
            seconds.append(float(said.split()[-1]))
            gb.append(f"{peak:.2f}")
        rows.append([case.__name__, case.__doc__, *seconds, f"{seconds[1] / seconds[0]:.1f}", *gb])
    table(["case", "1x is", "seconds at 1x", "at 10x", "ratio", "GB at 1x", "at 10x"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], int(sys.argv[3]))
    else:
        main()
