"""The likelihood with effects for each level of one or more factors, maximised out.

With one intercept a group nothing is left to solve for once the groups are eliminated, so the
grouped kernel that quadrature uses finds them, for stacked fits too. Otherwise the search is joint.
All else reads the `Move` that either gives.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Mask, Matrix, copied
from panelglm._dummies import written_out
from panelglm._effects import outward
from panelglm._effects.ascent import JointAscent, Optimum
from panelglm._effects.groups import INTERCEPT_EFFECT
from panelglm._effects.intercepts import AbsorbedLevels, Limit
from panelglm._effects.projection import MOST_DENSE, Problem
from panelglm._effects.separated import Move
from panelglm._estimation.basis import Basis, standard_basis
from panelglm._estimation.bounds import Bounds
from panelglm._estimation.likelihood import Settings, Squares, family_by_row
from panelglm._estimation.score_sums import lies_in_clusters
from panelglm._estimation.solve import Collinear, run_side_by_side
from panelglm._families.base import STILL, level_sums
from panelglm._kernels import CONVERGED, EXPECTED, core
from panelglm._rows import Target


class AbsorbedLikelihood(AbsorbedLevels):
    joint = True  # `climb` can search the coefficients and the effects together
    path: Move | None = None  # along which the effects separate rows
    optimum: Optimum | None = None  # of the last search by `JointAscent`
    latest: Move | None = None  # at which the objective was last evaluated
    inherited: Move | None = None  # where a search begins

    def fork(self) -> Self:
        other = copied(self)
        if "modes" in vars(self):
            other.modes = self.modes.copy()
        return other

    def inherit(self, other: Self, params: Floats) -> None:
        self.projection, found = other.projection, other.optimum
        if "modes" in vars(other):
            self.modes = other.modes.copy()
        if found is not None and found.path is None and not self.family.linear:
            self.inherited = found.point._replace(params=params)

    def __getstate__(self) -> dict[str, Any]:
        """Kernels do not pickle, and are made again."""
        return {name: own for name, own in vars(self).items() if name != "problem"}

    # Searches.

    def _starts(self, fixed: Floats | None) -> Floats:
        """The groups' intercepts, beside that part of the predictor."""
        groups, weight = self.groups, self.group_weight
        totals = groups.summarise(self.y, self.peeled)[0] if self.totals is None else self.totals
        overall = groups.total(totals * self.live) / (groups.total(weight) + 1e-300)
        if groups.firsts is not None:
            overall = overall.repeat(np.diff(groups.firsts))
        means = self.family.inside_range(totals / np.where(self.live, weight, 1.0), overall)
        starts = np.array(self.family.link.near(means))
        if fixed is not None and self.family.matches_totals:
            # A Poisson pass matches each group's total, which no shorter step could take back.
            highest = np.where(self.live, groups.summarise(fixed, self.peeled)[2], 0.0)
            means = np.exp((fixed - highest[groups.grouping.codes]).clip(max=0))
            shares = groups.summarise(means, self.peeled)[0] / np.where(self.live, weight, 1.0)
            starts -= highest + np.log(np.where(self.live, shares, 1.0))
        elif fixed is not None and self.family.link.unbounded and not self.family.link.distribution:
            # Under the log link, rows that it takes far down must not raise the others.
            shares = np.abs(self.y) + 1e-100
            starts -= groups.summarise(fixed, shares)[0] / groups.weight(shares)
        elif fixed is not None:
            sums, least, _ = groups.summarise(fixed)
            starts -= sums / groups.sizes if self.family.link.unbounded else least
        return starts

    @cached_property
    def modes(self) -> Floats:
        """Where the grouped kernel's last search for the intercepts ended."""
        return self._starts(self.rows.design.main.offset)

    def fixed(self, params: Floats) -> Floats:
        """The predictor without the effects."""
        return np.asarray(super().predictors(params)[0])

    def start(self, fixed: Floats | None) -> Floats | None:
        """The predictors from which a search starts, on the sorted rows."""
        if self.family.linear:
            return None if fixed is None else np.array(self.projection.in_order(fixed))
        eta = core.by_row(self._starts(fixed), self.groups.starts)
        return eta if fixed is None else eta + self.projection.in_order(fixed)

    @cached_property
    def problem(self) -> Problem:
        columns = list(map(self.projection.in_order, written_out(self.columns)))
        return self._problem(columns, self.layout.bases[MAIN])

    def _problem(self, columns: list[Floats], basis: Basis) -> Problem:
        y = self.projection.in_order(self.y)
        second = tuple(map(self.projection.in_order, self.offsets[1:]))
        source = core.Source(
            self.family.kernel, y, None, columns, basis.centre, basis.scale, (None, *second), ()
        )
        return Problem(self.projection, self.family, source, y, columns, basis, second)

    def _ascents(self, unit: float, params: Floats, fixed: Floats | None) -> Iterator[JointAscent]:
        """To try in turn. The second starts without what the effects can take from `fixed`."""
        order, weights = self.projection, self.projection.in_order(self.weights)
        yield JointAscent(self.problem, unit, params, self.start(fixed), weights)
        if fixed is not None and self.family.link.unbounded and np.isfinite(fixed).all():
            (left,), (unknowns,) = order.regress([order.in_order(fixed)], weights)
            eta = self.start(order.restored(left))
            yield JointAscent(self.problem, unit, params, eta, weights, -unknowns)

    def _resumed(self, unit: float, point: Move) -> JointAscent:
        weights = self.projection.in_order(self.weights)
        return JointAscent(self.problem, unit, point.params, point.eta, weights, point.unknowns)

    def climb(self, unit: float, screen: int) -> Optimum:
        """To the maximum, which is then kept. The first `screen` columns may be `Collinear`."""
        vars(self).pop("_informative_rows", None)
        ascents = self._ascents(unit, np.zeros(self.layout.size), self.rows.design.main.offset)
        for ascent in ascents if self.inherited is None else [self._resumed(unit, self.inherited)]:
            try:
                found = ascent.climb(False, screen, True)
            except Collinear:
                ascent.find_separated_rows()  # the columns are to be screened without them
                self._set_aside_separated(ascent)
                raise
            if found.status == CONVERGED:
                break
        self._set_aside_separated(ascent)
        self.optimum, self.limit, self.path = found, None, found.path
        if found.flat is not None and found.path and found.weights is not None:
            self.limit = Limit(self.projection.restored(found.weights), found.path)
        return found

    def _ascent_in(
        self, columns: list[Floats], fixed: Floats | None, weights: Floats | None
    ) -> tuple[JointAscent, Basis]:
        """With other regressors, which are on the sorted rows."""
        basis = standard_basis(core.standardise(columns, True), False)
        start, eta = np.zeros(len(columns) + self.family.shaped), self.start(fixed)
        problem, weights = self._problem(columns, basis), self.projection.in_order(weights)
        return JointAscent(problem, self._unit, start, eta, weights), basis

    def at_limit(self, params: Floats, path: Floats) -> Self:
        """The joint search finds the rows, with the path's move in them as its one regressor."""
        moves = self.projection.in_order(self.fixed(params + path) - self.fixed(params))
        ascent, basis = self._ascent_in([moves], None, self.peeled)
        found, other = ascent.climb(False), self.fork()
        vars(other).pop("_informative_rows", None)
        if (
            found.path
            and found.weights is not None
            and (length := found.path.params[0] * basis.scale[0]) > 0
        ):
            own = Move(path, found.path.unknowns / length, found.path.eta / length)
            other.limit = Limit(self.projection.restored(found.weights), own)
        elif self.grouped:  # a partition in which the intercepts make up for the whole move
            present = np.ones(len(moves)) if self.weights is None else self.weights
            other.limit = Limit(present, Move(path, np.zeros(0), 0 * moves))
        return other

    def without_separated(self) -> Self:
        """Levels that only such rows link to the rest would get their effects from rounding."""
        assert self.limit is not None and self.optimum is not None
        other = self.fork()
        other.weights = self.limit.weights
        other.optimum = self.optimum._replace(effect_weights=self.optimum.weights)
        return other

    def bounds(self, best: Optimum, axes: Floats) -> Bounds | None:
        """On these axes of the flat directions. Rows that the effects alone separate set none."""
        assert best.weights is not None and best.path is not None
        still = best.weights > 0
        rows = ~still if best.effect_weights is None else ~still & (best.effect_weights > 0)
        x = axes[: len(self.columns)].T @ self.problem.standardised()
        return outward.bounds(self.projection, x, still, rows, np.sign(best.path.eta[rows]))

    def shortfall(self, best: Optimum, flat: Floats, axes: Floats) -> float:
        """From the supremum, if the coefficients may move only along these axes among the flat."""
        limits = best.point.params - flat @ (best.point.params @ flat)
        columns = list(axes[: len(self.columns)].T @ self.problem.standardised())
        ascent = self._ascent_in(columns, self.fixed(limits), self.weights)[0]
        ascent.searched = 2  # the rows that the effects alone separate are gone
        return best.value - ascent.climb(False).value

    def _set_aside_separated(self, ascent: JointAscent) -> None:
        left = ascent.perfect.effect_weights
        if left is not None and left is not ascent.perfect.given_weights:
            self.weights = self.projection.restored(left)

    def at_maximum(self, params: Floats) -> Self:
        """As `climb` would leave it, where the params were searched from outside."""
        other = self.fork()
        vars(other).pop("_informative_rows", None)
        ascent, other.optimum = other._held(None, params, True)
        other._set_aside_separated(ascent)
        other.path = other.optimum.path
        return other

    def _held(
        self, ascent: JointAscent | None, params: Floats, expected: bool
    ) -> tuple[JointAscent, Optimum]:
        """The effects at these params, from where the last search ended."""
        if ascent is None and self.optimum is not None:
            ascent = JointAscent.at(self.problem, self.optimum)
        elif ascent is None and self.inherited is not None:
            ascent = self._resumed(self._unit, self.inherited)
        if ascent is not None and ascent.shift(params):
            found = ascent.climb(True, 0, expected)
            if found.status == CONVERGED:
                return ascent, found
        for fresh in self._ascents(self._unit, params, self.fixed(params)):
            if (found := fresh.climb(True, 0, expected)).status == CONVERGED:
                break
        return fresh, found

    @cached_property
    def _unit(self) -> float:
        return float(self.family.unit(self.rows.summarise(Target(""))[0]))

    def _at(self, params: Floats) -> Optimum:
        if self.optimum is not None and np.array_equal(params, self.optimum.point.params):
            return self.optimum
        return self._held(None, params, True)[1]

    def objective(self, settings: Settings) -> core.Objective:
        if self.grouped:
            bundles = self._bundles()
            return self.assemble(lambda: core.GroupedSum(bundles, self.modes))
        ascent = None

        def evaluate(params: Floats, order: int) -> tuple[float, Floats, Floats]:
            nonlocal ascent
            latest, found = self._held(ascent, params, order == EXPECTED)
            if found.status != CONVERGED:
                ascent = None
                return np.nan, params, np.eye(len(params))
            ascent, self.latest = latest, found.point._replace(eta=found.point.eta.copy())
            return found.value, found.gradient, found.information

        return core.Callback(evaluate, self.layout.size)

    def with_dummies(self) -> core.Objective | None:
        """Of the params and then the other factors' dummies, if those are few and all finite."""
        others, groups = self.projection.others, self.groups
        finite = not any(own.name in self.infinite for own in others)
        if self.rows.design.slopes or not finite or sum(g.count for g in others) > MOST_DENSE:
            return None
        dummies = [(0, -2 - k, level) for k, g in enumerate(others) for level in range(1, g.count)]
        entries, keys = (*self.layout.entries, *dummies), [g.codes.astype(float) for g in others]
        source = self.source(None, entries, INTERCEPT_EFFECT, tuple(keys))
        bundles = groups.bundles(source, groups.by_size(self.live), len(entries), True)
        return self.assemble(lambda: core.GroupedSum(bundles, self.modes))

    def dummies_found(self, count: int) -> int:
        """The rank, given that so many dummies have all been estimated."""
        self.independent_dummies = count
        return self.rank()

    def _bundles(self) -> core.Bundles:
        source, groups = self.source(None, None, INTERCEPT_EFFECT), self.groups
        return groups.bundles(source, groups.by_size(self.live), self.layout.size, True)

    # The effects.

    @property
    def _by_groups(self) -> bool:
        return self.grouped and self.optimum is None

    def _group_scores(self, params: Floats) -> tuple[Floats, Floats]:
        """By the grouped kernel, for stacked fits too; and the intercepts that it has found."""
        modes = self.modes.copy()
        return self.unit_scores(core.GroupedSum(self._bundles(), modes), params, len(modes)), modes

    def _point(self, params: Floats) -> Move:
        """With the effects that are best at these params."""
        if (latest := self.latest) is not None and np.array_equal(params, latest.params):
            return latest
        if not self._by_groups:
            return self._at(params).point
        return Move(params, np.zeros(0), self.projection.in_order(self.predictors(params)[0]))

    def predictors(self, params: Floats) -> Floats:
        if not self._by_groups:
            eta = self.projection.restored(self._point(params).eta)
            shapes = params[len(self.columns) :]
            return np.array([eta, *self.offsets[1:], *[np.full(len(eta), own) for own in shapes]])
        eta, rows, offset = super().predictors(params), self.groups.first_rows(), self.offsets[0]
        # The kernel measures the columns from each group's first row.
        origins = eta[0, rows] if offset is None else eta[0, rows] - offset[rows]
        if "modes" not in vars(self) and not self.family.link.unbounded:  # start inside its range
            self.modes = self._starts(eta[0] - origins[self.groups.grouping.codes])
        eta[0] += (self._group_scores(params)[1] - origins)[self.groups.grouping.codes]
        return eta

    def _parts(self, move: Move, fixed: Floats | None) -> dict[str, Floats]:
        """The effects that go with the user's columns, and with `fixed` as an offset."""
        main, values = self.rows.design.main, self.layout.values(move.params)
        given = Matrix(main.names, main.columns, False, {}, fixed)
        explained = given.linear(values[: len(main.columns)], len(self.y))
        basis, order = self.layout.bases[MAIN], self.projection
        if basis.recoding is None or (name := basis.recoding.absorber) is None:
            return order.effects(move.eta - order.in_order(explained), move.unknowns)
        # The unknowns go with the solver's columns, whose origins differ by that factor's levels.
        [factor] = (own for own in self.rows.design.absorbed if own.name == name)
        slopes = move.params[: len(self.columns)] * basis.scale
        moved = Matrix((), self.columns, False, {}, fixed).linear(slopes, len(self.y))
        effects = order.effects(move.eta - order.in_order(moved), move.unknowns)
        effects[name][:, 0] -= (explained - moved)[factor.owners(np.arange(len(moved)))]
        return effects

    def effects(self, params: Floats) -> dict[str, Floats]:
        """As with dummies, the first level of each factor but the formula's first is zero.

        Under separation the effects are far along its path, whose own effects are further columns.
        """
        effects = self._parts(self._point(params), self.rows.design.main.offset)
        path = self.path if self.limit is None else self.limit.path
        moves = {} if path is None else self._parts(path, None)
        first, *others = effects
        for name in others:
            finite = self.infinite.get(name, np.zeros(len(effects[name]))) == 0
            if moves:
                finite &= np.abs(moves[name][:, 0]) < STILL
            level = effects[name][finite.argmax(), 0] * finite.any()
            effects[name][:, 0] -= level
            effects[first][:, 0] += level
        for name, own in moves.items():
            effects[name] = np.hstack([effects[name], own])
        for name, signs in self.infinite.items():
            effects[name][signs != 0] = 0.0
            effects[name][:, 0] += signs
        return effects

    # Projections and scores.

    def within(self, x: Floats) -> Floats:
        return self.projection.residuals(x, self.weights)

    def squares_within(self, coefficients: Floats, weights: Floats | None) -> Squares:
        x = self.layout.bases[MAIN].standardised(self.rows.design.main.columns)
        roots = 1.0 if weights is None else np.sqrt(weights)
        left = self.projection.residuals(x, weights) * roots
        moved = coefficients @ left
        squares = ((x * roots) ** 2).sum(axis=1)
        return -0.5 * float(moved @ moved), -left @ moved, left @ left.T, squares

    def column_sums(self, values: Floats) -> Floats:
        """Of each standardised column times these, for each stacked fit."""
        basis, reduce = self.layout.bases[MAIN], self.rows.reduce
        by_column = zip(self.columns, basis.centre, basis.scale, strict=True)
        sums = [reduce((column - centre) * values) * scale for column, centre, scale in by_column]
        return np.array(sums).reshape(len(sums), *np.shape(reduce(values)))

    def scores(self, params: Floats, settings: Settings) -> tuple[Floats, Grouping | None]:
        """A row's is its derivative times its columns, less their projection on the effects'."""
        stacked = self.rows.starts is not None
        scores = self._stacked_scores(params) if stacked else self._swept_scores(params)
        if (lone := self._lone_rows(settings)) is not None:
            scores[lone] = 0.0
        return scores, None

    def _lone_rows(self, settings: Settings) -> Mask | None:
        """Those whose whole score for the shape is bias, which a penalty has taken away."""
        if settings.penalty is None or (kept := self.informative_rows()) is None:
            return None
        weights = self.informative_weights()
        lone = ~kept if weights is None else ~kept & (weights > 0)
        return lone if lone.any() else None

    def _swept_scores(self, params: Floats) -> Floats:
        shape = params[-1] if self.family.shaped else 0.0
        factors, threads = self.projection.kernels[0], self.projection.threads
        sweep = core.Sweep(self.problem.source, factors, threads, run_side_by_side)
        eta, weights = self._point(params).eta, self.projection.in_order(self._limit_weights())
        if not self._by_groups:
            sweep.projections(self._at(params).projections)
        scores = np.empty((len(self.y), len(params)))
        sweep.evaluate(
            weights, eta, None, None, None, shape, True, False, 0, 0, False, scores, True
        )
        return self.projection.restored(scores, 0)

    def _stacked_scores(self, params: Floats) -> Floats:
        """The sweep takes one shape for all rows. With one factor, a projection is a mean."""
        levels, shaped, x = self.groups.grouping, self.family.shaped, np.empty((0, len(self.y)))
        if self.columns:
            x = self.layout.bases[MAIN].standardised(self.rows.design.main.columns)
        at = self.y, self.weights, self.predictors(params), EXPECTED
        _, d1, d2 = family_by_row(self).derivatives(*at)
        crossed = np.vstack([x * d2[0], *[d2[len(d2) - len(d1)]] * shaped])
        means = core.sum_by_code(crossed.T, levels.codes, levels.count)
        means /= level_sums(levels, d2[0])[:, None]
        return np.vstack([x * d1[0], *[d1[-1]] * shaped]).T - means[levels.codes] * d1[0][:, None]

    def scores_within(
        self, params: Floats, settings: Settings, clusters: set[str]
    ) -> tuple[Floats, Grouping | None]:
        nested = lies_in_clusters(self.rows.design, self.groups.grouping, clusters)
        if not nested or self._lone_rows(settings) is not None:
            return self.scores(params, settings)
        return self._scores_by_group(params, settings)

    def _scores_by_group(self, params: Floats, settings: Settings) -> tuple[Any, Grouping | None]:
        groups = self.groups.grouping
        scores = self._group_scores(params)[0] if self._by_groups else self._at(params).scores
        if self.rows.starts is not None:
            return scores, groups
        # Only the rows' scores can show that those of the groups are rounding.
        unit = self._unit if self.optimum is None else self.optimum.unit
        if np.vdot(scores, scores) < 1e-8 * unit * len(self.y):
            return self.scores(params, settings)
        return scores, groups
