"""Separation in a model of one predictor, from the rows' columns and the edges that they are on.

The information cannot tell a direction that is flat from one that only rows far out hold back.
The rows can: a direction separates if it moves some outward, and no other at all.
"""

from typing import Any, NamedTuple

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Ints, Mask, Matrix
from panelglm._estimation.basis import triangle_of
from panelglm._estimation.bounds import APART, MOST_DIRECTIONS, MOST_MOVES, Bounds, nearest_sum
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.score_sums import paired_within
from panelglm._estimation.solve import Solution
from panelglm._families.base import STILL
from panelglm._kernels import CONVERGED, EXPECTED, core

MOST_WORK = 2**22  # rows times the square of the coefficients; more rows leave less in doubt
LIGHT = 1e-2  # at a maximum, a row whose likelihood has a greater slope is not separated
FAINT = 1e-6  # a row's curvature, from which it hardly counts
UNMOVED = 1e-9  # by a direction of length one, in standardised columns
LONGEST = 1e6  # a path along which rounding still moves no row


class Separating(NamedTuple):
    """Directions are orthonormal columns."""

    flat: Floats
    distances: Floats  # along those, that take each separated row outward
    rest: Floats
    faint: Floats  # among the rest, those that move only rows that hardly count


def has_edge_rows(model: Model) -> bool:
    """Whether the rows' sides alone decide, given an intercept for each group if there are any."""
    design, ends = model.design, np.array([0.0, 1.0])
    grouped = not model.effects.own_intercept and not (design.slopes or design.lagged_response)
    if len(design.groupings) != grouped or len(model.layout.blocks) != 1:
        return False
    edges = np.nan_to_num(model.family.infinite_intercepts(ends, ends))
    return bool(edges.any()) and model.settings.jeffreys is None


def _sides(likelihood: Likelihood) -> tuple[Floats, Mask]:
    """By row, 1 or -1 if it gains for ever that way, or 0; and which rows count."""
    y, weights = likelihood.y, likelihood.informative_weights()
    sides = np.nan_to_num(likelihood.family.infinite_intercepts(y, y))
    return sides, np.ones(len(y), bool) if weights is None else weights > 0


def _along(likelihood: Likelihood, direction: Floats) -> Floats:
    """How far it moves each row's predictor, without any groups' intercepts."""
    basis = likelihood.layout.bases[MAIN]
    slopes = direction[basis.intercept : likelihood.layout.coefficients] * basis.scale
    level = basis.intercept * direction[0] - slopes @ basis.centre
    columns = Matrix((), likelihood.columns, False, {})
    return columns.linear(np.append(level, slopes), len(likelihood.y))


# The directions that separate.


def _pairs(sides: Floats, live: Mask, groups: Grouping, most: int) -> tuple[Ints, Ints] | None:
    """In a group, each row with one that is on no edge; or else each rising with each falling."""
    codes, inner = groups.codes, np.full(groups.count, -1)
    inner[codes[live & (sides == 0)]] = np.flatnonzero(live & (sides == 0))
    pinned = inner[codes] >= 0
    rising, falling = (np.flatnonzero(live & ~pinned & (sides == own)) for own in (1, -1))
    if np.bincount(codes[falling], minlength=groups.count)[codes[rising]].sum() > most:
        return None
    rows, (rising, falling) = np.flatnonzero(live & pinned), paired_within(groups, rising, falling)
    return np.r_[rows, rising], np.r_[inner[codes[rows]], falling]


def _table(likelihood: Likelihood, params: Floats) -> Floats | None:
    """The rows' sides, their likelihoods' slopes and curvatures, and the columns of the params.

    Beside groups' intercepts the rows are differences, with about a logit's slopes.
    """
    (sides, live), basis = _sides(likelihood), likelihood.layout.bases[MAIN]
    design, weights = likelihood.rows.design, likelihood.rows.weights
    x = basis.standardised(design.main.columns) if len(basis.centre) else np.empty((0, len(sides)))
    if not design.groupings:
        at = likelihood.y, weights, likelihood.predictors(params), EXPECTED
        _, slopes, curvatures = likelihood.family.derivatives(*at)
        ones = np.ones((int(basis.intercept), len(sides)))
        return np.vstack([sides, np.abs(slopes), np.abs(curvatures), ones, x])[:, live]
    if (pairs := _pairs(sides, live, design.groupings[0], 4 * MOST_WORK // len(x) ** 2)) is None:
        return None
    (rows, others), offset = pairs, design.main.offset
    eta = params @ x + (0.0 if offset is None else offset)
    slopes = np.exp(-(sides[rows] * (eta[rows] - eta[others])).clip(0, 700))
    slopes *= 1.0 if weights is None else weights[rows]
    return np.vstack([sides[rows], slopes, slopes, x[:, rows] - x[:, others]])


def _side_by_side(parts: list[Any]) -> Floats | None:
    return None if any(own is None for own in parts) else np.hstack(parts)


def _leaving_still(x: Floats) -> Floats:
    """The directions that move none of these rows."""
    if not x.size:
        return np.eye(len(x))
    _, sizes, axes = np.linalg.svd(triangle_of([x], np.ones(x.shape[1])))
    return np.asarray(axes[np.count_nonzero(sizes > UNMOVED * x.shape[1] ** 0.5) :].T)


def _fix_every_direction(x: Floats) -> bool:
    sizes = np.linalg.eigvalsh(x @ x.T)
    return bool(sizes[0] > 1e-12 * sizes[-1])


def separating(model: Model, solution: Solution, journey: Floats) -> Separating | None:
    """None if the rows are many, or their columns are all but collinear."""
    many = model.outcome.nobs * model.layout.size**2 > MOST_WORK
    if many or model.family.shaped:
        return None
    if (table := model.total("apply", _table, solution.params, merge=_side_by_side)) is None:
        return None
    (sides, slopes, curvatures), x, nothing = table[:3], table[3:], np.empty((len(journey), 0))
    firm, counted = sides == 0, curvatures > FAINT * model.unit
    if solution.status == CONVERGED:
        firm |= slopes > LIGHT * model.unit
    if _fix_every_direction(x[:, firm & counted]):
        return Separating(nothing, np.zeros(0), np.eye(len(x)), nothing)
    if not _fix_every_direction(x):
        return None
    flat, distances = _outward(x * np.where(firm, 1.0, sides), firm, journey)
    rest = np.linalg.qr(flat, "complete")[0][:, flat.shape[1] :]
    faint = rest @ _leaving_still(rest.T @ x[:, counted]) if rest.size else rest
    return Separating(flat, distances, rest, faint)


def _outward(x: Floats, firm: Mask, journey: Floats) -> tuple[Floats, Floats]:
    """The directions that leave still whatever rows must be, and a path that raises all the rest.

    The solver's `journey` nearly always serves. If not, either the rows' moves have a mean of zero,
    whose rows must stay still, or their shortest mean is a path (Gordan's theorem).
    """
    firm = firm.copy()
    while (flat := _leaving_still(x[:, firm])).size:
        moves = flat.T @ x
        lengths = np.linalg.norm(moves, axis=0)
        if not len(rows := np.flatnonzero(~firm & (lengths > 10 * UNMOVED))):
            break
        moves, distances = moves[:, rows], journey @ flat
        distances /= max(np.abs(distances).max() / LONGEST, 1.0)
        if (reached := distances @ moves).min() > 1:
            return flat, distances
        units, last = moves / lengths[rows], np.append(np.zeros(len(moves)), 1.0)
        weights = nearest_sum(np.vstack([units, np.ones(len(rows))]), last)
        path = units @ weights
        if (path @ units).min() > 0.5 * path @ path > APART**2:
            return flat, distances + path * ((10 - reached) / (path @ moves)).max()
        firm[rows[weights > 1e-3 * weights.max()]] = True
    return flat[:, :0], np.zeros(0)


# The bounds on the paths.


def _in_groups(
    along: Floats, sides: Floats, live: Mask, codes: Ints, count: int
) -> tuple[Ints, Floats, Mask]:
    """By row: one of its group's lowest that may not fall, a level between those and the highest
    that may not rise, and whether the path parts the two, which leaves the intercept free.
    """
    low = core.level_ranges(along, np.where(sides >= 0, live, 0.0), codes, count)[0]
    high = core.level_ranges(along, np.where(sides <= 0, live, 0.0), codes, count)[1]
    lowest, rows = np.zeros(count, np.intp), np.flatnonzero(live & (sides >= 0))
    rows = rows[along[rows] == low[codes[rows]]]
    lowest[codes[rows]] = rows
    both = np.isfinite(low) & np.isfinite(high)
    low, high = np.where(both, low, np.nan), np.where(both, high, np.nan)
    return lowest[codes], (low + high)[codes] / 2, (low - high > STILL)[codes]


def _bounds(likelihood: Likelihood, path: Floats, flat: Floats) -> Bounds | None:
    """None if the path takes a row inward, or moves too many."""
    (sides, live), along = _sides(likelihood), _along(likelihood, path)
    origins, sets = None, np.full(len(along), -1)
    for groups in likelihood.rows.design.groupings:
        origins, levels, free = _in_groups(along, sides, live, groups.codes, groups.count)
        along, sets = along - levels, np.where(free, 2 * groups.codes + (sides > 0), -1)
    rows = np.flatnonzero(live & (np.abs(along) > STILL / 2))
    if (np.sign(along[rows]) != sides[rows]).any():
        return None

    def moves(directions: Floats, rows: Ints) -> Floats:
        found = np.empty((directions.shape[1], len(rows)))
        for own, direction in zip(found, directions.T, strict=True):
            along = _along(likelihood, direction)
            own[:] = (along[rows] - (0 if origins is None else along[origins[rows]])) * sides[rows]
        return found

    # Dummies repeat their moves, which two random directions show.
    alone = rows[sets[rows] < 0]
    marks = moves(flat @ np.random.default_rng(0).normal(size=(flat.shape[1], 2)), alone).round(9)
    alone = alone[np.unique(marks[0] + 1j * marks[1], return_index=True)[1]]
    rows = np.r_[alone, rows[sets[rows] >= 0]]
    return None if len(rows) * flat.shape[1] > MOST_MOVES else Bounds(moves(flat, rows), sets[rows])


def _joined(parts: list[Bounds | None]) -> Bounds | None:
    found = [own for own in parts if own is not None]
    if len(found) < len(parts) or sum(own.moves.size for own in found) > MOST_MOVES:
        return None
    sets = [np.where(own.sets < 0, -1, own.sets + (k << 33)) for k, own in enumerate(found)]
    return Bounds(np.hstack([own.moves for own in found]), np.concatenate(sets))


def row_bounds(model: Model, path: Floats, flat: Floats) -> Bounds | None:
    """None if a shape goes along, or they would be too many."""
    if flat.shape[1] > MOST_DIRECTIONS or np.abs(flat[model.layout.coefficients :]).sum() > 1e-6:
        return None
    found: Bounds | None = model.total("apply", _bounds, path, flat, merge=_joined)
    return found if found is not None and found.moves.size else None
