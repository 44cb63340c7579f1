"""New responses for the rows of a fit."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from panelglm._batch.draw import (
    SharedCounts,
    SharedLevels,
    check_distribution,
    draw,
    with_new_effects,
)
from panelglm._batch.run import check_replicates, seed_sequence
from panelglm._design import Floats
from panelglm._errors import ModelError
from panelglm._results.predict import labelled, limiting_predictors
from panelglm._results.state import State

MOST_VALUES = 2**26  # 512 MB


def simulate(state: State, n: int, seed: Any) -> pd.DataFrame:
    family, estimates, model = state.family, state.estimates, state.rows("simulate()").model
    design, outcome = model.design, model.outcome
    assert design.response is not None
    check_distribution(family, state.recipe.lagged_response)
    if check_replicates("n", n) * design.rows > MOST_VALUES:
        raise ModelError(
            f"{n:,} columns of {design.rows:,} rows are past the limit of {MOST_VALUES:,} values; "
            "simulate fewer at a time."
        )
    if family.dispersed and not np.isfinite(estimates.dispersion or 0.0):
        raise ModelError("The fit leaves no residuals to estimate the dispersion from; add rows.")
    rng = np.random.default_rng(seed_sequence(seed))
    at = limiting_predictors(state, design, "zero" if design.random else "estimated")
    variances = state.variance_parameters(estimates.parameters)
    roots = [covariance.root(variances) for covariance in estimates.covariances]
    weights = outcome.trials if family.binary else outcome.weights

    def independent(rng: Generator) -> Floats:
        own = with_new_effects(at, design, roots, rng)
        return draw(state, own, weights, estimates.dispersion, rng)

    one = independent if design.strata is None else _given_totals(state, at.eta).draw
    values = np.empty((n, design.rows))
    for row in values:
        row[:] = one(rng)
    names = [f"sim_{k + 1}" for k in range(n)]
    if outcome.classes is not None and (family.categorical or family.binary):
        return _as_levels(state, labelled(design, values.astype(np.intp), names))
    if outcome.trials is not None and design.response.failures is None:
        values /= np.maximum(outcome.trials, 1)  # shares, as the response was
    elif not family.dispersed:
        return labelled(design, values.astype(np.int64), names)
    return labelled(design, values, names)


def _given_totals(state: State, eta: Floats) -> SharedCounts | SharedLevels:
    family, model = state.family, state.rows().model
    strata, y = model.design.strata, model.outcome.y
    assert strata is not None
    if family.kind == "ordinal":
        raise ModelError(
            "strata() removes the thresholds, so an ordinal fit has no distribution to draw from; "
            "use (1 | id), or bootstrap()."
        )
    if family.variance == "mu":
        return SharedCounts(strata, y, eta[0])
    base = model.outcome.base
    own_order = np.where(y == 0, base, y - (y <= base))
    return SharedLevels(strata, own_order, np.insert(eta, base, 0.0, axis=0))


def _as_levels(state: State, codes: pd.DataFrame) -> pd.DataFrame:
    """Text keeps its order, so that a column can be fitted as the response was."""
    classes = state.target.classes
    assert classes is not None
    if classes.dtype.kind in "biuf" and classes.is_monotonic_increasing:
        return pd.DataFrame(classes.to_numpy()[codes.to_numpy()], codes.index, codes.columns)
    kind = pd.CategoricalDtype(classes, state.family.kind == "ordinal")
    columns = {name: pd.Categorical.from_codes(codes[name], dtype=kind) for name in codes}
    return pd.DataFrame(columns, codes.index)
