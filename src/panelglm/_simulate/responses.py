"""New responses for the rows of a fit."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from panelglm._design import Design, Response
from panelglm._effects import effects_of
from panelglm._errors import ModelError
from panelglm._families.base import Family, Predictors
from panelglm._results.fitted import Fitted
from panelglm._results.predict import labelled, limiting_predictors
from panelglm._simulate.replicates import check_replicates, seed_sequence

MOST_VALUES = 2**26  # 512 MB
MOST_WRITTEN_OUT = 2**22  # rows, from frequencies


def check_distribution(family: Family, design: Design) -> None:
    family.require_likelihood("gives a mean and a variance but no distribution to draw from", "")
    effects_of(family, design).require_likelihood("Drawing responses", "(1 | id), or bootstrap()")
    if design.lagged_response:
        raise ModelError(
            "With a lagged response among the predictors, each draw would change the design; "
            "simulate period by period with predict(), and fit the results with fit_many()."
        )


def predictors_to_draw(fitted: Fitted, design: Design) -> Predictors:
    """Without the effects that are drawn anew, and with any dispersion as the shape."""
    dispersion = fitted.estimates.dispersion
    if fitted.family.dispersed and not np.isfinite(dispersion or 0.0):
        raise ModelError("The fit leaves no residuals to estimate the dispersion from; add rows.")
    at = limiting_predictors(fitted, design, fitted.effects.drawn_around)
    return at if dispersion is None else at._replace(log_shape=np.log(dispersion + 5e-324))


def draw_response(family: Family, design: Design, at: Predictors, rng: Generator) -> Response:
    """A response like the design's own, for a refit."""
    response, weights = design.response, design.weights if family.precisions else None
    assert response is not None
    if response.second is not None:
        trials = response.values + response.second
        y = family.draw(at, trials, rng)
        return replace(response, values=y, second=trials - y)
    y = family.draw(at, weights, rng)
    if family.has_trials and weights is not None:
        y = y / np.maximum(weights, 1)  # shares
    return replace(response, values=y)


def simulate(fitted: Fitted, n: int, seed: Any) -> pd.DataFrame:
    family, estimates, rows = fitted.family, fitted.estimates, fitted.model("simulate()").rows
    design = rows.design
    assert design.response is not None
    check_distribution(family, design)
    if check_replicates("n", n) * design.rows > MOST_VALUES:
        raise ModelError(
            f"{n:,} columns of {design.rows:,} rows are past the limit of {MOST_VALUES:,} values; "
            "simulate fewer at a time."
        )
    at, rng = predictors_to_draw(fitted, design), np.random.default_rng(seed_sequence(seed))
    draw = fitted.effects.sampler(family, rows, at, fitted.parameters.roots(estimates.values))
    values, names = np.empty((n, design.rows)), [f"sim_{k + 1}" for k in range(n)]
    for row in values:
        row[:] = draw(rng)
    if fitted.target.classes is not None and family.has_classes:
        return _as_levels(fitted, labelled(design, values.astype(np.intp), names))
    if rows.trials is not None and design.response.second is None:
        values /= np.maximum(rows.trials, 1)  # shares, as the response was
    elif family.discrete and (family.has_trials or not family.precisions):
        return labelled(design, values.astype(np.int64), names)
    return labelled(design, values, names)


def _as_levels(fitted: Fitted, codes: pd.DataFrame) -> pd.DataFrame:
    """Text keeps its order, so that a column can be fitted as the response was."""
    classes = fitted.target.classes
    assert classes is not None
    if classes.dtype.kind in "biuf" and classes.is_monotonic_increasing:
        return pd.DataFrame(classes.to_numpy()[codes.to_numpy()], codes.index, codes.columns)
    kind = pd.CategoricalDtype(classes, fitted.family.ordered)
    columns = {name: pd.Categorical.from_codes(codes[name], dtype=kind) for name in codes}
    return pd.DataFrame(columns, codes.index)
