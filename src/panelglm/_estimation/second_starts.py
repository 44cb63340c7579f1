"""Other starts, for a likelihood that may have a higher maximum than the one first found.

In a part whose tails level off, as the zero part of zip does, rows can be shared out between the
parts in more than one way. That is likely where the part is weakly determined, and where one of its
columns is skewed: a few far rows then flatten a slope that the rest would make steep.
"""

from collections.abc import Iterator

import numpy as np

from panelglm._design import Floats
from panelglm._estimation.basis import Basis
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution
from panelglm._kernels import CONVERGED, INVALID
from panelglm._parameters import Block
from panelglm._rows import Rows

GLANCE = 300  # rows, which show a column's shape
SKEWED = 5.0  # the length of a tail over that of the bulk; a normal column has 2
MOST_COLUMNS = 3
WEAK = 0.3  # a standard error of the part's intercept
# A few zeros at the end of a column give a likelihood that rises a little, without limit on the
# coefficients. So small a gain is chance, and the finite maximum is the consistent one.
CHANCE_GAIN = 4.0


def higher_start(model: Model, start: Floats, found: Solution) -> Floats | None:
    """Params near a maximum above the one that was `found` from `start`, if there is one."""
    if not model.family.plateaus or found.status == INVALID:
        return None
    best, objective = found, None
    for other in _other_starts(model, start, found):
        objective = objective or model.fork().objective()
        tried = model.maximise(objective, other, tolerance=1e-6, polish=False, most=30)
        if tried.status == INVALID or not tried.value > best.value + 1e-3 * model.unit:
            continue
        if _is_finite(model, tried) or tried.value > best.value + CHANCE_GAIN * model.unit:
            best = tried
    return None if best is found else best.params


def _is_finite(model: Model, solution: Solution) -> bool:
    """On a path to infinity, the errors grow much faster than the coefficients."""
    count = model.layout.coefficients
    variances, sizes = solution.inverse.diagonal()[:count] * model.unit, solution.params[:count]
    bounded = (variances > 0) & (variances < 100 * np.maximum(sizes**2, 1))
    return solution.status == CONVERGED and bool(bounded.all())


def _other_starts(model: Model, start: Floats, found: Solution) -> Iterator[Floats]:
    layout = model.layout
    for block in layout.blocks:
        if block.part not in model.family.plateaus or not block.intercept:
            continue
        first = block.positions.start
        if not 0 < found.inverse[first, first] * model.unit < WEAK**2:
            larger = start.copy()  # the part takes more of the rows
            larger[first] += 1.0
            yield larger
        for position, edge, width in _skewed_columns(model, block):
            steep = found.params.copy()
            steep[block.indices] = 0.0
            steep[position], steep[first] = -2 / width, 2 * edge / width - 1
            shape = steep[layout.coefficients : layout.fixed]
            np.clip(shape, -2.0, 2.0, out=shape)  # off its boundary
            yield steep


def _glance(rows: Rows, part: str, basis: Basis) -> Floats:
    step = max(rows.design.rows // GLANCE, 1)
    return basis.standardised(tuple(column[::step] for column in rows.design.part(part).columns))


def _skewed_columns(model: Model, block: Block) -> list[tuple[int, float, float]]:
    """The most skewed: each one's position, its crowded edge, and the way on to its middle."""
    if not block.slopes:
        return []
    basis, found = model.layout.bases[block.part], []
    sample = np.sort(model.data.over_rows(_glance, block.part, basis, merge=np.hstack))
    for position, column in zip(block.slopes, sample, strict=True):
        for ordered in (column, column[::-1]):
            edge = ordered[len(ordered) // 10]
            beyond = ordered[len(ordered) - int((ordered[::-1] == edge).argmax()) :]
            if len(beyond):
                middle, far = beyond[len(beyond) * 4 // 9], beyond[len(beyond) * 99 // 100]
                found.append(((far - middle) / (middle - edge), position, edge, middle - edge))
    return [own[1:] for own in sorted(found, reverse=True)[:MOST_COLUMNS] if own[0] > SKEWED]
