"""Which covariance a fit gets, and the sandwiches: by independent units, or by clusters."""

import math
from typing import NamedTuple

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Ints
from panelglm._errors import DataError, ModelError, PanelGLMWarning, choose, listed
from panelglm._estimation.covariance import Covariance
from panelglm._estimation.likelihood import Likelihood, Settings
from panelglm._estimation.lone_clusters import lone_directions
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution
from panelglm._families.base import Notice
from panelglm._kernels import EXPECTED, core
from panelglm._options import SAMPLING
from panelglm._rows import ByFit, whole

LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}


def check_request(model: Model) -> None:
    """Raise for a covariance that the model does not have, before the work of fitting it."""
    options, clusters = model.options, model.design.clusters
    if options.cluster is not None:
        if options.vcov is not None:
            raise ModelError("cluster= gives a robust covariance already; leave out vcov=.")
        names = [options.cluster] if isinstance(options.cluster, str) else list(options.cluster)
        if not len(names) == len({grouping.name for grouping in clusters}) in (1, 2):
            raise ModelError(f"cluster must name one column or two different ones, not {names!r}.")
        return
    vcov = choose("vcov", options.vcov, ("model", "HC0", "HC1", *LEVERAGE_POWERS))
    if vcov in LEVERAGE_POWERS and not (model.effects.has_leverages and model.family.has_deviance):
        raise ModelError(
            f'vcov="{options.vcov}" needs the leverages of a pooled GLM; use "HC0", "HC1" or '
            "cluster=."
        )


def choose_covariance(
    model: Model, solution: Solution, df_resid: ByFit, dispersion: ByFit | None
) -> tuple[Covariance, list[Notice]]:
    """The one that the options ask for, or else the default."""
    family, effects, options = model.family, model.effects, model.options
    composite = effects.own_clusters(family, model.design)
    scale = dispersion if family.profiled and dispersion is not None else 1.0
    sampled = model.outcome.weight_type == SAMPLING and (options.vcov is None or bool(composite))
    if options.robust or (sampled and model.data.singles_out(True)):
        covariance, notices = sandwich(model.fork(), solution, df_resid, scale)
        return covariance._replace(by_default=not (options.robust or composite)), notices
    own = effects.covariance(model.fork() if composite else model, solution)
    matrix = core.congruent(model.layout.transform, own)
    if family.profiled:
        matrix.T[...] *= scale
    if not composite:
        return Covariance(matrix, df_resid if family.profiled else math.inf, {}), []
    count: int = whole(model.total("apply", _count_own_groups))
    return Covariance(matrix, count - 1, dict.fromkeys(composite, count)), []


def sandwich(
    model: Model, solution: Solution, df_resid: int, dispersion: float
) -> tuple[Covariance, list[Notice]]:
    """By the design's clusters if it has any, and else by the model's independent units."""
    design, bread, transform = model.design, solution.inverse, model.layout.transform
    if df_resid < 1:
        raise DataError(
            'A robust covariance needs more rows than parameters; use fewer terms, or vcov="model".'
        )
    if design.clusters:
        inner, covariance, notices, exact = _by_clusters(model, solution, df_resid)
        lone = [v for own in design.clusters for v in _lone_in(model, own)]
        if exact and not (lone and (len(lone) < covariance.df or not model.options.robust)):
            raise DataError(
                f"Too few clusters: the terms fit each cluster of {design.clusters[0].name!r} "
                "exactly, so every standard error would be zero; use finer clusters, or "
                'vcov="model" in place of cluster=.'
            )
    else:
        inner, covariance, notices, by_row = _by_units(model, solution, df_resid)
        lone = lone_directions(model, None, by_row)
    matrix, unknown = core.congruent(transform, inner), []
    if lone:
        roots = np.array(lone).T
        sizes = np.abs(np.einsum("ji,ji->i", solution.information @ roots, roots))
        roots /= np.sqrt(np.maximum(sizes / dispersion, 1e-100))
        unknown.append(transform @ roots)
        # What rounding leaves in the other coefficients must not count against them.
        noise = 1e-6 * np.outer(np.linalg.norm(transform, axis=1), np.linalg.norm(roots, axis=0))
        unknown[0][np.abs(unknown[0]) < noise] = 0.0
        why = "only one cluster identifies" if design.clusters else "only one unit identifies"
        advice = 'A sandwich needs several; vcov="model" gives the model\'s own errors'
        notices += _no_errors(model, unknown[0], f"{why} them. {advice}")
    if len(design.clusters) == 2 and (negative := matrix.diagonal() < 0).any():
        sizes, axes = np.linalg.eigh(inner)
        root = transform @ axes * np.sqrt(sizes.clip(0))
        matrix = root @ root.T
        plain = np.abs(core.congruent(transform, bread).diagonal()) * dispersion
        unknown.append(np.diag(np.sqrt(plain + matrix.diagonal()))[:, negative])
        why = (
            "two-way clustering gave a negative variance. For the other terms the covariance's "
            "negative eigenvalues are set to zero; with few clusters, cluster by one column"
        )
        notices += _no_errors(model, unknown[-1], why)
    np.fill_diagonal(matrix, matrix.diagonal().clip(0))  # rounding, where it is zero
    missed = np.hstack(unknown) if unknown else None
    return covariance._replace(matrix=matrix, unknown=missed), notices


def _lone_in(model: Model, clusters: Grouping) -> list[Floats]:
    copied = _copies(model.likelihood, clusters.name) is not None
    return lone_directions(model, None if copied else clusters, False)


def _no_errors(model: Model, unknown: Floats, why: str) -> list[Notice]:
    names = [n for n, row in zip(model.parameters.names, unknown, strict=False) if row.any()]
    return [PanelGLMWarning(f"No standard error (NaN) for {listed(names)}: {why}.")] * bool(names)


def meat(model: Model, df_resid: int, scores: Floats, units: Grouping | None) -> Floats:
    """The covariance of the scores' total, with its small-sample factors."""
    if model.design.clusters:
        return _cluster_meat(model, df_resid, scores, units)
    sums = _unit_sums(model.likelihood, scores, units)
    return sums.products * _unit_factor(model, sums, df_resid)


def _count(likelihood: Likelihood, codes: Ints, copies: Floats | None = None) -> int:
    """The groups that have an informative row, each as often as it has copies."""
    present = np.bincount(codes, likelihood.informative_rows()) > 0
    return int(present.sum()) if copies is None else whole(copies @ present)


def _count_own_groups(likelihood: Likelihood) -> int:
    return _count(likelihood, likelihood.rows.design.groupings[0].codes, likelihood.group_copies())


def _check_enough(model: Model, name: str, count: int, least: int = 0) -> list[Notice]:
    # A factor counts once, so that dummies for years or for the clusters themselves are allowed.
    terms = len(model.design.main.terms) + model.layout.bases[MAIN].intercept
    needed = max(least, 3 if terms > 1 else 2)  # two clusters' scores are a vector and its negative
    if count < needed:
        raise DataError(
            f"Too few clusters: {name!r} has {count} that carry information, and this model's "
            f'covariance needs at least {needed}; use finer clusters, fewer terms or vcov="model".'
        )
    rough = PanelGLMWarning(
        f"{name!r} has only {count} informative clusters for {terms} terms, so the standard errors "
        f"are rough, and no test can cover {count} or more coefficients."
    )
    return [rough] if count <= terms else []


# By the model's independent units: rows, strata, or the groups of a random term.


class UnitSums(NamedTuple):
    """Over the units that carry information, each as often as it has copies."""

    products: Floats  # of their scores
    total: Floats
    units: int
    observations: int  # in them
    group: str | None  # None for rows

    @classmethod
    def merge(cls, parts: list["UnitSums"]) -> "UnitSums":
        *sums, groups = zip(*parts, strict=True)
        return cls._make([*map(sum, sums), groups[0]])


def _unit_sums(likelihood: Likelihood, scores: Floats, units: Grouping | None) -> UnitSums:
    copies = likelihood.rows.copies
    count = observations = likelihood.rows.observations(likelihood.informative_rows())
    if units is not None:
        copies = likelihood.group_copies()
        count = _count(likelihood, units.codes, copies)
    each = scores if copies is None else scores / copies[:, None]
    group = None if units is None else units.name
    return UnitSums(scores.T @ each, scores.sum(axis=0), count, observations, group)


def _own_unit_sums(
    likelihood: Likelihood, solution: Solution, settings: Settings, vcov: str | None
) -> UnitSums:
    scores, units = likelihood.scores(solution.params, settings)
    if vcov in LEVERAGE_POWERS:
        scores /= ((1 - _leverages(likelihood, solution, vcov)) ** LEVERAGE_POWERS[vcov])[:, None]
    return _unit_sums(likelihood, scores, units)


def _unit_factor(model: Model, sums: UnitSums, df_resid: int) -> float:
    if model.options.vcov == "HC1":
        return sums.units / (sums.units - sums.observations + df_resid)
    return 1.0 if model.options.robust else sums.units / (sums.units - 1)


def _by_units(
    model: Model, solution: Solution, df_resid: int
) -> tuple[Floats, Covariance, list[Notice], bool]:
    """The params' covariance; its description; any doubts; and whether the units are rows."""
    vcov, notices = model.options.vcov, []
    sums = model.total(
        "apply", _own_unit_sums, solution, model.settings, vcov, merge=UnitSums.merge
    )
    name = f"robust ({vcov if model.options.robust else 'sampling weights'})"
    df, products = df_resid if model.family.profiled else math.inf, sums.products
    if sums.group is not None:
        least = (sums.observations - df_resid + 1) * (vcov == "HC1")
        notices = _check_enough(model, sums.group, sums.units, least)
        name, df = f"{name} over the groups of {sums.group}", sums.units - 1
    if model.options.reml:  # the likelihood's scores do not sum to zero at REML's variances
        products = products - np.outer(sums.total, sums.total) / sums.units
    inner = solution.inverse @ products @ solution.inverse * _unit_factor(model, sums, df_resid)
    return inner, Covariance(inner, df, {}, name), notices, sums.group is None


def _leverages(likelihood: Likelihood, solution: Solution, vcov: str) -> Floats:
    """Of one copy of each row."""
    rows, basis = likelihood.rows, likelihood.layout.bases[MAIN]
    predictors = likelihood.predictors(solution.params)
    weights = rows.weights if rows.copies is None else rows.weights_of_one
    d2 = likelihood.family.derivatives(rows.y, weights, predictors, EXPECTED)[2]
    columns = basis.standardised(rows.design.main.columns) if len(basis.centre) else ()
    x = np.reshape([*[np.ones(len(rows.y))] * basis.intercept, *columns], (-1, len(rows.y)))
    leverages = -d2[0] * np.einsum("ji,ji->i", solution.inverse[: len(x), : len(x)] @ x, x)
    if (exact := int((leverages > 1 - 1e-8).sum())) > 0:
        raise DataError(
            f'vcov="{vcov}" is undefined, because {exact} row(s) have leverage 1 (as the only row '
            'of a level does); drop them, or use "HC1".'
        )
    return leverages


# By clusters, one way or two.


def _copies(likelihood: Likelihood, cluster: str) -> Floats | None:
    """Where the clusters are the very groups that weights copy, each copy is a cluster."""
    own = any(grouping.name == cluster for grouping in likelihood.rows.design.groupings)
    return likelihood.group_copies() if own else None


def _by_clusters(
    model: Model, solution: Solution, df_resid: int
) -> tuple[Floats, Covariance, list[Notice], bool]:
    """As `_by_units`; but the last says whether every cluster's score is zero."""
    likelihood, bread = model.likelihood, solution.inverse
    scores, units = likelihood.scores(solution.params, model.settings)
    counts, notices = {}, []
    for cluster in model.design.clusters:
        if units is not None and (group := units.straddling(cluster)) is not None:
            raise DataError(
                f"Each group of {units.name!r} must lie within one cluster, but {units.name} = "
                f"{units.labels[group]} has rows in several of {cluster.name!r}; cluster by "
                f"{units.name!r} or by something coarser."
            )
        counts[cluster.name] = _count(likelihood, cluster.codes, _copies(likelihood, cluster.name))
        notices += _check_enough(model, cluster.name, counts[cluster.name])
    if model.options.reml:  # as for the units
        scores = scores - scores.mean(axis=0)
    inner = bread @ _cluster_meat(model, df_resid, scores, units) @ bread
    exact = len(counts) == 1 and np.trace(inner) < 1e-14 * ((scores @ bread) ** 2).sum()
    return inner, Covariance(inner, min(counts.values()) - 1, counts), notices, bool(exact)


def _cluster_meat(model: Model, df_resid: int, scores: Floats, units: Grouping | None) -> Floats:
    design, likelihood = model.design, model.likelihood
    ways = [(1, own.codes, _copies(likelihood, own.name)) for own in design.clusters]
    if len(ways) == 2:
        pairs = ways[0][1] * design.clusters[1].count + ways[1][1]
        copied = [way for way in ways if way[2] is not None]  # the pairs are then these groups
        both = copied[0][1:] if copied else (np.unique(pairs, return_inverse=True)[1], None)
        ways.append((-1, *both))
    total = np.zeros((scores.shape[1],) * 2)
    for sign, codes, copies in ways:
        count = _count(likelihood, codes, copies)
        sums = _sums(scores, codes if units is None else units.owners(codes))
        each = sums if copies is None else sums / copies[:, None]
        total += sums.T @ each * (sign * count / (count - 1))
    if model.family.linear and units is None:
        size = likelihood.rows.observations(likelihood.informative_rows())
        nested = sum(
            _count(likelihood, absorbed.codes) - 1
            for absorbed in design.absorbed
            if any(absorbed.straddling(cluster) is None for cluster in design.clusters)
        )
        total *= (size - 1) / (size - max(size - df_resid - nested, model.layout.size))
    return total


def _sums(scores: Floats, codes: Ints) -> Floats:
    from scipy.sparse import csc_array

    return csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1))) @ scores
