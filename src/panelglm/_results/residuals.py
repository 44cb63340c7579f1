"""Residuals, in the caller's rows."""

from typing import Any

import numpy as np

from panelglm._design import Floats, Mask
from panelglm._families import Family, choose
from panelglm._kernels import EXPECTED, core
from panelglm._models import density
from panelglm._models.outcome import Outcome
from panelglm._results.means import (
    Predictors,
    kernel_slots,
)
from panelglm._results.predict import expected_outcome, labelled, limiting_predictors
from panelglm._results.state import State


def _unscaled(family: Family) -> Family:
    """Residuals are not scaled by a mixed model's dispersion, as they are not by a GLM's."""
    return family._replace(shaped=family.has_theta)


def _fitted_slots(state: State) -> tuple[Predictors, Floats, Floats]:
    model = state.rows("A residual").model
    at = limiting_predictors(state, model.design, "estimated")
    mean = expected_outcome(state, model.design, at)
    if model.design.strata is not None and not state.family.categorical:
        bounded = np.clip(mean, 1e-300, 1 - 2.0**-53 if state.family.binary else None)
        at = at._replace(eta=np.log(bounded) - (np.log1p(-bounded) if state.family.binary else 0))
    return at, mean, kernel_slots(state, at, model.outcome.y)[: _unscaled(state.family).slots]


def observed_levels(outcome: Outcome) -> Mask:
    """Levels, in their own order, by rows."""
    codes = np.insert(np.arange(1, len(outcome.levels or ())), outcome.base, 0)
    return outcome.y == codes[:, None]


def _deviances(state: State, at: Predictors, mean: Floats, slots: Floats) -> Floats:
    family, outcome = _unscaled(state.family), state.rows().model.outcome
    if family.categorical:
        values = np.log(np.maximum((mean * observed_levels(outcome)).sum(axis=0), 1e-300))
        values *= 1 if outcome.weights is None else outcome.weights
    else:
        values = core.family_derivatives(family.kernel, outcome.y, outcome.weights, slots)[0]
    return np.maximum(2 * (density.saturated_rows(family, outcome, at.log_shape) - values), 0)


def _pearson_sizes(state: State, at: Predictors, mean: Floats, slots: Floats) -> Floats:
    family, outcome = _unscaled(state.family), state.rows().model.outcome
    weights = 1.0 if outcome.weights is None else outcome.weights
    if family.categorical:
        error, variance = observed_levels(outcome) - mean, mean * (1 - mean)
        return np.abs(error) * np.sqrt(weights / np.maximum(variance, 1e-300))
    if family.two_part:
        count, mean = core.inverse_link("LOG", np.minimum(at.eta[0], 200))[0], mean[0].clip(0, 1e90)
        square_over_mean = 1 + count * (1 + (np.exp(-at.log_shape) if family.shaped else 0))
        variance = mean * (square_over_mean - mean)
        return np.abs(outcome.y - mean) * np.sqrt(weights / np.maximum(variance, 1e-300))
    _, d1, d2, _ = core.family_derivatives(
        family.kernel, outcome.y, outcome.weights, slots, EXPECTED
    )
    return np.abs(d1[0]) / np.sqrt(np.maximum(-d2[0], 1e-300))


def residuals(state: State, type: str) -> Any:
    choose("type", type, ("deviance", "pearson", "response"))
    family, model = state.family, state.rows("A residual").model
    outcome, design = model.outcome, model.design
    at, mean, slots = _fitted_slots(state)
    error = observed_levels(outcome) - mean if family.categorical else outcome.y - mean[0]
    if type == "deviance":
        if family.kind == "ordinal":
            error = np.arange(family.levels) @ error
        sign = 1.0 if family.kind == "multinomial" else np.sign(error)
        values = sign * np.sqrt(_deviances(state, at, mean, slots))
    elif type == "pearson":
        values = np.sign(error) * _pearson_sizes(state, at, mean, slots)
    else:
        return labelled(design, error, outcome.levels if family.categorical else None)
    if outcome.weights is not None:  # nothing keeps the means of these rows in range
        values = np.where(outcome.weights > 0, values, 0.0)
    return labelled(design, values, outcome.levels if values.ndim > 1 else None)
