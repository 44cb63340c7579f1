"""Projection onto the dummies of absorbed factors."""

from collections.abc import Sequence

import numpy as np

from panelglm._design import Floats, Grouping
from panelglm._effects.joint import SINGULAR_RIDGE, JointMode
from panelglm._effects.system import Cholesky, ConjugateGradients, effect_indices, links
from panelglm._families.base import Family
from panelglm._kernels import core

MOST_FACTORED = 1200  # a larger dense block costs more than iterating does


class Projection:
    """The factors must come largest first."""

    def __init__(self, groupings: Sequence[Grouping]) -> None:
        self.groupings = groupings
        self.effects, self.firsts = effect_indices(groupings, [1] * len(groupings))
        self.ones = np.ones((len(groupings), self.effects.rows))
        pattern = core.SparseFactor(self.effects, self.firsts[1])
        self.system: Cholesky | ConjugateGradients
        if self.effects.size - pattern.split <= MOST_FACTORED:
            self.system = Cholesky(self.effects, pattern, "")
        else:
            self.system = ConjugateGradients(groupings, self.firsts)

    def mode_finder(self, family: Family, y: Floats, weights: Floats | None) -> JointMode:
        return JointMode(family, y, weights, self.effects, self.system, False)

    def residuals(self, x: Floats, weights: Floats) -> Floats:
        """Of columns by rows, after weighted least squares on the dummies."""
        self.system.factor(self.ones, -weights, 1e-200, SINGULAR_RIDGE)
        x = x.copy()
        for _ in range(2 if len(x) else 0):  # the second pass removes what the ridge leaves
            sums = np.column_stack([self.effects.collect(self.ones, row * weights) for row in x])
            for row, effects in zip(x, self.system.solve(sums).T, strict=True):
                self.effects.expand(self.ones, -effects, row, row)
        return x

    def rank(self) -> int:
        """How many intercepts are identified. Past two large factors, an upper bound."""
        if isinstance(self.system, Cholesky) and len(self.groupings) > 2:
            self.system.factor(self.ones, -self.ones[0], 0.0, 1e-13)
            return int((self.system.pivots > 1e-6 * self.system.unfactored).sum())
        lost = (
            max(_components(earlier, later) for earlier in self.groupings[: k + 1])
            for k, later in enumerate(self.groupings[1:])
        )
        return self.effects.size - sum(lost)


def _components(a: Grouping, b: Grouping) -> int:
    from scipy.sparse import csgraph

    return int(csgraph.connected_components(links(a, b), directed=False)[0])
