"""Measures of fit and of collinearity."""

import math

import numpy as np
import pandas as pd

from panelglm._errors import ModelError, listed
from panelglm._results.coefficients import coefficients
from panelglm._results.fitted import Fitted
from panelglm._results.null import null_fit


def pseudo_r2(fitted: Fitted) -> pd.Series:
    fitted.effects.require_likelihood("pseudo_r2()", "qic to compare fits")
    if not (fitted.family.discrete and fitted.family.has_likelihood):
        raise ModelError(
            f"pseudo_r2() needs probabilities of discrete outcomes, which a {fitted.family.name} "
            "fit does not give; use r2 for a linear fit, or deviance and null_deviance."
        )
    loglik, size = fitted.estimates.loglik, fitted.model("pseudo_r2()").outcome.size
    null = null_fit(fitted).estimates.loglik
    cox_snell, most = (-math.expm1(2 * (null - top) / size) for top in (loglik, 0.0))
    return pd.Series(
        {
            "mcfadden": 1 - loglik / null if null else math.nan,
            "cox_snell": cox_snell,
            "cox_snell_max": most,
            "nagelkerke": cox_snell / most if most else math.nan,
        }
    )


def vif(fitted: Fitted) -> pd.Series | pd.DataFrame:
    """Fox and Monette's (1992) ratio of determinants, from the model's own covariance."""
    model, solution = fitted.solved("vif()")
    found, values = fitted.parameters.terms(model.design), coefficients(fitted)
    if len(found) < 2:
        raise ModelError("vif() measures the overlap of terms, so it needs two or more.")
    if lost := [term.label for term in found if not np.isfinite(values[term.positions]).all()]:
        raise ModelError(
            f"vif() needs finite coefficients, but those of {listed(lost)} are aliased or "
            "infinite; drop or recode the terms concerned."
        )
    if not fitted.estimates.converged:
        raise ModelError(
            "The fit did not converge, so it has no covariance for vif(); simplify it."
        )
    transform = model.layout.transform
    covariance = transform @ fitted.effects.inverse(model, solution) @ transform.T

    def volume(positions: np.ndarray) -> float:
        return float(np.linalg.slogdet(covariance[np.ix_(positions, positions)])[1])

    inflation = []
    for term in found:
        own = term.positions.ravel()
        part = np.concatenate([t.positions.ravel() for t in found if t.part == term.part])
        inflation.append(math.exp(volume(own) + volume(np.setdiff1d(part, own)) - volume(part)))
    series = pd.Series(inflation, pd.Index([t.label for t in found], dtype=object, name="term"))
    df = np.array([term.positions.size for term in found])
    if (df == 1).all():
        return series
    return pd.DataFrame({"GVIF": series, "Df": df, "GVIF^(1/(2*Df))": series ** (0.5 / df)})
