"""One model on each group of rows, or on each of several responses."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from panelglm._batch.columns import MatrixColumns, is_matrix, open_matrix
from panelglm._batch.run import Slab, check_fits, cut, run
from panelglm._batch.spec import Columns, Spec, grouping_of, take_columns
from panelglm._batch.stack import Piece, Selection
from panelglm._design import Design, Grouping, Ints
from panelglm._errors import DataError, ModelError
from panelglm._formula import parse
from panelglm._formula.lazy import collected_for, named_columns
from panelglm._formula.snapshots import Excerpt, snapshot
from panelglm._formula.syntax import Name, column_names
from panelglm._formula.table import Table, open_table
from panelglm._kernels import core
from panelglm._many.fits import Fits
from panelglm._many.origins import Member, Origin, response_name
from panelglm._many.responses import NamedColumns, SharedDesign, column_of, fit_responses
from panelglm._options import Options, read_options

GLANCE = 256  # rows that show whether a formula has any factor
OWN_UNIT = "panel unit within by"


def fit_many(
    formula: str,
    data: Any,
    family: str = "gaussian",
    *,
    by: str | Sequence[str] | None = None,
    responses: Any = None,
    executor: Any = None,
    **options: Any,
) -> Fits:
    """Fit one model many times. A fit that fails records why, and stops no other.

    Parameters
    ----------
    by : str or list of str, optional
        One fit for each level of this column, or each combination of these. Factor levels and the
        success level come from the whole data, and a contrast whose baseline is absent is NaN.
    responses : list of str, frame or matrix, optional
        One fit for each of these columns, in place of the formula's left side, which is empty or
        a plain name. A matrix is dense or sparse, with a row for each row of `data`, and its fits
        are numbered from zero. The predictors' levels come from the whole data here too. A
        response that is constant, or that the terms fit exactly, is a failure.
    executor : dask.distributed.Client or concurrent.futures.Executor, optional
        By default the work is shared among threads. The results are the same either way.
    **options
        Those of `pg.fit`.

    Examples
    --------
    >>> import panelglm as pg
    >>> fits = pg.fit_many("union ~ wage", pg.dataset("males"), "binomial", by="year")
    >>> fits.coef["wage"].round(2).tolist()[:2]
    [0.99, 0.99]
    """
    if (by is None) == (responses is None):
        raise ModelError("Give either by=, for a fit to each group, or responses=; not both.")
    settings, named = read_options(options), responses if by is None else by
    listed = pd.api.types.is_list_like(named) and len(getattr(named, "shape", ())) < 2
    besides: Any = named if listed else [named]
    table = open_table(snapshot(collected_for(data, formula, settings, besides)))
    if by is not None:
        return _by_group(formula, table, family, settings, _names("by", by, table), executor)
    return _by_response(formula, table, family, settings, responses, executor)


def _names(option: str, given: Any, table: Table) -> list[str]:
    names = list(given) if pd.api.types.is_list_like(given) else [given]
    if not (names and all(isinstance(n, str) for n in names) and len(set(names)) == len(names)):
        raise ModelError(f"{option} must be a column name or a list of different ones.")
    check_fits(len(names))
    for name in names:
        if name not in table:
            raise table.unknown(name)
    return names


def _columns(table: Table, formula: str, options: Options, besides: Sequence[str]) -> Columns:
    """Those that the model may read. A dot does not stand for the columns `besides`."""
    parsed, names = parse(formula), named_columns(formula, options, table.__contains__)
    if parsed.has_dot:
        excluded = set(besides)
        names = [name for name in table.names() if name not in excluded] + names
    if any(name not in table for name in names):  # the error may then suggest a near name
        names += [] if parsed.has_dot else table.names()
    return {name: table.array(name) for name in names if name in table}


def _learn_levels(
    formula: str, columns: Columns, family: str, options: Options, members: "Members"
) -> tuple[Spec, Design]:
    """From the whole data, less any group whose own rows make no design."""

    def learn(rows: Selection) -> tuple[Spec, Design]:
        data, panel = take_columns(columns, rows), options.panel
        if isinstance(panel, list | tuple) and len(panel) == 2 and panel[0] in data:
            units = pd.factorize(data[panel[0]])[0]  # a unit may be in several groups
            own = units * len(members.starts) + members.owners()[rows]
            name = panel[0] if parse(formula).has_dot else OWN_UNIT  # a dot would take a new one
            data[name], panel = np.where(units < 0, np.nan, own), (name, panel[1])
        spec, design = Spec.learn(formula, data, family, options._replace(panel=panel))
        plan_options = spec.recipe.options._replace(panel=tuple(options.panel or ()) or None)
        recipe = replace(spec.recipe, options=plan_options)
        return replace(spec, options=options, recipe=recipe), design

    try:
        spec, design = learn(members.rows(0, 1, GLANCE))
        if not spec.recipe.constants.levels:
            return spec, design
    except DataError:
        pass  # other rows may do
    try:
        return learn(members.rows(0, len(members.starts) - 1))
    except DataError:
        sound = []
        for k in range(len(members.starts) - 1):
            try:
                learn(members.rows(k, k + 1))
            except DataError:
                continue
            sound.append(np.r_[members.rows(k, k + 1)])
        if not sound:
            raise
    return learn(np.concatenate(sound))


class Members:
    """Which rows each group has."""

    def __init__(self, grouping: Grouping, kept: Ints | None, rows: int) -> None:
        self.order, self.starts = core.sort_by_group(grouping.codes, grouping.count)
        self.codes, self.kept, self.size = grouping.codes, kept, rows
        if kept is not None:
            self.order = kept if self.order is None else kept[self.order]

    def rows(self, first: int, last: int, most: int | None = None) -> Selection:
        start, end = self.starts[first], self.starts[last]
        span = slice(start, end if most is None else min(end, start + most))
        return span if self.order is None else self.order[span]

    def owners(self) -> Ints:
        owners = np.zeros(self.size, np.intp)
        owners[slice(None) if self.kept is None else self.kept] = self.codes
        return owners


def _slab_of_rows(spec: Spec, columns: Columns, rows: Selection, starts: Ints) -> list[Piece]:
    return spec.pieces(take_columns(columns, rows), starts)


def _group(spec: Spec, whole: Excerpt, members: Members, k: int) -> Member:
    data = whole.only(members.rows(k, k + 1))
    return Member(spec, *spec.read(data), data)


def _by_group(
    formula: str, table: Table, family: str, options: Options, by: list[str], executor: Any
) -> Fits:
    grouping, kept = grouping_of(table, by)
    if not grouping.count:
        raise DataError(f"No row has a value of {grouping.name!r}, so there is nothing to fit.")
    if check_fits(grouping.count) == len(grouping.codes):
        raise DataError(
            f"Each row has its own value of {grouping.name!r}, so every fit would have one row; "
            "give by= a column that names groups of rows."
        )
    members, columns = Members(grouping, kept, table.rows), _columns(table, formula, options, by)
    spec, design = _learn_levels(formula, columns, family, options, members)
    columns = {name: columns[name] for name in spec.recipe.columns}
    slabs = []
    for fits in cut(spec, design, np.diff(members.starts), members.starts[-1] // 4 + 1):
        own, rows = columns, members.rows(fits.start, fits.stop)
        if executor is not None:  # a worker gets only the rows that it needs
            own, rows = take_columns(columns, rows), slice(None)
        starts = members.starts[fits.start : fits.stop + 1] - members.starts[fits.start]
        slabs.append(Slab(len(fits), partial(_slab_of_rows, spec, own, rows, starts)))
    result = run(replace(spec, keeps=True), slabs, spec.names(design), executor)
    read = partial(_group, spec, Excerpt(table, columns), members)
    origin = Origin(spec.recipe, read, np.diff(members.starts), tuple(by)).watching(spec, columns)
    return Fits(grouping.labels, result, origin)._pass_on_warnings()


def _response(
    shared: SharedDesign, data: Excerpt, source: MatrixColumns, name: Callable[[int], str], k: int
) -> Member:
    own = data.opened()
    own.columns = {**data.columns, name(k): column_of(source, k)}
    return shared.member(name(k), own)


def _name_of_response(names: list[str], known: dict[int, str], k: int) -> str:
    """One that the terms read goes by their name for it, so that its lag is recognised."""
    return known.get(k) or (names[k] if names else response_name(k))


def _one_block(source: Table) -> np.ndarray | None:
    """The matrix of floats that a frame views. Taking a column costs more than its linear fit."""
    frame = getattr(source, "frame", None)
    if not isinstance(frame, pd.DataFrame) or frame.shape[1] < 2:
        return None
    first, last = (frame.iloc[:, k].to_numpy() for k in (0, -1))
    if first.dtype.kind != "f" or first.base is None or first.base is not last.base:
        return None
    return frame.to_numpy() if set(frame.dtypes) == {first.dtype} else None


def _responses(given: Any, table: Table) -> tuple[list[str], MatrixColumns]:
    """Their names, which those of a bare matrix lack."""
    if is_matrix(given):
        if not check_fits(given.shape[1]):
            raise DataError("responses has no columns, so there is nothing to fit.")
        return [], open_matrix(given, "responses", table.rows)
    source = table
    if len(getattr(given, "shape", ())) == 2:
        source = open_table(snapshot(given))
        indexes = [own.index for own in (source, table) if own.index is not None]
        if source.rows != table.rows or not all(own.equals(indexes[0]) for own in indexes):
            raise DataError(
                f"responses has {source.rows:,} rows and the data has {table.rows:,}. It needs the "
                "same rows, under the same index; align the two frames."
            )
        given = source.distinct_names()
        if (matrix := _one_block(source)) is not None and check_fits(len(given)):
            return given, open_matrix(matrix, "responses", table.rows)
    names = _names("responses", given, source)
    return names, NamedColumns([source.array(name) for name in names], table.rows)


def _by_response(
    formula: str, table: Table, family: str, options: Options, responses: Any, executor: Any
) -> Fits:
    parsed, (names, source) = parse(formula), _responses(responses, table)
    if not isinstance(parsed.left, Name | None):
        raise ModelError(
            f"responses= takes the place of the left side, so {parsed.left.label} would be lost; "
            "store the transformed responses as columns, and leave the left side empty."
        )
    right, left = parsed.right.label, column_names(parsed.left) if parsed.left else ()
    columns = _columns(table, f"~ {right}", options, [*names, *left])
    shared = SharedDesign.learn("the response", right, columns, table.rows, family, options)
    known = shared.shifted_among(source)
    known |= {k: own for k, own in enumerate(names) if own in shared.columns}
    name, apart = partial(_name_of_response, names, known), sorted(known)
    result = fit_responses(shared, source, name, apart, executor)
    read = partial(_response, shared, Excerpt(table, shared.columns), source, name)
    origin = Origin(shared.recipe, read, shared.design.rows, responses=True)
    keys = pd.Index(names or range(source.count), name="response")
    return Fits(keys, result, origin.watching(shared.spec, shared.columns))._pass_on_warnings()
