"""The logit under fe() with sampling weights that vary within units, free of bias at any length."""

from functools import partial

import numpy as np
from scipy.special import ndtri

from panelglm._design import Design, Floats
from panelglm._effects.ascent import limited_inverse
from panelglm._effects.conditioned import unit_of
from panelglm._effects.conditioned_estimators import Conditioned
from panelglm._effects.corrections import moved
from panelglm._effects.paired_likelihood import Errors, PairedLikelihood
from panelglm._effects.refined import FOR_OTHER_FACTORS
from panelglm._effects.weight_ties import Tie
from panelglm._errors import ModelError
from panelglm._estimation.data import add_each
from panelglm._estimation.effects import Effects, Found
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.score_sums import cells_of
from panelglm._estimation.solve import Solution
from panelglm._families.base import Family
from panelglm._kernels import CONVERGED

MOST_MISSED = 1.3  # in `_holds`; simulations then leave up to half a standard error of bias
MOST_BIAS = 0.5  # standard errors, that `_check_tie` lets pass
FALSE_REFUSALS = 1e-4  # heavy tails make them several times as many


def _check_tie(found: Found) -> None:
    """Against the estimates that hold under a tie of any form, but lean to the heavy units."""
    model, errors = found.model, found.model.settings.pairs
    left, gradient, information = model.total("both_gradients", errors.params, merge=add_each)
    inverse = limited_inverse(information, found.separation and found.separation.flat)
    variances, of_changes, reach = model.total("doubts", errors, inverse)
    change = np.abs(inverse @ gradient - errors.inverse @ left)
    excess = change + ndtri(FALSE_REFUSALS / (2 * len(change))) * np.sqrt(of_changes)
    material = np.minimum(change, reach) > MOST_BIAS * np.sqrt(variances)
    # Beyond the tie's reach it is the heavy units' slopes that differ, as weights are meant for.
    if (material & (excess > 0) & (excess < reach)).any():
        raise ModelError(
            f"The sampling weights vary within the levels of {unit_of(model.design).name!r}, and "
            "go with the outcome and the predictors together. The slopes here depend on how much "
            "of a row's weight is its unit's, which the data do not tell. Give each unit one "
            "weight, such as its longitudinal one; bias_correction=False gives the biased "
            "estimates."
        )


class Paired(Conditioned):
    name, maximises = "absorbed, paired", False

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        return PairedLikelihood

    def search(self, model: Model) -> Found:
        total, columns = partial(model.total, "over_trials"), model.layout.coefficients
        tie = Tie.found(total, columns)
        found = super().search(model.with_likelihood("under", tie))
        model, solution = found.model, found.solution
        if not isinstance(model.effects, Paired):  # the other factors have too many levels
            return found
        params, likelihood = solution.params, model.bound
        if isinstance(likelihood, PairedLikelihood) and likelihood.uncorrected is not None:
            # A step to flatter slopes adds information, but no spread to the overfitted scores.
            information = likelihood.evaluate(params := likelihood.uncorrected)[2]
            inverse = limited_inverse(information, likelihood.flat)
            found = moved(found, solution._replace(information=information, inverse=inverse))
        errors = Errors(params, found.solution.inverse, model.total("loadings", params))
        found = found._replace(model=model.evaluated(pairs=errors))
        if tie.unfitted and columns and solution.status == CONVERGED:
            _check_tie(found)
        return found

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
        errors = model.settings.pairs._replace(inverse=solution.inverse)
        return model.total("covariance", errors)

    def method(self, model: Model) -> str:
        unit = unit_of(model.design).name
        return f"conditional likelihood of weighted pairs in each {unit}, intercepts absorbed"

    def likelihood_name(self, family: Family) -> str:
        return "Composite log-likelihood"

    def has_criteria(self, family: Family) -> bool:
        return False

    def contains(self, other: Effects) -> bool:
        return isinstance(other, Paired)
