"""Giving a model that is to be trained the weights of its checkpoint, or of its base, on its device."""

from pathlib import Path
from typing import Any

from model import LanguageModel
from support.errors import require
from support.hardware import World
from support.placing import lazy, place, stored_name
from support.restore import read_tensors


def load_weights(model: LanguageModel, base: Any, resumed: Path | None, world: World, use_fsdp: bool) -> None:
    """With neither, it keeps its own."""
    require(not resumed or resumed.is_dir(), f"rank {world.rank} can't see {resumed}: it must be on a shared disk")
    weights = lazy(read_tensors(resumed, "model")) if resumed else {}
    weights = base.weights_for(model, weights) if base else weights
    new = [name for name in map(stored_name, model.state_dict()) if name not in weights]
    require(not (resumed and new), f"the model has gained {', '.join(new[:4])}, which {resumed} lacks; see init_from")
    if use_fsdp:
        from extras.fsdp import place_sharded

        place_sharded(model, weights, world)
    else:
        place(model, weights, world)
    world.gather(None)  # for a rank that had to download them
    if base:
        base.note_borrowed(model)
