"""Rows of weight zero are taken out before anything else is read, so they may hold anything."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from .._design import Mask, Trace
from .table import Table
from .values import Factor, Numbers, Value


def weightless_rows(table: Table, weights: str | None) -> Mask | None:
    """None if there are none."""
    value = None if weights is None else table.column(weights)
    if isinstance(value, Numbers):
        zero = value.floats == 0
    elif isinstance(value, Factor) and value.kind == "logical":
        zero = value.codes == 0
    else:
        return None  # other columns are refused later
    if value.missing is not None:
        zero &= ~value.missing
    return zero if zero.any() else None


class SomeRows(Table):
    """Of another table, under their labels there."""

    def __init__(self, table: Table, kept: Mask) -> None:
        super().__init__()
        self.table, self.kept, self.whole = table, np.flatnonzero(kept), table.whole
        self.rows = len(self.kept)
        self.index = pd.Index(self.kept) if table.index is None else table.index[self.kept]

    def names(self) -> tuple[str, ...]:
        return self.table.names()

    def __contains__(self, name: str) -> bool:
        return name in self.table

    def column(self, name: str) -> Value:
        return self.table.column(name).take(self.kept)

    def traced(self, shared: bool) -> tuple[Trace, ...]:
        return self.table.traced(shared=False)

    def combine(self, own: Any, merge: Callable[[list[Any]], Any]) -> Any:
        return self.table.combine(own, merge)
