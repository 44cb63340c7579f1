"""The likelihood of independent rows whose large factors stay codes, and their aliasing."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Mask
from panelglm._dummies import are_coded, by_cells
from panelglm._estimation.basis import ALIASED, NEARLY_COLLINEAR, Basis
from panelglm._estimation.layout import Entry
from panelglm._estimation.likelihood import Likelihood, Settings, Squares
from panelglm._estimation.spans import independent_columns
from panelglm._families.continuous import LEAST_SQUARES
from panelglm._kernels import core


class CodedColumns:
    """Columns, and the coefficient that each entry is, sorted into the ordinary and the coded."""

    def __init__(
        self, columns: tuple[Any, ...], centre: Floats, scale: Floats, entries: tuple[Entry, ...]
    ) -> None:
        predictor, column, level = np.array(entries, np.intp).T
        coded = np.append(are_coded(columns), False)
        coded[column[level >= 0]] = False  # an ordinal model's nominal terms follow the outcome
        self.size, self.plain = len(entries), np.flatnonzero(~coded[column])
        kept, renumbered = np.flatnonzero(~coded[:-1]), np.append((~coded[:-1]).cumsum() - 1, -1)
        self.columns = tuple(np.asarray(columns[j]) for j in kept), centre[kept], scale[kept]
        self.entries = [(predictor[e], renumbered[column[e]], level[e]) for e in self.plain]
        self.feeds, sets = [], by_cells(columns)
        for k in np.unique(predictor).tolist():
            own = np.flatnonzero(coded[column] & (predictor == k))
            entry = np.full(len(coded), -1)
            entry[column[own]] = own
            self.feeds += [
                (cells.codes, cells.values, entry[at], scale[at], k)
                for cells, at in sets
                if entry[at].max() >= 0
            ]

    def kernel(
        self, family: Any, y: Floats, weights: Floats | None, offsets: Any, starts: Any = None
    ) -> core.CodedSum:
        source = core.Source(family, y, weights, *self.columns, offsets, self.entries)
        return core.CodedSum(source, self.plain, self.feeds, self.size, starts)

    def entries_by_row(self, slopes: Floats, y: Floats, spare: int = 0) -> tuple[Any, Floats]:
        """Each row's entries, and their columns times its slopes; then some spare places."""
        (columns, centre, scale), count = self.columns, len(self.plain) + len(self.feeds) + spare
        values, places = np.empty((len(y), count)), np.empty((len(y), count), np.int32)
        for k, (predictor, j, level) in enumerate(self.entries):
            x = 1.0 if j < 0 else (columns[j] - centre[j]) * scale[j]
            values[:, k], places[:, k] = slopes[predictor] * x, self.plain[k]
            if level >= 0:
                values[:, k] *= y == level
        for k, (codes, x, entry, own, predictor) in enumerate(self.feeds, len(self.plain)):
            values[:, k] = slopes[predictor] * (own * (entry >= 0))[codes]
            values[:, k] *= 1.0 if x is None else x
            places[:, k] = entry.clip(0)[codes]
        return places, values

    def scores(self, slopes: Floats, y: Floats) -> Any:
        """A sparse matrix of rows by entries, from each row's slopes in its predictors."""
        from scipy.sparse import csr_array

        places, values = self.entries_by_row(slopes, y)
        starts = places.shape[1] * np.arange(len(y) + 1)
        return csr_array((values.ravel(), places.ravel(), starts), (len(y), self.size))

    def forms(self, matrix: Floats, rows: int) -> Floats:
        """x' matrix x for each row's x, in one predictor."""
        places, values = self.entries_by_row(np.ones((1, rows)), np.zeros(rows))
        count, plain = len(self.plain), self.plain
        x = values[:, :count]
        total = np.einsum("ij,ij->i", x @ matrix[np.ix_(plain, plain)], x)
        for at, own in zip(places.T[count:], values.T[count:], strict=True):
            products = matrix[at[:, None], places] * values
            total += own * (products.sum(axis=1) + products[:, :count].sum(axis=1))
        return total


def coded_columns(likelihood: Likelihood) -> CodedColumns:
    bases = likelihood.layout.bases.values()
    centre, scale = (np.concatenate([basis[k] for basis in bases]) for k in range(2))
    return CodedColumns(likelihood.columns, centre, scale, likelihood.layout.entries)


def part_columns(likelihood: Likelihood, part: str) -> CodedColumns:
    """One part's, after its intercept, for a single predictor."""
    basis = likelihood.layout.bases[part]
    columns = basis.columns(likelihood.rows.design.part(part).columns)
    entries = tuple((0, j, -1) for j in range(-basis.intercept, len(columns)))
    return CodedColumns(columns, basis.centre, basis.scale, entries)


def sparse_scores(likelihood: Likelihood, slopes: Floats) -> Any:
    """Rows by params, from each row's slopes in its predictors."""
    scores, mapping = (
        coded_columns(likelihood).scores(slopes, likelihood.y),
        likelihood.layout.mapping,
    )
    return scores if mapping is None else scores @ type(scores)(mapping)


class CodedLikelihood(Likelihood):
    @cached_property
    def table(self) -> CodedColumns:
        return coded_columns(self)

    def kernel(self) -> core.CodedSum:
        own = self.family.kernel, self.y, self.weights, self.offsets, self.rows.starts
        return self.table.kernel(*own)

    def objective(self, settings: Settings) -> core.Objective:
        return self.assemble(self.kernel)

    def predictors(self, params: Floats) -> Floats:
        return self.kernel().predictors(self.layout.for_kernel(params))

    def scores(self, params: Floats, settings: Settings) -> tuple[Any, Grouping | None]:
        """As a sparse matrix."""
        slopes = self.family.derivatives(self.y, self.weights, self.predictors(params))[1]
        return sparse_scores(self, slopes), None


def least_squares(
    likelihood: Likelihood, part: str, coefficients: Floats, rows: Mask | None = None
) -> Squares:
    """Of a part's columns in these rows, at these coefficients, for a response of zero."""
    weights = likelihood.weights_for(part, rows)
    if part == MAIN and (within := likelihood.squares_within(coefficients, weights)):
        return within
    return pooled_squares(likelihood, part, coefficients, weights)


def pooled_squares(
    likelihood: Likelihood, part: str, coefficients: Floats, weights: Floats | None
) -> Squares:
    table = part_columns(likelihood, part)
    kernel = table.kernel(LEAST_SQUARES.kernel, np.zeros(len(likelihood.y)), weights, ())
    value, gradient, products = kernel.evaluate(coefficients)
    return value, gradient, products, products.diagonal()


def without_aliased(
    plain: Basis, least_squares: Callable[[Floats], Any], dense: bool
) -> Basis | None:
    """None if columns are nearly collinear but not aliased, which only their rows can resolve.

    Columns that are `dense` can be made orthogonal from their rows, so for them less is too near.
    """
    from scipy.linalg import cho_factor, cho_solve

    products, squares = least_squares(np.zeros(len(plain.transform)))[2:]
    kept, sizes = independent_columns(products, squares), np.sqrt(squares)
    suspects = ~kept & (sizes > 0)
    try:
        factor = cho_factor(products[np.ix_(kept, kept)])
    except np.linalg.LinAlgError:  # each adds a little to those before, yet together they repeat
        return None
    if dense and (factor[0].diagonal() < NEARLY_COLLINEAR * sizes[kept]).any():
        return None
    if suspects.any():
        # If one random sum of them lies among the kept columns, then each does.
        mix = np.zeros(len(kept))
        mix[suspects] = np.random.default_rng(0).uniform(1, 2, suspects.sum()) / sizes[suspects]
        gradient = -products @ mix
        for _ in range(3):  # each pass over the rows recovers digits that the products lost
            mix[kept] += cho_solve(factor, gradient[kept])
            value, gradient = least_squares(mix)[:2]
            if -2 * value <= ALIASED**2:
                break
        else:
            return None
    return plain.keeping(kept)
