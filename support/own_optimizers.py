"""What a model's `configure_optimizers` returns."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from support.errors import require
from support.optim import groups_of


def own_optimizers(returned: Any, model: nn.Module) -> tuple[list[Optimizer], list[dict[str, Any]], set[Tensor]]:
    """From what `configure_optimizers` returns: its optimizers, its groups for AdamW, and the parameters of both."""
    own = returned if isinstance(returned, list | tuple) else [returned]
    optimizers = [each for each in own if isinstance(each, Optimizer)]
    groups = [each for each in own if not isinstance(each, Optimizer)]
    for group in groups:
        group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    taken = [p for group in groups + groups_of(optimizers) for p in group["params"]]
    require(len(taken) == len(set(taken)), "configure_optimizers has put a parameter in two optimizers or groups")
    require(
        set(taken) <= set(model.parameters()), "configure_optimizers has a tensor that is no parameter of the model"
    )
    return optimizers, groups, set(taken)
