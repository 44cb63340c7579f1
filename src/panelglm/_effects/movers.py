"""The bias that the other factors' intercepts leave in a conditional logit.

Given its total, a unit says something of a level only if it has rows in other levels too, as a
worker does who moves between firms. docs/derivations.md has the formulas.
"""

from typing import Any

import numpy as np

from panelglm._design import Floats
from panelglm._effects.conditioned import RowMoments, other_factors, unit_of
from panelglm._effects.groups import Groups, arrange
from panelglm._effects.lengths import effects_a_level, identified_others
from panelglm._effects.score_bias import fitted_weights, kept_of_bias, mean_weights
from panelglm._families.base import level_sums
from panelglm._kernels import core

THIN = 1.0  # the variance of a level's successes, under which its bias is known only roughly


def groups_of_unit(likelihood: Any) -> Groups:
    """The projection's, unless absorbed slopes give another factor more effects."""
    groups, unit = likelihood.projection.groups, unit_of(likelihood.rows.design)
    return groups if groups.grouping is unit else arrange(unit)


def bias_of_levels(likelihood: Any, at: RowMoments) -> tuple[Floats, float]:
    """Of each row's slope, over its information; and about the share that is due to thin levels.

    A unit's other rows lose what one gains. That enlarges a row's third cumulant as it does its
    information, which so stands in for it.
    """
    rows, weights = likelihood.rows, fitted_weights(likelihood)
    design, groups = rows.design, groups_of_unit(likelihood)
    chances = np.maximum(weights, 1e-300)
    np.subtract(likelihood.y, np.divide(at.residuals, chances, chances), chances)
    curvature = np.abs(chances * (1 - chances) * weights)
    shares, linked, whole, thin = np.zeros(len(chances)), 0, 1e-150, 0.0
    for levels in other_factors(design):
        codes, effects = levels.codes, effects_a_level(design, levels)
        away = core.shares_elsewhere(curvature, codes, levels.count, groups.order, groups.starts)
        sums = level_sums(levels, telling := away * curvature)
        means = mean_weights(rows, levels, telling)
        counted = effects * (np.ones(levels.count) if means is None else means.clip(1e-150))
        variances = level_sums(levels, away * at.weights) / counted
        # A mover's outcome that is all but certain would count in both its levels.
        counted *= kept_of_bias(variances * (0.5 + 2 * variances))
        away *= core.taken(counted / sums, codes)
        shares += away
        whole, thin = whole + counted.sum(), thin + counted[variances < THIN].sum()
        linked += effects * int(np.count_nonzero(sums > 1e-149))
    chances -= 0.5
    chances *= shares
    # Linked levels may still repeat one another.
    chances *= min(identified_others(likelihood) / max(linked, 1), 1.0)
    return chances, float(thin / whole)
