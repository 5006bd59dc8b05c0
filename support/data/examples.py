"""Fine-tuning data: rows read, encoded, cut to length and split, with a count of all that was lost on the way."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from configurator import Arguments
from model import require
from support.batches import Example, Examples
from support.data.chat import Chat, Rejected
from support.data.conversations import Columns, Conversation, MarkedBad, read_for_training
from support.data.ledger import Ledger
from support.data.records import Record, where_is
from support.data.sources import Reader
from support.data.templates import is_content
from support.data.text_files import MAX_RECORD, TextFile
from support.data.tokenizer import Tokenizer, char_tokenizer, load_tokenizer
from support.errors import UserError


class _Unusable(Exception):
    """Why a row makes no example."""


class _Entry(NamedTuple):
    key: bytes  # a seeded hash of the example's tokens
    where: str
    number: int  # of the record, in its reader
    example: Example


def _is_empty(message: dict[str, Any]) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _read_whole(file: TextFile) -> str:
    chunks, length = [], 0
    for chunk in file.chunks():
        chunks.append(chunk)
        if (length := length + len(chunk)) > MAX_RECORD:
            raise UserError(f"{file.path}: a text file is one example, and this one has over {MAX_RECORD:,} characters")
    return "".join(chunks)


def _split_of_each(keys: dict[str, list[bytes]], fractions: dict[str, float]) -> dict[bytes, tuple[str, bool]]:
    """For each held-out key, its split, and whether the data itself put it there.

    A key is a seeded hash of an example. They are held out in their order, so copies of an example go the same way.
    """
    order = sorted(set(keys["train"]))
    given = {key: (name, True) for name in ("val", "test") for key in keys.get(name, [])}
    free = (key for key in order if key not in given)
    sizes = {name: max(round(fraction * len(order)), 1) for name, fraction in fractions.items() if fraction}
    return given | {key: (name, False) for name, size in sizes.items() for key in itertools.islice(free, size)}


def _readers_and_fractions(
    s: Any, arguments: Arguments, columns: Columns
) -> tuple[dict[str, Reader], dict[str, float]]:
    """The splits that the data brings, and how much of its training split to hold out for the others."""
    readers = s.readers(s.open(columns.names()))
    has_val = "val" in readers
    has_test = "test" in readers or (has_val and not s.val_data)
    own = {"val_fraction": has_val, "test_fraction": has_test}
    arguments.refuse_inert({key: "data that brings its own splits" for key in own if own[key]})
    return readers, {"val": 0 if has_val else s.val_fraction, "test": 0 if has_test else s.test_fraction}


class FineTuningData:
    def __init__(
        self,
        readers: dict[str, Reader],
        chat: Chat,
        columns: Columns,
        shares: dict[str, float],
        seed: int,
        seq_len: int,
        train_all: bool,
    ) -> None:
        """`shares` says how much of the training rows to hold out for "val" and "test"."""
        self._chat, self._columns, self._train_all, self._seq_len = chat, columns, train_all, seq_len
        self.tokenizer = chat.tokenizer  # with the template as it is trained
        self.rows = 0
        self._readers = readers
        self._origins: dict[str, set[tuple[str, int]]] = {"train": set(), "val": set(), "test": set()}
        self._dropped: dict[str, list[str]] = defaultdict(list)  # by reason, where each row was
        self._ledger = Ledger()
        keyed = {name: list(self._read(read, seed)) for name, read in readers.items()}

        split_of = _split_of_each({name: [entry.key for entry in entries] for name, entries in keyed.items()}, shares)
        self.splits = {name: Examples() for name in ("train", "val", "test")}
        for name, entries in keyed.items():
            for key, where, number, example in entries:
                owner, is_given = split_of.get(key, ("train", False))
                if is_given and owner != name:
                    self._dropped[f"also in the {owner} split"].append(where)
                else:
                    self.splits[owner].append(example)
                    self._origins[owner].add((name, number))

    def records(self, split: str) -> Iterator[Record]:
        """The rows that a split's examples were made from, read again."""
        for name, read in self._readers.items():
            yield from (record for number, record in enumerate(read()) if (name, number) in self._origins[split])

    def _read(self, read: Reader, seed: int) -> Iterator[_Entry]:
        for number, record in enumerate(tqdm(read(), "encoding", unit="row", delay=2, mininterval=1)):
            self.rows += 1
            where = where_is(record)
            try:
                example = self._encode(self._content(record), where)
            except (_Unusable, MarkedBad) as error:
                self._dropped[str(error)].append(where)
            else:
                key = hashlib.sha256(f"{seed}:".encode() + example[0].tobytes()).digest()[:12]
                yield _Entry(key, where, number, example)

    def _content(self, record: Record) -> Conversation | str:
        if isinstance(record, TextFile):
            return _read_whole(record)
        return read_for_training(record, self._columns, self._ledger)

    def _encode(self, content: Conversation | str, where: str) -> Example:
        if isinstance(content, Conversation):
            answers = [message for message in content.messages if message["role"] == "assistant"]
            if not answers or any(map(_is_empty, answers)):
                raise _Unusable("with no answer, or an empty one")
            if any(_is_empty(message) for message in content.messages if message["role"] == "user"):
                raise _Unusable("with an empty prompt")
            marked = sum(message["role"] != "assistant" and "weight" in message for message in content.messages)
            if marked and self._train_all:
                self._ledger.add("trained under train_on=all, though marked as not to be:", "prompts", where, marked)
        elif not content.strip():
            raise _Unusable("that are empty")
        try:
            json.dumps(content, ensure_ascii=False, default=str).encode()
            before = self._chat.remarks.copy()
            ids, trained = self._chat.encode(content, self._seq_len + 1, self._train_all)
        except UnicodeEncodeError:
            raise _Unusable("with half of a surrogate pair") from None
        except Rejected as error:
            raise _Unusable(f"that the chat template can't render ({error})") from None
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        for remark, count in (self._chat.remarks - before).items():
            self._ledger.add("", remark, where, count)
        trained[:1] = False  # nothing predicts the first token
        cut = self._seq_len + 1
        if not trained[:cut].any():
            is_cut = len(ids) > cut
            raise _Unusable(f"with no target within seq_len={self._seq_len}" if is_cut else "with no turn to train")
        if len(ids) > cut:
            self._ledger.add("", f"examples cut to seq_len={self._seq_len}", where)
        return ids[:cut].copy(), trained[:cut].copy()

    def fingerprint(self) -> str:
        state = hashlib.sha256()
        for name, examples in self.splits.items():
            for ids, trained in examples:
                state.update(name.encode() + ids.tobytes() + trained.tobytes())
        return state.hexdigest()[:16]

    def counts(self) -> dict[str, int]:
        examples = [example for split in self.splits.values() for example in split]
        return {
            "rows": self.rows,
            "examples": len(examples),
            "dropped": sum(map(len, self._dropped.values())),
            "tokens": sum(len(ids) for ids, _ in examples),
            "trained_tokens": sum(int(trained.sum()) for _, trained in examples),
        }

    def report(self) -> str:
        lines = [f"{self.rows:,} rows: " + ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())]
        if lengths := [len(ids) for split in self.splits.values() for ids, _ in split]:
            lines.append(f"tokens an example: {min(lengths)} to {max(lengths)}, median {np.median(lengths):.0f}")
        lines += self.losses()
        if any(map(is_content, self._chat.remarks)) or any("template" in reason for reason in self._dropped):
            lines.append("--chat_template gives another template, which may keep these as they are")
        return "\n  ".join([*lines, *self._chat.notes])

    def losses(self) -> list[str]:
        """All that was dropped, cut or changed."""
        lines = [f"dropped {len(at):,} rows {reason}; the first is {at[0]}" for reason, at in self._dropped.items()]
        return lines + self._ledger.lines()

    def show(self, example: Example) -> str:
        return show_example(example, self.tokenizer)


def show_example(example: Example, tokenizer: Tokenizer) -> str:
    """The text, with the trained spans between ⟦ and ⟧."""
    runs = itertools.groupby(zip(*(array.tolist() for array in example), strict=True), key=lambda pair: pair[1])
    parts = [(trained, tokenizer.decode([i for i, _ in pairs])) for trained, pairs in runs]
    return "".join(f"⟦{text}⟧" if trained else text for trained, text in parts)


def check_row_keys(s: Any) -> None:
    require(0 <= s.test_fraction < 1 - s.val_fraction, "test_fraction and val_fraction leave nothing to train on")
    require(bool(s.prompt_column) == bool(s.response_column), "give prompt_column and response_column together")
    require(not (s.text_column and s.prompt_column), "give text_column or prompt_column, not both")


def load_examples(s: Any, arguments: Arguments, tokenizer: Tokenizer | None, seq_len: int) -> FineTuningData:
    """From either trainer's settings. With no tokenizer, one is made of the characters in the rendered rows."""
    columns = Columns(s.prompt_column, s.response_column, s.text_column)
    readers, shares = _readers_and_fractions(s, arguments, columns)
    template = getattr(s, "chat_template", None)
    chat = Chat(tokenizer or _char_tokenizer_for(readers, columns, template), template)
    return FineTuningData(readers, chat, columns, shares, s.seed, seq_len, s.train_on == "all")


def _char_tokenizer_for(readers: dict[str, Reader], columns: Columns, template: str | None) -> Tokenizer:
    as_bytes = load_tokenizer("bytes")
    splits = FineTuningData(readers, Chat(as_bytes, template), columns, {}, 0, 4 * MAX_RECORD, train_all=True).splits
    chars = {char for examples in splits.values() for ids, _ in examples for char in as_bytes.decode(ids)}
    return char_tokenizer("".join(sorted(chars)))
