"""One fit of a batch by the ordinary path, on the levels of the whole data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from panelglm._design import INTERCEPT, Design, Matrix
from panelglm._errors import COLLECTED, DataError, PanelGLMWarning
from panelglm._families import Family
from panelglm._models.estimate import make_model
from panelglm._models.model import Model
from panelglm._options import Options


@contextmanager
def collecting_warnings() -> Iterator[list[PanelGLMWarning]]:
    found: list[PanelGLMWarning] = []
    token = COLLECTED.set(found)
    try:
        yield found
    finally:
        COLLECTED.reset(token)


def member_model(family: Family, design: Design, options: Options) -> Model:
    """An outcome level that these rows lack is left out, as in a fit to them alone."""
    response = design.response
    assert response is not None
    if family.categorical and response.levels is not None and response.classes is not None:
        codes = response.values.astype(np.intp)
        present = np.bincount(codes, design.weights, len(response.levels)) > 0
        if family.kind == "multinomial" and options.reference is None and not present[0]:
            raise DataError(
                f"No row has the base level, {response.levels[0]!r}, so no level can be compared "
                "with it; choose a commoner one with reference=."
            )
        if not present.all():
            response = replace(
                response,
                values=np.maximum(np.cumsum(present) - 1.0, 0.0)[codes],
                levels=tuple(np.array(response.levels, object)[present]),
                classes=response.classes[present],
            )
            design = replace(design, response=response)
    return make_model(family, design, options)


def _without_baseline(matrix: Matrix, rows: int, centred: bool) -> list[str]:
    """The columns whose coefficients lose their meaning because a factor's baseline is absent."""
    dummies, absent = np.zeros(len(matrix.names) + 1, bool), False
    for label, span in matrix.terms.items():
        if span and matrix.names[span[0]] != label:
            cells = np.count_nonzero([matrix.columns[j] for j in span], axis=0)
            if cells.max() == 1:
                dummies[span.start + 1 : span.stop + 1] = True
                absent |= cells.min() == 1
    if not absent:
        return []
    x = np.array([np.full(rows, float(centred)), *matrix.columns])
    norms = np.linalg.norm(x, axis=1)
    kept = norms > 0
    _, sizes, axes = np.linalg.svd(np.linalg.qr(x[kept].T / norms[kept], "r"))
    null = axes[np.count_nonzero(sizes > 1e-11) :]
    tied = (np.abs(null.T @ null[:, dummies[kept]]) > 1e-8).any(axis=1)
    return list(np.array([INTERCEPT, *matrix.names], object)[kept][tied])


def unanchored(model: Model) -> list[int]:
    """The positions of the coefficients that are contrasts with an absent baseline."""
    design, names = model.design, model.layout.names
    prefixes = [""] if design.zero is None else ["count_"]
    if model.family.kind == "multinomial":
        prefixes = [f"{level}:" for level in model.outcome.levels or ()]
    main = _without_baseline(design.main, design.rows, design.main.intercept)
    lost = {prefix + name for prefix in prefixes for name in main}
    if design.zero is not None:
        zero = _without_baseline(design.zero, design.rows, design.zero.intercept)
        lost |= {f"zero_{name}" for name in zero}
    if model.family.kind == "ordinal":
        thresholds = names[: len(names) - len(design.main.names)]
        nominal = _without_baseline(design.nominal, design.rows, True) if design.nominal else []
        endings = tuple(f".{name}" for name in nominal + [INTERCEPT] * (INTERCEPT in main))
        shifted = INTERCEPT in main and design.nominal is None
        lost |= {
            name
            for name in thresholds
            if (shifted or name.endswith(endings)) and not name.startswith("spacing")
        }
    return [k for k, name in enumerate(names) if name in lost]
