"""The model that a power analysis draws from: the user's parameters, checked against a design."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from panelglm._batch.draw import draw, with_new_effects
from panelglm._batch.spec import Spec, coefficient_names
from panelglm._batch.stack import Stack, regrouped, split_by_runs
from panelglm._design import INTERCEPT, Design, Floats, RandomTerm
from panelglm._errors import ModelError
from panelglm._models.estimate import Estimates
from panelglm._models.layout import NO_TERMS
from panelglm._models.outcome import prepare_outcome
from panelglm._results.means import fixed_predictors
from panelglm._results.state import State, Target, groupings


def outcome_levels(kind: str, coef: Any, reference: object) -> list[str]:
    """Read from the coefficients' names, for a design that has no response column."""
    names = list(map(str, coef.keys())) if hasattr(coef, "keys") else []
    if kind == "ordinal":
        cuts = [name.removesuffix(f".{INTERCEPT}") for name in names if "|" in name]
        pairs = [cut.partition("|")[::2] for cut in cuts]
        # "1|2" is shorter than the nominal terms "1|2.x" that may go with it.
        above = dict(sorted(pairs, key=lambda pair: -len(pair[1])))
        levels = [low for low in above if low not in above.values()][:1]
        while levels and levels[-1] in above:
            levels.append(above.pop(levels[-1]))
    else:
        others = dict.fromkeys(name.partition(":")[0] for name in names if ":" in name)
        levels = ["base" if reference is None else str(reference), *others]
    if len(set(levels)) < max(len(levels), 2):
        example = '"1|2"' if kind == "ordinal" else '"b:x"'
        raise ModelError(
            f"The outcome's levels are not known; name them in coef, as in {example}, or give the "
            "design a response column that has each."
        )
    return levels


def _as_random(design: Design) -> Design:
    """The intercepts that strata() and fe() remove are drawn as random ones."""
    if design.random:
        return design
    terms = tuple(RandomTerm(group, NO_TERMS, (1,)) for group in groupings(design))
    return replace(design, strata=None, absorbed=(), random=terms)


def _positive(name: str, value: Any, needed: bool, family: str) -> float | None:
    if not needed and value is not None:
        raise ModelError(f"{name}= does not apply to the {family} family; leave it out.")
    if needed and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ModelError(f"The {family} family needs {name}=, a positive number; not {value!r}.")
    return None if value is None else float(value)


def _coefficients(coef: Any, names: tuple[str, ...], fitted: tuple[str, ...]) -> Floats:
    """An intercept that the fit removes is zero unless it is given."""
    optional = {n: 0.0 for n in names if n not in fitted and n.endswith(INTERCEPT) and "|" not in n}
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


def _root(group: str, given: Any, labels: tuple[str, ...], size: int) -> Floats:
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


class Truth:
    def __init__(
        self, spec: Spec, design: Design, coef: Any, theta: Any, dispersion: Any, re_cov: Any
    ) -> None:
        family, options, full = spec.family, spec.options, _as_random(design)
        assert design.response is not None
        self.fitted = coefficient_names(family, design, options)
        names = coefficient_names(family, full, options)
        self.coef = dict(zip(names, _coefficients(coef, names, self.fitted), strict=True))
        theta = _positive("theta", theta, family.has_theta, family.name)
        self.dispersion = _positive("dispersion", dispersion, family.dispersed, family.name)
        self.parameters = np.array([*self.coef.values(), math.log(theta or 1.0)])
        base, levels = 0, design.response.levels
        if family.categorical:
            base = prepare_outcome(design, family, options.reference).base
            family = family._replace(levels=len(levels or ()))
        unfitted: dict[str, Any] = {field.name: None for field in fields(Estimates)}
        unfitted["names"] = names
        self.state = State(family, options, spec.recipe, Estimates(**unfitted), None)
        self.state.target = Target(design.response.name, levels, None, base, None)
        self.roots = self._roots(re_cov, full, required=bool(design.random))

    def _roots(self, re_cov: Any, design: Design, required: bool) -> list[Floats]:
        groups, family = [term.group.name for term in design.random], self.state.family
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
            labels = term.matrix.labels
            size = family.slots if family.kind == "multinomial" else len(labels)
            roots.append(_root(name, re_cov.get(name, np.zeros(size)), labels, size))
        return roots

    def respond(self, stack: Stack, rng: Generator) -> Stack:
        """The stack with responses drawn for it."""
        design, response = stack.design, stack.design.response
        assert response is not None
        full = _as_random(regrouped(design, lambda group: split_by_runs(group, stack.starts)))
        at = fixed_predictors(self.state, full, self.parameters)
        at = with_new_effects(at, full, self.roots, rng)
        binary, weights = self.state.family.binary, design.weights
        if response.failures is not None:
            trials = response.values + response.failures
            y = draw(self.state, at, trials, None, rng)
            response = replace(response, values=y, failures=trials - y)
        elif binary and weights is not None and design.strata is None:
            y = draw(self.state, at, weights, None, rng) / np.maximum(weights, 1)
            response = replace(response, values=y)
        else:
            y = draw(self.state, at, None if binary else weights, self.dispersion, rng)
            response = replace(response, values=y)
        return stack._replace(design=replace(design, response=response))
