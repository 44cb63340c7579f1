"""Flat priors under which the posterior has no finite mass."""

import numpy as np

from panelglm._bayes.choice import Choice
from panelglm._bayes.density import Target
from panelglm._bayes.likelihood import Likelihood
from panelglm._bayes.parameters import EXPONENTIAL, LENGTH, SUM, Parameter
from panelglm._bayes.priors import FLAT
from panelglm._errors import ModelError
from panelglm._families import UNBOUNDED
from panelglm._kernels import INVALID
from panelglm._models.estimate import listed
from panelglm._models.random import Random

LEVEL = 1e-6  # curvature: an sd of 1,000 logits for each sd of a column


def check_proper(likelihood: Likelihood, parameters: list[Parameter], choice: Choice) -> None:
    model = likelihood.model
    flat = [p for p in parameters if choice.priors.get(p.name) == FLAT]
    coefficients = [p for p in flat if p.form == SUM]
    if coefficients and model.family.link in UNBOUNDED:
        _check_separation(likelihood, parameters, coefficients, choice)
    for parameter in flat:
        if parameter.form == LENGTH and isinstance(model, Random):
            spare, what = _spare_groups(model, {p.name for p in coefficients}), "informative groups"
        elif parameter.form == EXPONENTIAL:
            spare, what = model.outcome.nobs - len(coefficients), "rows"
        else:
            continue
        if spare < 2:
            raise ModelError(
                f"With so few {what}, a flat prior on {parameter.name!r} makes the posterior "
                f'improper; use one such as "{parameter.default}".'
            )


def _check_separation(
    likelihood: Likelihood, parameters: list[Parameter], flat: list[Parameter], choice: Choice
) -> None:
    """With the other parameters held in by their defaults, does the density level off?

    A default for an intercept at the columns' means would hold the slopes in too, by an accident of
    the centring, so it counts as flat.
    """
    priors = {p.name: p.default for p in parameters if p.sums.any()}
    loose = [p for p in parameters if p.name in choice.centred and p.form == SUM]
    priors |= {p.name: FLAT for p in flat + loose if not p.levels_off}
    centred = {name for name, prior in priors.items() if prior != FLAT}
    target = Target(likelihood, parameters, Choice(priors, {}, centred), ordered=False)
    solution = target.climb(target.coordinates(likelihood.start))
    if solution.status == INVALID or not np.isfinite(solution.information).all():
        return  # at the edge of the means' range, which is not at infinity
    sizes, axes = np.linalg.eigh(solution.information)
    level = axes[:, np.abs(sizes) < max(LEVEL, 1e-11 * np.abs(sizes).max())]
    distance = np.linalg.norm(solution.theta)
    if likelihood.model.family.link == "cauchit" and distance > 1e3:
        level = solution.theta[:, None] / distance  # too far out for differences to show the bend
    moving = [
        p.name for p in flat if np.linalg.norm(p.sums @ level) > 1e-3 * np.linalg.norm(p.sums)
    ]
    if moving:
        raise ModelError(
            f"Separation: {listed(moving)} predict some outcomes perfectly, and a flat prior on "
            "an infinite coefficient is improper. Give them proper priors, such as "
            '"normal(0, 2.5)", or leave the defaults.'
        )


def _spare_groups(model: Random, flat: set[str]) -> int:
    """Each group that pins its effect costs the likelihood a power of the sd, and each flat
    coefficient that is constant within groups gives one back."""
    family, main, outcome = model.family, model.design.main, model.outcome
    _, low, high = model.groups.summarise(outcome.y, outcome.weights)
    pinned = low <= high
    if family.binary or family.kind == "ordinal":
        pinned = (high > 0) & (low < max(family.levels - 1, 1))
    elif family.kind == "multinomial":
        pinned = low < high
    elif family.variance == "mu":
        pinned = high > (family.kind == "hurdle")
    between = sum(
        np.array_equal(*model.groups.summarise(column)[1:])
        for name, column in zip(main.names, main.columns, strict=True)
        if {name, f"count_{name}"} & flat
    )
    return int(pinned.sum()) - between - bool(main.intercept and flat)
