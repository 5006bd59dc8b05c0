"""Config files and --key=value, read into a script's settings dataclass.

    python SCRIPT [config files...] [--key=value | --key value]...

Later overrides earlier. A config file is plain Python assignments, or the config.json of a run. Values are read by the
option's type, and no override silently does nothing: unknown options, and flags without effect, are refused.
"""

import ast
import copy
import inspect
import itertools
import json
import math
import re
import runpy
import sys
import traceback
import types
import typing
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from support import paths
from support.errors import UserError, note, require
from support.files import read_json
from support.options import Options, keys

_Settings = TypeVar("_Settings", bound=Options)
_BOOLEANS = dict.fromkeys(["true", "1", "yes", "on"], True) | dict.fromkeys(["false", "0", "no", "off"], False)


def is_none(value: Any) -> bool:
    return str(value).strip().lower() in ("none", "null", "")


def _convert(value: Any, kind: Any) -> Any:
    """A flag's text or a file's value as `kind`. Raises ValueError if it is not one."""
    options, text = typing.get_args(kind), str(value).strip().lower()
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        if type(None) in options and is_none(value):
            return None
        for option in options:
            try:
                return _convert(value, option)
            except ValueError:
                continue
    elif typing.get_origin(kind) is Literal:
        if text in options:
            return text
    elif typing.get_origin(kind) is tuple:
        parts = re.findall(r"""[^\s,\[\]()'"]+""", value) if isinstance(value, str) else value
        return tuple(_convert(part, options[0]) for part in (parts if isinstance(parts, list | tuple) else [parts]))
    elif typing.get_origin(kind) is dict:
        if isinstance(found := json.loads(value) if isinstance(value, str) else value, dict):
            return found
    elif kind is bool and text in _BOOLEANS:
        return _BOOLEANS[text]
    elif kind is str and isinstance(value, str | Path):
        return str(value)
    elif kind in (int, float) and math.isfinite(number := float(text)):
        if kind is float:
            return number
        if number.is_integer() and abs(number) < 2**63:
            return int(text) if text.isdigit() else int(number)
    raise ValueError


def _read_file(path: Path) -> tuple[dict[str, Any], set[str]]:
    """Its names with their values, and which of them it has imported."""
    if path.suffix.lower() == ".json":
        from support.moved_paths import restored

        return restored(read_json(path), path.parent), set()
    require(path.suffix.lower() == ".py", f"{path} is no config file (.py or .json); settings are given as --key=value")
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from None
    aliases = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.alias)]
    values = {key: value for key, value in names.items() if not (callable(value) or inspect.ismodule(value))}
    return {key: values[key] for key in values if key[0] != "_"}, {alias.asname or alias.name for alias in aliases}


class NoEffect(UserError):
    """An option that would do nothing. A sweep leaves it out of the variants that have no use for it."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class _Assignment(NamedTuple):
    value: Any
    file: Path | None  # None: a flag
    is_imported: bool = False  # then it need not be an option


class Arguments:
    """What a command line assigns, in order, before any of it has a type."""

    def __init__(self, argv: list[str]) -> None:
        self.name: str | None = None  # of the first config file
        self.given: dict[str, _Assignment] = {}  # in the order in which they were last set
        self.wants_help = False
        pending = argv[::-1]
        while pending:
            word = pending.pop()
            if word in ("-h", "--help"):
                self.wants_help = True
            elif word.startswith("--"):
                value: Any
                key, equals, value = word[2:].partition("=")
                if not equals:  # "--key value", or a bare "--key", which only a switch accepts
                    value = pending.pop() if pending and not pending[-1].startswith("--") else True
                self._assign(key.replace("-", "_"), _Assignment(value, None))
            else:
                path = next((p for p in (Path(word), Path(__file__).parent / word) if p.is_file()), None)
                if path is None:
                    raise UserError(f"there is no config file {word}; settings are given as --key=value")
                self.name = self.name or path.stem
                values, imported = _read_file(path)
                for key, value in values.items():
                    self._assign(key, _Assignment(value, path, key in imported))

    def _assign(self, key: str, assignment: _Assignment) -> None:
        self.given.pop(key, None)
        self.given[key] = assignment

    def get(self, key: str) -> Any:
        """As it was given, with no type yet."""
        return self.given[key].value if key in self.given and not is_none(self.given[key].value) else None

    def is_flag(self, key: str) -> bool:
        return key in self.given and self.given[key].file is None

    def keep_last(self, *rivals: str) -> None:
        """Of several ways to say one thing, the last one given replaces the others."""
        for key in [key for key in self.given if key in rivals and self.get(key) is not None][:-1]:
            del self.given[key]

    def without(self, taken: Collection[str]) -> "Arguments":
        rest = copy.copy(self)
        rest.given = {key: assignment for key, assignment in self.given.items() if key not in taken}
        return rest

    def then(self, later: "Arguments") -> "Arguments":
        """As if both stood on one command line."""
        both = self.without(later.given)
        both.given |= later.given
        return both

    def yields_to(self, key: str, winner: str) -> bool:
        """Whether a config file set `key`, and a later argument set `winner`."""
        order, file = list(self.given), self.given[key].file
        return bool(file) and winner in order[order.index(key) :] and self.given[winner].file != file

    def give_way(self, key: str, winner: str, reason: str) -> None:
        """Drop a config file's `key` if a later argument set `winner`; any other clash between them is refused."""
        if not self.yields_to(key, winner):
            message = f"{key}={self.given[key].value} {reason}"
            raise NoEffect(key, message) if reason.startswith("has no effect") else UserError(message)
        loser = self.given.pop(key)
        note(f"left out: {key}={loser.value} in {loser.file} {reason}")

    def ignore_in_files(self, options: Iterable[str], reason: str) -> None:
        for key in options:
            if key in self.given and not self.is_flag(key):
                note(f"left out: {key} in {self.given.pop(key).file}, since it {reason}")

    def refuse_inert(self, inert: dict[str, str], tolerated: Collection[str] = ("parallel",)) -> None:
        """Only flags, since a config file may serve several purposes. Some are typed by habit, and just get a note."""
        for key in filter(self.is_flag, inert):
            if key not in tolerated:
                raise NoEffect(key, f"--{key} has no effect with {inert[key]}")
            note(f"{key}: no effect with {inert[key]}")

    def check(self, doc: str | None, listed: Iterable[Any], unlisted: Iterable[Any] = ()) -> None:
        """Answer --help, and refuse the options that none of the dataclasses has. --help leaves out the `unlisted`.

        They are looked at only until all options are found, since each may have to import a model.
        """
        if self.wants_help:
            from support.help import options_of

            print(doc, *map(options_of, dict.fromkeys(listed)), sep="\n")
            sys.exit(0)
        known = []
        for schema in itertools.chain(listed, unlisted):
            known += keys(schema)
            if not (unknown := [key for key in self.given if key not in known]):
                return
        for key in unknown:
            _, file, is_imported = self.given.pop(key)
            if not is_imported:
                from support.help import hint_for

                raise UserError(f"unknown option '{key}'{f' in {file}' if file else ''}: {hint_for(key, known)}")

    def values(self, schema: Any) -> dict[str, Any]:
        """The options of a dataclass that were given, as their types."""
        kinds, values = typing.get_type_hints(schema), {}
        for key in keys(schema):
            if key in self.given:
                value, file, _ = self.given[key]
                require(not paths.is_elided(value), f"{file} does not say where its {key} ({value}) is: give --{key}")
                try:
                    values[key] = _convert(value, kinds[key])
                except ValueError:
                    from support.help import describe_type

                    typed = "no value" if value is True else repr(value)
                    got = f"{value!r} in {file}" if file else typed
                    raise UserError(f"{key} takes {describe_type(kinds[key])}, but got {got}") from None
        return values

    def build(self, schema: type[_Settings]) -> _Settings:
        settings = schema(**self.values(schema))
        self.refuse_inert(settings.inert())
        return settings
