"""Sandwich covariances: heteroskedasticity-consistent, and clustered one way or two."""

from typing import NamedTuple

import numpy as np

from panelglm._design import MAIN, Floats, Grouping, Ints
from panelglm._errors import DataError, ModelError, PanelGLMWarning, choose
from panelglm._estimation.model import Model
from panelglm._estimation.solve import Solution
from panelglm._families.base import Notice
from panelglm._kernels import EXPECTED, core


class Sandwich(NamedTuple):
    matrix: Floats
    name: str  # for HC0 to HC3; else empty
    clusters: dict[str, int]
    notices: list[Notice]


def check_request(model: Model) -> None:
    """Raise for a covariance that the model does not have, before the work of fitting it."""
    options, clusters = model.options, model.design.clusters
    if options.cluster is not None:
        if options.vcov is not None:
            raise ModelError("cluster= gives a robust covariance already; leave out vcov=.")
        names = [options.cluster] if isinstance(options.cluster, str) else list(options.cluster)
        if not len(names) == len({grouping.name for grouping in clusters}) in (1, 2):
            raise ModelError(f"cluster must name one column or two different ones, not {names!r}.")
    elif choose("vcov", options.vcov, ("HC0", "HC1", "HC2", "HC3")) in ("HC2", "HC3") and not (
        model.effects.has_leverages and model.family.has_deviance
    ):
        raise ModelError(
            f'vcov="{options.vcov}" needs the leverages of a pooled GLM; use "HC0", "HC1" or '
            "cluster=."
        )


def sandwich(model: Model, solution: Solution, df_resid: int) -> Sandwich:
    """The covariance that the model's options ask for."""
    scores, units = model.likelihood.scores(solution.params, model.settings)
    clusters = {g.name: _count(g.codes, model.rows.weights) for g in model.design.clusters}
    notices, bread = _check_enough(model, df_resid, units), solution.inverse
    if model.options.reml:  # the likelihood's scores do not sum to zero at REML's variances
        scores = scores - scores.mean(axis=0)
    if model.options.vcov in ("HC2", "HC3"):
        power = 0.5 if model.options.vcov == "HC2" else 1.0
        scores /= ((1 - _leverages(model, solution)) ** power)[:, None]
    transform = model.layout.transform
    inner = bread @ meat(model, df_resid, scores, units) @ bread
    covariance = core.congruent(transform, inner)
    if len(clusters) == 1 and np.trace(inner) < 1e-14 * ((scores @ bread) ** 2).sum():
        raise DataError(
            f"Too few clusters: the terms fit each cluster of {next(iter(clusters))!r} exactly, so "
            "every standard error would be zero; use finer clusters, or leave cluster= out."
        )
    if len(clusters) == 2 and (covariance.diagonal() < 0).any():
        sizes, axes = np.linalg.eigh(inner)
        root = transform @ axes * np.sqrt(sizes.clip(0))
        covariance = root @ root.T
        notices.append(
            PanelGLMWarning(
                "Two-way clustering gave a negative variance, so the covariance's negative "
                "eigenvalues are set to zero. With few clusters, cluster by one column."
            )
        )
    np.fill_diagonal(covariance, covariance.diagonal().clip(0))  # rounding, where it is zero
    over = "" if units is None else f" over the groups of {units.name}"
    name = "" if clusters else f"robust ({model.options.vcov}){over}"
    return Sandwich(covariance, name, clusters, notices)


def meat(model: Model, df_resid: int, scores: Floats, units: Grouping | None) -> Floats:
    """The covariance of the scores' total, with its small-sample factors."""
    design, weights = model.design, model.rows.weights
    rank = model.outcome.nobs - df_resid
    if not design.clusters:
        count = model.outcome.nobs if units is None else _count(units.codes, weights)
        factor = count / (count - rank) if model.options.vcov == "HC1" else 1.0
        return scores.T @ scores * factor
    ways = [(1, grouping.codes) for grouping in design.clusters]
    if len(ways) == 2:
        pairs = ways[0][1] * design.clusters[1].count + ways[1][1]
        ways.append((-1, np.unique(pairs, return_inverse=True)[1]))
    total = np.zeros((scores.shape[1],) * 2)
    for sign, codes in ways:
        count = _count(codes, weights)
        sums = _sums(scores, codes if units is None else units.owners(codes))
        total += sums.T @ sums * (sign * count / (count - 1))
    if model.family.linear and units is None:
        nested = sum(
            absorbed.count - 1
            for absorbed in design.absorbed
            if any(absorbed.straddling(cluster) is None for cluster in design.clusters)
        )
        total *= (model.outcome.nobs - 1) / (
            model.outcome.nobs - max(rank - nested, model.layout.size)
        )
    return total


def _sums(scores: Floats, codes: Ints) -> Floats:
    from scipy.sparse import csc_array

    return csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1))) @ scores


def _count(codes: Ints, weights: Floats | None) -> int:
    return int(np.count_nonzero(np.bincount(codes, weights)))


def _check_enough(model: Model, df_resid: int, units: Grouping | None) -> list[Notice]:
    design, notices = model.design, list[Notice]()
    if df_resid < 1:
        raise DataError("A robust covariance needs more rows than parameters; use fewer terms.")
    # A factor counts once, so that dummies for years or for the clusters themselves are allowed.
    terms = len(design.main.terms) + model.layout.bases[MAIN].intercept
    needed = 3 if terms > 1 else 2  # two clusters' scores are one vector and its negative
    if model.options.vcov == "HC1":
        needed = max(needed, model.outcome.nobs - df_resid + 1)
    for cluster in design.clusters or ([units] if units else []):
        if units is not None and (group := units.straddling(cluster)) is not None:
            raise DataError(
                f"Each group of {units.name!r} must lie within one cluster, but {units.name} = "
                f"{units.labels[group]} has rows in several of {cluster.name!r}; cluster by "
                f"{units.name!r} or by something coarser."
            )
        count = _count(cluster.codes, model.likelihood.informative_weights())
        if count < needed:
            raise DataError(
                f"Too few clusters: {cluster.name!r} has {count} that carry information, and this "
                f"model's covariance needs at least {needed}; use finer clusters or fewer terms."
            )
        if count <= terms:
            problem = PanelGLMWarning(
                f"{cluster.name!r} has only {count} informative clusters for {terms} terms, so the "
                f"standard errors are rough, and no test can cover {count} or more coefficients."
            )
            notices.append(problem)
    return notices


def _leverages(model: Model, solution: Solution) -> Floats:
    rows, basis = model.rows, model.layout.bases[MAIN]
    predictors = model.likelihood.predictors(solution.params)
    d2 = model.family.derivatives(rows.y, rows.weights, predictors, EXPECTED)[2]
    columns = basis.standardised(rows.design.main.columns) if len(basis.centre) else ()
    x = np.reshape([*[np.ones(len(rows.y))] * basis.intercept, *columns], (-1, len(rows.y)))
    leverages = -d2[0] * np.einsum("ji,ji->i", solution.inverse[: len(x), : len(x)] @ x, x)
    if (exact := int((leverages > 1 - 1e-8).sum())) > 0:
        raise DataError(
            f'vcov="{model.options.vcov}" is undefined, because {exact} row(s) have leverage 1 (as '
            'the only row of a level does); drop them, or use "HC1".'
        )
    return leverages
