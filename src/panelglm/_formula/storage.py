"""A recipe as plain JSON types, and back. The formula is kept as text and parsed again."""

import math
from typing import Any

import numpy as np

from .._errors import PanelGLMError
from .frame import Constants
from .plan import Plan, PlanOptions, make_plan
from .values import Array, level_name, objects

Variables = dict[str, tuple[Any, ...] | None]


def dump(
    formula: str, options: PlanOptions, constants: Constants, variables: Variables
) -> dict[str, Any]:
    return {
        "formula": formula,
        "options": {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in options._asdict().items()
        },
        "levels": {key: dump_labels(levels.tolist()) for key, levels in constants.levels.items()},
        "numbers": {key: numbers.tolist() for key, numbers in constants.numbers.items()},
        "groups": {
            name: [dump_labels(key.tolist()) for key in keys]
            for name, keys in constants.groups.items()
        },
        "variables": {name: levels and dump_labels(levels) for name, levels in variables.items()},
    }


def load(stored: Any) -> tuple[str, PlanOptions, Constants, Variables]:
    try:
        formula, options = _expect(stored["formula"], str), _options(stored["options"])
        constants = Constants(
            {key: _levels(levels) for key, levels in stored["levels"].items()},
            {key: _numbers(numbers) for key, numbers in stored["numbers"].items()},
            {name: _keys(keys) for name, keys in stored["groups"].items()},
        )
        variables = {
            name: None if levels is None else tuple(_levels(levels).tolist())
            for name, levels in stored["variables"].items()
        }
        _check_groups(make_plan(formula, options), constants)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise PanelGLMError(
            f"The saved formula is damaged ({problem}); save the fit again."
        ) from None
    return formula, options, constants, variables


def _is_plain(level: Any) -> bool:
    return type(level) in (str, int, bool) or (type(level) is float and math.isfinite(level))


def dump_labels(levels: Any) -> list[Any]:
    """Dates and other objects are stored by name, which is how new data then matches them."""
    native = (
        level.item() if isinstance(level, np.number | np.bool_) else level for level in levels
    )
    return [level if _is_plain(level) else str(level_name(level)) for level in native]


def _expect(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(f"found {type(value).__name__} in place of {types[0].__name__}")
    return value


def _options(stored: Any) -> PlanOptions:
    def names(value: Any) -> tuple[str, ...]:
        return tuple(_expect(name, str) for name in _expect(value, list))

    options = PlanOptions(
        _expect(stored["two_part"], bool),
        _expect(stored["categorical"], bool),
        _expect(stored["force_intercept"], bool),
        _expect(stored["nominal"], str, type(None)),
        _expect(stored["weights"], str, type(None)),
        names(stored["clusters"]),
        None if stored["panel"] is None else names(stored["panel"]),
        _expect(stored.get("dispformula"), str, type(None)),
    )
    if options.panel is not None and len(options.panel) != 2:
        raise ValueError("panel does not have two names")
    return options


def load_labels(stored: Any) -> Array:
    if not _expect(stored, list) or not all(map(_is_plain, stored)):
        raise ValueError("levels are not a list of text or numbers")
    if set(map(type, stored)) in ({int}, {float}) and max(map(abs, stored)) < 2**63:
        return np.array(stored)
    return objects(stored)


def _levels(stored: Any) -> Array:
    levels = load_labels(stored)
    if len(set(stored)) < len(stored):
        raise ValueError("a level is repeated")
    return levels


def _keys(stored: Any) -> tuple[Array, ...]:
    keys = tuple(map(load_labels, _expect(stored, list)))
    if not keys or len(set(zip(*stored, strict=True))) < len(keys[0]):
        raise ValueError("groups are absent or repeated")
    return keys


def _numbers(stored: Any) -> Array:
    numbers = np.array([float(_expect(number, float, int)) for number in _expect(stored, list)])
    if not np.isfinite(numbers).all():
        raise ValueError("a constant is not finite")
    return numbers


def _check_groups(plan: Plan, constants: Constants) -> None:
    for group in plan.hybrid_groups + (() if plan.strata else plan.groups):
        if len(constants.groups[group.name]) != len(group.variables):
            raise ValueError(f"the labels of {group.name} have the wrong shape")
