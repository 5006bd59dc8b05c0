"""Tokenizers in Hugging Face's format: reading a pretrained one as transformers does, and writing ours."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from extras.hf.tokenizer_config import overrule, tokenizers_package
from support.data.char_tokenizer import CharTokenizer
from support.data.gpt2_tokenizer import SPELLING, gpt2_vocabulary, unspell
from support.data.tokenizer import (
    END_OF_TEXT,
    GENERATION,
    GPT2_FILES,
    HANDED_ON,
    PRETRAINED_FILES,
    Tokenizer,
    read_files,
)
from support.errors import UserError, blaming, require

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")  # in the config.json of older models


class PretrainedTokenizer(Tokenizer):
    is_pretrained = True

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        package = tokenizers_package("a pretrained tokenizer")
        with blaming("tokenizer.json is damaged: ", ValueError):
            self.backend = package.Tokenizer.from_buffer(files["tokenizer.json"])
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        self.config = json.loads(files.get("special_tokens_map.json", "{}"))
        self.config |= {k: v for k, v in json.loads(files.get("tokenizer_config.json", "{}")).items() if v is not None}
        self.name = self.config.get("name_or_path", "char" if self.alphabet else "published")
        self._stops = np.ravel(json.loads(files.get(GENERATION, "{}")).get("eos_token_id", [])).tolist()
        named = self.backend.token_to_id(self.special("eos_token"))
        self.eos = named if named is not None else next(iter(self._stops), None)
        bare, full = (
            self.backend.encode(min(self.alphabet or "a"), add_special_tokens=add).ids for add in (False, True)
        )
        self.bos = full[0] if full[: len(bare)] != bare else None

    def special(self, role: str) -> str:
        """The spelling of `bos_token`, `eos_token` and the like; empty if there is none."""
        token = self.config.get(role) or ""
        return token["content"] if isinstance(token, dict) else token

    @cached_property
    def pieces(self) -> list[bytes]:  # type: ignore[override]
        vocab, byte_level = self.backend.get_vocab(), "ByteLevel" in str(self.backend.decoder)
        pieces = [b""] * (max(vocab.values()) + 1)
        for token, i in vocab.items():
            if byte_level:
                pieces[i] = unspell(token)
            elif len(token) == 6 and token.startswith("<0x"):  # SentencePiece's spellings of a byte and of a space
                pieces[i] = bytes.fromhex(token[3:5])
            else:
                pieces[i] = token.replace("▁", " ").encode()
        for i, token in self.backend.get_added_tokens_decoder().items():
            pieces[i] = b"" if token.special else token.content.encode()
        return pieces

    @cached_property
    def fallback_ids(self) -> frozenset[int]:  # type: ignore[override]
        ids = (self.backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return frozenset(i for i in ids if i is not None)

    @property
    def stop_ids(self) -> set[int]:
        return super().stop_ids | {i for i in self._stops if i is not None}

    @property
    def chat_template(self) -> str | None:
        if "chat_template.jinja" in self.files:
            return self.files["chat_template.jinja"].decode()
        return template_in(self.config)

    @property
    def expects_chat(self) -> bool:
        """Base models often bring a template too, but they don't stop at the token with which it ends a turn."""
        if self._trained_on_chats is not None:
            return self._trained_on_chats
        ends = ["eos_token", *filter(None, map(self.backend.id_to_token, self.stop_ids))]
        return any(end in (self.chat_template or "") for end in ends)

    def count_bytes(self, ids: np.ndarray) -> int:
        """SentencePiece may spell a space in three bytes, or add one."""
        if "ByteLevel" in str(self.backend.decoder):
            return super().count_bytes(ids)
        return len(self.backend.decode(ids.tolist(), skip_special_tokens=True).encode())

    @property
    def named_templates(self) -> dict[str, str]:
        """Those besides the default, such as `tool_use`."""
        listed = self.config.get("chat_template")
        named = {t["name"]: t["template"] for t in listed} if isinstance(listed, list) else {}
        return {name: template for name, template in named.items() if name != "default"}

    def with_template(self, template: str, named: dict[str, str] | None = None) -> "PretrainedTokenizer":
        return PretrainedTokenizer(_with_templates(self.files, self.config, {"default": template} | (named or {})))

    @cached_property
    def alphabet(self) -> set[str]:
        """All that it can encode, if it was made from a char tokenizer; else empty."""
        return set(self.backend.get_vocab()) if type(self.backend.decoder).__name__ == "Fuse" else set()

    def check(self, text: str) -> None:
        """With a clearer message than the library's."""
        if self.alphabet and (unknown := set(text) - self.alphabet):
            raise UserError(f"the character {min(unknown)!r} is not in this char tokenizer's vocabulary")

    def encode(self, text: str) -> np.ndarray:
        self.check(text)
        return np.array(self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.uint32)

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)


def _with_templates(files: dict[str, bytes], config: dict[str, Any], templates: dict[str, str]) -> dict[str, bytes]:
    """Several templates all go into the config, since transformers would let a .jinja file hide them."""
    files = {name: content for name, content in files.items() if name != "chat_template.jinja"}
    entry: Any = [{"name": name, "template": template} for name, template in templates.items()]
    if list(templates) == ["default"]:
        files["chat_template.jinja"], entry = templates["default"].encode(), templates["default"]
    return files | {"tokenizer_config.json": json.dumps(config | {"chat_template": entry}, indent=2).encode()}


def template_in(config: dict[str, Any]) -> str | None:
    """The chat template of a tokenizer_config.json."""
    template = config.get("chat_template")
    return {t["name"]: t["template"] for t in template}.get("default") if isinstance(template, list) else template


def _from_vocabulary(
    vocab: dict[str, int], merges: list[Any] | None, starts_texts: bool = False, spellings: dict[str, str] | None = None
) -> PretrainedTokenizer:
    byte_level = merges is not None
    tokenizers = tokenizers_package("Hugging Face's tokenizer format")
    # An unknown character would be dropped in silence. With an unk_token that is not in the vocabulary, it is an error
    unknown = {} if byte_level else {"unk_token": "a character that this model does not know"}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges or [], **unknown))
    if spellings:
        backend.normalizer = tokenizers.normalizers.Sequence(
            [tokenizers.normalizers.Replace(*pair) for pair in spellings.items()]
        )
    backend.decoder = tokenizers.decoders.ByteLevel() if byte_level else tokenizers.decoders.Fuse()
    if byte_level:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens([END_OF_TEXT])
    if starts_texts:
        start = [(END_OF_TEXT, vocab[END_OF_TEXT])]
        backend.post_processor = tokenizers.processors.TemplateProcessing(f"{END_OF_TEXT} $A", special_tokens=start)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    return PretrainedTokenizer({name: text.encode() for name, text in files.items()})


def _generation_config(folder: Path) -> dict[str, bytes]:
    """A model's stop tokens and its defaults for sampling."""
    if files := read_files(folder, [GENERATION]):
        return files
    for content in read_files(folder, ["config.json"]).values():
        kept = {key: value for key, value in json.loads(content).items() if key in ("eos_token_id", *_SAMPLING)}
        return {GENERATION: json.dumps({key: value for key, value in kept.items() if value is not None}).encode()}
    return {}


def _as_transformers_reads(tokenizer: PretrainedTokenizer, folder: Path) -> PretrainedTokenizer:
    """It lets the other files overrule tokenizer.json. Here that is written into the files that we keep."""
    files, config = tokenizer.files, tokenizer.config
    if not tokenizer.special("eos_token") and tokenizer.backend.token_to_id(END_OF_TEXT) is not None:
        config = config | {"eos_token": END_OF_TEXT}  # GPT-2's files omit it
        files = files | {"tokenizer_config.json": json.dumps(config).encode()}
    paths = sorted(folder.glob("additional_chat_templates/*.jinja"))
    if named := {path.stem: path.read_text("utf-8") for path in paths}:
        files = _with_templates(files, config, ({"default": own} if (own := tokenizer.chat_template) else {}) | named)
    added = json.loads(read_files(folder, ["added_tokens.json"]).get("added_tokens.json", "{}"))
    if mended := overrule(tokenizer.backend, config, added):
        files = files | {"tokenizer.json": mended.encode()}
    return tokenizer if files is tokenizer.files else PretrainedTokenizer(files)


def _vocabulary_of(ours: Tokenizer) -> tuple[dict[str, int], list[Any] | None]:
    """Each token's id, and if they are spelled byte by byte, the merges."""
    if isinstance(ours, CharTokenizer):
        return {token: i for i, token in enumerate([*ours.chars, END_OF_TEXT])}, None
    if ours.name == "bytes":
        return {SPELLING[byte]: byte for byte in range(255)} | {END_OF_TEXT: 255}, []
    return gpt2_vocabulary(ours.files)


def in_hf_format(tokenizer: Tokenizer, starts_texts: bool | None = None) -> PretrainedTokenizer:
    """`starts_texts` says whether it puts a BOS before every text; by default, if it has one."""
    if isinstance(tokenizer, PretrainedTokenizer):
        return tokenizer
    require(
        not tokenizer.reads_words, "a model with tokenizer=words has no export, chat or --generate: it picks answers"
    )
    starts_texts = tokenizer.bos is not None if starts_texts is None else starts_texts
    return _from_vocabulary(*_vocabulary_of(tokenizer), starts_texts, tokenizer.other_spellings())


def read_pretrained(
    folder: Path, name: str | None, base: Callable[[], Tokenizer] | None, as_trained: bool
) -> Tokenizer:
    files = read_files(folder, [*PRETRAINED_FILES, *HANDED_ON]) | _generation_config(folder)
    if base:
        with suppress(UserError):
            files = {key: value for key, value in base().files.items() if key in (GENERATION, *HANDED_ON)} | files
    if "tokenizer.json" not in files:
        pair = read_files(folder, GPT2_FILES)
        is_gpt2 = len(pair) == 2 and END_OF_TEXT.encode() in pair["vocab.json"]
        require(is_gpt2, f"{name or folder} has no tokenizer.json, nor GPT-2's vocab.json and merges.txt")
        files = _from_vocabulary(*gpt2_vocabulary(pair)).files | files
    tokenizer = PretrainedTokenizer(files)
    tokenizer = tokenizer if as_trained else _as_transformers_reads(tokenizer, folder)
    tokenizer.name = name or tokenizer.name
    return tokenizer
