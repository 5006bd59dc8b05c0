"""Under torchrun: the runs in runs.json, each (script, flags, the step at which the last rank gets SIGTERM)."""

import contextlib
import json
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import sft_lora
import train
from extras.puzzles import opening
from support.hardware import World
from support.parallel import local

update = train.update


def watched(s, module, draws, updaters, world, progress):
    values = update(s, module, draws, updaters, world, progress)
    moments = [tensor for each in updaters.optimizers for state in each.state.values() for tensor in state.values()]
    held = {"parameters": module.parameters(), "state": [tensor for tensor in moments if hasattr(tensor, "ndim")]}
    sizes = {key: sum(local(t).numel() for t in tensors if t.ndim) for key, tensors in held.items()}
    (s.folder / f"held{world.rank}.json").write_text(json.dumps(sizes))
    if progress.step + 1 == stop and world.rank == world.size - 1:
        signal.raise_signal(signal.SIGTERM)
    return values


train.update = watched
opening._VAL_PROBLEMS = 16  # as the fixture few_validation_problems does
first = World.detect("cpu")
with first.connected():
    World.connected = lambda world: contextlib.nullcontext(setattr(world, "hosts", first.hosts))
    for script, flags, stop in json.loads(Path("runs.json").read_text()):
        with contextlib.suppress(SystemExit) if stop else contextlib.nullcontext():
            {"train": train, "sft_lora": sft_lora}[script].main(flags)
