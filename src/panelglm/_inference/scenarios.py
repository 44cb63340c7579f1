"""The fitted rows' design with one variable changed, for marginal effects."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Design, Floats
from panelglm._errors import DataError, ModelError, choose
from panelglm._families.base import STEP
from panelglm._formula.assemble import new_design
from panelglm._formula.evaluate import evaluate
from panelglm._formula.frame import Frame, Result
from panelglm._formula.signatures import SHIFTS, bind
from panelglm._formula.syntax import Call, Name, Node, column_names, is_call, walk
from panelglm._formula.table import open_table
from panelglm._formula.values import ColumnSet, Factor, Numbers, Value, level_names
from panelglm._results.fitted import Fitted

OWN_VALUES = ("between", *SHIFTS)


class Change(NamedTuple):
    label: str
    before: Design  # one object for all the levels of a factor
    after: Design
    distance: Floats | None  # between the two, for a derivative


class Scenarios:
    """The variables are the columns, and also what does not follow a column's value in its own row:
    lags, group means, and factors made from columns."""

    def __init__(self, fitted: Fitted) -> None:
        data, model = fitted.data, fitted.model("margins()")
        self.design, self.recipe, self.table = model.design, fitted.recipe, open_table(data)
        self.plan, self.groups = fitted.recipe.plan, {}  # type: ignore[var-annotated]
        self.variables: dict[str, Node] = {}
        for predictor in self.plan.fixed_predictors:
            self.variables |= {node.label: node for node in self._variables_of(predictor)}
        self.observed = self.values({})
        rebuilt = self.build(self.observed)
        for old, new in zip(_columns(self.design), _columns(rebuilt), strict=True):
            if not (np.array_equal(old, new) or np.abs(old - new).max() <= 1e-6 * np.ptp(old)):
                raise DataError("The data has been changed since the fit; fit the model again.")

    def _variables_of(self, node: Node) -> Iterator[Node]:
        constants = self.recipe.constants
        if isinstance(node, Name) and node.name not in self.recipe.columns:
            return  # pi, T or F
        if isinstance(node, Name) or node.label in constants.levels or is_call(node, *OWN_VALUES):
            yield node
        else:
            hybrid = isinstance(node, Call) and node.function == "within"
            for child in (bind(node)["x"],) if hybrid else node.children:  # type: ignore[arg-type]
                yield from self._variables_of(child)

    def _frame(self) -> Frame:
        if self.table.rows != (self.design.rows if (u := self.design.used) is None else len(u)):
            raise DataError("The data has been changed since the fit; fit the model again.")
        frame = Frame(self.plan, self.table, self.recipe.constants, False)
        frame.groups = self.groups
        return frame

    def values(self, at: Mapping[str, Any]) -> dict[str, Result]:
        """By label, what is held in the fitted rows while one variable changes."""
        frame, nodes = self._frame(), [n for top in self.plan.predictor_inputs for n in walk(top)]
        columns = {node.name: node for node in nodes if isinstance(node, Name)}
        for group in self.plan.groups:  # but for a predictor, setting a group would do nothing
            for name in set(column_names(*group.variables)) - set(self.recipe.variables):
                columns.pop(name, None)
        settable = columns | self.variables
        held = [settable[choose("A name in at=", name, settable)] for name in at]
        for node, (name, value) in zip(held, at.items(), strict=True):
            single = open_table({name: [value]}).column(name)
            if single.missing is not None:
                raise DataError(f"at= needs a value for {name!r}, not {value!r}.")
            frame.values[node.label] = single.take(np.zeros(frame.rows, np.intp))
        shifts = [node for node in nodes if is_call(node, *SHIFTS)]
        for node in shifts:  # they need the rows that the fit dropped
            evaluate(frame, node)
        if self.design.used is not None:
            frame.keep(self.design.used)
        values = {n.label: evaluate(frame, n) for n in (*held, *shifts, *self.variables.values())}
        for label in self.variables.keys() & self.recipe.constants.levels.keys():
            values[label] = frame.coded(self.variables[label], values[label], label)
        return values

    def build(self, values: Mapping[str, Result]) -> Design:
        frame = self._frame()
        if self.design.used is not None:
            frame.keep(self.design.used)
        frame.values = dict(values)
        new = new_design(frame, False)
        if new.rows != self.design.rows:
            raise DataError("At these values some rows have no prediction; choose others in at=.")
        return dataclasses.replace(new, absorbed=self.design.absorbed)

    def changes(self, at: Mapping[str, Any]) -> Iterator[Change]:
        values = self.values(at)
        self.build(values)  # raises for a value that the terms cannot take
        for label, node in self.variables.items():
            observed = self.observed[label]
            if isinstance(observed, Factor):
                yield from self._by_level(node, observed, values)
            elif isinstance(observed, Value):
                yield from self._by_step(label, observed, values)

    def _by_level(self, node: Node, factor: Factor, values: dict[str, Result]) -> Iterator[Change]:
        if node.label not in self.recipe.constants.levels:
            factor = factor.compact()
        if isinstance(node, Name):  # factors made from this one follow it
            values = {
                label: value
                for label, value in values.items()
                if label not in self.variables
                or is_call(other := self.variables[label], *OWN_VALUES)
                or node.name not in column_names(other)
            }

        def at_level(code: int) -> Design:
            codes = np.full(self.design.rows, code, np.intp)
            return self.build(values | {node.label: dataclasses.replace(factor, codes=codes)})

        first = at_level(0)
        for code, level in enumerate(level_names(factor.levels[1:]), 1):
            yield Change(node.label + level, first, at_level(code), None)

    def _by_step(
        self, label: str, observed: Numbers | ColumnSet, values: dict[str, Result]
    ) -> Iterator[Change]:
        block, seen = _as_block(values[label]), _as_block(observed)
        for k, (x, suffix) in enumerate(zip(block.columns, block.suffixes, strict=True)):
            spread = float(seen.columns[k].std()) or float(np.abs(x).max()) or 1.0
            # A positive variable stays so, for log() and sqrt().
            step = STEP * (np.minimum(x, spread) if x.min() > 0 else spread)
            ends = (x - step, x + step)
            designs = []
            for end in ends:
                columns = [*block.columns[:k], end, *block.columns[k + 1 :]]
                value = ColumnSet(columns, block.suffixes) if suffix else Numbers(end, None, True)
                try:
                    designs.append(self.build(values | {label: value}))
                except DataError as error:
                    raise DataError(
                        f"{label} has no derivative in some rows, which lie on the edge of what a "
                        f"term allows (as 0 does for sqrt); set it with at=. {error}"
                    ) from None
            yield Change(label + suffix, designs[0], designs[1], ends[1] - ends[0])


def _as_block(value: Result) -> ColumnSet:
    if isinstance(value, Numbers):
        return ColumnSet((value.floats,), ("",))
    if not isinstance(value, ColumnSet):
        raise ModelError("at= must give a number to a numeric variable.")
    return value


def _columns(design: Design) -> list[Floats]:
    return [column for matrix in design.parts.values() for column in matrix.columns]
