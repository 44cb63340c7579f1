"""The bias of a count model's slopes where absorbed effects rest on few events each.

One factor's intercepts leave none. But a row that has most of its unit's mean says little of its
other levels, and a level's own slopes reach its rows unevenly. See docs/derivations.md.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from panelglm._design import Floats, Grouping
from panelglm._effects.conditioned import other_factors, unit_of
from panelglm._effects.movers import groups_of_unit
from panelglm._effects.score_bias import taken_by_intercepts, telling_weights
from panelglm._estimation.score_sums import count_informative
from panelglm._families.base import MOST_LEVERAGE, level_sums
from panelglm._kernels import EXPECTED, core
from panelglm._rows import Rows

SUSPECT = 0.75  # in `_may_show`, which is then about the most standard errors of bias
LEAST_LEFT = 0.01  # of a row's variance in its residual


def _may_show(likelihood: Any) -> bool:
    rows = likelihood.rows
    unit, kept = unit_of(rows.design), likelihood.informative_rows()
    others = sum(own.count for own in other_factors(rows.design))
    kept = np.ones(len(rows.y), bool) if kept is None else kept
    least = SUSPECT * rows.observations(kept) * rows.observations(kept & (rows.y > 0)) ** 0.5
    return bool(others * count_informative(likelihood, unit) > least)


def _of_crossing(likelihood: Any, residuals: Floats, curvature: Floats) -> Iterator[Floats]:
    design = likelihood.rows.design
    unit, groups = unit_of(design), groups_of_unit(likelihood)
    whole = level_sums(unit, curvature)[unit.codes]
    for levels in other_factors(design):
        cells = levels.codes, levels.count, groups.order, groups.starts
        away = core.shares_elsewhere(curvature, *cells)
        away *= away > 1e-9
        information = level_sums(levels, curvature * away)[levels.codes]
        left = 1 - (whole * (1 - away) * away / information).clip(0, MOST_LEVERAGE)
        # How far each unit has moved its own level's intercept, and that intercept's variance.
        pulls = core.shares_elsewhere(residuals, *cells, False) * (away > 0) / -(information * left)
        variances = level_sums(levels, pulls * residuals)[levels.codes] / information
        yield pulls + away * variances


def _of_slopes(rows: Rows, residuals: Floats, curvature: Floats, levels: Grouping) -> Floats:
    """Half the variance that a level's own slopes give each row's predictor."""

    def sums(values: Floats) -> Floats:
        return level_sums(levels, curvature * values)[levels.codes]

    basis = [sums(np.ones(len(curvature))) ** -0.5]
    for column in rows.design.slope_columns(levels.name):
        column = column - sums(column) * basis[0] ** 2
        before = sums(column**2)
        for earlier in basis:
            column = column - sums(column * earlier) * earlier
        after = sums(column**2)
        basis.append(column / np.sqrt(np.where(after > 1e-12 * before + 1e-100, after, np.inf)))
    copies = 1.0 if rows.copies is None else rows.copies.clip(1e-300)
    variances = np.square(basis).sum(axis=0)
    left = (1 - curvature * variances / copies).clip(LEAST_LEFT)
    scatter = level_sums(levels, residuals**2 / copies * variances)[levels.codes]
    return np.asarray(variances * scatter / sums(variances * left) / 2 * (curvature > 0))


def bias_of_counts(likelihood: Any, params: Floats) -> Floats:
    """In the coefficients' score, from the rows' own residuals; zero if it cannot show."""
    rows, design = likelihood.rows, likelihood.rows.design
    sloped = [own for own in design.absorbed if design.slope_columns(own.name)]
    if not ((crossed := len(design.absorbed) > 1 and _may_show(likelihood)) or sloped):
        return np.zeros(likelihood.layout.coefficients)
    given = rows.y, telling_weights(likelihood), likelihood.predictors(params)
    _, (residuals, *_), (bends, *_) = likelihood.family.derivatives(*given, EXPECTED)
    curvature = -bends
    parts = [_of_slopes(rows, residuals, curvature, own) for own in sloped]
    parts += _of_crossing(likelihood, residuals, curvature) if crossed else ()
    bias = bends * sum(parts)
    bias -= curvature * taken_by_intercepts(likelihood, bias, curvature)
    return np.asarray(likelihood.column_sums(bias))
