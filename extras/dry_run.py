"""What a run would cost, said before it starts: on any machine, for any number of ranks, with no corpus fetched."""

import json
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from extras.chat.examples import Chats
from extras.flop_check import warn_if_flops_are_off
from extras.memory import CannotEstimate, Limits, Memory
from loading.tokenizers import load_tokenizer
from model import LanguageModel, ModelConfig
from support import budget
from support.checkpoint import Progress
from support.data.finding import is_remote
from support.data.micro_batches import split
from support.data.preparation import MAX_VAL_TOKENS
from support.data.sequences import NO_TARGET, Data, Draw, Windows
from support.data.settings import DataSettings
from support.data.tokenizer import Tokenizer
from support.errors import note, say
from support.hardware import World

_STEPS_LOOKED_AT = 100


@dataclass
class Planned(Limits):
    """Also the options that bear on its disk."""

    save_interval: float
    eval_interval: float
    keep_last: int
    keep_steps: tuple[int, ...]


class _UnreadGPT2(Tokenizer):
    name, eos, pieces = "gpt2", None, [b""] * 50_257


def unfetched(s: DataSettings, config: ModelConfig, tokenizer: Tokenizer | None, n_sequences: int) -> Data | None:
    """Only the size of a text that would have to be fetched: max_tokens, or else enough for so many sequences."""
    if not (s.kind == "text" and s.tokenizer != "char" and is_remote(s.data)):
        return None
    if tokenizer is None:
        tokenizer = _UnreadGPT2({}) if s.tokenizer in (None, "gpt2") else load_tokenizer(str(s.tokenizer))
    n_tokens = s.max_tokens or n_sequences * config.seq_len + 1
    train = Windows(range(n_tokens), config.seq_len, ragged=False)
    val = Windows(range(int(min(MAX_VAL_TOKENS, s.val_fraction * n_tokens) + 2)), config.seq_len, ragged=True)
    size = f"max_tokens={s.max_tokens:,}" if s.max_tokens else "no max_tokens, so its epochs and its disk are not known"
    note(f"{s.data} was not fetched; it is taken to have {size}")
    return Data(tokenizer, train, val, fingerprint="")


def _example_of(data: Data) -> str:
    """The first training sequence, and which of it is trained on."""
    example, decode = data.train[0], data.tokenizer.decode
    if isinstance(data.train, Windows):
        return f"⟦{decode(example.inputs.tolist())}⟧"
    if isinstance(data.train, Chats):
        return data.train.show(0, data.tokenizer)
    if data.tokenizer.reads_words:
        return f"{decode(example.inputs)}⟦{decode(example.targets[-1:])}⟧"
    first = int(example.inputs[0] == data.tokenizer.bos)  # a start token is not shown
    targets = "".join(" " if i == NO_TARGET else decode([i]) for i in example.targets[first:])
    title = f"difficulty {example.difficulty}" if example.difficulty else "a board"
    return f"{title}\ninputs  {decode(example.inputs)}\ntargets {targets}"


def planned_world(device: str, dtype: str, ranks: int | None) -> World:
    if device == "cuda" and not torch.cuda.is_available():
        world = World(torch.device("cuda"), getattr(torch, dtype.replace("auto", "bfloat16")), name="GPU of 80 GB")
    else:
        world = World.detect(device, dtype, training=True)
    return replace(world, size=ranks or world.size)


def report(
    s: Planned, model: LanguageModel, data: Data, batch_at: Callable[[int], list[Draw]], done: Progress, world: World
) -> None:
    """`done` is the progress at the start, which for a branch is its parent's."""
    if data.fingerprint:  # else it has not been fetched
        say(f"\n{_example_of(data)}\n")
    warn_if_flops_are_off(model, data)
    memory = Memory(s, model, batch_at, done.steps, world)
    looped = range(max(done.shallow_steps, done.step), done.steps)
    batches = [batch_at(step) for step in looped[:: 1 + len(looped) // _STEPS_LOOKED_AT] or [0]]
    deepest, idle = _deepest_and_idle(s, model, batches, world.size)
    try:
        memory_gb, most_gb = (memory.peak(s.micro_batch, s.gradient_checkpointing, n) / 1e9 for n in (deepest, None))
        worst = f"; {most_gb:.3g} if every sequence drew {memory.depth} loops" if most_gb > memory_gb else ""
        say(f"memory  {memory_gb:.3g} GB per rank{worst}")
        if memory_gb * 1e9 > memory.limit:
            note(f"warning: a rank may use {memory.limit / 1e9:.1f} GB; see micro_batch=auto")
    except CannotEstimate as error:
        memory_gb = None
        note(str(error).partition(";")[0])
    shards_gb, checkpoints_gb = (
        _shard_bytes(data) / 1e9,
        _checkpoint_bytes(s, model, done, memory.carried * len(batches[0])) / 1e9,
    )
    say(f"disk    {shards_gb:.3g} GB of shards, {checkpoints_gb:.3g} GB of checkpoints")
    if world.size > 1:
        say(f"ranks   wait for the slowest for {idle:.1%} of a step, by their FLOPs")

    left = budget.total(batch_at, model, range(done.step, done.steps))
    figures: dict[str, float] = {"params": budget.count_parameters(model)["params"], "steps": done.steps}
    figures |= {"mean_depth": left.loops / max(left.sequences, 1)}
    figures |= {"tokens": done.tokens + left.tokens, "flops": done.flops + left.flops}
    if done.step:
        figures |= {"first_step": done.step, "steps_left": done.steps - done.step, "flops_left": left.flops}
    needs = {
        "memory_gb": memory_gb,
        "disk_gb": shards_gb + checkpoints_gb,
        "rank_rows": memory.rows,
        "idle_share": idle,
    }
    say(
        json.dumps(figures | needs | {"micro_batch": s.micro_batch, "gradient_checkpointing": s.gradient_checkpointing})
    )


def _deepest_and_idle(s: Planned, model: LanguageModel, batches: list[list[Draw]], ranks: int) -> tuple[float, float]:
    """The mean loops with gradient in the heaviest micro-batch, and 1 - the mean rank's work / the busiest rank's."""
    cost_of, loops, mean, most = budget.cost_counter(model), [], 0.0, 0.0
    for draws in batches:
        shares = split(draws, s.micro_batch, model.config, ranks, s.sharing)
        loops += [[model.config.trained_loops(draws[i].depth) for i in group] for share in shares for group in share]
        work = [cost_of([draws[i] for group in share for i in group]).flops for share in shares]
        mean, most = mean + statistics.fmean(work), most + max(work)
    deepest = max(map(max, loops)) if s.sharing == "packed" else max(map(sum, loops)) / max(map(len, loops))
    return deepest, 1 - mean / most


def _shard_bytes(data: Data) -> int:
    tokens = sum(len(each.tokens) for each in (data.train, data.val) if isinstance(each, Windows))
    return tokens * (2 if data.tokenizer.vocab_size <= 2**16 else 4)


def _checkpoint_bytes(s: Planned, model: LanguageModel, done: Progress, carried: int) -> int:
    """The most that stand at one time: the last ones, the best, and a new one before the oldest goes."""
    intervals = map(done.every, (s.save_interval, s.eval_interval))
    regular, evaluations = (math.ceil(done.steps / interval) - done.step // interval for interval in intervals)
    count = min(min(regular, s.keep_last) + 2, max(regular, evaluations)) + len(s.keep_steps)
    return count * (4 * budget.count_parameters(model)["params_trainable"] * (1 + s.copies_of_weights()) + carried)
