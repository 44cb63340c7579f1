"""The response as a family needs it: checked, coded and weighted."""

from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats, Mask, Response
from panelglm._errors import DataError, ModelError, PanelGLMWarning, warn
from panelglm._families import Family
from panelglm._kernels import core

MOST_LEVELS = {"ordinal": 500, "multinomial": 100}
LARGEST = 1e100  # squares and cubes of larger responses overflow


class Outcome(NamedTuple):
    name: str
    y: Floats  # numbers, shares of successes, or level codes with the base level as 0
    weights: Floats | None  # for binomial shares, times the trials
    low: float
    high: float
    mean: float
    total_weight: float
    nobs: int  # rows of positive weight
    trials: Floats | None = None
    levels: tuple[str, ...] | None = None  # in their own order, whatever the base
    classes: pd.Index | None = None
    base: int = 0

    def weights_within(self, kept: Mask) -> Floats:
        """The weights, with zero outside these rows."""
        return np.where(kept, 1.0 if self.weights is None else self.weights, 0.0)

    def weighted_sum(self, values: Floats) -> float:
        return float(
            values.sum() if self.weights is None else np.einsum("i,i", values, self.weights)
        )


def prepare_outcome(design: Design, family: Family, reference: object = None) -> Outcome:
    response = design.response
    assert response is not None
    y, weights, trials = response.values, design.weights, None
    levels, classes, base = response.levels, response.classes, 0
    if weights is not None and not weights.any():
        raise DataError("Every row has weight zero, so there are no rows to fit.")
    if response.failures is not None:
        y, trials = _shares(design, response, family)
        weights = trials if weights is None else weights * trials
    elif family.categorical:
        y, levels, classes, base = _code_levels(response, family, weights, reference)
    elif levels is not None:
        _check_two_levels(response, family)
    low, high, total, whole = core.describe(y)
    if not family.categorical:
        _check_range(design, family, y, low, high)
    if family.name == "binomial" and not whole and trials is None:
        trials = weights
    if not whole and not family.dispersed:
        _check_whole(design, family, y if trials is None else y * trials)
    total_weight, nobs = float(len(y)), len(y)
    if weights is not None:
        total, total_weight = float(np.einsum("i,i", y, weights)), float(weights.sum())
        nobs = int(np.count_nonzero(weights))
    mean = total / total_weight
    return Outcome(
        response.name,
        y,
        weights,
        low,
        high,
        mean,
        total_weight,
        nobs,
        trials,
        levels,
        classes,
        base,
    )


def _refuse(design: Design, family: Family, needs: str, bad: Mask, what: str) -> NoReturn:
    assert design.response is not None
    row = int(np.argmax(bad))
    row = row if design.used is None else int(np.flatnonzero(design.used)[row])
    label = row if design.index is None else design.index[row]
    raise DataError(
        f'family="{family.name}" needs {needs}, but {design.response.name!r} has '
        f"{int(bad.sum())} {what} (first at row {label}); correct or drop those rows, "
        "or choose another family."
    )


def _shares(design: Design, response: Response, family: Family) -> tuple[Floats, Floats]:
    assert response.failures is not None
    if not family.binary:
        raise ModelError('cbind() gives successes and failures, which needs family="binomial".')
    negative = (response.values < 0) | (response.failures < 0)
    if negative.any():
        _refuse(design, family, "counts of successes and failures", negative, "negative values")
    trials = response.values + response.failures
    if not (trials if design.weights is None else trials * design.weights).any():
        raise DataError(f"{response.name!r} has no trials in any row, so there is nothing to fit.")
    return response.values / np.where(trials > 0, trials, 1.0), trials


def _check_two_levels(response: Response, family: Family) -> None:
    assert response.levels is not None
    shown = ", ".join(response.levels[:5]) + (", ..." if len(response.levels) > 5 else "")
    if not family.binary and response.levels != ("FALSE", "TRUE"):
        raise DataError(
            f'family="{family.name}" needs numbers, but {response.name!r} has the levels {shown}; '
            'use "binomial", "ordinal" or "multinomial".'
        )
    if len(response.levels) != 2:
        raise DataError(
            f'family="{family.name}" needs two levels, but {response.name!r} has '
            f'{len(response.levels)} ({shown}); recode it, or use "ordinal" or "multinomial".'
        )


def _check_range(design: Design, family: Family, y: Floats, low: float, high: float) -> None:
    if family.binary and (low < 0 or high > 1):
        _refuse(design, family, "values from 0 to 1", (y < 0) | (y > 1), "values outside them")
    positive = family.variance == "mu^3" or family.name == "gamma"
    if positive and low <= 0:
        _refuse(design, family, "positive values", y <= 0, "values of zero or less")
    if family.variance != "constant" and low < 0:
        _refuse(design, family, "values of zero or more", y < 0, "negative values")
    limit = 2.0**53 if family.variance == "mu" and not family.quasi else LARGEST
    if max(high, -low) > limit:
        _refuse(design, family, f"values under {limit:.0e}", np.abs(y) > limit, "larger values")
    if family.two_part and design.weights is not None:
        low, high, _, _ = core.describe(y[design.weights > 0])
    if family.two_part and (low > 0 or high == 0):
        assert design.response is not None
        raise DataError(
            f'family="{family.name}" needs both zeros and positive counts, but '
            f"{design.response.name!r} has no {'zeros' if low else 'positive counts'}; "
            'use "poisson" or "negbin".'
        )


def _check_whole(design: Design, family: Family, counts: Floats) -> None:
    fractional = np.abs(counts - np.round(counts)) > 1e-6 * np.maximum(1, counts * 1e-3)
    if not fractional.any():
        return
    if family.two_part:
        _refuse(design, family, "counts", fractional, "values that are not whole numbers")
    assert design.response is not None
    warn(
        PanelGLMWarning(
            f"{design.response.name!r} gives {int(fractional.sum())} counts that are not whole "
            f"numbers, so the {family.name} likelihood is only a working one; consider a quasi "
            "family or robust standard errors."
        )
    )


def _code_levels(
    response: Response, family: Family, weights: Floats | None, reference: object
) -> tuple[Floats, tuple[str, ...], pd.Index, int]:
    assert response.levels is not None and response.classes is not None
    y, levels, classes = response.values, response.levels, response.classes
    if family.kind == "ordinal" and not response.ordered and levels != ("FALSE", "TRUE"):
        listed = ", ".join(f'"{level}"' for level in levels[:6])
        raise DataError(
            f"The levels of {response.name!r} have no order. Give it, lowest first, as in "
            f"factor({response.name}, levels = c({listed})), or use an ordered categorical."
        )
    if weights is not None or len(levels) == 2:
        present = np.bincount(y.astype(np.intp), weights, len(levels)) > 0
        if not present.all():  # rows of weight zero may take any level that remains
            y = np.maximum(np.cumsum(present) - 1.0, 0.0)[y.astype(np.intp)]
            levels, classes = tuple(np.array(levels, object)[present]), classes[present]
    if not 2 <= len(levels) <= MOST_LEVELS[family.kind]:
        raise DataError(
            f'family="{family.name}" needs 2 to {MOST_LEVELS[family.kind]} levels, but '
            f"{response.name!r} has {len(levels)}; recode it, or choose another family."
        )
    if reference is None:
        return y, levels, classes, 0
    for base, (level, value) in enumerate(zip(levels, classes, strict=True)):
        if np.isscalar(reference) and reference in (level, value):
            return with_base_first(y, base), levels, classes, base
    raise ModelError(
        f"reference={reference!r} is not a level of {response.name!r}; "
        f"choose from {', '.join(levels)}."
    )


def with_base_first(codes: Floats, base: int) -> Floats:
    return np.where(codes == base, 0.0, codes + (codes < base))
