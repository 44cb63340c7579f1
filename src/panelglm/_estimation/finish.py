"""From a model to its estimates: search, and then say what was found."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from panelglm._design import MAIN, Floats, Mask
from panelglm._errors import (
    AliasWarning,
    BiasWarning,
    ConvergenceWarning,
    ModelError,
    PanelGLMWarning,
    SeparationWarning,
    listed,
    warn,
)
from panelglm._estimation.carried import carried_along
from panelglm._estimation.covariance import Covariance
from panelglm._estimation.effects import Found
from panelglm._estimation.firth import allow_for_separation, firth_obstacle, penalised_search
from panelglm._estimation.lagged import lag_warnings
from panelglm._estimation.model import Model
from panelglm._estimation.requests import check_request
from panelglm._estimation.sandwich import choose_covariance
from panelglm._estimation.separation import (
    Separation,
    at_its_limit,
    lost_slopes,
    predicts_perfectly,
)
from panelglm._estimation.solve import Collinear, Solution, least
from panelglm._families.base import Boundary, Notice
from panelglm._kernels import CONVERGED, GRADIENT, INVALID, STALLED
from panelglm._options import FREQUENCY
from panelglm._rows import ByFit

SHORT_PANEL = 20  # rows a level; below this, an intercept for each biases binary slopes by over 5%
EXACT = 1e12  # the predictors' size over a row's sd, from which that sd is rounding
SHORT_FOR_FIRTH = 5  # the same under that penalty
SHOWING = 0.75  # standard errors of bias, from which they allow for it


class Estimates(NamedTuple):
    """A fit's numbers. `values` are always finite: 0 if aliased, and large along `direction`."""

    method: str
    values: Floats  # of the parameters
    covariance: Covariance
    aliased: Mask | None  # over the coefficients; with a `direction`, separation leaves one free
    direction: Floats | None  # over the parameters; not zero for those that are infinite
    loglik: ByFit
    parameter_count: ByFit  # as AIC counts them
    nobs: ByFit
    size: ByFit  # the observations, as BIC counts them
    weight_type: str | None
    df_resid: ByFit
    dispersion: ByFit | None
    converged: ByFit
    iterations: ByFit
    notes: tuple[str, ...]  # for the summary


def estimate(model: Model) -> tuple[Model, Solution, Estimates]:
    """The model may come back with other columns, if its own were collinear."""
    if model.options.vcov is not None or model.options.cluster is not None:
        check_request(model)
    search = penalised_search if model.options.firth else model.effects.search
    try:
        return finish(search(model))
    except Collinear:
        model = model.but(bases=model.screened_bases())
    return finish(search(model))


def _allowing_for_bias(
    model: Model, solution: Solution, covariance: Covariance, notices: list[Notice]
) -> Covariance:
    """One that the estimates keep, and that more rows of the same kind would not shrink."""
    if (score := model.effects.bias_left(model, solution)) is None:
        return covariance
    move = model.layout.transform @ solution.inverse[:, : len(score)] @ score
    if not (move**2 > SHOWING**2 * covariance.matrix.diagonal()).any():
        return covariance
    notices.append(
        "Absorbed effects that rest on few events bias the coefficients, and the errors allow "
        "for that; bias_correction=False leaves it out."
    )
    return covariance.plus(move[:, None], np.ones((1, 1)))


def finish(found: Found) -> tuple[Model, Solution, Estimates]:
    model, solution, separation = _settle(found)
    family, effects, data, layout = model.family, model.effects, model.data, model.layout
    outcome, count, notices = model.outcome, model.parameters.count, list(found.notices)
    if (family.shaped or family.shape_formula) and data.singles_out(_is_exact(model, solution)):
        solution = solution._replace(status=STALLED, inverse=solution.inverse * np.nan)
        notices.append(
            ConvergenceWarning(
                "The terms fit some rows exactly (in a tobit, the uncensored ones), so their "
                "variance goes to zero, the likelihood has no maximum, and there are no standard "
                "errors (NaN); use fewer terms, or more rows."
            )
        )
    elif effects.corrects_bias and family.link.unbounded:
        _check_settled(model, solution)
    values, aliased, direction = layout.values(solution.params), layout.aliased, None
    if separation is not None and separation.unidentified[:count].any():
        aliased = separation.unidentified[:count] | (False if aliased is None else aliased)
    if aliased is not None and aliased.any():
        lost = listed([model.parameters.names[j] for j in np.flatnonzero(aliased)])
        notices.append(AliasWarning(f"No coefficient (NaN) for {lost}: {effects.alias_reason}."))
    if separation is not None and separation.direction is not None:
        searched = separation.found_in or (found.objective, solution)
        carried = partial(carried_along, model, *searched, separation)
        # Without the response's unit, as are the absorbed effects' path and the bound on a drift.
        direction = separation.direction.copy()
        for block in model.parameters.of(MAIN):
            direction[block.indices] /= layout.scale
        values, direction, aliased = _explain(model, values, direction, aliased, carried, notices)
    if separation is not None and separation.faint is not None and separation.faint.any():
        notices.append(_nearly_separated(model, separation.faint))
    _add_problems(model, solution, values, notices)

    rank = layout.coefficients + found.absorbed
    parameter_count = rank + (family.shaped or family.dispersed) + layout.variance_count
    df_resid = outcome.size - effects.spent_df(rank, parameter_count)
    if effects.has_unit_effects or separation is not None:
        df_resid = df_resid - model.total("idle_df") + lost_slopes(model, separation)
    if outcome.weight_type == FREQUENCY and data.warns(
        outcome.size < np.minimum(rank, outcome.nobs)
    ):
        notices.append(
            PanelGLMWarning(
                f"As frequencies, the weights add up to only {outcome.size:.3g} observations, so "
                'the errors mean nothing; for shares of a population use weight_type="sampling".'
            )
        )
    dispersion = _dispersion(model, solution, values, df_resid)
    void = separation is not None and df_resid < 1 and _none_finite(count, direction, aliased)
    covariance, doubts = choose_covariance(model, solution, df_resid, dispersion, void)
    notices += doubts
    if model.settings.jeffreys is not None and covariance.is_sandwich:
        covariance = allow_for_separation(model, solution, covariance, dispersion, notices)
    if covariance.by_default and model.options.bias_correction is None:
        covariance = _allowing_for_bias(model, solution, covariance, notices)
    if model.design.lagged_response:
        notices += lag_warnings(model)
    for notice in notices:
        if not isinstance(notice, str):
            warn(notice)
    loglik = math.nan * solution.value
    if family.has_likelihood and effects.has_likelihood:
        loglik = (
            family.loglik(solution.value, outcome, data.over_rows)
            + model.total("constant")
            - found.excess
        )
        loglik -= family.densities(outcome) * math.log(layout.scale)
    estimates = Estimates(
        effects.method(model) + ", with Firth's penalty" * (model.settings.jeffreys is not None),
        values,
        covariance,
        aliased,
        direction,
        loglik,
        parameter_count,
        outcome.nobs,
        outcome.size,
        outcome.weight_type,
        df_resid,
        dispersion,
        solution.status == CONVERGED,
        solution.iterations,
        tuple(map(str, notices)),
    )
    return model, solution, estimates


def _check_settled(model: Model, solution: Solution) -> None:
    """A corrected score need have no root, and its last iterate is then no estimate at all."""
    if model.data.singles_out(solution.status != CONVERGED):
        factors = " and ".join(repr(own.name) for own in model.design.absorbed)
        raise ModelError(
            f"The estimates that are free of bias from the effects of {factors} did not settle in "
            f"{solution.iterations} steps, as happens where levels have few informative rows. "
            "Absorb fewer effects, or merge levels; bias_correction=False gives the biased ones."
        )


def _none_finite(count: int, direction: Floats | None, aliased: Mask | None) -> bool:
    infinite = np.zeros(count, bool) if direction is None else direction[:count] != 0
    return bool(np.all(infinite if aliased is None else infinite | aliased))


def _settle(found: Found) -> tuple[Model, Solution, Separation | None]:
    """With the directions in which the solution is flat, if it has any."""
    # The fork keeps the modes at the solution, which the objective is about to move.
    model, solution = found.model.fork(), found.solution
    data, link = model.data, model.family.link
    if data.singles_out(solution.status == INVALID):
        raise ModelError(
            f"No coefficients were found that keep every mean of {model.outcome.target.name!r} in "
            f"range under the {link.name} link; check any offset, or use another link."
        )
    model, separation = at_its_limit(model, found)
    if separation is not None:
        if model.to_screen and separation.unidentified.any():
            raise Collinear  # as columns may nearly be, though no single pivot was small
        at_limit = predicts_perfectly(model, solution) or _is_level(found)
        status = CONVERGED if at_limit else solution.status
        return model, solution._replace(status=status, inverse=separation.inverse), separation
    variances = solution.inverse.diagonal(0, -2, -1)[..., : model.layout.fixed]
    if data.singles_out(least(variances) == 0):
        # The solver froze a direction that has no information, yet leads to no limit.
        solution = solution._replace(status=STALLED, inverse=solution.inverse * np.nan)
    return model, solution, None


def _is_exact(model: Model, solution: Solution) -> ByFit:
    """Whether the information has grown until the errors are those of rounding."""
    places = [j for block in model.layout.blocks if block.part == MAIN for j in block.positions]
    information = np.abs(solution.information[..., places, places]).max(axis=-1, initial=0.0)
    sizes = np.abs(solution.params[..., places]).max(axis=-1, initial=0.0)
    return np.sqrt(information / model.outcome.size) * sizes > EXACT


def _is_level(found: Found) -> bool:
    """Far out the curvature is only rounding, so the solver cannot tell that it has arrived."""
    if found.solution.status == CONVERGED:
        return True
    gradient = found.objective.evaluate(found.solution.params, GRADIENT)[1]
    return bool(np.abs(gradient).max() < 1e-9 * found.model.unit)


def _dispersion(model: Model, solution: Solution, values: Floats, df_resid: ByFit) -> ByFit | None:
    family = model.family
    if not family.profiled:
        return np.exp(values.T[model.parameters.count]) if family.dispersed else None
    pearson = -2 * solution.value if family.linear else model.total("pearson", solution.params)
    if model.data.singles_out((df_resid <= 0) | (pearson <= 0)):
        return 0.0 if df_resid > 0 else math.nan
    return pearson / df_resid


def _explain(
    model: Model,
    values: Floats,
    direction: Floats,
    aliased: Mask | None,
    carried: Callable[[Mask], Mask],
    notices: list[Notice],
) -> tuple[Floats, Floats, Mask | None]:
    """Estimates at infinity are separation, unless the family knows them as a limiting model."""
    names = model.parameters.names
    lost = np.zeros(len(names), bool) if aliased is None else aliased.copy()
    found = Boundary(values, direction, lost, direction[: len(names)] != 0)
    found = model.family.boundary(found, model.parameters, model.data.over_rows)
    notices += found.notes
    if found.separated.any():
        found.aliased[(noise := carried(found.separated))] = True
        infinite = found.separated & ~noise
        causes, lost_names = (
            listed([names[j] for j in np.flatnonzero(own)])
            for own in (infinite if infinite.any() else noise, noise)
        )
        fate = "are infinite" if infinite.any() else "have no value (NaN)"
        also = f" Any value of {lost_names} then fits as well (NaN)." * bool(
            noise.any() and infinite.any()
        )
        notices.append(
            SeparationWarning(
                f"Separation: {causes} predict some outcomes perfectly, so these coefficients "
                f"{fate} and the others are their limits.{also} {_way_out(model)} if you need "
                "finite ones."
            )
        )
    return found.values, found.direction, found.aliased if found.aliased.any() else aliased


def _way_out(model: Model) -> str:
    firth = not firth_obstacle(model.family, model.effects)
    merge = 'Use bias_correction="firth", or merge' if firth else "Merge"
    return f"{merge} or drop the levels or columns concerned"


def _nearly_separated(model: Model, faint: Mask) -> SeparationWarning:
    names = listed([model.parameters.names[j] for j in np.flatnonzero(faint)])
    return SeparationWarning(
        f"Near separation: the coefficients of {names} are finite, but only rows that are "
        "predicted almost perfectly, or have next to no weight, keep them so. Their values and "
        f"errors mean little. {_way_out(model)}."
    )


def _add_problems(model: Model, solution: Solution, values: Floats, notices: list[Notice]) -> None:
    family, data = model.family, model.data
    bad, problem = family.bad_rows(model.parameters, values, data.over_rows)
    if data.warns(bad > 0):
        notices.append(ConvergenceWarning(problem.format(bad)))
    if data.singles_out(solution.status != CONVERGED):
        stalled = f"The fit did not converge in {solution.iterations} iterations."
        notices.append(ConvergenceWarning(f"{stalled} {model.effects.stall_advice}"))
    at_risk = family.has_theta and family.absorbs or family.biased_by_intercepts
    at_risk = at_risk or family.rows_to_correct > 0
    at_risk = at_risk and not model.effects.corrects_bias
    if not (at_risk and family.has_likelihood and (many := model.effects.many_intercepts(model))):
        return
    name, each = many[0], model.outcome.trials / many[1]
    if family.rows_to_correct:
        if data.warns((each := model.outcome.size / many[1]) < SHORT_PANEL):
            notices.append(
                BiasWarning(
                    f"With an intercept for each level of {name} and {each:.1f} rows a level, the "
                    "estimates are biased. fe() corrects that unless bias_correction=False."
                )
            )
    elif family.has_theta:
        notices.append(
            f"With an intercept for each level of {name}, theta is biased upwards on short panels."
        )
    elif data.warns(each < (SHORT_FOR_FIRTH if model.options.firth else SHORT_PANEL)):
        bias = (
            "towards zero, under Firth's penalty. A logit with strata() is free of that bias"
            if model.options.firth
            else "away from zero (at two rows they double). fe() is free of that bias unless "
            "bias_correction=False"
        )
        notices.append(
            BiasWarning(
                f"With an intercept for each level of {name} and {each:.1f} rows a level, the "
                f"slopes are biased {bias}."
            )
        )
