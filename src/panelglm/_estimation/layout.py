"""How the parameters are laid out for the solver and the kernels.

The solver's `params` are in the order of the user's parameters, on the bases' columns; `transform`
takes them to the user's `values`. The kernels have a coefficient for each entry, which is a column
in one of their predictors. Where thresholds are tied together, `mapping` gives those from `params`.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from panelglm._design import MAIN, SHAPE, Floats, Mask
from panelglm._errors import ModelError
from panelglm._estimation.basis import Basis
from panelglm._parameters import Block, Parameters, Widths, place

Entry = tuple[int, int, int]  # predictor, column (-1 for ones), outcome level (-1 for all)
Bases = dict[str, Basis]  # by part
MOST_PARAMETERS = 5000


class Layout(NamedTuple):
    parameters: Parameters
    bases: Bases
    blocks: tuple[Block, ...]  # the parameters', with their indices in `params`
    coefficients: int  # how many of `params` are
    fixed: int  # with any shape
    variance_count: int
    size: int
    entries: tuple[Entry, ...]
    mapping: Floats | None
    transform: Floats  # with a leading axis if stacked fits have their own
    aliased: Mask | None  # over the user's coefficients
    effect_bases: tuple[Basis, ...] = ()  # by random term
    scale: float = 1.0  # what the kernels' response has been divided by

    def values(self, params: Floats) -> Floats:
        if self.transform.ndim == 2:
            values = params.dot(self.transform.T)
        else:
            values = np.einsum("sij,sj->si", self.transform, params)
        if self.scale != 1.0 and self.parameters.shaped:
            values[..., self.parameters.count] += 2 * math.log(self.scale)
        return values

    def for_kernel(self, params: Floats) -> Floats:
        return params if self.mapping is None else params @ self.mapping.T


def block_diagonal(blocks: list[Floats]) -> Floats:
    out = np.zeros((sum(len(b) for b in blocks), sum(b.shape[1] for b in blocks)))
    row = column = 0
    for b in blocks:
        out[row : row + len(b), column : column + b.shape[1]] = b
        row, column = row + len(b), column + b.shape[1]
    return out


@lru_cache(maxsize=256)
def _wiring(
    blocks: tuple[Block, ...], widths: Widths, shape: int | None, variances: int
) -> tuple[tuple[Block, ...], int, int, int, int, tuple[Entry, ...], Floats | None]:
    """The layout's fields from `blocks` to `mapping`. `shape` is the shape's predictor."""
    placed, firsts, first = place(blocks, widths), {}, 0
    for part, _, width in widths:
        firsts[part], first = range(first, first + width), first + width
    count = sum(len(block.positions) for block in placed)
    if count > MOST_PARAMETERS and len(placed) > 2:
        raise ModelError(
            f"The model would have {count:,} coefficients, and the limit is {MOST_PARAMETERS:,}; "
            "merge outcome levels or use fewer terms."
        )
    cells = [
        ((predictor, column, level), j, weight)
        for block in placed
        for j, column in zip(
            block.positions, [-1] * block.intercept + [*firsts[block.part]], strict=True
        )
        for predictor, level, weight in block.feeds
    ]
    cells += [] if shape is None else [((shape, -1, -1), count, 1.0)]
    entries = {entry: k for k, entry in enumerate(sorted({cell[0] for cell in cells}))}
    fixed = count + (shape is not None)
    sizes = placed, count, fixed, variances, fixed + variances
    if all(entries[entry] == j and weight == 1 for entry, j, weight in cells):
        return *sizes, tuple(entries), None
    mapping = np.zeros((len(entries), fixed))
    for entry, j, weight in cells:
        mapping[entries[entry], j] = weight
    return *sizes, tuple(entries), block_diagonal([mapping, np.eye(variances)])


def make_layout(
    parameters: Parameters,
    bases: Bases,
    predictors: int,
    effect_bases: tuple[Basis, ...] = (),
    scale: float = 1.0,
) -> Layout:
    """`predictors` is how many the kernel has."""
    main, shaped = bases[MAIN], parameters.shaped
    variances = sum([len(own.cells) for own in parameters.covariances]) if effect_bases else 0
    widths = tuple([(part, own.intercept, len(own.centre)) for part, own in bases.items()])
    wiring = _wiring(parameters.unplaced, widths, predictors - 1 if shaped else None, variances)
    blocks, count, rest = wiring[0], wiring[1], shaped + variances
    if len(blocks) == 1 and not rest:
        return Layout(parameters, bases, *wiring, main.transform, main.lost)
    transform = np.zeros((*main.transform.shape[:-2], parameters.count + rest, count + rest))
    aliased = None if main.aliased is None else np.zeros(parameters.count, bool)
    for user, own in zip(parameters.blocks, blocks, strict=True):
        basis = bases[own.part]
        first = basis.intercept - own.intercept
        transform[..., user.indices, own.indices] = basis.transform[..., first:, first:]
        if scale != 1.0 and own.part != SHAPE:
            transform[..., user.indices, own.indices] *= scale
        if aliased is not None and basis.lost is not None:
            aliased[user.indices] = basis.lost[first:]
    # The thresholds, which come first, undo the centring of the main columns.
    if undone := [[-own.shift] for own in blocks if own.shift is not None]:
        slopes = next(block for block in blocks if block.part == MAIN)
        transform[..., : len(undone), slopes.indices] = main.transform[..., :1, 1:] * undone
    for k in range(1, rest + 1):
        transform[..., -k, -k] = 1.0
    return Layout(parameters, bases, *wiring, transform, aliased, effect_bases, scale)
