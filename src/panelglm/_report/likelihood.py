"""Plots of the profile likelihood of one parameter or two."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator

from panelglm._design import Floats
from panelglm._errors import ModelError, choose
from panelglm._inference.profile import Profiler
from panelglm._inference.variances import sd_contrast
from panelglm._kernels import core
from panelglm._report.figure import label, panels, reference_line
from panelglm._report.layers import Layer, Style
from panelglm._report.text import numbers
from panelglm._results import coefficients
from panelglm._results.distributions import critical_value
from panelglm._results.fitted import Fitted
from panelglm._results.null import likelihood_objection

STEPS = 6  # on each side of the maximum
RAYS, RINGS = 36, 6


class Profiled(NamedTuple):
    name: str
    contrast: Floats  # with the solver's parameters
    logged: bool = False
    positive: bool = False

    def shown(self, values: Any) -> Any:
        return np.exp(values) if self.logged else values


def likelihood(
    fitted: Fitted,
    ax: Any,
    style: Style,
    *,
    terms: str | Sequence[str] | None = None,
    level: float = 0.95,
) -> Any:
    if objection := likelihood_objection(fitted, asked=True):
        raise ModelError(f'A profile likelihood is not valid {objection}; use plot("coef").')
    critical_value(level)
    profiler = Profiler(fitted)
    known = {parameter.name: parameter for parameter in _parameters(fitted, profiler)}
    if not known or not profiler.scale > 0:
        raise ModelError("The fit has no finite estimate with a spread, so no profile to draw.")
    if terms is None:
        slopes = np.array(fitted.parameters.names, object)[~fitted.parameters.baselines]
        terms = next(name for name in (*slopes, *known) if name in known)
    names = list(terms) if isinstance(terms, list | tuple) else [terms]
    chosen = [known[choose("A term with a finite estimate", name, known)] for name in names]
    if len(chosen) == 1:
        df = dict(zip(fitted.parameters.names, coefficients.term_df(fitted), strict=True))
        critical = critical_value(level, df.get(chosen[0].name, math.inf))  # as in confint()
        return _curve(ax, style, profiler, chosen[0], critical, level)
    if len(chosen) != 2 or names[0] == names[1]:
        raise ModelError(f"terms= takes one parameter or two different ones, not {terms!r}.")
    return _contours(ax, style, profiler, chosen, level)


def _parameters(fitted: Fitted, profiler: Profiler) -> list[Profiled]:
    """Finite coefficients, theta, and the sds that are linear in the solver's parameters."""
    transform, count = profiler.model.layout.transform, fitted.parameters.count
    names, theta = fitted.parameters.names, coefficients.theta(fitted)
    found = [
        Profiled(name, row)
        for name, value, row in zip(
            names, coefficients.coefficients(fitted), transform, strict=False
        )
        if math.isfinite(value)
    ]
    if theta is not None and 0 < theta[0] < math.inf:
        found.append(Profiled("theta", transform[count], logged=True))
    units = np.eye(profiler.model.layout.variance_count)
    for own in fitted.parameters.covariances:
        steps = np.array([own.root(unit) for unit in units])
        for a in range(len(own.labels)):
            if (contrast := sd_contrast(profiler.solution.params, steps[:, a])) is not None:
                found.append(Profiled(own.sd_name(a), contrast, positive=True))
    return found


def _curve(
    ax: Any, style: Style, profiler: Profiler, parameter: Profiled, critical: float, level: float
) -> Any:
    contrast, params = parameter.contrast, profiler.solution.params
    centre, limits = float(contrast @ params), []
    se = math.sqrt(abs(contrast @ profiler.solution.inverse @ contrast) * profiler.scale)
    roots = {centre: 0.0}
    for side in (-1, 1):
        room = centre if parameter.positive and side < 0 else math.inf
        limits.append(profiler.limit(contrast, side, critical, room) if room else centre)
        reach = abs(limits[-1] - centre) if math.isfinite(limits[-1]) else 2 * critical * se
        before = last = params
        for value in centre + side * np.linspace(0, min(1.5 * reach, room), STEPS + 1)[1:]:
            root, where = profiler.held(contrast, value, 2 * last - before)
            if math.isfinite(root):  # otherwise past the edge of what the link allows
                roots[value], before, last = side * root, last, where
    if len(roots) < 2:
        raise ModelError(f"{parameter.name} is on the edge of its range, and has no profile.")
    # The signed root is nearly linear, so a few fits give the whole curve.
    knots = sorted(roots)
    x = np.union1d(np.linspace(knots[0], knots[-1], 100), centre)
    y = -(PchipInterpolator(knots, [roots[knot] for knot in knots])(x) ** 2) / 2
    figure, (ax,) = panels(ax)
    layer = Layer(ax, style)
    (curve,) = ax.plot(parameter.shown(x), y, **layer.line())
    lower, upper = numbers(parameter.shown(np.array(limits)), 3)
    span = parameter.shown(np.clip(limits, x[0], x[-1]))
    reference_line(ax, y=-(critical**2) / 2)
    (interval,) = ax.plot(span, [-(critical**2) / 2] * 2, "|-", color=layer.color(), linewidth=2.5)
    ax.plot(parameter.shown(centre), 0, **layer.marks())
    label(ax, parameter.name, "Profile log-likelihood, less its maximum")
    limits_text = f"{100 * level:g}% interval: {lower} to {upper}"
    layer.key({layer.name(alone="Profile"): curve, layer.name(limits_text): interval})
    return figure


def _holding(profiler: Profiler, contrasts: Floats, values: Floats, start: Floats) -> float:
    """The root with two contrasts held: a profile within the plane that holds the first."""
    first, second = contrasts
    plane, base = np.linalg.svd(first[None])[2][1:].T.copy(), first * values[0] / (first @ first)
    inner = copy.copy(profiler)
    inner.objective = core.Mapped(profiler.objective, plane, base)
    inner.solution = profiler.solution._replace(params=profiler.solution.params @ plane)
    inner.inside = None if profiler.inside is None else profiler.inside @ plane
    return inner.held(second @ plane, values[1] - second @ base, start @ plane)[0]


def _contours(ax: Any, style: Style, profiler: Profiler, pair: list[Profiled], level: float) -> Any:
    """On a polar grid in the estimates' own metric, so that a narrow ridge is well resolved."""
    contrasts, params = np.array([p.contrast for p in pair]), profiler.solution.params
    tangents = profiler.solution.inverse @ contrasts.T * profiler.scale
    covariance, centre = contrasts @ tangents, contrasts @ params
    if not (covariance[0, 0] > 0 and np.linalg.det(covariance) > 0):
        raise ModelError("One of these parameters is on its boundary; plot them one at a time.")
    root, drift = np.linalg.cholesky(covariance), tangents @ np.linalg.inv(covariance)
    heights = {math.sqrt(-2 * math.log1p(-p)): p for p in sorted({0.5, 0.8, level})}
    angles = np.linspace(0, 2 * np.pi, RAYS + 1)
    rays = (root @ [np.cos(angles), np.sin(angles)]).T
    steps = np.linspace(0, 2 * max(heights), RINGS + 1)[:, None, None] * rays
    roots = np.zeros(steps.shape[:2])
    for ring, ray in np.ndindex(RINGS, RAYS):
        step = steps[ring + 1, ray]
        roots[ring + 1, ray] = _holding(profiler, contrasts, centre + step, params + drift @ step)
    roots[:, -1] = roots[:, 0]
    closed = np.isfinite(roots[1]).all() and roots[np.isfinite(roots)].max() > min(heights)
    if not closed:
        raise ModelError(
            "The likelihood is flat, or ends at the edge of what the link allows, too near these "
            "estimates for joint regions; plot them one at a time."
        )
    x, y = (p.shown(centre[k] + steps[..., k]) for k, p in enumerate(pair))
    figure, (ax,) = panels(ax)
    layer, dashes = Layer(ax, style), [":", "--", "-"][-len(heights) :]
    lines = ax.contour(
        x, y, np.ma.masked_invalid(roots), list(heights), colors=[layer.color()], linestyles=dashes
    )
    ax.plot(x[0, 0], y[0, 0], "+", color=layer.color())
    regions = (own for own in ax.collections if isinstance(own, type(lines)))  # earlier fits' too
    drawn = np.vstack(
        [[x[0, 0], y[0, 0]], *(p.vertices for own in regions for p in own.get_paths())]
    )
    for parameter, values, set_limits in zip(
        pair, drawn.T, (ax.set_xlim, ax.set_ylim), strict=True
    ):
        margin = 0.15 * np.ptp(values)
        least = 0 if parameter.positive else -math.inf
        set_limits(max(values.min() - margin, least), values.max() + margin)
    label(ax, pair[0].name, pair[1].name, "Joint regions from the profile likelihood")
    names = (layer.name(f"{100 * p:g}%") for p in heights.values())
    layer.key(dict(zip(names, lines.legend_elements()[0], strict=True)))
    return figure
