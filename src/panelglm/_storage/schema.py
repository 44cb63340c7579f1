"""What format 1 holds. A change here needs a new version in `container`, and new fixtures."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from panelglm._families import get_family
from panelglm._formula import Recipe
from panelglm._formula.groups import group_labels
from panelglm._formula.storage import dump_labels, load_labels
from panelglm._models.covariance import Covariance
from panelglm._models.estimate import Estimates
from panelglm._models.layout import make_layout, standard_bases
from panelglm._options import Options, check_options
from panelglm._results.robust import Robust
from panelglm._results.state import Sample, State, Target
from panelglm._storage.codecs import (
    FLAG,
    FLOATS,
    INTEGER,
    MASK,
    NUMBER,
    TEXT,
    Codec,
    check,
    mapping,
    optional,
    record,
    sequence,
    text_or,
)

_NAMES, _NAME = sequence(TEXT), optional(TEXT)
_COVARIANCE = record(
    Covariance,
    group=TEXT,
    labels=_NAMES,
    cells=sequence(sequence(INTEGER)),
    first=INTEGER,
    transform=FLOATS,
)
_STATE = record(
    SimpleNamespace,
    family=record(SimpleNamespace, name=TEXT, link=TEXT, levels=INTEGER),
    options=record(
        Options,
        link=_NAME,
        weights=_NAME,
        vcov=_NAME,
        cluster=optional(text_or(_NAMES)),
        panel=optional(_NAMES),
        quadrature=text_or(INTEGER),
        reml=FLAG,
        thresholds=TEXT,
        nominal=_NAME,
        reference=_NAME,
        variance=_NAME,
        bias_correction=FLAG,
    ),
    recipe=Codec(lambda recipe: recipe.to_json(), Recipe.from_json),
    estimates=record(
        Estimates,
        kind=TEXT,
        method=TEXT,
        names=_NAMES,
        parameters=FLOATS,
        covariance=FLOATS,
        aliased=optional(MASK),
        direction=optional(FLOATS),
        loglik=NUMBER,
        count=INTEGER,
        nobs=INTEGER,
        df_resid=INTEGER,
        dispersion=optional(NUMBER),
        converged=FLAG,
        iterations=INTEGER,
        covariances=sequence(_COVARIANCE),
        notes=_NAMES,
    ),
    robust=optional(record(Robust, note=TEXT, clusters=mapping(INTEGER))),
    target=record(
        Target,
        name=TEXT,
        levels=optional(_NAMES),
        classes=optional(Codec(dump_labels, lambda v: pd.Index(load_labels(v).tolist()))),
        base=INTEGER,
        events=optional(NUMBER),
    ),
    sample=record(
        Sample, used=MASK, missing=INTEGER, groups=mapping(INTEGER), uninformative=mapping(INTEGER)
    ),
    effects=mapping(record(SimpleNamespace, columns=_NAMES, values=FLOATS)),
)


def _tests(index: Any, statistic: Any, df: Any, p_value: Any) -> pd.DataFrame:
    check(np.shape(statistic) == np.shape(p_value) == (len(index),), "the tests do not line up")
    check(index in (("wald",), ("lr", "wald", "score")), "the tests are misnamed")
    return pd.DataFrame({"statistic": statistic, "df": df, "p_value": p_value}, list(index))


_KNOWN = {
    "deviance": NUMBER,
    "null_deviance": NUMBER,
    "df_null": INTEGER,
    "_tests": record(_tests, index=_NAMES, statistic=FLOATS, df=sequence(INTEGER), p_value=FLOATS),
    "_residual_quantiles": sequence(NUMBER, list),
}


def encode(state: State, known: dict[str, Any]) -> dict[str, Any]:
    statistics = {name.lstrip("_"): _KNOWN[name].write(value) for name, value in known.items()}
    content = _STATE.write(state) | {"statistics": statistics}
    if state.options.reference is not None:  # it may have been given as any kind of value
        content["options"]["reference"] = content["target"]["levels"][state.target.base]
    return content


def decode(content: Any) -> tuple[State, dict[str, Any]]:
    """Raises LookupError, TypeError or ValueError unless the parts fit together."""
    found, statistics = _STATE.read(content), content["statistics"]
    estimates, recipe, name = found.estimates, found.recipe, found.family.name
    family = get_family(name, found.family.link, found.options.variance, bool(recipe.plan.random))
    family = family._replace(levels=found.family.levels)
    state = State(family, found.options, recipe, estimates, None, found.robust)
    state.target, state.sample = found.target, found.sample
    state.effects = {
        name: pd.DataFrame(
            own.values, group_labels(name, recipe.constants.groups[name]), own.columns
        )
        for name, own in found.effects.items()
    }
    _check_counts(state)
    _check_model(state)
    known = {
        name: codec.read(statistics[name.lstrip("_")])
        for name, codec in _KNOWN.items()
        if name.lstrip("_") in statistics
    }
    check(len(known.get("_residual_quantiles", ())) in (0, 5), "there are not five quantiles")
    return state, known


def _check_counts(state: State) -> None:
    estimates, target, sample, family = state.estimates, state.target, state.sample, state.family
    count = len(estimates.names) + family.shaped
    for covariance in estimates.covariances:
        width = len(covariance.labels)
        check(covariance.first == count - len(estimates.names) - family.shaped, "cells overlap")
        check(covariance.transform.shape == (width, width), "a covariance has the wrong shape")
        check(all(0 <= b <= a < width for a, b in covariance.cells), "a cell is out of range")
        check(tuple(state.effects[covariance.group]) == covariance.labels, "effects are misnamed")
        count += len(covariance.cells)
    direction, aliased = estimates.direction, estimates.aliased
    check(
        estimates.parameters.shape == (count,)
        and estimates.covariance.shape == (count, count)
        and (direction is None or direction.shape == (count,))
        and (aliased is None or len(aliased) == len(estimates.names)),
        "the estimates do not match their names",
    )
    levels = len(target.levels or ())
    check(
        family.levels == levels * family.categorical
        and levels >= 2 * family.categorical
        and levels == (0 if target.classes is None else len(target.classes))
        and 0 <= target.base < max(levels, 1),
        "the response's levels do not match",
    )
    check(0 < estimates.nobs <= len(sample.used) - sample.missing, "the rows do not add up")
    groups = {group.name for group in state.recipe.plan.groups}
    check(groups == set(sample.groups) == set(sample.uninformative), "the groups do not match")


def _check_model(state: State) -> None:
    """The formula must give the very coefficients and effects that are stored."""
    recipe, estimates, family = state.recipe, state.estimates, state.family
    design = recipe.outline()
    check_options(state.options, family, design)
    grouped = "conditional" if design.strata else "absorbed" if design.absorbed else "pooled"
    check(estimates.kind == ("random" if design.random else grouped), "the kind of model is wrong")
    check(family.two_part == (design.zero is not None), "the formula is another family's")
    bases = standard_bases(family, design)
    outcome: Any = state.target
    layout = make_layout(family, design, outcome, bases, state.options.thresholds)
    check(layout.names == estimates.names, "the formula gives other coefficients")
    for term, covariance in zip(design.random, estimates.covariances, strict=True):
        width = family.slots if family.kind == "multinomial" else len(term.matrix.labels)
        check(
            (term.group.name, width) == (covariance.group, len(covariance.labels)),
            "the formula gives other random effects",
        )
    for group in design.absorbed:
        check(list(state.effects[group.name]) == [group.name], "intercepts are misnamed")
