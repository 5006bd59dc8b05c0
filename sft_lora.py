"""LoRA and QLoRA fine-tuning, on train.py's loop.

    python sft_lora.py config/sft_smollm.py --data=chats.jsonl --dry_run=True      # look at the labels first
    python sft_lora.py config/sft_smollm.py --data=chats.jsonl

- The loss is on every turn of the assistant, with its end-of-turn token, and on nothing else.
- An update is batch_size examples, packed end to end with no padding. No example sees another.
- The run ends with its best adapter in PEFT's format, and the test scores before and after.
- The model's own options (train.py --help) can be given too, if they leave the shapes of its weights alone.
- A looped model is trained at its n_loops, unless depth_sampling is given.
"""

if __name__ == "__main__":
    import support.starting  # noqa: F401

import functools
import json
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import torch

import train
from configurator import Arguments
from extras.chat.examples import Chats
from extras.hf.adapter import write_adapter
from extras.lora import LoRA, add_lora, find_targets
from loading.base import Base
from loading.classes import model_schemas
from model import LanguageModel
from support import archs, restore
from support.data.sequences import Data
from support.errors import note, optional, require, show
from support.hardware import World
from support.log import test_figures
from support.parallel import placed_like
from support.script import run_script


@dataclass(frozen=True)
class Settings(train.Settings):
    lora_r: int = 16  # rank
    lora_alpha: float = 32.0  # the update is scaled by alpha / r
    lora_dropout: float = 0.05  # on the adapters' input
    lora_targets: tuple[str, ...] = ("auto",)  # layers as PEFT names them, all-linear, or auto: by architecture
    use_4bit: bool = False  # hold the blocks' frozen matrices in NF4
    seq_len: int | None = None  # longer examples are cut; none: the model's context, 1,024 for a pretrained one

    # train.py's, with other defaults or meanings
    arch: str | None = None  # repeated: loop the base, as loop_layers also does; or the file of the base's own model
    train_on: Literal["assistant", "all"] = "assistant"  # whose tokens are targets
    dry_run: bool = False  # show some examples and the counts, and load no weights
    batch_size: int = 8  # examples in one update, over all ranks
    micro_batch: int | Literal["auto"] = 1  # sequences of seq_len tokens at a time; auto: as many as fit
    lr: float = 2e-4  # AdamW's peak learning rate
    weight_decay: float = 0.0  # on the adapters
    eval_interval: float = 100  # steps, or if below 1 a fraction of the run; a new best adapter is saved
    save_interval: float = 100  # steps, or if below 1 a fraction of the run

    without = (
        "tokenizer",
        "max_tokens",
        "min_chars",
        "shard_tokens",
        "difficulty",
        "names",
        "neutral_answer",
        "augment",
        "reveal",
        "ranks",
    )
    trains_adapters = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.init_from, "init_from is not set: name the model to fine-tune")
        self.require_positive("lora_r", "lora_alpha")
        require(0 <= self.lora_dropout < 1, f"lora_dropout={self.lora_dropout} must be at least 0 and below 1")
        require(not (self.use_4bit and self.parallel == "fsdp"), "use_4bit does not go with parallel=fsdp; use ddp")

    def inert(self) -> dict[str, str]:
        return super().inert() | dict.fromkeys(["depth_slack", "balance_rate", "trainable"], "LoRA")


def main(argv: list[str]) -> None:
    arguments = Arguments(argv)
    arguments.check(__doc__, [Settings], unlisted=model_schemas(arguments))
    s = replace(train.read_settings(arguments, Settings, "sft_lora"), draws_depths="depth_sampling" in arguments.given)
    optional("safetensors", "fine-tuning")
    if s.seq_len is None:
        arguments = arguments.without(["seq_len"])  # the model's own option of that name takes no "none"
    if not s.draws_depths:
        arguments.refuse_inert({"depth_per": "LoRA at a fixed depth; give depth_sampling"})
    world = None if s.dry_run else World.detect(s.device, s.dtype, training=True)
    s, model, data, base = train.set_up(s, arguments)
    given = arguments.values(type(model.config))  # in config.json, a default of the model's would count as given
    s = replace(s, model_options=given | {"test_loops": model.config.test_loops})

    is_the_bases = archs.is_a_file(s.arch) or archs.unlooped(s.arch) == archs.unlooped(base.stored.arch)
    require(is_the_bases, f"arch takes repeated, or the file of the base's model, but got {s.arch!r}")
    has_experts = getattr(model.config, "n_experts", 0) > 0
    require(not (s.use_4bit and has_experts), "use_4bit does not cover routed experts, which are most of this model")
    base.lora = LoRA(s.lora_r, s.lora_alpha, s.lora_dropout, find_targets(model, s.lora_targets), s.use_4bit)
    torch.manual_seed(s.seed)
    add_lora(model, base.lora)

    if world:
        train.train(
            s, model, data, base, world, functools.partial(write_and_test_the_best, s, model, data, base, world)
        )
    else:
        for i in range(min(len(data.train), 3)):
            show(cast(Chats, data.train).show(i, data.tokenizer) + "\n" + "-" * 80)
        show(json.dumps(data.counts))


def write_and_test_the_best(
    s: Settings, model: LanguageModel, data: Data, base: Base, world: World, score: Any
) -> dict[str, Any]:
    """Score the test split with no adapter and with the best one, which is written out and left in the model."""
    folder, state = world.gather(restore.best(s.folder) if world.rank == 0 else None)[0]
    best = restore.read_tensors(folder, "model")
    if world.rank == 0:
        tuned = replace(base.stored, arch=base.arch, config=base.config)
        write_adapter(s.folder / "adapter", best, base.lora, tuned, base.stored, str(s.init_from), data)
        if base.arch != base.stored.arch:
            note("PEFT would run this adapter on the base unlooped; export.py writes the model as it was trained")

    # Besides the adapters, training may have changed tensors of the base, such as a running mean
    changed = base.trained_tensors(model)
    of_base = base.stored.weights() if any(".lora_" not in name for name in changed) else {}
    untrained = {name: of_base[name]() if name in of_base else 0 * best[name] for name in changed}

    @torch.no_grad()
    def load(tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in changed.items():
            tensor.copy_(placed_like(tensors[name], tensor))

    load(untrained)
    before = base.scores(model, data.test, score, world) if data.test else {}
    load(untrained | best)
    after = score(model, data.test) if data.test else {}
    return {"best_step": state["progress"]["step"]} | test_figures(before, "base_test") | test_figures(after)


if __name__ == "__main__":
    run_script(main)
