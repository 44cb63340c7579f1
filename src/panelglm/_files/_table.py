"""Make a frame of the rows below a header."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest

import pandas as pd

from panelglm._errors import DataError
from panelglm._files._cells import Cells, interpret, plain_floats
from panelglm._files._layout import SAMPLE_ROWS, Row, count_footer, filled
from panelglm._files._options import FileOptions
from panelglm._files._spelling import decimal_marks, fold_width, is_word, to_number, trim


class WrittenTable:
    """What the first rows show of a table. A sheet has no `sep`."""

    def __init__(self, header: Row, sample: Sequence[Row], options: FileOptions, sep: str = ""):
        self.header, self.options, self.sep = header, options, sep
        # Empty cells may follow the last name, as when each row ends with a separator.
        self.named = filled(header)[-1] + 1
        self.width = max([self.named, *map(len, sample[:SAMPLE_ROWS])])
        # A library reads the columns whose fractions need the decimal `mark` straight into floats.
        columns = zip_longest(header, *sample[:SAMPLE_ROWS], fillvalue="")
        plain = (plain_floats(name, cells, options) for name, *cells in columns)
        marks = [found and found[0] for found in plain]
        self.mark = "," if "," in marks and "." not in marks else "."
        self.measured = {k for k, mark in enumerate(marks) if mark == self.mark}

    def from_rows(self, rows: Sequence[Row], place: Callable[[int], str]) -> pd.DataFrame:
        """`place` says where the user finds a row, such as "line 7"; the header's is -1."""
        header, options, named = self.header, self.options, self.named
        kept = [k for k, row in enumerate(rows) if any(map(str.strip, row))]
        last = [rows[k] for k in kept[-SAMPLE_ROWS - (options.footer or 0) :]]
        del kept[len(kept) - count_footer(last, header, options) :]
        if kept and named > 1 and not "".join(rows[kept[0]]).strip("- "):
            del kept[0]  # a rule under the names, or a row of units that has none
        if not kept:
            raise DataError(f"there are no rows below the header ({place(-1)}).")
        body, names = [rows[k] for k in kept], list(map(trim, header))
        for k, row in zip(kept, body, strict=True):
            if len(row) != len(header) and (len(row) < named or filled(row[len(header) :])):
                remedy = f"put quotes around any value that has {self.sep!r} in it"
                if len(row) == len(header) + 1 and k == kept[0]:
                    remedy += ", or add a name for the first column if it holds R's row names"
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
        cells = ([row[k] if k < len(row) else "" for row in body] for k in range(len(header)))
        columns = [pd.Series(column, dtype=object) for column in cells]
        return self.from_columns(columns, lambda row: place(kept[row]))

    def only_data(self, columns: Sequence[pd.Series]) -> bool:
        """Whether the columns rule out all that `from_rows` looks for, such as empty rows."""
        return all(extra.eq("").all() for extra in columns[len(self.header) :]) and any(
            not values.hasnans
            if values.dtype.kind in "if"
            else {"", trim(name).strip("-")}.isdisjoint(
                trim(text).strip("-") for text in values.unique()
            )
            for name, values in zip(self.header, columns, strict=False)
        )

    def from_columns(
        self, written: Sequence[pd.Series], place: Callable[[int], str]
    ) -> pd.DataFrame:
        """Type the columns, which hold text, integers, or the `measured` floats."""

        @cache
        def file_decimal() -> str | None:
            """The mark, if the numbers of the whole file leave only one."""
            shown, commas = set(), False
            for values in written:
                if values.dtype.kind == "f":
                    shown.add(self.mark)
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
        coded = {to_number(text, ".") for text in self.options.missing()}  # -99 matches -99.0
        columns = {}
        for name, position in self.options.select(names[: len(written)]).items():
            values = written[position]
            if values.dtype.kind not in "if":
                codes, spellings = values.factorize()
                cells = Cells(name, codes, spellings.tolist(), place)
                values = interpret(cells, self.options, file_decimal)
            if self.options.na and values.dtype.kind in "if":
                values = values.mask(values.isin(coded))
            if trim(self.header[position]) or values.notna().any():
                columns[name] = values
        return pd.DataFrame(columns, copy=False)
