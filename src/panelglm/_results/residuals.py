"""Residuals, in the caller's rows."""

from typing import Any

import numpy as np

from panelglm._errors import choose
from panelglm._results.fitted import Fitted, remembered
from panelglm._results.predict import by_level, limiting_predictors


def residuals(fitted: Fitted, type: str) -> Any:
    """They are not scaled by a mixed model's dispersion, as they are not by a GLM's."""
    choose("type", type, ("deviance", "pearson", "response"))
    family, rows = fitted.family.with_dispersion(False), fitted.model("A residual").rows
    at = limiting_predictors(fitted, rows.design)
    mean = fitted.effects.expected(family, rows.design, at)
    errors = family.observed(rows.y) - mean
    if type == "response":
        return by_level(fitted, rows.design, errors)
    logliks, pearson = fitted.effects.row_fits(family, rows, at, mean)
    weights = 1.0 if rows.weights is None else rows.weights
    if type == "deviance":
        sizes = np.sqrt(np.maximum(2 * (family.saturated(rows, at.log_shape) - logliks), 0))
        values = (family.residual_signs(errors) * sizes)[None]
    else:
        values = np.sign(errors) * pearson * np.sqrt(weights)
    # Nothing keeps the means in range where the weight is zero.
    return by_level(fitted, rows.design, np.where(weights > 0, values, 0.0))


@remembered
def residual_quantiles(fitted: Fitted) -> list[float]:
    """Empty where a residual says little: for categories, and given strata's totals."""
    kind = fitted.family.summary_residuals
    if kind is None or not fitted.effects.has_means:
        return []
    values, weights = residuals(fitted, kind).to_numpy(), fitted.model().rows.weights
    values = values if weights is None else values[weights > 0]
    return np.quantile(values, (0, 0.25, 0.5, 0.75, 1)).tolist()
