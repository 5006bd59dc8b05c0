"""train.py and eval.py with arch=untied: a transformer on the shared loop, so that it can have a loss at every layer.

python bench/untied.py train|eval ARGUMENTS
"""

import importlib
import sys
from dataclasses import dataclass

import common  # noqa: F401
from torch import Tensor

from model import Hidden, KVCache, Loop, Positions, Recurrence, Transformer, TransformerConfig, slot
from support import archs
from support.script import run_script


@dataclass
class UntiedConfig(TransformerConfig):
    def __post_init__(self) -> None:
        self.n_loops = self.n_layers
        super().__post_init__()


class Untied(Transformer):
    def __init__(self, config: UntiedConfig) -> None:
        super().__init__(config)

    def recurrence(self, x: Tensor, pos: Positions, cache: KVCache | None) -> Recurrence:
        def step(h: Tensor, loop: Loop) -> Tensor:
            block = self.layers[loop.t]
            return block(h, pos, slot(cache, block, 0)).stream

        return Recurrence(x, step, Hidden)


if __name__ == "__main__":
    archs.ARCHS["untied"] = archs._from_file(__name__, "Untied")
    run_script(importlib.import_module(sys.argv.pop(1)).main)
