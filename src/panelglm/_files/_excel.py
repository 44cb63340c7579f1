"""Read a sheet of an Excel or OpenDocument workbook."""

from collections import defaultdict
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

import pandas as pd

from panelglm._extras import require
from panelglm._files._layout import SAMPLE_ROWS, find_header
from panelglm._files._options import FileOptions
from panelglm._files._spelling import Stored
from panelglm._files._table import WrittenTable

_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


def read_excel(path: Path, options: FileOptions) -> pd.DataFrame:
    """Read the table on the chosen sheet, or on the only one that holds anything."""
    calamine = require("python_calamine", "files")
    with path.open("rb") as file:
        book = calamine.CalamineWorkbook.from_filelike(file)
    ods = path.suffix.lower() == ".ods"  # calamine has no merged ranges for that format
    load = cache(partial(book.get_sheet_by_name, load_merged_cells=not ods))
    names = [name for name in book.sheet_names if options.sheet is not None or load(name).height]
    sheet = load(options.choose(names, "sheet"))
    rows = [list(map(_written, row)) for row in sheet.to_python(skip_empty_area=False)]

    start = find_header(rows[: SAMPLE_ROWS + (options.header or 0)], options, "row") + 1
    # A unit's id is often one cell merged down over its rows; only the first of them stores it.
    merges = _ods_merges(path, sheet.name, len(rows[0])) if ods else sheet.merged_cell_ranges
    for (top, left), (bottom, _) in merges:
        if top >= start and left < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    table = WrittenTable(rows[start - 1], rows[start:], options)
    return table.from_rows(rows[start:], lambda k: f"row {start + k + 1}")


def _ods_merges(path: Path, sheet: str, width: int) -> list[tuple[tuple[int, int], ...]]:
    """The first and last cell of each merge over rows, in the first `width` columns."""
    top, columns = 0, defaultdict(list)  # of each value in a column, its row and the rows it spans
    with ZipFile(path) as archive, archive.open("content.xml") as content:
        for _, element in iterparse(content):
            if element.tag == f"{_ODS}table-row":
                right = 0
                for cell in element:  # equal cells, like equal rows, are stored once with a count
                    left, right = right, right + int(cell.get(f"{_ODS}number-columns-repeated", 1))
                    if cell.tag == f"{_ODS}table-cell" and cell.get(_ODS_TYPE):
                        for k in range(left, min(right, width)):
                            columns[k].append((top, int(cell.get(f"{_ODS}number-rows-spanned", 1))))
                top += int(element.get(f"{_ODS}number-rows-repeated", 1))
                element.clear()
            elif element.tag == f"{_ODS}table":
                if element.get(f"{_ODS}name") == sheet:
                    break
                top, columns = 0, defaultdict(list)
    return [
        ((first, k), (min(first + span, following) - 1, k))  # pandas writes spans that are too long
        for k, values in columns.items()
        for (first, span), (following, _) in pairwise([*values, (top, 0)])
        if span > 1
    ]


def _written(value: object) -> str:
    """A cell as text, so that a sheet and its CSV export are typed by the same rules."""
    if isinstance(value, float | int) and not isinstance(value, bool):
        return Stored(repr(value).removesuffix(".0"))
    return str(value)
