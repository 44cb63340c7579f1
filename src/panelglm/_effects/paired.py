"""The logit under fe() with sampling weights that vary within units, free of bias at any length."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from panelglm._design import Design, Floats, Grouping
from panelglm._effects.conditioned import RowMoments, unit_of
from panelglm._effects.conditioned_estimators import Conditioned
from panelglm._effects.conditioned_likelihoods import SeveralFactorsConditioned, Summit
from panelglm._effects.lengths import estimated_effects
from panelglm._effects.pairs import Pairs, WeightSpread
from panelglm._effects.refined import FOR_OTHER_FACTORS
from panelglm._effects.score_bias import fitted_weights
from panelglm._estimation.effects import Effects, Found
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._estimation.model import Model
from panelglm._estimation.score_sums import by_code, cells_of, count_informative
from panelglm._estimation.solve import Solution
from panelglm._families.base import Family

MOST_MISSED = 1.3  # in `_holds`; simulations then leave up to half a standard error of bias


class PairedLikelihood(SeveralFactorsConditioned):
    short = False

    @cached_property
    def spread(self) -> WeightSpread:
        return WeightSpread.of(lambda sums, *more: sums(self.rows, *more), len(self.columns))

    def under(self, spread: WeightSpread) -> Self:
        """That of all the data, of which these rows may be a partition."""
        other = self.fork()
        other.spread = spread
        return other

    @cached_property
    def trials(self) -> Any:
        return Pairs(self.rows, fitted_weights(self) > 0, self.spread)

    def _summit_at(self, params: Floats) -> Summit:
        if len(self.rows.design.absorbed) > 1:
            return super()._summit_at(params)
        at = self.moments(Likelihood.predictors(self, params)[0])
        x = self.left(self.standardised(), at.weights)
        return Summit(params, at, self.columns_left(x, at.weights))

    def _bias(self, at: RowMoments) -> Floats:
        others = (own for own in self.rows.design.absorbed if own is not self.trials.unit)
        count = sum(count_informative(self, own) * estimated_effects(self, own) for own in others)
        return self.trials.bias_of_intercepts(at, count)

    def scores(self, params: Floats, settings: Settings) -> tuple[Any, Grouping | None]:
        summit = self._summit_at(params)
        return summit.columns.scores(self.trials.unfitted(summit.at)), None

    def unit_products(self, params: Floats) -> Floats:
        unit, summit = unit_of(self.rows.design), self._summit_at(params)
        scores = summit.columns.scores(self.trials.unfitted(summit.at))
        scores = by_code(scores, unit.codes, unit.count)[:]
        return np.asarray(scores.T @ scores)


class Paired(Conditioned):
    name, maximises = "absorbed, paired", False

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        return PairedLikelihood

    def search(self, model: Model) -> Found:
        spread = WeightSpread.of(model.data.over_rows, len(model.design.main.names))
        return super().search(model.with_likelihood("under", spread))

    def _holds(self, design: Design, trials: float, others: float) -> bool:
        """The units' own scores show little of the bias where a few movers fix each level."""
        if not super()._holds(design, trials, others):
            return False
        unit = unit_of(design)
        moves = sum(cells_of(unit, own).count - unit.count for own in design.absorbed)
        missed = others / trials**0.5 * min(2 * others / max(moves, 1), 1)
        return missed <= MOST_MISSED and others**2 <= FOR_OTHER_FACTORS * trials**1.5

    def _variant(self, corrected: bool) -> Conditioned:
        return self

    def covariance(self, model: Model, solution: Solution) -> Floats:
        """The pairs share their rows, so the variance comes from the units."""
        return solution.inverse @ model.total("unit_products", solution.params) @ solution.inverse

    def method(self, model: Model) -> str:
        unit = unit_of(model.design).name
        return f"conditional likelihood of weighted pairs in each {unit}, intercepts absorbed"

    def likelihood_name(self, family: Family) -> str:
        return "Composite log-likelihood"

    def has_criteria(self, family: Family) -> bool:
        return False

    def contains(self, other: Effects) -> bool:
        return isinstance(other, Paired)
