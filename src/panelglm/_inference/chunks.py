"""The rows that an average takes at a time, and their sums by group."""

import operator
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from panelglm._design import Design, Floats, Ints, Mask
from panelglm._dummies import Contrast, Dummy, by_cells
from panelglm._formula.derivatives import Rate
from panelglm._inference.absorbed_slopes import AbsorbedSlopes
from panelglm._inference.delta import Slope
from panelglm._inference.quantities import Quantities
from panelglm._results import estimability
from panelglm._results.estimability import Doubt
from panelglm._results.paths import drifts

if TYPE_CHECKING:
    from panelglm._inference.averages import Averager

AT_ONCE = 2**19  # numbers in a chunk's design and slopes; or 16 a row, about what the fit held


class Chunk:
    """Some rows, and their share in each group's average."""

    def __init__(self, averager: "Averager", rows: Ints | slice) -> None:
        population, self.averager, self.rows = averager.population, averager, rows
        codes, weights = population.groups.codes, population.weights
        self.codes, self.count = None if codes is None else codes[rows], len(averager.totals)
        self.observed = averager.scenarios.frame(population.inputs, rows, population.size)
        weights = np.ones(self.observed.rows) if weights is None else weights[rows]
        self.shares = weights / averager.totals[0 if self.codes is None else self.codes]
        self.widest: tuple[list[Floats], Floats] = [], np.empty(0)

    @cached_property
    def absorbed(self) -> AbsorbedSlopes:
        return AbsorbedSlopes(self.averager.fitted, self.averager.scenarios.design, self.rows)

    def moves(self, found: Quantities, k: int) -> Floats:
        """A view of an average's: with the fitted rows' intercepts, and then with their slopes."""
        assert found.moves is not None
        return found.moves[k].reshape(1 + self.averager.slopes, -1)

    def regrouped(self, shares: Floats, codes: Ints | None = None, count: int = 1) -> "Chunk":
        other = copy(self)
        other.shares, other.codes, other.count = shares, codes, count
        return other

    def total(self, values: Floats) -> Floats:
        """Of values by rows, along the last axis; that becomes the groups."""
        if self.codes is None:
            return (values @ self.shares)[..., None]
        flat = (values * self.shares).reshape(-1, values.shape[-1])
        sums = [np.bincount(self.codes, row, self.count) for row in flat]
        return np.reshape(sums, (*values.shape[:-1], self.count))

    def _weighted(self, columns: list[Floats]) -> Floats:
        """The widest are kept, since most averages have the same design."""
        kept, weighted = self.widest
        if len(columns) != len(kept) or not all(map(operator.is_, columns, kept)):
            weighted = np.empty((len(columns), len(self.shares)))
            for column, row in zip(columns, weighted, strict=True):
                np.multiply(column, self.shares, row)
            self.widest = (columns, weighted) if len(columns) >= len(kept) else self.widest
        return weighted

    def add_slopes(self, gradient: Floats, slopes: list[Slope]) -> None:
        for values, columns, positions, _ in slopes:
            dense = {}
            for column, j in zip(columns, positions, strict=True):
                if isinstance(column, np.ndarray | Contrast):
                    dense[j] = np.asarray(column)
                elif not isinstance(column, Dummy):
                    gradient[..., j] += self.total(values) * column
            if self.codes is not None:
                for j, column in dense.items():
                    gradient[..., j] += self.total(values * column)
            elif dense and len(values) == 1:
                weighted = values[0] * self.shares
                gradient[0, 0, list(dense)] += [weighted @ column for column in dense.values()]
            elif dense:
                gradient[:, 0, list(dense)] += values @ self._weighted(list(dense.values())).T
            for (codes, size, numbers), places in by_cells(columns):
                cells = codes if self.codes is None else self.codes * size + codes
                targets = np.asarray(positions)[places[places >= 0]]
                for level, own in enumerate(
                    values * self.shares * (1.0 if numbers is None else numbers)
                ):
                    sums = np.bincount(cells, own, self.count * size).reshape(-1, size)
                    gradient[level][:, targets] += sums[:, places >= 0]

    def flag(self, doubts: Ints, rows: Mask | np.bool_, doubt: Doubt) -> None:
        if rows.any():
            doubts[0 if self.codes is None else self.codes[rows]] |= doubt

    @cached_property
    def design(self) -> Design:
        return self.averager.scenarios.build(self.observed)

    @cached_property
    def departure(self) -> Rate:
        """As the rows were fitted."""
        own = self.averager
        if not own.population.fitted_rows:
            return own.typical_departure
        if own.fitted.effects.own_intercept:
            return 0.0
        return estimability.departures(own.fitted, self.design, own.link)

    @cached_property
    def drifts(self) -> Floats:
        """As the rows were fitted."""
        own = self.averager
        assert own.paths is not None
        return drifts(own.fitted.family, own.fitted.parameters, self.design, own.paths)
