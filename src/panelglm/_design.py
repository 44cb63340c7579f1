"""What a formula makes of the data: the arrays that every model is built from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from panelglm._dummies import Dummy, any_coded, by_cells, written_out

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

GLANCE = 4096  # rows
INTERCEPT = "(Intercept)"
MAIN, ZERO, NOMINAL, SHAPE = "main", "zero", "nominal", "disp"  # the parts of a design


def copied(original: Any) -> Any:
    """copy.copy, at a cost that a small fit does not notice."""
    other = object.__new__(type(original))
    vars(other).update(vars(original))
    return other


@dataclass(frozen=True)
class Matrix:
    """A design matrix, held as columns so that the caller's arrays need no copy.

    The intercept is a flag: it has no entry in `names`, `columns` or `terms`.
    """

    names: tuple[str, ...]
    # Contiguous, and perhaps read-only views of the caller's data. Those of large factors are each
    # a `Dummy`: an array to NumPy, but codes to a kernel.
    columns: tuple[Floats, ...]
    intercept: bool
    terms: dict[str, range]  # R's term label to its positions in `columns`
    offset: Floats | None = None
    factors: tuple[str, ...] = ()  # the terms that code a factor

    @property
    def labels(self) -> tuple[str, ...]:
        """The coefficient names, intercept first."""
        return (INTERCEPT, *self.names) if self.intercept else self.names

    def linear(self, coefficients: Floats, rows: int) -> Floats:
        """The predictor, offset included, from coefficients that end with those of the columns."""
        slopes = len(self.columns)
        eta = np.full(rows, coefficients[0] if len(coefficients) > slopes else 0.0)
        own = coefficients[-slopes:]
        for column, slope in zip(self.columns, own, strict=False):
            if not isinstance(column, Dummy):
                eta += slope * column
        for (codes, _, values), positions in by_cells(self.columns):
            effects = np.append(own, 0.0)[positions][codes]
            eta += effects if values is None else effects * values
        return eta if self.offset is None else eta + self.offset

    def with_terms(self, labels: Iterable[str]) -> "Matrix":
        """The columns of these terms alone, coded as they were."""
        kept: list[int] = []
        spans = {}
        for label in labels:
            spans[label] = range(len(kept), len(kept) + len(self.terms[label]))
            kept += self.terms[label]
        names, columns = (tuple(self.names[j] for j in kept), tuple(self.columns[j] for j in kept))
        return Matrix(names, columns, self.intercept, spans, self.offset, self.factors)

    def dense(self, rows: int) -> Floats:
        """Columns by rows, with any intercept."""
        return np.array([np.ones(rows)] * self.intercept + list(written_out(self.columns)))


NO_TERMS = Matrix((), (), True, {})
Parts = dict[str, Matrix]


@dataclass(frozen=True)
class Grouping:
    """Rows numbered by group, 0 to `count` - 1, in the order of the sorted labels."""

    name: str
    codes: Ints  # in new data, -1 marks a group that the fit has not seen
    count: int
    make_labels: Callable[[], pd.Index]  # most fits never need them; must pickle

    @cached_property
    def labels(self) -> pd.Index:
        return self.make_labels()

    def owners(self, codes: Ints) -> Ints:
        """Of codes by row, that of one row in each group."""
        owners = np.zeros(self.count, np.intp)
        owners[self.codes] = codes
        return owners

    def lies_within(self, other: "Grouping") -> bool:
        if self.name == other.name:
            return True
        if self.count < other.count:
            return False
        if len(self.codes) > 4 * GLANCE:  # crossed factors nearly always show it in a few rows
            owners, own, others = (
                np.empty(self.count, np.intp),
                self.codes[:GLANCE],
                other.codes[:GLANCE],
            )
            owners[own] = others
            if (owners[own] != others).any():
                return False
        return self.straddling(other) is None

    def straddling(self, other: "Grouping") -> int | None:
        """A group that has rows in two of the other's; None if this is nested in it."""
        astray = self.owners(other.codes)[self.codes] != other.codes
        return int(self.codes[astray.argmax()]) if astray.any() else None


@dataclass(frozen=True)
class RandomTerm:
    """All the random effects of one grouping factor."""

    group: Grouping
    matrix: Matrix
    blocks: tuple[int, ...]  # sizes of the runs of correlated effects in `matrix.labels`

    def intercepts(self) -> list[int]:
        """For each effect, that of its run's intercept; -1 if it is one, or if its run has none.

        An intercept after the first is a column of ones that is in none of the matrix's terms.
        """
        first, found = int(self.matrix.intercept), list[int]()
        slopes = {first + j for span in self.matrix.terms.values() for j in span}
        for size in self.blocks:
            found += [-1] + [-1 if len(found) in slopes else len(found)] * (size - 1)
        return found


@dataclass(frozen=True)
class Correlated:
    """A gee() term."""

    units: Grouping
    structure: str
    waves: Grouping | None  # None where each unit's rows are its waves, in order
    timed: bool  # the waves' labels may say how far apart they are


@dataclass(frozen=True)
class LaggedResponse:
    """Where the response's own past is among the predictors."""

    units: Ints  # by row, that of panel=; -1 where it has none
    times: Ints
    # Under fe(), if the response and the main columns are linear in the lags of one series: by a
    # column's name ("" for the response less its offset) and a lag, each row's slope in it.
    slopes: dict[tuple[str, int], Floats] | None
    lags: tuple[int, ...]  # how far back the terms reach: negative for a lead, and 0 if unknown
    conditioned: bool  # on initial()
    advice: tuple[str, str]  # a formula that is, around the place for the means of `covariates`
    covariates: tuple[str, ...]

    def joined(self, parts: list[Any], join: Callable[[list[Any]], Any]) -> "LaggedResponse":
        """With each array made from those of `parts`."""
        slopes = self.slopes and {k: join([own.slopes[k] for own in parts]) for k in self.slopes}
        units, times = join([own.units for own in parts]), join([own.times for own in parts])
        return replace(self, units=units, times=times, slopes=slopes)


@dataclass(frozen=True)
class Response:
    name: str
    values: Floats  # numbers, successes of cbind(), or 0-based codes into `levels`
    levels: tuple[str, ...] | None = None  # for factors, text and booleans ("FALSE", "TRUE")
    ordered: bool = False  # numeric, ordered categorical, or levels given in the formula
    second: Floats | None = None  # a second column: the failures of cbind()
    classes: pd.Index | None = None  # `levels` as the caller's own values


class Trace(NamedTuple):
    """Of what one of the caller's columns held at the fit."""

    name: str
    checksum: int
    labels: np.ndarray | None = None  # levels, and anything else that has no checksum
    shared: Floats | None = None  # the column itself, where the design views it

    def matches(self, other: "Trace") -> bool:
        return self.checksum == other.checksum and np.array_equal(self.labels, other.labels)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Design:
    """The rows that a model uses, in the caller's order."""

    rows: int
    response: Response | None  # None only for new data without one
    parts: Parts  # the main one first
    strata: Grouping | None = None
    absorbed: tuple[Grouping, ...] = ()
    slopes: tuple[Matrix, ...] = ()  # of each absorbed factor, if any has some
    random: tuple[RandomTerm, ...] = ()
    weights: Floats | None = None
    weight_type: str | None = None  # once `weighed` has decided it
    group_weights: Floats | None = None  # see `Rows`
    weightless: int = 0  # input rows that were dropped for a weight of zero
    clusters: tuple[Grouping, ...] = ()
    used: Mask | None = None  # over the input rows; None when all are used
    index: pd.Index | None = None  # of all the input rows; None for 0, 1, 2, ...
    traces: tuple[Trace, ...] = ()  # of the columns that it was made from
    response_name: str = ""
    panel: Grouping | None = None  # the units of panel=, unless there is a random term
    periods: Grouping | None = None  # and its times
    lagged_response: LaggedResponse | None = None
    correlated: Correlated | None = None

    @property
    def main(self) -> Matrix:
        return self.parts[MAIN]

    def part(self, name: str) -> Matrix:
        """A part without a formula is an intercept."""
        return self.parts.get(name, NO_TERMS)

    @property
    def groupings(self) -> tuple[Grouping, ...]:
        if self.strata is not None:
            return (self.strata,)
        if self.correlated is not None:
            return (self.correlated.units,)
        return tuple([term.group for term in self.random]) if self.random else self.absorbed

    @property
    def absorbed_by_size(self) -> list[Grouping]:
        """The one with most intercepts and slopes first."""
        slopes = self.slope_columns
        return sorted(self.absorbed, key=lambda own: -own.count * (1 + len(slopes(own.name))))

    @property
    def has_codes(self) -> bool:
        """Whether any column is `Unwritten`."""
        for matrix in self.parts.values():  # noqa: SIM110 - a small fit would notice a generator
            if any_coded(matrix.columns):
                return True
        return False

    @property
    def every_grouping(self) -> tuple[Grouping, ...]:
        return (
            *self.groupings,
            *([self.panel] if self.panel else []),
            *self.clusters,
            *([self.periods] if self.periods else []),
        )

    def slope_columns(self, factor: str) -> tuple[Floats, ...]:
        """Those in which each level of an absorbed factor has a slope."""
        for grouping, matrix in zip(self.absorbed, self.slopes, strict=False):
            if grouping.name == factor:
                return matrix.columns
        return ()

    def with_parts(self, parts: Parts) -> "Design":
        other = copied(self)
        vars(other)["parts"] = parts
        return other

    def with_matrices(self, change: Callable[[Matrix], Matrix]) -> "Design":
        """With each part changed, and then each random term's matrix."""
        parts = {name: change(matrix) for name, matrix in self.parts.items()}
        random = tuple(replace(term, matrix=change(term.matrix)) for term in self.random)
        return replace(self, parts=parts, slopes=tuple(map(change, self.slopes)), random=random)

    def with_groupings(self, change: Callable[[Grouping], Grouping]) -> "Design":
        return replace(
            self,
            strata=self.strata and change(self.strata),
            absorbed=tuple(map(change, self.absorbed)),
            random=tuple(replace(term, group=change(term.group)) for term in self.random),
            clusters=tuple(map(change, self.clusters)),
            panel=self.panel and change(self.panel),
            periods=self.periods and change(self.periods),
            correlated=self.correlated
            and replace(self.correlated, units=change(self.correlated.units)),
        )
