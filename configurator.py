"""Config files and --key=value, read into a script's settings dataclass.

    python SCRIPT [config files...] [--key=value | --key value]...

Later overrides earlier. A config file is plain Python assignments, or the config.json of a run. Values are read by the
option's type, and no override silently does nothing: unknown options, and flags without effect, are refused.
"""

import ast
import dataclasses
import difflib
import inspect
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

from support.errors import UserError, _as_user_error, note
from support.files import read_json

_T = TypeVar("_T")

_SCRIPTS = ["train", "sft_lora", "prepare_data", "sample", "eval", "export", "plot", "sweep"]
_BOOLEANS = dict.fromkeys(["true", "1", "yes", "on"], True) | dict.fromkeys(["false", "0", "no", "off"], False)
_ACCUMULATION = "batch_size (a whole update) and micro_batch (what a device holds at once)"
_OTHER_TOOLS = {  # our option: what nanoGPT, OpenMind, Ultron and Humigence call it
    "max_steps": ["max_iters"],
    "warmup_steps": ["warmup_iters"],
    "lr": ["learning_rate"],
    "seq_len": ["block_size", "max_seq_len", "max_seq_length"],
    "n_layers": ["n_layer"],
    "n_heads": ["n_head"],
    "dim": ["n_embd"],
    "data": ["dataset", "train_path", "dataset_path"],
    "data (as owner/name:subset)": ["dataset_config"],
    _ACCUMULATION: ["gradient_accumulation_steps", "grad_accum", "per_device_train_batch_size"],
    "out_dir": ["output_dir"],
    "save_interval": ["save_every", "save_steps"],
    "log_interval": ["log_every", "logging_steps"],
    "eval_interval": ["eval_steps"],
    "keep_last": ["keep_last_n"],
    "wandb_project": ["use_wandb"],
    "a file under config/": ["experiment"],
    "n_loops": ["max_loop_iters"],
    "n_experts": ["use_moe"],
    "init_from": ["base_model"],
    "use_4bit and dtype": ["training_recipe"],
    "epochs": ["num_train_epochs"],
}


def keys(schema: Any) -> list[str]:
    """The fields of a settings dataclass that users may set."""
    return [field.name for field in dataclasses.fields(schema) if field.metadata.get("key", True)]


def _keys_of_script(script: str) -> set[str]:
    """Read from the source and not imported, since a user's own train.py may come first on the path."""
    files = ["support/data/preparation.py", "train.py", f"{script}.py"]
    nodes = [node for file in files for node in ast.parse((Path(__file__).parent / file).read_bytes()).body]
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}

    def fields(name: str) -> set[str]:
        own = {ast.unparse(line.target) for line in classes[name].body if isinstance(line, ast.AnnAssign)}
        return own.union(*(fields(ast.unparse(base)) for base in classes[name].bases))

    return fields("Settings")


def _scripts_with(key: str) -> list[str]:
    from support import archs  # not sooner: a model's file may itself import this one

    of_a_model = any(key in keys(schema) for schema in archs.schemas())
    return [f"{name}.py" for name in _SCRIPTS if key in _keys_of_script(name) or (of_a_model and name == "train")]


def _hint(key: str, known: list[str]) -> str:
    """What an unknown option may have meant: a name in another tool, an option of another script, or a typo."""
    for ours, theirs in _OTHER_TOOLS.items():
        if key in theirs:
            elsewhere = [] if ours in known else _scripts_with(ours)
            return f"that is {ours}, an option of {', '.join(elsewhere)}" if elsewhere else f"did you mean {ours}?"
    slips = difflib.get_close_matches(key, known, n=1, cutoff=0.78)
    slips += [name for name in known if sorted(name) == sorted(key)]
    slips += [name for name in known if set(key.split("_")) < set(name.split("_"))]
    hints = [f"it is an option of {', '.join(scripts)}"] if (scripts := _scripts_with(key)) else []
    hints += [f"did you mean {name}?" for name in slips[:1]]
    return "; ".join(hints) or "--help lists the options"


def _is_none(value: Any) -> bool:
    return str(value).strip().lower() in ("none", "null", "")


def _convert(value: Any, kind: Any) -> Any:
    """A flag's text or a file's value as `kind`. Raises ValueError if it is not one."""
    options, text = typing.get_args(kind), str(value).strip().lower()
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        if type(None) in options and _is_none(value):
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


def _describe(kind: Any) -> str:
    options = typing.get_args(kind)
    if typing.get_origin(kind) is tuple:
        return f"a comma-separated list, each {_describe(options[0])}"
    if options:
        return " or ".join(option if isinstance(option, str) else _describe(option) for option in options)
    return {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(kind, "none")


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        return read_json(path)
    if path.suffix.lower() != ".py":
        raise UserError(f"{path} is no config file (.py or .json); settings are given as --key=value")
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from None
    aliases = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.alias)]
    imported = {(alias.asname or alias.name).partition(".")[0] for alias in aliases}
    return {key: value for key, value in names.items() if key[0] != "_" and key not in imported and not callable(value)}


class NoEffect(UserError):
    """An option that would do nothing. A sweep leaves it out of the variants that have no use for it."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class _Assignment(NamedTuple):
    value: Any
    position: int  # of the argument that made it
    file: Path | None  # None: a flag


class Arguments:
    """What a command line assigns, in order, before any of it has a type."""

    def __init__(self, argv: list[str]) -> None:
        self.name: str | None = None  # of the first config file
        self.given: dict[str, _Assignment] = {}
        self.wants_help = False
        pending = list(enumerate(argv))[::-1]
        while pending:
            position, word = pending.pop()
            if word in ("-h", "--help"):
                self.wants_help = True
            elif word.startswith("--"):
                value: Any
                key, equals, value = word[2:].partition("=")
                if not equals:  # "--key value", or a bare "--key", which only a switch accepts
                    value = pending.pop()[1] if pending and not pending[-1][1].startswith("--") else True
                self._assign(key.replace("-", "_"), _Assignment(value, position, None))
            else:
                path = next((p for p in (Path(word), Path(__file__).parent / word) if p.is_file()), None)
                if path is None:
                    raise UserError(f"there is no config file {word}; settings are given as --key=value")
                self.name = self.name or path.stem
                for key, value in _read_file(path).items():
                    self._assign(key, _Assignment(value, position, path))

    def _assign(self, key: str, assignment: _Assignment) -> None:
        self.given.pop(key, None)
        self.given[key] = assignment

    def is_flag(self, key: str) -> bool:
        return key in self.given and self.given[key].file is None

    def keep_last(self, *rivals: str) -> None:
        """Of several ways to say one thing, the last one given replaces the others."""
        for key in [key for key in self.given if key in rivals and not _is_none(self.given[key].value)][:-1]:
            del self.given[key]

    def without(self, taken: Collection[str]) -> "Arguments":
        rest = Arguments([])
        rest.given = {key: assignment for key, assignment in self.given.items() if key not in taken}
        return rest

    def then(self, later: "Arguments") -> "Arguments":
        """As if both stood on one command line."""
        both, start = self.without(()), 1 + max((each.position for each in self.given.values()), default=0)
        for key, assignment in later.given.items():
            both._assign(key, assignment._replace(position=start + assignment.position))
        return both

    def yields_to(self, key: str, winner: str) -> bool:
        """Whether a config file set `key`, and a later argument set `winner`."""
        loser = self.given[key]
        return loser.file is not None and winner in self.given and self.given[winner].position > loser.position

    def give_way(self, key: str, winner: str, reason: str) -> None:
        """Drop a config file's `key` if a later argument set `winner`; any other clash between them is refused."""
        if not self.yields_to(key, winner):
            message = f"{key}={self.given[key].value} {reason}"
            raise NoEffect(key, message) if reason.startswith("has no effect") else UserError(message)
        loser = self.given.pop(key)
        note(f"left out: {key}={loser.value} in {loser.file} {reason}")

    def refuse_inert(self, inert: dict[str, str]) -> None:
        for key, cause in inert.items():
            if self.is_flag(key):
                raise NoEffect(key, f"--{key} has no effect with {cause}")

    def note_inert(self, inert: dict[str, str]) -> None:
        """For the flags that release 0.1 took in silence, and that therefore can't be refused."""
        for key, cause in inert.items():
            if self.is_flag(key):
                note(f"{key}: no effect with {cause}")

    def check(self, doc: str | None, schemas: Iterable[Any], unlisted: Iterable[Any] = ()) -> None:
        """Answer --help, and refuse the options that none of the dataclasses has. --help leaves out the `unlisted`."""
        schemas = list(schemas)
        if self.wants_help:
            print(doc, *(_help(schema) for schema in schemas), sep="\n")
            sys.exit(0)
        known = [key for schema in [*schemas, *unlisted] for key in keys(schema)]
        for key, given in self.given.items():
            if key not in known:
                raise UserError(
                    f"unknown option '{key}'{f' in {given.file}' if given.file else ''}: {_hint(key, known)}"
                )

    def values(self, schema: Any) -> dict[str, Any]:
        """The options of a dataclass that were given, as their types."""
        kinds, values = typing.get_type_hints(schema), {}
        for key in keys(schema):
            if key in self.given:
                value, _, file = self.given[key]
                try:
                    values[key] = _convert(value, kinds[key])
                except ValueError:
                    got = "no value" if value is True and not file else f"{value!r}{f' in {file}' if file else ''}"
                    raise UserError(f"{key} takes {_describe(kinds[key])}, but got {got}") from None
        return values

    def build(self, schema: type[_T], **fixed: Any) -> _T:
        return construct(schema, fixed | self.values(schema))


def construct(schema: type[_T], values: dict[str, Any]) -> _T:
    """A dataclass checks itself with ValueError, which here is the user's mistake."""
    with _as_user_error(ValueError):
        return schema(**values)


def parse(argv: list[str], schema: type[_T], doc: str | None) -> _T:
    """For a script whose settings are one dataclass."""
    arguments = Arguments(argv)
    arguments.check(doc, [schema])
    return arguments.build(schema)


def _help(schema: Any) -> str:
    """Each option with its default and the remark that stands beside it in the source."""
    sources = [inspect.getsource(cls) for cls in schema.__mro__[::-1] if cls is not object]
    remarks = dict(re.findall(r"^    (\w+): .*?  # (.*)$", "\n".join(sources), re.MULTILINE))
    lines = [f"{schema.__name__}:"]
    for key in keys(schema):
        default = getattr(schema, key)
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else json.dumps(default).strip('"')
        lines.append(f"  {f'--{key}={shown}':<34} {remarks.get(key, '')}")
    return "\n".join(lines) + "\n"
