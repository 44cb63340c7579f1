"""Refits to rows, or whole groups, drawn with replacement."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from panelglm._batch.records import CONVERGED, Records
from panelglm._batch.run import Slab, cut, run
from panelglm._batch.spec import Spec, grouping_of
from panelglm._batch.stack import Piece, Stack, split_by_runs, starts_of, take
from panelglm._design import Design, Floats, Grouping, Ints
from panelglm._effects.groups import arrange
from panelglm._errors import DataError, ModelError, choose
from panelglm._formula.table import open_table
from panelglm._results import coefficients
from panelglm._results.distributions import critical_value
from panelglm._results.fitted import Fitted
from panelglm._simulate.replicates import check_replicates, seed_sequence

JACKKNIFE_FITS = 500  # past this many units, they are left out several at a time


def _lies_within(inner: Grouping, outer: Grouping) -> bool:
    return inner.straddling(outer) is None


def _named_clusters(fitted: Fitted, cluster: Any) -> Grouping:
    if not isinstance(cluster, str):
        raise ModelError(f"cluster must be one column name, not {cluster!r}.")
    table = open_table(fitted.source("bootstrap()"))
    whole, present = grouping_of(table, [cluster])
    codes = np.full(table.rows, -1)
    codes[slice(None) if present is None else present] = whole.codes
    used = fitted.sample.used
    if len(used) != table.rows or (codes[used] < 0).any():
        raise DataError(
            f"{cluster!r} is missing in rows that the fit used; fill it in, or fit with "
            f"cluster={cluster!r}, which drops those rows."
        )
    kept, codes = np.unique(codes[used], return_inverse=True)
    return Grouping(cluster, codes, len(kept), partial(pd.RangeIndex, len(kept)))


def _units(fitted: Fitted, cluster: Any) -> Grouping | None:
    """What is resampled; None for rows."""
    design = fitted.model().design
    groups = design.groupings
    if cluster is not None:
        units = _named_clusters(fitted, cluster)
    elif len(design.clusters) > 1:
        raise ModelError("A bootstrap resamples one kind of cluster; name it with cluster=.")
    elif design.clusters:
        units = design.clusters[0]
    elif groups:  # the outermost of nested factors, or the largest of crossed ones
        units = max(groups, key=lambda g: (sum(_lies_within(h, g) for h in groups), g.count))
    else:
        return None
    if len(groups) == 1 and fitted.effects.whole_groups and not _lies_within(groups[0], units):
        raise ModelError(
            f"The groups of {groups[0].name!r} must lie within the clusters of {units.name!r}; "
            "leave cluster= out to resample the groups themselves."
        )
    return units


class Population:
    """The rows of a fit, in the order of the units that are drawn."""

    def __init__(self, design: Design, units: Grouping | None) -> None:
        self.count = design.rows if units is None else units.count
        self.nested = [g.name for g in design.groupings if units and _lies_within(g, units)]
        self.starts, order = None, None
        if units is not None:
            order, self.starts = arrange(units)[1:3]
        order = np.arange(design.rows) if order is None else order  # a copy, which no edit reaches
        self.design = take(replace(design, clusters=()), order)

    def stack(self, units: Ints, firsts: Ints) -> list[Piece]:
        """The fits to runs of these units. A group that is drawn twice counts as two."""
        if self.starts is None:
            return [Stack(take(self.design, units), firsts)]
        sizes = np.diff(self.starts)[units]
        copies = starts_of(sizes)
        rows = np.arange(copies[-1]) + np.repeat(self.starts[units] - copies[:-1], sizes)
        design = take(self.design, rows).with_groupings(
            lambda g: split_by_runs(g, copies) if g.name in self.nested else g
        )
        return [Stack(design, copies[firsts])]

    def resample(self, fits: int, seed: np.random.SeedSequence) -> list[Piece]:
        units = np.random.default_rng(seed).integers(self.count, size=fits * self.count)
        return self.stack(units.astype(np.intp, copy=False), self.count * np.arange(fits + 1))

    def leave_out(self, folds: range) -> list[Piece]:
        fold = np.random.default_rng(0).permutation(self.count) % JACKKNIFE_FITS
        kept = [np.flatnonzero(fold != k) for k in folds]
        return self.stack(np.concatenate(kept), starts_of(list(map(len, kept))))


def _usable(table: Records) -> Floats:
    return np.where(table.facts[:, CONVERGED, None] > 0, table.coef, np.nan)


class Bootstrap:
    """The coefficients of each replicate, and what they say of the estimates.

    Attributes
    ----------
    draws : frame
        A row a replicate. NaN where it failed or lacks the term, and infinite under separation.
    failed : int
        The replicates that lack a finite value for a coefficient that the fit has.
    bias, se : series
        From each term's finite draws.
    """

    def __init__(self, spec: Spec, population: Population, coef: pd.Series, table: Records) -> None:
        self._spec, self._population, self.coef = spec, population, coef
        self.draws = pd.DataFrame(
            _usable(table), pd.RangeIndex(len(table.coef), name="replicate"), coef.index
        )
        finite = np.isfinite(self.draws)
        complete = finite.loc[:, np.isfinite(coef)].all(axis=1) & finite.any(axis=1)
        self.failed = int((~complete).sum())
        self.bias = (self.draws.where(finite).mean() - coef).where(np.isfinite(coef))
        self.se = self.draws.where(finite).std().where(np.isfinite(coef))

    @cached_property
    def _acceleration(self) -> Floats:
        """A sixth of the skewness of the jackknife's influence values (Efron 1987)."""
        design, leave_out = self._population.design, self._population.leave_out
        sizes = np.full(min(self._population.count, JACKKNIFE_FITS), design.rows)
        slabs = [Slab(len(f), partial(leave_out, f)) for f in cut(self._spec, design, sizes)]
        left = pd.DataFrame(_usable(run(self._spec, slabs, tuple(self.coef.index))))
        left = left.where(np.isfinite(left))
        influence = left.mean() - left
        return ((influence**3).sum() / (6 * (influence**2).sum() ** 1.5)).fillna(0.0).to_numpy()

    def confint(self, method: str = "percentile", level: float = 0.95) -> pd.DataFrame:
        """Percentile intervals, or with ``method="bca"`` bias-corrected and accelerated ones."""
        from scipy.special import ndtr, ndtri

        choose("method", method, ("percentile", "bca"))
        ends = critical_value(level) * np.array([-1.0, 1.0])
        bounds = np.full((len(self.coef), 2), np.nan)
        for k, (estimate, draws) in enumerate(zip(self.coef, self.draws.to_numpy().T, strict=True)):
            draws, z = np.sort(draws[~np.isnan(draws)]), ends
            if np.isnan(estimate) or not len(draws):
                continue
            if method == "bca":
                share = ((draws < estimate).sum() + 0.5 * (draws == estimate).sum()) / len(draws)
                shift = ndtri(np.clip(share, 0.5 / len(draws), 1 - 0.5 / len(draws)))
                z = shift + (shift + z) / np.maximum(1 - self._acceleration[k] * (shift + z), 1e-9)
            bounds[k] = [_quantile(draws, chance) for chance in ndtr(z)]
        return pd.DataFrame(bounds, self.coef.index.rename("term"), ["lower", "upper"])

    def __repr__(self) -> str:
        table = pd.DataFrame({"estimate": self.coef, "bias": self.bias, "se": self.se})
        return f"Bootstrap of {len(self.draws):,} replicates, {self.failed:,} failed\n{table!r}"


def _quantile(ordered: Floats, chance: float) -> float:
    """The draw of rank (n + 1) * chance. NumPy's quantile gives NaN beside infinite draws."""
    position = min(max(round((len(ordered) + 1) * chance - 1, 9), 0), len(ordered) - 1)
    low, high = float(ordered[int(position)]), float(ordered[int(np.ceil(position))])
    if np.isinf(low) or np.isinf(high):
        return low if np.isinf(low) else high
    return low + (high - low) * (position % 1)


def bootstrap(fitted: Fitted, reps: int, seed: Any, cluster: Any, executor: Any) -> Bootstrap:
    design, names = fitted.model("bootstrap()").design, fitted.parameters.names
    sizes, seeds = np.full(check_replicates("reps", reps, 2), design.rows), seed_sequence(seed)
    population = Population(design, _units(fitted, cluster))
    if population.count < 2:
        raise DataError("There is only one row or cluster to resample; a bootstrap needs more.")
    options = fitted.options._replace(vcov=None, cluster=None)  # only the coefficients are kept
    spec = Spec.of(fitted.family, options, fitted.recipe)
    cuts = cut(spec, population.design, sizes)
    slabs = [
        Slab(len(fits), partial(population.resample, len(fits), own))
        for fits, own in zip(cuts, seeds.spawn(len(cuts)), strict=True)
    ]
    table = run(spec if executor is None else spec.threaded(None), slabs, names, executor)
    coef = pd.Series(coefficients.coefficients(fitted), coefficients.term_index(names))
    result = Bootstrap(spec, population, coef, table)
    table.warn_of_failures(result.failed, "finite estimate of some term, and do not enter its se")
    return result
