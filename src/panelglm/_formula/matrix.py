"""Terms to columns, with R's treatment contrasts and names."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from .._design import Floats, Matrix
from .._errors import DataError
from .contrasts import Contrasts, contrast_columns
from .frame import Frame
from .signatures import contrast_of
from .syntax import Node
from .terms import MAX_COLUMNS, Side
from .values import ColumnSet, Factor, Indicators, level_names

MAX_LEVELS = 1_000
MAX_BYTES = 8 * 2**30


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


def check_size(rows: int, columns: int, widest: str) -> None:
    if columns > MAX_COLUMNS or 8 * rows * columns > MAX_BYTES:
        raise DataError(
            f"The design would have {columns:,} columns and take {8 * rows * columns / 2**30:.1f} "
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
        check_size(len(value.codes), count - 1, node.label)
        value = contrast_columns(value, contrast)
    elif contrasted and _is_exhaustive(value):
        value = replace(value, columns=value.columns[1:], suffixes=value.suffixes[1:])
    return Coding(node.label, value, 0, len(value.columns))


def check_codings(rows: int, sides: Sequence[TermCodings]) -> None:
    widths = [
        {label: math.prod([coding.width for coding in term]) for label, term in coded.items()}
        for coded in sides
    ]
    if any(widths):
        every = {label: width for part in widths for label, width in part.items()}
        columns = sum([sum(part.values()) for part in widths])
        check_size(rows, columns, max(every, key=every.__getitem__))


def make_matrix(frame: Frame, coded: TermCodings, intercept: bool, offset: Floats | None) -> Matrix:
    names: list[str] = []
    columns: list[Floats] = []
    terms, factors = {}, []
    for label, codings in coded.items():
        start, first = len(columns), codings[0].value
        if len(codings) == 1 and isinstance(first, ColumnSet):
            names += first.names(label)
            columns += first.columns
        else:
            names += _names(codings)
            columns += _products(frame, label, codings)
        factors += [label] * any(
            isinstance(c.value, Factor | Contrasts | Indicators) for c in codings
        )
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


def _products(frame: Frame, label: str, codings: list[Coding]) -> list[Floats]:
    """A row is in one cell of the factors, so each product of numbers is written just once."""
    factors: list[tuple[Factor, int, int]] = []
    numeric: list[list[tuple[int, Floats]]] = []
    width = 1
    for _, value, skipped, count in codings:
        if isinstance(value, Factor):
            factors.append((value, skipped, width))
        else:
            numeric.append([(k * width, column) for k, column in enumerate(value.columns)])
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
        with np.errstate(all="ignore"):
            values = reduce(np.multiply, [column for _, column in combination])
        frame.check_finite(label, values)
        if factors:
            result[shift:].ravel()[places] = values[rows]
        else:
            result[shift] = values
    return list(result)
