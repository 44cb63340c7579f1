"""Rows that absorbed effects predict perfectly, together or with regressors.

Such rows have a response on the edge of its range, and some direction of the parameters moves each
of them outward while it moves no other row. Everything here is on the sorted rows.
"""

from graphlib import TopologicalSorter
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from panelglm._design import Floats, Ints, Mask
from panelglm._effects.projection import AbsorbedFactor, Projection
from panelglm._formula.values import rank
from panelglm._kernels import core

SUSPECT = 0.1  # a row's outward move in a Newton step, once little is left to gain
FAR = 40.0  # a predictor at which a mean is on its edge to the last digit
TIED, NARROW = 1e-11, 1e-4  # gaps between a group's values, as shares of their range


class Move(NamedTuple):
    """A direction, or a point."""

    params: Floats
    unknowns: Floats  # see `Projection`
    eta: Floats

    def plus(self, share: float, other: "Move") -> "Move":
        eta = core.spacious(max(len(self.eta), len(other.eta)))
        np.add(self.eta, other.eta if share == 1 else np.multiply(share, other.eta, eta), eta)
        return Move(self.params + share * other.params, self.unknowns + share * other.unknowns, eta)

    def length(self) -> float:
        """The size of its largest entry."""
        return max(max(own.max(initial=0.0), -own.min(initial=0.0)) for own in self)


class Certificate(NamedTuple):
    rows: Mask
    move: Move  # outward in those rows, and zero in all the others that were still there


def by_pairs(projection: Projection, sides: Floats, live: Mask, size: int) -> Certificate | None:
    """Exact for two factors' intercepts. `sides` is 1 or -1 where a row gains without end, or 0."""
    factors = [projection.first, *projection.factors]
    if len(factors) == 1:
        return _by_levels(projection, sides, live, size)
    firsts = np.cumsum([0, 0, *(f.levels * (1 + len(f.slopes)) for f in factors[1:])])
    for (j, a), (k, b) in combinations(enumerate(factors), 2):
        if (depths := _depths(a, b, sides, live)) is None:
            continue
        up, down = depths[: a.levels], -depths[a.levels :]
        unknowns, eta = np.zeros(firsts[-1]), core.taken(up, a.codes)
        eta += core.taken(down, b.codes)
        unknowns[firsts[k] : firsts[k] + b.levels] = down
        if j:
            unknowns[firsts[j] : firsts[j] + a.levels] = up
        return Certificate(live & (eta != 0), Move(np.zeros(size), unknowns, eta))
    return None


def _by_levels(projection: Projection, sides: Floats, live: Mask, size: int) -> Certificate | None:
    """A lone factor's intercepts separate the levels whose rows are all on one side."""
    codes = projection.first.codes
    means = np.bincount(codes, sides * live) / np.bincount(codes, live).clip(1)
    eta = core.taken(np.trunc(means), codes)
    move = Move(np.zeros(size), np.zeros(0), eta)
    return Certificate(live & (eta != 0), move) if eta.any() else None


def by_narrow_gaps(
    projection: Projection, sides: Floats, live: Mask, size: int
) -> Certificate | None:
    """The groups whose own slope parts their outcomes by so little that a search would crawl."""
    first, starts = projection.first, projection.groups.starts[:-1]
    if not len(first.columns):
        return None
    eta = np.zeros(len(sides))

    def greatest(values: Floats, rows: Mask) -> Floats:
        return np.maximum.reduceat(np.where(live & rows, values, -np.inf), starts)

    for column, sign in product(first.columns, (1.0, -1.0)):
        x = sign * column
        below, above = greatest(x, sides <= 0), -greatest(-x, sides >= 0)
        gaps, spans = above - below, greatest(x, live) + greatest(-x, live)
        narrow = (gaps > TIED * spans.clip(0)) & (gaps < NARROW * spans)
        rows = np.flatnonzero(narrow[first.codes])
        own = first.codes[rows]
        eta[rows] = 2 * (x[rows] - below[own]) / gaps[own] - 1
    move = Move(np.zeros(size), np.zeros(1), eta)
    return Certificate(live & (eta != 0), move) if eta.any() else None


def _depths(a: AbsorbedFactor, b: AbsorbedFactor, sides: Floats, live: Mask) -> Floats | None:
    """For a's levels and then b's: numbers whose differences separate every row that any can.

    A row asks that one of its levels be no deeper than the other, or both ways if it is not on an
    edge. So the levels of a strongly connected component are equal, and the components are ordered.
    """
    from scipy.sparse import coo_array, csgraph

    # Rows inside the range tie most levels together, which leaves a small graph.
    classes, across = core.tied_levels(a.codes, a.levels, b.codes, a.levels + b.levels, sides, live)
    if not len(rows := np.flatnonzero(across)):
        return None
    ends = classes[a.codes[rows]], classes[b.codes[rows] + a.levels]
    places, vertices = rank(np.concatenate(ends))
    # SciPy 1.11's graph routines give wrong answers for 64-bit indices.
    (ours, theirs), size, side = places.reshape(2, -1).astype(np.int32), len(vertices), sides[rows]
    tails, heads = np.where(side < 0, ours, theirs), np.where(side < 0, theirs, ours)
    graph = coo_array((np.ones(len(tails), bool), (tails, heads)), (size, size)).tocsr()
    count, labels = csgraph.connected_components(graph, connection="strong")
    tails, heads = labels[tails], labels[heads]
    if not (across := tails != heads).any():
        return None
    tails, heads = tails[across], heads[across]
    depths = _longest_paths(tails, heads, count)
    # Among linked components the largest stays put, so that most effects stay finite.
    links = coo_array((np.ones(len(tails), bool), (tails, heads)), (count, count))
    linked = csgraph.connected_components(links.tocsr(), directed=False)[1]
    order, origins = np.bincount(labels, np.bincount(classes)[vertices]).argsort(), np.zeros(count)
    origins[linked[order]] = depths[order]
    by_class = np.zeros(len(classes))
    by_class[vertices] = (depths - origins[linked])[labels]
    return by_class[classes]


def _longest_paths(tails: Ints, heads: Ints, count: int) -> Floats:
    """That end at each vertex of a graph without cycles."""
    before: dict[int, list[int]] = {}
    for tail, head in set(zip(tails.tolist(), heads.tolist(), strict=True)):
        before.setdefault(head, []).append(tail)
    depths = [0] * count
    for vertex in TopologicalSorter(before).static_order():
        depths[vertex] = max((depths[own] + 1 for own in before.get(vertex, ())), default=0)
    return np.array(depths, float)


def path_of(certificates: list[Certificate], eta: Floats, sides: Floats) -> Move:
    """One move from eta that takes all their rows far out. A later one may undo an earlier."""
    path = Move(np.zeros(1), np.zeros(1), np.zeros(1))
    for mask, move in reversed(certificates):
        rows = np.flatnonzero(mask)
        side, so_far = sides[rows], np.broadcast_to(path.eta, len(eta))[rows]
        reached = np.minimum(side * eta[rows], 0.0) + side * so_far
        path = path.plus(max(((FAR - reached) / (side * move.eta[rows])).max(), 0.0), move)
    return path
