"""Where a model's other files overrule its tokenizer.json, as they do in transformers."""

import json
from typing import Any

from support.errors import UserError, note, optional


def tokenizers_package(purpose: str) -> Any:
    """The tokenizers package. Its version 1 has another API, which transformers does not use either."""
    needed = '"tokenizers<1"'
    package = optional("tokenizers", purpose, needed)
    if not package.__version__.startswith("0."):
        raise UserError(f"{purpose} needs {needed}, but {package.__version__} is installed: pip install {needed}")
    return package


def overrule(backend: Any, config: dict[str, Any], added_tokens: dict[str, int]) -> str | None:
    """The new tokenizer.json, if there is any change. `config` is tokenizer_config.json, with the special tokens."""
    tokens = {i: {"content": text, "special": text in _special(config)} for text, i in added_tokens.items()}
    tokens |= {int(i): token for i, token in config.get("added_tokens_decoder", {}).items()}
    missing = {i: token for i, token in tokens.items() if backend.token_to_id(token["content"]) is None}
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    marks_only_the_start = is_llama and config.get("legacy") is False and "Prepend" in str(backend.normalizer)
    if not (missing or marks_only_the_start):
        return None

    tokenizers = tokenizers_package("a pretrained tokenizer")
    spec = json.loads(backend.to_str())
    if marks_only_the_start:  # the file would put a space before every stretch of text, as after each special token
        scheme = "never" if config.get("add_prefix_space") is False else "first"
        spec["normalizer"] = None
        spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    for i, token in sorted(missing.items()):
        flags = ("special", "lstrip", "rstrip", "single_word", "normalized")
        options = {key: token[key] for key in flags if key in token}
        backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
        if (found := backend.token_to_id(token["content"])) != i:
            note(f"warning: the added token {token['content']!r} gets the id {found}, as in transformers, and not {i}")
    return backend.to_str()


def _special(config: dict[str, Any]) -> list[str]:
    tokens = [value for key, value in config.items() if key.endswith("_token")]
    tokens += [*config.get("additional_special_tokens", []), *config.get("extra_special_tokens", [])]
    return [token["content"] if isinstance(token, dict) else token for token in tokens]
