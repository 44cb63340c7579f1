"""The negative binomial, and the bias that absorbed intercepts give it."""

import math
from typing import NamedTuple

import numpy as np

from panelglm._design import Floats, Grouping
from panelglm._families.base import Family, level_sums
from panelglm._families.counts import Counts, Poisson
from panelglm._families.glm import WithExpectedInformation
from panelglm._families.links import IDENTITY, LOG, SQRT
from panelglm._rows import ByFit, Outcome

# From simulations; docs/derivations.md has the formulas.
FADING = 6.0  # the events that halve a unit's gain, over its total's theta
LEFT_BY_OTHERS, LEFT_BY_UNITS = 0.4, 0.1


class NegativeBinomial(Counts, WithExpectedInformation):
    """With variance mu + mu^2 / theta."""

    likelihood_kernel = "NEGBIN"
    links = (LOG, SQRT, IDENTITY)
    has_theta, bounded_parameters = True, 1

    def has_on_boundary(self, other: Family) -> bool:
        return other.same_as(Poisson(other.name, self.link))

    def intercept_bias(
        self, y: Floats, weights: Floats, predictors: Floats, curvature: Floats, levels: Grouping
    ) -> tuple[Floats, Floats]:
        """The log-probability of each level's total at its own mean, less the Poisson's.

        Taking that away conditions on the total. The total is taken as negative binomial, with the
        information that the rows have, which is exact where their means are equal.
        """
        own, codes = self._by_level(y, weights, predictors, levels), levels.codes
        total, size, slopes = own.total, own.size, np.zeros_like(predictors)
        (high, high_slope), (low, low_slope) = map(_stirling_error, (total + size, size))
        value = high - low - 0.5 * np.log1p(total / size)
        slope = 0.5 * total / (total + size) + size * (high_slope - low_slope)
        slopes[1] = (slope * (1 / own.kept + 1 / own.lost))[codes] * own.moving
        value = (value / own.kept)[codes] * own.information
        if self.link.multiplicative:
            eta = np.where(own.information > 0, predictors[0], 0.0)
            eta -= (level_sums(levels, own.information * eta) / own.kept)[codes]
            slopes[0] = own.steeper[codes] * own.information * eta
            value += slopes[0] * eta / 2
        return slopes, value

    def bias_beside(
        self, y: Floats, weights: Floats, predictors: Floats, levels: Grouping, unit: Grouping
    ) -> tuple[Floats, Floats]:
        """A unit with a single event says nothing of theta, and so must bring no bias.

        Its rows' information gains 1 / its total's theta to that end; with many events, nothing.
        """
        own, slopes = self._by_level(y, weights, predictors, unit), np.zeros_like(predictors)
        gain = 1 / (own.size + (own.total - 1).clip(0) / FADING)
        gained = own.information * gain[unit.codes]
        kept, more = level_sums(levels, own.information), level_sums(levels, gained)
        slopes[1] = -gained * (own.size * gain)[unit.codes] / (2 * (kept + more))[levels.codes]
        return slopes, (np.log1p(more / kept) / (2 * kept))[levels.codes] * own.information

    def steepening(self, y: Floats, weights: Floats, predictors: Floats, unit: Grouping) -> Floats:
        own = self._by_level(y, weights, predictors, unit)
        observed = 1 - own.total / (own.total + own.size) / (own.size + 1)
        shares = np.array([own.steeper * self.link.multiplicative, observed])
        return np.asarray(shares[:, unit.codes] * own.information)

    def theta_doubt(self, theta: ByFit, length: ByFit, others: ByFit, outcome: Outcome) -> ByFit:
        by_others = LEFT_BY_OTHERS * np.maximum(theta, 1.0) * others / (outcome.mean * outcome.size)
        return by_others + LEFT_BY_UNITS / (1 + theta * length) ** 2

    def _by_level(
        self, y: Floats, weights: Floats, predictors: Floats, levels: Grouping
    ) -> "LevelTotals":
        mean = self.link.inverse(predictors[0])[0].clip(0, 1e100)
        excess = mean / (mean + np.exp(predictors[1].clip(-300, 300)))
        above = weights * mean * excess
        information = weights * mean - above
        sums = (level_sums(levels, own) for own in (weights * y, information, above))
        return LevelTotals(information, above * (1 - excess), *sums)


class LevelTotals(NamedTuple):
    """Of negative binomial counts. The first two are by row, and the others by level."""

    information: Floats  # on the log of the mean
    moving: Floats  # its slope in log(theta)
    total: Floats
    kept: Floats  # the information's sum
    lost: Floats  # what that lacks of a Poisson's

    @property
    def size(self) -> Floats:
        """The total's theta."""
        return self.kept * (self.kept + self.lost) / self.lost

    @property
    def steeper(self) -> Floats:
        """The slopes' bias, as a share: a total says a little of how its rows divide it."""
        size = self.size
        return size / (size + 1) / (size + self.total) / (size + (self.total - 1).clip(0))


def _stirling_error(x: Floats) -> tuple[Floats, Floats]:
    """log(gamma(x)) less Stirling's formula, and its derivative."""
    from scipy.special import digamma, gammaln

    small, r = x < 50, 1 / np.maximum(x, 50)
    s = r * r
    value, slope = r * (1 / 12 - s * (1 / 360 - s / 1260)), -s * (1 / 12 - s * (1 / 120 - s / 252))
    x = x[small]
    value[small] = gammaln(x) - (x - 0.5) * np.log(x) + x - 0.5 * math.log(2 * math.pi)
    slope[small] = digamma(x) - np.log(x) + 0.5 / x
    return value, slope
