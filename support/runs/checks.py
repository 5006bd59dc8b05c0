"""Refusing a trainer's bad settings, and data that does not fit the model, before any folder is touched."""

import operator
import os
from collections.abc import Sequence
from typing import Any

from configurator import Arguments
from support import archs
from support.batches import Windows
from support.board import _box_shape, _square_symmetries
from support.data.boards import _Boards
from support.data.dataset import Dataset
from support.data.examples import check_row_keys
from support.data.preparation import CorpusSettings
from support.data.problems import PREFIX, Problems
from support.errors import UserError, _as_user_error, note
from support.generate import _drafting
from support.model_config import require
from support.runs.loading import Stored
from support.runs.runlog import check_trackers
from support.skeleton import skeleton
from ultron import UltronConfig

BUDGETS = ("max_steps", "epochs", "max_flops")
_MOST_RANKS = 4096


def read_settings(arguments: Arguments, schema: Any, default_name: str) -> Any:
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


def _check_loop_settings(s: Any) -> None:
    positive = [*BUDGETS, "batch_size", "micro_batch", "lr", "muon_lr", "eps", "eval_tokens", "keep_last"]
    for key in [*positive, "log_interval", "eval_interval", "save_interval", "max_memory_gb"]:
        require((value := getattr(s, key)) in (None, "auto") or value > 0, f"{key}={value} must be positive")
    for key in ("warmup_steps", "weight_decay", "grad_clip", "seed", "loops_from"):
        require(getattr(s, key) >= 0, f"{key}={getattr(s, key)} must not be negative")
    for key in ("beta1", "beta2"):
        require(0 <= getattr(s, key) < 1, f"{key}={getattr(s, key)} must be at least 0 and below 1")
    require(0 <= (s.min_lr or 0) <= s.lr, f"min_lr={s.min_lr} must be between 0 and lr={s.lr}")
    require(0 < s.cooldown <= 1, f"cooldown={s.cooldown} must be above 0 and at most 1")
    require(all(step > 0 for step in s.keep_steps), "keep_steps must be positive")
    until, budgets = s.earlier_budgets[::2], s.earlier_budgets[1::2]
    are_pairs = len(until) == len(budgets) and all(map(operator.le, until, budgets))
    require(are_pairs, "earlier_budgets takes pairs of a step and a budget that reaches it")


def _check_train_settings(s: Any) -> None:
    _check_loop_settings(s)
    CorpusSettings.__post_init__(s)
    if s.train_on != "text":
        check_row_keys(s)
    require(0 <= s.reveal <= 1, f"reveal={s.reveal} must be between 0 and 1")
    require(s.ranks is None or s.dry_run, "ranks is only for dry_run=True; a real run gets its ranks from torchrun")
    require(
        s.ranks is None or 0 < s.ranks <= _MOST_RANKS, f"ranks={s.ranks} must be positive, and at most {_MOST_RANKS:,}"
    )


def _check_model(s: Any, arguments: Arguments, arch: str, config: Any, base: Stored | None) -> None:
    check_trainable(arch, config, base)
    check_depth_keys(s, arguments, config, draws_depths=config.depth_sampling != "fixed")
    _check_loop_loss(arguments, arch, config)
    _check_board(s, config)
    if isinstance(config, UltronConfig) and config.n_experts > config.n_experts_per_tok == 1:
        note("warning: with n_experts_per_tok=1 the chosen expert's weight is always 1, so the router can't learn")
    if archs.unlooped(arch) != arch and 0 < config.backprop_loops < config.n_loops and config.between_loops != "inject":
        note("warning: backprop_loops cuts the gradient off from the embeddings and from the layers before the loop")
    s.arch = arch if arch in archs.ARCHS else None  # config.json can't name an arch that is only loaded, such as gpt2


def _check_loop_loss(arguments: Arguments, arch: str, config: Any) -> None:
    if config.loop_loss == "every" and archs.classes(arch)[1]._overrides("hidden"):
        cause = f"arch={arch}, which does not use the shared loop"
        arguments.refuse_inert({"loop_loss": cause})
        note(f"loop_loss=every has no effect with {cause}")


def _check_board(s: Any, config: Any) -> None:
    if s.augment and (s.train_on == "cells" or s.data.startswith(PREFIX)):
        with _as_user_error(ValueError, f"augment={s.augment} can't be used: "):
            require(bool(config.grid), "give the board's size, as in grid=9x9")
            (_box_shape if s.augment == "sudoku" else _square_symmetries)(config.grid)
    if config.causal and (config.grid or s.train_on == "cells"):
        note("warning: with causal=True a cell sees only those before it; boards usually want --causal=False")


def _check_no_peeking(config: Any, rows: Any) -> None:
    """Where targets are also inputs, a model that looks ahead would read them."""
    rows = getattr(rows, "rows", rows)
    if isinstance(rows, _Boards) or (isinstance(rows, Problems) and not rows.task.feeds_back):
        return
    if not config.causal:
        raise UserError("causal=False would let each position read its own target, which is the next input")
    if config.grid:
        raise UserError(f"grid={config.grid} is for boards, as of train_on=cells or task:sudoku, and not for text")


def _check_drafting(s: Any, arguments: Arguments, stored: Stored, depths: Sequence[int | None]) -> None:
    if not (drafting := _drafting(s)):
        arguments.refuse_inert({"draft_tokens": "draft_loops=0"})
        return
    model = stored.skeleton()
    with _as_user_error(ValueError):
        for n_loops in depths:
            drafting.check(model, n_loops)


def check_trainable(arch: str, config: Any, base: Stored | None) -> None:
    if not base and not all(p.requires_grad for p in skeleton(arch, config).parameters()):
        raise UserError(f"arch={arch} leaves most weights frozen, so it needs init_from")


def inert_depth_keys(config: Any) -> dict[str, str]:
    never_deeper = config.n_loops == config.min_loops and config.depth_sampling != "difficulty"
    return ({"loops_from": f"n_loops={config.n_loops}, the least depth"} if never_deeper else {}) | config.inert()


def check_depth_keys(s: Any, arguments: Arguments, config: Any, draws_depths: bool) -> None:
    if config.min_loops > config.n_loops:
        raise UserError(f"min_loops={config.min_loops} is more than n_loops={config.n_loops}")
    if config.kv_slots and "kv_slots" in arguments.given:
        raise UserError("kv_slots has no effect on training, which has no cache; give it to eval.py or sample.py")
    arguments.refuse_inert(inert_depth_keys(config))
    arguments.refuse_inert({} if draws_depths or s.loops_from else {"min_loops": "a fixed depth and no loops_from"})


def check_fit(name: str, data: Dataset, config: Any, draws_depths: bool = True) -> None:
    """Say what was lost in reading the data, and whether a model with this config can be trained on the rest."""
    train, val = getattr(data.train, "rows", data.train), data.val
    _check_no_peeking(config, train)
    if data.report:
        note(data.report)
    if isinstance(train, Windows) and isinstance(val, Windows) and not (train and val):
        raise UserError(
            f"data={name} has {len(train.tokens):,} training and {len(val.tokens):,} validation tokens: less than "
            f"one window of seq_len={config.seq_len}"
        )
    if not (train and val):
        raise UserError(f"data={name} leaves no examples for the {'val' if train else 'train'} split")
    if isinstance(train, _Boards):
        longest_board = max(train.boards, key=lambda board: len(board.answer))
        if (cells := len(longest_board.answer)) > config.seq_len:
            raise UserError(f"{longest_board.where}: this board has {cells} cells, more than seq_len={config.seq_len}")
    if not isinstance(train, Problems):
        if draws_depths and config.depth_sampling == "difficulty":
            raise UserError(f"depth_sampling=difficulty needs data=task:NAME: the rows of {name} have no difficulty")
        return
    hardest = train.difficulties[-1]
    longest = max(len(row.inputs) for row in Problems(name, range(hardest, hardest + 1), count=16, grid=config.grid))
    if longest > config.seq_len:
        raise UserError(
            f"seq_len={config.seq_len} is too short: a problem of difficulty {hardest} has {longest} tokens"
        )
    if config.depth_sampling == "difficulty" and config.n_loops < hardest:
        note(f"validation runs n_loops={config.n_loops} loops, fewer than the hardest problems get in training")
