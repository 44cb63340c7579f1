"""The estimating equations of gee(), from rows that are whitened a few units at a time."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Ints
from panelglm._effects.correlations import CORRELATIONS, Correlation
from panelglm._effects.pooled import PooledLikelihood
from panelglm._estimation.coded import CodedLikelihood, part_columns
from panelglm._estimation.layout import block_diagonal
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._kernels import core

RUN = 16_384  # numbers that are whitened at a time, and so stay in cache
# A run of coded rows is short where that spares it most of the columns.
SHORT_RUN, LONG_RUN, MANY_COLUMNS = 128, 2048, 200
LONG_UNIT = 1024  # rows; more than an unstructured correlation may have


class EstimatingEquations(NamedTuple):
    """At some params, with the correlation that their residuals give."""

    params: Floats
    value: float  # the quasi-likelihood of independent rows
    dispersion: float
    correlation: Floats
    scores: Any  # by unit; a sparse matrix where the columns are coded
    gradient: Floats
    information: Floats


class WorkingRows(NamedTuple):
    """What the kernel takes, on the sorted rows."""

    correlation: Floats
    roots: Floats
    residuals: Floats


class GeeLikelihood(Likelihood):
    """Its objective is that of independent rows, and its scores are the estimating equations'."""

    latest: EstimatingEquations | None = None

    @cached_property
    def correlation(self) -> Correlation:
        term = self.rows.design.correlated
        assert term is not None
        return CORRELATIONS[term.structure](self.rows)

    def __getstate__(self) -> dict[str, Any]:
        return {k: own for k, own in vars(self).items() if k not in ("correlation", "whitener")}

    @abstractmethod
    def _sums(self, at: WorkingRows) -> tuple[Any, Floats]:
        """The units' scores; and the lower triangle of the products of the columns and residual."""

    def _working_rows(self, params: Floats) -> WorkingRows:
        roots, residuals = map(self.correlation.sorted, self.standardised_rows(params)[1:])
        return WorkingRows(self.solved(params).correlation, roots, residuals)

    def _cuts(self, rows: int) -> Ints:
        """The first unit of each run of about so many rows, and then their number."""
        starts = self.correlation.starts
        cuts = starts.searchsorted(np.arange(0, starts[-1], rows))
        return np.unique(np.append(cuts, len(starts) - 1))

    def equations(self, params: Floats, exact: float = 0.0) -> EstimatingEquations | None:
        """None where a mean is out of range. Up to a dispersion of `exact` they are rounding."""
        if (latest := self.latest) is not None and np.array_equal(latest.params, params):
            return latest
        values, *by_row = self.standardised_rows(params)
        working, size = self.correlation, self.layout.coefficients
        roots, residuals = map(working.sorted, by_row)
        value, dispersion = float(values.sum()), float(residuals @ residuals) / working.size
        if not np.isfinite(value + dispersion):
            return None
        scale = working.emphasis * (dispersion**-0.5 if dispersion > exact else 0)
        correlation = working.estimate(residuals * scale)
        scores, products = self._sums(WorkingRows(correlation, roots, residuals))
        lower = np.tril(products[:size, :size])
        sums = scores, products[size, :size], lower + np.tril(lower, -1).T
        sums = self._with_theta(params, *sums) if self.family.shaped else sums
        self.latest = latest = EstimatingEquations(params, value, dispersion, correlation, *sums)
        return latest

    def _with_theta(
        self, params: Floats, scores: Any, gradient: Floats, information: Floats
    ) -> tuple[Any, Floats, Floats]:
        """It stays at the pooled estimate, on which the equations' mean does not depend."""
        _, d1, d2 = self.family.derivatives(self.y, self.weights, self.predictors(params))
        units, curvature = self.rows.design.groupings[0], max(abs(d2[-1].sum()), 1e-300)
        return (
            self._beside(scores, core.sum_by_code(d1[-1][:, None], units.codes, units.count)),
            np.append(gradient, 0.0),
            block_diagonal([information, np.full((1, 1), curvature)]),
        )

    def _beside(self, scores: Any, more: Floats) -> Any:
        return np.hstack([scores, more])

    def solved(self, params: Floats) -> EstimatingEquations:
        found = self.equations(params)
        assert found is not None
        return found

    def scores(self, params: Floats, settings: Settings) -> tuple[Floats, Grouping | None]:
        return self.solved(params).scores, self.rows.design.groupings[0]


class WrittenGee(GeeLikelihood, PooledLikelihood):
    @cached_property
    def whitener(self) -> core.CorrelatedRows:
        working, basis = self.correlation, self.layout.bases[MAIN]
        columns = tuple(map(working.sorted, self.columns))
        return working.kernel(columns, basis[:2], basis.intercept, working.starts)

    def _blank_sums(self) -> Floats:
        """For the units' scores, and below them the cross-products."""
        width = self.whitener.width
        return np.zeros((len(self.correlation.starts) - 1 + width, width))

    def _runs(self, at: WorkingRows, sums: Floats) -> Iterator[Floats]:
        """The whitened rows of a few units at a time, each in the memory of the last."""
        kernel, starts = self.whitener, self.correlation.starts
        cuts = self._cuts(max(RUN // kernel.width, 256))
        memory = np.empty(np.diff(starts[cuts]).max() * kernel.width + 8)
        skipped = -memory.ctypes.data % 64 // 8  # so that no vector straddles two cache lines
        buffer = memory[skipped : skipped - 8].reshape(-1, kernel.width)
        for first, last in pairwise(cuts.tolist()):
            run = buffer[: starts[last] - starts[first]]
            if not kernel.whiten(*at, first, last, run, sums):
                raise self.correlation.not_definite(at.correlation)
            yield run

    def _sums(self, at: WorkingRows) -> tuple[Any, Floats]:
        filled = self._blank_sums()
        deque(self._runs(at, filled), maxlen=0)
        scores, products = np.split(filled, [len(self.correlation.starts) - 1])
        return scores[:, : self.layout.coefficients], products

    def whitened(self, params: Floats) -> tuple[Floats, Ints | None]:
        runs = self._runs(self._working_rows(params), self._blank_sums())
        rows = np.concatenate([run[:, : self.layout.coefficients + 1].copy() for run in runs])
        return rows, self.correlation.order


class CodedRun(NamedTuple):
    """A few units, in the columns that their rows touch and then the residual."""

    rows: slice  # of the sorted ones
    places: Ints  # of those columns among all
    whitened: Floats | None  # None for a long unit
    scores: Floats  # by unit, without the residual
    products: Floats  # the lower triangle


class CodedGee(GeeLikelihood, CodedLikelihood):
    @cached_property
    def _entries(self) -> tuple[Ints, Floats]:
        """The places and values of each sorted row's."""
        table, order = part_columns(self, MAIN), self.correlation.sorted
        places, values = table.entries_by_row(np.ones((1, len(self.y))), self.y)
        return order(places), order(values)

    def _runs(self, at: WorkingRows, longest: float) -> Iterator[CodedRun]:
        """A unit of more rows than the `longest` is a run of its own, and stays sparse."""
        starts, many = self.correlation.starts, self.layout.coefficients > MANY_COLUMNS
        long = np.diff(starts) > longest
        cuts = self._cuts(SHORT_RUN if many else LONG_RUN), long.nonzero()[0], long.nonzero()[0] + 1
        for first, last in pairwise(np.unique(np.concatenate(cuts)).tolist()):
            yield (self._sparse_run if long[first] else self._run)(at, starts[first : last + 1])

    def _touched(self, rows: slice) -> tuple[Ints, Ints, Floats]:
        """A run's `places`; and for its rows' entries, which of those they are, and the values."""
        places, values = self._entries[0][rows], self._entries[1][rows]
        touched, cells = np.unique(places.ravel(), return_inverse=True)
        return np.append(touched, self.layout.coefficients), cells.reshape(places.shape), values

    def _run(self, at: WorkingRows, starts: Ints) -> CodedRun:
        rows, working, units = slice(starts[0], starts[-1]), self.correlation, len(starts) - 1
        places, cells, values = self._touched(rows)
        count, length = len(places) - 1, len(cells)
        cells = cells * length + np.arange(length)[:, None]
        columns = np.bincount(cells.ravel(), values.ravel(), count * length)
        scaling = np.zeros(count), np.ones(count)
        kernel = working.kernel(list(columns.reshape(count, length)), scaling, False, starts)
        run, sums = (np.zeros((n, kernel.width)) for n in (length, units + kernel.width))
        given = at.correlation, at.roots[rows], at.residuals[rows]
        if not kernel.whiten(*given, 0, units, run, sums):
            raise working.not_definite(at.correlation)
        own = slice(count + 1)
        return CodedRun(rows, places, run[:, own], sums[:units, :count], sums[units:][own, own])

    def _sparse_run(self, at: WorkingRows, starts: Ints) -> CodedRun:
        from scipy.sparse import csr_array

        rows = slice(*starts)
        places, cells, values = self._touched(rows)
        values = np.column_stack([values * at.roots[rows, None], at.residuals[rows]])
        cells = np.column_stack([cells, np.full(len(cells), len(places) - 1)])
        firsts = np.arange(0, cells.size + 1, cells.shape[1])
        z = csr_array((values.ravel(), cells.ravel(), firsts), (len(cells), len(places)))
        products = self.correlation.unit_products(at.correlation, rows, z)
        return CodedRun(rows, places, None, products[-1:, :-1], products)

    def _sums(self, at: WorkingRows) -> tuple[Any, Floats]:
        from scipy.sparse import csr_array

        size = self.layout.coefficients
        products, entries = np.zeros((size + 1, size + 1)), []
        for run in self._runs(at, LONG_UNIT):
            products[np.ix_(run.places, run.places)] += run.products
            present = run.scores != 0
            entries.append((run.scores[present], run.places[present.nonzero()[1]], present.sum(1)))
        values, places, counts = map(np.concatenate, zip(*entries, strict=True))
        scores = csr_array((values, places, np.append(0, counts.cumsum())), (len(counts), size))
        return scores, products

    def _beside(self, scores: Any, more: Floats) -> Any:
        from scipy.sparse import csr_array, hstack

        return csr_array(hstack([scores, csr_array(more)]))

    def whitened(self, params: Floats) -> tuple[Floats, Ints | None]:
        whole = np.zeros((self.correlation.starts[-1], self.layout.coefficients + 1))
        for run in self._runs(self._working_rows(params), np.inf):
            whole[run.rows, run.places] = run.whitened
        return whole, self.correlation.order

    def whitened_products(self, params: Floats, clusters: Grouping) -> Floats | None:
        width, codes = self.layout.coefficients + 1, self.correlation.sorted(clusters.codes)
        products = np.zeros((clusters.count, width, width))
        for run in self._runs(self._working_rows(params), LONG_UNIT):
            for cluster in np.unique(codes[run.rows]):
                own = None if run.whitened is None else run.whitened[codes[run.rows] == cluster]
                square = run.products if own is None else own.T @ own
                products[cluster][np.ix_(run.places, run.places)] += square
        return products
