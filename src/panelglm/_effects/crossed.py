"""Crossed effects: quadrature over one factor, and Laplace's method over the others' effects v.

With F(v) the log of the first integral less v'v / 2, and K minus its Hessian at the mode, the value
is F - log det(K) / 2. docs/derivations.md derives the gradient.
"""

from typing import NamedTuple

import numpy as np

from panelglm._design import Floats, Ints
from panelglm._effects.joint import REACH
from panelglm._effects.system import Cholesky
from panelglm._kernels import GRADIENT, core

NEARBY = 1e-5  # params this near the last ones are for differences
FARTHEST = 1.0  # that a coefficient or shape may move under one `curvature`


class OuterMode(NamedTuple):
    params: Floats
    v: Floats
    step: Floats  # the Newton step that remains
    follows: Floats  # the mode's derivatives in the params


class CrossedIntegral:
    """`places` has the positions of the kernel's parameters in the layout's order.

    `modes` holds v between objectives. Until the rule has `settled`, rough work is enough.
    """

    def __init__(
        self, kernel: core.CrossedSum, system: Cholesky, places: Ints, modes: Floats, settled: bool
    ) -> None:
        self.kernel, self.system = kernel, system
        # The decrement that ends a search for v; how far cells may move under one `curvature`.
        self.tolerance, self.drift = (1e-7, 0.01) if settled else (1e-2, 0.2)
        if not settled:  # a longer search would only refine what the next step undoes
            self.tolerance *= max(len(modes) / 10, 1.0)
        self.curvature: tuple[Floats, Floats] | None = None
        self.places, self.back, self.modes = places, places.argsort(), modes
        self.last: OuterMode | None = None

    def _find_mode(
        self, params: Floats, v: Floats, tolerance: float
    ) -> tuple[float, Floats, Floats] | None:
        """F, v and the step that remains, with K factored there. None without a mode."""
        system, anchor, step, best = self.system, np.zeros_like(v), v, -np.inf
        widest, decrement = np.abs(params[: self.kernel.outer_count]).max(), np.inf
        for attempt in range(50):
            value, slope = self.kernel.assemble(params, v, system.values)
            value, slope = value - 0.5 * float(v @ v), slope - v
            # A step that promises so little may lose to rounding.
            if not (value >= best - 1e-12 * abs(best) or decrement < 1e-4) or np.isnan(value):
                if best == -np.inf and not v.any():
                    break
                step = step * (0.5 if best > -np.inf else 0.0)
                v = anchor + step
                continue
            concave = system.factor_assembled(1.0)
            if not (concave or self._factor_damped(params, v)):
                break
            step = system.solve(slope)
            decrement = float(slope @ step)
            if decrement <= tolerance + 1e-20 * abs(value):
                return (value + 0.5 * decrement, v, step) if concave else None
            longest = np.abs(step).max() * widest
            step *= min(1.0, REACH * (1 + attempt) / (longest + 1e-300))
            anchor, best, v = v, value, v + step
        return None

    def _factor_damped(self, params: Floats, v: Floats) -> bool:
        """Where F is not concave, add about the least to K's diagonal that gives a step uphill."""
        values = self.system.values
        self.kernel.assemble(params, v, values)
        assembled = values.copy()
        for ridge in 4.0 ** np.arange(1, 30):
            values[:] = assembled
            if self.system.factor_assembled(ridge):
                return True
        return False

    def _start(self, params: Floats) -> tuple[Floats, bool]:
        """Where the mode is expected, and whether the params are only a difference away."""
        if self.last is None:
            return self.modes.copy(), False
        before, v, step, follows = self.last
        move = params - before
        # Differences must not see the step that the last search left, so they keep to its tangent.
        if (np.abs(move) < NEARBY * (1 + np.abs(before))).all():
            return v + follows @ move, True
        return v + step + follows @ move / max(1.0, np.abs(move).max()), False

    def derivatives(
        self, params: Floats, by_group: bool = False
    ) -> tuple[float, Floats, Floats, Floats, Floats] | None:
        """The value; the gradient at fixed v; the information; and `move` and `cross`, whose
        product is what the mode's movement adds to the gradient. In the kernel's order.
        """
        v, nearby = self._start(params)
        found = self._find_mode(params, v, np.inf if nearby else self.tolerance)
        if found is None:
            return None
        (value, v, step), system = found, self.system
        gradient, information, pull, cross = self.kernel.sweep(params, v, system.invert(), by_group)
        follows = system.solve(cross)
        if np.isfinite(follows).all():
            self.last, self.modes[:] = OuterMode(params, v, step, follows), v + step
        value += float(pull @ step) - 0.5 * np.log(system.pivots).sum()
        return value, gradient, information - cross.T @ follows, step + system.solve(pull), cross

    def _total(self, params: Floats) -> tuple[float, Floats, Floats]:
        if (found := self.derivatives(params)) is None:
            return np.nan, params * np.nan, np.eye(len(params))
        value, gradient, information, move, cross = found
        return value, gradient + move @ cross, information

    def _determinant_curvature(
        self, params: Floats, gradient: Floats, information: Floats
    ) -> Floats:
        """Its rows for the outer cells, where it is large. It changes slowly, so it is kept."""
        count = self.kernel.outer_count
        if self.curvature is not None:
            before, rows = self.curvature
            # Old rows would outweigh the vanishing information of a parameter that is running off.
            allowed = np.full(len(params), FARTHEST)
            allowed[:count] = self.drift * (np.abs(before[:count]) + 0.1)
            if (np.abs(params - before) < allowed).all():
                return rows
        steps = 0.1 * NEARBY * (1 + np.abs(params[:count]))
        slopes = [
            self._total(params + step)[1] for step in steps[:, None] * np.eye(count, len(params))
        ]
        rows = (gradient - slopes) / steps[:, None] - information[:count]
        self.curvature = (params, rows) if np.isfinite(rows).all() else None
        return rows

    @np.errstate(all="ignore")  # NaN marks params that the solver steps back from
    def evaluate(self, params: Floats, order: int) -> tuple[float, Floats, Floats]:
        params, back = params[self.places], self.back
        value, gradient, information = self._total(params)
        if order > GRADIENT and np.isfinite(value):
            rows = self._determinant_curvature(params, gradient, information)
            information[: len(rows)] += rows
            information[len(rows) :, : len(rows)] += rows[:, len(rows) :].T
            information = (information + information.T) / 2
        return value, gradient[back], information[back][:, back]

    def scores(self, params: Floats) -> Floats:
        """The gradient's parts: of each integrated group, and then of each other effect."""
        found = self.derivatives(params[self.places], by_group=True)
        assert found is not None
        _, by_group, _, move, cross = found
        return np.vstack([by_group, move[:, None] * cross])[:, self.back]
