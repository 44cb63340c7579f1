"""Average marginal effects, with standard errors by the delta method."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats
from panelglm._errors import DataError, ModelError
from panelglm._formula.frame import Constants, Frame
from panelglm._formula.groups import number_groups
from panelglm._formula.syntax import name_node
from panelglm._formula.values import Factor
from panelglm._inference.delta import Intercepts, Slope, mean_and_slopes
from panelglm._inference.scenarios import Change, Scenarios
from panelglm._inference.terms import parts
from panelglm._results.coefficients import coefficients, wald_columns
from panelglm._results.distributions import critical_value
from panelglm._results.means import predictors
from panelglm._results.robust import meat
from panelglm._results.state import State

MOST_CELLS = 1_000  # groups of by=, times combinations of at=


class Expected(NamedTuple):
    design: Design
    mean: Floats
    slopes: list[Slope]


def margins(
    state: State, at: Mapping[str, Any] | None, by: str | Sequence[str] | None, level: float
) -> pd.DataFrame:
    if state.estimates.kind == "conditional":
        raise ModelError(
            "strata() removes the units' intercepts, so it identifies no marginal effects; use "
            "tidy(exponentiate=True), or a hybrid model with within(), between() and (1 | id)."
        )
    critical_value(level)
    choices, scenarios = _choices(at), Scenarios(state)
    if not scenarios.variables:
        raise ModelError("margins() needs a predictor, and the model has none; add a term.")
    averages = _Averages(state, scenarios, by)
    varied = [name for name in choices if np.ndim((at or {})[name])]
    cells = len(averages.keys) * math.prod(map(len, choices.values()))
    if cells > MOST_CELLS:
        raise ModelError(
            f"at= and by= make {cells:,} cells, and the limit is {MOST_CELLS:,}; use fewer values."
        )
    levels = [(name,) for name in state.target.levels or ()] if state.family.categorical else [()]
    keys, rows = [], []
    with np.errstate(over="ignore", invalid="ignore"):
        for combination in product(*choices.values()):
            setting = dict(zip(choices, combination, strict=True))
            for change in scenarios.changes(setting):
                rows.append(averages.effect(change))
                where = tuple(setting[name] for name in varied)
                keys += [(change.label, *a, *where, *b) for a, b in product(levels, averages.keys)]
    names = ["term", *["level"] * state.family.categorical, *varied, *averages.names]
    index = pd.MultiIndex.from_tuples(keys, names=names)
    estimate, se = np.concatenate(rows, axis=1)
    columns = wald_columns(estimate, se, state.degrees_of_freedom, level)
    return pd.DataFrame(columns, index if len(names) > 1 else index.get_level_values(0))


def _choices(at: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    if not isinstance(at, Mapping | None):
        raise ModelError('at= maps names to values, as in {"x": 3} or {"x": [1, 2, 3]}.')
    choices = {}
    for name, given in (at or {}).items():
        several = isinstance(given, list | tuple | range | np.ndarray | pd.Series | pd.Index)
        values = np.ravel(given) if isinstance(given, np.ndarray) else given if several else [given]
        if not 0 < len(values) <= MOST_CELLS or not all(map(pd.api.types.is_scalar, values)):
            raise ModelError(
                f"at= needs one value for {name!r}, or a list of up to {MOST_CELLS:,}."
            )
        choices[name] = list(values)
    return choices


class _Averages:
    """Weighted means over the fitted rows, in each group of by=."""

    def __init__(self, state: State, scenarios: Scenarios, by: str | Sequence[str] | None) -> None:
        self.state, (_, model, solution) = state, state.rows()
        self.names: list[Any] = (
            [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
        )
        if not all(isinstance(name, str) for name in self.names):
            raise ModelError("by= is a column name, or a list of them.")
        rows, weights = model.design.rows, model.outcome.weights
        self.codes = np.zeros(rows, np.intp)
        self.keys: list[tuple[Any, ...]] = [()]
        if self.names:
            self.codes, keys = number_groups([_factor(scenarios, name) for name in self.names])
            self.keys = list(zip(*(key.tolist() for key in keys), strict=True))
        weights = np.ones(rows) if weights is None else weights
        totals = np.bincount(self.codes, weights)
        self.shares = weights / np.where(totals > 0, totals, np.nan)[self.codes]
        self.last: Expected | None = None
        self.intercepts = Intercepts(state, "margins()") if model.design.absorbed else None
        if self.intercepts and state.robust:
            bread = solution.inverse @ model.transform().T
            self.influence = model.scores(solution.theta)[0] @ bread

    def _total(self, values: Floats, weights: Floats) -> Floats:
        """Levels by groups."""
        if len(self.keys) == 1:
            return (values @ weights)[:, None]
        return np.array([np.bincount(self.codes, row * weights, len(self.keys)) for row in values])

    def _expected(self, design: Design) -> Expected:
        if self.last is not None and self.last.design is design:
            return self.last
        effects = "average" if design.random else "estimated"
        at = predictors(self.state, design, self.state.estimates.parameters, effects)
        return Expected(design, *mean_and_slopes(self.state, design, at, effects))

    def effect(self, change: Change) -> Floats:
        """The estimates and their standard errors, level by level and then group by group."""
        estimates = self.state.estimates
        before = self.last = self._expected(change.before)
        after = self._expected(change.after)
        shares = self.shares if change.distance is None else self.shares / change.distance
        estimate = self._total(after.mean - before.mean, shares)
        gradient = np.zeros((*estimate.shape, len(estimates.parameters)))
        for sign, side in ((-1, before), (1, after)):
            for slope in side.slopes:
                for column, j in zip(slope.columns, slope.positions, strict=True):
                    weights = shares if column is None else shares * column
                    gradient[..., j] += sign * self._total(slope.values, weights)
        if self.intercepts is None:
            variance = np.einsum("lgp,lgp->lg", gradient @ estimates.covariance, gradient)
        else:
            moves = (after.slopes[0].values[0] - before.slopes[0].values[0]) * shares
            variance = np.array(
                [
                    self._with_intercepts(own, np.where(self.codes == group, moves, 0.0))
                    for group, own in enumerate(gradient[0])
                ]
            )
        result = np.array([estimate.ravel(), np.sqrt(np.maximum(variance.ravel(), 0.0))])
        lost = self._lost_coefficients(change)
        if len(lost):  # a discrete change has a limit under separation, but no standard error
            result[int(change.distance is None and not np.isnan(lost).any()) :] = np.nan
        return result

    def _lost_coefficients(self, change: Change) -> Floats:
        """Those that the change acts through and that are aliased or infinite."""
        values = coefficients(self.state.estimates)
        lost = ~np.isfinite(values)
        moved = np.zeros(len(values), bool)
        if lost.any():
            sides = (parts(self.state, design) for design in (change.before, change.after))
            for a, b in zip(*sides, strict=True):
                if a.name == "zero" and _has_no_excess(values[a.positions[:, 0]]):
                    continue
                for x, z, own in zip(a.matrix.columns, b.matrix.columns, a.slopes, strict=True):
                    moved[own] = not np.array_equal(x, z)
        return values[moved & lost]

    def _with_intercepts(self, gradient: Floats, moves: Floats) -> float:
        """The variance of an effect that moves by `moves` with each row's absorbed intercept."""
        assert self.intercepts is not None
        estimates, model = self.state.estimates, self.intercepts.model
        spread = self.intercepts.spread(moves)
        weighted = spread * self.intercepts.weights
        gradient[: len(estimates.names)] -= [x @ weighted for x in model.design.main.columns]
        if self.state.robust:
            influence = self.influence @ gradient + spread * self.intercepts.scores
            return float(meat(model, estimates, influence[:, None], None)[0, 0])
        own = float(spread @ weighted) * (estimates.dispersion or 1.0)
        return float(gradient @ estimates.covariance @ gradient) + own


def _has_no_excess(zero_part: Floats) -> bool:
    """On that boundary the zero part's slopes are NaN, and have no effect."""
    return bool(len(zero_part) and zero_part[0] == -np.inf and np.isnan(zero_part[1:]).all())


def _factor(scenarios: Scenarios, name: str) -> Factor:
    frame, used = Frame(scenarios.plan, scenarios.table, Constants(), True), scenarios.design.used
    column = scenarios.table.column(name)
    factor = frame.factor(name_node(name), column)
    factor = factor if used is None else factor.take(np.flatnonzero(used))
    if (missing := int((factor.codes < 0).sum())) > 0:
        raise DataError(f"by={name!r} is missing in {missing:,} fitted rows; fill those values.")
    return factor.compact()
