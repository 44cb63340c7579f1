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
from panelglm._models.layout import thresholds_by_row, thresholds_cross
from panelglm._models.limits import Limit, find_limit, predicts_perfectly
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
    return model_class(design)(family, design, outcome, options)


def estimate(model: Model) -> tuple[Model, Solution, Estimates]:
    """The model may come back with other columns, if its own were collinear."""
    try:
        solution, limit = _solve(model)
    except Collinear:
        bases = model.screened_bases()
        model = type(model)(model.family, model.design, model.outcome, model.options, bases)
        solution, limit = _solve(model)
    estimates = _collect(model, solution, limit)
    _report(model, estimates)
    return model, solution, estimates


def _solve(model: Model) -> tuple[Solution, Limit | None]:
    """The solution, and the directions in which it is flat if it has any."""
    objective, solution = model.solve()
    if solution.status == INVALID:
        raise ModelError(
            f"No coefficients were found that keep every mean of {model.outcome.name!r} in range "
            f"under the {model.family.link} link; check any offset, or use another link."
        )
    limit = find_limit(model, objective, solution) if model.family.link in UNBOUNDED else None
    if limit is not None:
        status = CONVERGED if predicts_perfectly(model, solution) else solution.status
        return solution._replace(status=status, inverse=limit.inverse), limit
    if 0.0 in solution.inverse.diagonal()[: model.layout.size].tolist():
        # The solver froze a direction that has no information, yet leads to no limit.
        solution = solution._replace(status=STALLED, inverse=solution.inverse * np.nan)
    return solution, None


def _collect(model: Model, solution: Solution, limit: Limit | None) -> Estimates:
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
        pearson = -2 * solution.value if family.linear else model.total(_pearson, solution)
        dispersion = max(pearson, 0.0) / df_resid if df_resid > 0 else math.nan
        covariance *= dispersion
    elif family.kind == "ordinal" and isinstance(model, Conditional):
        bread = transform @ solution.inverse
        covariance = bread @ model.total(_score_products, solution.theta) @ bread.T
    aliased = layout.aliased
    if limit is not None and limit.unidentified[: len(layout.names)].any():
        aliased = limit.unidentified[: len(layout.names)] | (False if aliased is None else aliased)
    return Estimates(
        model.kind,
        model.method,
        layout.names,
        parameters,
        covariance,
        aliased,
        limit and limit.direction,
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


def _score_products(model: Conditional, theta: Floats) -> Floats:
    scores = model.scores(theta)[0]
    if model.outcome.weights is not None:  # a stratum's weight counts copies of it
        copies = model.outcome.weights[model.strata.groups.first_rows()]
        scores /= np.sqrt(np.where(copies > 0, copies, 1.0))[:, None]
    return scores.T @ scores


def _rows_with_excess_zeros(model: Model, coefficients: Floats) -> int:
    assert model.design.zero is not None
    return int((model.design.zero.linear(coefficients, model.design.rows) >= -12).sum())


def _rows_with_crossed_thresholds(model: Model, parameters: Floats) -> int:
    coefficients, levels = parameters[: len(model.layout.names)], model.outcome.levels
    cuts = thresholds_by_row(model.design, model.options.thresholds, levels, coefficients)
    return int(thresholds_cross(cuts).sum())


def _pearson(model: Model, solution: Solution) -> float:
    return float(pearson_rows(model, model.row_predictors(solution.theta)).sum())


def pearson_rows(model: Model, eta: Floats) -> Floats:
    weights = model.informative_weights()
    _, d1, d2, _ = core.family_derivatives(
        model.family.kernel, model.outcome.y, weights, eta, EXPECTED
    )
    counted = (d2[0] < 0) & np.isfinite(d2[0])
    return (np.where(counted, d1[0], 0.0) / np.sqrt(np.where(counted, -d2[0], 1.0))) ** 2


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
    if model.design.nominal is not None:
        crossed = model.total(_rows_with_crossed_thresholds, estimates.parameters)
        if crossed:
            problems.append(
                ConvergenceWarning(
                    f"The thresholds cross in {crossed} rows, where the nominal terms give a "
                    "negative probability; merge outcome levels or use fewer nominal terms."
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
        if not model.total(_rows_with_excess_zeros, estimates.parameters[first : len(names)]):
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
