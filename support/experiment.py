"""All that decides what a run learns: its settings, its model and its data, checked against each other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from configurator import Arguments, inert_if, keys
from model import LanguageModel, ModelConfig
from support import archs
from support.data.dataset import Data, estimate_data, open_data, refuse_peeking
from support.data.sequences import Windows
from support.data.shards import find_shards, open_shards
from support.data.tokenizer import Tokenizer, load_tokenizer
from support.errors import blaming, note, require
from support.hardware import check_host_memory
from support.loading import Stored, open_model
from support.lora import LoRA, add_lora
from support.model_options import choose_model
from support.runs import checkpoint
from support.runs.runlog import check_trackers
from support.skeleton import skeleton
from ultron import UltronConfig

if TYPE_CHECKING:
    from train import Settings


BUDGETS = ("max_steps", "epochs", "max_flops")


@dataclass(frozen=True)
class Experiment:
    s: Settings
    arch: str
    model: LanguageModel  # what `base` supplies is on the meta device, until support/runs/weights.py loads it
    data: Data
    base: Stored | None  # what init_from names
    lora: LoRA | None
    model_options: dict[str, Any]  # as the user gave them, for config.json
    flags: set[str]  # the options that the command line itself set

    @property
    def draws_depths(self) -> bool:
        """An adapter is trained at the one depth that it will be used at, unless depth_sampling is given."""
        return not self.lora or "depth_sampling" in self.model_options

    @cached_property
    def params(self) -> dict[str, int]:
        modules = dict(self.model.named_modules())
        total = sum(p.numel() for p in self.model.parameters())
        tables = [m for name, m in modules.items() if isinstance(m, nn.Embedding) or name == "lm_head"]
        return {
            "params": total,
            "params_non_embedding": total - sum(p.numel() for table in tables for p in table.parameters()),
            "params_active": total - sum(getattr(module, "n_idle", 0) for module in modules.values()),
            "params_trainable": sum(p.numel() for p in self.model.parameters() if p.requires_grad),
        }

    @property
    def needs_its_base(self) -> bool:
        """Then checkpoints leave out what is frozen."""
        return bool(self.base) and self.params["params_trainable"] < self.params["params"]

    def options(self) -> dict[str, Any]:
        """Every option, as in config.json."""
        given = {key: getattr(self.s, key) for key in keys(type(self.s))}
        if not self.lora:
            given["arch"] = self.arch if self.arch in archs.ARCHS else None  # gpt2, say, can only come from init_from
        elif archs.is_a_file(given["arch"]):
            given["arch"] = self.arch
        unused = ["overwrite", *(key for key in BUDGETS if given[key] is None)]
        return {key: value for key, value in given.items() if key not in unused} | self.model_options

    def with_model_options(self, options: dict[str, Any]) -> Experiment:
        if all(getattr(self.model.config, key) == value for key, value in options.items()):
            return self
        model = _build_model(self.s, self.arch, replace(self.model.config, **options), self.base, self.lora)
        return replace(self, model=model, model_options=self.model_options | options)

    def check_data(self) -> None:
        """Say what was lost in reading the data, and refuse it if the model can't be trained on the rest."""
        s, config, train, val = self.s, self.model.config, self.data.train, self.data.val
        if self.data.targets_are_inputs:
            refuse_peeking(config)
        if self.data.report:
            note(self.data.report)
        if isinstance(train, Windows) and isinstance(val, Windows):
            sizes = f"{len(train.tokens):,} training and {len(val.tokens):,} validation tokens"
            require(train and val, f"data={s.data} has {sizes}: less than one window of seq_len={config.seq_len}")
        require(train and val, f"data={s.data} leaves no examples for the {'val' if train else 'train'} split")
        has_no_puzzles = s.best_by == "exact_match" and s.kind not in ("boards", "task")
        require(not has_no_puzzles, f"best_by=exact_match needs a task or boards, and data={s.data} is neither")
        if self.draws_depths and config.depth_sampling == "difficulty":
            cause = f"the rows of {s.data} have no difficulty"
            require(s.kind == "task", f"depth_sampling=difficulty needs data=task:NAME: {cause}")
            if config.n_loops < max(example.difficulty for example in val):
                note(f"validation runs n_loops={config.n_loops} loops, fewer than the hardest problems get in training")


def read_settings(arguments: Arguments, schema: Any, default_name: str) -> Any:
    """Of train.py or sft_lora.py."""
    arguments.keep_last(*BUDGETS)
    if "earlier_budgets" in arguments.given and any(arguments.yields_to("earlier_budgets", key) for key in BUDGETS):
        del arguments.given["earlier_budgets"]  # they went with the config file's own budget
    s = arguments.build(schema)
    check_trackers(s)
    return replace(s, out_dir=s.out_dir or f"runs/{arguments.name or default_name}")


def open_experiment(s: Settings, arguments: Arguments, with_weights: bool = True) -> Experiment:
    so_far = _state_so_far(s)
    s = replace(s, earlier_rules=so_far.get("earlier_rules", False))
    base = _open_init_from(s, s.init_from, so_far.get("origin")) if s.init_from else None
    reads_boards = s.train_on == "cells" or ("grid" in arguments.given and arguments.given["grid"].value)
    if reads_boards and not (base or s.earlier_rules):  # a cell has to see the whole board, unless the user says no
        arguments = Arguments(["--causal=False"]).then(arguments)
    if base and base.config.test_loops and arguments.is_flag("n_loops"):  # the base's went with its own n_loops
        arguments = Arguments(["--test_loops=0"]).then(arguments)
    arch, config, model_options = choose_model(arguments, s.arch, base)
    empty = skeleton(arch, config)
    lora = s.lora_for(empty)
    if lora:
        model_options = arguments.values(type(config))
    is_trainable = base or all(p.requires_grad for block in empty.blocks() for p in block.parameters())
    require(is_trainable, f"arch={arch} leaves weights frozen in its blocks, so it needs init_from")
    _check_depths(s, arguments, empty, "depth_sampling" in model_options if lora else config.depth_sampling != "fixed")
    for holds, warning in _pitfalls(arch, config):
        if holds:
            note(f"warning: {warning}")

    tokenizer = base.read_tokenizer() if base else None
    s = _without_another_tokenizer(s, arguments, tokenizer)
    data = (s.dry_run and estimate_data(s, config, tokenizer)) or open_data(s, config, tokenizer)
    arguments.refuse_inert(data.inert())

    # The model comes last, because a new one takes its vocabulary from the data
    if not base:
        config.vocab_size = data.tokenizer.vocab_size
    model = _build_model(s, arch, config, base, lora, with_weights)
    return Experiment(s, arch, model, data, base, lora, model_options, set(filter(arguments.is_flag, model_options)))


def _build_model(
    s: Settings, arch: str, config: Any, base: Stored | None, lora: LoRA | None, with_weights: bool = True
) -> LanguageModel:
    """New, or ready for the base's weights. A plan needs no weights."""
    torch.manual_seed(s.seed)
    model = skeleton(arch, config, base.seed if base else s.seed)
    torch.manual_seed(s.seed)
    if lora:
        add_lora(model, lora)
    if base or s.dry_run or not with_weights:
        return model
    check_host_memory(sum(p.nbytes for p in model.parameters()), "the model's weights")
    return archs.classes(arch)[1](config)


def _open_init_from(s: Settings, name: str, origin: dict[str, Any] | None) -> Stored:
    """A resumed run keeps the `origin` that it began with, though the Hub or the base run may have moved on."""
    is_inside = Path(name).expanduser().resolve().is_relative_to(s.folder.resolve())
    way_out = "to resume, repeat the run's command, else choose another out_dir"
    require(not is_inside, f"init_from={name} lies in out_dir; {way_out}")
    if origin and origin["hub"] and origin["name"] == name:
        return open_model(name, origin["revision"])
    if origin and (kept := Path(name, "checkpoints", Path(origin["name"]).name).expanduser()).is_dir():
        return open_model(str(kept))
    return open_model(name)


def _state_so_far(s: Settings) -> dict[str, Any]:
    """Of the checkpoint that the run will go on from, if there is one."""
    own = {} if s.overwrite else checkpoint.peek(s.folder)
    return own or (checkpoint.peek(Path(s.branch_from).expanduser()) if s.branch_from else {})


def _without_another_tokenizer(s: Settings, arguments: Arguments, of_base: Tokenizer | None) -> Settings:
    """A base model, or shards, bring their own. That of a config file which came before them gives way."""
    if not s.tokenizer or s.kind in ("boards", "task"):
        return s
    folder = find_shards(s.data)
    own, owner = (of_base, "init_from") if of_base else (folder and open_shards(folder).tokenizer, "data")
    if (
        not own
        or s.tokenizer == own.name
        or (s.tokenizer != "char" and load_tokenizer(s.tokenizer).pieces == own.pieces)
    ):
        return s
    arguments.give_way("tokenizer", owner, f"contradicts {owner}, which brings its own ({own.name})")
    return replace(s, tokenizer=None)


def never_deepens(config: ModelConfig) -> bool:
    """Then loops_from has nothing to hold back."""
    return config.n_loops == config.min_loops and config.depth_sampling != "difficulty"


def _check_depths(s: Settings, arguments: Arguments, model: LanguageModel, are_drawn: bool) -> None:
    config = model.config
    require(config.min_loops <= config.n_loops, f"min_loops={config.min_loops} is more than n_loops={config.n_loops}")
    has_slots = config.kv_slots and "kv_slots" in arguments.given
    require(not has_slots, "kv_slots has no effect on training, which has no cache; give it to eval.py or sample.py")
    has_no_loop = config.loop_loss == "every" and not model.has_shared_loop()
    arguments.refuse_inert(
        inert_if(never_deepens(config), f"n_loops={config.n_loops}, the least depth", "loops_from")
        | inert_if(not (are_drawn or s.loops_from), "a fixed depth and no loops_from", "min_loops")
        | inert_if(has_no_loop, "a model that does not use the shared loop", "loop_loss")
    )
    with blaming("test_loops: ", ValueError):
        model.check_depth(config.default_depth())
    if s.carry_loops:
        require(model.has_shared_loop(), "carry_loops needs a model that runs the shared loop")
        require(
            s.carry_loops > config.n_loops,
            f"carry_loops={s.carry_loops} has no effect unless it is above n_loops={config.n_loops}",
        )
        require(not (s.kind == "chat" and s.packing), "carry_loops needs a state per sequence: pass --packing=False")
        require(config.depth_sampling != "difficulty", "carry_loops does not go with depth_sampling=difficulty")
    if has_no_loop:
        note("loop_loss=every has no effect with a model that does not use the shared loop")


def _pitfalls(arch: str, config: Any) -> Iterator[tuple[object, str]]:
    """Settings that are allowed, and seldom meant."""
    has_one_expert = isinstance(config, UltronConfig) and config.n_experts > config.n_experts_per_tok == 1
    yield has_one_expert, "with n_experts_per_tok=1 the chosen expert's weight is always 1, so the router can't learn"
    is_cut_off = archs.unlooped(arch) != arch and 0 < config.backprop_loops < config.n_loops
    yield (
        is_cut_off and config.between_loops != "inject",
        "backprop_loops cuts the gradient off from the embeddings and from the layers before the loop",
    )
