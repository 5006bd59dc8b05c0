"""The report on a user's data: what was left out or changed, how often, and where first.

A reader takes from an object what it uses. Whatever is left at the end goes into the ledger by its name, so that a
field which nobody has thought of is still not dropped in silence.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_MOST_ENTRIES = 200  # data may have a new name in every row


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], tuple[int, str]] = {}  # by what and unit: how many, and where first

    def add(self, what: str, unit: str, where: str, count: int = 1) -> None:
        """Reported as "<what> <count> <unit>, first at <where>"."""
        if (what, unit) not in self._entries and len(self._entries) >= _MOST_ENTRIES:
            what, unit = "not used: yet other things, in", "places"
        so_far, first = self._entries.get((what, unit), (0, where))
        self._entries[what, unit] = so_far + count, first

    @contextmanager
    def reading(self, fields: dict[str, Any], unit: str, where: str) -> Iterator["Unread"]:
        """`unit` is what such objects are called, such as "turns"."""
        yield (unread := Unread(fields))
        for name, value in unread.items():
            if is_filled(value):
                self.add(f"not used: the field `{name[:60]}` in", unit, where)

    def counts(self, what: str) -> dict[str, int]:
        """Of these entries, by their unit."""
        return {unit: count for (each, unit), (count, _) in self._entries.items() if each == what}

    def lines(self) -> list[str]:
        entries = self._entries.items()
        return [f"{what} {count:,} {unit}, first at {first}".lstrip() for (what, unit), (count, first) in entries]


class Unread(dict[str, Any]):
    """The fields of one object that have not been used yet."""

    def first(self, *names: str) -> str | None:
        return next((name for name in names if is_filled(self.get(name))), None)

    def take(self, *names: str) -> Any:
        """The first of these that holds something, or None."""
        return None if (name := self.first(*names)) is None else self.pop(name)


def is_filled(value: Any) -> bool:
    return value not in (None, "", [], {}) and value == value  # pandas writes NaN for nothing
