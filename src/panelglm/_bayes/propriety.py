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
        _check_separation(likelihood, parameters, coefficients)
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
    likelihood: Likelihood, parameters: list[Parameter], flat: list[Parameter]
) -> None:
    """With the other parameters held in by their defaults, does the density level off?"""
    remarks = {p.name: "" for p in parameters}
    priors = {p.name: p.default for p in parameters if p.sums.any()} | {p.name: FLAT for p in flat}
    target = Target(likelihood, parameters, Choice(priors, remarks), ordered=False)
    solution = target.climb(target.coordinates(likelihood.start))
    if solution.status == INVALID or not np.isfinite(solution.information).all():
        return  # at the edge of the means' range, which is not at infinity
    sizes, axes = np.linalg.eigh(solution.information)
    level = np.abs(sizes) < max(LEVEL, 1e-11 * np.abs(sizes).max())
    if level.any():
        shares = [((p.sums @ axes) ** 2)[0] for p in flat]
        moving = [
            p.name
            for p, share in zip(flat, shares, strict=True)
            if share[level].sum() > 1e-6 * share.sum()
        ]
        raise ModelError(
            f"Separation: {listed(moving or [p.name for p in flat])} predict some outcomes "
            "perfectly, so with flat priors the posterior is improper. Give them proper priors, "
            'such as "normal(0, 2.5)", or leave the defaults.'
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
