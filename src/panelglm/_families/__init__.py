"""The families and links: what one row says about its predictors."""

from functools import lru_cache

from panelglm._errors import ModelError, choose
from panelglm._families import (
    beta,
    betabinomial,
    binary,
    continuous,
    counts,
    multinomial,
    negbin,
    negbin1,
    ordinal,
    tobit,
    truncated,
    two_part,
)
from panelglm._families.base import Family
from panelglm._families.glm import GLM
from panelglm._families.links import IDENTITY, LATENT, LINKS, LOG, LOGIT
from panelglm._formula import Recipe

# Each under its default link.
_ALL: list[Family] = [
    continuous.Gaussian("gaussian", IDENTITY),
    binary.Binomial("binomial", LOGIT),
    counts.Poisson("poisson", LOG),
    continuous.Gamma("gamma", continuous.Gamma.canonical),
    continuous.InverseGaussian("inverse_gaussian", continuous.InverseGaussian.canonical),
    binary.Binomial("quasibinomial", LOGIT, has_likelihood=False),
    counts.Poisson("quasipoisson", LOG, has_likelihood=False),
    continuous.Gaussian("quasi", IDENTITY, has_likelihood=False, chosen_variance=True),
    negbin.NegativeBinomial("negbin", LOG),
    negbin1.LinearNegativeBinomial("negbin1", LOG),
    truncated.TruncatedPoisson("truncated_poisson", LOG),
    truncated.TruncatedNegativeBinomial("truncated_negbin", LOG),
    beta.Beta("beta", LOGIT),
    betabinomial.BetaBinomial("betabinomial", LOGIT),
    tobit.Tobit("tobit", LATENT, free_dispersion=True),
    ordinal.Ordinal("ordinal", LOGIT),
    multinomial.Multinomial("multinomial", LOGIT),
    two_part.ZeroInflatedPoisson("zip", LOG),
    two_part.ZeroInflatedNegativeBinomial("zinb", LOG),
    two_part.HurdlePoisson("hurdle_poisson", LOG),
    two_part.HurdleNegativeBinomial("hurdle_negbin", LOG),
]
FAMILIES = {family.name: family for family in _ALL}
# Names in R and Stata, whose nearest spelling here is another family, or none.
ELSEWHERE = {
    **dict.fromkeys(("nbinom2", "nb", "negative.binomial", "negative_binomial", "nbreg"), "negbin"),
    **dict.fromkeys(("logit", "logistic", "bernoulli"), "binomial"),
    **dict.fromkeys(("cumulative", "ologit"), "ordinal"),
    **dict.fromkeys(("categorical", "multinom", "mlogit"), "multinomial"),
    "normal": "gaussian",
    "nbinom1": "negbin1",
    **dict.fromkeys(("truncated_nbinom2", "tnbreg", "ztnb"), "truncated_negbin"),
    **dict.fromkeys(("tpoisson", "ztp", "pospoisson"), "truncated_poisson"),
    **dict.fromkeys(("beta_family", "betareg", "betar", "Beta"), "beta"),
    "beta_binomial": "betabinomial",
}
VARIANCES = {family.variance_name: type(family) for family in _ALL if isinstance(family, GLM)}


def get_family(
    name: str, link: str | None = None, variance: str | None = None, mixed: bool = False
) -> Family:
    """In a `mixed` model any dispersion is a parameter of the likelihood."""
    for given in (name, link, variance):
        if not (given is None or isinstance(given, str)):
            raise ModelError('family, link and variance are names, as in "binomial" and "probit".')
    return _get_family(name, link, variance, mixed)


def with_recipe(family: Family, recipe: Recipe) -> Family:
    """With what the formulas say of it: the limits of censored(), and a shape that varies."""
    plan = recipe.plan
    if plan.limits is not None:
        family = family.with_limits(recipe.limits())
    return family if plan.shape is None else family.with_shape_formula()


@lru_cache(maxsize=256)
def _get_family(name: str, link: str | None, variance: str | None, mixed: bool) -> Family:
    if name in ELSEWHERE:
        raise ModelError(
            f"The family that is {name!r} in other packages is {ELSEWHERE[name]!r} here."
        )
    family = FAMILIES[choose("family", name, FAMILIES)]
    links = family.links
    if isinstance(family, GLM) and family.chosen_variance:
        links = (IDENTITY, *LINKS)
        kind = (
            type(family) if variance is None else VARIANCES[choose("variance", variance, VARIANCES)]
        )
        family = kind(name, IDENTITY, has_likelihood=False, chosen_variance=True)
    elif variance is not None:
        raise ModelError(f'variance= applies to family="quasi" only; {name} has its own.')
    if mixed and not family.has_likelihood:
        raise ModelError(
            f"{name} has no likelihood, so it cannot have random effects; "
            "use binomial, poisson or negbin, or cluster= without the random term."
        )
    named = {own.name: own for own in (family.mixed_links() if mixed else links)}
    if link not in named and any(own.name == link for own in links):
        raise ModelError(
            f"With random effects the {link} link can leave the range of a {name} mean; "
            f"use {' or '.join(named)}."
        )
    link = next(iter(named)) if link is None else choose(f"The link of {name}", link, named)
    return family.but(link=named[link]).with_dispersion(mixed)
