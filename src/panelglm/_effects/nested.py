"""Nested intercepts, by adaptive quadrature at each level. docs/derivations.md derives it.

The intercepts above a group only shift its predictor. So each level is a function of its groups'
shifts, which evaluates the level below at each of its nodes. Derivatives are in the shift, then the
innermost kernel's parameters, and then the sds of the levels, from the inside out.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from panelglm._design import Floats, Grouping, Ints
from panelglm._effects.rules import TAILS, hermite_rule
from panelglm._kernels import GRADIENT, OBSERVED, core

NEAR = 0.03  # in posterior sds: a last Newton step that short centres a rule well enough
REACH = 3.0  # on the scale of logs or logits, longer steps overshoot


class Nodes(NamedTuple):
    """Where a level was evaluated. The arrays are nodes by groups."""

    effects: Floats  # standardised
    shares: Floats  # of each group's posterior
    below: Sequence["Nodes | None"]


class Integrals(NamedTuple):
    """Of each group of a level, on the last axis."""

    value: Floats
    scores: Floats
    cross: Floats  # the shift's row of the Hessian; empty at GRADIENT
    nodes: Nodes | None = None
    hessian: Floats | None = None  # of the weighted sum over the groups


class Innermost:
    """The one-factor kernel. make(shifts, results, weights) gives an objective on those arrays."""

    def __init__(self, make: Callable[..., core.Objective], groups: int, size: int) -> None:
        self.shifts, self.weights = np.zeros((2, groups))
        self.results, self.size = np.empty((1 + 2 * size, groups)), size
        self.each = make(self.shifts, self.results, None)
        self.weighted = make(self.shifts, self.results, self.weights)
        self.params = np.zeros(size)

    def move_to(self, params: Floats) -> None:
        self.params = params

    def integrate(
        self, shifts: Floats, order: int, nodes: Nodes | None = None, weights: Floats | None = None
    ) -> Integrals:
        """The arrays are written over by the next call."""
        self.shifts[:], hessian = shifts, None
        if weights is None:
            self.each.evaluate(self.params, order)
        else:
            self.weights[:] = weights
            hessian = -self.weighted.evaluate(self.params, order)[2]
        end = 1 + self.size
        cross = self.results[end : None if order > GRADIENT else end]
        return Integrals(self.results[0], self.results[1:end], cross, None, hessian)


class Level:
    """An intercept for each group. `sizes` counts the groups below that each one holds."""

    def __init__(
        self, below: "Level | Innermost", sizes: Ints, count: int, modes: Floats, remember: bool
    ) -> None:
        self.below, self.sizes, self.starts = below, sizes, sizes.cumsum() - sizes
        self.rule, self.modes, self.remember = hermite_rule(count, 1), modes, remember
        self.sd = 0.0
        # The shifts that the modes were found at, and how the modes follow them.
        self.shifts, self.follows = np.zeros((2, len(sizes)))

    def move_to(self, params: Floats) -> None:
        self.sd = float(params[-1])
        self.below.move_to(params[:-1])

    def inside(
        self, shifts: Floats, order: int, nodes: Nodes | None = None, weights: Floats | None = None
    ) -> Integrals:
        """The level below, added up by this one's groups."""
        weights = None if weights is None else weights.repeat(self.sizes)
        found = self.below.integrate(shifts.repeat(self.sizes), order, nodes, weights)
        value, scores, cross = (np.add.reduceat(own, self.starts, -1) for own in found[:3])
        return Integrals(value, scores, cross, found.nodes, found.hessian)

    def centre(self, shifts: Floats) -> tuple[Floats, Floats]:
        """Each group's mode and the sd there, by Newton's steps within a bracket."""
        sd, v = self.sd, self.modes + self.follows * (shifts - self.shifts)
        low, high = np.full((2, len(v)), [[-np.inf], [np.inf]])
        for attempt in range(100):
            _, scores, cross, _, _ = self.inside(shifts + sd * v, OBSERVED)
            slope, curvature = sd * scores[0] - v, np.maximum(np.abs(1 - sd * sd * cross[0]), 0.1)
            if not np.isfinite(slope + curvature).all():
                if attempt or not v.any():
                    break
                v = np.zeros_like(v)  # the last modes were no guide
                continue
            step, spread = slope / curvature, curvature**-0.5
            if (np.abs(step) < NEAR * spread).all():
                if self.remember:
                    self.modes[:], self.shifts = v + step, shifts
                    self.follows = sd * cross[0] / curvature
                return v + step, spread
            low, high = np.where(slope > 0, v, low), np.where(slope < 0, v, high)
            longest = REACH * (1 + attempt) / (abs(sd) + 1e-300)
            # Where the integrand is about -exp(v), each step is about 1 however far the mode is.
            crawling = (attempt > 5) & (np.abs(np.abs(sd * step) - 1) < 0.05)
            v = v + np.where(crawling, step * attempt, step).clip(-longest, longest)
            v = np.where((low <= v) & (v <= high), v, (low + high) / 2)
        return np.full((2, len(v)), np.nan)  # type: ignore[return-value]

    def integrate(
        self, shifts: Floats, order: int, nodes: Nodes | None = None, weights: Floats | None = None
    ) -> Integrals:
        """The Hessian needs the `nodes` of an earlier call, and the groups' `weights`."""
        sd, value = self.sd, np.zeros(len(shifts))
        if nodes is None or weights is None:
            mode, spread = self.centre(shifts)
            v = mode + spread * self.rule.nodes
            found = [self.inside(shifts + sd * own, order) for own in v]
            logs = np.array([own.value for own in found]) - v * v / 2
            top = logs.max(axis=0)
            shares = np.exp(logs - top + self.rule.log_weights[:, None])
            mass = shares.sum(axis=0)
            value = top + np.log(mass * spread)
            nodes = Nodes(v, shares / mass, [own.nodes for own in found])
        else:
            found = [
                self.inside(shifts + sd * own, order, below, weights * share)
                for own, share, below in zip(*nodes, strict=True)
            ]
        v, shares, _ = nodes
        scores = _with_sd([own.scores for own in found], v, shares)
        slopes = sd * scores[0] - v
        gradient = np.einsum("jkg,kg->jg", scores, _gradient_weights(v, shares, slopes))
        if order == GRADIENT:
            return Integrals(value, gradient, gradient[:0], nodes)
        cross = _with_sd([own.cross for own in found], v, shares)
        mean = np.einsum("jkg,kg->jg", cross, shares)
        link = sd * mean
        link[-1] += (shares * scores[0]).sum(axis=0)
        follows = link / np.maximum(np.abs(1 - sd * sd * mean[0]), 1e-3)
        scores += follows[:, None] * slopes
        scores -= np.einsum("jkg,kg->jg", scores, shares)[:, None]
        row = mean + follows * link[0] + np.einsum("jkg,kg->jg", scores, shares * scores[0])
        if weights is None:
            return Integrals(value, gradient, row, nodes)
        weighted, flat = (weights * shares).ravel(), scores.reshape(len(scores), -1)
        hessian = (follows * weights) @ link.T + (flat * weighted) @ flat.T
        hessian[:-1, :-1] += sum(own.hessian for own in found)  # type: ignore[misc]
        own_row = cross.reshape(flat.shape) @ (weighted * v.ravel())
        hessian[-1] += own_row
        hessian[:-1, -1] += own_row[:-1]
        return Integrals(value, gradient, row, nodes, hessian)

    def draw(self, shifts: Floats, steps: int, rng: Generator) -> Floats:
        """Each group's intercept given those above it, by independence Metropolis steps."""
        v, spread = self.centre(shifts)
        z = rng.standard_t(TAILS, (steps, len(v)))
        z[0], current = 0.0, np.full(len(v), -np.inf)
        densities = -0.5 * (TAILS + 1) * np.log1p(z * z / TAILS)
        for proposed, density in zip(v + spread * z, densities, strict=True):
            value = self.inside(shifts + self.sd * proposed, GRADIENT).value
            ratio = value - proposed**2 / 2 - density
            accepted = ratio + rng.standard_exponential(len(v)) > current
            v, current = np.where(accepted, proposed, v), np.where(accepted, ratio, current)
        return self.sd * v


def _with_sd(derivatives: list[Floats], v: Floats, shares: Floats) -> Floats:
    """Parameters by nodes by groups. A level's sd moves the shift by v."""
    stacked = np.empty((len(derivatives[0]) + 1, *v.shape))
    np.stack(derivatives, axis=1, out=stacked[:-1])
    stacked[-1] = stacked[0] * v
    stacked[:, shares < 1e-100] = 0.0  # they may be huge at a node that weighs nothing
    return stacked


def _gradient_weights(v: Floats, shares: Floats, slopes: Floats) -> Floats:
    """The shares, corrected for how the nodes move with the posterior's mean and sd."""
    centred = v - (shares * v).sum(axis=0)
    variance, pulls = (shares * centred**2).sum(axis=0) + 1e-300, shares * slopes
    stretch = 0.5 * (1 + (pulls * centred).sum(axis=0))
    return shares * (1 + pulls.sum(axis=0) * centred + stretch * (centred**2 / variance - 1))


def numbered(chain: Sequence[Grouping]) -> tuple[list[Ints], list[Ints]]:
    """For nested factors, finest first: new numbers under which each group's own groups follow one
    another; and for each factor but the finest, how many those are.
    """
    numbers, sizes = [np.arange(chain[-1].count)], list[Ints]()
    for outer, inner in zip(chain[:0:-1], chain[-2::-1], strict=True):
        owners = numbers[0][inner.owners(outer.codes)]
        numbers.insert(0, np.empty(inner.count, np.intp))
        numbers[0][owners.argsort(kind="stable")] = np.arange(inner.count)
        sizes.insert(0, np.bincount(owners, minlength=outer.count))
    return numbers, sizes


class NestedIntegral:
    """The outermost level, in the layout's order of parameters.

    `places` has the positions there of the levels' own, and `weights` multiply the groups' logs.
    """

    def __init__(self, top: Level, places: Ints, weights: Floats) -> None:
        self.top, self.places, self.weights = top, places, weights
        self.back, self.shifts = places.argsort() + 1, np.zeros(len(weights))

    def move_to(self, params: Floats) -> None:
        self.top.move_to(np.concatenate([[0.0], params[self.places]]))

    @np.errstate(all="ignore")  # NaN marks params that the solver steps back from
    def evaluate(self, params: Floats, order: int) -> tuple[float, Floats, Floats]:
        self.move_to(params)
        found, information = self.top.integrate(self.shifts, GRADIENT), np.zeros((len(params),) * 2)
        value = float(found.value @ self.weights)
        if order > GRADIENT and np.isfinite(value):
            hessian = self.top.integrate(self.shifts, OBSERVED, found.nodes, self.weights).hessian
            assert hessian is not None
            information = -hessian[self.back][:, self.back]
        return value, (found.scores @ self.weights)[self.back], information

    @np.errstate(all="ignore")
    def scores(self, params: Floats) -> Floats:
        """Of the outermost groups."""
        self.move_to(params)
        return (self.top.integrate(self.shifts, GRADIENT).scores[self.back] * self.weights).T

    @np.errstate(all="ignore")
    def draw(self, params: Floats, steps: int, rng: Generator) -> tuple[list[Floats], Floats]:
        """The intercepts of each level but the finest, inner first; and the finest one's shifts."""
        self.move_to(params)
        level: Level | Innermost = self.top
        shifts, drawn = self.shifts, list[Floats]()
        while isinstance(level, Level):
            drawn.insert(0, level.draw(shifts, steps, rng))
            shifts = (shifts + drawn[0]).repeat(level.sizes)
            level = level.below
        return drawn, shifts
