"""Shares strictly between 0 and 1."""

import numpy as np
from numpy.random import Generator

from panelglm._design import MAIN, Floats, Grouping
from panelglm._families.base import Family, Pilot, Predictors, level_sums
from panelglm._families.binary import LOGISTIC
from panelglm._families.links import DISTRIBUTIONS, LOGIT
from panelglm._kernels import OBSERVED, core
from panelglm._parameters import Block, Parameters
from panelglm._rows import ByFit, Outcome, Rows


class Beta(Family):
    """Beta(mu theta, (1 - mu) theta), whose variance is mu (1 - mu) / (1 + theta)."""

    likelihood_kernel = "BETA"
    links = DISTRIBUTIONS
    support = (0.0, 1.0)
    has_theta, theta_name = True, "Theta (precision)"
    summary_residuals = "pearson"

    def check_range(self, rows: Rows, low: float, high: float, limit: float = 1e100) -> None:
        if low <= 0 or high >= 1:
            needs = 'shares strictly between 0 and 1 ("quasibinomial" takes both ends)'
            outside = (rows.y <= 0) | (rows.y >= 1)
            self.refuse(rows.design, needs, outside, "values at or beyond them")

    def pilots(self, parameters: Parameters) -> tuple[Pilot, ...]:
        """The binomial's estimating equations hold for any shares, and are concave."""
        return (Pilot(LOGISTIC.but(link=self.link), MAIN),)

    def start_shape(self, outcome: Outcome) -> ByFit:
        """The precision at which the responses' range is about four standard deviations."""
        spread = np.maximum(outcome.high - outcome.low, 1e-4) / 4
        return np.log(1 + outcome.mean * (1 - outcome.mean) / spread**2)

    def mixed_start(self, pooled: Floats) -> Floats:
        pooled[..., -1] += 0.7  # the effects take about half of the pooled variance
        return pooled

    def constant(self, rows: Rows) -> ByFit:
        return -rows.weighted_sum(np.log(rows.y * (1 - rows.y)))

    def saturated(self, rows: Rows, log_shape: Floats | float) -> Floats:
        """The best mean lies between the share and one half, and Newton's method starts there."""
        inward = (rows.y + 0.5 * np.exp(-log_shape)) / (1 + np.exp(-log_shape))
        predictors = np.array([LOGIT.near(inward), np.full(len(inward), log_shape)])
        values = self.but(link=LOGIT).best_means(rows.y, predictors)
        return values if rows.weights is None else values * rows.weights

    def intercept_bias(
        self, y: Floats, weights: Floats, predictors: Floats, curvature: Floats, levels: Grouping
    ) -> tuple[Floats, Floats]:
        """As the modified profile likelihood has it; the natural parameter is mu theta."""
        third = core.family_derivatives(self.kernel, y, weights, predictors, OBSERVED, True)[3]
        _, slope, bend = self.link.inverse(predictors[0])
        slope, information = slope.clip(1e-300), np.abs(level_sums(levels, curvature))[levels.codes]
        slopes = (curvature * np.array([bend / slope, np.ones(len(y))]) + third / 2) / information
        value = predictors[1] + np.log(slope) - 0.5 * np.log(information)
        return slopes, value * curvature / information

    def pearson(self, y: Floats, at: Predictors, mean: Floats) -> Floats:
        variance = mean * (1 - mean) / (1 + at.shape_value)
        return np.abs(y - mean) / np.sqrt(np.maximum(variance, 1e-300))

    def draw(self, at: Predictors, weights: Floats | None, rng: Generator) -> Floats:
        """A share that would round to 0 or 1 is kept inside, so that it can be fitted."""
        mean, theta = self.mean_to_draw(at), at.shape_value
        shares = rng.beta(*np.maximum([mean * theta, (1 - mean) * theta], 1e-300))
        return np.clip(shares, 1e-300, 1 - 2.0**-53)

    def ratio_of(self, block: Block) -> str | None:
        return "odds" if self.link is LOGIT else None
