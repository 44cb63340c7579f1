"""Which intercepts of fe() are finite and identified, and which rows are left to inform slopes."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from panelglm._design import Design, Floats, Grouping, Mask
from panelglm._effects.projection import Projection, fitted_by_slopes
from panelglm._effects.rank import rank_of
from panelglm._effects.separated import Move
from panelglm._errors import DataError
from panelglm._estimation.layout import Layout
from panelglm._estimation.likelihood import Likelihood
from panelglm._families.base import Family
from panelglm._kernels import core
from panelglm._rows import ByFit, Rows

# Stands for an infinite intercept. Levels found later get smaller ones, so that sums have a sign.
PERFECT = 1e90
MOST_PEELS = 60  # the search finds the rest of a longer cascade


def is_perfect(intercepts: Floats) -> Mask:
    return np.abs(intercepts) > 1e-70 * PERFECT


def suits_grouped_kernel(family: Family, design: Design) -> bool:
    """It starts from a group's first row, which would choose among an intercept's maxima."""
    return len(design.absorbed) == 1 and not design.slopes and not family.rugged


class Limit(NamedTuple):
    """Of a fit in which regressors separate rows."""

    weights: Floats  # with zero for every row that is predicted perfectly
    path: Move


class AbsorbedLevels(Likelihood):
    """A search may set more rows aside, in `weights` or in `limit`."""

    limit: Limit | None = None
    independent_dummies: int | None = None  # of the other factors, where that is known
    ranked: tuple[Floats, ByFit] | None = None  # the last weights and their rank

    def __init__(self, rows: Rows, family: Family, layout: Layout, threads: int | None) -> None:
        super().__init__(rows, family, layout, threads)
        self.projection = Projection(rows.design, threads, rows.starts)
        self.groups = self.projection.groups
        self.grouped = suits_grouped_kernel(family, rows.design)
        self.infinite: dict[str, Floats] = {}  # by factor, if it has perfectly predicted levels
        self.totals = None if family.linear else self._set_aside_perfect_levels()
        self.peeled = self.weights
        self.group_weight = self.groups.weight(self.weights)
        self.live: Mask = self.group_weight > 0

    def _set_aside_perfect_levels(self) -> Floats:
        """Give weight zero to the rows of levels whose intercept is infinite.

        Removing one factor's can leave another's constant. Returns the groups' totals.
        """
        totals, low, high = self.groups.summarise(self.y, self.weights)
        factors, unchanged, peels = [self.groups.grouping, *self.projection.others], 0, 0
        ends = np.array([low.min(), high.max()]) if len(factors) > 1 else None
        if ends is not None and not self.family.infinite_intercepts(ends, ends).any():
            return totals  # no response is on the edge of its range
        for k in range(MOST_PEELS * len(factors)):
            grouping = factors[k % len(factors)]
            if k % len(factors):
                low, high = core.level_ranges(self.y, self.weights, grouping.codes, grouping.count)
            elif k:
                totals, low, high = self.groups.summarise(self.y, self.weights)
            sign, unchanged = self.family.infinite_intercepts(low, high), unchanged + 1
            if np.count_nonzero(sign) and peels < MOST_PEELS:
                if not self.family.link.distribution:
                    self._check_inside_range(grouping, np.isnan(sign), high)
                earlier = self.infinite.get(grouping.name, 0.0)
                self.infinite[grouping.name] = earlier + sign * (PERFECT * 0.25**peels)
                kept = core.taken((sign == 0).astype(float), grouping.codes)
                self.weights = kept if self.weights is None else kept * self.weights
                unchanged, peels = 1, peels + 1
            if unchanged == len(factors):
                break
        return totals

    def _check_inside_range(self, grouping: Grouping, edge: Mask, values: Floats) -> None:
        if edge.any():
            k, response = int(np.argmax(edge)), self.rows.design.response
            assert response is not None
            raise DataError(
                f"{response.name!r} is always {values[k]:g} where {grouping.name} is "
                f"{grouping.labels[k]}, which the {self.family.link.name} link reaches only on the "
                'edge of its range; use the default link, or family="poisson" for risk ratios.'
            )

    def informative_groups(self) -> ByFit:
        return self.groups.total(self.live)

    def uninformative(self) -> np.ndarray:
        absorbed = self.rows.design.absorbed
        if self.weights is self.peeled:
            return np.array([np.count_nonzero(self.infinite.get(g.name, 0)) for g in absorbed])
        return np.array(
            [np.sum(np.bincount(g.codes, self.weights, g.count) == 0) for g in absorbed]
        )

    def informative_weights(self) -> Floats | None:
        return self.weights

    def _limit_weights(self) -> Floats | None:
        return self.weights if self.limit is None else self.limit.weights

    def informative_rows(self) -> Mask | None:
        return self._informative_rows

    @cached_property
    def _informative_rows(self) -> Mask | None:
        """Neither predicted perfectly, nor fitted exactly by a level once such rows are gone."""
        absorbed, copies = self.rows.design.absorbed, self.rows.copies
        weights = self._limit_weights()
        kept = None if weights is None else weights > 0
        # A sample of the rows usually shows that no level is short of them.
        step = len(self.y) // (24 * max([g.count for g in self.projection.others], default=1)) | 1
        step += 2 * (step % 5 == 0) + 2 * (step % 3 == 0)  # so as not to keep pace with the periods
        chosen = None if kept is None else kept[::step]
        sizes: list[np.ndarray] = [
            np.bincount(g.codes[::step], chosen, g.count) for g in self.projection.others
        ]
        if kept is None or (weights is self.peeled and self.rows.weights is None):
            sizes.append(self.group_weight if kept is not None else self.groups.sizes)
        else:
            sizes.append(self.groups.summarise(core.converted(kept, float))[0])
        terms = 1 + max((len(own.columns) for own in self.rows.design.slopes), default=0)
        least = [sizes[-1].min(initial=terms + 1, where=self.live), *map(np.min, sizes[:-1])]
        if min(least) > terms:
            return kept
        kept = np.ones(len(self.y), bool) if kept is None else kept
        codes, counts = [g.codes for g in absorbed], [g.count for g in absorbed]
        repeated = None if copies is None else copies > 1
        for _ in range(MOST_PEELS):
            core.drop_singletons(codes, counts, kept, repeated)
            exact = fitted_by_slopes(self.rows.design, kept, copies)
            if not exact.any():
                break
            kept &= ~exact
        return kept

    def _rank(self, weights: Floats | None) -> tuple[ByFit, bool]:
        if self.grouped or self.independent_dummies is not None:
            if weights is None and self.groups.firsts is None:
                count = len(self.live)
            else:
                present = self.live if weights is self.peeled else self.groups.weight(weights) > 0
                count = self.groups.total(present)
            return count + (self.independent_dummies or 0), True
        return rank_of(self.projection, self.projection.in_order(weights))

    @cached_property
    def _whole_rank(self) -> tuple[ByFit, bool]:
        return self._rank(self.rows.weights)

    def rank(self) -> ByFit:
        """How many of the effects are identified, or would be if none were infinite."""
        return self._whole_rank[0]

    def _live_rank(self, weights: Floats | None) -> ByFit:
        """On the rows that have these weights. It is asked for often, and they seldom change."""
        if weights is None or weights is self.rows.weights:
            return self.rank()
        if self.ranked is None or self.ranked[0] is not weights:
            self.ranked = weights, self._rank(weights)[0]
        return self.ranked[1]

    def identified_share(self, unit: Grouping) -> float:
        """Of the other factors' finite effects, those that do not just repeat the rest.

        The one intercept that any two factors share is counted twice, as the literature has it.
        """
        design = self.rows.design
        finite = {
            own.name: (own.count - idle) * (1 + len(design.slope_columns(own.name)))
            for own, idle in zip(design.absorbed, self.uninformative(), strict=True)
        }
        found = self._live_rank(self.weights) - finite.pop(unit.name)
        found += min(found, len(finite))
        return float(np.clip(found / max(sum(finite.values()), 1), 0.0, 1.0))

    def rank_is_bound(self) -> bool:
        return not self._whole_rank[1]

    def idle_df(self) -> ByFit:
        """A singleton spends as much as it brings, so only rows of infinite predictor count."""
        weights = self._limit_weights()
        if weights is None or weights is self.rows.weights:
            return 0
        idle = weights == 0
        if self.rows.weights is not None:
            idle &= self.rows.weights > 0
        return self.rows.observations(idle) - (self.rank() - self._live_rank(weights))

    def separated_rows(self) -> int:
        """Those that the effects predict perfectly, beyond levels of a constant response."""
        if self.weights is self.peeled or self.weights is None:
            return 0
        before = len(self.y) if self.peeled is None else np.count_nonzero(self.peeled)
        return int(before - np.count_nonzero(self.weights))
