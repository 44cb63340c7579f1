"""Newton's method over covariance matrices, with steps that can land on singular ones.

A step is taken in the lower triangle of a root of the covariance, along its principal axes with the
largest first. A variance that vanishes is then an ordinary point, and leaves the later axes free.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from panelglm._design import Floats, Ints
from panelglm._kernels import CONVERGED, STALLED

SETTLED = 1e-9  # the decrement that is left: twice the log-likelihood still to be gained
NEAR = 1.0  # a decrement within which the criterion is close to a quadratic


class Point(Protocol):
    """A criterion at one covariance."""

    value: float
    noise: float  # what rounding may have added to it

    def derivatives(self) -> tuple[Floats, Floats]:
        """In the covariance, as a symmetric matrix; and the information, over the `FreeCells`."""


class FreeCells(NamedTuple):
    """The free cells (a, b) of a block-diagonal covariance. Each adds to (a, b) and to (b, a)."""

    rows: Ints
    columns: Ints

    def blocks(self) -> list[slice]:
        """The runs of correlated effects."""
        firsts = np.unique(self.columns[np.diff(self.rows, prepend=-1) > 0]).tolist()
        return list(map(slice, firsts, [*firsts[1:], self.rows[-1] + 1]))

    def matrix(self, values: Floats) -> Floats:
        """With these values in its lower triangle."""
        matrix = np.zeros((self.rows[-1] + 1,) * 2)
        matrix[self] = values
        return matrix

    def of(self, change: Floats) -> Floats:
        """How much of each cell a symmetric matrix holds."""
        return change[self] / (1 + (self.rows == self.columns))

    def jacobian(self, axes: Floats, root: Floats) -> Floats:
        """Of the covariance's cells in a triangle T, when the root becomes root + axes @ T."""
        a, b = self
        both = axes[a][:, a] * root[b][:, b] + root[a][:, b] * axes[b][:, a]
        return both / (1 + (a == b))[:, None]

    def curvature(self, axes: Floats, slope: Floats) -> Floats:
        """What the covariance's own curvature in T adds to the information."""
        a, b = self
        return -2 * (axes.T @ slope @ axes)[a][:, a] * (b[:, None] == b)


class Stage(NamedTuple):
    """A point from which a step was taken."""

    root: Floats
    point: Point
    slope: Floats
    information: Floats


class Ascent(NamedTuple):
    root: Floats
    point: Point
    before: Stage  # the end itself has no derivatives, which cost most
    status: int
    iterations: int


def _principal(root: Floats, blocks: Sequence[slice]) -> tuple[Floats, Floats]:
    """Each block's axes, and the standard deviations along them."""
    axes, sds = np.eye(len(root)), np.abs(root.diagonal())
    for own in blocks:
        if own.stop > own.start + 1:
            axes[own, own], sds[own], _ = np.linalg.svd(root[own, own])
    return axes, sds


def _newton_step(
    cells: FreeCells, axes: Floats, root: Floats, slope: Floats, information: Floats
) -> tuple[Floats, float]:
    """The change in the root, and twice the gain that it promises."""
    jacobian = cells.jacobian(axes, root)
    gradient, own = 2 * slope[cells] @ jacobian, jacobian.T @ information @ jacobian
    curvature = cells.curvature(axes, slope)
    scale = (np.abs(own.diagonal()) + np.abs(curvature.diagonal()) + 1e-100) ** -0.5
    sizes, directions = np.linalg.eigh((own + curvature) * scale * scale[:, None])
    directions *= scale[:, None]
    step = directions @ (gradient @ directions / np.maximum(np.abs(sizes), 1e-9))
    decrement = float(gradient @ step)
    if decrement < 1e-2 and sizes[0] < -1e-6:
        # A variance near zero that ought to grow has no gradient in its root. Growing by t^2 times
        # `growth`, it gains -size t^2 / 2 and costs t^4 cost / 2.
        way = directions[:, 0] * np.copysign(1.0, gradient @ directions[:, 0])
        change = axes @ cells.matrix(way)
        growth = cells.of(change @ change.T)
        cost = abs(growth @ information @ growth) + 1e-100
        if (gain := sizes[0] ** 2 / (4 * cost)) > max(10 * decrement, 100 * SETTLED):
            return change * np.sqrt(-sizes[0] / (2 * cost)), gain
    return axes @ cells.matrix(step), decrement


def _corrected(correction: Floats, cells: FreeCells, old: Stage, new: Stage) -> Floats:
    """What the information lacks of the curvature that the steps have met, by a rank-one update.

    With few levels the average information can be far from it, and steps would then creep.
    """
    move = cells.of(new.root @ new.root.T - old.root @ old.root.T)
    expected = (old.information + new.information) @ move / 2
    missed = 2 * (old.slope - new.slope)[cells] - expected - correction @ move
    if abs(missed @ move) <= 1e-3 * np.abs(missed * move).sum() + 100 * new.point.noise:
        return correction
    return correction + np.outer(missed, missed) / (missed @ move)


def _is_last(decrement: float, earlier: float, gain: float, value: float) -> bool:
    """Whether a full step has left next to nothing, to judge by how well Newton's model holds.

    Two things tell: how fast the decrements shrink, and how near the gain came to its promise.
    """
    size = max(abs(value) / 1e3, 1.0)  # a decrement grows with the rows, for as many right digits
    misfit = max(decrement / min(earlier, 1e3 + 10 * size), (2 * gain / decrement - 1) ** 2)
    return decrement * misfit < SETTLED * size * min(size, 10.0)


def ascend(
    criterion: Callable[[Floats], Point], cells: FreeCells, root: Floats, most: int
) -> Ascent:
    """To the maximum of criterion(root), from that root, in at most so many steps."""
    blocks, point, decrement, near = cells.blocks(), criterion(root), np.inf, None
    correction = np.zeros((len(cells.rows),) * 2)
    for iteration in range(1, most + 1):
        (axes, sds), earlier = _principal(root, blocks), decrement
        stage = Stage(axes * sds, point, *point.derivatives())
        correction = 0 * correction if near is None else _corrected(correction, cells, near, stage)
        information = stage.information + correction
        step, decrement = _newton_step(cells, axes, stage.root, stage.slope, information)
        settled, longest = decrement < SETTLED + point.noise, np.abs(step).max() + 1e-300
        length = min(1.0, 3 * (1 + sds.max()) / longest)
        for _ in range(30):
            point = criterion(root := stage.root + length * step)
            gain = point.value - stage.point.value
            if gain >= 1e-4 * length**2 * decrement - stage.point.noise:
                break
            length, correction = length / 2, correction / 2
        else:
            status = CONVERGED if settled or decrement < 1e-6 else STALLED
            return Ascent(stage.root, stage.point, stage, status, iteration)
        if settled or (length == 1 and _is_last(decrement, earlier, gain, point.value)):
            return Ascent(root, point, stage, CONVERGED, iteration)
        near = stage if decrement < NEAR and length * longest < 0.2 * (0.5 + sds.max()) else None
    return Ascent(root, point, stage, STALLED, most)
