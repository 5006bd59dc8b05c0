"""The trainer of every model, on one device or on many.

    python train.py config/quickstart.py
    torchrun --nproc_per_node=8 train.py config/ultron_moe.py --key=value

A step's sequences and their depths depend only on (seed, step), and the loss is the mean over the targets of all ranks.
So micro_batch, the number of ranks, parallel, compile and gradient_checkpointing change only speed and memory (apart
from rounding and dropout masks). Running the same command again resumes exactly.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401 (Ctrl-C during the slow imports then exits quietly)

import functools
import itertools
import math
import operator
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer

from configurator import Arguments
from loading import checks
from loading.classes import choose_arch, classes, model_schemas, new_config, options_for
from loading.data import open_data, tokenizer_option
from model import LanguageModel
from support import archs, budget, checkpoint, folders, log, optim, run_folder
from support.budget import BUDGETS
from support.checkpoint import Progress
from support.data.micro_batches import Sharing, micro_batches
from support.data.sequences import Data, Draw, evenly_spaced, hash_ints
from support.data.settings import PROBLEMS, DataSettings
from support.errors import joined, note, require, say
from support.evaluate import Scores, score
from support.files import locked
from support.hardware import Precision, World
from support.optim import Updaters
from support.options import defaults_of, derived, filled, inert_if, keys
from support.parallel import gathered
from support.record import plain_record
from support.script import explain_out_of_memory, handling_stops, run_script

MAX_SKIPPED = 25  # consecutive updates that may be skipped as not finite; float16 needs a few to find its scale


@dataclass(frozen=True)
class Settings(DataSettings):
    """Options of the command line and of config files. The data's are in DataSettings, and a model's in its file."""

    # The model
    arch: str | None = None  # such as ultron, or a file such as my_model.py; none: that of init_from, or transformer
    init_from: str | None = None  # start from a run, a Hub id or a Hugging Face folder
    loops_from: float = 0  # train at min_loops until this step; if below 1, a fraction of the run
    carry_loops: int = 0  # a sequence stays in the batch, with its state, until it is done or has had this many loops
    allow_peeking: bool = False  # train a model of your own although it sees later tokens

    # The budget
    batch_size: int = 64  # sequences in one update, over all ranks
    max_steps: int | None = None  # the budget in updates; of these three budgets, the one that you set last wins
    epochs: float | None = None  # the budget in passes over the data; 1 if no budget is given
    max_flops: float | None = None  # the budget in FLOPs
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
    eval_interval: float = 500  # steps, or if below 1 a fraction of the run; the best checkpoint is kept
    eval_tokens: int = 1_000_000  # the size of the evaluations during the run; the final one uses the whole split
    best_by: Literal["loss", "bpb", "exact_match"] | None = None  # picks the best checkpoint; none: loss
    save_interval: float = 1000  # steps, or if below 1 a fraction of the run
    keep_last: int = 3  # checkpoints to keep, besides the best
    keep_steps: tuple[int, ...] = ()  # also save at these steps, and never prune those checkpoints
    wandb_project: str | None = None  # log to this wandb project
    trackio_project: str | None = None  # log to this trackio project
    trackio_space: str | None = None  # and show it in this Space (owner/name)
    hub_model_id: str | None = None  # mirror the run in this private Hub repository (owner/name)

    # No options: they are filled in as the run is set up
    model_options: dict[str, Any] = derived(None)  # as the user gave them, for config.json
    draws_depths: bool = derived(True)  # false: every sequence gets n_loops, as in sft_lora.py
    trains_adapters = False  # then the model's own optimizers, which are for its weights, are not used

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive(*BUDGETS, "batch_size", "micro_batch", "lr", "muon_lr", "eps", "max_memory_gb")
        self.require_positive("log_interval", "eval_interval", "save_interval", "eval_tokens", "keep_last")
        self.at_least(0, "warmup_steps", "weight_decay", "grad_clip", "loops_from", "carry_loops")
        for name in "beta1", "beta2", "ema":
            require(0 <= getattr(self, name) < 1, f"{name}={getattr(self, name)} must be at least 0 and below 1")
        require(0 <= (self.min_lr or 0) <= self.lr, f"min_lr={self.min_lr} must be between 0 and lr={self.lr}")
        require(0 < self.cooldown <= 1, f"cooldown={self.cooldown} must be above 0 and at most 1")
        require(all(step > 0 for step in self.keep_steps), "keep_steps must be positive")
        steps, budgets = self.earlier_budgets[::2], self.earlier_budgets[1::2]
        are_pairs = len(steps) == len(budgets) and all(map(operator.le, steps, budgets))
        require(are_pairs, "earlier_budgets takes pairs of a step and the budget until then")
        require(self.kind in PROBLEMS or self.best_by != "exact_match", "best_by=exact_match needs puzzles or labels")
        require(
            self.sharing != "packed" or not self.carry_loops,
            "carry_loops needs a state per sequence: pass --packing=False",
        )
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
            | inert_if(not fits_memory, "no micro_batch=auto or gradient_checkpointing=auto", "max_memory_gb")
        )

    @property
    def folder(self) -> Path:
        return Path(self.out_dir).expanduser()

    @property
    def sharing(self) -> Sharing:
        """How the sequences of a micro-batch go together."""
        return "packed" if self.kind == "chat" and self.packing else "padded"


def main(argv: list[str]) -> None:
    arguments = Arguments(argv)
    arguments.check(__doc__, itertools.chain([Settings], model_schemas(arguments)))
    s = read_settings(arguments, Settings, "train")
    if s.dry_run:
        return dry_run(*set_up(s, arguments, with_weights=False))
    world = World.detect(s.device, s.dtype, training=True)  # this process's device, dtype and rank
    train(*set_up(s, arguments), world)


# ---------------------------------------------------------------------------------------------------------------------
# What the run learns: its batches, its update and its schedule


def draw_batch(s: Settings, model: LanguageModel, data: Data, step: int, is_shallow: bool) -> list[Draw]:
    """A step's sequences, on all ranks, each with its depth. Before loops_from, a step is shallow.

    The budgets, the dry run, the log and the memory estimate all call this, so it must depend on its arguments alone.
    """
    n, config = s.batch_size, model.config
    positions = range(step * n, (step + 1) * n)  # in an endless run of epochs, each shuffled anew
    drawn = [(data.train, data.train.index_at(position, s.seed)) for position in positions]

    generator = torch.Generator().manual_seed(hash_ints(s.seed, step))
    if is_shallow:
        depths = [config.min_loops] * n
    elif not s.draws_depths:
        depths = [config.n_loops] * n
    elif config.depth_sampling == "difficulty":
        slack = torch.randint(config.depth_slack + 1, (n,), generator=generator).tolist()
        depths = [sequences[i].difficulty + more for (sequences, i), more in zip(drawn, slack, strict=True)]
    else:
        depths = model.draw_depths(n, generator)
        depths = depths[:1] * n if config.depth_per == "update" else depths
    return [Draw(*each, max(depth, config.min_loops)) for each, depth in zip(drawn, depths, strict=True)]


def forward_and_backward(
    s: Settings, module: nn.Module, draws: list[Draw], scaler: Any, slots: Any, world: World
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Leaves the gradient of the mean over all ranks' targets. Returns the figures' means, and the model's tally."""
    n_targets = sum(draw.size[1] for draw in draws)  # every rank knows the whole batch
    to_mean = world.size / n_targets  # world.size undoes the all-reduce's averaging
    config, sums = unwrapped(module).config, dict[str, Any]()
    for batch, is_last in micro_batches(draws, int(s.micro_batch), config, world, "pinned" if slots else s.sharing):
        is_real = bool(batch.places)  # a rank that has run out of sequences gets a filler, to keep in step
        if slots:
            slots.resume(batch)
        # The gradients are all-reduced inside backward(): by DDP only on the last micro-batch, by FSDP on each
        with module.no_sync() if isinstance(module, DistributedDataParallel) and not is_last else nullcontext():
            # With autocast's cache, a looped weight's gradients would be summed over the loops in 16 bits
            with torch.autocast(world.device.type, world.dtype, world.dtype != torch.float32, cache_enabled=False):
                out = module(batch)  # LanguageModel.forward, in model.py
            scaler.scale(out.objective.loss * (is_real * to_mean)).backward()  # the scale is 1, except in float16
        if slots:
            slots.keep(batch, out)
        tally = {} if out.last.tally is None else {"tally": out.last.tally.detach()}
        for name, value in joined(tally, out.sums).items():
            sums[name] = sums.get(name, 0) + is_real * value.float()
    sums = world.sum(sums)
    return {name: total / n_targets for name, total in sums.items() if name != "tally"}, sums.get("tally")


def update(
    s: Settings,
    module: nn.Module,
    draws: list[Draw],
    updaters: Updaters,
    world: World,
    progress: Progress,
) -> dict[str, Any]:
    """One optimizer step. Returns its figures for the log."""
    model, (optimizers, scaler, average, slots) = unwrapped(module), updaters
    torch.manual_seed(hash_ints(s.seed, progress.step, world.rank))  # for dropout
    means, tally = forward_and_backward(s, module, draws, scaler, slots, world)

    trained = [p for p in model.parameters() if p.requires_grad]
    for p in trained:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad  # an idle weight decays like any other
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    grad_norm = gathered(nn.utils.clip_grad_norm_(trained, s.grad_clip or math.inf))
    is_finite = bool((grad_norm + means["loss"]).isfinite())  # the step's one wait for the GPU. If not, it is skipped

    progress.lr = learning_rate(s, progress.step, progress.steps)
    for group in optim.groups_of(optimizers):
        group["lr"] = progress.lr * (group["peak_lr"] / s.lr)
    for optimizer in optimizers if is_finite else ():
        optimizer.step()
    scaler.update()
    model.zero_grad()

    # Updates that use no gradient: Ultron moves each expert's selection bias by that expert's count of tokens
    with torch.no_grad():
        own = model.after_update(tally if is_finite or tally is None else torch.zeros_like(tally)) or {}
    if average:
        average.update(progress.step + 1)
    progress.skipped += not is_finite
    progress.skipped_in_a_row = 0 if is_finite else progress.skipped_in_a_row + 1
    failure = f"the loss or its gradient was not finite in the last {progress.skipped_in_a_row} updates"
    require(
        progress.skipped_in_a_row < min(MAX_SKIPPED, progress.steps), f"{failure}; try a lower lr, or another dtype"
    )
    return joined(means | {"grad_norm": grad_norm} | (slots.advance(is_finite) if slots else {}), own)


def make_optimizers(s: Settings, model: LanguageModel, dtype: torch.dtype = torch.float32) -> list[Optimizer]:
    """Matrices (any `...weight` of two or more dimensions) get weight decay, and all but embeddings may get Muon."""
    optimizers, groups, taken = list[Optimizer](), list[Any](), set[Tensor]()
    if model.overrides("configure_optimizers") and not s.trains_adapters:  # as in nanoGPT, it may bring its own
        from support.own_optimizers import own_optimizers

        optimizers, groups, taken = own_optimizers(model.configure_optimizers(s), model, s.predates_0_5)

    tables = budget.tables_of(model)
    decayed, undecayed, for_muon = list[Tensor](), list[Tensor](), list[Tensor]()
    for name, p in model.named_parameters():
        if not p.requires_grad or p in taken:
            continue
        if not optim.is_a_matrix(name, p):
            undecayed.append(p)
        elif s.optimizer == "muon" and p not in tables:
            for_muon.append(p)
        else:
            decayed.append(p)
    has_no_use = s.optimizer == "muon" and taken and not for_muon
    require(not has_no_use, "optimizer=muon has no effect: configure_optimizers has taken all the matrices")
    groups += [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
    optimizers.append(AdamW(groups, s.lr, (s.beta1, s.beta2), s.eps, s.weight_decay, fused=True))
    if for_muon:
        optimizers.append(optim.Muon(for_muon, s.muon_lr, s.weight_decay, dtype))

    for group in optim.groups_of(optimizers):  # each follows the schedule from the rate that it was made with
        group.update(as_made=dict(group), peak_lr=group["lr"])
    return optimizers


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


# ---------------------------------------------------------------------------------------------------------------------
# The run


def train(s: Settings, model: LanguageModel, data: Data, base: Any, world: World, test: Any = None) -> None:
    """Start or resume the run in out_dir, and take it to its end. sft_lora.py has its own `test` for after the loop."""
    record, planned = record_of(s, model, data, base), plan(s, model, data)
    with world.connected(), ExitStack() as stack:
        start, mirror, trackers = None, None, None
        if world.rank == 0:  # only the first rank writes
            start, mirror = open_folder(s, model, data, record, planned, world, stack)
        if not (start := world.gather(start)[0]):
            return note(f"{s.folder} has finished its steps; a larger budget would extend it")
        resumed, progress = start
        s = announce(replace(s, earlier_budgets=progress.earlier_budgets), model, data, base, world, progress)

        def write(figures: dict[str, Any]) -> None:
            if world.rank == 0:
                log.write(s.folder, progress, figures, trackers)

        def save(optimizer: dict[str, Tensor]) -> None:
            weights = base.trained_tensors(model) if base else model.state_dict()
            files = checkpoint.on_first_rank({"model": weights, "optimizer": optimizer}, world.rank)
            if world.rank == 0:
                run_folder.save(s.folder, record, progress, files, data.tokenizer, archs.module_of(model))
                run_folder.prune(s.folder, progress, s.keep_last, s.save_interval)
                if mirror and progress.step < progress.steps and not world.signal:  # else it pushes on its way out
                    mirror.push()
            world.gather(None)  # no rank goes on, or leaves, before the checkpoint is complete

        with explain_out_of_memory("lower micro_batch, or pass --gradient_checkpointing=True"):
            module = put_on_device(s, model, base, world, resumed)
            updaters = make_updaters(s, model, data, world, progress, resumed)
            if world.rank == 0:  # only now that nothing can refuse the run does its folder change
                trackers = begin(s, model, base, resumed, progress, stack)
            if base and not resumed:
                progress.base_val_loss = base.val_losses(model, data.val, s.eval_tokens, scorer(s, data, world), world)
            with handling_stops(world.take_signal):  # Ctrl-C or SIGTERM lets the step finish, and the run save
                scores = loop(s, module, data, world, progress, updaters, write, save)
                finish(s, model, data, world, progress, scores, test)


def loop(
    s: Settings,
    module: nn.Module,
    data: Data,
    world: World,
    progress: Progress,
    updaters: Updaters,
    write: Callable[[dict[str, Any]], None],
    save: Callable[[dict[str, Tensor]], None],
) -> Scores | None:
    """The steps that are left. Returns the last one's validation, if it was run here."""
    model, slots = unwrapped(module), updaters.slots
    batch_at, cost_of = batches(s, model, data, progress), budget.cost_counter(model)
    scores = validate(s, model, data, world, progress, write) if progress.owes_evaluation else None
    updaters.swap_average()  # a checkpoint's model is the average

    logged = replace(progress)
    while progress.step < progress.steps:
        started = time.perf_counter()
        draws = slots.fill(batch_at(progress.step)) if slots else batch_at(progress.step)
        figures = update(s, module, draws, updaters, world, progress)
        cost = cost_of(draws)
        progress.step += 1
        progress.tokens += cost.tokens
        progress.flops += cost.flops
        progress.train_seconds += time.perf_counter() - started
        if progress.is_due(s.log_interval) or progress.step == 1:
            write(log.of_a_step(figures, progress, logged, world))
            logged = replace(progress)

        # The run saves before it validates, so that a failure there loses no training. On the last step both are due
        progress.owes_evaluation = progress.is_due(s.eval_interval)
        is_regular = progress.is_due(s.save_interval) or progress.step in progress.kept_steps
        if progress.owes_evaluation or is_regular or world.is_signalled():
            updaters.swap_average()  # with ema, the average is what is saved as the model, and validated
            save(optim.state_of(model, updaters))
            world.exit_if_signalled()
            if progress.owes_evaluation:
                scores = validate(s, model, data, world, progress, write)
            updaters.swap_average()
    updaters.swap_average()
    return scores


def validate(s: Settings, model: LanguageModel, data: Data, world: World, progress: Progress, write: Any) -> Scores:
    """Score a sample of the validation split, and record that in this step's checkpoint."""
    scores = scorer(s, data, world)(model, evenly_spaced(data.val, s.eval_tokens))
    write(log.val_figures(scores, progress, is_whole=False))
    loss = 1 - scores["exact_match"] if s.best_by == "exact_match" else scores[s.best_by or "loss"]
    if loss < (math.inf if progress.best_loss is None else progress.best_loss):
        progress.best_step, progress.best_loss = progress.step, loss
    progress.owes_evaluation = False
    if world.rank == 0:
        checkpoint.amend(checkpoint.folder_of(s.folder, progress.step), progress)
        run_folder.prune(s.folder, progress, s.keep_last, s.save_interval)  # there may be a new best
    return scores


def finish(
    s: Settings, model: LanguageModel, data: Data, world: World, progress: Progress, scores: Scores | None, test: Any
) -> None:
    """Score the test split and the whole validation split, unless `scores` are of that, and write the summary."""
    score = scorer(s, data, world)
    tested = test(score) if test else log.test_figures(score(model, data.test) if data.test else {})
    is_of_a_sample = evenly_spaced(data.val, s.eval_tokens) is not data.val
    if not scores or is_of_a_sample or tested.get("best_step", progress.step) != progress.step:
        scores = score(model, data.val)
    require(math.isfinite(scores["loss"]), "the run diverged: its validation loss is not finite. Try a lower lr")
    results = log.val_figures(scores, progress, is_whole=True) | tested
    options = {"best_by": s.best_by, "allow_peeking": s.allow_peeking}
    if world.rank == 0:
        log.summarize(s.folder, progress, results, options, budget.count_parameters(model))


def scorer(s: Settings, data: Data, world: World) -> Callable[..., Scores]:
    """A function of a model and of the sequences to score it on."""
    return functools.partial(
        score, tokenizer=data.tokenizer, world=world, micro_batch=int(s.micro_batch), sharing=s.sharing
    )


def put_on_device(s: Settings, model: LanguageModel, base: Any, world: World, resumed: Path | None) -> nn.Module:
    """Give the model its weights there, and compile it. Returns what training calls: the model, or DDP around it."""
    use_fsdp = dist.is_initialized() and s.parallel == "fsdp"
    if resumed or base or use_fsdp or not archs.is_ours(model):  # a user's may also have tensors that `to` misses
        from loading.weights import load_weights

        load_weights(model, base, resumed, world, use_fsdp)
    else:
        model.to(world.device)
        world.keep_freed_memory()

    for block in model.blocks():
        block.checkpointed = bool(s.gradient_checkpointing)
    if s.compile:
        compile_model(model, use_fsdp)
    if dist.is_initialized() and not use_fsdp:  # every rank has the same weights already, so none are broadcast
        return DistributedDataParallel(model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True)
    return model


def make_updaters(
    s: Settings, model: LanguageModel, data: Data, world: World, progress: Progress, resumed: Path | None
) -> Updaters:
    scaler, average, slots = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16), None, None
    if s.ema:
        from support.average import Average

        average = Average(model, s.ema)
    if s.carry_loops:
        from extras.carrying import Slots

        slots = Slots(batches(s, model, data, progress), s.carry_loops, world)
    updaters = Updaters(make_optimizers(s, model, world.dtype), scaler, average, slots)
    if resumed:
        from support.resuming import load_state

        load_state(resumed, model, updaters)
    return updaters


def compile_model(model: Any, use_fsdp: bool) -> None:
    """Each block is compiled once, however often the loop runs it."""
    from support import compiling

    compiling.configure()
    for part in model.compilable():
        compiled = torch.compile(part.forward)
        part.forward = compiled if model.has_one_depth() else compiling.with_dynamic_batch(compiled)
    # One call for a whole loop of Ultron takes less of the host's time. That needs the same shapes in every loop, and
    # no FSDP, which gathers between the blocks. For a large core it would take too long to compile
    is_regular = model.has_one_depth() and model.config.loop_loss == "last" and not use_fsdp
    if archs.is_ours(model) and hasattr(model, "one_loop") and is_regular and len(model.core) <= 8:
        model.one_loop = torch.compile(model.one_loop)


def unwrapped(module: nn.Module) -> Any:
    return module.module if isinstance(module, DistributedDataParallel) else module


# ---------------------------------------------------------------------------------------------------------------------
# Before the run: its options, model and data; its budget; and where it starts


def read_settings(arguments: Arguments, schema: Any, default_name: str) -> Any:
    """Of train.py or sft_lora.py."""
    arguments.keep_last(*BUDGETS)
    if "earlier_budgets" in arguments.given and any(arguments.yields_to("earlier_budgets", key) for key in BUDGETS):
        del arguments.given["earlier_budgets"]  # they went with the config file's own budget
    s = arguments.build(schema)
    if s.wandb_project or s.trackio_project or s.trackio_space:
        from extras import trackers

        trackers.wanted(vars(s))  # to say now what is not installed
    return replace(s, out_dir=s.out_dir or f"runs/{arguments.name or default_name}")


def set_up(s: Any, arguments: Arguments, with_weights: bool = True) -> tuple[Any, LanguageModel, Data, Any]:
    """The settings with all filled in, the model, the data, and with init_from the base, whose weights are not read."""
    # A run that goes on keeps the rules and the base that it began with
    so_far = {} if s.overwrite else checkpoint.peek(s.folder)
    so_far = so_far or (checkpoint.peek(Path(s.branch_from).expanduser()) if s.branch_from else {})
    s = replace(s, rules=so_far.get("rules", s.rules))
    arguments.ignore_in_files(so_far["progress"]["predates"] if so_far else [], "did not exist when this run began")

    base = tokenizer = None
    if s.init_from:
        from loading.base import open_base

        base, options = open_base(s.init_from, s.folder, so_far.get("origin"), arguments, s.arch, keys(s), s.seed)
        arch, config, tokenizer = base.arch, base.config, base.stored.read_tokenizer()
    else:
        arch = choose_arch(arguments, s.arch)
        given = options_for(arguments, arch, keys(s))
        if (s.train_on == "cells" or given.get("grid")) and not s.predates_0_4:
            given.setdefault("causal", False)  # a cell has to see the whole board, unless the user says no
        config, options = new_config(arch, given, inherited={})
    s = replace(s, arch=arch, model_options=options, tokenizer=tokenizer_option(s, arguments, tokenizer))
    if s.carry_loops and not s.predates_0_5:
        require(s.max_steps or s.max_flops, "carry_loops has no fixed epochs: give max_steps or max_flops")
        config.test_loops = config.test_loops or s.carry_loops
    checks.of_depths(config, arguments, s.loops_from, s.carry_loops, s.draws_depths, s.kind in ("task", "labels"))

    # Text is tokenized once, into shards of uint16, and data.train[i] is then the i-th window of seq_len + 1 tokens,
    # read with np.memmap. Tasks, boards and chats are indexed in the same way.
    data = None
    if s.dry_run and (s.max_tokens or s.max_steps or s.max_flops):
        from extras.dry_run import unfetched

        data = unfetched(s, config, tokenizer, (s.max_steps or 1) * s.batch_size)
    data = data or open_data(s, config, tokenizer)

    # The model comes last, because a new one takes its vocabulary from the data
    config.vocab_size = config.vocab_size if base else data.tokenizer.vocab_size
    torch.manual_seed(s.seed)
    if with_weights and not base:
        model = classes(arch)[1](config)
    else:
        from loading.skeleton import skeleton

        model = skeleton(arch, config, base.stored.seed if base else s.seed)
    checks.of_model(model, arguments, s.carry_loops, has_a_base=bool(base))
    checks.of_data(s, data, config, arguments)
    can_peek = data.targets_are_inputs and not archs.is_ours(model)
    arguments.refuse_inert(inert_if(not can_peek, "one of our models, or targets that are no inputs", "allow_peeking"))
    if not (archs.is_ours(model) or s.predates_0_5):
        try_own_model(s, model, arguments, can_peek)
    return s, model, data, base


def try_own_model(s: Settings, model: LanguageModel, arguments: Arguments, can_peek: bool) -> None:
    """Refuse one that reads its own targets, and the options that its own optimizers leave without effect."""
    from support.own_optimizers import idle_options
    from support.trial import refuse_seeing_ahead

    if can_peek and not s.allow_peeking:
        refuse_seeing_ahead(model)
    if model.overrides("configure_optimizers") and not s.trains_adapters:
        given = {key: getattr(s, key) for key in ("lr", "weight_decay", "beta1", "beta2", "eps")}
        arguments.refuse_inert(idle_options(lambda **other: make_optimizers(replace(s, **other), model), given))


def open_folder(
    s: Settings,
    model: LanguageModel,
    data: Data,
    record: dict[str, Any],
    planned: Progress,
    world: World,
    stack: ExitStack,
) -> tuple[Any, Any]:
    """The start, which is None if the run has finished; and the Hub's mirror. The stack closes all."""
    mirror = None
    stack.enter_context(locked(s.folder))
    # torchrun repeats the command after a failure, and overwrite must then count only if it has not yet happened
    overwrite = s.overwrite and (not world.restarted or run_folder.writes_to(s.folder) != s.folder)
    if not run_folder.is_empty(s.folder):
        from support import run_files

        run_files.claim(s.folder, overwrite, data.tokenizer if s.trains_adapters else None)
    if s.hub_model_id:
        from extras.mirror import Mirror

        mirror = stack.enter_context(Mirror(s.hub_model_id, s.folder, comparison(s, model, record), overwrite))
    resumed, progress = find_start(s, model, data, record, planned, overwrite)
    if overwrite:
        folders.draft(s.folder, "run").mkdir(exist_ok=True)
    has_finished = progress.step == progress.steps and (s.folder / folders.COMPLETE).exists()
    return None if has_finished else (resumed, progress), mirror


def begin(
    s: Settings,
    model: LanguageModel,
    base: Any,
    resumed: Path | None,
    progress: Progress,
    stack: ExitStack,
) -> Any:
    """Set the folder back to the start, and write the options. Returns the trackers, which the stack closes."""
    if resumed or not run_folder.is_empty(s.folder):
        from support import run_files

        run_files.rewind(s.folder, resumed, progress)
    run_folder.begin(s.folder, options_of(s), base and base.stored.origin["name"])
    if base:
        base.pin_for(model)
    if s.wandb_project or s.trackio_project or s.trackio_space:
        from extras.trackers import Trackers

        return stack.enter_context(closing(Trackers(s.folder, options_of(s), progress.run_id)))


def plan(s: Settings, model: LanguageModel, data: Data) -> Progress:
    """At step 0: how many steps the budget buys, and how many of them are shallow."""
    steps_with = step_counter(s, model, data)
    loops_from = 0 if checks.never_deepens(model.config) else s.loops_from
    shallow = budget.shallow_steps(loops_from, (lambda _: s.earlier_budgets[1]) if s.earlier_budgets else steps_with)
    steps = steps_with(shallow)
    for option, n in ("warmup_steps", s.warmup_steps), ("loops_from", loops_from):
        require(n < steps, f"{option}={n:g} is as long as the whole run of {steps} steps")
    if max(s.keep_steps, default=0) > steps:
        note(f"keep_steps names a step after the last, which is {steps}")
    return Progress(
        steps, shallow, max_flops=s.max_flops, earlier_budgets=s.earlier_budgets, kept_steps=[*s.keep_steps]
    )


def step_counter(s: Settings, model: LanguageModel, data: Data) -> Callable[[int], int]:
    draw = functools.partial(draw_batch, s, model, data)
    return budget.step_counter(draw, model, s.max_steps, s.max_flops, s.epochs or 1, len(data.train))


def find_start(
    s: Settings, model: LanguageModel, data: Data, record: dict[str, Any], planned: Progress, overwrite: bool
) -> tuple[Path | None, Progress]:
    """The checkpoint to go on from, if there is one, and the progress until there. This changes no folder."""
    has_saved = checkpoint.by_step(s.folder) and not overwrite
    if not (has_saved or s.branch_from):
        return None, planned
    from support.resuming import resume

    compare, steps_with = comparison(s, model, record), step_counter(s, model, data)
    if has_saved:
        return resume(s.folder, model, compare, planned, steps_with, s.branch_from)
    from extras.branches import branch

    rate_at = functools.partial(learning_rate, replace(s, earlier_budgets=()), steps=planned.steps)
    return branch(str(s.branch_from), s.folder, compare, planned, steps_with, rate_at)


def options_of(s: Settings) -> dict[str, Any]:
    """Every option, as in config.json."""
    unused = ["overwrite", *(key for key in BUDGETS if getattr(s, key) is None)]
    options = {key: getattr(s, key) for key in keys(s) if key not in unused} | s.model_options
    return options | {"arch": s.arch if s.arch in archs.ARCHS else None}  # gpt2, say, can only come from init_from


def record_of(s: Settings, model: LanguageModel, data: Data, base: Any) -> dict[str, Any]:
    """What all the run's checkpoints say of it."""
    record = plain_record({key: getattr(s, key) for key in keys(s)}, model, data, s.rules)
    return base.added_to(record, model, s.draws_depths) if base else record


def comparison(s: Settings, model: LanguageModel, record: dict[str, Any]) -> Callable[[Any], dict[str, str]]:
    """From a checkpoint's state to how its experiment differs from this one, by option."""
    from support.resuming import differences

    return functools.partial(differences, record, defaults_of(s), type(model.config))


def batches(s: Settings, model: LanguageModel, data: Data, progress: Progress) -> Callable[[int], list[Draw]]:
    """From a step of this run to its batch."""
    return lambda step: draw_batch(s, model, data, step, step < progress.shallow_steps)


def announce(s: Settings, model: LanguageModel, data: Data, base: Any, world: World, progress: Progress) -> Settings:
    """Print the plan. Returns the settings with a value in place of each `auto`."""
    batch_at = batches(s, model, data, progress)
    left = budget.total(batch_at, model, range(progress.step, progress.steps), is_rough=True)
    if s.compile == "auto":
        s = replace(s, compile=world.compiling_pays(progress.flops + left.flops))
    if "auto" in (s.micro_batch, s.gradient_checkpointing):
        from extras.memory import Limits, Memory

        s = replace(s, **Memory(filled(Limits, s), model, batch_at, progress.steps, world).fit())
    log.describe(s.folder, str(s.arch), model, data, world, progress, left, s.carry_loops > 0)
    if base:
        base.describe(model)
    speed = "compile", "micro_batch", "gradient_checkpointing", *["parallel"] * (world.size > 1)
    say("speed   " + ", ".join(f"{key}={getattr(s, key)}" for key in speed))
    return s


def dry_run(s: Settings, model: LanguageModel, data: Data, base: Any) -> None:
    """Say what the run would cost."""
    from extras import dry_run

    world = dry_run.planned_world(s.device, s.dtype, s.ranks)
    record, planned = record_of(s, model, data, base), plan(s, model, data)
    _, progress = find_start(s, model, data, record, planned, s.overwrite or not s.branch_from)
    s = announce(s, model, data, base, world, progress)
    dry_run.report(filled(dry_run.Planned, s), model, data, batches(s, model, data, progress), progress, world)


if __name__ == "__main__":
    run_script(main)
