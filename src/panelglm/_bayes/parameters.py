"""The user's parameters as functions of the solver's params, with their default priors."""

import math
from typing import NamedTuple

import numpy as np

from panelglm._bayes.priors import Prior, rounded
from panelglm._bayes.spreads import column_spreads, effect_spreads, predictor_unit, spread
from panelglm._design import MAIN, SHAPE, Floats
from panelglm._estimation.model import Model
from panelglm._estimation.starts import offset_level
from panelglm._kernels import core
from panelglm._parameters import Block

Form = core.Form  # how a quantity is made from its sums of the params
WIDTH = 2.5  # of the default priors, in units of the predictor


class Quantity(NamedTuple):
    name: str
    form: int
    sums: Floats  # rows by params
    default: Prior
    factor: float = 1.0
    centred: Floats | None = None  # the sums that the default is for, where they differ
    levels_off: bool = False  # the likelihood has a positive limit, so a flat prior is improper
    uncentred: Prior | None = None  # an intercept sd's default, beside the user's own LKJ prior


def _level(model: Model, block: Block) -> float:
    """Of a block's predictor: where its intercept would be without slopes, if it had one."""
    family, design = model.family, model.design
    if not model.effects.own_intercept:
        return 0.0
    if block.shift is not None:
        return 0.0 if design.main.offset is None else block.shift * float(design.main.offset.mean())
    offset = design.parts[block.part].offset
    if block.part == SHAPE and family.in_response_units:
        return math.log(predictor_unit(model)) - (0.0 if offset is None else float(offset.mean()))
    if block.part != MAIN or (family.link.distribution and family.has_classes):
        return 0.0 if offset is None else -float(offset.mean())
    if family.in_response_units and offset is not None:
        return model.outcome.mean - float(offset.mean())
    return float(family.baselines(model.outcome, offset_level(model))[0])


def coefficients(model: Model) -> list[Quantity]:
    """Aliased ones included, whose sums are zero."""
    design, transform, blocks = model.design, model.layout.transform, model.parameters.blocks
    unit, found = predictor_unit(model), {}
    spreads = {part: column_spreads(model, part) for part in model.layout.bases}

    main = model.parameters.of(MAIN)[0]
    plateaus = model.family.plateaus + (SHAPE,) * bool(model.family.bounded_parameters)

    def at_means(block: Block) -> Floats:
        return _at_means(model, design.part(block.part).columns, transform[block.slopes])

    for block in blocks:
        kind, width, location = (
            "normal",
            WIDTH * (1.0 if block.part == SHAPE else unit),
            _level(model, block),
        )
        defaults: list[tuple[Prior, Floats | None]] = []
        if block.intercept:  # the main slopes are taken from any thresholds
            moved = at_means(block) - (block.shift * at_means(main) if block.shift else 0.0)
            centred = (transform[block.positions.start] + moved)[None] if moved.any() else None
            defaults.append((rounded("student_t", location, width), centred))
        elif model.effects.own_intercept and not model.layout.bases[block.part].intercept:
            # The columns must then carry the response's level as well as its variation.
            kind, width = "student_t", math.hypot(width, location)
        defaults += [(rounded(kind, 0.0, width / own), None) for own in spreads[block.part]]
        for j, (default, centred) in zip(block.positions, defaults, strict=True):
            name, plateau = model.parameters.names[j], block.part in plateaus
            found[j] = Quantity(name, Form.SUM, transform[j][None], default, 1.0, centred, plateau)
    return [found[j] for j in sorted(found)]


def _at_means(model: Model, columns: tuple[Floats, ...], slopes: Floats) -> Floats:
    """What the columns add at their means, where the first of `slopes` are theirs."""
    means = [np.average(column, weights=model.rows.weights) for column in columns]
    return np.tensordot(np.array(means, float), slopes[: len(columns)], 1)


def shape(model: Model) -> list[Quantity]:
    family, sums = model.family, np.eye(1, model.layout.size, model.layout.coefficients)
    if family.has_one_theta:  # a simpler family may lie at the end of its range
        prior = Prior("cauchy", (0.0, 5.0))
        return [
            Quantity(
                "theta", Form.EXPONENTIAL, sums, prior, levels_off=family.bounded_parameters > 0
            )
        ]
    if not family.dispersed:
        return []
    sd = predictor_unit(model) if family.linear else spread(model, model.rows.y)
    prior = rounded("student_t", 0.0, WIDTH * family.typical_dispersion(model.outcome, sd))
    name, power = family.dispersion_scale()
    name = name if power == 1 else "sigma"
    return [Quantity(name, Form.EXPONENTIAL, sums * power, prior, model.layout.scale)]


def deviations(model: Model, term: int) -> list[Quantity]:
    """The sd of an effect is the length of its row in the root of the covariance."""
    covariance, matrix = model.parameters.covariances[term], model.design.random[term].matrix
    count, size = len(covariance.labels), model.layout.size
    sums = np.zeros((count, count, size))
    for k, (a, b) in enumerate(covariance.cells, model.layout.fixed + covariance.first):
        sums[:, b, k] = covariance.transform[:, a]
    spreads = [1.0] * (count - len(matrix.columns)) + list(effect_spreads(model, matrix))
    width = WIDTH * predictor_unit(model)
    names = map(covariance.sd_name, range(count))
    found = [
        Quantity(name, Form.LENGTH, own, rounded("student_t", 0.0, width / scale))
        for name, own, scale in zip(names, sums, spreads, strict=True)
    ]
    tied = matrix.columns[: model.design.random[term].blocks[0] - 1] if matrix.intercept else ()
    if tied:
        # The intercept varies at zero, which may lie far outside a slope's column, as with years.
        reach = math.hypot(1.0, *_at_means(model, tied, np.diag(np.reciprocal(spreads[1:]))))
        found[0] = found[0]._replace(
            centred=sums[0] + _at_means(model, tied, sums[1:]),
            uncentred=rounded("student_t", 0.0, width * reach),
        )
    return found


def correlations(model: Model, params_drawn: Floats) -> dict[str, Floats]:
    """By name, for each row of `params_drawn`."""
    found: dict[str, Floats] = {}
    for term, own in enumerate(model.parameters.covariances):
        roots = [sd.sums @ params_drawn.T for sd in deviations(model, term)]
        roots = [root / np.linalg.norm(root, axis=0) for root in roots]
        found |= {
            own.correlation_name(a, b): (roots[a] * roots[b]).sum(axis=0)
            for a, b in own.cells
            if a != b
        }
    return found


def parameters(model: Model) -> list[Quantity]:
    """A column that has another parameter's name, or an ArviZ axis's, is back-quoted."""
    terms = range(len(model.design.random))
    others = shape(model) + [sd for term in terms for sd in deviations(model, term)]
    taken = {"chain", "draw", *(other.name for other in others)}
    own = [p._replace(name=f"`{p.name}`") if p.name in taken else p for p in coefficients(model)]
    return own + others
