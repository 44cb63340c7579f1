"""Predictions, in the caller's rows."""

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


def limiting_predictors(state: State, design: Design, effects: str) -> Predictors:
    """Where separation sends a single predictor to infinity, it is infinite."""
    estimates = state.estimates
    at = predictors(state, design, estimates.parameters, effects)
    single = state.family.kind in ("glm", "count") and estimates.kind in ("pooled", "random")
    if estimates.direction is not None and single:
        bare = Design(design.rows, None, design.main)
        origin = fixed_predictors(state, bare, 0 * estimates.direction).eta
        drift = fixed_predictors(state, bare, estimates.direction).eta - origin
        at = at._replace(eta=np.where(np.abs(drift) > 1e-2, np.copysign(np.inf, drift), at.eta))
    if design.absorbed and state.family.link in UNBOUNDED:
        at = at._replace(eta=np.where(np.abs(at.eta) > 1e20, np.copysign(np.inf, at.eta), at.eta))
    return at


def given_totals(state: State, design: Design, eta: Floats) -> Floats:
    """Each row's expected outcome given its stratum's totals."""
    assert design.strata is not None
    family, response = state.family, design.response
    if family.kind == "ordinal":
        raise ModelError(
            'strata() removes the thresholds, so there are no probabilities; use type="link".'
        )
    groups, codes = arrange(design.strata), design.strata.codes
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
        observed, effects = y[None], INTERCEPT_EFFECT
    else:
        y = with_base_first(y, state.target.base)
        observed, effects = y == np.arange(1, family.levels)[:, None], ()
    strata, none = Strata(family, groups, y, None), np.empty(0)
    source = core.Source(family, y, None, (), none, none, list(eta), (), effects)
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
    if threshold != 0.5 and not (type == "class" and family.binary and 0 <= threshold <= 1):
        raise ModelError('threshold= is a probability, for type="class" with a binary outcome.')
    design, every_row = design_for(state, newdata, effects), newdata is not None
    at = limiting_predictors(state, design, effects)
    if type == "link" and family.kind == "multinomial":
        return labelled(
            design, np.insert(at.eta, target.base, 0.0, axis=0), target.levels, every_row
        )
    if type == "link":
        return labelled(design, at.eta[0], None, every_row)
    mean = expected_outcome(state, design, at)
    if type == "class":
        codes = mean.argmax(axis=0) if family.categorical else (mean[0] > threshold).astype(np.intp)
        classes = codes if target.classes is None else target.classes.take(codes).array
        return labelled(design, classes, None, every_row)
    if family.categorical:
        return labelled(design, mean, target.levels, every_row)
    return labelled(design, mean[0], None, every_row)
