"""From a file's bytes to its text, piece by piece: compression, encoding and line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import fsspec

from support.errors import UserError

MAX_RECORD = 64 << 20  # characters in one row, or in one stretch of text with no place to cut it
CHUNK = 1 << 18
_FORMATS = dict.fromkeys([".json", ".jsonl", ".ndjson", ".jsonlines", ".ldjson"], "json")
_FORMATS |= {".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_COMPRESSIONS = {".bz2": "bz2", ".xz": "xz", ".lzma": "lzma", ".zst": "zstd", ".zstd": "zstd"}  # gzip: by its content
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = (b"PK\x03\x04", b"%PDF-", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9", b"\xff\xd8\xff", b"\x89PNG", b"{\\rtf")


class TextFile(NamedTuple):
    path: Path
    encoding: str | None

    @property
    def where(self) -> str:
        return str(self.path)

    def _named(self) -> str | None:
        """The user's encoding, unless the file is UTF-8: in a mixed folder that would be garbled without any error."""
        if self.encoding:
            with open_bytes(self.path) as file, suppress(UnicodeDecodeError):
                decode = codecs.getincrementaldecoder("utf-8")().decode
                if sum(not decode(data).isascii() for data in iter(lambda: _read(file, self.path), b"")):
                    return None
        return self.encoding

    def chunks(self) -> Iterator[str]:
        """The text in pieces, with every kind of line end as \\n."""
        line, encoding = 1, self.encoding
        try:
            with open_bytes(self.path) as file:
                data = _read(file, f"{self.path}, line 1", max(CHUNK, 4096))
                if (encoding := _sniff(data, self._named())) is None:
                    raise UserError(f"{self.path} is binary or has NUL bytes; it is not text, JSON, CSV or Parquet")
                decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
                while True:
                    text = decoder.decode(data, final=not data)
                    if "\0" in text:
                        line += text.count("\n", 0, text.index("\0"))
                        raise UserError(f"{self.path}, line {line}: a NUL byte, so this is damaged or is not text")
                    if text:
                        yield text
                    if not data:
                        return
                    line, data = line + text.count("\n"), _read(file, f"{self.path}, line {line}")
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise UserError(
                f"{self.path}, line {line}: byte {error.object[error.start]:#04x} is not {encoding}; if the file is in "
                "another encoding, name it, as in --encoding=cp1252"
            ) from None


def lines_of(file: TextFile) -> Iterator[str]:
    started: list[str] = []  # the pieces of a line that has not ended yet
    for chunk in file.chunks():
        *lines, rest = chunk.split("\n")
        for line in lines:
            yield "".join([*started, line, "\n"])
            started.clear()
        started.append(rest)
        if sum(map(len, started)) > MAX_RECORD:
            raise UserError(f"{file.path}: a line of over {MAX_RECORD:,} characters")
    yield "".join(started).rstrip("\x1a")


def open_bytes(path: Path) -> AbstractContextManager[IO[bytes]]:
    with path.open("rb") as file:
        compression = "gzip" if file.read(2) == b"\x1f\x8b" else _COMPRESSIONS.get(path.suffix.lower())
    if compression not in fsspec.available_compressions():
        raise UserError(f"{path}: this Python can't open {compression} files; pip install backports.zstd, or unpack it")
    return fsspec.core.OpenFile(fsspec.filesystem("file"), str(path.absolute()), compression=compression)


def _read(file: IO[bytes], where: object, size: int = 0) -> bytes:
    try:
        return file.read(size or CHUNK)
    except Exception as error:  # each compression has errors of its own
        kind = type(file).__name__.removesuffix("File").lower()
        raise UserError(f"{where}: damaged {kind} file ({error})") from None


def _sniff(head: bytes, named: str | None) -> str | None:
    """A file's encoding, or None if it is not text. What the file itself shows comes before what the user named."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith(_NOT_TEXT):
        return None
    if b"\0" in head[:4096]:  # UTF-16 with no mark has zeros at every other byte
        even, odd = (head[start:4096:2].count(0) / max(len(head[start:4096:2]), 1) for start in (0, 1))
        wide = "utf-16-le" if odd > 0.5 > 10 * even else "utf-16-be" if even > 0.5 > 10 * odd else None
        return wide or (named if named and "\0".encode(named).count(0) > 1 else None)
    return named or "utf-8"


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in (".gz", *_COMPRESSIONS) else path


def suffix_of(path: Path) -> str:
    return without_compression(path).suffix.lower()


def format_of(path: Path) -> str:
    return _FORMATS.get(suffix_of(path), "text")


def is_readable(path: Path, encoding: str | None) -> bool:
    """Whether a file that was met in a folder has one of our formats."""
    if suffix_of(path) in (*_FORMATS, ".txt") or path.suffix.lower() == ".gz":
        return True
    with open_bytes(path) as file:
        return _sniff(_read(file, path, 4096), encoding) is not None


def looks_like_json_lines(path: Path) -> bool:
    with open_bytes(path) as file:
        return bool(re.match(rb'(\xef\xbb\xbf)?\s*\[?\s*\{\s*"[^"\n]*"\s*:', _read(file, path, 4096)))
