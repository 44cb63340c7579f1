"""Read the formats that store each column's type: Parquet, Stata, SPSS and R."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from panelglm._errors import DataError
from panelglm._extras import require
from panelglm._files._cells import Cells, unify_levels
from panelglm._files._options import Options
from panelglm._files._spelling import fold_width, trim


def choose(names: Sequence[str], wanted: str | None, kind: str) -> str:
    """Pick one of a file's tables: the one asked for, or the only one."""
    if not names:
        raise DataError(f"it has no {kind} with data in it.")
    if wanted is None and len(names) == 1:
        return names[0]
    if wanted is not None and wanted in names:
        return wanted
    trouble = f"several {kind}s" if wanted is None else f"no {kind} {wanted!r}"
    raise DataError(f"it has {trouble}; set sheet= to one of {', '.join(map(repr, names))}.")


def read_parquet(path: Path, options: Options) -> pd.DataFrame:
    parquet = require("pyarrow.parquet", "files")
    stored = parquet.ParquetDataset(path).schema.names
    # A named pandas index, often the unit and time, is wanted as columns; an unnamed one is not.
    chosen = _select([name for name in stored if not name.startswith("__index_level_")], options)
    table = parquet.read_table(path, columns=list(chosen.values()))
    return _tidy(table.to_pandas(ignore_metadata=True, integer_object_nulls=True), chosen, options)


def read_labelled(path: Path, options: Options) -> pd.DataFrame:
    """Read a Stata or SPSS file, whose value labels become levels in the order of their codes."""
    pyreadstat = require("pyreadstat", "files")
    load = pyreadstat.read_dta if path.suffix.lower() == ".dta" else pyreadstat.read_sav
    encoding = None if options.encoding == Options.encoding else options.encoding
    _, about = load(str(path), metadataonly=True, encoding=encoding)
    chosen = _select(about.column_names, options)
    frame, about = load(str(path), usecols=list(chosen.values()), encoding=encoding)
    for name, labels in about.variable_value_labels.items():
        seen = set(frame[name].dropna()) if name in frame else set()
        # Labels on only some values annotate a measurement; they do not make it a factor.
        if seen and seen <= labels.keys():
            levels = list(dict.fromkeys(labels[code] for code in sorted(seen)))
            frame[name] = pd.Categorical(frame[name].map(labels), levels, ordered=True)
    return _tidy(frame, chosen, options)


def read_r(path: Path, options: Options) -> pd.DataFrame:
    rdata = require("rdata", "files")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about classes it skips, such as a tibble's
        parsed = rdata.parser.parse_file(path, extension=path.suffix.lower())
        found = rdata.conversion.convert(parsed, default_encoding=options.encoding)
    objects = found if isinstance(found, dict) else {path.stem: found}
    frames = {str(k): value for k, value in objects.items() if isinstance(value, pd.DataFrame)}
    frame = frames[choose(list(frames), options.sheet, "data frame")].rename(columns=str)
    return _tidy(frame.reset_index(drop=True), _select(list(frame.columns), options), options)


def _select(stored: list[str], options: Options) -> dict[str, str]:
    """Map the name of each column to be read to its name in the file."""
    positions = options.select([trim(name) for name in stored])
    return {name: stored[position] for name, position in positions.items()}


def _tidy(frame: pd.DataFrame, chosen: dict[str, str], options: Options) -> pd.DataFrame:
    columns = {name: _tidy_column(name, frame[stored], options) for name, stored in chosen.items()}
    return pd.DataFrame(columns, copy=False)


def _tidy_column(name: str, column: pd.Series, options: Options) -> pd.Series:
    """Merge the spellings of each level; the stored type is kept."""
    factor = isinstance(column.dtype, pd.CategoricalDtype)
    kind = pd.api.types.infer_dtype(column.cat.categories if factor else column)
    if column.dtype == object and kind in ("integer", "boolean"):  # with missing values
        return pd.Series(pd.array(column.tolist()))
    if kind != "string" or options.is_text(name):
        return column

    def place(row: int) -> str:
        return f"row {row + 1}"

    if factor:
        codes = column.cat.codes.to_numpy(np.intp)
        cells = Cells(name, codes, list(map(str, column.cat.categories)), place)
    else:
        cells = Cells.of(name, column, place)
    texts = enumerate(map(fold_width, cells.spellings))
    labels = unify_levels(cells, {code: text for code, text in texts if text}, options)
    by_code = [labels.get(code) for code in range(len(cells.spellings))]
    values = cells.spread(by_code, object)
    if not factor:
        return pd.Series(values)
    levels = list(dict.fromkeys(filter(None, by_code)))
    return pd.Series(pd.Categorical(values, levels, ordered=column.cat.ordered))
