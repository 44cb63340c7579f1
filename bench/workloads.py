"""Simulated panels, the models that are raced on them, and each model's goal and peers."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit

# name: (units, periods, covariates)
SIZES = {"small": (200, 5, 3), "medium": (10_000, 10, 10), "large": (100_000, 10, 10)}


@dataclass(frozen=True)
class Model:
    goal: float  # a multiple of the fastest peer's speed
    peers: str  # the fastest first
    response: str
    family: str
    terms: str = ""
    options: dict[str, object] = field(default_factory=dict)

    def formula(self, covariates: list[str]) -> str:
        return f"{self.response} ~ {' + '.join(covariates)}{self.terms}"


LAPLACE: dict[str, object] = {"quadrature": 1}
BINARY = ("binary", "binomial")
INTERCEPT, SLOPE, CROSSED = " + (1 | id)", " + (1 + x1 | id)", " + (1 | id) + (1 | item)"
MODELS = {
    "ols": Model(1, "edi glmm R:fixest R:stats", "level", "gaussian"),
    "logit": Model(4, "edi statsmodels glmm R:fixest R:stats", *BINARY),
    "probit": Model(4, "edi glmm R:fixest R:stats", *BINARY, options={"link": "probit"}),
    "firth": Model(4, "firthmodels", *BINARY, options={"bias_correction": "firth"}),
    "poisson": Model(4, "edi statsmodels glmm R:fixest R:stats", "count", "poisson"),
    "negbin": Model(2, "edi glmm R:fixest R:MASS", "spread", "negbin"),
    "ordinal": Model(5, "edi R:ordinal", "grade", "ordinal"),
    "multinomial": Model(10, "statsmodels R:nnet", "grade", "multinomial"),
    "zinb": Model(5, "edi R:pscl", "inflated", "zinb", " | x1 + x2"),
    "clogit": Model(50, "R:survival statsmodels", *BINARY, " + strata(id)"),
    "clogit-long": Model(100, "R:survival", *BINARY, " + strata(site)"),
    "fe-logit": Model(10, "fereg R:fixest", *BINARY, " + fe(id)"),
    "fe-poisson": Model(10, "fereg R:fixest", "count", "poisson", " + fe(id) + fe(t)"),
    "re-logit": Model(20, "glmm edi R:lme4", *BINARY, INTERCEPT),
    "re-logit-laplace": Model(10, "glmm gpboost R:glmmTMB R:lme4", *BINARY, INTERCEPT, LAPLACE),
    "re-poisson": Model(30, "edi glmm R:lme4", "count", "poisson", INTERCEPT),
    "re-negbin": Model(50, "glmm R:glmmTMB", "spread", "negbin", INTERCEPT),
    "re-ordinal": Model(100, "edi R:ordinal", "grade", "ordinal", INTERCEPT),
    "re-slope": Model(5, "glmm R:glmmTMB", "sloped", "binomial", SLOPE, LAPLACE),
    "re-crossed": Model(5, "glmm gpboost R:glmmTMB", "crossed", "binomial", CROSSED, LAPLACE),
    "re-gaussian-slope": Model(3, "glmm R:lme4 R:glmmTMB", "trend", "gaussian", SLOPE),
    "re-nested": Model(
        3, "glmm R:glmmTMB R:lme4", "nested", "poisson", " + (1 | region/id)", LAPLACE
    ),
    "verbagg": Model(50, "R:lme4", "r2", "binomial", CROSSED, LAPLACE),
}
VERBAGG_COVARIATES = ["Anger", "Gender", "btype", "situ"]


@dataclass(frozen=True)
class Shape:
    """How a panel departs from the balanced one. It keeps the number of rows of its size."""

    models: str  # raced unless others are named
    units: int | None = None
    periods: int | None = None
    covariates: int | None = None
    unequal: bool = False
    text_ids: bool = False
    factors: bool = False
    rare: bool = False
    sd: float = 1.0
    weighted: bool = False
    levels: int = 5
    nodes: int = 11  # what a peer needs to come within 1e-4 of the exact integral
    agreement: float = 2e-3  # the peers' own approximations differ by about this much

    def terms(self, panel: pd.DataFrame) -> list[str]:
        xs = [name for name in panel.columns if name.startswith("x")]
        return [*xs, "f", "g", f"{xs[-1]}:f"] if self.factors else xs

    def peers(self, name: str) -> list[str]:
        """The peers that can fit the same model on this shape."""
        unable = set()
        if self.weighted:
            unable = {"statsmodels", "gpboost", "R:survival"}
            unable |= set() if name in ("logit", "poisson") else {"edi"}
        # On these shapes edi's mixed models miss the estimates that glmm and lme4 share.
        uneven = self.sd > 1 or self.units or self.unequal
        sparse = self.rare or self.periods
        if name.startswith("re-") and (uneven or (name == "re-logit" and sparse)):
            unable.add("edi")
        return [peer for peer in MODELS[name].peers.split() if peer not in unable]


PANEL_MODELS = "clogit fe-logit re-logit re-poisson"
_PLAIN = Shape(" ".join(MODELS))
SHAPES = {
    "balanced": _PLAIN,
    "pairs": Shape(PANEL_MODELS, periods=2),
    # Without clogit: survival's recursion overflows on strata this long.
    "long-units": Shape("fe-logit fe-poisson re-logit re-poisson", units=20),
    "unequal": Shape(PANEL_MODELS, unequal=True),
    "text-ids": Shape(PANEL_MODELS, text_ids=True),
    "one-column": Shape(f"logit poisson {PANEL_MODELS}", covariates=1),
    "wide": Shape("ols logit poisson fe-poisson", covariates=200),
    "factors": Shape("ols logit poisson fe-poisson", factors=True),
    "rare": Shape("logit clogit fe-logit re-logit", rare=True),
    # 25 nodes, the most that glmm and lme4 offer, still leave an error here.
    "large-sd": Shape("re-logit re-logit-laplace re-ordinal", sd=4.0, nodes=25, agreement=1e-2),
    "weights-missing": Shape("ols logit poisson ordinal fe-logit fe-poisson", weighted=True),
    "ten-levels": Shape("ordinal multinomial re-ordinal", levels=10),
}


def simulate(
    units: int, periods: int, covariates: int, seed: int, shape: Shape = _PLAIN
) -> pd.DataFrame:
    """Draw a panel with a column for each simulated response in MODELS."""
    rng = np.random.default_rng(seed)
    rows = units * periods
    units = shape.units or rows // (shape.periods or periods)
    covariates = shape.covariates or covariates
    lengths = np.full(units, rows // units)
    if shape.unequal:
        share = rng.lognormal(sigma=1.2, size=units)
        lengths = 1 + rng.multinomial(rows - units, share / share.sum())
    person = np.repeat(np.arange(units), lengths)
    n = len(person)
    items = max(10, int(np.sqrt(n) / 3))
    item = rng.integers(items, size=n)
    x = rng.normal(size=(n, covariates)) + 0.5 * rng.normal(size=(units, covariates))[person]
    x[:, 1:] += 0.3 * x[:, :1]
    slopes = 0.5 * (-0.8) ** np.arange(covariates)
    eta = x @ slopes + shape.sd * rng.normal(size=units)[person]
    columns = {f"x{j + 1}": x[:, j] for j in range(covariates)}
    if shape.factors:
        for name in "fg":
            level = rng.integers(50, size=n)
            columns[name] = np.char.mod(f"{name}%02d", level)
            eta += 0.3 * rng.normal(size=50)[level]
    spread = rng.poisson(rng.gamma(2.0, np.exp(0.6 * eta) / 2.0))
    own_slope = 0.7 * rng.normal(size=units)[person] * x[:, 0]
    cuts = [-2.0, -0.6, 0.6, 2.0] if shape.levels == 5 else np.linspace(-3, 3, shape.levels - 1)
    region = person // 20
    columns |= {
        "id": person,
        "t": np.arange(n) - (np.cumsum(lengths) - lengths)[person],
        "site": np.arange(n) // 100,
        "item": item,
        "region": region,
        "level": eta + rng.normal(size=n),
        "binary": rng.binomial(1, expit(eta - 0.3)),
        "count": rng.poisson(np.exp(0.6 * eta)),
        "spread": spread,
        "grade": 1 + np.digitize(eta + rng.logistic(size=n), cuts),
        "inflated": spread * rng.binomial(1, expit(0.8 - 0.5 * x[:, min(1, covariates - 1)])),
        "sloped": rng.binomial(1, expit(eta + own_slope)),
        "crossed": rng.binomial(1, expit(eta + 0.6 * rng.normal(size=items)[item])),
        "trend": eta + own_slope + rng.normal(size=n),
        "nested": rng.poisson(np.exp(0.6 * eta + 0.4 * rng.normal(size=region[-1] + 1)[region])),
    }
    if shape.rare:
        latent = eta + rng.logistic(size=n)
        columns["binary"] = (latent > np.quantile(latent, 0.98)).astype(int)
    if shape.weighted:
        columns["w"] = rng.integers(1, 5, size=n).astype(float)
        columns["x1"] = np.where(rng.random(n) < 0.05, np.nan, x[:, 0])
    if shape.text_ids:
        columns["id"] = np.char.mod("unit-%07d", rng.permutation(units)[person])
        return pd.DataFrame(columns).iloc[rng.permutation(n)].reset_index(drop=True)
    return pd.DataFrame(columns)


def design_matrix(data: pd.DataFrame, terms: list[str]) -> np.ndarray:
    """The intercept and the terms' columns, with treatment contrasts."""
    blocks = [np.ones((len(data), 1))]
    for term in terms:
        block = blocks[0]
        for name in term.split(":"):
            block = block * pd.get_dummies(data[[name]], drop_first=True).to_numpy(float)
        blocks.append(block)
    return np.asfortranarray(np.hstack(blocks))
