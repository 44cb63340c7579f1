"""The evaluated arguments of a call, read as flags, constants or values to learn from."""

import math

import numpy as np

from .._design import Floats
from .._errors import DataError, FormulaError
from .frame import Frame, Result
from .operators import Operand, constant_list
from .syntax import Call, Literal, Node
from .values import Numbers, Value

Arguments = dict[str, Operand]


def with_defaults(call: Call, given: Arguments, **defaults: Literal) -> Arguments:
    return {name: (call, value) for name, value in defaults.items()} | given


def flag(node: Node, value: Result) -> bool:
    if isinstance(value, Value) or value not in (True, False):
        raise FormulaError(f"{node.label} must be TRUE or FALSE here.")
    return bool(value)


def number_list(node: Node, value: Result) -> Floats:
    listed = constant_list(node, value)
    if not all(isinstance(item, float) and not math.isnan(item) for item in listed):
        raise FormulaError(f"{node.label} must be numbers here, as in c(1, 2).")
    return np.array(listed)


def observed(frame: Frame, node: Node, numbers: Numbers) -> Floats:
    """The values that constants are learnt from."""
    frame.require_finite(node, numbers)
    values = numbers.floats if numbers.missing is None else numbers.floats[~numbers.missing]
    if not frame.add_up(len(values)):
        raise DataError(f"No rows are left to fit: {node.label} is missing in every row.")
    return values


def least(frame: Frame, values: Floats) -> float:
    return frame.table.combine(float(values.min(initial=np.inf)), min)


def extremes(frame: Frame, values: Floats) -> tuple[float, float]:
    return least(frame, values), -least(frame, -values)
