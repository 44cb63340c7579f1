"""Linear mixed models, integrated in closed form: what one factor and several share."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np

from panelglm._design import Design, Floats, copied
from panelglm._effects.confounding import identified
from panelglm._effects.degrees import curvature, residual_vanishes, satterthwaite
from panelglm._effects.mixed import (
    Mixed,
    MixedLikelihood,
    check_residual,
    effect_cosines,
    on_boundary,
)
from panelglm._errors import DataError
from panelglm._estimation.covariance import Covariance, Reference
from panelglm._estimation.data import Data
from panelglm._estimation.effects import Found
from panelglm._estimation.layout import Bases, Layout
from panelglm._estimation.likelihood import Settings
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution, some
from panelglm._estimation.starts import without_slopes
from panelglm._families.base import Family
from panelglm._families.continuous import LEAST_SQUARES
from panelglm._kernels import CONVERGED, GRADIENT, INVALID, OBSERVED, core
from panelglm._options import SAMPLING, Options
from panelglm._parameters import Parameters
from panelglm._rows import ByFit, Outcome

FEW_DIGITS = 1e-4  # a pivot at which the search's differenced information keeps too few


def restricted_constant(model: Model) -> ByFit:
    """What integrating over the user's coefficients, not the solver's, adds to REML."""
    count, aliased = model.layout.coefficients, model.layout.aliased
    transform = model.layout.transform[..., : model.parameters.count, :count]
    if aliased is not None:
        log_det = np.linalg.slogdet(transform[~aliased])[1]
    elif any(own.recoding for own in model.layout.bases.values()):
        log_det = np.linalg.slogdet(transform)[1]
    else:  # the columns are only centred and scaled
        log_det = np.add.reduce(np.log(transform.diagonal(0, -2, -1)), -1)
    return log_det + count * math.log(2 * math.pi) / 2


def _guessed_sd(outcome: Outcome) -> float:
    """About a fifteenth of the response's range. It is never 1, which would mean no scaling."""
    spread = outcome.high - outcome.low
    return 0.75 * 2.0 ** (
        math.frexp(spread if isinstance(spread, float) else np.median(spread))[1] - 4
    )


def _check_contrasts(model: Model, criterion: core.Objective, start: Floats) -> None:
    """REML sees only what the fixed terms leave, which may be no rows, or nothing of an effect."""
    data, count = model.data, model.layout.coefficients
    if data.singles_out(model.outcome.size <= count):
        raise DataError("REML needs more rows than coefficients; use fewer terms.")
    for k, own in enumerate(model.parameters.covariances):
        if not some(data.group_count(k) <= count):
            continue
        (_, gradient, information), best = data.evaluate(criterion, start, OBSERVED), start.copy()
        inverse = core.invert(information[..., :count, :count])
        best[..., :count] += np.einsum("...ij,...j->...i", inverse, gradient[..., :count])
        slopes = (data.evaluate(criterion, best, GRADIENT)[1] * best)[..., count + 1 :]
        for j, (a, b) in enumerate(own.cells, own.first):
            if a == b and data.singles_out(np.abs(slopes[..., j]) < 1e-8):
                raise DataError(
                    f"The fixed terms already give each level of {own.group!r} its own "
                    f"{own.labels[a]}, which leaves nothing to estimate that variance from; drop "
                    "the random term or those terms, or use reml=False, which puts it at zero."
                )


def _has_rival_optima(model: Model) -> bool:
    """Uncorrelated effects of similar columns can each stand in for the other, or work together.

    Which they do is a choice between peaks of the likelihood that may differ by a great deal.
    """
    for k, term in enumerate(model.design.random):
        if len(term.blocks) > 1:
            owners = np.repeat(np.arange(len(term.blocks)), term.blocks)
            cosines = effect_cosines(model.data, k, model.layout.effect_bases[k])
            if (np.abs(cosines[..., owners != owners[:, None]]) > 0.3).any():
                return True
    return False


def _higher(first: Solution, second: Solution) -> Solution:
    better = (first.status != CONVERGED) | (second.value > first.value + 1e-6)
    better &= second.status == CONVERGED
    return second.where(better, first) if some(better) else first


class Linear(Mixed):
    stall_advice = "The data may not identify every variance; try fewer random terms."

    def check_design(self, family: Family, design: Design, options: Options) -> None:
        super().check_design(
            family, design, options._replace(reml=None) if options.reml else options
        )

    def layout(
        self, family: Family, data: Data, parameters: Parameters, bases: Bases, scale: float
    ) -> Layout:
        """`scale` corrects a guess at the residual sd, which usually spares a second layout."""
        return super().layout(family, data, parameters, bases, scale * _guessed_sd(data.outcome))

    def sampling_start(self, model: Model) -> tuple[Model, Floats]:
        """From least squares, with half of what it leaves as the residual variance."""
        if model.guess is not None:
            return super().sampling_start(model)
        data, outcome, count = model.data, model.outcome, model.layout.coefficients
        model = model if model.settings.origin is None else model.evaluated(origin=None)
        start, squares = without_slopes(model) / model.layout.scale, model.objective()
        pooled = model.maximise(squares, start[..., :count], screen=model.to_screen, linear=True)
        dispersion = -data.evaluate(squares, pooled.params, GRADIENT)[0] / outcome.size
        variance = dispersion * outcome.size / outcome.weight  # in a row of the usual weight
        check_residual(model, (outcome.low == outcome.high) | np.logical_not(variance > 1e-18))
        sd, start[..., :count] = variance**0.5, pooled.params
        if not 0.3 < (scale := data.common(sd)) < 3:  # the solver expects an sd near one
            model = model.but(scale=scale * model.layout.scale / _guessed_sd(outcome))
            start, dispersion, sd = start / scale, dispersion / scale**2, sd / scale
        start[..., count] = np.log(dispersion)
        return model.evaluated(origin=self._with_variances(model, start, sd)), start

    def restricted(self, options: Options) -> bool:
        return options.reml is None or bool(options.reml)

    def unrestricted_value(self, model: Model, solution: Solution) -> float:
        plain = copied(model)
        plain.options = model.options._replace(reml=False)
        # Zero is a stationary point of every variance, so a search must not begin there.
        start = np.where(solution.params == 0, 0.3 * self.neutral(model), solution.params)
        found = self.climb(plain, start).solution
        return found.value if found.status == CONVERGED else math.nan

    def criterion(self, model: Model) -> core.Objective:
        likelihood, count = model.objective(), model.layout.coefficients
        if not model.restricted:
            return likelihood
        constants = np.zeros(likelihood.segments) + restricted_constant(model)
        restriction = partial(model.total, "restriction", model.settings)
        return core.Restricted(likelihood, count, constants, restriction)

    def inverse(self, model: Model, solution: Solution) -> Floats:
        """The coefficients' is given the variances, as lmer's is."""
        count, inverse = model.layout.coefficients, solution.inverse.copy()
        inverse[..., :count, :] = inverse[..., :count] = 0.0
        information = solution.information
        if some(solution.least_pivot < FEW_DIGITS):
            information = model.data.evaluate(self.criterion(model), solution.params, OBSERVED)[2]
        inverse[..., :count, :count] = core.invert(information[..., :count, :count])
        return inverse

    @abstractmethod
    def maximise(self, model: Model, criterion: core.Objective, start: Floats) -> Solution: ...

    def climb(self, model: Model, start: Floats) -> Found:
        criterion = self.criterion(model)
        if model.restricted:
            _check_contrasts(model, criterion, start)
        solution = self.maximise(model, criterion, start)
        if model.data.singles_out(solution.status != CONVERGED) or _has_rival_optima(model):
            # With a twentieth of the residual sd, the effects begin by explaining all they can.
            close = start.copy()
            close[..., model.layout.coefficients] -= 6
            solution = _higher(solution, self.maximise(model, criterion, close))
        return Found(model, criterion, solution)

    def search(self, model: Model) -> Found:
        (model, start), count = self.sampling_start(model), model.layout.coefficients
        found, data = self.climb(model, start), model.data
        solution = found.solution
        if data.singles_out(solution.status == INVALID):
            return found
        if data.singles_out((solution.status == CONVERGED) & residual_vanishes(model, solution)):
            found = found._replace(notices=("The residual variance is on its boundary, zero.",))
        else:
            check_residual(model, (solution.params - start)[..., count] <= -30)
        model, _, solution, *_ = found = identified(found)
        if model.options.robust or model.outcome.weight_type == SAMPLING:
            found = found._replace(solution=solution._replace(inverse=self.bread(model, solution)))
        return on_boundary(found)

    def bread(self, model: Model, solution: Solution) -> Floats:
        """Of a sandwich. The scores are the likelihood's, and say nothing of how REML's move."""
        information = curvature(model, solution).information
        exact = solution._replace(information=information, inverse=core.invert(information))
        return self.inverse(model, exact) if model.restricted else exact.inverse

    def reference(
        self, solved: Callable[[], tuple[Model, Solution]], covariance: Covariance
    ) -> Reference:
        return satterthwaite(*solved())

    def method(self, model: Model) -> str:
        return f"{'REML' if model.restricted else 'maximum likelihood'}, closed-form integral"

    def sampled_method(self, model: Model) -> str:
        return "group effects integrated out in closed form"


class LinearLikelihood(MixedLikelihood):
    def objective(self, settings: Settings) -> core.Objective:
        """Until a search has an origin, that of least squares over the coefficients alone."""
        if settings.origin is not None:
            return self.about(settings.origin)
        pooled, layout = copied(self), self.layout
        pooled.layout = layout._replace(entries=layout.entries[:-1], variance_count=0)
        source = pooled.source(LEAST_SQUARES)
        return pooled.assemble(lambda: core.PooledSum(source, self.rows.starts))

    @abstractmethod
    def about(self, origin: Floats) -> core.Objective:
        """The log-likelihood, from the residuals at these params."""
