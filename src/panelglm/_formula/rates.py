"""The derivative of a design's columns in one variable."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from .._design import Design, Floats, Mask, Matrix
from .._dummies import Dummy, Unwritten, any_coded
from .derivatives import Moving, Rate, Rates, derivative
from .evaluate import evaluate
from .frame import Frame
from .matrix import code_terms, make_matrix
from .terms import Side
from .values import ColumnSet, union


class MatrixRates(NamedTuple):
    columns: dict[int, Rate]  # of those that move, by position
    offset: Rate = 0.0

    def times(self, slopes: Floats, with_offset: bool = True) -> Rate:
        """Of the linear predictor."""
        offset, rates = self.offset if with_offset else 0.0, self.columns.values()
        if not any_coded(tuple(rates)):
            return sum((slopes[j] * rate for j, rate in self.columns.items()), offset)
        columns: Any = tuple(rates)
        rows = next(len(column) for column in columns if isinstance(column, Unwritten))
        return Matrix((), columns, False, {}).linear(slopes[list(self.columns)], rows) + offset

    def size(self, slopes: Floats) -> Rate:
        """Of the terms of `times`, beside which a small sum is rounding."""
        return sum((np.abs(slopes[j] * rate) for j, rate in self.columns.items()), 0.0)

    def dense(self, matrix: Matrix, rows: int) -> Floats:
        """Laid out as `Matrix.dense`."""
        rates = np.zeros((len(matrix.labels), rows))
        for j, rate in self.columns.items():
            rates[matrix.intercept + j] = rate
        return rates


class DesignRates(NamedTuple):
    parts: dict[str, MatrixRates]  # those that move
    random: list[MatrixRates]
    undefined: Mask | None  # the rows that have no derivative, whose rates are 0


def design_rates(frame: Frame, design: Design, moving: Moving) -> DesignRates:
    """`frame` has the values that made the design."""
    plan, moved, undefined = frame.plan, dict[str, Rates](), list[Mask]()
    for node in plan.predictors + plan.offsets:
        rates = derivative(frame, node, moving)
        if rates is None:
            continue
        if not all(math.isfinite(np.sum(rate)) for rate in rates):
            undefined += [~np.isfinite(np.broadcast_to(rate, frame.rows)) for rate in rates]
            rates = [np.nan_to_num(rate, posinf=0.0, neginf=0.0) for rate in rates]
        moved[node.label] = rates
    parts = {}
    for name, side in plan.parts.items():
        columns = dict(_moving_columns(frame, side, design.parts[name], moved))
        offsets = [own[0] for node in side.offsets if (own := moved.get(node.children[0].label))]
        if columns or offsets:
            parts[name] = MatrixRates(columns, sum(offsets, 0.0))
    random = []
    for term, (_, effects) in zip(design.random, plan.random, strict=True):
        spans, columns = iter(term.matrix.terms.values()), {}
        for side in (own.side for own in effects):  # two of them may have a term of one label
            matrix = replace(term.matrix, terms={own.label: next(spans) for own in side.terms})
            columns.update(_moving_columns(frame, side, matrix, moved))
        random.append(MatrixRates(columns))
    return DesignRates(parts, random, union(undefined))


def _moving_columns(
    frame: Frame, side: Side, matrix: Matrix, moved: Mapping[str, Rates]
) -> Iterator[tuple[int, Rate]]:
    for term in side.terms:
        span, labels = matrix.terms[term.label], [node.label for node in term.variables]
        if len(labels) == 1:
            yield from zip(span, moved.get(labels[0], ()), strict=False)
        elif moving := [label for label in labels if label in moved]:
            products = [_product(frame, side, term.label, own, moved[own]) for own in moving]
            for j, rates in zip(span, zip(*products, strict=True), strict=True):
                yield j, reduce(np.add, rates)


def _product(frame: Frame, side: Side, term: str, variable: str, rates: Rates) -> list[Floats]:
    """A term is linear in each variable, so this one's rates take its place."""
    nodes = (node for own in side.terms for node in own.variables)
    values = {node.label: frame.predictor(node, evaluate(frame, node)) for node in nodes}
    value = values[variable]
    assert isinstance(value, ColumnSet)
    columns: Any = [r if isinstance(r, Dummy) else np.broadcast_to(r, frame.rows) for r in rates]
    values[variable] = replace(value, columns=columns)
    matrix = make_matrix(frame, {term: code_terms(side, values)[term]}, False, None)
    return list(matrix.columns)
