"""Which coefficients belong to which columns and terms of the design."""

from typing import NamedTuple

import numpy as np

from panelglm._design import Design, Ints, Matrix
from panelglm._models.layout import NO_TERMS, has_intercept, threshold_structure
from panelglm._results.state import State


class Part(NamedTuple):
    """One matrix of a design. A column has several coefficients if it has one a level or cut."""

    name: str  # the design's field: main, zero or nominal
    matrix: Matrix
    intercept: bool  # whether the first row of `positions` is the intercept's
    positions: Ints  # among the coefficients, columns by copies

    @property
    def slopes(self) -> Ints:
        return self.positions[int(self.intercept) :]


class Term(NamedTuple):
    label: str  # as shown, with the part's prefix
    part: str
    key: str  # in the matrix's terms
    positions: Ints  # columns by copies


def parts(state: State, design: Design) -> list[Part]:
    family, everything = state.family, np.arange(len(state.estimates.names))
    main, ordinal = design.main, family.kind == "ordinal"
    intercept = has_intercept(design) and not ordinal
    size = len(main.columns) + intercept
    if family.kind == "multinomial":
        return [Part("main", main, intercept, everything.reshape(family.slots, size).T)]
    if ordinal and design.strata is None:
        width = len(threshold_structure(state.options.thresholds, state.target.levels)[0])
        cuts, slopes = np.split(everything, [len(everything) - size])
        return [
            Part("main", main, False, slopes[:, None]),
            Part("nominal", design.nominal or NO_TERMS, True, cuts.reshape(-1, width)),
        ]
    found = [Part("main", main, intercept, everything[:size, None])]
    if design.zero is not None:
        found.append(Part("zero", design.zero, design.zero.intercept, everything[size:, None]))
    return found


def terms(state: State, design: Design) -> list[Term]:
    prefixes = {"main": "count_" * state.family.two_part, "zero": "zero_", "nominal": "nominal_"}
    return [
        Term(prefixes[part.name] + key, part.name, key, part.slopes[list(span)])
        for part in parts(state, design)
        for key, span in part.matrix.terms.items()
    ]


def with_terms(matrix: Matrix, keys: list[str]) -> Matrix:
    """The columns of these terms alone, coded as they were."""
    kept: list[int] = []
    spans = {}
    for key in keys:
        spans[key] = range(len(kept), len(kept) + len(matrix.terms[key]))
        kept += matrix.terms[key]
    names, columns = (tuple(matrix.names[j] for j in kept), tuple(matrix.columns[j] for j in kept))
    return Matrix(names, columns, matrix.intercept, spans, matrix.offset)
