"""Refusing a run whose options, model and data don't go together."""

from configurator import Arguments
from loading.data import refuse_peeking
from model import LanguageModel, ModelConfig
from support.data.sequences import Data
from support.data.settings import DataSettings
from support.errors import blaming, note, require
from support.options import inert_if


def never_deepens(config: ModelConfig) -> bool:
    """Then loops_from has nothing to hold back."""
    return config.n_loops == config.min_loops and config.depth_sampling != "difficulty"


def of_depths(
    config: ModelConfig, arguments: Arguments, loops_from: float, carry_loops: int, draws: bool, has_difficulties: bool
) -> None:
    """These need no data, whose preparation may take hours."""
    sampling = config.depth_sampling if draws else "fixed"
    arguments.refuse_inert(
        config.inert()
        | inert_if(never_deepens(config), f"n_loops={config.n_loops}, the least depth", "loops_from")
        | inert_if(sampling == "fixed" and not loops_from, "a fixed depth and no loops_from", "min_loops")
    )
    require(config.min_loops <= config.n_loops, f"min_loops={config.min_loops} is more than n_loops={config.n_loops}")
    require(
        not (config.kv_slots and "kv_slots" in arguments.given),
        "kv_slots has no effect on training, which has no cache",
    )
    require(
        not 0 < carry_loops <= config.n_loops, f"carry_loops has no effect unless it is above n_loops={config.n_loops}"
    )
    if sampling == "difficulty":
        require(has_difficulties, "depth_sampling=difficulty needs problems that have one: a task's, or labels")
        require(not carry_loops, "carry_loops does not go with depth_sampling=difficulty")


def of_model(model: LanguageModel, arguments: Arguments, carry_loops: int, has_a_base: bool) -> None:
    if not model.has_shared_loop():
        arguments.refuse_inert(inert_if(model.config.loop_loss == "every", "a model with no shared loop", "loop_loss"))
        require(not carry_loops, "carry_loops needs a model that runs the shared loop")
    is_trainable = has_a_base or all(p.requires_grad for block in model.blocks() for p in block.parameters())
    require(is_trainable, f"{type(model).__name__} leaves weights frozen in its blocks, so it needs init_from")
    with blaming("test_loops: ", ValueError):
        model.check_depth(model.config.default_depth())


def of_data(s: DataSettings, data: Data, config: ModelConfig, arguments: Arguments) -> None:
    """Say what was lost in reading the data, and refuse it if the model can't be trained on the rest."""
    arguments.refuse_inert(data.inert())
    if data.targets_are_inputs:
        refuse_peeking(config)
    if data.report:
        note(data.report)
    too_little = f"less than one window of seq_len={config.seq_len}" if s.kind in ("text", "shards") else "no examples"
    require(
        data.train and data.val, f"data={s.data} leaves {too_little} for the {'val' if data.train else 'train'} split"
    )
