"""Optima at infinity: separation, and shape parameters on their boundary.

The solver follows such a path until nothing is left to gain, by when the other parameters are at
their limits. What remains is to find the directions in which the likelihood has gone flat.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from panelglm._design import SHAPE, Floats, Mask
from panelglm._estimation.bounds import Bounds
from panelglm._estimation.concerned import concerned_beyond_rounding, concerned_by
from panelglm._estimation.edge_rows import Separating, has_edge_rows, row_bounds, separating
from panelglm._estimation.effects import Found
from panelglm._estimation.layout import block_diagonal
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution, greatest
from panelglm._kernels import EXPECTED, GRADIENT, core
from panelglm._rows import Rows

VAGUE = 1e3  # the variance of a standardised param that the rows hardly bound
BEYOND = 25.0  # in standardised params; about the path of rows that begin near the middle


class Separation(NamedTuple):
    direction: Floats | None  # of the path, in the user's parameters; zero for those with a limit
    inverse: Floats  # of the information, in the directions that are not flat
    unidentified: Mask  # the user's parameters on which the likelihood does not depend at all
    flat: Floats  # params by the directions that are flat
    distances: Floats  # how far the solver went along each
    found_in: tuple[core.Objective, Solution] | None = None  # if not in the fit's own objective
    # From the supremum, of the best in some flat directions; by a search of the effects' own.
    shortfall: Callable[[Floats], float] | None = None
    bounds: Callable[[Floats], Bounds | None] | None = None  # on these axes of the flat directions
    faint: Mask | None = None  # the user's parameters that are finite, but only just


def _rows_as_light_as(rows: Rows, weight: float) -> int:
    weights = rows.weights
    return 0 if weights is None else int(((weights > 0) & (weights <= weight)).sum())


def predicts_perfectly(model: Model, solution: Solution) -> bool:
    """A single row on the wrong side would cost log 2."""
    costless = model.family.has_classes and solution.value >= -1e-3 * model.unit
    if not model.data.singles_out(costless):
        return False
    return not model.data.over_rows(_rows_as_light_as, -10 * solution.value)


def _neutral(model: Model) -> Floats:
    """A formula for the response's sd is in its unit, where zero may be far from the data."""
    params = model.effects.neutral(model).copy()
    for block in model.layout.blocks:
        if block.part == SHAPE and block.intercept:
            params[block.positions.start] += np.log(model.layout.scale)
    return params


def _stretch(model: Model, squares: Floats) -> Floats:
    """As a column, the params' units. Groups' intercepts leave little of a unit's dose times a
    date, which is scaled by its spread between the groups, and yet what they leave identifies it.
    """
    shares = squares / np.abs(squares).max()
    faint = (shares > 1e-18) & (shares < 1e-4) & (not model.effects.own_intercept)
    faint[model.layout.coefficients :] = False
    return np.where(faint, shares, 1.0)[:, None] ** -0.5


def find_separation(
    model: Model, objective: core.Objective, solution: Solution
) -> Separation | None:
    count = model.layout.fixed
    perfect = model.settings.jeffreys is None and predicts_perfectly(model, solution)
    if not count:
        return None
    widest = greatest(solution.inverse.diagonal(0, -2, -1))
    vague = (widest * model.unit > 10) | (widest * solution.value < -1e5)
    if not (model.data.singles_out(vague | (solution.least_pivot <= 1e-10)) or perfect):
        return None
    neutral, by_rows = _neutral(model), has_edge_rows(model)
    if by_rows and (own := separating(model, solution, solution.params - neutral)) is not None:
        found = _from_rows(model, solution, own)
    else:
        found = _from_information(model, objective, solution, neutral, perfect)
    if found is None or not by_rows:
        return found
    return found._replace(bounds=partial(row_bounds, model, found.flat @ found.distances))


def as_direction(concerned: Mask, moves: Floats) -> Floats:
    """As a `direction`, which is zero just where a parameter has a limit."""
    return np.where(concerned, np.where(moves == 0, 1e-300, moves), 0.0)


def _from_rows(model: Model, solution: Solution, found: Separating) -> Separation | None:
    transform, (flat, distances, rest, faint) = model.layout.transform, found
    if not (flat.size or faint.size):
        return None
    squares = (transform**2).sum(axis=1) + 1e-300
    concerned, flat = concerned_by(transform, flat, 1e-16)
    weak = (((transform @ faint) ** 2).sum(axis=1) > 1e-6 * squares) & ~concerned
    inverse = rest @ core.invert(rest.T @ solution.information @ rest) @ rest.T
    # Rare events have many rows that hardly count, and yet those may add up.
    weak &= ((transform @ inverse) * transform).sum(axis=1) * model.unit > VAGUE * squares
    if not (flat.size or weak.any()):
        return None
    direction = as_direction(concerned, transform @ (flat @ distances)) if flat.size else None
    return Separation(direction, inverse, np.zeros_like(concerned), flat, distances, faint=weak)


def _from_information(
    model: Model, objective: core.Objective, solution: Solution, neutral: Floats, perfect: bool
) -> Separation | None:
    count = model.layout.fixed
    negligible = 1e-2 * max(model.unit, -1e-4 * solution.value)  # curvature
    information = solution.information[:count, :count]
    reference = objective.evaluate(neutral, EXPECTED)[2][:count, :count]
    if not (np.isfinite(reference + information).all() and reference.any()):
        return None
    stretch = _stretch(model, reference.diagonal())
    sizes, axes = np.linalg.eigh(reference * stretch * stretch.T)
    axes = axes * stretch
    # As for a multinomial level that occurs in no informative stratum.
    empty = np.abs(sizes) + np.abs((information @ axes * axes).sum(axis=0)) < 1e-13 * sizes.max()
    transform = model.layout.transform[:, :count]
    noise = 1e-6 if objective.rough >= 0 else 1e-9  # differenced information is less exact
    unidentified = _depends_on(transform @ axes, empty, noise)
    roots, axes = np.sqrt(np.maximum(np.abs(sizes[~empty]), 1e-13 * sizes.max())), axes[:, ~empty]
    ratios, turn = np.linalg.eigh((axes / roots).T @ information @ (axes / roots))
    order = np.abs(ratios).argsort()
    ratios, turn = np.abs(ratios[order]), turn[:, order]
    directions = axes / roots @ turn
    distances = turn.T @ (roots * ((axes / stretch**2).T @ (solution.params - neutral)[:count]))
    paths = directions * distances
    flat = (ratios < 1e-4) & (ratios < negligible * np.abs(directions / stretch).max(axis=0) ** 2)
    k = len(ratios) if perfect else int(flat.cumprod().sum())
    while k and not (perfect or _is_endless(model, objective, solution, paths[:, :k].sum(axis=1))):
        k -= 1
        while k and ratios[k] < 30 * ratios[k - 1]:  # directions so alike go together
            k -= 1
    if not (k or empty.any()):
        return None
    loadings = transform @ directions * ~unidentified[:, None]
    given = np.eye(len(ratios), k)
    concerned, cleared = concerned_by(loadings, given, noise)
    endless = directions @ cleared
    if objective.rough < 0 and model.effects.sets_aside_separated(model.family):
        # The search for those rows takes the least move in the others for a real one.
        unit = model.unit * (directions[:, :k] ** 2).sum(axis=0)
        more = concerned_beyond_rounding(loadings, given, noise, np.diag(ratios), unit, 1e-4)
        if (more[0] != concerned).any():
            (concerned, cleared), endless = more, directions[:, :k]
    direction = as_direction(concerned, transform @ (directions @ cleared @ distances[:k]))
    rest = block_diagonal([directions[:, k:], np.eye(model.layout.variance_count)])
    inverse = rest @ core.invert(rest.T @ solution.information @ rest) @ rest.T
    endless_params = np.vstack([endless, np.zeros((model.layout.variance_count, k))])
    return Separation(
        direction if k else None, inverse, unidentified, endless_params, distances[:k]
    )


def at_its_limit(model: Model, found: Found) -> tuple[Model, Separation | None]:
    """Any separation, and the model with the rows set aside that it predicts perfectly."""
    objective, solution = found[1:3]
    finite = not model.family.link.unbounded or model.settings.jeffreys is not None
    if found.separation is not None or finite:
        return model, found.separation
    separation = find_separation(model, objective, solution)
    if separation is not None and lost_slopes(model, separation):
        path = separation.flat @ separation.distances
        model = model.with_likelihood("at_limit", solution.params, path)
    return model, separation


def lost_slopes(model: Model, separation: Separation | None) -> int:
    """How many directions of the coefficients go with the rows that are set aside."""
    if separation is None or separation.direction is None:
        return 0
    if not model.effects.sets_aside_separated(model.family):
        return 0
    return round((np.linalg.qr(separation.flat)[0][: model.layout.coefficients] ** 2).sum())


def _depends_on(loadings: Floats, chosen: Mask, noise: float) -> Mask:
    """Which rows have more than rounding in the chosen columns."""
    return np.asarray((loadings[:, chosen] ** 2).sum(axis=1) > noise * (loadings**2).sum(axis=1))


def _is_endless(model: Model, objective: core.Objective, solution: Solution, path: Floats) -> bool:
    """A finite optimum, however flat, is worse at twice the distance, or at `BEYOND` if the path is
    short because the rows that bound it lay far out already.
    """
    longest = np.abs(path).max()
    if longest <= 1:
        return False
    further, share = solution.params.copy(), max(1.0, BEYOND / longest)
    further[: len(path)] += share * np.where(np.abs(path) < 1e-9 * longest, 0.0, path)
    # Differenced information tilts the path a little.
    slack = (1e-3 if objective.rough >= 0 else 1e-6) * model.unit + 1e-10 * abs(solution.value)
    return bool(objective.evaluate(further, GRADIENT)[0] >= solution.value - slack)
