"""The linear predictors and expected outcomes that a parameter vector gives on a design."""

import math
from typing import NamedTuple

import numpy as np

from panelglm._design import Design, Floats
from panelglm._errors import DataError, ModelError
from panelglm._kernels import GRADIENT, core
from panelglm._models.layout import NO_TERMS, threshold_structure
from panelglm._models.quadrature import hermite_rule
from panelglm._results.state import State


class Predictors(NamedTuple):
    """`eta` is slots by rows for a multinomial, and one row of values otherwise."""

    eta: Floats
    second: Floats | None  # the zero part's predictor, or thresholds by rows
    log_shape: float
    # Of the random effects that remain to be integrated over: a variance for each row, which in
    # a multinomial is 1 or 0 and multiplies `root` root'.
    variance: Floats | None = None
    root: Floats | None = None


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
        structure = threshold_structure(state.options.thresholds, state.target.levels)[1]
        split = len(coefficients) - len(design.main.columns)
        cuts = structure @ coefficients[:split].reshape(-1, structure.shape[1]).T
        nominal = design.nominal or NO_TERMS
        width = rows if nominal.columns else 1
        coefficients, second = (
            coefficients[split:],
            np.array([nominal.linear(c, width) for c in cuts]),
        )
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
                f"{int((grouping.codes < 0).sum())} rows have a level of {grouping.name!r} that the "
                "fit has not seen, so it has no intercept for them; drop those rows, or use "
                f"(1 | {grouping.name})."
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
    slots = list(np.clip(at.eta, -1e6, 1e6) if state.family.link != "identity" else at.eta)
    if at.second is not None:
        slots += thresholds_around(y, at.second) if state.family.categorical else [at.second]
    if state.family.shaped:
        slots.append(np.full(len(y), at.log_shape))
    return np.array(slots)


def zero_chance(state: State, at: Predictors) -> Floats:
    """The log of the count part's own chance of a zero."""
    family = state.family._replace(kind="count" if state.family.shaped else "glm")
    zeros = np.zeros(at.eta.shape[1])
    slots = np.array([at.eta[0], zeros + at.log_shape][: family.slots])
    return core.family_derivatives(family, zeros, None, slots, GRADIENT)[0]


def _mean_given_effects(state: State, at: Predictors) -> Floats:
    family = state.family
    if family.kind == "multinomial":
        eta = np.insert(at.eta, state.target.base, 0.0, axis=0)
        odds = np.exp(eta - eta.max(axis=0))
        return odds / odds.sum(axis=0)
    if family.kind == "ordinal":
        assert at.second is not None
        if (np.diff(at.second, axis=0) < -1e-7).any():
            raise ModelError(
                "The thresholds cross in some rows, where the nominal terms would give a negative "
                "probability; keep to the range of the data, or use fewer nominal terms."
            )
        below = core.inverse_link(family.link, at.second - at.eta)[0]
        return np.maximum(np.diff(below, axis=0, prepend=0.0, append=1.0), 0.0)
    mean = core.inverse_link(family.link, at.eta)[0]
    if at.second is None:
        return mean
    if family.kind == "inflated":
        return mean * core.inverse_link("logit", -at.second)[0]
    positive = -np.expm1(zero_chance(state, at))
    truncated = np.where(positive > 1e-70, mean / np.maximum(positive, 1e-70), 1.0)
    return truncated * core.inverse_link("logit", at.second)[0]


def mean_outcome(state: State, at: Predictors) -> Floats:
    """Levels by rows for ordinal and multinomial outcomes, else one row of means."""
    if at.variance is None or state.family.link == "identity":
        return _mean_given_effects(state, at)
    if state.family.link == "log" and state.family.kind != "hurdle":
        return _mean_given_effects(state, at._replace(eta=at.eta + at.variance / 2))
    sd = np.sqrt(at.variance)
    if state.family.kind == "multinomial":
        assert at.root is not None
        count = int(min(20 + 15 * np.abs(at.root).max() ** 2, 151, 30_000 ** (1 / len(at.root))))
        nodes, weights, _ = hermite_rule(count, len(at.root))
        shifts = (nodes @ at.root.T)[:, :, None]
    else:
        # The trapezoid rule, with steps short beside the inverse link's nearest pole.
        widest = float(sd.max())
        step = min(0.7, (0.3 if state.family.link == "cauchit" else 0.45) / widest)
        half = math.ceil((7.5 + widest * state.family.two_part) / step)
        shifts = step * np.arange(-half, half + 1)
        weights = np.exp(-(shifts**2) / 2)
    total = sum(
        weight * _mean_given_effects(state, at._replace(eta=at.eta + shift * sd))
        for shift, weight in zip(shifts, weights, strict=True)
    )
    return np.asarray(total / weights.sum())
