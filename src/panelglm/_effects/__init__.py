"""The kinds of effects. Each has an `Effects`, which holds nothing, and a `Likelihood` on rows."""

from panelglm._design import Design
from panelglm._effects.absorbed import Absorbed
from panelglm._effects.conditional import Conditional
from panelglm._effects.laplace import Laplace
from panelglm._effects.pooled import POOLED
from panelglm._effects.quadrature import Quadrature
from panelglm._estimation.effects import Effects


def effects_of(design: Design) -> Effects:
    """The formula chooses them."""
    if design.random:
        return Quadrature() if len(design.random) == 1 else Laplace()
    return Conditional() if design.strata else Absorbed() if design.absorbed else POOLED
