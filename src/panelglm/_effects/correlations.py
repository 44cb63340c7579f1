"""Working correlations: how each is estimated from Pearson residuals, and what it is by wave.

Each estimate fits the products of a unit's residuals by least squares, over all its pairs of rows
(Prentice 1988).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from panelglm._design import Correlated, Floats, Grouping, Ints
from panelglm._effects.groups import arrange
from panelglm._errors import DataError, ModelError
from panelglm._estimation.basis import Scaling
from panelglm._kernels import core
from panelglm._options import FREQUENCY, SAMPLING
from panelglm._rows import Rows

MOST_UNSTRUCTURED = 200  # waves
MOST_SHOWN = 5000


class Correlation(ABC):
    """On the rows of one fit, which it keeps in the order of unit and wave.

    Its parameters are a matrix: one by one, unless there is one for each pair of waves.
    """

    structure: ClassVar[core.Structure]
    reads_waves: ClassVar[bool] = False
    simpler: ClassVar[str] = '"independence"'

    def __init__(self, rows: Rows) -> None:
        assert rows.design.correlated is not None
        self.term = rows.design.correlated
        self.order, self.starts = _by_unit_and_wave(self.term, rows.weights)
        # How much of the population a row stands for. A precision only scales its residual.
        counted = rows.design.weights if rows.weight_type in (FREQUENCY, SAMPLING) else None
        ones = np.ones(self.starts[-1])
        roots = ones if counted is None else np.sqrt(self.sorted(counted))
        self.loadings, self.size = ones if rows.copies is None else roots, float(roots @ roots)
        # A pair counts by the product of its sampling weights; the residuals hold only their roots.
        self.emphasis = roots if rows.weight_type == SAMPLING else 1.0
        self.roots = roots * self.emphasis if rows.weight_type == SAMPLING else roots
        self.times = self.steps(self.waves) if self.reads_waves else np.zeros(len(ones), np.intp)

    def kernel(
        self, columns: Sequence[Floats], scaling: Scaling, intercept: bool, starts: Ints
    ) -> core.CorrelatedRows:
        """For a run of units, with these of the `starts`, and their sorted rows of the columns."""
        rows = slice(starts[0], starts[-1])
        table, own = (columns, *scaling, intercept), (self.times[rows], self.loadings[rows])
        return core.CorrelatedRows(self.structure, *table, starts - starts[0], *own)

    def sorted(self, values: np.ndarray) -> np.ndarray:
        return values if self.order is None else values[self.order]

    @cached_property
    def waves(self) -> Ints:
        """Each row's code. Without waves=, a unit's rows are numbered as they come."""
        if self.term.waves is not None:
            return self.sorted(self.term.waves.codes)
        return np.arange(self.starts[-1]) - self.starts[:-1].repeat(np.diff(self.starts))

    @property
    def labels(self) -> pd.Index:
        if self.term.waves is not None:
            return self.term.waves.labels
        return pd.RangeIndex(1, np.diff(self.starts).max() + 1, name="wave")

    def steps(self, waves: Ints) -> Ints:
        """What the kernel takes for these waves."""
        return waves

    @abstractmethod
    def estimate(self, residuals: Floats) -> Floats:
        """From residuals whose mean square is one, times their `emphasis`."""

    def unit_products(self, parameters: Floats, rows: slice, z: Any) -> Floats:
        """z' R^-1 z for one long unit's sparse rows, which the kernel's whitening would fill in."""
        return (z.T @ z).toarray()

    def not_definite(self, parameters: Floats) -> ModelError:
        value = f" ({parameters.item():.3g})" if parameters.size == 1 else ""
        return ModelError(
            f"The {self.term.structure} working correlation within {self.term.units.name!r}{value} "
            f"is not positive definite; use corstr = {self.simpler}, whose errors are still valid."
        )

    @staticmethod
    def by_wave(parameters: Floats, steps: Floats) -> Floats:
        return np.where(np.eye(len(steps), dtype=bool), 1.0, parameters)


class Independence(Correlation):
    structure = core.Structure.INDEPENDENCE

    def estimate(self, residuals: Floats) -> Floats:
        return np.zeros((1, 1))


class Exchangeable(Correlation):
    structure = core.Structure.EXCHANGEABLE

    def _products(self, values: Floats) -> float:
        totals = core.group_sums(values, self.loadings, None, self.starts)[0]
        return float(np.nansum(totals**2) - values @ values)

    @cached_property
    def _pairs(self) -> float:
        return self._products(self.roots)

    def estimate(self, residuals: Floats) -> Floats:
        paired = self._pairs > 1e-9 * self.size
        return np.full((1, 1), self._products(residuals) / self._pairs if paired else 0.0)

    def unit_products(self, parameters: Floats, rows: slice, z: Any) -> Floats:
        alpha, loadings = parameters.item(), self.loadings[rows]
        along, total = 1 + (loadings @ loadings - 1) * alpha, loadings @ z
        if not min(along, 1 - alpha) > 1e-8:
            raise self.not_definite(parameters)
        independent = super().unit_products(parameters, rows, z)
        return (independent - np.outer(total, total * alpha / along)) / (1 - alpha)


class Autoregressive(Correlation):
    structure, reads_waves = core.Structure.AR1, True
    simpler = '"exchangeable" or "independence"'

    def steps(self, waves: Ints) -> Ints:
        return _clock(self.labels)[waves] if self.term.timed else waves

    def estimate(self, residuals: Floats) -> Floats:
        """By Newton's method, within a bracket."""
        if np.diff(self.starts).max() < 2 or not residuals.any():
            return np.zeros((1, 1))
        low, alpha, high = -1.0, 0.3, 1.0
        kernel = self.kernel((), (np.empty(0), np.empty(0)), False, self.starts)
        while high - low > 1e-12:
            _, d1, d2 = kernel.decaying_products(residuals, alpha)
            _, e1, e2 = kernel.decaying_products(self.roots, alpha**2)
            slope, curvature = d1 - alpha * e1, e1 + 2 * alpha**2 * e2 - d2
            low, high = (alpha, high) if slope > 0 else (low, alpha)
            step = slope / curvature if curvature > 0 else np.inf
            alpha = alpha + step if low <= alpha + step <= high else (low + high) / 2
            if abs(step) < 1e-8:
                break
        if abs(alpha) > 1 - 1e-8:
            raise self.not_definite(np.array(alpha))
        return np.full((1, 1), alpha)

    def unit_products(self, parameters: Floats, rows: slice, z: Any) -> Floats:
        from scipy.sparse import diags

        rho = parameters.item() ** np.diff(self.times[rows])
        scale = np.append(1.0, (1 - rho * rho) ** -0.5)
        whitener = diags([scale, -rho * scale[1:]], [0, -1], format="csr")
        return super().unit_products(parameters, rows, whitener @ z)

    @staticmethod
    def by_wave(parameters: Floats, steps: Floats) -> Floats:
        return parameters ** np.abs(steps[:, None] - steps)


class Unstructured(Correlation):
    structure, reads_waves = core.Structure.UNSTRUCTURED, True
    simpler = '"ar1", "exchangeable" or "independence"'

    def steps(self, waves: Ints) -> Ints:
        if len(self.labels) > MOST_UNSTRUCTURED:
            raise ModelError(
                f"An unstructured correlation may have {MOST_UNSTRUCTURED} waves, but "
                f"{self.term.units.name!r} has {len(self.labels):,}; use corstr = {self.simpler}."
            )
        return waves

    def _products(self, values: Floats) -> Floats:
        sizes = np.diff(self.starts)
        table = np.zeros((len(sizes), len(self.labels)))
        table[np.arange(len(sizes)).repeat(sizes), self.waves] = values
        return table.T @ table

    @cached_property
    def _pairs(self) -> Floats:
        pairs = self._products(self.roots)
        return np.where(pairs > 0, pairs, np.nan)  # waves that no unit has both of

    def estimate(self, residuals: Floats) -> Floats:
        matrix = self._products(residuals) / self._pairs
        np.fill_diagonal(matrix, 1.0)
        if np.isfinite(matrix).all() and np.linalg.eigvalsh(matrix)[0] < 1e-8:
            raise self.not_definite(matrix)
        return matrix


CORRELATIONS: dict[str, type[Correlation]] = {
    "exchangeable": Exchangeable,
    "ar1": Autoregressive,
    "unstructured": Unstructured,
    "independence": Independence,
}


def _by_unit_and_wave(term: Correlated, weights: Floats | None) -> tuple[Ints | None, Ints]:
    """The order of the rows that have weight, None if it is their own; and each unit's first."""
    units, waves = term.units, term.waves
    order, starts = arrange(units)[1:3]
    if waves is not None:
        cells = units.codes * waves.count + waves.codes
        if (np.diff(cells if order is None else cells[order]) <= 0).any():
            order = cells.argsort(kind="stable")
            _refuse_repeats(units, waves, order[1:][np.diff(cells[order]) == 0])
    if weights is not None and not weights.all():
        order = np.flatnonzero(weights) if order is None else order[weights[order] > 0]
        starts = units.codes[order].searchsorted(np.arange(units.count + 1))
    return order, starts


def _refuse_repeats(units: Grouping, waves: Grouping, repeats: Ints) -> None:
    if len(repeats):
        unit, wave = (own.labels[own.codes[repeats[0]]] for own in (units, waves))
        raise DataError(
            f"gee() needs one row for each unit and wave, but {waves.name!r} is repeated in "
            f"{len(repeats):,} rows (first at {units.name} = {unit}, {waves.name} = {wave}); drop "
            "or combine them, or use an exchangeable correlation without waves."
        )


def _clock(labels: pd.Index) -> Ints:
    """Whole numbers and periods keep their distances, in their longest common step."""
    if isinstance(labels, pd.PeriodIndex):
        times = np.array([period.ordinal for period in labels])
    else:
        times = labels.to_numpy()
    if times.dtype.kind not in "iuf" or not ((times % 1 == 0) & (np.abs(times) < 2**53)).all():
        return np.arange(len(labels))
    steps = times.astype(np.intp) - int(times.min())
    return steps // max(np.gcd.reduce(steps), 1)
