"""Trace and density plots, a line for each chain."""

from typing import Any

import numpy as np
import pandas as pd

from panelglm._bayes.chains import bayes_module
from panelglm._errors import ModelError, choose
from panelglm._report.figure import label, panels
from panelglm._report.layers import Layer, Style

MOST_PANELS = 30


def plot_draws(
    draws: pd.DataFrame, chains: int, kind: str, names: Any, ax: Any, style: Style
) -> Any:
    choose("kind", kind, ("trace", "density"))
    sampled = list(draws.columns[draws.iloc[0].notna()])
    if names is not None:
        names = list(names) if isinstance(names, list | tuple | pd.Index) else [names]
        sampled = [choose("A parameter to plot", name, sampled) for name in names]
    if not 1 <= len(sampled) <= MOST_PANELS:
        raise ModelError(
            f"A plot shows 1 to {MOST_PANELS} parameters, not {len(sampled)}; choose with names=."
        )
    figure, axes = panels(ax, len(sampled), size=(4.0, 2.4))
    kde = bayes_module("arviz_stats.base").array_stats.kde
    for name, each in zip(sampled, axes, strict=True):
        by_chain = draws[name].to_numpy().reshape(chains, -1)
        # Without a colour or a label the chains differ in colour; with one, the posteriors do.
        by_fit = style != Style()
        layer = Layer(each, style, 1 if by_fit else chains)
        for k, chain in enumerate(by_chain):
            color = layer.color(k if style.colors or not by_fit else 0)
            if kind == "trace":
                (line,) = each.plot(chain, color=color, linewidth=0.5, alpha=0.7)
            elif np.ptp(chain) > 0:
                (line,) = each.plot(*kde(chain)[:2], color=color, linewidth=1.0)
            else:
                line = each.axvline(chain[0], color=color, linewidth=1.0)
        if kind == "trace":
            label(each, "draw", title=name)
            continue
        shade = {"color": layer.color(), "alpha": 0.1} if by_fit else {"color": "0.92"}
        each.axvspan(*np.quantile(by_chain, [0.05, 0.95]), zorder=0, **shade)
        each.set_ylim(bottom=0, auto=True)
        label(each, y="density", title=name)
    layer.key({layer.name(): line})
    return figure
