"""The ways in which people write one word, one number or a missing value."""

import re
import unicodedata

_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060\u00ad]")
# Not NFKC throughout, which would also turn 10² into 102.
_WIDTH_FORMS = re.compile("[\uff01-\uffee]+")
_WIDTH_LETTERS = re.compile("[０-９Ａ-Ｚａ-ｚ\uff66-\uff9f]+")

MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "<NA>", "\\N"]
    + ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"]
)
# In lower case. Among words these could be levels, so they count only among numbers.
MISSING_NUMBER = frozenset(
    ["na", "n/a", "n.a.", "nan", "null", "missing", ".", "..", "...", "?", "欠損", "欠測"]
    + ["-", "--", "‐", "–", "—", "―", "−", "ー"]
    + [f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]  # Stata's kinds of missing value
)


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    mark = re.escape(decimal)
    grouped = rf"[1-9]\d{{0,2}}(?:,\d\d)*(?:[{thousands} '’]\d{{3}})+"  # 12,34,567 in India
    return re.compile(
        rf"(?P<sign>[-+−–▲△]?)(?:[$€£¥₹] ?)?(?P<late_sign>-?)"
        rf"(?P<digits>(?:{grouped}|\d+)(?:{mark}\d*)?|{mark}\d+)(?:[eE](?P<power>[-+]?\d{{1,3}}))?"
        r"(?: ?(?P<unit>[%$€£円]))?",
        re.ASCII,
    )


_PLAIN = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class Stored(str):
    """The text of a number that a spreadsheet stored as one, so its decimal mark is known."""


def _compatible(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0])


def trim(text: str) -> str:
    """Drop stray spaces and invisible marks, and compose accents."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return " ".join(text.split())


def fold_letters(text: str) -> str:
    """Trim, and give letters, digits and kana their usual width."""
    return trim(text if text.isascii() else _WIDTH_LETTERS.sub(_compatible, text))


def fold_width(text: str) -> str:
    """Trim, and give every character its usual width, punctuation too."""
    if isinstance(text, Stored):
        return text
    return trim(text if text.isascii() else _WIDTH_FORMS.sub(_compatible, text))


def level_key(text: str) -> str:
    """Japanese names are typed with or without a space; in English a space can matter."""
    return text.casefold() if text.isascii() else text.casefold().replace(" ", "")


def to_number(text: str, decimal: str) -> float | None:
    """Read width-folded text under one decimal mark; None if it is no number that way."""
    if isinstance(text, Stored) or text.lower() in ("inf", "+inf", "-inf"):
        return float(text)
    if text.startswith("(") and text.endswith(")"):  # an accountant's negative
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    match = _NUMBER[decimal].fullmatch(text)
    if not match or (match["sign"] and match["late_sign"]):
        return None
    whole, _, fraction = match["digits"].partition(decimal)
    if not whole.isdigit():
        whole = "".join(filter(str.isdigit, whole))
    power = int(match["power"] or 0) - 2 * (match["unit"] == "%")
    sign = "" if match["sign"] + match["late_sign"] in ("", "+") else "-"
    return float(f"{sign}{whole}.{fraction}e{power}")


def decimal_marks(text: str) -> list[str]:
    """The decimal marks under which width-folded text is a number."""
    return [mark for mark in _NUMBER if to_number(text, mark) is not None]


def is_number(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(cell) or decimal_marks(fold_width(cell)))


def is_word(cell: str) -> bool:
    """Whether a cell is neither a number nor a way to leave one out."""
    if is_number(cell) or (text := fold_width(cell)) in MISSING:
        return False
    return text.lower() != "none" and text.lower() not in MISSING_NUMBER
