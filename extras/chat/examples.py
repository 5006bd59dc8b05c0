"""Fine-tuning data: rows read, encoded, cut to length and split, with a count of all that was lost on the way."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from extras.chat.conversations import Conversation, Unusable, read_for_training
from extras.chat.references import Posed, pose
from extras.chat.rendering import Chat
from extras.chat.templates import Rejected
from loading.tokenizers import load_tokenizer
from model import ModelConfig
from support.data import splits
from support.data.char_tokenizer import char_tokenizer
from support.data.ledger import Ledger
from support.data.overlap import shared_tokens
from support.data.readers import Reader, readers_of
from support.data.records import Record
from support.data.rows import Columns, Row
from support.data.sequences import NO_TARGET, Data, Example, Sequences
from support.data.settings import TASK, DataSettings
from support.data.shards import find_shards
from support.data.sources import sources_of
from support.data.text_files import MAX_RECORD
from support.data.tokenizer import Tokenizer
from support.errors import UserError, blaming, require

_LONG_TEXT = 2000  # characters


class _Content(NamedTuple):
    """A row as it was read, before any template or tokenizer has seen it."""

    value: Conversation | str
    where: str
    key: bytes  # decides whether it is held out
    posed: Posed | None = None


class _Encoded(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # whether each id is a target
    content: _Content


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


def _is_empty(message: dict[str, Any]) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _read_whole(file: Any) -> str:
    chunks, length = [], 0
    for chunk in file.chunks():
        chunks.append(chunk)
        if (length := length + len(chunk)) > MAX_RECORD:
            raise UserError(f"{file.path}: a text file is one row, and this one has over {MAX_RECORD:,} characters")
    return "".join(chunks)


@dataclass
class Encoder:
    s: DataSettings
    chat: Chat
    seq_len: int
    n_embeddings: int | None = None  # of a model that has been trained before
    ledger: Ledger = field(default_factory=Ledger)  # all that was dropped, cut or changed
    n_rows: int = 0

    def read(self, records: Iterable[Record]) -> list[_Content]:
        """Whether a row is dropped here depends on nothing but the row."""
        records = list(records)
        self.n_rows += len(records)
        rows = [record for record in records if isinstance(record, Row)]
        posed = iter([Posed(row, row) for row in rows] if self.s.predates_0_4 else pose(rows, Columns.of(self.s)))
        contents = []
        for record in records:
            each = next(posed) if isinstance(record, Row) else None
            try:
                value = self._read_row(each) if each else _read_whole(record)
                spelled = json.dumps(value, ensure_ascii=False, sort_keys=True, default=str).encode()
                _refuse_if_empty(value)
            except UnicodeEncodeError:
                self.ledger.add("dropped", "rows with half of a surrogate pair", record.where)
            except Unusable as error:
                self.ledger.add("dropped", f"rows {error}", record.where)
            else:
                contents.append(_Content(value, record.where, splits.key_of(spelled, self.s), each))
        return contents

    def _read_row(self, posed: Posed) -> Conversation | str:
        if len(posed.accepted) > 1 and not posed.has_choices:
            is_the_output = any(
                isinstance(posed.as_given.fields.get(name), list) for name in ("output", "completion", "response")
            )
            cause = "its response is a list. Save it as one text, or if these are alternatives, name the column answer"
            require(self.s.kind != "chat" or not is_the_output, f"{posed.row.where}: {cause}")
            self.ledger.add("the first of several accepted answers is the target in", "rows", posed.row.where)
        return read_for_training(posed.row, self.s, self.ledger)

    def encode(self, contents: Iterable[_Content]) -> list[_Encoded]:
        encoded = []
        for content in tqdm(contents, "encoding", unit="row", delay=2, mininterval=1):
            try:
                with blaming(f"{content.where}: "):
                    encoded += self._examples(content)
            except Rejected as error:
                self.ledger.add("dropped", f"rows that the chat template can't render ({error})", content.where)
            except Unusable as error:
                self.ledger.add("dropped", f"rows {error}", content.where)
        return encoded

    def _examples(self, content: _Content) -> list[_Encoded]:
        """A text becomes as many windows as it needs. A conversation is cut, since its end needs its beginning."""
        value, where, train_all = content.value, content.where, self.s.train_on == "all"
        chat, before = self.chat.for_row(content.posed.variables if content.posed else {}), self.chat.remarks.copy()
        ids, trained = chat.encode(value, self.seq_len + 1, train_all)
        for remark, count in (chat.remarks - before).items():
            self.ledger.add("", remark, where, count)
        turns = value.messages if train_all and isinstance(value, Conversation) else []
        if marked := sum(turn["role"] != "assistant" and "weight" in turn for turn in turns):
            self.ledger.add("trained under train_on=all, though marked as not to be:", "prompts", where, marked)

        trained[:1] = False  # nothing predicts the first token
        size, is_windowed = self.seq_len + 1, isinstance(value, str) and not self.s.predates_0_4
        if not trained[:size].any():
            raise Unusable(
                f"with no target within seq_len={self.seq_len}" if len(ids) > size else "with no turn to train"
            )
        if len(ids) > size and not is_windowed:
            self.ledger.add("", f"examples cut to seq_len={self.seq_len}", where)
            ids, trained = ids[:size].copy(), trained[:size].copy()
        chat.tokenizer.check_id(ids.max(), self.n_embeddings)
        starts = range(0, len(ids) - 1, self.seq_len)  # a window's first token is the last of the one before
        return [_Encoded(ids[i : i + size], np.r_[False, trained[i + 1 : i + size]], content) for i in starts]


def _refuse_if_empty(value: Conversation | str) -> None:
    if isinstance(value, str):
        if not value.strip():
            raise Unusable("that are empty")
        return
    answers = [message for message in value.messages if message["role"] == "assistant"]
    if not answers or any(map(_is_empty, answers)):
        raise Unusable("with no answer, or an empty one")
    if any(_is_empty(message) for message in value.messages if message["role"] == "user"):
        raise Unusable("with an empty prompt")


def open_chats(s: DataSettings, config: ModelConfig, tokenizer: Tokenizer | None) -> Data:
    has_no_rows = s.data.startswith(TASK) or find_shards(s.data)
    require(not has_no_rows, f"data={s.data} is a task or is in shards, so it has no rows with answers")
    readers = readers_of(s, sources_of(s), Columns.of(s).names())
    n_embeddings = config.vocab_size if tokenizer else None
    if tokenizer is None:
        tokenizer = _char_tokenizer_for(readers, s) if s.tokenizer == "char" else load_tokenizer(s.tokenizer or "gpt2")
    encoder = Encoder(s, Chat(tokenizer, s.chat_template, s.chat_template_kwargs), config.seq_len, n_embeddings)
    fractions = splits.fractions_to_hold_out(s, readers)
    found = {name: encoder.read(read()) for name, read in readers.items()}
    by_split = {name: encoder.encode(contents) for name, contents in _split(encoder, found, fractions).items()}

    texts = [
        [each.ids[1:] for each in by_split[name] if isinstance(each.content.value, str)] for name in ("train", "val")
    ]
    if all(texts):
        train_ids, val_ids = map(np.concatenate, texts)
        s.refuse_overlap(shared_tokens(s, train_ids, val_ids, tokenizer), len(val_ids), tokenizer.chars_per_token)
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
        report=report,
        counts=counts,
        are_chats=sum(encoder.chat.is_a_chat(each.content.value) for each in by_split["train"]) >= len(train) / 2,
        posed={name: [each.content.posed for each in by_split[name]] for name in ("val", "test")},
        held_out=fractions,
    )


def _split(
    encoder: Encoder, found: dict[str, list[_Content]], fractions: dict[str, float]
) -> dict[str, list[_Content]]:
    """By the rows alone, so that runs with other templates or tokenizers are tested on the same rows."""
    if encoder.s.predates_0_4:  # those went by the token ids, of the rows that could be encoded
        for name, contents in found.items():
            encoded = replace(encoder, ledger=Ledger()).encode(contents)
            found[name] = [each.content._replace(key=splits.key_of(each.ids.tobytes(), encoder.s)) for each in encoded]
        return splits.of_rows(found, fractions, encoder.ledger, predates_0_5=True)
    if not encoder.s.predates_0_5:  # those went by the whole row
        keys = iter(_keys_by_prompt([*itertools.chain(*found.values())]))
        found = {name: [each._replace(key=next(keys)) for each in contents] for name, contents in found.items()}

    # A text that is too large to be held out whole gives its end instead
    distinct = {each.key: each for each in found["train"]}.values()
    too_large = max(
        _LONG_TEXT, sum(len(str(each.value)) for each in distinct) * min(filter(None, fractions.values()), default=1)
    )
    long = {each.key: each for each in distinct if isinstance(each.value, str) and len(each.value) > too_large}
    short = [each for each in found["train"] if each.key not in long]
    by_split = splits.of_rows(found | {"train": short}, fractions, encoder.ledger, encoder.s.predates_0_5)
    for content in long.values():
        text, end = str(content.value), len(content.value)
        for name, fraction in [*fractions.items(), ("train", 1)]:
            start = max(end - int(fraction * len(text)), 0)
            by_split[name] += [content._replace(value=text[start:end], posed=None)] * (start < end)
            end = start
    return by_split


def _keys_by_prompt(contents: list[_Content]) -> list[bytes]:
    """A chat goes by its first prompt, so that its other answers, and its shorter and longer copies, go with it.

    A prompt that begins very many different chats is only a greeting, and then the next prompt decides.
    """
    chains = [_hashes_of_prompts(each.value) or [each.key] for each in contents]
    begun = {key for chain in chains for key in chain[:-1]}
    whole_chats = {chain[-1]: chain for chain in chains if chain[-1] not in begun}
    chats_with, many = Counter(itertools.chain(*whole_chats.values())), max(10, len(whole_chats) / 20)
    keys = [next((key for key in chain if chats_with[key] <= many), chain[-1]) for chain in chains]
    # With fewer prompts than splits, as when all say "Write a poem", only the answers tell the rows apart
    return keys if len(set(keys)) > 2 else [each.key for each in contents]


def _hashes_of_prompts(value: Conversation | str) -> list[bytes]:
    """Of the user's first turn; and for each answer, of all that the others have said before it."""
    state, hashes = hashlib.sha256(), list[bytes]()
    for message in [] if isinstance(value, str) else value.messages:
        said = message["content"].strip().encode() + b"\0"
        if message["role"] == "user" and not hashes:
            hashes.append(hashlib.sha256(said).digest()[:12])
        if message["role"] != "assistant":
            state.update(said)
        elif hashes:
            hashes.append(state.digest()[:12])
    return list(dict.fromkeys(hashes))


def _account(encoder: Encoder, by_split: dict[str, list[_Encoded]]) -> tuple[str, dict[str, int]]:
    """The report on the data, and its counts."""
    examples = [each for split in by_split.values() for each in split]
    lengths, losses = [len(each.ids) for each in examples], encoder.ledger.lines()
    lines = [f"{encoder.n_rows:,} rows: " + ", ".join(f"{len(split):,} {name}" for name, split in by_split.items())]
    if lengths:
        lines.append(f"tokens an example: {min(lengths)} to {max(lengths)}, median {np.median(lengths):.0f}")
    lines += losses
    if encoder.chat.remarks or any("template can't" in line for line in losses):
        lines.append("--chat_template gives another template, which may keep these as they are")
    counts = {
        "rows": encoder.n_rows,
        "examples": len(examples),
        "dropped": sum(encoder.ledger.counts("dropped").values()),
        "tokens": sum(lengths),
        "trained_tokens": sum(int(each.trained.sum()) for each in examples),
    }
    return "\n  ".join(lines + encoder.chat.notes), counts


def _char_tokenizer_for(readers: dict[str, Reader], s: DataSettings) -> Tokenizer:
    """Of the characters in the rendered rows."""
    as_bytes = load_tokenizer("bytes")
    chat = Chat(as_bytes, s.chat_template, s.chat_template_kwargs)
    encoder = Encoder(replace(s, train_on="all"), chat, seq_len=4 * MAX_RECORD)
    texts = (as_bytes.decode(each.ids) for read in readers.values() for each in encoder.encode(encoder.read(read())))
    return char_tokenizer("".join(sorted(set().union(*texts))))
