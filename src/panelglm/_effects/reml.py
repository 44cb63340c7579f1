"""Restricted maximum likelihood: a linear mixed model's coefficients are integrated out."""

import math

import numpy as np

from panelglm._design import Floats
from panelglm._errors import DataError
from panelglm._estimation.layout import block_diagonal
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution
from panelglm._kernels import GRADIENT, OBSERVED, core


def restricted(model: Model, objective: core.Objective, full: Solution, start: Floats) -> Solution:
    """From the maximum-likelihood solution `full`, which was begun at `start`."""
    count = model.layout.coefficients
    if model.outcome.nobs <= count:
        raise DataError("REML needs more rows than coefficients; use fewer terms.")
    beta, precision = full.params[:count], full.information[:count, :count]
    transform = model.layout.transform[: model.parameters.count, :count]
    kept = transform[transform.any(axis=1)]
    constant = 0.5 * count * math.log(2 * math.pi) + np.linalg.slogdet(kept)[1]

    def evaluate(variances: Floats, order: int) -> tuple[float, Floats, Floats]:
        nonlocal beta, precision
        value, gradient, information = objective.evaluate(np.r_[beta, variances], OBSERVED)
        try:
            root = np.linalg.inv(np.linalg.cholesky(information[:count, :count]))
        except np.linalg.LinAlgError:
            value = math.nan
        if not math.isfinite(value):
            return math.nan, variances, information[count:, count:]
        precision = information[:count, :count]
        beta = beta + root.T @ (root @ gradient[:count])

        def slope(at: Floats) -> Floats:
            return objective.evaluate(np.r_[at, variances], GRADIENT)[1][count:]

        # The gradient is the mean of the likelihood's over the coefficients' posterior. That one
        # is quadratic in them, so a point on either side along each axis gives the mean exactly.
        value, centre, _ = objective.evaluate(np.r_[beta, variances], GRADIENT)
        mean = centre[count:].copy()
        for axis in root:
            mean += 0.5 * (slope(beta + axis) + slope(beta - axis)) - centre[count:]
        return value + np.log(root.diagonal()).sum() + constant, mean, information[count:, count:]

    # Zero is a stationary point of every variance, so a search must not begin there.
    begin = np.where(np.abs(full.params) < 0.05 * np.abs(start), 0.3 * start, full.params)[count:]
    size = len(begin)
    criterion = core.Callback(evaluate, size, size)
    criterion.sd_count = model.layout.variance_count
    found = model.maximise(criterion, begin, subsample=False)
    evaluate(found.params, GRADIENT)
    return found._replace(
        iterations=full.iterations + found.iterations,
        params=np.r_[beta, found.params],
        information=block_diagonal([precision, found.information]),
        inverse=block_diagonal([core.invert(precision.copy()), found.inverse]),
    )
