"""The linear predictors and expected outcomes that a parameter vector gives on a design."""

import math
from typing import NamedTuple

import numpy as np

from panelglm._design import Design, Floats, Ints
from panelglm._errors import DataError, ModelError
from panelglm._families import UNBOUNDED
from panelglm._kernels import GRADIENT, core
from panelglm._models.layout import thresholds_by_row, thresholds_cross
from panelglm._models.quadrature import hermite_rule
from panelglm._results.state import State

MOST_STEPS = 2000  # each side of zero; they fall short only where the sd is in the hundreds
BLOCK = 2**15  # rows times nodes that are worked out at once


class Predictors(NamedTuple):
    """`eta` is slots by rows for a multinomial, and one row of values otherwise."""

    eta: Floats
    second: Floats | None  # the zero part's predictor, or thresholds by rows
    log_shape: float
    # Of the random effects that remain to be integrated over: a variance for each row, which in
    # a multinomial is 1 or 0 and multiplies `root` root'.
    variance: Floats | None = None
    root: Floats | None = None

    def take(self, rows: Ints) -> "Predictors":
        """Those rows, with nothing left to integrate over."""
        second = self.second
        if second is not None and second.shape[-1] > 1:
            second = second[..., rows]
        return Predictors(self.eta[:, rows], second, self.log_shape)


def fixed_predictors(state: State, design: Design, parameters: Floats) -> Predictors:
    family, rows = state.family, design.rows
    coefficients = parameters[: len(state.estimates.names)]
    second = None
    if family.kind == "multinomial":
        blocks = coefficients.reshape(family.slots, len(coefficients) // family.slots)
        return Predictors(np.array([design.main.linear(b, rows) for b in blocks]), None, 0.0)
    if design.zero is not None:
        split = len(coefficients) - len(design.zero.labels)
        coefficients, second = coefficients[:split], design.zero.linear(coefficients[split:], rows)
    elif family.kind == "ordinal" and design.strata is None:
        second = thresholds_by_row(
            design, state.options.thresholds, state.target.levels, coefficients
        )
        coefficients = coefficients[len(coefficients) - len(design.main.columns) :]
    return Predictors(
        design.main.linear(coefficients, rows)[None], second, state.log_shape(parameters)
    )


def predictors(state: State, design: Design, parameters: Floats, effects: str) -> Predictors:
    """With the groups' effects "estimated", "zero", or left to "average" over."""
    fixed = fixed_predictors(state, design, parameters)
    if effects == "zero":
        return fixed
    eta, variance, root = fixed.eta, np.zeros(design.rows), None
    for grouping in design.absorbed:
        if (grouping.codes < 0).any():
            raise DataError(
                f"{int((grouping.codes < 0).sum())} rows have a level of {grouping.name!r} that "
                "the fit has not seen, so it has no intercept for them; drop those rows, or "
                f"use (1 | {grouping.name})."
            )
        eta += state.effects[grouping.name].to_numpy()[grouping.codes, 0]
    for term, covariance in zip(design.random, state.estimates.covariances, strict=True):
        codes, matrix = term.group.codes, term.matrix
        known = (codes >= 0) & (effects == "estimated")
        root = covariance.root(state.variance_parameters(parameters))
        z = np.array([np.ones(design.rows)] * matrix.intercept + list(matrix.columns))
        by_level = state.family.kind == "multinomial"
        if known.any():
            own = state.effects[covariance.group].to_numpy()[codes].T * known
            eta += own if by_level else (own * z).sum(axis=0)
        variance += ~known * (1.0 if by_level else ((root.T @ z) ** 2).sum(axis=0))
    return fixed._replace(variance=variance, root=root) if variance.any() else fixed


def thresholds_around(y: Floats, cuts: Floats) -> tuple[Floats, Floats]:
    """The ordinal family's second and third slots."""
    level, rows = y.astype(np.intp), np.arange(len(y)) if cuts.shape[1] > 1 else 0
    return cuts[np.minimum(level, len(cuts) - 1), rows], cuts[np.maximum(level - 1, 0), rows]


def kernel_slots(state: State, at: Predictors, y: Floats) -> Floats:
    """The predictors as the family's kernel takes them."""
    slots = list(np.clip(at.eta, -1e20, 1e20) if state.family.link in UNBOUNDED else at.eta)
    if at.second is not None:
        slots += thresholds_around(y, at.second) if state.family.categorical else [at.second]
    if state.family.shaped:
        slots.append(np.full(len(y), at.log_shape))
    return np.array(slots)


def zero_chance(state: State, at: Predictors) -> Floats:
    """The log of the count part's own chance of a zero."""
    family = state.family._replace(kind="count" if state.family.shaped else "glm")
    zeros = np.zeros(at.eta.shape[1])
    slots = np.array([at.eta[0].clip(-1e20, 1e20), zeros + at.log_shape][: family.slots])
    return core.family_derivatives(family.kernel, zeros, None, slots, GRADIENT)[0]


def _mean_given_effects(state: State, at: Predictors) -> Floats:
    family = state.family
    if family.kind == "multinomial":
        eta = np.insert(at.eta, state.target.base, 0.0, axis=0)
        odds = np.exp(eta - eta.max(axis=0))
        return odds / odds.sum(axis=0)
    if family.kind == "ordinal":
        assert at.second is not None
        if thresholds_cross(at.second).any():
            raise ModelError(
                "The thresholds cross in some rows, where the nominal terms would give a negative "
                "probability; keep to the range of the data, or use fewer nominal terms."
            )
        below = core.inverse_link(family.kernel[1], at.second - at.eta)[0]
        return np.maximum(np.diff(below, axis=0, prepend=0.0, append=1.0), 0.0)
    mean = core.inverse_link(family.kernel[1], at.eta)[0]
    if at.second is None:
        return mean
    if family.kind == "hurdle":
        positive = -np.expm1(zero_chance(state, at))
        mean = np.where(positive > 1e-70, mean / np.maximum(positive, 1e-70), 1.0)
    counted = core.inverse_link("LOGIT", at.second if family.kind == "hurdle" else -at.second)[0]
    return np.where(counted > 0, mean, 0.0) * counted  # a certain zero outweighs an infinite count


def _trapezoid_rule(state: State, sd: float) -> tuple[Floats, Floats]:
    """For a standard normal, with steps short beside the inverse link's nearest pole."""
    reach = min(7.5 + sd * state.family.two_part, 37.0)  # a count's mean grows as exp(sd * node)
    step = min(0.7, (0.3 if state.family.link == "cauchit" else 0.45) / sd)
    half = min(math.ceil(reach / step), MOST_STEPS)
    nodes = np.linspace(-reach, reach, 2 * half + 1)
    return nodes[None], np.exp(-(nodes**2) / 2)


def _multinomial_rule(root: Floats) -> tuple[Floats, Floats]:
    """The effects at each node, and the nodes' weights."""
    if len(root) <= 4:
        count = int(min(20 + 15 * np.abs(root).max() ** 2, 151, 30_000 ** (1 / len(root))))
        nodes, weights, _ = hermite_rule(count, len(root))
        return root @ nodes.T, weights
    from scipy.stats import norm, qmc  # a grid would have too few nodes an axis

    points = qmc.Sobol(len(root), scramble=False).random_base2(14) + 2.0**-15
    return root @ norm.ppf(points).T, np.ones(len(points))


def _averaged(state: State, at: Predictors, rows: Ints, sd: Floats) -> Floats:
    """The mean outcome of those rows, integrated over effects with those standard deviations."""
    if state.family.kind == "multinomial":
        assert at.root is not None
        nodes, weights = _multinomial_rule(at.root)
    else:
        nodes, weights = _trapezoid_rule(state, float(sd.max()))
    means, count = [], max(BLOCK // len(weights), 1)
    for first in range(0, len(rows), count):
        part = slice(first, first + count)
        grid = at.take(rows[part].repeat(len(weights)))
        shifts = (nodes[:, None] * sd[part, None]).reshape(len(nodes), -1)
        values = _mean_given_effects(state, grid._replace(eta=grid.eta + shifts))
        means.append(values.reshape(len(values), -1, len(weights)) @ weights)
    return np.hstack(means) / weights.sum()


def mean_outcome(state: State, at: Predictors) -> Floats:
    """Levels by rows for ordinal and multinomial outcomes, else one row of means."""
    if at.variance is None or state.family.link == "identity":
        return _mean_given_effects(state, at)
    if state.family.link == "log" and state.family.kind != "hurdle":
        return _mean_given_effects(state, at._replace(eta=at.eta + at.variance / 2))
    mean, uncertain = _mean_given_effects(state, at), np.flatnonzero(at.variance)
    sd = np.sqrt(at.variance[uncertain])
    octaves = np.frexp(np.maximum(sd, 0.5))[1]  # one far row must not make every row's rule long
    for octave in np.unique(octaves):
        alike = octaves == octave
        mean[:, uncertain[alike]] = _averaged(state, at, uncertain[alike], sd[alike])
    return mean
