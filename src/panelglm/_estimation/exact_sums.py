"""Sums of columns that nearly cancel, as a dummy's date does against the dummy.

Rounding that differs by row lies outside the columns' span. Along a direction of separation nothing
else is left to fit, so the solver would follow it for ever. Ozaki's splitting avoids it: the
leading bits of the columns and weights have exact sums, and the rest is too small to matter.
"""

from typing import Any

import numpy as np

from panelglm._design import Floats, Matrix
from panelglm._dummies import Dummy, any_coded, are_coded, by_cells, in_rows, row_blocks


def _power_above(sizes: Floats) -> Floats:
    return np.asarray(2.0 ** np.frexp(sizes)[1])


def _leading(values: Floats, powers: Any) -> Floats:
    unit = powers * 2.0**-22
    return np.asarray(np.rint(values / unit) * unit)


def _split(columns: tuple[Any, ...]) -> tuple[list[Any], list[Any], Floats]:
    """Their leading bits, the rest, and the powers of two from which those bits count."""
    high, low, powers = list(columns), list(columns), np.empty(len(columns))

    def parts(values: Floats, places: Any) -> tuple[Floats, Floats]:
        powers[places] = power = _power_above(np.abs(values).max())
        return (leading := _leading(values, power)), values - leading

    for j in np.flatnonzero(~are_coded(columns)):
        high[j], low[j] = parts(columns[j], j)
    for cells, places in by_cells(columns):
        values = np.ones(len(cells.codes)) if cells.values is None else cells.values
        for part, own in zip((high, low), parts(values, places[places >= 0]), strict=True):
            shared = cells._replace(values=own)
            for code in np.flatnonzero(places >= 0).tolist():
                part[places[code]] = Dummy(shared, code)
    return high, low, powers


def _sums(weights: Floats, columns: list[Any]) -> Floats:
    if not any_coded(columns):
        return weights @ np.array(columns)
    matrix = Matrix((), tuple(columns), False, {})
    return np.array([matrix.linear(own, len(columns[0])) for own in weights])


def exact_sums(weights: Floats, columns: tuple[Any, ...], less: Floats) -> Floats:
    """weights @ columns, less a constant each, with only the rounding of so small a result."""
    sums = np.empty((len(weights), len(columns[0])))
    for rows in row_blocks(sums.shape[1], 64) if len(weights) else ():
        high, low, powers = _split(in_rows(columns, rows))
        largest = _power_above(np.abs(weights * powers).max(axis=1, keepdims=True))
        coarse = _leading(weights, largest / powers)
        sums[:, rows] = _sums(coarse, high) - less[:, None]
        sums[:, rows] += _sums(weights - coarse, high) + _sums(weights, low)
    return sums
