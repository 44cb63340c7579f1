"""How the predictors move along the paths of separation."""

import numpy as np

from panelglm._design import Design, Floats, Mask
from panelglm._estimation.concerned import leaving_still
from panelglm._families.base import Family, Predictors
from panelglm._parameters import Parameters
from panelglm._results.coefficients import coefficients
from panelglm._results.fitted import Fitted

Paths = tuple[Floats, Floats]
LENGTH = 30.0  # of a direction, in standardised params; about how far the solver goes along one


def paths(fitted: Fitted) -> Paths | None:
    """The direction of separation among the infinite coefficients, and among those that are NaN."""
    direction, values = fitted.estimates.direction, coefficients(fitted)
    if direction is None:
        return None
    direction = direction.copy()
    for block in fitted.parameters.blocks:
        if fitted.family.is_idle(block, values):
            direction[block.indices] = 0.0
    direction[len(values) :], noise = 0.0, np.zeros(len(direction), bool)
    noise[: len(values)] = np.isnan(values)
    return (direction * ~noise, direction * noise) if direction.any() else None


def drift_along(family: Family, parameters: Parameters, design: Design, path: Floats) -> Predictors:
    """How the predictors move along a direction of the parameters."""
    origin, moved = (family.predictors(parameters, design, k * path) for k in (0, 1))
    second = None if moved.second is None else moved.second - origin.second  # type: ignore[operator]
    return Predictors(moved.eta - origin.eta, second, moved.log_shape - origin.log_shape)


def drift_of(fitted: Fitted, design: Design) -> Predictors | None:
    """Along the path of separation, if there is any."""
    path = fitted.estimates.direction
    return None if path is None else drift_along(fitted.family, fitted.parameters, design, path)


def deciding(family: Family, drift: Predictors) -> Floats:
    """The moves that decide the outcome, as predictors by rows."""
    if drift.second is None:
        return drift.eta
    if family.ordered:
        return drift.second - drift.eta
    return np.array(np.broadcast_arrays(*drift.eta, *drift.second))


def drifts(family: Family, parameters: Parameters, design: Design, along: Paths | Floats) -> Floats:
    """Along each direction, by predictors, by rows."""
    return np.array([deciding(family, drift_along(family, parameters, design, p)) for p in along])


def gaps(family: Family, parameters: Parameters, design: Design, directions: Floats) -> Floats:
    """The `drifts`; between rival levels, each one's against the level that the first favours."""
    moves = drifts(family, parameters, design, directions)
    if family.ordered or not family.levels:
        return moves
    moves = np.insert(moves, 0, 0.0, axis=1)
    return np.take_along_axis(moves, moves[:1].argmax(axis=1, keepdims=True), 1) - moves


def flat_directions(fitted: Fitted, both: Paths) -> Floats:
    """The solver's path, then others across it: a row each, in the user's parameters."""
    (model, solution), path = fitted.solved(), both[0] + both[1]
    count = model.layout.fixed
    lost = np.eye(count) - (solution.inverse @ solution.information)[:count, :count]
    axes, sizes, _ = np.linalg.svd(np.nan_to_num(lost))
    transform = model.layout.transform[:, :count]
    flat = leaving_still(transform[path == 0], axes[:, sizes > 0.5])
    flat = transform @ flat * (path != 0)[:, None]
    across = np.linalg.qr(np.linalg.lstsq(flat, path[:, None], rcond=None)[0], "complete")[0]
    return np.vstack([path, LENGTH * (flat @ across[:, 1:]).T])


def telling_rows(parameters: Parameters, design: Design, directions: Floats) -> tuple[Mask, Floats]:
    """Those with more than dummies in the moving columns; and a mark of each row's zeros there."""
    telling, zeros = np.zeros(design.rows, bool), np.zeros(design.rows)
    for block in parameters.blocks:
        columns = design.part(block.part).columns
        for j in np.flatnonzero(directions[:, block.slopes].any(axis=0)):
            sizes = np.abs(np.asarray(columns[j]))
            telling |= (sizes != 0) & (sizes != 1)
            zeros += np.sqrt(np.pi + block.positions[j]) * (sizes == 0)
    return telling, zeros
