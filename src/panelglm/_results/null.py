"""Deviances, and the comparison with the model that has no slopes."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import Matrix
from panelglm._errors import COLLECTED, ModelError
from panelglm._kernels import EXPECTED, OBSERVED, core
from panelglm._models import density
from panelglm._models.estimate import Estimates, estimate
from panelglm._models.model import Model
from panelglm._models.solve import Solution
from panelglm._results.coefficients import quadratic_form, wald_tail
from panelglm._results.state import State


class Null(NamedTuple):
    model: Model
    solution: Solution
    estimates: Estimates


@contextmanager
def quietly() -> Iterator[None]:
    """For refits, whose warnings would repeat the fit's own or concern a model nobody asked for."""
    token = COLLECTED.set([])
    try:
        yield
    finally:
        COLLECTED.reset(token)


def _without_slopes(matrix: Matrix) -> Matrix:
    return Matrix((), (), matrix.intercept, {}, matrix.offset)


def fit_null(state: State) -> Null:
    """Intercepts, thresholds, offsets and effects stay."""
    model = state.rows().model
    zero = model.design.zero
    design = dataclasses.replace(
        model.design,
        main=_without_slopes(model.design.main),
        zero=zero and _without_slopes(zero),
        nominal=None,
    )
    options = model.options._replace(nominal=None, bias_correction=False, reml=False)
    with quietly():
        return Null(*estimate(type(model)(model.family, design, model.outcome, options)))


def is_glm(state: State) -> bool:
    return state.family.kind in ("glm", "count") and state.estimates.kind in ("pooled", "absorbed")


def height(solution: Solution, estimates: Estimates) -> float:
    """The log-likelihood, up to a constant; in a GLM with a dispersion, at a dispersion of one."""
    unscaled = estimates.dispersion is not None and estimates.kind != "random"
    return solution.value if unscaled else estimates.loglik


def value_scale(state: State) -> float:
    """What differences in `height` are divided by."""
    dispersion = state.estimates.dispersion
    return dispersion if is_glm(state) and dispersion is not None else 1.0


def deviance(state: State) -> float:
    """Against the saturated model for GLMs; otherwise -2 loglik."""
    if not is_glm(state):
        return -2 * state.estimates.loglik
    return _deviance_at(state, state.rows().solution.value)


def _deviance_at(state: State, value: float) -> float:
    log_shape = state.log_shape(state.estimates.parameters)
    return max(2 * float(state.rows().model.total(_saturated, log_shape) - value), 0.0)


def _saturated(model: Model, log_shape: float) -> float:
    return float(density.saturated_rows(model.family, model.outcome, log_shape).sum())


def null_deviance(state: State, null: Null) -> float:
    if not is_glm(state):
        return -2 * null.estimates.loglik
    if not state.family.has_theta:
        return _deviance_at(state, null.solution.value)
    # As glm.nb does, hold theta at the full model's.
    size = len(null.solution.theta)
    base = np.append(np.zeros(size - 1), state.log_shape(state.estimates.parameters))
    held = core.Mapped(null.model.objective(), np.eye(size)[:, :-1], base)
    return _deviance_at(
        state, null.model.maximise(held, null.solution.theta[:-1], subsample=False).value
    )


def slope_mask(state: State, null: Null) -> np.ndarray:
    """Over the coefficients: those that the null model lacks."""
    kept = set(null.estimates.names)
    if state.options.nominal is not None:
        kept = {f"{name}.(Intercept)" for name in kept}
    return np.array([name not in kept for name in state.estimates.names], bool)


def slope_tests(state: State, null: Null) -> pd.DataFrame:
    estimates, solution = state.estimates, state.rows().solution
    slopes = slope_mask(state, null)
    tested = np.flatnonzero(slopes if estimates.aliased is None else slopes & ~estimates.aliased)
    if not len(tested):
        raise ModelError("The model has no slopes to test; add a term.")
    scale = value_scale(state)
    b, wald = estimates.parameters[tested], np.nan
    if estimates.direction is None or not estimates.direction[tested].any():
        wald = quadratic_form(b, estimates.covariance[np.ix_(tested, tested)])
    statistics = {"wald": wald}
    if not likelihood_objection(state):
        gain = height(solution, estimates) - height(null.solution, null.estimates)
        score = _score(state, null, slopes)
        with np.errstate(divide="ignore", invalid="ignore"):
            statistics = {
                "lr": np.divide(max(2 * gain, 0.0), scale),
                "wald": wald,
                "score": np.divide(score, scale),
            }
    values = np.array(list(statistics.values()))
    return pd.DataFrame(
        {"statistic": values, "df": len(tested), "p_value": wald_tail(state, values, len(tested))},
        index=list(statistics),
    )


def likelihood_objection(state: State) -> str | None:
    """Why likelihood ratios do not test the fit's coefficients, as words to follow "not valid"."""
    if state.covariance_note is not None:
        return f"when the covariance is {state.covariance_note}"
    if state.options.reml:
        return "under REML"
    return "for bias-corrected estimates" if state.options.bias_correction else None


def _score(state: State, null: Null, slopes: np.ndarray) -> float:
    model, count = state.rows().model, len(slopes)
    known = len(null.estimates.names)
    point = np.concatenate([np.zeros(count), null.estimates.parameters[known:]])
    point[:count][~slopes] = null.estimates.parameters[:known]
    if state.family.linear and state.estimates.kind == "random":
        ratio = null.model.response_scale / model.response_scale
        point[count] -= 2 * np.log(model.response_scale)
        point[count + 1 :] *= ratio
    transform = model.transform()
    present = transform.any(axis=1)
    theta = np.linalg.solve(transform[present], point[present])
    objective = model.objective()
    _, gradient, information = objective.evaluate(theta, EXPECTED if is_glm(state) else OBSERVED)
    if objective.rough >= 0:  # only a guide, but sound for the coefficients given the rest
        size = model.layout.size - state.family.shaped
        gradient, information = gradient[:size], information[:size, :size].copy()
    return float(gradient @ core.invert(information) @ gradient)
