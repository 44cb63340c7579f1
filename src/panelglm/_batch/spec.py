"""The model that a batch fits, and its designs on each fit's rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from panelglm._batch.alone import (
    Cells,
    anchored,
    cells_of,
    check_base,
    check_residuals,
    check_varies,
)
from panelglm._batch.stack import Piece, Selection, Stack, stack_up
from panelglm._design import Design, Grouping, Ints
from panelglm._effects import effects_of
from panelglm._errors import DataError, PanelGLMError
from panelglm._families.base import Family
from panelglm._formula import Recipe
from panelglm._formula.assemble import fitting_design
from panelglm._formula.frame import FIT_NUMBER, Constants, Frame
from panelglm._formula.groups import group_labels, number_groups
from panelglm._formula.table import Table, open_table
from panelglm._formula.values import Factor, Numbers, factor_of_numbers, union
from panelglm._options import Options
from panelglm._results.fitted import Fitted
from panelglm._results.pipeline import checked_effects, make_model, read_design, solve

Columns = Mapping[str, Any]


def take_columns(columns: Columns, rows: Selection) -> dict[str, Any]:
    return {name: column[rows] for name, column in columns.items()}


def grouping_of(table: Table, names: Sequence[str]) -> tuple[Grouping, Ints | None]:
    """The combinations of these columns, on the rows that have them all (None: every row)."""
    factors = []
    for name in names:
        value = table.column(name)
        factors.append(factor_of_numbers(value) if isinstance(value, Numbers) else value)
    missing = union(factor.missing for factor in factors)
    rows = None if missing is None else np.flatnonzero(~missing)
    kept = [f if rows is None else f.take(rows) for f in factors]
    codes, keys = number_groups([f.compact() for f in kept if isinstance(f, Factor)])
    labels = partial(group_labels, names[0], keys)
    if len(names) > 1:
        labels = partial(pd.MultiIndex.from_arrays, keys, names=names)
    return Grouping(":".join(names), codes, len(keys[0]), labels), rows


@dataclass(frozen=True)
class Spec:
    """It holds no rows, so it is cheap to send to a worker."""

    family: Family
    options: Options
    recipe: Recipe
    hypotheses: Mapping[str, float] | None = None  # for likelihood-ratio tests; see `ratios`
    keeps: bool = False  # each fit, and not only its row of the table
    screens: bool = False  # a response that is constant or aliased is a failure
    cells: Cells = field(default_factory=dict)  # in the rows of all the fits

    @classmethod
    def learn(cls, formula: str, data: Any, family: str, options: Options) -> tuple[Self, Design]:
        chosen, design, recipe = read_design(formula, data, family, options)
        checked_effects(chosen, design, options)
        return cls.of(chosen, options, recipe).on(design), design

    @classmethod
    def of(cls, family: Family, options: Options, recipe: Recipe) -> Self:
        """Without the groups' labels and means, which may be many."""
        numbers = {label: values[:1] for label, values in recipe.constants.numbers.items()}
        kept = Constants(recipe.constants.levels, numbers)
        return cls(family, options, replace(recipe, constants=kept))

    def on(self, whole: Design) -> Self:
        """For fits that each have some of these rows."""
        return replace(self, cells=cells_of(whole))

    @property
    def learns(self) -> bool:
        """Whether its columns have constants, as scale()'s do, that each fit finds for itself."""
        return any(len(numbers) for numbers in self.recipe.constants.numbers.values())

    @property
    def row_by_row(self) -> bool:
        """Whether a row's columns are the same whatever other rows go with it."""
        return not self.learns and self.options.panel is None

    @property
    def general(self) -> bool:
        """Whether the recipe serves each fit for its predictions."""
        return self.row_by_row and not self.recipe.plan.groups

    def read(self, data: Any) -> tuple[Design, Recipe]:
        """On the batch's levels. scale(), poly(), within() and lag() see only these rows."""
        constants = Constants(dict(self.recipe.constants.levels))
        design = fitting_design(Frame(self.recipe.plan, open_table(data), constants, True))
        return design, replace(self.recipe, constants=constants)

    def pieces(self, columns: Columns, starts: Ints) -> list[Piece]:
        """The designs of fits whose data lie end to end: made at once if all is well."""
        if not (self.learns or self.recipe.plan.initials):
            numbered = dict(columns)
            if self.options.panel is not None:
                numbered[FIT_NUMBER] = np.arange(len(starts) - 1).repeat(np.diff(starts))
            try:
                design = self.read(numbered)[0]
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

    def solve(self, design: Design, recipe: Recipe | None = None, data: Any = None) -> Fitted:
        check_base(self.family, design, self.options)
        model = make_model(self.family, design, self.options)
        if self.screens:
            check_varies(model)
        fitted = solve(model, recipe or self.recipe, data)
        if self.screens:
            check_residuals(model, fitted.estimates)
        return anchored(fitted, design, self.cells)

    def names(self, design: Design) -> tuple[str, ...]:
        """Of the coefficients, without checking the response, in which one fit may be at fault."""
        family = self.family.on_levels(design, self.options)
        return effects_of(family, design).parameters(family, design).names

    def stacked_rows(self, design: Design) -> int:
        """The most rows a fit at which they are solved together; 0 if each is made alone."""
        # Where there may be several optima, only the same path finds the same one.
        alone = self.family.rugged and not self.family.plateaus  # those get second starts
        return 0 if alone else effects_of(self.family, design).stacked_rows(self.family, design)

    def threaded(self, threads: int | None) -> Self:
        return replace(self, options=self.options._replace(threads=threads))
