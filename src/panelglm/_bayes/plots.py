"""Trace and density plots, a line for each chain."""

from typing import Any

import numpy as np
import pandas as pd

from panelglm._bayes.chains import bayes_module
from panelglm._errors import ModelError, choose
from panelglm._report.figure import label, panels

MOST_PANELS = 30


def plot_draws(draws: pd.DataFrame, chains: int, kind: str, names: Any, ax: Any) -> Any:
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
        if kind == "trace":
            each.plot(by_chain.T, linewidth=0.5, alpha=0.7)
            label(each, "draw", title=name)
            continue
        for chain in by_chain:
            if np.ptp(chain) > 0:
                each.plot(*kde(chain)[:2], linewidth=1.0)
            else:
                each.axvline(chain[0], linewidth=1.0)
        each.axvspan(*np.quantile(by_chain, [0.05, 0.95]), color="0.92", zorder=0)
        each.set_ylim(bottom=0)
        label(each, y="density", title=name)
    return figure
