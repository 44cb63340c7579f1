"""From a design to estimates: choose the model, solve it, and say what was found."""

import math
from dataclasses import dataclass

import numpy as np

from panelglm._design import Design, Floats, Mask
from panelglm._errors import (
    AliasWarning,
    BiasWarning,
    ConvergenceWarning,
    ModelError,
    PanelGLMWarning,
    SeparationWarning,
    warn,
)
from panelglm._families import UNBOUNDED, Family
from panelglm._kernels import CONVERGED, EXPECTED, INVALID, STALLED, core
from panelglm._models.absorbed import Absorbed
from panelglm._models.conditional import Conditional
from panelglm._models.covariance import Covariance
from panelglm._models.crossed import Crossed
from panelglm._models.limits import SUSPECT_ITERATIONS, find_limit
from panelglm._models.mixed import Mixed
from panelglm._models.model import Model
from panelglm._models.outcome import prepare_outcome
from panelglm._models.pooled import Pooled
from panelglm._models.random import Random
from panelglm._models.solve import Collinear, Solution
from panelglm._options import Options, check_options

SHORT_PANEL = 20  # rows a level; below this, an intercept for each biases binary slopes by over 5%


@dataclass
class Estimates:
    """A fit's numbers, without its data.

    `parameters` are the coefficients, then the log of any shape parameter, then the cells of the
    covariance factors. They are always finite: 0 if aliased, and large along `direction`.
    """

    kind: str  # pooled, conditional, absorbed or random
    method: str
    names: tuple[str, ...]  # of the coefficients
    parameters: Floats
    covariance: Floats
    aliased: Mask | None  # over the coefficients
    direction: Floats | None  # over the parameters; not zero for those that are infinite
    loglik: float
    count: int  # of parameters, as AIC counts them
    nobs: int
    df_resid: int
    dispersion: float | None
    converged: bool
    iterations: int
    covariances: tuple[Covariance, ...]
    notes: tuple[str, ...]  # for the summary


def model_class(design: Design) -> type[Model]:
    if design.random:
        return Random if len(design.random) == 1 else Crossed
    return Conditional if design.strata else Absorbed if design.absorbed else Pooled


def make_model(family: Family, design: Design, options: Options) -> Model:
    check_options(options, family, design)
    outcome = prepare_outcome(design, family, options.reference)
    if family.categorical:
        family = family._replace(levels=len(outcome.levels or ()))
        if family.kind == "multinomial" and design.main.offset is not None:
            raise ModelError(
                "A multinomial model has a predictor a level, so it takes no offset()."
            )
    return model_class(design)(family, design, outcome, options)


def estimate(model: Model) -> tuple[Model, Solution, Estimates]:
    """The model may come back with other columns, if its own were collinear."""
    try:
        objective, solution = model.solve()
    except Collinear:
        bases = model.screened_bases()
        model = type(model)(model.family, model.design, model.outcome, model.options, bases)
        objective, solution = model.solve()
    family = model.family
    if solution.status == INVALID:
        raise ModelError(
            f"No coefficients were found that keep every mean of {model.outcome.name!r} in range "
            f"under the {family.link} link; check any offset, or use another link."
        )
    direction = None
    if family.link in UNBOUNDED and (
        solution.iterations >= SUSPECT_ITERATIONS or solution.least_pivot < 1e-10
    ):
        limit = find_limit(model, objective, solution)
        if limit is not None:
            direction, solution = limit.direction, solution._replace(inverse=limit.inverse)
    if direction is None and not solution.inverse.diagonal()[: model.layout.size].all():
        # The solver froze a direction that has no information, yet leads to no limit.
        solution = solution._replace(status=STALLED, inverse=solution.inverse * np.nan)
    estimates = _collect(model, solution, direction)
    _report(model, estimates)
    return model, solution, estimates


def _collect(model: Model, solution: Solution, direction: Floats | None) -> Estimates:
    family, layout, transform = model.family, model.layout, model.transform()
    parameters = transform.dot(solution.theta)
    covariance = transform.dot(solution.inverse).dot(transform.T)
    rank = layout.size - family.shaped + model.absorbed_count
    count = rank + (family.shaped or family.dispersed) + model.extra
    df_resid = model.outcome.nobs - (count if isinstance(model, Mixed) else rank)
    dispersion = None
    if isinstance(model, Mixed) and family.dispersed:
        parameters[len(layout.names)] += 2 * math.log(model.response_scale)
        dispersion = math.exp(parameters[len(layout.names)])
    elif family.dispersed:
        dispersion = _pearson(model, solution) / df_resid if df_resid > 0 else math.nan
        covariance *= dispersion
    elif family.kind == "ordinal" and isinstance(model, Conditional):
        influence = model.scores(solution.theta)[0] @ solution.inverse @ transform.T
        if model.outcome.weights is not None:  # a stratum's weight counts copies of it
            copies = model.outcome.weights[model.strata.groups.first_rows()]
            influence /= np.sqrt(np.where(copies > 0, copies, 1.0))[:, None]
        covariance = influence.T @ influence
    return Estimates(
        model.kind,
        model.method,
        layout.names,
        parameters,
        covariance,
        layout.aliased,
        direction,
        model.loglik(solution.value),
        count,
        model.outcome.nobs,
        df_resid,
        dispersion,
        solution.status == CONVERGED,
        solution.iterations,
        tuple(model.covariances) if isinstance(model, Mixed) else (),
        tuple(model.notes),
    )


def _pearson(model: Model, solution: Solution) -> float:
    if model.family.linear:
        return max(-2 * solution.value, 0.0)
    return float(pearson_rows(model, model.row_predictors(solution.theta)).sum())


def pearson_rows(model: Model, eta: Floats) -> Floats:
    weights = model.informative_weights()
    _, d1, d2, _ = core.family_derivatives(model.family, model.outcome.y, weights, eta, EXPECTED)
    return d1[0] ** 2 / np.where(d2[0] < 0, -d2[0], np.inf)


def listed(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _report(model: Model, estimates: Estimates) -> None:
    """Warn of what the user must know, and note it for the summary."""
    names = estimates.names
    problems: list[PanelGLMWarning] = []
    if estimates.aliased is not None and estimates.aliased.any():
        reason = {
            "conditional": "constant within the informative strata or aliased with earlier columns",
            "absorbed": "absorbed by fe() or aliased with earlier columns",
        }.get(model.kind, "constant or aliased with earlier columns")
        lost = listed([names[j] for j in np.flatnonzero(estimates.aliased)])
        problems.append(AliasWarning(f"No coefficient (NaN) for {lost}: {reason}."))
    if estimates.direction is not None:
        separated = _note_boundaries(model, estimates)
        if separated:
            problems.append(
                SeparationWarning(
                    f"Separation: {listed(separated)} predict some outcomes perfectly, so these "
                    "coefficients are infinite and the others are their limits. Merge or drop "
                    "the levels or columns concerned if you need finite ones."
                )
            )
    if not estimates.converged:
        problems.append(
            ConvergenceWarning(
                f"The fit did not converge in {estimates.iterations} iterations. "
                + (
                    "A variance or coefficient may have no finite estimate, or the Laplace "
                    "approximation may be failing; try fewer random terms, or quadrature."
                    if model.kind == "random"
                    else "The estimates may lie on the edge of what the link allows; try its "
                    "default, or fewer terms."
                )
            )
        )
    if model.family.name in ("binomial", "negbin") and model.kind in ("pooled", "absorbed"):
        problems += _short_panel(model, estimates)
    for problem in problems:
        estimates.notes += (str(problem),)
        warn(problem)


def _note_boundaries(model: Model, estimates: Estimates) -> list[str]:
    """Note the limits that are results, and return the coefficients that are separated."""
    assert estimates.direction is not None
    family, names = model.family, estimates.names
    moving = [name for name, step in zip(names, estimates.direction, strict=False) if step]
    if family.has_theta and estimates.direction[len(names)] > 0:
        estimates.notes += ("theta is on its boundary, infinity: the counts are Poisson.",)
    elif family.has_theta and estimates.direction[len(names)] < 0:
        estimates.notes += ("theta is on its boundary, zero: the counts follow a log series.",)
        moving = [name for name in moving if name != "count_(Intercept)"]
    if family.kind == "inflated":
        assert model.design.zero is not None
        zero = model.design.zero
        first = len(names) - len(zero.labels)
        if zero.linear(estimates.parameters[first : len(names)], model.design.rows).max() < -12:
            estimates.notes += ("The zero part is on its boundary: there are no excess zeros.",)
            moving = [name for name in moving if not name.startswith("zero_")]
            if zero.intercept:  # its slopes then have no meaning
                aliased = (
                    np.zeros(len(names), bool) if estimates.aliased is None else estimates.aliased
                )
                estimates.aliased = aliased | (np.arange(len(names)) > first)
                estimates.parameters[first : len(names)] = estimates.direction[
                    first : len(names)
                ] = 0
                estimates.parameters[first], estimates.direction[first] = -100.0, -1.0
    return moving


def _short_panel(model: Model, estimates: Estimates) -> list[BiasWarning]:
    design = model.design
    if design.absorbed:
        name, levels = max(((g.name, g.count) for g in design.absorbed), key=lambda g: g[1])
    elif len(design.main.names) >= SHORT_PANEL:
        name, span = max(design.main.terms.items(), key=lambda term: len(term[1]))
        levels = len(span) if len(span) >= SHORT_PANEL else 0
    else:
        return []
    trials = model.outcome.trials
    each = (design.rows if trials is None else trials.sum()) / max(levels, 1)
    if model.family.has_theta and levels:
        estimates.notes += (
            f"With an intercept for each level of {name}, theta is biased upwards on short panels.",
        )
    elif levels and each < SHORT_PANEL and not model.options.bias_correction:
        return [
            BiasWarning(
                f"With an intercept for each level of {name} and {each:.1f} rows a level, the "
                "slopes are biased away from zero (at two rows they double). Use strata() for a "
                "logit, or fe() with bias_correction=True."
            )
        ]
    return []
