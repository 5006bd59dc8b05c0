"""What a run would cost, said before it starts: on any machine, for any number of ranks, with no corpus fetched."""

import dataclasses
import json
import math
import statistics

import torch

from support.data.batches import Layout, Shares
from support.data.dataset import Data
from support.data.sequences import Windows
from support.errors import note, say
from support.hardware import World
from support.plan import Plan
from support.runs import memory
from support.runs.checkpoint import Progress
from support.runs.flop_check import warn_if_flops_are_off
from support.runs.resuming import Start, find_start

_STEPS_LOOKED_AT = 100


class _AbsentGPU(World):
    """What `--device=cuda` means to a dry run on a machine that has none."""

    name = "GPU of 80 GB"

    def memory(self) -> float:
        return 80e9

    def compiling_pays(self, flops: float) -> bool:
        return flops / self.size > 1e16


def report(plan: Plan) -> None:
    s, world = plan.s, _world_for(plan)
    start = find_start(plan, s.overwrite) if s.branch_from else Start(Progress(plan.steps, plan.shallow_steps))
    plan, done = start.applied_to(plan), start.progress  # a branch starts at its parent's step
    model, data = plan.experiment.model, plan.experiment.data
    steps_left, flops_left = plan.steps - done.step, plan.flops(done.step)
    if data.fingerprint:
        say(data.train.show(0, data.tokenizer) + "\n")
    say(plan.describe(world, s.parallel == "fsdp"))
    if s.branch_from:
        say(f"branch  from step {done.step:,}: {steps_left:,} steps and {flops_left:.3g} FLOPs are left to train")
    estimate = memory.Memory(plan, world)
    fit = memory.fit(estimate)
    warn_if_flops_are_off(model, data.train.size(0)[0])

    layout = Layout(world, fit.micro_batch, model.config, data.packing)
    looped = range(max(plan.shallow_steps, done.step), plan.steps)[:_STEPS_LOOKED_AT]
    steps = [layout.shares(data.train, *plan.batch(step)) for step in looped]
    try:
        memory_gb, most_gb = estimate.peak(*fit, _deepest(steps, layout)) / 1e9, estimate.peak(*fit) / 1e9
        worst = f"; {most_gb:.3g} if every sequence drew {estimate.depth} loops" if most_gb > memory_gb else ""
        say(f"memory  {memory_gb:.3g} GB per rank{worst}")
    except memory.CannotEstimate as error:
        memory_gb = None
        note(str(error).partition(";")[0])
    shards_gb, checkpoints_gb = _shard_bytes(data) / 1e9, _checkpoint_bytes(plan, done.step) / 1e9
    say(f"disk    {shards_gb:.3g} GB of shards, {checkpoints_gb:.3g} GB of checkpoints")
    idle = _idle_share(steps, plan)
    if world.size > 1:
        say(f"ranks   wait for the slowest for {idle:.1%} of a step, by their FLOPs")

    if s.micro_batch != "auto" and s.micro_batch > estimate.rank_rows:
        note(f"warning: micro_batch={s.micro_batch} is more than a rank's {estimate.rows} sequences, and gains nothing")
    if world.size > s.batch_size or idle > 0.2:
        why = ": some would get no sequence" if world.size > s.batch_size else " to be shared evenly"
        note(f"warning: {world.size} ranks are too many for batch_size={s.batch_size}{why}")
    if memory_gb and memory_gb * 1e9 > estimate.limit and "auto" not in (s.micro_batch, s.gradient_checkpointing):
        note(f"warning: a rank may use {estimate.limit / 1e9:.1f} GB; try --micro_batch=auto")

    figures = {"params": plan.experiment.params["params"], "steps": plan.steps, "mean_depth": plan.average.depth}
    figures |= {"tokens": done.tokens + round(steps_left * plan.average.tokens), "flops": done.flops + flops_left}
    if s.branch_from:
        figures |= {"first_step": done.step, "steps_left": steps_left, "flops_left": flops_left}
    needs = {"memory_gb": memory_gb, "disk_gb": shards_gb + checkpoints_gb, **fit._asdict()}
    say(json.dumps(figures | needs | {"rank_rows": estimate.rows, "idle_share": idle}))


def _world_for(plan: Plan) -> World:
    s = plan.s
    if s.device == "cuda" and not torch.cuda.is_available():
        world: World = _AbsentGPU(torch.device("cuda"), getattr(torch, s.dtype.replace("auto", "bfloat16")))
    else:
        world = World.detect(s.device, s.dtype, training=True)
    return dataclasses.replace(world, size=s.ranks or world.size)


def _shard_bytes(data: Data) -> int:
    tokens = sum(len(split.tokens) for split in (data.train, data.val) if isinstance(split, Windows))
    return tokens * (2 if data.tokenizer.vocab_size <= 2**16 else 4)


def _checkpoint_bytes(plan: Plan, first_step: int) -> int:
    """The most that stand at one time: the last ones, the best, and a new one before the oldest goes."""
    s = plan.s
    intervals = map(plan.every, (s.save_interval, s.eval_interval))
    regular, evaluations = (math.ceil(plan.steps / interval) - first_step // interval for interval in intervals)
    count = min(min(regular, s.keep_last) + 2, max(regular, evaluations)) + len(s.keep_steps)
    return count * 4 * plan.experiment.params["params_trainable"] * (2 if s.optimizer == "muon" else 3)


def _deepest(steps: list[Shares], layout: Layout) -> float:
    """The loops with gradient in the heaviest micro-batch, as a mean over the sequences of a full one."""
    batches = [batch for step in steps for share in step for batch in share]
    loops = [[layout.config.trained_loops(job.depth) for job in batch] for batch in batches]
    return max(map(max, loops)) if layout.packing else max(map(sum, loops)) / max(map(len, loops))


def _idle_share(steps: list[Shares], plan: Plan) -> float:
    """1 - the mean rank's work / the busiest rank's."""
    size, mean, most = plan.experiment.data.train.size, 0.0, 0.0
    for step in steps:
        work = [sum(plan.flops_of(size(job.number), job.depth) for batch in share for job in batch) for share in step]
        mean, most = mean + statistics.fmean(work), most + max(work)
    return 1 - mean / most
