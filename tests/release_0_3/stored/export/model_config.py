"""The config that all models share. Each field is a command-line option, and its comment is its line in --help."""

import math
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from .board import Relation, _related, _shape

DepthSampling = Literal["poisson", "geometric", "fixed", "difficulty"]
_DEPTH_OPTIONS = ("depth_sampling", "depth_per", "depth_slack", "min_loops", "backprop_loops")


def derived(default: Any) -> Any:
    """A config field that users can't set: the tokenizer or a pretrained model's config.json does."""
    return field(default=default, metadata={"key": False})


def require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


@dataclass
class ModelConfig:
    dim: int = 768  # width of the residual stream
    n_heads: int = 12  # query heads
    n_kv_heads: int = 0  # key and value heads, each shared by a group of queries; 0: n_heads
    head_dim: int = 0  # channels per head; 0: dim / n_heads
    intermediate_dim: int = 0  # width of the SwiGLU; 0: 8/3 of dim, rounded up to a multiple of 64
    seq_len: int = 1024  # tokens of context
    dropout: float = 0.0  # on the outputs of attention and of the MLP
    tie_embeddings: bool = True  # the head is the embedding matrix
    qk_norm: bool = True  # RMSNorm on each head's queries and keys
    rope_theta: float = 10000.0  # base of the rotary frequencies; 0: no rotation
    vocab_size: int = derived(256)
    n_loops: int = derived(1)
    norm_eps: float = derived(1e-6)
    rope_scaling: dict[str, Any] | None = derived(None)
    sliding_window: int = 0  # attend to the last n positions, the token's own included; 0: to all
    qkv_bias: bool = derived(False)
    max_positions: int = derived(0)  # a pretrained model's longest context
    published: dict[str, Any] | None = derived(None)  # and its config.json, kept for export
    _: KW_ONLY
    causal: bool = True  # false: every position sees every other, which only boards and tasks allow
    grid: str = ""  # such as 9x9: the positions are a board's cells, and RoPE turns by row and by column
    attend_to: tuple[Relation, ...] = ()  # the heads see, in turn: row, column, box, peers, neighbours or all
    loop_loss: Literal["last", "every"] = "last"  # every: the objective is the mean loss over the loops with gradient
    depth_per: Literal["sequence", "update"] = "sequence"  # update: all sequences of an update share one drawn depth
    kv_slots: int = 0  # in decoding, loop t writes its keys and values over those of loop t - n; 0: all are kept

    # The loop reads these. A looped model turns them into options by declaring them as fields, as UltronConfig does.
    depth_sampling = "fixed"
    depth_slack = 0
    min_loops = 1
    backprop_loops = 0

    # Trained weights can be run with another value of any option that leaves their shapes alone (docs/your-model.md).
    adjustable: ClassVar[tuple[str, ...]] = ("seq_len", "dropout", "loop_loss")  # a config file overrides init_from
    training_keys: ClassVar[tuple[str, ...]] = ("dropout", "loop_loss", *_DEPTH_OPTIONS)  # that matter only in training
    optional_tensors: ClassVar[tuple[str, ...]] = ()  # that may go unused, as "halting." does at act_threshold=0

    def __post_init__(self) -> None:
        self.at_least(1, "dim", "n_heads", "seq_len", "n_loops", "min_loops")
        self.at_least(0, "n_kv_heads", "head_dim", "intermediate_dim", "sliding_window", "kv_slots")
        if self.rope_theta or self.rope_scaling:
            self.at_least(1, "rope_theta")
        require(0 <= self.dropout < 1, f"dropout={self.dropout} must be at least 0 and below 1")
        divides = self.head_dim > 0 or self.dim % self.n_heads == 0
        require(divides, f"n_heads={self.n_heads} must divide dim={self.dim}")
        self.head_dim = self.head_dim or self.dim // self.n_heads
        self.n_kv_heads = self.n_kv_heads or self.n_heads
        self.intermediate_dim = self.intermediate_dim or 64 * math.ceil(self.dim / 24)
        require(self.n_heads % self.n_kv_heads == 0, f"n_kv_heads={self.n_kv_heads} must divide n_heads={self.n_heads}")
        require(self.head_dim % 2 == 0, f"head_dim (dim / n_heads) is {self.head_dim}, but rotation needs it even")
        fits = self.seq_len <= (self.max_positions or self.seq_len)
        require(fits, f"seq_len={self.seq_len} is more than the model's {self.max_positions} positions")
        has_a_cache = self.causal and not self.grid
        require(has_a_cache or not self.kv_slots, "kv_slots is for decoding, which causal=False and grid rule out")
        self._check_board()

    def _check_board(self) -> None:
        self.attend_to = tuple(self.attend_to)
        require(bool(self.grid) or not self.attend_to, "attend_to needs a board: give its size, as in grid=9x9")
        if not self.grid:
            return
        self.grid = "{}x{}".format(*_shape(self.grid))
        require(not self.sliding_window, "sliding_window is for a line of tokens; on a grid, use attend_to=neighbours")
        require(len(self.attend_to) <= self.n_heads, f"attend_to names more than n_heads={self.n_heads} relations")
        for relation in self.attend_to:
            _related(self.grid, relation)  # to refuse boxes on a board that has none

    def _keys_seen(self) -> float:
        """By a head, on average; 0 if there is no limit."""
        counts = [_related(self.grid, relation).sum(1).mean() for relation in self.attend_to]
        return float(sum(counts[h % len(counts)] for h in range(self.n_heads))) / self.n_heads if counts else 0

    def at_least(self, low: int, *keys: str) -> None:
        for key in keys:
            require(getattr(self, key) >= low, f"{key}={getattr(self, key)} must be at least {low}")

    def inert(self) -> dict[str, str]:
        """The options that have no effect here, each with the setting that switches it off."""
        unused = ["depth_slack"] if self.depth_sampling != "difficulty" else []
        unused += ["depth_per"] if self.depth_sampling in ("difficulty", "fixed") else []
        return dict.fromkeys(unused, f"depth_sampling={self.depth_sampling}")

    def with_keys(self, **keys: Any) -> Self:
        """The config for running already trained weights with some options changed."""
        return replace(self, **keys)
