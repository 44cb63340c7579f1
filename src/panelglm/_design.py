"""What a formula makes of the data: the arrays that every model is built from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

INTERCEPT = "(Intercept)"


@dataclass(frozen=True)
class Matrix:
    """A design matrix, held as columns so that the caller's arrays need no copy.

    The intercept is a flag: it has no entry in `names`, `columns` or `terms`.
    """

    names: tuple[str, ...]
    columns: tuple[Floats, ...]  # contiguous, perhaps read-only views of the caller's data
    intercept: bool
    terms: dict[str, range]  # R's term label to its positions in `columns`
    offset: Floats | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        """The coefficient names, intercept first."""
        return (INTERCEPT, *self.names) if self.intercept else self.names

    def linear(self, coefficients: Floats, rows: int) -> Floats:
        """The predictor, offset included, from coefficients that end with those of the columns."""
        slopes = len(self.columns)
        eta = np.full(rows, coefficients[0] if len(coefficients) > slopes else 0.0)
        for column, slope in zip(self.columns, coefficients[-slopes:], strict=False):
            eta += slope * column
        return eta if self.offset is None else eta + self.offset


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


@dataclass(frozen=True)
class RandomTerm:
    """All the random effects of one grouping factor."""

    group: Grouping
    matrix: Matrix
    blocks: tuple[int, ...]  # sizes of the runs of correlated effects in `matrix.labels`


@dataclass(frozen=True)
class Response:
    name: str
    values: Floats  # numbers, successes of cbind(), or 0-based codes into `levels`
    levels: tuple[str, ...] | None = None  # for factors, text and booleans ("FALSE", "TRUE")
    ordered: bool = False  # numeric, ordered categorical, or levels given in the formula
    failures: Floats | None = None  # the second column of cbind()
    classes: pd.Index | None = None  # `levels` as the caller's own values


class View(NamedTuple):
    """A column that is shared with the caller, and a trace of what it held at the fit."""

    name: str
    values: Floats
    fingerprint: int


@dataclass(frozen=True)
class Design:
    """The rows that a model uses, in the caller's order."""

    rows: int
    response: Response | None  # None only for new data without one
    main: Matrix
    zero: Matrix | None = None
    nominal: Matrix | None = None
    strata: Grouping | None = None
    absorbed: tuple[Grouping, ...] = ()
    random: tuple[RandomTerm, ...] = ()
    weights: Floats | None = None
    clusters: tuple[Grouping, ...] = ()
    used: Mask | None = None  # over the input rows; None when all are used
    index: pd.Index | None = None  # of all the input rows; None for 0, 1, 2, ...
    views: tuple[View, ...] = ()  # for Recipe.check_unchanged
