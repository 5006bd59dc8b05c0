"""Finding the numbers in a text, as people and models write them: 1,200 or -$7.50 or 3/4 or \\frac{3}{4} or 1e-3."""

import re
from decimal import Decimal
from fractions import Fraction

_COMMA = r"(?:,(?:\\!)?|\{,\}|\\,|[\u00a0\u202f\u2009])"  # between thousands: also LaTeX's spellings, and fixed spaces
_WHOLE = rf"\d{{1,3}}(?:{_COMMA}\d{{3}})+(?!\d)|\d{{1,2}}(?:,\d\d)+,\d{{3}}(?!\d)|\d+"  # 1,200 or 1,20,000 or 1200
_DECIMAL = rf"(?:(?:{_WHOLE})(?:\.\d+)?|(?<![A-Za-z\d.])\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
_NUMBER = re.compile(
    rf"""
    (?P<minus> (?<![A-Za-z\d)\]%]) (?<!\d\}}) [-\u2212\u2013] (?:\\?\$|[€£¥₹])? )?  # in 3-4 it is a hyphen
    (?: (?P<hours>\d\d?) : (?P<minutes>[0-5]\d) (?![\d:])
      | (?<!\d,) (?P<with_decimal_comma>\d+,\d\d?) (?![,.]?\d)
      | (?:(?P<whole>\d+)\ ?)? \\[dt]?frac \{{(?P<top>-?{_DECIMAL})\}} \{{(?P<bottom>-?{_DECIMAL})\}}
      | (?:(?P<whole_part>\d+)\ (?=\d\d?/\d))? (?P<value>{_DECIMAL}) (?:/(?P<over>{_DECIMAL}))?
    )
    (?: \ ?(?:[x*\u00d7]|\\times|\\cdot)\ ?10\^ (?:\{{(?P<power>-?\d{{1,3}})\}}|(?P<bare_power>-?\d{{1,3}})) )?
    """,
    re.VERBOSE,
)


def last_number(text: str) -> Fraction | None:
    """Its exact value. None if the text has no number, or if that is divided by zero. A time of day is in hours."""
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    last = numbers[-1]

    def part(*names: str, default: str) -> Fraction:
        decimal = next((last[name] for name in names if last[name]), default)
        return Fraction(Decimal(re.sub(_COMMA, "", decimal)))

    top = part("top", "value", "minutes", default=(last["with_decimal_comma"] or "").replace(",", "."))
    if not (bottom := part("bottom", "over", default="60" if last["minutes"] else "1")):
        return None
    value = part("whole", "whole_part", "hours", default="0") + top / bottom
    value *= Fraction(10) ** int(part("power", "bare_power", default="0"))
    return -value if last["minus"] else value


def number_cut_by(text: str, start: int, end: int) -> str | None:
    """The number, if any, of which text[start:end] has only a part."""
    for number in _NUMBER.finditer(text):
        if number.start() < start < number.end() or number.start() < end < number.end():
            return number[0]
    return None
