"""Turn a column of written cells into numbers, truth values or levels.

The work is done once for each distinct spelling, not once for each row.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from panelglm._errors import DataError
from panelglm._files._options import Options
from panelglm._files._spelling import (
    MISSING_NUMBER,
    decimal_marks,
    fold_letters,
    fold_width,
    level_key,
    to_number,
)

# Leading zeros, or more digits than a float holds: as numbers, two such ids could become one.
_ID = re.compile(r"0\d+|-?\d{16,}")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_TRUTH = {"true": True, "false": False}
_CURRENCY = re.compile("[$€£¥₹円]")


@dataclass(frozen=True)
class Cells:
    """A column as its distinct spellings and each row's code among them (-1 for no value)."""

    name: str
    codes: np.ndarray
    spellings: list[str]
    place: Callable[[int], str]  # from a row to where the user finds it, such as "line 7"

    @classmethod
    def of(cls, name: str, column: pd.Series, place: Callable[[int], str]) -> "Cells":
        codes, spellings = pd.factorize(column)
        return cls(name, codes, spellings.tolist(), place)

    def cite(self, code: int) -> str:
        return f"{self.spellings[code]!r} ({self.place(int(np.argmax(self.codes == code)))})"

    def spread(self, values: Sequence[object], dtype: type) -> np.ndarray:
        """Give each row the value of its spelling."""
        table: np.ndarray = np.array([*values, None], dtype=dtype)
        return table[self.codes]


def interpret(cells: Cells, options: Options, file_decimal: str | None) -> pd.Series:
    """Type a column. `file_decimal` is the mark that the rest of the file shows, if any."""
    missing = options.missing()
    if options.is_text(cells.name):
        as_written = [None if text.strip() in missing else text for text in cells.spellings]
        return pd.Series(cells.spread(as_written, object))
    if options.na is None and all(map(_PLAIN_INTEGER.fullmatch, cells.spellings)):
        return _numeric(cells, cells.spellings)
    texts = enumerate(map(fold_width, cells.spellings))
    present = {code: text for code, text in texts if text not in missing}
    fillers = MISSING_NUMBER if options.na is None else frozenset()
    filled = {code: text for code, text in present.items() if text.lower() not in fillers}
    every_code = range(len(cells.spellings))

    if filled and all(text.lower() in _TRUTH for text in filled.values()):
        truths = [_TRUTH.get(filled.get(code, "").lower()) for code in every_code]
        column = pd.Series(cells.spread(truths, object), dtype="boolean")
        return column if column.hasnans else column.astype(bool)
    if any(map(_ID.fullmatch, filled.values())) and all(
        text.lstrip("-").isdigit() for text in filled.values()
    ):
        return pd.Series(cells.spread([filled.get(code) for code in every_code], object))
    if filled and (numbers := _numbers(cells, filled, options, file_decimal)):
        coded = {to_number(text, ".") for text in missing}  # so that -99 also matches -99.0
        numbers = {code: number for code, number in numbers.items() if number not in coded}
        return _numeric(cells, [numbers.get(code) for code in every_code])
    if not present:
        return _numeric(cells, [None for _ in every_code])
    labels = unify_levels(cells, present, options)
    return pd.Series(cells.spread([labels.get(code) for code in every_code], object))


def _numeric(cells: Cells, numbers: Sequence[object]) -> pd.Series:
    values = cells.spread(numbers, float)
    whole = np.all((values == np.rint(values)) & (np.abs(values) < 2**53))
    return pd.Series(values.astype(np.int64) if whole else values)


def _numbers(
    cells: Cells, texts: dict[int, str], options: Options, file_decimal: str | None
) -> dict[int, float] | None:
    """Read every text as a number under one decimal mark; None if the column holds words."""
    readings, misfits = {}, {}
    for mark in options.decimal or ".,":
        numbers = {}
        for code, text in texts.items():
            if (number := to_number(text, mark)) is None:
                misfits[mark] = code
                break
            numbers[code] = number
        else:
            readings[mark] = numbers
    if not readings:
        _refuse_near_numbers(cells, texts, misfits, options)
        return None
    if len(signs := set(_CURRENCY.findall("".join(texts.values()).replace("円", "¥")))) > 1:
        raise DataError(
            f"{cells.name!r} mixes the currencies {' and '.join(sorted(signs))}; convert them to "
            f"one, or keep the column as text with text=[{cells.name!r}]."
        )
    if len(readings) == 1 or readings["."] == readings[","]:
        return next(iter(readings.values()))
    if file_decimal:
        return readings[file_decimal]
    code = next(code for code in texts if readings["."][code] != readings[","][code])
    raise DataError(
        f"{cells.name!r} has {cells.cite(code)}, which may be {readings['.'][code]:g} or "
        f"{readings[','][code]:g}; say which with decimal='.' or decimal=','."
    )


def _refuse_near_numbers(
    cells: Cells, texts: dict[int, str], misfits: dict[str, int], options: Options
) -> None:
    """Raise if a column of numbers is spoilt by a few words, or by a clash of decimal marks."""
    # Whole numbers beside words may well be ids or levels, such as 1, 2 and "3+".
    words = [code for code, text in texts.items() if not decimal_marks(text)]
    as_text = f"keep the column as text with text=[{cells.name!r}]"
    if words:
        numeric = texts.keys() - words
        measured = len(numeric) > 2 * len(words) and any(
            re.search("[.,]", texts[code]) for code in numeric
        )
        if measured or (numeric and all(texts[code].lower() == "none" for code in words)):
            raise DataError(
                f"{cells.name!r} has {cells.cite(words[0])} among numbers; correct it, give "
                f"na=[{texts[words[0]]!r}] if it means missing, or {as_text}."
            )
        return
    values = " and ".join(map(cells.cite, misfits.values()))
    clash = (
        f"does not fit decimal={options.decimal!r}" if options.decimal else "mixes decimal marks"
    )
    raise DataError(f"{cells.name!r} {clash}: it has {values}; correct the cells, or {as_text}.")


def unify_levels(cells: Cells, folded: dict[int, str], options: Options) -> dict[int, str]:
    """Give one label to the spellings of each level. `folded` maps codes to width-folded text."""
    counts = np.bincount(cells.codes + 1, minlength=len(cells.spellings) + 1)[1:].tolist()
    commonest: dict[str, int] = {}
    labels = {}
    for code in sorted(folded, key=counts.__getitem__, reverse=True):
        text = folded[code]
        first = commonest.setdefault(level_key(text), code)
        if folded[first] != text and not options.ignore_case and counts[code]:
            raise DataError(
                f"{cells.name!r} has both {cells.cite(first)} and {cells.cite(code)}, which differ "
                "only in letter case or spacing; merge them with ignore_case=True, or keep them "
                f"apart with text=[{cells.name!r}]."
            )
        labels[code] = fold_letters(cells.spellings[first])
    return labels
