"""The model that a power analysis draws from: the user's parameters, checked against a design."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from panelglm._design import NO_TERMS, Design, Floats, RandomTerm, Response
from panelglm._effects import effects_of
from panelglm._effects.mixed import with_new_effects
from panelglm._errors import ModelError
from panelglm._families.base import Family
from panelglm._options import Options
from panelglm._parameters import Parameters
from panelglm._simulate.responses import draw_response


def outcome_levels(family: Family, coef: Any, reference: object) -> list[str]:
    """From the names that the user gives coefficients, for a design without a response column."""
    names = list(map(str, coef.keys())) if hasattr(coef, "keys") else []
    levels = family.levels_named_in(names, reference) or []
    if len(set(levels)) < max(len(levels), 2):
        example = '"1|2"' if family.ordered else '"b:x"'
        raise ModelError(
            f"The outcome's levels are not known; name them in coef, as in {example}, or give the "
            "design a response column that has each."
        )
    return levels


def _as_random(design: Design) -> Design:
    """The intercepts that strata() and fe() remove are drawn as random ones."""
    if design.random:
        return design
    terms = tuple(RandomTerm(group, NO_TERMS, (1,)) for group in design.groupings)
    return replace(design, strata=None, absorbed=(), slopes=(), random=terms)


def _positive(name: str, value: Any, needed: bool, family: str) -> float | None:
    if not needed and value is not None:
        raise ModelError(f"{name}= does not apply to the {family} family; leave it out.")
    if needed and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ModelError(f"The {family} family needs {name}=, a positive number; not {value!r}.")
    return None if value is None else float(value)


def _coefficients(coef: Any, parameters: Parameters, fitted: tuple[str, ...]) -> Floats:
    """An intercept that the fit removes is zero unless it is given."""
    names = parameters.names
    intercepts = (
        names[b.positions.start] for b in parameters.blocks if b.intercept and b.shift is None
    )
    optional = {name: 0.0 for name in intercepts if name not in fitted}
    wanted = [name for name in names if name not in optional]
    try:
        given = dict(coef) if hasattr(coef, "keys") else dict(zip(wanted, coef, strict=True))
        values = np.array([(optional | given).get(name, np.nan) for name in names], float)
    except (TypeError, ValueError):
        given, values = {}, np.full(1, np.nan)
    unknown = [name for name in given if name not in names]
    if unknown or values.ndim != 1 or not np.isfinite(values).all():
        extra = f" The model has no {unknown[0]!r}." if unknown else ""
        raise ModelError(
            f"coef needs a finite number for each of {', '.join(wanted)}: by name, or in that "
            f"order.{extra}"
        )
    return values


def _root(group: str, given: Any, labels: tuple[str, ...]) -> Floats:
    size = len(labels)
    if isinstance(given, pd.DataFrame) and set(given.index) == set(given.columns) == set(labels):
        given = given.loc[list(labels), list(labels)]
    try:
        matrix = np.asarray(given, float)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    matrix = np.diag(matrix.ravel()) if matrix.ndim < 2 else matrix
    if matrix.shape == (size, size) and np.isfinite(matrix).all() and np.allclose(matrix, matrix.T):
        variances, axes = np.linalg.eigh(matrix)
        if variances[0] >= -1e-10 * abs(variances[-1]):
            return (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T
    raise ModelError(
        f"re_cov[{group!r}] must be the covariance of {size} random effect(s): their variances, or "
        "a symmetric matrix with no negative eigenvalue."
    )


class TrueParameters:
    def __init__(
        self,
        family: Family,
        options: Options,
        design: Design,
        coef: Any,
        theta: Any,
        dispersion: Any,
        re_cov: Any,
    ) -> None:
        self.family = family = family.on_levels(design, options).with_dispersion(True)
        self.fitted_names = effects_of(family, design).parameters(family, design).names
        self.parameters = family.parameters(design, True)
        values = _coefficients(coef, self.parameters, self.fitted_names)
        self.coef = dict(zip(self.parameters.names, values, strict=True))
        theta = _positive("theta", theta, family.has_one_theta, family.name)
        dispersion = _positive("dispersion", dispersion, family.dispersed, family.name)
        self.values = np.append(values, math.log(theta or dispersion or 1.0))
        self.roots = self._roots(re_cov, _as_random(design), required=bool(design.random))

    def _roots(self, re_cov: Any, design: Design, required: bool) -> list[Floats]:
        groups = [term.group.name for term in design.random]
        if re_cov is None:
            re_cov = {}
        elif not isinstance(re_cov, Mapping) and len(groups) == 1:
            re_cov = {groups[0]: re_cov}
        known = isinstance(re_cov, Mapping) and set(re_cov) <= set(groups)
        if not known or (required and len(re_cov) < len(groups)):
            raise ModelError(
                f"re_cov must give each grouping factor a covariance, as in {{{groups[0]!r}: 1}}."
                if groups
                else "re_cov= applies only to models with groups; leave it out here."
            )
        roots = []
        for name, term in zip(groups, design.random, strict=True):
            labels = self.parameters.effect_labels(term.matrix.labels)
            roots.append(_root(name, re_cov.get(name, np.zeros(len(labels))), labels))
        return roots

    def draw(self, design: Design, rng: Generator) -> Response:
        at = self.family.predictors(self.parameters, design, self.values)
        at = with_new_effects(at, _as_random(design), self.roots, rng)
        return draw_response(self.family, design, at, rng)
