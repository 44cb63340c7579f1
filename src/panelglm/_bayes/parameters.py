"""The user's parameters as functions of the solver's theta, with their default priors."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from panelglm._bayes.priors import Prior, rounded
from panelglm._design import Floats, Matrix
from panelglm._families import DISTRIBUTIONS, KERNEL_LINKS, UNBOUNDED
from panelglm._inference.variances import sd_name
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
    uncentred: Prior | None = None  # an intercept sd's default, beside the user's own LKJ prior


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
    slope = core.inverse_link(KERNEL_LINKS[link], near_link(link, [outcome.mean]))[1, 0]
    return _spread(model, outcome.y) / abs(float(slope))


def threshold_count(model: Model) -> int:
    """How many parameters set the thresholds, for the intercept and for each nominal column."""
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
    unit, found, ordinal = predictor_unit(model), list[Parameter](), family.kind == "ordinal"
    for matrix, part, copies in _runs(model):
        if matrix is None:
            continue
        kind, width, first = "normal", WIDTH * unit, len(found)
        location = _intercept_location(model, part) if model.design.strata is None else 0.0
        intercept, shifts = model.layout.bases[part].intercept, np.ones(1)
        defaults: list[tuple[Prior, Floats | None]] = []
        if ordinal:
            shifts = threshold_structure(model.options.thresholds, model.outcome.levels)[2]
        for k in range(copies if intercept and (part or not ordinal) else 0):
            moved = _at_means(model, matrix.columns, transform[first + copies + k :: copies])
            if ordinal:  # whose slopes come last, and are taken from the thresholds
                main = model.design.main.columns
                moved -= shifts[k] * _at_means(model, main, transform[len(names) - len(main) :])
            centred = (transform[first + k] + moved)[None] if moved.any() else None
            defaults.append((rounded("student_t", location * shifts[k], width), centred))
        if not intercept and model.design.strata is None:
            # The columns must then carry the response's level as well as its variation.
            kind, width = "student_t", math.hypot(width, location)
        for column in matrix.columns:
            defaults += [(rounded(kind, 0.0, width / _spread(model, column)), None)] * copies
        plateau = family.kind == "inflated" and part == 1
        found += [
            Parameter(names[j], SUM, transform[j][None], default, 1.0, centred, plateau)
            for j, (default, centred) in enumerate(defaults, first)
        ]
    return found


def _at_means(model: Model, columns: tuple[Floats, ...], slopes: Floats) -> Floats:
    """What the columns add at their means, where the first of `slopes` are theirs."""
    means = [np.average(column, weights=model.outcome.weights) for column in columns]
    return np.tensordot(np.array(means, float), slopes[: len(columns)], 1)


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
    width, group = WIDTH * predictor_unit(model), covariance.group
    names = [sd_name(group, label) for label in covariance.labels]
    found = [
        Parameter(name, LENGTH, own, rounded("student_t", 0.0, width / spread))
        for name, own, spread in zip(names, sums, spreads, strict=True)
    ]
    tied = matrix.columns[: model.design.random[0].blocks[0] - 1] if matrix.intercept else ()
    if tied:
        # The intercept varies at zero, which may lie far outside a slope's column, as with years.
        reach = math.hypot(1.0, *_at_means(model, tied, np.diag(np.reciprocal(spreads[1:]))))
        found[0] = found[0]._replace(
            centred=sums[0] + _at_means(model, tied, sums[1:]),
            uncentred=rounded("student_t", 0.0, width * reach),
        )
    return found


def correlations(model: Model, thetas: Floats) -> dict[str, Floats]:
    """By name, for each row of `thetas`."""
    if not isinstance(model, Random):
        return {}
    group, labels, cells = model.covariances[0][:3]
    roots = [sd.sums @ thetas.T for sd in deviations(model)]
    roots = [root / np.linalg.norm(root, axis=0) for root in roots]
    return {
        f"cor({labels[b]}, {labels[a]} | {group})": (roots[a] * roots[b]).sum(axis=0)
        for a, b in cells
        if a != b
    }


def parameters(model: Model) -> list[Parameter]:
    """A column that has another parameter's name, or an ArviZ axis's, is back-quoted."""
    others = shape(model) + deviations(model)
    taken = {"chain", "draw", *(other.name for other in others)}
    own = [p._replace(name=f"`{p.name}`") if p.name in taken else p for p in coefficients(model)]
    return own + others
