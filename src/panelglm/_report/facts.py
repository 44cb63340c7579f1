"""What summaries, tables and plots all say of a fit, in words. None of it needs the rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from panelglm._results.fitted import Fitted


class Spread(NamedTuple):
    """One grouping factor's random effects."""

    group: str
    labels: tuple[str, ...]
    sd: list[float]
    correlations: dict[tuple[int, int], float]  # the free ones, below the diagonal


def covariance_name(fitted: Fitted, counted: bool = True) -> str:
    return fitted.estimates.covariance.describe(counted) or "model-based"


def likelihood_name(fitted: Fitted) -> str:
    reml = fitted.options.reml
    return "REML log-likelihood" if reml else fitted.effects.likelihood_name(fitted.family)


def spreads(fitted: Fitted) -> Iterator[Spread]:
    for own in fitted.parameters.covariances:
        matrix = own.matrix(fitted.parameters.variances(fitted.estimates.values))
        sd = np.sqrt(matrix.diagonal()).tolist()
        correlations = {
            (a, b): matrix[a, b] / sd[a] / sd[b] if sd[a] and sd[b] else math.nan
            for a, b in own.cells
            if a != b
        }
        yield Spread(own.group, own.labels, sd, correlations)
