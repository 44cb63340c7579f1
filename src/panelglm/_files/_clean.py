"""Cut a regular table of UTF-8 text into columns, with a library's reader."""

import csv
import io
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd

from panelglm._files._table import WrittenTable


def cut_clean(body: memoryview, table: WrittenTable) -> list[pd.Series]:
    """Raises ValueError if a row or a number is not written plainly."""
    if table.sep != " " and find_spec("pyarrow"):  # which is optional
        with suppress(ValueError):  # it cannot skip spaces, or let rows differ in width
            return _cut_with_pyarrow(body, table)
    file = io.BytesIO(body)
    cells = pd.read_csv(
        file,
        sep=table.sep,
        header=None,
        dtype={k: float if k in table.measured else object for k in range(table.width + 1)},
        decimal=table.mark,
        keep_default_na=False,
        na_values=dict.fromkeys(table.measured, list(table.options.missing_numbers())),
        skipinitialspace=True,
    )
    if (last := cells.get(table.named - 1)) is None or last.hasnans or last.eq("").any():
        file.seek(0)  # pandas pads a short row
        lines = (line.rstrip(" \n") for line in io.TextIOWrapper(file, "utf-8"))
        rows = csv.reader(lines, delimiter=table.sep, skipinitialspace=True)
        if any(0 < len(row) < table.named for row in rows):
            raise ValueError("A row is not as wide as the header.")
    return [cells[k] for k in cells]


def _cut_with_pyarrow(body: memoryview, table: WrittenTable) -> list[pd.Series]:
    import pyarrow.csv

    types = {str(k): "double" if k in table.measured else "string" for k in range(table.width)}
    missing = list(table.options.missing_numbers())
    cells = pyarrow.csv.read_csv(
        pyarrow.BufferReader(body),
        pyarrow.csv.ReadOptions(block_size=1 << 22, column_names=list(types)),
        pyarrow.csv.ParseOptions(delimiter=table.sep),
        pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=types, null_values=missing, decimal_point=table.mark
        ),
    )
    if not str(cells.columns[-1][-1]).isprintable():
        raise ValueError("An unclosed quote may have left the rest of the file in the last cell.")
    as_text = {k for k, name in enumerate(table.header) if table.options.is_text(name)}
    return [_series(column, k in as_text) for k, column in enumerate(cells.columns)]


def _series(cells: Any, as_text: bool) -> pd.Series:
    """Whole numbers are converted, unless they are ids."""
    import pyarrow.compute as pc

    if cells.type == "double":
        return pd.Series(np.require(cells.to_numpy(), requirements="W"), copy=False)
    # A cast is slow to refuse words, so the first cell is tried alone.
    if not as_text and cells[0].as_py().lstrip("-").isdigit():
        with suppress(ValueError):
            values = np.require(cells.cast("int64").to_numpy(), requirements="W")
            lengths = pc.binary_length(cells).to_numpy()
            # 007 is small for its length, which is quicker to see than its zero; 0xFFFFF is not.
            sizes = range(1, longest := lengths.max())
            padded = any(((lengths > k) & (values >= 0) & (values < 10**k)).any() for k in sizes)
            is_hex = longest > 6 and (pc.starts_with(cells, "0").to_numpy() & (lengths > 6)).any()
            if longest <= 15 and not padded and not is_hex:
                return pd.Series(values, copy=False)
    cells.validate(full=True)  # as UTF-8, which the numbers need no check for
    if pc.any(pc.starts_with(cells, " ")).as_py():
        raise ValueError("pyarrow does not see a quote that follows a space.")
    return cells.to_pandas(types_mapper=pd.ArrowDtype)
