"""How often the 95% interval of a plain call covers the truth, in good cases and in bad ones.

No call passes a safety option; where one option gives R's answer, its coverage stands beside the
default's. The output is the table of docs/coverage.md. Exits 1 if a case that is not a known limit
covers under 92% by more than chance, or is refused where it should be answered.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import truths
from truths import SLOPE, THETA, Columns, confounded, independent, panel, reform, trial

import panelglm as pg

LEAST = 0.92
Interval = Callable[[Any, Columns], tuple[Any, Any, Any]]  # lower, upper and the truth


def wald(fit: Any, data: Columns, term: str = "x") -> tuple[Any, Any, Any]:
    return *fit.tidy().loc[term, ["lower", "upper"]], SLOPE


def profile(fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    return *fit.confint().loc["x"], SLOPE


def of_lag(fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    return *fit.tidy().filter(like="lag(y)", axis=0).iloc[0][["lower", "upper"]], data["truth"]


def joint_test(fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    """The confidence region has the truth if the test of it does not reject."""
    return 0.0, fit.wald(["(Intercept) = 0", f"x = {SLOPE}"]).p_value, 0.05


def margin(fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    return *fit.margins().loc["x", ["lower", "upper"]], data["truth"]


def set_mean(fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    return *fit.means("x", at={"x": data["set"][:1]}).iloc[0][["lower", "upper"]], data["truth"]


def binary_average(place: int, fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    """One of those of `truths.binary_averages`."""
    if place < 2:
        table = fit.margins(terms="xd"[place])
    else:
        table = fit.means("x", at={"x": [2 * place - 3]})
    return *table.iloc[0][["lower", "upper"]], data["truth"][place]


def binary_slope(link: str, fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    return *wald(fit, data)[:2], truths.SCALES.get(link, 1.0)


def steep_slope(fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    return *wald(fit, data)[:2], data["truth"]


def slope_of(truth: float, fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    return *wald(fit, data)[:2], truth


def log_theta(fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    return *(np.log(fit.theta) + np.array([-1.96, 1.96]) * fit.theta_se / fit.theta), np.log(THETA)


def band(fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    return *fit.predict(interval=0.95)[["lower", "upper"]].to_numpy().T, data["truth"]


def bootstrap(fit: Any, data: Columns) -> tuple[Any, Any, Any]:
    return *fit.bootstrap(79, seed=data["seed"]).confint().loc["x"], SLOPE


def credible(posterior: Any, data: Columns, term: str = "x") -> tuple[Any, Any, Any]:
    return *posterior.draws[term].quantile([0.025, 0.975]), SLOPE


def sample(formula: str, data: Columns, family: str, **options: Any) -> Any:
    return pg.sample(
        formula, data, family, chains=1, draws=300, tune=60, seed=data["seed"], **options
    )


class Case(NamedTuple):
    name: str
    draw: Callable[[np.random.Generator], Columns]
    formula: str
    family: str = "gaussian"
    given: dict[str, Any] = {}  # options that describe the data or the model
    as_r: dict[str, Any] = {}
    interval: Interval = wald
    estimate: Callable[..., Any] = pg.fit
    thinning: int = 1  # a slow case gets this many times fewer replicates
    may_refuse: bool = False


def averaged(place: int, law: str, units: int, waves: int, **more: Any) -> Case:
    link, others = more.get("link", "logit"), more.get("others")
    quantity = ("Margin", "Effect of a 0/1 column", "Mean at x = 1", "Mean at x = 3")[place]
    name = f"{quantity}, {link}, {law} effects, {units:,} units of {waves} waves"
    name += ", unbalanced" * ("lost" in more) + f", crossed with {others} levels" * bool(others)
    draw = partial(truths.binary_averages, law, units, waves, **more)
    formula = "y ~ x + d + fe(id)" + " + fe(other)" * bool(others)
    given, interval = {"link": link}, partial(binary_average, place)
    return Case(name, draw, formula, "binomial", given, DUMMIES, interval, thinning=5)


def corrected(link: str, law: str, units: int, waves: int, **more: Any) -> Case:
    others = more.get("others")
    name = f"Slope, {link}, {law} effects, {units:,} units of {waves} waves"
    name += ", unbalanced" * ("lost" in more) + f", crossed with {others} levels" * bool(others)
    draw = partial(truths.binary_averages, law, units, waves, link=link, **more)
    formula = "y ~ x + d + fe(id)" + " + fe(other)" * bool(others)
    interval, thinning = partial(binary_slope, link), 10 if units * waves > 10_000 else 5
    return Case(name, draw, formula, "binomial", {"link": link}, STEP, interval, thinning=thinning)


def weighted(what: str, law: str, tie: str, units: int, waves: int, **more: Any) -> Case:
    name = f"{what}, {law}, weights tied to {tie}, {units:,} units of {waves} waves"
    draw = partial(truths.unevenly_weighted, law, tie, units, waves)
    family, link = (law, {}) if law == "negbin" else ("binomial", {"link": law})
    given = WEIGHTED | link | {"weight_type": "sampling"}
    return Case(name, draw, FE, family, given, BIASED, thinning=2)._replace(**more)


PLAIN, FE, TWO_WAY = "y ~ x", "y ~ x + fe(id)", "y ~ x + fe(id) + fe(t)"
STRATA, RANDOM = "y ~ x + strata(id)", "y ~ x + (1 | id)"
NESTED, CROSSED = "y ~ x + (1 | other/id)", "y ~ x + (1 | id) + (1 | other)"
PANEL, BY_ID, WEIGHTED = {"panel": ("id", "t")}, {"cluster": "id"}, {"weights": "w"}
PROBIT, MODEL, ML, LAPLACE = (
    {"link": "probit"},
    {"vcov": "model"},
    {"reml": False},
    {"quadrature": 1},
)
CR2, FIRTH, STEP = {"vcov": "CR2"}, {"bias_correction": "firth"}, {"bias_correction": True}
BIASED = {"bias_correction": False}
DUMMIES, LIMITS = BIASED | MODEL, "Known limits"
DYNAMIC = "y ~ lag(y) + x + fe(id)"
LAGGED: Any = {
    "given": PANEL,
    "as_r": BIASED,
    "interval": of_lag,
    "thinning": 2,
}

# fmt: off
SECTIONS = {
    "Independent rows": [
        Case("Linear, 7 rows", partial(independent, "normal", 7), PLAIN),
        Case("The same: `wald()` of both coefficients", partial(independent, "normal", 7), PLAIN,
             interval=joint_test),
        Case("Gamma, 12 rows", partial(independent, "gamma", 12), PLAIN, "gamma", {"link": "log"}),
        Case("Logit, about 8 events: `confint()`", truths.rare_events, PLAIN, "binomial",
             interval=profile),
        Case("Negbin, 100 rows", partial(independent, "negbin", 100), PLAIN, "negbin"),
        Case("Zip, 200 rows", partial(independent, "inflated", 200), PLAIN, "zip",
             interval=partial(wald, term="count_x")),
        Case("Margin of a skewed income under `log1p()`", truths.incomes, "y ~ log1p(x)",
             "binomial", interval=margin),
        Case("Margin of a 0/1 column, Poisson", truths.rare_exposure, PLAIN, "poisson",
             interval=margin),
    ],
    "Other families": [
        Case("`negbin1`, 60 units", partial(truths.panel, "negbin1", 60, 5), RANDOM, "negbin1"),
        Case("`truncated_poisson`, 60 units", partial(truths.panel, "positive poisson", 60, 5),
             RANDOM, "truncated_poisson"),
        Case("`truncated_negbin`, 150 rows", partial(independent, "positive negbin", 150), PLAIN,
             "truncated_negbin"),
        Case("`betabinomial`, 100 rows", partial(independent, "of ten", 100),
             "cbind(y, 10 - y) ~ x", "betabinomial"),
        Case("`tobit`, 60 units", partial(truths.panel, "censored", 60, 5), RANDOM, "tobit"),
        Case("Slope of a log sd, 150 rows", partial(independent, "spreading", 150), PLAIN,
             given={"dispformula": "~ x"}, interval=partial(wald, term="disp_x")),
        Case("Ordinal slope with a scale, 300 rows", partial(independent, "spreading grades", 300),
             PLAIN, "ordinal", {"dispformula": "~ x"}),
    ],
    "Firth's estimator, where 15 of 150 rows are exposed": [
        Case("Logit, about 8 events: `confint()`", partial(truths.few_exposed, "logit", -3), PLAIN,
             "binomial", FIRTH, interval=profile),
        Case("The same, with `cluster=`", partial(truths.few_exposed, "logit", -3), PLAIN,
             "binomial", FIRTH | BY_ID),
        Case("Logit `strata()`, about 19 events: `confint()`",
             partial(truths.few_exposed, "logit", -2), STRATA, "binomial", FIRTH, interval=profile),
        Case("Probit: `confint()`", partial(truths.few_exposed, "probit", -2), PLAIN, "binomial",
             FIRTH | PROBIT, interval=profile),
        Case("Poisson: `confint()`", partial(truths.few_exposed, "poisson", -3), PLAIN, "poisson",
             FIRTH, interval=profile),
        Case("Ordinal: `confint()`", partial(truths.few_exposed, "graded", -4), PLAIN, "ordinal",
             FIRTH, interval=profile),
    ],
    "Weights": [
        Case("15 cell means, weighted by their sizes", truths.cell_means, PLAIN, given=WEIGHTED),
        Case("Logit on a frequency table", truths.frequency_table, PLAIN, "binomial", WEIGHTED),
        Case("Logit with survey weights", truths.survey, PLAIN, "binomial", WEIGHTED, MODEL),
        Case("The same, with a random intercept", truths.survey_of_units, RANDOM, "binomial",
             WEIGHTED, MODEL, thinning=2),
    ],
    "Estimating equations and other sandwiches": [
        Case("Logit `gee()`, 200 units", partial(truths.shared_noise, 200), "y ~ x + gee(id)",
             "binomial"),
        Case("Poisson `gee()` with a wrong AR(1), overdispersed", partial(panel, "negbin", 150, 5),
             "y ~ x + gee(id, 'ar1', t)", "poisson"),
        Case("CR2, a trial in 6 groups", partial(trial, "normal", 6), PLAIN, given=BY_ID | CR2),
        Case("CR2 after `gee()`, a trial in 8 groups", partial(trial, "normal", 8),
             "y ~ x + gee(id)", given=CR2),
        Case("CR2, reform in 4 of 8 units", partial(reform, 8, 12, 4), TWO_WAY, given=BY_ID | CR2),
        Case("Newey-West, 20 units and 100 waves", partial(reform, 20, 100, 10), TWO_WAY,
             given=PANEL | {"vcov": "NW(20)"}, thinning=2),
        Case("Driscoll-Kraay, 20 units and 50 waves", partial(confounded, "normal", 20, 50), FE,
             given=PANEL | {"vcov": "DK"}, thinning=2),
    ],
    "Clusters": [
        Case("Logit with `cluster=`, 200 units", partial(truths.shared_noise, 200), PLAIN,
             "binomial", BY_ID),
        Case("Logit with `panel=`, 200 units", partial(truths.shared_noise, 200), PLAIN,
             "binomial", PANEL, MODEL),
        Case("Linear with `cluster=`, 12 units", partial(truths.varying_slopes, 12), PLAIN,
             given=BY_ID),
        Case("`fe()`, 12 units and 400 singletons",
             partial(truths.varying_slopes, 12, singletons=400), FE, as_r=MODEL),
        Case("Reform in 20 of 40 units, 12 waves", partial(reform, 40, 12, 20), TWO_WAY,
             as_r=MODEL),
        Case("Reform in 15 of 30 units, 50 waves", partial(reform, 30, 50, 15), TWO_WAY,
             as_r=MODEL),
        Case("Reform in 1 of 40 units", partial(reform, 40, 12, 1), TWO_WAY, as_r=MODEL,
             may_refuse=True),
        Case("Poisson `fe()`, overdispersed", partial(confounded, "negbin", 150, 5), FE, "poisson",
             as_r=MODEL),
        Case("Poisson `strata()`, overdispersed", partial(confounded, "negbin", 150, 5), STRATA,
             "poisson", as_r=MODEL),
        Case("Quasi-Poisson `fe()`, 75% of units always zero", truths.mostly_zero, FE,
             "quasipoisson", as_r=MODEL),
        Case("A trend for each unit, `fe(id[t])`", truths.own_trends, "y ~ x + fe(id[t])"),
    ],
    "Short panels": [
        Case("Logit `strata()`, 5 waves: `confint()`", partial(confounded, "logit", 200, 5), STRATA,
             "binomial", interval=profile),
        Case("Ordinal `strata()`, 5 waves", partial(confounded, "graded", 200, 5), STRATA,
             "ordinal"),
        Case("Logit `fe()`, 2 waves", partial(confounded, "logit", 600, 2), FE, "binomial",
             as_r=DUMMIES),
        Case("Two-way logit `fe()`, 4 waves", partial(confounded, "logit", 400, 4), TWO_WAY,
             "binomial", as_r=DUMMIES, thinning=2),
        Case("Margin of a logit `fe()`, 6 waves", partial(truths.logit_with_margin, 6), FE,
             "binomial", as_r=DUMMIES, interval=margin, thinning=4),
        *(Case(f"Its mean at x = {x}, {waves} waves", partial(truths.logit_with_mean, waves, x), FE,
               "binomial", as_r=DUMMIES, interval=set_mean, thinning=4)
          for waves, x in [(3, 1), (3, 5), (8, 3)]),
        Case("Probit `fe()`, 3 waves", partial(confounded, "probit", 300, 3), FE, "binomial",
             PROBIT, DUMMIES, may_refuse=True),
        Case("Probit `fe()`, 6 waves", partial(confounded, "probit", 300, 6), FE, "binomial",
             PROBIT, DUMMIES, thinning=2),
        Case("Probit `fe()`, 20 waves", partial(confounded, "probit", 150, 20), FE, "binomial",
             PROBIT, DUMMIES, thinning=2),
        corrected("probit", "bimodal", 3000, 5),
        corrected("probit", "normal", 10_000, 5),
        corrected("probit", "rare", 2000, 12),
        corrected("probit", "bimodal", 1000, 6, others=8),
        corrected("cloglog", "skewed", 1000, 9, lost=0.5),
        corrected("cauchit", "bimodal", 1000, 6),
        Case("Probit slope of 2.5, uneven weights, 100 units of 15 waves",
             partial(truths.steep, "probit", 2.5, 100, 15, 1), FE, "binomial",
             PROBIT | WEIGHTED | {"weight_type": "sampling"}, STEP, steep_slope, thinning=2),
        Case("Logit slope of 3, `fe(id[t])`, 200 units of 15 waves",
             partial(truths.steep, "logit", 3.0, 200, 15, 1), "y ~ x + fe(id[t])", "binomial",
             {}, STEP, steep_slope, thinning=2, may_refuse=True),
        Case("Logit slope of 3.5, 400 workers of 10 waves in 160 firms",
             partial(truths.steep, "logit", 3.5, 400, 10, 160), FE + " + fe(other)", "binomial",
             {}, STEP, steep_slope, thinning=2),
        Case("Logit slope of 4, few movers, 400 workers of 4 waves in 50 firms",
             partial(truths.few_movers, 4.0, 400, 4, 50), FE + " + fe(other)", "binomial",
             {}, DUMMIES, partial(slope_of, 4.0), thinning=2),
        Case("Logit slope of 2, few movers, 20,000 workers of 4 waves in 2,500 firms",
             partial(truths.few_movers, 2.0, 20_000, 4, 2500), FE + " + fe(other)", "binomial",
             {}, DUMMIES, partial(slope_of, 2.0), thinning=10),
        Case("Margin of a logit, few movers, 3,000 workers of 5 waves in 1,000 firms",
             partial(truths.few_movers, 1.0, 3000, 5, 1000), FE + " + fe(other)", "binomial",
             {}, DUMMIES, margin, thinning=5),
        Case("Poisson with few events, 5,000 units of 4 waves in 1,300 firms",
             partial(truths.few_events, 1000, 5000, 4, 1300), FE + " + fe(other)", "poisson",
             as_r=BIASED, thinning=5),
        Case("Negbin's theta on the same design",
             partial(truths.few_events, THETA, 5000, 4, 1300), FE + " + fe(other)", "negbin",
             {}, BIASED, log_theta, thinning=10),
        Case("Negbin slope, a theta of 0.5 and few events, 10,000 units of 4 waves",
             partial(truths.few_events, 0.5, 10_000, 4, 1), FE, "negbin", as_r=BIASED, thinning=10),
        Case("Negbin `fe()`, 3 waves", partial(confounded, "negbin", 200, 3), FE, "negbin",
             as_r=DUMMIES, thinning=2),
        Case("Its theta, 6 waves", partial(confounded, "negbin", 150, 6), FE, "negbin",
             as_r=DUMMIES, interval=log_theta, thinning=2),
    ],
    "Sampling weights that vary within the units of `fe()`": [
        *(weighted("Slope", "logit", tie, 300, 6) for tie in ("nothing", "x", "y", "x and y")),
        weighted("Slope", "logit", "x and y", 3000, 2),
        weighted("Slopes that differ", "logit", "the slope", 3000, 2,
                 draw=partial(truths.two_kinds, 3000, "", True)),
        weighted("Slopes that differ", "logit", "the slope and x", 10_000, 2,
                 draw=partial(truths.two_kinds, 10_000, "x", True)),
        weighted("Slope", "logit", "x and y in the heavy units", 1000, 2,
                 draw=partial(truths.two_kinds, 1000, "both", False)),
        weighted("Trend", "logit", "dropout after a success", 1000, 5,
                 draw=partial(truths.dropout, 1000, 5)),
        weighted("Age", "logit", "dropout, no time in the call", 3000, 3, may_refuse=True,
                 draw=partial(truths.dropout_by_age, 3000, 3)),
        weighted("Age", "logit", "dropout, months in `panel=`", 3000, 3,
                 draw=partial(truths.dropout_by_age, 3000, 3),
                 given=WEIGHTED | {"panel": ("id", "month")}),
        weighted("Two-way slope", "logit", "nothing", 300, 6, formula=TWO_WAY),
        weighted("Margin", "logit", "x and y", 300, 24, interval=margin),
        weighted("Slope", "probit", "nothing", 300, 6, may_refuse=True),
        weighted("Slope", "probit", "x and y", 200, 40),
        weighted("Slope", "negbin", "x and y", 300, 12),
        weighted("Theta", "negbin", "nothing", 200, 12, interval=log_theta),
    ],
    "Averages of a binary `fe()`": [
        averaged(0, "bimodal", 5000, 4),
        averaged(1, "bimodal", 5000, 4),
        averaged(2, "bimodal", 5000, 4),
        averaged(3, "bimodal", 5000, 4),
        averaged(0, "bimodal", 20_000, 4),
        averaged(3, "bimodal", 200, 3),
        averaged(0, "skewed", 5000, 3),
        averaged(1, "rare", 2000, 8, lost=0.7),
        averaged(2, "wide", 500, 20),
        averaged(1, "normal", 500, 4, others=4),
        averaged(0, "normal", 2000, 5, others=500),
        averaged(0, "bimodal", 3000, 5, link="probit"),
        averaged(2, "wide", 2000, 8, link="probit"),
        averaged(1, "skewed", 2000, 6, link="cloglog"),
        averaged(1, "bimodal", 3000, 6, link="cauchit"),
    ],
    "Other families under `fe()`, 200 units of 6 waves": [
        Case(f"`{family}`", partial(confounded, law, 200, 6), formula, family,
             as_r=BIASED, thinning=2)
        for family, law, formula in [
            ("negbin1", "negbin1", FE),
            ("truncated_poisson", "positive poisson", FE),
            ("truncated_negbin", "positive negbin", FE),
            ("betabinomial", "of ten", "cbind(y, 10 - y) ~ x + fe(id)"),
            ("tobit", "censored", FE),
        ]
    ],
    "The slope of `lag(y)`, 300 units of 6 waves": [
        Case("Linear `fe()`", truths.persistent, DYNAMIC, **LAGGED),
        Case("The same, two-way, with 15% of rows lost", partial(truths.persistent, lost=0.15),
             DYNAMIC + " + fe(t)", **LAGGED),
        Case("The same, the errors' sd grows 20% a wave", partial(truths.persistent, growth=0.18),
             DYNAMIC, **LAGGED, may_refuse=True),
        Case("The same, a slope of 0.9", partial(truths.persistent, slope=0.9), DYNAMIC, **LAGGED,
             may_refuse=True),
        Case("Logit with `initial(y)`", partial(truths.state_dependent, 300, 6),
             "y ~ lag(y) + x + initial(y) + between(x) + (1 | id)", "binomial", PANEL,
             interval=of_lag, thinning=4),
        Case("Logit `fe()`, 100 units of 40 waves", partial(truths.state_dependent, 100, 40),
             DYNAMIC, "binomial", **LAGGED | {"thinning": 4}),
        Case("Poisson `fe()`, a slope of 0.8, 100 units of 41 waves", truths.persistent_counts,
             "y ~ log1p(lag(y)) + x + fe(id)", "poisson", **LAGGED, may_refuse=True),
    ],
    "Random effects": [
        Case("Logit, 200 units of 5 waves: `confint()`", partial(panel, "logit", 200, 5), RANDOM,
             "binomial", interval=profile, thinning=4),
        Case("Linear, a trial in 6 groups", partial(trial, "normal", 6), RANDOM, as_r=ML),
        Case("Linear, random slopes in 8 groups", partial(truths.varying_slopes, 8),
             "y ~ x + (x | id)", as_r=ML),
        Case("Linear, 20 people crossed with 12 items", truths.ratings, CROSSED, as_r=ML,
             thinning=2),
        Case("Logit, a trial in 10 groups", partial(trial, "logit", 10), RANDOM, "binomial"),
        Case("Nested logit, 2 rows a unit, sd 2.5", partial(truths.short_and_rare, 25, 0.5, True),
             NESTED, "binomial", as_r=LAPLACE, thinning=5),
        Case("The same, crossed with 25 levels", partial(truths.short_and_rare, 25, 0.5, False),
             CROSSED, "binomial", as_r=LAPLACE, thinning=5),
        Case("The same, crossed with a second such factor",
             partial(truths.short_and_rare, 500, 2.5, False), CROSSED, "binomial", as_r=LAPLACE,
             thinning=20, may_refuse=True),
        Case("Means of known groups, linear", partial(truths.with_means, "normal"), RANDOM,
             interval=band, thinning=5),
        Case("Means of known groups, Poisson", partial(truths.with_means, "poisson"), RANDOM,
             "poisson", interval=band, thinning=5),
    ],
    "Bootstrap, 79 replicates": [
        Case("Logit on a frequency table", truths.frequency_table, PLAIN, "binomial", WEIGHTED,
             interval=bootstrap, thinning=2),
        Case("`fe()` of two levels", partial(confounded, "normal", 2, 100), FE, interval=bootstrap,
             thinning=4),
        Case("20 people crossed with 12 items", truths.ratings, CROSSED, interval=bootstrap,
             thinning=10),
    ],
    "Default priors": [
        Case("`year * arm`, with calendar years", truths.calendar_trend, "y ~ year * arm",
             interval=partial(credible, term="year:arm"), estimate=sample, thinning=10),
        Case("Logit `strata()`, x nearly constant in a unit", truths.steady_trait, STRATA,
             "binomial", interval=credible, estimate=sample, thinning=2),
    ],
    LIMITS: [
        Case("Linear, the spread grows with x", truths.unequal_spread, PLAIN),
        Case("Pooled Poisson, overdispersed", partial(independent, "negbin", 300), PLAIN,
             "poisson"),
        Case("Pooled logit on a panel that is not declared", partial(truths.shared_noise, 200),
             PLAIN, "binomial"),
        Case("Survey weights rounded to whole numbers", partial(truths.survey, rounded=True), PLAIN,
             "binomial", WEIGHTED),
        weighted("Slopes that differ", "logit", "x and y in the heavy units", 3000, 2,
                 draw=partial(truths.two_kinds, 3000, "both", True)),
        Case("Reform in 2 of 40 units", partial(reform, 40, 12, 2), TWO_WAY, as_r=MODEL),
        Case("Reform in 5 of 40 units", partial(reform, 40, 12, 5), TWO_WAY, as_r=MODEL),
        Case("Reform in 4 of 8 units, too few to cluster", partial(reform, 8, 9, 4), TWO_WAY),
        Case("Random intercept that is correlated with x", partial(confounded, "normal", 200, 5),
             RANDOM),
        Case("Linear `fe()`, `lag(y)` of 0.95 and no covariate, 6 waves",
             partial(truths.persistent, slope=0.95, x=0.0), "y ~ lag(y) + fe(id)", **LAGGED),
    ],
}
# fmt: on


def covered(case: Case, data: Columns, options: dict[str, Any]) -> float:
    """The share of a replicate's intervals that cover; NaN if the call raises, or gives none."""
    try:
        fit = case.estimate(case.formula, data, case.family, threads=1, **case.given | options)
        lower, upper, truth = case.interval(fit, data)
    except pg.PanelGLMError:
        return np.nan
    return np.nan if np.isnan(upper - lower).any() else np.mean((lower <= truth) & (truth <= upper))


def run(case: Case, replicates: int, seed: int) -> np.ndarray:
    """Replicates by calls: the default, and then any with R's option."""
    results = []
    for k in range(replicates):
        data = case.draw(np.random.default_rng([seed, k])) | {"seed": k}
        results.append([covered(case, data, own) for own in [{}, case.as_r][: 1 + bool(case.as_r)]])
    return np.array(results)


def coverage(results: np.ndarray) -> str:
    return "none" if np.isnan(results).all() else f"{np.nanmean(results):.1%}"


def falls_short(case: Case, results: np.ndarray) -> bool:
    answered = results[~np.isnan(results)]
    if len(answered) < 0.95 * len(results) and not case.may_refuse:
        return True
    chance = 2.5 * np.sqrt(LEAST * (1 - LEAST) / max(len(answered), 1))
    return len(answered) > 0 and answered.mean() < LEAST - chance


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases or sections with one of these")
    parser.add_argument("--replicates", type=int, default=1000, help="slow cases get a share")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--times", action="store_true", help="print each case's to standard error")
    args = parser.parse_args()
    if args.replicates < 1:
        parser.error("give at least 1 replicate")
    warnings.simplefilter("ignore", pg.PanelGLMWarning)
    print("| Case | Replicates | Refused | Covers | With R's option | That option |")
    print("|---|--:|--:|--:|--:|---|")
    short = []
    for section, cases in SECTIONS.items():
        chosen = [c for c in cases if any(w in f"{section} {c.name}" for w in args.words or [""])]
        if chosen:
            print(f"| **{section}** | | | | | |")
        for case in chosen:
            began = time.process_time()
            results = run(case, max(args.replicates // case.thinning, 1), args.seed)
            option = ", ".join(f"`{k}={v!r}`".replace("'", '"') for k, v in case.as_r.items())
            figures = [
                f"{len(results):,}",
                f"{np.isnan(results[:, 0]).sum():,}",
                coverage(results[:, 0]),
            ]
            other = coverage(results[:, 1]) if case.as_r else ""
            print(f"| {' | '.join([case.name, *figures, other, option])} |", flush=True)
            if args.times:
                print(f"{time.process_time() - began:.2f} s", file=sys.stderr)
            if section != LIMITS and falls_short(case, results[:, 0]):
                short.append(case.name)
    print(f"{time.process_time():.0f} s; short: {'; '.join(short) or 'none'}", file=sys.stderr)
    return int(bool(short))


if __name__ == "__main__":
    sys.exit(main())
