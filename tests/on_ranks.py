"""Under torchrun: the runs in runs.json, each (script, flags, the step at which the last rank gets SIGTERM)."""

import contextlib
import json
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import sft_lora
import train
from support.hardware import World
from support.parallel import local
from support.puzzles import opening

update = train.update


def watched(learner, plan, layout, progress):
    values = update(learner, plan, layout, progress)
    held = {
        "parameters": learner.module.parameters(),
        "state": learner.state().values(),
    }
    sizes = {key: sum(local(t).numel() for t in tensors if t.ndim) for key, tensors in held.items()}
    (plan.s.folder / f"held{layout.world.rank}.json").write_text(json.dumps(sizes))
    if progress.step == stop and layout.world.rank == layout.world.size - 1:
        signal.raise_signal(signal.SIGTERM)
    return values


train.update = watched
opening._VAL_PROBLEMS = 16  # as the fixture few_validation_problems does
with World.detect("cpu").connected():
    World.connected = lambda _: contextlib.nullcontext()
    for script, flags, stop in json.loads(Path("runs.json").read_text()):
        with contextlib.suppress(SystemExit) if stop else contextlib.nullcontext():
            {"train": train, "sft_lora": sft_lora}[script].main(flags)
