"""From a file's bytes to its text: compression, encoding and line ends."""

import codecs
import io
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import fsspec
from fsspec.utils import infer_compression

from support.errors import UserError, blaming, require

MAX_RECORD = 64 << 20  # characters in one row, or in one stretch of text with no place to cut it
CHUNK = 1 << 18
_FORMATS = dict.fromkeys([".json", ".jsonl", ".ndjson", ".jsonlines", ".ldjson"], "json")
_FORMATS |= {".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_NOT_TEXT = (b"PK\x03\x04", b"%PDF-", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh9", b"\xff\xd8\xff", b"\x89PNG", b"{\\rtf")


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if infer_compression(path.name) else path


def format_of(path: Path) -> str:
    return _FORMATS.get(without_compression(path).suffix.lower(), "text")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    require(path.suffix.lower() != ".zip", f"{path} is an archive; unpack it")
    file = fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), compression=infer_compression(path.name))
    try:
        with file as opened:
            yield opened
    except UserError:
        raise
    except Exception as error:  # each compression has errors of its own, and so has Parquet
        raise UserError(f"{path} is damaged, or can't be read: {error}") from None


def check_encoding(encoding: str | None) -> None:
    with blaming("", LookupError, "; examples are cp1252, latin-1, shift_jis, gb18030"):
        codecs.lookup(encoding or "utf-8")


def unicode_of(path: Path) -> str | None:
    """UTF-8, 16 or 32, with a mark or without. None if the file is not text."""
    with open_bytes(path) as file:
        head = file.read(4096)
    encoding = json.detect_encoding(head)
    if encoding == "utf-8" and b"\0" in head:  # with no mark, it goes by the zeros of an ASCII character at the start
        encoding = json.detect_encoding(head[head.index(0) // 4 * 4 :]) if head.count(0) > len(head) / 4 else encoding
    return None if head.startswith(_NOT_TEXT) or "\0" in head.decode(encoding, "ignore") else encoding


class TextFile(NamedTuple):
    path: Path
    encoding: str | None  # of a file that is not Unicode

    @property
    def where(self) -> str:
        return str(self.path)

    def chunks(self) -> Iterator[str]:
        """The text in pieces, with every kind of line end as \\n."""
        with self._opened() as file:
            try:
                while chunk := file.read(CHUNK):
                    require("\0" not in chunk, f"{self.path} has NUL bytes, so it is damaged or is not text")
                    yield chunk
            except UnicodeError:
                all(self.lines())  # which raises it again, with its line
                raise

    def lines(self) -> Iterator[str]:
        with self._opened() as file:
            for number in itertools.count(1):
                try:
                    line = file.readline(MAX_RECORD + 1)
                except UnicodeDecodeError as error:
                    number += error.object.count(b"\n", 0, error.start)
                    way_out = "if the file is in another encoding, name it, as in --encoding=cp1252"
                    raise UserError(f"{self.path}, line {number}: a byte is not {error.encoding}; {way_out}") from None
                require(len(line) <= MAX_RECORD, f"{self.path}, line {number} has over {MAX_RECORD:,} characters")
                if not (line := line.rstrip("\x1a")):  # some programs end a file with Ctrl-Z
                    return
                yield line

    @contextmanager
    def _opened(self) -> Iterator[IO[str]]:
        """What the file itself shows comes before the named encoding, which would garble UTF-8 with no error."""
        encoding = unicode_of(self.path)
        require(encoding or self.encoding, f"{self.path} is binary, and not text, JSON, CSV or Parquet")
        if self.encoding and (not encoding or (encoding == "utf-8" and not self._is_utf8())):
            encoding = self.encoding
        with open_bytes(self.path) as file:
            yield io.TextIOWrapper(file, encoding)

    def _is_utf8(self) -> bool:
        """With more than ASCII, which some other encodings are made of."""
        with open_bytes(self.path) as file:
            text = io.TextIOWrapper(file, "utf-8")
            try:
                return sum(not chunk.isascii() for chunk in iter(lambda: text.read(CHUNK), "")) > 0
            except UnicodeError:
                return False
