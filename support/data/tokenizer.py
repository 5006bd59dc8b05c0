"""Tokenizers: bytes, characters, GPT-2 through tiktoken, and pretrained ones through `tokenizers`.

A tokenizer is made from a few small files, and is saved by writing them out again. `encode` takes the spelling of a
special token as ordinary text.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken

from support.errors import UserError, _as_user_error
from support.published import hub
from support.published.tokenizer_config import _tokenizers, overrule

_END_OF_TEXT = "<|endoftext|>"
_OURS = "looplab_tokenizer.json"
_PUBLISHED = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
_GPT2_FILES = ["vocab.json", "merges.txt"]
_GENERATION = "generation_config.json"
_HANDED_ON = ["tokenizer.model", *hub.THEIR_CODE]  # we use none, but an export needs them, and so a checkpoint has them
TOKENIZER_FILES = [_OURS, *_PUBLISHED, *_GPT2_FILES, _GENERATION, *_HANDED_ON]  # all that `save` can write
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")  # in the config.json of older models
_GPT2_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_SPELLING = {b: chr(b) for b in _PRINTABLE}
_SPELLING |= {b: chr(256 + i) for i, b in enumerate(b for b in range(256) if b not in _PRINTABLE)}
_UNSPELL = {ord(char): byte for byte, char in _SPELLING.items()}


def _unspell(token: str) -> bytes:
    return token.translate(_UNSPELL).encode("latin-1", errors="replace")


class Tokenizer:
    name: str
    pieces: list[bytes]  # each id's text; empty for special tokens
    eos: int | None  # joins documents, and ends a sample
    bos: int | None = None  # begins every document, where the tokenizer was trained so
    chars_per_token = 4  # roughly; sizes the validation split before anything is encoded
    marks_start = False  # whether the start of a text may be encoded unlike its middle, as by SentencePiece
    _fallback_ids: frozenset[int] = frozenset()  # SentencePiece's single bytes, which are decoded run by run

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files

    def encode(self, text: str) -> np.ndarray:
        raise NotImplementedError

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces[i] for i in ids).decode(errors="replace")

    def published(self) -> "PublishedTokenizer":
        """The same tokenizer in Hugging Face's format."""
        raise NotImplementedError

    def prompt(self, text: str) -> list[int]:
        """The ids of a text that begins a document: after BOS if there is one, and never none."""
        bos = [] if self.bos is None else [self.bos]
        return bos + self.encode(text).tolist() or self.start()

    def start(self) -> list[int]:
        """The context of a sample with no prompt: what stands before a document in training."""
        return [next(i for i in (self.bos, self.eos, 0) if i is not None)]

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def stop_ids(self) -> set[int]:
        return set() if self.eos is None else {self.eos}

    @cached_property
    def n_bytes(self) -> np.ndarray:
        return np.array([len(piece) for piece in self.pieces])

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, whatever their format."""
        return hashlib.sha256(b"\xff\x00".join(self.pieces)).hexdigest()[:16]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


class ByteTokenizer(Tokenizer):
    """UTF-8 never holds the byte 255, so that id is end-of-text."""

    name, eos, chars_per_token = "bytes", 255, 1
    pieces = [bytes([byte]) for byte in range(255)] + [b""]

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def published(self) -> "PublishedTokenizer":
        return _publish({_SPELLING[byte]: byte for byte in range(255)} | {_END_OF_TEXT: 255}, [], byte_level=True)


class CharTokenizer(Tokenizer):
    name, chars_per_token = "char", 1

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self._chars: str = json.loads(files[_OURS])["chars"]
        self.pieces, self.eos = [char.encode() for char in self._chars] + [b""], len(self._chars)
        self._ids = np.full(max(map(ord, self._chars), default=0) + 2, -1, np.int32)
        self._ids[[ord(char) for char in self._chars]] = range(len(self._chars))

    def encode(self, text: str) -> np.ndarray:
        ids = self._ids.take(np.frombuffer(text.encode("utf-32-le"), np.uint32), mode="clip")
        if (ids < 0).any():
            unknown = text[int(ids.argmin())]
            raise UserError(f"the character {unknown!r} is not in this {self.name} tokenizer's vocabulary")
        return ids

    def start(self) -> list[int]:
        return [max(self._chars.find("\n"), 0)]  # such a corpus is mostly one text, which never showed end-of-text

    def published(self) -> "PublishedTokenizer":
        return _publish({token: i for i, token in enumerate([*self._chars, _END_OF_TEXT])}, [], byte_level=False)


class TaskTokenizer(CharTokenizer):
    """A task's alphabet. Its one special token starts every problem, and ends an answer that is written out."""

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self.name = json.loads(files[_OURS])["task"]
        self.ids = {char: i for i, char in enumerate(self._chars)}
        self.bos = self.eos

    def start(self) -> list[int]:
        return Tokenizer.start(self)

    def published(self, start_token: bool = True) -> "PublishedTokenizer":
        return _publish(self.ids | {_END_OF_TEXT: len(self.ids)}, [], byte_level=False, starts_texts=start_token)


class GPT2Tokenizer(Tokenizer):
    name = "gpt2"

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        vocab = json.loads(files["vocab.json"])  # a token's id is also the rank of its merge
        self.eos = vocab.pop(_END_OF_TEXT)
        ranks = {_unspell(token): i for token, i in vocab.items()}
        self.pieces = [*sorted(ranks, key=ranks.__getitem__), b""]
        self._encoding = tiktoken.Encoding("gpt2", pat_str=_GPT2_WORDS, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str) -> np.ndarray:
        return self._encoding.encode_to_numpy(text, disallowed_special=())

    def published(self) -> "PublishedTokenizer":
        return _publish_gpt2(self.files)


class PublishedTokenizer(Tokenizer):
    marks_start = True

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self.backend = _tokenizers("a pretrained tokenizer").Tokenizer.from_buffer(files["tokenizer.json"])
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        self.config = json.loads(files.get("special_tokens_map.json", "{}"))
        self.config |= {k: v for k, v in json.loads(files.get("tokenizer_config.json", "{}")).items() if v is not None}
        self.name = self.config.get("name_or_path", "char" if self.alphabet else "published")
        self._stops = np.ravel(json.loads(files.get(_GENERATION, "{}")).get("eos_token_id", [])).tolist()
        named = self.backend.token_to_id(self.special("eos_token"))
        self.eos = named if named is not None else next(iter(self._stops), None)
        bare, full = (self.backend.encode("a", add_special_tokens=add).ids for add in (False, True))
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
                pieces[i] = _unspell(token)
            elif len(token) == 6 and token.startswith("<0x"):  # SentencePiece's spellings of a byte and of a space
                pieces[i] = bytes.fromhex(token[3:5])
            else:
                pieces[i] = token.replace("▁", " ").encode()
        for i, token in self.backend.get_added_tokens_decoder().items():
            pieces[i] = b"" if token.special else token.content.encode()
        return pieces

    @cached_property
    def _fallback_ids(self) -> frozenset[int]:  # type: ignore[override]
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
    def named_templates(self) -> dict[str, str]:
        """Those besides the default, such as `tool_use`."""
        listed = self.config.get("chat_template")
        named = {t["name"]: t["template"] for t in listed} if isinstance(listed, list) else {}
        return {name: template for name, template in named.items() if name != "default"}

    def with_template(self, template: str, named: dict[str, str] | None = None) -> "PublishedTokenizer":
        return PublishedTokenizer(_with_templates(self.files, self.config, {"default": template} | (named or {})))

    @cached_property
    def alphabet(self) -> set[str]:
        """All that it can encode, if it was made from a char tokenizer; else empty."""
        return set(self.backend.get_vocab()) if type(self.backend.decoder).__name__ == "Fuse" else set()

    def check(self, text: str) -> None:
        """The library would pass over an unknown character in silence."""
        if self.alphabet and (unknown := set(text) - self.alphabet):
            raise UserError(f"the character {min(unknown)!r} is not in this char tokenizer's vocabulary")

    def encode(self, text: str) -> np.ndarray:
        self.check(text)
        return np.array(self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.uint32)

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def published(self) -> "PublishedTokenizer":
        return self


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


def _publish(
    vocab: dict[str, int], merges: list[Any], byte_level: bool, starts_texts: bool = False
) -> PublishedTokenizer:
    tokenizers = _tokenizers("Hugging Face's tokenizer format")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    backend.decoder = tokenizers.decoders.ByteLevel() if byte_level else tokenizers.decoders.Fuse()
    if byte_level:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens([_END_OF_TEXT])
    if starts_texts:
        start = [(_END_OF_TEXT, vocab[_END_OF_TEXT])]
        backend.post_processor = tokenizers.processors.TemplateProcessing(f"{_END_OF_TEXT} $A", special_tokens=start)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END_OF_TEXT}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    return PublishedTokenizer({name: text.encode() for name, text in files.items()})


def _publish_gpt2(files: dict[str, bytes]) -> PublishedTokenizer:
    lines = files["merges.txt"].decode().splitlines()
    merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
    return _publish(json.loads(files["vocab.json"]), merges, byte_level=True)


def _read(folder: Path, names: list[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def _ours(kind: str, files: dict[str, bytes], **more: str) -> Tokenizer:
    classes = {"bytes": ByteTokenizer, "char": CharTokenizer, "task": TaskTokenizer, "gpt2": GPT2Tokenizer}
    return classes[kind]({_OURS: json.dumps({"kind": kind} | more).encode()} | files)


def char_tokenizer(chars: str) -> Tokenizer:
    return _ours("char", {}, chars=chars)


def task_tokenizer(name: str, chars: str) -> TaskTokenizer:
    return TaskTokenizer({_OURS: json.dumps({"kind": "task", "task": name, "chars": chars}).encode()})


def read_tokenizer(
    folder: Path, name: str | None = None, base: Callable[[], Tokenizer] | None = None, as_trained: bool = False
) -> Tokenizer:
    """The tokenizer that was saved, by us or by transformers, in a folder.

    An adapter's `base` has what the folder lacks. What we saved is read `as_trained`, with no other file's say.
    """
    with _as_user_error((ValueError, KeyError), f"the tokenizer in {folder} is damaged: "):
        if files := _read(folder, [_OURS]):
            return _ours(json.loads(files[_OURS])["kind"], files | _read(folder, _GPT2_FILES))
        files = _read(folder, [*_PUBLISHED, *_HANDED_ON]) | _generation_config(folder)
        if base:
            with suppress(UserError):
                files = {key: value for key, value in base().files.items() if key in (_GENERATION, *_HANDED_ON)} | files
        if "tokenizer.json" not in files:
            if len(pair := _read(folder, _GPT2_FILES)) < 2 or _END_OF_TEXT.encode() not in pair["vocab.json"]:
                raise UserError(f"{name or folder} has no tokenizer.json, nor GPT-2's vocab.json and merges.txt")
            files = _publish_gpt2(pair).files | files
        tokenizer = PublishedTokenizer(files)
        tokenizer = tokenizer if as_trained else _as_transformers_reads(tokenizer, folder)
    tokenizer.name = name or tokenizer.name
    return tokenizer


def _generation_config(folder: Path) -> dict[str, bytes]:
    """A model's stop tokens and its defaults for sampling."""
    if files := _read(folder, [_GENERATION]):
        return files
    for content in _read(folder, ["config.json"]).values():
        kept = {key: value for key, value in json.loads(content).items() if key in ("eos_token_id", *_SAMPLING)}
        return {_GENERATION: json.dumps({key: value for key, value in kept.items() if value is not None}).encode()}
    return {}


def _as_transformers_reads(tokenizer: PublishedTokenizer, folder: Path) -> PublishedTokenizer:
    """It lets the other files overrule tokenizer.json. Here that is written into the files that we keep."""
    files, config = tokenizer.files, tokenizer.config
    if not tokenizer.special("eos_token") and tokenizer.backend.token_to_id(_END_OF_TEXT) is not None:
        config = config | {"eos_token": _END_OF_TEXT}  # GPT-2's files omit it
        files = files | {"tokenizer_config.json": json.dumps(config).encode()}
    paths = sorted(folder.glob("additional_chat_templates/*.jinja"))
    if named := {path.stem: path.read_text("utf-8") for path in paths}:
        files = _with_templates(files, config, ({"default": own} if (own := tokenizer.chat_template) else {}) | named)
    added = json.loads(_read(folder, ["added_tokens.json"]).get("added_tokens.json", "{}"))
    if mended := overrule(tokenizer.backend, config, added):
        files = files | {"tokenizer.json": mended.encode()}
    return tokenizer if files is tokenizer.files else PublishedTokenizer(files)


def saved_files(folder: Path, recorded: list[str] | None) -> list[str]:
    """The names that a tokenizer was saved under in a folder. Release 0.1 did not record them."""
    if recorded is not None:
        return [name for name in TOKENIZER_FILES if name in recorded]
    try:
        return [name for name in read_tokenizer(folder, as_trained=True).files if name not in _HANDED_ON]
    except UserError:
        return []


def load_tokenizer(name: str) -> Tokenizer:
    """`gpt2`, `bytes`, or a pretrained model's id or folder. (`char` is made from a corpus.)"""
    if name == "bytes":
        return _ours("bytes", {})
    if name == "gpt2":  # tiktoken's own host is out of many clusters' reach; the Hub has the same files
        return _ours("gpt2", _read(hub.fetch("openai-community/gpt2", _GPT2_FILES, cache_first=True), _GPT2_FILES))
    with _as_user_error(UserError, "tokenizer takes gpt2, bytes, char or a pretrained model: "):
        return read_tokenizer(hub.fetch(name, hub.SMALL_FILES), name)
