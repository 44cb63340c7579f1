"""A stack's fits as segments of one kernel, solved without returning to Python between them.

Only fits that end plainly are kept. The rest are left to the ordinary path, which knows about
aliasing, separation and boundaries.
"""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from panelglm._batch.scaling import Rescaled
from panelglm._batch.stack import Stack, regrouped, split_by_runs
from panelglm._design import Design, Floats, Ints, Mask
from panelglm._families import Family
from panelglm._kernels import CONVERGED, EXPECTED, core
from panelglm._models import density
from panelglm._models.absorbed import Absorbed
from panelglm._models.conditional import Conditional
from panelglm._models.estimate import make_model, pearson_rows
from panelglm._models.groups import Groups
from panelglm._models.limits import SUSPECT_ITERATIONS
from panelglm._models.pooled import Pooled
from panelglm._models.random import Climb, Random
from panelglm._models.solve import TIGHT, Collinear, Solution
from panelglm._models.starts import near_link
from panelglm._options import Options
from panelglm._results.state import groupings

MOST_CELLS = 2**22  # of all the fits' information matrices
FLAT = 25.0  # a standardised variance, in units, that any limit at infinity far exceeds
LOST = 1e10  # a variance so large, for a unit of weight, that rounding may be all there is
# Tolerances of the first rules. Each rule's step corrects the last's, and these settle nothing
# unless that step is tiny.
ROUGH = (1e-1, 1e-3, 1e-6)
PILOTS = 4
CALL_SECONDS = 0.02
UNLIKE = 30.0  # a fit whose weights or response differ in size by more needs its own tolerances


class Solved(NamedTuple):
    """A row a fit; only the rows that are `plain` mean anything."""

    names: tuple[str, ...]
    plain: Mask
    coef: Floats
    se: Floats
    loglik: Floats
    df: Floats
    nobs: Floats


def has_segmented_kernel(family: Family, design: Design, options: Options) -> bool:
    robust = options.vcov is not None or design.clusters
    if robust or options.reml or options.bias_correction or len(groupings(design)) > 1:
        return False
    if family.kind == "inflated" or family.link == "cauchit":
        return False  # there may be several optima, and only the same start finds the same one
    if design.strata is not None:
        return family.kind != "ordinal"  # its covariance is a sandwich
    return not (design.absorbed and family.dispersed and not family.linear)


class SegmentedGroups(Groups):
    """Groups that are numbered fit by fit, and are bundled so."""

    firsts: Ints  # each fit's first group, and then the number of groups

    def bundles(
        self, source: core.Source, units: Ints, size: int, within: bool, keys: Ints | None = None
    ) -> core.Bundles:
        owners = np.repeat(np.arange(len(self.firsts) - 1), np.diff(self.firsts))[units]
        order = owners.argsort(kind="stable")
        segments = owners[order].searchsorted(np.arange(len(self.firsts)))
        keys = None if keys is None else keys[order]
        return core.Bundles(
            source, self.order, self.starts, units[order], size, within, keys, segments
        )


class Segments:
    """The model of a whole stack, with parameters of its own in each fit."""

    def __init__(
        self, family: Family, stack: Stack, options: Options, check: Callable[[], None]
    ) -> None:
        self.rescaled = Rescaled(stack)
        design = regrouped(
            self.rescaled.design, lambda grouping: split_by_runs(grouping, stack.starts)
        )
        self.stack, self.check = stack, check
        self.model = model = make_model(family, design, options)
        if isinstance(model, Random):
            model.groups = self._segmented(model.groups)
        elif isinstance(model, Conditional):
            model.strata.groups = self._segmented(model.strata.groups)
        elif isinstance(model, Absorbed):
            model.factors[0] = self._segmented(model.factors[0])
        weights, y = model.outcome.weights, model.outcome.y
        self.nobs = (stack.sizes if weights is None else stack.sums(weights > 0)).astype(float)
        self.weight = self.nobs if weights is None else stack.sums(weights)
        self.mean = stack.sums(y if weights is None else y * weights) / self.weight
        self.plain: Mask = self._ordinary()

    def _segmented(self, groups: Groups) -> SegmentedGroups:
        self.groups = SegmentedGroups(*groups)
        self.groups.firsts = groups.starts.searchsorted(self.stack.starts)
        return self.groups

    def _ordinary(self) -> Mask:
        """The fits that are like the stack as a whole, and so pass the checks that it passed."""
        model, stack, outcome, family = (
            self.model,
            self.stack,
            self.model.outcome,
            self.model.family,
        )
        ratios = [self.weight / self.nobs * outcome.nobs / outcome.total_weight]
        if family.dispersed:
            _, low, high = core.group_sums(outcome.y, outcome.weights, None, stack.starts)
            if family.linear and not family.shaped:  # least squares has no tolerance
                ratios = [(high > low) * 1.0]
            else:
                ratios.append(np.sqrt((high - low) / (outcome.high - outcome.low)))
            if not family.linear:
                ratios.append(self.mean / outcome.mean)
        plain = np.logical_and.reduce([np.abs(np.log(r)) < math.log(UNLIKE) for r in ratios])
        if family.categorical or family.two_part:
            levels = family.levels or 2
            cells = np.repeat(levels * np.arange(stack.fits), stack.sizes)
            cells += (outcome.y > 0) if family.two_part else outcome.y.astype(np.intp)
            counts = np.bincount(cells, outcome.weights, levels * stack.fits)
            plain &= counts.reshape(-1, levels).all(axis=1)
        if isinstance(model, Random):
            counts = np.diff(self.groups.firsts)
            plain &= (counts > 1) & (counts * model.dimensions * family.dispersed < self.nobs)
        return plain & (self.nobs > 0)

    def _maximise(
        self,
        objective: core.Objective,
        theta: Floats,
        chosen: Mask,
        tolerance: float = TIGHT,
        *,
        screen: int = 0,
        most: int = 200,
        linear: bool = False,
        expected: bool = False,
    ) -> Solution:
        """A solution of arrays, without the information."""
        model, (count, size) = self.model, theta.shape
        solver = core.Newton(objective, model.unit, model.reach, linear)
        solver.most = most
        theta, value, inverse = theta.copy(), np.zeros(count), np.zeros((count, size, size))
        report = np.full((count, 2), -1, np.intp)
        units, information, pivots = np.full(count, model.unit), inverse.copy(), value.copy()
        arrays = units, theta, value, information, inverse, pivots, report
        edges, stride = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).tolist(), 1
        for first, last in zip(edges[::2], edges[1::2], strict=True):
            while first < last:  # in calls short enough for Ctrl-C
                began, end = time.perf_counter(), min(first + stride, last)
                solver.maximise_each(first, end, *arrays, tolerance, screen, True)
                each = (time.perf_counter() - began + 1e-6) / (end - first)
                first, stride = end, max(1, int(min(32 * stride, CALL_SECONDS / each)))
                self.check()
        status: Any = report.T
        inverse[status[0] != CONVERGED] = 0.0
        if expected:
            fits = np.flatnonzero(status[0] == CONVERGED)
            inverse[fits] = core.invert(objective.evaluate_each(theta, fits, EXPECTED)[2][fits])
        return Solution(status[0], status[1], math.nan, theta, value, inverse, inverse)  # type: ignore[arg-type]

    def _pooled(self, model: Pooled) -> tuple[core.Objective, Floats]:
        """The objective, and a start for each fit."""
        family, source = model.family, model.source()
        objective = model.assemble(lambda: core.PooledSum(source, self.stack.starts))
        if family.slots - family.shaped > 1 or not model.layout.bases[0].intercept:
            return objective, np.tile(model.rough_estimates(), (self.stack.fits, 1))
        theta = np.tile(model.neutral(), (self.stack.fits, 1))
        means = near_link(family.link, np.append(self.mean, model.outcome.mean))
        theta[:, 0] += means[:-1] - means[-1]
        return objective, theta

    def _common_start(self, objective: core.Objective) -> Floats:
        """The mean of a few fits, if they differ by little more than chance; it saves a step."""
        zeros = np.zeros((self.stack.fits, objective.size))
        if self.stack.fits < 10 * PILOTS or self.model.family.linear:
            return zeros[0]
        chosen = self.plain & (np.arange(self.stack.fits) < PILOTS)
        pilots = self._maximise(objective, zeros, chosen, 1.0, most=4)
        theta, variances = pilots.theta[:PILOTS], np.einsum("sjj->sj", pilots.inverse[:PILOTS])
        alike = (theta.var(axis=0) < 9 * variances.min(axis=0)).all() and variances.max() < 1
        return theta.mean(axis=0) if alike and _regular(pilots)[:PILOTS].all() else zeros[0]

    def _fixed(self) -> Solution:
        model = self.model
        if isinstance(model, Pooled):
            objective, theta = self._pooled(model)
        else:
            objective = model.objective()
            theta = np.tile(self._common_start(objective), (self.stack.fits, 1))
        linear = model.family.linear
        solution = self._maximise(
            objective,
            theta,
            self.plain,
            screen=model.to_screen,
            linear=linear,
            expected=not model.family.canonical,
        )
        if linear:  # a second pass restores the digits that the first loses to cancellation
            self.plain &= solution.status == CONVERGED
            solution = self._maximise(objective, solution.theta, self.plain, linear=True)
        return solution

    def _mixed_start(self, model: Random) -> Floats:
        """The stack's start, moved by each fit's distance from the median pooled estimates."""
        theta, pooled = np.tile(model.start(), (self.stack.fits, 1)), model._pooled()
        rough = self._maximise(
            *self._pooled(pooled),
            self.plain,
            1.0,
            screen=pooled.to_screen,
            linear=model.family.linear,
        )
        self.plain &= rough.status == CONVERGED
        if self.plain.any():
            own = rough.theta[:, : pooled.to_screen] / model.response_scale
            theta[:, : pooled.to_screen] += own - np.median(own[self.plain], axis=0)
        return theta

    def _climb(self, model: Random, theta: Floats) -> Solution:
        """Rule by rule, each fit until its own integral has settled."""
        bundles, climb = model.bundles(), Climb(model.unit, False)
        climbing, final = self.plain.copy(), None
        for nodes in model.ladder:
            model.nodes = nodes
            solution = self._maximise(
                model.objective(bundles),
                theta,
                climbing,
                ROUGH[len(climb.moves)] if len(climb.moves) < len(ROUGH) else climb.tolerance,
                most=20,
            )
            inverse = np.where(
                _regular(solution)[:, None, None], solution.inverse, np.eye(theta.shape[1])
            )
            settled = climb.has_settled(
                theta, solution._replace(information=np.linalg.inv(inverse))
            )
            if final is None:
                final = solution
            for name in ("status", "iterations", "theta", "value", "inverse"):
                getattr(final, name)[climbing] = getattr(solution, name)[climbing]
            theta = solution.theta.copy()
            climbing &= ~settled
            if not climbing.any():
                break
        assert final is not None
        self.plain &= ~climbing & ~climb.flat
        return final

    def _random(self, model: Random) -> Solution:
        theta, first = self._mixed_start(model), model.layout.size
        if model.ladder:
            solution = self._climb(model, theta)
        else:
            solution = self._maximise(model.objective(), theta, self.plain)
        diagonal = [first + k for k, (a, b) in enumerate(model.covariances[0].cells) if a == b]
        self.plain &= (np.abs(solution.theta[:, diagonal]) > 1e-2).all(axis=1)
        return solution

    def solve(self) -> Solved:
        model, family = self.model, self.model.family
        mixed = isinstance(model, Random)
        solution = self._random(model) if isinstance(model, Random) else self._fixed()
        inverse, transform = solution.inverse, model.transform()[: len(model.layout.names)]
        spread = np.einsum("sjj->s", inverse)
        suspect = (solution.iterations >= SUSPECT_ITERATIONS) | mixed
        flat = spread * np.maximum(model.unit, -1e-4 * solution.value) >= FLAT
        self.plain &= _regular(solution) & ~(suspect & flat) & (spread * self.weight < LOST)
        if mixed and family.linear:  # as lmer: given the variances
            count = model.layout.size - 1
            inverse[~self.plain] = np.eye(inverse.shape[1])
            inverse = np.linalg.inv(np.linalg.inv(inverse)[:, :count, :count])
        back = self.rescaled.transform(model)
        used = back @ transform[:, : inverse.shape[1]]
        variances = np.einsum("...ij,...ij->...i", _times(used, inverse), used)
        coef, df = solution.theta @ transform.T, np.full(self.stack.fits, np.inf)
        if family.dispersed and not mixed:
            df = self.nobs - model.layout.size
            if isinstance(model, Absorbed):
                df -= np.diff(self.groups.firsts)
            self.plain &= (df > 0) & (solution.value < 0)
            variances *= (self._pearson(solution, coef) / df)[:, None]
        loglik = self._loglik(solution.value)
        if self.rescaled.columns:
            coef = np.einsum("sij,sj->si", back, coef)
        return Solved(
            model.layout.names, self.plain, coef, np.sqrt(variances), loglik, df, self.nobs
        )

    def _pearson(self, solution: Solution, coef: Floats) -> Floats:
        if self.model.family.linear:
            return -2 * np.asarray(solution.value)
        main, by_row = self.model.design.main, np.repeat(coef.T, self.stack.sizes, axis=1)
        eta = main.linear(by_row, self.model.design.rows)
        return self.stack.sums(pearson_rows(self.model, eta[None]))

    def _loglik(self, value: Any) -> Floats:
        model, family, outcome = self.model, self.model.family, self.model.outcome
        if isinstance(model, Conditional):
            terms = model.stratum_constants()
            return value + (
                0.0 if terms is None else np.add.reduceat(terms, self.groups.firsts[:-1])
            )
        if family.dispersed and not family.shaped:
            for k in np.flatnonzero(self.plain):
                own = outcome._replace(nobs=self.nobs[k], total_weight=self.weight[k])
                value[k] = density.with_dispersion(family, value[k], own)
        value = value - self.nobs * math.log(model.response_scale)
        terms = None if family.quasi else density.row_constants(family, outcome)
        if terms is None:
            return value + self.nobs * (density.constant(family, outcome) / outcome.nobs)
        return value + self.stack.sums(terms)


def _times(matrix: Floats, symmetric: Floats) -> Floats:
    """matrix @ symmetric for each fit. One long product is far quicker than many small ones."""
    if matrix.ndim == 3:
        return matrix @ symmetric
    fits, size, _ = symmetric.shape
    return (symmetric.reshape(-1, size) @ matrix.T).reshape(fits, size, -1).swapaxes(1, 2)


def _regular(solution: Solution) -> Mask:
    """Converged, with no direction frozen."""
    return (solution.status == CONVERGED) & (np.einsum("sjj->js", solution.inverse) > 0).all(axis=0)


def solve_segments(
    family: Family, stack: Stack, options: Options, check: Callable[[], None]
) -> Solved | None:
    """None if the stack as a whole is no ordinary model, or its matrices would be too many."""
    with np.errstate(all="ignore"):  # the rows of fits that are not plain hold anything
        segments = Segments(family, stack, options, check)
        size = segments.model.layout.size + segments.model.extra
        if not 0 < max(stack.fits, size) * size**2 <= MOST_CELLS:
            return None
        try:
            return segments.solve()
        except (Collinear, np.linalg.LinAlgError):
            return None
