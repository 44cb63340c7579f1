"""Average marginal effects, with standard errors by the delta method."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats
from panelglm._errors import DataError, ModelError
from panelglm._estimation.sandwich import meat
from panelglm._formula.frame import Constants, Frame
from panelglm._formula.groups import number_groups
from panelglm._formula.syntax import name_node
from panelglm._formula.values import Factor
from panelglm._inference.delta import Slope, mean_and_slopes
from panelglm._inference.scenarios import Change, Scenarios
from panelglm._results.coefficients import coefficients, wald_columns
from panelglm._results.distributions import critical_value
from panelglm._results.fitted import Fitted
from panelglm._results.predict import predictors

MOST_CELLS = 1_000  # groups of by=, times combinations of at=


class Expected(NamedTuple):
    design: Design
    mean: Floats
    slopes: list[Slope]


def margins(
    fitted: Fitted, at: Mapping[str, Any] | None, by: str | Sequence[str] | None, level: float
) -> pd.DataFrame:
    if not fitted.effects.has_means:
        raise ModelError(
            "strata() removes the units' intercepts, so it identifies no marginal effects; use "
            "tidy(exponentiate=True), or a hybrid model with within(), between() and (1 | id)."
        )
    critical_value(level)
    choices, scenarios = _choices(at), Scenarios(fitted)
    if not scenarios.variables:
        raise ModelError("margins() needs a predictor, and the model has none; add a term.")
    averages = _Averages(fitted, scenarios, by)
    varied = [name for name in choices if np.ndim((at or {})[name])]
    cells = len(averages.keys) * math.prod(map(len, choices.values()))
    if cells > MOST_CELLS:
        raise ModelError(
            f"at= and by= make {cells:,} cells, and the limit is {MOST_CELLS:,}; use fewer values."
        )
    levels: list[tuple[str, ...]] = [(name,) for name in fitted.family.levels] or [()]
    keys, rows = [], []
    with np.errstate(over="ignore", invalid="ignore"):
        for combination in product(*choices.values()):
            setting = dict(zip(choices, combination, strict=True))
            for change in scenarios.changes(setting):
                rows.append(averages.effect(change))
                where = tuple(setting[name] for name in varied)
                keys += [(change.label, *a, *where, *b) for a, b in product(levels, averages.keys)]
    names = ["term", *["level"] * bool(fitted.family.levels), *varied, *averages.names]
    index = pd.MultiIndex.from_tuples(keys, names=names)
    estimate, se = np.concatenate(rows, axis=1)
    columns = wald_columns(estimate, se, fitted.df, level)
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

    def __init__(
        self, fitted: Fitted, scenarios: Scenarios, by: str | Sequence[str] | None
    ) -> None:
        self.fitted, (model, solution) = fitted, fitted.solved()
        self.names: list[Any] = (
            [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
        )
        if not all(isinstance(name, str) for name in self.names):
            raise ModelError("by= is a column name, or a list of them.")
        rows, weights = model.design.rows, model.rows.represented
        self.codes = np.zeros(rows, np.intp)
        self.keys: list[tuple[Any, ...]] = [()]
        if self.names:
            self.codes, keys = number_groups([_factor(scenarios, name) for name in self.names])
            self.keys = list(zip(*(key.tolist() for key in keys), strict=True))
        weights = np.ones(rows) if weights is None else weights
        totals = np.bincount(self.codes, weights)
        self.shares = weights / np.where(totals > 0, totals, np.nan)[self.codes]
        self.last: Expected | None = None
        self.model, self.intercepts = model, fitted.effects.intercepts(fitted.solved)
        if self.intercepts and fitted.options.robust:
            bread = solution.inverse @ model.layout.transform.T
            self.influence = model.likelihood.scores(solution.params, model.settings)[0] @ bread

    def _total(self, values: Floats, weights: Floats) -> Floats:
        """Levels by groups."""
        if len(self.keys) == 1:
            return (values @ weights)[:, None]
        return np.array([np.bincount(self.codes, row * weights, len(self.keys)) for row in values])

    def _expected(self, design: Design) -> Expected:
        if self.last is not None and self.last.design is design:
            return self.last
        effects = self.fitted.effects.typical
        at = predictors(self.fitted, design, effects)
        return Expected(design, *mean_and_slopes(self.fitted, design, at, effects))

    def effect(self, change: Change) -> Floats:
        """The estimates and their standard errors, level by level and then group by group."""
        estimates = self.fitted.estimates
        before = self.last = self._expected(change.before)
        after = self._expected(change.after)
        shares = self.shares if change.distance is None else self.shares / change.distance
        estimate = self._total(after.mean - before.mean, shares)
        gradient = np.zeros((*estimate.shape, len(estimates.values)))
        for sign, side in ((-1, before), (1, after)):
            for slope in side.slopes:
                for column, j in zip(slope.columns, slope.positions, strict=True):
                    weights = shares if column is None else shares * column
                    gradient[..., j] += sign * self._total(slope.values, weights)
        if self.intercepts is None:
            variance = np.einsum("lgp,lgp->lg", gradient @ estimates.covariance.matrix, gradient)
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
        values, parameters = coefficients(self.fitted), self.fitted.parameters
        lost, moved = ~np.isfinite(values), np.zeros(len(values), bool)
        sides = (parameters.columns(design) for design in (change.before, change.after))
        for (block, j, x), (_, _, z) in zip(*sides, strict=True) if lost.any() else ():
            moved[j] = not (self.fitted.family.is_idle(block, values) or np.array_equal(x, z))
        return values[moved & lost]

    def _with_intercepts(self, gradient: Floats, moves: Floats) -> float:
        """The variance of an effect that moves by `moves` with each row's absorbed intercept."""
        assert self.intercepts is not None
        estimates, model = self.fitted.estimates, self.model
        spread = self.intercepts.spread(moves)
        gradient -= [own @ spread for own in self.intercepts.moves()]
        if self.fitted.options.robust:
            influence = self.influence @ gradient + spread * self.intercepts.scores
            return float(meat(model, estimates.df_resid, influence[:, None], None)[0, 0])
        own = float(spread**2 @ self.intercepts.weights) * (estimates.dispersion or 1.0)
        return float(gradient @ estimates.covariance.matrix @ gradient) + own


def _factor(scenarios: Scenarios, name: str) -> Factor:
    frame, used = Frame(scenarios.plan, scenarios.table, Constants(), True), scenarios.design.used
    column = scenarios.table.column(name)
    factor = frame.factor(name_node(name), column)
    factor = factor if used is None else factor.take(np.flatnonzero(used))
    if (missing := int((factor.codes < 0).sum())) > 0:
        raise DataError(f"by={name!r} is missing in {missing:,} fitted rows; fill those values.")
    return factor.compact()
