"""Fine-tuning data: rows read, encoded, cut to length and split, with a count of all that was lost on the way."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from model import ModelConfig
from support.chat.conversations import Conversation, MarkedBad, read_for_training
from support.chat.rendering import Chat
from support.chat.templates import Rejected, is_content
from support.data import splits
from support.data.dataset import Data
from support.data.ledger import Ledger
from support.data.records import Record
from support.data.rows import Columns, Row
from support.data.sequences import NO_TARGET, Example, Sequences
from support.data.settings import TASK, DataSettings
from support.data.shards import find_shards
from support.data.sources import Reader, open_sources, readers_of
from support.data.text_files import MAX_RECORD, TextFile
from support.data.tokenizer import Tokenizer, char_tokenizer, load_tokenizer
from support.errors import UserError, require


class _Encoded(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # whether each id is a target
    key: bytes  # a seeded hash of the ids
    where: str
    origin: tuple[str, int]  # the reader that its row came from, and that row's number


@dataclass
class Chats(Sequences):
    encoded: list[_Encoded]

    def __len__(self) -> int:
        return len(self.encoded)

    def __getitem__(self, i: int) -> Example:
        ids, trained = self.encoded[i][:2]
        return Example(ids[:-1], np.where(trained[1:], ids[1:].astype(np.int64), NO_TARGET))

    def show(self, i: int, tokenizer: Tokenizer) -> str:
        """The text, with the trained spans between ⟦ and ⟧."""
        ids, trained = self.encoded[i][:2]
        starts = [0, *np.flatnonzero(np.diff(trained)) + 1]
        texts = [tokenizer.decode(span.tolist()) for span in np.split(ids, starts[1:])]
        return "".join(f"⟦{text}⟧" if trained[start] else text for start, text in zip(starts, texts, strict=True))


class _Unusable(Exception):
    """Why a row makes no example."""


@dataclass
class Encoder:
    chat: Chat
    columns: Columns
    seq_len: int
    train_all: bool = False
    seed: int = 0
    ledger: Ledger = field(default_factory=Ledger)  # all that was dropped, cut or changed
    rows: int = 0

    def encode_all(self, records: Iterable[Record], split: str = "") -> list[_Encoded]:
        encoded = []
        for number, record in enumerate(tqdm(records, "encoding", unit="row", delay=2, mininterval=1)):
            self.rows += 1
            try:
                content = (
                    read_for_training(record, self.columns, self.ledger)
                    if isinstance(record, Row)
                    else _read_whole(record)
                )
                ids, trained = self._encode(content, record.where)
            except (_Unusable, MarkedBad) as error:
                self.ledger.add("dropped", f"rows {error}", record.where)
            else:
                key = hashlib.sha256(f"{self.seed}:".encode() + ids.tobytes()).digest()[:12]
                encoded.append(_Encoded(ids, trained, key, record.where, (split, number)))
        return encoded

    def _encode(self, content: Conversation | str, where: str) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(content, Conversation):
            answers = [message for message in content.messages if message["role"] == "assistant"]
            if not answers or any(map(_is_empty, answers)):
                raise _Unusable("with no answer, or an empty one")
            if any(_is_empty(message) for message in content.messages if message["role"] == "user"):
                raise _Unusable("with an empty prompt")
            marked = sum(message["role"] != "assistant" and "weight" in message for message in content.messages)
            if marked and self.train_all:
                self.ledger.add("trained under train_on=all, though marked as not to be:", "prompts", where, marked)
        elif not content.strip():
            raise _Unusable("that are empty")
        try:
            json.dumps(content, ensure_ascii=False, default=str).encode()
            before = self.chat.remarks.copy()
            ids, trained = self.chat.encode(content, self.seq_len + 1, self.train_all)
        except UnicodeEncodeError:
            raise _Unusable("with half of a surrogate pair") from None
        except Rejected as error:
            raise _Unusable(f"that the chat template can't render ({error})") from None
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        for remark, count in (self.chat.remarks - before).items():
            self.ledger.add("", remark, where, count)
        trained[:1] = False  # nothing predicts the first token
        cut = self.seq_len + 1
        if not trained[:cut].any():
            is_cut = len(ids) > cut
            raise _Unusable(f"with no target within seq_len={self.seq_len}" if is_cut else "with no turn to train")
        if len(ids) > cut:
            self.ledger.add("", f"examples cut to seq_len={self.seq_len}", where)
        return ids[:cut].copy(), trained[:cut].copy()


def _is_empty(message: dict[str, Any]) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _read_whole(file: TextFile) -> str:
    chunks, length = [], 0
    for chunk in file.chunks():
        chunks.append(chunk)
        if (length := length + len(chunk)) > MAX_RECORD:
            raise UserError(f"{file.path}: a text file is one example, and this one has over {MAX_RECORD:,} characters")
    return "".join(chunks)


def open_chats(s: DataSettings, config: ModelConfig, tokenizer: Tokenizer | None) -> Data:
    has_no_rows = s.data.startswith(TASK) or find_shards(s.data)
    require(not has_no_rows, f"data={s.data} is a task or is in shards, so it has no rows with answers")
    readers = readers_of(s, open_sources(s, s.columns.names()))
    if tokenizer is None:
        tokenizer = _char_tokenizer_for(readers, s) if s.tokenizer == "char" else load_tokenizer(s.tokenizer or "gpt2")
    encoder = Encoder(Chat(tokenizer, s.chat_template), s.columns, config.seq_len, s.train_on == "all", s.seed)
    fractions = splits.fractions_to_hold_out(s, readers)
    found = {name: encoder.encode_all(read(), name) for name, read in readers.items()}
    by_split = splits.of_rows(found, fractions, encoder.ledger)

    def records(split: str) -> Iterator[Record]:
        """The rows that a split's examples were made from, read again."""
        origins = {each.origin for each in by_split[split]}
        for name, read in readers.items():
            yield from (record for number, record in enumerate(read()) if (name, number) in origins)

    state = hashlib.sha256()
    for name, examples in by_split.items():
        for each in examples:
            state.update(name.encode() + each.ids.tobytes() + each.trained.tobytes())
    train, val, test = map(Chats, by_split.values())
    report, counts = _account(encoder, by_split)
    return Data(
        encoder.chat.tokenizer,  # with the template as it is trained
        train,
        val,
        state.hexdigest()[:16],
        test,
        s.packing,
        report=report,
        counts=counts,
        records=records,
        held_out=fractions,
    )


def _account(encoder: Encoder, by_split: dict[str, list[_Encoded]]) -> tuple[str, dict[str, int]]:
    """The report on the data, and its counts."""
    examples = [each for split in by_split.values() for each in split]
    lengths, losses = [len(each.ids) for each in examples], encoder.ledger.lines()
    lines = [f"{encoder.rows:,} rows: " + ", ".join(f"{len(split):,} {name}" for name, split in by_split.items())]
    if lengths:
        lines.append(f"tokens an example: {min(lengths)} to {max(lengths)}, median {np.median(lengths):.0f}")
    lines += losses
    if any(map(is_content, encoder.chat.remarks)) or any("template can't" in line for line in losses):
        lines.append("--chat_template gives another template, which may keep these as they are")
    counts = {
        "rows": encoder.rows,
        "examples": len(examples),
        "dropped": encoder.rows - len(examples),
        "tokens": sum(lengths),
        "trained_tokens": sum(int(each.trained.sum()) for each in examples),
    }
    return "\n  ".join(lines + encoder.chat.notes), counts


def _char_tokenizer_for(readers: dict[str, Reader], s: DataSettings) -> Tokenizer:
    """Of the characters in the rendered rows."""
    as_bytes = load_tokenizer("bytes")
    encoder = Encoder(Chat(as_bytes, s.chat_template), s.columns, 4 * MAX_RECORD, train_all=True)
    texts = (as_bytes.decode(each.ids) for read in readers.values() for each in encoder.encode_all(read()))
    return char_tokenizer("".join(sorted(set().union(*texts))))
