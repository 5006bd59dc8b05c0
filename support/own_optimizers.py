"""What a model's `configure_optimizers` returns."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from support.errors import require
from support.optim import groups_of, is_a_matrix


def own_optimizers(
    returned: Any, model: nn.Module, decays_norms: bool
) -> tuple[list[Optimizer], list[dict[str, Any]], set[Tensor]]:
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
    matrices = {p for name, p in model.named_parameters() if is_a_matrix(name, p) or decays_norms}
    for group in [group for group in groups if "weight_decay" not in group]:  # these follow train.py's rule
        if others := [p for p in group["params"] if p not in matrices]:
            groups.append(group | {"params": others, "weight_decay": 0.0})
            group["params"] = [p for p in group["params"] if p in matrices]
    return optimizers, groups, set(taken)


def idle_options(make: Callable[..., list[Optimizer]], options: dict[str, float]) -> dict[str, str]:
    """Those that change no optimizer. `make` takes options that are to have other values."""

    def settings(**changed: float) -> list[dict[str, Any]]:
        groups = [group for group in groups_of(make(**changed)) if group["params"]]
        return [{key: value for key, value in group.items() if isinstance(value, float | tuple)} for group in groups]

    idle = [name for name, value in options.items() if settings(**{name: value + 1e-9}) == settings()]
    return dict.fromkeys(idle, "this model's configure_optimizers, which does not read it")
