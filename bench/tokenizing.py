"""prepare_data.py on one file of 20 MB and one of 200 MB, against bare tiktoken on the same cores.

python bench/tokenizing.py FOLDER_OF_TEXTS
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import ROOT, measured, table

# The clock starts after the imports, and on both sides before the vocabulary and the file are read.
TIMED = f"import sys, time; sys.path.insert(0, {str(ROOT)!r}); import prepare_data, train; start = time.perf_counter()"
TIMED += "; prepare_data.main(sys.argv[1:]); print(time.perf_counter() - start)"
FLAGS = ["--overwrite", "--val_fraction=0.005"]  # under the cap on validation tokens, so that all the text is encoded
FLAGS += ["--allow_overlap"]  # the larger file is the same text ten times


def bare(path: Path) -> float:
    """tiktoken's fastest call, with the whole text in memory and nothing written."""
    from loading.tokenizers import load_tokenizer

    started = time.perf_counter()
    encode, text = load_tokenizer("gpt2").encode, path.read_text("utf-8")
    pieces = [text[start : start + 2**17] for start in range(0, len(text), 2**17)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sum(map(len, pool.map(encode, pieces)))
    return time.perf_counter() - started


def main() -> None:
    if sys.argv[1] == "--bare":
        return print(bare(Path(sys.argv[2])))
    text = "".join(path.read_text("utf-8-sig") for path in sorted(Path(sys.argv[1]).glob("*.txt"))).encode()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for size in (20, 200):
            with (path := Path(scratch, f"{size}.txt")).open("wb") as file:
                file.writelines([text] * max(round(size * 1e6 / len(text)), 1))
            rounds = []
            for _ in range(3):
                said, gb = measured("-c", TIMED, f"--data={path}", f"--data_dir={scratch}", *FLAGS)
                rounds.append([float(said.split()[-1]), float(measured(__file__, "--bare", path)[0].split()[-1]), gb])
            ours, theirs, gb = map(statistics.median, zip(*rounds, strict=True))
            rows.append(
                [
                    f"{path.stat().st_size / 1e6:.0f}",
                    f"{ours:.1f}",
                    f"{gb:.2f}",
                    f"{theirs:.1f}",
                    f"{theirs / ours:.0%}",
                ]
            )
    table(["MB", "seconds", "peak GB", "bare tiktoken, seconds", "our fraction of its speed"], rows)


if __name__ == "__main__":
    main()
