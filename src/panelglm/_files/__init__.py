"""Read a data file into a frame."""

import os
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from panelglm._errors import DataError, PanelGLMError
from panelglm._files._arrow import read_arrow
from panelglm._files._dates import ORDERS
from panelglm._files._delimited import read_delimited
from panelglm._files._excel import read_excel
from panelglm._files._labelled import read_labelled
from panelglm._files._options import FileOptions
from panelglm._files._r import read_r


class _Format(NamedTuple):
    name: str
    suffixes: str
    reader: Callable[[Path, FileOptions], pd.DataFrame]
    options: set[str]  # those it takes, besides _COMMON


_COMMON = {"columns", "optional", "text", "ignore_case"}
_WRITTEN = {"decimal", "header", "footer", "na", "date_order"}
_TEXT = _Format("delimited text", "", read_delimited, _WRITTEN | {"encoding", "sep"})
_KINDS = [
    _Format("a workbook", ".xlsx .xlsm .xlsb .xls .ods", read_excel, _WRITTEN | {"sheet"}),
    _Format("Parquet", ".parquet .pq", partial(read_arrow, "parquet"), set()),
    _Format("Feather", ".feather .arrow .ipc", partial(read_arrow, "feather"), set()),
    _Format("Stata data", ".dta", partial(read_labelled, "read_dta"), {"encoding", "labels"}),
    _Format("SPSS data", ".sav .zsav", partial(read_labelled, "read_sav"), {"encoding", "labels"}),
    _Format("SAS data", ".sas7bdat", partial(read_labelled, "read_sas7bdat"), {"encoding"}),
    _Format("SAS transport data", ".xpt", partial(read_labelled, "read_xport"), {"encoding"}),
    _Format("R data", ".rds .rda .rdata", read_r, {"encoding", "sheet"}),
]
_FORMATS = {suffix: kind for kind in _KINDS for suffix in kind.suffixes.split()}


def read(
    path: str | os.PathLike[str],
    encoding: str = "utf-8",
    *,
    columns: Iterable[str] | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    footer: int | None = None,
    na: Iterable[str] | None = None,
    text: Iterable[str] = (),
    ignore_case: bool = False,
    sheet: str | None = None,
    labels: bool = True,
    date_order: str | None = None,
) -> pd.DataFrame:
    """Read a text, Excel, Parquet, Feather, Stata, SPSS, SAS or R file, with its level order.

    Titles, empty rows, stray spaces, full-width forms and local number formats are understood.
    Where a file can be read in two ways, the error names the place and the option to set.

    Parameters
    ----------
    path : str or path
        A local file, or a folder of Parquet files. An unknown suffix means delimited text.
    encoding : str
        Of a text file, such as ``"cp932"``. It is never guessed.
    columns : list of str, optional
        Read only these. The values of the others are neither converted nor checked.
    sep : str, optional
        The character between cells; by default found from the first lines.
    decimal : {".", ","}, optional
        The decimal mark; the other one then separates thousands.
    header : int, optional
        The line or row that has the column names, counted from 1.
    footer : int, optional
        How many non-empty rows at the end are not data.
    na : list of str, optional
        What stands for a missing value, in place of the usual spellings. Empty cells always do.
    text : list of str, optional
        Columns to keep as written: never numbers or dates, and no spellings merged.
    ignore_case : bool
        Merge levels that differ only in letter case, under the commonest spelling.
    sheet : str, optional
        The sheet of a workbook, or the data frame in an R file, if there are several.
    labels : bool
        False gives the codes of a Stata or SPSS file in place of their value labels.
    date_order : {"dmy", "mdy", "ymd"}, optional
        The order of day, month and year in dates such as 01/02/2024.

    Returns
    -------
    pandas.DataFrame

    Raises
    ------
    DataError
        If the file is absent, damaged or ambiguous, or an option does not apply to its format.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import panelglm as pg
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "wages.csv")
    ...     _ = path.write_text("Wages in 2020\\n\\nid;wage\\n01;1.200,5\\n001;980\\n")
    ...     pg.read(path).to_dict("list")
    {'id': ['01', '001'], 'wage': [1200.5, 980.0]}
    """
    options = FileOptions(
        encoding=encoding,
        columns=None if columns is None else _strings(columns),
        sep=sep,
        decimal=decimal,
        header=header,
        footer=footer,
        na=None if na is None else _strings(na),
        text=_strings(text),
        ignore_case=ignore_case,
        sheet=sheet,
        labels=labels,
        date_order=date_order,
    )
    return read_with(path, options)


def read_with(path: str | os.PathLike[str], options: FileOptions) -> pd.DataFrame:
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"path must name a file, not {type(path).__name__}.")
    if isinstance(options.sep, str) and options.sep == "\\t":  # as typed in a shell
        options = replace(options, sep="\t")
    file = Path(path).expanduser()
    kind = _FORMATS.get(".parquet" if file.is_dir() else file.suffix.lower(), _TEXT)
    try:
        _check(options, kind)
        file.stat()
        return kind.reader(file, options)
    except DataError as error:
        raise DataError(f"{file}: {error}") from None
    except (PanelGLMError, MemoryError):
        raise
    except Exception as error:  # each format's library has its own errors for a damaged file
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise DataError(f"{file} cannot be read as {kind.name}: {cause}") from error


def _strings(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(str, values if pd.api.types.is_list_like(values) else [values]))


def _check(options: FileOptions, kind: _Format) -> None:
    for field in fields(options):
        given = getattr(options, field.name) != field.default
        if given and field.name not in _COMMON | kind.options:
            raise DataError(f"{field.name}= does not apply to {kind.name}; leave it out.")
    if options.columns == ():
        raise DataError("columns= is empty; name a column, or leave it out to read them all.")
    if options.decimal not in (None, ".", ","):
        raise DataError(f"decimal= must be '.' or ',', not {options.decimal!r}.")
    if options.date_order not in (None, *ORDERS):
        raise DataError(f"date_order= must be 'dmy', 'mdy' or 'ymd', not {options.date_order!r}.")
    if options.sep is not None and not (len(options.sep) == 1 and options.sep.isascii()):
        raise DataError(f"sep= must be one ASCII character, not {options.sep!r}.")
    for name, count, least in [("header", options.header, 1), ("footer", options.footer, 0)]:
        if count is not None and not (isinstance(count, int) and count >= least):
            raise DataError(f"{name}= must be a whole number from {least} up, not {count!r}.")
