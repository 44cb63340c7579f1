"""The kinds of plot, and the plot of coefficients."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from panelglm._errors import ModelError, choose
from panelglm._extras import require
from panelglm._inference.intervals import ratio_meanings, tidy
from panelglm._report import diagnostics, facts
from panelglm._report.effect import effect
from panelglm._report.figure import PANEL, label, name_ticks, panels, reference_line
from panelglm._report.likelihood import likelihood
from panelglm._report.text import not_finite
from panelglm._results.fitted import Fitted

MOST_TERMS = 200


def coef(
    fitted: Fitted,
    ax: Any,
    *,
    terms: str | Sequence[str] | None = None,
    exponentiate: bool = False,
    standardize: bool = False,
    level: float = 0.95,
    method: str = "wald",
) -> Any:
    table = tidy(fitted, exponentiate, standardize, level, method)
    names, meanings = list(table.index), ratio_meanings(fitted) if exponentiate else {}
    if terms is None:
        slopes = list(table.index[~fitted.parameters.baselines])
        names = slopes or names
    else:
        given = terms if isinstance(terms, list | tuple | type(table.index)) else [terms]
        names = [choose("A term", name, table.index) for name in given]
    if not 0 < len(names) <= MOST_TERMS:
        raise ModelError(
            f"The plot takes 1 to {MOST_TERMS} coefficients, and there are {len(names):,}; "
            "name those you want in terms=."
        )
    estimate, lower, upper = table.loc[names, ["estimate", "lower", "upper"]].to_numpy().T
    drawn = np.isfinite(estimate) & (estimate > 0 if exponentiate else True)
    rows = np.flatnonzero(drawn)
    figure, (ax,) = panels(ax, size=(PANEL[0], max(2.0, 1.0 + 0.3 * len(names))))
    reference_line(ax, x=float(exponentiate))
    ax.hlines(rows, lower[rows], upper[rows], linewidth=1.5)
    ax.plot(estimate[rows], rows, "o")
    if exponentiate:
        _ratio_axis(ax)
    labels = [name + facts.baseline_tag(name, [meanings]) for name in names]
    for k in np.flatnonzero(~drawn):
        labels[k] += f" ({'0' if estimate[k] == 0 else not_finite(estimate[k])})"
    name_ticks(ax.yaxis, labels)
    ax.set_ylim(len(names) - 0.5, -0.5)
    scale = facts.scale_name({n: meanings[n] for n in names}) if exponentiate else "coefficient"
    scale = f"{'standardised ' * standardize}{scale}".capitalize()
    label(ax, f"{scale}, with {100 * level:g}% interval", "Term", fitted.target.name)
    return figure


def _ratio_axis(ax: Any) -> None:
    """Logarithmic, so that a half and a double are equally far from one, but in plain numbers."""
    ticker = require("matplotlib.ticker", "plot")
    ax.set_xscale("log")
    decades = np.ptp(np.log10(ax.get_xlim()))
    steps = ticker.LogLocator(subs=(1, 2, 5) if decades < 3 else (1,))
    ax.xaxis.set_major_locator(steps if decades > 0.9 else ticker.MaxNLocator(8, steps=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())


KINDS: dict[str, Callable[..., Any]] = {
    "coef": coef,
    "effect": effect,
    "residuals": diagnostics.residuals,
    "ranef": diagnostics.ranef,
    "rootogram": diagnostics.rootogram,
    "likelihood": likelihood,
}


def plot(fitted: Fitted, kind: str, ax: Any, options: dict[str, Any]) -> Any:
    draw = KINDS[choose("kind", kind, KINDS)]
    accepted = list(inspect.signature(draw).parameters)[2:]
    takes = f'plot("{kind}") takes ax=, {"=, ".join(accepted)}='
    if isinstance(ax, str):
        raise ModelError(f"The second argument is ax, so give {ax!r} by name: {takes}.")
    for name in options:
        if name not in accepted:
            raise ModelError(f"{takes}; not {name}=.")
    require("matplotlib.pyplot", "plot")  # before any long computation
    return draw(fitted, ax, **options)
