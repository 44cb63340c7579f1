"""How much wider a file's intervals must be, for the rows that its sums by group hide."""

import numpy as np

from panelglm._design import Design, Floats
from panelglm._effects.known_groups import GroupCurvature, KnownGroups
from panelglm._errors import ModelError
from panelglm._parameters import Parameters

AT_ONCE = 2**17  # numbers in the gradients of a chunk of rows
STEPS = 64  # in a doubling; further digits would tell of the rows
ROUNDING = 1e-9


def widening(
    exact: GroupCurvature,
    discreet: GroupCurvature,
    parameters: Parameters,
    values: Floats,
    covariance: Floats,
    design: Design,
) -> dict[str, Floats]:
    """See `GroupCurvature.widening`. It is NaN if either has no peak."""
    found = exact.unwidened()
    sums = ([own.products, *own.scores.values()] for own in (exact, discreet))
    if all(map(_agree, *sums)):
        return found
    try:
        wanted, held = (KnownGroups(own, parameters, values, design) for own in (exact, discreet))
    except ModelError:
        return {name: own * np.nan for name, own in found.items()}

    def spread(moves: Floats) -> Floats:
        return np.abs(np.einsum("...j,...j->...", moves @ covariance, moves))

    sds = wanted.sds(), held.sds()
    places = held.numbering.by_term(np.arange(held.numbering.size))
    for own, index in zip(parameters.covariances, places, strict=True):
        variance, held_variance = (each[own.group] ** 2 for each in sds)
        runs = (index[some] for some in _runs(len(index), index[0].size * len(values)))
        missed = np.vstack(
            [spread(own.transform @ (wanted.moves[at] - held.moves[at])) for at in runs]
        )
        found[own.group][:, 0] = _most(variance, held_variance, missed).max(axis=1)  # each alone
        found[own.group][:, 1:] = _most(variance, held_variance, 0 * missed)
    # A row's smallest group answers for it, so that a few rows do not widen a large one.
    smallest = np.argmin([np.bincount(own.codes)[own.codes] for own in design.groupings], axis=0)
    changed = np.flatnonzero(
        np.any([found[own.name][own.codes, 0] > 1 for own in design.groupings], axis=0)
    )
    for rows in (changed[some] for some in _runs(len(changed), len(values))):
        for slopes in np.eye(held.predictors.max() + 1)[..., None]:
            (moves, variance, _), (held_moves, held_variance, _) = (
                own.errors(slopes, rows) for own in (wanted, held)
            )
            ratios = _most(variance, held_variance, spread(moves - held_moves))
            for k, group in enumerate(design.groupings):
                answered = np.where(smallest[rows] == k, ratios, 1.0)
                np.maximum.at(found[group.name][:, 0], group.codes[rows], answered)
    return found


def _runs(count: int, width: int) -> list[slice]:
    length = 1 + AT_ONCE // width
    return [slice(first, first + length) for first in range(0, count, length)]


def _agree(a: Floats, b: Floats) -> bool:
    return all(np.allclose(a[own], b[own], 1e-12, 0.0) for own in _runs(len(a), a[0].size))


def _most(variance: Floats, held: Floats, missed: Floats) -> Floats:
    """The largest ratio of a prediction's variance to the file's, rounded up; 1 if they agree.

    The parameters add some a^2 to the one that is `held`, and at most (a + sqrt(missed))^2 to the
    true one. The ratio's maximum over a, so over all values of the columns, is an eigenvalue.
    """
    ratio, share = (variance + 1e-200) / (held + 1e-200), missed / (held + 1e-200)
    middle = (1 + ratio + share) / 2
    most = middle + np.sqrt(np.abs(middle - np.sqrt(ratio))) * np.sqrt(middle + np.sqrt(ratio))
    differs = (np.abs(ratio - 1) > ROUNDING) | (share > ROUNDING**2)
    return np.asarray(2 ** (np.floor(STEPS * np.log2(most) + 1).clip(1) * differs / STEPS))
