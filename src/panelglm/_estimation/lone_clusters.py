"""Terms that only one cluster identifies, such as a treatment that only one unit gets.

The fit leaves that cluster no residual in the term's direction, so a sandwich misses nearly all of
its variance. Such directions are those in which the design loses rank without the cluster.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from panelglm._design import MAIN, Design, Floats, Grouping, Ints, Mask
from panelglm._dummies import any_coded, in_rows
from panelglm._estimation.coded import least_squares
from panelglm._estimation.data import InMemory
from panelglm._estimation.layout import Layout
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.model import Model
from panelglm._estimation.score_sums import add_by_label, copies_of, grouping_named, is_whole
from panelglm._estimation.solve import some
from panelglm._estimation.spans import independent_columns
from panelglm._kernels import core
from panelglm._rows import ByFit, Rows

WHOLE = 1 - 1e-9  # of the information in a direction
# Absorbed factors that cross the clusters spread a lone cluster's share over the others.
SUSPECT = 0.3
GLANCE = 256  # rows that show whether a column has ties
SAMPLE = 2000  # rows that may show that two halves of the clusters each identify every term
MOST_DUMMIES = 100


def lone_directions(
    model: Model, clusters: str | None, by_row: bool, suspect: ByFit
) -> list[Floats]:
    """In the params. Without `clusters` they are the rows, or else the model's own groups."""
    found: list[Floats] = []
    if np.ndim(model.data.pending):  # stacked fits, which look for them alone
        if suspect is True:
            suspect = _may_need_a_cluster(model.likelihood, clusters)
        return found * model.data.singles_out(suspect)
    for part in model.layout.bases if some(suspect) else ():
        if not model.total("apply", _has_ties, part):
            continue
        if isinstance(model.data, InMemory) and _has_codes(model.likelihood, part):
            shares = _coded_shares(model.likelihood, part, clusters, by_row)
        elif isinstance(model.data, InMemory):
            if model.design.rows > 4 * SAMPLE and _halves_suffice(model, part, clusters, by_row):
                continue
            x = _columns(model.likelihood, part)
            shares = _largest_shares(model.likelihood, x, whitener_of(x @ x.T), clusters, by_row)
        else:
            whitener = whitener_of(model.total("apply", _products, part))
            if clusters is None or is_whole(model.design, clusters):
                arguments = part, whitener, clusters, by_row
                shares = model.total("apply", _shares, *arguments, merge=_joined)
            else:
                shares = _shares_across(model, part, whitener, clusters)
        for rows, sizes, directions in shares:
            own = directions[sizes > WHOLE]
            crossed = part == MAIN and not model.effects.own_intercept
            if crossed and len(own) < len(sizes) and isinstance(model.data, InMemory):
                own = _lost_without(model, rows)
            found += [params for v in own for params in _as_params(model.layout, part, v)]
    return found


def _may_need_a_cluster(likelihood: Likelihood, name: str | None) -> ByFit:
    """By stacked fit: false if two halves of its clusters, or rows, each identify every term.

    It is true too where clusters that cut the levels of an absorbed factor do not in that fit.
    """
    rows, basis = likelihood.rows, likelihood.layout.bases[MAIN]
    design, clusters = rows.design, _clusters(likelihood, name)
    if not design.absorbed or not len(basis.centre):
        return any(_has_ties(likelihood, part) for part in likelihood.layout.bases)
    levels, weights = design.absorbed[0], likelihood.informative_weights()
    codes = np.arange(design.rows) if clusters is None else clusters.codes
    assert rows.starts is not None
    suspect: ByFit = False
    if clusters is not None and (astray := levels.owners(codes)[levels.codes] != codes).any():
        suspect = ~rows.reduce(astray, np.logical_or)
    half, kept = _scrambled(codes) % 2, np.ones(design.rows) if weights is None else weights > 0
    cells, x = 2 * levels.codes + half, basis.standardised(design.main.columns).T * kept[:, None]
    sizes = np.bincount(cells, kept, 2 * levels.count).clip(1)[:, None]
    x -= (core.sum_by_code(x, cells, 2 * levels.count) / sizes)[cells] * kept[:, None]
    for own in (x * half[:, None], x * (1 - half)[:, None]):
        products = np.nan_to_num(core.products_by_run(own, own, rows.starts))
        suspect |= np.linalg.eigvalsh(products)[:, 0] < 1e-6
    return suspect


def _has_ties(likelihood: Likelihood, part: str) -> bool:
    """Columns that are constant outside one cluster have ties, so most designs need no more."""
    if not len(likelihood.layout.bases[part].centre):
        return False
    columns = likelihood.rows.design.part(part).columns
    step = likelihood.rows.design.rows // GLANCE + 1
    glance = np.sort(np.array([column[::step] for column in columns], ndmin=2))
    return bool((glance[:, 1:] == glance[:, :-1]).any())


def _clusters(likelihood: Likelihood, name: str | None) -> Grouping | None:
    """None for the model's own units, which are the clusters where weights copy them."""
    if name is None or copies_of(likelihood, name) is not None:
        return None
    return grouping_named(likelihood.rows.design, name)


def _codes(design: Design, clusters: Grouping | None) -> Ints:
    return (clusters or min(design.groupings, key=lambda own: own.count)).codes


def _halves_suffice(model: Model, part: str, name: str | None, by_row: bool) -> bool:
    """A proof, from a sample of the rows, that no cluster is needed. It spares a pass over all."""
    design, step = model.design, model.design.rows // SAMPLE
    removed = () if model.effects.own_intercept or part != MAIN else design.groupings
    removed = tuple(sorted(removed, key=lambda own: -own.count))
    if removed and removed[0].count > 20 * step:  # whole groups, as only their differences count
        chosen = _scrambled(np.arange(removed[0].count)) % step == 0
        rows = np.flatnonzero(chosen[removed[0].codes])
    else:
        rows = np.arange(SAMPLE) * step + _scrambled(np.arange(SAMPLE)) % step
    weights = model.likelihood.informative_weights() if part == MAIN else model.rows.weights
    rows = rows if weights is None else rows[weights[rows] > 0]
    clusters = _clusters(model.likelihood, name)
    first = _scrambled(rows if by_row else _codes(design, clusters)[rows]) // step % 2 == 0
    return all(_has_full_rank(model, part, removed, rows[half]) for half in (first, ~first))


def _scrambled(numbers: Ints) -> Ints:
    """Treatments often follow the ids' order or parity, which this hash does not."""
    return (numbers.astype(np.int64) * 2654435761 >> 9) % 1_000_003


def _has_full_rank(model: Model, part: str, removed: tuple[Grouping, ...], rows: Ints) -> bool:
    """On these rows, given an intercept for each level of the `removed`, largest first."""
    if not len(rows) or sum(own.count for own in removed[1:]) > MOST_DUMMIES:
        return False
    basis, columns = model.layout.bases[part], model.design.part(part).columns
    x = basis.standardised(in_rows(columns, rows))
    x = np.vstack([np.ones(len(rows)), x]) if basis.intercept else x
    x /= np.linalg.norm(x, axis=1)[:, None] + 1e-300
    if removed:
        dummies = [own.codes[rows] == np.arange(own.count)[:, None] for own in removed[1:]]
        _, codes, sizes = np.unique(removed[0].codes[rows], return_inverse=True, return_counts=True)
        both = np.vstack([x, *dummies])
        both -= np.array([np.bincount(codes, own) / sizes for own in both])[:, codes]
        x, others = both[: len(x)], both[len(x) :]
        others = whitener_of(others @ others.T) @ others
        x = x - x @ others.T @ others
    return bool(np.linalg.eigvalsh(x @ x.T).min() > 1e-6)


def _columns(likelihood: Likelihood, part: str) -> Floats:
    """Columns by rows, as they inform the coefficients."""
    design, basis = likelihood.rows.design, likelihood.layout.bases[part]
    x = basis.standardised(design.part(part).columns)
    x = likelihood.within(x) if part == MAIN else x
    x = np.vstack([np.ones(design.rows), x]) if basis.intercept else x
    weights = likelihood.weights_for(part)
    return x if weights is None else x * np.sqrt(weights)


def _has_codes(likelihood: Likelihood, part: str) -> bool:
    given = likelihood.rows.design.part(part).columns
    return any_coded(given) and any_coded(likelihood.layout.bases[part].columns(given))


def _coded_shares(likelihood: Likelihood, part: str, name: str | None, by_row: bool) -> "Shares":
    """Only the directions that a half of the clusters does not identify are written out."""
    design, basis = likelihood.rows.design, likelihood.layout.bases[part]
    units = np.arange(design.rows) if by_row else _codes(design, _clusters(likelihood, name))
    first, origin, found = _scrambled(units) % 2 == 0, np.zeros(basis.transform.shape[1]), []
    for half in (first, ~first):
        products, squares = least_squares(likelihood, part, origin, half)[2:]
        scales = np.where(squares > 0, squares, 1.0) ** -0.5
        if not independent_columns(products, squares).all():
            sizes, axes = np.linalg.eigh(products * np.outer(scales, scales))
            found += list(axes.T[sizes < 1e-7] * scales)
    if not found:
        return []
    matrix = replace(design.part(part), offset=None)
    x = np.array([matrix.linear(basis.transform @ axis, design.rows) for axis in found])
    x, weights = likelihood.within(x) if part == MAIN else x, likelihood.weights_for(part)
    x = x if weights is None else x * np.sqrt(weights)
    shares = _largest_shares(likelihood, x, whitener_of(x @ x.T), name, by_row)
    return [(rows, sizes, directions @ np.array(found)) for rows, sizes, directions in shares]


def _products(likelihood: Likelihood, part: str) -> Floats:
    if _has_codes(likelihood, part):
        origin = np.zeros(likelihood.layout.bases[part].transform.shape[1])
        return np.asarray(least_squares(likelihood, part, origin)[2])
    x = _columns(likelihood, part)
    return x @ x.T


def whitener_of(products: Floats) -> Floats:
    """A row for each direction that they have; of zeros where only other stacked fits have it."""
    sizes, axes = np.linalg.eigh(products)
    kept = sizes > 1e-13 * sizes.max(axis=-1, initial=0.0, keepdims=True)
    axes /= np.sqrt(np.where(kept, sizes, np.inf))[..., None, :]
    return axes[..., kept.any(axis=tuple(range(kept.ndim - 1)))].swapaxes(-2, -1)


Shares = list[tuple[Ints, Floats, Floats]]  # a cluster's rows, its large shares, their directions


def _shares(
    likelihood: Likelihood, part: str, whitener: Floats, clusters: str | None, by_row: bool
) -> Shares:
    return _largest_shares(likelihood, _columns(likelihood, part), whitener, clusters, by_row)


def _shares_across(model: Model, part: str, whitener: Floats, clusters: str) -> Shares:
    """For clusters whose rows lie in several partitions."""
    arguments = part, whitener, clusters
    leverages = model.total("apply", _cluster_leverages, *arguments, merge=add_by_label)
    large, shares = leverages.index[leverages > WHOLE], []
    for products in (
        model.total("apply", _cluster_products, *arguments, large) if len(large) else ()
    ):
        sizes, axes = np.linalg.eigh(products)
        shares.append((np.empty(0, np.intp), sizes, axes.T @ whitener))
    return shares


def _cluster_leverages(likelihood: Likelihood, part: str, whitener: Floats, name: str) -> pd.Series:
    white = whitener @ _columns(likelihood, part)
    clusters = grouping_named(likelihood.rows.design, name)
    return pd.Series(np.bincount(clusters.codes, (white**2).sum(axis=0)), clusters.labels)


def _cluster_products(
    likelihood: Likelihood, part: str, whitener: Floats, name: str, labels: pd.Index
) -> Floats:
    white = whitener @ _columns(likelihood, part)
    clusters = grouping_named(likelihood.rows.design, name)
    blocks = (white[:, clusters.codes == code] for code in clusters.labels.get_indexer(labels))
    return np.array([block @ block.T for block in blocks])


def _joined(parts: list[Shares]) -> Shares:
    return [own for part in parts for own in part]


def _largest_shares(
    likelihood: Likelihood, x: Floats, whitener: Floats, name: str | None, by_row: bool
) -> Shares:
    rows, white, clusters = likelihood.rows, whitener @ x, _clusters(likelihood, name)
    copied = by_row or (clusters is None and likelihood.group_copies() is not None)
    if rows.copies is not None and copied:
        white /= np.sqrt(rows.copies)  # each copy is a unit of its own
    leverages = np.einsum("ji,ji->i", white, white)
    if by_row:
        members = list(np.flatnonzero(leverages > SUSPECT)[:, None])
    else:
        codes = _codes(rows.design, clusters)
        if not (large := np.bincount(codes, leverages) > SUSPECT).any():
            return []
        chosen = np.flatnonzero(large[codes])
        chosen = chosen[codes[chosen].argsort(kind="stable")]
        members = np.split(chosen, np.flatnonzero(np.diff(codes[chosen])) + 1)
    shares = []
    for own in members:
        block = white[:, own]
        square = block if len(own) < len(block) else block @ block.T
        axes, sizes, _ = np.linalg.svd(square, full_matrices=False)
        sizes = sizes**2 if square is block else sizes
        if (large := sizes > SUSPECT).any():
            shares.append((own, sizes[large], axes[:, large].T @ whitener))
    return shares


def _weightless(dropped: Ints, rows: Rows) -> Rows:
    kept: Mask = np.ones(len(rows.y), bool)
    kept[dropped] = False
    return rows._replace(weights=rows.weights_within(kept))


def _lost_without(model: Model, rows: Ints) -> Floats:
    data = model.data.derived(dict, partial(_weightless, rows))
    rest = model.but(data=data, bases=model.layout.bases).likelihood
    whitener = whitener_of(_products(model.likelihood, MAIN))
    sizes, axes = np.linalg.eigh(whitener @ _products(rest, MAIN) @ whitener.T)
    return axes[:, sizes < 1 - WHOLE].T @ whitener


def _as_params(layout: Layout, part: str, direction: Floats) -> list[Floats]:
    """One for each of the part's predictors. Thresholds stand in for the main intercept."""
    found = []
    for block in (block for block in layout.blocks if block.part == part):
        params, skipped = np.zeros(layout.size), len(direction) - len(block.positions)
        params[block.indices] = direction[skipped:]
        for threshold in layout.blocks if skipped else ():
            if threshold.shift is not None:
                params[threshold.positions.start] -= threshold.shift * direction[0]
        found.append(params)
    return found
