"""Packing examples end to end into sequences of about one length."""

import math
from typing import Any

import numpy as np

_PACKED_TOGETHER = 4096  # sequences at most


def pack(jobs: list[Any], capacity: int) -> list[list[Any]]:
    """Each job has a `length`. The longest come first, and each goes into the first group that has room."""
    lots = math.ceil(len(jobs) / _PACKED_TOGETHER)
    if lots > 1:  # each has a similar mix of lengths, and time stays linear
        return [group for lot in range(lots) for group in pack(jobs[lot::lots], capacity)]
    groups: list[list[Any]] = []
    room = np.full(len(jobs), capacity)
    for job in jobs:
        fits = room[: len(groups)] >= job.length
        first = int(fits.argmax()) if fits.any() else len(groups)
        if first == len(groups):
            groups.append([])
        groups[first].append(job)
        room[first] -= job.length
    return groups
