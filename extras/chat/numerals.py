"""Numbers as people and models write them: 1,200 or 1 250,5 or -$7.50 or 3/4 or \\frac34 or 1e-3; and boxed answers."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

_GAP = r"(?:\\,|\\ |[ '\u2019\u00a0\u202f\u2009\u066c])"  # between thousands, where the decimal mark may be a comma
_COMMA = r"(?:,(?:\\!\ ?)?|\{,\})"
_WITH_DECIMAL_COMMA = rf"""
    \d{{1,3}} (?:(?:\.|{_GAP})\d{{3}})+ (?:,|\{{,\}}) \d+   # 1.250,5
  | \d{{1,3}} (?:\.\d{{3}}){{2,}}                           # 1.250.000
  | (?<!\d,) (?: (?:0|\d{{4,}}) (?:,|\{{,\}}) \d+ | \d+ (?:,|\{{,\}}) (?:\d\d?|\d{{4,}}) )  # but 1,200 is whole
"""
_WHOLE = rf"[1-9]\d{{0,2}}(?:(?:{_COMMA}|{_GAP})\d{{3}})+(?!\d)|\d{{1,2}}(?:,\d\d)+,\d{{3}}(?!\d)|\d+"  # also 1,20,000
_DECIMAL = rf"(?:(?:{_WHOLE})(?:[.\u066b]\d+)?|(?<![A-Za-z\d.])\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
_ARGUMENT = rf"\ ?(?:\{{\ ?-?{_DECIMAL}\ ?\}}|\d)"  # of \frac
_NUMBER = re.compile(
    rf"""
    (?P<minus> (?<![A-Za-z\d)\]%]) (?<!\d\}})   # in 3-4 it is a hyphen
        (?:[-\u2212\u2013] (?:\\?\$|[€£¥₹])? | \A-\ (?=\\)) )?
    (?: (?P<hours>\d\d?) : (?P<minutes>[0-5]\d) (?![\d:])
      | (?P<with_decimal_comma>{_WITH_DECIMAL_COMMA}) (?![,.]?\d)
      | (?:(?P<whole>\d+)\ ?)? \\[dt]?frac (?P<top>{_ARGUMENT}) (?P<bottom>{_ARGUMENT})
      | (?:(?P<whole_part>\d+)\ (?=\d\d?/\d))? (?P<value>{_DECIMAL}) (?:/(?P<over>{_DECIMAL}))?
    )
    (?: \ ?(?:[x*\u00d7]|\\times|\\cdot)\ ?10\^ (?P<power>\{{-?\d{{1,3}}\}}|-?\d{{1,3}}) )?
    """,
    re.VERBOSE,
)
_UNITS = re.compile(  # what may stand beside a number without changing it
    r"\^\{?\\circ\}?|\\(?:text|mbox|mathrm)\{[^{}\d]*\}(?:\^\{?\d\}?)?|(?<![\\A-Za-z])(?:[A-Za-z]{2,}|m|m/s)\^\{?[23]\}?"
)
_IN_AN_EXPRESSION = re.compile(  # around a number, which stands for "#"
    r"(?:[\^_\u221a/]\{?|\\sqrt(?:\[.\])?\ ?\{?|\\[dt]?frac\ ?\{[^{}]*|\}\{|sqrt\()#"
    r"|(?:[(\[]|\\\{)(?:[^()\[\]A-Za-z]*\d|[a-z])[,;]\ ?#"  # a tuple or a set
    r"|#(?:\ ?(?:\\?pi\b|\\sqrt|\u03c0|\u221a)|\^)"
)
_FONT = re.compile(r"^\\(?:text|textbf|mathbf|mathrm)\s*\{([^{}]*)\}$")
_DECORATION = re.compile(r"\\?[$%]|[€£¥₹°\s]|\\[,!;]|\.$")


def _plainly(text: str) -> str:
    """With one spelling for fractions and one for powers, and without units."""
    text = re.sub("[¼-¾⅐-⅞]", lambda found: " " + unicodedata.normalize("NFKC", found[0]), text)
    text = re.sub("[¹²³⁰⁴-⁹]+", lambda found: "^" + unicodedata.normalize("NFKC", found[0]), text)
    text = re.sub(r"(?<=\d) ?(?:[/÷\u2044]|\\div) ?(?=\d)", "/", text)
    return _UNITS.sub(" ", re.sub(r"(?<=\d)\*\*(?=\d)", "^", text))


def last_number(text: str) -> Fraction | None:
    """Its exact value. None if there is none, or if that is part of a tuple, a root, a power or the like."""
    text = _plainly(text).replace("#", "")
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    last = numbers[-1]
    if _IN_AN_EXPRESSION.search(f"{text[: last.start()][-200:]}#{text[last.end() :][:9]}"):
        return None

    def part(*names: str, default: str) -> Fraction:
        decimal = next((last[name] for name in names if last[name]), default).replace("\u066b", ".")
        return Fraction(Decimal(re.sub(r"[^\d.eE+-]", "", decimal)))

    with_comma = (last["with_decimal_comma"] or "").replace(".", "").replace("\\,", "").replace(",", ".")
    top = part("top", "value", "minutes", default=with_comma)
    if not (bottom := part("bottom", "over", default="60" if last["minutes"] else "1")):
        return None
    value = part("whole", "whole_part", "hours", default="0") + top / bottom  # a time of day is in hours
    value *= Fraction(10) ** int(part("power", default="0"))
    return -value if last["minus"] else value


def is_a_number(text: str) -> bool:
    """And nothing else, but for a currency or a unit."""
    rest, count = _NUMBER.subn("", _plainly(text))
    return count == 1 and not _DECORATION.sub("", rest) and last_number(text) is not None


def number_cut_by(text: str, start: int, end: int) -> str | None:
    """The number, if any, of which text[start:end] has only a part."""
    for number in _NUMBER.finditer(text):
        if number.start() < start < number.end() or number.start() < end < number.end():
            return number[0]
    return None


def marked_answer(text: str) -> str | None:
    """What the last \\boxed{} holds, as in MATH; or what follows ####, as in GSM8K."""
    for box in reversed(list(re.finditer(r"\\(?:boxed|fbox)\s*(\{|(?<=\s)[^\s$]+)", text))):
        if box[1] != "{":
            return box[1]
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", text[box.end() :]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                return _FONT.sub(r"\1", text[box.end() :][: brace.start()].strip())
    found = re.search(r"(?<!#)#### *([^\n]*\d[^\n]*|\S+)\s*\Z", text)  # words with no digit are a heading
    return found[1].strip() if found else None
