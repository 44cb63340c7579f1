"""A logit's rows under fe() as pairs of a success and a failure, for uneven sampling weights.

Which row of a pair succeeded does not depend on their unit's intercept, and the product of their
weights says how many such pairs they stand for. docs/derivations.md has the mathematics.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Floats, Grouping, Ints, Mask
from panelglm._effects.conditioned import (
    Left,
    RowMoments,
    counted_trials,
    partial_trials,
    unit_of,
    within_scale,
)
from panelglm._estimation.score_sums import cells_of
from panelglm._families.base import MOST_LEVERAGE, level_sums
from panelglm._families.binary import LOGISTIC
from panelglm._kernels import OBSERVED, core
from panelglm._rows import ByFit, Rows

Total = Callable[..., Floats]  # of function(rows, *arguments), over the partitions

MOST_PAIRS, MOST_A_ROW = 5_000_000, 16  # the second admits any number of units of 64 rows
MOST_BIAS = 0.5  # standard errors, were all that `_tied_share` finds due to outcomes
MOST_COLUMNS = 100  # that `_tied_share` writes out
UNSEEN = 30  # times what the columns explain: a tie may hold only in some units
SWEEPS = 6  # over several factors; a rough projection is enough to see a tie
BANDS = np.linspace(-2, 2, 9)  # their edges, in standard deviations


def can_pair(rows: Rows) -> ByFit:
    """Whether the rows are whole trials, which make not too many pairs."""
    unit = unit_of(rows.design)
    pairs = rows.reduce(np.bincount(unit.codes, rows.y < 1)[unit.codes] * (rows.y > 0))
    few = pairs <= np.maximum(MOST_PAIRS, MOST_A_ROW * rows.observations(None))
    return few & ~rows.reduce(partial_trials(rows), np.logical_or)


def _paired(unit: Grouping, successes: Ints, failures: Ints) -> tuple[Ints, Ints]:
    """Each of the first rows with each of the second that is in its unit."""
    failures = failures[unit.codes[failures].argsort(kind="stable")]
    counts, owners = np.bincount(unit.codes[failures], None, unit.count), unit.codes[successes]
    partners = counts[owners]
    shifts = (counts.cumsum() - counts)[owners] - (partners.cumsum() - partners)
    places = shifts.repeat(partners) + np.arange(partners.sum())
    return successes.repeat(partners), failures[places]


def _log_weights(rows: Rows) -> tuple[Floats, Floats, Floats]:
    """Of each row's trials; and by unit, their number and their sum."""
    unit, (trials, each) = unit_of(rows.design), counted_trials(rows)
    assert each is not None
    counts = (each > 0) * (1.0 if trials is None else trials.round())
    logs = np.log(np.where(each > 0, each, 1.0))
    sums: Any = [np.bincount(unit.codes, own, unit.count) for own in (counts, counts * logs)]
    return logs, sums[0], sums[1]


def _outcomes(rows: Rows) -> tuple[Floats, Mask]:
    """Each row's successes and failures; and the units that have both."""
    unit, (trials, each) = unit_of(rows.design), counted_trials(rows)
    assert each is not None
    counts = (each > 0) * (1.0 if trials is None else trials) * np.array([rows.y, 1 - rows.y])
    return counts, np.all([np.bincount(unit.codes, own, unit.count) > 0 for own in counts], 0)


def _less_levels(rows: Rows, used: Floats) -> Iterator[Floats]:
    """The columns less their means by the other factors' levels, which would hide the rest."""
    others = [own for own in rows.design.absorbed if own is not unit_of(rows.design)]
    for column in map(np.asarray, rows.design.main.columns):
        for own in others * (SWEEPS if len(others) > 1 else 1):
            means = level_sums(own, used * column) / level_sums(own, used)
            column = column - means[own.codes]
        yield column


def _gaps(rows: Rows, centre: float) -> tuple[Floats, Floats]:
    """By unit: its weight; and each column's means over its successes and failures, then the gap.

    The gap is that between the two means of the log weights, which is free of the unit's own.
    """
    unit, (counts, mixed), logs = unit_of(rows.design), _outcomes(rows), _log_weights(rows)[0]
    sizes = [np.bincount(unit.codes, own, unit.count)[mixed] for own in counts]
    *means, won, lost = (
        np.bincount(unit.codes, own * column, unit.count)[mixed] / size
        for column in chain(_less_levels(rows, counts.sum(axis=0)), [logs])
        for own, size in zip(counts, sizes, strict=True)
    )
    return np.exp((won + lost) / 2 - centre), np.column_stack([*means, won - lost])


def _gap_sums(rows: Rows, centre: float) -> Floats:
    weights, table = _gaps(rows, centre)
    return np.r_[weights.sum(), weights @ weights, weights @ table]


def _gap_products(rows: Rows, centre: float, means: Floats) -> Floats:
    weights, table = _gaps(rows, centre)
    table -= means
    return np.asarray(table.T * weights @ table)


def _gap_bands(rows: Rows, centre: float, means: Floats, sds: Floats) -> Floats:
    """The weights and the weighted gaps, by column and band."""
    weights, table = _gaps(rows, centre)
    *columns, gaps = ((table - means) / sds).T
    bands, sums = BANDS.searchsorted(columns), (weights, weights * gaps)
    return np.array([[np.bincount(b, own, len(BANDS) + 1) for b in bands] for own in sums])


def _tied_share(total: Total, centre: float, columns: int) -> float:
    """Of the log weights' variance within units, what may go with outcomes and predictors.

    It shows in the gaps: along a line in all the columns, or between the bands of any one.
    """
    if not 0 < columns <= MOST_COLUMNS:
        return 1.0
    sums = total(_gap_sums, centre)
    count = sums[0] ** 2 / max(sums[1], 1e-300)  # of evenly weighted units that would tell as much
    if count < 10 * (columns + 1):  # too few to show a tie
        return 1.0
    means = sums[2:] / sums[0]
    covariances = total(_gap_products, centre, means) / sums[0]
    sds = np.sqrt(covariances.diagonal()) + 1e-150
    correlations = covariances / np.outer(sds, sds)
    values, vectors = np.linalg.eigh(correlations[:-1, :-1])
    kept = values > 1e-10
    line = np.sum((correlations[-1, :-1] @ vectors[:, kept]) ** 2 / values[kept])
    shares, gaps = total(_gap_bands, centre, means, sds) / sums[0]
    banded = np.sum(gaps**2 / shares.clip(1e-300), 1).max()
    excess = max(
        explained - (df + margin * np.sqrt(2 * df)) / count  # less what chance may explain
        for explained, df, margin in [(line, kept.sum(), 3), (banded, len(BANDS), 6)]
    )
    return float(np.clip(UNSEEN * excess, 1 / count, 1))


def _weight_sums(rows: Rows) -> Floats:
    (logs, sizes, totals), unit = _log_weights(rows), unit_of(rows.design)
    means, trials = totals / sizes.clip(1), 1.0 if rows.trials is None else rows.trials.round()
    within = np.sum(trials * (logs - means[unit.codes]) ** 2)
    twos = np.sum(2 / sizes[_outcomes(rows)[1]])  # a pair has less say in a longer unit's mean
    return np.array([sizes.sum(), (sizes > 0).sum(), twos, totals.sum(), means @ totals, within])


class WeightSpread(NamedTuple):
    """Of the log weights in all the data."""

    centre: float
    between: float  # the variances
    within: float
    own_share: float  # how far a unit's weight is taken from all its trials, the pair's included

    @classmethod
    def of(cls, total: Total, columns: int) -> "WeightSpread":
        trials, units, twos, logs, of_means, squares = total(_weight_sums)
        centre, within = logs / trials, squares / max(trials - units, 1) + 1e-300
        between = max((of_means + squares) / trials - centre**2 - within, 0.0)
        tied = within * _tied_share(total, centre, columns)
        harmless = MOST_BIAS / np.sqrt(max(twos, 1) * tied / 2)
        return cls(centre, between, within, min(between / (between + tied / 2), harmless))

    def unit_weights(self, rows: Rows, won: Ints, lost: Ints) -> Floats:
        """For each pair, its unit's sum of weights as the unit's trials predict it.

        The pair's own bias the slopes where a row's outcome and predictors move its weight. The
        others alone predict too little, so that heavy units count for more than their weights.
        """
        logs, sizes, totals = _log_weights(rows)
        owners, own = unit_of(rows.design).codes[won], logs[won] + logs[lost] - 2 * self.centre
        others, rest = sizes[owners] - 2, (totals - sizes * self.centre)[owners] - own
        predicted = self.between * rest / (self.between * others.clip(1) + self.within)
        predicted += self.own_share * ((own + rest) / sizes[owners] - predicted)
        return np.asarray(sizes[owners] * np.exp(self.centre + predicted))


class OtherFactor(NamedTuple):
    levels: Grouping
    across: Mask  # the pairs that have two of its levels; the rest is by row
    cells: Ints  # of a unit and a level
    information: Floats  # the level's
    left: Floats  # one less the cell's share of that

    def pulls(self, residuals: Floats) -> Floats:
        """How far each unit has moved the intercepts of its own rows."""
        sums = np.bincount(self.cells, residuals)[self.cells] * (self.information > 1e-100)
        return sums / (self.information * self.left)


class Pairs:
    """Their composite likelihood as a function of each row's predictor, as `Trials` has its own."""

    def __init__(self, rows: Rows, kept: Mask, spread: WeightSpread) -> None:
        assert rows.weights is not None
        self.rows, self.unit, self.size = rows, unit_of(rows.design), len(rows.y)
        self.won, self.lost = _paired(
            self.unit, np.flatnonzero(kept & (rows.y > 0)), np.flatnonzero(kept & (rows.y < 1))
        )
        products = (rows.weights * rows.y)[self.won] * (rows.weights * (1 - rows.y))[self.lost]
        self.weights = products / spread.unit_weights(rows, self.won, self.lost)

    def _differences(self, values: Floats) -> Floats:
        return core.taken(values, self.won) - core.taken(values, self.lost)

    def _by_row(self, values: Floats, sign: float = -1.0) -> Floats:
        """The pairs' values, added to their successes, and with that sign to their failures."""
        won, lost = (np.bincount(own, values, self.size) for own in (self.won, self.lost))
        return won + sign * lost

    def _derivatives(self, eta: Floats, third: bool = False) -> Any:
        """By pair, the value and its derivatives in the difference of the predictors."""
        gaps, ones = self._differences(np.ascontiguousarray(eta))[None], np.ones(len(self.won))
        found = core.family_derivatives(LOGISTIC.kernel, ones, self.weights, gaps, OBSERVED, third)
        return found[0], *(own[0] for own in found[1 : 3 + third])

    def evaluate(self, eta: Floats, left: Left) -> tuple[float, Floats, Floats]:
        """The value, and the gradient and information of these columns' coefficients."""
        values, slopes, bends = self._derivatives(eta)
        gradient = left.sums(self._by_row(slopes))
        information = np.empty((len(gradient), len(gradient)))
        for j, own in enumerate(np.eye(len(gradient))):
            information[j] = -left.sums(self._by_row(bends * self._differences(left.times(own))))
        return float(values.sum()), gradient, (information + information.T) / 2

    def moments(self, eta: Floats) -> RowMoments:
        _, slopes, bends = self._derivatives(eta)
        at = RowMoments(eta, self._by_row(slopes), self._by_row(-bends, 1.0))
        return at._replace(weights=at.weights * within_scale(self.unit, at.weights))

    def _other_factors(self, bends: Floats) -> Iterator[OtherFactor]:
        for levels in self.rows.design.absorbed:
            if levels is not self.unit:
                across = levels.codes[self.won] != levels.codes[self.lost]
                curvatures = self._by_row(-bends * across, 1.0)
                information = level_sums(levels, curvatures)[levels.codes]
                cells = cells_of(self.unit, levels).codes
                leverages = np.bincount(cells, curvatures)[cells] / information
                left = 1 - leverages.clip(0, MOST_LEVERAGE)
                yield OtherFactor(levels, across, cells, information, left)

    def unfitted(self, at: RowMoments) -> Floats:
        """The residuals, as if each unit had had no say in the other factors' intercepts."""
        shares = (own.left for own in self._other_factors(self._derivatives(at.eta)[2]))
        return reduce(np.divide, shares, at.residuals)

    def bias_of_intercepts(self, at: RowMoments, identified: float) -> Floats:
        """In each row's slope, from estimating so many effects of the other factors.

        No likelihood gives its expectations, so each unit's own scores stand in for them.
        """
        _, _, bends, thirds = self._derivatives(at.eta, True)
        bias, counted = np.zeros(len(bends)), 0.0
        for own in self._other_factors(bends):
            levels, pulls = own.levels, own.pulls(at.residuals)
            variances = level_sums(levels, pulls * at.residuals / own.information)[levels.codes]
            spread = (variances[self.won] + variances[self.lost]) * own.across
            bias += bends * self._differences(pulls) + thirds * spread / 2
            counted += np.count_nonzero(np.bincount(levels.codes, own.information > 1e-100))
        return self._by_row(bias) * min(identified / max(counted, 1), 1.0)
