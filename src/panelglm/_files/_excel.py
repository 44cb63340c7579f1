"""Read a sheet of an Excel or OpenDocument workbook."""

from functools import cache, partial
from pathlib import Path

import pandas as pd

from panelglm._errors import DataError
from panelglm._extras import require
from panelglm._files._layout import SAMPLE_ROWS, Layout, count_footer, find_header
from panelglm._files._options import Options
from panelglm._files._spelling import Stored, trim
from panelglm._files._typed import choose


def read_excel(path: Path, options: Options) -> pd.DataFrame:
    """Read the table on the chosen sheet, or on the only one that holds anything."""
    calamine = require("python_calamine", "files")
    with path.open("rb") as file:
        book = calamine.CalamineWorkbook.from_filelike(file)
    merges = path.suffix.lower() != ".ods"  # calamine has no merged ranges for that format
    load = cache(partial(book.get_sheet_by_name, load_merged_cells=merges))
    names = [name for name in book.sheet_names if options.sheet is not None or load(name).height]
    sheet = load(choose(names, options.sheet, "sheet"))
    rows = [list(map(_written, row)) for row in sheet.to_python(skip_empty_area=False)]

    start = find_header(rows[: SAMPLE_ROWS + (options.header or 0)], options, "row") + 1
    header = rows[start - 1]
    # A unit's id is often one cell merged down over its rows; only the first of them stores it.
    for (top, left), (bottom, _) in (merges and sheet.merged_cell_ranges) or []:
        if top >= start and left < len(header):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    tail = rows[start:][-SAMPLE_ROWS - (options.footer or 0) :]
    stop = len(rows) - count_footer(tail, header, options)
    indices = [index for index in range(start, stop) if any(map(trim, rows[index]))]
    if not indices:
        raise DataError(f"there are no rows below the header (row {start}).")
    body = [rows[index] for index in indices]
    layout = Layout.of(header, body[:SAMPLE_ROWS], options, sep="")
    cells = pd.DataFrame(body, dtype=object)
    return layout.frame(cells, options, lambda row: f"row {indices[row] + 1}")


def _written(value: object) -> str:
    """A cell as text, so that a sheet and its CSV export are typed by the same rules."""
    if isinstance(value, float | int) and not isinstance(value, bool):
        return Stored(repr(value).removesuffix(".0"))
    return str(value)
