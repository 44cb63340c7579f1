"""Shapes, variances and Wald tests for each fit of a batch, from what it kept."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from panelglm._batch.kept import Kept, reference_at
from panelglm._batch.records import Records
from panelglm._design import Floats
from panelglm._errors import ModelError
from panelglm._estimation.covariance import Uniform
from panelglm._inference.hypotheses import read_hypotheses, restricted, wald_numbers
from panelglm._inference.variances import variance_rows
from panelglm._results import coefficients
from panelglm._results.distributions import joint_tail, wald_tail


def thetas(table: Records) -> Floats | None:
    values = np.full(len(table.coef), np.nan)
    for kept in table.kept:
        fitted = kept.fitted
        if not fitted.family.has_one_theta:
            return None
        if kept.places is None:
            values[kept.fits] = (coefficients.theta(fitted) or [np.nan])[0]
        else:
            values[kept.fits] = np.exp(
                fitted.estimates.values[kept.places, fitted.parameters.count]
            )
    return values


def variances(table: Records, z: float) -> tuple[list[str], Floats]:
    """Their names; and fits by those by the estimate and its limits."""
    found: dict[str, Floats] = {}
    for kept in table.kept:
        for k in kept.fits:
            for name, *numbers in variance_rows(kept.at(k), z):
                if name not in found:
                    found[name] = np.full((len(table.coef), 3), np.nan)
                found[name][k] = numbers
    return list(found), np.reshape(list(found.values()), (-1, len(table.coef), 3)).swapaxes(0, 1)


def wald(table: Records, hypothesis: str | Sequence[str]) -> Floats:
    """Fits by the statistic, its degrees of freedom and its p-value."""
    rows = read_hypotheses(hypothesis, table.names)
    involved = np.flatnonzero(rows[:, :-1].any(axis=0))
    rows, names = rows[:, [*involved, -1]], [table.names[j] for j in involved]
    # A contradiction is the caller's fault, and no one fit's.
    restricted(rows, np.zeros(len(names)), np.eye(len(names)))
    result = np.full((len(table.coef), 3), np.nan)
    for kept in table.kept:
        own = kept.fitted.parameters.names
        if not set(names) <= set(own):
            continue
        positions = [own.index(name) for name in names]
        if kept.places is None or kept.fitted.estimates.covariance.factored is not None:
            weights = np.zeros((len(rows), len(own) + 1))
            weights[:, [*positions, -1]] = rows
            for k in kept.fits:
                with suppress(ModelError):
                    result[k] = wald_numbers(kept.at(k), weights)
        elif np.isfinite(values := table.coef[kept.fits][:, involved]).all():
            result[kept.fits] = _wald_together(kept, rows, positions, values)
    return result


def _wald_together(kept: Kept, rows: Floats, positions: list[int], values: Floats) -> Floats:
    statistic, right = restricted(rows, values, kept.covariances(kept.places, positions))
    reference, rank = reference_at(kept.fitted.reference, kept.places), right.shape[1]
    if isinstance(reference, Uniform):
        p_value = joint_tail(statistic, rank, reference.test_df)
    else:
        contrasts, p_value = np.zeros((rank, kept.fitted.parameters.count)), np.empty(len(values))
        for j, own in enumerate(right):
            contrasts[:, positions] = own
            p_value[j] = wald_tail(statistic[j], reference_at(reference, j), contrasts)
    return np.column_stack([statistic, np.where(np.isnan(statistic), np.nan, rank), p_value])
