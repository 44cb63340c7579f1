"""The joint mode of several grouping factors' effects, and the likelihood profiled over it."""

from typing import NamedTuple

import numpy as np

from panelglm._design import Floats
from panelglm._effects.system import Cholesky
from panelglm._families.base import Family
from panelglm._kernels import OBSERVED, core

REACH = 4.0  # on the scale of logs or logits, longer steps overshoot


class Mode(NamedTuple):
    u: Floats
    value: float  # with the prior's exponent
    d1: Floats
    d2: Floats
    d3: Floats
    step: Floats  # the Newton step that remains


class JointMode:
    """Newton's method for u in eta[0] + Z u, with a standard normal prior."""

    def __init__(
        self,
        family: Family,
        y: Floats,
        weights: Floats | None,
        effects: core.EffectIndex,
        system: Cholesky,
    ) -> None:
        self.family, self.y, self.weights = family, y, weights
        self.effects, self.system = effects, system
        self.factored = False
        # Kept between searches, since fresh pages cost as much as the arithmetic does.
        self.fixed = np.empty(len(y))
        self.derivatives: Floats | None = None

    def factor(self, z: Floats, d2: Floats) -> bool:
        self.factored = self.system.factor(z, d2, 1.0)
        return self.factored

    def add_move(self, d1: Floats, d2: Floats, z: Floats, move: Floats) -> None:
        """Add to d1, in place, what moving the effects by `move` does to it to first order."""
        shift = self.fixed
        shift.fill(0.0)
        self.effects.expand(z, move, shift, shift)
        for k in range(1, len(d1)):
            d1[k] += d2[k * (k + 1) // 2] * shift
        shift *= d2[0]
        d1[0] += shift

    def find(self, eta: Floats, z: Floats, u: Floats, tolerance: float) -> Mode | None:
        """Ends with the system factored at the mode, and `eta` there. None without a mode."""
        fixed, anchor, step, best = self.fixed, np.zeros(len(u)), u, -np.inf
        fixed[:] = eta[0]
        # The last search's factor is nearly right, and saves one of a short move's two.
        reuse = self.factored and not self.family.linear
        before = longest = np.inf
        widest = max(map(abs, z[:, 0].tolist()))
        for attempt in range(200):
            if attempt == 30:  # the last modes were no guide: start afresh
                u, best = np.zeros_like(u), -np.inf
            self.effects.expand(z, u, fixed, eta[0])
            rows, d1, d2, d3 = core.family_derivatives(
                self.family.kernel,
                self.y,
                self.weights,
                eta,
                OBSERVED,
                True,
                self.derivatives,
            )
            self.derivatives = rows.base
            value = float(rows.sum()) - 0.5 * float(u.dot(u))
            if not (value >= best - 1e-12 * abs(best) or (longest < 1e-4 and np.isfinite(value))):
                if attempt > 40 and best == -np.inf:
                    break
                step = 0.5 * step
                u = anchor + step
                continue
            gradient = self.effects.collect(z, d1[0]) - u
            concave = True
            # A linear model's curvature is the same at every u.
            if not (reuse or (self.family.linear and best > -np.inf)):
                concave = self.factor(z, d2[0])
                if not concave and not self.factor(z, -np.abs(d2[0])):
                    break
            step = self.system.solve(gradient)
            decrement = float(gradient.dot(step))
            # A step that short, or any in a linear model, has left nothing but rounding.
            rounding = longest < 1e-11 or (self.family.linear and best > -np.inf)
            if not reuse and (rounding or decrement <= tolerance * abs(value) + 1e-24):
                return Mode(u, value + 0.5 * decrement, d1, d2, d3, step) if concave else None
            # The old factor serves on while it converges fast and more than one step remains.
            reuse = reuse and 1e6 * tolerance * abs(value) < decrement < 1e-2 * before
            before = decrement
            longest = float(np.abs(step).max()) * widest
            if not self.family.link.unbounded:
                longest /= np.abs(eta[0]).max() + 1e-300
            elif longest > REACH * (1 + attempt):
                step *= REACH * (1 + attempt) / longest
            anchor, best, u = u, value, u + step
        self.factored = False
        return None
