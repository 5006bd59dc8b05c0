"""Ways to decode a looped model for less: drafting, sharing the cache, halting, and simply running fewer loops.

    python bench/decoding.py TRAIN_TEXT OTHER_TEXT

Two Ultrons are trained on the first text, with halting and without. Prompts and losses come from the other text.
Decoding is at batch 1, on one thread. Run it on a quiet machine.
"""

import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import score, table, train

import looplab
from support.generate import Decoding

RECIPE = ["config/quickstart.py", "--dim=96", "--recurrent_layers=2", "--n_loops=8", "--dtype=float32"]
RECIPE += ["--eval_interval=700", "--val_fraction=0.02"]
MODELS = {"plain": ["--act_threshold=0"], "halting": ["--ponder_cost=0.001"]}
ROUNDS = 2  # of which each prompt's faster one counts
PROMPTS, PROMPT_BYTES, NEW_TOKENS = 12, 48, 80  # together they fill the context of 128
SCORED_TOKENS = 16_384


class Way(NamedTuple):
    model: str = "plain"
    n_loops: int = 8
    temperature: float = 0.0
    draft_loops: int = 0
    draft_tokens: int = 4
    kv_slots: int = 0


DRAFTS = [(1, 4), (2, 4), (2, 6)]  # loops and tokens
DRAFTING = [
    Way(n_loops=n_loops, temperature=temperature, draft_loops=loops, draft_tokens=tokens)
    for n_loops, temperature in [(8, 0.0), (8, 0.8), (16, 0.0)]
    for loops, tokens in [(0, 4), *DRAFTS]
]
APPROXIMATE = {
    "8 loops": Way(),
    **{f"`kv_slots={slots}`": Way(kv_slots=slots) for slots in (8, 4, 2, 1)},
    **{f"`n_loops={n_loops}`": Way(n_loops=n_loops) for n_loops in (4, 2, 1)},
    "trained with halting": Way(model="halting"),
}


class Timed(NamedTuple):
    seconds: float
    ids: list[int]
    drafted: int
    accepted: int


def folder_of(model: str) -> Path:
    return Path(f"runs/decoding/{model}")


def decode(ways: set[Way], text: bytes) -> dict[Way, list[Timed]]:
    """The ways take turns on each prompt, so that a change in the machine's speed affects them all alike."""
    from support.generate import Drafting, generate

    torch.set_num_threads(1)
    keys = {way: {"kv_slots": way.kv_slots} if way.kv_slots else {} for way in ways}
    models = {way: looplab.load(folder_of(way.model), "cpu", **keys[way])[0] for way in ways}
    timed = defaultdict(list)
    for i in [*range(PROMPTS)] * ROUNDS:
        start = (i + 1) * len(text) // (PROMPTS + 1)
        prompt = list(text[start : start + PROMPT_BYTES])
        for way, model in models.items():
            torch.manual_seed(i)
            drafting = Drafting(way.draft_loops, way.draft_tokens) if way.draft_loops else None
            began = time.perf_counter()
            how = Decoding(NEW_TOKENS, way.temperature, n_loops=way.n_loops, drafting=drafting)
            ids = [token for _, token, _ in generate(model, [prompt], how)]
            counts = (drafting.drafted, drafting.accepted) if drafting else (0, 0)
            timed[way].append(Timed(time.perf_counter() - began, ids, *counts))
    return {way: [min(runs[i::PROMPTS]) for i in range(PROMPTS)] for way, runs in timed.items()}


def speed(runs: list[Timed]) -> float:
    return NEW_TOKENS / statistics.mean(run.seconds for run in runs)


def drafting_row(way: Way, timed: dict[Way, list[Timed]]) -> list[Any]:
    runs, plain = timed[way], timed[way._replace(draft_loops=0, draft_tokens=4)]
    row = [way.n_loops, f"{way.temperature:g}"]
    if not way.draft_loops:
        return [*row, "none", f"{speed(runs):.0f}", "", "", ""]
    accepted = sum(run.accepted for run in runs) / sum(run.drafted for run in runs)
    same = sum(run.ids == other.ids for run, other in zip(runs, plain, strict=True))
    row += [
        f"{way.draft_tokens} at depth {way.draft_loops}",
        f"{speed(runs):.0f}",
        f"{speed(runs) / speed(plain):.2f}x",
    ]
    return [*row, f"{accepted:.0%}", "" if way.temperature else f"{same} of {len(runs)}"]


def approximate_row(way: Way, timed: dict[Way, list[Timed]], text: str) -> list[Any]:
    flags = [f"--data={text}", f"--eval_tokens={SCORED_TOKENS}", f"--n_loops={way.n_loops}", "--cached=True"]
    [line] = score(folder_of(way.model), *flags, *([f"--kv_slots={way.kv_slots}"] if way.kv_slots else []))
    rate = speed(timed[way])
    figures = [f"{line['loss']:.6f}", f"{line['mean_depth']:.2f}", f"{line['cache_bytes']:,}"]
    return [*figures, f"{rate:.0f}", f"{rate / speed(timed[Way()]):.2f}x"]


def main() -> None:
    train_text, other_text = sys.argv[1:]
    for model, flags in MODELS.items():
        train(folder_of(model), *RECIPE, *flags, f"--data={train_text}")
    timed = decode({*DRAFTING, *APPROXIMATE.values()}, " ".join(Path(other_text).read_text("utf-8").split()).encode())

    header = ["`n_loops`", "temperature", "drafts", "tokens/s", "speed", "accepted", "the same text"]
    table(header, [drafting_row(way, timed) for way in DRAFTING])
    rows = [[name, *approximate_row(way, timed, other_text)] for name, way in APPROXIMATE.items()]
    table(["", "loss", "mean depth", "cache, bytes a token", "tokens/s", "speed"], rows)
    [line] = score(folder_of("plain"), f"--data={other_text}", f"--eval_tokens={SCORED_TOKENS}")
    print(f"without the cache, the loss at 8 loops is {line['loss']:.6f}")


if __name__ == "__main__":
    main()
