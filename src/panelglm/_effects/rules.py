"""Rules for integrals over normal effects: Gauss-Hermite's, and those for mean outcomes."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from panelglm._design import Floats, Ints
from panelglm._families.base import Family

MOST_PER_AXIS = 251
MOST_NODES = 30_000
MOST_STEPS = 2000  # each side of zero; they fall short only where the sd is in the hundreds
AT_ONCE = 2**15  # rows times nodes
# The nodes per axis that quadrature="auto" tries in turn, by dimension.
LADDERS = {
    1: (5, 9, 15, 23, 35, 55, 85, 135, 251),
    2: (3, 7, 11, 15, 23, 35, 55, 85),
    3: (3, 5, 7, 9, 13, 17, 23, 31),
}
OUTER_LADDER = (3, 5, 7, 11, 15, 23, 35, 55, 85)  # for a nested factor above the finest
HUGE_SD = 60.0  # on the link scale; such a variance is on its way to infinity
TAILS = 4.0  # degrees of freedom of the proposals for a group's effects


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


def trapezoid_rule(family: Family, sd: float) -> tuple[Floats, Floats]:
    """For a standard normal, with steps short beside the inverse link's nearest pole."""
    reach = min(7.5 + sd * family.link.multiplicative, 37.0)  # such a mean grows as exp(sd * node)
    step = min(0.7, (0.3 if family.link.heavy_tails else 0.45) / sd)
    half = min(math.ceil(reach / step), MOST_STEPS)
    nodes = np.linspace(-reach, reach, 2 * half + 1)
    return nodes[None], np.exp(-(nodes**2) / 2)


def product_rule(root: Floats, digits: int = 12) -> tuple[Floats, Floats]:
    """Standard normal nodes, as dimensions by nodes, and their weights."""
    if len(root) <= 4:
        count = (20 + 15 * np.abs(root).max() ** 2) * (digits / 12) ** 2
        nodes, weights, _ = hermite_rule(int(min(count, 151, 30_000 ** (1 / len(root)))), len(root))
        kept = weights > 10.0 ** -(digits + 3)
        return nodes[kept].T, weights[kept]
    from scipy.stats import norm, qmc  # a grid would have too few nodes an axis

    points = qmc.Sobol(len(root), scramble=False).random_base2(14) + 2.0**-15
    return norm.ppf(points).T, np.ones(len(points))


def octaves(sd: Floats) -> list[Ints]:
    """Rows of like sd, so that one far row does not make every row's rule long."""
    powers = np.frexp(np.maximum(sd, 0.5))[1]
    return [np.flatnonzero(powers == power) for power in np.unique(powers)]
