"""Models that R may know too, and small panels to fit them to."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

LATENT = {
    "logit": stats.logistic,
    "probit": stats.norm,
    "cloglog": stats.gumbel_l,
    "cauchit": stats.cauchy,
}
TWO_PART = ("zip", "zinb", "hurdle_poisson", "hurdle_negbin")
# Each family's links: those that take random effects, and the others.
LINKS = {
    "gaussian": (["identity", "log"], ["inverse", "sqrt"]),
    "binomial": (list(LATENT), ["log", "identity"]),
    "poisson": (["log"], ["identity", "sqrt", "inverse"]),
    "gamma": (["log"], ["inverse", "identity", "sqrt"]),
    "inverse_gaussian": (["log"], ["1/mu^2", "inverse", "identity", "sqrt"]),
    "negbin": (["log"], ["sqrt", "identity"]),
    "quasibinomial": ([], ["logit", "probit"]),
    "quasipoisson": ([], ["log", "sqrt"]),
    "quasi": ([], ["identity", "log"]),
    "ordinal": (list(LATENT), []),
    "multinomial": ([], ["logit"]),
} | dict.fromkeys(TWO_PART, (["log"], []))
FIXED = {"pooled": "", "strata": "strata(id)", "fe": "fe(id)", "fe2": "fe(id) + fe(t)"}
RANDOM = {
    "exact": "(1 | id)",
    "laplace": "(1 | id)",
    "slope": "(1 + x | id)",
    "diagonal": "(x || id)",
    "nested": "(1 | top/id)",
    "crossed": "(1 | id) + (1 | t)",
}
TERM = FIXED | RANDOM


class Cell(NamedTuple):
    family: str
    link: str
    effects: str

    @property
    def random(self) -> bool:
        return self.effects in RANDOM


def cells() -> list[Cell]:
    found = [Cell("binomial", "logit", "strata")]
    for family, (mixed, others) in LINKS.items():
        absorbs = family not in ("ordinal", "multinomial", *TWO_PART)
        for link in mixed + others:
            kinds = ["pooled", *["fe", "fe2"] * absorbs, *list(RANDOM) * (link in mixed)]
            found += [Cell(family, link, kind) for kind in kinds]
    return found


def respond(cell: Cell, eta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """By inversion. A link with a bounded range gets means well inside it."""
    family, link, _ = cell
    ranks = rng.random(len(eta))
    if family == "multinomial":
        return np.argmax(np.outer([0, 1, -0.7], eta) + rng.gumbel(size=(3, len(eta))), axis=0)
    if family == "ordinal":
        return np.digitize(eta + LATENT[link].ppf(ranks), [-1.2, 0, 1.2])
    if family.endswith("binomial"):
        return 1 * (ranks < (LATENT[link].cdf(eta) if link in LATENT else 0.4 + np.tanh(eta) / 10))
    mean = np.exp(1 + 0.7 * eta) if link == "log" else 9 + 2 * np.tanh(eta)
    size = 2.5 if link == "log" else 8
    law = stats.poisson(mean)
    if family in ("gaussian", "quasi"):
        law = stats.norm(eta) if link == "identity" else stats.foldnorm(2 * mean, scale=0.5)
    elif family in ("gamma", "inverse_gaussian"):
        law = stats.gamma(5, scale=mean / 5)
    elif family in ("negbin", "zinb", "hurdle_negbin"):
        law = stats.nbinom(size, size / (size + mean))
    return law.ppf(ranks) * (rng.random(len(eta)) > 0.3 * (family in TWO_PART))


def panel(cell: Cell, sizes: np.ndarray, sd: float, rng: np.random.Generator) -> pd.DataFrame:
    """A unit `id` of each size, within `top` and crossed with `t`."""
    d = pd.DataFrame({"id": np.arange(len(sizes)).repeat(sizes)})
    d["t"], d["top"] = d.groupby("id").cumcount() % 6, d.id // 4
    d["x"], d["z"] = rng.normal(size=len(d)), rng.integers(2, size=len(d)) * 1.0
    effects = {name: rng.normal(0, sd, len(sizes) + 6)[d[name]] for name in ("id", "t", "top")}
    eta = 0.6 * d.x - 0.4 * d.z + sum(own for name, own in effects.items() if name in _words(cell))
    if "x" in _words(cell):
        eta += rng.normal(0, 0.8 * sd, len(sizes))[d.id] * d.x
    return d.assign(y=respond(cell, eta.to_numpy(), rng))


def _words(cell: Cell) -> list[str]:
    return re.findall(r"\w+", TERM[cell.effects])
