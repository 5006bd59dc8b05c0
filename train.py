"""The training loop of every model, on one device or on many.

    python train.py config/quickstart.py
    torchrun --nproc_per_node=8 train.py config/ultron_moe.py --key=value

A step's sequences and their depths depend only on (seed, step), and the loss is the mean over the targets of all ranks.
So micro_batch, the number of ranks, parallel, compile and gradient_checkpointing change only speed and memory (apart
from rounding and dropout masks). Running the same command again resumes exactly.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401 (Ctrl-C during the slow imports then exits quietly)

import math
import operator
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer

from configurator import Arguments, inert_if
from model import LanguageModel
from support import compiling
from support.data.batches import Layout
from support.data.sequences import hash_ints
from support.data.settings import DataSettings
from support.errors import require, say
from support.evaluate import Scorer
from support.experiment import BUDGETS, Experiment, open_experiment, read_settings
from support.figures import checked_figures
from support.hardware import Precision, World
from support.lora import LoRA
from support.model_options import model_schemas
from support.optim import Average, Muon, Scaler, own_optimizers
from support.plan import Plan, make_plan
from support.runs import checkpoint, memory
from support.runs.checkpoint import Progress
from support.runs.learner import Learner
from support.runs.memory import Memory
from support.runs.resuming import Start
from support.runs.run_folder import RunFolder
from support.runs.runlog import Clock
from support.runs.slots import Slots
from support.runs.stopping import Signals, Stopped
from support.runs.validation import Validator
from support.runs.weights import load_weights, trained_tensors
from support.script import explain_out_of_memory, run_script


@dataclass(frozen=True)
class Settings(DataSettings):
    """Options of the command line and of config files. The data's are in DataSettings, and a model's in its file."""

    # The model
    arch: str | None = None  # such as ultron, or a file such as my_model.py; none: that of init_from, or transformer
    init_from: str | None = None  # start from a run, a Hub id or a Hugging Face folder
    loops_from: float = 0  # train at min_loops until this step; if below 1, a fraction of the run
    carry_loops: int = 0  # a sequence stays in the batch, with its state, until it is done or has had this many loops

    # The budget
    batch_size: int = 64  # sequences in one update, over all ranks
    max_steps: int | None = None  # the budget in updates; of these three budgets, the one that you set last wins
    epochs: float | None = None  # the budget in passes over the data; 1 if no budget is given
    max_flops: float | None = None  # the budget in FLOPs, with each step at its expected depth
    earlier_budgets: tuple[int, ...] = ()  # written when a run is extended: pairs of a step and the budget until then

    # The optimizer and its schedule
    optimizer: Literal["adamw", "muon"] = "adamw"  # muon: Muon for the blocks' matrices, and AdamW for the rest
    lr: float = 3e-4  # AdamW's peak learning rate
    muon_lr: float = 0.02  # Muon's peak learning rate; it follows the same schedule
    min_lr: float | None = None  # the final learning rate; none: lr / 10
    schedule: Literal["cosine", "linear", "wsd"] = "cosine"  # wsd: constant, then a linear cooldown
    warmup_steps: float = 0.05  # steps, or if below 1 a fraction of the run
    cooldown: float = 0.4  # wsd: the fraction of the steps after the warm-up in which the learning rate decays
    weight_decay: float = 0.1  # on matrices named ...weight only, so not on norms, gates or routers
    beta1: float = 0.9  # AdamW's
    beta2: float = 0.95  # AdamW's
    eps: float = 1e-8  # AdamW's
    grad_clip: float = 1.0  # the largest gradient norm; 0: no clipping
    ema: float = 0.0  # keep a moving average of the weights, such as 0.999, to validate, load and export; 0: none

    # The hardware
    device: str = "auto"  # cuda, cpu or mps; auto: cuda if there is one, else cpu
    dtype: Precision = "auto"  # of the matmuls: float32, bfloat16 or float16
    compile: bool | Literal["auto"] = "auto"  # auto: if the run is long enough to repay the compile time
    parallel: Literal["ddp", "fsdp"] = "ddp"  # fsdp shards weights and optimizer state over the ranks
    micro_batch: int | Literal["auto"] = 8  # sequences on a device at a time; auto: as many as fit
    gradient_checkpointing: bool | Literal["auto"] = False  # recompute blocks to save memory; auto: if that is needed
    max_memory_gb: float | None = None  # the memory that auto may fill; none: 85% of the device's
    dry_run: bool = False  # print an example of the data and what the run would cost, and train nothing
    ranks: int | None = None  # the number of ranks that a dry run plans for, up to 4,096

    # The run's folder and its log
    out_dir: str = ""  # empty: runs/<config name>
    overwrite: bool = False  # start over instead of resuming
    branch_from: str | None = None  # continue from this checkpoint of another run
    log_interval: float = 10  # steps, or if below 1 a fraction of the run
    eval_interval: float = 500  # steps, or if below 1 a fraction of the run; a new best model is saved
    eval_tokens: int = 1_000_000  # the size of the evaluations during the run; the final one uses the whole split
    best_by: Literal["loss", "bpb", "exact_match"] | None = None  # picks the best checkpoint; none: loss
    save_interval: float = 1000  # steps, or if below 1 a fraction of the run
    keep_last: int = 3  # checkpoints to keep, besides the best
    keep_steps: tuple[int, ...] = ()  # also save at these steps, and never prune those checkpoints
    wandb_project: str | None = None  # log to this wandb project
    trackio_project: str | None = None  # log to this trackio project
    trackio_space: str | None = None  # and show it in this Space (owner/name)
    hub_model_id: str | None = None  # mirror the run in this private Hub repository (owner/name)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive(*BUDGETS, "batch_size", "micro_batch", "lr", "muon_lr", "eps", "max_memory_gb")
        self.require_positive("log_interval", "eval_interval", "save_interval", "eval_tokens", "keep_last")
        self.require_not_negative("warmup_steps", "weight_decay", "grad_clip", "loops_from", "carry_loops")
        for name in "beta1", "beta2", "ema":
            require(0 <= getattr(self, name) < 1, f"{name}={getattr(self, name)} must be at least 0 and below 1")
        require(0 <= (self.min_lr or 0) <= self.lr, f"min_lr={self.min_lr} must be between 0 and lr={self.lr}")
        require(0 < self.cooldown <= 1, f"cooldown={self.cooldown} must be above 0 and at most 1")
        require(all(step > 0 for step in self.keep_steps), "keep_steps must be positive")
        until, budgets = self.earlier_budgets[::2], self.earlier_budgets[1::2]
        are_pairs = len(until) == len(budgets) and all(map(operator.le, until, budgets))
        require(are_pairs, "earlier_budgets takes pairs of a step and a budget that reaches it")
        if self.ranks is not None:
            require(self.dry_run, "ranks is only for dry_run=True; a real run gets its ranks from torchrun")
            require(0 < self.ranks <= 4096, f"ranks={self.ranks} must be positive, and at most 4,096")

    def inert(self) -> dict[str, str]:
        fits_memory = self.dry_run or "auto" in (self.micro_batch, self.gradient_checkpointing)
        return (
            super().inert()
            | inert_if(self.optimizer == "adamw", "optimizer=adamw", "muon_lr")
            | inert_if(self.schedule != "wsd", f"schedule={self.schedule}", "cooldown")
            | inert_if("RANK" not in os.environ, "one process; start several with torchrun", "parallel")
            | inert_if(
                not fits_memory, "micro_batch and gradient_checkpointing, neither of which is auto", "max_memory_gb"
            )
        )

    @property
    def folder(self) -> Path:
        return Path(self.out_dir).expanduser()

    def lora_for(self, model: LanguageModel) -> LoRA | None:
        """sft_lora.py, whose settings extend these, returns the adapters to train."""
        return None


def main(argv: list[str]) -> None:
    arguments = Arguments(argv)
    arguments.check(__doc__, [Settings, *model_schemas(arguments)])
    s = read_settings(arguments, Settings, "train")
    if s.dry_run:
        from support.runs import dry_run

        dry_run.report(make_plan(open_experiment(s, arguments), learning_rate))
        return
    world = World.detect(s.device, s.dtype, training=True)  # this process's device, dtype and rank

    # Builds the model, and opens the data. Text is tokenized once, into shards of uint16, and data.train[i] is then
    # the i-th window of seq_len + 1 tokens, read with np.memmap. Tasks, boards and chats are indexed in the same way.
    train(open_experiment(s, arguments), world)


def train(experiment: Experiment, world: World, test: Callable[[Validator], dict[str, Any]] = Validator.test) -> None:
    """`test` gives the summary's figures on the test split, after the last step."""
    plan = make_plan(experiment, learning_rate)  # how many steps the budget buys, and the sequences and depths of each
    with world.connected(), RunFolder(experiment.s, world) as folder:
        if start := folder.find_start(plan):  # step 0, or a checkpoint
            plan = start.applied_to(plan)
            folder.begin(plan, start)
            with explain_out_of_memory("lower micro_batch, or pass --gradient_checkpointing=True"):
                run(plan, start, folder, world, test)
        folder.publish()  # to the Hub, if hub_model_id is set


def run(plan: Plan, start: Start, folder: RunFolder, world: World, test: Callable[[Validator], dict[str, Any]]) -> None:
    experiment, progress = plan.experiment, start.progress
    s, model, data = experiment.s, experiment.model, experiment.data
    use_fsdp = dist.is_initialized() and s.parallel == "fsdp"
    say(plan.describe(world, use_fsdp))
    fit = memory.fit(Memory(plan, world))  # micro_batch and gradient_checkpointing, with any "auto" resolved
    layout = Layout(world, fit.micro_batch, model.config, data.packing)

    # The weights go onto the device, where FSDP shards each block as it is loaded
    borrowed = load_weights(experiment, start.checkpoint, world, shard=use_fsdp)  # frozen ones, from the base
    for block in model.blocks():
        block.checkpointed = fit.gradient_checkpointing
    if plan.compiles(world):
        compile_model(model, use_fsdp)
    module: nn.Module = model
    if dist.is_initialized() and not use_fsdp:  # every rank has the same weights already, so none are broadcast
        module = DistributedDataParallel(model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True)

    slots = Slots(plan, world) if s.carry_loops else None
    learner = Learner(model, module, make_optimizers(experiment, world), Scaler(world), Average(model, s.ema), slots)
    if start.checkpoint:
        learner.load(checkpoint.read_tensors(start.checkpoint, "optimizer"))
        next_lr = learning_rate(s, min(progress.step, plan.steps - 1), plan.steps)
        say(f"resuming from step {progress.step}; lr goes from {progress.lr:.3g} to {next_lr:.3g}")

    signals = Signals(world)
    scorer = Scorer(model, data.tokenizer, layout, before_each_batch=signals.stop_if_sent)
    validator = Validator(experiment, progress, folder, scorer, borrowed)
    with learner.averaged():
        validator.before_training(is_new=not start.checkpoint)

    def save() -> None:
        goes_on = progress.step < plan.steps and not signals.were_sent()
        weights, state = trained_tensors(model, borrowed), learner.state()
        folder.save(plan, progress, push=goes_on, model=weights, optimizer=state)

    # The loop. Ctrl-C or SIGTERM lets the step finish, and then the run saves and stops
    with signals.caught(folder, progress):
        clock = Clock(progress, world)
        while progress.step < plan.steps:
            metrics = update(learner, plan, layout, progress)

            log_now = plan.is_due(s.log_interval, progress.step) or progress.step == 1
            validate_now = plan.is_due(s.eval_interval, progress.step)
            save_now = plan.is_due(s.save_interval, progress.step) or progress.step in progress.kept_steps
            if not (log_now or validate_now or save_now or signals.were_sent()):
                continue  # most steps end here, without waiting for the GPU. On the last one everything is due

            with clock.paused(), learner.averaged():
                progress.skipped += learner.scaler.newly_skipped(plan.steps)
                if log_now:
                    folder.log(progress, clock.figures(metrics))
                progress.owes_evaluation = validate_now
                if save_now:  # before validating, so that a failure there loses no training
                    save()
                if validate_now:
                    validator.validate()
                stop_now = signals.were_sent()
                if save_now and validate_now:
                    folder.amend(progress)  # with the validation's result
                if not save_now and (stop_now or progress.best_step == progress.step):
                    save()
                if stop_now:
                    raise Stopped
        with learner.averaged():
            validator.finish(test(validator))  # scores the whole validation split, and writes the summary


def update(learner: Learner, plan: Plan, layout: Layout, progress: Progress) -> dict[str, Any]:
    """One optimizer step. The metrics that it returns are still on the device, so nothing here waits for the GPU."""
    s, sequences, world = plan.s, plan.experiment.data.train, layout.world
    model, module, scaler, slots = learner.model, learner.module, learner.scaler, learner.slots

    # Every rank knows the whole batch, and so the number of targets to divide the loss by
    indices, depths = plan.batch(progress.step)  # which sequences, and how many loops each gets
    indices = slots.indices() if slots else indices  # with carry_loops, most are still those of the last update
    sizes = [sequences.size(i) for i in indices]  # (inputs, targets) of each
    n_targets = sum(targets for _, targets in sizes)
    to_mean = world.size / n_targets  # the mean over all ranks' targets; world.size undoes the all-reduce's averaging
    torch.manual_seed(hash_ints(s.seed, progress.step, world.rank))  # for dropout

    # Forward and backward over this rank's micro-batches
    sums: dict[str, Any] = {}
    for batch, is_last in slots.batches(layout, depths) if slots else layout.batches(sequences, indices, depths):
        is_real = len(batch.targets) > 0  # a rank that has run out of sequences gets a filler, to keep in step
        # The gradients are all-reduced inside backward(): by DDP only on the last micro-batch, by FSDP on each
        with module.no_sync() if isinstance(module, DistributedDataParallel) and not is_last else nullcontext():
            # With autocast's cache, a looped weight's gradients would be summed over the loops in 16 bits
            with torch.autocast(world.device.type, world.dtype, world.dtype != torch.float32, cache_enabled=False):
                out = module(batch)  # LanguageModel.forward, in model.py
            objective = out.pop("objective")  # by default the cross-entropy, summed over the targets
            (objective * scaler.scale * (is_real * to_mean)).backward()  # the loss scale is 1, except in float16
        if slots:
            slots.keep(out.pop("carried"))
        for name, value in out.items():
            sums[name] = sums.get(name, 0) + is_real * value.float()
    sums = world.sum(sums)

    # Unscale, clip and step. A loss or a gradient that is inf or NaN skips the step
    grad_norm, is_finite = scaler.clip(model, sums["loss"], s.grad_clip)
    progress.lr = learning_rate(s, progress.step, plan.steps)
    for optimizer in learner.optimizers:
        for group in optimizer.param_groups:
            peak = group.setdefault("peak_lr", group["lr"])  # the rate that the group was made with
            group["lr"] = progress.lr * (peak / s.lr)
        scaler.step(optimizer, is_finite)
        optimizer.zero_grad()

    # Updates that use no gradient: Ultron moves each expert's selection bias by that expert's count of tokens
    tally = torch.where(is_finite, sums.pop("tally"), 0) if "tally" in sums else None
    with torch.no_grad():
        model_metrics = checked_figures(model.after_update(tally)) | (slots.advance(is_finite) if slots else {})

    progress.step += 1
    learner.average.update(progress.step)
    progress.tokens += sum(inputs for inputs, _ in sizes)
    progress.flops += sum(map(plan.flops_of, sizes, depths))
    means = {name: total / n_targets for name, total in sums.items()}  # the model may have added figures of its own
    return {"loss": means.pop("loss"), "grad_norm": grad_norm, "mean_depth": means.pop("depth")} | means | model_metrics


def make_optimizers(experiment: Experiment, world: World) -> list[Optimizer]:
    """Matrices (any `...weight` of two or more dimensions) get weight decay, and all but embeddings may get Muon."""
    model, s = experiment.model, experiment.s
    # As in nanoGPT, a model may bring its own optimizers or groups. They are for its weights, and not for adapters
    optimizers, groups, taken = own_optimizers([] if experiment.lora else model.configure_optimizers(s), model)

    tables = {m.weight for name, m in model.named_modules() if isinstance(m, nn.Embedding) or name == "lm_head"}
    decayed, undecayed, for_muon = list[Tensor](), list[Tensor](), list[Tensor]()
    for name, p in model.named_parameters():
        if not p.requires_grad or p in taken:
            continue
        if p.ndim < 2 or not name.endswith("weight"):  # norms, biases, gates and routers
            undecayed.append(p)
        elif s.optimizer == "muon" and p not in tables:
            for_muon.append(p)
        else:
            decayed.append(p)
    has_no_use = s.optimizer == "muon" and taken and not for_muon
    require(not has_no_use, "optimizer=muon has no effect: configure_optimizers has taken all the matrices")
    groups += [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
    optimizers.append(AdamW(groups, s.lr, (s.beta1, s.beta2), s.eps, s.weight_decay, fused=True))
    return [*optimizers, Muon(for_muon, s.muon_lr, s.weight_decay, world.dtype)] if for_muon else optimizers


def learning_rate(s: Settings, step: int, steps: int) -> float:
    """A linear warm-up to lr, then a decay to min_lr. `step` counts from 0, and the run has `steps` of them."""
    extensions = zip(s.earlier_budgets[::2], s.earlier_budgets[1::2], strict=True)
    steps = next((budget for until, budget in extensions if step < until), steps)  # as it was planned at this step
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


def compile_model(model: LanguageModel, use_fsdp: bool) -> None:
    """Each block is compiled once, however often the loop runs it."""
    compiling.configure()
    for part in model.compilable():
        compiled = torch.compile(part.forward)
        part.forward = compiled if model.has_one_depth() else compiling.with_dynamic_batch(compiled)
    # One call for a loop's whole step takes less of the host's time. FSDP rules that out: it gathers between blocks
    if compiling.suits_one_call(model) and not use_fsdp:
        model.compile_step = torch.compile


if __name__ == "__main__":
    run_script(main)
