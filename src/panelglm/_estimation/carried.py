"""Under separation, which coefficients must be infinite and which are only carried along.

The solver's path to the supremum is one of many if several directions are flat. A coefficient is
infinite only if the supremum cannot be reached while it is held; otherwise any value serves.
"""

import numpy as np

from panelglm._design import Floats, Mask
from panelglm._estimation.model import Model
from panelglm._estimation.separation import Separation
from panelglm._estimation.solve import Solution
from panelglm._kernels import GRADIENT, INVALID, core


def carried_along(
    model: Model, objective: core.Objective, solution: Solution, found: Separation, asked: Mask
) -> Mask:
    """Those of the `asked` coefficients that the supremum does not need to be infinite."""
    carried, flat = np.zeros(len(asked), bool), found.flat
    if flat.shape[1] < 2:
        return carried
    # On axes of unit length in the params, the solver's longest safe step keeps its meaning.
    path, axes = flat @ found.distances, np.linalg.qr(flat)[0]
    within = core.Mapped(objective, np.ascontiguousarray(axes), solution.params - path)
    contrasts = model.layout.transform @ axes
    slack = 1e-5 * model.unit + 1e-10 * abs(solution.value)
    for j in np.flatnonzero(asked):
        carried[j] = _held_maximum(model, within, path @ axes, contrasts[j], solution.value - slack)
    return carried


def _held_maximum(
    model: Model, within: core.Objective, reached: Floats, contrast: Floats, target: float
) -> bool:
    """Whether the target is reached in the flat directions that leave `contrast` at 0."""
    from scipy.linalg import null_space

    free = np.ascontiguousarray(null_space(contrast[None]))
    held = core.Mapped(within, free)
    value, gradient, _ = held.evaluate(free.T @ reached, GRADIENT)
    if value >= target:
        return True
    # For the dummy of a level without events, the rest of the path is still the best there is.
    if np.abs(gradient).max() * np.abs(reached).max() < 1e-3 * (target - value):
        return False
    best = model.maximise(held, np.zeros(free.shape[1]), polish=False, subsample=False)
    return best.status != INVALID and best.value >= target
