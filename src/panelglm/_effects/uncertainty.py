"""What absorbed effects add to the uncertainty of predictions, as in the model with dummies."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from panelglm._design import Design, Floats, Ints, Mask
from panelglm._effects.absorbed_likelihood import AbsorbedLikelihood
from panelglm._effects.projection import LevelEquations, Projection, effects_in
from panelglm._effects.rank import redundant_unknowns
from panelglm._estimation.covariance import Covariance
from panelglm._estimation.effects import Intercepts
from panelglm._families.continuous import LEAST_SQUARES
from panelglm._families.links import LOG
from panelglm._kernels import EXPECTED, core

MOST_REFINEMENTS = 30
FLATTEST = 1e-10  # of a binary row's weight; the solves cannot resolve less curvature
AT_ONCE = 16  # columns


class AbsorbedIntercepts(Intercepts):
    def __init__(self, likelihood: AbsorbedLikelihood, params: Floats, scale: float) -> None:
        """`scale` is the unit of the likelihood's response."""
        family, eta = likelihood.family, likelihood.predictors(params)
        _, d1, d2 = family.derivatives(likelihood.y, likelihood.weights, eta, EXPECTED)
        # As in a GLM, the weights are those at a dispersion of one.
        unit = np.exp(params[-1]) if family.free_dispersion else 1.0
        self.scores, self.weights = d1[0] * unit * scale, -d2[0] * unit
        if family.link.distribution:
            least = FLATTEST * (1.0 if likelihood.weights is None else likelihood.weights)
            self.weights = np.where(np.abs(self.weights) < least, least, self.weights)
        self.couplings = -d2[len(eta) * (len(eta) - 1) // 2 :][: family.shaped] * unit * scale
        self.fitted, self.projection = likelihood.rows.design, likelihood.projection

    def moves(self) -> Iterator[Floats]:
        yield from (self.weights * column for column in self.fitted.main.columns)
        yield from self.couplings

    def _per_weight(self, values: Floats) -> Floats:
        return values / np.where(self.weights != 0, self.weights, np.inf)

    def spread(self, values: Floats) -> Floats:
        """Values beyond one a row go with each absorbed slope in turn, as if its column were 1."""
        values, *slopes = values.reshape(-1, len(self.weights))
        # The kernels take no negative weights, so any such rows are met by refinement.
        negative, total = self.weights < 0, np.zeros(len(values))
        weights = np.where(negative, -0.01 * self.weights, self.weights)
        if np.any(slopes):
            values = values + weights * self._spread_of_slopes(slopes, weights)
        for _ in range(MOST_REFINEMENTS if negative.any() else 1):
            total += (step := self.projection.spread(values - self.weights * total, weights))
            if np.abs(step).max() <= 1e-7 * np.abs(total).max():
                break
        return total

    def _spread_of_slopes(self, slopes: list[Floats], weights: Floats) -> Floats:
        """First over the groups' own effects, and then over what those leave of the others'."""
        projection, design, sums, each = self.projection, self.fitted, {}, iter(slopes)
        for levels in design.absorbed:
            columns = design.slope_columns(levels.name)
            sums[levels.name] = [
                np.bincount(levels.codes, next(each), levels.count) for _ in columns
            ]
        first, weights = projection.first, projection.in_order(weights)
        at = partial(orthonormal_effects, projection, weights, np.arange(first.levels))
        units = np.eye(len(first.slopes))[:, :, None].repeat(first.levels, 2)
        bases, origin = at(tuple(np.zeros(units.shape[1:])))
        spread = np.zeros(len(weights))
        for total, unit in zip(sums[first.name], units, strict=True):
            for q, end, start in zip(bases, at(tuple(unit))[1], origin, strict=True):
                spread += q * (total * (end - start))[first.codes]
        if projection.factors:
            dummies, equations = _fitted_dummies(projection), _plain_equations(projection, weights)
            right: Any = np.concatenate(
                [own for f in projection.factors for own in (np.zeros(f.levels), *sums[f.name])]
            )
            right -= dummies.T @ (weights * spread)
            others = dummies @ equations.reduced.solved(right[None], np.zeros(1), 1e-20)[0]
            spread += others
            for q in bases:
                spread -= q * np.bincount(first.codes, weights * q * others)[first.codes]
        return projection.restored(spread)

    def variances(self, design: Design, covariance: Covariance, dispersion: float) -> Floats:
        """Summed over the covariance's axes, each of which moves the predictors by one column."""
        count, total = len(design.main.columns) + len(self.couplings), np.zeros(design.rows)
        if not np.isfinite(covariance.matrix).all():
            return total + np.nan
        (sizes, axes), by_shape = covariance.axes(), self._per_weight(self.couplings)
        slopes, shapes = np.split(axes[:, :count], [len(design.main.columns)], 1)
        old, new = (replace(own.main, offset=None) for own in (self.fitted, design))
        for first in range(0, len(sizes), AT_ONCE):
            some = range(first, min(first + AT_ONCE, len(sizes)))
            moves = [old.linear(slopes[j], self.fitted.rows) + shapes[j] @ by_shape for j in some]
            for j, effects in enumerate(self.projection.fit(moves, self.weights), first):
                left = new.linear(slopes[j], design.rows) - effects_in(design, effects)
                total += sizes[j] * left**2
        own = _own_variances(self.projection, self.projection.in_order(self.weights), design)
        return total + own * dispersion


def _own_variances(projection: Projection, weights: Floats, design: Design) -> Floats:
    """d' inverse(D'WD) d for each new row's d.

    With the groups eliminated that is q'q + a' inverse(S) a: q is the row in its group's
    orthonormal effects, and a is its part of the unknowns, less their projection on those.
    """
    from scipy import sparse

    codes = {grouping.name: grouping.codes for grouping in design.absorbed}
    first, groups = projection.first, codes[projection.first.name]
    old, new = orthonormal_effects(projection, weights, groups, design.slope_columns(first.name))
    own = sum(q * q for q in new)
    if not projection.factors:
        return np.asarray(own)
    fitted = _fitted_dummies(projection)
    wanted = sparse_dummies(
        [
            (codes[f.name], f.levels, z)
            for f in projection.factors
            for z in (1.0, *f.from_origins(codes[f.name], design.slope_columns(f.name)))
        ]
    )
    present, places = np.unique(groups, return_inverse=True)
    bases = sparse_dummies([(first.codes, first.levels, q * weights) for q in old])
    chosen = (present + first.levels * np.arange(len(old))[:, None]).ravel()
    shares = sparse.csr_array(bases.T.tocsr()[chosen] @ fitted)
    return own + _quadratic_forms(
        _inverse_columns(projection, weights), wanted, shares, new, places
    )


def orthonormal_effects(
    projection: Projection, weights: Floats, groups: Ints, slopes: tuple[Floats, ...]
) -> tuple[list[Floats], list[Floats]]:
    """The groups' effects under these weights: in the fitted rows, and in new ones."""
    first, old, new = projection.first, list[Floats](), list[Floats]()
    given = [np.ones(len(groups)), *slopes]
    mixed = np.ones((len(groups), 1, 1)) if first.transform is None else first.transform[groups]
    for a, column in enumerate([np.ones(len(weights)), *first.columns]):
        wanted = sum(z * mixed[:, b, a] for b, z in enumerate(given))
        before = np.bincount(first.codes, weights * column * column, first.levels)
        for earlier, theirs in zip(old, new, strict=True):
            share = np.bincount(first.codes, weights * column * earlier, first.levels)
            column, wanted = column - share[first.codes] * earlier, wanted - share[groups] * theirs
        after = np.bincount(first.codes, weights * column * column, first.levels)
        scale = np.where(after > 1e-18 * np.abs(before), after, np.inf) ** -0.5
        old.append(column * scale[first.codes])
        new.append(wanted * scale[groups])
    return old, new


def sparse_dummies(terms: list[tuple[Ints, int, Any]]) -> Any:
    """Rows by unknowns, from each term's codes, levels and values."""
    from scipy import sparse

    rows, firsts = len(terms[0][0]), np.cumsum([0, *(term[1] for term in terms)])
    places = np.column_stack([term[0] + k for term, k in zip(terms, firsts, strict=False)])
    values = np.column_stack([np.broadcast_to(term[2], rows) for term in terms])
    starts = np.arange(0, places.size + 1, len(terms))
    return sparse.csr_array((values.ravel(), places.ravel(), starts), (rows, firsts[-1]))


def equations_under(
    projection: Projection, weights: Floats, pinned: Mask | None = None
) -> LevelEquations:
    """S under these weights, ready to be solved. Some may be negative, if S stays definite."""
    y, kernel, none = np.ascontiguousarray(weights), LEAST_SQUARES.kernel, np.empty(0)
    sizes = y
    if weights.min() < 0:
        # The kernels take no negative weights, but at eta = 0 the curvature of squares under the
        # log link is 2 - y.
        y, kernel, sizes = 2 - np.sign(weights), LEAST_SQUARES.but(link=LOG).kernel, np.abs(weights)
    equations = LevelEquations(projection, core.Source(kernel, y, None, (), none, none, (), ()))
    equations.sweep.evaluate(sizes, None, None, None, None, 0.0, False, False, 0.0, 0.0, True)
    equations.reduced.prepare(True, pinned)
    return equations


def _fitted_dummies(projection: Projection) -> Any:
    """Of the factors but the groups, with their slopes less their origins."""
    return sparse_dummies(
        [
            (f.codes, f.levels, z)
            for f in projection.factors
            for z in (1.0, *f.from_origins(f.codes, f.slopes))
        ]
    )


def _plain_equations(projection: Projection, weights: Floats) -> LevelEquations:
    """S for those dummies, with the redundant unknowns at zero."""
    plain, weights = projection.made_plain(), np.ascontiguousarray(weights)
    return equations_under(plain, weights, redundant_unknowns(plain, weights))


def _inverse_columns(projection: Projection, weights: Floats) -> Callable[[Ints], Floats]:
    equations = _plain_equations(projection, weights)

    def columns(unknowns: Ints) -> Floats:
        units = np.zeros((len(unknowns), equations.size))
        units[np.arange(len(unknowns)), unknowns] = 1.0
        return equations.reduced.solved(units, np.zeros(len(unknowns)), 1e-20)

    return columns


def _quadratic_forms(
    inverse: Callable[[Ints], Floats],
    wanted: Any,
    shares: Any,
    loadings: list[Floats],
    places: Ints,
) -> Floats:
    """a' inverse(S) a, where a is a row of `wanted` less its `loadings` times its group's `shares`.

    The inverse is found a few columns at a time, and only for the unknowns that these rows touch.
    """
    size, count = len(loadings), shares.shape[0] // len(loadings)
    total, between = np.zeros(wanted.shape[0]), np.zeros((size, shares.shape[0]))
    by_unknown, shares_by_unknown = wanted.tocsc(), shares.tocsc()
    touched, offsets = (
        np.union1d(wanted.indices, shares.indices).astype(np.intp),
        count * np.arange(size),
    )
    for start in range(0, len(touched), AT_ONCE):
        chosen = touched[start : start + AT_ONCE]
        columns = np.ascontiguousarray(inverse(chosen).T)
        projected = shares @ columns
        own = by_unknown[:, chosen].tocoo()
        rows, terms = own.row, wanted.indptr[1]
        unknowns, values = (a.reshape(-1, terms)[rows] for a in (wanted.indices, wanted.data))
        products = (values * columns[unknowns, own.col[:, None]]).sum(axis=1)
        for loading, offset in zip(loadings, offsets, strict=True):
            products -= 2 * loading[rows] * projected[places[rows] + offset, own.col]
        np.add.at(total, rows, own.data * products)
        own = shares_by_unknown[:, chosen].tocoo()
        for b, offset in enumerate(offsets):
            np.add.at(between[b], own.row, own.data * projected[own.row % count + offset, own.col])
    for b, theirs in enumerate(loadings):
        for loading, offset in zip(loadings, offsets, strict=True):
            total += loading * theirs * between[b, places + offset]
    return total
