"""Starting values. They need only be valid and near, so some links are approximated."""

import numpy as np
from numpy.typing import ArrayLike

from panelglm._design import Floats
from panelglm._families import DISTRIBUTIONS, Family


def near_link(link: str, mean: ArrayLike) -> Floats:
    mu = np.asarray(mean, float)[()]  # a scalar's arithmetic is quicker than a 0-d array's
    if link in DISTRIBUTIONS:
        mu = np.minimum(np.maximum(mu, 1e-9), 1 - 1e-9)
        if link == "cloglog":
            return np.log(-np.log1p(-mu))
        logit = np.log(mu / (1 - mu))
        return logit / np.sqrt(2.55 + 0.25 * np.abs(logit)) if link == "probit" else logit
    if link == "identity":
        return mu
    if link == "inverse":
        return 1 / np.where(mu == 0, 1.0, mu)
    mu = np.where(mu > 0, mu, 1e-3)
    return np.log(mu) if link == "log" else np.sqrt(mu) if link == "sqrt" else mu**-2.0


def inside_range(family: Family, mean: Floats, overall: float) -> Floats:
    """Means pulled a little towards the overall one, off the edge of their range."""
    if family.variance == "constant" and family.link == "identity":
        return mean
    if family.variance == "constant":
        return np.where(mean * overall > 0, mean, 0.1 * overall)
    return 0.9 * mean + 0.1 * overall
