"""fe(): an intercept for each level of one or more factors, maximised out."""

import numpy as np

from panelglm._design import Floats, Grouping, Mask
from panelglm._errors import DataError, ModelError, UninformativeError
from panelglm._families import DISTRIBUTIONS, UNBOUNDED
from panelglm._kernels import CONVERGED, EXPECTED, GRADIENT, INVALID, core
from panelglm._models.basis import Residualiser
from panelglm._models.conditional import INTERCEPT_EFFECT, check_varies_within
from panelglm._models.groups import arrange
from panelglm._models.limits import SUSPECT_ITERATIONS, find_limit
from panelglm._models.model import Model
from panelglm._models.projection import Projection
from panelglm._models.solve import Collinear, Solution
from panelglm._models.starts import inside_range, near_link

MOST_DUMMIES = 40  # up to here, the smaller factors are quicker as columns than as equations
# Stands for an infinite intercept. Levels found later get smaller ones, so sums have a sign.
PERFECT = 1e90


class Absorbed(Model):
    kind = "absorbed"
    modes: Floats = np.empty(0)  # the largest factor's intercepts, from the last evaluation
    joint_effects: Floats | None = None  # those of all the factors
    at_solution: tuple[Floats, Floats | None] | None = None

    def prepare(self) -> None:
        family, outcome = self.family, self.outcome
        self.factors = sorted(map(arrange, self.design.absorbed), key=lambda g: -g.grouping.count)
        self.weights = outcome.weights
        self.limits = [np.zeros(groups.grouping.count) for groups in self.factors]
        totals = self._set_aside_perfect_levels()
        first = self.factors[0]
        weight = first.weight(self.weights)
        self.live: Mask = weight > 0
        if not self.live.any():
            names = " and ".join(repr(g.name) for g in self.design.absorbed)
            raise UninformativeError(
                f"No level of {names} is informative: their intercepts predict {outcome.name!r} "
                "perfectly. Use a pooled model, or other groups."
            )
        for groups, limits in zip(self.factors, self.limits, strict=True):
            self.uninformative[groups.grouping.name] = int(np.count_nonzero(limits))
        means = inside_range(family, totals / np.where(self.live, weight, 1.0), outcome.mean)
        self.modes = np.array(near_link(family.link, means))
        if self.design.main.offset is not None:
            sums, least, _ = first.summarise(self.design.main.offset)
            self.modes -= sums / first.sizes if family.link in UNBOUNDED else least
        others = sum(groups.grouping.count - 1 for groups in self.factors[1:])
        simple = not (
            self.screened or self.options.bias_correction or any(map(np.any, self.limits[1:]))
        )
        self.dummies = others if simple and others <= MOST_DUMMIES else 0

    def _set_aside_perfect_levels(self) -> Floats:
        """Give weight zero to the rows of levels whose intercept is infinite.

        Removing one factor's can leave another's constant. Returns the first factor's totals.
        """
        family, y = self.family, self.outcome.y
        falls = family.link in UNBOUNDED and family.variance in ("mu", "mu(1-mu)")
        size, changed, totals = PERFECT, True, np.empty(0)
        while changed:
            changed = False
            for k, (groups, limits) in enumerate(zip(self.factors, self.limits, strict=True)):
                sums, low, high = groups.summarise(y, self.weights)
                totals = sums if k == 0 else totals
                sign = (low == 1) * float(family.link in DISTRIBUTIONS) - (high == 0) * float(falls)
                self._check_inside_range(groups.grouping, low, high)
                if sign.any():
                    limits += sign * size
                    size = max(size / 4, 1e30)
                    kept = (sign == 0).astype(float).take(groups.grouping.codes)
                    self.weights = kept if self.weights is None else kept * self.weights
                    changed = len(self.factors) > 1
        return totals

    def _check_inside_range(self, grouping: Grouping, low: Floats, high: Floats) -> None:
        family = self.family
        if family.link in DISTRIBUTIONS or family.variance not in ("mu", "mu(1-mu)"):
            return
        edge = ((low == 1) & family.binary) | ((high == 0) & (family.link != "log"))
        if edge.any():
            k = int(np.argmax(edge))
            raise DataError(
                f"{self.outcome.name!r} is always {high[k]:g} where {grouping.name} is "
                f"{grouping.labels[k]}, which the {family.link} link reaches only on the edge of "
                'its range; use the default link, or family="poisson" for risk ratios.'
            )

    def projection(self) -> Projection:
        return Projection([groups.grouping for groups in self.factors])

    def informative_weights(self) -> Floats | None:
        return self.weights

    def residualiser(self) -> Residualiser | None:
        weights = np.ones(self.design.rows) if self.weights is None else self.weights
        return lambda x: self.projection().residuals(x, weights)

    def objective(self) -> core.Objective:
        """In the layout's parameters alone."""
        if len(self.factors) == 1:
            return self._grouped()
        return self._joint()

    def _grouped(self) -> core.Objective:
        """The largest factor is maximised out; the dummies of any others follow the slopes."""
        slopes = self.layout.size - self.family.shaped
        dummies = tuple(
            (0, -2 - k, level)
            for k, groups in enumerate(self.factors[1:])
            for level in range(1, groups.grouping.count)
        )
        entries = self.layout.entries[:slopes] + dummies + self.layout.entries[slopes:]
        keys = tuple(groups.grouping.codes.astype(float) for groups in self.factors[1:])
        source = self.source(
            weights=self.weights, entries=entries, effects=INTERCEPT_EFFECT, keys=keys
        )
        first = self.factors[0]
        bundles = first.bundles(source, first.by_size(self.live), len(entries), True)
        return self.assemble(lambda: core.GroupedSum(bundles, self.modes))

    def _joint(self) -> core.Objective:
        rows = core.PooledSum(self.source(weights=self.weights))
        projection = self.projection()
        finder = projection.mode_finder(self.family, self.outcome.y, self.weights)
        if self.joint_effects is None:
            self.joint_effects = np.zeros(projection.effects.size)
            self.joint_effects[: len(self.modes)] = self.modes
        size = self.layout.size
        last, drift = np.zeros(size), np.zeros((projection.effects.size, size))

        def evaluate(theta: Floats, order: int) -> tuple[float, Floats, Floats]:
            nonlocal last, drift
            assert self.joint_effects is not None
            eta = rows.predictors(theta)
            start = self.joint_effects + drift @ (theta - last)
            mode = finder.find(eta, projection.ones, start, 1e-15)
            if mode is None:
                return np.nan, theta, np.eye(size)
            self.joint_effects, last = mode.u + mode.step, theta
            d1, d2 = mode.d1, mode.d2
            finder.add_move(d1, d2, projection.ones, mode.step)
            if order == GRADIENT:
                return mode.value, *rows.products(d1)
            if order == EXPECTED and not self.family.canonical:
                y = self.outcome.y
                d2 = core.family_derivatives(self.family.kernel, y, self.weights, eta, order)[2]
                finder.factor(projection.ones, d2[0])
            gradient, information = rows.products(d1, d2)
            cross = projection.effects.collect_entries(projection.ones, rows, d2)
            drift = finder.system.solve(cross)
            profiled = information - cross.T @ drift
            absorbed = np.abs(profiled.diagonal()) < 1e-8 * information.diagonal()
            if order == EXPECTED and absorbed[: self.to_screen].any():
                raise Collinear
            return mode.value, gradient, profiled

        return core.Callback(evaluate, size)

    def solve(self) -> tuple[core.Objective, Solution]:
        found = self._solve()
        self.at_solution = self.modes.copy(), self.joint_effects
        return found

    def _solve(self) -> tuple[core.Objective, Solution]:
        solution = self._solve_with_dummies() if self.dummies else None
        if solution is not None:
            self.absorbed_count = self.factors[0].grouping.count + self.dummies
            return core.Callback(
                lambda *at: self._joint().evaluate(*at), self.layout.size
            ), solution
        objective = self.objective()
        solution = self._maximise(objective, self.to_screen, self.large and len(self.factors) == 1)
        check_varies_within(self, solution)
        self.absorbed_count = (
            self.factors[0].grouping.count if len(self.factors) == 1 else self.projection().rank()
        )
        if self.options.bias_correction and solution.status == CONVERGED:
            theta = solution.theta + solution.inverse @ self._bias(solution.theta)
            separated = find_limit(self, objective, solution) is not None
            value, _, information = objective.evaluate(theta, EXPECTED)
            if separated or not np.isfinite(value):
                raise ModelError(
                    "bias_correction needs finite slopes, but some columns predict the outcome "
                    "perfectly, or nearly; fit without it to see which."
                )
            solution = solution._replace(
                theta=theta, value=value, information=information, inverse=core.invert(information)
            )
        return objective, solution

    def _maximise(self, objective: core.Objective, screen: int, subsample: bool) -> Solution:
        start = np.zeros(objective.size)
        if self.family.linear:
            return self.least_squares(objective, start, screen)
        solution = self.maximise(objective, start, screen=screen, subsample=subsample)
        if solution.status == INVALID:
            return solution
        return self.with_expected_information(objective, solution)

    def _solve_with_dummies(self) -> Solution | None:
        """None if the dummies are aliased or separated, which the joint equations deal with."""
        modes, slopes = self.modes.copy(), self.layout.size - self.family.shaped
        try:
            solution = self._maximise(self._grouped(), slopes + self.dummies, self.large)
            check_varies_within(self, solution)
        except Collinear:
            solution = None
        if (
            solution is None
            or solution.status != CONVERGED
            or solution.iterations >= SUSPECT_ITERATIONS
        ):
            self.modes = modes
            return None
        own = np.r_[:slopes, slopes + self.dummies : len(solution.theta)]
        theta, inverse = solution.theta[own], solution.inverse[np.ix_(own, own)]
        others = np.split(
            solution.theta[slopes : slopes + self.dummies],
            np.cumsum([groups.grouping.count - 1 for groups in self.factors[1:-1]], dtype=np.intp),
        )
        first = self.modes - self._at_first_rows(theta)
        self.joint_effects = np.concatenate([first, *(np.r_[0.0, levels] for levels in others)])
        return solution._replace(theta=theta, inverse=inverse, information=core.invert(inverse))

    def _at_first_rows(self, theta: Floats) -> Floats:
        """The kernel measures columns from there, and not from their centres."""
        basis, rows = self.layout.bases[0], self.factors[0].first_rows()
        total = np.zeros(len(rows))
        for column, centre, slope in zip(
            basis.columns, basis.centre, basis.scale * theta[: basis.size], strict=True
        ):
            total += (column[rows] - centre) * slope
        return total

    def _centred_effects(self, theta: Floats) -> list[Floats]:
        """The intercepts that go with the basis's centred columns."""
        if self.at_solution is not None:  # later searches may have left them far away
            self.modes[:], self.joint_effects = self.at_solution
        self.objective().evaluate(theta, GRADIENT)
        if len(self.factors) == 1:
            effects = [self.modes - self._at_first_rows(theta)]
        else:
            assert self.joint_effects is not None
            ends = np.cumsum([groups.grouping.count for groups in self.factors])
            effects = np.split(self.joint_effects.copy(), ends[:-1])
        return [
            np.where(limits, limits, own) for own, limits in zip(effects, self.limits, strict=True)
        ]

    def effects(self, theta: Floats) -> dict[str, Floats]:
        """As with dummies, the first level of each factor but the formula's first is zero."""
        names = [groups.grouping.name for groups in self.factors]
        effects = dict(zip(names, self._centred_effects(theta), strict=True))
        slopes = (self.layout.transform @ theta)[: len(self.design.main.columns)]
        at_first_row = sum(s * c[0] for s, c in zip(slopes, self.design.main.columns, strict=True))
        offset = 0.0 if self.design.main.offset is None else self.design.main.offset[0]
        shift = super().row_predictors(theta)[0, 0] - offset - at_first_row
        first, *others = (grouping.name for grouping in self.design.absorbed)
        for name in others:
            level = effects[name][np.argmax(np.abs(effects[name]) < 1e20)]
            effects[name], shift = effects[name] - level, shift + level
        effects[first] = effects[first] + shift
        return {name: effects[name][:, None] for name in (first, *others)}

    def row_predictors(self, theta: Floats) -> Floats:
        eta = super().row_predictors(theta)
        for groups, own in zip(self.factors, self._centred_effects(theta), strict=True):
            eta[0] += np.where(np.abs(own) < 1e20, own, 0.0)[groups.grouping.codes]
        return eta

    def _row_terms(self, theta: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """eta, its derivatives, the expected weights, and the columns less their projection."""
        eta = self.row_predictors(theta)
        _, d1, d2, _ = core.family_derivatives(
            self.family.kernel, self.outcome.y, self.weights, eta, EXPECTED
        )
        basis = self.layout.bases[0]
        x = basis.standardised() if basis.columns else np.empty((0, self.design.rows))
        return eta[0], d1, -d2[0], self.projection().residuals(x, -d2[0])

    def scores(self, theta: Floats) -> tuple[Floats, Grouping | None]:
        _, d1, _, x = self._row_terms(theta)
        return np.vstack([x * d1[0], d1[1:]]).T, None

    def _bias(self, theta: Floats) -> Floats:
        """Minus the score's bias to first order (Fernandez-Val 2009; with Weidner 2016)."""
        eta, _, weights, x = self._row_terms(theta)
        _, slope, bend = core.inverse_link(self.family.kernel[1], eta)
        skew = weights * bend / np.where(slope > 0, slope, 1.0)
        share = np.zeros(self.design.rows)
        for groups in self.factors:
            totals = groups.summarise(weights)[0]
            share += 1 / np.where(totals > 0, totals, np.inf)[groups.grouping.codes]
        return 0.5 * x @ (skew * share)

    @property
    def method(self) -> str:
        corrected = ", with analytic bias correction" if self.options.bias_correction else ""
        return f"{super().method}, intercepts absorbed{corrected}"
