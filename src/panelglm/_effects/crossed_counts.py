"""The bias of a count model's slopes where several factors have few events a level.

One factor's intercepts leave none. But a row that has most of its unit's mean says little of its
other levels, so those are fitted unevenly; docs/derivations.md has the formula.
"""

from typing import Any

import numpy as np

from panelglm._design import Floats
from panelglm._effects.conditioned import unit_of
from panelglm._effects.movers import groups_of_unit
from panelglm._effects.score_bias import taken_by_intercepts, telling_weights
from panelglm._estimation.score_sums import count_informative
from panelglm._families.base import MOST_LEVERAGE, level_sums
from panelglm._kernels import EXPECTED, core

SUSPECT = 0.75  # in `_may_show`, which is then about the most standard errors of bias


def _may_show(likelihood: Any) -> bool:
    family, rows = likelihood.family, likelihood.rows
    if not (family.counts and family.link.multiplicative) or family.rows_to_correct:
        return False
    unit, kept = unit_of(rows.design), likelihood.informative_rows()
    others = sum(own.count for own in rows.design.absorbed if own is not unit)
    kept = np.ones(len(rows.y), bool) if kept is None else kept
    least = SUSPECT * rows.observations(kept) * rows.observations(kept & (rows.y > 0)) ** 0.5
    return bool(others * count_informative(likelihood, unit) > least)


def bias_of_crossing(likelihood: Any, params: Floats) -> Floats | None:
    """In the coefficients' score, from the units' own residuals; None if it cannot show."""
    if not _may_show(likelihood):
        return None
    rows = likelihood.rows
    given = rows.y, telling_weights(likelihood), likelihood.predictors(params)
    _, (residuals, *_), (bends, *_) = likelihood.family.derivatives(*given, EXPECTED)
    unit, curvature, bias = unit_of(rows.design), -bends, np.zeros(len(rows.y))
    groups, whole = groups_of_unit(likelihood), level_sums(unit, curvature)[unit.codes]
    for levels in (own for own in rows.design.absorbed if own is not unit):
        cells = levels.codes, levels.count, groups.order, groups.starts
        away = core.shares_elsewhere(curvature, *cells)
        away *= away > 1e-9
        information = level_sums(levels, curvature * away)[levels.codes]
        left = 1 - (whole * (1 - away) * away / information).clip(0, MOST_LEVERAGE)
        # How far each unit has moved its own level's intercept, and that intercept's variance.
        pulls = core.shares_elsewhere(residuals, *cells, False) * (away > 0) / -(information * left)
        variances = level_sums(levels, pulls * residuals)[levels.codes] / information
        bias -= curvature * (pulls + away * variances)
    bias -= curvature * taken_by_intercepts(likelihood, bias, curvature)
    return np.asarray(likelihood.column_sums(bias))
