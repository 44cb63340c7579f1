"""The table of families, and the description of one that the kernels read."""

from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

from panelglm._errors import ModelError

DISTRIBUTIONS = ("logit", "probit", "cloglog", "cauchit")
UNBOUNDED = (*DISTRIBUTIONS, "log")  # links under which any predictor gives a valid mean
LINKS = (*UNBOUNDED, "identity", "sqrt", "inverse", "1/mu^2")
# Each variance function, and its canonical link.
VARIANCES = {
    "constant": "identity",
    "mu": "log",
    "mu^2": "inverse",
    "mu^3": "1/mu^2",
    "mu(1-mu)": "logit",
}
KERNEL_LINKS = {link: link.upper() for link in LINKS} | {"1/mu^2": "INVERSE_SQUARE"}
_KERNEL_VARIANCES = dict(
    zip(VARIANCES, ("CONSTANT", "MU", "MU_SQUARED", "MU_CUBED", "BERNOULLI"), strict=True)
)


class Entry(NamedTuple):
    kind: str
    variance: str
    links: tuple[str, ...]  # the default first
    theta: bool = False
    dispersed: bool = False
    quasi: bool = False


_BINOMIAL = (*DISTRIBUTIONS, "log", "identity")
_POISSON = ("log", "identity", "sqrt", "inverse")
_POSITIVE = ("inverse", "log", "identity", "sqrt")
FAMILIES = {
    "gaussian": Entry("glm", "constant", ("identity", "log", "inverse", "sqrt"), dispersed=True),
    "binomial": Entry("glm", "mu(1-mu)", _BINOMIAL),
    "poisson": Entry("glm", "mu", _POISSON),
    "gamma": Entry("glm", "mu^2", _POSITIVE, dispersed=True),
    "inverse_gaussian": Entry("glm", "mu^3", ("1/mu^2", *_POSITIVE), dispersed=True),
    "quasibinomial": Entry("glm", "mu(1-mu)", _BINOMIAL, dispersed=True, quasi=True),
    "quasipoisson": Entry("glm", "mu", _POISSON, dispersed=True, quasi=True),
    "quasi": Entry("glm", "constant", ("identity", *LINKS), dispersed=True, quasi=True),
    "negbin": Entry("count", "mu", ("log", "sqrt", "identity"), theta=True),
    "ordinal": Entry("ordinal", "constant", DISTRIBUTIONS),
    "multinomial": Entry("multinomial", "constant", ("logit",)),
    "zip": Entry("inflated", "mu", ("log",)),
    "zinb": Entry("inflated", "mu", ("log",), theta=True),
    "hurdle_poisson": Entry("hurdle", "mu", ("log",)),
    "hurdle_negbin": Entry("hurdle", "mu", ("log",), theta=True),
}


class Family(NamedTuple):
    name: str
    kind: str
    link: str
    variance: str
    shaped: bool  # the last slot is log(theta), or the log of the dispersion in a mixed model
    dispersed: bool
    quasi: bool
    levels: int = 0  # of an ordinal or multinomial outcome

    @property
    def slots(self) -> int:
        """How many predictors a row has."""
        if self.kind == "multinomial":
            return self.levels - 1
        return 3 if self.kind == "ordinal" else 1 + self.two_part + self.shaped

    @property
    def kernel(self) -> tuple[str, str, str | None, int, int, bool]:
        """The family as the kernels take it."""
        likelihood = "NEGBIN" if self.kind == "count" else self.kind.upper()
        variance = _KERNEL_VARIANCES[self.variance] if self.kind == "glm" else None
        return likelihood, KERNEL_LINKS[self.link], variance, self.slots, self.levels, self.shaped

    @property
    def two_part(self) -> bool:
        return self.kind in ("inflated", "hurdle")

    @property
    def categorical(self) -> bool:
        return self.kind in ("ordinal", "multinomial")

    @property
    def binary(self) -> bool:
        return self.variance == "mu(1-mu)"

    @property
    def has_theta(self) -> bool:
        return self.shaped and self.kind != "glm"

    @property
    def linear(self) -> bool:
        return self.kind == "glm" and self.variance == "constant" and self.link == "identity"

    @property
    def canonical(self) -> bool:
        """Whether observed and expected information agree, or only the first is used."""
        if self.kind != "glm":
            return self.kind != "count"
        return self.link == VARIANCES.get(self.variance)


def choose(what: str, given: object, choices: Iterable[str]) -> str:
    """`given`, if it is one of the choices."""
    choices = list(dict.fromkeys(choices))
    if isinstance(given, str) and given in choices:
        return given
    near = get_close_matches(str(given).lower(), choices, 1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    raise ModelError(f"{what} must be one of {', '.join(choices)}; not {given!r}.{hint}")


@lru_cache(maxsize=256)
def get_family(
    name: str, link: str | None = None, variance: str | None = None, mixed: bool = False
) -> Family:
    entry = FAMILIES[choose("family", name, FAMILIES)]
    if variance is not None and name != "quasi":
        raise ModelError(f'variance= applies to family="quasi" only; {name} has its own.')
    variance = entry.variance if variance is None else choose("variance", variance, VARIANCES)
    links = entry.links
    if mixed and entry.quasi:
        raise ModelError(
            f"{name} has no likelihood, so it cannot have random effects; "
            "use binomial, poisson or negbin, or cluster= without the random term."
        )
    if mixed:
        safe = {"gaussian": ("identity", "log"), "binomial": DISTRIBUTIONS}.get(name, UNBOUNDED)
        links = tuple(candidate for candidate in links if candidate in safe)
        if link in entry.links and link not in links:
            raise ModelError(
                f"With random effects the {link} link can leave the range of a {name} mean; "
                f"use {' or '.join(links)}."
            )
    link = links[0] if link is None else choose(f"The link of {name}", link, links)
    shaped = entry.theta or (mixed and entry.dispersed)
    return Family(name, entry.kind, link, variance, shaped, entry.dispersed, entry.quasi)
