"""The bounds that separated rows put on the paths to the supremum.

Each such row has a move a, which is linear in the flat directions, and the paths are the d with
a'd > 0 in every row. By Farkas's lemma they all raise a coefficient c'd just if c is a positive sum
of the a, which non-negative least squares decide. Where a group's intercept is free, the sums of a
rising row's move and a falling row's stand in for the group's own.
"""

from typing import NamedTuple

import numpy as np

from panelglm._design import Floats, Ints, Mask

MOST_MOVES = 2**23  # rows times directions
MOST_DIRECTIONS = 400
APART = 1e-7  # an angle; a smaller one may be rounding in the moves


class Bounds(NamedTuple):
    """The directions are the flat ones of the params, and then any of the effects."""

    moves: Floats  # directions by rows, each signed so that outward is positive
    # For a row whose group's intercept is free, twice the group, and one more if it rises; else -1.
    sets: Ints


def nearest_sum(columns: Floats, target: Floats) -> Floats:
    """The weights, none negative, of the sum of the columns that is nearest to the target."""
    from scipy.optimize import nnls

    return np.asarray(nnls(columns, target, maxiter=100 + 30 * columns.shape[1])[0])


class _Sums:
    """The positive sums of some bounds, on axes that make the moves uncorrelated."""

    def __init__(self, bounds: Bounds) -> None:
        moves, sets = bounds
        alone, paired = np.flatnonzero(sets < 0), np.flatnonzero(sets >= 0)
        paired = paired[np.isin(sets[paired] ^ 1, sets[paired])]
        paired = paired[sets[paired].argsort(kind="stable")]
        firsts = len(alone) + np.flatnonzero(np.diff(sets[paired], prepend=-1))
        moves, self.alone = moves[:, np.r_[alone, paired]], len(alone)
        self.edges = np.append(firsts, moves.shape[1])  # of the sets: one falls, the next rises
        _, sizes, axes = np.linalg.svd(np.linalg.qr(moves.T, "r"), full_matrices=False)
        felt = sizes > 1e-9 * sizes.max(initial=0.0)
        self.axes, self.sizes = axes[felt], sizes[felt] / moves.shape[1] ** 0.5
        self.moves = self.axes / self.sizes[:, None] @ moves

    def _furthest(self, way: Floats) -> Floats:
        """A few of the bounds that go that way, as columns of length one."""
        gains, edges = way @ self.moves, self.edges
        by_pair = np.maximum.reduceat(gains, edges[:-1]).reshape(-1, 2).sum(axis=1)
        best = np.append(gains[: self.alone], by_pair)
        chosen = np.flatnonzero(best > 1e-11)
        if len(chosen) > (most := 10 + 2 * len(way)):
            chosen = chosen[np.argpartition(-best[chosen], most)[:most]]
        found = [self.moves[:, chosen[chosen < self.alone]]]
        for k in 2 * (chosen[chosen >= self.alone] - self.alone):
            rows = [edges[j] + gains[edges[j] : edges[j + 1]].argmax() for j in (k, k + 1)]
            found.append(self.moves[:, rows].sum(axis=1, keepdims=True))
        columns = np.hstack(found)
        return np.asarray(columns / np.linalg.norm(columns, axis=0))

    def beyond(self, target: Floats) -> Floats | None:
        """A direction that goes towards a unit target, though no bound does. None if it is a sum.

        The least squares keep the bounds that have served, and take on those that would help.
        """
        used, left, distance = np.empty((len(target), 0)), target, 1.0
        while distance > APART:
            more = self._furthest(left / distance)
            if not more.size:
                return left / distance
            used = np.hstack([used, more])
            weights = nearest_sum(used, target)
            used, left = used[:, weights > 0], target - used @ weights
            before, distance = distance, float(np.linalg.norm(left))
            if distance >= before:
                return left / distance
        return None


def raised_by_every_path(bounds: Bounds, contrasts: Floats) -> Mask:
    """Which of these, a row each over the first directions."""
    sums = _Sums(bounds)
    contrasts = np.pad(contrasts, ((0, 0), (0, len(bounds.moves) - contrasts.shape[1])))
    targets = contrasts @ sums.axes.T
    unfelt = np.linalg.norm(contrasts - targets @ sums.axes, axis=1)
    raised = unfelt < 10 * APART * np.linalg.norm(contrasts, axis=1)
    targets /= sums.sizes
    targets /= np.linalg.norm(targets, axis=1, keepdims=True) + 1e-300
    settled = ~raised
    for j in range(len(targets)):
        if settled[j]:
            continue
        if (way := sums.beyond(targets[j])) is None:
            settled |= np.linalg.norm(targets - targets[j], axis=1) < APART
        else:
            lowered = ~settled & (targets @ way > 1e-3)
            raised[j], raised[lowered], settled[lowered] = False, False, True
    return raised
