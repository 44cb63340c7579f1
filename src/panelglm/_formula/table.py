"""Columns out of the caller's data, without copies where possible."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from .._design import Trace
from .._errors import DataError
from .._kernels import core
from .conversion import as_array, convert, from_narwhals
from .values import Factor, Numbers, Value, mask_or_none

_Summary = TypeVar("_Summary")


class Table:
    """A source of named columns of one length."""

    rows: int
    index: pd.Index | None = None
    whole = True  # false for one partition of the data
    is_new = False  # its ids and levels are matched to a fit's, so that "7" is 7

    def __init__(self) -> None:
        self.traces: dict[str, Trace] = {}  # of the columns that have been read

    def names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def distinct_names(self) -> list[str]:
        """For reading every column. Labels such as 1 and "1" have the same name."""
        names = list(self.names())
        if len(set(names)) < len(names):
            raise _repeated(Counter(names).most_common(1)[0][0])
        return names

    def array(self, name: str) -> Any:
        """A NumPy or pandas array, or None if there is no such column."""
        raise NotImplementedError

    def combine(self, own: _Summary, merge: Callable[[list[_Summary]], _Summary]) -> _Summary:
        """A summary of all the data, from that of these rows. A partition merges it with others."""
        return own

    def opened(self) -> "Table":
        """For one reading, whose traces it collects."""
        return self

    def __contains__(self, name: str) -> bool:
        return self.array(name) is not None

    def column(self, name: str) -> Value:
        array = self.array(name)
        if array is None:
            raise self.unknown(name)
        if type(array) is not np.ndarray or array.dtype != np.float64:
            array = convert(name, array, self.is_new)
            if not isinstance(array, np.ndarray):
                self.traces[name] = _trace_of(name, array)
                return array
        values = np.ascontiguousarray(array).view()
        values.setflags(write=False)
        checksum = core.fingerprint(values)
        if checksum is not None:
            self.traces[name] = Trace(name, checksum, None, values)
            return Numbers(values, None, True)
        self.traces[name] = Trace(name, core.checksum(values))
        return Numbers(values, mask_or_none(np.isnan(values)))

    def traced(self, shared: bool) -> tuple[Trace, ...]:
        """Unless its columns are `shared`, a design has copies, which no edit can reach."""
        traces = tuple(self.traces.values())
        return traces if shared else tuple(trace._replace(shared=None) for trace in traces)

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


def _repeated(name: str) -> DataError:
    return DataError(f"The data has more than one column named {name!r}; rename or drop one.")


def _trace_of(name: str, value: Numbers | Factor) -> Trace:
    if isinstance(value, Factor):
        return Trace(name, core.checksum(value.codes), value.levels)
    gaps = 0 if value.missing is None else core.checksum(value.missing)
    if value.values.dtype == object:
        return Trace(name, gaps, value.values)
    return Trace(name, gaps ^ core.checksum(value.values))


class LabelledColumns(dict[str, Any]):
    """Arrays that keep the index of the frame that they came from."""

    row_labels: pd.Index | None = None


def open_table(data: Any) -> Table:
    if isinstance(data, pd.DataFrame):
        return _PandasTable(data)
    if isinstance(data, Mapping):
        return _MappingTable(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _MappingTable({name: data[name] for name in data.dtype.names})
    return data.opened() if isinstance(data, Table) else _NarwhalsTable(data)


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
            raise _repeated(name)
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
        self.rows = next(iter(lengths), 1 if self.columns else 0)
        if type(columns) is LabelledColumns:
            self.index = columns.row_labels

    def names(self) -> tuple[str, ...]:
        return tuple(self.columns)

    def array(self, name: str) -> Any:
        if name not in self.columns:
            return None
        column = self.columns[name]
        if isinstance(column, Iterator):
            raise DataError(f"Column {name!r} is an iterator; make it a list first.")
        if _is_scalar(column):
            column = [np.asarray(column).item()] * self.rows
        if getattr(column, "ndim", 1) != 1 or isinstance(column, Mapping | set | frozenset):
            raise DataError(
                f"Column {name!r} must be a flat sequence, with one value for each row."
            )
        if type(column) is np.ndarray:
            return column
        if not isinstance(column, pd.Series):
            return as_array(name, column)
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
        self.columns = dict.fromkeys(self.frame.columns)

    def names(self) -> tuple[str, ...]:
        return tuple(self.columns)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def array(self, name: str) -> Any:
        if name not in self.columns:
            return None
        return from_narwhals(name, self.frame.get_column(name))
