"""Which columns, coded or not, are sums of earlier ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from panelglm._design import Floats, Mask, Matrix
from panelglm._dummies import are_coded, by_cells, row_blocks
from panelglm._rows import Rows

SUSPECT = 1e-7  # of a column's square; if less is new, cross-products cannot say how much
PANEL = 64  # columns that are eliminated between matrix products

Columns = Callable[[Rows], Sequence[Any]]


def independent_columns(products: Floats, squares: Floats) -> Mask:
    """Which columns add to those before them: Cholesky's method, passing over the others."""
    left, floors = products.copy(), SUSPECT * squares
    kept = np.zeros(len(left), bool)
    for first in range(0, len(left), PANEL):
        panel = left[first : first + PANEL, first:]
        for k, row in enumerate(panel):
            row -= panel[:k, k] @ panel[:k]
            kept[first + k] = row[k] > floors[first + k]
            row *= 1 / np.sqrt(row[k]) if kept[first + k] else 0.0
        left[first + PANEL :, first + PANEL :] -= panel[:, PANEL:].T @ panel[:, PANEL:]
    return kept


def _products(rows: Rows, columns_of: Columns) -> Any:
    """Of a column of ones and these, as a sparse matrix."""
    from scipy.sparse import csr_array

    columns, total = columns_of(rows), 0
    plain, sets, size = np.flatnonzero(~are_coded(columns)), by_cells(columns), 1 + len(columns)
    width = 1 + len(plain) + len(sets)
    for own in row_blocks(rows.design.rows, width):
        places = np.zeros((own.stop - own.start, width), np.int32)
        values = np.ones(places.shape)
        for k, j in enumerate(plain.tolist(), 1):
            places[:, k], values[:, k] = 1 + j, columns[j][own]
        for k, ((codes, _, numbers), at) in enumerate(sets, 1 + len(plain)):
            places[:, k] = 1 + at[codes[own]]
            values[:, k] = (places[:, k] > 0) * (1.0 if numbers is None else numbers[own])
        starts = width * np.arange(len(places) + 1)
        x = csr_array((values.ravel(), places.ravel(), starts), (len(places), size))
        total = total + x.T @ x
    return total


def _largest(rows: Rows, columns_of: Columns, *weights: Floats) -> Floats:
    """The size of each of these sums, of ones and the columns."""
    matrix = Matrix((), tuple(columns_of(rows)), True, {})
    sums = (matrix.linear(own, rows.design.rows) for own in weights)
    return np.array([np.abs(own).max(initial=0.0) for own in sums])


def as_sums(
    over_rows: Callable[..., Any], columns_of: Columns, count: int, ones: bool
) -> Floats | None:
    """The last `count` columns' weights on ones and the others. None unless they are such sums."""
    products = over_rows(_products, columns_of).toarray()
    products[0] *= ones
    products[:, 0] *= ones
    given, crossed = products[:-count, :-count], products[:-count, -count:]
    sizes, weights = np.sqrt(products.diagonal()), np.zeros(crossed.shape)
    used = independent_columns(given, given.diagonal())
    for _ in range(2):  # the second time without the columns that only took up rounding
        weights[used] = np.linalg.solve(given[np.ix_(used, used)], crossed[used])
        weights *= np.abs(weights) * sizes[:-count, None] > SUSPECT * sizes[-count:]
        used = np.count_nonzero(weights, axis=1) > 0
    # If one random sum of them is matched in every row, then each is.
    mix = np.random.default_rng(0).uniform(1, 2, count) / np.where(sizes > 0, sizes, 1.0)[-count:]
    sums = np.append(-weights @ mix, mix), np.append(np.zeros(len(given)), mix)
    left, whole = over_rows(_largest, columns_of, *sums, merge=np.maximum.reduce)
    return weights if left <= 1e-11 * whole else None
