"""What a model gives `table`, through its `_table_column()`."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from panelglm._errors import ModelError
from panelglm._inference.intervals import Meaning, ratio_meanings
from panelglm._inference.variances import variances
from panelglm._report import facts
from panelglm._results import null
from panelglm._results.coefficients import coefficients, theta, wald_table
from panelglm._results.fitted import Fitted, Specification


class LikelihoodRow(NamedTuple):
    name: str  # likelihoods of different names never share a row
    value: float
    criteria: dict[str, float]  # AIC and BIC, where they mean something
    data: tuple[str, bytes]  # the response and the rows
    fixed_part: frozenset[str] | None  # which a REML likelihood depends on


@dataclass(frozen=True)
class Column:
    """`coefficients` has a row a term: estimate, se, lower, upper (95%) and p_value (or NaN)."""

    coefficients: pd.DataFrame
    description: dict[str, str]  # Response, Family, Effects, Std. errors
    counts: dict[str, float]
    variances: dict[str, float] = field(default_factory=dict)  # sds, correlations and theta
    statistics: dict[str, float] = field(default_factory=dict)
    likelihood: LikelihoodRow | None = None
    notes: tuple[str, ...] = ()  # printed under the table, after the column's name
    meanings: dict[str, Meaning] = field(default_factory=dict)  # of exp(coefficient), if it has one


def describe(fitted: Specification, nobs: int, coefficients: pd.DataFrame) -> Column:
    """The part that does not depend on how the model was estimated."""
    family, sample = fitted.family, fitted.sample
    description = {
        "Response": fitted.target.name,
        "Family": f"{family.name} ({family.link.name})",
        "Effects": fitted.effects.short_title,
    }
    counts: dict[str, float] = {"Rows": nobs}
    for name, total in sample.groups.items():
        counts[f"Groups: {name}"] = total
        if sample.uninformative[name]:
            counts[f"Informative groups: {name}"] = total - sample.uninformative[name]
    try:
        meanings = ratio_meanings(fitted)
    except ModelError:  # such a column may still stand beside others that have ratios
        meanings = {}
    return Column(coefficients, description, counts, meanings=meanings)


def fit_column(fitted: Fitted) -> Column:
    estimates, statistics = fitted.estimates, {}
    column = describe(fitted, estimates.nobs, wald_table(fitted))
    if fitted.knows(null.deviance, null.null_deviance, null.df_null) and (
        r2 := null.r_squared(fitted)
    ):
        name = "within " * fitted.effects.has_unit_effects + "R-squared"
        statistics = {name[0].upper() + name[1:]: r2[0], f"Adjusted {name}": r2[1]}
    clusters = estimates.covariance.clusters
    return replace(
        column,
        description={**column.description, "Std. errors": facts.covariance_name(fitted, False)},
        counts=column.counts | {f"Clusters: {name}": n for name, n in clusters.items()},
        variances=_variances(fitted),
        statistics=statistics,
        likelihood=_likelihood(fitted),
        notes=() if estimates.converged else ("did not converge.",),
    )


def _variances(fitted: Fitted) -> dict[str, float]:
    values, dispersion = {}, fitted.estimates.dispersion
    if fitted.parameters.covariances:
        values = variances(fitted, 0.95, "wald")["estimate"].to_dict()
    elif dispersion is not None:
        name, power = fitted.family.dispersion_scale()
        values = {name: dispersion**power}
    return values | ({"theta": own[0]} if (own := theta(fitted)) else {})


def _likelihood(fitted: Fitted) -> LikelihoodRow | None:
    family, effects, estimates = fitted.family, fitted.effects, fitted.estimates
    if math.isnan(estimates.loglik):
        return None
    removed = effects.removed(family, fitted.sample.groups) or ("",)
    kept = np.array(fitted.parameters.names)[~np.isnan(coefficients(fitted))]
    return LikelihoodRow(
        facts.likelihood_name(fitted) + removed[0],
        estimates.loglik,
        dict(zip(("AIC", "BIC"), fitted.criteria, strict=True))
        if effects.has_criteria(family)
        else {},
        (fitted.target.name, np.packbits(fitted.sample.used).tobytes()),
        frozenset(kept) if fitted.options.reml else None,
    )
