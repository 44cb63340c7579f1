"""Columns out of the caller's data, without copies where possible."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from .._design import Floats, Ints, View
from .._errors import DataError
from .._kernels import core
from .values import Array, Factor, Numbers, Value, level_name, logical, mask_or_none, objects

_Summary = TypeVar("_Summary")
_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_DATES = {"datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period"}


class Table:
    """A source of named columns of one length."""

    rows: int
    index: pd.Index | None = None
    whole = True  # false for one partition of the data

    def __init__(self) -> None:
        self.views: list[View] = []

    def names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def array(self, name: str) -> Any:
        """A NumPy or pandas array, or None if there is no such column."""
        raise NotImplementedError

    def combine(self, own: _Summary, merge: Callable[[list[_Summary]], _Summary]) -> _Summary:
        """A summary of all the data, from that of these rows. A partition merges it with others."""
        return own

    def __contains__(self, name: str) -> bool:
        return self.array(name) is not None

    def column(self, name: str) -> Value:
        array = self.array(name)
        if array is None:
            raise self.unknown(name)
        if type(array) is not np.ndarray or array.dtype != np.float64:
            array = _convert(name, array)
            if not isinstance(array, np.ndarray):
                return array
        values = np.ascontiguousarray(array).view()
        values.setflags(write=False)
        checksum = core.fingerprint(values)
        if checksum is not None:
            self.views.append(View(name, values, checksum))
            return Numbers(values, None, True)
        return Numbers(values, mask_or_none(np.isnan(values)))

    def unknown(self, name: str) -> DataError:
        from unicodedata import normalize

        names = self.names()
        folded = {normalize("NFKC", known).casefold(): known for known in names}
        nearest = get_close_matches(normalize("NFKC", name).casefold()[:200], folded, 1)
        if nearest:
            return DataError(
                f"The data has no column {name!r}; did you mean {folded[nearest[0]]!r}?"
            )
        listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
        return DataError(f"The data has no column {name!r}; its columns are: {listed or 'none'}.")


def open_table(data: Any) -> Table:
    if isinstance(data, pd.DataFrame):
        return _PandasTable(data)
    if isinstance(data, Mapping):
        return _MappingTable(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _MappingTable({name: data[name] for name in data.dtype.names})
    return data if isinstance(data, Table) else _NarwhalsTable(data)


class _PandasTable(Table):
    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__()
        self.frame, self.labels, index = frame, frame.columns, frame.index
        if self.labels.nlevels > 1:
            raise DataError("The data has several levels of column names; flatten them to one.")
        self.rows = len(index)
        if not (type(index) is pd.RangeIndex and index.start == 0 and index.step == 1):
            self.index = index

    def names(self) -> tuple[str, ...]:
        return tuple(map(str, self.labels.tolist()))

    def array(self, name: str) -> Any:
        try:
            position = self.labels.get_loc(name)
        except KeyError:
            if name in self.names():
                position = self.names().index(name)
            elif self.frame.index.names.count(name) == 1:
                return self.frame.index.get_level_values(name).array
            else:
                return None
        if not isinstance(position, (int, np.integer)):
            raise DataError(
                f"The data has more than one column named {name!r}; rename or drop one."
            )
        # Making a Series costs ten times as much, which a small fit notices.
        if read := getattr(self.frame, "_get_column_array", None):
            return read(position)
        return self.frame.iloc[:, position].array


class _MappingTable(Table):
    def __init__(self, columns: Mapping[Any, Any]) -> None:
        super().__init__()
        self.columns = {str(name): column for name, column in columns.items()}
        lengths = {
            len(column): name for name, column in self.columns.items() if not _is_scalar(column)
        }
        if len(lengths) > 1:
            evidence = ", ".join(f"{name!r} has {length}" for length, name in lengths.items())
            raise DataError(f"The columns must have the same number of rows, but {evidence}.")
        self.rows = next(iter(lengths), 1 if columns else 0)

    def names(self) -> tuple[str, ...]:
        return tuple(self.columns)

    def array(self, name: str) -> Any:
        if name not in self.columns:
            return None
        column = self.columns[name]
        if _is_scalar(column):
            column = [np.asarray(column).item()] * self.rows
        if getattr(column, "ndim", 1) != 1 or isinstance(column, Mapping | set | frozenset):
            raise DataError(
                f"Column {name!r} must be a flat sequence, with one value for each row."
            )
        if type(column) is np.ndarray:
            return column
        if not isinstance(column, pd.Series):
            return pd.Series(column, dtype=None if len(column) else float).array
        if self.index is None:
            self.index = column.index
        elif not self.index.equals(column.index):
            raise DataError(
                f"Column {name!r} has a different index from the other series; "
                "align them in a data frame, or pass arrays."
            )
        return column.array


def _is_scalar(column: Any) -> bool:
    sized = hasattr(column, "__len__") and getattr(column, "ndim", None) != 0
    return not sized or isinstance(column, str | bytes)


class _NarwhalsTable(Table):
    def __init__(self, data: Any) -> None:
        import narwhals

        super().__init__()
        try:
            self.frame = narwhals.from_native(data, eager_only=True)
        except narwhals.exceptions.DuplicateError as error:
            raise DataError(f"The data has columns of the same name: {error}") from None
        except TypeError:
            lazy = [name for name in ("collect", "compute") if hasattr(data, name)]
            advice = f"; call .{lazy[0]}() first" if lazy else ""
            raise DataError(
                "data must be a pandas, polars or Arrow table or a mapping of columns, "
                f"not {'a lazy ' if lazy else ''}{type(data).__name__}{advice}."
            ) from None
        self.rows = len(self.frame)
        self.columns = tuple(self.frame.columns)

    def names(self) -> tuple[str, ...]:
        return self.columns

    def array(self, name: str) -> Any:
        import narwhals

        if name not in self.columns:
            return None
        series = self.frame.get_column(name)
        dtype = series.dtype
        if dtype.is_nested():
            raise _nested(name)
        if dtype.is_integer() and series.null_count():
            return pd.arrays.IntegerArray(
                series.fill_null(0).to_numpy(), series.is_null().to_numpy()
            )
        if dtype.is_numeric():
            return series.to_numpy()
        if self.frame.implementation.is_pyarrow():
            return series.to_native().to_pandas().array
        if dtype == narwhals.Enum:
            levels = series.to_native().dtype.categories.to_list()
            return pd.Categorical(series.to_numpy(), levels, ordered=True)
        if dtype == narwhals.Categorical:
            return pd.Categorical(series.to_numpy())
        return series.to_numpy()


def _convert(name: str, array: Any) -> Value | Floats:
    """A column of any type as a value, or as floats that are yet to be searched for NaN."""
    if isinstance(array, pd.arrays.NumpyExtensionArray) and not isinstance(
        array.dtype, pd.StringDtype
    ):
        array = np.asarray(array)
    if isinstance(array.dtype, pd.ArrowDtype) and hasattr(array.dtype.pyarrow_dtype, "ordered"):
        array = array.__arrow_array__().to_pandas().array
    if str(getattr(array.dtype, "pyarrow_dtype", "")) == "string_view":  # Arrow cannot sort these
        array = array.astype("large_string[pyarrow]")
    if isinstance(array, pd.Categorical):
        codes, categories = array.codes.astype(np.intp), array.categories
        levels = categories.to_numpy(None if categories.dtype.kind in "if" else object)
        return Factor(codes, levels, "factor", bool(array.ordered), mask_or_none(codes < 0))
    kind = array.dtype.kind
    if kind == "c":
        raise DataError(f"Column {name!r} has complex numbers; pass their real part or modulus.")
    if kind not in "fiub":
        return _convert_objects(name, array)
    missing = None
    if not isinstance(array, np.ndarray):
        if kind == "f":
            return np.asarray(array.to_numpy(dtype=np.float64, na_value=np.nan))
        missing = mask_or_none(np.asarray(array.isna()))
        filled = array if missing is None else array.fillna(False if kind == "b" else 0)
        array = np.asarray(filled, dtype={"i": np.int64, "u": np.uint64, "b": bool}[kind])
    if kind == "f":
        return np.asarray(array, dtype=np.float64)
    if kind == "b":
        return logical(array, missing)
    return Numbers(array.astype(array.dtype.newbyteorder("="), copy=False), missing, True)


def _convert_objects(name: str, array: Any) -> Value | Floats:
    if isinstance(array, np.ndarray) and array.dtype.kind != "O":
        array = pd.array(array) if array.dtype.kind in "Mm" else array.astype(object)
    try:
        codes, distinct = pd.factorize(array) if type(array) is np.ndarray else array.factorize()
    except (TypeError, NotImplementedError):
        raise _nested(name) from None
    levels = np.asarray(distinct.astype(object))
    codes = codes.astype(np.intp, copy=False)
    missing = mask_or_none(codes < 0)
    content = pd.api.types.infer_dtype(levels)
    if content == "boolean":
        return logical(np.append(levels, False).astype(bool)[codes], missing)
    if content == "integer" and all(abs(level) < 2**63 for level in levels):
        return Numbers(np.append(levels, 0).astype(np.int64)[codes], missing, True)
    if content in _NUMERIC:
        return np.append(levels, np.nan).astype(np.float64)[codes]
    if content == "string":
        order = _text_order(distinct, levels)
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order))
        return Factor(codes, levels, "text").recode(positions, levels[order])
    found = levels.tolist()
    if content not in _DATES:
        found = [v.decode(errors="replace") if type(v) is bytes else level_name(v) for v in found]
    try:
        ordered = sorted(dict.fromkeys(found))
    except TypeError:
        raise DataError(f"Column {name!r} mixes kinds of dates; convert them to one.") from None
    position = dict(zip(ordered, range(len(ordered)), strict=True))
    factor = Factor(codes, levels, "date" if content in _DATES else "text", content in _DATES)
    return factor.recode(np.array([position[v] for v in found], dtype=np.intp), objects(ordered))


def _text_order(distinct: Any, levels: Array) -> Ints:
    """By code point. Arrow sorts UTF-8 bytes, which gives the same order several times faster."""
    if isinstance(distinct, pd.arrays.ArrowExtensionArray):
        return np.asarray(distinct.argsort(), dtype=np.intp)
    return np.array(sorted(range(len(levels)), key=levels.tolist().__getitem__), dtype=np.intp)


def _nested(name: str) -> DataError:
    return DataError(f"Column {name!r} holds lists or the like; give one value a row.")
