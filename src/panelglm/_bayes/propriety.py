"""Flat priors under which the posterior has no finite mass."""

import numpy as np

from panelglm._bayes.choice import Choice
from panelglm._bayes.density import PosteriorDensity
from panelglm._bayes.likelihood import SampledLikelihood
from panelglm._bayes.parameters import Form, Quantity
from panelglm._bayes.priors import FLAT
from panelglm._design import MAIN, Grouping
from panelglm._effects.groups import arrange
from panelglm._errors import ModelError, listed
from panelglm._estimation.model import Model
from panelglm._kernels import INVALID

LEVEL = 1e-6  # curvature: an sd of 1,000 logits for each sd of a column


def check_proper(likelihood: SampledLikelihood, parameters: list[Quantity], choice: Choice) -> None:
    model = likelihood.model
    flat = [p for p in parameters if choice.priors.get(p.name) == FLAT]
    coefficients = [p for p in flat if p.form == Form.SUM]
    names = {p.name for p in coefficients}
    positions = {j for j, p in enumerate(parameters) if p.name in names}
    if coefficients and model.family.link.unbounded:
        _check_separation(likelihood, parameters, coefficients, choice)
    factors = zip(model.parameters.covariances, model.design.groupings, strict=False)
    owners = {own.sd_name(a): group for own, group in factors for a in range(len(own.labels))}
    for parameter in flat:
        if parameter.form == Form.LENGTH:
            spare, what = (
                _spare_groups(model, owners[parameter.name], positions),
                "informative groups",
            )
        elif parameter.form == Form.EXPONENTIAL:
            spare, what = model.outcome.nobs - len(coefficients), "rows"
        else:
            continue
        if spare < 2:
            raise ModelError(
                f"With so few {what}, a flat prior on {parameter.name!r} makes the posterior "
                f'improper; use one such as "{parameter.default}".'
            )


def _check_separation(
    likelihood: SampledLikelihood, parameters: list[Quantity], flat: list[Quantity], choice: Choice
) -> None:
    """With the other parameters held in by their defaults, does the density level off?

    A default for an intercept at the columns' means would hold the slopes in too, by an accident of
    the centring, so it counts as flat.
    """
    priors = {p.name: p.default for p in parameters if p.sums.any()}
    loose = [p for p in parameters if p.name in choice.centred and p.form == Form.SUM]
    priors |= {p.name: FLAT for p in flat + loose if not p.levels_off}
    centred = {name for name, prior in priors.items() if prior != FLAT}
    target = PosteriorDensity(likelihood, parameters, Choice(priors, {}, centred), ordered=False)
    solution = target.climb(target.coordinates(likelihood.start))
    if solution.status == INVALID or not np.isfinite(solution.information).all():
        return  # at the edge of the means' range, which is not at infinity
    sizes, axes = np.linalg.eigh(solution.information)
    level = axes[:, np.abs(sizes) < max(LEVEL, 1e-11 * np.abs(sizes).max())]
    distance = np.linalg.norm(solution.params)
    if likelihood.model.family.link.heavy_tails and distance > 1e3:
        level = solution.params[:, None] / distance  # too far out for differences to show the bend
    moving = [
        p.name for p in flat if np.linalg.norm(p.sums @ level) > 1e-3 * np.linalg.norm(p.sums)
    ]
    if moving:
        raise ModelError(
            f"Separation: {listed(moving)} predict some outcomes perfectly, and a flat prior on "
            "an infinite coefficient is improper. Give them proper priors, such as "
            '"normal(0, 2.5)", or leave the defaults.'
        )


def _spare_groups(model: Model, group: Grouping, flat: set[int]) -> int:
    """Each group that pins its effect costs the likelihood a power of the sd, and each flat
    coefficient that is constant within groups gives one back."""
    groups, rows = arrange(group), model.rows
    pinned = model.family.pins_effect(*groups.summarise(rows.y, rows.weights)[1:])
    between = sum(
        np.array_equal(*groups.summarise(column)[1:])
        for block, j, column in model.parameters.columns(model.design)
        if j in flat and block.part == MAIN and block.level is None
    )
    return int(pinned.sum()) - between - bool(model.design.main.intercept and flat)
