"""A GLM with fe() and a lagged response, on a panel long enough for a first-order correction.

A row's score moves the later rows' columns, and their unit's intercept with them. The products of
scores and later columns estimate that bias (Hahn and Kuersteiner 2011).
"""

from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Floats, Grouping, Ints
from panelglm._effects.absorbed import Absorbed
from panelglm._effects.corrections import Corrected, stepped, times
from panelglm._effects.dynamic import leading_unit, unlinked_others
from panelglm._effects.feedback import lay_out, less_effects
from panelglm._effects.lengths import Lengths
from panelglm._effects.score_bias import fitted_weights
from panelglm._estimation.data import add_each
from panelglm._estimation.effects import Found
from panelglm._estimation.lagged import lag_error
from panelglm._estimation.model import Model
from panelglm._estimation.score_sums import grouping_named
from panelglm._estimation.solve import greatest, some
from panelglm._families.base import Family, level_sums
from panelglm._kernels import CONVERGED, EXPECTED
from panelglm._rows import ByFit

FEWEST_PERIODS = 15
LEFT_OVER = 2.0  # over the periods, the share of the bias that is of the second order
TOLERATED = 1 / 3  # standard errors
WINDOWS = (1.0, 1.5)  # times the root of the periods; a wide one overshoots unless it is needed
FORGOTTEN = 0.02  # the share of an error that may outlast the narrow window


def has_long_correction(family: Family) -> bool:
    """The intercepts alone bias its slopes not at all, or by what `Corrected` removes."""
    link = family.link
    if not family.has_deviance or family.shaped:
        return False
    return (
        link.distribution if family.biased_by_intercepts else link.multiplicative or family.linear
    )


class Scored(NamedTuple):
    """By row, at some params."""

    slopes: Floats
    curvature: Floats
    places: Ints  # on a line where a lag is a distance, and strands lie far apart
    length: int  # of that line

    @classmethod
    def at(
        cls, likelihood: Any, params: Floats, unit: Grouping, step: int, count: ByFit
    ) -> "Scored":
        rows, predictors = likelihood.rows, likelihood.predictors(params)
        weights = fitted_weights(likelihood)
        _, d1, d2 = likelihood.family.derivatives(rows.y, weights, predictors, EXPECTED)
        places, owners, _ = lay_out(rows, unit, {step, step * int(count.max())})
        return cls(d1[0], np.abs(d2[0]), places, len(owners))


def _score_bias(likelihood: Any, params: Floats, name: str, step: int, count: ByFit) -> Floats:
    """From the products of each row's score with the columns up to `count` steps later."""
    unit, counts = grouping_named(likelihood.rows.design, name), likelihood.rows.by_row(count)
    slopes, curvature, places, length = Scored.at(likelihood, params, unit, step, count)
    scores, sizes = np.zeros(length), np.bincount(unit.codes)[unit.codes]
    # A unit's scores add up to zero, which takes about 1 / T of the total from each lag's products.
    scores[places] = (
        slopes / level_sums(unit, curvature)[unit.codes] / (1 - counts / sizes).clip(0.5)
    )
    earlier: Any = sum(scores[places - lag] * (lag <= counts) for lag in range(1, count.max() + 1))
    # To take the effects from these has the result of taking them from every column.
    left = less_effects(likelihood, earlier[None], curvature)[0]
    return -np.asarray(likelihood.column_sums(curvature * left)).T


def _persistence(
    likelihood: Any,
    params: Floats,
    name: str,
    step: int,
    count: ByFit,
    depth: int,
    direction: Floats,
) -> tuple[ByFit, ByFit]:
    """The products of a move in the predictor with that `depth` steps before, and their squares."""
    unit, reduce = grouping_named(likelihood.rows.design, name), likelihood.rows.reduce
    _, curvature, places, length = Scored.at(likelihood, params, unit, step, count)
    move = likelihood.fixed(direction) - likelihood.fixed(0 * direction)
    move = less_effects(likelihood, move[None], curvature)[0] * curvature**0.5
    row_at = np.full(length, -1)
    row_at[places] = np.arange(len(places))
    earlier = row_at[places - depth]
    before, after = np.where(earlier >= 0, [move[earlier], move], 0.0)
    return reduce(after * before), reduce(after**2 + before**2) / 2


class LongDynamic(Corrected):
    name, whole_groups = "absorbed, dynamic, long", True

    def exposed_to_lags(self, model: Model) -> tuple[Grouping, ...]:
        if model.data.singles_out(Lengths.of(model).shortest < FEWEST_PERIODS):
            return model.design.absorbed
        return unlinked_others(model)

    def for_margins(self, model: Model) -> Model | None:
        """The plain estimates have the lag's bias, so their margins are no better."""
        return None

    def search(self, model: Model) -> Found:
        static = Corrected if model.family.biased_by_intercepts else Absorbed
        found = static.search(self, model)
        model, solution, lagged = found.model, found.solution, model.design.lagged_response
        if not model.layout.coefficients or model.data.singles_out(solution.status != CONVERGED):
            return found
        assert lagged is not None
        unit, periods = leading_unit(model), Lengths.of(model).shortest
        step, longest = int(np.gcd.reduce(lagged.lags)), max(lagged.lags)
        inverse = solution.inverse if found.separation is None else found.separation.inverse
        data, depth = model.data, longest // step
        count: ByFit = 1
        lasting: ByFit = 1.0
        for window in WINDOWS:
            widened = data.pending & (lasting >= FORGOTTEN)
            if window > WINDOWS[0] and not some(widened):
                break
            count = np.where(widened, np.rint(window * periods**0.5), count).astype(int)
            given = solution.params, unit.name, step, count
            bias = times(inverse, model.total("apply", _score_bias, *given))
            # The autocorrelation of the part of the predictor that is biased, less its own bias.
            along = np.ascontiguousarray((bias.T / (greatest(np.abs(bias)) + 1e-300)).T)
            crossed, squared = model.total(
                "apply", _persistence, *given, depth, along, merge=add_each
            )
            kept = abs(crossed) / np.maximum(squared, 1e-300)
            lasting = np.minimum(kept + (1 + kept) / periods, 0.99) ** (count / depth)
        errors = np.sqrt(inverse.diagonal(0, -2, -1).T * _dispersion(model, found)).T
        size = greatest(np.abs(bias / np.where(errors > 0, errors, np.inf)))
        left = size * (LEFT_OVER / periods + lasting / (1 - lasting))
        if data.singles_out((2 * depth > count) | (left > TOLERATED)):
            raise lag_error(model, unit)
        return stepped(found, solution.params - bias)


def _dispersion(model: Model, found: Found) -> ByFit:
    if not model.family.dispersed:
        return 1.0
    return model.total("pearson", found.solution.params) / np.maximum(
        model.outcome.size - found.absorbed, 1
    )
