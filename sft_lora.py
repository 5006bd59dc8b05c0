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
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Literal

import torch

import configurator
from model import require
from support import archs
from support.batches import Rows
from support.data.dataset import open_data
from support.data.examples import check_row_keys
from support.data.preparation import SourceSettings
from support.errors import UserError, note, optional, run_script, show
from support.hardware import World
from support.lora import LoRA, add_lora, find_targets
from support.parallel import placed_like
from support.published.adapter import write_adapter
from support.runs.checks import _check_loop_loss, check_depth_keys, check_fit, read_settings
from support.runs.job import Job, open_init_from, score_test_split
from support.runs.model_keys import choose_model
from support.runs.run import Run
from support.skeleton import skeleton
from train import LoopSettings, train


@dataclass
class Settings(LoopSettings, SourceSettings):
    lora_r: int = 16  # rank
    lora_alpha: float = 32.0  # the update is scaled by alpha / r
    lora_dropout: float = 0.05  # on the adapters' input
    lora_targets: tuple[str, ...] = ("auto",)  # layers as PEFT names them, all-linear, or auto: by architecture
    use_4bit: bool = False  # hold the blocks' frozen matrices in NF4
    packing: bool = True  # pack examples end to end; false: pad them
    train_on: Literal["assistant", "all"] = "assistant"  # whose tokens are targets
    dry_run: bool = False  # show some examples and the counts, and load no weights
    test_fraction: float = 0.1  # the fraction that is held out for the test, unless the data brings its own splits
    prompt_column: str | None = None  # with response_column, for data whose columns have other names
    response_column: str | None = None  # the assistant's answer
    seq_len: int | None = None  # longer examples are cut; none: the model's context, 1,024 for a pretrained one
    batch_size: int = 8  # examples in one update, over all ranks
    micro_batch: int | Literal["auto"] = 1  # sequences of seq_len tokens at a time; auto: as many as fit
    lr: float = 2e-4  # AdamW's peak learning rate
    weight_decay: float = 0.0  # on the adapters
    eval_interval: float = 100  # steps, or if below 1 a fraction of the run; a new best adapter is saved
    save_interval: float = 100  # steps, or if below 1 a fraction of the run
    arch: Literal["repeated"] | None = field(default=None, kw_only=True)  # loop the base, as loop_layers also does

    def __post_init__(self) -> None:
        LoopSettings.__post_init__(self)
        SourceSettings.__post_init__(self)
        require(bool(self.init_from), "init_from is not set: name the model to fine-tune")
        require(self.lora_r > 0 and self.lora_alpha > 0, "lora_r and lora_alpha must be positive")
        require(0 <= self.lora_dropout < 1, f"lora_dropout={self.lora_dropout} must be at least 0 and below 1")
        check_row_keys(self)
        require(not (self.use_4bit and self.parallel == "fsdp"), "use_4bit does not go with parallel=fsdp; use ddp")


def finish(run: Run, score: Callable[..., dict[str, float]], test: Rows) -> dict[str, Any]:
    """Score the test split with no adapter and with the best one, which is written out and left in the model."""
    job, (step, best) = run.job, run.best()
    assert job.lora and job.base
    if run.world.rank == 0:
        base, base_keys = job.base, asdict(job.base.config)
        changed = {key: value for key, value in asdict(job.model.config).items() if value != base_keys.get(key)}
        folder = run.folder / "adapter"
        write_adapter(folder, best, job.lora, base.skeleton(), job.arch, base.origin, job.tokenizer, changed)
        if job.arch != base.arch:
            note("PEFT would run this adapter on the base unlooped; export.py writes the model as it was trained")
    summary: dict[str, Any] = {"best_step": step}
    for prefix, strength, scorer in (("base_test", 0, partial(job.score_as_base, score)), ("test", 1, score)):
        with torch.no_grad():
            for name, tensor in best.items():
                p = job.model.get_parameter(name)
                p.copy_(placed_like(strength * tensor, p))
        summary |= score_test_split(scorer, test, prefix)
    return summary


def main(argv: list[str]) -> None:
    arguments = configurator.Arguments(argv)
    arguments.check(__doc__, [Settings], unlisted=archs.schemas())
    s: Settings = read_settings(arguments, Settings, "sft_lora")
    optional("safetensors", "fine-tuning")
    world = None if s.dry_run else World.detect(s.device, s.dtype, training=True)
    base = open_init_from(str(s.init_from), s.out_dir, s.overwrite)
    if s.seq_len is None:
        arguments.given.pop("seq_len", None)
    arch, config, _ = choose_model(arguments, s.arch, base)
    arguments.refuse_inert(dict.fromkeys(["depth_slack", "balance_rate", "trainable"], "LoRA"))
    model_keys = arguments.without(configurator.keys(Settings)).values(type(config))
    draws_depths = "depth_sampling" in model_keys
    check_depth_keys(s, arguments, config, draws_depths)
    arguments.refuse_inert({} if draws_depths else {"depth_per": "LoRA at a fixed depth; give depth_sampling"})
    _check_loop_loss(arguments, arch, config)
    model = skeleton(arch, config, base.seed)
    if s.use_4bit and getattr(config, "n_experts", 0) > 0:
        raise UserError("use_4bit does not cover routed experts, which are most of this model; use parallel=fsdp")
    lora = LoRA(s.lora_r, s.lora_alpha, s.lora_dropout, find_targets(model, arch, s.lora_targets), s.use_4bit)

    data = open_data(s, arguments, config.seq_len, base.read_tokenizer())
    if world is None:
        for i in range(min(len(data.train), 3)):
            show(data.show(data.train[i]) + "\n" + "-" * 80)
        show(f"{data.report}\n{json.dumps(data.counts)}")
        return
    check_fit(s.data, data, config, draws_depths)

    torch.manual_seed(s.seed)
    add_lora(model, lora)
    job = Job(arch, model, data.tokenizer, data.train, data.val, data.fingerprint, model_keys, base, lora, data.packing)
    job.lora_draws_depths, job.report = draws_depths, data.report
    job._flags = set(filter(arguments.is_flag, model_keys))
    job.finish = lambda run, score: finish(run, score, data.test)
    train(s, job, world)


if __name__ == "__main__":
    run_script(main)
