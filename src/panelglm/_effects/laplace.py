"""Random effects of several grouping factors, nested or crossed, by the Laplace approximation.

With K = I - L'Z' d2 Z L at the joint mode u, the value is h(u) - log det(K) / 2. Its gradient
needs the inverse of K only where K has entries, and one more solve for how the mode moves.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from panelglm._design import MAIN, Floats, Grouping
from panelglm._effects.independent import independent_units
from panelglm._effects.joint import JointMode
from panelglm._effects.mixed import MixedLikelihood
from panelglm._effects.system import MANY_LEVELS, Cholesky, banded, effect_indices
from panelglm._estimation.layout import Layout
from panelglm._estimation.likelihood import Settings
from panelglm._families.base import Family
from panelglm._kernels import GRADIENT, OBSERVED, core
from panelglm._rows import Rows

# Rows for each effect, from which a factor's share of the determinant has too little curvature in
# the coefficients to be worth its differences.
LONG_LEVELS = 100
EXACT_MODE, ROUGH_MODE = 1e-22, 1e-7  # the decrement that a search leaves, beside the value
RIDGE = 1e-6  # on information that only guides: rounding must not lead far along a flat direction


class JointLikelihood(MixedLikelihood):
    def __init__(self, rows: Rows, family: Family, layout: Layout, threads: int | None) -> None:
        super().__init__(rows, family, layout, threads)
        terms = rows.design.random
        # Finest first, which for nested factors is an order without fill.
        self.order = sorted(range(len(terms)), key=lambda k: -terms[k].group.count)
        self.modes = np.zeros(sum(t.group.count * len(t.matrix.labels) for t in terms))

    @cached_property
    def numbers(self) -> list[np.ndarray]:
        """Of each factor's levels, in the equations."""
        groups = [self.rows.design.random[k].group for k in self.order]
        return [
            banded(group, groups[0]) if k and group.count > MANY_LEVELS else np.arange(group.count)
            for k, group in enumerate(groups)
        ]

    @cached_property
    def bundles(self) -> dict[int | None, Any]:
        """What the kernels have made of the rows, by the term that has nodes."""
        return {}

    def has_long_levels(self, besides: int) -> bool:
        """In all the random terms but one."""
        term = self.rows.design.random[besides]
        others = len(self.modes) - term.group.count * len(term.matrix.labels)
        return others * LONG_LEVELS <= len(self.y)

    @property
    def has_curvature(self) -> bool:
        """Whether `determinant_curvature` applies."""
        finest = self.rows.design.random[self.order[0]]
        plain = self.family.predictor_count == len(finest.matrix.labels) == 1
        return plain and self.rows.group_weights is None and self.has_long_levels(self.order[0])

    def equations(self) -> tuple[core.EffectIndex, Cholesky]:
        if None not in self.bundles:
            terms = [self.rows.design.random[k] for k in self.order]
            groupings = [
                replace(term.group, codes=numbers[term.group.codes])
                for term, numbers in zip(terms, self.numbers, strict=True)
            ]
            effects, firsts = effect_indices(groupings, [len(term.matrix.labels) for term in terms])
            names = " and ".join(repr(grouping.name) for grouping in groupings)
            self.bundles[None] = (
                effects,
                Cholesky(effects, core.SparseFactor(effects, firsts[1]), names),
            )
        return self.bundles[None]

    def objective(self, settings: Settings) -> core.Objective:
        """With `has_curvature`, one that is not `settled` only serves to come near the maximum."""
        laplace, variances = _JointLaplace(self), self.layout.variance_count
        evaluate: Any = laplace.evaluate
        if settings.large and self.has_curvature:
            evaluate = laplace.evaluate_curved if settings.settled else laplace.evaluate_roughly
        objective = core.Callback(evaluate, laplace.size + variances)
        return self.mapped(objective, variances + self.family.shaped)

    def effects(self, params: Floats) -> dict[str, Floats]:
        _JointLaplace(self).derivatives(self.layout.for_kernel(params))
        effects, first, covariances = {}, 0, self.layout.parameters.covariances
        for k, numbers in zip(self.order, self.numbers, strict=True):
            root = covariances[k].root(params[self.layout.fixed :])
            end = first + len(numbers) * len(root)
            effects[k], first = self.modes[first:end].reshape(-1, len(root))[numbers] @ root.T, end
        return {covariance.group: effects[k] for k, covariance in enumerate(covariances)}

    def scores(self, params: Floats, settings: Settings) -> tuple[Floats, Grouping | None]:
        top, mapping = independent_units(self.rows.design), self.layout.mapping
        laplace = _JointLaplace(self)
        found = laplace.derivatives(self.layout.for_kernel(params))
        assert found is not None
        _, slopes, _, cells = found
        rows = np.vstack([laplace.entry_columns() * slopes[laplace.entry_predictors], cells])
        scores = np.array([np.bincount(top.codes, row, top.count) for row in rows], float).T
        return scores if mapping is None else scores @ mapping, top


class _JointLaplace:
    def __init__(self, owner: JointLikelihood) -> None:
        self.owner, self.rows = owner, core.PooledSum(owner.source())
        self.size, design, layout = self.rows.size, owner.rows.design, owner.layout
        self.entry_predictors = [predictor for predictor, _, _ in layout.entries]
        self.effects, self.system = owner.equations()
        self.finder = JointMode(owner.family, owner.y, owner.weights, self.effects, self.system)
        # For each cell (a, b) of L: its parameter, column a (None for ones), and b's row in z.
        self.cells: list[tuple[int, Floats | None, int]] = []
        depth = 0
        for k in owner.order:
            basis, covariance = layout.effect_bases[k], layout.parameters.covariances[k]
            slopes = design.random[k].matrix.columns
            columns = [None] * basis.intercept + list(basis.standardised(slopes) if slopes else ())
            for j, (a, b) in enumerate(covariance.cells, covariance.first):
                self.cells.append((j, columns[a], depth + b))
            depth += len(columns)
        self.cells.sort(key=lambda cell: cell[0])
        self.differenced = np.full(1, np.inf)
        self.z, self.spread = np.empty((2, depth, design.rows))
        self.eta = np.empty((owner.family.predictor_count, design.rows))
        # Sampling weights multiply all that belongs to an outermost group: its rows and effects.
        self.row_weights, self.effect_weights = owner.rows.group_weights, np.ones(1)
        if self.row_weights is not None:
            ones = np.ones_like(self.z)
            totals = (self.effects.collect(ones, own) for own in (self.row_weights, ones[0]))
            self.effect_weights = np.divide(*totals)

    def entry_columns(self) -> Floats:
        origin = self.rows.predictors(np.zeros(self.size))
        units = zip(np.eye(self.size), self.entry_predictors, strict=True)
        columns = [self.rows.predictors(unit)[k] - origin[k] for unit, k in units]
        return np.reshape(columns, (self.size, self.z.shape[1]))

    def derivatives(
        self, params: Floats, tolerance: float = EXACT_MODE
    ) -> tuple[float, Floats, Floats, list[Floats]] | None:
        """The value; then by row, the total derivatives in the predictors, d2, and those in L."""
        owner, z, effects = self.owner, self.z, self.effects
        z.fill(0.0)
        for j, column, b in self.cells:
            z[b] += params[self.size + j] if column is None else params[self.size + j] * column
        eta = self.rows.predictors(params[: self.size], self.eta)
        mode = self.finder.find(eta, z, owner.modes, tolerance)
        if mode is None:
            return None
        owner.modes = mode.u + mode.step
        value, weights = mode.value - 0.5 * np.log(self.system.pivots).sum(), self.row_weights
        if weights is not None:
            value = weights @ owner.family.derivatives(owner.y, owner.weights, eta)[0]
            value -= 0.5 * self.effect_weights @ (mode.u**2 + np.log(self.system.pivots))
        # The arrays of the mode and of eta are free by now, and are written over.
        spread, slopes, work = self.spread, mode.d3, eta[0]
        self.system.pattern.apply_inverse(self.system.invert(), z, spread)
        slopes *= np.einsum("ai,ai->i", spread, z, out=work)
        slopes *= 0.5
        pull = effects.collect(z, slopes[0])  # the determinant's gradient in u
        self.move = v = mode.step + self.system.solve(pull)
        value += float((self.effect_weights * pull) @ mode.step)
        slopes += mode.d1
        self.finder.add_move(slopes, mode.d2, z, v)
        effects.sensitivities(spread, mode.d2[0], mode.u, slopes[0], v, mode.d1[0])
        if weights is not None:
            for by_row in (slopes, mode.d2, spread):
                by_row *= weights
        cells = [spread[b] if column is None else spread[b] * column for _, column, b in self.cells]
        return value, slopes, mode.d2, cells

    def determinant_curvature(self, params: Floats, follows: Floats) -> Floats:
        """The Hessian of -log det(K) / 2 in the coefficients, just after `derivatives`.

        `follows` is how the mode moves with them. The square of K's change is taken over the finest
        factor alone, which leaves out a share of the order of the other effects over the rows.
        """
        owner, z, effects, n = self.owner, self.z, self.effects, self.z.shape[1]
        leverages, shift = self.eta[0].copy(), np.zeros(n)
        eta = self.rows.predictors(params[: self.size], self.eta)
        effects.expand(z, owner.modes, eta[0], eta[0])
        effects.expand(z, self.move, shift, shift)
        table = owner.family.kernel, owner.y, owner.weights
        above, below = (
            core.family_derivatives(*table, eta + step, OBSERVED, True)[3][0]
            for step in (1e-4, -1e-4)
        )
        d3, d4 = (above + below) / 2, (above - below) / 2e-4
        basis, finest = owner.layout.bases[MAIN], owner.rows.design.random[owner.order[0]].group
        x, squares = np.empty((self.size, n)), z[0] ** 2 * d3
        x[: basis.intercept] = 1.0
        for column, given, *scaling in zip(
            x[basis.intercept :], owner.columns, *basis[:2], strict=True
        ):
            np.subtract(given, scaling[0], column)  # in place: fresh pages cost more than the sums
            column *= scaling[1]
        changes = np.empty((self.size, finest.count))
        for column, move, change in zip(x, np.ascontiguousarray(follows.T), changes, strict=True):
            effects.expand(z, move, column, column)
            change[:] = np.bincount(finest.codes, column * squares)
        changes /= self.system.pivots[: finest.count]
        weights = leverages * d4 / 2 + shift * d3
        runs = (slice(first, first + 2048) for first in range(0, n, 2048))
        return (
            sum((x[:, run] * weights[run]) @ x[:, run].T for run in runs) + changes @ changes.T / 2
        )

    def evaluate_roughly(self, params: Floats, order: int) -> tuple[float, Floats, Floats]:
        """Only the solver's differences, which follow an information, need exact modes."""
        if order != GRADIENT:
            self.differenced = params
        exact = np.abs(params - self.differenced).max() < 1e-4
        return self.evaluate(params, order, EXACT_MODE if exact else ROUGH_MODE)

    def evaluate_curved(self, params: Floats, order: int) -> tuple[float, Floats, Floats]:
        return self.evaluate(params, order, curved=True)

    def evaluate(
        self, params: Floats, order: int, tolerance: float = EXACT_MODE, curved: bool = False
    ) -> tuple[float, Floats, Floats]:
        information = np.eye(len(params))
        found = self.derivatives(params, tolerance)
        if found is None:
            return np.nan, params, information
        value, slopes, d2, cells = found
        gradient, own = self.rows.products(slopes, None if order == GRADIENT else d2)
        if order != GRADIENT:
            cross = self.effects.collect_entries(self.z, self.rows, d2)
            moves = self.system.solve(cross / self.effect_weights[:, None])
            information[: self.size, : self.size] = own - cross.T @ moves
            if curved and self.size:
                information[: self.size, : self.size] -= self.determinant_curvature(params, moves)
            information += RIDGE * np.eye(len(params))
        return value, np.concatenate([gradient, [cell.sum() for cell in cells]]), information
