"""Newton's method in the coefficients and all the absorbed effects at once.

A step is one pass over the rows, and a rough solve that corrects the last step's projections. Rows
that turn out to be predicted perfectly get weight zero, and the search goes on to the limiting fit.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Floats
from panelglm._effects import outward, separated
from panelglm._effects.perfect_rows import PerfectRows
from panelglm._effects.projection import MOST_REFINEMENTS, ROUNDING, LevelEquations, Problem, Sums
from panelglm._effects.separated import Move
from panelglm._estimation.solve import Collinear
from panelglm._kernels import CONVERGED, INVALID, STALLED, core

MOST_STEPS = 250
MOST_HALVINGS = 40
MOST_QUIET = 25  # steps in a row that gain nothing, though they still move some rows
# Early steps raise a row's curvature to keep its working residual within a limit that grows.
# Beyond the last, the rounding of one row far from its mean would swamp the solves.
FIRST_LIMIT, LAST_LIMIT, NO_LIMIT = 4.0, 100.0, 1e6
OVERSHOOT = 6.0  # a row that a step takes this far the wrong way has lost its curvature
LEAST_RIDGE = 1e-9
# The first step is long, so it takes a count's curvature this share of the way to its response.
FIRST_LEAN = 0.7
SHAPE_REACH = 1.5
FIRST_FORCING, FORCING = 0.1, 3e-3  # of a projection's squared error, what a step leaves at most
# Very unequal curvatures let a solve wander where the effects cancel. From here that costs digits.
LOST = 1e9
COLLINEAR = 1e-7  # as in the solver's own screen


class Optimum(NamedTuple):
    point: Move
    unit: float
    status: int
    iterations: int
    value: float
    gradient: Floats
    information: Floats
    scores: Floats  # by group
    projections: Floats
    weights: Floats | None  # with zero for the rows that are predicted perfectly
    effect_weights: Floats | None  # the same, but only where the effects alone do that
    path: Move | None  # along which the point has been sent to its limit
    flat: Floats | None  # params by the directions that only separated rows depend on
    decided: bool  # whether the search has shown that no other row is separated


def _is_finite(sums: Sums) -> bool:
    return math.isfinite(sums.value + sum(sums.products.diagonal().tolist()))


def _is_lost(effects: Floats) -> bool:
    return not np.abs(effects).max(initial=0.0) < LOST


class JointAscent:
    """From a point without effects but the groups', or from an optimum. A missing eta is zero."""

    def __init__(
        self,
        problem: Problem,
        unit: float,
        params: Floats,
        eta: Floats | None,
        weights: Floats | None,
        unknowns: Floats | None = None,
    ) -> None:
        self.problem, self.family, self.rows = problem, problem.family, len(problem.y)
        self.unit = unit  # see `Family.unit`
        self.equations = LevelEquations(problem.projection, problem.source)
        self.params, self.eta, self.trial = params, eta, core.spacious(self.rows)
        self.unknowns = np.zeros(self.equations.size) if unknowns is None else unknowns
        origin = Move(params, self.unknowns, np.zeros(1) if eta is None else eta)
        self.perfect = PerfectRows(problem, unit, origin, weights)
        self.columns = slice(1, 1 + len(problem.columns))  # the regressors, among a pass's columns
        self.inherited: Move | None = None
        self.decided = False  # see `Optimum`
        self.scores = np.empty((len(problem.projection.groups.sizes), len(params)))
        self.by_row: tuple[Floats, ...] = ()  # see `keep_rows`
        self.iterations, self.limit, self.searched, self.ridge = 0, FIRST_LIMIT, 0, 0.0
        unitless = self.family.link.unbounded or eta is None
        self.scale = 1.0 if unitless else float(np.abs(eta).max()) or 1.0  # type: ignore[arg-type]
        # As in the solver, a small sample gets a shorter last step.
        self.close = unit * min(1e-15 * (self.rows + 100) ** 2, 1e-4)

    @classmethod
    def at(cls, problem: Problem, optimum: Optimum) -> "JointAscent":
        """For searches at other params, which are held."""
        params, unknowns, eta = optimum.point
        own = cls(problem, optimum.unit, params, eta, optimum.effect_weights, unknowns)
        own.limit = NO_LIMIT
        own.inherited = optimum.path if optimum.flat is None else None
        own.equations.sweep.projections(optimum.projections)
        return own

    @property
    def point(self) -> Move:
        assert self.eta is not None
        return Move(self.params, self.unknowns, self.eta)

    # Passes over the rows.

    def _request(self, step: Move | None, params: Floats, expected: bool = False) -> tuple:
        cautious, linear = self.limit < NO_LIMIT, self.family.linear
        moved = (None, None, None) if step is None else (self.trial, step.params, step.unknowns)
        least = 0.0 if linear else 1 / (self.limit * self.scale)
        curvature = expected or (cautious and not self.family.link.unbounded), cautious, least
        shape = params[-1] if self.family.shaped else 0.0
        return self.perfect.weights, self.eta, *moved, shape, *curvature, self.unit

    def _pass(self, request: tuple, last: bool = False, unsure: bool = False) -> Sums:
        """The `last` finds the scores in place of a step's equations, or if `unsure` as well."""
        sweep = self.equations.sweep
        if self.family.shaped and not last:  # a step needs the groups' means of its whole column
            known = sweep.projections()
            known[-1] = 0.0
            sweep.projections(known)
        evaluate: Any = sweep.evaluate
        results = (self.scores, False, *self.by_row) if last else ()
        return Sums(*evaluate(*request, unsure or not last, *results))

    def _look(self) -> Sums:
        """At the present point, with curvatures that make the likelihood concave."""
        sums = self._pass(self._request(None, self.params))
        if self.limit == NO_LIMIT and not self._is_concave(sums):
            self.limit = LAST_LIMIT
            return self._look()
        return sums

    def _is_concave(self, sums: Sums) -> bool:
        squares = sums.products.diagonal().tolist()[self.columns]
        return not sums.convex_groups and min(squares, default=0.0) >= 0

    def _set_ridge(self, ridge: float) -> None:
        """Steep slopes rest on a few rows, which the many that they send far must not outweigh."""
        self.ridge = self.equations.sweep.ridge = ridge
        if ridge and self.family.link.unbounded:
            slopes = self.params[: len(self.problem.columns)]
            self.equations.sweep.ridge /= max(slopes.dot(slopes) / separated.FAR**2, 1.0)

    def _forgets_lost_projections(self) -> bool:
        """They only warm up the next solve, which can do without them."""
        known = self.equations.sweep.projections()
        if lost := _is_lost(known[self.columns]):
            self.equations.sweep.projections(np.zeros_like(known))
        return lost

    def _advance(self, step: Move, share: float = 1.0) -> None:
        if share != 1.0:
            step = Move(share * step.params, share * step.unknowns, step.eta)
        self.params, self.unknowns = self.params + step.params, self.unknowns + step.unknowns
        spare = None if self.eta is self.perfect.origin.eta else self.eta
        self.eta, self.trial = self.trial, core.spacious(self.rows) if spare is None else spare

    def _take(
        self, step: Move, before: Sums, last: bool, unsure: bool
    ) -> tuple[Sums, float] | None:
        """As much of the step as gains, and that share of it. None if nothing does."""
        sums, share = self._pass(self._request(step, self.params + step.params), last, unsure), 1.0
        eta = self.eta
        assert eta is not None
        noise, shrunk = 1e-12 * abs(before.value) + 1e-10 * self.unit, np.inf
        for _ in range(MOST_HALVINGS):
            # A Poisson pass also matches each group's total, which no shorter step takes back.
            wild = self.family.link.unbounded and OVERSHOOT < sums.overshoot < shrunk
            shrunk = 0.9 * sums.overshoot
            # Rounding can hide the gain of a very short step.
            gains = sums.value >= before.value - noise or sums.longest < 1e-7 * self.scale
            if gains and not wild and _is_finite(sums):
                self._advance(step, share)
                return sums, share
            shrink = min(0.5, 0.6 * OVERSHOOT / sums.overshoot) if wild else 0.5
            self.trial -= eta
            self.trial *= shrink
            self.trial += eta
            share, self.limit = share * shrink, FIRST_LIMIT / 2
            if shrink < 0.1:  # rows that had lost their curvature did not hold the step back
                self._set_ridge(min(100 * max(self.ridge, LEAST_RIDGE), 1e-2))
            request = self._request(None, self.params + share * step.params)
            sums = self._pass((*request[:2], self.trial, *request[3:]))
        return None

    # Steps.

    def _system(self, sums: Sums, products: Floats) -> tuple[Floats, Floats]:
        """The gradient and information of the params, with the effects maximised out."""
        gradient, information = products[0, 1:].copy(), products[1:, 1:].copy()
        if self.family.shaped:
            gradient[-1] += sums.shape_slope
            information[-1, -1] += sums.shape_curvature
        return gradient, information

    def _params_step(self, gradient: Floats, information: Floats, with_shape: bool) -> Floats:
        count = len(gradient) - self.family.shaped
        own, flat = information[:count, :count], self.perfect.flat
        inverse = limited_inverse(own, None if flat is None else flat[:count])
        step = inverse.dot(gradient[:count])
        if count == len(gradient):
            return step
        # The shape's curvature may be small or of the wrong sign, so its step is bounded.
        cross = information[:count, -1]
        slope, curvature = (
            gradient[-1] - cross @ step,
            information[-1, -1] - cross @ inverse @ cross,
        )
        shape = with_shape * slope / max(curvature, abs(slope) / SHAPE_REACH, 1e-300)
        return np.append(step - inverse @ cross * shape, shape)

    def _step(self, params: Floats) -> Move:
        return Move(params, self.equations.reduced.effect_step(params), self.trial)

    def _goals(self, sums: Sums, tolerance: float) -> Floats:
        # Of a flat column only rounding is left, and to chase it sends the projection far off.
        floor = ROUNDING if self.perfect.flat is None else 1e6 * ROUNDING
        goals = np.abs(sums.products.diagonal()) * tolerance + floor * abs(sums.weight)
        goals[0] = abs(sums.products.item(0)) * tolerance + 1e-23 * self.unit * self.rows
        return goals

    def least_squares(self, held: bool, screen: int) -> Optimum:
        """One solve, and more only where the first loses digits to cancellation."""
        sums, tolerance = self._look(), min(1e-25 * self.rows**2, 1e-14) + 1e-21
        settled = False
        while not settled and self.iterations < MOST_REFINEMENTS:
            squares, goals = sums.products.diagonal(), self._goals(sums, 0.1 * tolerance)
            explained, errors = self.equations.solve(sums, goals, 0.0, not self.iterations)
            left = sums.products - explained
            gradient, information = self._system(sums, left)
            _screen(information, sums, screen)
            step = (
                np.zeros(len(gradient)) if held else self._params_step(gradient, information, True)
            )
            squares_left, floors = left.diagonal(), self._goals(sums, 0.0)
            settled = bool((errors <= tolerance * squares_left + floors).all())
            if not self.iterations:
                settled &= bool((squares_left >= 1e-4 * squares).all())
                settled &= (
                    step @ gradient <= 0.9999 * left[0, 0] and least_pivot(information) > 1e-3
                )
            move = self._step(step)
            sums = self._pass(self._request(move, self.params), settled)
            self._advance(move)
            self.iterations += 1
        if not settled:
            sums = self._pass(self._request(None, self.params), True)
        # A response that is fitted exactly leaves only rounding, of which no share can be reached.
        exact = (errors <= 1e-20 * squares + 1e6 * floors).all()
        return self._optimum(sums, CONVERGED if settled or exact else STALLED)

    def climb(self, held: bool, screen: int = 0, expected: bool = False) -> Optimum:
        """To the maximum; with `held`, over the effects alone. `expected` sets the information."""
        self.iterations = 0
        if self.family.linear:
            return self.least_squares(held, screen)
        # Levels with few movers are often separated, and a search takes long to show it.
        if not held and self.equations.thin and self.family.link.unbounded and self.perfect.edges:
            self.perfect.drop_by_pairs()
        sums, status = self._newton(held, screen)
        if status == CONVERGED and expected and self.family.expected_errors:
            request = self._request(None, self.params, True)
            status = status if self.equations.settle(request, 1e-16) else STALLED
            sums = self._pass(request, True)
        found = self._optimum(sums, status)
        lost = _is_lost(self.unknowns / self.scale) or _is_lost(found.projections[self.columns])
        return found._replace(status=STALLED) if lost and status == CONVERGED else found

    def _newton(self, held: bool, screen: int) -> tuple[Sums, int]:
        self.equations.sweep.lean = FIRST_LEAN * (self.limit == FIRST_LIMIT)
        sums, unit, self.equations.sweep.lean = self._look(), self.unit, 0.0
        if not _is_finite(sums):
            return sums, INVALID
        forcing = FIRST_FORCING if self.limit == FIRST_LIMIT else FORCING
        moved, quiet, tolerance = np.inf, 0, self.close / unit / self.rows
        while self.iterations < MOST_STEPS:
            goals, longest = self._goals(sums, 0.03 * tolerance), sums.longest
            fine = min(0.01 * self.close, self._sharp_goal(sums) if forcing < FORCING else np.inf)
            goals[0] = min(goals.item(0), fine) + 1e-24 * abs(sums.products.item(0))
            # A step that may be the last is solved well enough to be, since a pass costs more.
            slack = 30.0 * (forcing < FORCING and longest < 0.01 * self.scale)
            explained, errors = self.equations.solve(sums, goals, forcing, moved > 0.5, None, slack)
            left, moved = sums.products - explained, moved if moved <= 0.5 else 0.0
            gradient, information = self._system(sums, left)
            # At every step, since the first solves are too rough to take all of an absorbed column.
            _screen(information, sums, screen if self.perfect.flat is None else 0)
            shaping = self.iterations >= 2 or not self.family.shaped
            params = (
                np.zeros(len(gradient))
                if held
                else self._params_step(gradient, information, shaping)
            )
            decrement = sums.group_decrement + explained.item(0) + float(params.dot(gradient))
            # On the way to a shape's boundary, rounding keeps the decrement from falling for ever.
            close = self.close if self.iterations < 30 else max(self.close, 1e-8 * unit)
            small = decrement <= close + 1e-22 * abs(sums.value) and (shaping or held)
            # Rows of next to no weight may move on for ever, though nothing is gained.
            quiet = quiet + 1 if small else 0
            ridge, floor = self.ridge, self.least_curvature if self.searched else 0.0
            self._set_ridge(max(ridge / 4 * (ridge > LEAST_RIDGE), floor))
            exact = ridge <= floor and (self.limit == NO_LIMIT or quiet > 3)  # the curvatures
            last = small and exact and forcing < FORCING and bool((errors <= 100 * goals).all())
            # A step is about as long as the square of the one before, and the last must be short.
            unsure = longest > 0.005 * self.scale and not self.family.shaped
            self.perfect.unseen = 3 * math.sqrt(abs(errors.item(0) * sums.weight)) * self._is_blind
            slow = self.iterations > 0 and longest > 0.5 * self.scale
            self.limit = self.limit * 4 if self.limit * 4 < LAST_LIMIT and not small else NO_LIMIT
            step, self.iterations = self._step(params), self.iterations + 1
            if (taken := self._take(step, sums, last, unsure)) is None:
                near = abs(decrement) < 1e-8 * unit + 1e-14 * abs(sums.value)
                self.limit = NO_LIMIT
                return self._pass(
                    self._request(None, self.params), True
                ), CONVERGED if near else STALLED
            (sums, share), settled = taken, taken[0].longest < 1e-4 * self.scale
            if last and share == 1 and (settled or quiet > MOST_QUIET):
                try:
                    proved = settled and self.perfect.are_all_found(self.point, sums, self.close)
                    if proved or not self._separates(None, held):
                        self.decided = not held
                        return sums, CONVERGED
                except outward.Undecided:
                    return sums, STALLED
                sums, moved, forcing = self._look(), np.inf, FORCING
                continue
            moved += sums.longest / self.scale
            if share < 1 and self._forgets_lost_projections():
                sums, moved = self._look()._replace(longest=sums.longest), np.inf
            forcing = (
                0.0 if small else min(max(decrement / (abs(left[0, 0]) + unit), 1e-4), FORCING)
            )
            drifting = slow and share == 1 and sums.longest > 0.6 * longest
            late = (
                decrement < 0.1 * unit
                and self.iterations > 1
                and sums.longest > separated.SUSPECT
                and share == 1
            )
            if (late or (drifting and self.iterations > 4)) and self._separates(step, held, late):
                sums, moved, forcing = self._look(), np.inf, FORCING
            elif (last and share == 1 and not unsure) or not self._is_concave(sums):
                sums = self._look()._replace(longest=sums.longest)
        return self._pass(self._request(None, self.params), True), STALLED

    def keep_rows(self) -> tuple[Floats, ...]:
        """Arrays that a search then fills: the columns less their projections on the effects', and
        each row's slope and curvature.
        """
        counts = len(self.params), 2
        self.by_row = tuple(core.spacious(k * self.rows).reshape(k, self.rows) for k in counts)
        return self.by_row

    # Separation.

    @cached_property
    def least_curvature(self) -> float:
        """Over a row's weight. Under it, rounding in the other rows would seem a long step."""
        weights = self.perfect.given_weights
        return 1e-12 * self.unit / (1.0 if weights is None else weights.max() or 1.0)

    @property
    def _is_blind(self) -> bool:
        """Whether the solves' estimate of their error can miss a thin link between large sets."""
        equations, projection = self.equations, self.problem.projection
        one_graph = equations.reduced.sparse and len(projection.factors) == 1
        direct = equations.size == projection.kernels[0].dense_size
        return not (direct or (one_graph and not projection.design.slopes))

    def _sharp_goal(self, sums: Sums) -> float:
        """A row that links two sets of levels alone adds its slope's square over the total weight
        to a solve's estimate of its error. So this goal shows every row but the very lightest.
        """
        if not (self._is_blind and self.family.link.unbounded):
            return np.inf
        least = 1e-4 * self.unit
        if not self.searched:
            least = max(self.perfect.lightest(sums), 1e-3 * self.unit)
        return 1e-3 * least**2 / (abs(sums.weight) + self.unit) * (1e-4 if self.searched else 1)

    def _separates(self, step: Move | None, held: bool, late: bool = True) -> bool:
        """After a step that still moved some rows far, or at the end. Whether to look again.

        What the effects do alone is found first, so that no coefficient is blamed for it.
        """
        if (self.searched and not late) or not self.perfect.edges:
            return False
        if not self.searched:
            self.searched = 1
            if (found_any := self.perfect.drop_by_pairs()) or not late:
                return found_any
        pairs_suffice = self.perfect.pairs_suffice
        if not held and self.searched == 1 and not pairs_suffice:
            self.searched, spent = 2, self.iterations
            self.find_separated_rows()
            self.iterations = spent
            return True
        if held and pairs_suffice:
            return False
        return self.perfect.drop_outward(self.point, self.trial, step, held)

    def find_separated_rows(self) -> None:
        """All those that the effects alone predict perfectly."""
        if not self.family.linear and self.perfect.edges:
            self.iterations = 0
            self._newton(True, 0)

    # Results.

    def _optimum(self, sums: Sums, status: int) -> Optimum:
        perfect, point, path = self.perfect, self.point, self.inherited
        if perfect.certificates:
            point, path = perfect.limit(point)
        system, projections = self._system(sums, sums.products), self.equations.sweep.projections()
        found = sums.value, *system, self.scores, projections
        limits = perfect.weights, perfect.effect_weights, path, perfect.flat, self.decided
        return Optimum(point, self.unit, status, self.iterations, *found, *limits)

    def shift(self, params: Floats) -> bool:
        """To other params, with the effects moved to first order. False if that is too far."""
        sums = self._look()
        if not _is_finite(sums):
            return False
        self.equations.solve(sums, self._goals(sums, 1e-12), 1e-8)
        step = self._step(params - self.params)
        sums = self._pass(self._request(step, params), True)
        if not np.isfinite(sums.value) or (
            self.family.link.unbounded and sums.overshoot > OVERSHOOT
        ):
            return False
        self._advance(step)
        self.params = params
        return True


def limited_inverse(information: Floats, flat: Floats | None) -> Floats:
    """In the directions that are not flat."""
    if flat is None:
        return core.invert(information)
    rest = np.linalg.svd(flat)[0][:, flat.shape[1] :]
    return rest @ core.invert(rest.T @ information @ rest) @ rest.T


def least_pivot(information: Floats, inverse: Floats | None = None) -> float:
    """The least share of a column's squares that the others leave."""
    inverse = core.invert(information) if inverse is None else inverse
    products = (inverse.diagonal() * information.diagonal()).tolist()
    return 1 / max(products, default=1.0) if min(products, default=1.0) > 0 else 0.0


def _screen(information: Floats, sums: Sums, count: int) -> None:
    """Raise if the first columns are collinear, or the effects leave next to nothing of one."""
    if not count:
        return
    own = information[:count, :count]
    floors = 1e-9 * sums.products.diagonal()[1 : 1 + count] + 1e-14 * sums.weight
    if (own.diagonal() <= floors).any() or least_pivot(own) < COLLINEAR:
        raise Collinear
