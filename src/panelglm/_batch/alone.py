"""What a batch asks of each fit, so that its rows mean the same."""

from dataclasses import replace

import numpy as np
import pandas as pd

from panelglm._design import MAIN, Design, Mask, Matrix
from panelglm._errors import DataError
from panelglm._estimation.finish import Estimates
from panelglm._estimation.model import Model
from panelglm._families.base import Family
from panelglm._options import Options
from panelglm._results.fitted import Fitted

Cells = dict[tuple[str, str], int]  # how many have rows, by part and term
GLANCE = slice(1024)  # rows


def lacks_base(level: str) -> DataError:
    return DataError(
        f"No row has the base level, {level!r}, so no level can be compared with it; choose a "
        "commoner one with reference=."
    )


def check_base(family: Family, design: Design, options: Options) -> None:
    """Without its base level, a fit's coefficients would not mean what the others' do."""
    response = design.response
    assert response is not None
    if family.has_levels and not family.ordered and options.reference is None and response.levels:
        weights = 1.0 if design.weights is None else design.weights
        if not ((response.values == 0) * weights).any():
            raise lacks_base(response.levels[0])


def check_varies(model: Model) -> None:
    if model.data.singles_out(model.outcome.low == model.outcome.high):
        raise DataError("The response is constant, so there is nothing to explain; leave it out.")


def check_residuals(model: Model, estimates: Estimates) -> None:
    outcome = model.outcome
    if not model.family.linear or estimates.dispersion is None:
        return
    rounding = (1e-13 * np.maximum(outcome.high, -outcome.low)) ** 2 * outcome.weight / outcome.size
    if model.data.singles_out(estimates.dispersion <= rounding):
        raise DataError(
            "The response is aliased with the terms, which fit it exactly; leave it out, or drop "
            "the term that repeats it."
        )


def _shows_baseline(matrix: Matrix, span: range, rows: slice) -> bool:
    """As a row of zeros, which only treatment contrasts have."""
    cells = np.count_nonzero([matrix.columns[j][rows] for j in span], axis=0)
    return bool(cells.min() == 0 and cells.max() <= 1)


def _count_cells(matrix: Matrix, span: range) -> int:
    """Under any contrasts, a term's cells differ in their columns' signs."""
    weights = np.random.default_rng(0).uniform(1, 2, len(span))
    marks = sum(own * np.sign(matrix.columns[j]) for own, j in zip(weights, span, strict=True))
    return len(pd.unique(np.asarray(marks)))


def cells_of(design: Design) -> Cells:
    """Of the factor terms in which a fit cannot tell by itself whether it lacks a baseline."""
    return {
        (part, label): _count_cells(matrix, span)
        for part, matrix in design.parts.items()
        for label in matrix.factors
        if (span := matrix.terms.get(label)) and not _shows_baseline(matrix, span, GLANCE)
    }


def _without_baseline(design: Design, part: str, centred: bool, whole: Cells) -> Mask:
    """Over the intercept and columns: those that mean nothing, as a factor lacks its baseline."""
    matrix, rows = design.part(part), design.rows
    (dummies, tied), absent = np.zeros((2, len(matrix.names) + 1), bool), False
    for label in matrix.factors:
        if span := matrix.terms.get(label):
            dummies[span.start + 1 : span.stop + 1] = True
            if not (absent or _shows_baseline(matrix, span, slice(None))):
                # With every cell that the batch has, its aliasing is the formula's own.
                absent = _count_cells(matrix, span) != whole.get((part, label))
    if absent:
        x = np.array([np.full(rows, float(centred)), *matrix.columns])
        norms = np.linalg.norm(x, axis=1)
        kept = norms > 0
        _, sizes, axes = np.linalg.svd(np.linalg.qr(x[kept].T / norms[kept], "r"))
        null = axes[np.count_nonzero(sizes > 1e-11) :]
        tied[kept] = (np.abs(null.T @ null[:, dummies[kept]]) > 1e-8).any(axis=1)
    return tied


def anchored(fitted: Fitted, design: Design, whole: Cells) -> Fitted:
    """With NaN for the coefficients that are contrasts with an absent baseline."""
    if fitted.estimates.aliased is None:
        return fitted
    aliased, tied = fitted.estimates.aliased.copy(), {}
    for part, intercept, _ in fitted.parameters.widths:
        centred = intercept or design.part(part).intercept
        tied[part] = _without_baseline(design, part, centred, whole)
    for block in fitted.parameters.blocks:
        if block.shift != 0:  # the spacings of thresholds do not depend on a baseline
            aliased[block.indices] |= tied[block.part][1 - block.intercept :]
        if block.shift:
            aliased[block.positions.start] |= tied[MAIN][0]
    return replace(fitted, estimates=fitted.estimates._replace(aliased=aliased))
