"""Least squares for many responses on one design, which is factored once.

A stand-in response goes through the pipeline. Its aliasing, degrees of freedom and small-sample
factors hold for every other, whose estimates are then one product away.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from panelglm._batch.kept import Kept, detached
from panelglm._batch.records import Records, by_columns, tabulated
from panelglm._batch.spec import Spec
from panelglm._design import Design, Floats, Grouping, Ints, Mask
from panelglm._errors import PanelGLMError, PanelGLMWarning, collecting_warnings, kind_of
from panelglm._estimation.covariance import Unmultiplied
from panelglm._estimation.requests import LEVERAGE_POWERS, needs_all_rows
from panelglm._estimation.score_sums import grouping_named
from panelglm._formula import Recipe
from panelglm._kernels import core
from panelglm._options import FREQUENCY
from panelglm._results.fitted import Fitted
from panelglm._rows import Outcome

MOST_CELLS = 2**26  # of the design, written out
SEED = 0x9E3779B97F4A7C15  # of the stand-in, which a simulated predictor must not equal
# Residuals with a smaller share of the squares, for each row, are written out and projected again.
# The rounding of a sum grows as its length does where the values repeat, as dummies' do.
CANCELLED = 1e-7
DROWNED = 1e-15  # under this share of them, even a residual's own rounding would show


class Influence(NamedTuple):
    """What the responses' sandwiches share, with a column for each row in the clusters' order."""

    axes: Floats
    moves: Floats  # of the lengths along them, for a unit of each row's residual
    order: Ints | None
    starts: Ints | None  # None if each row is a cluster

    @classmethod
    def of(cls, plain: "Factored", clusters: tuple[Grouping, ...]) -> "Influence":
        axes, order, starts = plain.axes.T, None, None
        if clusters:
            order, starts = core.sort_by_group(clusters[0].codes, clusters[0].count)
            axes = axes if order is None else axes.take(order, 1)
        moves = np.array(axes, order="C")
        if power := LEVERAGE_POWERS.get(plain.fitted.options.vcov or ""):
            moves /= (1 - _squares(axes.T)) ** power
        return cls(axes, moves, order, starts)


class Factored(NamedTuple):
    fitted: Fitted  # of the stand-in
    outcome: Outcome
    notices: list[PanelGLMWarning]
    axes: Floats  # rows by the orthonormal columns that span the weighted design
    transform: Floats  # the coefficients, from the lengths along those
    roots: Floats | None  # of the weights
    offset: Floats | None
    influence: Influence | None = None

    def project(self, y: Floats) -> tuple[Floats, ...]:
        """For each row of `y`: its lengths along the axes, residual squares, and any sandwich.

        The squares are NaN for a response that needs more care: incomplete, extreme or constant.
        """
        y = np.require(y, requirements="A")
        own = y if self.offset is None else y - self.offset
        own = own if self.roots is None else own * self.roots
        sums = core.project_responses(own, self.axes.T)
        total, lengths = sums[0], sums[1:].T
        left = total - _squares(lengths)
        if (close := left < CANCELLED * len(self.axes) * total).any():
            again = core.project_responses(own[close] - lengths[close] @ self.axes.T, self.axes.T)
            lengths[close] += again[1:].T
            left[close] = again[0] - _squares(again[1:].T)
        unsound = (left <= np.maximum(DROWNED * total, 1e-150)) | (total > 1e150)
        left[unsound | core.constant_responses(y)] = np.nan
        if self.influence is None:
            return lengths, left
        return lengths, left, core.ResidualProducts(*self.influence).of(own, sums[1:])

    def records(self, blocks: Iterable[Floats], wanted: Mask) -> Records:
        """Of all the blocks' responses. Those that are not `wanted` are left blank."""
        count, (size, rank), first = len(wanted), self.transform.shape, 0
        coef, squares = by_columns(count, size), np.empty(count)
        inner = None if self.influence is None else np.empty((count, rank, rank))
        for y in blocks:
            span, first = slice(first, first + len(y)), first + len(y)
            lengths, squares[span], *robust = self.project(y)
            np.matmul(self.transform, lengths.T, out=coef[span].T)
            if inner is not None:
                inner[span] = robust[0]
        squares[~wanted] = np.nan
        return self._tabulated(coef, squares, inner)

    def _tabulated(self, coef: Floats, squares: Floats, inner: Floats | None) -> Records:
        fitted = self.fitted
        like, family, solved = fitted.estimates, fitted.family, np.isfinite(squares)
        assert like.dispersion is not None
        if inner is None:
            matrix, inner = like.covariance.matrix / like.dispersion, np.eye(self.axes.shape[1])
        else:
            matrix = core.congruent(self.transform, inner)
            usual = np.multiply.outer(squares / len(self.axes), _squares(self.transform))
            solved &= (matrix.diagonal(0, 1, 2) > 1e-12 * usual).any(axis=1)
        values = -0.5 * np.append(squares, like.dispersion * like.df_resid)
        logliks = family.loglik(values, self.outcome, sum)
        factors = like.covariance.factored and Unmultiplied(self.transform, inner)
        estimates = like._replace(
            values=coef,
            covariance=like.covariance._replace(matrix=matrix, factored=factors),
            loglik=like.loglik + logliks[:-1] - logliks[-1],
            dispersion=squares / like.df_resid,
        )
        places = np.flatnonzero(solved)
        table = tabulated(Kept(replace(fitted, estimates=estimates), places, places, True))
        table.warnings = {kind_of(own): (int(k), own) for own in self.notices for k in places[:1]}
        return table


def _squares(rows: Floats) -> Floats:
    return np.einsum("ij,ij->i", rows, rows)


def _orthonormal(x: Floats) -> tuple[Floats, Floats]:
    """Orthonormal columns, and the multiples of x's that give them.

    Cholesky's factor is several times quicker than reflections, and as exact if taken twice.
    """
    mixture = np.eye(x.shape[1])
    for _ in range(2):
        inverse = np.linalg.inv(np.linalg.cholesky(x.T @ x))
        x, mixture = (inverse @ x.T).T, mixture @ inverse.T
    return x, mixture


def _robust(plain: Factored, design: Design, y: Floats) -> Factored | None:
    """By rows or one kind of cluster. The stand-in's sandwich gives the small-sample factor."""
    fitted = plain.fitted
    wanted = fitted.estimates.covariance
    simple = len(wanted.clusters) < 2 and not needs_all_rows(fitted.options.vcov)
    if not simple or wanted.unknown is not None or plain.outcome.weight_type == FREQUENCY:
        return None
    if not plain.axes.size:
        return None
    clusters = tuple(grouping_named(design, name) for name in wanted.clusters)
    robust = plain._replace(influence=(influence := Influence.of(plain, clusters)))
    found = core.congruent(plain.transform, robust.project(y[None])[2][0])
    influence.moves[:] *= np.sqrt(wanted.matrix.trace() / found.trace())
    return robust


def factored(spec: Spec, design: Design, recipe: Recipe) -> Factored | None:
    """None unless the estimates are linear in the response, and the sandwich, if any, is simple."""
    small = design.rows * len(design.main.names) <= MOST_CELLS
    if not (spec.family.linear and small) or design.groupings:
        return None
    assert design.response is not None
    noise, offset = np.random.default_rng(SEED).normal(size=design.rows), design.main.offset
    stand_in = replace(design.response, values=noise if offset is None else noise + offset)
    try:
        with collecting_warnings() as notices:
            fitted = spec.solve(replace(design, response=stand_in), recipe)
    except PanelGLMError:
        return None  # each fit then says why
    (model, solution), estimates = fitted.solved(), fitted.estimates
    if not (estimates.df_resid > 0 and model.effects.maximises):
        return None
    try:
        axes, mixture = _orthonormal(model.likelihood.whitened(solution.params)[0][:, :-1])
    except np.linalg.LinAlgError:
        return None
    transform = model.layout.transform @ mixture
    roots = None if model.rows.weights is None else np.sqrt(model.rows.weights)
    plain = Factored(detached(fitted), model.outcome, notices, axes, transform, roots, offset)
    return _robust(plain, design, stand_in.values) if estimates.covariance.is_sandwich else plain
