"""Estimates under fe() that take one analytic step from the maximum, against its bias."""

from typing import Any

import numpy as np

from panelglm._design import Floats
from panelglm._effects.absorbed import Absorbed
from panelglm._effects.ascent import limited_inverse
from panelglm._effects.lengths import Lengths
from panelglm._effects.score_bias import bias_by_row, fitted_weights, score_bias
from panelglm._errors import ModelError
from panelglm._estimation.data import add_each
from panelglm._estimation.effects import Effects, Found
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.separation import Separation, at_its_limit
from panelglm._estimation.solve import Solution, greatest
from panelglm._families.links import LOGIT
from panelglm._kernels import CONVERGED, EXPECTED, core
from panelglm._rows import ByFit, Rows

FEWEST_ROWS = 5  # a level; one step leaves a probit 6% too low at four, and 27% at three
FEWEST_FOR_ALL = 4  # rows an intercept, over all the factors
FEWEST_FOR_MARGINS = 3


def _is_binary(rows: Rows) -> ByFit:
    return rows.trials is None and rows.reduce(rows.y == rows.y.round(), np.logical_and)


def _observations(likelihood: Likelihood) -> ByFit:
    return likelihood.rows.observations(likelihood.informative_rows())


def _square_within(likelihood: Any, params: Floats) -> ByFit:
    given = likelihood.predictors(params), fitted_weights(likelihood), True
    curvature = np.abs(bias_by_row(likelihood, *given)[2][0])
    left = likelihood.projection.residuals(likelihood.fixed(params)[None], curvature)[0]
    return likelihood.rows.reduce(curvature * left * left)


def square_of_slopes(found: Found) -> ByFit:
    """In the information, with any offset, which brings bias as a column's slope does."""
    model, solution = found.model, found.solution
    if model.design.main.offset is None:
        return solution.square(solution.params)
    return model.total("apply", _square_within, solution.params)


def times(matrix: Floats, vector: Floats) -> Floats:
    return np.einsum("...ij,...j->...i", matrix, vector)


def moved(found: Found, solution: Solution) -> Found:
    """At other estimates. What the search knew of separation holds, but not its inverse."""
    if (known := found.separation) is not None:
        inverse = solution.inverse
        if known.direction is not None:
            inverse = limited_inverse(solution.information, known.flat)
        known = known._replace(inverse=inverse)
    return found._replace(solution=solution, separation=known)


def _not_finite() -> ModelError:
    return ModelError(
        "A bias correction needs finite slopes, but some columns predict the outcome perfectly, or "
        "nearly; fit with bias_correction=False to see which."
    )


def stepped(found: Found, params: Floats) -> Found:
    """At corrected params, with the information there."""
    value, _, information = found.model.data.evaluate(found.objective, params, EXPECTED)
    if found.model.data.singles_out(~np.isfinite(value)):
        raise _not_finite()
    corrected = {"params": params, "value": value, "information": information}
    return moved(found, found.solution._replace(**corrected, inverse=core.invert(information)))


def plain_model(model: Model) -> Model:
    return model.but(effects=Absorbed(), options=model.options._replace(bias_correction=False))


class Debiased(Absorbed):
    """What the estimators of a binary response under fe() share."""

    corrects_bias = True

    def for_margins(self, model: Model) -> Model | None:
        """Their bias is small at the plain estimates, and large at those without a bias."""
        lengths = Lengths.of(model)
        if lengths.shortest < FEWEST_FOR_MARGINS and model.layout.coefficients:
            raise ModelError(
                f"Effects on the probability need {FEWEST_FOR_MARGINS} informative rows a level, "
                f"but {lengths.described(model)}. Report the coefficients, or use "
                'family="gaussian" or (1 | id); bias_correction=False gives the biased effects.'
            )
        plain = plain_model(model)
        return plain.but(effects=Evened()) if lengths.loss > 1 else plain


class Evened(Absorbed):
    """The plain estimates, less only the bias that uneven weights add, which averages keep."""

    maximises = False

    def search(self, model: Model) -> Found:
        found = super().search(model)
        solution = found.solution
        if not model.layout.coefficients or solution.status != CONVERGED:
            return found
        model, separation = at_its_limit(found.model.fork(), found)
        inverse = solution.inverse if separation is None else separation.inverse
        bias = model.total("apply", score_bias, solution.params, 1.0, True, merge=add_each)[0]
        return stepped(found._replace(model=model), solution.params - times(inverse, bias))


class Corrected(Debiased):
    """One step from the maximum (Fernandez-Val 2009; with Weidner 2016)."""

    name, maximises = "absorbed, corrected", False

    def search(self, model: Model) -> Found:
        found = super().search(model)
        model, _, solution = found[:3]
        data, asked = model.data, model.options.bias_correction
        if not model.layout.coefficients or data.singles_out(solution.status != CONVERGED):
            return found
        model, separation = at_its_limit(model.fork(), found)
        found, separated = (
            found._replace(model=model),
            separation is not None and separation.direction is not None,
        )
        if data.singles_out(model.total("apply", _observations) == 0):
            return found  # every row is separated, which leaves no finite slope to correct
        dispersion = self._dispersion(model, solution)
        lengths = Lengths.of(model)
        self._check_length(model, lengths, dispersion)
        bias = model.total("apply", score_bias, solution.params, dispersion, merge=add_each)[0]
        inverse = solution.inverse if separation is None else separation.inverse
        step = times(inverse, bias)
        if asked:  # near separation the step is long, and would turn the slopes round
            wild = solution.square(step) > np.maximum(square_of_slopes(found), model.unit)
            if separated or data.singles_out(wild & (greatest(np.abs(step)) > 1)):
                raise _not_finite()
        return self._settled(found, solution.params - step, lengths, dispersion, separation)

    def _settled(
        self,
        found: Found,
        params: Floats,
        lengths: Lengths,
        dispersion: ByFit,
        separation: Separation | None,
    ) -> Found:
        """From the params that the step has reached."""
        return stepped(found, params)

    def _dispersion(self, model: Model, solution: Solution) -> ByFit:
        """Shares that vary less than a binomial's bias the slopes less, in proportion."""
        binomial = model.family.has_likelihood & (model.outcome.fractional == 0)
        if not np.all(binomial):
            binomial = binomial | model.data.over_rows(_is_binary, merge=all)
        if np.all(binomial):
            return np.ones_like(solution.value)
        left = np.maximum(
            model.total("apply", _observations) - sum(Lengths.of(model).intercepts), 1
        )
        return np.where(binomial, 1.0, model.total("pearson", solution.params) / left)[()]

    def _check_length(self, model: Model, lengths: Lengths, dispersion: ByFit) -> None:
        short = lengths.shortest < FEWEST_ROWS * dispersion
        short |= lengths.trials < FEWEST_FOR_ALL * dispersion * sum(lengths.intercepts)
        if model.data.singles_out(short & model.family.link.distribution):
            instead = "the logit link with one short factor"
            if model.options.bias_correction and model.family.link is LOGIT:
                instead = "the default, bias_correction=None"
            raise ModelError(
                f"With an intercept for each level, the slopes of this binary model are biased, "
                f"and a correction holds only from {FEWEST_ROWS} informative rows a level of each "
                f"factor ({FEWEST_FOR_ALL} over all of them), but {lengths.described(model)}. Use "
                f'{instead}, (1 | id) with within() and between(), or family="gaussian"; '
                "bias_correction=False gives the biased estimates."
            )

    def method(self, model: Model) -> str:
        return f"{Effects.method(self, model)}, intercepts absorbed, with analytic bias correction"

    def contains(self, other: Effects) -> bool:
        return isinstance(other, Corrected) or super().contains(other)
