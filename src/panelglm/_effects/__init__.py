"""The kinds of effects. Each has an `Effects`, which holds nothing, and a `Likelihood` on rows."""

from panelglm._design import Design
from panelglm._effects.conditional import Conditional
from panelglm._effects.estimators import FixedEffects
from panelglm._effects.gee import Gee
from panelglm._effects.linear_one import LinearOneFactor
from panelglm._effects.linear_several import LinearSeveralFactors
from panelglm._effects.pooled import POOLED
from panelglm._effects.quadrature import Quadrature
from panelglm._effects.several import SeveralFactors
from panelglm._estimation.effects import Effects
from panelglm._families.base import Family


def effects_of(family: Family, design: Design) -> Effects:
    """The formula chooses them; the family only whether their integral has a closed form."""
    if design.correlated is not None:
        return Gee()
    if design.random and family.linear:
        return LinearOneFactor() if len(design.random) == 1 else LinearSeveralFactors()
    if design.random:
        return Quadrature() if len(design.random) == 1 else SeveralFactors()
    return Conditional() if design.strata else FixedEffects() if design.absorbed else POOLED
