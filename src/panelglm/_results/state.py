"""All that is known of a fit. Methods of `Fit` are functions of this."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats, Grouping, Mask
from panelglm._errors import BiasWarning, ModelError, warn
from panelglm._families import Family, get_family
from panelglm._formula import Recipe, build_design
from panelglm._models.estimate import Estimates, estimate, make_model
from panelglm._models.model import Model
from panelglm._models.solve import Solution
from panelglm._options import Options
from panelglm._results.robust import Robust, check_request, make_robust


class Sample(NamedTuple):
    """Which rows and groups a fit used."""

    used: Mask  # over the input rows
    missing: int
    groups: dict[str, int]
    uninformative: dict[str, int]


class Target(NamedTuple):
    """The response, without its values."""

    name: str
    levels: tuple[str, ...] | None
    classes: pd.Index | None
    base: int
    events: float | None  # of a binary outcome


class Rows(NamedTuple):
    """What only a fit made from data in memory has."""

    data: Any
    model: Model
    solution: Solution


@dataclass
class State:
    """The cached properties need the rows; a fit without them is given their values."""

    family: Family
    options: Options
    recipe: Recipe
    estimates: Estimates
    live: Rows | None
    robust: Robust | None = None  # with vcov= or cluster=

    def rows(self, purpose: str = "This") -> Rows:
        if self.live is None:
            raise ModelError(
                f"{purpose} needs the rows that were fitted, which this fit does not hold; "
                "fit the model again on a frame in memory."
            )
        self.recipe.check_unchanged(self.live.model.design)
        return self.live

    @cached_property
    def target(self) -> Target:
        assert self.live is not None
        outcome = self.live.model.outcome
        events = outcome.mean * outcome.total_weight if self.family.binary else None
        return Target(outcome.name, outcome.levels, outcome.classes, outcome.base, events)

    @cached_property
    def sample(self) -> Sample:
        assert self.live is not None
        model = self.live.model
        used = model.design.used
        used = np.ones(model.design.rows, bool) if used is None else used.copy()
        groups = {grouping.name: grouping.count for grouping in groupings(model.design)}
        uninformative = {name: model.uninformative.get(name, 0) for name in groups}
        return Sample(used, len(used) - model.design.rows, groups, uninformative)

    @cached_property
    def effects(self) -> dict[str, pd.DataFrame]:
        """By grouping factor, a row a group. Infinite intercepts are huge, not infinite."""
        if self.estimates.kind in ("pooled", "conditional"):
            return {}
        _, model, solution = self.rows()
        labels = {grouping.name: grouping.labels for grouping in groupings(model.design)}
        columns = {covariance.group: covariance.labels for covariance in self.estimates.covariances}
        return {
            name: pd.DataFrame(values, labels[name].rename(name), columns.get(name, (name,)))
            for name, values in model.effects(solution.theta).items()
        }

    @property
    def degrees_of_freedom(self) -> float:
        """Of the t distribution behind tests and intervals; infinite for the normal."""
        estimated = self.family.dispersed and self.estimates.kind != "random"
        if estimated and self.robust is not None and self.robust.clusters:
            return min(self.robust.clusters.values()) - 1
        return self.estimates.df_resid if estimated else np.inf

    @property
    def covariance_note(self) -> str | None:
        """What the standard errors are, unless they come from the model's information."""
        if self.robust is not None:
            return self.robust.note
        if self.family.kind == "ordinal" and self.estimates.kind == "conditional":
            [(name, count)] = self.sample.groups.items()
            return f"clustered by {name} ({count:,} clusters)"
        return None

    def log_shape(self, parameters: Floats) -> float:
        return float(parameters[len(self.estimates.names)]) if self.family.shaped else 0.0

    def variance_parameters(self, parameters: Floats) -> Floats:
        return parameters[len(self.estimates.names) + self.family.shaped :]


def groupings(design: Design) -> tuple[Grouping, ...]:
    strata = () if design.strata is None else (design.strata,)
    return (*strata, *design.absorbed, *(term.group for term in design.random))


def prepare(
    formula: str, data: Any, family: str, options: Options, subset: Mask | None = None
) -> tuple[Model, Recipe]:
    """The model, checked and ready to solve. `subset` masks the input rows."""
    chosen, design, recipe = read_design(formula, data, family, options, subset)
    return make_model(chosen, design, options), recipe


def read_design(
    formula: str, data: Any, family: str, options: Options, subset: Mask | None = None
) -> tuple[Family, Design, Recipe]:
    for name in (family, options.link, options.variance):
        if not (name is None or isinstance(name, str)):
            raise ModelError('family, link and variance are names, as in "binomial" and "probit".')
    kind = get_family(family)
    cluster = () if options.cluster is None else options.cluster
    design, recipe = build_design(
        formula,
        data,
        two_part=kind.two_part,
        categorical=kind.categorical,
        force_intercept=kind.kind == "ordinal",
        nominal=options.nominal,
        weights=options.weights,
        clusters=cluster,
        panel=options.panel,
        subset=subset,
    )
    return get_family(family, options.link, options.variance, bool(design.random)), design, recipe


def fit_state(
    formula: str, data: Any, family: str, options: Options, subset: Mask | None = None
) -> State:
    model, recipe = prepare(formula, data, family, options, subset)
    return solve_state(model, recipe, snapshot(data))


def solve_state(model: Model, recipe: Recipe, data: Any) -> State:
    """Estimate a prepared model, with the covariance that its options ask for."""
    options = model.options
    sandwich = options.vcov is not None or options.cluster is not None
    if sandwich:
        check_request(model)
    model, solution, estimates = estimate(model)
    robust = make_robust(model, solution, estimates) if sandwich else None
    if options.panel is not None and model.kind != "pooled" and recipe.lagged_response:
        problem = BiasWarning(
            "A lagged response beside strata(), fe() or a random effect is correlated with the "
            "unit's effect, so the estimates are biased on short panels; read them with care "
            "unless each unit has many periods."
        )
        estimates.notes += (str(problem),)
        warn(problem)
    return State(model.family, options, recipe, estimates, Rows(data, model, solution), robust)


def snapshot(data: Any) -> Any:
    """The columns as they were at the fit. pandas 3 then also copies any that the caller edits."""
    if isinstance(data, pd.DataFrame):
        return data.copy(deep=False)
    return dict(data) if isinstance(data, dict) else data
