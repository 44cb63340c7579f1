"""Gauss-Hermite rules for standard normal variables."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from panelglm._design import Floats

MOST_PER_AXIS = 251
MOST_NODES = 30_000
# The nodes per axis that quadrature="auto" tries in turn, by dimension.
LADDERS = {
    1: (5, 9, 15, 23, 35, 55, 85, 135, 251),
    2: (3, 7, 11, 15, 23, 35, 55, 85),
    3: (3, 5, 7, 9, 13, 17, 23, 31),
}


class Rule(NamedTuple):
    nodes: Floats  # nodes by dimensions
    weights: Floats
    log_weights: Floats  # for an integrand that includes the normal density


@lru_cache(maxsize=64)
def hermite_rule(count: int, dimensions: int) -> Rule:
    axis, shares = np.polynomial.hermite_e.hermegauss(count)
    index = (
        np.indices((count,) * dimensions).reshape(dimensions, -1).T
        if count > 1
        else np.zeros((1, dimensions), np.intp)
    )
    nodes, logs = axis[index], np.log(shares / shares.sum())[index].sum(axis=1)
    squares = (nodes**2).sum(axis=1)
    # Corners that lie beyond the axes' ends, and weigh nothing, are most of a large grid.
    kept = (logs > -25) | (squares <= axis[-1] ** 2 + 1)
    return Rule(np.ascontiguousarray(nodes[kept]), np.exp(logs[kept]), (logs + squares / 2)[kept])
