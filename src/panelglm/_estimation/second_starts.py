"""Other starts, for a likelihood that may have a higher maximum than the one first found.

In a part whose tails level off, as the zero part of zip does, rows can be shared out between the
parts in more than one way. That is likely where the part is weakly determined, and where one of its
columns is skewed: a few far rows then flatten a slope that the rest would make steep.

Theta does the same in a small sample: a far count is either fitted by the slopes, at the Poisson
limit, or left to the dispersion. So a weak theta is started again from the other side.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from panelglm._design import Floats
from panelglm._dummies import in_rows
from panelglm._estimation.basis import Basis
from panelglm._estimation.model import Model
from panelglm._estimation.solve import ROUGH, Solution, greatest, negated, some
from panelglm._kernels import CONVERGED, INVALID, core
from panelglm._parameters import Block
from panelglm._rows import ByFit, Rows

GLANCE = 300  # rows, which show a column's shape
SKEWED = 5.0  # the length of a tail over that of the bulk; a normal column has 2
MOST_COLUMNS = 3
WEAK = 0.3  # a standard error of the part's intercept
# A few zeros at the end of a column give a likelihood that rises a little, without limit on the
# coefficients. So small a gain is chance, and the finite maximum is the consistent one.
CHANCE_GAIN = 4.0
SAME = 0.3  # a squared distance in standard errors; other maxima lie 10 or more away
FAR_THETA, END_THETA = 6.0, 10.0  # logs: where the likelihood is nearly level, and a start there


def higher_start(
    model: Model, start: Floats, found: Solution, objective: core.Objective | None = None
) -> Floats | None:
    """Params near a maximum above the one that was `found` from `start`, if there is one.

    The `objective` may be given if searching it again disturbs nothing.
    """
    data = model.data
    if not (model.family.plateaus or _theta_levels_off(model)):
        return None
    if data.singles_out(found.status == INVALID):
        return None
    best = found
    for other, wanted in _other_starts(model, start, found):
        objective = objective or model.fork().objective()
        tried = _from_other(model, objective, other, wanted, found)
        higher = (tried.status != INVALID) & (tried.value > best.value + 1e-3 * model.unit)
        if not data.singles_out(higher):
            continue
        if _is_finite(model, tried) or tried.value > best.value + CHANCE_GAIN * model.unit:
            best = tried
    return None if best is found else best.params


def _theta_levels_off(model: Model) -> bool:
    """Only pooled fits that are not large try its other side, as there a search costs little."""
    bounded = model.family.has_one_theta and model.family.bounded_parameters > 0
    return bounded and not (model.settings.large or model.layout.variance_count)


def _from_other(
    model: Model, objective: core.Objective, start: Floats, wanted: ByFit, found: Solution
) -> Solution:
    """Most searches lead back to the maximum that was found, and are ended once that is plain."""
    climb = partial(model.maximise, objective, polish=False, most=30)
    if model.settings.large:
        return climb(start, tolerance=1e-6, only=wanted)
    tried = climb(start, tolerance=ROUGH, only=wanted)
    move = tried.params - found.params
    back = (abs(tried.square(move)) + abs(found.square(move)) < SAME * model.unit) & (
        tried.value < found.value + model.unit * SAME
    )
    if some(onward := wanted & negated(back) & (tried.status == CONVERGED)):
        tried = climb(tried.params, tolerance=1e-6, only=onward).where(onward, tried)
    return tried


def _is_finite(model: Model, solution: Solution) -> bool:
    """On a path to infinity, the errors grow much faster than the coefficients."""
    count = model.layout.coefficients
    variances, sizes = solution.inverse.diagonal()[:count] * model.unit, solution.params[:count]
    bounded = (variances > 0) & (variances < 100 * np.maximum(sizes**2, 1))
    return solution.status == CONVERGED and bool(bounded.all())


def _other_starts(model: Model, start: Floats, found: Solution) -> Iterator[tuple[Floats, ByFit]]:
    """Each with the stacked fits that want it."""
    layout = model.layout
    if _theta_levels_off(model) and some(weak := _is_weak(model, found, layout.coefficients)):
        across = found.params.copy()
        across[..., -1] = np.where(np.abs(across[..., -1]) < FAR_THETA, END_THETA, 0.0)
        yield across, weak
    for block in layout.blocks:
        if block.part not in model.family.plateaus or not block.intercept:
            continue
        first = block.positions.start
        if some(weak := _is_weak(model, found, first)):
            larger = start + np.zeros(found.params.shape)
            larger.T[first] += 1.0  # the part takes more of the rows
            yield larger, weak
        for position, edge, width, skewed in _skewed_columns(model, block):
            steep = found.params.copy()
            steep[..., block.indices] = 0.0
            steep[..., position], steep[..., first] = -2 / width, 2 * edge / width - 1
            shape = steep[..., layout.coefficients : layout.fixed]
            np.clip(shape, -2.0, 2.0, out=shape)  # off its boundary
            yield steep, skewed


def _is_weak(model: Model, found: Solution, position: int) -> ByFit:
    variance = found.inverse.T[position, position] * model.unit
    return negated((variance > 0) & (variance < WEAK**2))


def _glance(rows: Rows, part: str, basis: Basis) -> Floats:
    """Columns by fits by some of their rows. Shorter fits end in NaN."""
    given, starts = rows.design.part(part).columns, rows.starts
    if starts is None:
        step = max(rows.design.rows // GLANCE, 1)
        return basis.standardised(in_rows(given, slice(None, None, step)))[:, None]
    sizes = np.diff(starts)[:, None]
    steps = np.maximum(sizes // GLANCE, 1)
    offsets = steps * np.arange((-(-sizes // steps)).max())
    chosen = (starts[:-1, None] + np.minimum(offsets, sizes - 1)).ravel()
    columns = basis.standardised(in_rows(given, chosen))
    return np.where(offsets < sizes, columns.reshape(-1, *offsets.shape), np.nan)


def _skewed_columns(model: Model, block: Block) -> list[tuple[int, ByFit, ByFit, ByFit]]:
    """The most skewed: each one's position, its crowded edge, and the way on to its middle.

    Last come the stacked fits in which it is skewed.
    """
    if not block.slopes:
        return []
    sample = model.data.over_rows(
        _glance, block.part, model.layout.bases[block.part], merge=np.dstack
    )
    sample = np.ascontiguousarray(sample)
    sample.sort()
    tails, shape = core.long_tails(sample), getattr(model.outcome.rows, "shape", ())
    found = []
    for j, side in product(range(len(tails)), (0, 1)):
        if greatest(tails[j, side, 2]) <= SKEWED:
            continue
        edge, width, skew = tails[j, side]
        own = edge.reshape(shape), width.reshape(shape), skew.reshape(shape) > SKEWED
        found.append((skew.max(), block.slopes[j], *own))
    found.sort(key=lambda own: own[:2], reverse=True)
    return [own[1:] for own in found[: MOST_COLUMNS * sample.shape[1]]]
