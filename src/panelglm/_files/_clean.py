"""Read a regular table of delimited text with pyarrow, many times faster than row by row."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from panelglm._errors import DataError
from panelglm._files._layout import Row, count_footer
from panelglm._files._spelling import trim
from panelglm._files._table import WrittenTable


def read_clean(
    source: Path | bytes, skip: int, table: WrittenTable, sample: Sequence[Row]
) -> pd.DataFrame | None:
    """Read what follows `skip` lines. None if a row needs mending, or an error needs its line."""
    header, options = table.header, table.options
    mark, measured = table.measured(sample)
    types = {str(k): pa.float64() if k in measured else pa.string() for k in range(len(header))}

    @cache
    def column(position: int) -> pd.Series:
        cells = body[position]
        if position in measured:
            return _writable(cells.to_numpy())
        if not options.is_text(header[position]) and (whole := _integers(cells)) is not None:
            return _writable(whole)
        if pc.any(pc.starts_with(cells, " ")).as_py():
            raise DataError("pyarrow does not see a quote that follows a space.")
        return pd.Series(pd.arrays.ArrowExtensionArray(cells))

    def always_data(position: int) -> bool:
        """Whether a column rules out empty rows, dashes and a repeated header."""
        if (values := column(position)).dtype.kind in "if":
            return not values.hasnans
        texts = (trim(text).strip("-") for text in values.unique().tolist())
        return {"", trim(header[position])}.isdisjoint(texts)

    try:
        body = csv.read_csv(
            pa.BufferReader(source) if isinstance(source, bytes) else source,
            csv.ReadOptions(
                block_size=1 << 22,
                skip_rows=skip,
                column_names=list(types),
                encoding=options.encoding,
            ),
            csv.ParseOptions(delimiter=table.sep),
            csv.ConvertOptions(
                column_types=types, null_values=list(options.missing_numbers()), decimal_point=mark
            ),
        )
        last = ["" if cells[-1].as_py() is None else str(cells[-1]) for cells in body.columns]
        # An unclosed quote leaves the rest of the file, line ends and all, in the last cell.
        if "".join(last).isprintable() and not count_footer([*sample, last], header, options):
            regular = any(map(always_data, range(len(header))))
            return table.from_columns(column, mark, str) if regular else None
    except (pa.ArrowInvalid, DataError, IndexError):
        pass
    return None


def _writable(values: np.ndarray) -> pd.Series:
    """Arrow lends the memory of a short column read-only."""
    return pd.Series(values, copy=not values.flags.writeable)


def _integers(cells: pa.ChunkedArray) -> np.ndarray | None:
    """The values, unless a cell is no integer, or an id with leading zeros or over 15 digits."""
    try:
        int(cells[0].as_py() or 0)  # a cast is slow to refuse words, and takes 0x1F for a number
        values: np.ndarray = cells.cast(pa.int64()).to_numpy()
    except ValueError:
        return None
    least, most = int(values.min()), int(values.max())
    if (digits := len(str(max(most, -least)))) > 15:
        return None
    # A leading zero makes the cells longer, in all, than the signs and digits of their values.
    sizes = np.abs(values) if least < 0 else values
    longer = sum(np.count_nonzero(sizes >= 10**power) for power in range(1, digits))
    needed = len(values) + np.count_nonzero(values < 0) + longer
    return values if pc.sum(pc.binary_length(cells)).as_py() == needed else None
