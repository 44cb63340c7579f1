"""How a family's coefficients are laid out: for the kernels, for the solver and for the user.

Kernels have a coefficient for each entry (a column in a slot). The solver's parameters are the
same, except in ordinal models, where `mapping` ties the thresholds together. `transform` takes
them to the user's coefficients, which are followed by the log of any shape parameter.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from panelglm._design import INTERCEPT, Design, Floats, Mask, Matrix
from panelglm._errors import ModelError
from panelglm._families import Family
from panelglm._models.basis import Basis, standard_basis
from panelglm._models.outcome import Outcome

Entry = tuple[int, int, int]  # slot, column (-1 for ones), outcome level (-1 for all)
MOST_PARAMETERS = 5000
NO_TERMS = Matrix((), (), True, {})


class Layout(NamedTuple):
    bases: tuple[Basis, ...]  # the main matrix's, then the zero part's or the thresholds'
    entries: tuple[Entry, ...]
    names: tuple[str, ...]
    transform: Floats
    mapping: Floats | None = None
    aliased: Mask | None = None

    @property
    def size(self) -> int:
        return self.transform.shape[1]


def has_intercept(design: Design) -> bool:
    """strata() and fe() take the intercept's place."""
    return design.main.intercept and design.strata is None and not design.absorbed


def second_matrix(family: Family, design: Design) -> Matrix | None:
    if family.kind == "ordinal" and design.strata is None:
        return design.nominal or NO_TERMS
    return design.zero


def standard_bases(family: Family, design: Design) -> tuple[Basis, ...]:
    main = standard_basis(design.main.columns, has_intercept(design), design.main.intercept)
    second = second_matrix(family, design)
    if second is None:
        return (main,)
    intercept = second.intercept or family.kind == "ordinal"
    return main, standard_basis(second.columns, intercept, intercept)


@lru_cache(maxsize=256)
def block(slot: int, first: int, count: int, intercept: bool, level: int = -1) -> tuple[Entry, ...]:
    columns = [-1] * intercept + list(range(first, first + count))
    return tuple((slot, column, level) for column in columns)


def make_layout(
    family: Family, design: Design, outcome: Outcome, bases: tuple[Basis, ...], thresholds: str
) -> Layout:
    main = bases[0]
    names = design.main.labels if main.intercept else design.main.names
    entries = block(0, 0, len(main.columns), main.intercept)
    if family.kind == "ordinal" and design.strata is None:
        return _ordinal_layout(design, outcome, bases, thresholds)
    if family.kind == "multinomial":
        assert outcome.levels is not None
        _check_size(family.slots * main.size)
        levels = [level for k, level in enumerate(outcome.levels) if k != outcome.base]
        names = tuple(f"{level}:{name}" for level in levels for name in names)
        entries = tuple((k, column, -1) for k in range(family.slots) for _, column, _ in entries)
        parts = [main] * family.slots
    elif design.zero is not None:
        names = (*(f"count_{n}" for n in names), *(f"zero_{n}" for n in design.zero.labels))
        entries += block(1, len(main.columns), len(bases[1].columns), bases[1].intercept)
        parts = list(bases)
    elif not family.shaped:
        return Layout(bases, entries, names, main.transform, None, main.aliased)
    else:
        parts = [main]
    blocks = [part.transform for part in parts]
    if family.shaped:
        entries += ((family.slots - 1, -1, -1),)
        blocks.append(np.ones((1, 1)))
    return Layout(bases, entries, names, block_diagonal(blocks), None, _aliased(parts))


def block_diagonal(blocks: list[Floats]) -> Floats:
    out = np.zeros((sum(len(b) for b in blocks), sum(b.shape[1] for b in blocks)))
    row = column = 0
    for b in blocks:
        out[row : row + len(b), column : column + b.shape[1]] = b
        row, column = row + len(b), column + b.shape[1]
    return out


def _aliased(parts: list[Basis]) -> Mask | None:
    if all(part.aliased is None for part in parts):
        return None
    return np.concatenate([_alias_mask(part) for part in parts])


def _alias_mask(basis: Basis) -> Mask:
    return np.zeros(len(basis.transform), bool) if basis.aliased is None else basis.aliased


def _check_size(count: int) -> None:
    if count > MOST_PARAMETERS:
        raise ModelError(
            f"The model would have {count:,} coefficients, and the limit is {MOST_PARAMETERS:,}; "
            "merge outcome levels or use fewer terms."
        )


@lru_cache(maxsize=64)
def threshold_structure(
    kind: str, levels: tuple[str, ...]
) -> tuple[tuple[str, ...], Floats, Floats]:
    """The parameters' names, the thresholds from them, and the parameters of a common shift."""
    count = len(levels) - 1
    if kind == "flexible":
        names = tuple(f"{a}|{b}" for a, b in zip(levels, levels[1:], strict=False))
        return names, np.eye(count), np.ones(count)
    if count < 2:
        raise ModelError(f"{kind} thresholds need three or more outcome levels; use flexible ones.")
    if kind == "equidistant":
        matrix = np.column_stack([np.ones(count), np.arange(count, dtype=np.float64)])
        return ("threshold.1", "spacing"), matrix, np.array([1.0, 0.0])
    central = ("central",) if count % 2 else ("central.1", "central.2")
    spacings = (count - 1) // 2
    matrix = np.zeros((count, len(central) + spacings))
    matrix[: count // 2, 0] = matrix[count // 2 :, len(central) - 1] = 1
    for k in range(spacings):
        matrix[spacings - 1 - k, len(central) + k] = -1
        matrix[count - spacings + k, len(central) + k] = 1
    names = (*central, *(f"spacing.{k + 1}" for k in range(spacings)))
    return names, matrix, (np.arange(len(names)) < len(central)).astype(float)


def thresholds_by_row(
    design: Design, kind: str, levels: tuple[str, ...] | None, coefficients: Floats
) -> Floats:
    """Thresholds by rows, from the user's coefficients; one column without nominal terms."""
    structure, nominal = threshold_structure(kind, levels)[1], design.nominal or NO_TERMS
    own = coefficients[: len(coefficients) - len(design.main.columns)]
    cuts = structure @ own.reshape(-1, structure.shape[1]).T
    return np.array([nominal.linear(cut, design.rows if nominal.columns else 1) for cut in cuts])


def thresholds_cross(cuts: Floats) -> Mask:
    return np.asarray((np.diff(cuts, axis=0) < -1e-7).any(axis=0))


def _ordinal_layout(
    design: Design, outcome: Outcome, bases: tuple[Basis, ...], thresholds: str
) -> Layout:
    """The parameters are the thresholds', nominal column by nominal column, then the slopes."""
    assert outcome.levels is not None
    main, nominal = bases
    names, structure, shift = threshold_structure(thresholds, outcome.levels)
    cuts, width = structure.shape
    slopes, count = len(main.columns), nominal.size * width
    _check_size(slopes + nominal.size * cuts)
    columns = [column for _, column, _ in block(0, slopes, len(nominal.columns), True)]
    entries = block(0, 0, slopes, False) + tuple(
        (slot, column, cut + slot - 1)
        for slot in (1, 2)
        for column in columns
        for cut in range(cuts)
    )
    tied = block_diagonal([structure] * nominal.size)
    mapping = np.zeros((len(entries), count + slopes))
    mapping[:slopes, count:] = np.eye(slopes)
    mapping[slopes : slopes + len(tied), :count] = mapping[slopes + len(tied) :, :count] = tied
    by_column = nominal.transform[:, None, :, None] * np.eye(width)[:, None]
    transform = block_diagonal([by_column.reshape(-1, count), main.transform[1:, 1:]])
    transform[:width, count:] = -shift[:, None] * main.transform[0, 1:]  # undoes the centring
    if design.nominal is not None:
        labels = (INTERCEPT, *design.nominal.names)
        names = tuple(f"{name}.{label}" for label in labels for name in names)
    aliased = None
    if main.aliased is not None or nominal.aliased is not None:
        aliased = np.concatenate([np.repeat(_alias_mask(nominal), width), _alias_mask(main)[1:]])
    return Layout(bases, entries, (*names, *design.main.names), transform, mapping, aliased)
