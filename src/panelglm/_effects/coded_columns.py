"""Large factors beside fe(), as a sparse matrix, and what is left of them given the effects.

What is left is dense, so it is never formed. Everything here is on the sorted rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from panelglm._design import Floats, Ints, copied
from panelglm._effects.projection import Projection
from panelglm._effects.uncertainty import equations_under, orthonormal_effects, sparse_dummies
from panelglm._estimation.coded import CodedColumns
from panelglm._estimation.score_sums import LongScores, by_code
from panelglm._kernels import core

FAINT, LOST = 1e-3, 1e-8  # shares of a column's square; below the second it is screened


class SparseColumns:
    """Z = [X D]: the model's columns, and then the dummies of every factor but the groups."""

    def __init__(self, projection: Projection, table: CodedColumns) -> None:
        from scipy.sparse import csr_array

        rows, order = projection.design.rows, projection.groups.order
        terms: list[tuple[Ints, int, Any]] = [
            (f.codes, f.levels, z) for f in projection.factors for z in (1.0, *f.columns)
        ]
        places, values = table.entries_by_row(np.ones((1, rows)), np.zeros(rows), len(terms))
        if order is not None:
            places, values = places[order], values[order]
        self.projection, self.size = projection, table.size
        self.own, height = places.shape[1] - len(terms), table.size
        for k, (codes, levels, z) in enumerate(terms, self.own):
            places[:, k], values[:, k], height = codes + height, z, height + levels
        index: Any = np.int64 if places.size >> 31 else np.int32  # so that SciPy copies nothing
        starts = np.arange(0, places.size + 1, places.shape[1], dtype=index)
        self.places, self.values = places, values
        self.matrix = csr_array((values.ravel(), places.ravel(), starts), (rows, height))

    def times(self, slopes: Floats) -> Floats:
        """X b."""
        return self.matrix @ np.pad(slopes, (0, self.matrix.shape[1] - len(slopes)))

    def sums(self, values: Floats) -> Floats:
        """X' v."""
        return (self.matrix.T @ values)[: self.size]


class ColumnsLeft:
    """(I - P)(X - D U), with P the projection on the groups' effects under these weights."""

    def __init__(self, columns: SparseColumns, weights: Floats) -> None:
        projection, size = columns.projection, columns.size
        self.columns, self.weights, self.groups = columns, weights, projection.first
        none = tuple(np.empty((len(self.groups.slopes), 0)))
        self.bases = np.array(
            orthonormal_effects(projection, weights, np.empty(0, np.intp), none)[0]
        )
        entries, shape = (
            (columns.places, columns.values, columns.own),
            (size, columns.matrix.shape[1]),
        )
        table = core.products_within(
            *entries, weights, self.bases, projection.groups.starts, *shape
        )
        self.products, right = table[:size], table[size:]
        self.squares = np.zeros(size)  # before anything is taken from them
        for places, values in zip(columns.places.T[: columns.own], columns.values.T, strict=False):
            self.squares += np.bincount(places, np.abs(weights) * values * values, size)
        self.unknowns = right  # U
        if len(right):
            solved = equations_under(projection, weights).reduced.solved
            self.unknowns = solved(np.ascontiguousarray(right.T), 1e-22 * self.squares, 1e-18).T
            before, self.products = (
                self.products.diagonal(),
                self.products - right.T @ self.unknowns,
            )
            # Where little is left, an error in U would show. From the rows, only its square does.
            share = self.products.diagonal() / np.where(before > 0, before, np.inf)
            for j in np.flatnonzero((share > LOST) & (share < FAINT)):
                column = self.times(1.0 * (np.arange(size) == j))
                self.products[j] = self.products[:, j] = self.sums(weights * column)
        self.products = (self.products + self.products.T) / 2

    def _by_groups(self, values: Floats) -> Floats:
        """Q Q' v, for the groups' orthonormal effects."""
        codes, count = self.groups.codes, self.groups.levels
        return np.sum([q * np.bincount(codes, q * values, count)[codes] for q in self.bases], 0)

    def times(self, slopes: Floats) -> Floats:
        moved = self.columns.matrix @ np.append(slopes, -self.unknowns @ slopes)
        return moved - self._by_groups(self.weights * moved)

    def sums(self, values: Floats) -> Floats:
        own = self.columns.matrix.T @ (values - self.weights * self._by_groups(values))
        return own[: self.columns.size] - own[self.columns.size :] @ self.unknowns

    def _solved(self, values: Iterable[Floats]) -> Floats:
        """For each, the other factors' part of (D'WD)^-1 D' v, with D all the effects' columns."""
        sums, squares = [], []
        for own in values:
            left = own - self.weights * self._by_groups(own)
            sums.append((self.columns.matrix.T @ left)[self.columns.size :].copy())
            squares.append(own @ own)
        if not (right := np.array(sums)).size:
            return right
        goals = 1e-22 * np.array(squares) / np.abs(self.weights).mean()
        reduced = equations_under(self.columns.projection, self.weights).reduced
        return reduced.solved(right, goals, 1e-18)

    def spread(self, values: Floats) -> Floats:
        """D (D'WD)^-1 D' v."""
        moved = self.columns.matrix @ np.append(np.zeros(self.columns.size), self._solved([values]))
        return moved + self._by_groups(values - self.weights * moved)

    def refined(self, excess: Callable[[Floats], Floats]) -> "ColumnsLeft":
        """Less the `spread` of each column's `excess`, which has no sum in any group.

        That is orthogonal to the columns, so their products change only to second order.
        """
        other, columns = copied(self), map(self.times, np.eye(self.columns.size))
        other.unknowns = self.unknowns + self._solved(map(excess, columns)).T
        return other

    def written_out(self, whole: Any) -> Floats:
        """X - D U, from some rows of Z or sums of them."""
        size = self.columns.size
        return np.asarray(whole[:, :size].toarray() - whole[:, size:] @ self.unknowns)

    def _effects(self, values: Floats) -> Any:
        """Rows by the groups' orthonormal effects, times these values."""
        return sparse_dummies(
            [(self.groups.codes, self.groups.levels, q * values) for q in self.bases]
        )

    @cached_property
    def loadings(self) -> Any:
        """Of Z on the groups' orthonormal effects."""
        return self._effects(self.weights).T.tocsr() @ self.columns.matrix

    def scores(self, slopes: Floats, shapes: Floats, by_group: bool) -> "CodedScores":
        """From the rows' slopes in their predictor, and their scores for any shape."""
        from scipy.sparse import csr_array

        rows, starts = len(slopes), self.columns.projection.groups.starts
        if by_group:  # whose own effects have no score
            sums = csr_array((slopes, np.arange(rows), starts), (len(starts) - 1, rows))
            shapes = np.add.reduceat(shapes, starts[:-1])
            return CodedScores(self, sums @ self.columns.matrix, None, shapes)
        each = csr_array((slopes, np.arange(rows), np.arange(rows + 1)), (rows, rows))
        order = self.columns.projection.restored(np.arange(rows))
        whole, effects = (each @ self.columns.matrix)[order], self._effects(slopes)[order]
        return CodedScores(self, whole, effects, shapes[order])


class CodesLeft:
    """The same, on the design's rows."""

    def __init__(self, columns: SparseColumns, weights: Floats) -> None:
        self.order = columns.projection
        self.left = ColumnsLeft(columns, self.order.in_order(weights))

    @property
    def products(self) -> Floats:
        return self.left.products

    def times(self, slopes: Floats) -> Floats:
        return self.order.restored(self.left.times(slopes))

    def sums(self, values: Floats) -> Floats:
        return self.left.sums(self.order.in_order(values))

    def refined(self, excess: Callable[[Floats], Floats]) -> "CodesLeft":
        other, order = copied(self), self.order
        other.left = self.left.refined(lambda x: order.in_order(excess(order.restored(x))))
        return other

    def scores(self, slopes: Floats) -> "CodedScores":
        return self.left.scores(self.order.in_order(slopes), np.empty((len(slopes), 0)), False)

    @cached_property
    def _places(self) -> Ints:
        return self.order.restored(np.arange(self.order.design.rows))

    def in_rows(self, rows: Ints) -> Floats:
        """Columns by these rows, but for a constant in each group."""
        return self.left.written_out(self.left.columns.matrix[self._places[rows]]).T


@dataclass(frozen=True)
class CodedScores(LongScores):
    left: ColumnsLeft
    whole: Any  # units by Z
    effects: Any  # units by the groups' effects, unless that is zero
    shapes: Floats

    def summed(self, codes: Ints, count: int) -> "CodedScores":
        whole, shapes = by_code(self.whole, codes, count), np.zeros((count, self.shapes.shape[1]))
        effects = None if self.effects is None else by_code(self.effects, codes, count)
        np.add.at(shapes, codes, self.shapes)
        return replace(self, whole=whole, effects=effects, shapes=shapes)

    def less(self, amounts: Floats, contrasts: Floats) -> "CodedScores":
        """Less the product of these, where each contrast has few coefficients."""
        from scipy.sparse import csr_array

        padded = np.pad(contrasts, ((0, 0), (0, self.whole.shape[1] - contrasts.shape[1])))
        return replace(self, whole=self.whole - csr_array(amounts) @ csr_array(padded))

    def __getitem__(self, units: Ints | slice) -> Floats:
        own = self.whole[units]
        if self.effects is not None:
            own = own - self.effects[units] @ self.left.loadings
        return np.hstack([self.left.written_out(own), self.shapes[units]])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.shapes), self.left.columns.size + self.shapes.shape[1]

    def squares(self) -> float:
        return float(self.whole.data @ self.whole.data)
