"""The composite likelihood of weighted pairs under fe(), and the scores for its errors."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from panelglm._design import Floats, Grouping
from panelglm._effects.ascent import limited_inverse
from panelglm._effects.conditioned import RowMoments, Trials
from panelglm._effects.conditioned_likelihoods import SeveralFactorsConditioned, Summit
from panelglm._effects.dropout import Dropout
from panelglm._effects.lengths import identified_others, weights_of_trials
from panelglm._effects.movers import bias_of_levels
from panelglm._effects.pairs import Pairs, Reading
from panelglm._effects.score_bias import fitted_weights
from panelglm._effects.weight_ties import Tie
from panelglm._effects.weighted_trials import WeightedTrials
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._estimation.score_sums import by_code, count_informative, lies_in_clusters, runs_of
from panelglm._families.base import MOST_LEVERAGE
from panelglm._kernels import GRADIENT

IF_LONG = 0.3  # from simulations: a long unit's pairs say less than it does, and are more biased


class Errors(NamedTuple):
    """What the scores of a partition need of all the data."""

    params: Floats  # at which they are taken
    inverse: Floats  # of the information
    loadings: Floats  # the tie's


class PairedLikelihood(SeveralFactorsConditioned):
    short = False

    @cached_property
    def weighted(self) -> WeightedTrials:
        return WeightedTrials(self.rows, self.layout.aliased)

    def over_trials(self, function: Callable[..., Any], *arguments: Any, merge: Any = None) -> Any:
        """It is also the `Total` of these rows alone, which have nothing to merge."""
        return function(self.weighted, *arguments)

    @cached_property
    def read(self) -> tuple[Reading, Tie | None]:
        return Dropout(self.over_trials).chosen_reading(self.layout.coefficients)

    @property
    def tie(self) -> Tie | None:
        return self.read[1]

    def under(self, reading: Reading, tie: Tie | None = None) -> Self:
        """Those of all the data, of which these rows may be a partition."""
        other = self.fork()
        other.read, other.summit = (reading, tie), None
        vars(other).pop("trials", None)
        return other

    @cached_property
    def trials(self) -> Any:
        return Pairs(self.weighted, fitted_weights(self) > 0, self.read[0])

    def _summit_at(self, params: Floats) -> Summit:
        if len(self.rows.design.absorbed) > 1:
            return super()._summit_at(params)
        if self.summit is None or not np.array_equal(self.summit.params, params):
            at = self.moments(Likelihood.predictors(self, params)[0])
            x = self.left(self.standardised(), at.weights)
            self.summit = Summit(params.copy(), at, self.columns_left(x, at.weights))
        return self.summit

    def evaluate(self, params: Floats, order: int = GRADIENT) -> tuple[float, Floats, Floats]:
        if self.summit is None or len(self.rows.design.absorbed) > 1:
            return super().evaluate(params)
        # The pairs take differences within units, so it does not matter how columns are centred.
        return self.trials.evaluate(Likelihood.predictors(self, params)[0], self.summit.columns)

    def score_bias(self, params: Floats) -> Floats:
        """That which the units' own scores show, and at least that which the model expects.

        The first follows any tie of the weights, but steep slopes and few movers hide much of it.
        """
        _, at, columns = self._summit_at(params)
        shown = columns.sums(self.trials.bias_of_intercepts(at, identified_others(self)))
        rows, kept = self.rows, fitted_weights(self) > 0
        given = Trials(self.family, rows._replace(weights=rows.trials), kept).moments(at.eta)
        each = weights_of_trials(rows)
        given = RowMoments(at.eta, given.residuals * each, given.weights * each)
        bias, self.thin = bias_of_levels(self, given)
        beyond_two = max(1 - 2 * count_informative(self, self.trials.unit) / kept.sum(), 0.0)
        expected = columns.sums(bias * at.weights) * (1 + IF_LONG * beyond_two)
        move = limited_inverse(columns.products, self.flat) @ expected
        return shown + expected * max(1 - float(move @ shown / (move @ expected + 1e-300)), 0.0)

    def _by_unit(self, summit: Summit, residuals: Floats) -> Floats:
        unit = self.trials.unit
        return np.asarray(by_code(summit.columns.scores(residuals), unit.codes, unit.count)[:])

    def _left_out(self, summit: Summit, inverse: Floats) -> Floats:
        """The residuals, as if each unit had had no say in the estimates."""
        residuals, codes = self.trials.unfitted(summit.at), self.trials.unit.codes
        pulls = (scores := self._by_unit(summit, residuals)) @ inverse
        x = summit.columns.scores(np.ones(len(codes)))
        moves = np.hstack([np.einsum("rj,rj->r", x[run], pulls[codes[run]]) for run in runs_of(x)])
        sizes = np.einsum("uj,uj->u", scores, pulls).clip(1e-300)
        leverages = self.trials.curvatures_along(summit.at.eta, moves) / sizes
        return np.asarray(residuals / (1 - leverages.clip(0, MOST_LEVERAGE))[codes])

    def loadings(self, params: Floats) -> Floats:
        if self.tie is None:
            return np.empty(0)
        summit = self._summit_at(params)
        return self.tie.loadings(self.weighted, self._by_unit(summit, summit.at.residuals))

    def scores(self, params: Floats, settings: Settings) -> tuple[Any, Grouping | None]:
        params, inverse, loadings = settings.pairs
        summit = self._summit_at(params)
        # Those of codes are written out too, since the tie reaches every column in every row.
        scores = np.asarray(summit.columns.scores(self._left_out(summit, inverse)))
        if self.tie is not None:
            self.tie.add_errors(self.weighted, loadings, scores, np.arange(len(scores)))
        return scores, None

    def unit_scores_at(self, errors: Errors) -> Floats:
        summit = self._summit_at(errors.params)
        scores = self._by_unit(summit, self._left_out(summit, errors.inverse))
        if self.tie is not None:
            self.tie.add_errors(self.weighted, errors.loadings, scores, self.trials.unit.codes)
        return scores

    def scores_within(
        self, params: Floats, settings: Settings, clusters: set[str]
    ) -> tuple[Any, Grouping | None]:
        design, unit = self.rows.design, self.trials.unit
        if lies_in_clusters(design, unit, clusters):
            return self.unit_scores_at(settings.pairs), unit
        return self.scores(params, settings)

    def covariance(self, errors: Errors) -> Floats:
        influences = self.unit_scores_at(errors) @ errors.inverse
        return influences.T @ influences

    def both_gradients(self, params: Floats, reading: Reading) -> tuple[Floats, ...]:
        """Its own; and that under another reading, with its information."""
        self.rival = self.under(reading)  # for `doubts`
        return self.evaluate(params)[1], *self.rival.evaluate(params)[1:]

    def doubts(self, errors: Errors, reading: Reading, other_inverse: Floats) -> Floats:
        """Of each param: its variance, that of its change under that reading, and its reach."""
        own = self.unit_scores_at(errors) @ errors.inverse
        other = vars(self).pop("rival", None) or self.under(reading)  # a worker may have lost it
        errors = errors._replace(inverse=other_inverse)
        changes = other.unit_scores_at(errors) @ other_inverse - own
        reach = self.weighted.sizes.clip(1) ** -0.5 @ np.abs(own)
        return np.array([np.sum(own**2, 0), np.sum(changes**2, 0), reach])
