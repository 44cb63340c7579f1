"""New responses for the rows of a fit."""

from typing import Any

import numpy as np
import pandas as pd

from panelglm._design import Design
from panelglm._errors import ModelError
from panelglm._families.base import Family
from panelglm._results.fitted import Fitted
from panelglm._results.predict import labelled, limiting_predictors
from panelglm._simulate.replicates import check_replicates, seed_sequence

MOST_VALUES = 2**26  # 512 MB


def check_distribution(family: Family, design: Design) -> None:
    family.require_likelihood("gives a mean and a variance but no distribution to draw from", "")
    if design.lagged_response:
        raise ModelError(
            "With a lagged response among the predictors, each draw would change the design; "
            "simulate period by period with predict(), and fit the results with fit_many()."
        )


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
    if family.dispersed and not np.isfinite(estimates.dispersion or 0.0):
        raise ModelError("The fit leaves no residuals to estimate the dispersion from; add rows.")
    rng = np.random.default_rng(seed_sequence(seed))
    at = limiting_predictors(fitted, design, fitted.effects.drawn_around)
    if estimates.dispersion is not None:
        at = at._replace(log_shape=np.log(estimates.dispersion + 5e-324))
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
