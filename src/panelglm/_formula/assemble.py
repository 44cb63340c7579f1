"""A plan and a table to a Design: drop rows, code the variables, make the columns."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from .._design import (
    INTERCEPT,
    NO_TERMS,
    SHAPE,
    Correlated,
    Design,
    Floats,
    Grouping,
    Mask,
    Matrix,
    Parts,
    RandomTerm,
    Response,
)
from .._errors import DataError, NoRowsError, RowError
from .dynamics import lagged_response
from .evaluate import evaluate, find_groups, find_weights
from .frame import Frame, Result
from .groups import make_grouping, match_groups
from .initial import keep_first_values
from .latent_scale import latent_scale
from .matrix import MAX_BYTES, TermCodings, check_codings, code_terms, make_matrix
from .plan import GeeTerm, Group, RandomSide
from .syntax import Node, column_names
from .terms import Side
from .values import ColumnSet, Factor, Numbers, Value, level_names, union
from .weightless import SomeRows, weightless_rows

RESPONSE = "~"  # the key of the response's levels, which no label can clash with


def fitting_design(frame: Frame, subset: Any = None) -> Design:
    """The design of a fit, which learns the frame's constants as it goes."""
    plan = frame.plan
    if not frame.rows:
        raise NoRowsError("The data has no rows; check the filter or file that it came from.")
    if (weightless := weightless_rows(frame.table, plan.options.weights)) is None:
        return _design_of_table(frame, subset)
    if weightless.all():
        raise NoRowsError(
            f"No rows are left to fit: all the weights in {plan.options.weights!r} are 0."
        )
    used, index = ~weightless, frame.table.index
    frame.table = SomeRows(frame.table, used)
    frame.rows = frame.table.rows
    design = _design_of_table(frame, None if subset is None else np.asarray(subset)[used])
    if design.used is not None:
        used[~weightless] = design.used
    return replace(design, used=used, index=index, weightless=int(weightless.sum()))


def _design_of_table(frame: Frame, subset: Any) -> Design:
    plan = frame.plan
    if plan.options.panel:
        frame.panel_index  # noqa: B018 - raises for duplicates, with or without a lag
        for call in plan.initials:
            evaluate(frame, call)
    used = _drop_rows(frame, plan.all_inputs, subset)
    for call in plan.initials:
        keep_first_values(frame, call, *find_groups(frame, plan.panel_units[0]))
    weights = find_weights(frame)
    groupings = [_own_grouping(frame, group) for group in plan.groups]
    if not plan.strata:
        for group in plan.groups:
            frame.constants.groups[group.name] = find_groups(frame, group)[1]
    clusters = tuple([_own_grouping(frame, group) for group in plan.clusters])
    return _design(frame, _response(frame), groupings, used, weights, clusters)


def new_design(frame: Frame, with_groups: bool, response: bool = True) -> Design:
    """The design of new data, from the constants of a fit."""
    plan, table = frame.plan, frame.table
    read = [
        group
        for group in plan.groups
        if with_groups
        and not plan.gee
        and not (plan.random and any(name not in table for name in column_names(*group.variables)))
    ]
    inputs = plan.predictor_inputs + tuple(node for group in read for node in group.variables)
    with_response = response and plan.strata is not None and _has_response(frame)
    used = _drop_rows(frame, inputs + (plan.inputs(plan.response) if with_response else ()), None)
    groupings = []
    for group in plan.groups:
        if plan.strata and read:
            groupings.append(_own_grouping(frame, group))
            continue
        known = (np.empty(0),) if plan.strata else frame.constants.groups[group.name]
        codes = np.full(frame.rows, -1, dtype=np.intp)
        if group in read:
            own, keys = find_groups(frame, group)
            codes = match_groups(keys, known)[own]
        groupings.append(make_grouping(group.name, codes, known))
    return _design(frame, _response(frame) if with_response else None, groupings, used, None, ())


def _has_response(frame: Frame) -> bool:
    if any(name not in frame.table for name in column_names(*frame.plan.response)):
        return False
    missing = union(_gaps(frame, frame.plan.inputs(frame.plan.response)).values())
    return missing is None or not missing.all()


def _gaps(frame: Frame, nodes: Sequence[Node]) -> dict[str, Mask]:
    gaps = {}
    for node in nodes:
        value = evaluate(frame, node)
        if isinstance(value, float):
            value = frame.spread(node, value)
        if isinstance(value, Value) and value.missing is not None:
            gaps[node.label] = value.missing
    return gaps


def _drop_rows(frame: Frame, inputs: Sequence[Node], subset: Any) -> Mask | None:
    gaps = _gaps(frame, inputs)
    dropped = union(gaps.values())
    if subset is not None:
        subset = np.asarray(subset)
        if subset.dtype != bool or subset.shape != (frame.rows,):
            raise DataError(f"subset must be True or False for each of the {frame.rows:,} rows.")
        dropped = union([dropped, ~subset])
    if dropped is None or not dropped.any():
        return None
    if frame.learning and dropped.all():
        counts = sorted(((int(gap.sum()), label) for label, gap in gaps.items()), reverse=True)
        causes = [f"{label} is missing in {count:,}" for count, label in counts[:5]]
        raise NoRowsError(
            f"No rows are left to fit: of {frame.rows:,} rows, "
            f"{', '.join(causes) or 'the subset has none'}; fill the values or drop the term."
        )
    used = ~dropped
    frame.keep(used)
    return used


def _complete(frame: Frame, node: Node) -> Result:
    value = evaluate(frame, node)
    if isinstance(value, Value) and value.missing is not None:
        raise RowError(
            f"{node.label} is missing in {frame.describe(value.missing)} after the group means "
            "are taken; compute it as a column of the data."
        )
    return value


def _own_grouping(frame: Frame, group: Group) -> Grouping:
    return make_grouping(group.name, *find_groups(frame, group))


def _panel_units(frame: Frame, groupings: list[Grouping], used: Mask | None) -> Grouping | None:
    if frame.plan.random or not frame.learning:
        return None
    name, _ = frame.plan.options.panel or ()
    own = next((grouping for grouping in groupings if grouping.name == name), None)
    return own or frame.panel_index.units(name, used)


def _correlated(frame: Frame, term: GeeTerm, units: Grouping) -> Correlated:
    waves = _own_grouping(frame, term.waves) if term.waves and frame.learning else None
    return Correlated(units, term.structure, waves, term.timed)


def _response(frame: Frame) -> Response:
    plan = frame.plan
    node, name = plan.response[0], plan.response_name
    value = _complete(frame, node)
    if len(plan.response) == 2:
        failures = frame.floats(plan.response[1], _complete(frame, plan.response[1]))
        return Response(name, frame.floats(node, value), second=failures)
    if frame.learning:
        if isinstance(value, Factor):
            frame.refuse_disguised(node, value)
        has_levels = plan.options.categorical or not isinstance(value, Numbers | float)
    else:
        has_levels = RESPONSE in frame.constants.levels
    if not has_levels:
        return Response(name, frame.floats(node, value), ordered=True)
    factor = frame.coded(node, value, RESPONSE)
    # Codes made just now give up their memory: fresh pages cost as much as a pass of the fit.
    fresh = isinstance(value, Numbers) and factor.codes.itemsize == 8
    codes = factor.codes.view(np.float64) if fresh else np.empty(len(factor.codes))
    np.copyto(codes, factor.codes)
    return Response(
        name,
        codes,
        tuple(level_names(factor.levels)),
        factor.ordered,
        classes=pd.Index(
            factor.levels.tolist() if factor.levels.dtype == object else factor.levels
        ),
    )


def _offset(frame: Frame, side: Side) -> Floats | None:
    if not side.offsets:
        return None
    nodes = [offset.children[0] for offset in side.offsets]
    with np.errstate(over="ignore"):
        offset = reduce(np.add, [frame.floats(node, _complete(frame, node)) for node in nodes])
    if len(nodes) > 1:
        frame.check_finite("The sum of the offsets", offset)
    return offset


def _random_term(
    frame: Frame, grouping: Grouping, terms: Sequence[RandomSide], sides: Sequence[TermCodings]
) -> RandomTerm:
    """Terms may repeat an intercept or a column, whose later names get a number, as in R."""
    names, columns, spans, factors, blocks = list[str](), [], dict[str, range](), [], []
    for k, (effects, coded) in enumerate(zip(terms, sides, strict=True)):
        own = make_matrix(frame, coded, effects.side.intercept, None)
        for name in own.labels if k else own.names:
            names.append(_unused(name, (INTERCEPT, *names)) if k else name)
        columns += [np.ones(frame.rows)] * (own.intercept and k > 0)
        for label, span in own.terms.items():
            key = _unused(label, spans)
            spans[key] = range(len(columns) + span.start, len(columns) + span.stop)
            factors += [key] * (label in own.factors)
        columns += own.columns
        blocks += [len(own.labels)] if effects.correlated else [1] * len(own.labels)
    intercept = terms[0].side.intercept
    matrix = Matrix(tuple(names), tuple(columns), intercept, spans, None, tuple(factors))
    return RandomTerm(grouping, matrix, tuple(blocks))


def _unused(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}.{k}" for k in range(1, len(taken) + 1))
    return next(own for own in (name, *numbered) if own not in taken)


def _slopes(frame: Frame, group: Group) -> Matrix:
    columns = tuple(frame.floats(node, _complete(frame, node)) for node in group.slopes)
    return Matrix(group.labels[1:], columns, True, {})


def _numeric_parts(frame: Frame) -> Parts | None:
    """The usual case, kept quick: each term is a column of numbers, and none is a random slope."""
    plan, parts = frame.plan, {}
    if not plan.has_single_terms or 8 * frame.rows * len(plan.predictors) > MAX_BYTES // 3:
        return None
    for name, side in plan.parts.items():
        (labels, spans), columns = side.single_columns, []
        for label in labels:
            value = frame.values.get(label)
            if type(value) is not Numbers or not value.finite or label in frame.constants.levels:
                return None
            columns.append(value.floats)
        parts[name] = Matrix(labels, tuple(columns), side.intercept, spans, _offset(frame, side))
    return parts


def _predictors(frame: Frame) -> dict[str, Factor | ColumnSet]:
    return {n.label: frame.predictor(n, _complete(frame, n)) for n in frame.plan.predictors}


def _design(
    frame: Frame,
    response: Response | None,
    groupings: list[Grouping],
    used: Mask | None,
    weights: Floats | None,
    clusters: tuple[Grouping, ...],
) -> Design:
    plan = frame.plan
    parts = _numeric_parts(frame)
    random: list[RandomTerm] = []
    if parts is None:
        predictors = _predictors(frame)
        sides = [code_terms(side, predictors) for side in plan.sides]
        check_codings(frame, sides)
        pending = iter(sides)  # the fixed sides, then those of the random terms
        parts = {
            name: make_matrix(frame, next(pending), side.intercept, _offset(frame, side))
            for name, side in plan.parts.items()
        }
        for grouping, (_, terms) in zip(groupings, plan.random, strict=False):
            random.append(_random_term(frame, grouping, terms, [next(pending) for _ in terms]))
    else:
        random = [RandomTerm(grouping, NO_TERMS, (1,)) for grouping in groupings if plan.random]
    if plan.shape is not None and plan.options.categorical:
        parts[SHAPE] = latent_scale(frame, parts[SHAPE])
    panel = _panel_units(frame, groupings, used) if plan.options.panel else None
    lagged = plan.lagged_responses and frame.learning
    return Design(
        rows=frame.rows,
        response=response,
        parts=parts,
        strata=groupings[0] if plan.strata else None,
        absorbed=tuple(groupings) if plan.absorbed else (),
        slopes=tuple(_slopes(frame, group) for group in plan.absorbed) if plan.slopes else (),
        random=tuple(random),
        weights=weights,
        clusters=clusters,
        panel=panel,
        periods=panel and frame.panel_index.periods(used),
        used=used,
        index=frame.table.index,
        traces=frame.table.traced(shared=used is None),
        response_name=plan.response_name,
        lagged_response=lagged_response(frame, used, _predictors(frame)) if lagged else None,
        correlated=_correlated(frame, plan.gee, groupings[0]) if plan.gee else None,
    )
