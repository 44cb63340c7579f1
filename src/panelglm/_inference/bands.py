"""Confidence intervals for predictions."""

from typing import Any

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats
from panelglm._errors import ModelError
from panelglm._families import KERNEL_LINKS, UNBOUNDED, choose
from panelglm._inference.delta import (
    Intercepts,
    Slope,
    conditional_mean_and_slopes,
    is_direct,
    link_slopes,
    mean_and_slopes,
)
from panelglm._kernels import core
from panelglm._results.distributions import critical_value
from panelglm._results.means import predictors
from panelglm._results.predict import design_for, labelled, limiting_predictors, link_limits
from panelglm._results.state import State

COLUMNS = ("estimate", "lower", "upper")
MOST_CROSSINGS = 20_000_000  # levels of the largest absorbed factor, times those of the others


def predict(state: State, newdata: Any, type: str, effects: str, level: float) -> pd.DataFrame:
    family = state.family
    choose("With interval=, type", type, ("response", "link"))
    design = design_for(state, newdata, effects)
    band = confidence_band(state, design, type, effects, level)
    by_level = family.kind == "multinomial" or (family.categorical and type == "response")
    columns = pd.MultiIndex.from_product([COLUMNS, state.target.levels]) if by_level else COLUMNS
    values = band.reshape(len(columns), design.rows)
    return labelled(design, values, columns, newdata is not None)


def confidence_band(state: State, design: Design, type: str, effects: str, level: float) -> Floats:
    """Estimate, lower and upper, by outcome levels, by rows."""
    family = state.family
    sides = np.array([0.0, -1.0, 1.0])[:, None, None] * critical_value(
        level, state.degrees_of_freedom
    )
    if type == "link":
        at = predictors(state, design, state.estimates.parameters, effects)
        at = at._replace(eta=link_limits(state, design, at.eta))
    else:
        at = limiting_predictors(state, design, effects)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        if type == "response" and design.strata is not None:
            mean, slopes = conditional_mean_and_slopes(state, design, at)
            se = np.sqrt(np.maximum(_variances(state, slopes, mean.shape), 0.0))
            band = _around_mean(state, mean, sides * se)
            band = np.where((sides * se == 0) | np.isnan(band), mean, band)  # the total fixes these
        elif type == "link" or is_direct(state, at):
            if design.absorbed:
                variance = _absorbed_variances(state, design)[None]
            else:
                variance = _variances(state, link_slopes(state, design, at), at.eta.shape)
            band = at.eta + sides * np.sqrt(np.maximum(variance, 0.0))
            band[0] = at.eta
            if type == "response":
                band = _through_link(family.link, band)
            elif family.kind == "multinomial":
                band = np.insert(band, state.target.base, 0.0, axis=1)
            band[1:, :, np.isinf(at.eta).any(axis=0)] = np.nan
        else:
            mean, slopes = mean_and_slopes(state, design, at, effects)
            se = np.sqrt(np.maximum(_variances(state, slopes, mean.shape), 0.0))
            band = _around_mean(state, mean, sides * se)
            band[0] = mean
    return band


def _variances(state: State, slopes: list[Slope], shape: tuple[int, ...]) -> Floats:
    covariance, variances = state.estimates.covariance, np.empty(shape)
    for level in range(shape[0]):
        jacobian = np.zeros((len(covariance), shape[1]))
        for slope in slopes:
            for column, j in zip(slope.columns, slope.positions, strict=True):
                jacobian[j] = slope.values[level] * (1.0 if column is None else column)
        variances[level] = np.einsum("ji,ji->i", covariance @ jacobian, jacobian)
    return variances


def _through_link(link: str, band: Floats) -> Floats:
    if link not in (*UNBOUNDED, "identity"):  # these turn or break at zero, so a limit stops there
        band[1:] = np.where(band[1:] * band[0] > 0, band[1:], np.copysign(0.0, band[0]))
    means = core.inverse_link(KERNEL_LINKS[link], band)[0]
    if link in ("inverse", "1/mu^2"):
        means = np.where(band == 0, np.copysign(np.inf, band), means)
    return np.array([means[0], means[1:].min(axis=0), means[1:].max(axis=0)])


def _around_mean(state: State, mean: Floats, margins: Floats) -> Floats:
    """On the logit scale for probabilities, and on the log scale for other means."""
    if not (state.family.binary or state.family.categorical):
        return mean * np.exp(margins / mean)
    logit = np.log(mean) - np.log1p(-mean)
    return core.inverse_link("LOGIT", logit + margins / (mean * (1 - mean)))[0]


def _absorbed_variances(state: State, design: Design) -> Floats:
    """Of each row's predictor, as in the model with dummies."""
    if state.robust:
        raise ModelError(
            "An absorbed intercept rests on its own few rows, so a robust covariance gives its "
            "predictions no interval; fit without vcov= and cluster=, or use margins()."
        )
    intercepts = Intercepts(state, "An interval with fe()")
    model, weights, count = intercepts.model, intercepts.weights, len(design.main.columns)
    first, *others = (groups.grouping for groups in model.factors)
    codes = {grouping.name: grouping.codes for grouping in design.absorbed}
    size = sum(grouping.count for grouping in others)
    if size * max(first.count, 5 * size) > MOST_CROSSINGS:
        raise ModelError(
            "The absorbed factors have too many levels for intervals, which need a table of one "
            f"against the others of at most {MOST_CROSSINGS:,} cells; use margins()."
        )
    # The first factor's block of D'WD is diagonal, and is eliminated. `old` and `new` hold the
    # rows' places among the other factors' levels.
    starts = np.cumsum([0, *(grouping.count for grouping in others)])
    old = [start + g.codes for start, g in zip(starts, others, strict=False)]
    new = [start + codes[g.name] for start, g in zip(starts, others, strict=False)]
    totals, group = np.bincount(first.codes, weights), codes[first.name]
    totals = np.where(totals > 0, totals, np.inf)
    shares, block = np.zeros((first.count, size)), np.zeros((size, size))
    for a in old:
        np.add.at(shares, (first.codes, a), weights / totals[first.codes])
        for b in old:
            np.add.at(block, (a, b), weights)
    block -= shares.T @ (shares * np.where(np.isinf(totals), 0.0, totals)[:, None])
    inverse = np.linalg.pinv(block, 1e-10, hermitian=True) if size else block
    solved = shares @ inverse
    own = (1 / totals + np.einsum("gs,gs->g", solved, shares))[group]
    own += sum(sum(inverse[a, b] for b in new) - 2 * solved[group, a] for a in new)
    left = np.empty((count, design.rows))
    for j, (x, z) in enumerate(zip(model.design.main.columns, design.main.columns, strict=True)):
        means = np.bincount(first.codes, weights * x) / totals
        centred = weights * (x - means[first.codes])
        effects = inverse @ sum((np.bincount(a, centred, size) for a in old), np.zeros(size))
        left[j] = z - (means - shares @ effects)[group] - sum(effects[a] for a in new)
    covariance = state.estimates.covariance[:count, :count]
    return np.einsum("ji,ji->i", covariance @ left, left) + own * (state.estimates.dispersion or 1)
