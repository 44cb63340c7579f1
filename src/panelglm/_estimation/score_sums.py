"""What a sandwich needs of the scores: sums that add over partitions, or come for each stacked fit.

Scores are units by params. Those of coded factors are a sparse matrix.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats, Grouping, Ints
from panelglm._dummies import row_blocks
from panelglm._errors import DataError
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._formula.values import rank
from panelglm._kernels import core
from panelglm._rows import ByFit, whole

Names = tuple[str, ...]  # of the clusters: up to three ways, or none for the model's own units


class Way(NamedTuple):
    """Over the clusters of one grouping, each as often as it has copies."""

    products: Floats  # of their scores
    clusters: ByFit  # that carry information
    # In place of those, where other partitions may have more rows of the same clusters: each one's
    # scores by its label, and then whether it carries information.
    unfinished: pd.DataFrame | None = None
    half: Floats | None = None  # of stacked fits: the products of every other cluster

    @classmethod
    def merge(cls, parts: "list[Way] | tuple[Way, ...]") -> "Way":
        if parts[0].unfinished is None:
            return cls(*map(sum, list(zip(*parts, strict=True))[:2]))  # type: ignore[arg-type]
        sums = add_by_label([part.unfinished for part in parts]).to_numpy()
        return cls(sums[:, :-1].T @ sums[:, :-1], int(np.count_nonzero(sums[:, -1])))


class ScoreSums(NamedTuple):
    ways: tuple[Way, ...]  # in the order of `combinations_of`
    total: Floats  # of the scores, where they are to be centred; see `sum_scores`
    squares: ByFit  # of all the scores, before they were summed
    observations: ByFit  # in the informative rows
    nested: dict[str, ByFit]  # the informative levels of the absorbed factors within a cluster
    group: str | None  # whose levels are the model's own units; None for rows

    @classmethod
    def merge(cls, parts: list["ScoreSums"]) -> "ScoreSums":
        ways, *sums, nested, groups = zip(*parts, strict=True)
        merged = tuple(map(Way.merge, zip(*ways, strict=True)))
        within = [name for name in nested[0] if all(name in own for own in nested)]
        levels = {name: sum(own[name] for own in nested) for name in within}
        return cls._make([merged, *map(sum, sums), levels, groups[0]])


def add_by_label(frames: list[Any]) -> Any:
    joined = pd.concat(frames)
    return joined.groupby(level=list(range(joined.index.nlevels)), sort=False).sum()


def grouping_named(design: Design, name: str) -> Grouping:
    return next(own for own in design.every_grouping if own.name == name)


def lies_in_clusters(design: Design, units: Grouping, clusters: set[str]) -> bool:
    """Whether there are clusters and none splits a unit, so that scores may be summed by unit."""
    named = (grouping_named(design, name) for name in clusters)
    return bool(clusters) and all(map(units.lies_within, named))


def is_whole(design: Design, name: str) -> bool:
    """Whether partitions keep each of its levels together, as they do a model's units."""
    return any(own is not None and own.name == name for own in (*design.groupings, design.panel))


def copies_of(likelihood: Likelihood, name: str) -> Floats | None:
    """Where the clusters are the very groups that weights copy, each copy is a cluster."""
    own = any(grouping.name == name for grouping in likelihood.rows.design.groupings)
    return likelihood.group_copies() if own else None


def count_informative(
    likelihood: Likelihood, grouping: Grouping, copies: Floats | None = None
) -> ByFit:
    """The groups that have an informative row, each as often as it has copies."""
    firsts, present = likelihood.rows.firsts(grouping), _present(likelihood, grouping)
    counts = present if copies is None else copies * present
    return whole(counts.sum().item()) if firsts is None else np.add.reduceat(counts, firsts[:-1])


def _present(likelihood: Likelihood, grouping: Grouping) -> np.ndarray:
    kept = likelihood.informative_rows()
    if kept is None or kept.all():
        return np.ones(grouping.count, bool)
    return core.present_levels(grouping.codes, grouping.count, np.ascontiguousarray(kept))


class LongScores(ABC):
    """Units by params, of which there are too many to hold at once."""

    @abstractmethod
    def summed(self, codes: Ints, count: int) -> "LongScores | Floats": ...

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def __getitem__(self, units: Ints | slice) -> Floats: ...

    @abstractmethod
    def squares(self) -> float:
        """Their size, beside which a small sum of them is rounding."""

    def toarray(self) -> Floats:
        return self[:]

    def __matmul__(self, other: Floats) -> Floats:
        return np.vstack([self[run] @ other for run in runs_of(self)])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Floats:
        return self.toarray()


class PooledScores(LongScores):
    """Those of independent rows, which the kernel adds up by cluster as it makes them."""

    def __init__(self, likelihood: Likelihood, params: Floats) -> None:
        self.likelihood, self.params, self.total = likelihood, params, 0.0

    def summed(self, codes: Ints, count: int) -> Floats:
        kernel = core.ClusterScores(self.likelihood.source(), self.likelihood.rows.starts, codes)
        sums, self.total = self.likelihood.unit_scores(kernel, self.params, count), kernel.squares
        return sums

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.likelihood.y), len(self.params)

    def __getitem__(self, units: Ints | slice) -> Floats:
        return self.likelihood.scores(self.params, Settings())[0][units]

    def squares(self) -> float:
        """Known once they have been summed."""
        return self.total


class SideBySide(LongScores):
    """Sets of columns, which are joined only a run of units at a time."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def summed(self, codes: Ints, count: int) -> "SideBySide":
        return SideBySide(*(by_code(part, codes, count) for part in self.parts))

    @property
    def shape(self) -> tuple[int, int]:
        return self.parts[0].shape[0], sum(part.shape[1] for part in self.parts)

    def __getitem__(self, units: Ints | slice) -> Floats:
        return np.hstack([dense(part[units]) for part in self.parts])

    def squares(self) -> float:
        return sum(map(_squares, self.parts))


def runs_of(scores: Any) -> list[slice]:
    """Of the units, each of which may be held at once."""
    units, size = scores.shape
    return row_blocks(units, size) if isinstance(scores, LongScores) else [slice(0, units)]


def by_code(scores: Any, codes: Ints, count: int) -> Any:
    if isinstance(scores, LongScores):
        return scores.summed(codes, count)
    if isinstance(scores, np.ndarray):
        return core.sum_by_code(scores, codes, count)
    from scipy.sparse import csc_array

    ones = np.ones(len(codes)), codes, np.arange(len(codes) + 1)
    return csc_array(ones, (count, len(codes))).tocsr() @ scores


def dense(values: Any) -> Floats:
    return values if isinstance(values, np.ndarray) else values.toarray()


def products_of(scores: Any, copies: Floats | None, firsts: Ints | None) -> Floats:
    if isinstance(scores, LongScores):
        runs = runs_of(scores)
        parts = (
            products_of(scores[run], None if copies is None else copies[run], None) for run in runs
        )
        return np.asarray(sum(parts))
    each = scores if copies is None else scores * (1 / copies)[:, None]
    return dense(scores.T @ each) if firsts is None else core.products_by_run(scores, each, firsts)


def _way(
    likelihood: Likelihood,
    scores: Any,
    units: Grouping | None,
    clusters: Grouping,
    parted: bool,
    halved: bool = False,
) -> Way:
    if units is None:
        scores = by_code(scores, clusters.codes, clusters.count)
    elif units.name != clusters.name:
        scores = by_code(scores, units.owners(clusters.codes), clusters.count)
    if parted:
        sums = np.column_stack([dense(scores), _present(likelihood, clusters)])
        return Way(np.empty(0), 0, pd.DataFrame(sums, clusters.labels))
    copies = copies_of(likelihood, clusters.name)
    firsts, count = (
        likelihood.rows.firsts(clusters),
        count_informative(likelihood, clusters, copies),
    )
    half = None
    if firsts is not None and halved:
        half = products_of(scores[::2], None if copies is None else copies[::2], (firsts + 1) // 2)
    return Way(products_of(scores, copies, firsts), count, None, half)


def cells_of(a: Grouping, b: Grouping) -> Grouping:
    codes, cells = rank(a.codes * b.count + b.codes)

    def labels() -> pd.Index:
        return pd.MultiIndex.from_arrays([a.labels[cells // b.count], b.labels[cells % b.count]])

    return Grouping("", codes, len(cells), labels)


def paired_within(groups: Grouping, firsts: Ints, seconds: Ints) -> tuple[Ints, Ints]:
    """Each of the first rows with each of the second that is in its group."""
    seconds = seconds[groups.codes[seconds].argsort(kind="stable")]
    counts, owners = np.bincount(groups.codes[seconds], None, groups.count), groups.codes[firsts]
    partners = counts[owners]
    shifts = (counts.cumsum() - counts)[owners] - (partners.cumsum() - partners)
    places = shifts.repeat(partners) + np.arange(partners.sum())
    return firsts.repeat(partners), seconds[places]


def combinations_of(ways: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Each alone, then the pairs, and so on."""
    return [own for size in range(1, len(ways) + 1) for own in combinations(ways, size)]


def check_nested(units: Grouping | None, clusters: Grouping) -> None:
    if units is not None and not units.lies_within(clusters):
        raise DataError(
            f"Each group of {units.name!r} must lie within one cluster, but {units.name} = "
            f"{units.labels[units.straddling(clusters)]} has rows in several of "
            f"{clusters.name!r}; cluster by {units.name!r} or by something coarser."
        )


def sum_scores(
    likelihood: Likelihood,
    scores: Any,
    units: Grouping | None,
    names: Names,
    parted: bool = False,
    centred: bool = False,
    halved: bool = False,
) -> ScoreSums:
    """`units` are those that have a row of scores each; None for the rows themselves.

    `parted` says that these rows are a partition. Scores that are to be `centred` gain a last
    column of ones, from whose products the mean can be taken once all are added.
    """
    rows, total = likelihood.rows, np.zeros(0)
    design, observations = rows.design, rows.observations(likelihood.informative_rows())
    if centred:
        scores = np.column_stack([scores, np.ones(len(scores))])
        firsts = rows.firsts(units)
        total = scores.sum(axis=0) if firsts is None else np.add.reduceat(scores, firsts[:-1])
    clusters = [grouping_named(design, name) for name in names]
    for own in clusters:
        check_nested(units, own)
    if clusters:
        loose = [parted and not is_whole(design, name) for name in names]
        ways = [
            _way(likelihood, scores, units, *own, halved)
            for own in zip(clusters, loose, strict=True)
        ]
        for crossed in combinations_of(clusters)[len(clusters) :]:
            # Groups that weights copy lie within the other clusters, and so are the pairs.
            copied = [own for own in crossed if copies_of(likelihood, own.name) is not None]
            cells = copied[0] if copied else reduce(cells_of, crossed)
            across = parted and not any(is_whole(design, own.name) for own in crossed)
            ways.append(_way(likelihood, scores, units, cells, across))
    elif units is not None:
        ways = [_way(likelihood, scores, units, units, False)]
    else:
        ways = [Way(products_of(scores, rows.copies, rows.starts), observations)]
    nested = {
        own.name: count_informative(likelihood, own)
        for own in design.absorbed
        if any(own.lies_within(cluster) for cluster in clusters)
    }
    squares = _squares(scores[:, :-1] if centred else scores)
    group = None if units is None else units.name
    return ScoreSums(tuple(ways), total, squares, observations, nested, group)


def row_sums(likelihood: Likelihood, params: Floats) -> ScoreSums:
    """As `sum_scores`, for independent rows without copies. The scores are not written out."""
    rows = likelihood.rows
    kernel = core.PooledSum(likelihood.source(), rows.starts)
    kernel.outer = True
    objective = likelihood.mapped(kernel, -1)
    if rows.starts is None:
        products = objective.evaluate(params)[2]
    else:
        products = objective.evaluate_each(params, np.arange(len(params)))[2]
    count = rows.observations(likelihood.informative_rows())
    return ScoreSums((Way(products, count),), np.zeros(0), 0.0, count, {}, None)


def _squares(scores: Any) -> float:
    """Of stacked fits it is their total, so that one with far smaller scores is made alone."""
    if isinstance(scores, LongScores):
        return scores.squares()
    values = scores.ravel("K") if isinstance(scores, np.ndarray) else scores.data
    total = float(values @ values)
    return total if total == total else float(np.nansum(values**2))
