"""The fit without candidates, and the models that add some to it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from panelglm._batch.spec import Spec
from panelglm._batch.stack import Stack, stack_up, take
from panelglm._batch.stacked import Stacked
from panelglm._design import MAIN, Design, Floats, Ints, Mask, Parts, copied
from panelglm._effects import effects_of
from panelglm._estimation.basis import Basis
from panelglm._estimation.data import Data
from panelglm._estimation.layout import Bases, block_diagonal
from panelglm._estimation.model import Model
from panelglm._parameters import Block
from panelglm._results.fitted import Fitted
from panelglm._results.pipeline import make_model

STACK_ROWS = 2**17  # enough to hide Python's share of the work
STACK_CELLS = 2**21


@lru_cache(maxsize=64)
def _names(count: int) -> tuple[str, ...]:
    return ("the candidate", *(f"candidate {j}" for j in range(1, count)))[:count]


def with_candidates(parts: Parts, columns: Sequence[Floats]) -> Parts:
    """They come last in the main part, so one that the others explain is the one to be aliased."""
    main, names = parts[MAIN], _names(len(columns))
    terms = {f"({name})": range(j, j + 1) for j, name in enumerate(names, len(main.names))}
    wider = replace(
        main, names=main.names + names, columns=(*main.columns, *columns), terms=main.terms | terms
    )
    return parts | {MAIN: wider}


def candidate_positions(blocks: Sequence[Block], count: int = 1) -> Ints:
    """Candidates by the main part's predictors."""
    return np.array([own.positions[-count:] for own in blocks if own.part == MAIN], np.intp).T


def _wider(basis: Basis, count: int) -> Basis:
    """With more columns, which are standardised already."""
    mixture, aliased, same = basis.mixture, basis.aliased, np.eye(count)
    if mixture is not None:
        mixing, less = block_diagonal([mixture[1], same]), np.pad(mixture[2], (0, count))
        mixture = _wider(mixture[0], count), mixing, less
    return Basis(
        np.append(basis.centre, np.zeros(count)),
        np.append(basis.scale, np.ones(count)),
        basis.intercept,
        block_diagonal([basis.transform, same]),
        None if aliased is None else np.append(aliased, np.zeros(count, bool)),
        mixture,
        basis.recoding,
        None if basis.instead is None else np.append(basis.instead, np.zeros(count, bool)),
    )


class Null:
    """Its models share its bases and scale, so its params start theirs."""

    def __init__(
        self, spec: Spec, design: Design, fitted: Fitted, reread: Callable[[Mask], Design] | None
    ) -> None:
        """`reread` gives the design of some of the input rows, if its columns depend on which."""
        self.spec, self.design, self.fitted, self.reread = spec, design, fitted, reread
        self.model, self.solution = fitted.solved()
        self.centred = design.main.intercept or self.model.layout.bases[MAIN].intercept
        # Where a candidate's coefficients go among its params.
        self.ends = [own.positions.stop for own in self.model.layout.blocks if own.part == MAIN]

    @cached_property
    def is_regular(self) -> bool:
        """Whether it is a good start: an only maximum, on no boundary."""
        estimates, family = self.fitted.estimates, self.model.family
        inside = (
            estimates.direction is None and self.solution.params[self.model.layout.fixed :].all()
        )
        return bool(inside and estimates.converged and not (family.rugged or family.plateaus))

    @cached_property
    def step_is_exact(self) -> bool:
        """Whether one step gives all that a refit would: in least squares, with its own errors."""
        plain = not (self.fitted.estimates.covariance.is_sandwich or self.model.default_clusters())
        effects = self.model.effects
        return (
            self.fitted.is_least_squares and effects.maximises and effects.has_likelihood and plain
        )

    @cached_property
    def stack_size(self) -> int:
        """How many fits are solved together."""
        rows, size = self.design.rows, self.model.layout.size + len(self.model.layout.blocks)
        if not (self.is_regular and rows < self.spec.stacked_rows(self.design)):
            return 1
        cells = rows * (len(self.design.main.names) + 2) * len(self.design.parts)
        return max(min(STACK_ROWS // rows, STACK_CELLS // max(cells, size**2), 2048), 1)

    def rows_of(self, present: Mask) -> Design:
        """The design of these of its rows."""
        if self.reread is None:
            return take(self.design, np.flatnonzero(present))
        if self.design.used is None:
            return self.reread(present)
        subset = self.design.used.copy()
        subset[self.design.used] = present
        return self.reread(subset)

    def bases(self, count: int) -> Bases:
        bases = self.model.layout.bases
        return bases | {MAIN: _wider(bases[MAIN], count)}

    def extended(self, data: Data, columns: Sequence[Floats], parts: Parts | None = None) -> Model:
        """On data that is checked already, with these standardised columns after its `parts`."""
        data = data.derived(lambda own: with_candidates(parts or own, columns))
        family, bases = self.model.family, self.bases(len(columns))
        effects = effects_of(family, self.design)
        return Model(family, effects, data, self.spec.options, bases, self.model.scale)

    def alone(self, design: Design | None, columns: Sequence[Floats]) -> Model:
        """With these standardised columns, on some of its rows or on all."""
        if design is None:
            model = self.extended(self.model.data, columns)
            if self.is_regular:
                places = np.repeat(self.ends, len(columns))
                params = np.insert(self.solution.params, places, 0.0)
                model.likelihood.inherit(self.model.likelihood, params)
            return model
        design = design.with_parts(with_candidates(design.parts, columns))
        spec, bases = self.spec, self.bases(len(columns))
        return make_model(spec.family, design, spec.options, bases, self.model.scale)

    def started(self, model: Model, guess: Floats | None) -> Model:
        """A level of the outcome may have gone with the missing rows, and its params with it."""
        if guess is None or guess.shape[-1] != model.layout.size:
            return model
        return model.starting_at(guess, self.model.settings.nodes)

    @cached_property
    def copies(self) -> Design:
        """Its design, `stack_size` times over."""
        [stack] = stack_up([self.design] * self.stack_size)
        assert isinstance(stack, Stack)
        return stack.design

    def stacked(self, rows: slice | Ints, starts: Ints) -> tuple[Stacked, Parts]:
        """Of those rows of the `copies`. The parts are apart, as the stack would rescale them."""
        design = take(self.copies, rows)
        bare = design.with_parts({name: own.with_terms(()) for name, own in design.parts.items()})
        family, options = (
            self.spec.family.on_levels(self.design, self.spec.options),
            self.spec.options,
        )
        return Stacked(family, Stack(bare, starts), options, lambda: None), design.parts

    @cached_property
    def _full_stack(self) -> tuple[Stacked, Parts]:
        return self.stacked(slice(None), np.arange(self.stack_size + 1) * self.design.rows)

    def complete_stack(self, fits: int) -> tuple[Stacked, Parts]:
        """So many fits to all the rows."""
        if fits < self.stack_size:
            rows = self.design.rows
            return self.stacked(slice(fits * rows), np.arange(fits + 1) * rows)
        data = copied(self._full_stack[0])
        data.pending = data.pending.copy()
        return data, self._full_stack[1]
