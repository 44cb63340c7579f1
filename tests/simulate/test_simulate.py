"""simulate, bootstrap and power."""

import warnings
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sites import DATA, FAMILIES, RESPONSES, sites

import panelglm as pg
from panelglm._families import get_family
from panelglm._families.base import Predictors

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")

PANEL = sites(1, 400, 6, seed=3)
SMALL = DATA[DATA.site == "a"]
DRAWABLE = [
    (family, effects)
    for effects in ("", " + strata(id)", " + (1 | id)", " + (1 + x | id)")
    for family in FAMILIES[effects]
    if "quasi" not in family and (family, effects) != ("ordinal", " + strata(id)")
] + [("gaussian", " + fe(id)"), ("poisson", " + fe(id)")]


def link_of(family):
    return "log" if family in ("gamma", "inverse_gaussian") else None


@pytest.mark.parametrize(("family", "effects"), DRAWABLE)
def test_a_refit_to_simulated_responses_finds_the_fit(family, effects):
    fit = pg.fit(f"{RESPONSES[family]} ~ x{effects}", PANEL, family, link=link_of(family))
    drawn = fit.simulate(12, seed=1)
    assert drawn.index.equals(PANEL.index) and drawn.equals(fit.simulate(12, seed=1))
    data = PANEL.join(drawn)
    fits = pg.fit_many(fit.formula, data, family, responses=drawn.columns, link=fit.link)
    assert (abs(fits.coef.mean() - fit.coef) < 4.5 * fits.se.mean() / np.sqrt(12)).all()
    again = fits["sim_1"]
    shapes = [[each.dispersion or 1, each.theta or 1] for each in (again, fit)]
    np.testing.assert_allclose(*shapes, 0.5)
    for name, covariance in fit.re_cov.items():
        np.testing.assert_allclose(np.diag(again.re_cov[name]), np.diag(covariance), 0.6, 0.1)


@pytest.mark.parametrize("theta", [0.4, np.inf])
def test_positive_counts_follow_the_truncated_law(theta):
    at = Predictors(np.full((1, 100_000), np.log(1.3)), None, np.log(theta))
    drawn = get_family("hurdle_negbin").draw_counts(at, True, np.random.default_rng(0)).astype(int)
    law = stats.poisson(1.3) if np.isinf(theta) else stats.nbinom(theta, theta / (theta + 1.3))
    expected = [0, *law.pmf(range(1, 6)) / law.sf(0)]
    np.testing.assert_allclose(np.bincount(drawn)[:6] / len(drawn), expected, atol=0.005)


def test_strata_keep_their_totals_and_follow_the_conditional_law():
    data = PANEL[PANEL.id < 30]
    for name, family in (("count", "poisson"), ("binary", "binomial")):
        fit = pg.fit(f"{name} ~ x + strata(id)", data, family)
        drawn = fit.simulate(1500, seed=2)
        assert (
            drawn.groupby(data.id).sum().eq(data[name].groupby(data.id).sum(), axis=0).all().all()
        )
    unit = next(rows for _, rows in data.groupby("id") if rows.binary.sum() == 3)
    orders = np.array(sorted(set(permutations(unit.binary))))
    odds = np.exp(orders @ unit.x.to_numpy() * fit.coef["x"])
    seen = [(order == drawn.loc[unit.index].T).all(axis=1).sum() for order in orders]
    assert stats.chisquare(seen, 1500 * odds / odds.sum()).pvalue > 0.001


def test_simulated_responses_look_like_the_response():
    data = SMALL.assign(answer=np.where(SMALL.binary, "yes", "no"), x=SMALL.x.where(SMALL.t > 0))
    drawn = pg.fit("answer ~ x", data, "binomial").simulate(2, seed=0)
    assert set(drawn.sim_2) == {"no", "yes"} and drawn.index.equals(data.dropna().index)
    fit = pg.fit("cbind(wins, 5 - wins) ~ z", data, "binomial")
    assert fit.simulate(50, seed=0).mean().mean() == pytest.approx(data.wins.mean(), abs=0.05)
    fit = pg.fit("choice ~ z", data, "multinomial", reference="w")
    shares = fit.simulate(50, seed=0).eq("w").mean().mean()
    assert shares == pytest.approx((data.choice == "w").mean(), abs=0.02)


@pytest.mark.parametrize(
    ("formula", "family", "arguments", "message"),
    [
        ("count ~ x", "quasipoisson", {}, "no distribution"),
        ("grade ~ x + strata(id)", "ordinal", {}, "no distribution"),
        ("count ~ lag(count)", "poisson", {}, "lagged response"),
        ("count ~ x", "poisson", {"n": 0}, "whole number"),
        ("count ~ x", "poisson", {"n": 10**6}, "limit"),
        ("count ~ x", "poisson", {"seed": "one"}, "seed must be"),
    ],
)
def test_simulate_refusals(formula, family, arguments, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.fit(formula, PANEL, family, panel=("id", "t")).simulate(**arguments)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("binary ~ x + strata(id)", "binomial"),
        ("count ~ x + fe(id) + fe(t)", "poisson"),
        ("binary ~ x + (1 | id)", "binomial"),
        ("grade ~ x + (1 | id)", "ordinal"),
    ],
)
def test_a_replicate_is_a_fit_to_whole_groups(formula, family):
    boot = pg.fit(formula, SMALL, family).bootstrap(3, seed=5)
    rng = np.random.default_rng(np.random.SeedSequence(5).spawn(1)[0])
    copies = [
        SMALL[SMALL.id == unit].assign(id=k) for k, unit in enumerate(rng.integers(40, size=40))
    ]
    np.testing.assert_allclose(
        boot.draws.loc[0], pg.fit(formula, pd.concat(copies), family).coef, atol=2e-4
    )


def test_bootstrap_errors_are_near_the_sandwich():
    fit = pg.fit("count ~ x + z", PANEL, "poisson")
    for options in ({"vcov": "HC0"}, {"cluster": "id"}):
        robust = fit.update(**options)
        boot = robust.bootstrap(seed=1)
        np.testing.assert_allclose(boot.se, robust.se, 0.12)
        assert boot.failed == 0 and (boot.bias.abs() < 0.3 * boot.se).all()
    assert boot.draws.equals(fit.bootstrap(seed=1, cluster="id").draws)
    assert not boot.draws.equals(fit.bootstrap(seed=2, cluster="id").draws)


@pytest.mark.parametrize("method", ["percentile", "bca"])
def test_intervals_of_a_skewed_mean_match_scipy(method):
    y = np.random.default_rng(0).lognormal(size=40)
    boot = pg.fit("y ~ 1", {"y": y}).bootstrap(9999, seed=1)
    earlier = type("Earlier", (), {"bootstrap_distribution": boot.draws.to_numpy()[:, 0]})
    expected = stats.bootstrap(
        (y,), np.mean, n_resamples=0, method=method, bootstrap_result=earlier
    ).confidence_interval
    # SciPy's quantiles have rank 1 + (n - 1) p, where ours have (n + 1) p.
    np.testing.assert_allclose(boot.confint(method=method).iloc[0], expected, 2e-3)


def test_failed_replicates_are_counted():
    data = {"y": [0, 0, 0, 1, 0, 1, 1, 1], "x": np.arange(8.0)}
    with pytest.warns(pg.PanelGLMWarning, match="of 99 replicates"):
        boot = pg.fit("y ~ x", data, "binomial").bootstrap(99, seed=1)
    assert boot.failed == (~np.isfinite(boot.draws)).any(axis=1).sum() > 0
    assert np.isfinite(boot.se).all() and boot.confint().upper["x"] == np.inf
    assert f"{boot.failed} failed" in repr(boot)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reps": 10**9}, "1,000,000"),
        ({"reps": 1}, "from 2"),
        ({"cluster": "t"}, "lie within"),
        ({"cluster": "site"}, "only one"),
        ({"cluster": "idd"}, "did you mean"),
    ],
)
def test_bootstrap_refusals(arguments, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.fit("count ~ x + strata(id)", SMALL, "poisson").bootstrap(**arguments)


def uniform(rng):
    return {"x": rng.uniform(0, 30, 30)}


@pytest.mark.parametrize(("slope", "rates"), [(0.0, [0.42, 0.05]), (0.05, [0.56, 0.986])])
def test_rejection_rates_of_a_small_poisson(slope, rates):
    result = pg.power("y ~ x", uniform, "poisson", coef={"(Intercept)": 0.5, "x": slope}, seed=1)
    assert (abs(result.table.power - rates) < 0.005 + 3 * result.table.mc_se).all()
    np.testing.assert_allclose(result.table.coverage, 0.95, atol=0.012)
    fit = result.fits[7777]
    np.testing.assert_allclose(fit.coef, result.fits.coef.loc[7777], atol=1e-7)
    np.testing.assert_allclose(fit.update().coef, fit.coef)
    assert result.failed == 0 and "10,000 replicates" in repr(result)


def test_power_of_a_t_test_is_exact():
    design = pd.DataFrame({"arm": ["a", "b"] * 8})
    table = pg.power("y ~ arm", design, coef=[0, 2], dispersion=4, seed=1).table
    critical = stats.t.ppf(0.975, 14)
    expected = stats.nct.sf(critical, 14, 2) + stats.nct.cdf(-critical, 14, 2)
    assert (abs(table.power - [0.05, expected]) < 3.5 * table.mc_se).all()


@pytest.mark.parametrize("test", ["wald", "lr"])
def test_power_counts_separated_replicates_as_the_test_would(test):
    """Against the enumeration of every two-by-two table."""
    ones = np.stack(np.meshgrid(np.arange(41.0), np.arange(41.0)))
    chances = stats.binom.pmf(ones, 40, special.expit([[[-1]], [[-4.5]]])).prod(axis=0)
    cells = np.stack([ones, 40 - ones])
    with np.errstate(divide="ignore", invalid="ignore"):
        wald = np.diff(special.logit(ones / 40), axis=0)[0] ** 2 / (1 / cells).sum(axis=(0, 1))
    ratio = 2 * special.rel_entr(cells, cells.mean(axis=1, keepdims=True)).sum(axis=(0, 1))
    expected = chances[{"wald": wald, "lr": ratio}[test] > stats.chi2.isf(0.05, 1)].sum()
    design, run = {"x": np.repeat([0.0, 1.0], 40)}, {"reps": 400, "seed": 1, "test": test}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = pg.power("y ~ x", design, "binomial", coef=[-1, -3.5], **run)
    assert len(caught) == (test == "wald") and result.failed == 0 < result.separated
    assert abs(result.table.power["x"] - expected) < 3 * np.sqrt(expected * (1 - expected) / 400)


def panel(rng):
    return {"id": np.arange(600) // 6, "x": rng.normal(size=600), "f": rng.choice(["a", "b"], 600)}


CUTS = {"lo|mid": -1, "mid|hi": 1, "x": 0.5}
LEVELS = {"b:(Intercept)": 0, "b:x": 0.5, "c:(Intercept)": 0.3, "c:x": -0.5}


@pytest.mark.parametrize(
    ("formula", "family", "truth"),
    [
        ("y ~ scale(x) + f", "negbin", {"coef": [1, 0.3, 0.2], "theta": 2}),
        ("y ~ x", "gamma", {"coef": [1, 0.3], "dispersion": 0.3, "link": "log"}),
        ("cbind(s, 4 - s) ~ x + offset(0 * id)", "binomial", {"coef": [0.2, 0.3]}),
        ("y ~ x | 1", "hurdle_negbin", {"coef": [1, 0.3, 0.5], "theta": 2}),
        ("y ~ x | 1", "zip", {"coef": [1, 0.3, -0.5]}),
        ("y ~ x + (1 | id)", "ordinal", {"coef": CUTS, "re_cov": {"id": 1}}),
        ("y ~ x + strata(id)", "ordinal", {"coef": CUTS, "re_cov": {"id": 1}}),
        ("y ~ x", "multinomial", {"coef": LEVELS, "reference": "a"}),
        ("y ~ x + strata(id)", "multinomial", {"coef": LEVELS}),
        ("y ~ x + strata(id)", "binomial", {"coef": [0.5], "re_cov": 2}),
        ("y ~ x + fe(id)", "poisson", {"coef": {"(Intercept)": 1, "x": 0.2}}),
        ("y ~ x + (x | id)", "gaussian", {"coef": [1, 1], "dispersion": 1, "re_cov": [1, 0.5]}),
        ("y ~ x", "poisson", {"coef": [1, 0.2], "cluster": "id"}),
    ],
)
def test_intervals_cover_the_truth(formula, family, truth):
    result = pg.power(formula, panel, family, reps=150, seed=1, **truth)
    assert result.failed == 0 and (result.table.coverage > 0.88).all()
    assert (result.table.bias.abs() < 0.4 * result.fits.se.mean()).all()
    np.testing.assert_allclose(result.fits[149].coef, result.fits.coef.loc[149], atol=2e-4)


@pytest.mark.filterwarnings("ignore:.*uses the likelihood")
@pytest.mark.parametrize(
    ("formula", "family", "truth"),
    [
        ("y ~ x + f", "gaussian", {"coef": [1, 0.05, 0], "dispersion": 2}),
        ("y ~ x + f", "negbin", {"coef": [1, 0.05, 0], "theta": 2}),
        ("y ~ x + f | 1", "zip", {"coef": [1, 0.05, 0, -0.5]}),
        ("y ~ x + (1 | id)", "binomial", {"coef": [0, 0.1], "re_cov": 1}),
        ("y ~ x + (1 | id)", "gaussian", {"coef": [0, 0.1], "dispersion": 1, "re_cov": 1}),
        ("y ~ x + strata(id)", "binomial", {"coef": [0.1]}),
        ("y ~ x + fe(id)", "poisson", {"coef": [0.1]}),
    ],
)
def test_power_by_likelihood_ratio_makes_the_tests_of_drop1(formula, family, truth):
    result = pg.power(formula, panel, family, reps=6, seed=1, test="lr", **truth)
    term = next(name for name in result.table.index if name.endswith("x"))
    expected = [result.fits[k].drop1("lr").p_value[term] for k in range(6)]
    np.testing.assert_allclose(result._p_values[term], expected, atol=2e-4)


def test_a_replicate_out_of_range_stops_no_other():
    result = pg.power("y ~ x", panel, "poisson", coef=[3.3, 1], link="identity", reps=40, seed=1)
    assert 0 < result.fits.failed < 40 and result.table.power["x"] == 1
    assert result.fits.error.dropna().str.contains("outside the range").all()


def test_power_counts_failures_and_plots():
    pytest.importorskip("matplotlib").use("Agg")
    with pytest.warns(pg.PanelGLMWarning, match="no test"):
        result = pg.power(
            "y ~ x", panel, "poisson", coef=[3.3, 1], link="identity", reps=60, seed=1
        )
    assert result.failed == (~result.fits.converged).sum() > 0
    assert sum(bar.get_height() for bar in result.plot().axes[1].patches) == 60 - result.failed


@pytest.mark.parametrize(
    ("formula", "family", "arguments", "message"),
    [
        ("y ~ x", "poisson", {"coef": [1]}, r"each of \(Intercept\), x"),
        ("y ~ x", "poisson", {"coef": {"(Intercept)": 1, "x": 0, "z": 0}}, "no 'z'"),
        ("y ~ x", "poisson", {"coef": [0, 50]}, "outside the range"),
        ("y ~ x", "poisson", {"theta": 2}, "does not apply"),
        ("y ~ x", "poisson", {"re_cov": {"id": 1}}, "applies only"),
        ("y ~ x", "poisson", {"reps": 10**7}, "1,000,000"),
        ("y ~ x", "poisson", {"alpha": 5}, "alpha"),
        ("y ~ x", "poisson", {"test": "score"}, "wald, lr"),
        ("y ~ x", "poisson", {"test": "lr", "cluster": "id"}, "not valid"),
        ("y ~ x + strata(id)", "ordinal", {"test": "lr", "coef": CUTS}, "not valid"),
        ("y ~ z", "poisson", {}, "no column 'z'"),
        ("y ~ x", "negbin", {}, "needs theta"),
        ("y ~ x", "ordinal", {}, "levels are not known"),
        ("y ~ x", "quasipoisson", {}, "no distribution"),
        ("y ~ x + (1 | id)", "poisson", {}, "re_cov must give"),
        ("y ~ x + (1 | id)", "poisson", {"re_cov": -1}, "negative"),
    ],
)
def test_power_refusals(formula, family, arguments, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.power(formula, panel, family, **{"coef": [0, 0], "reps": 5} | arguments)
