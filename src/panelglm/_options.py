"""The options of a fit, and which models each applies to."""

import os
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

from panelglm._design import Design
from panelglm._errors import ModelError
from panelglm._families import Family, choose

THRESHOLDS = ("flexible", "equidistant", "symmetric")


class Options(NamedTuple):
    """The keyword arguments of `fit`."""

    link: str | None = None
    weights: str | None = None
    vcov: str | None = None
    cluster: str | Sequence[str] | None = None
    panel: Sequence[str] | None = None
    quadrature: int | str = "auto"
    reml: bool = False
    thresholds: str = "flexible"
    nominal: str | None = None
    reference: object = None
    variance: str | None = None
    bias_correction: bool = False
    threads: int | None = None


def is_count(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool) and int(value) >= 1


def thread_count(threads: int | None) -> int:
    """The argument, else OMP_NUM_THREADS, else the processors that this process may use."""
    if threads is not None:
        return int(threads)
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if limit.isdecimal() and int(limit):
        return int(limit)
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1


def check_options(options: Options, family: Family, design: Design) -> None:
    """Raise for any option or term that the model would otherwise ignore."""
    if options.threads is not None and not is_count(options.threads):
        raise ModelError(f"threads must be a positive whole number, not {options.threads!r}.")
    if options.quadrature != "auto":
        if not is_count(options.quadrature):
            raise ModelError(
                f'quadrature must be "auto" or a number of nodes, not {options.quadrature!r}.'
            )
        _require(bool(design.random), "quadrature", "models with a random term such as (1 | id)")
    for name in ("reml", "bias_correction"):
        if getattr(options, name) not in (True, False):
            raise ModelError(f"{name} must be True or False, not {getattr(options, name)!r}.")
    if options.reml:
        _require(bool(design.random) and family.linear, "reml", "linear models with a random term")
    if options.thresholds != "flexible" or options.nominal is not None:
        choose("thresholds", options.thresholds, THRESHOLDS)
        _require(
            family.kind == "ordinal" and design.strata is None,
            "thresholds" if options.nominal is None else "nominal",
            "ordinal models without strata(), which removes the thresholds",
        )
    if options.reference is not None:
        _require(family.kind == "multinomial", "reference", "multinomial models")
    if design.absorbed and family.kind not in ("glm", "count"):
        instead = "strata() or (1 | id)" if family.categorical else "(1 | id)"
        raise ModelError(
            f'fe() absorbs the intercepts of one predictor, but family="{family.name}" has '
            f"several, and its estimates would be badly biased; use {instead}."
        )
    if family.kind == "multinomial" and design.main.offset is not None:
        raise ModelError("A multinomial model has a predictor a level, so it takes no offset().")
    if options.bias_correction:
        _require(
            family.name == "binomial" and len(design.absorbed) in (1, 2),
            "bias_correction",
            "binomial models with one or two fe() terms",
        )


def _require(applies: bool, option: str, where: str) -> None:
    if not applies:
        raise ModelError(f"{option}= applies only to {where}; leave it out here.")
