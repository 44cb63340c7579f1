"""Read Parquet files, folders of them, and Feather files."""

from pathlib import Path
from typing import Any

import pandas as pd

from panelglm._errors import DataError
from panelglm._extras import require
from panelglm._files._options import FileOptions
from panelglm._files._stored import select, tidy
from panelglm._formula.values import agreed_order


def read_arrow(format: str, path: Path, options: FileOptions) -> pd.DataFrame:
    """A named pandas index, often the unit and time, becomes columns; an unnamed one does not."""
    arrow, datasets = require("pyarrow", "files"), require("pyarrow.dataset", "files")
    dataset = datasets.dataset(path, format=format, partitioning="hive")
    if not (files := list(dataset.get_fragments())):
        raise DataError("the folder has no Parquet files in it.")
    ranges = [_index_range(file) for file in files]
    counted = {name: arrow.null() for own in ranges for name in own}
    schemas = [dataset.schema, *(file.physical_schema for file in files), arrow.schema(counted)]
    schema = arrow.unify_schemas(schemas, promote_options="permissive")
    chosen = select([n for n in schema.names if not n.startswith("__index_level_")], options)
    table = dataset.replace_schema(schema).to_table(columns=list(chosen.values()))
    described = (schema.pandas_metadata or {}).get("columns", [])
    ordered = [c["name"] for c in described if (c["metadata"] or {}).get("ordered")]

    def load(name: str) -> pd.Series:
        if name in counted:  # in some files of a folder it may be a column
            parts = [
                own.get(name) or file.to_table(schema, columns=[name])[name].to_pylist()
                for file, own in zip(files, ranges, strict=True)
            ]
            return pd.Series([value for part in parts for value in part])
        column, as_text = table[name], options.is_text(name)
        if not arrow.types.is_dictionary(column.type):
            if name in ordered and column.type == arrow.string() and not as_text:
                raise _no_order(name)  # as when the levels are the names of subfolders
            return column.to_pandas(integer_object_nulls=True)
        if all(chunk.dictionary.equals(column.chunk(0).dictionary) for chunk in column.chunks):
            return column.to_pandas()
        levels = agreed_order([c.dictionary.to_pylist() for c in column.chunks])
        if levels is None and column.type.ordered and not as_text:
            raise _no_order(name)
        factor = column.to_pandas()
        return factor.astype(object) if levels is None else factor.cat.set_categories(levels)

    return tidy(load, chosen, options)


def _index_range(file: Any) -> dict[str, range]:
    """pandas stores an index of evenly spaced integers as a description, not as a column."""
    for index in (file.physical_schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index["name"] not in (None, *file.physical_schema.names):
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == file.count_rows():  # a partition keeps the whole frame's description
                return {str(index["name"]): values}
    return {}


def _no_order(name: str) -> DataError:
    return DataError(
        f"the files do not settle the order of the levels of {name!r}; read it with "
        f"text=[{name!r}], and give the order in the formula with factor(..., levels = c(...))."
    )
