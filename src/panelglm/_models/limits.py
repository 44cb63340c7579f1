"""Optima at infinity: separation, and shape parameters on their boundary.

The solver follows such a path until nothing is left to gain, by when the other parameters are at
their limits. What remains is to find the directions in which the likelihood has gone flat.
"""

from typing import NamedTuple

import numpy as np

from panelglm._design import Floats
from panelglm._kernels import EXPECTED, GRADIENT, core
from panelglm._models.layout import block_diagonal
from panelglm._models.model import Model
from panelglm._models.solve import Solution

SUSPECT_ITERATIONS = 8  # each step towards infinity gains a constant share, so it takes more


class Limit(NamedTuple):
    direction: Floats  # of the path, in the user's parameters; zero for those with a limit
    inverse: Floats  # of the information, in the directions that are not flat


def predicts_perfectly(model: Model, solution: Solution) -> bool:
    """A single row on the wrong side would cost log 2."""
    if solution.value < -1e-3 * model.unit or not (model.family.binary or model.family.categorical):
        return False
    weights = model.outcome.weights
    return weights is None or solution.value > -0.1 * weights[weights > 0].min()


def find_limit(model: Model, objective: core.Objective, solution: Solution) -> Limit | None:
    count, unit = model.layout.size, model.unit
    if predicts_perfectly(model, solution):  # nothing has a limit
        direction = model.transform()[:, :count] @ (solution.theta - model.neutral())[:count]
        return Limit(direction, np.full_like(solution.inverse, np.nan))
    negligible = 1e-2 * max(unit, -1e-4 * solution.value)  # curvature
    if solution.least_pivot > 1e-10 and not solution.inverse.max(initial=0) * negligible > 0.1:
        return None
    neutral = model.neutral()
    reference = objective.evaluate(neutral, EXPECTED)[2][:count, :count]
    if not (
        count
        and np.isfinite(reference + solution.information[:count, :count]).all()
        and reference.any()
    ):
        return None
    sizes, axes = np.linalg.eigh(reference)
    roots = np.sqrt(np.maximum(np.abs(sizes), 1e-13 * np.abs(sizes).max()))
    whiten, information = axes / roots, solution.information[:count, :count]
    ratios, turn = np.linalg.eigh(whiten.T @ information @ whiten)
    order = np.abs(ratios).argsort()
    ratios, turn = np.abs(ratios[order]), turn[:, order]
    directions = whiten @ turn
    travelled = turn.T @ (roots * (axes.T @ (solution.theta - neutral)[:count]))
    flat = (ratios < 1e-4) & (ratios < negligible * np.abs(directions).max(axis=0) ** 2)
    most = int(flat.cumprod().sum())
    for k in range(most, 0, -1):
        if k < most and ratios[k] < 30 * ratios[k - 1]:
            continue
        path = np.zeros(len(neutral))
        path[:count] = directions[:, :k] @ travelled[:k]
        path[np.abs(path) < 1e-9 * np.abs(path).max()] = 0.0  # rounding, on a very long path
        # A finite optimum, however flat, is worse at twice the distance.
        further = objective.evaluate(solution.theta + path, GRADIENT)[0]
        if np.abs(path).max() > 1 and further >= solution.value - 1e-6 * unit - 1e-10 * abs(
            solution.value
        ):
            break
    else:
        return None
    transform = model.transform()
    loadings = (transform[:, :count] @ directions) ** 2
    concerned = loadings[:, :k].sum(axis=1) > 1e-9 * loadings.sum(axis=1)
    direction = transform @ path
    direction = np.where(concerned, np.where(direction == 0, 1e-300, direction), 0.0)
    rest = block_diagonal([directions[:, k:], np.eye(model.extra)])
    return Limit(direction, rest @ core.invert(rest.T @ solution.information @ rest) @ rest.T)
