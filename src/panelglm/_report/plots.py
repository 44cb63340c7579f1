"""The kinds of plot."""

import inspect
from collections.abc import Callable
from typing import Any

from panelglm._errors import ModelError, choose
from panelglm._extras import require
from panelglm._report import coefficients, diagnostics
from panelglm._report.effect import effect
from panelglm._report.layers import read_style
from panelglm._report.likelihood import likelihood
from panelglm._report.means import means
from panelglm._results.fitted import Fitted

KINDS: dict[str, Callable[..., Any]] = {
    "coef": coefficients.coef,
    "event": coefficients.event,
    "effect": effect,
    "means": means,
    "residuals": diagnostics.residuals,
    "ranef": diagnostics.ranef,
    "rootogram": diagnostics.rootogram,
    "likelihood": likelihood,
}


def plot(fitted: Fitted, kind: str, ax: Any, options: dict[str, Any]) -> Any:
    draw = KINDS[choose("kind", kind, KINDS)]
    accepted = [*list(inspect.signature(draw).parameters)[3:], "color", "label"]
    takes = f'plot("{kind}") takes ax=, {"=, ".join(accepted)}='
    if isinstance(ax, str):
        raise ModelError(f"The second argument is ax, so give {ax!r} by name: {takes}.")
    for name in options:
        if name not in accepted:
            raise ModelError(f"{takes}; not {name}=.")
    require("matplotlib.pyplot", "plot")  # before any long computation
    style = read_style(options.pop("color", None), options.pop("label", None))
    return draw(fitted, ax, style, **options)
