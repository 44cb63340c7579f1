"""CR2, the covariance for few clusters, with its degrees of freedom (Bell and McCaffrey 2002).

On rows whitened by the model's variance, with H their hat matrix, a cluster's residuals are
multiplied by (I - H_gg)^(-1/2). The sandwich is then unbiased if the model's variance is right.
The inverse is a generalised one, as clusters may have intercepts (Pustejovsky and Tipton 2018).
The clusters of stacked fits are one long list, in which each takes the bread of its own fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from panelglm._design import MAIN, Design, Floats, Grouping, Ints
from panelglm._dummies import any_coded
from panelglm._errors import ModelError
from panelglm._estimation.coded import part_columns
from panelglm._estimation.covariance import Reference
from panelglm._estimation.likelihood import Likelihood
from panelglm._estimation.lone_clusters import whitener_of
from panelglm._estimation.model import Model
from panelglm._estimation.orthonormal import orthonormal_effects
from panelglm._estimation.score_sums import dense
from panelglm._estimation.solve import Solution, some
from panelglm._kernels import core
from panelglm._rows import ByFit, Rows

MOST_CELLS = 2**27  # of an array: 1 GB
MOST_DUMMIES = 1000
CONTRAST_CELLS = 2**21  # of the arrays for contrasts whose degrees of freedom are found together
STACKED_CELLS, STACKED_COLUMNS = 2**24, 100  # past these a stack saves too little for its memory
MOST_PADDING = 4  # a stacked fit's clusters, over the mean number


@dataclass(frozen=True, eq=False)
class BellMcCaffrey(Reference):
    """Under the model, the estimates' covariance is a sum over clusters of products of normals.

    Those of clusters g and h have the covariance (g == h) own[g] - shared[g]' shared[h]. The sum is
    taken as the Wishart of the same mean and total variance, which for one contrast is a
    chi-squared on Satterthwaite's degrees of freedom.
    """

    own: Floats  # clusters by coefficients by coefficients
    shared: Floats  # clusters by columns by coefficients
    # How many, if not all: zeros follow them where another fit of a stack has more.
    clusters: ByFit = field(default=None, kw_only=True)
    # Where sums over the user's coefficients would cancel, the arrays are of the solver's, which
    # this turns into them.
    transform: Floats | None = field(default=None, kw_only=True)

    name = "Bell and McCaffrey"

    @property
    def _clusters(self) -> ByFit:
        return len(self.own) if self.clusters is None else self.clusters

    def _terms(self, contrasts: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """The mean; and by cluster, what it keeps of `own`, what it loses, and `shared`."""
        shared = self.shared @ contrasts.T
        lost = _turned(shared) @ shared
        kept = contrasts @ self.own @ contrasts.T - lost
        return kept.sum(axis=-3), kept, lost, shared

    def _wishart(self, contrasts: Floats) -> float:
        mean, kept, lost, shared = self._terms(contrasts)
        if not (np.isfinite(mean).all() and (mean.diagonal() > 0).all()):
            return float(self._clusters - 1)  # as for a mean that only absorbed intercepts give
        scale = mean.diagonal() ** -0.5
        unit = whitener_of(mean * np.outer(scale, scale)) * scale
        kept, lost, shared = (own @ unit.T for own in (unit @ kept, unit @ lost, shared))
        variance = _spread(kept) - _spread(lost) + _spread_of_pairs(shared)
        return float(len(unit) * (len(unit) + 1) / variance)

    def _diagonals(self, contrasts: Floats, shared: Floats) -> tuple[Floats, Floats, Floats]:
        """Those of the first three `_terms`, with a leading axis of contrasts as `shared` has."""
        lost = np.einsum("...c,...c->...", shared, shared)
        kept = _forms(contrasts, self.own) - lost
        return kept.sum(axis=-1), kept, lost

    def _satterthwaite(self, contrasts: Floats) -> Floats:
        """As `_wishart` gives for each alone, when its matrices are numbers."""
        shared = np.tensordot(contrasts, self.shared, (1, -1))
        mean, kept, lost = self._diagonals(contrasts, shared)
        sound = np.isfinite(mean) & (mean > 0)
        mean = np.where(sound, mean, 1.0)[..., None]
        short = shared if shared.shape[-2] < shared.shape[-1] else _turned(shared)
        pairs = (short @ _turned(short)).reshape(*sound.shape, -1)
        first, second, third = (((own / mean) ** 2).sum(axis=-1) for own in (kept, lost, pairs))
        plain = np.full(sound.shape, self._clusters - 1.0)
        return np.divide(1.0, first - second + third, out=plain, where=sound)

    def each(self, contrasts: Floats) -> Floats:
        contrasts = contrasts if self.transform is None else contrasts @ self.transform
        df = np.empty((len(contrasts), *np.shape(self.clusters)))
        step = max(CONTRAST_CELLS * contrasts.shape[1] // (self.shared.size + 1), 1)
        step = min(step, CONTRAST_CELLS // (contrasts.shape[1] ** 2 + 1) + 1)
        for first in range(0, len(df), step):
            df[first : first + step] = self._satterthwaite(contrasts[first : first + step])
        return df.T

    def joint(self, contrasts: Floats) -> float:
        """Hotelling's. It is NaN where too few clusters bear on so many contrasts."""
        if self.transform is not None:  # any basis of the contrasts gives the same
            contrasts = np.linalg.qr((contrasts @ self.transform).T)[0].T
        df = self._wishart(contrasts) - len(contrasts) + 1
        return df if df > 0 else np.nan

    def shrinkage(self, df: float, count: int) -> float:
        return df / (df + count - 1)

    def discreet(self) -> Reference:
        mean, *blocks = self._terms(np.eye(self.own.shape[-1]))
        kept, lost, shared = (_mixed(own[: int(self._clusters)]) for own in blocks)
        return _Mixed(kept, shared, lost, mean, clusters=self._clusters, transform=self.transform)


@dataclass(frozen=True, eq=False)
class _Mixed(BellMcCaffrey):
    """For a file, as a small cluster's matrices show its rows. Here `own` is less what is `lost`.

    The variance needs only sums of squares over the clusters, which any rotation of them keeps.
    """

    lost: Floats
    mean: Floats

    name = "Bell and McCaffrey, mixed"

    def _terms(self, contrasts: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        mean, kept, lost = (contrasts @ m @ contrasts.T for m in (self.mean, self.own, self.lost))
        return mean, kept, lost, self.shared @ contrasts.T

    def _diagonals(self, contrasts: Floats, shared: Floats) -> tuple[Floats, Floats, Floats]:
        mean, kept, lost = (_forms(contrasts, m) for m in (self.mean, self.own, self.lost))
        return mean, kept, lost

    def discreet(self) -> Reference:
        return self


def _mixed(blocks: Floats) -> Floats:
    """A triangular root of their sums of products, for each few hundred clusters."""
    runs = np.array_split(blocks.reshape(len(blocks), -1), 1 + len(blocks) // 512)
    roots = np.vstack([np.linalg.qr(own, "r") for own in runs])
    return roots.reshape(len(roots), *blocks.shape[1:])


def _turned(matrices: Floats) -> Floats:
    return matrices.swapaxes(-2, -1)


def _forms(contrasts: Floats, matrices: Floats) -> Floats:
    """Contrasts by the matrices' leading axes."""
    return np.tensordot(contrasts[:, :, None] * contrasts[:, None], matrices, ((1, 2), (-2, -1)))


def _spread(blocks: Floats) -> ByFit:
    """What these covariances of two clusters add to the total variance."""
    traces = blocks.trace(0, -2, -1)
    return np.einsum("...gst,...gts->...", blocks, blocks) + (traces**2).sum(axis=-1)


def _spread_of_pairs(shared: Floats) -> ByFit:
    """That of shared[g]' shared[h] over all g and h, summed along whichever axis is shorter."""
    *fits, clusters, columns, count = shared.shape
    if clusters < columns or (columns * count) ** 2 > MOST_CELLS // 8:
        return sum(_spread(_turned(shared[..., [g], :, :]) @ shared) for g in range(clusters))
    flat = shared.reshape(*fits, clusters, columns * count)
    products = (_turned(flat) @ flat).reshape(*fits, columns, count, columns, count)
    crossed = np.einsum("...asbt,...atbs->...", products, products)
    return crossed + (products**2).sum(axis=(-4, -3, -2, -1))


def _factors(model: Model, clusters: Grouping) -> tuple[Grouping | None, list[Grouping], int]:
    """The absorbed factor that needs no dummies, the others, and their dummies in any one fit."""
    # A factor within the clusters adds to no other cluster's H, so it need only be projected out.
    factors = sorted(model.design.absorbed, key=lambda own: -own.count)
    inner = next((own for own in factors if own.lies_within(clusters)), None)
    others = [own for own in factors if own is not inner]
    levels = sum(
        np.max(model.data.level_count(own)) * (1 + len(model.design.slope_columns(own.name)))
        for own in others
    )
    return inner, others, int(levels)


def stacks_cr2(model: Model) -> bool:
    """Whether these are stacked fits whose rows may all be written out at once."""
    design = model.design
    if model.rows.starts is None or design.has_codes or not some(model.data.pending):
        return False
    [clusters] = design.clusters
    width = model.parameters.count + _factors(model, clusters)[2]
    cells = max(design.rows, clusters.count * width) * width
    return width <= STACKED_COLUMNS and cells <= STACKED_CELLS


def cr2(
    model: Model, solution: Solution, clusters: Grouping, of_solver: bool
) -> tuple[Floats, BellMcCaffrey]:
    """The covariance of the coefficients, or of the solver's, and their reference distribution."""
    likelihood, size = model.likelihood, model.layout.coefficients
    (inner, others, levels), height = _factors(model, clusters), model.design.rows
    if any_coded(likelihood.columns):
        height = min(height, clusters.count * (size + levels + 1))
    _check_size(model, clusters, others, levels, height)
    gather = _written_rows if height == model.design.rows else _condensed_rows
    rows, codes = gather(likelihood, solution.params, clusters, inner, others)
    counts = model.data.level_count(clusters)
    if (starts := model.rows.starts) is None:
        products = rows.T @ rows
    else:
        products = core.products_by_run(rows, rows, starts)
        model.data.singles_out(~np.isfinite(products).all(axis=(1, 2)))
        model.data.singles_out(counts > MOST_PADDING * counts.mean())
        pending = model.data.pending  # the others may hold anything
        products[~pending], wanted = 0.0, pending.repeat(np.diff(starts))
        rows, codes = rows[wanted], codes[wanted]
    whitener = whitener_of(products[..., :-1, :-1])
    transform = model.layout.transform[..., : model.parameters.count, :size]
    to_values = whitener[..., :size] if of_solver else whitener[..., :size] @ _turned(transform)
    scores, own, shared = _adjusted(rows, codes, counts, _turned(whitener), to_values)
    back = transform if of_solver else None
    return _turned(scores) @ scores, BellMcCaffrey(own, shared, clusters=counts, transform=back)


def _adjusted(
    rows: Floats, codes: Ints, counts: ByFit, to_basis: Floats, to_values: Floats
) -> tuple[Floats, Floats, Floats]:
    """By cluster, of which each fit has `counts`: its adjusted score, `own` and `shared`."""
    *fits, columns, count = to_values.shape
    owners = np.arange(np.size(counts)).repeat(counts)
    places = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    shape = *fits, places[codes].max(initial=0) + 1
    scores, own, shared = (np.zeros((*shape, *n, count)) for n in ((), [count], [columns]))
    for clusters, blocks in _by_cluster(rows, codes):
        fit = (owners[clusters],) if fits else ()
        basis, residuals = blocks[..., :-1] @ to_basis[fit], blocks[..., -1]
        leverages, axes = core.eigen(basis @ _turned(basis))
        powers = np.where(leverages < 1 - 1e-9, 1 - leverages, np.inf) ** -0.5
        influence = axes @ (powers[..., None] * (_turned(axes) @ basis @ to_values[fit]))
        at = *fit, places[clusters]
        scores[at] = np.einsum("gi,gij->gj", residuals, influence)
        own[at], shared[at] = _turned(influence) @ influence, _turned(basis) @ influence
    return scores, own, shared


def _check_size(
    model: Model, clusters: Grouping, dummied: list[Grouping], levels: int, height: int
) -> None:
    count = model.parameters.count
    if levels > MOST_DUMMIES:
        raise ModelError(
            f'vcov="CR2" allows {MOST_DUMMIES:,} levels of fe() besides one factor that lies '
            f"within the clusters, but {dummied[0].name!r} and any others have {levels:,}; "
            "cluster by that factor, or leave out vcov=."
        )
    if max(height, clusters.count * count) * (count + levels) > MOST_CELLS:
        raise ModelError(
            f'vcov="CR2" would need over 1 GB for {model.design.rows:,} rows in {clusters.count:,} '
            f"clusters and {count + levels:,} columns; leave out vcov=, or absorb a factor by fe()."
        )


def _written_rows(
    likelihood: Likelihood,
    params: Floats,
    clusters: Grouping,
    inner: Grouping | None,
    others: list[Grouping],
) -> tuple[Floats, Ints]:
    """The whitened rows, and the cluster of each."""
    rows, order = likelihood.whitened(params)
    if inner or others:
        roots = likelihood.standardised_rows(params)[1]
        rows = _with_dummies(likelihood.rows, rows, roots, inner, others)
    return rows, clusters.codes if order is None else clusters.codes[order]


def _condensed_rows(
    likelihood: Likelihood,
    params: Floats,
    clusters: Grouping,
    inner: Grouping | None,
    others: list[Grouping],
) -> tuple[Floats, Ints]:
    """For each cluster, as many rows as there are columns, with the products of its own rows."""
    products = likelihood.whitened_products(params, clusters)
    if products is None:
        products = _sparse_products(likelihood, params, clusters, inner, others)
    scales = np.sqrt(np.abs(products.diagonal(0, 1, 2)).sum(axis=0))
    # What `inner` leaves of a dummy may be only rounding.
    scales[:-1], scales[-1] = scales[:-1].clip(1e-6 * scales[:-1].max()), scales[-1] or 1.0
    for own in products:
        sizes, axes = np.linalg.eigh(own / np.outer(scales, scales))
        own[:] = np.sqrt(sizes.clip(0))[:, None] * axes.T * scales
    return products.reshape(-1, len(scales)), np.arange(clusters.count).repeat(len(scales))


def _sparse_products(
    likelihood: Likelihood,
    params: Floats,
    clusters: Grouping,
    inner: Grouping | None,
    others: list[Grouping],
) -> Floats:
    """By cluster, those of the rows that `_with_dummies` gives."""
    from scipy.sparse import csr_array, hstack

    design, (_, roots, residuals) = likelihood.rows.design, likelihood.standardised_rows(params)

    def effects(factor: Grouping) -> list[Any]:
        places, shape = (np.arange(design.rows), factor.codes), (design.rows, factor.count)
        return [csr_array((own, places), shape) for own in _orthonormal(design, factor, roots)]

    x = part_columns(likelihood, MAIN).scores(roots[None], likelihood.y)
    dummies = [own for factor in others for own in effects(factor)]
    whole = csr_array(hstack([x, *dummies, csr_array(residuals[:, None])]))
    products = np.zeros((clusters.count, whole.shape[1], whole.shape[1]))
    parts = [(1.0, whole, clusters.codes)]
    if inner is not None:
        parts += [
            (-1.0, own.T.tocsr() @ whole, inner.owners(clusters.codes)) for own in effects(inner)
        ]
    for sign, rows, codes in parts:
        for cluster, own in enumerate(products):
            block = rows[np.flatnonzero(codes == cluster)]
            block = block.toarray() if 8 * block.nnz > np.prod(block.shape) else block
            own += sign * dense(block.T @ block)
    return products


def _with_dummies(
    given: Rows, rows: Floats, roots: Floats, inner: Grouping | None, others: list[Grouping]
) -> Floats:
    """With the dummies of the `others` before the residual, and all less the `inner` effects."""
    design, dummies = given.design, []
    for own in others:
        firsts = given.firsts(own)  # stacked fits share the columns
        codes = own.codes if firsts is None else own.codes - given.by_row(firsts[:-1])
        ones = codes[:, None] == np.arange(codes.max() + 1)
        dummies += [ones * column[:, None] for column in _orthonormal(design, own, roots)]
    rows = np.hstack([rows[:, :-1], *dummies, rows[:, -1:]])
    if inner is not None:
        for column in _orthonormal(design, inner, roots):
            totals = core.sum_by_code(rows * column[:, None], inner.codes, inner.count)
            rows -= totals[inner.codes] * column[:, None]
    return rows


def _orthonormal(design: Design, factor: Grouping, roots: Floats) -> list[Floats]:
    """A factor's whitened intercept and slopes, within each level; zero where one adds nothing."""
    return [roots * own for own in orthonormal_effects(design, [factor], roots**2, 1e-20)]


def _by_cluster(rows: Floats, codes: Ints) -> Iterator[tuple[Ints, Floats]]:
    """The clusters of each size, and their rows rotated into no more than there are columns."""
    order, sizes = codes.argsort(kind="stable"), np.bincount(codes)
    firsts = sizes.cumsum() - sizes
    for size in np.unique(sizes[sizes > 0]):
        clusters = np.flatnonzero(sizes == size)
        blocks = rows[order[firsts[clusters, None] + np.arange(size)]]
        yield clusters, blocks if size <= rows.shape[1] else np.asarray(np.linalg.qr(blocks, "r"))
