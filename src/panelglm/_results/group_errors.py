"""The uncertainty of the groups' random effects, which a fit keeps when it gives up its rows."""

from functools import partial

import numpy as np
import pandas as pd

from panelglm._design import Design, Floats
from panelglm._effects.cover import Cover
from panelglm._effects.known_groups import GroupCurvature, KnownGroups, group_curvature
from panelglm._effects.widening import widening
from panelglm._errors import ModelError, PanelGLMWarning, choose, warn
from panelglm._estimation.effects import Effects, Known
from panelglm._estimation.likelihood import Likelihood
from panelglm._results.fitted import Fitted, remembered

Curvatures = tuple[GroupCurvature, GroupCurvature | None]  # exact; and a file's, if that differs


def _at_modes(
    likelihood: Likelihood,
    effects: Effects,
    params: Floats,
    values: Floats,
    covariance: Floats | None,
) -> Curvatures:
    """Those for a file take the estimates' `covariance`."""
    family, parameters, rows = likelihood.family, likelihood.layout.parameters, likelihood.rows
    modes = likelihood.effects(params)
    known = Known(parameters.roots(values), lambda: modes, "estimated")
    at = effects.add(family.predictors(parameters, rows.design, values), rows.design, known)
    sums = partial(group_curvature, family, parameters, rows, at)
    if covariance is None:
        return sums(None), None
    held = sums(cover := Cover(rows.design, [len(own.labels) for own in parameters.covariances]))
    if not cover.hid:
        return held, None
    wider = widening(exact := sums(None), held, parameters, values, covariance, rows.design)
    return exact, held._replace(widening=wider)


@remembered
def effect_curvature(fitted: Fitted) -> GroupCurvature | None:
    """None without random effects, and in a fit of format 1."""
    return _curvature(fitted, False)


@remembered
def discreet_curvature(fitted: Fitted) -> GroupCurvature | None:
    """For a file. The same pass over the rows gives `effect_curvature`."""
    return effect_curvature(fitted) if fitted.held is None else _curvature(fitted, True)


def _curvature(fitted: Fitted, discreet: bool) -> GroupCurvature | None:
    if not fitted.parameters.covariances or fitted.held is None:
        return None
    model, solution = fitted.solved()

    def joined(parts: list[GroupCurvature]) -> GroupCurvature:
        """Partitions have one factor, so their cells are its groups."""
        (name,), join = parts[0].scores, model.data.joined_by_group
        products, wider = join([own.products for own in parts]), None
        scores = {name: join([own.scores[name] for own in parts])}
        if any(own.widening for own in parts):
            wider = {name: join([(own.widening or own.unwidened())[name] for own in parts])}
        return GroupCurvature(np.arange(len(products))[:, None], products, scores, wider)

    def merge(parts: list[Curvatures]) -> Curvatures:
        exact, differs = joined([own for own, _ in parts]), any(held for _, held in parts)
        return exact, joined([held or own for own, held in parts]) if differs else None

    covariance = (
        fitted.reference.sharpened(fitted.estimates.covariance.matrix) if discreet else None
    )
    arguments = fitted.effects, solution.params, fitted.estimates.values, covariance
    found: Curvatures = model.total("apply", _at_modes, *arguments, merge=merge)
    fitted.known[effect_curvature.__name__] = found[0]
    return found[1] or found[0]


def known_groups(fitted: Fitted, design: Design) -> KnownGroups | None:
    """A design without rows asks for the effects themselves."""
    if (curvature := effect_curvature(fitted)) is None:
        if design.rows and fitted.known.get("of_a_batch"):
            raise ModelError(
                "A saved batch lacks the errors of its groups' effects, so known groups have no "
                'interval; save that fit alone, from fits[key], or use effects="zero" or "average".'
            )
        return None
    known = KnownGroups(curvature, fitted.parameters, fitted.estimates.values, design)
    asked = [known.by_row] if design.rows else [own[:, 1:] for own in known.widening.values()]
    if any((own != 1).any() for own in asked):
        warn(
            PanelGLMWarning(
                "A saved file lacks the rows of small groups and cells, so the intervals and "
                "standard deviations of some known groups are wider than the original fit's; for "
                "those, use the original or a pickle of it."
            )
        )
    return known


def ranef(fitted: Fitted, statistic: str) -> dict[str, pd.DataFrame]:
    modes = fitted.effects.ranef(fitted.effect_frames)
    if choose("statistic", statistic, ("mode", "sd")) == "mode":
        return modes
    if (known := known_groups(fitted, fitted.recipe.outline())) is None:
        raise ModelError(
            "A file of format 1, or a saved batch, lacks the errors of the effects; fit that model "
            "again, and save it alone."
        )
    sds = known.sds()
    for own in fitted.parameters.covariances:
        sds[own.group][:, own.unidentified.diagonal()] = np.nan
    return {name: pd.DataFrame(sds[name], own.index, own.columns) for name, own in modes.items()}
