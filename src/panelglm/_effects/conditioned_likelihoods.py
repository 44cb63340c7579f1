"""The conditional likelihood of a logit under fe(), with one factor and with several."""

from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Mask, copied
from panelglm._effects.absorbed import Absorbed
from panelglm._effects.ascent import MOST_QUIET, JointAscent, limited_inverse
from panelglm._effects.coded_columns import CodesLeft, SparseColumns
from panelglm._effects.coded_intercepts import CodedIntercepts
from panelglm._effects.conditioned import (
    Left,
    RowMoments,
    Trials,
    WrittenLeft,
    as_strata,
    counted_trials,
    unit_of,
)
from panelglm._effects.movers import bias_of_levels
from panelglm._effects.projection import Projection
from panelglm._effects.score_bias import fitted_weights
from panelglm._effects.separated import by_pairs
from panelglm._effects.strata import ConditionalLikelihood
from panelglm._estimation.layout import Layout
from panelglm._estimation.likelihood import Likelihood, Settings, Squares
from panelglm._estimation.score_sums import lies_in_clusters
from panelglm._estimation.solve import Collinear
from panelglm._families.base import Family
from panelglm._kernels import CONVERGED, GRADIENT, core
from panelglm._rows import ByFit, Rows

MOST_STEPS = 200
LONGEST_QUICK = 200  # rows of a unit; the recursion takes their square
EXACT_ROWS = 20_000  # up to here the information is refined, as is cheap, from 4 digits to 8


class Conditioning(Likelihood):
    """What is not the conditional likelihood's own is asked of that with all the intercepts."""

    separated = False  # by regressors

    @cached_property
    def plain(self) -> Any:
        kind = Absorbed().likelihood(self.family, self.rows.design)
        return kind(self.rows, self.family, self.layout, self.threads)

    def fork(self) -> Self:
        other = copied(self)
        if "plain" in vars(self):
            other.plain = self.plain.fork()
        return other

    def at_limit(self, params: Floats, path: Floats) -> Self:
        other = self.fork()
        other.plain, other.separated = self.plain.at_limit(params, path), True
        return other

    def informative_rows(self) -> Mask | None:
        return self.plain.informative_rows()

    def idle_df(self) -> ByFit:
        """With the unit's intercepts, which are no parameters of this likelihood."""
        return self.plain.idle_df() + unit_of(self.rows.design).count

    def constant(self) -> ByFit:
        return 0.0

    def effects(self, params: Floats) -> dict[str, Floats]:
        return self.plain.effects(params)

    def predictors(self, params: Floats) -> Floats:
        return self.plain.predictors(params)

    def fixed(self, params: Floats) -> Floats:
        return self.plain.fixed(params)

    @property
    def projection(self) -> Projection:
        return self.plain.projection

    def within(self, x: Floats) -> Floats:
        return self.plain.within(x)

    def squares_within(self, coefficients: Floats, weights: Floats | None) -> Squares:
        return self.plain.squares_within(coefficients, weights)

    def uninformative(self) -> np.ndarray:
        return self.plain.uninformative()

    def rank(self) -> ByFit:
        return self.plain.rank()

    def identified_share(self, unit: Grouping) -> float:
        return self.plain.identified_share(unit)

    def informative_weights(self) -> Floats | None:
        return self.plain.informative_weights()

    @property
    def coded(self) -> bool:
        """Whether large factors stay codes."""
        return isinstance(self.plain, CodedIntercepts)

    @cached_property
    def sparse(self) -> SparseColumns:
        """Sorted by the unit, whose intercepts cancel, even if another factor has more effects."""
        design, unit = self.rows.design, unit_of(self.rows.design)
        if self.plain.groups.grouping is unit:
            return self.plain.sparse
        return SparseColumns(Projection(design, self.threads, first=unit), self.plain.table)

    def standardised(self) -> Floats:
        """The columns, unless they stay codes."""
        if not self.columns or self.coded:
            return np.empty((0, len(self.y)))
        return self.layout.bases[MAIN].standardised(self.rows.design.main.columns)

    def left(self, x: Floats, weights: Floats) -> Floats:
        """Columns by rows, less their weighted projections on all the intercepts."""
        return self.plain.projection.residuals(x, weights) if len(x) else x

    def columns_left(self, x: Floats, weights: Floats) -> Left:
        """From what is `left` of the `standardised` ones."""
        return CodesLeft(self.sparse, weights) if self.coded else WrittenLeft(x, weights)


class OneFactorLikelihood(Conditioning):
    def __init__(self, rows: Rows, family: Family, layout: Layout, threads: int | None) -> None:
        super().__init__(rows, family, layout, threads)
        self.given = ConditionalLikelihood(as_strata(rows)[0], family, layout, threads)

    def fork(self) -> Self:
        other = super().fork()
        other.given = self.given.fork()
        return other

    def objective(self, settings: Settings) -> core.Objective:
        return self.given.objective(settings)

    def informative_groups(self) -> ByFit:
        return self.given.informative_groups()

    @cached_property
    def _informative(self) -> Mask:
        kept = self.given.strata.informative[self.rows.design.absorbed[0].codes]
        return kept if self.rows.weights is None else kept & (self.rows.weights > 0)

    def informative_rows(self) -> Mask | None:
        return super().informative_rows() if self.separated else self._informative

    def idle_df(self) -> ByFit:
        if self.separated:  # else the strata know, and the plain likelihood need not be made
            return super().idle_df()
        rows = self.rows
        return (
            rows.observations(None)
            - rows.observations(self._informative)
            + self.informative_groups()
        )

    def scores_within(
        self, params: Floats, settings: Settings, clusters: set[str]
    ) -> tuple[Floats, Grouping | None]:
        design = self.rows.design
        if lies_in_clusters(design, design.absorbed[0], clusters):
            return self.given.scores(params, settings)[0], design.absorbed[0]
        return self.scores(params, settings)

    def scores(self, params: Floats, settings: Settings) -> tuple[Any, Grouping | None]:
        trials = Trials(self.family, self.rows._replace(starts=None), None)  # given the predictors
        at = trials.moments(Likelihood.predictors(self, params)[0])
        x = self.left(self.standardised(), at.weights)
        return self.columns_left(x, at.weights).scores(at.residuals), None


class Summit(NamedTuple):
    """The maximum over the other factors' intercepts."""

    params: Floats
    at: RowMoments
    columns: Left  # how the predictor moves with each param


class SeveralFactorsConditioned(Conditioning):
    """The other factors' intercepts are maximised out, by steps in each row's predictor."""

    summit: Summit | None = None
    flat: Floats | None = None  # the directions of any separation, in which a step is only rounding
    whole: Any = None  # `plain`, before the rows that such a separation predicts were taken out
    steps = 0  # in the last search; more than MOST_STEPS if it failed
    thin = 0.0  # the share of the last bias that was due to levels with few movers

    @cached_property
    def short(self) -> bool:
        """Whether the rows are single trials, sorted by short units, as the quick kernels need."""
        groups = self.plain.projection.groups
        by_unit = (
            groups.grouping is unit_of(self.rows.design) and groups.sizes.max() <= LONGEST_QUICK
        )
        return bool(by_unit) and counted_trials(self.rows)[0] is None

    def ascend(self, unit: float, screen: int) -> bool:
        """By the search that plain fits use. False if that finds no finite maximum."""
        plain, size = self.plain, self.layout.size
        order = plain.projection
        eta, weights = plain.start(self.offsets[0]), order.in_order(plain.informative_weights())
        ascent = JointAscent(plain.problem, unit, np.zeros(size), eta, weights)
        if (ascent.equations.thin or self.rows.design.slopes) and self._has_separated_pairs():
            return False  # which a whole search would only confirm
        ascent.equations.sweep.condition()
        columns, moments = ascent.keep_rows()
        try:
            found = ascent.climb(False, screen)
        except Collinear:
            return False
        # Without the units' intercepts, the predictors do not show which rows are far out.
        if found.status != CONVERGED or found.path is not None or found.iterations > MOST_QUIET:
            return False
        params, eta, self.steps = (
            found.point.params,
            order.restored(found.point.eta),
            found.iterations,
        )
        if len(eta) <= EXACT_ROWS:
            self.summit = self._climb(params, eta, True)
        else:
            at = RowMoments(eta, *order.restored(moments))
            self.summit = Summit(params, at, WrittenLeft(order.restored(columns), at.weights))
        return True

    def _has_separated_pairs(self) -> bool:
        order = self.plain.projection
        sides, live = order.in_order(2 * self.y - 1), order.in_order(fitted_weights(self)) > 0
        return by_pairs(order, sides, live, self.layout.size) is not None

    def start_from(self, params: Floats, shrink: float) -> None:
        """From the plain maximum, which knows the rows that are predicted perfectly."""
        vars(self).pop("trials", None)
        eta = self.plain.predictors(params)[0]
        offset = 0.0 if self.offsets[0] is None else self.offsets[0]
        params, eta = params * shrink, (eta - offset) * shrink + offset
        if (limit := self.plain.limit) is not None and limit.weights.any():
            self.whole, self.plain = self.plain, self.plain.without_separated()
            # Those rows stay as far out, or the effects could not be fitted again at the slopes.
            params += (1 - shrink) * limit.path.params
            eta += (1 - shrink) * self.projection.restored(limit.path.eta)
        self.summit = self._climb(params, eta, True)

    def with_separated(self) -> Self:
        """With the rows that the slopes separate, which bound an infinite one on one side."""
        if self.whole is None:
            return self
        other = self.fork()
        other.plain = self.whole.fork()
        vars(other).pop("trials", None)
        return other

    @cached_property
    def trials(self) -> Trials:
        weights, unit = self.plain.informative_weights(), unit_of(self.rows.design)
        # The kernels pass over whole units that never vary, but other rows must be taken out.
        whole = weights is self.plain.peeled and self.plain.infinite.keys() <= {unit.name}
        return Trials(self.family, self.rows, None if whole else weights > 0)

    def moments(self, eta: Floats) -> RowMoments:
        if not self.short:
            return self.trials.moments(eta)
        order = self.plain.projection
        y, weights, own = map(
            order.in_order, (self.y, fitted_weights(self), np.ascontiguousarray(eta))
        )
        _, residuals, curvatures = core.conditional_rows(y, weights, own, order.groups.starts)
        np.negative(curvatures, curvatures)
        return RowMoments(eta, order.restored(residuals), order.restored(curvatures))

    def informative_groups(self) -> ByFit:
        return self.plain.informative_groups()

    def _projected(self, x: Floats, sums: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """What is left of x; and D (D'WD)^-1 D' of `sums`."""
        working = sums / np.where(weights > 1e-200, weights, np.inf)
        left = self.left(np.vstack([x, working]), weights)
        return left[:-1], working - left[-1]

    def _step(self, left: Left, slopes: Floats) -> Floats:
        return limited_inverse(left.products, self.flat) @ left.sums(slopes)

    def _climb(self, params: Floats, eta: Floats, free: bool) -> Summit:
        """By Newton's method under the approximate information; in the params too, if `free`."""
        x, at, unit = self.standardised(), self.moments(eta), 1.0
        if self.rows.weights is not None:
            unit = float(self.rows.weights.mean())
        for self.steps in range(1, MOST_STEPS + 2):  # noqa: B020
            x, move = self._projected(x, at.residuals, at.weights)
            left = self.columns_left(x, at.weights)
            step = self._step(left, at.residuals) if free else 0 * params
            move += left.times(step)
            slope = float(move @ at.residuals)
            if not slope > 1e-13 * unit * max(1.0, len(eta) / 100):
                break
            # The likelihood is concave, so its slope along the move says whether that is too long.
            length = 1.0
            while True:
                trial = self.moments(at.eta + length * move)
                if move @ trial.residuals > -0.5 * slope or length < 1e-9:
                    break
                length /= 2
            params, at = params + length * step, trial
        if self.columns and len(eta) <= EXACT_ROWS:
            left = self._refined(left, at)
        return Summit(params, at, left)

    def _refined(self, left: Left, at: RowMoments) -> Left:
        """Projected under the exact information, whose products are differences of residuals."""

        def excess(column: Floats) -> Floats:
            return 1e6 * (at.residuals - self.moments(at.eta + 1e-6 * column).residuals)

        for _ in range(3):
            if isinstance(left, CodesLeft):
                left = left.refined(excess)
            else:
                working = list(map(excess, left.x)) / np.where(at.weights > 0, at.weights, np.inf)
                left = WrittenLeft(left.x - working + self.left(working, at.weights), at.weights)
        return left

    def _summit_at(self, params: Floats) -> Summit:
        known = self.summit
        if known is None or not np.array_equal(known.params, params):
            near = known is not None and np.abs(params - known.params).max() < 1
            if known is not None and near:
                eta = known.at.eta + known.columns.times(params - known.params)
            elif self.flat is not None:  # the intercepts may have far to go
                eta = self.plain.predictors(params)[0]
            else:
                eta = Likelihood.predictors(self, params)[0]
            known = self.summit = self._climb(params, eta, False)
        return known

    def evaluate(self, params: Floats, order: int = GRADIENT) -> tuple[float, Floats, Floats]:
        summit = self._summit_at(params)
        return self.trials.evaluate(summit.at.eta, summit.columns)

    def objective(self, settings: Settings) -> core.Objective:
        return core.Callback(self.evaluate, self.layout.size)

    def scores(self, params: Floats, settings: Settings) -> tuple[Any, Grouping | None]:
        summit = self._summit_at(params)
        return summit.columns.scores(summit.at.residuals), None

    def score_bias(self, params: Floats) -> Floats:
        """That which is due to the intercepts that are estimated."""
        summit = self._summit_at(params)
        bias, self.thin = bias_of_levels(self, summit.at)
        return summit.columns.sums(bias * summit.at.weights)

    def correct(self, move: Floats) -> None:
        """Take a short `move` from the params, which the intercepts follow to first order."""
        summit = self.summit
        assert summit is not None
        at = self.moments(summit.at.eta - summit.columns.times(move))
        self.summit = Summit(summit.params - move, at, summit.columns)
