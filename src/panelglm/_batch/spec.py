"""The model that a batch fits, and its designs on each fit's rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from panelglm._batch.ordinary import member_model, unanchored
from panelglm._batch.stack import Piece, Selection, Stack, stack_up
from panelglm._design import Design, Ints
from panelglm._errors import DataError, ModelError, PanelGLMError
from panelglm._families import Family
from panelglm._formula import Recipe
from panelglm._formula.assemble import fitting_design
from panelglm._formula.frame import Constants, Frame
from panelglm._formula.table import open_table
from panelglm._models.layout import make_layout, standard_bases
from panelglm._models.outcome import prepare_outcome
from panelglm._options import Options, check_options
from panelglm._results.state import State, read_design, solve_state

Columns = Mapping[str, Any]


def read_options(given: dict[str, Any]) -> Options:
    for name in given:
        if name not in Options._fields:
            raise ModelError(f"{name}= is not an option of fit(): {', '.join(Options._fields)}.")
    return Options(**given)


def take_columns(columns: Columns, rows: Selection) -> dict[str, Any]:
    return {name: column[rows] for name, column in columns.items()}


def coefficient_names(family: Family, design: Design, options: Options) -> tuple[str, ...]:
    """Without checking the response's range, in which one fit's rows may be at fault."""
    outcome: Any = None
    if family.categorical:
        outcome = prepare_outcome(design, family, options.reference)
        family = family._replace(levels=len(outcome.levels))
    bases = standard_bases(family, design)
    return make_layout(family, design, outcome, bases, options.thresholds).names


@dataclass(frozen=True)
class Spec:
    """It holds no rows, so it is cheap to send to a worker."""

    family: Family
    options: Options
    recipe: Recipe

    @classmethod
    def learn(cls, formula: str, data: Any, family: str, options: Options) -> tuple[Self, Design]:
        chosen, design, recipe = read_design(formula, data, family, options)
        check_options(options, chosen, design)
        return cls.of(chosen, options, recipe), design

    @classmethod
    def of(cls, family: Family, options: Options, recipe: Recipe) -> Self:
        """Without the groups' labels and means, which may be many."""
        numbers = {label: values[:1] for label, values in recipe.constants.numbers.items()}
        kept = Constants(recipe.constants.levels, numbers)
        return cls(family, options, replace(recipe, constants=kept))

    @property
    def row_by_row(self) -> bool:
        """Whether a row's columns are the same whatever other rows go with it."""
        learns = any(len(numbers) for numbers in self.recipe.constants.numbers.values())
        return not learns and self.options.panel is None

    def read(self, data: Any) -> tuple[Design, Recipe]:
        """On the batch's levels. scale(), poly(), within() and lag() see only these rows."""
        constants = Constants(dict(self.recipe.constants.levels))
        design = fitting_design(Frame(self.recipe.plan, open_table(data), constants, True))
        return design, replace(self.recipe, constants=constants)

    def pieces(self, columns: Columns, starts: Ints) -> list[Piece]:
        """The designs of fits whose data lie end to end: made at once if all is well."""
        if self.row_by_row:
            try:
                design = self.read(columns)[0]
            except DataError:
                pass  # the fits at fault are found below
            else:
                kept = (
                    starts
                    if design.used is None
                    else np.flatnonzero(design.used).searchsorted(starts)
                )
                if np.diff(kept).all():
                    return [Stack(design, kept)]
        return stack_up(self._one_by_one(columns, starts))

    def _one_by_one(self, columns: Columns, starts: Ints) -> Iterator[Design | PanelGLMError]:
        for first, last in zip(starts, starts[1:], strict=False):
            try:
                yield self.read(take_columns(columns, slice(first, last)))[0]
            except DataError as error:
                yield error.with_traceback(None)

    def solve(self, design: Design, recipe: Recipe | None = None, data: Any = None) -> State:
        model = member_model(self.family, design, self.options)
        state = solve_state(model, recipe or self.recipe, data)
        estimates = state.estimates
        if estimates.aliased is not None and (lost := unanchored(model)):
            estimates.aliased = estimates.aliased.copy()
            estimates.aliased[lost] = True
        return state

    def fit(self, data: Any) -> State:
        return self.solve(*self.read(data), data)

    def threaded(self, threads: int | None) -> Self:
        return replace(self, options=self.options._replace(threads=threads))
