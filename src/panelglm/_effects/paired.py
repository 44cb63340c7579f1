"""The logit under fe() with sampling weights that vary within units, free of bias at any length."""

from functools import partial

from panelglm._design import Design, Floats
from panelglm._effects.conditioned import unit_of
from panelglm._effects.conditioned_estimators import Conditioned
from panelglm._effects.dropout import Dropout
from panelglm._effects.paired_likelihood import Errors, PairedLikelihood
from panelglm._effects.reading_checks import check_readings
from panelglm._effects.refined import FOR_OTHER_FACTORS
from panelglm._estimation.effects import Effects, Found
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.score_sums import cells_of
from panelglm._estimation.solve import Solution
from panelglm._families.base import Family
from panelglm._kernels import CONVERGED

MOST_MISSED = 1.3  # in `_holds`; simulations then leave up to half a standard error of bias


class Paired(Conditioned):
    name, maximises = "absorbed, paired", False
    many_rows, doubt = 100, 0.3  # pairs say less than whole units do, and their bias is less known

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        return PairedLikelihood

    def search(self, model: Model) -> Found:
        dropout, columns = Dropout(partial(model.total, "over_trials")), model.layout.coefficients
        reading, tie = dropout.chosen_reading(columns)
        found = super().search(model.with_likelihood("under", reading, tie))
        model, solution = found.model, found.solution
        if not isinstance(model.effects, Paired):  # the other factors have too many levels
            return found
        errors = Errors(solution.params, solution.inverse, model.total("loadings", solution.params))
        found = found._replace(model=model.evaluated(pairs=errors))
        if tie is not None and columns and solution.status == CONVERGED:
            check_readings(found, tie, dropout)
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
