"""Refits to resampled data, and the intervals that they give."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from panelglm._batch.records import CONVERGED, Records
from panelglm._batch.resampling import Population, population_of
from panelglm._batch.run import Slab, cut, run
from panelglm._batch.spec import Spec
from panelglm._design import Floats
from panelglm._errors import DataError, choose
from panelglm._results import coefficients
from panelglm._results.distributions import critical_value
from panelglm._results.fitted import Fitted
from panelglm._results.series import by_term
from panelglm._simulate.replicates import check_replicates, seed_sequence


def _usable(table: Records) -> Floats:
    return np.where(table.facts[:, CONVERGED, None] > 0, table.coef, np.nan)


class Bootstrap:
    """The coefficients of each replicate, and what they say of the estimates.

    Attributes
    ----------
    coef : series
        The fit's own estimates.
    draws : frame
        A row a replicate. NaN where it failed or lacks the term, and infinite under separation.
    failed : int
        The replicates that lack a finite value for a coefficient that the fit has.
    bias : series
        The mean of each term's finite draws, less its estimate.
    se : series
        The standard deviation of each term's finite draws.
    drawn : str
        What each replicate draws.
    """

    def __init__(
        self, spec: Spec, population: Population, coef: pd.Series, table: Records, centred: bool
    ) -> None:
        self._spec, self._population, self.coef, self._centred = spec, population, coef, centred
        self.drawn = population.drawn
        self.draws = pd.DataFrame(
            _usable(table), pd.RangeIndex(len(table.coef), name="replicate"), coef.index
        )
        finite = np.isfinite(self.draws)
        complete = finite.loc[:, np.isfinite(coef)].all(axis=1) & finite.any(axis=1)
        self.failed = int((~complete).sum())
        self.bias = (self.draws.where(finite).mean() - coef).where(np.isfinite(coef))
        spread = self.draws.where(finite).std()
        # With very few units, the only replicates that can be fitted may be the sample itself.
        self._stuck = (spread <= 1e-7 * coef.abs()) & (self.failed > 0)
        self.se = spread.where(np.isfinite(coef) & ~self._stuck)

    @cached_property
    def _acceleration(self) -> Floats:
        """A sixth of the skewness of the jackknife's influence values (Efron 1987)."""
        design, leave_out = self._population.design, self._population.leave_out
        counts = self._population.folds()
        if not len(counts):  # no units are independent
            return np.zeros(len(self.coef))
        sizes = np.full(len(counts), design.rows)
        slabs = [Slab(len(f), partial(leave_out, f)) for f in cut(self._spec, design, sizes)]
        left = _usable(run(self._spec, slabs, tuple(self.coef.index)))
        weights, left = np.isfinite(left) * counts[:, None], np.where(np.isfinite(left), left, 0.0)
        with np.errstate(divide="ignore", invalid="ignore"):
            influence = (weights * left).sum(axis=0) / weights.sum(axis=0) - left
            squares, cubes = ((weights * influence**power).sum(axis=0) for power in (2, 3))
            return np.nan_to_num(cubes / (6 * squares**1.5))

    def confint(self, method: str = "percentile", level: float = 0.95) -> pd.DataFrame:
        """Percentile intervals, or with ``method="bca"`` bias-corrected and accelerated ones."""
        from scipy.special import ndtr, ndtri

        choose("method", method, ("percentile", "bca"))
        ends = critical_value(level) * np.array([-1.0, 1.0])
        bounds = np.full((len(self.coef), 2), np.nan)
        for k, (estimate, draws) in enumerate(zip(self.coef, self.draws.to_numpy().T, strict=True)):
            draws, z = np.sort(draws[~np.isnan(draws)]), ends
            if np.isnan(estimate) or not len(draws) or self._stuck.iloc[k]:
                continue
            if self._centred and np.isfinite([estimate, middle := _quantile(draws, 0.5)]).all():
                draws = draws - middle + estimate
            if method == "bca":
                share = ((draws < estimate).sum() + 0.5 * (draws == estimate).sum()) / len(draws)
                shift = ndtri(np.clip(share, 0.5 / len(draws), 1 - 0.5 / len(draws)))
                z = shift + (shift + z) / np.maximum(1 - self._acceleration[k] * (shift + z), 1e-9)
            bounds[k] = [_quantile(draws, chance) for chance in ndtr(z)]
        return pd.DataFrame(bounds, self.coef.index.rename("term"), ["lower", "upper"])

    def __repr__(self) -> str:
        table = pd.DataFrame({"estimate": self.coef, "bias": self.bias, "se": self.se})
        return (
            f"Bootstrap of {len(self.draws):,} replicates, {self.failed:,} failed, drawing "
            f"{self.drawn}\n{table!r}"
        )


def _quantile(ordered: Floats, chance: float) -> float:
    """The draw of rank (n + 1) * chance. NumPy's quantile gives NaN beside infinite draws."""
    position = min(max(round((len(ordered) + 1) * chance - 1, 9), 0), len(ordered) - 1)
    low, high = float(ordered[int(position)]), float(ordered[int(np.ceil(position))])
    if np.isinf(low) or np.isinf(high):
        return low if np.isinf(low) else high
    return low + (high - low) * (position % 1)


def bootstrap(fitted: Fitted, reps: int, seed: Any, cluster: Any, executor: Any) -> Bootstrap:
    reps, seeds = check_replicates("reps", reps, 2), seed_sequence(seed)
    population, names = population_of(fitted, cluster), fitted.parameters.names
    if population.count < 2:
        raise DataError("There is only one row or cluster to resample; a bootstrap needs more.")
    weight_type = fitted.estimates.weight_type  # which a resample's own weights must not change
    # Only the coefficients are kept, so no sandwich is needed.
    options = fitted.options._replace(vcov="model", cluster=None, weight_type=weight_type)
    spec = Spec.of(fitted.family, options, fitted.recipe).on(population.design)
    cuts = list(cut(spec, population.design, np.full(reps, population.design.rows)))
    slabs = [
        Slab(len(fits), partial(population.resample, len(fits), own))
        for fits, own in zip(cuts, seeds.spawn(len(cuts)), strict=True)
    ]
    table = run(spec if executor is None else spec.threaded(None), slabs, names, executor)
    coef = by_term(coefficients.coefficients(fitted), names)
    # Copies of a unit overfit another factor's levels. That biases the draws, but not the estimate.
    centred = fitted.effects.corrects_bias and len(population.design.absorbed) > 1
    result = Bootstrap(spec, population, coef, table, centred)
    table.warn_of_failures(result.failed, "finite estimate of some term, and do not enter its se")
    return result
