"""Predictions along one variable, with the design's other columns at their means."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import MAIN, Design, Floats, Matrix
from panelglm._errors import ModelError, choose
from panelglm._formula.syntax import Name, column_names
from panelglm._formula.table import open_table
from panelglm._formula.values import Factor, Numbers, factor_of_numbers, level_names
from panelglm._inference import bands
from panelglm._inference.scenarios import Scenarios
from panelglm._report.curves import (
    MOST_CURVES,
    MOST_LEVELS,
    draw_curve,
    draw_points,
    panel_size,
    positions,
)
from panelglm._report.diagnostics import MANY_POINTS, binned, check_bins, scatter
from panelglm._report.figure import label, panels
from panelglm._report.layers import Layer, Style
from panelglm._results.distributions import critical_value
from panelglm._results.fitted import Fitted
from panelglm._results.predict import limiting_predictors

POINTS = 41


class Variable(NamedTuple):
    key: str  # among the scenarios' variables
    name: str
    observed: Floats  # values, or codes into `levels`
    grid: list[Any]
    levels: list[str] | None


def effect(
    fitted: Fitted,
    ax: Any,
    style: Style,
    *,
    variable: str | None = None,
    by: str | None = None,
    level: float = 0.95,
    observations: str = "auto",
    bins: int | None = None,
) -> Any:
    family = fitted.family
    observed = fitted.model("An effect plot").rows
    critical_value(level)
    check_bins(bins)
    scenarios = Scenarios(fitted, "An effect plot")
    along = _variable(scenarios, "variable", variable, MOST_LEVELS)
    split = None if by is None else _variable(scenarios, "by", by, MOST_CURVES)
    if split is not None and split.key == along.key:
        raise ModelError(f"by= must differ from the variable, which is {along.name!r}.")
    if len(family.levels) > MOST_CURVES:
        raise ModelError(f"The plot has a curve a level, up to {MOST_CURVES}; use predict().")
    shown = _observation_style(fitted, along, observations, bins)
    rows = AverageRows(fitted, scenarios)
    settings = [{}] if split is None else [{split.key: value} for value in split.grid]
    curves = [rows.band([at | {along.key: x} for x in along.grid], level) for at in settings]
    groups = [""] if split is None else split.levels or []
    responses, names = family.observed(observed.y), _curve_names(fitted, curves[0].shape[1])
    figure, axes = panels(ax, len(groups) if family.levels else 1, panel_size(along.levels))
    layers = [Layer(each, style, len(names if family.levels else groups)) for each in axes]
    key = {}
    for g, (group, band) in enumerate(zip(groups, curves, strict=True)):
        layer = layers[g if family.levels else 0]
        places = positions(layer, along.grid, along.levels)
        kept = (rows.shares > 0) & (True if split is None else split.observed == g)
        weights = None if observed.weights is None else observed.weights[kept]
        x = (
            along.observed[kept]
            if along.levels is None
            else places[along.observed[kept].astype(int)]
        )
        for k in range(band.shape[1]):
            curve, y = k if family.levels else g, responses[k][kept]
            if along.levels is None:
                artists = [draw_curve(layer, curve, places, band[:, k])]
            else:
                artists = draw_points(layer, curve, places, band[:, k])
            if shown == "points":
                grey = layer.curves == 1
                artists.append(scatter(layer.ax, x, y, "0.55" if grey else layer.color(curve)))
            elif shown == "bins" and kept.any():
                means = binned(x, y, weights, len(along.levels) if along.levels else bins)
                hollow = {"facecolors": "none", "edgecolors": layer.color(curve)}
                artists.append(
                    layer.ax.scatter(means.x, means.y, 60 if along.levels else 22, **hollow)
                )
            if along.levels is not None:
                layer.beside(layer.ax.xaxis, *artists)
            key[layer.name(names[k] if family.levels else group, "Predicted")] = artists[0]
        titles = [f"{split.name} = {group}"] if split and family.levels else []
        titles += [f"Without {rows.perfect:,} rows predicted perfectly"] * bool(rows.perfect)
        quantity = f"{_quantity(fitted)},\nwith {100 * level:g}% interval"
        label(layer.ax, along.name, quantity, "\n".join(titles))
    if shown != "none":
        filled = "0.55" if shown == "points" else "none"
        mark = layer.ax.scatter([], [], 22, facecolors=filled, edgecolors="0.4")
        key["Observed" if shown == "points" else "Observed mean"] = mark
    layer.key(key, fitted.target.name if family.levels else split.name if split else "")
    return figure


def _variable(scenarios: Scenarios, option: str, given: str | None, most: int) -> Variable:
    """By the label of its term, or by its column where that is not ambiguous."""
    keys = [k for k in scenarios.variables if isinstance(scenarios.observed(k), Numbers | Factor)]
    if not keys:
        raise ModelError("An effect plot needs a predictor, and the model has none; add a term.")
    nodes = {key: scenarios.variables[key] for key in keys}
    names = {node.name if isinstance(node, Name) else key: key for key, node in nodes.items()}
    users = [name for name, key in names.items() if column_names(nodes[key]) == (given,)]
    given = users[0] if len(users) == 1 else next(iter(names)) if given is None else given
    name = choose(option, given, names)
    value = scenarios.observed(names[name])
    assert isinstance(value, Numbers | Factor)
    if isinstance(value, Numbers) and option == "variable":
        grid = np.linspace(value.floats.min(), value.floats.max(), POINTS).tolist()
        return Variable(names[name], name, value.floats, grid, None)
    factor = factor_of_numbers(value) if isinstance(value, Numbers) else value.compact()
    if len(factor.levels) > most:
        raise ModelError(
            f"{option}={name!r} has {len(factor.levels):,} different values, and the plot has room "
            f"for {most}; choose another, or use predict()."
        )
    levels = list(level_names(factor.levels))
    return Variable(names[name], name, factor.codes.astype(float), factor.levels.tolist(), levels)


def _observation_style(fitted: Fitted, along: Variable, given: str, bins: int | None) -> str:
    style = choose("observations", given, ("auto", "points", "bins", "none"))
    family, conditional = fitted.family, not fitted.effects.has_means
    if style == "auto":
        crowded = along.levels or bins is not None or len(along.observed) > MANY_POINTS
        style = "none" if conditional else "bins" if crowded or family.has_classes else "points"
    if conditional and style != "none":
        raise ModelError("With strata() the plot is on the link scale, so it has no observations.")
    if bins is not None and (style != "bins" or along.levels):
        raise ModelError("bins= applies only to binned means along a numeric variable.")
    return style


class AverageRows:
    """For each setting, one row: the mean of the design when every fitted row has that setting.

    Rows that are predicted perfectly are left out, since they would make the mean infinite.
    """

    def __init__(self, fitted: Fitted, scenarios: Scenarios) -> None:
        self.fitted, self.scenarios, model = fitted, scenarios, fitted.model()
        eta = limiting_predictors(fitted, model.design).eta[0]
        weights = np.isfinite(eta) * (1.0 if model.rows.weights is None else model.rows.weights)
        if not weights.any():
            raise ModelError("Every row is predicted perfectly, so there is no curve to draw.")
        self.shares, self.perfect = weights / weights.sum(), int(np.isinf(eta).sum())
        self.level = float(self.shares @ np.where(weights > 0, eta, 0.0))

    def _mean(self, matrix: Matrix) -> Floats:
        """Of each column, and then of the offset."""
        offset = 0.0 if matrix.offset is None else matrix.offset @ self.shares
        return np.array([*(column @ self.shares for column in matrix.columns), offset])

    def design(self, settings: list[dict[str, Any]]) -> Design:
        whole, effects = self.scenarios.design, self.fitted.effects
        means = [list(map(self._mean, _matrices(self._under(at)))) for at in settings]
        by_matrix = (np.transpose(rows).copy() for rows in zip(*means, strict=True))

        def averaged(matrix: Matrix) -> Matrix:
            *columns, offset = next(by_matrix)
            return replace(matrix, columns=tuple(columns), offset=offset)

        design, unseen = whole.with_matrices(averaged), np.full(len(settings), -1)
        if not effects.own_intercept:  # the slopes act from the average row's own predictor
            (*centre, offset), main = self._mean(whole.main), design.main
            columns = tuple(x - mean for x, mean in zip(main.columns, centre, strict=True))
            start = main.offset - offset + (self.level if effects.has_means else 0.0)
            design.parts[MAIN] = replace(main, columns=columns, intercept=False, offset=start)
        random = tuple(replace(t, group=replace(t.group, codes=unseen)) for t in design.random)
        return Design(len(settings), None, design.parts, random=random)

    def _under(self, at: dict[str, Any]) -> Design:
        own = self.scenarios
        rows = {label: open_table({label: [value]}).column(label) for label, value in at.items()}
        return own.build(own.changed(own.frame(own.inputs_under(rows)), rows))

    def band(self, settings: list[dict[str, Any]], level: float) -> Floats:
        """Estimate, lower and upper, by curves, by settings."""
        effects = self.fitted.effects
        scale = "response" if effects.has_means else "link"
        return bands.confidence_band(
            self.fitted, self.design(settings), scale, effects.typical, level
        )


def _matrices(design: Design) -> list[Matrix]:
    return [*design.parts.values(), *(term.matrix for term in design.random)]


def _curve_names(fitted: Fitted, count: int) -> list[str]:
    """Of a response with levels. One curve alone is the common slope of an ordered one."""
    return ["higher"] if count == 1 else list(fitted.family.levels)


def _quantity(fitted: Fitted) -> str:
    family, target = fitted.family, fitted.target
    if not fitted.effects.has_means:
        return f"Change in log {family.ratio_of(fitted.parameters.blocks[0])} of {target.name}"
    if family.has_classes and not family.levels:
        return f"P({target.name} = {target.levels[1]})" if target.levels else f"P({target.name})"
    return "Probability" if family.levels else f"Mean of {target.name}"
