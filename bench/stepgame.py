"""Score runs of config/stepgame.py on StepGame's noisy files: by a story's length, and by the hops that it needs.

python bench/stepgame.py FOLDER_OF_THE_NOISY_FILES RUN...
"""

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

from common import score, table

LENGTHS, MOST_HOPS = range(1, 11), 8


def hops_of(row: dict[str, Any]) -> int:
    """The fewest sentences that join the question's two names. 0 if none do, as where a template has lost a name."""
    sentences = [set(re.findall(r"\b[A-Z]\b", sentence)) for sentence in row["story"]]
    first, second = re.findall(r"\b[A-Z]\b", row["question"])
    reached = {first}
    for hops in range(1, len(sentences) + 1):
        reached = reached.union(*(names for names in sentences if names & reached))
        if second in reached:
            return min(hops, MOST_HOPS)
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="+")
    options = parser.parse_args()
    rows = [
        row | {"group": [length, hops_of(row)]}
        for length in LENGTHS
        for row in json.loads((options.folder / f"qa{length}_noise.json").read_text()).values()
    ]
    by_length, by_hops = [], []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "rows.json").write_text(json.dumps(rows))
        for run in options.runs:
            _, *groups = score(run, f"--data={scratch}/rows.json", "--by=group")
            lengths = [solved(groups, 0, length) for length in LENGTHS]
            by_length.append([run, *(f"{share:.3f}" for share in [*lengths, statistics.fmean(lengths)])])
            by_hops.append([run, *(f"{solved(groups, 1, hops):.2f}" for hops in range(MOST_HOPS + 1))])
    table(["length", *LENGTHS, "mean"], by_length)
    table(["hops", "no path", *range(1, MOST_HOPS), f"{MOST_HOPS} or more"], by_hops)
    print("rows by hops:", [sum(row["group"][1] == hops for row in rows) for hops in range(MOST_HOPS + 1)])


def solved(groups: list[dict[str, Any]], index: int, value: int) -> float:
    chosen = [group for group in groups if group["group"][index] == value]
    return statistics.fmean([group["exact_match"] for group in chosen], [group["rows"] for group in chosen])


if __name__ == "__main__":
    main()
