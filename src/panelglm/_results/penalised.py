"""Likelihood ratios under Firth's penalty, or under the adjustment for absorbed intercepts.

Each model has a penalty of its own, which depends on its columns' units, so two fits' maxima do not
compare. The smaller model is instead fitted as a restriction of the larger, under the larger's.
"""

import math

import numpy as np

from panelglm._design import Floats
from panelglm._errors import ModelError
from panelglm._estimation.data import InMemory
from panelglm._estimation.model import Model
from panelglm._kernels import CONVERGED, GRADIENT, core
from panelglm._results.fitted import Fitted

PURPOSE = "A penalised likelihood ratio"


def is_penalised(fitted: Fitted) -> bool:
    """In a linear model the penalty is a constant."""
    return fitted.options.firth and not fitted.family.linear


def is_tilted(fitted: Fitted) -> bool:
    """An adjustment's size goes with the predictors' spread within levels, which its root ignores.

    An idle column changes that, and so the `loglik`, to first order if it goes with an offset or
    interacts with something that goes with the intercepts.
    """
    return fitted.effects.corrects_bias and fitted.family.has_theta and fitted.effects.maximises


def are_tilted(a: Fitted, b: Fitted) -> bool:
    return (is_tilted(a) or is_tilted(b)) and a.family.same_as(b.family)


def needs_one_penalty(small: Fitted, large: Fitted) -> bool:
    """Whether their ratio is `penalised_gain`. A theta on its boundary has no adjustment."""
    if is_penalised(large):
        return True
    return are_tilted(small, large) and large.model(PURPOSE).settings.penalty is not None


def penalised_gain(small: Fitted, large: Fitted) -> float:
    """Twice what the restriction costs, before any dispersion divides it; NaN if a search fails."""
    (inner, start), (model, solution) = small.solved(PURPOSE), large.solved(PURPOSE)
    objective = model.penalised()
    top = objective.evaluate(solution.params, GRADIENT)[0]
    (matrix, base), params = _embedding(inner, model), start.params.copy()
    if adjusted := model.settings.penalty is not None:  # the smaller's theta may be infinite
        params[-1] = solution.params[-1]
    found = model.maximise(core.Mapped(objective, matrix, base), params, subsample=False)
    if adjusted and not (found.status == CONVERGED and found.value <= top):
        # A theta that the rows hardly bound runs off under this penalty, and may as well be held.
        held = core.Mapped(objective, matrix[:, :-1].copy(), base + matrix[:, -1] * params[-1])
        found = model.maximise(held, params[:-1], subsample=False)
    return 2 * (top - found.value) if found.status == CONVERGED else math.nan


def _embedding(small: Model, large: Model) -> tuple[Floats, Floats]:
    """The matrix and base that take the smaller's params to the larger's for the same model."""
    ours, theirs = small.layout.transform, large.layout.transform
    places = {name: j for j, name in enumerate(small.parameters.names)}
    named = np.zeros((len(theirs), small.layout.size))
    for j, name in enumerate(large.parameters.names):
        named[j] = ours[places[name]] if name in places else 0.0
    named[large.parameters.count :] = ours[small.parameters.count :]
    present = theirs.any(axis=1)
    matrix = np.asarray(np.linalg.solve(theirs[present], named[present]), float)
    base = np.zeros(large.layout.size)
    if not isinstance(large.data, InMemory):  # whose only smaller model is its own null model
        return matrix, base
    point = np.random.default_rng(0).normal(size=small.layout.size)
    wanted = _predictors(small, large, point)

    def agrees() -> bool:
        gaps = _predictors(large, large, base + matrix @ point) - wanted
        return bool(np.abs(gaps).max() <= 1e-6 * max(np.abs(wanted).max(), 1.0))

    if not agrees():  # the larger spells some of the smaller's columns otherwise
        (offset, columns), (own_offset, own) = _columns(large, large), _columns(small, large)
        solved = np.linalg.lstsq(columns, np.column_stack([own, own_offset - offset]), None)[0]
        matrix, base = solved[:, :-1], solved[:, -1].copy()
        if not agrees():
            raise ModelError(
                f"{PURPOSE} needs the smaller model to be a restriction of the larger; give both "
                "the same reference=, and the larger all the smaller's terms."
            )
    return matrix, base


def _predictors(model: Model, large: Model, params: Floats) -> Floats:
    """All that the larger's likelihood depends on, as one vector."""
    at = model.family.predictors(model.parameters, model.design, model.layout.values(params))
    by_row = large.likelihood.within(at.eta if at.second is None else at.second - at.eta)
    informative = large.likelihood.informative_rows()
    return np.append(by_row if informative is None else by_row[:, informative], at.log_shape)


def _columns(model: Model, large: Model) -> tuple[Floats, Floats]:
    """Those predictors at params of zero, and their slopes in each param."""
    size = model.layout.size
    offset, *moved = (_predictors(model, large, point) for point in np.eye(size + 1, size, -1))
    return offset, (np.reshape(moved, (size, len(offset))) - offset).T
