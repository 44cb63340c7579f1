"""Firth's estimator: the maximum of the likelihood plus half its information's log-determinant."""

import numpy as np

from panelglm._design import Floats
from panelglm._errors import ModelError
from panelglm._estimation.covariance import Covariance
from panelglm._estimation.effects import Effects, Found
from panelglm._estimation.likelihood import JeffreysPenalty
from panelglm._estimation.model import Model
from panelglm._estimation.separation import find_separation
from panelglm._estimation.solve import Solution, some
from panelglm._families.base import Family, Notice
from panelglm._kernels import CONVERGED, FISHER, INVALID, core

WEAK = 0.4  # a standard error of a standardised coefficient


def firth_obstacle(family: Family, effects: Effects) -> str | None:
    """What the model has that rules the estimator out, and the way out."""
    if not effects.has_likelihood:
        return f"{effects.short_title} has no likelihood to penalise; use cluster= in its place"
    if not effects.takes_firth:
        return (
            f"{effects.short_title} effects have no such estimator; use strata(id), factor(id) or "
            "cluster= in their place"
        )
    if not family.has_likelihood:
        return (
            f"{family.name} has no likelihood to penalise; use binomial, poisson or gamma, with "
            'vcov="HC1" for any overdispersion'
        )
    if family.shape_formula:
        return "dispformula= has no such estimator; leave one of them out"
    if not family.has_fisher_information:
        return f'family="{family.name}" has no such estimator; merge the levels that are separated'
    return None


def check_firth(family: Family, effects: Effects) -> None:
    if obstacle := firth_obstacle(family, effects):
        raise ModelError(
            'bias_correction="firth" applies to GLMs, negbin, multinomial and ordinal models that '
            f"are pooled or have strata(), but {obstacle}."
        )


def penalised_search(model: Model) -> Found:
    """The solution has the plain likelihood's value and expected information at the estimates."""
    family, data = model.family, model.data
    if family.linear:  # the penalty is a constant
        return model.effects.search(model)
    start = model.effects.neutral(model) if model.guess is None else model.guess
    penalty, screen = JeffreysPenalty(), model.to_screen
    if (family.profiled or family.shaped or not family.link.unbounded) and data.singles_out(True):
        plain = model.effects.search(model)
        if plain.solution.status == INVALID:
            return plain
        (start, penalty), screen = _from_plain_fit(model, plain.solution), 0
    if model.layout.aliased is not None and not model.effects.independent_rows:
        penalty = penalty._replace(span=_informed_span(model, start))
    model = model.evaluated(jeffreys=penalty)
    if not family.profiled:  # however large the weights are, the penalty is of order one
        model.unit = np.minimum(model.unit, 1.0)
    objective = model.penalised()
    solution = _highest(model, objective, model.maximise(objective, start, screen=screen))
    if data.singles_out(solution.status != CONVERGED):
        raise ModelError(
            "The search found no maximum of Firth's penalised likelihood. It can grow without "
            "limit where a mean reaches the edge of its link's range, thresholds meet, or theta is "
            "zero; use the logit or log link, fewer nominal terms, or poisson."
        )
    value, _, information = data.evaluate(model.objective(), solution.params, FISHER)
    solution = solution._replace(information=information, inverse=core.invert(information))
    model.effects.check_solution(model, solution)
    # Only what the penalty leaves out can have no finite value: theta, or what has no information.
    unsettled = family.shaped or penalty.span is not None
    limit = None
    if unsettled and family.link.unbounded:
        limit = find_separation(model, objective, solution)
    return Found(model, objective, solution._replace(value=value), separation=limit)


def _highest(model: Model, objective: core.Objective, found: Solution) -> Solution:
    """A small sample that is nearly separated may have another maximum, at steeper slopes.

    The penalty rewards slopes that leave a far row's chance in doubt, and so holds the search back.
    """
    if not model.family.link.distribution:
        return found
    variances = np.diagonal(found.inverse, axis1=-2, axis2=-1)
    weak = (found.status == CONVERGED) & (variances > WEAK**2).any(axis=-1)
    if not some(weak):
        return found
    search, best = {"subsample": False, "only": weak}, found
    unpenalised = model.maximise(model.objective(), found.params, most=3, **search).params
    for start in (unpenalised, 2.5 * found.params):
        steep = model.maximise(objective, start, **search)
        higher = weak & (steep.status == CONVERGED) & (steep.value > best.value + 1e-6)
        best = steep if model.data.singles_out(higher) else best
    return best


def _informed_span(model: Model, start: Floats) -> Floats | None:
    """Strata may say nothing of a direction although no column is aliased, if they lack a level."""
    sizes, axes = np.linalg.eigh(model.objective().evaluate(start)[2])
    informed = sizes > 1e-13 * sizes.max(initial=0.0)
    axes[np.abs(axes) < 1e-10] = 0.0  # the solver would chase rounding in a param that has no part
    return None if informed.all() else axes[:, informed]


def _from_plain_fit(model: Model, plain: Solution) -> tuple[Floats, JeffreysPenalty]:
    """A start, and the penalty, in which a dispersion or theta is held at that fit's estimate.

    Under a link with a bounded range only the maximum near that fit is wanted.
    """
    family, start = model.family, plain.params
    if family.link.unbounded and model.design.main.intercept:
        start = model.effects.neutral(model)
    if family.shaped:
        start[-1] = plain.params[-1]
        return start, JeffreysPenalty(log_shape=float(plain.params[-1]))
    if not family.profiled:
        return start, JeffreysPenalty()
    df = max(model.outcome.size - model.layout.coefficients, 1)
    return start, JeffreysPenalty(float(model.total("pearson", plain.params) / df))


def allow_for_separation(
    model: Model,
    solution: Solution,
    sandwich: Covariance,
    dispersion: float | None,
    notices: list[Notice],
) -> Covariance:
    """Separated rows leave almost no residuals, so a sandwich sees no error along their path.

    In the directions where the plain likelihood has no maximum, the model's variance is added.
    """
    if not model.family.link.unbounded:
        return sandwich
    model = model.fork().evaluated(jeffreys=None)
    objective, count = model.objective(), model.layout.coefficients
    plain = model.maximise(objective, solution.params, subsample=False)
    separation = find_separation(model, objective, plain)
    if separation is None or separation.direction is None:
        return sandwich
    if not separation.direction[: model.parameters.count].any():
        return sandwich
    paths = separation.flat[:count]
    own = core.invert(paths.T @ solution.information[:count, :count] @ paths)
    notices.append(
        "Separated rows leave a sandwich no residuals, so the model's own variance is added for "
        "the terms that separate them."
    )
    return sandwich.plus(model.layout.transform[:, :count] @ paths, own * (dispersion or 1.0))
