"""Residuals, in the caller's rows."""

import copy
from typing import Any

import numpy as np

from panelglm._design import Floats, Mask
from panelglm._families import choose
from panelglm._kernels import EXPECTED, core
from panelglm._models import density
from panelglm._models.outcome import Outcome
from panelglm._results.means import (
    Predictors,
    kernel_slots,
)
from panelglm._results.predict import expected_outcome, labelled, limiting_predictors
from panelglm._results.state import State


def _plain(state: State) -> State:
    """Residuals are not scaled by a mixed model's dispersion, as they are not by a GLM's."""
    family = state.family._replace(shaped=state.family.has_theta)
    plain = copy.copy(state)
    plain.family = family
    return plain


def _fitted_slots(state: State) -> tuple[Predictors, Floats, Floats]:
    model = state.rows("A residual").model
    at = limiting_predictors(state, model.design, "estimated")
    mean = expected_outcome(state, model.design, at)
    if model.design.strata is not None and not state.family.categorical:
        bounded = np.clip(mean, 1e-300, 1 - 2.0**-53 if state.family.binary else None)
        at = at._replace(eta=np.log(bounded) - (np.log1p(-bounded) if state.family.binary else 0))
    return at, mean, kernel_slots(state, at, model.outcome.y)


def _observed_levels(outcome: Outcome) -> Mask:
    """Levels, in their own order, by rows."""
    codes = np.insert(np.arange(1, len(outcome.levels or ())), outcome.base, 0)
    return outcome.y == codes[:, None]


def row_deviances(state: State) -> Floats:
    state = _plain(state)
    outcome = state.rows().model.outcome
    at, mean, slots = _fitted_slots(state)
    if state.family.categorical:
        chance = (mean * _observed_levels(outcome)).sum(axis=0)
        values = np.log(np.maximum(chance, 1e-300)) * (
            1 if outcome.weights is None else outcome.weights
        )
    else:
        values = core.family_derivatives(state.family, outcome.y, outcome.weights, slots)[0]
    return np.maximum(2 * (density.saturated_rows(state.family, outcome, at.log_shape) - values), 0)


def _two_part_variance(state: State, at: Predictors, mean: Floats) -> Floats:
    count = core.inverse_link("log", at.eta[0])[0]
    square_over_mean = 1 + count * (1 + (np.exp(-at.log_shape) if state.family.shaped else 0))
    return mean * (square_over_mean - mean)


def residuals(state: State, type: str) -> Any:
    choose("type", type, ("deviance", "pearson", "response"))
    state = _plain(state)
    family, model = state.family, state.rows("A residual").model
    outcome, design = model.outcome, model.design
    at, mean, slots = _fitted_slots(state)
    weights = 1.0 if outcome.weights is None else outcome.weights
    if family.categorical:
        error = _observed_levels(outcome) - mean
        precision = weights / np.maximum(mean * (1 - mean), 1e-300)
        sign = np.sign(np.arange(family.levels) @ error) if family.kind == "ordinal" else 1.0
    else:
        error = outcome.y - mean[0]
        sign = np.sign(error)
    if type == "deviance":
        return labelled(design, sign * np.sqrt(row_deviances(state)))
    if type == "pearson" and family.categorical:
        error = error * np.sqrt(precision)
    elif type == "pearson" and family.two_part:
        error = error * np.sqrt(
            weights / np.maximum(_two_part_variance(state, at, mean[0]), 1e-300)
        )
    elif type == "pearson":
        _, d1, d2, _ = core.family_derivatives(family, outcome.y, outcome.weights, slots, EXPECTED)
        error = sign * np.abs(d1[0]) / np.sqrt(np.maximum(-d2[0], 1e-300))
    return labelled(design, error, outcome.levels if family.categorical else None)
