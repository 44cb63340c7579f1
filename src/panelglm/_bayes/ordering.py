"""Coordinates in which ordinal thresholds rise."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from panelglm._bayes.parameters import threshold_count
from panelglm._design import Floats
from panelglm._models.layout import block_diagonal, threshold_structure
from panelglm._models.model import Model

FREE, POSITIVE = -2, -1  # in `after`, as core.LogPosterior reads it


class Order(NamedTuple):
    after: list[int]  # what each coordinate must exceed
    basis: Floats | None  # theta from the coordinates, where they differ
    gaps: Floats  # sums of theta that must be positive, and that `after` does not keep so


def unordered(size: int) -> Order:
    return Order([FREE] * size, None, np.empty((0, size)))


def threshold_order(model: Model) -> Order:
    """With nominal terms the coordinates are the thresholds in a few extreme rows.

    One column, or one factor, has every other row between those. Otherwise the density is zero
    where the thresholds cross in a row outside them.
    """
    size, count = model.layout.size + model.extra, threshold_count(model)
    order = unordered(size)
    if not count:
        return order
    _, structure, shift = threshold_structure(model.options.thresholds, model.outcome.levels)
    nominal, central = model.layout.bases[1], int(shift.sum())
    for first in range(0, count * nominal.size, count):
        order.after[first + 1 : first + count] = range(first, first + count - 1)
        if central < count:  # the spacings rise from zero
            order.after[first + central] = POSITIVE
    if not nominal.columns:
        return order
    rows = np.insert(np.unique(nominal.standardised().T, axis=0), 0, 1.0, axis=1)
    corners = rows[linalg.qr(rows.T, mode="r", pivoting=True)[1][: nominal.size]]
    inverse, rest = np.linalg.inv(corners), size - count * nominal.size
    outside = rows[(rows @ inverse < -1e-9).any(axis=1)]
    gaps = np.kron(outside, np.unique(np.diff(structure, axis=0), axis=0))
    basis = block_diagonal([np.kron(inverse, np.eye(count)).astype(float), np.eye(rest)])
    return Order(order.after, basis, np.pad(gaps, ((0, 0), (0, rest))))
