"""R's operators on evaluated operands: arithmetic, comparison and three-valued logic."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .._design import Mask
from .._errors import DataError, FormulaError
from .frame import Frame, Result
from .syntax import Literal, Node, chain_node
from .values import Factor, Numbers, Value, logical, mask_or_none, match, objects, union

MAX_RANGE = 100_000
_Function = Callable[..., Any]
Operand = tuple[Node, Result]
_ARITHMETIC: dict[str, _Function] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": operator.pow,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_COMPARISONS: dict[str, _Function] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def unary(frame: Frame, symbol: str, operand: Operand) -> Result:
    if symbol == "!":
        truth, missing = truth_of(frame, operand)
        return logical(~truth, missing)
    return apply_numeric(frame, np.negative if symbol == "-" else np.positive, operand)


def binary(frame: Frame, symbol: str, left: Operand, right: Operand) -> Result:
    if symbol in _ARITHMETIC:
        return apply_numeric(frame, _ARITHMETIC[symbol], left, right)
    if symbol in _COMPARISONS:
        return _compare(frame, symbol, left, right)
    if symbol == ":":
        first, last = whole_number(*left), whole_number(*right)
        if abs(last - first) >= MAX_RANGE:
            raise FormulaError(f"The range {first}:{last} has more than {MAX_RANGE:,} values.")
        step = 1 if last >= first else -1
        return tuple(map(float, range(first, last + step, step)))
    if symbol == "%in%":
        factor = frame.factor(*left)
        # Unlike R, a missing value stays missing rather than counting as FALSE.
        inside = np.append(match(factor.levels, objects(constant_list(*right))) >= 0, False)
        return logical(inside[factor.codes], factor.missing)
    # One side can settle the answer though the other is missing: TRUE for |, FALSE for &.
    decisive = symbol[0] == "|"
    sides = [truth_of(frame, left), truth_of(frame, right)]
    settled = np.zeros(frame.rows, dtype=bool)
    for truth, missing in sides:
        settled |= (truth == decisive) if missing is None else (truth == decisive) & ~missing
    missing = union(missing for _, missing in sides)
    return logical(
        settled == decisive, None if missing is None else mask_or_none(missing & ~settled)
    )


def apply_numeric(frame: Frame, function: _Function, *operands: Operand) -> Result:
    """A numeric function of its operands, missing wherever one of them is."""
    arrays: list[Any] = []
    masks = []
    for node, value in operands:
        if isinstance(value, float | bool) and not math.isnan(value):
            arrays.append(np.float64(value))
        else:
            numbers = frame.numbers(node, value)
            arrays.append(numbers.floats)
            masks.append(numbers.missing)
    result = function(*arrays)
    if masks:
        return Numbers(result, union(masks))
    return Numbers(np.full(frame.rows, result)) if np.isnan(result) else float(result)


def _defined(frame: Frame, operand: Operand) -> Numbers:
    """Numbers about to be tested, where a NaN would otherwise vanish into FALSE."""
    numbers = frame.numbers(*operand)
    if not numbers.finite:
        frame.check_defined(operand[0].label, numbers.floats, numbers.missing)
    return numbers


def truth_of(frame: Frame, operand: Operand) -> tuple[Mask, Mask | None]:
    numbers = _defined(frame, operand)
    return numbers.values != 0, numbers.missing


def _compare(frame: Frame, symbol: str, left: Operand, right: Operand) -> Factor:
    compare = _COMPARISONS[symbol]
    values = [frame.spread(*left), frame.spread(*right)]
    missing = union(value.missing for value in values)
    key = chain_node([left[0], right[0]], [symbol]).label + " ranks"
    categories = [v for v in values if isinstance(v, Factor) and v.kind != "logical"]
    if not categories and key not in frame.constants.levels:
        return logical(
            compare(_defined(frame, left).values, _defined(frame, right).values), missing
        )
    factors = [frame.factor(left[0], values[0]), frame.factor(right[0], values[1])]
    if symbol in ("==", "!="):
        codes = np.append(match(factors[1].levels, factors[0].levels), -1)[factors[1].codes]
        return logical(compare(factors[0].codes, codes), missing)
    if frame.learning:
        ranked = [factor for factor in categories if factor.kind == "factor" and factor.ordered]
        if ranked:
            frame.constants.levels.setdefault(key, ranked[0].levels)
    if key not in frame.constants.levels:
        raise DataError(
            f"{left[0].label} {symbol} {right[0].label} needs numbers or ordered categories; "
            "convert the column, or give the order with ordered(x, levels = c(...))."
        )
    ranks = (
        frame.coded(side[0], f, key).codes for side, f in zip((left, right), factors, strict=True)
    )
    return logical(compare(*ranks), missing)


def whole_number(node: Node, value: Result) -> int:
    if not (isinstance(value, float) and value.is_integer() and abs(value) < 2**53):
        raise FormulaError(f"{node.label} must be a single whole number here.")
    return int(value)


def constant_list(node: Node, value: Result) -> tuple[Literal, ...]:
    if isinstance(value, Value):
        raise FormulaError(f'{node.label} must be constants here, as in c(1, 2) or c("a", "b").')
    return value if isinstance(value, tuple) else (value,)
