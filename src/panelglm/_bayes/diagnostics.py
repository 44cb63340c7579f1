"""The summary of the draws, and what it says has gone wrong."""

from typing import Any

import numpy as np
import pandas as pd

from panelglm._bayes.chains import bayes_module
from panelglm._design import Floats
from panelglm._errors import listed

MOST_RHAT = 1.01
FEWEST_EFFECTIVE = 400  # as Vehtari and others (2021) advise
STATISTICS = {
    "mean": lambda x: x.mean(axis=0),
    "median": lambda x: np.median(x, axis=0),
    "sd": lambda x: x.std(axis=0, ddof=1),
    "mad": lambda x: 1.4826 * np.median(np.abs(x - np.median(x, axis=0)), axis=0),
    "q5": lambda x: np.quantile(x, 0.05, axis=0),
    "q95": lambda x: np.quantile(x, 0.95, axis=0),
}


def summarise(draws: pd.DataFrame, chains: int) -> pd.DataFrame:
    stats, values = bayes_module("arviz_stats.base").array_stats, draws.to_numpy()
    table = {name: statistic(values) for name, statistic in STATISTICS.items()}
    sampled = ~np.isnan(values[0])
    by_chain: Floats = values.T[sampled].reshape(-1, chains, len(values) // chains)
    checks = np.full((3, len(sampled)), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):  # a chain that never moved
        half = by_chain.shape[2] // 2
        halves = by_chain[..., : 2 * half].reshape(len(by_chain), -1, half)
        checks[0, sampled] = stats.rhat(by_chain if chains > 1 else halves)
        checks[1, sampled] = stats.ess(by_chain, method="bulk")
        checks[2, sampled] = stats.ess(by_chain, method="tail", prob=(0.05, 0.95))
    table |= dict(zip(("rhat", "ess_bulk", "ess_tail"), checks, strict=True))
    return pd.DataFrame(table, draws.columns)


def problems(table: pd.DataFrame, statistics: dict[str, Any], edged: bool) -> list[str]:
    """`edged` models have a density that stops short, where a mean or a probability would."""
    found, table = [], table[table["mean"].notna()]
    diverging = statistics["diverging"]
    if diverging.any():
        edge = " If the chains meet the edge of what the link or the nominal terms allow, use an"
        edge += " unbounded link or fewer such terms."
        found.append(
            f"{diverging.sum()} of {diverging.size} draws ended in a divergence, so the tails may "
            f"be wrong. Try target_accept=0.95 or more, or tighter priors.{edge * edged}"
        )
    unmixed = table.index[~(table["rhat"] <= MOST_RHAT)]
    if len(unmixed):
        found.append(
            f"R-hat is above {MOST_RHAT} for {listed(list(unmixed))}: the chains disagree. Try "
            "more draws and tune, or tighter priors."
        )
    effective = np.minimum(table["ess_bulk"], table["ess_tail"])
    scarce = table.index[~(effective >= FEWEST_EFFECTIVE)]
    if len(scarce):
        found.append(
            f"There are fewer than {FEWEST_EFFECTIVE} effective draws of {listed(list(scarce))}, "
            "which is too few for reliable quantiles. Try more draws."
        )
    return found
