"""Coordinates in which ordinal thresholds rise."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from panelglm._design import NOMINAL, Floats
from panelglm._estimation.layout import block_diagonal
from panelglm._estimation.model import Model
from panelglm._kernels import core

FREE, POSITIVE = int(core.Bound.FREE), int(core.Bound.POSITIVE)


class Order(NamedTuple):
    after: list[int]  # what each coordinate must exceed
    basis: Floats | None  # params from the coordinates, where they differ
    gaps: Floats  # sums of params that must be positive, and that `after` does not keep so


def unordered(size: int) -> Order:
    return Order([FREE] * size, None, np.empty((0, size)))


def threshold_order(model: Model) -> Order:
    """With nominal terms the coordinates are the thresholds in a few extreme rows.

    One column, or one factor, has every other row between those. Otherwise the density is zero
    where the thresholds cross in a row outside them.
    """
    size, blocks = model.layout.size, model.parameters.of(NOMINAL)
    order, count = unordered(size), len(blocks)
    if not count:
        return order
    nominal, central = model.layout.bases[NOMINAL], sum(bool(block.shift) for block in blocks)
    width = len(nominal.centre) + 1
    for first in range(0, count * width, count):
        order.after[first + 1 : first + count] = range(first, first + count - 1)
        if central < count:  # the spacings rise from zero
            order.after[first + central] = POSITIVE
    if width == 1:
        return order
    columns = nominal.standardised(model.design.part(NOMINAL).columns)
    rows = np.insert(np.unique(columns.T, axis=0), 0, 1.0, axis=1)
    corners = rows[linalg.qr(rows.T, mode="r", pivoting=True)[1][:width]]
    inverse, rest = np.linalg.inv(corners), size - count * width
    outside = rows[(rows @ inverse < -1e-9).any(axis=1)]
    gaps = np.kron(outside, np.unique(np.diff(model.family.thresholds, axis=0), axis=0))
    basis = block_diagonal([np.kron(inverse, np.eye(count)).astype(float), np.eye(rest)])
    return Order(order.after, basis, np.pad(gaps, ((0, 0), (0, rest))))
