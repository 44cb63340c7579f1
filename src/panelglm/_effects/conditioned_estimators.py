"""The logit under fe(), free of bias at any length: one factor's intercepts are conditioned away.

The other factors are terms of that likelihood. All the intercepts are then fitted again at its
slopes, for predictions.
"""

from collections.abc import Callable, Mapping

from panelglm._design import Design, Floats, copied
from panelglm._effects.absorbed import Absorbed
from panelglm._effects.ascent import least_pivot, limited_inverse
from panelglm._effects.conditional import Conditional
from panelglm._effects.conditioned import unit_of
from panelglm._effects.conditioned_likelihoods import (
    MOST_STEPS,
    OneFactorLikelihood,
    SeveralFactorsConditioned,
)
from panelglm._effects.corrections import Debiased, plain_model, square_of_slopes
from panelglm._effects.lengths import Lengths
from panelglm._effects.refined import Stepped
from panelglm._effects.steep import Step, widened
from panelglm._errors import ModelError
from panelglm._estimation.effects import Effects, Found, Intercepts
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution
from panelglm._families.base import Family, Notice
from panelglm._kernels import CONVERGED, STALLED, core

ENOUGH_ROWS = 8  # a level of the factors not conditioned on, from which their bias can be corrected
NO_STEP, LONG_STEP = 1e-6, 0.5  # standard errors; the second is taken with fewer levels too
STEEPEST = 2.0  # the other levels reach the root of the rows over this before a step is so long
FLAT = 0.05  # the least variance of the predictor, since a share of no slopes at all is only noise
# From simulations, for a step that is a share s of the slopes. The other levels take TAKEN times s
# of the errors. The step leaves LEFT times s squared of the slopes as bias, and IF_THIN more.
TAKEN, MOST_TAKEN = 1.2, 0.8
LEFT, IF_THIN = 0.2, 0.01


def _with_intercepts(model: Model) -> Model:
    """With what the search has found of them."""
    plain = plain_model(model)
    plain.bound = model.likelihood.plain
    return plain


def _at_summit(found: Found) -> Found:
    """With the exact information."""
    likelihood = found.model.likelihood
    value, _, information = likelihood.evaluate(params := likelihood.summit.params)
    inverse = limited_inverse(information, likelihood.flat)
    pivot = least_pivot(information, inverse)
    solution = Solution(*found.solution[:2], pivot, params, value, information, inverse)
    separation = found.separation and found.separation._replace(inverse=inverse)
    return found._replace(solution=solution, separation=separation)


def _corrected(found: Found, step: Step, lengths: Lengths, doubt: float) -> Found:
    """Steep slopes leave few rows that count, whose scores the other levels then take up."""
    model, likelihood = found.model, found.model.likelihood
    squares = abs(square_of_slopes(found))
    flat = FLAT * likelihood.summit.at.weights.sum()
    share, thin = step.share * (squares / (squares + flat)) ** 0.5, likelihood.thin
    if not (taken := share * (TAKEN + thin)) <= MOST_TAKEN:
        raise ModelError(
            f"Conditioning removes the bias from the intercepts of {unit_of(model.design).name!r}, "
            "but where the columns nearly predict the outcome, too few rows count to correct that "
            f"of the other factors: of informative rows a level, {lengths.described(model)}. Pool "
            'those factors\' small levels, or use family="gaussian"; bias_correction=False gives '
            "the biased estimates."
        )
    # Except in thin levels the bias grows with the slopes, so it is too large at the maximum.
    likelihood.correct(step.move / (1 + share * (1 - thin)))
    left = step.length * (doubt + LEFT * share + thin**2 * IF_THIN / max(share, 2 * IF_THIN))
    return widened(_at_summit(found), step.move, taken / (1 - taken), likelihood.flat, left)


class Conditioned(Debiased):
    name, independent_rows = "absorbed, conditional", False
    many_rows = 20  # a level, from which another factor leaves little bias
    doubt = 0.0  # the share of their correction by which it may be wrong, even in ample levels

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        return OneFactorLikelihood if len(design.absorbed) == 1 else SeveralFactorsConditioned

    def search(self, model: Model) -> Found:
        if len(model.design.absorbed) == 1:
            return Conditional().search(model)
        lengths, unit, design = Lengths.of(model), unit_of(model.design), model.design
        counts = dict(zip((own.name for own in design.absorbed), lengths.intercepts, strict=True))
        units = counts.pop(unit.name)
        others = max(sum(counts.values()) - len(counts), 1)
        if not self._holds(design, lengths.trials, others) and model.layout.coefficients:
            return Stepped().search(model.but(effects=Stepped()))
        model = copied(model)
        model.effects = self._variant(False)
        likelihood, notices, separation = model.likelihood, tuple[Notice, ...](), None
        quick = likelihood.short and not likelihood.coded
        if not (quick and likelihood.ascend(model.unit, model.to_screen)):
            plain = plain_model(model)
            likelihood.plain = plain.likelihood
            found = Absorbed().search(plain)
            # What separates the plain likelihood separates this one, and nothing else does.
            if (separation := found.separation) is not None and separation.direction is not None:
                separation = separation._replace(found_in=(found.objective, found.solution))
                likelihood.flat = separation.flat
            # The quick search serves again once the rows that the effects separate are gone.
            again = quick and likelihood.flat is None and plain.likelihood.path is not None
            if not (again and likelihood.ascend(model.unit, 0)):
                likelihood.start_from(found.solution.params, 1 - units / max(lengths.trials, 1))
            notices = found.notices
        summit = likelihood.summit
        status = CONVERGED if likelihood.steps <= MOST_STEPS else STALLED
        inverse = limited_inverse(products := summit.columns.products, likelihood.flat)
        rough = Solution(status, likelihood.steps, 1.0, summit.params, 0.0, products, inverse)
        absorbed = likelihood.rank() - unit.count
        found = Found(model, model.objective(), rough, absorbed, notices, separation=separation)
        # The bias is in proportion to the other intercepts, and the error to the root of the rows.
        material = lengths.trials < others * max(others, self.many_rows)
        suspect = material or lengths.trials < (STEEPEST * others) ** 2
        if not (suspect and model.layout.coefficients and status == CONVERGED):
            return _at_summit(found)
        step = Step.measured(found, inverse @ likelihood.score_bias(summit.params), 1.0)
        if not step.length > (NO_STEP if material else LONG_STEP):
            return _at_summit(found)
        model.effects = self._variant(True)
        return _corrected(found, step, lengths, self.doubt)

    def _holds(self, design: Design, trials: float, others: float) -> bool:
        """Whether the bias of so many intercepts of other factors can be corrected."""
        return trials >= ENOUGH_ROWS * others

    def _variant(self, corrected: bool) -> "Conditioned":
        return ConditionedAndCorrected() if corrected else Conditioned()

    def criterion(self, model: Model) -> core.Objective:
        several = len(model.design.absorbed) > 1
        return super().criterion(model.with_likelihood("with_separated") if several else model)

    def null_effects(self, model: Model, values: Floats | None) -> dict[str, Floats]:
        return super().null_effects(_with_intercepts(model), values)

    def method(self, model: Model) -> str:
        return (
            f"conditional likelihood given each {unit_of(model.design).name}, intercepts absorbed"
        )

    def intercepts(self, solved: Callable[[], tuple[Model, Solution]]) -> Intercepts:
        model, solution = solved()
        return super().intercepts(lambda: (_with_intercepts(model), solution))

    def likelihood_name(self, family: Family) -> str:
        return "Conditional log-likelihood"

    def removed(self, family: Family, groups: Mapping[str, int]) -> tuple[str, str]:
        unit = max(groups, key=groups.__getitem__)
        words, refusal = Conditional().removed(family, {unit: groups[unit]})
        return words, f"{refusal} A logit under fe() is conditional unless bias_correction=False."

    def contains(self, other: Effects) -> bool:
        return isinstance(other, Conditioned | Conditional)


class ConditionedAndCorrected(Conditioned):
    """Less the bias that the other factors' intercepts leave, where they are many."""

    name, maximises = "absorbed, conditional, corrected", False

    def method(self, model: Model) -> str:
        return f"{super().method(model)}, with analytic bias correction for the other factors"
