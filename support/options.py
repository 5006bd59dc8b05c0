"""What the dataclasses of options have in common. Each field is an option, and its comment is its line in --help."""

import dataclasses
from typing import Any, ClassVar, TypeVar

from support.errors import require

_Dataclass = TypeVar("_Dataclass")


class Options:
    without: ClassVar[tuple[str, ...]] = ()  # inherited fields that are no options here

    def inert(self) -> dict[str, str]:
        """The options that have no effect, each with the cause. As flags, they are refused."""
        return {}

    def at_least(self, low: float, *options: str) -> None:
        for option in options:
            require(getattr(self, option) >= low, f"{option}={getattr(self, option)} must be at least {low}")

    def require_positive(self, *options: str) -> None:
        for option in options:
            value = getattr(self, option)
            require(value in (None, "auto") or value > 0, f"{option}={value} must be positive")


def inert_if(holds: object, cause: str, *options: str) -> dict[str, str]:
    return dict.fromkeys(options if holds else (), cause)


def derived(default: Any) -> Any:
    """A field that is no option, since looplab works it out: from the tokenizer, say, or from a pretrained model."""
    return dataclasses.field(default=default, hash=False, metadata={"key": False})


def keys(schema: Any) -> list[str]:
    """The fields that users may set."""
    names = [field.name for field in dataclasses.fields(schema) if field.metadata.get("key", True)]
    return [name for name in names if name not in schema.without]


def defaults_of(schema: Any) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(schema)}


def filled(schema: type[_Dataclass], source: Any) -> _Dataclass:
    """A dataclass, from those entries of a dict, or attributes of an object, that it has fields for."""
    names = [field.name for field in dataclasses.fields(schema) if field.init]  # type: ignore[arg-type]
    if isinstance(source, dict):
        return schema(**{name: source[name] for name in names if name in source})
    return schema(**{name: getattr(source, name) for name in names})
