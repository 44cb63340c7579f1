"""Which predictions, and so which margins and contrasts, the data identify.

The likelihood is flat along a null vector of the design, so a row is identified if that vector
leaves its predictor alone. One random mixture of all the null vectors tests them together. Under
separation a row must also have one limit: see `limits`.
"""

from enum import IntFlag
from typing import Any

import numpy as np

from panelglm._design import MAIN, SHAPE, Design, Floats, Mask, Matrix
from panelglm._dummies import Dummy, any_coded
from panelglm._errors import EstimabilityWarning, warn
from panelglm._estimation.basis import Basis, Products
from panelglm._estimation.coded import least_squares
from panelglm._estimation.data import InMemory, add_each
from panelglm._estimation.effects import Known
from panelglm._estimation.model import Model
from panelglm._families.base import FAR, Predictors
from panelglm._results.coefficients import redundant
from panelglm._results.fitted import Fitted, remembered
from panelglm._results.limits import limits, without_one_limit

NOTICEABLE = 1e-5  # a departure along a null vector, whose columns have a spread near one
# A group's null effect gives away its value of an absorbed column. A file has only the remainder
# after this, which still shows all but one in 1,600 of the rows that have another value.
PERIOD = 2.0**-5
FARTHEST = 500.0  # that a column should move a row, so that rounding stays below what is noticeable


class Doubt(IntFlag):
    """Why a quantity, or only its standard error, is not identified."""

    ALIASED = 1
    UNCONNECTED = 2
    ABSORBED = 4
    SEPARATED = 8
    NO_DERIVATIVE = 16
    NO_ROWS = 32
    NO_PREDICTION = 64
    AT_LIMIT = 128  # the estimate is a limit under separation, which has no standard error
    WITHHELD = 256


_REASONS = {
    Doubt.ALIASED: "an empty cell, or a column that is aliased or absorbed",
    Doubt.UNCONNECTED: "fe() levels that no chain of fitted rows connects",
    Doubt.ABSORBED: "a change in a column whose levels fe() absorbs (write it with factor())",
    Doubt.SEPARATED: "coefficients that separation leaves without a finite value",
    Doubt.WITHHELD: (
        "separation, where it takes the fitted rows to tell which have a limit, and a saved file "
        "lacks them (predict from the original fit, or from a pickle of it)"
    ),
    Doubt.NO_DERIVATIVE: "a row where a term has no derivative, as sqrt() has none at 0",
    Doubt.NO_PREDICTION: "a level at which some rows have a missing term",
    Doubt.NO_ROWS: "a group that has no rows to average",
}


def warn_of_doubts(what: str, doubts: int, advice: str = "", shown: str = "NaN") -> None:
    reasons = "; or ".join(reason for doubt, reason in _REASONS.items() if doubts & doubt)
    warn(EstimabilityWarning(f"Not identified ({shown}): {what}, through {reasons}.{advice}"))


# Aliased columns and unconnected levels.


def _all_columns(design: Design) -> list[Floats]:
    return [column for matrix in design.parts.values() for column in matrix.columns]


@remembered
def null_vectors(fitted: Fitted) -> dict[str, Floats]:
    """By part with aliased columns: a weight and a centre for 1, and for every part's columns."""
    if fitted.estimates.aliased is None or fitted.held is None:
        return {}
    model = fitted.model()
    screened = model.layout.bases.items()
    lost = {p: b.aliased for p, b in screened if b.aliased is not None and b.aliased.any()}
    if not lost:
        return {}
    plain = model.but(bases={p: model.data.basis(p, b.intercept, b.recoding) for p, b in screened})
    return {part: _null_vector(plain, part, model.layout.bases[part]) for part in lost}


def _null_vector(plain: Model, part: str, screened: Basis) -> Floats:
    """Aliased columns get random weights, and the others undo them on the informative rows."""
    from scipy.linalg import lstsq

    bases, outcome = plain.layout.bases, plain.outcome
    # A main column that repeats a nominal one is aliased too.
    shifts = {block.part for block in plain.layout.blocks if block.shift and part == MAIN}
    before = {name: bases[name] for name in shifts if len(bases[name].centre)}
    unit, own = outcome.weight / outcome.nobs, bases[part]
    # Cross-products are quicker on codes, but lose too many digits of nearly collinear columns.
    if not before and any_coded(plain.design.part(part).columns) and screened.mixture is None:
        zeros = np.zeros(len(own.transform))
        products = plain.total("apply", least_squares, part, zeros, merge=add_each)[2]
    else:
        products = plain.total("products", part, before, unit, merge=Products.merge).triangle
    aliased = np.zeros(products.shape[1], bool)
    assert screened.aliased is not None
    aliased[-len(own.centre) :] = screened.aliased[own.intercept :]
    weights = aliased * np.random.default_rng(len(aliased)).uniform(1, 2, len(aliased))
    for j, origin in own.recoding.origins.items() if own.recoding else ():
        weights[j - len(own.scale)] /= max(abs(origin) * own.scale[j] / FARTHEST, 1.0)
    if not aliased.all():
        kept = products[:, ~aliased]
        weights[~aliased] = lstsq(kept, -products @ weights, lapack_driver="gelsy")[0]
    rounding = 1e-11 if screened.mixture is None else 1e-7  # near collinearity enlarges it
    weights[np.abs(weights) < rounding] = 0.0
    vectors, first, constant = {}, int(own.intercept), weights[0] * own.intercept
    for name, basis in (before | {part: own}).items():
        # A constant column has no scale.
        scale = np.where(
            basis.scale > 0, basis.scale, 1 / (np.abs(basis.centre) + (basis.centre == 0))
        )
        # A basis is centred on values of rows, which a file must not hold.
        slopes, centre = weights[first : first + len(scale)] * scale, basis.centre * scale
        rounded = centre.round() / scale
        constant += slopes @ (rounded - basis.centre)
        if basis.recoding is not None:
            given = basis.recoding.back[:, 1:] @ slopes
            constant, slopes = constant + given[0] + (given[1:] - slopes) @ rounded, given[1:]
        vectors[name] = [slopes, rounded]
        first += len(scale)
    by_part = (vectors.get(p, np.zeros((2, len(m.names)))) for p, m in plain.design.parts.items())
    absorbed = plain.design.absorbed or plain.design.strata is not None
    return np.hstack([[[0.0 if absorbed else constant], [0.0]], *by_part])


def _bearing_vectors(fitted: Fitted, link: bool = False, chances: bool = False) -> list[Floats]:
    """Those that bear on the link, on the mean, or on the `chances` of each outcome."""
    shape = chances or fitted.family.shape_moves_mean
    return [
        own
        for part, own in null_vectors(fitted).items()
        if part == MAIN or (not link and (shape or part != SHAPE))
    ]


def departures(fitted: Fitted, design: Design, link: bool = False, chances: bool = False) -> Floats:
    """How far the null vector moves each row, before any groups' intercepts make up for it."""
    vectors = _bearing_vectors(fitted, link, chances)
    moved, columns = np.zeros(design.rows), _all_columns(design)
    for weights, centres in vectors:
        used = np.flatnonzero(weights[1:])
        coded = [j for j in used if isinstance(columns[j], Dummy)]
        slopes, dummies = weights[1:][coded], tuple(columns[j] for j in coded)
        constant = weights[0] - slopes @ centres[1:][coded]
        moved += Matrix((), dummies, True, {}).linear(np.append(constant, slopes), design.rows)
        for j in np.setdiff1d(used, coded):  # centred first, since a date's size would cost digits
            moved += weights[1 + j] * (columns[j] - centres[1 + j])
    return moved


def null_slopes(fitted: Fitted, design: Design) -> dict[str, Floats]:
    """The same for each column of each part, for a row's derivative."""
    ends = np.cumsum([len(matrix.names) for matrix in design.parts.values()])
    weights = sum((own[0, 1:] for own in _bearing_vectors(fitted)), np.zeros(ends[-1]))
    return dict(zip(design.parts, np.split(weights, ends), strict=False))


def null_direction(fitted: Fitted) -> Floats:
    """A null vector over the coefficients. It moves every one that is aliased."""
    parameters = fitted.parameters
    direction, rng = np.zeros(parameters.count), np.random.default_rng(0)
    widths = {part: width for part, _, width in parameters.widths}
    order = list(fitted.recipe.plan.parts)
    starts = dict(zip(order, np.cumsum([1, *(widths[part] for part in order)]), strict=False))
    for part, (weights, centres) in null_vectors(fitted).items():
        sizes = {id(block): rng.uniform(1, 2) for block in parameters.of(part)}
        if part == MAIN:  # the thresholds must move with the main predictor
            size = next(iter(sizes.values()))
            sizes |= {id(b): -size * b.shift for b in parameters.blocks if b.shift is not None}
        for block in parameters.blocks:
            first, constant = starts.get(block.part, 0), weights[0] - weights @ centres
            own = [constant] * block.intercept + [*weights[first : first + len(block.slopes)]]
            direction[block.indices] += sizes.get(id(block), 0.0) * np.array(own)
    unmoved = redundant(fitted) & (direction == 0)
    direction[unmoved] = rng.uniform(1, 2, unmoved.sum())
    return direction


@remembered
def null_effects(fitted: Fitted) -> dict[str, Floats]:
    """The absorbed effects that offset the null vector, plus a shift of unconnected levels."""
    if fitted.held is None or not fitted.effects.has_means or fitted.effects.own_intercept:
        return {}
    if not isinstance(fitted.held.data, InMemory):
        return {}
    model = fitted.model()
    moved = departures(fitted, model.design) if null_vectors(fitted) else None
    return fitted.effects.null_effects(model, moved)


def folded(moves: Floats) -> Floats:
    """Rounded too, as further digits would single out the value among round ones."""
    moves = np.round(moves * 2**19) / 2**19
    return moves - PERIOD * np.floor(moves / PERIOD + 0.5)


def _doubts_of_columns(fitted: Fitted, design: Design, link: bool, chances: bool) -> Any:
    aliased, effects = null_vectors(fitted), null_effects(fitted)
    if not (effects or aliased):
        return 0
    moved = departures(fitted, design, link, chances)
    tolerance = NOTICEABLE + 1e-8 * np.abs(moved)
    if effects:
        zero = Predictors(np.zeros((1, design.rows)), None, 0.0)
        moved -= fitted.effects.add(zero, design, Known([], lambda: effects, "estimated")).eta[0]
        moved = folded(moved) if fitted.known.get("null_effects_folded") else moved
    elif design.strata is not None:  # only differences within a stratum have a meaning
        codes, count = design.strata.codes, design.strata.count
        moved -= (np.bincount(codes, moved, count) / np.bincount(codes, None, count))[codes]
    elif not fitted.effects.own_intercept:
        return 0
    several = bool(effects) and (len(design.absorbed) > 1 or bool(design.slopes))
    doubt = Doubt.ALIASED * bool(aliased) | Doubt.UNCONNECTED * several
    return (np.abs(moved) > tolerance) * int(doubt)


# Rows.


def is_settled(fitted: Fitted, at: Predictors, mean: Floats | None) -> Mask:
    """Rows that an infinite intercept, a certain zero or a stratum's totals decide alone."""
    infinite = np.asarray(np.isinf(at.eta).any(axis=0))
    settled = infinite & (not fitted.effects.own_intercept)
    if mean is None:
        return settled
    if fitted.family.has_classes and not fitted.effects.has_means:
        settled = settled | (mean > 1 - 1e-12).any(axis=0)
    if towards := fitted.family.towards_zero:  # the zero part may decide, whatever the counts do
        assert at.second is not None
        infinite = infinite & (towards[1] * at.second[0] < FAR / 2)
    return np.asarray(settled | ((mean == 0).all(axis=0) & ~infinite))


def row_doubts(
    fitted: Fitted, design: Design, at: Predictors, mean: Floats | None, chances: bool = False
) -> Any:
    """Each new row's `Doubt`, or 0 for them all. Without a `mean` it is for the link scale."""
    doubts = _doubts_of_columns(fitted, design, mean is None, chances)
    if np.any(doubts):
        doubts *= ~is_settled(fitted, at, mean)
    if fitted.estimates.direction is not None and (found := limits(fitted)) is not None:
        doubt = Doubt.WITHHELD if found.withheld else Doubt.SEPARATED
        doubts |= without_one_limit(fitted, design, link=mean is None) * int(doubt)
    return doubts
