"""Finding the numbers in a text, as people and models write them: 1,200 or -$7.50 or 3/4 or \\frac{3}{4} or 1e-3."""

import re
from decimal import Decimal
from fractions import Fraction

_COMMA = r"(?:,(?:\\!)?|\{,\}|\\,|[\u202f\u2009])"  # between thousands: also LaTeX's spellings, and a thin space
_WHOLE = rf"\d{{1,3}}(?:{_COMMA}\d{{3}})+(?!\d)|\d{{1,2}}(?:,\d\d)+,\d{{3}}(?!\d)|\d+"  # 1,200 or 1,20,000 or 1200
_DECIMAL = rf"(?:(?:{_WHOLE})(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
_MINUS = r"(?<![\w)\]}%])[-\u2212\u2013]"  # after a word or a number it is a hyphen, as in 3-4
_NUMBER = re.compile(
    rf"(?P<minus>{_MINUS}(?:\\?\$|[€£¥₹])?)?"
    rf"(?:\\[dt]?frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>-?{_DECIMAL})\}}"
    rf"|(?P<value>{_DECIMAL})(?:/(?P<over>{_DECIMAL}))?)"
)


def _last_number(text: str) -> Fraction | None:
    """Its exact value. None if the text has no number, or if that is divided by zero."""
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    last = numbers[-1]
    top, bottom = _value(last["top"] or last["value"]), _value(last["bottom"] or last["over"] or "1")
    if bottom == 0:
        return None
    return -top / bottom if last["minus"] else top / bottom


def _value(decimal: str) -> Fraction:
    return Fraction(Decimal(re.sub(_COMMA, "", decimal)))


def _number_cut_by(text: str, start: int, end: int) -> str | None:
    """The number, if any, of which text[start:end] has only a part."""
    for number in _NUMBER.finditer(text):
        if number.start() < start < number.end() or number.start() < end < number.end():
            return number[0]
    return None
