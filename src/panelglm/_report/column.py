"""What a model gives `table`, through its `_table_column()`."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from panelglm._errors import ModelError
from panelglm._families import Family
from panelglm._inference.intervals import ratio_meanings
from panelglm._inference.methods import Inference
from panelglm._report import facts
from panelglm._results.state import State


class Likelihood(NamedTuple):
    name: str  # likelihoods of different names never share a row
    value: float
    criteria: dict[str, float]  # AIC and BIC, where they mean something
    data: tuple[str, bytes]  # the response and the rows
    fixed_part: frozenset[str] | None  # which a REML likelihood depends on


@dataclass(frozen=True)
class Column:
    """`coefficients` has a row a term: estimate, se, lower, upper (95%) and p_value (or NaN)."""

    coefficients: pd.DataFrame
    family: Family
    description: dict[str, str]  # Response, Family, Effects, Std. errors
    counts: dict[str, float]
    variances: dict[str, float] = field(default_factory=dict)  # sds, correlations and theta
    statistics: dict[str, float] = field(default_factory=dict)
    likelihood: Likelihood | None = None
    notes: tuple[str, ...] = ()  # printed under the table, after the column's name
    meanings: dict[str, str] = field(default_factory=dict)  # of exp(coefficient), if it has one


def describe(state: State, coefficients: pd.DataFrame) -> Column:
    """The part that does not depend on how the model was estimated."""
    family, sample = state.family, state.sample
    description = {
        "Response": state.target.name,
        "Family": f"{family.name} ({family.link})",
        "Effects": facts.EFFECTS[state.estimates.kind].removesuffix(" effects"),
    }
    counts: dict[str, float] = {"Rows": state.estimates.nobs}
    for name, total in sample.groups.items():
        counts[f"Groups: {name}"] = total
        if sample.uninformative[name]:
            counts[f"Informative groups: {name}"] = total - sample.uninformative[name]
    try:
        meanings = ratio_meanings(state)
    except ModelError:  # such a column may still stand beside others that have ratios
        meanings = {}
    return Column(coefficients, family, description, counts, meanings=meanings)


def fit_column(fit: Inference, statistics: dict[str, float]) -> Column:
    state = fit._state
    column = describe(state, fit.tidy())
    errors = re.sub(r" \([\d,]+ clusters\)", "", facts.covariance_name(state))
    clusters = {} if state.robust is None else state.robust.clusters
    return replace(
        column,
        description={**column.description, "Std. errors": errors},
        counts=column.counts | {f"Clusters: {name}": n for name, n in clusters.items()},
        variances=_variances(fit),
        statistics=statistics,
        likelihood=_likelihood(fit),
        notes=() if fit.converged else ("did not converge.",),
    )


def _variances(fit: Inference) -> dict[str, float]:
    values = {}
    if fit._state.estimates.kind == "random":
        values = fit.variances()["estimate"].to_dict()
    elif fit._state.family.dispersed and fit.dispersion is not None:
        linear = fit._state.family.variance == "constant"
        values = {"sd(Residual)": fit.dispersion**0.5} if linear else {"dispersion": fit.dispersion}
    return values if fit.theta is None else {**values, "theta": fit.theta}


def _likelihood(fit: Inference) -> Likelihood | None:
    state = fit._state
    if math.isnan(fit.loglik):
        return None
    name, groups = facts.likelihood_name(state), ", ".join(sorted(fit.sample.groups))
    if state.estimates.kind == "conditional":
        name += f" ({groups})"
    elif state.estimates.kind == "absorbed" and not state.family.linear:
        name += f", absorbing {groups}"
    return Likelihood(
        name,
        fit.loglik,
        {} if facts.is_composite(state) else {"AIC": fit.aic, "BIC": fit.bic},
        (state.target.name, np.packbits(fit.sample.used).tobytes()),
        frozenset(fit.coef.dropna().index) if state.options.reml else None,
    )
