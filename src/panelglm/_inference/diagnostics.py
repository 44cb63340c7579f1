"""Measures of fit and of collinearity."""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import Floats
from panelglm._errors import ModelError, listed
from panelglm._results.coefficients import coefficients
from panelglm._results.fitted import Fitted
from panelglm._results.null import null_fit
from panelglm._results.predict import expected_outcome


class Classification(NamedTuple):
    """With more than two levels, the last three are series: each level against the rest."""

    table: pd.DataFrame  # observed by predicted
    accuracy: float
    sensitivity: float | pd.Series
    specificity: float | pd.Series
    auc: float | pd.Series


def pseudo_r2(fitted: Fitted) -> pd.Series:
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


def classification(fitted: Fitted, threshold: float) -> Classification:
    family = fitted.family
    if not family.has_classes:
        raise ModelError("classification() needs a binary, ordinal or multinomial outcome.")
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= threshold <= 1:
        raise ModelError(f"threshold is a probability, such as 0.5; not {threshold!r}.")
    if family.levels and threshold != 0.5:
        raise ModelError(
            "threshold= applies to binary outcomes; here the likeliest level is taken."
        )
    model = fitted.model("classification()")
    rows, classes = model.rows, fitted.target.classes
    chances = expected_outcome(fitted, model.design)
    if family.levels:
        observed, predicted = family.observed(rows.y), chances.argmax(axis=0)
    else:
        observed, predicted = np.array([1 - rows.y, rows.y]), chances[0] > threshold
    observed = observed * (1.0 if rows.weights is None else rows.weights)
    counts = np.array([np.bincount(predicted, row, len(observed)) for row in observed])
    labels = pd.RangeIndex(2) if classes is None else classes
    whole = np.allclose(counts, counts.round(), 0, 1e-6) and counts.max() < 2**53
    table = pd.DataFrame(counts, labels.rename("observed"), labels.rename("predicted"))
    table = table.round().astype(np.int64) if whole else table
    total, right, actual = counts.sum(), counts.diagonal(), counts.sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        sensitivity = right / actual
        specificity = 1 - (counts.sum(axis=0) - right) / (total - actual)
        areas = [
            _area(chance, own, observed.sum(axis=0) - own)
            for chance, own in zip(chances, observed[-len(chances) :], strict=True)
        ]
    rates = [
        pd.Series(values, labels) if family.levels else float(values[-1])
        for values in (sensitivity, specificity, areas)
    ]
    return Classification(table, float(right.sum() / total), *rates)


def _area(scores: Floats, positive: Floats, negative: Floats) -> float:
    """The chance that a positive scores above a negative, with ties counting a half."""
    ranks = np.unique(scores, return_inverse=True)[1]
    above, below = np.bincount(ranks, positive), np.bincount(ranks, negative)
    return float(above @ (below.cumsum() - below / 2) / (above.sum() * below.sum()))
