"""Standard deviations and correlations of random effects, and the intraclass correlation."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from panelglm._design import MAIN, Floats
from panelglm._errors import ModelError, choose
from panelglm._families.base import Family
from panelglm._inference.profile import Profiler
from panelglm._parameters import EffectCovariance, Parameters
from panelglm._results.distributions import critical_value
from panelglm._results.fitted import Fitted
from panelglm._results.moments import slope_moments
from panelglm._rows import Rows

Row = tuple[str, float, float, float]


def _require_random(fitted: Fitted, what: str) -> None:
    if not fitted.parameters.covariances:
        raise ModelError(f"{what} needs a random term such as (1 | id), and this model has none.")


def variances(fitted: Fitted, level: float, method: str) -> pd.DataFrame:
    _require_random(fitted, "variances()")
    z = critical_value(level)
    profiler = Profiler(fitted) if choose("method", method, ("wald", "profile")) != "wald" else None
    rows = variance_rows(fitted, z, profiler)
    return pd.DataFrame(rows, columns=["term", "estimate", "lower", "upper"]).set_index("term")


def variance_rows(fitted: Fitted, z: float, profiler: Profiler | None = None) -> list[Row]:
    estimates = fitted.estimates
    rows = [
        row for own in fitted.parameters.covariances for row in _group(fitted, own, z, profiler)
    ]
    if estimates.dispersion is not None:
        k = fitted.parameters.count
        logs = np.array([0.0, -z, z]) * _error(fitted, _matrix(fitted)[k, k])
        if not logs[2]:  # it is on its boundary, where its log has no standard error
            logs[1:] = -math.inf, math.nan
        elif profiler is not None:
            unit, centre = np.eye(len(profiler.solution.params)), profiler.model.layout.coefficients
            logs[1:] = [profiler.limit(unit[centre], side, z) for side in (-1, 1)]
            logs[1:] -= profiler.solution.params[centre]
        name, power = fitted.family.dispersion_scale()
        estimate, lower, upper = _scaled(estimates.dispersion**power, logs * power)
        rows.append((name, estimate, lower, upper))
    return rows


def _matrix(fitted: Fitted) -> Floats:
    return fitted.reference.sharpened(fitted.estimates.covariance.matrix)


def _error(fitted: Fitted, variance: Any) -> float:
    own = fitted.estimates.covariance
    return math.sqrt(own.not_negative(variance) if len(own.clusters) > 1 else abs(variance))


def _scaled(value: float, logs: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return value * np.exp(logs)


def _group(
    fitted: Fitted, own: EffectCovariance, z: float, profiler: Profiler | None
) -> Iterator[Row]:
    """Wald limits are made for log(sd) and for atanh(correlation)."""
    estimates = fitted.estimates
    cells = fitted.parameters.variances(estimates.values)
    first = len(estimates.values) - len(cells)
    covariance, root = _matrix(fitted)[first:, first:], own.root(cells)
    steps = np.array([own.root(unit) for unit in np.eye(len(cells))])  # the root is linear
    matrix, changes = root @ root.T, steps @ root.T + (steps @ root.T).transpose(0, 2, 1)
    sd, sides = np.sqrt(matrix.diagonal()), np.array([-z, z])

    def error(gradient: Floats) -> float:
        return _error(fitted, gradient @ covariance @ gradient)

    unidentified = own.unidentified
    for a in range(len(own.labels)):
        if unidentified[a, a]:
            limits = np.full(2, math.nan)
        elif profiler is not None:
            limits = _profile_sd(profiler, steps[:, a], z)
        elif sd[a] > 0:
            limits = _scaled(sd[a], sides * error(changes[:, a, a] / (2 * matrix[a, a])))
        else:  # the likelihood is even in an sd, so its curvature at zero gives an upper limit
            spread = math.hypot(*(error(step) for step in steps[:, a].T))
            limits = np.r_[
                0.0, z * spread if spread and not estimates.covariance.is_sandwich else math.nan
            ]
        yield own.sd_name(a), sd[a], limits[0], limits[1]
    for a, b in ((a, b) for a, b in own.cells if a != b):
        r, limits = math.nan, np.full(2, math.nan)
        if sd[a] * sd[b] > 0:
            r = float(np.clip(matrix[a, b] / (sd[a] * sd[b]), -1, 1))
        if abs(r) < 1 - 1e-12 and not unidentified[a, b]:
            relative = changes[:, a, a] / matrix[a, a] + changes[:, b, b] / matrix[b, b]
            gradient = changes[:, a, b] / (sd[a] * sd[b]) - r * relative / 2
            limits = np.tanh(math.atanh(r) + sides * error(gradient) / (1 - r * r))
        yield own.correlation_name(a, b), r, limits[0], limits[1]


def sd_contrast(params: Floats, steps: Floats) -> Floats | None:
    """An effect's sd as a linear function of params; None if it is correlated with another.

    `steps` holds what each variance parameter adds to the effect's row of the root.
    """
    if np.count_nonzero(steps) > 1:
        return None
    contrast = np.r_[np.zeros(len(params) - len(steps)), steps.sum(axis=1)]
    return contrast * math.copysign(1, contrast @ params)


def _profile_sd(profiler: Profiler, steps: Floats, z: float) -> Floats:
    params = profiler.solution.params
    contrast = sd_contrast(params, steps)
    if contrast is None:
        raise ModelError('Correlated random effects have no profile here; use method="wald".')
    sd = float(contrast @ params)
    lower = profiler.limit(contrast, -1, z, sd) if sd else 0.0
    return np.array([lower, profiler.limit(contrast, 1, z)])


def _latent_noise(fitted: Fitted) -> float | None:
    """Under a formula for its scale, the mean over the rows."""
    family = fitted.family
    if not family.shape_formula:
        return fitted.estimates.dispersion if family.in_response_units else family.latent_variance
    unit = 1.0 if family.in_response_units else family.latent_variance
    if unit is None:
        return None
    arguments = family, fitted.parameters, fitted.estimates.values
    total, size = fitted.model("icc with dispformula=").data.over_rows(_squared_scales, *arguments)
    return unit * total / size


def _squared_scales(rows: Rows, family: Family, parameters: Parameters, values: Floats) -> Floats:
    """Their sum, and the number of rows."""
    log_scale = family.predictors(parameters, rows.design, values).log_shape / family.shape_power
    counts = np.ones(len(rows.y)) if rows.represented is None else rows.represented
    return np.array([(counts * np.exp(2 * log_scale)).sum(), counts.sum()])


def icc(fitted: Fitted) -> float | pd.Series:
    _require_random(fitted, "icc")
    family, estimates = fitted.family, fitted.estimates
    noise = _latent_noise(fitted)
    if noise is None:
        raise ModelError(
            f"A {family.name} model with the {family.link.name} link has no latent residual "
            "variance, so it has no icc; see variances()."
        )
    cells, blocks = fitted.parameters.variances(estimates.values), fitted.parameters.of(MAIN)
    covariances, moments, found = fitted.parameters.covariances, slope_moments(fitted), {}
    if len(blocks) > 1:  # each level of the outcome has a latent variable of its own
        by_level = {c.group: c.matrix(cells).diagonal() for c in covariances}
        table = pd.DataFrame(by_level, [block.level for block in blocks])
        table = table.div(noise + table.sum(axis=1), axis=0)
        return table.iloc[:, 0].rename(None) if len(covariances) == 1 else table.unstack()
    for c in covariances:
        if c.group in moments:  # the mean over the rows of z' covariance z
            found[c.group] = (c.matrix(cells) * moments[c.group]).sum()
        elif c.intercept:
            found[c.group] = c.matrix(cells)[0, 0]
    own = pd.Series(found, dtype=float)
    if own.empty:
        raise ModelError("icc needs the rows of a model without a random intercept; fit it again.")
    shares = own / (noise + own.sum())
    return float(shares.iloc[0]) if len(shares) == 1 else shares
