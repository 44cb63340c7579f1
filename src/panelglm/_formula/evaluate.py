"""The value of an expression such as log(x + 1) or factor(g), row by row."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from .._design import Floats, Ints, Mask
from .._errors import DataError, FormulaError
from .frame import Frame, Result
from .groups import Keys, group_means, match_groups, number_groups
from .matrix import check_levels, check_size
from .plan import Group
from .polynomial import MAX_DEGREE, orthogonal_columns, orthogonal_constants
from .signatures import ELEMENTWISE, FACTORS, HYBRIDS, SHIFTS, SUMMARIES, bind
from .syntax import Call, Chain, Constant, Literal, Node, Unary, chain_node
from .values import (
    Block,
    Factor,
    Numbers,
    Value,
    level_name,
    level_names,
    logical,
    mask_or_none,
    match,
    objects,
    parse_numbers,
    union,
)

_MAX_RANGE = 100_000
_Function = Callable[..., Any]
_Operand = tuple[Node, Result]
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
_NUMPY_NAMES = {"ceiling": "ceil", "asinh": "arcsinh", "pmin": "minimum", "pmax": "maximum"}


def evaluate(frame: Frame, node: Node) -> Result:
    value = frame.recall(node)
    if value is None:
        # Results that are not finite are reported later, by term and row.
        with np.errstate(all="ignore"):
            value = frame.values[node.label] = _compute(frame, node)
    return value


def find_groups(frame: Frame, group: Group) -> tuple[Ints, Keys]:
    """The groups among the rows in hand."""
    if group.name not in frame.groups:
        factors = []
        for node in group.variables:
            value = evaluate(frame, node)
            factor = frame.factor(node, value)
            factors.append(factor.compact() if factor is value else factor)
        frame.groups[group.name] = number_groups(factors)
    return frame.groups[group.name]


def _inner(frame: Frame, node: Node) -> Result:
    """As evaluate(), but an intermediate result is not kept."""
    value = frame.recall(node)
    return _compute(frame, node) if value is None else value


def _operand(frame: Frame, node: Node) -> _Operand:
    return node, _inner(frame, node)


def _compute(frame: Frame, node: Node) -> Result:
    if isinstance(node, Constant):
        return node.value
    if isinstance(node, Call):
        return _FUNCTIONS[node.function](frame, node)
    left = _operand(frame, node.children[0])
    if isinstance(node, Unary):
        if node.operator == "!":
            truth, missing = _truth(frame, left)
            return logical(~truth, missing)
        return _apply(frame, np.negative if node.operator == "-" else np.positive, left)
    if isinstance(node, Chain):
        for symbol, child in zip(node.operators, node.children[1:], strict=True):
            left = node, _binary(frame, symbol, left, _operand(frame, child))
    return left[1]


def _apply(frame: Frame, function: _Function, *operands: _Operand) -> Result:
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


def _binary(frame: Frame, symbol: str, left: _Operand, right: _Operand) -> Result:
    if symbol in _ARITHMETIC:
        return _apply(frame, _ARITHMETIC[symbol], left, right)
    if symbol in _COMPARISONS:
        return _compare(frame, symbol, left, right)
    if symbol == ":":
        first, last = _whole(*left), _whole(*right)
        if abs(last - first) >= _MAX_RANGE:
            raise FormulaError(f"The range {first}:{last} has more than {_MAX_RANGE:,} values.")
        step = 1 if last >= first else -1
        return tuple(map(float, range(first, last + step, step)))
    if symbol == "%in%":
        factor = frame.factor(*left)
        # Unlike R, a missing value stays missing rather than counting as FALSE.
        inside = np.append(match(factor.levels, objects(_listed(*right))) >= 0, False)
        return logical(inside[factor.codes], factor.missing)
    # One side can settle the answer though the other is missing: TRUE for |, FALSE for &.
    decisive = symbol[0] == "|"
    sides = [_truth(frame, left), _truth(frame, right)]
    settled = np.zeros(frame.rows, dtype=bool)
    for truth, missing in sides:
        settled |= (truth == decisive) if missing is None else (truth == decisive) & ~missing
    missing = union(missing for _, missing in sides)
    return logical(
        settled == decisive, None if missing is None else mask_or_none(missing & ~settled)
    )


def _defined(frame: Frame, operand: _Operand) -> Numbers:
    """Numbers about to be tested, where a NaN would otherwise vanish into FALSE."""
    numbers = frame.numbers(*operand)
    if not numbers.finite:
        frame.check_defined(operand[0].label, numbers.floats, numbers.missing)
    return numbers


def _truth(frame: Frame, operand: _Operand) -> tuple[Mask, Mask | None]:
    numbers = _defined(frame, operand)
    return numbers.values != 0, numbers.missing


def _compare(frame: Frame, symbol: str, left: _Operand, right: _Operand) -> Factor:
    compare = _COMPARISONS[symbol]
    values = [frame.spread(*left), frame.spread(*right)]
    missing = union(value.missing for value in values)
    key = chain_node([left[0], right[0]], [symbol]).label + " ranks"
    categories = [v for v in values if isinstance(v, Factor) and v.kind != "logical"]
    if not categories and key not in frame.constants.levels:
        first, second = (
            _defined(frame, (left[0], values[0])),
            _defined(frame, (right[0], values[1])),
        )
        return logical(compare(first.values, second.values), missing)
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


def _whole(node: Node, value: Result) -> int:
    if not (isinstance(value, float) and value.is_integer() and abs(value) < 2**53):
        raise FormulaError(f"{node.label} must be a single whole number here.")
    return int(value)


def _listed(node: Node, value: Result) -> tuple[Literal, ...]:
    if isinstance(value, Value):
        raise FormulaError(f'{node.label} must be constants here, as in c(1, 2) or c("a", "b").')
    return value if isinstance(value, tuple) else (value,)


def _arguments(frame: Frame, call: Call, **defaults: Literal) -> dict[str, _Operand]:
    given = {name: _operand(frame, node) for name, node in bind(call).items()}
    return {name: (call, value) for name, value in defaults.items()} | given


def _flag(node: Node, value: Result) -> bool:
    if isinstance(value, Value) or value not in (True, False):
        raise FormulaError(f"{node.label} must be TRUE or FALSE here.")
    return bool(value)


def _identity(frame: Frame, call: Call) -> Result:
    return _inner(frame, call.children[0])


def _combine(frame: Frame, call: Call) -> Result:
    return tuple(item for child in call.children for item in _listed(*_operand(frame, child)))


def _elementwise(frame: Frame, call: Call) -> Result:
    function = getattr(np, _NUMPY_NAMES.get(call.function, call.function))
    operands = [_operand(frame, child) for child in call.children]
    if function.nin == 1:
        return _apply(frame, function, *operands)
    return _apply(frame, lambda *arrays: reduce(function, arrays), *operands)


def _log(frame: Frame, call: Call) -> Result:
    given = _arguments(frame, call)
    if "base" not in given:
        return _apply(frame, np.log, given["x"])
    return _apply(frame, lambda x, base: np.log(x) / np.log(base), given["x"], given["base"])


def _round(frame: Frame, call: Call) -> Result:
    given = _arguments(frame, call, digits=0.0)
    digits = min(max(_whole(*given["digits"]), -300), 300)
    return _apply(frame, lambda x: np.round(x, digits), given["x"])


def _is_na(frame: Frame, call: Call) -> Result:
    missing = frame.spread(*_operand(frame, call.children[0])).missing
    return logical(np.zeros(frame.rows, dtype=bool) if missing is None else missing)


def _as_numeric(frame: Frame, call: Call) -> Result:
    node, value = _operand(frame, call.children[0])
    key = call.label + " ranks"
    kind = value.kind if isinstance(value, Factor) else None
    if key in frame.constants.levels or (kind == "factor" and frame.learning):
        factor = frame.coded(node, value, key, drop_unused=False)
        value = Numbers(factor.codes + 1, factor.missing, True)
    elif isinstance(value, Factor) and kind in ("text", "factor"):
        value = Numbers(np.append(parse_numbers(value.levels), np.nan)[value.codes], value.missing)
    return _apply(frame, np.trunc if call.function == "as.integer" else np.positive, (node, value))


def _ifelse(frame: Frame, call: Call) -> Result:
    given = _arguments(frame, call)
    test, unknown = _truth(frame, given["test"])
    yes, no = frame.spread(*given["yes"]), frame.spread(*given["no"])
    gaps = [False if value.missing is None else value.missing for value in (yes, no)]
    missing = union([unknown, mask_or_none(np.where(test, gaps[0], gaps[1]))])
    kinds = {value.kind if isinstance(value, Factor) else None for value in (yes, no)}
    if kinds <= {"logical", None}:
        chosen = np.where(test, frame.numbers(call, yes).floats, frame.numbers(call, no).floats)
        return Numbers(chosen, missing) if None in kinds else logical(chosen > 0, missing)
    factors = frame.factor(call, yes), frame.factor(call, no)
    levels = objects(sorted({name for factor in factors for name in level_names(factor.levels)}))
    first, second = (f.recode(match(f.levels, levels), levels).codes for f in factors)
    codes = np.where(test, first, second)
    if missing is not None:
        codes[missing] = -1
    return Factor(codes, levels, "text", False, missing)


def _factor(frame: Frame, call: Call) -> Result:
    given = _arguments(frame, call, ordered=call.function.endswith("ordered"))
    factor = frame.factor(*given["x"])
    ordered = _flag(*given["ordered"]) or factor.ordered or "levels" in given
    if "levels" in given:
        listed = _listed(*given["levels"])
        if len(set(map(level_name, listed))) < len(listed):
            raise FormulaError(f"{call.label} lists a level twice; remove one.")
        positions = match(factor.levels, objects(listed))
        levels = objects(listed)
        levels[positions[positions >= 0]] = factor.levels[positions >= 0]  # the caller's own
        factor = factor.recode(positions, levels)
    elif "labels" in given:
        factor = frame.coded(given["x"][0], factor, call.label + " ranks")
    if "labels" in given:
        labels = objects([level_name(label) for label in _listed(*given["labels"])])
        if len(labels) != len(factor.levels):
            raise FormulaError(
                f"{call.label} has {len(labels)} labels for {len(factor.levels)} levels."
            )
        distinct = objects(list(dict.fromkeys(labels)))
        factor = factor.recode(match(labels, distinct), distinct)
    return replace(factor, kind="factor", ordered=ordered)


def _relevel(frame: Frame, call: Call) -> Result:
    given = _arguments(frame, call)
    factor, reference = frame.factor(*given["x"]), given["ref"][1]
    if not isinstance(reference, str | float | bool):
        raise FormulaError(f'{call.label} needs a single level, as in ref = "b".')
    key = call.label + " ranks"
    if isinstance(reference, float):  # a position, as in R
        factor = frame.coded(given["x"][0], factor, key, drop_unused=False)
        first = _whole(*given["ref"]) - 1
    else:
        first = int(match(objects([reference]), factor.levels)[0])
    if not 0 <= first < len(factor.levels):
        if not frame.learning:  # new data is coded by the fitted levels in any case
            return factor
        raise DataError(
            f"{call.label} has no such level; give one of these in quotes, or its position: "
            f"{', '.join(level_names(factor.levels[:20]))}."
        )
    order = np.r_[first, :first, first + 1 : len(factor.levels)]
    moved = factor.recode(np.argsort(order), factor.levels[order])
    return replace(moved, kind="factor", ordered=False)


def _observed(frame: Frame, node: Node, numbers: Numbers) -> Floats:
    """The values that constants are learnt from."""
    frame.require_finite(node, numbers)
    values = numbers.floats if numbers.missing is None else numbers.floats[~numbers.missing]
    if not len(values):
        raise DataError(f"No rows are left to fit: {node.label} is missing in every row.")
    return values


def _spread_about(values: Floats, centre: float) -> float:
    return float(np.sqrt(np.square(values - centre).sum() / max(len(values) - 1, 1)))


def _summary(frame: Frame, call: Call) -> Result:
    node = bind(call)["x"]

    def compute() -> Any:
        values = _observed(frame, node, frame.numbers(*_operand(frame, node)))
        if call.function == "sd":
            return _spread_about(values, values.mean())
        return getattr(np, call.function)(values)

    return float(frame.learn(call.label, 1, compute)[0])


def _scale(frame: Frame, call: Call) -> Result:
    given = _arguments(frame, call, center=True, scale=True)
    numbers = frame.numbers(*given["x"])
    centre, scale = given["center"][1], given["scale"][1]
    if not (isinstance(centre, bool | float) and isinstance(scale, bool | float)):
        raise FormulaError(f"In {call.label}, center and scale are TRUE, FALSE or a number.")

    def compute() -> tuple[float, float]:
        values = _observed(frame, given["x"][0], numbers)
        if centre is True and scale is True and values.min() == values.max():
            raise DataError(f"{call.label} is undefined: the column never varies; remove it.")
        shift = float(values.mean() if centre is True else centre)
        if isinstance(scale, bool):
            return shift, _spread_about(values, shift) if scale else 1.0
        return shift, scale

    shift, divisor = frame.learn(call.label, 2, compute)
    return Numbers((numbers.floats - shift) / divisor, numbers.missing)


def _poly(frame: Frame, call: Call) -> Result:
    given = _arguments(frame, call, degree=1.0, raw=False)
    numbers, degree = frame.numbers(*given["x"]), _whole(*given["degree"])
    if not 1 <= degree <= MAX_DEGREE:
        raise FormulaError(f"The degree of {call.label} must be from 1 to {MAX_DEGREE}.")
    check_size(frame.rows, degree, call.label)
    if _flag(*given["raw"]):
        columns = [numbers.floats**power for power in range(1, degree + 1)]
    else:
        constants = frame.learn(
            call.label,
            2 * degree + 2,
            lambda: orthogonal_constants(
                call.label, _observed(frame, given["x"][0], numbers), degree
            ),
        )
        columns = orthogonal_columns(numbers.floats, constants)
    if degree == 1:
        return Numbers(columns[0], numbers.missing)
    return Block(columns, [str(power + 1) for power in range(degree)], numbers.missing)


def _shift(frame: Frame, call: Call) -> Result:
    given = _arguments(frame, call, k=1.0)
    steps = _whole(*given["k"])
    source = frame.panel_index.earlier(-steps if call.function == "lead" else steps)
    shifted = frame.spread(*given["x"]).take(source)
    shifted.missing = union([shifted.missing, mask_or_none(source < 0)])
    if isinstance(shifted, Factor):
        shifted.codes[source < 0] = -1
        if shifted.kind == "text" and frame.learning:
            frame.refuse_disguised(given["x"][0], shifted)
    if call.function == "diff":
        return _apply(frame, np.subtract, given["x"], (call, shifted))
    return shifted


def _hybrid(frame: Frame, call: Call) -> Result:
    node, group = bind(call)["x"], frame.plan.hybrid_group(call)
    block = frame.predictor(node, evaluate(frame, node))
    if isinstance(block, Factor):
        check_levels(node.label, block, dropping_first=True)
        check_size(frame.rows, len(block.levels), call.label)
        dummies = [(block.codes == code).astype(np.float64) for code in range(1, len(block.levels))]
        block = Block(dummies, level_names(block.levels[1:]))
    codes, keys = find_groups(frame, group)
    weights = find_weights(frame)
    means = np.array([group_means(x, codes, len(keys[0]), weights) for x in block.columns])
    known = frame.constants.groups.setdefault(group.name, keys) if frame.learning else None
    known = known or frame.constants.groups[group.name]
    key = f"mean({node.label}, {group.name})"
    fitted = frame.learn(key, len(means) * len(known[0]), lambda: means)
    if known is not keys:
        positions = match_groups(keys, known)
        means[:, positions >= 0] = fitted.reshape(len(means), -1)[:, positions[positions >= 0]]
    columns = [mean[codes] for mean in means]
    if call.function == "within":
        columns = [
            np.subtract(x, mean, out=mean) for x, mean in zip(block.columns, columns, strict=True)
        ]
    if len(columns) == 1 and not block.suffixes[0]:
        return Numbers(columns[0])
    return Block(columns, block.suffixes)


def find_weights(frame: Frame) -> Floats | None:
    """The prior weights. New data need not have them, and a missing one there counts as 1."""
    node = frame.plan.weights
    if node is None or not (frame.learning or str(frame.plan.options.weights) in frame.table):
        return None
    numbers = frame.numbers(node, evaluate(frame, node))
    weights = frame.floats(node, numbers)
    if numbers.missing is not None:
        weights = np.where(numbers.missing, 1.0, weights)
    if len(weights) and weights.min() < 0:
        raise DataError(
            f"weights must not be negative, but {node.label} is in "
            f"{frame.describe(weights < 0)}; correct or drop those rows."
        )
    return weights


_FUNCTIONS: dict[str, Callable[[Frame, Call], Result]] = {
    **dict.fromkeys((*ELEMENTWISE, "pmin", "pmax"), _elementwise),
    **dict.fromkeys(("as.numeric", "as.integer"), _as_numeric),
    **dict.fromkeys(SUMMARIES, _summary),
    **dict.fromkeys(FACTORS, _factor),
    **dict.fromkeys(SHIFTS, _shift),
    **dict.fromkeys(HYBRIDS, _hybrid),
    "I": _identity,
    "c": _combine,
    "log": _log,
    "round": _round,
    "is.na": _is_na,
    "ifelse": _ifelse,
    "relevel": _relevel,
    "scale": _scale,
    "poly": _poly,
}
