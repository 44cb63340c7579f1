"""A logit's rows under fe() as pairs of a success and a failure, for uneven sampling weights.

Which row of a pair succeeded does not depend on their unit's intercept, and the product of their
weights says how many such pairs they stand for. docs/derivations.md has the mathematics.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Floats, Grouping, Ints, Mask
from panelglm._effects.conditioned import Left, RowMoments, partial_trials, unit_of, within_scale
from panelglm._effects.weighted_trials import WeightedTrials
from panelglm._estimation.score_sums import cells_of, paired_within
from panelglm._families.base import MOST_LEVERAGE, level_sums
from panelglm._families.binary import LOGISTIC
from panelglm._kernels import OBSERVED, core
from panelglm._rows import ByFit, Rows

MOST_PAIRS, MOST_A_ROW = 5_000_000, 16  # the second admits any number of units of 64 rows


def can_pair(rows: Rows) -> ByFit:
    """Whether the rows are whole trials, which make not too many pairs."""
    unit = unit_of(rows.design)
    pairs = rows.reduce(np.bincount(unit.codes, rows.y < 1)[unit.codes] * (rows.y > 0))
    few = pairs <= np.maximum(MOST_PAIRS, MOST_A_ROW * rows.observations(None))
    return few & ~rows.reduce(partial_trials(rows), np.logical_or)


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
    """Their composite likelihood as a function of each row's predictor, as `Trials` has its own.

    Each is divided by what its two rows' weights share. A `reading` of the weights gives its log.
    """

    def __init__(self, trials: WeightedTrials, kept: Mask, reading: "Reading") -> None:
        self.rows = rows = trials.rows
        assert rows.weights is not None
        self.trials, self.unit, self.size = trials, trials.unit, len(rows.y)
        self.won, self.lost = paired_within(
            self.unit, np.flatnonzero(kept & (rows.y > 0)), np.flatnonzero(kept & (rows.y < 1))
        )
        products = (rows.weights * rows.y)[self.won] * (rows.weights * (1 - rows.y))[self.lost]
        self.owners = self.unit.codes[self.won]
        self.weights = products / np.exp(reading(self))

    def differences(self, values: Floats) -> Floats:
        return core.taken(values, self.won) - core.taken(values, self.lost)

    def _by_row(self, values: Floats, sign: float = -1.0) -> Floats:
        """The pairs' values, added to their successes, and with that sign to their failures."""
        won, lost = (np.bincount(own, values, self.size) for own in (self.won, self.lost))
        return won + sign * lost

    def _derivatives(self, eta: Floats, third: bool = False) -> Any:
        """By pair, the value and its derivatives in the difference of the predictors."""
        gaps, ones = self.differences(np.ascontiguousarray(eta))[None], np.ones(len(self.won))
        found = core.family_derivatives(LOGISTIC.kernel, ones, self.weights, gaps, OBSERVED, third)
        return found[0], *(own[0] for own in found[1 : 3 + third])

    def evaluate(self, eta: Floats, left: Left) -> tuple[float, Floats, Floats]:
        """The value, and the gradient and information of these columns' coefficients."""
        values, slopes, bends = self._derivatives(eta)
        gradient = left.sums(self._by_row(slopes))
        information = np.empty((len(gradient), len(gradient)))
        for j, own in enumerate(np.eye(len(gradient))):
            information[j] = -left.sums(self._by_row(bends * self.differences(left.times(own))))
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

    def curvatures_along(self, eta: Floats, moves: Floats) -> Floats:
        """By unit, for these moves of its rows' predictors."""
        bends = self._derivatives(eta)[2] * self.differences(moves) ** 2
        return np.asarray(np.bincount(self.owners, -bends, self.unit.count))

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
            bias += bends * self.differences(pulls) + thirds * spread / 2
            counted += np.count_nonzero(np.bincount(levels.codes, own.information > 1e-100))
        return self._by_row(bias) * min(identified / max(counted, 1), 1.0)


Reading = Callable[[Pairs], Floats]
