"""Random effects of several grouping factors, nested or crossed, by the Laplace approximation.

With K = I - L'Z' d2 Z L at the joint mode u, the value is h(u) - log det(K) / 2. Its gradient
needs the inverse of K only where K has entries, and one more solve for how the mode moves.
"""

from dataclasses import replace

import numpy as np

from panelglm._design import Floats, Grouping
from panelglm._errors import ModelError
from panelglm._kernels import GRADIENT, core
from panelglm._models.joint import JointMode
from panelglm._models.mixed import Mixed
from panelglm._models.solve import TIGHT, Solution
from panelglm._models.system import Cholesky, banded, effect_indices

MANY_LEVELS = 1500  # from here, a dense block is slow enough to be worth avoiding


class Crossed(Mixed):
    def prepare(self) -> None:
        super().prepare()
        if self.options.quadrature not in ("auto", 1) and not self.family.linear:
            raise ModelError(
                "Quadrature integrates one grouping factor; nested and crossed effects use the "
                'Laplace approximation. Use quadrature="auto" or 1.'
            )
        terms = self.design.random
        # Finest first, which for nested factors is an order without fill.
        self.order = sorted(range(len(terms)), key=lambda k: -terms[k].group.count)
        groups = [terms[k].group for k in self.order]
        self.numbers = [
            banded(group, groups[0]) if k and group.count > MANY_LEVELS else np.arange(group.count)
            for k, group in enumerate(groups)
        ]
        self.modes = np.zeros(sum(t.group.count * len(t.matrix.labels) for t in terms))

    def search(self, start: Floats) -> tuple[core.Objective, Solution]:
        objective = self.objective()
        # With many rows, a last step of a thousandth of a standard error changes nothing else.
        tolerance = 100 * TIGHT if self.large else TIGHT
        return objective, self.maximise(objective, start, subsample=False, tolerance=tolerance)

    def objective(self) -> core.Objective:
        laplace = _Laplace(self)
        rough = self.extra + self.family.shaped
        objective: core.Objective = core.Callback(
            laplace.evaluate, laplace.size + self.extra, rough
        )
        objective.sd_count, mapping = self.extra, self.mapping()
        return objective if mapping is None else core.Mapped(objective, mapping)

    def effects(self, theta: Floats) -> dict[str, Floats]:
        self.objective().evaluate(theta, GRADIENT)
        effects, first = {}, 0
        for k, numbers in zip(self.order, self.numbers, strict=True):
            root = self.covariances[k].root(theta[self.layout.size :])
            end = first + self.design.random[k].group.count * len(root)
            effects[k], first = self.modes[first:end].reshape(-1, len(root))[numbers] @ root.T, end
        return {covariance.group: effects[k] for k, covariance in enumerate(self.covariances)}

    def scores(self, theta: Floats) -> tuple[Floats, Grouping | None]:
        """By the coarsest factor, if the others are nested in it."""
        top = self.design.random[self.order[-1]].group
        for term in self.design.random:
            parent = np.zeros(term.group.count, np.intp)
            parent[term.group.codes] = top.codes
            if (parent[term.group.codes] != top.codes).any():
                raise ModelError(
                    f"{term.group.name!r} is crossed with {top.name!r}, so the model has no "
                    "independent units for a robust covariance; leave out vcov= and cluster=."
                )
        laplace, mapping = _Laplace(self), self.mapping()
        point = theta if mapping is None else mapping @ theta
        found = laplace.derivatives(point)
        assert found is not None
        _, slopes, _, cells = found
        rows = np.vstack([laplace.entry_columns() * slopes[laplace.entry_slots], cells])
        scores = np.array([np.bincount(top.codes, row, top.count) for row in rows], float).T
        return scores if mapping is None else scores @ mapping, top


class _Laplace:
    def __init__(self, model: Crossed) -> None:
        self.model, self.rows = model, core.PooledSum(model.source())
        self.size = self.rows.size
        self.entry_slots = [slot for slot, _, _ in model.layout.entries]
        groupings = [
            replace(group := model.design.random[k].group, codes=numbers[group.codes])
            for k, numbers in zip(model.order, model.numbers, strict=True)
        ]
        widths = [model.effect_bases[k].size for k in model.order]
        self.effects, firsts = effect_indices(groupings, widths)
        names = " and ".join(repr(grouping.name) for grouping in groupings)
        self.system = Cholesky(self.effects, core.SparseFactor(self.effects, firsts[1]), names)
        self.finder = JointMode(
            model.family, model.kernel_y, model.outcome.weights, self.effects, self.system, True
        )
        # For each cell (a, b) of L: its parameter, column a (None for ones), and b's row in z.
        self.cells: list[tuple[int, Floats | None, int]] = []
        depth = 0
        for k in model.order:
            basis, covariance = model.effect_bases[k], model.covariances[k]
            columns = [None] * basis.intercept + list(basis.standardised() if basis.columns else ())
            for j, (a, b) in enumerate(covariance.cells, covariance.first):
                self.cells.append((j, columns[a], depth + b))
            depth += basis.size
        self.cells.sort(key=lambda cell: cell[0])
        self.z, self.spread = np.empty((2, depth, model.design.rows))
        self.eta = np.empty((model.family.slots, model.design.rows))

    def entry_columns(self) -> Floats:
        origin = self.rows.predictors(np.zeros(self.size))
        units = zip(np.eye(self.size), self.entry_slots, strict=True)
        columns = [self.rows.predictors(unit)[slot] - origin[slot] for unit, slot in units]
        return np.reshape(columns, (self.size, self.model.design.rows))

    def derivatives(self, theta: Floats) -> tuple[float, Floats, Floats, list[Floats]] | None:
        """The value; then by row, the total derivatives in the slots, d2, and those in L."""
        model, z, effects = self.model, self.z, self.effects
        z.fill(0.0)
        for j, column, b in self.cells:
            z[b] += theta[self.size + j] if column is None else theta[self.size + j] * column
        eta = self.rows.predictors(theta[: self.size], self.eta)
        mode = self.finder.find(eta, z, model.modes, 1e-22)
        if mode is None:
            return None
        model.modes = mode.u + mode.step
        # The arrays of the mode and of eta are free by now, and are written over.
        spread, slopes, work = self.spread, mode.d3, eta[0]
        self.system.inverse_times(z, spread)
        slopes *= np.einsum("ai,ai->i", spread, z, out=work)
        slopes *= 0.5
        v = mode.step + self.system.solve(effects.collect(z, slopes[0]))
        slopes += mode.d1
        self.finder.add_move(slopes, mode.d2, z, v)
        effects.sensitivities(spread, mode.d2[0], mode.u, slopes[0], v, mode.d1[0])
        cells = [spread[b] if column is None else spread[b] * column for _, column, b in self.cells]
        return mode.value - 0.5 * np.log(self.system.pivots).sum(), slopes, mode.d2, cells

    def evaluate(self, theta: Floats, order: int) -> tuple[float, Floats, Floats]:
        information = np.eye(len(theta))
        found = self.derivatives(theta)
        if found is None:
            return np.nan, theta, information
        value, slopes, d2, cells = found
        gradient, own = self.rows.products(slopes, None if order == GRADIENT else d2)
        if order != GRADIENT:
            cross = self.effects.collect_entries(self.z, self.rows, d2)
            information[: self.size, : self.size] = own - cross.T @ self.system.solve(cross)
        return value, np.concatenate([gradient, [cell.sum() for cell in cells]]), information
