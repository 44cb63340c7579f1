"""The variance of averages that move with absorbed intercepts, as the model with dummies has it."""

from functools import cached_property

import numpy as np

from panelglm._design import Floats
from panelglm._estimation.effects import Intercepts
from panelglm._estimation.sandwich import meat
from panelglm._estimation.score_sums import SideBySide
from panelglm._results.fitted import Fitted


class InterceptErrors:
    """What it needs of the fit is found on first use, which a linear model's slopes never make."""

    def __init__(self, fitted: Fitted, of_means: bool) -> None:
        self.fitted, self.estimates, self.of_means = fitted, fitted.estimates, of_means

    @cached_property
    def intercepts(self) -> Intercepts:
        found = self.fitted.effects.intercepts(self.fitted.solved)
        assert found is not None
        return found

    @cached_property
    def influence(self) -> tuple[Floats, Floats]:
        """The rows' scores, and how far each column of them moves each parameter."""
        model, solution = self.fitted.solved()
        if (equations := model.settings.equations) is not None:
            scores = equations.scores(model.likelihood, set())[0]
        else:
            scores = model.likelihood.scores(solution.params, model.settings)[0]
        return scores, model.layout.transform @ solution.inverse

    def variances(self, gradient: Floats, moves: Floats, mixture: Floats) -> Floats:
        """Of mixtures of some averages, each of which has `moves` with the rows' intercepts.

        The `gradient` of each mixture is changed to allow for the intercepts' following the slopes.
        """
        covariance = self.estimates.covariance
        if len(mixture) > len(moves):  # as with all pairs; a projection each would cost more
            return self._together(gradient, moves, mixture)
        variances = covariance.variances(gradient)
        for k, weights in enumerate(mixture):
            used = np.flatnonzero(weights)
            if (own := weights[used] @ moves[used]).any():
                variances[k] = self._together(gradient[k : k + 1], own[None], np.ones((1, 1)))[0]
        return variances

    def _together(self, gradient: Floats, moves: Floats, mixture: Floats) -> Floats:
        intercepts, estimates = self.intercepts, self.estimates
        spreads = np.empty((len(moves), rows := len(intercepts.weights)))
        for k, own in enumerate(moves):
            spreads[k] = intercepts.spread(np.nan_to_num(own))
        for j, own in enumerate(intercepts.moves()):
            gradient[:, j] -= mixture @ (spreads @ own)
        spreads = self.noisy(spreads)
        if estimates.covariance.is_sandwich:
            spreads *= intercepts.scores
            return self._sandwiched(
                gradient, spreads, mixture, self.of_means or bool(moves[:, rows:].any())
            )
        products = (spreads * intercepts.weights) @ spreads.T * (estimates.dispersion or 1.0)
        return estimates.covariance.variances(gradient) + _squares(mixture, products)

    def noisy(self, spreads: Floats) -> Floats:
        """The part of them through which the intercepts' own errors are to count."""
        return spreads

    def _sandwiched(
        self, gradient: Floats, own: Floats, mixture: Floats, of_effects: bool
    ) -> Floats:
        """`own` is each row's influence through the intercepts."""
        model, estimates = self.fitted.held, self.estimates
        assert model is not None
        clusters, (scores, bread) = tuple(estimates.covariance.clusters), self.influence
        given, gradient = gradient, gradient @ bread
        if len(gradient) == 1:
            scores, gradient = scores @ gradient.T, np.eye(1)
        products = meat(model, estimates.df_resid, SideBySide(scores, own.T), None, clusters)
        variances = _squares(np.hstack([gradient, mixture]), products)
        # CR2 enlarges the slopes' part, and so may an allowance for their bias.
        if estimates.covariance.reference is not None or estimates.covariance.by_default:
            slopes = np.s_[: gradient.shape[1]]
            adjusted = estimates.covariance.variances(given)
            variances += (adjusted - _squares(gradient, products[slopes, slopes])).clip(0)
        if not (of_effects and clusters):
            return estimates.covariance.not_negative(variances)
        # The residuals of a cluster that has its own intercept add up to zero, which hides that
        # intercept's error. A mean or an absorbed slope needs it, and gets at least that of
        # independent rows.
        copies, first = model.rows.copies, gradient.shape[1]
        by_rows = (own if copies is None else own / copies) @ own.T
        by_rows *= estimates.size / estimates.df_resid
        hidden = _squares(mixture, by_rows - products[first:, first:]).clip(0)
        return estimates.covariance.not_negative(variances + hidden)


def _squares(weights: Floats, matrix: Floats) -> Floats:
    return np.einsum("qs,qs->q", weights @ matrix, weights)
