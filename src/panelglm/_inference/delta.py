"""How each row's expected outcome moves with the parameters, for the delta method."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from panelglm._design import Design, Floats, Ints
from panelglm._families import DISTRIBUTIONS
from panelglm._inference.terms import parts
from panelglm._kernels import EXPECTED, core
from panelglm._models.absorbed import Absorbed
from panelglm._models.layout import threshold_structure
from panelglm._results.means import Predictors, mean_outcome, predictors
from panelglm._results.predict import expected_outcome, given_totals
from panelglm._results.state import State

STEP = 1e-4  # on a scale where effects are of order one; differences of differences keep 7 digits
SPACING = 0.005  # a cubic on this grid gives a link's distribution function to 11 digits


class Slope(NamedTuple):
    """The derivative in the parameter at each position is `values` times its column."""

    values: Floats  # levels by rows
    columns: tuple[Floats | None, ...]  # None for ones
    positions: Ints


def is_direct(state: State, at: Predictors) -> bool:
    """Whether the mean is the inverse link of one predictor."""
    family = state.family
    return family.kind in ("glm", "count") and (at.variance is None or family.link == "identity")


def _copies(state: State, design: Design) -> Iterator[tuple[str, int, Slope]]:
    for part in parts(state, design):
        for copy, positions in enumerate(part.positions.T):
            columns = (None,) * part.intercept + part.matrix.columns
            yield part.name, copy, Slope(np.empty(0), columns, positions)


def link_slopes(state: State, design: Design, at: Predictors) -> list[Slope]:
    """Of the main predictors."""
    return [
        slope._replace(values=np.broadcast_to(np.eye(len(at.eta))[:, [copy]], at.eta.shape))
        for name, copy, slope in _copies(state, design)
        if name == "main"
    ]


def mean_and_slopes(
    state: State, design: Design, at: Predictors, effects: str
) -> tuple[Floats, list[Slope]]:
    """Differences are taken in the few predictors, and the chain rule gives the coefficients'."""
    if is_direct(state, at):
        mean, values, _ = core.inverse_link(state.family.kernel[1], at.eta)
        return mean, [slope._replace(values=values) for _, _, slope in _copies(state, design)]

    if state.family.kind == "multinomial" and at.variance is None:
        mean = mean_outcome(state, at)
        own = np.delete(np.eye(len(mean)), state.target.base, axis=0)  # each predictor's level
        return mean, [
            slope._replace(values=mean * (own[copy, :, None] - own[copy] @ mean))
            for _, copy, slope in _copies(state, design)
        ]

    def difference(below: Predictors, above: Predictors) -> Floats:
        return (_mean(state, above) - _mean(state, below)) / (2 * STEP)

    def along(part: str, copy: int) -> Floats:
        return difference(*(_moved(at, part, copy, step) for step in (-STEP, STEP)))

    if state.family.kind != "ordinal":
        slopes = [s._replace(values=along(part, copy)) for part, copy, s in _copies(state, design)]
    elif at.variance is None:
        assert at.second is not None
        densities = core.inverse_link(state.family.kernel[1], at.second - at.eta)[1]
        slopes = _ordinal_slopes(state, design, densities)
    else:
        slopes = _ordinal_slopes(
            state, design, -np.tri(state.family.levels)[:-1] @ along("main", 0)
        )
    parameters, count = state.estimates.parameters, len(state.estimates.names)
    first = count + (state.family.shaped and state.family.kind != "hurdle")
    for j in range(first, count + state.family.shaped if at.variance is None else len(parameters)):
        unit = np.arange(len(parameters)) == j
        moved = (predictors(state, design, parameters + s * unit, effects) for s in (-STEP, STEP))
        slopes.append(Slope(difference(*moved), (None,), np.array([j])))
    return _mean(state, at), slopes


def _ordinal_slopes(state: State, design: Design, densities: Floats) -> list[Slope]:
    """Raising a threshold moves its density from the level above it to the level below."""
    structure = threshold_structure(state.options.thresholds, state.target.levels)[1]
    transfer = np.diff(np.eye(len(structure)), axis=0, prepend=0.0, append=0.0)
    return [
        s._replace(values=transfer * (-1.0 if part == "main" else structure[:, copy]) @ densities)
        for part, copy, s in _copies(state, design)
    ]


def _mean(state: State, at: Predictors) -> Floats:
    """An integral that differs between many rows by one predictor alone is interpolated."""
    rows, variance = at.eta.shape[1], at.variance
    if variance is None or rows < 5000 or state.family.link not in DISTRIBUTIONS:
        return mean_outcome(state, at)
    low, high = at.eta.min(), at.eta.max()
    varying = len(at.eta) > 1 or (at.second is not None and at.second.size >= rows)
    if varying or np.ptp(variance) or not high - low < SPACING * rows / 2:
        return mean_outcome(state, at)
    grid = low + SPACING * np.arange(-1, (high - low) / SPACING + 4)
    table = mean_outcome(
        state, at._replace(eta=grid[None], variance=np.full(len(grid), variance[0]))
    )
    place = (at.eta[0] - low) / SPACING
    cell = place.astype(np.intp)
    place -= cell
    # The cubic through the four nearest points, by Horner's rule.
    a, b, c, d = table[:, :-3], table[:, 1:-2], table[:, 2:-1], table[:, 3:]
    mean = ((d - a) / 6 + (b - c) / 2).take(cell, axis=1)
    for coefficient in ((a + c) / 2 - b, c - a / 3 - b / 2 - d / 6, b):
        mean *= place
        mean += coefficient.take(cell, axis=1)
    return mean


def conditional_mean_and_slopes(
    state: State, design: Design, at: Predictors
) -> tuple[Floats, list[Slope]]:
    """With strata() a row depends on the others, so differences are taken in each coefficient."""
    slopes = []
    for _, copy, slope in _copies(state, design) if design.rows else ():
        for column, j in zip(slope.columns, slope.positions, strict=True):
            assert column is not None
            step = STEP / (float(column.std()) or 1.0)
            shift = np.eye(len(at.eta))[:, [copy]] * (column - column[0]) * step
            below, above = (given_totals(state, design, at.eta + s * shift) for s in (-1, 1))
            slopes.append(Slope((above - below) / (2 * step), (None,), np.array([j])))
    return expected_outcome(state, design, at), slopes


def _moved(at: Predictors, part: str, copy: int, step: float) -> Predictors:
    if part == "main":
        return at._replace(eta=at.eta + step * np.eye(len(at.eta))[:, [copy]])
    assert at.second is not None
    return at._replace(second=at.second + step)


class Intercepts:
    """The absorbed intercepts' part in the delta method, as in the model with dummies.

    With D the dummies and W the working weights, they move with the slopes by -(D'WD)^-1 D'WX, and
    given the slopes their covariance is (D'WD)^-1.
    """

    def __init__(self, state: State, purpose: str) -> None:
        _, model, solution = state.rows(purpose)
        assert isinstance(model, Absorbed)
        eta = model.row_predictors(solution.theta)
        _, d1, d2, _ = core.family_derivatives(
            model.family.kernel, model.outcome.y, model.weights, eta, EXPECTED
        )
        self.model, self.scores, self.weights = model, d1[0], -d2[0]
        self.projection = model.projection()

    def fitted(self, x: Floats) -> Floats:
        """Columns by rows, projected on the dummies."""
        return x - self.projection.residuals(x, self.weights)

    def spread(self, values: Floats) -> Floats:
        """D (D'WD)^-1 D' values."""
        return self.fitted(values[None] / np.where(self.weights > 0, self.weights, np.inf))[0]
