"""GPT-2 and DialoGPT: learned positions, LayerNorm, one projection for q, k and v, and a GELU MLP."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from model import KV, Attention, Block, Positions, Transformer, TransformerConfig
from repeated import Repeated, RepeatedConfig
from support.kernels import upcast

_RENAMED = {  # parts of our tensors' names, and theirs
    "embed_tokens": "wte",
    "layers": "h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn": "attn",
    "o_proj": "c_proj",
    "norm": "ln_f",
}


@dataclass
class GPT2Config(TransformerConfig):
    def inert(self) -> dict[str, str]:
        return dict.fromkeys(["rope_theta", "qk_norm", "n_kv_heads"], "GPT-2")


class _Attention(Attention):
    def add_projections(self, config: Any) -> None:
        self.c_attn = nn.Linear(config.dim, 3 * config.dim)
        self.o_proj = nn.Linear(config.dim, config.dim)

    def project(self, x: Tensor, pos: Positions) -> tuple[Tensor, KV]:
        q, k, v = self.c_attn(x).unflatten(-1, (3, -1, self.head_dim)).permute(2, 0, 3, 1, 4)  # each (B, H, T, D)
        return q, (k, v)


class _MLP(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.dim, config.intermediate_dim)
        self.c_proj = nn.Linear(config.intermediate_dim, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class _LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = upcast(self.weight), upcast(self.bias)
        return F.layer_norm(upcast(x), self.normalized_shape, weight, bias, self.eps).to(x.dtype)


class GPT2(Transformer):
    lora_targets = "c_attn|c_proj"
    hf_transposes = True

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.wpe = nn.Embedding(config.max_positions, config.dim)
        self.norm = _LayerNorm(config.dim, config.norm_eps)

    def make_block(self, index: int) -> Block:
        block = Block(self.config, _Attention(self.config), _MLP(self.config))
        block.input_layernorm = _LayerNorm(self.config.dim, self.config.norm_eps)
        block.post_attention_layernorm = _LayerNorm(self.config.dim, self.config.norm_eps)
        return block

    def embed(self, *args: Any, **options: Any) -> tuple[Tensor, Positions]:
        x, pos = super().embed(*args, **options)
        return x + self.wpe(pos.index), pos

    def hf_name(self, name: str) -> str:
        name = ".".join(_RENAMED.get(part, part) for part in name.split("."))
        return name if name.startswith("lm_head") else f"transformer.{name}"


@dataclass
class RepeatedGPT2Config(RepeatedConfig, GPT2Config):
    pass


class RepeatedGPT2(Repeated, GPT2):
    def __init__(self, config: RepeatedGPT2Config) -> None:
        super().__init__(config)
