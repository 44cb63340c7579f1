"""How each row's expected outcome moves with its predictors, and so with the parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from panelglm._design import MAIN, Design, Floats
from panelglm._effects.averaging import RowFunction, averaged_stack
from panelglm._families.base import STEP, Predictors
from panelglm._formula.derivatives import Rate
from panelglm._formula.rates import DesignRates
from panelglm._parameters import Block
from panelglm._results.fitted import Fitted

FEW_PREDICTORS = 4


class Slope(NamedTuple):
    """It adds `values` times a column to the derivative in the parameter at each position."""

    values: Floats  # levels by rows
    columns: Sequence[Rate]
    positions: Sequence[int]
    of_main: bool = False  # `values` is the slope in a main predictor, and so in what adds to it


# A number times a slope that several derivatives share, so that one sum of it serves them all.
Multiple = tuple[float, Slope]


def _slope(block: Block, design: Design, values: Floats) -> Slope:
    columns = (1.0,) * block.intercept + design.part(block.part).columns
    return Slope(values, columns, block.positions, block.part == MAIN)


def link_slopes(fitted: Fitted, design: Design, at: Predictors) -> list[Slope]:
    """Of the main predictors."""
    return [
        _slope(block, design, np.broadcast_to(unit[:, None], at.eta.shape))
        for block, unit in zip(fitted.parameters.of(MAIN), np.eye(len(at.eta)), strict=True)
    ]


def moved_by(at: Predictors, move: Predictors, times: float = 1.0) -> Predictors:
    return at._replace(
        eta=at.eta + times * move.eta,
        second=None if at.second is None else at.second + times * move.second,  # type: ignore[operator]
        log_shape=at.log_shape + times * move.log_shape,
    )


class ExpectedOutcome:
    """The mean of some rows, with any random effects that remain in `at` integrated over.

    A stack is quantities by levels by rows: the mean, its slope in each block's predictor, in the
    log shape if that moves it, and in what multiplies the random effects. That is each row's sd;
    or with several predictors, each cell of the random terms' roots, side by side.
    """

    def __init__(
        self,
        fitted: Fitted,
        design: Design,
        at: Predictors,
        effects: str,
        inverse: Callable[[Floats], Floats] | None = None,
    ) -> None:
        """`inverse` takes the place of the link's."""
        self.fitted, self.design, self.effects = fitted, design, effects
        self.family, self.parameters = family, parameters = fitted.family, fitted.parameters
        self.direct = family.is_direct(at) and not family.shape_formula
        self.unit = family.predictor_unit(at)
        self.at = at = at._replace(variance=None) if self.direct else at
        self.sd = None if at.variance is None else np.sqrt(at.variance)
        self.shaped = parameters.shaped and family.shape_moves_mean
        self.first_spread = 1 + len(parameters.blocks) + self.shaped
        inverse = inverse or family.link.inverse
        self.stack = inverse(at.eta) if self.direct else self._stack(at, self.sd)
        self.mean: Floats = self.stack[0]

    def _given(self, mean: RowFunction, at: Predictors) -> Floats:
        family, here = self.family, mean(at)
        stack = [here, *family.mean_slopes(at, lambda own: here if own is at else mean(own))]
        if family.ends_in_shape and family.shape_moves_mean:
            step = STEP * (family.shape_power if family.shape_formula else 1.0)
            below, above = (mean(at._replace(log_shape=at.log_shape + h)) for h in (-step, step))
            stack.append((above - below) / (2 * STEP))
        elif family.shape_formula:
            stack.append(np.zeros_like(stack[0]))
        return np.array(stack)

    def _stack(self, at: Predictors, sd: Floats | None) -> Floats:
        family = self.family
        if sd is None:
            return self._given(family.mean, at)
        if family.averaged_mean(at.take(np.zeros(1, np.intp))._replace(variance=sd[:1])) is None:
            main = [k for k, block in enumerate(self.parameters.blocks, 1) if block.part == MAIN]
            return averaged_stack(family, at, sd, partial(self._given, family.mean), main)
        mean, step = (
            partial(self.fitted.effects.expected, family, self.design),
            STEP * (self.unit + abs(sd)),
        )
        below, above = (mean(at._replace(variance=(sd + h) ** 2)) for h in (-step, step))
        given = self._given(mean, at._replace(variance=sd**2))
        return np.concatenate([given, [(above - below) / (2 * step)]])

    def slopes(self, stack: Floats | None = None) -> list[Slope]:
        """In the parameters, by the chain rule; of the mean, or of another quantity's stack."""
        stack, count = self.stack if stack is None else stack, self.parameters.count
        blocks = enumerate(self.parameters.blocks, 1)
        slopes = [_slope(block, self.design, stack[k]) for k, block in blocks]
        if self.shaped:
            slopes.append(Slope(stack[self.first_spread - 1], (1.0,), (count,)))
        if self.sd is None:
            return slopes
        spreads, positions = stack[self.first_spread :], self._variance_positions
        if self.at.roots is None:
            return [*slopes, Slope(spreads[0], list(self._sd_slopes), positions)]
        steps = np.concatenate(self._root_steps, axis=2).reshape(len(positions), -1)
        by_parameter = zip(np.tensordot(steps, spreads, 1), positions, strict=True)
        return slopes + [Slope(values, (self.sd,), (j,)) for values, j in by_parameter]

    # A row's sd is the length of root' z, over the random terms whose group is not known.

    @cached_property
    def _variance_positions(self) -> range:
        first = self.parameters.count + self.parameters.shaped
        return range(first, len(self.fitted.estimates.values))

    @cached_property
    def _root_steps(self) -> list[Floats]:
        """By term, what each variance parameter adds to the root, which is linear in them."""
        units = np.eye(len(self._variance_positions))
        return [np.array([own.root(unit) for unit in units]) for own in self.parameters.covariances]

    @cached_property
    def _columns(self) -> list[Floats]:
        averaged = self.effects == "average"
        return [
            term.matrix.dense(self.design.rows) * (averaged | (term.group.codes < 0))
            for term in self.design.random
        ]

    def _covariance(self, a: list[Floats], b: list[Floats]) -> tuple[Floats, Floats]:
        """a' root root' b in each row over the sd, and the same for its slope in each parameter."""
        assert self.sd is not None
        roots, total = self.parameters.roots(self.fitted.estimates.values), 0
        for x, z, root, steps in zip(a, b, roots, self._root_steps, strict=True):
            changes = steps @ root.T
            matrices = np.concatenate([[root @ root.T], changes + changes.swapaxes(1, 2)])
            total += matrices.reshape(len(matrices), -1) @ (x[:, None] * z).reshape(-1, x.shape[1])
        scaled = total / np.where(self.sd > 0, self.sd, np.inf)
        return scaled[0], scaled[1:]

    @cached_property
    def _sd_slopes(self) -> Floats:
        return self._covariance(self._columns, self._columns)[1] / 2

    # The derivative in a variable.

    def derivative(self, rates: DesignRates) -> tuple[Floats, list[Slope], list[Multiple]]:
        """As the design's columns move at those rates, and its own slopes in the parameters."""
        values, rows = self.fitted.estimates.values, self.design.rows
        moves, slopes = dict[int, Rate](), []  # of the predictors, by their place in the stack
        for k, block in enumerate(self.parameters.blocks, 1):
            own = rates.parts.get(block.part)
            if own is not None:
                moves[k] = own.times(values[block.indices][block.intercept :])
                positions = [block.slopes[j] for j in own.columns]
                slopes.append(Slope(self.stack[k], list(own.columns.values()), positions))
        if self.sd is not None and any(own.columns for own in rates.random):
            pairs = zip(rates.random, self.design.random, strict=True)
            dense = [own.dense(term.matrix, rows) for own, term in pairs]
            move, changes = self._covariance(self._columns, dense)
            changes -= move / np.where(self.sd > 0, self.sd, np.inf) * self._sd_slopes
            moves[self.first_spread] = move
            slopes.append(Slope(self.stack[-1], list(changes), self._variance_positions))
        if not moves:
            return np.zeros_like(self.mean), [], []
        derivative = reduce(np.add, (self.stack[k] * move for k, move in moves.items()))
        if self.direct and self.family.link.additive:
            return np.asarray(derivative), slopes, []
        bent, multiples = self._bent_slopes(moves)
        return np.asarray(derivative), slopes + bent, multiples

    def _bent_slopes(self, moves: Mapping[int, Rate]) -> tuple[list[Slope], list[Multiple]]:
        """Of the stack's own derivative. Only standard errors need it, so a difference will do."""
        if len(moves) > FEW_PREDICTORS:
            length = sum(np.abs(move) / self._step(k) for k, move in moves.items()) + 1e-300
            below, above = self._either_side({k: move / length for k, move in moves.items()})
            return self.slopes((above - below) * (length / 2)), []
        for k in moves.keys() - self._bends.keys():  # most variables move the same ones
            bend = self._bend(k)
            self._bends[k] = bend, self.slopes(bend)
        if any(map(np.ndim, moves.values())):
            bend = reduce(np.add, (self._bends[k][0] * move for k, move in moves.items()))
            return self.slopes(bend), []
        return [], [(float(move), own) for k, move in moves.items() for own in self._bends[k][1]]

    def _step(self, k: int) -> Rate:
        return STEP * (self.unit if k in (1, self.first_spread) else 1.0)

    def _bend(self, k: int) -> Floats:
        """The stack's derivative in one predictor."""
        if self.direct:
            return self.stack[1:]
        below, above = self._either_side({k: self._step(k)})
        above -= below
        above *= 0.5 / self._step(k)
        return above

    @cached_property
    def _bends(self) -> dict[int, tuple[Floats, list[Slope]]]:
        return {}

    def _either_side(self, steps: Mapping[int, Rate]) -> Iterator[Floats]:
        at, blocks = self.at, self.parameters.blocks
        by_block = [np.atleast_1d(steps.get(k, 0.0)) for k in range(1, 1 + len(blocks))]
        move = self.family.joined(self.parameters, np.broadcast_arrays(*by_block), 0.0)
        if at.second is not None and move.second is not None and not move.second.any():
            move = move._replace(second=move.second[:, :1])
        for sign in (-1, 1):
            sd = None if self.sd is None else self.sd + sign * steps.get(self.first_spread, 0.0)
            yield self._stack(moved_by(at, move, sign), sd)


def conditional_variances(
    fitted: Fitted, design: Design, expected: Callable[[Floats], Floats] | None
) -> tuple[Floats, Floats, Floats]:
    """The means given strata's totals, their variances, and what a sandwich misses of those.

    A row depends on the others, so differences are taken along each axis of the covariance.
    """
    family, values, covariance = fitted.family, fitted.estimates.values, fitted.estimates.covariance

    def given_totals(values: Floats) -> Floats:
        at = family.predictors(fitted.parameters, design, values)
        return fitted.effects.expected(family, design, at)

    def squares(root: Floats | None) -> Floats:
        total = np.zeros(means.shape)
        for step in STEP * root.T if root is not None and design.rows else ():
            total += (mean(values + step) - mean(values - step)) ** 2
        return total / (2 * STEP) ** 2

    mean, (sizes, axes) = expected or given_totals, covariance.axes()
    means = mean(values)
    roots = axes.T * np.sqrt(np.abs(sizes))
    variances = squares(roots[:, sizes > 0]) - squares(roots[:, sizes < 0])
    return means, covariance.not_negative(variances), squares(covariance.unknown)
