"""The training loop of every model, on one device or on many.

    python train.py config/quickstart.py
    torchrun --nproc_per_node=8 train.py config/ultron_moe.py --key=value

A step's sequences and their depths depend only on (seed, step), and the loss is the mean over the targets of all ranks.
So micro_batch, the number of ranks, parallel, compile and gradient_checkpointing change only speed and memory (apart
from rounding and dropout masks). Running the same command again resumes exactly.
"""

from __future__ import annotations

if __name__ == "__main__":
    import support.starting  # noqa: F401 (Ctrl-C during the slow imports then exits quietly)

import functools
import math
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import configurator
from support import archs, parallel, whole_loop
from support.batches import Layout, hash_ints
from support.data.dataset import Dataset, open_data
from support.data.preparation import CorpusSettings
from support.errors import explain_out_of_memory, run_script
from support.evaluate import evaluate
from support.hardware import Precision, World
from support.optim import Optimizer
from support.runs import checkpoint, dry_run
from support.runs.checks import _check_loop_settings, _check_model, _check_train_settings, check_fit, read_settings
from support.runs.job import Job, build_model, open_init_from, score_test_split
from support.runs.model_keys import choose_model
from support.runs.plan import Steps, _budget_at
from support.runs.run import Run
from support.runs.stages import _check_skipped_updates, _finish, _fit_into_memory, _print_plan, _score_base_model

# The hyperparameters. Each is an option of the command line and of config files. The model's are in its own file, and
# the data's in support/data/preparation.py.


@dataclass
class LoopSettings:
    """For the training loop, which sft_lora.py uses too."""

    init_from: str | None = None  # start from a run, a Hub id or a Hugging Face folder
    batch_size: int = 64  # sequences in one update, over all ranks
    micro_batch: int | Literal["auto"] = 8  # sequences on a device at a time; auto: as many as fit
    max_steps: int | None = None  # the budget in updates; of these three budgets, the one that you set last wins
    epochs: float | None = None  # the budget in passes over the data; 1 if no budget is given
    max_flops: float | None = None  # the budget in FLOPs, with each step at its expected depth
    optimizer: Literal["adamw", "muon"] = "adamw"  # muon: Muon for the blocks' matrices, and AdamW for the rest
    lr: float = 3e-4  # AdamW's peak learning rate
    muon_lr: float = 0.02  # Muon's peak learning rate; it follows the same schedule
    min_lr: float | None = None  # the final learning rate; none: lr / 10
    schedule: Literal["cosine", "linear", "wsd"] = "cosine"  # wsd: constant, then a linear cooldown
    warmup_steps: float = 0.05  # steps, or if below 1 a fraction of the run
    weight_decay: float = 0.1  # on matrices named ...weight only, so not on norms, gates or routers
    beta1: float = 0.9  # AdamW's
    beta2: float = 0.95  # AdamW's
    eps: float = 1e-8  # AdamW's
    grad_clip: float = 1.0  # the largest gradient norm; 0: no clipping
    seed: int = 42  # of the weights, the order of the data, the depths and dropout
    device: str = "auto"  # cuda, mps or cpu
    dtype: Precision = "auto"  # of the matmuls: float32, bfloat16 or float16
    compile: bool | Literal["auto"] = "auto"  # auto: if the run is long enough to repay the compile time
    parallel: Literal["ddp", "fsdp"] = "ddp"  # fsdp shards weights and optimizer state over the ranks
    gradient_checkpointing: bool | Literal["auto"] = False  # recompute blocks to save memory; auto: if that is needed
    out_dir: str = ""  # empty: runs/<config name>
    overwrite: bool = False  # start over instead of resuming
    log_interval: float = 10  # steps, or if below 1 a fraction of the run
    eval_interval: float = 500  # steps, or if below 1 a fraction of the run; a new best model is saved
    eval_tokens: int = 1_000_000  # the size of the evaluations during the run; the final one uses the whole split
    save_interval: float = 1000  # steps, or if below 1 a fraction of the run
    keep_last: int = 3  # checkpoints to keep, besides the best
    wandb_project: str | None = None  # log to this wandb project
    trackio_project: str | None = None  # log to this trackio project
    trackio_space: str | None = None  # and show it in this Space (owner/name)
    hub_model_id: str | None = None  # mirror the run in this private Hub repository (owner/name)
    _: KW_ONLY
    cooldown: float = 0.4  # wsd: the fraction of the steps after the warm-up in which the learning rate decays
    loops_from: float = 0  # train at min_loops until this step; if below 1, a fraction of the run
    branch_from: str | None = None  # continue from this checkpoint of another run
    keep_steps: tuple[int, ...] = ()  # also save at these steps, and never prune those checkpoints
    earlier_budgets: tuple[int, ...] = ()  # written when a run is extended: pairs of a step and the budget until then
    max_memory_gb: float | None = None  # the memory that auto may fill; none: 85% of the device's
    chat_template: str | None = None  # a file, a model, plain or raw; none: the model's own

    def __post_init__(self) -> None:
        _check_loop_settings(self)


@dataclass
class Settings(LoopSettings, CorpusSettings):
    arch: str | None = None  # a name in support/archs.py, such as ultron; none: that of init_from, or transformer
    difficulty: int | str = "2..12"  # of the problems of data=task:NAME: a number, or a range to draw from
    dry_run: bool = False  # print an example of the data and what the run would cost, and train nothing
    ranks: int | None = None  # the number of ranks that a dry run plans for, up to 4,096
    train_on: Literal["text", "assistant", "all", "cells"] = "text"  # assistant, all: chat data; cells: boards
    test_fraction: float = 0.1  # of chat data or boards, held out for a test at the end
    prompt_column: str | None = None  # with response_column, for chat data or boards whose columns have other names
    response_column: str | None = None  # the column of the answers
    packing: bool = True  # pack chat examples end to end; false: pad them
    _: KW_ONLY
    augment: Literal["sudoku", "square"] | None = None  # train on each board under a random one of these symmetries
    reveal: float = 0.0  # in training, up to this fraction of a board's cells show their answers, and mostly far fewer

    def __post_init__(self) -> None:
        _check_train_settings(self)


def main(argv: list[str]) -> None:
    arguments = configurator.Arguments(argv)
    arguments.check(__doc__, [Settings, *archs.schemas()])
    s, job, data, world = make_job(arguments)
    if s.dry_run:
        dry_run.report(s, job, data, world, Steps(s, job), learning_rate)
    else:
        train(s, job, world)


def make_job(arguments: configurator.Arguments, with_weights: bool = True) -> tuple[Settings, Job, Dataset, World]:
    """The settings, a Job (the model with its data), and this process's device, dtype and rank."""
    s: Settings = read_settings(arguments, Settings, "train")
    world = dry_run.imagine_world(s) if s.dry_run else World.detect(s.device, s.dtype, training=True)
    base = open_init_from(s.init_from, s.out_dir, s.overwrite) if s.init_from else None
    arch, config, model_options = choose_model(arguments, s.arch, base)
    _check_model(s, arguments, arch, config, base)

    # Text is tokenized once, into shards of uint16. data.train[i] is then the i-th window of seq_len + 1 tokens, read
    # with np.memmap (Windows and Tokens, in support/batches.py). Tasks and chat data are indexed in the same way.
    read = dry_run.imagine_data if s.dry_run else open_data
    data = read(s, arguments, config.seq_len, base.read_tokenizer() if base else None, config.grid)
    check_fit(s.data, data, config)

    # The model comes second, because a new one takes its vocabulary from the data
    if not base:
        config.vocab_size = data.tokenizer.vocab_size
    model = build_model(arch, config, base, s.seed, with_weights and not s.dry_run)

    job = Job(arch, model, data.tokenizer, data.train, data.val, data.fingerprint, model_options, base)
    job.packing, job.report, job._flags = data.packing, data.report, set(filter(arguments.is_flag, model_options))
    if data.test:
        job.finish = lambda _, score: score_test_split(score, data.test)
    return s, job, data, world


def train(s: LoopSettings, job: Job, world: World) -> None:
    steps = Steps(s, job)  # how many steps the budget buys, and the sequences and depths of each
    run = Run(s, job, world, steps.count, steps.budget)  # the folder, with its log and its checkpoints
    with world.connected(), run.open():  # join the process group, and find the checkpoint to resume from
        if not run.finished:
            with explain_out_of_memory("lower micro_batch, or pass --gradient_checkpointing=True"):
                loop(run, steps)
    run.publish()  # to the Hub, if hub_model_id is set


def set_up(run: Run, steps: Steps) -> tuple[nn.Module, Optimizer]:
    """Returns the module to call in training, and its optimizer."""
    s, world, model = run.settings, run.world, run.job.model
    use_fsdp = dist.is_initialized() and s.parallel == "fsdp"
    use_compile = steps.compiles(world)
    _print_plan(run, steps, use_compile, use_fsdp, learning_rate)
    run.fit = _fit_into_memory(run, steps)  # micro_batch and gradient_checkpointing, with any "auto" resolved

    # Load the weights onto the device. FSDP shards each block as it is loaded
    parallel.place(model, run.weights(), world, shard=use_fsdp)
    world.wait()  # for a rank that had to download them
    for block in model.blocks():
        block.checkpointed = run.fit.gradient_checkpointing

    # Compile each block once, however often the loop runs it. If all sequences have one depth, the shapes are fixed, so
    # the model's function for one loop is compiled as one call. FSDP can't do that: it gathers weights between blocks.
    if use_compile:
        has_one_depth = model._has_one_depth()
        for part in model.compilable():
            part.forward = parallel._for_training(torch.compile(part.forward), dynamic_batch=not has_one_depth)
        if has_one_depth and not use_fsdp and whole_loop._is_worth_compiling(model):
            whole_loop._use_for_training(model, torch.compile(whole_loop._one_loop))

    # Every rank has built the same weights from the seed, so DDP need not broadcast them
    module: nn.Module = model
    if dist.is_initialized() and not use_fsdp:
        module = DistributedDataParallel(model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True)

    optimizer = Optimizer(model, s, world)
    if run.resumed:
        optimizer.load_state_dict(checkpoint.read_tensors(run.resumed, "optimizer"))
    return module, optimizer


def loop(run: Run, steps: Steps) -> None:
    s, job, progress = run.settings, run.job, run.progress
    module, optimizer = set_up(run, steps)
    config = job.model.config
    layout = Layout(run.world, run.fit.micro_batch, config.seq_len, job.packing)._for_model(config)  # of micro-batches
    score = functools.partial(evaluate, job.model, job.tokenizer, layout=run.interruptible(layout))
    scores = _score_base_model(run, score)

    with run.catching_signals():  # Ctrl-C or SIGTERM lets the step finish, and then saves
        run.start_clock()
        while progress.step < steps.count:
            metrics = update(run, steps, layout, module, optimizer)

            # Most steps end here, without waiting for the GPU. On the last step everything is due
            log_now = run.is_due(s.log_interval) or progress.step == 1
            evaluate_now = run.is_due(s.eval_interval)
            save_now = run.is_due(s.save_interval) or progress.step in progress.kept_steps
            if not (log_now or evaluate_now or save_now or run.must_stop()):
                continue

            run.stop_clock()
            _check_skipped_updates(run, optimizer)
            if log_now:
                run.log_step(metrics)
            if evaluate_now:
                scores = run.validate(score)
            stop_now = run.must_stop()
            if save_now or stop_now or progress.best_step == progress.step:
                run.save(optimizer)
            if stop_now:
                run.stop()
            run.start_clock()

        _finish(run, score, scores)  # scores the whole validation split, and writes the summary


def update(run: Run, steps: Steps, layout: Layout, module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """One optimizer step. The metrics that it returns are still on the device, so nothing here waits for the GPU."""
    s, job, world, progress = run.settings, run.job, run.world, run.progress

    # Every rank knows the whole batch, and so the number of targets to divide the loss by
    indices, depths = steps.rows(progress.step)  # which sequences of job.train, and how many loops each gets
    sizes = [job.train.size(i) for i in indices]  # (inputs, targets) of each
    n_targets = sum(targets for _, targets in sizes)
    to_mean = world.size / n_targets  # the mean over all ranks' targets; world.size undoes the all-reduce's averaging
    torch.manual_seed(hash_ints(s.seed, progress.step, world.rank))  # for dropout

    # Forward and backward over this rank's micro-batches, read from the memory-mapped shards. All ranks make equally
    # many passes: one that has run out of sequences gets a filler with no targets.
    sums: dict[str, Any] = {}
    for batch, is_real, is_last in layout.deal(job.train, indices, depths):
        # The gradients are all-reduced inside backward(): by DDP only on the last micro-batch, by FSDP on each
        with module.no_sync() if isinstance(module, DistributedDataParallel) and not is_last else nullcontext():
            with torch.autocast(world.device.type, world.dtype, enabled=world.dtype != torch.float32):
                out = module(batch)
            objective = out.pop("objective")  # the cross-entropy plus the model's penalty, summed over the targets
            (objective * optimizer.scale * to_mean).backward()  # the loss scale is 1, except in float16
        for name, value in out.items():
            sums[name] = sums.get(name, 0) + is_real * value.float()
    sums = world.sum(sums)

    # Clip, step AdamW or Muon, and zero the gradients (support/optim.py). An inf or NaN loss or gradient skips the step
    progress.lr = learning_rate(s, progress.step, steps.count)
    grad_norm, applied = optimizer.step(sums["loss"], progress.lr)

    # Updates that use no gradient: Ultron moves each expert's selection bias by that expert's count of tokens
    tally = torch.where(applied, sums["tally"], 0) if "tally" in sums else None
    with torch.no_grad():
        model_metrics = job.model.after_update(tally)

    progress.step += 1
    progress.tokens += sum(inputs for inputs, _ in sizes)
    progress.flops += sum(map(steps.flops, sizes, depths))
    means = {name: total / n_targets for name, total in sums.items() if name != "tally"}  # the model may add its own
    return {"loss": means.pop("loss"), "grad_norm": grad_norm, "mean_depth": means.pop("depth")} | means | model_metrics


def learning_rate(s: LoopSettings, step: int, steps: int) -> float:
    """A linear warm-up to lr, then a decay to min_lr. `step` counts from 0, and the run has `steps` of them."""
    steps = _budget_at(s, step, steps)  # if the run was extended later, its schedule was shorter at this step
    warmup = int(s.warmup_steps if s.warmup_steps >= 1 else s.warmup_steps * steps)
    if step < warmup:
        return s.lr * (step + 1) / warmup
    elapsed = (step - warmup) / (steps - warmup)  # from 0 to 1
    decay = {
        "cosine": (1 + math.cos(math.pi * elapsed)) / 2,
        "linear": 1 - elapsed,
        "wsd": min(1, (1 - elapsed) / s.cooldown),
    }
    min_lr = s.lr / 10 if s.min_lr is None else s.min_lr
    return min_lr + (s.lr - min_lr) * decay[s.schedule]


if __name__ == "__main__":
    run_script(main)
