"""The one training loop, on one device or on many.

    python train.py config/quickstart.py
    torchrun --nproc_per_node=8 train.py config/ultron_moe.py --key=value

The rows of a step and their depths are a function of (seed, step), and the loss is a sum over the update's targets on
all ranks, divided once. So micro_batch, the number of ranks, parallel, compile and gradient_checkpointing change speed
and memory only (up to rounding, and dropout's draws), and running the same command again resumes exactly.
"""

from __future__ import annotations

if __name__ == "__main__":
    import support.starting  # noqa: F401

import functools
import math
import operator
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import nn

import configurator
from model import require
from support import archs, parallel
from support.batches import Layout, as_row, hash_ints, shuffled
from support.data.dataset import Dataset, open_data
from support.data.examples import check_row_keys
from support.data.preparation import CorpusSettings
from support.errors import UserError, explain_out_of_memory, run_script
from support.evaluate import evaluate, evenly_spaced
from support.hardware import Precision, World
from support.optim import Optimizer
from support.runs import checkpoint, dry_run, memory, plan
from support.runs.job import (
    Job,
    build_model,
    check_depth_keys,
    check_fit,
    check_trainable,
    inert_depth_keys,
    open_init_from,
    score_test_split,
)
from support.runs.model_keys import choose_model
from support.runs.run import BUDGETS, Run
from support.runs.runlog import check_trackers

_MAX_SKIPPED = 25  # updates in a row that may be skipped as not finite; float16 needs a few to find its scale


@dataclass
class LoopSettings:
    init_from: str | None = None  # start from a run, a Hub id or a Hugging Face folder
    batch_size: int = 64  # windows of text, problems or examples in one update, over all ranks
    micro_batch: int | Literal["auto"] = 8  # the most rows of seq_len tokens on a device at a time; auto: all that fit
    max_steps: int | None = None  # the budget in updates; of the three budgets, the last one given counts
    epochs: float | None = None  # the budget in passes over the data; one, if no budget is given
    max_flops: float | None = None  # the budget in FLOPs, with each step at its expected depth
    optimizer: Literal["adamw", "muon"] = "adamw"  # muon: for the blocks' matrices, with AdamW for the rest
    lr: float = 3e-4  # AdamW's peak learning rate
    muon_lr: float = 0.02  # Muon's; it follows the same schedule
    min_lr: float | None = None  # where lr ends; none: a tenth of it
    schedule: Literal["cosine", "linear", "wsd"] = "cosine"  # wsd: flat, and then linear for the cooldown
    warmup_steps: float = 0.05  # below 1, a share of the run
    weight_decay: float = 0.1  # on matrices named ...weight only; so not on norms, gates or routers
    beta1: float = 0.9  # AdamW's
    beta2: float = 0.95  # AdamW's
    eps: float = 1e-8  # AdamW's
    grad_clip: float = 1.0  # the largest gradient norm; 0: no clipping
    seed: int = 42  # of the weights, the order of the data, the depths and dropout
    device: str = "auto"  # cuda, mps or cpu
    dtype: Precision = "auto"  # of the products: float32, bfloat16 or float16
    compile: bool | Literal["auto"] = "auto"  # auto: when the run is long enough to win the time back
    parallel: Literal["ddp", "fsdp"] = "ddp"  # fsdp shards weights and optimizer state over the ranks
    gradient_checkpointing: bool | Literal["auto"] = False  # recompute blocks to save memory; auto: if that is needed
    out_dir: str = ""  # empty: runs/<config name>
    overwrite: bool = False  # start over instead of resuming
    log_interval: float = 10  # steps, or below 1 a share of the run
    eval_interval: float = 500  # steps, or below 1 a share of the run; a new best is saved
    eval_tokens: int = 1_000_000  # bounds the evaluations during the run; the last one takes the whole split
    save_interval: float = 1000  # steps, or below 1 a share of the run
    keep_last: int = 3  # checkpoints, besides the best
    wandb_project: str | None = None  # log to this project of wandb
    trackio_project: str | None = None  # log to this project of trackio
    trackio_space: str | None = None  # and show it in this Space (owner/name)
    hub_model_id: str | None = None  # mirror the run in this private Hub repository (owner/name)
    _: KW_ONLY
    cooldown: float = 0.4  # wsd: the share of the steps after the warm-up that it cools for
    loops_from: float = 0  # so many first steps run at min_loops; below 1, a share of the run
    branch_from: str | None = None  # carry on from this checkpoint of another run
    keep_steps: tuple[int, ...] = ()  # save at these steps too, and never prune them
    earlier_budgets: tuple[int, ...] = ()  # of an extended run: until step, budget, ...
    max_memory_gb: float | None = None  # that auto may fill; none: 85% of a device's
    chat_template: str | None = None  # a file, a model, plain or raw; none: the model's

    def __post_init__(self) -> None:
        positive = [*BUDGETS, "batch_size", "micro_batch", "lr", "muon_lr", "eps", "eval_tokens", "keep_last"]
        for key in [*positive, "log_interval", "eval_interval", "save_interval", "max_memory_gb"]:
            require((value := getattr(self, key)) in (None, "auto") or value > 0, f"{key}={value} must be positive")
        for key in ("warmup_steps", "weight_decay", "grad_clip", "seed", "loops_from"):
            require(getattr(self, key) >= 0, f"{key}={getattr(self, key)} must not be negative")
        for key in ("beta1", "beta2"):
            require(0 <= getattr(self, key) < 1, f"{key}={getattr(self, key)} must be at least 0 and below 1")
        require(0 <= (self.min_lr or 0) <= self.lr, f"min_lr={self.min_lr} must be between 0 and lr={self.lr}")
        require(0 < self.cooldown <= 1, f"cooldown={self.cooldown} must be above 0 and at most 1")
        require(all(step > 0 for step in self.keep_steps), "keep_steps must be positive")
        until, budgets = self.earlier_budgets[::2], self.earlier_budgets[1::2]
        are_pairs = len(until) == len(budgets) and all(map(operator.le, until, budgets))
        require(are_pairs, "earlier_budgets takes pairs of a step and a budget that reaches it")


@dataclass
class Settings(LoopSettings, CorpusSettings):
    arch: str | None = None  # a name in support/archs.py, such as ultron; none: that of init_from, or transformer
    difficulty: int | str = "2..12"  # of the problems of data=task:NAME, drawn evenly; a number, or a range
    dry_run: bool = False  # print a row of the data and what the run would cost, and train nothing
    ranks: int | None = None  # of the dry run; none: as started
    train_on: Literal["text", "assistant", "all"] = "text"  # or rows as in sft_lora.py: their answers, or all of them
    test_fraction: float = 0.1  # of those rows, held out for a test at the end
    prompt_column: str | None = None  # with response_column, for rows whose columns have other names
    response_column: str | None = None  # the answer
    packing: bool = True  # put those rows end to end; false: pad them

    def __post_init__(self) -> None:
        LoopSettings.__post_init__(self)
        CorpusSettings.__post_init__(self)
        if self.train_on != "text":
            check_row_keys(self)
        require(self.ranks is None or self.dry_run, "ranks is for dry_run=True; torchrun starts a real run's")
        require(self.ranks is None or self.ranks > 0, f"ranks={self.ranks} must be positive")


def main(argv: list[str]) -> None:
    arguments = configurator.Arguments(argv)
    arguments.check(__doc__, [Settings, *archs.schemas()])
    s, job, data, world = make_job(arguments)
    if s.dry_run:
        dry_run.report(s, job, data, world, Steps(s, job))
    else:
        train(s, job, world)


def make_job(arguments: configurator.Arguments, with_weights: bool = True) -> tuple[Settings, Job, Dataset, World]:
    # Settings
    s: Settings = read_settings(arguments, Settings, "train")
    world = dry_run.imagine_world(s) if s.dry_run else World.detect(s.device, s.dtype, training=True)
    base = open_init_from(s.init_from, s.out_dir, s.overwrite) if s.init_from else None
    arch, config, model_keys = choose_model(arguments, s.arch, base)
    check_trainable(arch, config, base)
    check_depth_keys(s, arguments, config, draws_depths=config.depth_sampling != "fixed")
    s.arch = arch if arch in archs.ARCHS else None  # one that is only ever loaded, such as gpt2, is no value of the key

    # Data, and then the model, whose vocabulary is the data's
    read = dry_run.imagine_data if s.dry_run else open_data
    data = read(s, arguments, config.seq_len, base.read_tokenizer() if base else None)
    check_fit(s.data, data, config)
    config.vocab_size = config.vocab_size if base else data.tokenizer.vocab_size
    model = build_model(arch, config, base, s.seed, with_weights and not s.dry_run)
    job = Job(arch, model, data.tokenizer, data.train, data.val, data.fingerprint, model_keys, base)
    job.packing, job.report = data.packing, data.report
    if data.test:
        job.finish = lambda _, score: score_test_split(score, data.test)
    return s, job, data, world


def train(s: LoopSettings, job: Job, world: World) -> None:
    steps = Steps(s, job)
    run = Run(s, job, world, steps.count, steps.budget)
    with world.connected(), run.open():  # finds the checkpoint to resume, or to branch from
        if not run.finished:
            with explain_out_of_memory("lower micro_batch, or pass --gradient_checkpointing=True"):
                loop(run, steps)
    run.publish()  # by the first rank alone, however long it takes


def loop(run: Run, steps: Steps) -> None:
    s, job, progress = run.settings, run.job, run.progress

    # Before the first update
    module, optimizer = set_up(run, steps)
    layout = Layout(run.world, run.fit.micro_batch, job.model.config.seq_len, job.packing)
    score = functools.partial(evaluate, job.model, job.tokenizer, layout=run.interruptible(layout))
    val_is_sampled = len(evenly_spaced(job.val, s.eval_tokens)) < len(job.val)
    if job.base and not run.resumed:
        limits = [s.eval_tokens, None] if val_is_sampled else [None]
        progress.base_val_loss = [job.score_as_base(score, job.val, max_tokens=n)["loss"] for n in limits]
        run.say(f"the base model has val_loss {progress.base_val_loss[-1]:.4f}")

    scores = None
    if progress.owes_evaluation:
        scores = run.validate(score)
        run.amend()

    with run.catching_signals():
        run.start_clock()
        while progress.step < steps.count:
            # Update
            values = update(run, steps, layout, module, optimizer)

            # Most steps end here, without waiting for the device. On the last one, everything is due
            logs = run.is_due(s.log_interval) or progress.step == 1
            evaluates = run.is_due(s.eval_interval)
            saves = run.is_due(s.save_interval) or progress.step in progress.kept_steps
            if not (logs or evaluates or saves or run.must_stop()):
                continue
            run.stop_clock()

            # Log
            progress.skipped += optimizer.newly_skipped()
            if optimizer.skipped_in_a_row() >= min(_MAX_SKIPPED, steps.count):
                raise UserError(
                    f"the loss or its gradient was not finite in the last {optimizer.skipped_in_a_row()} updates, none "
                    "of which reached the weights; try a lower lr, or another dtype"
                )
            if logs:
                run.log_step(values)

            # Evaluate, unless a signal is waiting
            if evaluates:
                scores = run.validate(score)

            # Save, and stop if a signal asked for that
            stopping = run.must_stop()
            if saves or stopping or progress.best_step == progress.step:
                run.save(optimizer)
            if stopping:
                run.stop()
            run.start_clock()

        # After the last update: the whole validation split, unless it has just been scored with these very weights
        extra = job.finish(run, score) if job.finish else {}  # a fine-tune goes back to its best adapter here
        went_back = job.finish and progress.best_step != progress.step
        if scores is None or val_is_sampled or went_back:
            scores = score(job.val)
    if not math.isfinite(scores["loss"]):
        raise UserError("the run diverged: its validation loss is not finite. Try a lower lr")
    run.finish(scores, extra)


def update(run: Run, steps: Steps, layout: Layout, module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """One optimizer update. What it returns is still on the device, which the host has not waited for."""
    s, job, world, progress = run.settings, run.job, run.world, run.progress

    # The batch: every rank knows all of its rows, and so the number of targets to divide by
    indices, depths = steps.rows(progress.step)
    sizes = [job.train.size(i) for i in indices]  # (inputs, targets) of each row
    n_targets = sum(targets for _, targets in sizes)
    torch.manual_seed(hash_ints(s.seed, progress.step, world.rank))  # for dropout

    # Forward and backward, over this rank's micro-batches
    sums: dict[str, Any] = {}
    # The ranks' gradients will be averaged, and we want their sum. The optimizer's scale is 1, except in float16.
    to_mean = world.size / n_targets
    # A rank that has run out of rows gets a filler with no targets, so that all make equally many passes.
    for batch, is_real, is_last in layout.deal(job.train, indices, depths):
        with parallel.reducing(module, now=is_last):
            with world.autocast():
                out = module(batch)
            objective = out.pop("objective")  # the cross-entropy and the model's penalty, summed over the targets
            (objective * optimizer.scale * to_mean).backward()
        sums = {key: sums.get(key, 0) + is_real * value.float() for key, value in out.items()}
    sums = world.sum(sums)

    # The step (support/optim.py): clip the gradient, apply AdamW or Muon unless it is not finite, and clear it
    progress.lr = learning_rate(s, progress.step, steps.count)
    grad_norm, applied = optimizer.step(sums["loss"], progress.lr)

    # What moves without a gradient, such as the experts' balance
    tally = torch.where(applied, sums["tally"], 0) if "tally" in sums else None
    with torch.no_grad():
        logged = job.model.after_update(tally)

    # The accounts
    progress.step += 1
    progress.tokens += sum(inputs for inputs, _ in sizes)
    progress.flops += sum(map(steps.flops, sizes, depths))
    return {"loss": sums["loss"] / n_targets, "grad_norm": grad_norm, "mean_depth": sums["depth"] / n_targets} | logged


def learning_rate(s: LoopSettings, step: int, steps: int) -> float:
    """For the update that follows `step` finished ones."""
    for until, budget in zip(s.earlier_budgets[::2], s.earlier_budgets[1::2], strict=True):
        if step < until:  # an extended run's config.json repeats the schedules that the run really had
            steps = budget
            break
    warmup = int(s.warmup_steps if s.warmup_steps >= 1 else s.warmup_steps * steps)
    if step < warmup:
        return s.lr * (step + 1) / warmup
    share = (step - warmup) / (steps - warmup)  # of the way from the warm-up's end to the run's
    height = {
        "cosine": (1 + math.cos(math.pi * share)) / 2,
        "linear": 1 - share,
        "wsd": min(1, (1 - share) / s.cooldown),
    }
    floor = s.lr / 10 if s.min_lr is None else s.min_lr
    return floor + (s.lr - floor) * height[s.schedule]


class Steps:
    """What each step trains on. It is known before any folder is opened, and so is the number of steps."""

    def __init__(self, s: LoopSettings, job: Job) -> None:
        self.s, self.job, self.model = s, job, job.model
        self._by_difficulty = job.model.config.depth_sampling == "difficulty" and not job.lora
        self._cost = plan.Cost(job.model)

        # What a step costs, from a sample of the rows and of the draws
        sample = evenly_spaced(job.train, 64 * job.model.config.seq_len)
        sizes = [job.train.size(i) for i in sample]
        difficulties, draws = [self._difficulty(i) for i in sample], self._draw(100_000, seed=0)
        self.greatest_depth = self._depth(max(difficulties), max(draws))
        self.mean_tokens = s.batch_size * sum(inputs for inputs, _ in sizes) / len(sizes)
        looped = s.batch_size * self._cost.expected(sizes, difficulties, draws, self._depth)
        shallow = s.batch_size * sum(self.flops(size, job.model.config.min_loops) for size in sizes) / len(sizes)

        loops_from = 0 if "loops_from" in inert_depth_keys(job.model.config) else s.loops_from
        self.budget = plan.Budget(s, len(job.train), loops_from, shallow, looped)

    @property
    def count(self) -> int:
        return self.budget.steps

    @property
    def mean_flops(self) -> float:
        return self.budget.flops / self.count

    def rows(self, step: int) -> tuple[list[int], list[int]]:
        """The indices of a step's rows, and their depths. Each epoch visits every row once, in an order of its own."""
        s, n = self.s, len(self.job.train)
        indices = [shuffled(step * s.batch_size + i, n, s.seed) for i in range(s.batch_size)]
        if step < self.budget.shallow_steps:
            return indices, [self.model.config.min_loops] * s.batch_size
        drawn = self._draw(s.batch_size, hash_ints(s.seed, step))
        return indices, [self._depth(self._difficulty(i), loops) for i, loops in zip(indices, drawn, strict=True)]

    def _depth(self, difficulty: int, drawn: int) -> int:
        return max(difficulty + drawn, self.model.config.min_loops)

    def _difficulty(self, i: int) -> int:
        return as_row(self.job.train[i]).difficulty if self._by_difficulty else 0

    def _draw(self, n: int, seed: int) -> list[int]:
        """The loops that n rows run on top of their difficulties."""
        config, generator = self.model.config, torch.Generator().manual_seed(seed)
        if self.job.lora and not self.job.lora_draws_depths:
            return [config.n_loops] * n
        if self._by_difficulty:
            return torch.randint(config.depth_slack + 1, (n,), generator=generator).tolist()
        return self.model.draw_depths(n, generator)

    def flops(self, size: tuple[int, int], depth: int) -> float:
        return self._cost.of_row(size, depth)

    def compiles(self, world: World) -> bool:
        return world.compiling_pays(self.budget.flops) if self.s.compile == "auto" else self.s.compile


# ---------------------------------------------------------------------------------------------------------------------
# Setting up: settings, devices and compilation


def read_settings(arguments: configurator.Arguments, schema: Any, default_name: str) -> Any:
    arguments.keep_last(*BUDGETS)
    if "earlier_budgets" in arguments.given and any(arguments.yields_to("earlier_budgets", key) for key in BUDGETS):
        del arguments.given["earlier_budgets"]  # they went with the config file's own budget
    s = arguments.build(schema)
    s.out_dir = s.out_dir or f"runs/{arguments.name or default_name}"
    arguments.refuse_inert({"muon_lr": "optimizer=adamw"} if s.optimizer == "adamw" else {})
    arguments.refuse_inert({"cooldown": f"schedule={s.schedule}"} if s.schedule != "wsd" else {})
    arguments.refuse_inert({"val_fraction": "val_data"} if s.val_data else {})
    arguments.note_inert({} if "RANK" in os.environ else {"parallel": "one process; start several with torchrun"})
    if "auto" not in (s.micro_batch, s.gradient_checkpointing) and not getattr(s, "dry_run", False):
        arguments.refuse_inert({"max_memory_gb": "micro_batch and gradient_checkpointing, neither of which is auto"})
    check_trackers(s)
    return s


def set_up(run: Run, steps: Steps) -> tuple[nn.Module, Optimizer]:
    """Put the model on its devices, as it starts or as it was saved. Returns the module to call, and its optimizer."""
    s, world, model = run.settings, run.world, run.job.model
    sharded = s.parallel == "fsdp" and torch.distributed.is_initialized()
    compiled = steps.compiles(world)
    run.say_plan(steps.mean_tokens, steps.mean_flops, compiled, sharded)
    estimate = memory.Memory(s, run.job, world, steps.greatest_depth)
    run.fit = memory.fit(s, estimate)
    run.say(run.fit.describe(s, estimate))
    parallel.place(model, run.weights(), world, sharded)
    world.wait()  # for a rank that had to download them
    for block in model.blocks():
        block.checkpointed = run.fit.gradient_checkpointing
    if compiled:
        parallel.compile_blocks(model)
    module = parallel.replicate(model, world, sharded)
    optimizer = Optimizer(model, s, world)
    if run.resumed:
        optimizer.load_state_dict(checkpoint.read_tensors(run.resumed, "optimizer"))
        next_lr = learning_rate(s, min(run.progress.step, steps.count - 1), steps.count)
        run.say(f"resuming from step {run.progress.step}; lr goes from {run.progress.lr:.3g} to {next_lr:.3g}")
        run.say_if_branch_departs(learning_rate)
    return module, optimizer


if __name__ == "__main__":
    run_script(main)
