"""Degrees of freedom in mixed models: Satterthwaite's if they are linear, and else the groups'."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from panelglm._design import MAIN, NOMINAL, Floats, Mask
from panelglm._effects.confounding import stiffened
from panelglm._estimation.covariance import ByCoefficient, Reference
from panelglm._estimation.model import Model
from panelglm._estimation.sandwich import cancels
from panelglm._estimation.solve import Solution
from panelglm._kernels import OBSERVED, core
from panelglm._rows import ByFit, Rows

STEP = 1e-5  # of a variance parameter, relative to its size


@dataclass(frozen=True, eq=False)
class Satterthwaite(Reference):
    """A contrast's estimated variance v is taken as a chi-squared, on 2 v^2 / var(v)."""

    covariance: Floats  # of the coefficients
    slopes: Floats  # its derivative in each variance parameter
    spread: Floats  # those parameters' covariance

    name = "satterthwaite"

    def each(self, contrasts: Floats) -> Floats:
        count = self.covariance.shape[-1]
        contrasts = contrasts[:, :count]
        variances = np.einsum("...mi,mi->...m", contrasts @ self.covariance, contrasts)
        slopes = np.einsum("...mi,mi->...m", contrasts @ self.slopes, contrasts)
        with np.errstate(divide="ignore", invalid="ignore"):
            slopes /= variances[..., None, :]
            df = 2 / np.einsum("...km,...km->...m", self.spread @ slopes, slopes)
        return np.where(df > 0, df, np.inf)

    def joint(self, contrasts: Floats) -> float:
        """The F whose mean is that of the independent contrasts' squared t (Fai and Cornelius)."""
        contrasts = contrasts[:, : len(self.covariance)]
        axes = np.linalg.eigh(core.congruent(contrasts, self.covariance))[1]
        df = self.each(axes.T @ contrasts)
        if not len(df) or df.min() <= 2 or np.isinf(df).all():
            return float(df.min(initial=np.inf))
        return float(2 + 1 / np.mean(1 / (df - 2)))

    def sharpened(self, matrix: Floats) -> Floats:
        matrix, count = matrix.copy(), len(matrix) - len(self.spread)
        matrix[count:, count:] = self.spread
        return matrix


@dataclass(frozen=True, eq=False)
class OnBasis(Satterthwaite):
    """With the matrices of the solver's coefficients, where sums over the user's would cancel."""

    transform: Floats

    name = "satterthwaite on a basis"

    def _asked(self, contrasts: Floats) -> tuple[Satterthwaite, Floats]:
        plain = Satterthwaite(self.covariance, self.slopes, self.spread)
        return plain, contrasts[:, : len(self.transform)] @ self.transform

    def each(self, contrasts: Floats) -> Floats:
        return Satterthwaite.each(*self._asked(contrasts))

    def joint(self, contrasts: Floats) -> float:
        return Satterthwaite.joint(*self._asked(contrasts))


class Curvature(NamedTuple):
    """Of a linear mixed model's criterion, in the solver's params."""

    information: Floats
    precision_slopes: Floats  # of its coefficients' block, in each variance parameter


def residual_vanishes(model: Model, solution: Solution) -> ByFit:
    """Whether the residual variance is on its boundary, where the likelihood is flat in its log.

    That takes as many effects as a group has rows, as in (x || id) on two waves.
    """
    count = model.layout.coefficients
    return (np.abs(solution.information[..., count, count]) < 1e-3) & (
        solution.params[..., count] < -8
    )


def _steps(solution: Solution, count: int) -> Floats:
    """A small share of each variance parameter's size, or near zero of its standard error."""
    sizes, residual_sd = np.abs(solution.params), np.exp(solution.params[..., count, None] / 2)
    widest = sizes[..., count + 1 :].max(-1, keepdims=True)
    errors = (np.abs(solution.information.diagonal(0, -2, -1)) + 1e-100) ** -0.5
    sizes += np.minimum(errors, widest + residual_sd)
    sizes[..., count] = 1.0
    # The gradient's rounding grows with the square of the effects' size beside the residuals'.
    return sizes * np.minimum(STEP + 1e-7 * widest / residual_sd, 1e-3)


def _in_empty_columns(model: Model, params: Floats) -> Mask:
    """Over the params: the cells of L whose whole column is zero."""
    idle = np.zeros(params.shape, bool)
    for own in model.parameters.covariances:
        first, columns = model.layout.fixed + own.first, np.transpose(own.cells)[1]
        cells = np.s_[..., first : first + len(columns)]
        idle[cells] = np.abs(params[cells]) @ (columns == columns[:, None]) == 0
    return idle


def curvature(model: Model, solution: Solution) -> Curvature:
    """By differences in the variance parameters, since the coefficients' own block is exact."""
    criterion, count = model.effects.criterion(model), model.layout.coefficients
    params, steps = solution.params, _steps(solution, count)
    _, gradient, information = model.data.evaluate(criterion, params, OBSERVED)
    slopes, precision = [], information[..., :count, :count]
    for k in range(count, params.shape[-1]):
        moved, step = params.copy(), steps[..., k, None]
        moved[..., k] += steps[..., k]
        _, after, own = model.data.evaluate(criterion, moved, OBSERVED)
        slopes.append((own[..., :count, :count] - precision) / step[..., None])
        information[..., k] = (gradient - after) / step
    information[..., count:, :count] = information[..., :count, count:].swapaxes(-1, -2)
    held = residual_vanishes(model, solution)  # core.invert leaves out what has no information
    information[held, ..., count, :] = information[held, ..., count] = 0.0
    # The criterion is even in a column of L that is zero, which the differences get only roughly.
    idle = _in_empty_columns(model, params)
    information *= idle[..., None] == idle[..., None, :]
    moving = np.stack(slopes, -3) * ~idle[..., count:, None, None]
    information = (information + information.swapaxes(-1, -2)) / 2
    return Curvature(stiffened(model.layout, params, information), moving)


def satterthwaite(model: Model, solution: Solution) -> Satterthwaite:
    (information, slopes), count = curvature(model, solution), model.layout.coefficients
    inverse = core.invert(information[..., :count, :count])
    root = model.layout.transform[..., : model.parameters.count, :count]
    spread = np.ascontiguousarray(core.invert(information)[..., count:, count:])
    if cancels(model, solution):
        return OnBasis(inverse, -inverse @ slopes @ inverse, spread, np.ascontiguousarray(root))
    moves = (root @ inverse)[..., None, :, :]
    return Satterthwaite(
        core.congruent(root, inverse), -moves @ slopes @ moves.swapaxes(-1, -2), spread
    )


def _varying_rows(rows: Rows, k: int, part: str) -> Floats:
    """By column, and by any stacked fit, some of the rows that differ from another of their group.

    Their number is zero only if there is none.
    """
    group, columns = rows.design.random[k].group, rows.design.part(part).columns
    others = group.owners(np.arange(rows.design.rows))[group.codes]

    def count(own: Floats) -> ByFit:
        def differ(some: slice) -> ByFit:
            return (np.abs(own[some] - own[others[some]]) > 1e-12 * np.abs(own[some])) * 1.0

        early = rows.starts is None and differ(slice(1000)).sum()  # most columns vary at once
        return early or rows.reduce(differ(slice(None)))

    return np.array([count(np.asarray(own)) for own in columns])


def by_groups(model: Model, df: ByFit) -> ByCoefficient:
    """A coefficient whose column is constant in each group has the groups less such columns.

    The others keep `df`. Thresholds count as one intercept, and so do a multinomial's.
    """
    parameters, design, aliased = model.parameters, model.design, model.layout.aliased
    fits = np.shape(model.outcome.rows)
    blocks = [block for block in parameters.blocks if block.part in (MAIN, NOMINAL)]
    result = np.multiply.outer(np.broadcast_to(df, fits), np.ones(parameters.count))
    for k in range(len(design.random)):
        constant, spent = np.zeros(result.shape, bool), np.zeros(fits)
        constant[..., [own.positions.start for own in blocks if own.intercept]] = True
        spent += constant.any()
        for part in {block.part for block in blocks if design.part(block.part).columns}:
            own = model.data.over_rows(_varying_rows, k, part).T == 0
            slopes = [list(block.slopes) for block in blocks if block.part == part]
            constant[..., slopes] = own[..., None, :]
            spent += (own if aliased is None else own & ~aliased[slopes[0]]).sum(axis=-1)
        left = np.maximum(model.data.group_count(k) - spent, 1.0)
        result = np.where(constant, np.minimum(result, left[..., None]), result)
    return ByCoefficient(result)
