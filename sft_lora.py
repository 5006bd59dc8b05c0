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

import json
from dataclasses import dataclass
from typing import Any, Literal

import torch

import train
from configurator import Arguments
from model import LanguageModel
from support import archs
from support.errors import UserError, note, optional, require, show
from support.experiment import open_experiment, read_settings
from support.hardware import World
from support.hf.adapter import write_adapter
from support.lora import LoRA, find_targets
from support.model_options import model_schemas
from support.parallel import placed_like
from support.runs.validation import Validator
from support.runs.weights import trained_tensors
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

    without = ("tokenizer", "max_tokens", "min_chars", "shard_tokens", "difficulty", "augment", "reveal", "ranks")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.init_from, "init_from is not set: name the model to fine-tune")
        is_of_the_base = self.arch in (None, "repeated") or archs.is_a_file(self.arch)
        require(is_of_the_base, f"arch takes repeated, or the file of the base's model, but got {self.arch!r}")
        self.require_positive("lora_r", "lora_alpha")
        require(0 <= self.lora_dropout < 1, f"lora_dropout={self.lora_dropout} must be at least 0 and below 1")
        require(not (self.use_4bit and self.parallel == "fsdp"), "use_4bit does not go with parallel=fsdp; use ddp")

    def inert(self) -> dict[str, str]:
        return super().inert() | dict.fromkeys(["depth_slack", "balance_rate", "trainable"], "LoRA")

    def lora_for(self, model: LanguageModel) -> LoRA:
        if self.use_4bit and getattr(model.config, "n_experts", 0) > 0:
            raise UserError("use_4bit does not cover routed experts, which are most of this model; use parallel=fsdp")
        return LoRA(
            self.lora_r, self.lora_alpha, self.lora_dropout, find_targets(model, self.lora_targets), self.use_4bit
        )


def main(argv: list[str]) -> None:
    arguments = Arguments(argv)
    arguments.check(__doc__, [Settings], unlisted=model_schemas(arguments))
    s = read_settings(arguments, Settings, "sft_lora")
    optional("safetensors", "fine-tuning")
    if s.seq_len is None:
        arguments = arguments.without(["seq_len"])  # the model's own option of that name takes no "none"
    if "depth_sampling" not in arguments.given:
        arguments.refuse_inert({"depth_per": "LoRA at a fixed depth; give depth_sampling"})
    if s.dry_run:
        data = open_experiment(s, arguments).data
        for i in range(min(len(data.train), 3)):
            show(data.train.show(i, data.tokenizer) + "\n" + "-" * 80)
        show(f"{data.report}\n{json.dumps(data.counts)}")
        return
    world = World.detect(s.device, s.dtype, training=True)
    train.train(open_experiment(s, arguments), world, test=write_and_test_the_best)


def write_and_test_the_best(validator: Validator) -> dict[str, Any]:
    """Score the test split with no adapter and with the best one, which is written out and left in the model."""
    experiment, (step, best) = validator.experiment, validator.folder.best()
    assert experiment.base
    if validator.scorer.layout.world.rank == 0:
        write_adapter(validator.folder.path / "adapter", best, experiment)
        if experiment.arch != experiment.base.arch:
            note("PEFT would run this adapter on the base unlooped; export.py writes the model as it was trained")

    # Besides the adapters, training may have changed tensors of the base, such as a running mean
    changed = trained_tensors(experiment.model, validator.borrowed)
    of_base = experiment.base.weights() if any(".lora_" not in name for name in changed) else {}
    untrained = {name: of_base[name]() if name in of_base else 0 * best[name] for name in changed}
    summary: dict[str, Any] = {"best_step": step}
    for tensors in untrained, untrained | best:
        with torch.no_grad():
            for name, tensor in changed.items():
                tensor.copy_(placed_like(tensors[name], tensor))
        summary |= validator.test(as_base=tensors is untrained)
    return summary


if __name__ == "__main__":
    run_script(main)
