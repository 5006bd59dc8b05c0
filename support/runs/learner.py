"""All that an update changes besides the model's weights, and its form in a checkpoint's optimizer.pt."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from model import LanguageModel
from support.errors import require
from support.optim import Average, Scaler
from support.parallel import placed_like
from support.runs.slots import Slots


@dataclass
class Learner:
    model: LanguageModel
    module: nn.Module  # what training calls: the model, or DDP around it
    optimizers: list[Optimizer]
    scaler: Scaler
    average: Average
    slots: Slots | None  # with carry_loops

    def __post_init__(self) -> None:
        self._as_made = {owner: dict(values) for owner, (values, _) in self._owners().items()}

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """With ema, the model has the average meanwhile, which is what is validated and saved as the model."""
        self.average.swap()
        yield
        self.average.swap()

    def state(self) -> dict[str, Tensor]:
        """By parameter name, so that it does not depend on how the run was laid out. Call it while `averaged`."""
        tensors = {"scale": self.scaler.scale, "streak": self.scaler.streak}
        for owner, (values, _) in self._owners().items():
            for key, value in values.items():
                if key == "lr":
                    continue  # the schedule sets it
                if isinstance(value, Tensor):
                    tensors[f"{owner}:{key}"] = value
                elif owner.startswith("group ") and value == self._as_made[owner].get(key):
                    continue  # a setting, which comes from the code, and may be edited
                elif isinstance(value, int | float):
                    tensors[f"{owner}:{key}:number"] = torch.from_numpy(np.array(value))
                else:
                    is_a_setting = value is None or owner.startswith("group ")
                    require(
                        is_a_setting,
                        f"an optimizer's state must be tensors and numbers, but {key} is a {type(value).__name__}",
                    )
        tensors |= {f"trained {name}": weight for name, weight in self.average.other.items()}
        return tensors | (self.slots.state() if self.slots else {})

    def load(self, tensors: dict[str, Tensor]) -> None:
        """The model has its weights from the checkpoint already."""
        self.scaler.streak.copy_(tensors["streak"])
        if tensors["scale"] != 1 and self.scaler.is_scaling:  # the run may have begun in another dtype
            self.scaler.scale.copy_(tensors["scale"])
        owners = self._owners()
        for name in [name for name in tensors if ":" in name]:
            (owner, key, *is_a_number), value = name.split(":"), tensors[name].clone()  # out of the mapped file
            require(owner in owners, f"the checkpoint has other optimizers than the model makes now, such as {owner}")
            values, like = owners[owner]
            if key == "peak_lr":
                continue  # a branch may have another. It is stored so that the check above sees every group
            if is_a_number:
                values[key] = value.item()
            else:
                values[key] = placed_like(value, like) if value.ndim else value.to(like.device)
        for name, weight in self.average.other.items():
            weight.copy_(placed_like(tensors[f"trained {name}"], weight))
        self.average.swap()
        if self.slots:
            self.slots.load(tensors)

    def _owners(self) -> dict[str, tuple[dict[str, Any], Tensor]]:
        """The optimizers' dicts: one for each parameter, and one for each group, where some keep state too."""
        names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        groups = [
            (optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups if group["params"]
        ]
        owners = {
            f"group {i} of {type(optimizer).__name__}": (group, group["params"][0])
            for i, (optimizer, group) in enumerate(groups)
        }
        return owners | {names[p]: (optimizer.state[p], p) for optimizer, group in groups for p in group["params"]}
