"""Random effects of several grouping factors, nested or crossed, by the Laplace approximation.

With K = I - L'Z' d2 Z L at the joint mode u, the value is h(u) - log det(K) / 2. Its gradient
needs the inverse of K only where K has entries, and one more solve for how the mode moves.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from panelglm._design import Design, Floats, Grouping
from panelglm._effects.joint import JointMode
from panelglm._effects.mixed import Mixed, MixedLikelihood
from panelglm._effects.system import Cholesky, banded, effect_indices
from panelglm._errors import ModelError
from panelglm._estimation.effects import Found
from panelglm._estimation.layout import Layout
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._estimation.model import Model
from panelglm._estimation.solve import TIGHT
from panelglm._families.base import Family
from panelglm._kernels import GRADIENT, core
from panelglm._options import Options
from panelglm._parameters import Parameters
from panelglm._rows import Rows

MANY_LEVELS = 1500  # from here, a dense block is slow enough to be worth avoiding


class Laplace(Mixed):
    def check_design(self, family: Family, design: Design, options: Options) -> None:
        super().check_design(family, design, options)
        if options.quadrature not in ("auto", 1) and not family.linear:
            raise ModelError(
                "Quadrature integrates one grouping factor; nested and crossed effects use the "
                'Laplace approximation. Use quadrature="auto" or 1.'
            )

    def check_sampled(self, model: Model) -> None:
        raise ModelError(
            "Nested and crossed effects are not integrated exactly, and a Laplace approximation is "
            "not the posterior; keep one grouping factor (the others can be factor() terms), or "
            "use fit()."
        )

    def likelihood(self, family: Family, design: Design) -> type[Likelihood]:
        return JointLikelihood

    def climb(self, model: Model, start: Floats) -> Found:
        # With many rows, a last step of a thousandth of a standard error changes nothing else.
        objective, tolerance = model.objective(), 100 * TIGHT if model.settings.large else TIGHT
        solution = model.maximise(objective, start, subsample=False, tolerance=tolerance)
        return Found(model, objective, solution)

    def approximation(
        self, family: Family, options: Options, parameters: Parameters
    ) -> bool | None:
        return None if family.linear else True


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

    def objective(self, settings: Settings) -> core.Objective:
        laplace, variances = _JointLaplace(self), self.layout.variance_count
        objective = core.Callback(laplace.evaluate, laplace.size + variances)
        return self.mapped(objective, variances + self.family.shaped)

    def effects(self, params: Floats) -> dict[str, Floats]:
        self.objective(Settings()).evaluate(params, GRADIENT)
        effects, first, covariances = {}, 0, self.layout.parameters.covariances
        for k, numbers in zip(self.order, self.numbers, strict=True):
            root = covariances[k].root(params[self.layout.fixed :])
            end = first + len(numbers) * len(root)
            effects[k], first = self.modes[first:end].reshape(-1, len(root))[numbers] @ root.T, end
        return {covariance.group: effects[k] for k, covariance in enumerate(covariances)}

    def scores(self, params: Floats, settings: Settings) -> tuple[Floats, Grouping | None]:
        """By the coarsest factor, if the others are nested in it."""
        top, mapping = self.rows.design.random[self.order[-1]].group, self.layout.mapping
        for group in self.rows.design.groupings:
            if group.straddling(top) is not None:
                raise ModelError(
                    f"{group.name!r} is crossed with {top.name!r}, so the model has no "
                    "independent units for a robust covariance; leave out vcov= and cluster=."
                )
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
        groupings = [
            replace(group := design.random[k].group, codes=numbers[group.codes])
            for k, numbers in zip(owner.order, owner.numbers, strict=True)
        ]
        widths = [len(design.random[k].matrix.labels) for k in owner.order]
        self.effects, firsts = effect_indices(groupings, widths)
        names = " and ".join(repr(grouping.name) for grouping in groupings)
        self.system = Cholesky(self.effects, core.SparseFactor(self.effects, firsts[1]), names)
        self.finder = JointMode(
            owner.family, owner.y, owner.weights, self.effects, self.system, True
        )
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

    def derivatives(self, params: Floats) -> tuple[float, Floats, Floats, list[Floats]] | None:
        """The value; then by row, the total derivatives in the predictors, d2, and those in L."""
        owner, z, effects = self.owner, self.z, self.effects
        z.fill(0.0)
        for j, column, b in self.cells:
            z[b] += params[self.size + j] if column is None else params[self.size + j] * column
        eta = self.rows.predictors(params[: self.size], self.eta)
        mode = self.finder.find(eta, z, owner.modes, 1e-22)
        if mode is None:
            return None
        owner.modes = mode.u + mode.step
        value, weights = mode.value - 0.5 * np.log(self.system.pivots).sum(), self.row_weights
        if weights is not None:
            value = weights @ owner.family.derivatives(owner.y, owner.weights, eta)[0]
            value -= 0.5 * self.effect_weights @ (mode.u**2 + np.log(self.system.pivots))
        # The arrays of the mode and of eta are free by now, and are written over.
        spread, slopes, work = self.spread, mode.d3, eta[0]
        self.system.inverse_times(z, spread)
        slopes *= np.einsum("ai,ai->i", spread, z, out=work)
        slopes *= 0.5
        v = mode.step + self.system.solve(effects.collect(z, slopes[0]))
        slopes += mode.d1
        self.finder.add_move(slopes, mode.d2, z, v)
        effects.sensitivities(spread, mode.d2[0], mode.u, slopes[0], v, mode.d1[0])
        if weights is not None:
            for by_row in (slopes, mode.d2, spread):
                by_row *= weights
        cells = [spread[b] if column is None else spread[b] * column for _, column, b in self.cells]
        return value, slopes, mode.d2, cells

    def evaluate(self, params: Floats, order: int) -> tuple[float, Floats, Floats]:
        information = np.eye(len(params))
        found = self.derivatives(params)
        if found is None:
            return np.nan, params, information
        value, slopes, d2, cells = found
        gradient, own = self.rows.products(slopes, None if order == GRADIENT else d2)
        if order != GRADIENT:
            cross = self.effects.collect_entries(self.z, self.rows, d2)
            moves = self.system.solve(cross / self.effect_weights[:, None])
            information[: self.size, : self.size] = own - cross.T @ moves
        return value, np.concatenate([gradient, [cell.sum() for cell in cells]]), information
