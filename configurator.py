"""Config files and --key=value, read into a script's settings dataclass.

    python SCRIPT [config files...] [--key=value | --key value]...

Later overrides earlier. A config file is plain Python assignments, or the config.json of a run. Values are read by the
option's type, and no override silently does nothing: unknown options, and flags without effect, are refused.
"""

import ast
import copy
import dataclasses
import difflib
import importlib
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
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from support import paths
from support.errors import UserError, note, require
from support.files import read_json

_Settings = TypeVar("_Settings", bound="Options")

_SCRIPTS = ["train", "sft_lora", "prepare_data", "sample", "eval", "export", "plot", "sweep"]
_BOOLEANS = dict.fromkeys(["true", "1", "yes", "on"], True) | dict.fromkeys(["false", "0", "no", "off"], False)
_ACCUMULATION = "batch_size (a whole update) and micro_batch (what a device holds at once)"
_OTHER_TOOLS = {  # our option: what nanoGPT, OpenMind, Ultron and Humigence call it
    "max_steps": "max_iters",
    "warmup_steps": "warmup_iters",
    "lr": "learning_rate",
    "seq_len": "block_size max_seq_len max_seq_length",
    "n_layers": "n_layer",
    "n_heads": "n_head",
    "dim": "n_embd",
    "data": "dataset train_path dataset_path",
    "data (as owner/name:subset)": "dataset_config",
    _ACCUMULATION: "gradient_accumulation_steps grad_accum per_device_train_batch_size",
    "out_dir": "output_dir",
    "save_interval": "save_every save_steps",
    "log_interval": "log_every logging_steps",
    "eval_interval": "eval_steps",
    "keep_last": "keep_last_n",
    "wandb_project": "use_wandb",
    "a file under config/": "experiment",
    "n_loops": "max_loop_iters",
    "n_experts": "use_moe",
    "init_from": "base_model",
    "use_4bit and dtype": "training_recipe",
    "epochs": "num_train_epochs",
}


class Options:
    """A script's settings are a dataclass of this kind. Each field is an option, and its comment is its help."""

    without: ClassVar[tuple[str, ...]] = ()  # inherited fields that are no options of this script

    def inert(self) -> dict[str, str]:
        """The options that have no effect, each with the cause. As flags, they are refused."""
        return {}

    def require_positive(self, *options: str) -> None:
        for option in options:
            value = getattr(self, option)
            require(value in (None, "auto") or value > 0, f"{option}={value} must be positive")

    def require_not_negative(self, *options: str) -> None:
        for option in options:
            require(0 <= getattr(self, option) < math.inf, f"{option}={getattr(self, option)} must not be negative")


def inert_if(holds: object, cause: str, *options: str) -> dict[str, str]:
    return dict.fromkeys(options if holds else (), cause)


def keys(schema: Any) -> list[str]:
    """The fields of a settings or config dataclass that users may set."""
    names = [field.name for field in dataclasses.fields(schema) if field.metadata.get("key", True)]
    return [name for name in names if name not in getattr(schema, "without", ())]


def _scripts_with(key: str) -> list[str]:
    from support import archs  # not sooner: a model's file may itself import this one

    scripts = []
    for name in _SCRIPTS:
        with suppress(ImportError):  # a fork may have deleted it
            schemas = [importlib.import_module(name).Settings, *(archs.schemas() if name == "train" else [])]
            if any(key in keys(schema) for schema in schemas):
                scripts.append(f"{name}.py")
    return scripts


def _hint(key: str, known: list[str], in_a_script: bool) -> str:
    """What an unknown option may have meant: a name in another tool, an option of another script, or a typo."""
    ours = next((ours for ours, theirs in _OTHER_TOOLS.items() if key in theirs.split()), None)
    scripts = ", ".join(_scripts_with(ours or key) if in_a_script and ours not in known else [])
    if ours:
        return f"that is {ours}, an option of {scripts}" if scripts else f"did you mean {ours}?"
    typos = difflib.get_close_matches(key, known, n=1, cutoff=0.78)
    typos += [name for name in known if sorted(name) == sorted(key) or set(key.split("_")) < set(name.split("_"))]
    hints = [f"it is an option of {scripts}"] if scripts else []
    hints += [f"did you mean {name}?" for name in typos[:1]]
    return "; ".join(hints) or "--help lists the options"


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


def _describe(kind: Any) -> str:
    options = typing.get_args(kind)
    if typing.get_origin(kind) is tuple:
        return f"a comma-separated list, each {_describe(options[0])}"
    if typing.get_origin(kind) is dict:
        return 'a JSON object, such as {"name": false}'
    if options:
        return " or ".join(option if isinstance(option, str) else _describe(option) for option in options)
    return {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(kind, "none")


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        return paths.restored(read_json(path), path.parent)
    require(path.suffix.lower() == ".py", f"{path} is no config file (.py or .json); settings are given as --key=value")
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
        for key in [key for key in self.given if key in rivals and not is_none(self.given[key].value)][:-1]:
            del self.given[key]

    def without(self, taken: Collection[str]) -> "Arguments":
        rest = copy.copy(self)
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

    def refuse_inert(self, inert: dict[str, str], tolerated: Collection[str] = ("parallel",)) -> None:
        """Only flags, since a config file may serve several purposes. Some are typed by habit, and just get a note."""
        for key in filter(self.is_flag, inert):
            if key not in tolerated:
                raise NoEffect(key, f"--{key} has no effect with {inert[key]}")
            note(f"{key}: no effect with {inert[key]}")

    def check(self, doc: str | None, schemas: list[Any], unlisted: Iterable[Any] = ()) -> None:
        """Answer --help, and refuse the options that none of the dataclasses has. --help leaves out the `unlisted`."""
        if self.wants_help:
            print(doc, *map(_help, schemas), sep="\n")
            sys.exit(0)
        known = [key for schema in [*schemas, *unlisted] for key in keys(schema)]
        for key, given in self.given.items():
            if key not in known:
                where = f" in {given.file}" if given.file else ""
                raise UserError(f"unknown option '{key}'{where}: {_hint(key, known, in_a_script=bool(doc))}")

    def values(self, schema: Any) -> dict[str, Any]:
        """The options of a dataclass that were given, as their types."""
        kinds, values = typing.get_type_hints(schema), {}
        for key in keys(schema):
            if key in self.given:
                value, _, file = self.given[key]
                require(not paths.is_elided(value), f"{file} does not say where its {key} ({value}) is: give --{key}")
                try:
                    values[key] = _convert(value, kinds[key])
                except ValueError:
                    typed = "no value" if value is True else repr(value)
                    got = f"{value!r} in {file}" if file else typed
                    raise UserError(f"{key} takes {_describe(kinds[key])}, but got {got}") from None
        return values

    def build(self, schema: type[_Settings]) -> _Settings:
        settings = schema(**self.values(schema))
        self.refuse_inert(settings.inert())
        return settings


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
