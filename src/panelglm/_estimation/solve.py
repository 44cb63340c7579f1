"""Running the native solver: on threads, and from a subsample's estimates when rows are many."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from panelglm._design import Floats
from panelglm._kernels import CONVERGED, GRADIENT, INVALID, SINGULAR, core
from panelglm._rows import ByFit

TIGHT = 1e-12  # the solver multiplies it by up to 10,000, for a last step of 1e-4 standard errors
LOOSE = 1e-5  # enough for a starting value
ROUGH = 0.03  # the last step then ends within a fraction of a standard error
MANY_ROWS = 30_000  # from here threads, and a first fit to a subsample, repay their cost
THINNING = 8
WARM_STEPS = 12  # from a subsample's estimates; two or three are usual


class Solution(NamedTuple):
    status: ByFit
    iterations: ByFit
    least_pivot: ByFit
    params: Floats
    value: ByFit
    information: Floats
    inverse: Floats

    def square(self, move: Floats) -> ByFit:
        """Of a move in the params, in the information's metric."""
        if move.ndim == 1:
            return float(move.dot(self.information).dot(move))
        return core.congruent(move[:, None], self.information)[:, 0, 0]

    def where(self, chosen: ByFit, other: "Solution | None") -> "Solution":
        """For stacked fits: this in those that are chosen, and the other in the rest."""
        if other is not None and isinstance(chosen, np.ndarray):
            for own, kept in zip(self, other, strict=True):
                own[~chosen] = kept[~chosen]
        return self


class Search(NamedTuple):
    """How the solver is to run."""

    tolerance: float = TIGHT
    screen: int = 0  # this many first params are checked for collinearity at the start
    polish: bool = True  # information that is only a guide is replaced at the end
    linear: bool = False  # the objective is quadratic
    most: int = 200  # steps
    subsample: bool = False  # some of the data may be fitted first, for a start
    expected: bool = False  # the information in the result is to be the expected one
    checked: bool = True  # a subsample's answer, where that is enough, is tried on all the rows
    restart: Callable[[], Floats] | None = None  # for all the rows, if the start was not `checked`
    only: ByFit = True  # which stacked fits to solve


class Collinear(Exception):
    """The columns must be screened for aliasing, and the fit begun again."""


def some(condition: ByFit) -> bool:
    """np.any, without its cost for one fit."""
    return bool(condition.any() if isinstance(condition, np.ndarray) else condition)


def negated(condition: ByFit) -> ByFit:
    """np.logical_not, without its cost for one fit."""
    return ~condition if isinstance(condition, np.ndarray) else not condition


def greatest(values: Floats) -> ByFit:
    """Along the last axis, without NumPy's cost for one fit, or for each short row."""
    if values.ndim == 1:
        return max(values.tolist() or [-np.inf])
    return np.ascontiguousarray(values.T).max(0, initial=-np.inf).T


def least(values: Floats) -> ByFit:
    """As `greatest`."""
    if values.ndim == 1:
        return min(values.tolist() or [np.inf])
    return np.ascontiguousarray(values.T).min(0, initial=np.inf).T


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
    objective: core.Objective, start: Floats, unit: float, reach: float, search: Search
) -> Solution:
    """With `subsample`, an eighth of the partitions gives the start, or at LOOSE the answer."""
    tolerance, screen, polish, linear, most, subsample, expected, checked, restart, _ = search
    solver, warm = core.Newton(objective, unit, reach, linear), None
    if subsample and not linear:
        solver.most = 12
        with _thinned(objective):
            rough = Solution(*solver.maximise(start, LOOSE, screen, False))
        solver.expected, enough = expected, tolerance >= LOOSE and not polish
        nearer, guide = rough._replace(iterations=0), None
        # A pooled pilot is only a start for another model, and needs no more than a check.
        if rough.status == CONVERGED and objective.rough < 0 and (objective.sd_count or not enough):
            with np.errstate(all="ignore"):
                nearer, guide = _approach(objective, rough, unit, reach, 1e4 * tolerance * unit)
        if rough.status == CONVERGED and enough:
            if guide is not None or not checked:
                return nearer
            if (tried := _checked_on_all(objective, rough, start, unit, reach)) is not None:
                return tried
        elif rough.status == CONVERGED:
            # Rows that the subsample lacks may have huge means there, and each step then wins
            # back only a factor of e. Or one row outweighs the rest, and freezes the search.
            solver.most = min(most, WARM_STEPS + 4 * objective.sd_count)
            if guide is not None:
                solver.expect(guide)
            warm = Solution(*solver.maximise(nearer.params, tolerance, 0, polish))
            if warm.status == CONVERGED and warm.least_pivot > 1e-10:
                return warm._replace(iterations=warm.iterations + nearer.iterations)
        start = start if restart is None else restart()
    solver.expected = expected
    solver.most = most
    plain = Solution(*solver.maximise(start, tolerance, screen, polish))
    if warm is None or warm.status == INVALID or plain.status == SINGULAR:
        return plain
    if plain.status != INVALID and plain.value >= warm.value - 1e-6 * unit:
        return plain
    return Solution(*solver.maximise(warm.params, tolerance, 0, polish))


def _approach(
    objective: core.Objective, rough: Solution, unit: float, reach: float, goal: float
) -> tuple[Solution, Floats | None]:
    """From a subsample's estimates towards the maximum, with the information there if it arrives.

    One pass gives the gradient and the information, and the subsample shows how both change along
    Newton's step. Then gradients are enough, until the decrement should be under `goal`. Each
    corrects the information along the step that led to it.
    """
    at, own_gradient, steps = rough, 0 * rough.params, 0
    while True:
        _, gradient, information = objective.evaluate(at.params)
        step = core.invert(information) @ gradient
        before, bent, steps = step @ gradient, np.inf, steps + 1
        if 0 <= before < 3 * THINNING * (len(step) + 5) * unit:  # as if the other rows were alike
            with _thinned(objective):
                _, slope, there = objective.evaluate(at.params + step)
            bend = THINNING * (slope - own_gradient + at.information @ step)
            first, information = information, information + THINNING * (there - at.information)
            inverse = core.invert(information)
            bent = float(bend @ inverse @ bend)
        if bent < 0.1 * before:
            break
        own_gradient = -gradient / THINNING
        tilted = _tilted(objective, at, -own_gradient, unit, reach) if at is rough else None
        if tilted is None:
            return at._replace(iterations=steps - 1), None
        at = tilted
    step = step + inverse @ bend
    params, left, is_long = at.params + step, 0.01 * bent, True
    while left > goal and steps < 5:
        last, gradient = gradient, objective.evaluate(params, GRADIENT)[1]
        # The gradient's fall shows the mean of the information at the step's two ends.
        fall = 2 * (last - gradient) - first @ step if is_long else last - gradient
        information, is_long = _updated(information, step, fall), False
        step = core.invert(information) @ gradient
        if not (decrement := step @ gradient) < 0.01 * before:
            break
        params, steps = params + step, steps + 1
        left, before = float(3 * decrement**2 / before), decrement
    return rough._replace(params=params, iterations=steps), information if left <= goal else None


def _updated(information: Floats, step: Floats, fall: Floats) -> Floats:
    """BFGS's: so that information @ step is `fall`, unless that would leave it indefinite."""
    foreseen = information @ step
    if not (fall @ step > 0 and foreseen @ step > 0):
        return information
    gained, lost = (own[:, None] * (own / (own @ step)) for own in (fall, foreseen))
    return information + gained - lost


def _tilted(
    objective: core.Objective, rough: Solution, tilt: Floats, unit: float, reach: float
) -> Solution | None:
    """The subsample's maximum once it has the gradient of all the rows, if that is near.

    Unlike Newton's step it follows a ridge that curves.
    """

    def evaluate(params: Floats, order: int) -> tuple[float, Floats, Floats]:
        value, gradient, information = objective.evaluate(params, order)
        return value + float(tilt @ (params - rough.params)), gradient + tilt, information

    if not tilt @ rough.inverse @ tilt < 10 * len(tilt) * unit:
        return None
    solver = core.Newton(core.Callback(evaluate, objective.size), unit, reach)
    solver.most = 5
    with _thinned(objective):
        found = Solution(*solver.maximise(rough.params, LOOSE))
    return found if found.status == CONVERGED else None


@contextmanager
def _thinned(objective: core.Objective) -> Iterator[None]:
    objective.select(0, THINNING)
    try:
        yield
    finally:
        objective.select(0, 1)


def _checked_on_all(
    objective: core.Objective, rough: Solution, start: Floats, unit: float, reach: float
) -> Solution | None:
    """A subsample's estimates, a step nearer those of all the rows; None if the start is better."""
    value, gradient, _ = objective.evaluate(rough.params, GRADIENT)
    with np.errstate(all="ignore"):
        step = rough.inverse @ gradient / THINNING
        decrement = step @ gradient / THINNING  # about one a param, if the other rows are alike
    if 0 <= decrement < 10 * len(step) * unit:
        return rough._replace(params=rough.params + step) if reach < np.inf else rough
    return rough if value >= objective.evaluate(start, GRADIENT)[0] else None
