"""Whether one fit's model is a special case of another's."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from panelglm._design import MAIN, NO_TERMS, SHAPE, Design, Floats, Grouping, Parts, RandomTerm
from panelglm._estimation.effects import Known
from panelglm._estimation.model import Model
from panelglm._families.base import Predictors
from panelglm._results.fitted import Fitted


def obstacle(small: Fitted, large: Fitted) -> str | None:
    """Why the likelihood ratio has no known distribution, if the families nest at all."""
    plateaus = large.family.plateaus
    if large.family.shape_formula and large.family.has_theta and not small.family.has_theta:
        plateaus += (SHAPE,)
    for part in plateaus:
        side = large.recipe.plan.parts[part]
        if part not in small.recipe.plan.parts and (side.terms or not side.intercept):
            return (
                f"the larger one's {part} part has slopes, which have no value if the smaller "
                f"model holds (test a {part} part of ~ 1, or compare by AIC)"
            )
    ours, theirs = small.family.thresholds, large.family.thresholds
    if ours.size and not _spans(theirs.T, ours.T):
        return "the thresholds of the smaller are not a special case of the larger's"
    by_rows = small.held is not None and large.held is not None
    lacking = next((_lacking_in_rows if by_rows else _lacking_by_name)(small, large), None)
    return lacking and f"the larger one does not contain the smaller's {lacking}"


def removed(fitted: Fitted) -> tuple[str, str] | None:
    """As `Effects.removed`. A factor with slopes is another than the same without them."""
    slopes = _slopes(fitted.recipe.outline()) if fitted.recipe.plan.slopes else {}
    groups = {
        f"{name}[{', '.join(sorted(slopes[name]))}]" if slopes.get(name) else name: count
        for name, count in fitted.sample.groups.items()
    }
    return fitted.effects.removed(fitted.family, groups)


def _slopes(design: Design) -> dict[str, set[str]]:
    """By absorbed factor, the columns in which its levels have slopes."""
    given = zip(design.absorbed, design.slopes, strict=False)
    return {own.name: set() for own in design.absorbed} | {g.name: set(m.names) for g, m in given}


def _parts(small: Fitted, ours: Design, theirs: Design) -> Parts:
    """The smaller's, with its one shape written out if the larger has a formula for that."""
    if SHAPE in ours.parts or SHAPE not in theirs.parts:
        return ours.parts
    free = small.family.has_theta or small.family.has_dispersion
    return ours.parts | {SHAPE: replace(NO_TERMS, intercept=free)}


def _lacking_by_name(small: Fitted, large: Fitted) -> Iterator[str]:
    """Without the rows, only what is spelt alike is known to be the same."""
    ours, theirs = small.recipe.outline(), large.recipe.outline()
    for part, matrix in _parts(small, ours, theirs).items():
        names = {name for own in _holders(large, part) for name in theirs.part(own).labels}
        yield from (f"column {name}" for name in matrix.labels if name not in names)
    offsets = [{node.label for node in fit.recipe.plan.offsets} for fit in (small, large)]
    if offsets[0] != offsets[1]:
        yield "offset"
    absorbed = _slopes(theirs)
    for name, slopes in _slopes(ours).items():
        if name not in absorbed or not slopes <= absorbed[name]:
            yield f"fe({name})"
    covariances = {own.group: own for own in large.parameters.covariances}
    for own in small.parameters.covariances:
        cells = [
            {frozenset((c.labels[a], c.labels[b])) for a, b in c.cells} if c else set()
            for c in (own, covariances.get(own.group))
        ]
        if not cells[0] <= cells[1]:
            yield f"random effects of {own.group}"


def _holders(large: Fitted, part: str) -> set[str]:
    """A main column that moves every threshold alike is a special case of a nominal one."""
    return {part} | {b.part for b in large.parameters.blocks if b.shift and part == MAIN}


def _lacking_in_rows(small: Fitted, large: Fitted) -> Iterator[str]:
    ours, model = small.model().design, large.model()
    theirs = model.design
    for part, matrix in _parts(small, ours, theirs).items():
        holders = [theirs.part(name) for name in _holders(large, part)]
        given = {n: x for own in holders for n, x in zip(own.names, own.columns, strict=True)}
        wanted: dict[str, Floats] = {
            f"column {name}": column
            for name, column in zip(matrix.names, matrix.columns, strict=True)
            if name not in given or not np.array_equal(column, given[name])
        }
        has_constant = theirs.part(part).intercept
        if matrix.intercept and not has_constant:
            wanted["intercept"] = np.ones(ours.rows)
        a, b = (0.0 if own.offset is None else own.offset for own in (matrix, theirs.part(part)))
        if np.any(a != b):
            wanted["offset"] = np.subtract(a, b)
        if part == MAIN and ours.absorbed and _absorbed(small) != _absorbed(large):
            wanted["absorbed effects"] = _some_absorbed_effects(small, ours)
        if wanted:
            yield from _outside(model, part, list(given.values()), wanted, has_constant)
    for term in ours.random:
        if not any(_holds(other, term) for other in theirs.random):
            yield f"random effects of {term.group.name}"


def _absorbed(fitted: Fitted) -> list[tuple[str, bytes]]:
    terms, factors = fitted.recipe.plan.main.panel_terms, fitted.model().design.absorbed
    return [(node.label, own.codes.tobytes()) for node, own in zip(terms, factors, strict=False)]


def _some_absorbed_effects(fitted: Fitted, design: Design) -> Floats:
    """A span that holds a random mixture of columns holds them all."""
    rng = np.random.default_rng(0)
    effects = {name: rng.normal(size=own.shape) for name, own in fitted.group_effects.items()}
    zero = Predictors(np.zeros((1, design.rows)), None, 0.0)
    return fitted.effects.add(zero, design, Known([], lambda: effects, "estimated")).eta[0]


def _outside(
    model: Model, part: str, given: list[Floats], wanted: dict[str, Floats], constant: bool
) -> Iterator[str]:
    """The names of the wanted columns that the given ones, with any groups' intercepts, lack."""
    columns = _standardised([*given, *wanted.values()], constant)
    if part == MAIN:
        columns = model.likelihood.within(columns)
        if (informative := model.likelihood.informative_rows()) is not None:
            columns = columns * informative  # the larger fits the others perfectly as it is
    left = _residuals(columns[: len(given)], columns[len(given) :])
    yield from (name for name, size in zip(wanted, left, strict=True) if size > 1e-6)


def _standardised(columns: list[Floats] | Floats, centred: bool) -> Floats:
    x = np.array([np.asarray(column) for column in columns], float)
    floors = 1e-7 * np.linalg.norm(x, axis=1, keepdims=True) + 1e-300  # what centring leaves of 1
    x -= x.mean(axis=1, keepdims=True) * centred
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), floors)


def _residuals(given: Floats, wanted: Floats) -> Floats:
    """The length of what is left of each wanted row, after least squares on the given rows."""
    given = given[np.linalg.norm(given, axis=1) > 1e-8]
    if len(given):
        wanted = wanted - np.linalg.lstsq(given.T, wanted.T, 1e-10)[0].T @ given
    return np.linalg.norm(wanted, axis=1)


def _spans(given: Floats, wanted: Floats) -> bool:
    return bool((_residuals(*(_standardised(x, False) for x in (given, wanted))) < 1e-7).all())


def _same_groups(a: Grouping, b: Grouping) -> bool:
    return a.count == b.count and a.straddling(b) is None


def _blocks(term: RandomTerm) -> list[Floats]:
    """The columns of each run of correlated effects."""
    columns = term.matrix.dense(len(term.group.codes))
    return [columns[a:b] for a, b in pairwise(accumulate(term.blocks, initial=0))]


def _holds(large: RandomTerm, small: RandomTerm) -> bool:
    """Effects that may be correlated in the smaller model must be free to be so in the larger."""
    if not _same_groups(large.group, small.group):
        return False
    return all(any(_spans(given, own) for given in _blocks(large)) for own in _blocks(small))
