"""The scales of columns and responses, from which the default priors take theirs.

A slope is measured against what its column adds to the others. `year:treated` has an sd of 1,000
for a calendar year, but beside `year` and `treated` it adds only the years' own few; so the priors
are as weak for `year` as for `year - 2000`.
"""

import math

import numpy as np

from panelglm._design import MAIN, Floats, Matrix
from panelglm._estimation.model import Model
from panelglm._formula.groups import group_means


def spread(model: Model, values: Floats) -> float:
    """The weighted sd; the size, of something constant."""
    weights = model.rows.weights
    mean = np.average(values, weights=weights)
    sd = math.sqrt(np.average((values - mean) ** 2, weights=weights))
    return sd if sd > 1e-13 * abs(mean) else abs(float(mean)) or 1.0


def predictor_unit(model: Model) -> float:
    """One on the scale of logs and logits; else what moves the mean by the response's sd."""
    link, y, offset = model.family.link, model.rows.y, model.design.main.offset
    if model.family.in_response_units:
        return spread(model, y if offset is None else y - offset)
    if link.unbounded:
        return 1.0
    if link.additive:
        return spread(model, y if offset is None else y - offset)
    return spread(model, y) / abs(float(link.inverse([link.near(model.outcome.mean)])[1, 0]))


def _given_the_others(x: Floats, weights: Floats | None, intercept: bool) -> Floats:
    """The root mean square of each column's residuals on the rest. They are columns by rows."""
    if intercept:
        x = x - np.average(x, 1, weights)[:, None]
    shares = np.full(x.shape[1], 1 / x.shape[1]) if weights is None else weights / weights.sum()
    triangle = np.linalg.qr((x * np.sqrt(shares)).T, "r")
    return 1 / np.linalg.norm(np.linalg.inv(triangle), axis=1)


def effect_spreads(model: Model, matrix: Matrix) -> Floats:
    """Of a random term's slopes."""
    if not matrix.columns:
        return np.empty(0)
    return _given_the_others(np.array(matrix.columns), model.rows.weights, matrix.intercept)


def column_spreads(model: Model, part: str) -> Floats:
    """Of a part's columns, in the rows that bear on them and within any strata; one if aliased."""
    bases, blocks = model.layout.bases, model.parameters.blocks
    # Main and nominal columns move the same thresholds.
    shared = {MAIN, *(block.part for block in blocks if block.shift is not None)}
    parts = [part, *(shared - {part} if part in shared else ())]
    kept = [
        [j for j, lost in enumerate(bases[name].aliased[bases[name].intercept :]) if not lost]  # type: ignore[index]
        for name in parts
    ]
    spreads = np.ones(len(model.design.part(part).columns))
    if not kept[0]:
        return spreads
    columns = [model.design.part(name).columns for name in parts]
    x = np.array([own[j] for own, chosen in zip(columns, kept, strict=True) for j in chosen])
    weights = model.likelihood.informative_weights() if part == MAIN else model.rows.weights
    if not model.effects.own_intercept:
        strata = model.design.groupings[0]
        for column in x:
            column -= group_means(column, strata.codes, strata.count, weights)[strata.codes]
    spreads[kept[0]] = _given_the_others(x, weights, bases[part].intercept)[: len(kept[0])]
    return spreads
