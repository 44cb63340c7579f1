"""Starting values, from the response's summary and from simpler models."""

from functools import partial

import numpy as np

from panelglm._design import MAIN, Floats, Parts
from panelglm._estimation.coded import CodedLikelihood
from panelglm._estimation.model import Model
from panelglm._estimation.solve import LOOSE, ROUGH
from panelglm._families.base import Family, Pilot
from panelglm._families.continuous import LEAST_SQUARES
from panelglm._kernels import GRADIENT, INVALID, core
from panelglm._rows import ByFit, Rows

LEVEL_ROWS = 150  # that a sample has for each coefficient
# The columns are screened at the start, so no level's rate may be next to nothing there.
FEW_COUNTS, MOST_RATIO = 5.0, 20.0


def _offsets(rows: Rows, by: np.ufunc) -> ByFit:
    return rows.reduce(rows.design.main.offset, by)  # type: ignore[arg-type]


def _exposure(rows: Rows, top: ByFit) -> ByFit:
    return rows.reduce(np.exp(rows.design.main.offset - rows.by_row(top)))  # type: ignore[operator]


def offset_level(model: Model) -> ByFit:
    """What the offsets add to the intercept; the least, where a mean could leave its range."""
    data, link = model.data, model.family.link
    if model.design.main.offset is None:
        return 0.0
    if link.multiplicative:
        top = data.over_rows(_offsets, np.maximum, merge=max)
        return top + np.log(data.over_rows(_exposure, top) / model.outcome.rows)
    if link.distribution:
        return data.over_rows(_offsets, np.add) / model.outcome.rows
    return data.over_rows(_offsets, np.minimum, merge=min)


def without_slopes(model: Model) -> Floats:
    """Valid params, with the intercepts or thresholds alone."""
    layout, outcome = model.layout, model.outcome
    params = np.zeros((*getattr(outcome.rows, "shape", ()), layout.size))
    if layout.bases[MAIN].intercept:
        for k, value in model.family.baselines(outcome, offset_level(model)).items():
            if layout.blocks[k].intercept:
                params[..., layout.blocks[k].positions.start] = value
    return params


def pooled_start(model: Model, checked: bool = True) -> tuple[Floats, int]:
    """A start, and how many params remain to be screened at it.

    Unless it is `checked`, it may suit only a subsample.
    """
    if model.guess is not None:
        return model.guess, 0
    if pilots := model.family.pilots(model.parameters):
        return from_pilots(model, pilots, checked), 0
    if model.layout.bases[MAIN].intercept or model.family.link.distribution:
        return _with_margins(model, without_slopes(model)), model.to_screen
    return regression_start(model), model.to_screen


def _with_margins(model: Model, params: Floats) -> Floats:
    """Match each large factor's totals in turn, in a sample of the rows.

    From equal rates, a Newton step is far off for the levels whose rates differ most.
    """
    own = model.bound
    if not (isinstance(own, CodedLikelihood) and params.ndim == 1 and model.data.large):
        return params
    if not (model.family.matches_totals and len(own.offsets) == 1):
        return params
    feeds = [feed for feed in own.table.feeds if feed[1] is None]
    rows = slice(None, None, len(own.y) // (LEVEL_ROWS * len(params)) | 1)
    weights = 1.0 if own.weights is None else own.weights[rows]
    offset = 0.0 if own.offsets[0] is None else own.offsets[0][rows]
    counts = own.y[rows] * weights
    means = np.exp(params[0] + offset) * weights * np.ones(len(counts))
    for codes, _, entry, scale, _ in feeds:
        free, cells, totals = entry >= 0, codes[rows].astype(np.intp), []
        for values in (counts, means):
            sums = core.sum_by_code(values[:, None], cells, len(entry))[:, 0]
            totals.append(np.where(free, sums, sums[~free].sum()) + FEW_COUNTS * model.unit)
        ratios = (totals[0] / totals[1]).clip(1 / MOST_RATIO, MOST_RATIO)
        means *= core.taken(ratios, cells)
        baseline = ratios[free.argmin()]
        params[entry[free]] = np.log(ratios[free] / baseline) / scale[free]
        params[0] += np.log(baseline)
    return params


def regression_start(model: Model) -> Floats:
    """Least squares on the link of the responses, much as R's first step is."""
    family = model.family
    if family.linear:
        return np.zeros_like(without_slopes(model))
    respond = partial(_working_rows, family, model.outcome.mean)
    return from_pilots(model, (Pilot(LEAST_SQUARES, MAIN, respond),))


def _working_rows(family: Family, mean: ByFit, rows: Rows) -> Rows:
    means = family.inside_range(rows.y, rows.by_row(mean))
    return rows._replace(y=np.ascontiguousarray(family.link.near(means)))


def _as_main(part: str, parts: Parts) -> Parts:
    return {MAIN: parts[part]}


def from_pilots(model: Model, pilots: tuple[Pilot, ...], checked: bool = True) -> Floats:
    layout = model.layout
    params = np.zeros((*getattr(model.outcome.rows, "shape", ()), layout.size))
    for pilot in pilots:
        if pilot.part is None:
            params = rough_estimates(model.but(family=pilot.family), ROUGH, checked)
            for block in layout.blocks:
                if block.part == pilot.lowered and block.intercept:
                    params.T[block.positions.start] -= 1.0
            continue
        data = model.data.derived(partial(_as_main, pilot.part), pilot.respond)
        simpler = model.but(family=pilot.family, data=data, bases={MAIN: layout.bases[pilot.part]})
        [block] = (block for block in layout.blocks if block.part == pilot.part)
        estimates = rough_estimates(simpler, checked=checked)
        params[..., block.indices] = estimates[..., : len(block.positions)]
    if model.family.has_one_theta:
        params[..., layout.coefficients] = model.family.start_shape(model.outcome)
    return params


def rough_estimates(model: Model, tolerance: float = LOOSE, checked: bool = True) -> Floats:
    """Of a pooled model, near enough to start another from. The columns are screened on the way."""
    (start, screen), linear = pooled_start(model), model.family.linear
    solution = model.maximise(
        model.objective(),
        start,
        screen=screen,
        tolerance=max(tolerance, model.data.early_tolerances[0]),
        polish=False,
        most=8,
        linear=linear,
        checked=checked,
    )
    return start if model.data.singles_out(solution.status == INVALID) else solution.params


def mean_deviance(model: Model, params: Floats) -> tuple[ByFit, ByFit]:
    """Of a pooled model, as a start for its dispersion; and whether it is only rounding."""
    value = model.data.evaluate(model.objective(), params, GRADIENT)[0]
    mean = -2 * value / model.family.replicates(model.outcome)
    return mean, np.logical_not(mean > 1e-18 * model.unit)
