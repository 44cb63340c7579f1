"""What summaries, tables and plots all say of a fit, in words. None of it needs the rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from panelglm._results.results import Results
from panelglm._results.state import State

EFFECTS = {
    "pooled": "pooled",
    "conditional": "conditional",
    "absorbed": "fixed effects",
    "random": "random effects",
}


class Spread(NamedTuple):
    """One grouping factor's random effects."""

    group: str
    labels: tuple[str, ...]
    sd: list[float]
    correlations: dict[tuple[int, int], float]  # the free ones, below the diagonal


def title(state: State) -> str:
    family = state.family
    variance = f", variance {family.variance}" if family.name == "quasi" else ""
    return f"{family.name} ({family.link} link{variance}), {EFFECTS[state.estimates.kind]}"


def level_modelled(state: State) -> str | None:
    family, (name, levels, _, base, _) = state.family, state.target
    if family.two_part:
        zero = f"P({name} > 0)" if family.kind == "hurdle" else "P(excess zero)"
        return f"count part: log mean; zero part: logit of {zero}"
    if family.binary:
        if name.startswith("cbind("):
            return f"P(success) in {name}"
        return f"P({name} = {levels[1] if levels else 1})"
    if levels is None or not family.categorical:
        return None
    if family.kind == "multinomial":
        return f"each level of {name} against {levels[base]}"
    return f"{name} in the order {' < '.join(levels)}; positive slopes favour higher levels"


def covariance_name(state: State) -> str:
    return state.covariance_note or "model-based"


def is_composite(state: State) -> bool:
    """Blow-up and cluster adds up likelihoods that share their rows, so it has no AIC."""
    return state.family.kind == "ordinal" and state.estimates.kind == "conditional"


def likelihood_name(state: State) -> str:
    if state.options.reml:
        return "REML log-likelihood"
    if state.estimates.kind != "conditional":
        return "Log-likelihood"
    return f"{'Composite' if is_composite(state) else 'Conditional'} log-likelihood"


def spreads(fit: Results) -> Iterator[Spread]:
    for covariance, frame in zip(
        fit._state.estimates.covariances, fit.re_cov.values(), strict=True
    ):
        matrix = frame.to_numpy()
        sd = np.sqrt(matrix.diagonal()).tolist()
        correlations = {
            (a, b): matrix[a, b] / sd[a] / sd[b] if sd[a] and sd[b] else math.nan
            for a, b in covariance.cells
            if a != b
        }
        yield Spread(covariance.group, covariance.labels, sd, correlations)
