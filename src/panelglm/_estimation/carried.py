"""Under separation, which coefficients must be infinite and which are only carried along.

The solver's path to the supremum is one of many if several directions are flat. A coefficient is
infinite only if the supremum cannot be reached while it is held; otherwise any value serves.

The separated rows decide that exactly (`bounds.py`), unless they are too many or the model has no
such rows. Then the likelihood does.

In the flat directions, let H be the information part of the way along the path, which is a positive
sum of a a' over the separated rows a, and let c give the coefficient. Moving along H^-1 c disturbs
those rows least. If the path still serves once that move has cancelled the coefficient, it is
carried. If no row suffers however far the move goes the other way, then c = H H^-1 c is a positive
sum of rows, and so is infinite. What neither settles takes a search.
"""

import numpy as np

from panelglm._design import Floats, Mask
from panelglm._estimation.bounds import raised_by_every_path
from panelglm._estimation.model import Model
from panelglm._estimation.separation import Separation
from panelglm._estimation.solve import Solution
from panelglm._kernels import EXPECTED, GRADIENT, INVALID, core

# Each search costs about a fit. They begin with the coefficient likeliest to be infinite, and the
# rest count as carried after so many, or after so many in a row have been found to be.
MOST_SEARCHES, MOST_CARRIED = 20, 2


def carried_along(
    model: Model, objective: core.Objective, solution: Solution, found: Separation, asked: Mask
) -> Mask:
    """Those of the `asked` coefficients that the supremum does not need to be infinite."""
    carried = np.zeros(len(asked), bool)
    if found.flat.shape[1] < 2:
        return carried
    # On axes of unit length in the params, the solver's longest safe step keeps its meaning.
    whole, axes = found.flat @ found.distances, np.ascontiguousarray(np.linalg.qr(found.flat)[0])
    contrasts = model.layout.transform[: len(asked)] @ axes
    if found.bounds and (bounds := found.bounds(axes)) is not None:
        signs = np.sign(contrasts[asked] @ (whole @ axes))
        carried[asked] = ~raised_by_every_path(bounds, contrasts[asked] * signs[:, None])
        return carried
    within, path = core.Mapped(objective, axes, solution.params - whole), whole @ axes
    slack = 1e-5 * model.unit + 1e-10 * abs(solution.value)
    target = solution.value - slack

    def serves(point: Floats) -> bool:
        return bool(within.evaluate(point, GRADIENT)[0] >= target)

    shortfall, moves, unsettled = found.shortfall, contrasts, {}
    if shortfall is None:
        information = np.nan_to_num(within.evaluate(0.1 * path, EXPECTED)[2])
        sizes, turn = np.linalg.eigh(information)
        sizes = np.abs(sizes) + 1e-12 * np.abs(sizes).max() + 1e-100
        moves = (contrasts @ turn / sizes) @ turn.T
    for j in np.flatnonzero(asked):
        reached, variance = contrasts[j] @ path, contrasts[j] @ moves[j] + 1e-300
        move = moves[j] * (reached / variance)
        carried[j] = not shortfall and serves(3 * (path - move))
        if shortfall or not (carried[j] or serves(path + 30 * move)):
            carried[j], unsettled[j] = True, reached**2 / variance
    run = 0
    for j in sorted(unsettled, key=unsettled.__getitem__, reverse=True)[:MOST_SEARCHES]:
        free = np.ascontiguousarray(np.linalg.qr(contrasts[j, :, None], "complete")[0][:, 1:])
        if shortfall:
            carried[j] = shortfall(axes @ free) <= slack
        else:
            carried[j] = _maximum(model, within, free) >= target
        if (run := (run + 1) * carried[j]) == MOST_CARRIED:
            break
    return carried


def _maximum(model: Model, within: core.Objective, free: Floats) -> float:
    start = np.zeros(free.shape[1])
    best = model.maximise(core.Mapped(within, free), start, polish=False, subsample=False)
    return -np.inf if best.status == INVALID else float(best.value)
