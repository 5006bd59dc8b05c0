"""ultron.py's halting for one token, on Python floats: torch takes far longer to launch an operation than to do it."""

import math
from typing import Any

from torch import Tensor


def halt_lone_token(halting: Any, h: Tensor, earlier_h: Tensor, running: Tensor, ponder: Any) -> Any:
    if not running.item():
        return earlier_h, running, ponder
    vector, R = h.view(-1), ponder.R.item()
    rms = math.sqrt(vector.dot(vector).item() / vector.numel() + halting.eps)
    p = (1 + math.tanh((vector.dot(halting.w.to(h.dtype)).item() / rms + halting.b.item()) / 2)) / 2  # the sigmoid
    if 1 - R + p >= halting.threshold:
        return h, ~running, ponder._replace(loops=ponder.loops + 1)
    return h, running, ponder._replace(y=ponder.y.add(h, alpha=p), R=ponder.R - p, loops=ponder.loops + 1)
