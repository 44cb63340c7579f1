"""The likelihood under fe() where large factors among the regressors stay codes.

The joint search would need their columns in every pass. So it finds only the effects, and the
solver that pooled fits use finds the coefficients, from sparse products.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Mask
from panelglm._dummies import are_coded, repay_codes_beside_effects
from panelglm._effects.absorbed_likelihood import AbsorbedLikelihood
from panelglm._effects.ascent import COLLINEAR, JointAscent
from panelglm._effects.coded_columns import ColumnsLeft, SparseColumns
from panelglm._effects.projection import Problem
from panelglm._effects.rescaled import Rescaled, is_rescaled
from panelglm._effects.separated import Move
from panelglm._estimation.basis import standard_basis
from panelglm._estimation.coded import CodedColumns
from panelglm._estimation.layout import Layout
from panelglm._estimation.likelihood import Settings, Squares
from panelglm._families.base import Family
from panelglm._kernels import CONVERGED, EXPECTED, GRADIENT, OBSERVED, core
from panelglm._rows import ByFit, Rows


def keeps_codes(rows: Rows, layout: Layout) -> bool:
    """Each fit of a batch may have too few rows to repay the codes that the whole data has."""
    if rows.starts is not None or not rows.design.has_codes:
        return False
    columns = layout.bases[MAIN].columns(rows.design.main.columns)
    return repay_codes_beside_effects(len(rows.y), int(are_coded(columns).sum()))


def absorbed_likelihood(
    rows: Rows, family: Family, layout: Layout, threads: int | None
) -> AbsorbedLikelihood:
    kinds = (
        (Rescaled, RescaledCodes) if is_rescaled(family) else (AbsorbedLikelihood, CodedIntercepts)
    )
    return kinds[keeps_codes(rows, layout)](rows, family, layout, threads)


class Profile(NamedTuple):
    """At some params, with the effects maximised out. On the sorted rows."""

    params: Floats
    eta: Floats
    value: float


class CodedIntercepts(AbsorbedLikelihood):
    joint = False
    profile: Profile | None = None  # the last
    best: tuple[Profile, ColumnsLeft] | None = None  # the highest, from which searches start
    left: ColumnsLeft | None = None  # under the last weights

    @property
    def table(self) -> CodedColumns:
        basis = self.layout.bases[MAIN]
        entries = tuple((0, j, -1) for j in range(len(self.columns)))
        return CodedColumns(self.columns, basis.centre, basis.scale, entries)

    @cached_property
    def sparse(self) -> SparseColumns:
        return SparseColumns(self.projection, self.table)

    @property
    def _effects_alone(self) -> Problem:
        return self._problem([], standard_basis((np.zeros(0), np.zeros(0)), False))

    def fixed(self, params: Floats) -> Floats:
        eta = self.projection.restored(self.sparse.times(params[: len(self.columns)]))
        return eta if self.offsets[0] is None else eta + self.offsets[0]

    def column_sums(self, values: Floats) -> Floats:
        return self.sparse.sums(self.projection.in_order(values))

    def _predictors_to_try(self, params: Floats) -> Iterator[Floats | None]:
        """With the effects moved to first order, unless that is too far; and then from nothing."""
        if self.best is not None:
            known, left = self.best
            move = left.times((params - known.params)[: len(self.columns)])
            felt = np.abs(left.weights) > 1e-6 * self._unit
            if not self.family.link.unbounded or np.abs(move).max(initial=0, where=felt) < 10:
                yield known.eta + move
        yield self.start(self.fixed(params))

    def _profile(self, params: Floats) -> Profile:
        known, count = self.profile, len(self.columns)
        if known is not None and np.array_equal(known.params, params):
            return known
        for eta in self._predictors_to_try(params):
            weights = self.projection.in_order(self.weights)
            ascent = JointAscent(self._effects_alone, self._unit, params[count:], eta, weights)
            if (found := ascent.climb(True)).status != CONVERGED:
                continue
            eta = found.point.eta
            if found.path and found.weights is not None:  # the first finds what effects separate
                self.weights, eta = self.projection.restored(found.weights), eta - found.path.eta
                self.path = found.path._replace(params=0 * params)
            self.profile = Profile(params.copy(), eta, found.value)
            return self.profile
        return Profile(params, np.zeros(len(self.y)), np.nan)

    def _derivatives(self, at: Profile, order: int) -> tuple[Floats, Floats]:
        """The slopes and curvatures; expected ones where the others are not concave.

        A family without expected ones may so leave some rows a negative curvature.
        """
        y, weights = map(self.projection.in_order, (self.y, self.weights))
        second = map(self.projection.in_order, self.offsets[1:])
        eta = np.array([at.eta, *second, *self._shapes(at.params)])
        _, d1, d2 = self.family.derivatives(y, weights, eta, order)
        if order != EXPECTED and d2[0].max() > 0:
            return self._derivatives(at, EXPECTED)
        if len(self.offsets) > 1:  # a second column of the response has no params
            d1, d2 = d1[[0, -1]], d2[[0, -len(d1), -1]]
        return d1, -d2

    def _shapes(self, params: Floats) -> list[Floats]:
        return [np.full(len(self.y), own) for own in params[len(self.columns) :]]

    def _left(self, weights: Floats) -> ColumnsLeft:
        if (left := self.left) is None or not np.array_equal(left.weights, weights):
            left = self.left = ColumnsLeft(self.sparse, weights)
        return left

    def _coupling(self, curvatures: Floats) -> Floats:
        """How far the effects move each row, as the shape falls."""
        return self._left(curvatures[0]).spread(curvatures[1])

    def _evaluate(self, params: Floats, order: int) -> tuple[float, Floats, Floats]:
        at, count, information = self._profile(params), len(self.columns), np.eye(len(params))
        if np.isnan(at.value):
            return np.nan, params, information
        slopes, curvatures = self._derivatives(at, EXPECTED if order == EXPECTED else OBSERVED)
        left = self.left if order == GRADIENT and self.left else self._left(curvatures[0])
        if order != GRADIENT and (self.best is None or at.value >= self.best[0].value):
            self.best = at, left
        gradient = np.append(left.sums(slopes[0]), slopes[1:].sum(axis=1))
        information[:count, :count] = left.products
        if self.layout.aliased is None and not params.any():
            # Cancellation hides whether the effects leave anything of these, so have them screened.
            faint = np.flatnonzero(left.products.diagonal() < COLLINEAR * left.squares)
            information[faint] = information[:, faint] = 0.0
        if self.family.shaped and order != GRADIENT:
            taken = self._coupling(curvatures)
            information[-1, :-1] = information[:-1, -1] = left.sums(curvatures[1])
            information[-1, -1] = curvatures[2].sum() - curvatures[1] @ taken
        return at.value, gradient, information

    def objective(self, settings: Settings) -> core.Objective:
        return core.Callback(self._evaluate, self.layout.size)

    def _sorted_predictor(self, params: Floats) -> Floats:
        eta = self._profile(params).eta
        return eta if self.path is None else eta + self.path.eta

    def _point(self, params: Floats) -> Move:
        eta = self._sorted_predictor(params)
        by_effects = eta - self.projection.in_order(self.fixed(params))
        return Move(params, self.projection.regress([by_effects], None)[1][0], eta)

    def predictors(self, params: Floats) -> Floats:
        eta = self.projection.restored(self._sorted_predictor(params))
        return np.array([eta, *self.offsets[1:], *self._shapes(params)])

    def pearson(self, params: Floats) -> ByFit:
        slopes, curvatures = self._derivatives(self._profile(params), EXPECTED)
        return float(slopes[0] @ (slopes[0] / np.where(curvatures[0] > 0, curvatures[0], np.inf)))

    def squares_within(self, coefficients: Floats, weights: Floats | None) -> Squares:
        own = np.ones(len(self.y)) if weights is None else self.projection.in_order(weights)
        left = self._left(own)
        if not coefficients.any():
            return 0.0, coefficients, left.products, left.squares
        moved = self.projection.regress([self.sparse.times(coefficients)], own)[0][0]
        return -0.5 * (own * moved) @ moved, -left.sums(own * moved), left.products, left.squares

    def _scores(self, params: Floats, by_group: bool, lone: Mask | None = None) -> Any:
        slopes, curvatures = self._derivatives(self._profile(params), EXPECTED)
        shapes = (
            slopes[1:] - slopes[0] * self._coupling(curvatures)
            if self.family.shaped
            else slopes[1:]
        )
        if lone is not None:
            shapes[:, self.projection.in_order(1.0 * lone) > 0] = 0.0
        return self._left(curvatures[0]).scores(slopes[0], shapes.T, by_group)

    def scores(self, params: Floats, settings: Settings) -> tuple[Any, Grouping | None]:
        return self._scores(params, False, self._lone_rows(settings)), None

    def _scores_by_group(self, params: Floats, settings: Settings) -> tuple[Any, Grouping | None]:
        return self._scores(params, True), self.groups.grouping


class RescaledCodes(Rescaled, CodedIntercepts):
    pass
