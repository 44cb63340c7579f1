"""Which covariance a fit gets, and the sandwiches: by independent units, or by clusters."""

import math
from functools import reduce
from typing import Any

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Mask
from panelglm._dummies import any_coded
from panelglm._errors import DataError, ModelError, PanelGLMWarning, listed
from panelglm._estimation.coded import part_columns
from panelglm._estimation.covariance import Covariance, Unmultiplied
from panelglm._estimation.data import Data, InMemory
from panelglm._estimation.effects import Effects
from panelglm._estimation.few_clusters import cr2, stacks_cr2
from panelglm._estimation.likelihood import Likelihood, Settings, family_by_row
from panelglm._estimation.lone_clusters import lone_directions
from panelglm._estimation.model import ENOUGH_CLUSTERS, Model
from panelglm._estimation.requests import CR2, LEVERAGE_POWERS
from panelglm._estimation.score_sums import (
    Names,
    PooledScores,
    ScoreSums,
    Way,
    combinations_of,
    count_informative,
    grouping_named,
    row_sums,
    sum_scores,
)
from panelglm._estimation.serial import serial_of
from panelglm._estimation.solve import Solution, some
from panelglm._families.base import Notice
from panelglm._kernels import EXPECTED, core
from panelglm._options import SAMPLING, Options
from panelglm._rows import ByFit, whole

MOST_LOSS = 1e9  # how many times its rounding a variance may lose on the user's scale
LARGER = 1.5  # the ratio of errors at which another factor takes the unit's place


def choose_covariance(
    model: Model, solution: Solution, df_resid: ByFit, dispersion: ByFit | None, void: bool
) -> tuple[Covariance, list[Notice]]:
    """The one that the options ask for, or else the default. A `void` fit has no errors to give."""
    family, effects, options, data = model.family, model.effects, model.options, model.data
    scale = dispersion if family.profiled and dispersion is not None else 1.0
    composite = effects.own_clusters(family, model.design)
    if void:
        return _own(model, solution, df_resid, scale, composite), []
    sampled = model.outcome.weight_type == SAMPLING and (options.vcov is None or bool(composite))
    units = model.default_clusters()
    implied = effects.always_clustered(model.design) if options.vcov in (None, CR2) else ()
    if not (options.robust or units or sampled or implied):
        covariance = _own(model, solution, df_resid, scale, composite)
        if not (composite and (lone := lone_directions(model.fork(), None, False, True))):
            return covariance, []
        missed, notices = _missed(model, solution, scale, lone, "cluster")
        return covariance._replace(unknown=missed), notices
    names = tuple(own.name for own in model.design.clusters) or implied
    stacks = effects.stacks_scores(family, model.design, units or model.design.clusters)
    stacks = stacks and (options.vcov != CR2 or stacks_cr2(model))
    if not (stacks or data.singles_out(True)):
        return _own(model, solution, df_resid, scale, composite), []  # each is made again, alone
    sandwich = Sandwich(model.fork(), solution, df_resid, scale)
    clustered, notices, chosen = sandwich.by_default(units) if units else (None, [], False)
    if clustered is not None and not some(np.logical_not(chosen)):
        return clustered._replace(by_default=not composite), notices
    if options.robust or sampled or implied:
        covariance, notices = sandwich.by(names)
        covariance = covariance._replace(by_default=not (options.robust or composite or implied))
    else:
        covariance = _own(model, solution, df_resid, scale, composite)
    if clustered is not None:  # stacked fits, of which some have too few units
        covariance.matrix[chosen] = clustered.matrix[chosen]
        counts = {name: count * chosen for name, count in clustered.clusters.items()}
        df = np.where(chosen, clustered.df, covariance.df)
        covariance = covariance._replace(df=df, clusters=counts, by_default=True)
    return covariance, notices


def _own(
    model: Model, solution: Solution, df_resid: ByFit, dispersion: ByFit, composite: dict[str, int]
) -> Covariance:
    own = model.effects.covariance(model.fork() if composite else model, solution)
    matrix = core.congruent(model.layout.transform, own)
    if model.family.profiled:
        by_fit = matrix.T
        by_fit *= dispersion
    factored = None
    if cancels(model, solution):
        factored = Unmultiplied(model.layout.transform, _symmetric(own) * dispersion)
    if not composite:
        df = df_resid if model.family.profiled else math.inf
        return Covariance(matrix, df, {}, factored=factored)
    count: int = whole(model.total("apply", _count_own_groups))
    return Covariance(matrix, count - 1, dict.fromkeys(composite, count), factored=factored)


def _symmetric(sandwich: Floats) -> Floats:
    """Its rounding cancels between the triangles, but a factorisation reads only one of them."""
    return (sandwich + sandwich.T) / 2


def cancels(model: Model, solution: Solution) -> bool:
    """Whether a single fit's columns are far from zero or nearly collinear."""
    if solution.inverse.ndim > 2:
        return False
    return any(
        own.mixture is not None
        or (own.recoding is not None and own.recoding.origins)
        or max(map(abs, (own.centre * own.scale).tolist()), default=0.0) ** 2
        > MOST_LOSS * solution.least_pivot
        for own in model.layout.bases.values()
    )


class Sandwich:
    """The robust covariances of a fit, or of stacked fits. `dispersion` is 1 if there is none."""

    def __init__(
        self, model: Model, solution: Solution, df_resid: ByFit, dispersion: ByFit
    ) -> None:
        self.model, self.solution = model, solution
        self.df_resid, self.dispersion = df_resid, dispersion

    def by(self, names: Names) -> tuple[Covariance, list[Notice]]:
        """By those clusters, or without any by the model's independent units."""
        data = self.model.data
        if data.singles_out(self.df_resid < 1):
            raise DataError(
                "A robust covariance needs more rows than parameters, not counting rows that are "
                'predicted perfectly; use fewer terms, or vcov="model".'
            )
        [sums] = self._sums([names])
        covariance, notices = self._finished(names, sums)
        if len(names) == 1 and _is_void(data, covariance, sums):
            raise DataError(
                f"Too few clusters: the terms fit each cluster of {names[0]!r} exactly, so every "
                'standard error would be zero; use finer clusters, or vcov="model" in place of '
                "cluster=."
            )
        if self.model.options.vcov == CR2:
            covariance = self._for_few_clusters(covariance, names[0])
        return covariance, notices

    def _for_few_clusters(self, plain: Covariance, name: str) -> Covariance:
        """A shape keeps its plain sandwich. Predictions get the fewest degrees of freedom."""
        model, factored, count = self.model, plain.factored, self.model.parameters.count
        clusters = grouping_named(model.design, name)
        block, reference = cr2(model, self.solution, clusters, factored is not None)
        size, given = block.shape[-1], plain.matrix if factored is None else factored.inner
        matrix = np.zeros_like(given)
        matrix[..., :size, :size], matrix[..., size:, size:] = block, given[..., size:, size:]
        if factored is not None:
            factored = factored._replace(inner=matrix)
            matrix = core.congruent(*factored)
        each = reference.each(np.eye(count)[~plain.lacks(np.eye(count))])
        df = _plain(np.minimum(each.min(axis=-1, initial=np.inf), plain.df))
        plain = plain._replace(matrix=matrix, factored=factored)
        return plain._replace(df=df, name=CR2, reference=reference)

    def by_default(
        self, units: tuple[Grouping, ...]
    ) -> tuple[Covariance | None, list[Notice], ByFit]:
        """By the unit, if any of these qualifies; and in which stacked fits it does."""
        data, panel = self.model.data, self.model.design.panel
        declared = panel is not None and units[0].name == panel.name
        choices: list[Names] = [(own.name,) for own in (units[:1] if declared else units)]
        usable, chosen = [], False
        for names, sums in zip(choices, self._sums(choices), strict=True):
            chosen = (sums.ways[0].clusters >= ENOUGH_CLUSTERS) & (self.df_resid >= 1)
            usable += [(names, sums)] * some(chosen)
        if declared and len(units) > 1 and data.singles_out(np.logical_not(chosen)):
            return self.by_default(units[1:])
        if not usable:
            return None, [], False
        if len(choices) > 1:  # which stacked fits never have
            usable.sort(key=lambda own: -own[1].ways[0].clusters)
            chosen = True
        found = self._finished(*usable[0], chosen)
        if _is_void(data, found[0], usable[0][1]):
            return None, [], False
        return *(self._most_cautious(found, usable) if usable[1:] else found), chosen

    def _most_cautious(
        self, first: tuple[Covariance, list[Notice]], usable: list[tuple[Names, ScoreSums]]
    ) -> tuple[Covariance, list[Notice]]:
        """That of the first factor, unless another gives some term a much larger error."""
        variances = [self._matrix(*own).diagonal()[: self.model.parameters.count] for own in usable]
        known = variances[0] > 0
        if first[0].unknown is not None:
            known &= ~first[0].unknown[: len(known)].any(axis=1)
        ratios = [(own[known] / variances[0][known]).max(initial=0.0) for own in variances]
        for k in np.argsort(ratios)[::-1]:
            # A factor that leaves a term without an error is no unit.
            if ratios[k] >= LARGER**2 and (other := self._finished(*usable[k]))[0].unknown is None:
                return other
        return first

    def _sums(self, choices: list[Names]) -> list[ScoreSums]:
        model, parted = self.model, not isinstance(self.model.data, InMemory)
        options = model.options._replace(reml=model.restricted)
        arguments = self.solution, model.settings, options, choices, parted
        return model.total("apply", _score_sums, model.effects, *arguments, merge=_merge_each)

    def _matrix(self, names: Names, sums: ScoreSums) -> Floats:
        """The covariance of the parameters."""
        meat = _meat(self.model, self.df_resid, names, sums)
        return core.congruent(self.model.layout.transform @ self.solution.inverse, meat)

    def _inner(self, names: Names, sums: ScoreSums) -> Floats:
        """That of a single fit's params."""
        meat = _meat(self.model, self.df_resid, names, sums)
        return _symmetric(core.congruent(self.solution.inverse, meat))

    def _described(
        self, names: Names, sums: ScoreSums, chosen: ByFit
    ) -> tuple[Covariance, list[Notice]]:
        """Without its matrix."""
        model, none = self.model, np.empty(0)
        if names:
            counts = {name: way.clusters for name, way in zip(names, sums.ways, strict=False)}
            notices = [n for own in counts.items() for n in _check_enough(model, *own, 0, chosen)]
            fewest = reduce(np.minimum, counts.values())
            return Covariance(none, _plain(fewest - 1), counts), notices
        vcov, units = model.options.vcov, sums.ways[0].clusters
        if (serial := serial_of(vcov)) is not None:
            return Covariance(none, units - 1, {}, serial.describe(model.rows)), []
        name = f"robust ({vcov if model.options.robust else 'sampling weights'})"
        if sums.group is None:
            return Covariance(
                none, self.df_resid if model.family.profiled else math.inf, {}, name
            ), []
        least = (sums.observations - self.df_resid + 1) * (vcov == "HC1")
        notices = _check_enough(model, sums.group, units, least, chosen)
        return Covariance(none, units - 1, {}, f"{name} over the groups of {sums.group}"), notices

    def _lone(self, names: Names, sums: ScoreSums, chosen: ByFit) -> list[Floats]:
        """The directions that only one cluster identifies."""
        model, found = self.model, []
        for name, way in zip(names or (None,), sums.ways, strict=False):
            # A lone cluster leaves no score at all, unless absorbed factors cross the clusters.
            absorbed = len(model.design.absorbed)
            sure = not absorbed or (absorbed == len(sums.nested) and len(names) == 1)
            suspect: ByFit = True
            if sure and not _is_corrected(model.effects, model.settings):
                suspect = self._lacks_scores(way.products)
            elif sure and way.half is not None:  # at corrected estimates it leaves the only one
                suspect = self._lacks_scores(way.half) | self._lacks_scores(way.products - way.half)
            suspect = suspect if suspect is True else suspect & chosen
            found += lone_directions(model, name, not names and sums.group is None, suspect)
        return found

    def _lacks_scores(self, products: Floats) -> ByFit:
        """Whether they are next to nothing in some direction of the coefficients."""
        own = np.s_[..., : self.model.layout.coefficients, : self.model.layout.coefficients]
        information = self.solution.information[own]
        least_share = 1e-5 * self.dispersion
        if products.ndim == 3:
            return ~core.exceeds(products[own], information, np.full(len(products), least_share))
        try:
            np.linalg.cholesky(products[own] - information * least_share)
        except np.linalg.LinAlgError:
            return True
        return False

    def _finished(
        self, names: Names, sums: ScoreSums, chosen: ByFit = True
    ) -> tuple[Covariance, list[Notice]]:
        model, solution = self.model, self.solution
        covariance, notices = self._described(names, sums, chosen)
        matrix, unknown, factored = self._matrix(names, sums), None, None
        if lone := self._lone(names, sums, chosen):
            unit = "cluster" if names else "unit"
            unknown, doubts = _missed(model, solution, self.dispersion, lone, unit)
            notices += doubts
        if cancels(model, solution):
            factored = Unmultiplied(model.layout.transform, self._inner(names, sums))
        diagonal = np.einsum("...jj->...j", matrix)
        if len(names) < 2:
            diagonal[diagonal < 0] = 0.0  # rounding
        elif model.data.singles_out((diagonal < 0).any(axis=-1)):
            # Raising the eigenvalues would tie every error to the other columns' origins and units.
            why = (
                f"{'two' if len(names) == 2 else 'three'}-way clustering gave a negative variance; "
                "with few clusters, cluster by one column"
            )
            notices += _no_errors(model, diagonal < 0, why)
        return covariance._replace(matrix=matrix, unknown=unknown, factored=factored), notices


def _missed(
    model: Model, solution: Solution, dispersion: float, lone: list[Floats], unit: str
) -> tuple[Floats, list[Notice]]:
    """The lone directions in the parameters, each as long as the model's own standard error."""
    roots, transform = np.array(lone).T, model.layout.transform
    sizes = np.abs(np.einsum("ji,ji->i", solution.information @ roots, roots))
    roots *= np.sqrt(dispersion / np.maximum(sizes, 1e-100 * (dispersion or 1.0)))
    missed = transform @ roots
    # What rounding leaves in the other coefficients must not count against them.
    noise = 1e-6 * np.outer(np.linalg.norm(transform, axis=1), np.linalg.norm(roots, axis=0))
    missed[np.abs(missed) < noise] = 0.0
    why = f"only one {unit} identifies them, and a sandwich needs several"
    if not model.effects.own_clusters(model.family, model.design):
        why += '; vcov="model" gives the model\'s own errors'
    return missed, _no_errors(model, missed, why)


def _no_errors(model: Model, unknown: Floats | Mask, why: str) -> list[Notice]:
    names = [n for n, row in zip(model.parameters.names, unknown, strict=False) if row.any()]
    return [PanelGLMWarning(f"No standard error (NaN) for {listed(names)}: {why}.")] * bool(names)


def _plain(count: ByFit) -> ByFit:
    return count.item() if isinstance(count, np.generic) else count


def _score_sums(
    likelihood: Likelihood,
    effects: Effects,
    solution: Solution,
    settings: Settings,
    options: Options,
    choices: list[Names],
    parted: bool,
) -> list[ScoreSums]:
    names = {name for own in choices for name in own}
    rows, serial = likelihood.rows, serial_of(options.vcov) is not None
    unscaled = serial or options.vcov in (None, "HC0", "HC1", CR2)
    pooled = unscaled and effects.has_leverages and not rows.design.has_codes
    if pooled and not (names or serial) and rows.copies is None:
        return [row_sums(likelihood, solution.params)]
    scores: Any
    if pooled and (serial or all(choices)):
        scores, units = PooledScores(likelihood, solution.params), None
    elif settings.equations is not None:
        scores, units = settings.equations.scores(likelihood, names)
    else:
        scores, units = likelihood.scores_within(solution.params, settings, names)
    if options.vcov in LEVERAGE_POWERS:
        left = 1 - _leverages(likelihood, solution, options.vcov)
        scores = scores * (left ** -LEVERAGE_POWERS[options.vcov])[:, None]
    if serial:
        return [_serial_sums(likelihood, options, scores, units)]
    # The likelihood's scores do not sum to zero at REML's variances.
    centred, corrected = bool(options.reml), _is_corrected(effects, settings)
    return [
        sum_scores(likelihood, scores, units, own, parted, centred, corrected) for own in choices
    ]


def _is_corrected(effects: Effects, settings: Settings) -> bool:
    """Whether the estimates lie off the likelihood's maximum."""
    return not effects.maximises or settings.jeffreys is not None or settings.penalty is not None


def _serial_sums(
    likelihood: Likelihood, options: Options, scores: Floats, units: Grouping | None
) -> ScoreSums:
    """The periods take the place of clusters in the small-sample factor."""
    serial, design = serial_of(options.vcov), likelihood.rows.design
    assert serial is not None
    assert design.periods is not None
    if units is not None:
        raise ModelError(
            f'vcov="{options.vcov}" needs a score for each row, but this model has one for each '
            f"{units.name}; use cluster=, which allows any correlation within it."
        )
    periods = count_informative(likelihood, design.periods)
    if np.all(periods < 2):  # a stacked fit gets no finite covariance, and says so alone
        raise DataError(f'vcov="{options.vcov}" needs two periods or more; use "HC1".')
    rows = likelihood.rows
    way = Way(serial.products(rows, scores), periods)
    count = rows.observations(likelihood.informative_rows())
    return ScoreSums((way,), np.zeros(0), 0.0, count, {}, None)


def _merge_each(parts: list[list[ScoreSums]]) -> list[ScoreSums]:
    return [ScoreSums.merge(list(own)) for own in zip(*parts, strict=True)]


def _is_void(data: Data, covariance: Covariance, sums: ScoreSums) -> bool:
    """Whether every cluster's score is zero, and not because a few of them stand alone."""
    if not data.singles_out(sums.ways[0].products.trace(0, -2, -1) < 1e-14 * sums.squares):
        return False
    return covariance.unknown is None or covariance.unknown.shape[1] >= covariance.df


def meat(model: Model, df_resid: int, scores: Any, units: Grouping | None, names: Names) -> Floats:
    """The covariance of the scores' total, by those clusters, with its small-sample factors."""
    if serial_of(model.options.vcov) is not None:
        return _meat(
            model, df_resid, (), _serial_sums(model.likelihood, model.options, scores, units)
        )
    return _meat(model, df_resid, names, sum_scores(model.likelihood, scores, units, names))


def _meat(model: Model, df_resid: ByFit, names: Names, sums: ScoreSums) -> Floats:
    size, parts, common = sums.observations, [], 1.0
    if names and model.family.linear and model.effects.independent_rows:
        spent = size - df_resid - sum(levels - 1 for levels in sums.nested.values())
        common = (size - 1) / (size - np.maximum(spent, model.layout.size))
    signs = [(-1) ** (len(own) - 1) for own in combinations_of(names)] or [1]
    for sign, (products, count, *_) in zip(signs, sums.ways, strict=True):
        if len(names) == 3:  # as in fixest; two ways have a factor each, as in sandwich
            count = reduce(np.minimum, [way.clusters for way in sums.ways])
        factor = count / (count - 1) if names or not model.options.robust else 1.0
        if serial_of(model.options.vcov) is not None:
            factor = count / (count - 1) * (size - 1) / df_resid
        if model.options.vcov == "HC1":
            factor = count / (count - size + df_resid)
        parts.append(products * np.asarray(sign * factor * common)[..., None, None])
    total: Floats = reduce(np.add, parts)
    if not len(sums.total):
        return total
    less_mean = np.broadcast_to(np.eye(len(total.T)), total.shape)[..., :-1, :].copy()
    less_mean[..., -1] = -sums.total[..., :-1] / sums.total[..., -1:]
    return core.congruent(less_mean, total)


def _count_own_groups(likelihood: Likelihood) -> int:
    grouping = likelihood.rows.design.groupings[0]
    return count_informative(likelihood, grouping, likelihood.group_copies())


def _check_enough(
    model: Model, name: str, count: ByFit, least: ByFit, chosen: ByFit
) -> list[Notice]:
    # A factor counts once, so that dummies for years or for the clusters themselves are allowed.
    terms = len(model.design.main.terms) + model.layout.bases[MAIN].intercept
    fewest = 3 if terms > 1 else 2  # two clusters' scores are a vector and its negative
    if model.data.singles_out(((count < fewest) | (count < least)) & chosen):
        raise DataError(
            f"Too few clusters: {name!r} has {count} that carry information, and this model's "
            f"covariance needs at least {max(least, fewest)}; use finer clusters, fewer terms or "
            'vcov="model".'
        )
    if not model.data.singles_out((count <= terms) & chosen):
        return []
    rough = PanelGLMWarning(
        f"{name!r} has only {count} informative clusters for {terms} terms, so the standard errors "
        f"are rough, and no test can cover {count} or more coefficients."
    )
    return [rough]


def _leverages(likelihood: Likelihood, solution: Solution, vcov: str) -> Floats:
    """Of one copy of each row."""
    rows, basis = likelihood.rows, likelihood.layout.bases[MAIN]
    predictors = likelihood.predictors(solution.params)
    weights = rows.weights if rows.copies is None else rows.weights_of_one
    d2 = family_by_row(likelihood).derivatives(rows.y, weights, predictors, EXPECTED)[2]
    size = basis.intercept + len(basis.centre)
    inverse = solution.inverse[..., :size, :size]
    if rows.starts is None and any_coded(likelihood.columns):
        leverages: Floats = -d2[0] * part_columns(likelihood, MAIN).forms(inverse, len(rows.y))
    else:
        columns = basis.standardised(rows.design.main.columns) if len(basis.centre) else ()
        x = np.reshape([*[np.ones(len(rows.y))] * basis.intercept, *columns], (-1, len(rows.y)))
        if rows.starts is not None:  # a fit with a leverage of 1 gets NaN, and says so alone
            forms = (
                np.einsum("ji,ji->i", rows.by_row(inverse[:, j]), x) * own
                for j, own in enumerate(x)
            )
            leverages = -d2[0] * reduce(np.add, forms)
            return np.where(leverages > 1 - 1e-8, np.nan, leverages)
        leverages = -d2[0] * np.einsum("ji,ji->i", inverse @ x, x)
    if (exact := int((leverages > 1 - 1e-8).sum())) > 0:
        raise DataError(
            f'vcov="{vcov}" is undefined, because {exact} row(s) have leverage 1 (as the only row '
            'of a level does); drop them, or use "HC1".'
        )
    return leverages
