"""Running the native solver: on threads, and from a subsample's estimates when rows are many."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from panelglm._design import Floats
from panelglm._kernels import CONVERGED, SINGULAR, core

TIGHT = 1e-12  # the solver multiplies it by up to 10,000, for a last step of 1e-4 standard errors
LOOSE = 1e-5  # enough for a starting value
MANY_ROWS = 30_000  # from here threads, and a first fit to a subsample, repay their cost
THINNING = 8


class Solution(NamedTuple):
    status: int
    iterations: int
    least_pivot: float
    theta: Floats
    value: float
    information: Floats
    inverse: Floats


class Collinear(Exception):
    """The columns must be screened for aliasing, and the fit begun again."""


def run_side_by_side(task: Callable[[int], None], count: int) -> None:
    """The threads end with the call, so nothing is left to break under fork."""
    others = [threading.Thread(target=task, args=(k,)) for k in range(1, count)]
    for thread in others:
        thread.start()
    try:
        task(0)
    finally:
        for thread in others:
            thread.join()


def shared_among(threads: int, make: Callable[[], core.Sum]) -> core.Objective:
    first = make()
    count = min(threads, first.parts)
    if count <= 1 or first.segments > 1:
        return first
    return core.Threaded([first, *(make() for _ in range(count - 1))], run_side_by_side)


def maximise(
    objective: core.Objective,
    start: Floats,
    unit: float,
    reach: float,
    *,
    tolerance: float = TIGHT,
    screen: int = 0,
    polish: bool = True,
    linear: bool = False,
    most: int = 200,
    subsample: bool = False,
) -> Solution:
    """With `subsample`, an eighth of the partitions gives the start, or at LOOSE the answer."""
    solver = core.Newton(objective, unit, reach, linear)
    if subsample and not linear:
        solver.most = 12
        objective.select(0, THINNING)
        rough = Solution(*solver.maximise(start, LOOSE, screen, False))
        objective.select(0, 1)
        if rough.status == CONVERGED:
            if tolerance >= LOOSE and not polish:
                return rough
            solver.most = most
            solution = Solution(*solver.maximise(rough.theta, tolerance, 0, polish))
            if solution.status == CONVERGED or most < 200:
                return solution
    solver.most = most
    solution = Solution(*solver.maximise(start, tolerance, screen, polish))
    if solution.status == SINGULAR:
        raise Collinear
    return solution
