"""Exact quantiles and counts of distinct values, of data that may lie in several partitions."""

import numpy as np
import pandas as pd

from .._design import Floats, Ints
from .table import Table

_PIVOTS = 10_000


def count_distinct(table: Table, values: Floats, enough: int) -> int:
    """The number of distinct values, or any number from `enough` up if there are that many."""
    distinct = pd.unique(values[:1000])
    if len(distinct) < enough:
        distinct = pd.unique(values)
    return len(table.combine(distinct[:enough], _union))


def quantiles(table: Table, values: Floats, shares: Floats) -> Floats:
    """As R's default: linear between the order statistics. The data must have a value."""
    places = (table.combine(len(values), sum) - 1) * shares
    below = np.floor(places).astype(np.intp)
    ranks = np.concatenate([below, np.ceil(places).astype(np.intp)])
    low, high = np.split(_order_statistics(table, np.sort(values), ranks), 2)
    return np.where(low == high, low, (1 - (places - below)) * low + (places - below) * high)


def _order_statistics(table: Table, ordered: Floats, ranks: Ints) -> Floats:
    """Counts at shared pivots bracket each rank, and only the values in the brackets travel."""
    if table.whole:
        return ordered[ranks]
    pivots = table.combine(_thinned(ordered), _thinned_union)
    reached = table.combine(ordered.searchsorted(pivots, "right"), np.add.reduce)
    upper = reached.searchsorted(ranks, "right")  # the first pivot at or past each rank
    floors, passed = np.append(-np.inf, pivots)[upper], np.append(0, reached)[upper]
    starts, stops = ordered.searchsorted(floors, "right"), ordered.searchsorted(pivots[upper])
    own = {
        k: ordered[start:stop] for k, (start, stop) in enumerate(zip(starts, stops, strict=True))
    }
    inside = table.combine(own, _sorted_by_key)
    steps = (ranks - passed).tolist()
    return np.array(
        [
            inside[k][step] if step < len(inside[k]) else pivots[upper[k]]
            for k, step in enumerate(steps)
        ]
    )


def _thinned(ordered: Floats) -> Floats:
    """Evenly spaced values, the largest among them."""
    return ordered[:: -(len(ordered) // _PIVOTS + 1)][::-1]


def _union(parts: list[Floats]) -> Floats:
    return np.unique(np.concatenate(parts))


def _thinned_union(parts: list[Floats]) -> Floats:
    return _thinned(_union(parts))


def _sorted_by_key(parts: list[dict[int, Floats]]) -> dict[int, Floats]:
    return {key: np.sort(np.concatenate([part[key] for part in parts])) for key in parts[0]}
