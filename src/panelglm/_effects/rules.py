"""Rules for integrals over normal effects: Gauss-Hermite's, and those for mean outcomes."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from panelglm._design import Floats, Ints
from panelglm._families.base import Family, Predictors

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


def _trapezoid_rule(family: Family, sd: float) -> tuple[Floats, Floats]:
    """For a standard normal, with steps short beside the inverse link's nearest pole."""
    reach = min(7.5 + sd * family.link.multiplicative, 37.0)  # such a mean grows as exp(sd * node)
    step = min(0.7, (0.3 if family.link.heavy_tails else 0.45) / sd)
    half = min(math.ceil(reach / step), MOST_STEPS)
    nodes = np.linspace(-reach, reach, 2 * half + 1)
    return nodes[None], np.exp(-(nodes**2) / 2)


def _product_rule(root: Floats) -> tuple[Floats, Floats]:
    """The effects at each node, and the nodes' weights."""
    if len(root) <= 4:
        count = int(min(20 + 15 * np.abs(root).max() ** 2, 151, MOST_NODES ** (1 / len(root))))
        nodes, weights, _ = hermite_rule(count, len(root))
        return root @ nodes.T, weights
    from scipy.stats import norm, qmc  # a grid would have too few nodes an axis

    points = qmc.Sobol(len(root), scramble=False).random_base2(14) + 2.0**-15
    return root @ norm.ppf(points).T, np.ones(len(points))


def _averaged(family: Family, at: Predictors, rows: Ints, sd: Floats) -> Floats:
    """The mean outcome of those rows, integrated over effects with those standard deviations."""
    if at.root is not None:
        nodes, weights = _product_rule(at.root)
    else:
        nodes, weights = _trapezoid_rule(family, float(sd.max()))
    means, count = [], max(AT_ONCE // len(weights), 1)
    for first in range(0, len(rows), count):
        part = slice(first, first + count)
        grid = at.take(rows[part].repeat(len(weights)))
        shifts = (nodes[:, None] * sd[part, None]).reshape(len(nodes), -1)
        values = family.mean(grid._replace(eta=grid.eta + shifts))
        means.append(values.reshape(len(values), -1, len(weights)) @ weights)
    return np.hstack(means) / weights.sum()


def averaged_mean(family: Family, at: Predictors) -> Floats:
    """Over the effects that `at` leaves to be integrated."""
    if at.variance is None:
        return family.mean(at)
    if (closed_form := family.averaged_mean(at)) is not None:
        return closed_form
    mean, uncertain = family.mean(at), np.flatnonzero(at.variance)
    sd = np.sqrt(at.variance[uncertain])
    octaves = np.frexp(np.maximum(sd, 0.5))[1]  # one far row must not make every row's rule long
    for octave in np.unique(octaves):
        alike = octaves == octave
        mean[:, uncertain[alike]] = _averaged(family, at, uncertain[alike], sd[alike])
    return mean
