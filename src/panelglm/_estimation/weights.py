"""What a fit's weights are: precisions, frequencies or sampling weights.

This is decided once, here, and everything later asks the rows or their `Outcome`.
"""

import numpy as np

from panelglm._design import Design, Floats, Ints, copied
from panelglm._errors import DataError, ModelError
from panelglm._families.base import AddUp, Family
from panelglm._kernels import core
from panelglm._options import FREQUENCY, PRECISION, SAMPLING, Options


def weighed(
    family: Family,
    design: Design,
    options: Options,
    starts: Ints | None = None,
    add_up: AddUp = np.asarray,
) -> tuple[Family, Design]:
    """With the weights' type. Of stacked fits, which begin at `starts`, it is the first's."""
    weights = design.weights
    if weights is None:
        return family, design
    kind = options.weight_type or default_types(family, design, options, starts, add_up)[0]
    group_weights = None
    if kind == SAMPLING:
        if weights.max() > 1e290:  # their sum would overflow
            raise DataError(f"The weights in {options.weights!r} are too large; rescale them.")
        weights = _of_mean_one(weights, starts, add_up)
        group_weights = _group_weights(design, weights)
    design = copied(design)
    vars(design).update(weights=weights, weight_type=kind, group_weights=group_weights)
    return family.but(precisions=kind == PRECISION), design


def default_types(
    family: Family, design: Design, options: Options, starts: Ints | None, add_up: AddUp
) -> list[str]:
    """Of each fit's weights."""
    weights, firsts = design.weights, [0] if starts is None else starts[:-1]
    assert weights is not None
    if family.precise_by_default:
        return [PRECISION] * len(firsts)
    signs = np.zeros((2, len(firsts)))
    if (shares := family.shares_of_trials(design)) is not None:
        signs[0] = np.logical_or.reduceat(shares, firsts)
    robust = options.robust or (design.correlated is not None and options.vcov is None)
    if options.vcov is None and not (robust or core.describe(weights)[3]):
        # A count that was worked out, as 0.1 * 30 is, may be a rounding error from whole.
        fractions = np.abs(weights - np.rint(weights)) > 1e-13 * weights
        signs[1] = np.logical_or.reduceat(fractions, firsts)
    return [
        PRECISION if trials else SAMPLING if fractional or robust else FREQUENCY
        for trials, fractional in zip(*add_up(signs).tolist(), strict=True)
    ]


def _of_mean_one(weights: Floats, starts: Ints | None, add_up: AddUp) -> Floats:
    """So that the weighted likelihood has the size of a plain one, whatever the weights' unit."""
    if starts is not None:
        sizes = np.diff(starts)
        return weights / np.repeat(np.add.reduceat(weights, starts[:-1]) / sizes, sizes)
    total, rows = add_up(np.array([weights.sum(), len(weights)]))
    return weights / (total / rows)


def _group_weights(design: Design, weights: Floats) -> Floats | None:
    """By row, the mean weight of its outermost group with a random effect; None if all are one."""
    if not design.random:
        return None
    top = min(design.groupings, key=lambda own: own.count)
    for inner in design.groupings:
        if inner.straddling(top) is not None:
            raise ModelError(
                f"Sampling weights need independent groups, but {inner.name!r} is crossed with "
                f"{top.name!r}. Make one of them a factor(), or, if the weights count rows, use "
                'weight_type="frequency".'
            )
    means = np.bincount(top.codes, weights) / np.bincount(top.codes)
    return None if np.abs(means - 1).max() < 1e-12 else means[top.codes]
