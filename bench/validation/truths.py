"""Data from known models, for intervals.py. Each function draws the columns of one data set.

The slope of x is SLOPE throughout. Where another quantity is estimated, "truth" holds its value.
"""

from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.special import expit, logit, ndtr
from scipy.stats import nbinom, poisson

SLOPE, THETA = 0.5, 2.0
Columns = dict[str, Any]


def respond(law: str, eta: np.ndarray, rng: Generator) -> np.ndarray:
    draws = {
        "normal": lambda: rng.normal(eta),
        "logit": lambda: rng.logistic(eta) > 0,
        "probit": lambda: rng.normal(eta) > 0,
        "graded": lambda: np.digitize(rng.logistic(eta), [-1.5, 0, 1.5]),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "negbin": lambda: rng.poisson(rng.gamma(THETA, np.exp(eta + 1) / THETA)),
        "gamma": lambda: rng.gamma(3, np.exp(eta) / 3),
        "inflated": lambda: rng.poisson(np.exp(eta + 1)) * (rng.random(len(eta)) < 0.7),
        "negbin1": lambda: rng.poisson(rng.gamma(np.exp(eta + 1) / THETA, THETA)),
        "positive poisson": lambda: _positive(poisson(np.exp(eta)), rng),
        "positive negbin": lambda: _positive(nbinom(THETA, THETA / (THETA + np.exp(eta + 1))), rng),
        "of ten": lambda: rng.binomial(10, rng.beta(THETA * expit(eta), THETA * expit(-eta))),
        "censored": lambda: np.maximum(rng.normal(eta), 0),
        "spreading": lambda: rng.normal(eta, np.exp(eta)),
        "spreading grades": lambda: np.digitize(rng.logistic(eta, np.exp(eta)), [-1.5, 0, 1.5]),
    }
    return draws[law]()


def _positive(law: Any, rng: Generator) -> np.ndarray:
    return law.isf(rng.uniform(0, law.sf(0)))


def panel(
    law: str, units: int, waves: int, rng: Generator, sd: float = 0.7, tie: float = 0.0
) -> Columns:
    """Balanced, with an effect of that sd for each unit. x has `tie` times the effect in it."""
    unit, wave = np.divmod(np.arange(units * waves), waves)
    effect = rng.normal(0, sd, units)[unit]
    x = rng.normal(tie * effect)
    eta = SLOPE * x + effect
    return {"id": unit, "t": wave, "x": x, "eta": eta, "y": respond(law, eta, rng)}


def confounded(law: str, units: int, waves: int, rng: Generator) -> Columns:
    return panel(law, units, waves, rng, tie=0.7)


def independent(law: str, rows: int, rng: Generator) -> Columns:
    return panel(law, rows, 1, rng, sd=0.0)


def only(data: Columns, kept: np.ndarray) -> Columns:
    return {name: column[kept] for name, column in data.items()}


def unevenly_weighted(law: str, tie: str, units: int, waves: int, rng: Generator) -> Columns:
    """Sampling weights that vary within units. Those tied to y undo a loss of rows."""
    data, rows = confounded(law, units, waves, rng), units * waves
    x, high = data["x"], data["y"] > 2 * (law == "negbin")
    chance = {"y": 0.25 + 0.55 * high, "x and y": 0.9 - 0.6 * (high == (x > 0))}.get(tie, 1.0)
    logs = {"nothing": rng.normal(size=rows), "x": rng.normal(0.7 * x, 0.5)}.get(tie, 0.0)
    data = only(data | {"w": np.exp(logs) / chance}, rng.random(rows) < chance)
    slopes = SLOPE * expit(data["eta"]) * expit(-data["eta"])
    return data | {"truth": np.average(slopes, weights=data["w"])}  # a logit's margin


def dropout(units: int, waves: int, rng: Generator) -> Columns:
    """x is a trend. Units leave more often after a success, and weights make up for that."""
    unit, x = np.divmod(np.arange(units * waves), waves)
    y = respond("logit", SLOPE * x + rng.normal(-1, 1, units)[unit], rng)
    stays = np.where(x > 0, 0.92 - 0.25 * np.roll(y, 1), 1).reshape(units, waves)
    weights = rng.lognormal(0, 0.5, units)[unit] / stays.cumprod(1).ravel()
    kept = (rng.random(stays.shape) < stays).cumprod(1).ravel() > 0
    return only({"id": unit, "x": x, "y": y, "w": weights}, kept)


def dropout_by_age(units: int, waves: int, rng: Generator) -> Columns:
    """The same, with noisy weights. x is an age, and the waves' labels do not sort in time."""
    data = dropout(units, waves, rng)
    months = np.array(["jan", "feb", "mar", "apr", "may", "jun"])[data["x"]]
    ages, noise = rng.uniform(20, 60, units)[data["id"]], rng.lognormal(0, 0.2, len(months))
    return data | {"month": months, "x": data["x"] + ages, "w": data["w"] * noise}


def two_kinds(units: int, lost_by: str, differ: bool, rng: Generator) -> Columns:
    """Two waves. Heavy units may have a steeper slope; all the rows give 1.008 in the limit."""
    unit, x = np.arange(2 * units) // 2, rng.normal(size=2 * units)
    heavy = unit % 4 == 0
    y = respond("logit", (0.5 + heavy if differ else 1.008) * x + rng.normal(size=units)[unit], rng)
    chances = {"x": 0.2 + 0.75 * expit(x), "both": 0.9 - 0.6 * heavy * (y == (x > 0))}
    chance = chances.get(lost_by, 1.0)
    weights = (1 + 4 * heavy) * rng.lognormal(0, 0.1, 2 * units) / chance
    data = {"id": unit, "x": x * 1.008 / SLOPE, "y": y, "w": weights}
    return only(data, rng.random(2 * units) < chance)


# Independent rows.


def rare_events(rng: Generator) -> Columns:
    data = independent("logit", 160, rng)
    return data | {"y": respond("logit", data["eta"] - 3, rng)}


def few_exposed(law: str, baseline: float, rng: Generator) -> Columns:
    """A tenth of 30 units' rows are exposed, and often none of those has an event."""
    data = panel(law, 30, 5, rng, sd=0.0)
    x = rng.permutation(150) < 15
    return data | {"x": x * 1.0, "y": respond(law, baseline + SLOPE * x, rng)}


def unequal_spread(rng: Generator) -> Columns:
    data = independent("normal", 300, rng)
    return data | {"y": rng.normal(data["eta"], np.abs(data["x"]))}


def incomes(rng: Generator) -> Columns:
    """A logit in log1p(x), for an x of thousands that is often small."""
    x = rng.lognormal(7, 1.5, 600).round()
    chance = expit(SLOPE * np.log1p(x) - 3.5)
    slopes = chance * (1 - chance) * SLOPE / (1 + x)
    return {"x": x, "y": rng.random(600) < chance, "truth": slopes.mean()}


def rare_exposure(rng: Generator) -> Columns:
    x = 1.0 * (rng.random(800) < 0.15)
    return {"x": x, "y": respond("poisson", 1.2 * x, rng), "truth": np.expm1(1.2)}


def calendar_trend(rng: Generator) -> Columns:
    year, arm = rng.integers(1995, 2005, 200), rng.integers(2, size=200)
    return {"year": year, "arm": arm, "y": rng.normal(SLOPE * (year - 2000) * arm)}


def steady_trait(rng: Generator) -> Columns:
    """x differs a thousand times more between the units than within them."""
    data = panel("logit", 100, 4, rng)
    return data | {"x": data["x"] + rng.normal(0, 1000, 100)[data["id"]]}


# Weights.


def cell_means(rng: Generator) -> Columns:
    data, sizes = independent("normal", 15, rng), rng.integers(1, 60, 15)
    return data | {"y": rng.normal(data["eta"], sizes**-0.5), "w": sizes}


def frequency_table(rng: Generator) -> Columns:
    x, y = np.repeat([-1.5, -0.5, 0.5, 1.5], 2), np.tile([0, 1], 4)
    return {"x": x, "y": y, "w": rng.multinomial(800, expit(SLOPE * x * (2 * y - 1)) / 4)}


def survey(rng: Generator, rounded: bool = False) -> Columns:
    """Events are sampled more often, and a row's weight is its inverse chance."""
    data = independent("logit", 6000, rng)
    chance = np.where(data["y"], 0.13, 0.045) * rng.uniform(0.6, 1.4, 6000)
    weights = (1 / chance).round() if rounded else 1 / chance
    return only(data | {"w": weights}, rng.random(6000) < chance)


def survey_of_units(rng: Generator) -> Columns:
    data = panel("logit", 800, 6, rng, sd=1.0)
    chance = np.where(data["y"].reshape(800, 6).mean(axis=1) > 0.5, 0.35, 0.15)
    return only(data | {"w": 1 / chance[data["id"]]}, (rng.random(800) < chance)[data["id"]])


# Rows that are alike within a unit.


def shared_noise(units: int, rng: Generator) -> Columns:
    """Each row is a logit in a trait of its unit, and a unit's rows share half their noise."""
    data, x = panel("normal", units, 6, rng), rng.normal(size=units).repeat(6)
    noise = logit(ndtr(rng.normal(rng.normal(size=units).repeat(6)) / np.sqrt(2)))
    return data | {"x": x, "y": SLOPE * x + noise > 0}


def trial(law: str, groups: int, rng: Generator) -> Columns:
    """Half the groups are treated. They have from 5 to 25 rows each."""
    unit = np.arange(groups).repeat(rng.integers(5, 26, groups))
    eta = SLOPE * (unit % 2) + rng.normal(0, 0.7, groups)[unit]
    return {"id": unit, "x": unit % 2, "y": respond(law, eta, rng)}


def reform(units: int, waves: int, treated: int, rng: Generator) -> Columns:
    """Some units change half way through the waves, and shocks die away by a quarter a wave."""
    data = panel("normal", units, waves, rng)
    ages = np.arange(waves) - np.arange(waves)[:, None]
    shocks = rng.normal(size=(units, waves)) @ np.triu(0.75 ** ages.clip(0))
    on = 1.0 * ((data["id"] < treated) & (data["t"] >= waves // 2))
    return data | {"x": on, "y": SLOPE * on + shocks.ravel() + data["id"] % 3}


def varying_slopes(units: int, rng: Generator, singletons: int = 0) -> Columns:
    """Units of 12 rows, with slopes of their own about SLOPE; then units of one row."""
    unit = np.append(np.arange(units).repeat(12), units + np.arange(singletons))
    levels, slopes = rng.normal(size=(2, units + singletons))[:, unit]
    x = rng.normal(size=len(unit))
    return {"id": unit, "x": x, "y": rng.normal(levels + (SLOPE + 0.4 * slopes) * x)}


def mostly_zero(rng: Generator) -> Columns:
    data = confounded("negbin", 240, 5, rng)
    return data | {"y": data["y"] * (data["id"] < 60)}


def own_trends(rng: Generator) -> Columns:
    data = confounded("normal", 60, 8, rng)
    trend = rng.normal(0, 0.3, 60)[data["id"]] * data["t"]
    return data | {"x": data["x"] + trend, "y": data["y"] + (1 + SLOPE) * trend}


def logit_with_margin(waves: int, rng: Generator) -> Columns:
    data = confounded("logit", 250, waves, rng)
    return data | {"truth": SLOPE * np.mean(expit(data["eta"]) * expit(-data["eta"]))}


def logit_with_mean(waves: int, x: float, rng: Generator) -> Columns:
    data = confounded("logit", 250, waves, rng)
    truth = np.mean(expit(data["eta"] + SLOPE * (x - data["x"])))
    return data | {"truth": truth, "set": np.full(len(data["x"]), x)}


EFFECT_LAWS = {
    "normal": lambda z: z,
    "bimodal": lambda z: 2.5 * np.sign(z) + 0.3 * z,
    "skewed": lambda z: np.exp(z) - 2,
    "wide": lambda z: 3 * z,
    "rare": lambda z: z - 4,
}
SCALES = {"probit": 0.6, "cloglog": 0.7}  # of a log odds
CHANCES = {
    "logit": expit,
    "probit": lambda eta: ndtr(SCALES["probit"] * eta),
    "cloglog": lambda eta: -np.expm1(-np.exp(SCALES["cloglog"] * eta)),
    "cauchit": lambda eta: 0.5 + np.arctan(eta) / np.pi,
}


def steep(link: str, slope: float, units: int, waves: int, firms: int, rng: Generator) -> Columns:
    """x nearly predicts the outcome. The weights vary a little, and units change firm each wave."""
    unit, wave = np.divmod(np.arange(units * waves), waves)
    trait, firm = rng.normal(size=units)[unit], rng.integers(firms, size=len(unit))
    x, noise = rng.normal(trait / 2), rng.normal if link == "probit" else rng.logistic
    eta = slope * x + trait + rng.normal(0, 0.5, firms)[firm]
    y, w = 1 * (noise(size=len(unit)) < eta), rng.uniform(0.8, 1.2, len(unit))
    return {"id": unit, "t": wave, "other": firm, "x": x, "y": y, "w": w, "truth": np.array(slope)}


def few_movers(slope: float, units: int, waves: int, firms: int, rng: Generator) -> Columns:
    """A unit draws a new firm in 15% of the waves. "truth" is the margin of x."""
    unit, wave = np.divmod(np.arange(units * waves), waves)
    spell = np.cumsum((wave == 0) | (rng.random(len(unit)) < 0.15)) - 1
    trait, firm = rng.normal(size=units)[unit], rng.integers(firms, size=len(unit))[spell]
    x = rng.normal(trait / 2)
    p = expit(slope * (x - 0.5) + trait + rng.normal(0, 0.5, firms)[firm])
    y, margin = 1 * (rng.random(len(unit)) < p), slope * np.mean(p * (1 - p))
    return {"id": unit, "other": firm, "x": x, "y": y, "truth": np.array(margin)}


def few_events(theta: float, units: int, waves: int, firms: int, rng: Generator) -> Columns:
    """Negative binomial counts with a mean of about 0.6. Units change firm each wave."""
    unit, firm = np.arange(units).repeat(waves), rng.integers(firms, size=units * waves)
    effects = rng.normal(0, 0.7, units)[unit] + rng.normal(0, 0.5, firms)[firm] * (firms > 1)
    x = rng.normal(0.3 * effects)
    y = rng.negative_binomial(theta, theta / (theta + np.exp(SLOPE * x + effects - 1)))
    return {"id": unit, "other": firm, "x": x, "y": y}


def binary_averages(
    law: str, units: int, waves: int, rng: Generator, link: str = "logit", lost: float = 0.0,
    others: int = 1,
) -> Columns:  # fmt: skip
    """x and a 0/1 column d go with the units' effects, and each has a slope of one log odds.

    A unit loses up to that share of its rows. A second factor has so many `others` as levels.
    "truth" is the margins of x and d, and the means at x = 1 and 3.
    """
    unit = np.arange(units).repeat(waves)
    kept = rng.random(len(unit)) >= lost * rng.random(units)[unit]
    unit, trait = unit[kept], rng.normal(size=units)[unit[kept]]
    other = rng.integers(others, size=len(unit))
    rest = EFFECT_LAWS[law](trait) - 0.5 + rng.normal(0, 0.7, others)[other] * (others > 1)
    x, d = rng.normal(trait / 2), 1.0 * (rng.random(len(unit)) < expit(trait))

    def mean(x: Any, d: Any) -> float:
        return CHANCES[link](x + d + rest).mean()

    slope = (mean(x + 1e-4, d) - mean(x - 1e-4, d)) / 2e-4
    truth = np.array([slope, mean(x, 1) - mean(x, 0), mean(1, d), mean(3, d)])
    y = rng.random(len(unit)) < CHANCES[link](x + d + rest)
    return {"id": unit, "other": other, "x": x, "d": d, "y": y, "truth": np.resize(truth, len(y))}


def persistent(
    rng: Generator, slope: float = SLOPE, growth: float = 0.0, lost: float = 0.0, x: float = 1.0
) -> Columns:
    """Six waves of y = slope * lag(y) + ..., which began long before. A share of rows is `lost`.

    The errors' log sd has that `growth` a wave, and the effect of x is that many times SLOPE.
    """
    data = confounded("normal", 300, 30, rng)
    noise = (data["y"] - data["eta"]) * np.exp(growth * (data["t"] - 24).clip(0))
    y = (data["eta"] + (x - 1) * SLOPE * data["x"] + noise).reshape(300, 30)
    for t in range(1, 30):
        y[:, t] += slope * y[:, t - 1]
    kept = (data["t"] >= 24) & (rng.random(y.size) >= lost)
    return only(data | {"y": y.ravel()}, kept) | {"truth": slope}


def state_dependent(units: int, waves: int, rng: Generator) -> Columns:
    """A logit in SLOPE * lag(y), which began long before."""
    data = confounded("logit", units, waves + 24, rng)
    eta, y = (data[name].reshape(units, -1) for name in ("eta", "y"))
    for t in range(1, waves + 24):
        y[:, t] = respond("logit", eta[:, t] + SLOPE * y[:, t - 1], rng)
    return only(data | {"y": y.ravel() * 1}, data["t"] >= 24) | {"truth": SLOPE}


def persistent_counts(rng: Generator) -> Columns:
    """A Poisson in 0.8 * log(1 + lag(y)), on 100 units of 41 waves."""
    data = panel("poisson", 100, 71, rng)
    eta, y = (data[name].reshape(100, -1) for name in ("eta", "y"))
    for t in range(1, 71):
        y[:, t] = respond("poisson", 0.2 + 0.2 * eta[:, t] + 0.8 * np.log1p(y[:, t - 1]), rng)
    return only(data | {"y": y.ravel()}, data["t"] >= 30) | {"truth": 0.8}


# Two grouping factors.


def short_and_rare(others: int, other_sd: float, nested: bool, rng: Generator) -> Columns:
    """A rare outcome in 500 units of two rows, with an sd of 2.5: where Laplace is worst."""
    data = panel("logit", 500, 2, rng, sd=2.5)
    other = data["id"] % others if nested else rng.permutation(1000) % others
    eta = data["eta"] + rng.normal(-2.5, other_sd, others)[other]
    return data | {"other": other, "y": respond("logit", eta, rng)}


def ratings(rng: Generator) -> Columns:
    """20 people rate 12 items, and x belongs to the item."""
    person, item = np.divmod(np.arange(240), 12)
    eta = SLOPE * (item % 2) + rng.normal(size=20)[person] + rng.normal(0, 0.7, 12)[item]
    return {"id": person, "other": item, "x": item % 2, "y": rng.normal(eta)}


def with_means(law: str, rng: Generator) -> Columns:
    data = panel(law, 80, 5, rng)
    return data | {"truth": data["eta"] if law == "normal" else np.exp(data["eta"])}
