"""Predictions, in the caller's rows."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats
from panelglm._errors import DataError, ModelError
from panelglm._families import UNBOUNDED, choose
from panelglm._kernels import core
from panelglm._models.conditional import INTERCEPT_EFFECT, Strata
from panelglm._models.groups import arrange
from panelglm._models.outcome import with_base_first
from panelglm._results.means import (
    Predictors,
    fixed_predictors,
    mean_outcome,
    predictors,
)
from panelglm._results.state import State

STILL = 1e-2  # a smaller drift along the path to infinity is rounding
FAR = 1e3  # a logit this large gives a probability of exactly 0 or 1


def design_for(state: State, newdata: Any, effects: str = "estimated") -> Design:
    choose("effects", effects, ("estimated", "zero", "average"))
    if effects != "estimated" and state.estimates.kind != "random":
        raise ModelError(f'effects="{effects}" applies only to models with random effects.')
    if newdata is None:
        return state.rows("Predicting without newdata").model.design
    return state.recipe.apply(newdata)


def labelled(design: Design, values: Any, columns: Any = None, every_row: bool = False) -> Any:
    """Under the input's index. With `every_row`, rows that were dropped are there as missing."""
    used = design.used
    index = design.index
    if index is None:
        index = pd.RangeIndex(design.rows if used is None else len(used))
    result = pd.Series(values) if columns is None else pd.DataFrame(values.T, columns=columns)
    if used is not None and every_row:
        result = result.set_axis(np.flatnonzero(used)).reindex(range(len(used)))
    return result.set_axis(index if used is None or every_row else index[used])


def _drift(state: State, design: Design) -> Predictors | None:
    """How separation moves the predictors. Absorbed intercepts move too, so not for those."""
    direction = state.estimates.direction
    if direction is None or design.absorbed:
        return None
    origin, moved = (fixed_predictors(state, design, k * direction) for k in (0, 1))
    if moved.second is None or origin.second is None:
        return Predictors(moved.eta - origin.eta, None, 0.0)
    return Predictors(moved.eta - origin.eta, moved.second - origin.second, 0.0)


def _pushed(values: Floats, drift: Floats, distance: float) -> Floats:
    return values + np.where(np.abs(drift) > STILL, np.copysign(distance, drift), 0.0)


def link_limits(state: State, design: Design, eta: Floats) -> Floats:
    if design.absorbed and state.family.link in UNBOUNDED:
        return np.where(np.abs(eta) > 1e20, np.copysign(np.inf, eta), eta)
    drift = _drift(state, design)
    return eta if drift is None else _pushed(eta, drift.eta, np.inf)


def limiting_predictors(state: State, design: Design, effects: str) -> Predictors:
    """Where separation sends a single predictor to infinity, it is infinite.

    Several predictors stay finite and go far out, because their differences decide the limits.
    """
    at = predictors(state, design, state.estimates.parameters, effects)
    drift = _drift(state, design) if design.strata is None else None
    if design.absorbed:
        return at._replace(eta=link_limits(state, design, at.eta))
    if drift is None:
        return at
    if state.family.kind == "multinomial":
        levels = np.insert(drift.eta, 0, 0.0, axis=0)
        behind = _pushed(np.zeros_like(levels), levels - levels.max(axis=0), FAR)
        return at._replace(eta=at.eta + (behind[1:] - behind[0]))
    if at.second is None or drift.second is None:
        return at._replace(eta=_pushed(at.eta, drift.eta, np.inf))
    gap = drift.second - drift.eta if state.family.categorical else drift.second
    return at._replace(second=_pushed(at.second, gap, FAR))


def _fitted_levels(state: State, design: Design) -> Floats:
    """The response as codes into the fit's levels, which omit any that had only weight zero."""
    response = design.response
    assert response is not None
    codes = pd.Index(state.target.levels).get_indexer(response.levels)
    codes = codes[response.values.astype(np.intp)]
    if ((codes < 0) & (design.weights is None or design.weights > 0)).any():
        raise DataError(
            f"{response.name!r} has a level that had no weight in the fit; drop those rows."
        )
    return np.maximum(codes, 0.0)


def given_totals(state: State, design: Design, eta: Floats) -> Floats:
    """Each row's expected outcome given its stratum's totals."""
    assert design.strata is not None
    family, response = state.family, design.response
    if family.kind == "ordinal":
        raise ModelError(
            "strata() removes the thresholds, so there are no probabilities or residuals; "
            'use predict(type="link").'
        )
    groups, codes = arrange(design.strata), design.strata.codes
    if response is not None and family.variance == "mu" and (response.values < 0).any():
        raise DataError(f"{response.name!r} must be zero or more in newdata, or be left out.")
    if family.variance == "mu" or (response is None and family.binary):
        odds = np.exp(eta - groups.summarise(eta[0])[2][codes])
        totals = 1.0 if response is None else groups.summarise(response.values)[0][codes]
        return totals * odds / groups.summarise(odds[0])[0][codes]
    if response is None:
        raise DataError(
            f"With strata(), a multinomial's probabilities depend on each stratum's outcomes; "
            f'include {state.target.name!r} in newdata, or use type="link".'
        )
    y = response.values
    if family.binary and not np.isin(y, (0, 1)).all():
        raise DataError(f"{response.name!r} must be 0 or 1 in newdata, or be left out.")
    if family.binary:
        observed = y[None]
    else:
        y = with_base_first(_fitted_levels(state, design), state.target.base)
        observed = y == np.arange(1, family.levels)[:, None]
    effects = INTERCEPT_EFFECT if family.binary else ()
    strata, none = Strata(family, groups, y, None), np.empty(0)
    source = core.Source(family.kernel, y, None, (), none, none, list(eta), (), effects)
    expected = observed - (
        strata.kernel(strata.bundles(source)).row_slopes(none) if len(strata.units) else 0.0
    )
    if family.binary:
        return expected.clip(0, 1)
    return np.insert(expected, state.target.base, 1 - expected.sum(axis=0), axis=0).clip(0, 1)


def expected_outcome(state: State, design: Design, at: Predictors) -> Floats:
    if design.strata is not None and design.rows:
        return given_totals(state, design, at.eta)
    return mean_outcome(state, at)


def predict(state: State, newdata: Any, type: str, effects: str, threshold: float) -> Any:
    choose("type", type, ("response", "link", "class"))
    family, target = state.family, state.target
    if type == "class" and not (family.binary or family.categorical):
        raise ModelError('type="class" needs a binary, ordinal or multinomial outcome.')
    valid = isinstance(threshold, Real) and 0 <= threshold <= 1
    if not valid or (threshold != 0.5 and not (type == "class" and family.binary)):
        raise ModelError('threshold= is a probability, for type="class" with a binary outcome.')
    design, every_row = design_for(state, newdata, effects), newdata is not None
    if type == "link":
        at = predictors(state, design, state.estimates.parameters, effects)
        eta = link_limits(state, design, at.eta)
        if family.kind == "multinomial":
            return labelled(
                design, np.insert(eta, target.base, 0, axis=0), target.levels, every_row
            )
        return labelled(design, eta[0], None, every_row)
    mean = expected_outcome(state, design, limiting_predictors(state, design, effects))
    if type == "class":
        codes = mean.argmax(axis=0) if family.categorical else (mean[0] > threshold).astype(np.intp)
        classes = codes if target.classes is None else target.classes.take(codes).array
        return labelled(design, classes, None, every_row)
    if family.categorical:
        return labelled(design, mean, target.levels, every_row)
    return labelled(design, mean[0], None, every_row)
