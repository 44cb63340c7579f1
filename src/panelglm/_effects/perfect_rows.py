"""The rows that a joint search finds to be predicted perfectly, and the limit that they lead to.

The search says when to look, and at which point. Everything here is on the sorted rows.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from panelglm._design import Floats, Mask
from panelglm._effects import outward, separated
from panelglm._effects.projection import Problem, Sums
from panelglm._effects.separated import Certificate, Move
from panelglm._kernels import core

LONG_PATH = 1e5  # from here, rounding in a move shows in the predictors of the rows that it leaves


class PerfectRows:
    """Of a search from `origin`. With `held`, a method asks what the effects do alone."""

    def __init__(self, problem: Problem, unit: float, origin: Move, weights: Floats | None) -> None:
        self.problem, self.family, self.rows = problem, problem.family, len(problem.y)
        self.unit, self.origin, self.given_weights = unit, origin, weights
        self.weights = self.effect_weights = weights  # these and `flat` are as in `Optimum`
        self.flat: Floats | None = None
        self.certificates: list[Certificate] = []
        self.unseen = 0.0  # a row of so small a slope may have been missed by the last solve
        self.cleared: dict[bool, Mask] = {}  # rows that are not separated, by `held`
        self.undecided = 0  # looks during the search, since the last that settled anything
        projection = problem.projection
        self.pairs_suffice = len(projection.factors) < 2 and not projection.design.slopes

    @cached_property
    def edges(self) -> dict[float, float]:
        """The `sides` of the least and the greatest response, unless those are zero."""
        ends = np.array(core.describe(self.problem.y)[:2])
        sides = np.nan_to_num(self.family.infinite_intercepts(ends, ends))
        return {end: side for end, side in zip(ends, sides, strict=True) if side}

    @cached_property
    def sides(self) -> Floats:
        """By row, 1 or -1 if its likelihood rises for ever as its predictor goes that way."""
        (end, side), *others = self.edges.items()
        sides = np.multiply(self.problem.y == end, side, core.spacious(self.rows))
        for end, side in others:
            np.add(sides, side, sides, where=self.problem.y == end)
        return sides

    @cached_property
    def least_weight(self) -> float:
        weights = self.given_weights
        if weights is None:
            return 1.0
        return float(core.group_sums(weights, weights, None, np.array([0, self.rows]))[1, 0])

    def lightest(self, sums: Sums) -> float:
        """About the least slope of any row's likelihood, if it may be on its way to infinity."""
        ends = np.array([-sums.deepest, sums.highest])
        return float(self.family.link.inverse(ends)[1].min() * self.least_weight)

    def are_all_found(self, point: Move, sums: Sums, close: float) -> bool:
        """After a last short step, which would have been long if it had seen a separated row."""
        if not self.family.link.unbounded:
            return True
        lightest, least = self.lightest(sums), max(0.01 * close, 1e-10 * self.unit)
        if lightest > max(self.unseen, least) or not self.edges:
            return True
        # A coefficient's step sees lighter rows than the effects' does.
        if lightest < 1e-9 * self.unit and self.problem.columns:
            return False
        if not (doubtful := self._doubtful(point)).any():
            return True
        return not self._regression(self._live() & ~doubtful, True).frees(doubtful).any()

    def drop_by_pairs(self, by_effects: bool = True) -> bool:
        """Those that the intercepts of any two factors predict, and those that a group's own slope
        only just does. Whether there were any.
        """
        projection, count = self.problem.projection, len(self.certificates)
        size = len(self.origin.params)
        if found := separated.by_narrow_gaps(projection, self.sides, self._live(), size):
            self._drop(found, by_effects)
        while found := separated.by_pairs(projection, self.sides, self._live(), size):
            self._drop(found, by_effects)
            if len(projection.factors) < 2:
                break
        return len(self.certificates) > count

    def drop_outward(self, point: Move, before: Floats, step: Move | None, held: bool) -> bool:
        """Among the rows that moved outward from the predictors `before`, and those too far out
        for a step to see. Without a `step` the search has ended, so this decides or raises.
        """
        if (found := self._certificate(point, point.eta - before, step, held)) is None:
            return False
        self._drop(found, held)
        if not held:
            self.drop_by_pairs(False)  # the rows that are gone may have held some levels back
            flat = self._regression(self.effect_weights, False).on(self._live()).flat
            if flat.size:
                self.flat = np.pad(flat, ((0, self.family.shaped), (0, 0)))
            else:
                self.effect_weights = self.weights
        return True

    def limit(self, point: Move) -> tuple[Move, Move]:
        """The point with its separated rows far out, and the path that took them; both short."""
        held, size, count = self.flat is None, len(point.params), len(self.problem.columns)
        if point.length() > LONG_PATH:
            # Nothing held back what only the separated rows depend on.
            journey = self._journey(point, held)
            near = self._regression(self.weights, held).fitted(journey.eta, size)
            near.params[count:] = journey.params[count:]
            point = point.plus(-1.0, journey).plus(1.0, near)
        path = separated.path_of(self.certificates, point.eta, self.sides)
        # Each certificate may have had to outweigh the later ones.
        if len(self.certificates) > 1 and max(path.eta.max(), -path.eta.min()) > LONG_PATH:
            every = self._regression(self.given_weights, held)
            fewer = outward.merged(every, self.sides, self.certificates, size)
            path = separated.path_of(fewer, point.eta, self.sides)
        path = path._replace(params=0 * path.params) if held else path
        return point.plus(1.0, path), path

    def _live(self) -> Mask:
        return np.ones(self.rows, bool) if self.weights is None else self.weights > 0

    def _drop(self, certificate: Certificate, by_effects: bool) -> None:
        self.certificates.append(certificate)
        self.cleared.clear()  # they may have been held by these rows
        given = 1.0 if self.weights is None else self.weights
        self.weights = np.multiply(given, ~certificate.rows, core.spacious(self.rows))
        if by_effects:
            self.effect_weights = self.weights

    def _doubtful(self, point: Move) -> Mask:
        """The rows on an edge whose slope is too small to prove that they are not separated."""
        shapes = (np.full(self.rows, own) for own in point.params[len(self.problem.columns) :])
        eta = np.array([point.eta, *self.problem.second, *shapes])
        slopes = self.family.derivatives(self.problem.y, self.weights, eta)[1][0]
        light = np.abs(slopes) < max(1e-3 * self.unit, self.unseen)
        return light & self._live() & (self.sides != 0)

    def _regression(self, weights: np.ndarray | None, held: bool) -> outward.Regression:
        rows = np.ones(self.rows, bool) if weights is None else weights > 0
        x = np.empty((0, self.rows)) if held else self.problem.standardised()
        return outward.Regression(self.problem.projection, x, rows)

    def _journey(self, point: Move, held: bool) -> Move:
        """From the origin; with `held`, the effects' part of it."""
        journey = point.plus(-1.0, self.origin)
        slopes = journey.params[: len(self.problem.columns)]
        if not (held and slopes.any()):
            return journey
        by_effects = journey.eta - slopes @ self.problem.standardised()
        return Move(0 * journey.params, journey.unknowns, by_effects)

    def _certificate(
        self, point: Move, moves: Floats, step: Move | None, held: bool
    ) -> Certificate | None:
        outgoing = self._live() & (self.sides * moves > separated.SUSPECT)
        doubtful = self._doubtful(point) | outgoing
        if not (doubtful & ~self.cleared.get(held, np.False_)).any():
            return None
        self.undecided += 1
        if step is not None and self.undecided > 4 and self.undecided % 4:
            return None  # a look costs as much as ten steps
        live = self._regression(self.weights, held)
        still = live.on(live.rows & ~doubtful)
        # If the firm rows fix the coefficients, only effects can move, and pairs have shown none.
        if still.flat.size or not self.pairs_suffice:
            most = outward.MOST_DIRECTIONS if step is None else outward.FEW_DIRECTIONS
            guesses = self._guesses(live, point, step and step._replace(eta=moves), held)
            try:
                found = outward.certify(live, still, guesses, self.sides, most, len(point.params))
            except outward.Undecided:
                if step is None:
                    raise
                return None
        else:
            found = None
        if found is None:
            self.cleared[held] = doubtful
        self.undecided = 0
        return found

    def _guesses(
        self, live: outward.Regression, point: Move, step: Move | None, held: bool
    ) -> Iterator[Move]:
        """At a path of separation. Rows far out do not steer a step, which may take them inward."""
        yield step or self._journey(point, held)
        yield live.fitted(point.eta, len(point.params))
