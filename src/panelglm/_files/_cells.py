"""Turn a column of written cells into numbers, truth values, dates or levels.

The work is done once for each distinct spelling, not once for each row.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from panelglm._errors import DataError
from panelglm._files._dates import to_dates
from panelglm._files._layout import SAMPLE_ROWS
from panelglm._files._options import FileOptions
from panelglm._files._spelling import decimal_marks, fold_letters, fold_width, level_key, to_number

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

    def cite(self, code: int) -> str:
        return f"{self.spellings[code]!r} ({self.place(int(np.argmax(self.codes == code)))})"

    def spread(self, values: Mapping[int, object], dtype: type | str) -> pd.Series:
        """Give each row the value of its spelling, or none if that has none."""
        table = np.array([*map(values.get, range(len(self.spellings))), None], dtype=dtype)
        return pd.Series(table[self.codes], copy=False)


def plain_floats(
    name: str, texts: Sequence[str], options: FileOptions
) -> tuple[str, np.ndarray] | None:
    """The decimal mark and values of plainly written measurements, if a fraction shows the mark."""
    absent, swap = options.missing_numbers(), str.maketrans(",.", ".,")
    for mark in "" if options.is_text(name) else options.decimal or ".,":
        fractions = filter(re.compile(rf"-?\d+[{mark}]\d*[1-9]").match, texts[:SAMPLE_ROWS])
        if any(options.decimal or decimal_marks(text) == [mark] for text in fractions):
            plain = ["nan" if text in absent else text for text in texts]
            plain = plain if mark == "." else [text.translate(swap) for text in plain]
            with suppress(ValueError):
                return mark, np.array(plain, float)
    return None


def interpret(
    cells: Cells, options: FileOptions, file_decimal: Callable[[], str | None]
) -> pd.Series:
    """Type a column. `file_decimal` gives the mark that the rest of the file shows, if any."""
    if plain := plain_floats(cells.name, cells.spellings, options):
        return pd.Series(plain[1][cells.codes], copy=False)
    missing, written = options.missing(), dict(enumerate(cells.spellings))
    if options.is_text(cells.name):
        return cells.spread({k: s for k, s in written.items() if s.strip() not in missing}, object)
    present = {k: text for k, s in written.items() if (text := fold_width(s)) not in missing}
    fillers = options.missing_numbers() if options.na is None else frozenset()
    filled = {code: text for code, text in present.items() if text.lower() not in fillers}

    if not present:
        return cells.spread({}, float)
    if filled and all(text.lower() in _TRUTH for text in filled.values()):
        column = cells.spread({k: _TRUTH[text.lower()] for k, text in filled.items()}, object)
        return column.astype("boolean" if column.hasnans else bool)
    if all(text.lstrip("-").isdigit() for text in filled.values()) and any(
        map(_ID.fullmatch, filled.values())
    ):
        return cells.spread(filled, object)
    if filled and (dates := to_dates(cells.name, filled, options.date_order, cells.cite)):
        return cells.spread(dates, "M8")
    if filled and (numbers := _numbers(cells, filled, options, file_decimal)):
        column = cells.spread(numbers, float)
        whole = ((column == column.round()) & (column.abs() < 2**53)).all()
        return column.astype(np.int64) if whole else column
    return cells.spread(unify_levels(cells, present, options), object)


def _numbers(
    cells: Cells,
    texts: dict[int, str],
    options: FileOptions,
    file_decimal: Callable[[], str | None],
) -> dict[int, float] | None:
    """Read every text as a number under one decimal mark; None if the column holds words."""
    if all(map(_PLAIN_INTEGER.fullmatch, texts.values())):
        return {code: float(text) for code, text in texts.items()}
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
    if shown := file_decimal():
        return readings[shown]
    code = next(code for code in texts if readings["."][code] != readings[","][code])
    raise DataError(
        f"{cells.name!r} has {cells.cite(code)}, which may be {readings['.'][code]:g} or "
        f"{readings[','][code]:g}; say which with decimal='.' or decimal=','."
    )


def _refuse_near_numbers(
    cells: Cells, texts: dict[int, str], misfits: dict[str, int], options: FileOptions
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


def unify_levels(cells: Cells, folded: dict[int, str], options: FileOptions) -> dict[int, str]:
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
