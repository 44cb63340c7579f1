"""A logit's rows under fe() as trials, given the successes of each unit."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import MAIN, Design, Floats, Grouping, Ints, Mask
from panelglm._dummies import in_rows, row_blocks
from panelglm._effects.coded_columns import CodesLeft
from panelglm._effects.groups import INTERCEPT_EFFECT
from panelglm._effects.strata import GivenSuccesses
from panelglm._estimation.data import add_each
from panelglm._families.base import Family, level_sums, not_whole
from panelglm._kernels import core
from panelglm._options import SAMPLING
from panelglm._rows import ByFit, Rows

MOST_TRIALS = 5_000_000  # that are written out, unless the rows are nearly as many


def unit_of(design: Design) -> Grouping:
    """The factor with most levels, and so with fewest rows a level."""
    return max(design.absorbed, key=lambda own: own.count)


def other_factors(design: Design) -> list[Grouping]:
    unit = unit_of(design)
    return [own for own in design.absorbed if own is not unit]


def counted_trials(rows: Rows) -> tuple[Floats | None, Floats | None]:
    """How many trials each row is, and their weight; None for ones."""
    if rows.weight_type != SAMPLING or rows.weights is None:
        return rows.weights, None
    return rows.trials, rows.weights / (1.0 if rows.trials is None else rows.trials.clip(1e-300))


def unevenly_weighted(rows: Rows) -> Mask | np.bool_:
    """The rows whose sampling weight is not their unit's. It may then go with their outcome."""
    if (weights := counted_trials(rows)[1]) is None:
        return np.False_
    unit = unit_of(rows.design)
    means = np.bincount(unit.codes, weights) / np.bincount(unit.codes)
    return ~np.isclose(weights, means[unit.codes], rtol=1e-12, atol=0)


def partial_trials(rows: Rows) -> Mask:
    """The rows whose trials or successes are not whole."""
    if (trials := counted_trials(rows)[0]) is None:
        return np.asarray(rows.y != rows.y.round())
    return not_whole(trials) | not_whole(trials * rows.y)


def can_condition(rows: Rows) -> ByFit:
    """Whether the rows are whole trials, not too many, with one weight in each unit."""
    trials = counted_trials(rows)[0]
    few = trials is None or rows.reduce(trials) <= max(MOST_TRIALS, 2 * len(trials))
    return few & ~rows.reduce(partial_trials(rows) | unevenly_weighted(rows), np.logical_or)


def can_stack_trials(rows: Rows) -> bool:
    """Whether every stacked fit has some to write out, and they are not too many together."""
    if (trials := counted_trials(rows)[0]) is None:
        return True
    totals = rows.reduce(trials.round())
    return bool(totals.all() and totals.sum() <= MOST_TRIALS)


def as_strata(rows: Rows, kept: Mask | None = None) -> tuple[Rows, Ints | None]:
    """A row for each trial in these rows, with the unit for strata; and the row that it is from."""
    design, (trials, weights) = rows.design, counted_trials(rows)
    unit, y, main, owners = unit_of(design), rows.y, design.main, None
    if trials is not None or kept is not None:
        counts = np.ones(len(y), np.intp) if trials is None else trials.round().astype(np.intp)
        successes = (y * counts).round()
        counts = counts if kept is None else counts * kept
        owners = np.repeat(np.arange(len(y)), counts)
        places = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        y, unit = 1.0 * (places < successes[owners]), replace(unit, codes=unit.codes[owners])
        weights = None if weights is None else weights[owners]
        offset = None if main.offset is None else main.offset[owners]
        main = replace(main, columns=in_rows(main.columns, owners), offset=offset)
    if weights is not None:  # the same to the last bit, whatever dividing by the trials left
        shared = np.zeros(unit.count)
        shared[unit.codes] = weights
        weights = shared[unit.codes]
    strata = Design(len(y), design.response, {MAIN: main}, unit)
    if weights is not None:
        strata = replace(strata, weights=weights, weight_type=SAMPLING)
    starts = rows.starts
    if starts is not None and owners is not None:
        starts = owners.searchsorted(starts)
    return Rows(strata, y, weights, None, starts), owners


class RowMoments(NamedTuple):
    """Of the conditional likelihood at some predictors, by row."""

    eta: Floats
    residuals: Floats
    # With these weights, least squares within units has nearly the likelihood's information.
    weights: Floats


def within_scale(unit: Grouping, weights: Floats) -> Floats:
    """By row, what makes up for the share of these weights that their unit's mean takes."""
    shared = level_sums(unit, weights * weights) / level_sums(unit, weights) ** 2
    return (1 / (1 - shared.clip(max=0.5)))[unit.codes]


class WrittenLeft(NamedTuple):
    """Columns by rows, less their projections on all the intercepts under these weights."""

    x: Floats
    weights: Floats

    @property
    def products(self) -> Floats:
        size = len(self.x)
        return np.reshape([self.x @ (own * self.weights) for own in self.x], (size, size))

    def times(self, slopes: Floats) -> Floats:
        return slopes @ self.x

    def sums(self, values: Floats) -> Floats:
        return self.x @ values

    def scores(self, slopes: Floats) -> Floats:
        return (self.x * slopes).T


Left = WrittenLeft | CodesLeft


class Trials:
    """The conditional likelihood as a function of each row's predictor."""

    def __init__(self, family: Family, rows: Rows, kept: Mask | None) -> None:
        bare = rows.design.with_parts({MAIN: rows.design.main.with_terms(())})
        self.rows, self.owners = as_strata(rows._replace(design=bare), kept)
        self.strata, self.size = GivenSuccesses(family, self.rows), len(rows.y)

    def _source(self, eta: Floats, x: Floats, trials: Ints | slice) -> core.Source:
        entries, ones = tuple((0, j, -1) for j in range(len(x))), np.ones(len(x))
        weights = None if self.rows.weights is None else self.rows.weights[trials]
        table = self.rows.y[trials], weights, tuple(np.ascontiguousarray(x)), 0 * ones, ones, [eta]
        return core.Source(self.strata.family.kernel, *table, entries, INTERCEPT_EFFECT)

    def _kernel(self, eta: Floats, x: Floats) -> core.BundleSum:
        if self.owners is not None:
            eta, x = eta[self.owners], x[:, self.owners]
        bundles = self.strata.bundles(self._source(eta, x, slice(None)))
        return self.strata.kernel(bundles, self.strata.modes)

    def evaluate(self, eta: Floats, left: Left) -> tuple[float, Floats, Floats]:
        """The value, and the gradient and information of these columns' coefficients."""
        if isinstance(left, WrittenLeft):
            return self._kernel(eta, left.x).evaluate(np.zeros(len(left.x)))
        # Codes are written out for a run of units at a time.
        strata, groups, size = self.strata, self.strata.groups, len(left.products)
        order = np.arange(len(self.rows.y)) if groups.order is None else groups.order
        cuts = groups.starts.searchsorted([own.start for own in row_blocks(len(order), size)])
        total: Any = 0.0, np.zeros(size), np.zeros((size, size))
        for first, last in pairwise(np.unique(np.append(cuts, len(groups.sizes))).tolist()):
            starts = groups.starts[first : last + 1]
            trials, units = (
                order[starts[0] : starts[-1]],
                strata.informative[first:last].nonzero()[0],
            )
            rows = trials if self.owners is None else self.owners[trials]
            source = self._source(eta[rows], left.in_rows(rows), trials)
            units = units[np.diff(starts)[units].argsort(kind="stable")]
            bundles = core.Bundles(source, None, starts - starts[0], units, size, True)
            kernel = strata.kernel(bundles, strata.modes[:, first:last])
            total = add_each([total, kernel.evaluate(np.zeros(size))])
        return total

    def moments(self, eta: Floats) -> RowMoments:
        rows, unit = self.rows, self.strata.groups.grouping
        residuals = self._kernel(eta, np.empty((0, self.size))).row_slopes(np.empty(0))[0]
        sizes = np.abs(residuals)
        weights = sizes * (1 - (sizes if rows.weights is None else sizes / rows.weights)).clip(0)
        # Hajek's approximation, scaled so that the variances in each unit have the right sum.
        weights *= within_scale(unit, weights)
        if self.owners is not None:
            residuals, weights = (
                np.bincount(self.owners, v, self.size) for v in (residuals, weights)
            )
        return RowMoments(eta, residuals, weights)
