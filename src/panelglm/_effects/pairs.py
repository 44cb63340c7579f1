"""A logit's rows under fe() as pairs of a success and a failure, for uneven sampling weights.

Which row of a pair succeeded does not depend on their unit's intercept, and the product of their
weights says how many such pairs they stand for. docs/derivations.md has the mathematics.
"""

from collections.abc import Callable, Iterator
from functools import reduce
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

MOST_PAIRS, MOST_A_ROW = 5_000_000, 16  # the second admits any number of units of 64 rows
MOST_BIAS = 0.5  # standard errors, were the weights' variation within units all due to outcomes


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


def _weight_sums(rows: Rows) -> Floats:
    (logs, sizes, totals), unit = _log_weights(rows), unit_of(rows.design)
    means, trials = totals / sizes.clip(1), 1.0 if rows.trials is None else rows.trials.round()
    within = np.sum(trials * (logs - means[unit.codes]) ** 2)
    twos = (sizes == 2) & (np.bincount(unit.codes, trials * rows.y, unit.count).round() == 1)
    return np.array(
        [sizes.sum(), (sizes > 0).sum(), twos.sum(), totals.sum(), means @ totals, within]
    )


class WeightSpread(NamedTuple):
    """Of the log weights in all the data."""

    centre: float
    between: float  # the variances
    within: float
    own_share: float  # of its mean that a unit of two trials is taken to have as its own weight

    @classmethod
    def of(cls, total: Callable[[Callable[[Rows], Floats]], Floats]) -> "WeightSpread":
        """From the `total` of a function over the partitions."""
        trials, units, twos, logs, of_means, squares = total(_weight_sums)
        centre, within = logs / trials, squares / max(trials - units, 1) + 1e-300
        between = max((of_means + squares) / trials - centre**2 - within, 0.0)
        harmless = MOST_BIAS / np.sqrt(max(twos, 1) * within / 2)
        return cls(centre, between, within, min(between / (between + within / 2), harmless))

    def unit_weights(self, rows: Rows, won: Ints, lost: Ints) -> Floats:
        """For each pair, its unit's sum of weights as the unit's other trials predict it.

        The sum itself would bias the slopes where a row's outcome and predictors move its weight.
        """
        logs, sizes, totals = _log_weights(rows)
        owners, own = unit_of(rows.design).codes[won], logs[won] + logs[lost] - 2 * self.centre
        others, rest = sizes[owners] - 2, (totals - sizes * self.centre)[owners] - own
        predicted = self.between * rest / (self.between * others.clip(1) + self.within)
        predicted = np.where(others > 0, predicted, self.own_share * own / 2)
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
