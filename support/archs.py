"""Where `arch` is looked up. A new model is one more line in ARCHS."""

from typing import Any

from looped_qwen import LoopedQwen, LoopedQwenConfig
from model import LanguageModel, Transformer, TransformerConfig
from support.deepseek import DeepSeek, DeepSeekConfig
from support.gpt2 import GPT2
from ultron import Ultron, UltronConfig

ARCHS: dict[str, tuple[Any, type[LanguageModel]]] = {
    "transformer": (TransformerConfig, Transformer),
    "ultron": (UltronConfig, Ultron),
    "looped_qwen": (LoopedQwenConfig, LoopedQwen),
}
PUBLISHED_ONLY: dict[str, tuple[Any, type[LanguageModel]]] = {
    "gpt2": (TransformerConfig, GPT2),
    "deepseek": (DeepSeekConfig, DeepSeek),
}


def classes(arch: str) -> tuple[Any, type[LanguageModel]]:
    """The config dataclass and the model."""
    return (ARCHS | PUBLISHED_ONLY)[arch]
