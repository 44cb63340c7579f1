"""Make a frame of the rows below a header."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

from panelglm._errors import DataError
from panelglm._files._cells import Cells, interpret
from panelglm._files._layout import SAMPLE_ROWS, Row, count_footer, filled
from panelglm._files._options import FileOptions
from panelglm._files._spelling import decimal_marks, fold_width, is_word, trim


@dataclass(frozen=True)
class WrittenTable:
    """What is known of a table before its body is read. A sheet has no `sep`."""

    header: Row
    options: FileOptions
    sep: str = ""

    def measured(self, sample: Sequence[Row]) -> tuple[str, set[int]]:
        """A decimal mark, and the columns whose first rows have fractions that need that mark."""
        given = self.options.decimal
        for mark in given or ".,":
            fraction = re.compile(rf"-?\d+[{mark}]\d*[1-9]")
            found: set[int] = set()
            for row in sample:
                for k, (name, cell) in enumerate(zip(self.header, row, strict=False)):
                    if k not in found and fraction.match(cell) and not self.options.is_text(name):
                        found |= {k} if given or decimal_marks(cell) == [mark] else set()
            if found:
                break
        return mark, found

    def from_rows(self, rows: Sequence[Row], place: Callable[[int], str]) -> pd.DataFrame:
        """`place` says where the user finds a row, such as "line 7"; the header's is -1."""
        header, options, named = self.header, self.options, filled(self.header)[-1] + 1
        notes = count_footer(rows[-SAMPLE_ROWS - (options.footer or 0) :], header, options)
        kept = [k for k in range(len(rows) - notes) if any(map(str.strip, rows[k]))]
        if kept and named > 1 and not "".join(rows[kept[0]]).strip("- "):
            del kept[0]  # a rule under the names, or a row of units that has none
        if not kept:
            raise DataError(f"there are no rows below the header ({place(-1)}).")
        body, names = [rows[k] for k in kept], list(map(trim, header))
        for k, row in zip(kept, body, strict=True):
            if len(row) != len(header) and (len(row) < named or filled(row[len(header) :])):
                remedy = f"put quotes around any value that has {self.sep!r} in it"
                if len(row) < named:
                    remedy = "add its empty cells, or use footer= if it is a note below the table"
                raise DataError(
                    f"{place(k)} has {len(row)} cells but the header ({place(-1)}) has {named}: "
                    f"{self.sep.join(row)[:60]!r}; {remedy}. If the table was misread, set sep= "
                    "or header=."
                )
            # Files joined end to end repeat their header, which would turn numbers into levels.
            if named > 1 and row[named - 1] == header[named - 1] and [*map(trim, row)] == names:
                raise DataError(f"{place(k)} repeats the header; remove it.")
        (mark, measured), missing = self.measured(body[:SAMPLE_ROWS]), options.missing_numbers()
        swap = str.maketrans(",.", ".,")
        parse = float if mark == "." else lambda cell: float(cell.translate(swap))

        def column(position: int) -> pd.Series:
            cells = [row[position] if position < len(row) else "" for row in body]
            if position in measured:
                with suppress(ValueError):  # some number is not written plainly
                    return pd.Series(
                        np.array([np.nan if c in missing else parse(c) for c in cells])
                    )
            return pd.Series(cells, dtype=object)

        return self.from_columns(column, mark, lambda row: place(kept[row]))

    def from_columns(
        self, column: Callable[[int], pd.Series], mark: str, place: Callable[[int], str]
    ) -> pd.DataFrame:
        """Type the columns, which hold text, integers, or floats that were written with `mark`."""

        @cache
        def file_decimal() -> str | None:
            """The mark, if the numbers of the whole file leave only one."""
            shown, commas = set(), False
            for values in map(column, range(len(self.header))):
                if values.dtype.kind == "f":
                    shown.add(mark)
                elif values.dtype.kind != "i":
                    texts = values.unique().tolist()
                    if not any(map(is_word, texts[:SAMPLE_ROWS])):
                        marked = [text for text in map(fold_width, texts) if not text.isdigit()]
                        shown |= {*next((m for m in map(decimal_marks, marked) if len(m) == 1), ())}
                        commas |= any("," in text for text in marked)
            if not shown and not commas and self.sep != ";":  # semicolons hint at decimal commas
                return "."
            return shown.pop() if len(shown) == 1 else None

        names = [trim(cell) or f"column{k + 1}" for k, cell in enumerate(self.header)]
        columns = {}
        for name, position in self.options.select(names).items():
            values = column(position)
            if values.dtype.kind not in "if":
                codes, spellings = values.factorize()
                cells = Cells(name, codes, spellings.tolist(), place)
                values = interpret(cells, self.options, file_decimal)
            elif self.options.na:
                values = values.mask(values.isin(self.options.missing_codes()))
            if trim(self.header[position]) or values.notna().any():
                columns[name] = values
        return pd.DataFrame(columns, copy=False)
