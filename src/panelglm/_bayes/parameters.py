"""The parameters on the user's scale, as functions of the solver's theta, with their default priors."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from panelglm._bayes.priors import Prior, rounded
from panelglm._design import INTERCEPT, Floats, Matrix
from panelglm._families import DISTRIBUTIONS, UNBOUNDED
from panelglm._kernels import core
from panelglm._models.layout import second_matrix, threshold_structure
from panelglm._models.model import Model
from panelglm._models.pooled import Pooled
from panelglm._models.random import Random
from panelglm._models.starts import near_link

# How a quantity is made from its sums of theta, as in posterior.pxi.
SUM, POSITIVE_SUM, EXPONENTIAL, LENGTH = range(4)
WIDTH = 2.5  # of the default priors, in units of the predictor


class Parameter(NamedTuple):
    name: str
    form: int
    sums: Floats  # rows by theta
    default: Prior
    factor: float = 1.0
    centred: Floats | None = None  # the sums that the default is for, where they differ
    levels_off: bool = False  # the likelihood has a positive limit, so a flat prior is improper


def _spread(model: Model, values: Floats) -> float:
    """The weighted sd; the size, of something constant."""
    weights = model.outcome.weights
    mean = np.average(values, weights=weights)
    sd = math.sqrt(np.average((values - mean) ** 2, weights=weights))
    return sd if sd > 1e-13 * abs(mean) else abs(float(mean)) or 1.0


def predictor_unit(model: Model) -> float:
    """One on the scale of logs and logits; else what moves the mean by the response's sd."""
    link, outcome, offset = model.family.link, model.outcome, model.design.main.offset
    if link in UNBOUNDED:
        return 1.0
    if link == "identity":
        return _spread(model, outcome.y if offset is None else outcome.y - offset)
    slope = core.inverse_link(link, near_link(link, [outcome.mean]))[1, 0]
    return _spread(model, outcome.y) / abs(float(slope))


def threshold_count(model: Model) -> int:
    """How many parameters set the thresholds at the means of any nominal columns."""
    if model.family.kind != "ordinal":
        return 0
    return len(threshold_structure(model.options.thresholds, model.outcome.levels)[0])


def _runs(model: Model) -> Iterator[tuple[Matrix | None, int, int]]:
    """The coefficients in order: each matrix, which basis it has, and the copies of a column."""
    family, design = model.family, model.design
    second = second_matrix(family, design)
    if family.kind == "ordinal":
        yield from ((second, 1, threshold_count(model)), (design.main, 0, 1))
    elif family.kind == "multinomial":
        yield from [(design.main, 0, 1)] * family.slots
    else:
        yield from ((design.main, 0, 1), (second, 1, 1))


def _intercept_location(model: Model, part: int) -> float:
    family, design = model.family, model.design
    if family.link in DISTRIBUTIONS or part:
        offset = (design.zero if part and design.zero else design.main).offset
        sign = 1 if family.kind == "ordinal" else -1
        return 0.0 if offset is None else sign * float(offset.mean())
    if family.linear and design.main.offset is not None:
        return model.outcome.mean - float(design.main.offset.mean())
    return float(
        Pooled(family, design, model.outcome, model.options, model.layout.bases).neutral()[0]
    )


def coefficients(model: Model) -> list[Parameter]:
    """Aliased ones included, whose sums are zero."""
    family, names, transform = model.family, model.layout.names, model.transform()
    unit, found, position = predictor_unit(model), list[Parameter](), 0
    identity = np.eye(transform.shape[1]) * model.response_scale

    def add(default: Prior, part: int, centred: Floats | None = None) -> None:
        sums = transform[len(found)][None]
        centred = None if centred is None or np.array_equal(centred, sums) else centred
        plateau = family.kind == "inflated" and part == 1
        found.append(Parameter(names[len(found)], SUM, sums, default, 1.0, centred, plateau))

    for matrix, part, copies in _runs(model):
        if matrix is None:
            continue
        basis, kind, width = model.layout.bases[part], "normal", WIDTH * unit
        intercept = basis.intercept and (family.kind != "ordinal" or part == 1)
        location = _intercept_location(model, part) if model.design.strata is None else 0.0
        shifts = np.ones(1)
        if family.kind == "ordinal":
            shifts = threshold_structure(model.options.thresholds, model.outcome.levels)[2]
        for k in range(copies * intercept):
            prior = rounded("student_t", location * shifts[k], width)
            add(prior, part, identity[position + k][None])
        if not basis.intercept and model.design.strata is None:
            # The columns must then carry the response's level as well as its variation.
            kind, width = "student_t", math.hypot(width, location)
        for column in matrix.columns:
            for _ in range(copies):
                add(rounded(kind, 0.0, width / _spread(model, column)), part)
        position += copies * (len(basis.columns) + intercept)
    return found


def shape(model: Model) -> list[Parameter]:
    family, outcome = model.family, model.outcome
    if not family.shaped:
        return []
    sums = np.eye(1, model.layout.size + model.extra, model.layout.size - 1)
    if family.has_theta:
        return [Parameter("theta", EXPONENTIAL, sums, Prior("cauchy", (0.0, 5.0)), levels_off=True)]
    if family.name == "gaussian":
        spread = predictor_unit(model) if family.linear else _spread(model, outcome.y)
        spread *= math.sqrt(outcome.total_weight / outcome.nobs)
        prior = rounded("student_t", 0.0, WIDTH * spread)
        return [Parameter("sigma", EXPONENTIAL, sums / 2, prior, model.response_scale)]
    typical = 1.0 if family.name == "gamma" else 1 / outcome.mean
    return [Parameter("dispersion", EXPONENTIAL, sums, rounded("student_t", 0.0, WIDTH * typical))]


def deviations(model: Model) -> list[Parameter]:
    """The sd of an effect is the length of its row in the root of the covariance."""
    if not isinstance(model, Random):
        return []
    covariance, matrix = model.covariances[0], model.design.random[0].matrix
    count, size = len(covariance.labels), model.layout.size + model.extra
    sums = np.zeros((count, count, size))
    for k, (a, b) in enumerate(covariance.cells, model.layout.size):
        sums[:, b, k] = covariance.transform[:, a]
    spreads = [1.0] * (count - len(matrix.columns)) + [_spread(model, c) for c in matrix.columns]
    # The intercept varies at zero, which may lie far outside the slopes' columns.
    if matrix.intercept and matrix.columns:
        spreads[0] = model.response_scale / float(np.linalg.norm(covariance.transform[0]))
    width = WIDTH * predictor_unit(model)
    group = covariance.group
    names = [f"sd({group})" if x == INTERCEPT else f"sd({group}: {x})" for x in covariance.labels]
    return [
        Parameter(name, LENGTH, own, rounded("student_t", 0.0, width / spread))
        for name, own, spread in zip(names, sums, spreads, strict=True)
    ]


def correlations(model: Model, thetas: Floats) -> dict[str, Floats]:
    """By name, for each row of `thetas`."""
    if not isinstance(model, Random):
        return {}
    group, labels, cells = model.covariances[0][:3]
    roots = [sd.sums @ thetas.T for sd in deviations(model)]
    roots = [root / np.linalg.norm(root, axis=0) for root in roots]
    return {
        f"cor({group}: {labels[b]}, {labels[a]})": (roots[a] * roots[b]).sum(axis=0)
        for a, b in cells
        if a != b
    }


def parameters(model: Model) -> list[Parameter]:
    """A column that has another parameter's name, or an ArviZ axis's, is back-quoted."""
    others = shape(model) + deviations(model)
    taken = {"chain", "draw", *(other.name for other in others)}
    own = [p._replace(name=f"`{p.name}`") if p.name in taken else p for p in coefficients(model)]
    return own + others
