"""All that the pipeline may ask of the rows, wherever they are.

Stacked fits give each number a leading axis of fits, and partitions are merged. So checks, starts
and the finish are written once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from panelglm._design import Design, Floats, Grouping, Parts, copied
from panelglm._dummies import any_coded, without_contrasts
from panelglm._estimation.basis import Basis, Scaling, coded_scaling, merge_scalings, standard_basis
from panelglm._estimation.layout import Bases
from panelglm._estimation.recoding import FAR, Recoding, recoded
from panelglm._estimation.solve import MANY_ROWS, Search, Solution, maximise
from panelglm._kernels import core
from panelglm._parameters import Parameters
from panelglm._rows import ByFit, Outcome, Rows

Merge = Callable[[list[Any]], Any]
Select = Callable[[Parts], Parts]
Respond = Callable[[Rows], Rows]


def add_each(parts: list[Any]) -> tuple[Any, ...]:
    """A `Merge` of tuples."""
    return tuple(map(sum, zip(*parts, strict=True)))


class Data(ABC):
    """Functions that are given to it may be sent to workers, so they must pickle."""

    design: Design  # for its names and counts; its arrays may be elsewhere
    outcome: Outcome
    pending: ByFit = True  # the fits that have not been singled out
    # The least tolerances worth reaching in a pilot fit, and then in the first quadrature rules.
    early_tolerances: tuple[float, ...] = (0.0,)

    @abstractmethod
    def over_rows(self, function: Callable[..., Any], *arguments: Any, merge: Merge = sum) -> Any:
        """function(rows, *arguments), merged over the partitions."""

    @abstractmethod
    def bind(self, make: Callable[..., Any], *arguments: Any) -> Any:
        """A handle on make(rows, *arguments), the likelihood of each partition."""

    @abstractmethod
    def total(self, bound: Any, method: str, *arguments: Any, merge: Merge = sum) -> Any:
        """What that method of the bound likelihoods gives, merged."""

    @abstractmethod
    def objective(self, bound: Any, settings: Any) -> core.Objective:
        """The sum of the bound likelihoods."""

    @abstractmethod
    def derived(self, select: Select, respond: Respond | None = None) -> Self:
        """The same rows with other parts of a design, and perhaps other responses and weights."""

    @property
    def large(self) -> bool:
        return self.design.rows >= MANY_ROWS

    def group_count(self, k: int) -> ByFit:
        """The levels of the k-th grouping factor."""
        return self.level_count(self.design.groupings[k])

    def level_count(self, grouping: Grouping) -> ByFit:
        return grouping.count

    def group_effects(self, bound: Any, params: Floats) -> dict[str, Floats]:
        return self.total(bound, "effects", params)

    def joined_by_group(self, parts: list[Floats]) -> Floats:
        """From the partitions' arrays by group, one in the order of all the groups."""
        return np.concatenate(parts)

    def bases(self, parameters: Parameters, recode: bool = True) -> Bases:
        """Without `recode`, each has the user's own columns."""
        choose = self._recoded_basis if recode else partial(self.basis, recoding=None)
        return {part: choose(part, intercept) for part, intercept, _ in parameters.widths}

    def _recoded_basis(self, part: str, intercept: bool) -> Basis:
        matrix = self.design.part(part)
        find = partial(recoded, self.design, part, intercept or matrix.intercept, self.over_rows)
        if any_coded(matrix.columns):
            return self.basis(part, intercept, find())
        plain = self.basis(part, intercept, None)
        # Of written columns, only one of a wide spread can be a dummy times a date.
        wide = FAR * min(plain.scale.tolist(), default=1.0) < 4
        return self.basis(part, intercept, recoding) if wide and (recoding := find()) else plain

    def basis(self, part: str, intercept: bool, recoding: Recoding | None) -> Basis:
        centred = intercept or self.design.part(part).intercept
        scaling = self.over_rows(scaling_of, part, centred, recoding, merge=merge_scalings)
        basis, own = standard_basis(scaling, intercept), slice(not intercept, None)
        if recoding is None:
            return basis
        transform = recoding.back[own, own] @ basis.transform
        return basis._replace(transform=transform, recoding=recoding)

    def singles_out(self, condition: ByFit) -> bool:
        """Whether the fit needs what follows: an error, a warning or a harder search.

        Stacked data answers no, and sets aside the fits concerned, which are then made alone.
        """
        return bool(condition)

    def warns(self, condition: ByFit) -> bool:
        """The same, where the numbers stand and a batch's first warning is enough."""
        return bool(condition)

    def common(self, sizes: ByFit) -> float:
        """One size that serves every fit."""
        return float(sizes)

    def usual(self, choices: ByFit) -> Any:
        """The choice that most fits make. The others are singled out."""
        return choices

    def maximise(
        self, objective: core.Objective, start: Floats, unit: ByFit, reach: float, search: Search
    ) -> Solution:
        return maximise(objective, start, unit, reach, search)

    def evaluate(
        self, objective: core.Objective, params: Floats, order: int
    ) -> tuple[ByFit, Floats, Floats]:
        return objective.evaluate(params, order)


def scaling_of(
    rows: Rows, part: str, centred: bool, basis: Basis | Recoding | None = None
) -> Scaling:
    columns = rows.design.part(part).columns
    columns = without_contrasts(columns) if basis is None else basis.columns(columns)
    return (
        coded_scaling(columns, centred)
        if any_coded(columns)
        else core.standardise(columns, centred)
    )


def derive(rows: Rows, select: Select, respond: Respond | None) -> Rows:
    rows = rows._replace(design=rows.design.with_parts(select(rows.design.parts)))
    return rows if respond is None else respond(rows)


class InMemory(Data):
    def __init__(self, rows: Rows, outcome: Outcome) -> None:
        self.rows, self.design, self.outcome = rows, rows.design, outcome

    def over_rows(self, function: Callable[..., Any], *arguments: Any, merge: Merge = sum) -> Any:
        return function(self.rows, *arguments)

    def bind(self, make: Callable[..., Any], *arguments: Any) -> Any:
        return make(self.rows, *arguments)

    def total(self, bound: Any, method: str, *arguments: Any, merge: Merge = sum) -> Any:
        return getattr(bound, method)(*arguments)

    def objective(self, bound: Any, settings: Any) -> core.Objective:
        return bound.objective(settings)

    def derived(self, select: Select, respond: Respond | None = None) -> Self:
        other = copied(self)
        other.rows = rows = derive(self.rows, select, respond)
        other.design = rows.design
        if respond is not None:
            other.outcome = rows.summarise(self.outcome.target)[0]
        return other
