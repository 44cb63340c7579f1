"""Prior distributions, read from text such as "normal(0, 2.5)". Nothing is evaluated."""

import math
import re
from typing import NamedTuple

from panelglm._errors import ModelError, choose
from panelglm._kernels import core

LONGEST = 200  # characters
LARGEST = 1e100  # so that squares stay finite
ARGUMENTS = {
    "normal": ("location", "scale"),
    "student_t": ("df", "location", "scale"),
    "cauchy": ("location", "scale"),
    "exponential": ("rate",),
    "lkj": ("eta",),
    "flat": (),
}
_CALL = re.compile(r"(\w+)\s*(?:\(([^()]*)\))?", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)


class Prior(NamedTuple):
    name: str
    arguments: tuple[float, ...] = ()

    def __str__(self) -> str:
        numbers = ", ".join(repr(value + 0.0).removesuffix(".0") for value in self.arguments)
        return f"{self.name}({numbers})" if numbers else self.name

    @property
    def for_kernel(self) -> tuple[float, ...]:
        """Its shape, degrees of freedom, location and scale."""
        shape = core.PriorShape
        if self.name == "exponential":
            return shape.PRIOR_EXPONENTIAL, 0, 0, 1 / self.arguments[0]
        leading: dict[str, tuple[float, ...]] = {
            "normal": (shape.PRIOR_NORMAL, 0),
            "student_t": (shape.PRIOR_STUDENT,),
            "cauchy": (shape.PRIOR_STUDENT, 1),
            "flat": (shape.PRIOR_FLAT, 0, 0, 1),
        }
        return *leading[self.name], *self.arguments


FLAT = Prior("flat")


def parse_prior(text: object, key: str) -> Prior:
    """The prior that the user gave for `key`."""
    if isinstance(text, str) and len(text) > LONGEST:
        raise ModelError(f"The prior of {key!r} is past the limit of {LONGEST} characters.")
    call = _CALL.fullmatch(text.strip()) if isinstance(text, str) else None
    if call is None:
        raise ModelError(
            f'The prior of {key!r} must be text such as "normal(0, 2.5)" or "flat"; '
            f"not {text!r:.{LONGEST}}."
        )
    name = choose(f"The prior of {key!r}", call[1], ARGUMENTS)
    wanted, inside = ARGUMENTS[name], (call[2] or "").strip()
    given = [part.strip() for part in inside.split(",")] if inside else []
    if len(given) != len(wanted) or not all(map(_NUMBER.fullmatch, given)):
        usage = f"{name}({', '.join(wanted)}), in plain numbers" if wanted else name
        raise ModelError(f"Write the prior of {key!r} as {usage}; not {text!r}.")
    values = tuple(map(float, given))
    for argument, value in zip(wanted, values, strict=True):
        least = -LARGEST if argument == "location" else 1 / LARGEST
        if not least <= value <= LARGEST:
            raise ModelError(
                f"In the prior of {key!r}, {text!r}, the {argument} must lie between "
                f"{least:g} and {LARGEST:g}."
            )
    return Prior(name, values)


def rounded(name: str, location: float, scale: float) -> Prior:
    """A normal, Cauchy or t(3) prior in short numbers, so that what is printed is what is used."""
    places = 1 - math.floor(math.log10(scale))
    arguments = round(float(location), places), round(float(scale), places)
    return Prior(name, (3.0, *arguments) if name == "student_t" else arguments)
