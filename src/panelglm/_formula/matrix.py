"""Terms to columns, with R's treatment contrasts and names."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .._design import Floats, Matrix
from .._dummies import MOST_BYTES, CellCodes, Contrast, Dummy, any_faint, repay_codes_beside_effects
from .._errors import DataError
from .contrasts import Contrasts, contrast_columns
from .frame import Frame
from .signatures import contrast_of
from .syntax import Node
from .terms import MAX_COLUMNS, Side
from .values import ColumnSet, Factor, Indicators, level_names

MAX_LEVELS = MAX_COLUMNS  # what bounds them is their information matrix, which is dense
MAX_BYTES = MOST_BYTES
MANY_DUMMIES = 32  # in a matrix; from here they are quicker as codes
FEW_CELLS = 3  # in a term, which is then quicker written out
_OF_FACTORS = Factor, Contrasts, Indicators


class Coding(NamedTuple):
    """How one variable enters one term."""

    label: str
    value: Factor | ColumnSet
    skipped: int  # 1 when the first level is the baseline
    width: int


TermCodings = dict[str, list[Coding]]  # by term label


def check_levels(label: str, factor: Factor, *, dropping_first: bool) -> None:
    count = len(factor.levels)
    if count > MAX_LEVELS:
        name = label.removeprefix("factor(")[:-1] if label.startswith("factor(") else label
        raise DataError(
            f"{label} has {count:,} levels, and dummies are limited to {MAX_LEVELS:,}; "
            f"write fe({name}) to absorb them, which gives the same slopes."
        )
    if count < 2 and dropping_first:
        raise DataError(
            f"{label} has only one level, {''.join(level_names(factor.levels))!r}, in the rows "
            "used, so it has no contrast; remove it from the formula."
        )


def check_size(rows: int, columns: int, widest: str, as_codes: int = 0) -> None:
    size = 8 * rows * (columns - as_codes)
    if columns > MAX_COLUMNS or size > MAX_BYTES:
        raise DataError(
            f"The design would have {columns:,} columns and take {size / 2**30:.1f} "
            f"GB; the limits are {MAX_COLUMNS:,} columns and {MAX_BYTES >> 30} GB. Its widest term "
            f"is {widest}: drop terms, or absorb a factor with fe()."
        )


def code_terms(side: Side, predictors: Mapping[str, Factor | ColumnSet]) -> TermCodings:
    """Choose between contrasts and a dummy for every level."""
    coded: TermCodings = {}
    spans_intercept = side.intercept
    for term in side.terms:
        codings = coded[term.label] = []
        for node, has_margin in zip(term.variables, term.has_margin, strict=True):
            value = predictors[node.label]
            # Without an intercept, R gives the first factor that it meets all its dummies.
            codings.append(_coding(node, value, has_margin and spans_intercept))
            spans_intercept |= isinstance(value, Factor) or _is_exhaustive(value)
    return coded


def _is_exhaustive(value: ColumnSet) -> bool:
    return isinstance(value, Indicators) and value.exhaustive


def _coding(node: Node, value: Factor | ColumnSet, contrasted: bool) -> Coding:
    if isinstance(value, Factor):
        count = len(value.levels)
        check_levels(node.label, value, dropping_first=contrasted)
        if not contrasted or (contrast := contrast_of(node)) == "treatment":
            return Coding(node.label, value, int(contrasted), count - contrasted)
        value = contrast_columns(value, contrast)
    elif contrasted and _is_exhaustive(value):
        value = replace(value, columns=value.columns[1:], suffixes=value.suffixes[1:])
    return Coding(node.label, value, 0, len(value.columns))


def _width(codings: list[Coding]) -> int:
    return math.prod([coding.width for coding in codings])


def _shares_rows(value: Factor | ColumnSet) -> bool:
    return isinstance(value, Factor) or type(value.columns[0]) is Dummy


def _cells(codings: list[Coding]) -> int:
    """How many of a term's columns share the rows out."""
    contrasts = [own.width for own in codings if isinstance(own.value, Contrasts)]
    return _width([own for own in codings if _shares_rows(own.value)]) * max(contrasts, default=1)


def _rounds_numbers(codings: list[Coding]) -> bool:
    """Written out, a contrast's weight times a date loses digits that separation depends on."""
    last: list[Any] = [own.value.columns[-1] for own in codings if isinstance(own.value, Contrasts)]
    rounding = any(set(own.weights.tolist()) - {-1, 0, 1} for own in last)
    return rounding and not all(isinstance(own.value, _OF_FACTORS) for own in codings)


def _kept_as_codes(frame: Frame, coded: TermCodings) -> list[str]:
    """The terms whose dummies are not written out."""
    values = (own.value for term in coded.values() for own in term)
    faint = any_faint(own.columns[-1] for own in values if isinstance(own, Contrasts))
    if faint or any(_rounds_numbers(term) for term in coded.values() if len(term) > 1):
        return [label for label, term in coded.items() if _cells(term) > 1]
    wide = [label for label, term in coded.items() if _cells(term) > FEW_CELLS]
    count = sum([_width(coded[label]) for label in wide])
    # Partitions must all choose alike, whatever their rows, since they share one basis.
    if frame.for_kernels and frame.plan.groups and frame.table.whole:
        return wide if repay_codes_beside_effects(frame.rows, count) else []
    return wide if count >= MANY_DUMMIES else []


def check_codings(frame: Frame, sides: Sequence[TermCodings]) -> None:
    widths: dict[str, int] = {}
    columns = as_codes = 0
    for coded in sides:
        for label, term in coded.items():
            widths[label] = _width(term)
            columns += widths[label]
        for label in _kept_as_codes(frame, coded):
            as_codes += widths[label]
    if widths:
        check_size(frame.rows, columns, max(widths, key=widths.__getitem__), as_codes)


def make_matrix(frame: Frame, coded: TermCodings, intercept: bool, offset: Floats | None) -> Matrix:
    names: list[str] = []
    columns: list[Floats] = []
    terms, factors, as_codes = {}, [], _kept_as_codes(frame, coded)
    for label, codings in coded.items():
        start, first = len(columns), codings[0].value
        if len(codings) == 1 and isinstance(first, ColumnSet):
            names += first.names(label)
            columns += first.columns if label in as_codes else map(np.asarray, first.columns)
        else:
            names += _names(codings)
            columns += (_coded if label in as_codes else _products)(frame, label, codings)
        factors += [label] * any(isinstance(own.value, _OF_FACTORS) for own in codings)
        terms[label] = range(start, len(columns))
    if len(set(names)) < len(names):
        raise DataError(
            f"Two columns of the design would both be named {Counter(names).most_common(1)[0][0]!r}"
            "; rename a column or a level."
        )
    return Matrix(tuple(names), tuple(columns), intercept, terms, offset, tuple(factors))


def _names(codings: list[Coding]) -> list[str]:
    """The first variable varies fastest, as in R."""
    pieces = []
    for label, value, skipped, _ in reversed(codings):
        if isinstance(value, ColumnSet):
            pieces.append(value.names(label))
        else:
            pieces.append([label + level for level in level_names(value.levels[skipped:])])
    return [":".join(reversed(combination)) for combination in product(*pieces)]


def _product(frame: Frame, label: str, columns: list[Floats]) -> Floats:
    with np.errstate(all="ignore"):
        values = np.asarray(reduce(np.multiply, columns))
    frame.check_finite(label, values)
    return values


def _coded(frame: Frame, label: str, codings: list[Coding]) -> list[Any]:
    """As `_products`. The widest contrasts are sums of dummies, and any others count as numbers."""
    widths = [own.width * isinstance(own.value, Contrasts) for own in codings]
    if not any(widths):
        return _dummies(frame, label, codings)
    k = int(np.argmax(widths))
    before, chosen, after = codings[:k], codings[k], codings[k + 1 :]
    contrasts: Any = chosen.value.columns  # type: ignore[union-attr]
    levels = Factor(contrasts[0].dummy.cells.codes, contrasts[0].codes)
    every = Coding(chosen.label, levels, 0, chosen.width + 1)
    dummies, margins = _dummies(frame, label, [*before, every, *after]), _names(before + after)
    stride = _width(before)
    # For each combination of the other variables, the positions of the levels' dummies.
    places = np.arange(len(dummies)).reshape(-1, every.width, stride)
    codes = np.array([own.code for own in dummies])[places]
    return [
        Contrast(dummies[places[b, j, a]], codes[b, :, a], own.weights, margins[b * stride + a])
        for b, (j, own), a in product(range(len(places)), enumerate(contrasts, 1), range(stride))
    ]


def _dummies(frame: Frame, label: str, codings: list[Coding]) -> list[Any]:
    """As `_products`, with a code for each row's cell. The code 0 is for rows at a baseline."""
    cells, factors, times = 1, [], []
    choices: list[Sequence[tuple[int, int | None]]] = []  # what it adds to the code; which numbers
    for _, value, skipped, count in codings:
        if isinstance(value, Factor):
            factors.append((value.codes, skipped, cells))
        elif _shares_rows(value):
            first: Any = value.columns[0]
            factors.append((first.cells.codes, first.code, cells))
            times += [first.cells.values] * (first.cells.values is not None)
        else:
            choices.append([(0, k) for k in range(count)])
            continue
        choices.append([(k * cells, None) for k in range(count)])
        cells *= count
    codes = np.add(factors[0][0], 1 - factors[0][1], dtype=np.int32, casting="unsafe")
    for own, skipped, stride in factors[1:]:
        codes = np.where((codes > 0) & (own >= skipped), codes + (own - skipped) * stride, 0)
    codes = codes.astype(np.int32, copy=False)

    @cache
    def cells_for(numbers: tuple[int | None, ...]) -> CellCodes:
        sets: list[Any] = [own.value for own in codings]
        columns = [own.columns[k] for own, k in zip(sets, numbers, strict=True) if k is not None]
        columns += times
        return CellCodes(codes, cells + 1, _product(frame, label, columns) if columns else None)

    combinations = (zip(*reversed(own), strict=True) for own in product(*reversed(choices)))
    return [Dummy(cells_for(numbers), 1 + sum(shifts)) for shifts, numbers in combinations]


def _products(frame: Frame, label: str, codings: list[Coding]) -> list[Floats]:
    """A row is in one cell of the factors, so each product of numbers is written just once."""
    factors: list[tuple[Factor, int, int]] = []
    numeric: list[list[tuple[int, Floats]]] = []
    width = 1
    for _, value, skipped, count in codings:
        if isinstance(value, Factor):
            factors.append((value, skipped, width))
        else:
            numeric.append(
                [(k * width, np.asarray(column)) for k, column in enumerate(value.columns)]
            )
        width *= count
    result = np.zeros((width, frame.rows))
    if factors:
        inside = reduce(np.logical_and, [f.codes >= skipped for f, skipped, _ in factors])
        rows = np.flatnonzero(inside)
        cells = sum((f.codes[rows] - skipped) * stride for f, skipped, stride in factors)
        places = cells * frame.rows + rows
    for combination in product(*numeric):
        shift = sum(position for position, _ in combination)
        if not combination:
            result.ravel()[places] = 1.0
            continue
        values = _product(frame, label, [column for _, column in combination])
        if factors:
            result[shift:].ravel()[places] = values[rows]
        else:
            result[shift] = values
    return list(result)
