"""The covariance of the estimates, and the distribution that tests and intervals refer to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from panelglm._design import Floats, Ints, Mask
from panelglm._errors import PanelGLMWarning, warn
from panelglm._estimation.layout import block_diagonal
from panelglm._kernels import core
from panelglm._rows import ByFit

REFERENCES: dict[str, type["Reference"]] = {}  # by name, for saved fits
LEAST_SHARE = 3e-8  # of its terms' errors, below which a sum's has hardly a digit that is right
LEAST_LINEAR_SHARE = 1e-13  # the same, where the terms are added before they are squared


class Unmultiplied(NamedTuple):
    """A covariance as T inner T', where `inner` is on the solver's well-scaled columns.

    Through it a contrast loses half as many digits as through the product.
    """

    transform: Floats
    inner: Floats


class Covariance(NamedTuple):
    """Of all the parameters. A contrast is a row of weights on the first of them, or on all."""

    # Finite where a variance is `unknown`, and negative where several ways of clusters leave it so:
    # other contrasts then keep theirs.
    matrix: Floats
    df: ByFit  # of Student's t, unless the effects have a `Reference` of their own
    clusters: dict[str, int]
    name: str = ""  # of a sandwich without clusters, or of an adjustment to one with them
    by_default: bool = False  # a sandwich that was not asked for, which forbids no likelihood test
    unknown: Floats | None = None  # parameters by directions: a root of what the sandwich misses
    reference: "Reference | None" = None  # of its own; a saved fit holds it apart
    factored: Unmultiplied | None = None  # where sums over the `matrix` would cancel

    @property
    def is_sandwich(self) -> bool:
        return bool(self.clusters or self.name)

    def describe(self, counted: bool = True) -> str | None:
        """What the standard errors are, unless they come from the model's information."""
        if not self.clusters:
            return self.name or None
        named = (name + f" ({n:,} clusters)" * counted for name, n in self.clusters.items())
        return f"clustered by {' and '.join(named)}" + f", {self.name}" * bool(self.name)

    def plus(self, directions: Floats, added: Floats) -> "Covariance":
        """With a covariance of moves along those columns."""
        if (factored := self.factored) is not None:
            transform = np.hstack([factored.transform, directions])
            factored = Unmultiplied(transform, block_diagonal([factored.inner, added]))
        return self._replace(
            matrix=self.matrix + core.congruent(directions, added), factored=factored
        )

    def variances(self, contrasts: Floats) -> Floats:
        """NaN where rounding has taken one, or clusters leave it negative."""
        variances, rounding = self.forms(contrasts, slice(contrasts.shape[1]))
        return self.not_negative(self.above_rounding(variances, rounding))

    def forms(self, contrasts: Floats, places: Any) -> tuple[Floats, Floats]:
        """Of weights on those parameters: the variances, and the least errors that hold a digit."""
        if self.factored is None:
            matrix, rounding = self.matrix[places][:, places], np.zeros(1)
        else:
            transform, matrix = self.factored.transform[places], self.factored.inner
            rounding = np.abs(contrasts) @ (np.abs(transform) @ _errors(matrix))
            if len(transform) < len(matrix):  # so that the cost is not that of all the parameters
                transform, matrix = _narrowed(transform, matrix)
            contrasts = contrasts @ transform
        rounding = LEAST_LINEAR_SHARE * rounding + LEAST_SHARE * np.abs(contrasts) @ _errors(matrix)
        return np.einsum("ij,ij->i", contrasts @ matrix, contrasts), rounding

    def uncancelled(self, contrasts: Floats, values: Floats) -> tuple[Floats, Floats]:
        """For a joint test: mixtures of the contrasts' `values`, and their covariance."""
        assert self.factored is not None
        transform, inner = self.factored
        triangle, matrix = _narrowed(contrasts @ transform[: contrasts.shape[1]], inner)
        if len(matrix) < len(values) or not triangle.diagonal().all():
            return values, np.full((len(values),) * 2, np.nan)
        return np.asarray(np.linalg.solve(triangle, values), float), matrix

    def lower_root(self, places: Ints) -> Floats:
        """A lower triangular L, with L L' the covariance of those parameters in that order."""
        if self.factored is None:
            return np.asarray(np.linalg.cholesky(self.matrix[np.ix_(places, places)]), float)
        triangle, matrix = _narrowed(self.factored.transform[places], self.factored.inner)
        return np.asarray(triangle @ np.linalg.cholesky(matrix), float)

    def axes(self) -> tuple[Floats, Floats]:
        """Sizes of about one or less, and rows: the matrix is the sum of size * row' row."""
        matrix = self.matrix if self.factored is None else self.factored.inner
        errors = _errors(matrix)
        scale = np.where(errors > 0, errors, 1.0)
        sizes, axes = np.linalg.eigh(matrix / scale / scale[:, None])
        axes = axes.T * errors
        return sizes, axes if self.factored is None else axes @ self.factored.transform.T

    def above_rounding(self, variances: Floats, rounding: Floats) -> Floats:
        """NaN where an error is less than that."""
        if not (lost := np.sqrt(np.abs(variances)) < rounding).any():
            return variances
        if self.unknown is None:  # else the fit has said why some variances are nothing
            warn(
                PanelGLMWarning(
                    "No standard error (NaN) for some of these results: their variance is lost in "
                    "rounding, as with powers of a calendar year. Centre such a column, or use "
                    "poly()."
                )
            )
        return np.where(lost, np.nan, variances)

    def not_negative(self, variances: Floats) -> Floats:
        """A negative one is rounding, unless several ways of clusters were subtracted."""
        if len(self.clusters) < 2 or not (negative := variances < 0).any():
            return np.maximum(variances, 0.0)
        warn(
            PanelGLMWarning(
                "No standard error (NaN) for some of these results: clustering in several ways "
                "gave them a negative variance; with few clusters, cluster by one column."
            )
        )
        return np.where(negative, np.nan, variances)

    def lacks(self, contrasts: Floats, share: float = 1e-10) -> Mask:
        """Which have no variance, as the sandwich misses more than `share` of what it finds."""
        if self.unknown is None:
            return np.zeros(len(contrasts), bool)
        missed = ((contrasts @ self.unknown[: contrasts.shape[1]]) ** 2).sum(axis=1)
        return missed > share * np.abs(self.variances(contrasts))


def _errors(matrix: Floats) -> Floats:
    return np.sqrt(np.abs(matrix.diagonal()))


def _narrowed(transform: Floats, inner: Floats) -> tuple[Floats, Floats]:
    """The same product, from a triangular transform."""
    turn, triangle = np.linalg.qr(transform.T)
    return triangle.T, turn.T @ inner @ turn


class Reference(ABC):
    """The degrees of freedom of t, and of F's denominator; infinite for z and chi-squared.

    Each kind is a dataclass of numbers and arrays, which a saved fit holds. Those of stacked fits
    have a leading axis of fits, and are asked only for `each`.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        REFERENCES[cls.name] = cls

    @abstractmethod
    def each(self, contrasts: Floats) -> Floats:
        """Of each row of weights on the coefficients, taken alone."""

    @abstractmethod
    def joint(self, contrasts: Floats) -> float:
        """Of the test that they are all zero. They are linearly independent."""

    def shrinkage(self, df: float, count: int) -> float:
        """What Wald's statistic for `count` contrasts is multiplied by, on those `joint` df."""
        return 1.0

    def sharpened(self, matrix: Floats) -> Floats:
        """The parameters' covariance, with any part that this had to find more exactly."""
        return matrix

    def discreet(self) -> "Reference":
        """The same degrees of freedom, from numbers that a file may hold."""
        return self


@dataclass(frozen=True, eq=False)
class Uniform(Reference):
    """The same for every contrast."""

    df: ByFit
    test_df: ByFit  # the same, except in fits of format 1, whose Wald tests were chi-squared

    name = "uniform"

    def each(self, contrasts: Floats) -> Floats:
        return np.multiply.outer(self.df, np.ones(len(contrasts)))

    def joint(self, contrasts: Floats) -> float:
        return float(self.test_df)


@dataclass(frozen=True, eq=False)
class ByCoefficient(Reference):
    """A contrast has the least of those of the coefficients in it."""

    df: Floats

    name = "by coefficient"

    def each(self, contrasts: Floats) -> Floats:
        return np.where(contrasts != 0, self.df[..., None, :], np.inf).min(-1, initial=np.inf)

    def joint(self, contrasts: Floats) -> float:
        return float(self.each(contrasts).min(initial=np.inf))
