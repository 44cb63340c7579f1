"""The bias, to first order, that estimating each level's intercept gives the score.

The family says what each row adds to it; docs/derivations.md has the formulas.
"""

from typing import Any

import numpy as np

from panelglm._design import Floats, Grouping
from panelglm._effects.conditioned import counted_trials, unit_of
from panelglm._effects.lengths import effects_a_level, estimated_effects, weights_of_trials
from panelglm._estimation.likelihood import Likelihood, family_by_row
from panelglm._families.base import MOST_LEVERAGE, level_sums
from panelglm._kernels import EXPECTED, OBSERVED, core
from panelglm._options import SAMPLING
from panelglm._rows import ByFit, Rows

NUDGE = 1e-4  # of log(theta), for the slope of the bias


def mean_weights(rows: Rows, levels: Grouping, curvature: Floats) -> Floats | None:
    """Sampling weights multiply a level's bias, where more rows would leave it as it is."""
    if rows.weight_type != SAMPLING or rows.weights is None:
        return None
    return level_sums(levels, weights_of_trials(rows) * curvature) / level_sums(levels, curvature)


def unweighted(rows: Rows, weights: Floats) -> Floats:
    """How often each row counts, without any sampling weights."""
    if rows.weight_type != SAMPLING or rows.weights is None:
        return weights
    return weights / weights_of_trials(rows).clip(1e-300)


def kept_of_bias(variances: Floats) -> Floats:
    """The share that holds of a level's bias of first order, by the variance of its successes.

    That bias takes their chance from a normal density, which passes one where they hardly vary.
    """
    return np.minimum(2 * variances, 1.0)


def _variances(likelihood: Likelihood, eta: Floats, weights: Floats, levels: Grouping) -> Floats:
    """Of each level's successes, for each of its effects."""
    rows, chances = likelihood.rows, likelihood.family.link.inverse(eta)[0]
    trials = 1.0 if (trials := counted_trials(rows)[0]) is None else trials
    sums = level_sums(levels, chances * (1 - chances) * (weights > 0) * trials)
    return sums / effects_a_level(rows.design, levels)


def _bias_of_uneven(
    likelihood: Likelihood, predictors: Floats, weights: Floats, curvature: Floats, levels: Grouping
) -> Floats | float:
    """What the slopes gain where a level's weights go with its rows' predictors or outcomes.

    The chances of outcomes in such a sample are not the model's, so the rows' own derivatives stand
    in for the expectations.
    """
    rows, predictor = likelihood.rows, np.arange(len(predictors))
    if (means := mean_weights(rows, levels, curvature)) is None:
        return 0.0
    each = weights_of_trials(rows)  # zero in a row of no trials
    ratios = np.divide(means[levels.codes], each, out=np.ones(len(each)), where=weights > 0)
    if np.allclose(ratios, 1.0, 1e-12, 0.0):
        return 0.0
    kernel = family_by_row(likelihood).kernel
    _, d1, d2, d3 = core.family_derivatives(kernel, rows.y, weights, predictors, OBSERVED, True)
    information = np.abs(level_sums(levels, curvature))[levels.codes]
    # The fitted intercept leaves this share of the variance of a row's score.
    left = 1 - (curvature / information).clip(0, MOST_LEVERAGE) * (2 - ratios)
    pulls = (1 - ratios) * d1[0] / np.maximum(information * left, 1e-150)
    variances = level_sums(levels, pulls * d1[0])[levels.codes] / information
    return np.asarray(pulls * d2[predictor * (predictor + 1) // 2] + d3 * variances / 2)


def _bias_of_even(
    likelihood: Likelihood, predictors: Floats, weights: Floats, curvature: Floats, levels: Grouping
) -> tuple[Floats, Floats]:
    family, rows = family_by_row(likelihood), likelihood.rows
    unit, means = unit_of(rows.design), mean_weights(rows, levels, curvature)
    mean = 1.0 if means is None else means[levels.codes]
    given = (weights, curvature) if means is None else (weights / mean, curvature / mean)
    slopes, value = family.intercept_bias(rows.y, given[0], predictors, given[1], levels)
    if levels is not unit:
        more = family.bias_beside(rows.y, unweighted(rows, weights), predictors, levels, unit)
        slopes, value = (slopes, value) if more is None else (slopes + more[0], value + more[1])
    return (slopes, value) if means is None else (slopes * mean, value * mean)


def bias_by_row(
    likelihood: Likelihood,
    predictors: Floats,
    weights: Floats,
    only_uneven: bool,
    steep: ByFit | None = None,
) -> tuple[Floats, Floats, Floats]:
    """The bias of each row's slopes in its predictors, and of its value; and its curvatures.

    `steep` is the dispersion of a binary response, if its levels keep only `kept_of_bias`.
    """
    family, rows = family_by_row(likelihood), likelihood.rows
    curvatures = -family.derivatives(rows.y, weights, predictors, EXPECTED)[2]
    slopes, value = np.zeros_like(predictors), np.zeros(len(rows.y))
    for levels in rows.design.absorbed:
        given = likelihood, predictors, weights, curvatures[0], levels
        own = (0.0, 0.0) if only_uneven else _bias_of_even(*given)
        count = estimated_effects(likelihood, levels)
        kept: Floats | float = 1.0
        if steep is not None:
            variances = _variances(likelihood, predictors[0], weights, levels)
            kept = kept_of_bias(variances / steep)[levels.codes]
        slopes += (own[0] * kept + _bias_of_uneven(*given)) * count
        value += own[1] * count
    return slopes, value, curvatures


def fitted_weights(likelihood: Likelihood) -> Floats:
    """With zero for the rows that are predicted perfectly."""
    weights = likelihood.informative_weights()
    return np.ones(len(likelihood.y)) if weights is None else weights


def telling_weights(likelihood: Likelihood) -> Floats:
    """With zero also for the rows that a level fits exactly."""
    weights, kept = fitted_weights(likelihood), likelihood.informative_rows()
    return weights if kept is None else weights * kept


def taken_by_intercepts(likelihood: Any, bias: Floats, curvature: Floats) -> Floats:
    """How far they move to take up a bias of the rows' slopes, which so reaches no coefficient."""
    design = likelihood.rows.design
    if not bias.any():
        return bias
    if len(design.absorbed) == 1 and not design.slopes:
        levels = design.absorbed[0]
        return (np.bincount(levels.codes, bias) / level_sums(levels, curvature))[levels.codes]
    working = bias / np.where(curvature > 0, curvature, np.inf)
    return np.asarray(working - likelihood.projection.residuals(working[None], curvature)[0])


def score_bias(
    likelihood: Any, params: Floats, share: ByFit, only_uneven: bool = False, steep: bool = False
) -> tuple[Floats, ByFit, ByFit]:
    """In the params; that of the value; and the slope of theta's in log(theta)."""
    family, rows, design = family_by_row(likelihood), likelihood.rows, likelihood.rows.design
    predictors, kept = likelihood.predictors(params), likelihood.informative_rows()
    weights = telling_weights(likelihood)
    alone = None if kept is None else fitted_weights(likelihood) * ~kept
    given = likelihood, predictors, weights, only_uneven
    slopes, value, curvatures = bias_by_row(*given, share if steep else None)
    curvature = curvatures[0]
    if len(design.absorbed) > 1 or design.slopes:
        curvature = np.abs(curvature)  # a projection takes no negative weights
    taken = taken_by_intercepts(likelihood, slopes[0], curvature)
    bias = list(likelihood.column_sums(slopes[0] - curvature * taken) * share)
    excess = rows.reduce(value) * share
    if not likelihood.family.shaped:
        return np.array(bias).T, excess, 0.0

    coupling = curvatures[len(predictors) * (len(predictors) - 1) // 2]

    def of_theta(slopes: Floats) -> ByFit:
        own = rows.reduce(slopes[-1] - coupling * taken) * share
        if alone is None or not alone.any():
            return own
        # A row alone in its level says nothing of theta, so all of its score is bias.
        return own + rows.reduce(family.derivatives(rows.y, alone, predictors)[1][-1])

    bias.append(of_theta(slopes))
    predictors[-1] += NUDGE
    nudged = of_theta(bias_by_row(*given)[0])
    return np.array(bias).T, excess, (nudged - bias[-1]) / NUDGE
