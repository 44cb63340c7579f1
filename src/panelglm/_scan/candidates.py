"""The candidates of a scan: where they come from, and a block of them in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from panelglm._batch.columns import MatrixColumns, is_matrix, open_matrix
from panelglm._design import Floats, Ints, Mask
from panelglm._errors import DataError, ModelError
from panelglm._formula.conversion import convert
from panelglm._formula.table import Table, open_table
from panelglm._formula.values import Numbers


class Candidates(NamedTuple):
    """Some of them, on the null model's rows."""

    places: Ints  # in the scan
    values: Floats  # candidates by rows, NaN where missing
    centre: Floats
    scale: Floats
    gaps: Floats  # how many rows are missing

    def take(self, chosen: Mask | Ints | slice) -> "Candidates":
        if isinstance(chosen, np.ndarray) and chosen.dtype == bool and chosen.all():
            return self
        return Candidates._make(own[chosen] for own in self)

    def standardised(self) -> Floats:
        values = self.values - self.centre[:, None]
        values *= self.scale[:, None]
        return values


class TableColumns(MatrixColumns):
    """Those of a table. One that is not numbers is all missing, and its reason is in `faults`."""

    def __init__(self, table: Table, names: Sequence[str], faults: dict[str, str]) -> None:
        self.table, self.names, self.faults = table, names, faults
        self.rows, self.count = table.rows, len(names)

    @property
    def column_bytes(self) -> float:
        return 8 * self.rows

    @property
    def by_rows(self) -> bool:
        return False

    def part(self, span: slice) -> MatrixColumns:
        return TableColumns(self.table, self.names[span], self.faults)

    def view(self, span: slice) -> Floats:
        block = np.empty((len(names := self.names[span]), self.rows))
        for column, name in zip(block, names, strict=True):
            try:
                column[:] = _numbers(name, self.table.array(name))
            except DataError as error:
                column[:], self.faults[name] = np.nan, str(error)
        return block


def _numbers(name: str, array: Any) -> Any:
    """A factor of two levels is the dummy of the second, as in a formula."""
    value = convert(name, array)
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Numbers):
        numbers = value.values
    else:
        levels = np.unique(value.codes if value.missing is None else value.codes[~value.missing])
        if len(levels) > 2:
            raise DataError(
                f"The candidate is a factor of {len(levels)} levels, and a scan adds one column; "
                "code it as numbers, or test it with drop1()."
            )
        numbers = value.codes == levels.max(initial=0)
    return numbers if value.missing is None else np.where(value.missing, np.nan, numbers)


def candidate_names(given: Any) -> list[str] | None:
    """None if they are a matrix or a frame."""
    if len(getattr(given, "shape", ())) == 2:
        return None
    names = list(given) if pd.api.types.is_list_like(given) else [given]
    if not all(isinstance(name, str) for name in names):
        raise ModelError(
            "candidates must be a list of column names, or a matrix or frame with a row for each "
            "row of the data and a column for each candidate."
        )
    return names


def open_candidates(
    given: Any, names: list[str] | None, table: Table, faults: dict[str, str]
) -> tuple[MatrixColumns, pd.Index]:
    """And their labels. `faults` is filled in as they are read."""
    if is_matrix(given):
        columns = open_matrix(given, "candidates", table.rows)
        return columns, pd.RangeIndex(columns.count)
    if names is None:
        table = _aligned(open_table(given), table, isinstance(given, pd.DataFrame))
        names = table.distinct_names()
    for name in names:
        if name not in table:
            raise table.unknown(name)
    labels = given.columns if isinstance(given, pd.DataFrame) else pd.Index(names, dtype=object)
    return TableColumns(table, names, faults), labels


def _aligned(own: Table, data: Table, labelled: bool) -> Table:
    if own.rows != data.rows:
        raise DataError(
            f"candidates has {own.rows:,} rows and the data has {data.rows:,}. It needs a row for "
            "each row of the data, in the same order, complete or not."
        )
    first, second = (pd.RangeIndex(t.rows) if t.index is None else t.index for t in (own, data))
    if labelled and not first.equals(second):
        raise DataError(
            "candidates has a different index from the data, so their rows may not match; align "
            "them with .loc[data.index], or pass .to_numpy() to match them by position."
        )
    return own
