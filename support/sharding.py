"""Which of a model's blocks FSDP may gather one at a time. It would hang on one that the ranks run unequally often."""

from torch import nn

from support.aliases import Model


def run_equally_often(model: Model) -> list[nn.Module]:
    # Only the class that wrote the loop can promise that it runs to the end: a subclass's own may leave early
    author = next(cls for cls in type(model).__mro__ if {"forward", "hidden", "recurrence"} & vars(cls).keys())
    if not vars(author).get("never_leaves_early"):
        return []  # not even the coda, which an is_done may run
    if model.has_one_depth():
        return model.blocks()
    prelude, core, coda = model.prelude_core_coda()
    once = prelude + coda if model.config.loop_loss == "last" else prelude
    return [block for block in model.blocks() if core and block in once]  # with no core named, any may be looped
