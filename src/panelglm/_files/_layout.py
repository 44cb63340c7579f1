"""Find the table among a sheet's titles, notes and empty rows, and make it a frame."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from panelglm._errors import DataError
from panelglm._files._cells import Cells, interpret
from panelglm._files._options import Options
from panelglm._files._spelling import (
    MISSING,
    MISSING_NUMBER,
    Stored,
    decimal_marks,
    fold_width,
    trim,
)

Row = Sequence[str]
SAMPLE_ROWS = 200  # enough to get past any title and see what each column holds
_TOTAL = re.compile(r"(grand )?totals?:?|sum|average|mean|合計|総計|計|平均", re.IGNORECASE)


def filled(row: Row) -> list[int]:
    """The positions of a row's cells that hold something."""
    return [position for position, cell in enumerate(row) if trim(cell)]


def _is_number(cell: str) -> bool:
    return bool(decimal_marks(fold_width(cell)))


def _is_word(cell: str) -> bool:
    text = fold_width(cell)
    return not (text in MISSING or text.lower() in {"none", *MISSING_NUMBER} or _is_number(text))


def _column(rows: Sequence[Row], position: int) -> list[str]:
    return [row[position] for row in rows if position < len(row)]


def find_header(rows: Sequence[Row], options: Options, unit: str) -> int:
    """The index of the row of names. `unit` is what the user calls a row: "line" or "row"."""
    widths = [len(filled(row)) for row in rows]
    if not any(widths):
        raise DataError("the file is empty.")
    if options.header is not None:
        if options.header > len(rows) or not widths[options.header - 1]:
            raise DataError(f"header={options.header}, but that {unit} is empty; count from 1.")
        return options.header - 1
    used = [index for index, width in enumerate(widths) if width]
    used = [index for index in used if not rows[index][0].startswith("# ")] or used
    usual = np.median([widths[index] for index in used])
    header, *body = used[next(k for k, index in enumerate(used) if widths[index] > usual / 2) :]
    if not body:
        return header

    later = [rows[index] for index in body[1:]]
    numeric = [
        position
        for position in range(max(map(len, later), default=0))
        if any(map(_is_number, cells := _column(later[:20], position)))
        and not any(map(_is_word, cells))
    ]
    names, first = (
        [cell for position, cell in enumerate(rows[index]) if position in numeric]
        for index in (header, body[0])
    )
    if any(map(_is_number, names)) and not any(map(_is_word, names)):
        raise DataError(
            f"{unit} {header + 1} has numbers ({next(filter(_is_number, names))!r}) where column "
            f"names should be; add a header, or give header={header + 1} if these are the names."
        )
    # One word in an otherwise full row is more likely a bad cell than a unit.
    words = sum(map(_is_word, first))
    if words and (words > 1 or words == widths[body[0]]) and not any(map(_is_number, first)):
        raise DataError(
            f"{unit}s {header + 1} and {body[0] + 1} both look like headers "
            f"({next(filter(_is_word, first))!r} stands above numbers); remove one, or give "
            f"header={body[0] + 1} if the second has the names."
        )
    return header


def count_footer(last_rows: Sequence[Row], names: Row, options: Options) -> int:
    """How many of the last rows are not data: empty ones, and notes set off from the table."""
    used = [index for index, row in enumerate(last_rows) if filled(row)]
    if options.footer is not None:
        used = used[: max(len(used) - options.footer, 0)]
    elif len(filled(names)) > 1:
        while used and _is_note(last_rows[used[-1]]):
            used.pop()
        if used and _is_total(last_rows[used[-1]], [last_rows[index] for index in used[:-1]]):
            label = next(filter(trim, last_rows[used[-1]]))
            below = sum(bool(filled(row)) for row in last_rows[used[-1] :])
            raise DataError(
                f"the last row, {label!r}, looks like a summary of the others; drop it with "
                f"footer={below}, or keep it with footer=0."
            )
    return len(last_rows) - (used[-1] + 1 if used else 0)


def _is_note(row: Row) -> bool:
    """A lone phrase. A lone word or number may be an id whose values are all missing."""
    cells = [fold_width(row[position]) for position in filled(row)]
    return len(cells) == 1 and _is_word(cells[0]) and bool(re.search("[ :#※*。]", cells[0]))


def _is_total(row: Row, above: Sequence[Row]) -> bool:
    position = filled(row)[0]
    label = row[position]
    return bool(_TOTAL.fullmatch(trim(label))) and label not in _column(above, position)


@dataclass(frozen=True)
class Layout:
    """What the header and the first rows say about a table."""

    header: Row
    positions: dict[str, int]  # of the columns to be read
    unnamed: set[str]
    decimal: str | None

    @classmethod
    def of(cls, header: Row, sample: Sequence[Row], options: Options, sep: str) -> "Layout":
        names = [trim(cell) or f"column{k + 1}" for k, cell in enumerate(header)]
        unnamed = {name for name, cell in zip(names, header, strict=True) if not trim(cell)}
        decimal = options.decimal or _decimal_shown(sample, len(header), sep)
        return cls(header, options.select(names), unnamed, decimal)

    def frame(
        self, body: pd.DataFrame, options: Options, place: Callable[[int], str]
    ) -> pd.DataFrame:
        """Type the columns of `body`, which are labelled by position and hold floats or text."""
        columns = {}
        written = {
            name: Cells.of(name, body[position], place)
            for name, position in self.positions.items()
            if body[position].dtype == object
        }
        self._refuse_repeated_header(written)
        for name, position in self.positions.items():
            column = body[position]
            if name in written:
                column = interpret(written[name], options, self.decimal)
            if name not in self.unnamed or column.notna().any():
                columns[name] = column
        return pd.DataFrame(columns, copy=False)

    def _refuse_repeated_header(self, written: dict[str, Cells]) -> None:
        """Files joined end to end repeat their header, which would turn numbers into levels."""
        named = [name for name in self.positions if name not in self.unnamed]
        repeats = np.array(len(named) > 1)
        for name in named:
            label = self.header[self.positions[name]]
            if name not in written or label not in written[name].spellings:
                return
            repeats = repeats & (written[name].codes == written[name].spellings.index(label))
        if repeats.any():
            place = written[named[0]].place(int(repeats.argmax()))
            raise DataError(f"{place} repeats the header; remove it.")


def _decimal_shown(sample: Sequence[Row], width: int, sep: str) -> str | None:
    """The decimal mark, if the numeric columns of the first rows leave only one."""
    shown, commas = set(), False
    for position in range(width):
        cells = [cell for cell in _column(sample, position) if not isinstance(cell, Stored)]
        if not any(map(_is_word, cells)):
            texts = [fold_width(cell) for cell in cells]
            shown |= {marks[0] for marks in map(decimal_marks, texts) if len(marks) == 1}
            commas |= any("," in text for text in texts)
    if not shown and not commas and sep != ";":  # semicolons hint at a decimal-comma locale
        return "."
    return shown.pop() if len(shown) == 1 else None
