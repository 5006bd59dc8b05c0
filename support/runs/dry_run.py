"""What a run would cost, said before it starts: on any machine, for any number of ranks, with no corpus fetched."""

import dataclasses
import json
import math
import statistics
from typing import Any

import torch

from configurator import Arguments
from support.batches import Layout, Windows
from support.data.dataset import Dataset, open_data
from support.data.preparation import MAX_VAL_TOKENS
from support.data.sources import is_remote
from support.data.tokenizer import Tokenizer, load_tokenizer
from support.errors import note
from support.hardware import World
from support.runs import memory
from support.runs.flop_check import _warn_if_flops_are_off
from support.runs.job import Job
from support.runs.run import Run

_STEPS_LOOKED_AT = 100
_GPT2_VOCABULARY = 50_257
_Step = list[list[list[Any]]]  # the sequences of each micro-batch of each rank


class _AbsentGPU(World):
    """What `--device=cuda` means to a dry run on a machine that has none."""

    name = "GPU of 80 GB"

    def memory(self) -> float:
        return 80e9

    def compiling_pays(self, flops: float) -> bool:
        return flops / self.size > 1e16


def imagine_world(s: Any) -> World:
    if s.device == "cuda" and not torch.cuda.is_available():
        world: World = _AbsentGPU(torch.device("cuda"), getattr(torch, s.dtype.replace("auto", "bfloat16")))
    else:
        world = World.detect(s.device, s.dtype, training=True)
    return dataclasses.replace(world, size=s.ranks or world.size)


class _UnreadGPT2(Tokenizer):
    name, eos, pieces = "gpt2", None, [b""] * _GPT2_VOCABULARY


def imagine_data(s: Any, arguments: Arguments, seq_len: int, tokenizer: Tokenizer | None, grid: str = "") -> Dataset:
    """The real data if it is at hand, or if the number of steps depends on it. Else only its size."""
    is_text = getattr(s, "train_on", "text") == "text" and s.tokenizer != "char"
    if not (is_text and is_remote(s.data) and (s.max_tokens or s.max_steps or s.max_flops)):
        return open_data(s, arguments, seq_len, tokenizer, grid)
    if tokenizer is None:
        tokenizer = _UnreadGPT2({}) if s.tokenizer in (None, "gpt2") else load_tokenizer(s.tokenizer)
    train = Windows(range(s.max_tokens or (s.max_steps or 1) * s.batch_size * seq_len + 1), seq_len, ragged=False)
    val = Windows(range(int(min(MAX_VAL_TOKENS, s.val_fraction * len(train.tokens)) + 2)), seq_len, ragged=True)
    size = f"max_tokens={s.max_tokens:,}" if s.max_tokens else "no max_tokens, so its epochs and its disk are not known"
    note(f"{s.data} was not fetched; it is taken to have {size}")
    return Dataset(tokenizer, train, val, fingerprint="")


def report(s: Any, job: Job, data: Dataset, world: World, steps: Any, schedule: Any = None) -> None:
    """`schedule` is train.py's learning_rate, with which a branch is compared with a run from the start."""
    run = Run(dataclasses.replace(s, hub_model_id=None), job, world, steps.count, steps.budget)
    if s.branch_from:
        run._imagine_branch()
    estimate = memory.Memory(s, job, world, steps.greatest_depth)
    fit = memory.fit(s, estimate)
    if data.fingerprint:
        run.say(data.show(data.train[0]) + "\n")
    run.say_plan(steps.mean_tokens, steps.mean_flops, steps.compiles(world), s.parallel == "fsdp")
    if depths := steps._describe_depths():
        run.say(depths)
    start = run.progress  # a branch's, at its parent's step
    steps_left, flops_left = steps.count - start.step, steps.budget._flops_from(start.step)
    if s.branch_from:
        run.say(f"branch  from step {start.step:,}: {steps_left:,} steps and {flops_left:.3g} FLOPs are left to train")
    if schedule:
        run.say_if_branch_departs(schedule)
    run.say(fit.describe(s, estimate))
    _warn_if_flops_are_off(job.model, job.train.size(0)[0])

    layout = Layout(world, fit.micro_batch, job.model.config.seq_len, job.packing)._for_model(job.model.config)
    looped = range(max(steps.budget.shallow_steps, start.step), steps.count)[:_STEPS_LOOKED_AT]
    dealt = [layout.shares(job.train, *steps.rows(step)) for step in looped]
    try:
        memory_gb = estimate.peak(fit.micro_batch, fit.gradient_checkpointing, _deepest(dealt, job)) / 1e9
        most_gb = estimate.peak(fit.micro_batch, fit.gradient_checkpointing) / 1e9
        worst = f"; {most_gb:.3g} if every sequence drew {estimate.depth} loops" if most_gb > memory_gb else ""
        run.say(f"memory  {memory_gb:.3g} GB per rank{worst}")
    except memory.CannotEstimate as error:
        memory_gb = None
        note(str(error).partition(";")[0])
    shards_gb, checkpoints_gb = _shards(data) / 1e9, _checkpoints(s, job, steps.count, start.step) / 1e9
    run.say(f"disk    {shards_gb:.3g} GB of shards, {checkpoints_gb:.3g} GB of checkpoints")
    idle = _idle_share(dealt, steps)
    if world.size > 1:
        run.say(f"ranks   wait for the slowest for {idle:.1%} of a step, by their FLOPs")

    if s.micro_batch != "auto" and s.micro_batch > estimate.rank_rows:
        note(f"warning: micro_batch={s.micro_batch} is more than a rank's {estimate.rows} sequences, and gains nothing")
    if world.size > s.batch_size:
        note(f"warning: {world.size} ranks are too many for batch_size={s.batch_size}: some would get no sequence")
    elif idle > 0.2:
        note(f"warning: {world.size} ranks are too many for batch_size={s.batch_size} to be shared evenly")
    if memory_gb and memory_gb * 1e9 > estimate.limit and "auto" not in (s.micro_batch, s.gradient_checkpointing):
        note(f"warning: a rank may use {estimate.limit / 1e9:.1f} GB; try --micro_batch=auto")

    figures = {"params": job.params["params"], "steps": steps.count, "mean_depth": steps._mean_depth}
    figures |= {"tokens": start.tokens + round(steps_left * steps.mean_tokens), "flops": start.flops + flops_left}
    figures |= {"first_step": start.step, "steps_left": steps_left, "flops_left": flops_left} if s.branch_from else {}
    figures |= {"memory_gb": memory_gb, "disk_gb": shards_gb + checkpoints_gb}
    run.say(json.dumps(figures | dataclasses.asdict(fit) | {"rank_rows": estimate.rows, "idle_share": idle}))


def _shards(data: Dataset) -> int:
    tokens = sum(len(rows.tokens) for rows in (data.train, data.val) if isinstance(rows, Windows))
    return tokens * (2 if data.tokenizer.vocab_size <= 2**16 else 4)


def _checkpoints(s: Any, job: Job, steps: int, first_step: int) -> int:
    """The most that stand at one time: the last ones, the best, and a new one before the oldest goes."""
    intervals = [math.ceil(n if n >= 1 else n * steps) for n in (s.save_interval, s.eval_interval)]
    regular, evaluations = (math.ceil(steps / interval) - first_step // interval for interval in intervals)
    count = min(min(regular, s.keep_last) + 2, max(regular, evaluations)) + len(s.keep_steps)
    return count * 4 * job.params["params_trainable"] * (2 if s.optimizer == "muon" else 3)


def _deepest(dealt: list[_Step], job: Job) -> float:
    """The loops with gradient in the heaviest micro-batch, as a mean over the sequences of a full one."""
    batches = [batch for step in dealt for share in step for batch in share]
    most = job.model.config.backprop_loops or math.inf
    if job.packing:
        return max(min(batch[0].depth, most) for batch in batches)
    return max(sum(min(row.depth, most) for row in batch) for batch in batches) / max(map(len, batches))


def _idle_share(dealt: list[_Step], steps: Any) -> float:
    """1 - the mean rank's work / the busiest rank's."""
    rows, mean, most = steps.job.train, 0.0, 0.0
    for step in dealt:
        work = [sum(steps.flops(rows.size(j.row), j.depth) for batch in share for j in batch) for share in step]
        mean, most = mean + statistics.fmean(work), most + max(work)
    return 1 - mean / most
