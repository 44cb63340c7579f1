"""How each row's expected outcome moves with the parameters, for the delta method."""

from functools import partial
from typing import NamedTuple

import numpy as np

from panelglm._design import MAIN, Design, Floats
from panelglm._families.base import STEP, Predictors
from panelglm._parameters import Block
from panelglm._results.fitted import Fitted
from panelglm._results.predict import predictors

SPACING = 0.005  # a cubic on this grid gives a link's distribution function to 11 digits


class Slope(NamedTuple):
    """The derivative in the parameter at each position is `values` times its column."""

    values: Floats  # levels by rows
    columns: tuple[Floats | None, ...]  # None for ones
    positions: range


def _slope(block: Block, design: Design, values: Floats) -> Slope:
    columns = (None,) * block.intercept + design.part(block.part).columns
    return Slope(values, columns, block.positions)


def link_slopes(fitted: Fitted, design: Design, at: Predictors) -> list[Slope]:
    """Of the main predictors."""
    return [
        _slope(block, design, np.broadcast_to(unit[:, None], at.eta.shape))
        for block, unit in zip(fitted.parameters.of(MAIN), np.eye(len(at.eta)), strict=True)
    ]


def mean_and_slopes(
    fitted: Fitted, design: Design, at: Predictors, effects: str
) -> tuple[Floats, list[Slope]]:
    """The family gives those in the few predictors, and the chain rule the coefficients'."""
    family, parameters, values = fitted.family, fitted.parameters, fitted.estimates.values
    mean = partial(_mean, fitted, design)
    by_block = zip(parameters.blocks, family.mean_slopes(at, mean), strict=True)
    slopes = [_slope(block, design, own) for block, own in by_block]
    first = parameters.count + (family.shaped and not family.shape_moves_mean)
    last = len(values) if at.variance is not None else parameters.count + family.shaped
    for j in () if family.is_direct(at) else range(first, last):
        step = STEP * (np.arange(len(values)) == j)
        below, above = (
            mean(predictors(fitted, design, effects, values + s)) for s in (-step, step)
        )
        slopes.append(Slope((above - below) / (2 * STEP), (None,), range(j, j + 1)))
    return mean(at), slopes


def _mean(fitted: Fitted, design: Design, at: Predictors) -> Floats:
    """An integral that differs between many rows by one predictor alone is interpolated."""
    rows, variance = at.eta.shape[1], at.variance
    exact = partial(fitted.effects.expected, fitted.family, design)
    if variance is None or rows < 5000 or not fitted.family.link.distribution:
        return exact(at)
    low, high = at.eta.min(), at.eta.max()
    varying = len(at.eta) > 1 or (at.second is not None and at.second.size >= rows)
    if varying or np.ptp(variance) or not high - low < SPACING * rows / 2:
        return exact(at)
    grid = low + SPACING * np.arange(-1, (high - low) / SPACING + 4)
    table = exact(at._replace(eta=grid[None], variance=np.full(len(grid), variance[0])))
    place = (at.eta[0] - low) / SPACING
    cell = place.astype(np.intp)
    place -= cell
    # The cubic through the four nearest points, by Horner's rule.
    a, b, c, d = table[:, :-3], table[:, 1:-2], table[:, 2:-1], table[:, 3:]
    mean = ((d - a) / 6 + (b - c) / 2).take(cell, axis=1)
    for coefficient in ((a + c) / 2 - b, c - a / 3 - b / 2 - d / 6, b):
        mean *= place
        mean += coefficient.take(cell, axis=1)
    return mean


def conditional_slopes(
    fitted: Fitted, design: Design, at: Predictors
) -> tuple[Floats, list[Slope]]:
    """With strata() a row depends on the others, so differences are taken in each coefficient."""
    mean, slopes = partial(fitted.effects.expected, fitted.family, design), []
    for block, j, column in fitted.parameters.columns(design) if design.rows else ():
        step = STEP / (float(column.std()) or 1.0)
        shift = np.eye(len(at.eta))[:, [block.feeds[0][0]]] * (column - column[0]) * step
        below, above = (mean(at._replace(eta=at.eta + s)) for s in (-shift, shift))
        slopes.append(Slope((above - below) / (2 * step), (None,), range(j, j + 1)))
    return mean(at), slopes
