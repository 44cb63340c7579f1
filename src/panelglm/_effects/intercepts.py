"""The likelihood with an intercept for each level of one or more factors, maximised out."""

from typing import Self

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Mask, copied
from panelglm._effects.groups import INTERCEPT_EFFECT, Groups, arrange
from panelglm._effects.projection import Projection
from panelglm._errors import DataError
from panelglm._estimation.layout import Layout
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._estimation.solve import Collinear
from panelglm._families.base import Family
from panelglm._kernels import EXPECTED, GRADIENT, core
from panelglm._rows import ByFit, Rows

# Stands for an infinite intercept. Levels found later get smaller ones, so that sums have a sign.
PERFECT = 1e90


def is_perfect(intercepts: Floats) -> Mask:
    return np.abs(intercepts) > 1e-70 * PERFECT


class AbsorbedLikelihood(Likelihood):
    def __init__(self, rows: Rows, family: Family, layout: Layout, threads: int | None) -> None:
        super().__init__(rows, family, layout, threads)
        factors = [arrange(grouping, rows.starts) for grouping in rows.design.absorbed]
        self.factors = sorted(factors, key=lambda groups: -groups.grouping.count)
        self.infinite = [np.zeros(groups.grouping.count) for groups in self.factors]
        first, totals = self.factors[0], self._set_aside_perfect_levels()
        weight = first.weight(self.weights)
        self.live: Mask = weight > 0
        overall = first.total(totals * self.live) / (first.total(weight) + 1e-300)
        if first.firsts is not None:
            overall = overall.repeat(np.diff(first.firsts))
        means = family.inside_range(totals / np.where(self.live, weight, 1.0), overall)
        self.modes = np.array(family.link.near(means))  # the largest factor's intercepts
        self.joint: Floats | None = None  # those of all the factors
        if rows.design.main.offset is not None:
            sums, least, _ = first.summarise(rows.design.main.offset)
            self.modes -= sums / first.sizes if family.link.unbounded else least

    def fork(self) -> Self:
        other = copied(self)
        other.modes = self.modes.copy()
        return other

    def _set_aside_perfect_levels(self) -> Floats:
        """Give weight zero to the rows of levels whose intercept is infinite.

        Removing one factor's can leave another's constant. Returns the first factor's totals.
        """
        size, changed, totals = PERFECT, True, np.empty(0)
        while changed:
            changed = False
            for k, (groups, infinite) in enumerate(zip(self.factors, self.infinite, strict=True)):
                sums, low, high = groups.summarise(self.y, self.weights)
                totals, sign = (
                    sums if k == 0 else totals,
                    self.family.infinite_intercepts(low, high),
                )
                if sign.any():
                    if not self.family.link.distribution:
                        self._check_inside_range(groups.grouping, np.isnan(sign), high)
                    infinite += sign * size
                    size = max(size / 4, 1e-60 * PERFECT)
                    kept = (sign == 0).astype(float).take(groups.grouping.codes)
                    self.weights = kept if self.weights is None else kept * self.weights
                    changed = len(self.factors) > 1
        return totals

    def _check_inside_range(self, grouping: Grouping, edge: Mask, values: Floats) -> None:
        if edge.any():
            k, response = int(np.argmax(edge)), self.rows.design.response
            assert response is not None
            raise DataError(
                f"{response.name!r} is always {values[k]:g} where {grouping.name} is "
                f"{grouping.labels[k]}, which the {self.family.link.name} link reaches only on the "
                'edge of its range; use the default link, or family="poisson" for risk ratios.'
            )

    def informative_groups(self) -> ByFit:
        return self.factors[0].total(self.live)

    def uninformative(self) -> np.ndarray:
        counts = self._by_name([np.count_nonzero(own) for own in self.infinite])
        return np.array(list(counts.values()))

    def _by_name(self, values: list) -> dict:
        """From the order of `factors` to the formula's."""
        named = {
            groups.grouping.name: own for groups, own in zip(self.factors, values, strict=True)
        }
        return {grouping.name: named[grouping.name] for grouping in self.rows.design.absorbed}

    def projection(self) -> Projection:
        return Projection([groups.grouping for groups in self.factors])

    def informative_weights(self) -> Floats | None:
        return self.weights

    def within(self, x: Floats) -> Floats:
        weights = np.ones(len(self.y)) if self.weights is None else self.weights
        return self.projection().residuals(x, weights)

    def objective(self, settings: Settings) -> core.Objective:
        return self.with_dummies() if len(self.factors) == 1 else self._joint()

    def with_dummies(self) -> core.Objective:
        """The largest factor is maximised out; the dummies of any others follow the slopes."""
        slopes, (first, *others) = self.layout.coefficients, self.factors
        dummies = tuple(
            (0, -2 - k, level)
            for k, groups in enumerate(others)
            for level in range(1, groups.grouping.count)
        )
        entries = self.layout.entries[:slopes] + dummies + self.layout.entries[slopes:]
        keys = tuple(groups.grouping.codes.astype(float) for groups in others)
        source = self.source(None, entries, INTERCEPT_EFFECT, keys)
        bundles = first.bundles(source, first.by_size(self.live), len(entries), True)
        return self.assemble(lambda: core.GroupedSum(bundles, self.modes))

    def keep_dummies(self, params: Floats, dummies: Floats) -> None:
        """As the start of later searches for the joint effects."""
        ends = np.cumsum(
            [groups.grouping.count - 1 for groups in self.factors[1:-1]], dtype=np.intp
        )
        others = (np.r_[0.0, levels] for levels in np.split(dummies, ends))
        self.joint = np.concatenate([self.modes - self._at_first_rows(params), *others])

    def _joint(self) -> core.Objective:
        rows, projection, size = core.PooledSum(self.source()), self.projection(), self.layout.size
        finder = projection.mode_finder(self.family, self.y, self.weights)
        if self.joint is None:
            self.joint = np.r_[self.modes, np.zeros(projection.effects.size - len(self.modes))]
        last, drift = np.zeros(size), np.zeros((projection.effects.size, size))
        unscreened = self.layout.coefficients if self.layout.aliased is None else 0

        def evaluate(params: Floats, order: int) -> tuple[float, Floats, Floats]:
            nonlocal last, drift
            assert self.joint is not None
            eta = rows.predictors(params)
            mode = finder.find(eta, projection.ones, self.joint + drift @ (params - last), 1e-15)
            if mode is None:
                return np.nan, params, np.eye(size)
            self.joint, last = mode.u + mode.step, params
            d1, d2 = mode.d1, mode.d2
            finder.add_move(d1, d2, projection.ones, mode.step)
            if order == GRADIENT:
                return mode.value, *rows.products(d1)
            if order == EXPECTED and self.family.expected_errors:
                d2 = self.family.derivatives(self.y, self.weights, eta, order)[2]
                finder.factor(projection.ones, d2[0])
            gradient, information = rows.products(d1, d2)
            cross = projection.effects.collect_entries(projection.ones, rows, d2)
            drift = finder.system.solve(cross)
            profiled = information - cross.T @ drift
            absorbed = np.abs(profiled.diagonal()) < 1e-8 * information.diagonal()
            if order == EXPECTED and absorbed[:unscreened].any():
                raise Collinear
            return mode.value, gradient, profiled

        return core.Callback(evaluate, size)

    def _at_first_rows(self, params: Floats) -> Floats:
        """The kernel measures columns from there, and not from their centres."""
        basis, rows = self.layout.bases[MAIN], self.factors[0].first_rows()
        total, slopes = np.zeros(len(rows)), basis.scale * params[: len(self.columns)]
        for column, centre, slope in zip(self.columns, basis.centre, slopes, strict=True):
            total += (column[rows] - centre) * slope
        return total

    def _centred_effects(self, params: Floats) -> list[Floats]:
        """The intercepts that go with the basis's centred columns."""
        own = self.fork()
        own.objective(Settings()).evaluate(params, GRADIENT)
        if own.joint is None:
            effects = [own.modes - self._at_first_rows(params)]
        else:
            effects = np.split(own.joint, np.cumsum([len(e) for e in self.infinite[:-1]]))
        return [np.where(signs, signs, e) for e, signs in zip(effects, self.infinite, strict=True)]

    def effects(self, params: Floats) -> dict[str, Floats]:
        """As with dummies, the first level of each factor but the formula's first is zero."""
        effects, main = self._by_name(self._centred_effects(params)), self.rows.design.main
        slopes = self.layout.values(params)[: len(main.columns)]
        at_first_row = sum(s * c[0] for s, c in zip(slopes, main.columns, strict=True))
        offset = 0.0 if main.offset is None else main.offset[0]
        shift = super().predictors(params)[0, 0] - offset - at_first_row
        first, *others = effects
        for name in others:
            level = effects[name][np.argmin(is_perfect(effects[name]))]
            effects[name], shift = effects[name] - level, shift + level
        effects[first] = effects[first] + shift
        return {name: own[:, None] for name, own in effects.items()}

    def predictors(self, params: Floats) -> Floats:
        eta = super().predictors(params)
        for groups, own in zip(self.factors, self._centred_effects(params), strict=True):
            eta[0] += np.where(is_perfect(own), 0.0, own)[groups.grouping.codes]
        return eta

    def _row_terms(self, params: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """eta, the derivatives, the working weights, and each param's column less its projection.

        A shape's column is how it moves eta's score, in units of eta.
        """
        eta = self.predictors(params)
        _, d1, d2 = self.family.derivatives(self.y, self.weights, eta, EXPECTED)
        x = np.empty((0, len(self.y)))
        if self.columns:
            x = self.layout.bases[MAIN].standardised(self.rows.design.main.columns)
        shape = d2[1:2] / np.where(d2[0] == 0, 1.0, d2[0])
        left = self.projection().residuals(np.vstack([x, shape]), -d2[0])
        left[len(x) :] -= shape
        return eta[0], d1, -d2[0], left

    def scores(self, params: Floats, settings: Settings) -> tuple[Floats, Grouping | None]:
        _, d1, _, x = self._row_terms(params)
        scores = x * d1[0]
        scores[self.layout.coefficients :] += d1[1:]
        return scores.T, None

    def bias(self, params: Floats) -> Floats:
        """Minus the score's bias to first order (Fernandez-Val 2009; with Weidner 2016)."""
        eta, _, weights, x = self._row_terms(params)
        _, slope, curvature = self.family.link.inverse(eta)
        skew = weights * curvature / np.where(slope > 0, slope, 1.0)
        return 0.5 * x @ (skew * sum(_reciprocal_totals(own, weights) for own in self.factors))


def _reciprocal_totals(groups: Groups, weights: Floats) -> Floats:
    totals = groups.summarise(weights)[0]
    return 1 / np.where(totals > 0, totals, np.inf)[groups.grouping.codes]
