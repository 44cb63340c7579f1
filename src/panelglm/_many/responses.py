"""One design, and a fit to each of many responses: named columns, or those of a matrix."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from panelglm._batch.alone import lacks_base
from panelglm._batch.columns import MatrixColumns
from panelglm._batch.linear import Factored, factored
from panelglm._batch.records import CONVERGED, Pulse, Records, fit_piece, join
from panelglm._batch.run import Slab, cut, run
from panelglm._batch.spec import Columns, Spec
from panelglm._batch.stack import Stack, stack_up, starts_of, take
from panelglm._design import Design, Floats
from panelglm._errors import DataError, FormulaError, PanelGLMError
from panelglm._formula import Recipe, parse
from panelglm._formula.assemble import RESPONSE
from panelglm._formula.frame import Constants
from panelglm._formula.lags import is_shift
from panelglm._formula.syntax import column_names, walk
from panelglm._many.origins import Member, with_response
from panelglm._options import Options
from panelglm._results.pipeline import checked_effects, read_design

BLOCK_CELLS = 2**17  # of linear responses, whose copies and residuals stay in cache
LINEAR_CELLS = 2**22  # of a slab of them
PART_BYTES = 2**25
PASSES = 16  # over a matrix that is stored by rows, unless its parts would be too large


class NamedColumns(MatrixColumns):
    """Columns of any type. Those that are not plain numbers are all NaN in a `view`."""

    by_rows, column_bytes = False, 0.0

    def __init__(self, columns: list[Any], rows: int) -> None:
        self.matrix, self.rows, self.count = columns, rows, len(columns)

    def part(self, span: slice) -> MatrixColumns:
        return NamedColumns(self.matrix[span], self.rows)

    def view(self, span: slice) -> Floats:
        block = np.empty((len(self.matrix[span]), self.rows))
        for row, column in zip(block, self.matrix[span], strict=True):
            row[:] = column if type(column) is np.ndarray and column.dtype.kind in "fiu" else np.nan
        return block


def column_of(source: MatrixColumns, k: int) -> Any:
    return source.matrix[k] if isinstance(source, NamedColumns) else source.read(slice(k, k + 1))[0]


@dataclass(frozen=True)
class SharedDesign:
    """What the fits share. Its response is a stand-in."""

    family: str
    spec: Spec
    design: Design
    recipe: Recipe
    columns: Columns
    linear: Factored | None
    repeated: dict[int, Design] = field(default_factory=dict)  # the design, so many times over

    @classmethod
    def learn(
        cls, name: str, right: str, columns: Columns, rows: int, family: str, options: Options
    ) -> "SharedDesign":
        """Only the faults that every fit would share are raised here."""
        data = {**columns, name: np.arange(rows) % 2}
        chosen, design, recipe = read_design(with_response(name, right), data, family, options)
        checked_effects(chosen, design, options)
        spec = replace(Spec.of(chosen, options, recipe).on(design), keeps=True, screens=True)
        columns = {own: columns[own] for own in recipe.columns if own in columns and own != name}
        return cls(family, spec, design, recipe, columns, factored(spec, design, recipe))

    def member(self, name: str, data: Any) -> Member:
        """On every level of the predictors, though its missing rows may take one with them."""
        formula = with_response(name, parse(self.recipe.formula).right.label)
        chosen, design, recipe = read_design(formula, data, self.family, self.spec.options)
        levels, spec = recipe.constants.levels, Spec.of(chosen, self.spec.options, recipe)
        lost = {
            label: every
            for label, every in self.recipe.constants.levels.items()
            if label != RESPONSE and len(levels.get(label, every)) < len(every)
        }
        spec = replace(spec, cells=self.spec.cells)
        if lost:
            spec = replace(spec, recipe=replace(recipe, constants=Constants(levels | lost)))
            design, recipe = spec.read(data)
        return Member(spec, design, recipe, data)

    def shifted_among(self, source: MatrixColumns) -> dict[int, str]:
        """The responses that copy a column under lag(), lead() or diff(), with its name."""
        if not self.design.groupings or not self.spec.options.panel:
            return {}
        shifts = filter(is_shift, walk(parse(self.recipe.formula).right))
        names, found = column_names(*shifts), dict[int, str]()
        shifted = NamedColumns([self.columns.get(own) for own in names], source.rows)
        step = max(LINEAR_CELLS // source.rows, 1)
        for name, column in zip(names, shifted.view(slice(None)), strict=True):
            for first in range(0, source.count, step):
                block = source.view(slice(first, min(first + step, source.count)))
                close = np.isclose(block, column, 1e-6, 0.0, equal_nan=True)  # perhaps as float32
                same = close.all(axis=1) & np.isfinite(column).any()
                found |= dict.fromkeys((first + np.flatnonzero(same)).tolist(), name)
        return found

    def on_rows(self, y: Floats) -> Floats:
        return y if self.design.used is None else y[:, self.design.used]

    def stack(self, y: Floats, usual: int) -> Stack:
        """Of responses by rows. The design of the `usual` number of complete ones is made once."""
        present, design = ~np.isnan(y), self.design
        if not present.all():
            design, values = take(design, present.nonzero()[1]), y[present]
        else:
            values = y.ravel()
            if len(y) > 1:
                design = self.repeated.get(len(y)) or take(design, present.nonzero()[1])
            if len(y) == usual:
                self.repeated[usual] = design
        assert design.response is not None
        design = replace(design, response=replace(design.response, values=values))
        return Stack(design, starts_of(present.sum(axis=1)), self.recipe)


@dataclass(frozen=True)
class Portion:
    """The responses of one slab."""

    shared: SharedDesign
    source: MatrixColumns
    span: range  # of the source
    first: int  # of the batch
    name: Callable[[int], str]
    apart: Sequence[int]  # those of the batch that need a design of their own
    stacked: int  # how many go in one stack
    block: int  # and in one projection, if they are linear

    def fit(self, spec: Spec, pulse: Pulse) -> Records:
        linear, source, span = self.shared.linear, self.source, self.span
        if linear is None or source.is_sparse:  # a dense block needs no copy
            source, span = source.part(slice(span.start, span.stop)), range(len(span))
        left = np.ones(len(span), bool)
        left[np.array(self.apart, np.intp) - self.first] = False
        if linear is None:
            table = Records.blank(len(span))
        else:
            blocks = self._blocks(source, span, pulse)
            with np.errstate(all="ignore"):
                table = linear.records(blocks, left)
            left &= table.facts[:, CONVERGED] == 0
            pulse(int(table.facts[:, CONVERGED].sum()))
        own = [k - self.first for k in self.apart]
        pending = np.flatnonzero(left)
        for first in range(0, len(pending), self.stacked):
            fits = pending[first : first + self.stacked]
            y = self.shared.on_rows(source.gathered(fits + span.start))
            plain = self._are_plain(y)
            own += fits[~plain].tolist()
            if plain.any():
                stack = self.shared.stack(y if plain.all() else y[plain], self.stacked)
                table.paste(fits[plain], fit_piece(spec, stack, pulse))
        for first in range(0, len(own), self.stacked):
            fits = np.sort(own[first : first + self.stacked])
            designs = (self._own_design(column_of(source, span[k]), k) for k in fits.tolist())
            table.paste(fits, join([fit_piece(spec, piece, pulse) for piece in stack_up(designs)]))
        return table

    def _blocks(self, source: MatrixColumns, span: range, pulse: Pulse) -> Iterator[Floats]:
        for k in span[:: self.block]:
            yield self.shared.on_rows(source.view(slice(k, min(k + self.block, span.stop))))
            pulse(0)

    def _are_plain(self, y: Floats) -> np.ndarray:
        """Whether the shared design serves, less any rows that the response lacks."""
        finite, spec = np.isfinite(y), self.shared.spec
        if spec.family.has_levels:
            return np.zeros(len(y), bool)
        if not spec.row_by_row or finite.all():
            return np.asarray(finite.all(axis=1))
        return np.asarray(finite.any(axis=1) & ~np.isinf(y).any(axis=1))

    def _own_design(self, values: Any, k: int) -> Design | PanelGLMError:
        name = self.name(self.first + k)
        try:
            return self.shared.member(name, {**self.shared.columns, name: values}).design
        except (DataError, FormulaError) as error:
            return error.with_traceback(None)


def fit_responses(
    shared: SharedDesign,
    source: MatrixColumns,
    name: Callable[[int], str],
    apart: Sequence[int] = (),
    executor: Any = None,
) -> Records:
    count, spec = source.count, shared.spec
    stacked = width = len(next(cut(spec, shared.design, np.full(count, source.rows))))
    if shared.linear is not None:
        width = max(LINEAR_CELLS // source.rows, 16)
    if source.by_rows:
        wide = min(int(PART_BYTES // source.column_bytes), count // PASSES)
        width *= max(wide // width, 1)
    # Where a row's responses lie together, memory gives them quickly only in long runs.
    in_runs = source.by_rows and not source.is_sparse
    block = max(BLOCK_CELLS // source.rows, 128 if in_runs else 24)
    slabs, part = [], source.part if shared.linear is None else source.unturned_part
    for first in range(0, count, width):
        fits = range(first, min(first + width, count))
        own, span = source, fits
        if executor is not None:  # a worker gets only the columns that it needs
            own, span = part(slice(fits.start, fits.stop)), range(len(fits))
        alone = [k for k in apart if k in fits]
        portion = Portion(shared, own, span, first, name, alone, stacked, block)
        slabs.append(Slab(len(fits), partial(list, [portion]), _fit_portion))
    table = run(spec, slabs, None, executor)
    shared.repeated.clear()
    if spec.family.has_levels and not spec.family.ordered and spec.options.reference is None:
        _require_one_base(table)
    return table


def _require_one_base(table: Records) -> None:
    """A response that lacks the others' base level would give their columns another meaning."""
    families = [kept.fitted.family for kept in table.kept]
    bases = {level: own.levels[0] for own in families for level in own.levels[1:]}
    for kept, family in zip(list(table.kept), families, strict=True):
        if family.levels[0] in bases:
            errors: Any = dict.fromkeys(range(len(kept.fits)), lacks_base(bases[family.levels[0]]))
            table.paste(kept.fits, replace(Records.blank(len(errors), table.names), errors=errors))
    table.kept = [kept for kept in table.kept if kept.fits[0] not in table.errors]


def _fit_portion(spec: Spec, portion: Portion, pulse: Pulse) -> Records:
    return portion.fit(spec, pulse)
