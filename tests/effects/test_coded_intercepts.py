"""Large factors beside effects stay codes, and give what their dummies give."""

import tracemalloc
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg
from panelglm import _dummies
from panelglm._effects import coded_intercepts, conditioned_likelihoods, gee_equations
from panelglm._formula import matrix

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")


@pytest.fixture
def keep_codes(monkeypatch):
    """Once it is called, the smallest factor stays codes, and is written out in many blocks."""

    def switch(modules=(matrix, coded_intercepts)):
        monkeypatch.setattr(_dummies, "BLOCK", 500)
        monkeypatch.setattr(matrix, "MANY_DUMMIES", 1)
        monkeypatch.setattr(gee_equations, "LONG_RUN", 20)
        for module in modules:
            monkeypatch.setattr(module, "repay_codes_beside_effects", lambda rows, count: count > 0)

    return switch


def panel(units=60, periods=12, levels=9):
    rng, rows = np.random.default_rng(0), units * periods
    data = pd.DataFrame({"id": np.arange(rows) // periods, "t": np.arange(rows) % periods})
    data["g"], data["firm"] = rng.integers(levels, size=rows), rng.integers(30, size=rows)
    data["x"], data["w"] = rng.normal(size=rows), rng.integers(4, size=rows)
    data["region"], data["treated"], data["third"] = data.id % 7, data.id % 2, data.id % 3
    eta = 0.3 * data.x + 0.5 * rng.normal(size=units)[data.id] + np.sin(data.g) / 3
    data["y"] = eta + rng.normal(size=rows)
    data["count"] = rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, rows))
    data["event"] = 1 * (rng.logistic(size=rows) < eta)
    data["gappy"] = data["count"] * (data.g != 3) * (data.id > 2)
    data["lone"] = np.where((data.id == 5) & (data.t < 4), levels, data.g)
    data["year"], data["copies"] = 2000 + data.t, 1 + data.w
    data["near"] = np.cos(data.g) + 1e-5 * rng.normal(size=rows)
    data["clumped"] = rng.negative_binomial(np.exp(eta) / 3, 1 / 4)  # some rows are not concave
    data["wins"] = rng.binomial(9, rng.beta(*(1.5 / (1 + np.exp([-eta, eta])))))
    data["team"], data["plant"] = data.id // 10, rng.integers(units // 15, size=rows)
    return data.sample(frac=1, random_state=0, ignore_index=True)


ROBUST = {"cluster", "vcov"}
CASES = [
    ("y ~ x + factor(g) + fe(id)", "gaussian", {}),
    ("y ~ x + factor(g) * x + fe(id) + fe(firm)", "gaussian", {"cluster": ["id", "t"]}),
    ("y ~ x + i(t, treated, ref = 3) + fe(id) + fe(t)", "gaussian", {"weights": "w"}),
    ("y ~ x + i(t, treated) + factor(region) + fe(id) + fe(t)", "gaussian", {"vcov": "HC1"}),
    ("y ~ x + factor(g) + fe(id[t]) + fe(firm[x])", "gaussian", {"cluster": "region"}),
    ("y ~ x + factor(lone) + fe(id) + fe(t)", "gaussian", {}),
    ("y ~ x + factor(g) + fe(id)", "gaussian", {"panel": ("id", "t"), "vcov": "NW(2)"}),
    ("y ~ x + factor(g) + fe(id)", "gaussian", {"panel": ("id", "t"), "vcov": "DK(2)"}),
    ("y ~ x + factor(g) + fe(id)", "gaussian", {"cluster": "region", "vcov": "CR2"}),
    ("y ~ x + factor(g) + fe(id[t]) + fe(t)", "gaussian", {"cluster": "region", "vcov": "CR2"}),
    (
        "count ~ x + factor(g) + fe(id)",
        "poisson",
        {"cluster": "t", "vcov": "CR2", "weights": "w"},
    ),
    (
        "y ~ x + factor(g) + fe(id)",
        "gaussian",
        {"vcov": "HC1", "weights": "copies", "weight_type": "frequency"},
    ),
    ("y ~ x + near + factor(g) + I(2 * near) + fe(id) + fe(t)", "gaussian", {}),
    ("count ~ x + factor(g) + year + I(year^2) + I(year^3) + fe(id)", "poisson", {}),
    ("y ~ x + lag(y) + factor(g) + fe(id)", "gaussian", {"panel": ("id", "t")}),
    (
        "y ~ x + lag(y) + factor(g) + fe(id) + fe(t)",
        "gaussian",
        {"panel": ("id", "t"), "vcov": "NW(1)"},
    ),
    ("clumped ~ x + factor(g) + fe(id)", "negbin1", {}),
    ("clumped ~ x + factor(g) + fe(id) + fe(t)", "negbin1", {"vcov": "model"}),
    ("cbind(wins, 9 - wins) ~ x + factor(g) + fe(id) + fe(t)", "betabinomial", {}),
    ("cbind(wins, 9 - wins) ~ x + factor(g) + fe(id)", "betabinomial", {"cluster": "t"}),
    ("count ~ x + factor(g) + offset(x / 9) + fe(id) + fe(firm)", "poisson", {"weights": "w"}),
    ("count ~ x + factor(g) + fe(id)", "quasipoisson", {"vcov": "model"}),
    ("count ~ x + factor(g) + fe(id) + fe(t)", "negbin", {}),
    ("count ~ x + factor(g) + fe(id)", "negbin1", {"bias_correction": False}),
    ("censored(y, left = 0) ~ x + factor(g) + fe(id)", "tobit", {"bias_correction": False}),
    ("censored(50 * y, 0, 60) ~ x + factor(g) + offset(x) + fe(id) + fe(t)", "tobit", {}),
    ("cbind(count, pmax(9 - count, 1)) ~ x + factor(g) + fe(id)", "betabinomial", {}),
    ("gappy ~ x + factor(g) + fe(id) + fe(t)", "poisson", {}),
    ("gappy ~ x + factor(g) + fe(id[t])", "poisson", {}),
    ("I(event * (g != 3)) ~ x + factor(g) + fe(id)", "binomial", {"bias_correction": False}),
    ("event ~ x + factor(g) + fe(id)", "binomial", {"link": "probit"}),
    ("event ~ x + factor(g) + factor(region) + fe(id)", "binomial", {}),
    ("event ~ x + factor(g) + fe(id) + fe(t)", "binomial", {}),
    ("y ~ x + i(g, ref = 2):x + i(t, x, ref = 0):factor(third) + fe(id)", "gaussian", {}),
    ("count ~ x * i(g) + i(t, keep = c(2, 5)):i(third):poly(x, 2) + fe(id)", "poisson", {}),
    ("y ~ x + C(g, sum) + fe(id) + fe(firm)", "gaussian", {}),
    ("count ~ x * C(g, helmert) + C(region, sum) + fe(id)", "poisson", {}),
    ("y ~ x + factor(third) / C(g, sum) + fe(id)", "gaussian", {}),
    ("count ~ x + I(g > 4) + C(g, sum) + fe(id)", "poisson", {}),
    ("event ~ x + C(g, poly) + fe(id) + fe(t)", "binomial", {}),
    ("count ~ x + factor(g) * year + fe(id)", "poisson", {}),
    ("count ~ x + factor(region):year + fe(id) + fe(firm)", "poisson", {"vcov": "model"}),
    ("y ~ x + factor(region) * year + fe(id)", "gaussian", {"vcov": "model"}),
    ("y ~ x + factor(firm):year + fe(id) + fe(firm)", "gaussian", {}),
    ("event ~ factor(g) * x + fe(id)", "binomial", {"cluster": "t", "weights": "w"}),
    ("event ~ x + factor(g) + fe(id) + fe(firm)", "binomial", {"weights": "w"}),
    ("I(event * (g != 3)) ~ x + factor(g) + fe(id) + fe(t)", "binomial", {}),
    ("I(event * (g != 3)) ~ x + factor(g) + fe(id)", "binomial", {}),
]


GROUPED = [
    ("event ~ x + factor(g) + factor(region) + I(id / 7) + strata(id)", "binomial", {}),
    ("event ~ factor(g) * x + strata(treated)", "binomial", {}),
    ("gappy ~ x + factor(lone) + strata(id)", "poisson", {"cluster": "region"}),
    ("pmin(count, 2) ~ x + factor(g) + strata(id)", "ordinal", {"weights": "region"}),
    ("pmin(count, 2) ~ x + factor(g) + strata(id)", "multinomial", {"cluster": "region"}),
    ("event ~ x + factor(g) + factor(region) + (1 | id)", "binomial", {"cluster": "id"}),
    ("gappy ~ x + factor(g) + I(g == 1) + (1 | id)", "poisson", {}),
    ("pmin(count, 2) ~ x + (1 | id)", "ordinal", {"nominal": "~ factor(t %% 5)"}),
    ("y ~ x + factor(g):x + factor(region) + (x | id)", "gaussian", {}),
    ("y ~ x + factor(g) + (1 | id) + (1 | firm)", "gaussian", {}),
    ("count ~ x + factor(g) + (1 | region / id)", "poisson", {}),
    ("count ~ x + factor(g) + (1 | id) + (1 | firm)", "poisson", {"quadrature": 1}),
    ("y ~ x * C(g, sum) + (1 | id)", "gaussian", {}),
    ("event ~ C(g, helmert) + factor(region):year + strata(id)", "binomial", {}),
    ("count ~ x + C(g, sum) * t + gee(id)", "poisson", {}),
    ("count ~ x + factor(g) + gee(id)", "poisson", {}),
    ("count ~ x + factor(g) + I(g == 1) + gee(id, corstr = 'ar1', waves = t)", "negbin", {}),
    ("event ~ factor(g) * x + gee(id, corstr = 'unstructured', waves = t)", "binomial", {}),
    ("y ~ 0 + factor(g) + gee(id)", "gaussian", {"weights": "region", "weight_type": "sampling"}),
    ("y ~ x + factor(g) + gee(region)", "gaussian", {"vcov": "CR2"}),
    ("count ~ x + factor(g) + gee(id)", "poisson", {"vcov": "CR2", "cluster": "region"}),
    ("y ~ x + factor(lone) + gee(id)", "gaussian", {"vcov": "CR2"}),
    ("I(1e9 * y) ~ x + factor(lone)", "gaussian", {"vcov": "CR2", "cluster": "region"}),
    ("count ~ x + factor(g) * x + I(g == 1)", "poisson", {"vcov": "HC3", "weights": "w"}),
    ("y ~ x + factor(lone) + I(lone == 1)", "gaussian", {"cluster": "id"}),
    ("y ~ near + factor(g) + x + I(g == 2) + I(x + near)", "gaussian", {"cluster": "id"}),
    ("event ~ x + near + factor(g) + strata(id)", "binomial", {}),
    ("count ~ x + near + factor(g) + (1 | id)", "poisson", {}),
]


def results(formula, family, options):
    data = panel()
    fit = pg.fit(formula, data, family, **options)
    return [
        fit.tidy()[["estimate", "se", "df"]],
        [fit.df_resid, fit.loglik, fit.dispersion or 0, fit.theta or 0],
        fit.predict(type="link"),
        fit.predict(data[:9].assign(x=1.0), interval=None if options.keys() & ROBUST else 0.9),
        fit.margins(terms="x")[["estimate", "se"]],
    ]


@pytest.mark.parametrize("written_out", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_codes_give_the_results_of_dummies(case, written_out, keep_codes):
    """They are `written_out` again in the small fits of a large batch."""
    dense = results(*case)
    keep_codes([matrix] + [coded_intercepts] * (not written_out))
    for own, expected in zip(results(*case), dense, strict=True):
        assert_allclose(own, expected, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize(("formula", "family", "options"), GROUPED)
def test_codes_without_fe(formula, family, options, keep_codes):
    def numbers():
        fit = pg.fit(formula, panel(), family, **options)
        link = fit.predict(type="link", interval=None if "multinomial" in family else 0.9)
        return fit.tidy()[["estimate", "se", "df"]], [fit.loglik or 0, fit.qic or 0], link

    dense = numbers()
    keep_codes()
    for own, expected in zip(numbers(), dense, strict=True):
        assert_allclose(own, expected, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("coded", [False, True])
@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x + factor(g) * {} + (1 | id)", "gaussian"),
        ("count ~ x + C(g, sum) * {} + gee(id)", "poisson"),
        ("y ~ x + factor(firm):{} + fe(id) + fe(firm)", "gaussian"),
    ],
)
def test_trends_by_level_do_not_depend_on_the_origin(formula, family, coded, keep_codes):
    expected = pg.fit(formula.format("t"), panel(), family).tidy().iloc[-8:][["estimate", "se"]]
    if coded:
        keep_codes()
    fit = pg.fit(formula.format("year"), panel(), family)
    assert_allclose(fit.tidy().iloc[-8:][["estimate", "se"]], expected, rtol=2e-5, atol=1e-7)


@pytest.mark.parametrize("origin", [2000, 4000])
def test_intervals_from_a_sandwich_do_not_depend_on_the_origin(origin):
    def band(data):
        fit = pg.fit("count ~ x + factor(g) * t + fe(id)", data, "poisson")
        return fit.predict(data[:9].assign(x=1.0), interval=0.9)

    data = panel()
    assert_allclose(band(data.assign(t=data.t + origin)), band(data), rtol=2e-6)


@pytest.mark.parametrize("written_out", [False, True])
@pytest.mark.parametrize("origin", [202401, 20240101])
@pytest.mark.parametrize(("level", "others"), [("region", "fe(t)"), ("g", "fe(g) + fe(t)")])
def test_trends_in_dates_beside_periods(level, others, origin, written_out, keep_codes, tmp_path):
    """One trend is aliased, so another date in the same period has no prediction."""
    data, formula = panel(), f"count ~ x + factor({level}):day + fe(id) + {others}"
    expected = pg.fit(formula, data.assign(day=data.t), "poisson")
    keep_codes([matrix] + [coded_intercepts] * (not written_out))
    data = data.assign(day=origin + data.t)
    fit = pg.fit(formula, data, "poisson")
    assert_allclose([fit.coef, fit.se], [expected.coef, expected.se], rtol=1e-5)
    fit.save(tmp_path / "fit")
    for own in (fit, pg.load(tmp_path / "fit")):
        assert_allclose(own.predict(data), expected.predict(), rtol=1e-5)
        assert own.predict(data.assign(day=data.day + 2)).isna().all()


MORE_THAN_UNITS = "event ~ x + factor(g) + fe(id) + fe(firm[w, t])", "binomial", {}


@pytest.mark.parametrize(
    "case", [*(own for own in CASES[-5:] if own[0].count("fe(") > 1), MORE_THAN_UNITS]
)
def test_codes_in_a_large_conditional_logit(case, monkeypatch, keep_codes):
    monkeypatch.setattr(conditioned_likelihoods, "EXACT_ROWS", 0)

    dense = results(*case)
    keep_codes()
    for own, expected in zip(results(*case), dense, strict=True):
        assert_allclose(own, expected, rtol=2e-5, atol=2e-6)


def test_the_unit_need_not_be_the_factor_that_sorts_the_rows(keep_codes):
    """These have equally many effects, so the first in the formula does."""
    keep_codes()
    orders = "fe(id) + fe(firm[t])", "fe(firm[t]) + fe(id)"
    one, other = (pg.fit(f"event ~ x + factor(g) + {own}", panel(), "binomial") for own in orders)
    assert_allclose([one.coef, one.se], [other.coef, other.se], rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"vcov": "CR2"}, {"weights": "w"}])
@pytest.mark.parametrize("corstr", ["exchangeable", "ar1", "independence"])
def test_long_units_of_gee_stay_sparse(corstr, options, monkeypatch, keep_codes):
    """Among short ones, and with gaps between their waves."""
    data = panel().assign(unit=lambda d: d.id.where(d.id % 20 < 3, d.id // 20 * 20 + 10))
    data = data.assign(wave=13 * data.id + data.t, w=1 + data.unit % 3)
    formula = f"count ~ x + factor(g) + gee(unit, corstr = '{corstr}', waves = wave)"
    dense = pg.fit(formula, data, "poisson", **options).tidy()
    keep_codes()
    monkeypatch.setattr(gee_equations, "LONG_UNIT", 50)
    pd.testing.assert_frame_equal(
        pg.fit(formula, data, "poisson", **options).tidy(), dense, rtol=1e-6
    )


def test_rows_of_negative_curvature_count_in_the_errors(keep_codes):
    """The intercepts are ordinary parameters of the first fit."""
    formula, options = "clumped ~ x + factor(g) + {0}(id) + {0}(t)", {"vcov": "model"}
    pooled = pg.fit(formula.format("factor"), panel(), "negbin1", **options)
    keep_codes()
    fit = pg.fit(formula.format("fe"), panel(), "negbin1", bias_correction=False, **options)
    assert_allclose([*fit.se, fit.theta_se], [*pooled.se[fit.se.index], pooled.theta_se], 1e-6)


PANEL, FEW = {"panel": ("id", "t")}, {"cluster": "third", "vcov": "CR2"}


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ factor(g) + fe(id) + fe(t)", "gaussian", {}),
        ("y ~ i(g, x) + fe(id)", "gaussian", {}),
        ("y ~ i(g, x)", "gaussian", {"vcov": "HC3"}),
        ("y ~ factor(g) + (1 | id)", "gaussian", {}),
        ("y ~ factor(g) + fe(id)", "gaussian", PANEL | {"vcov": "NW(1)"}),
        (
            "y ~ factor(g) + fe(id)",
            "gaussian",
            {"vcov": "HC1", "weights": "copies", "weight_type": "frequency"},
        ),
        ("y ~ lag(y) + factor(g) + fe(id)", "gaussian", PANEL),
        ("y ~ near + factor(g)", "gaussian", {}),
        ("y ~ near + factor(g) + fe(id)", "gaussian", {}),
        ("y ~ factor(g) + fe(id) + fe(t)", "gaussian", FEW),
        ("y ~ factor(g) + gee(id)", "gaussian", FEW),
        ("count ~ factor(g) + gee(id, corstr = 'ar1')", "poisson", {}),
        ("cbind(wins, 9 - wins) ~ factor(g) + fe(id)", "betabinomial", {}),
        ("event ~ factor(g) + fe(id)", "binomial", {}),
        ("event ~ factor(g) + fe(id) + fe(t)", "binomial", {}),
        ("event ~ factor(g) + fe(team) + fe(plant[x])", "binomial", {}),
        ("event ~ factor(g) + strata(id)", "binomial", {}),
        ("count ~ factor(g) + gee(region)", "poisson", {}),
        ("count ~ factor(g) + gee(region, corstr = 'ar1')", "poisson", {}),
        ("y ~ i(g, ref = 0):x + fe(id)", "gaussian", {}),
        ("y ~ C(g, poly)", "gaussian", {}),
        ("count ~ C(g, sum) + fe(id)", "poisson", {}),
        ("y ~ factor(g %% 125) * I(20240101 + t)", "gaussian", {}),
        ("y ~ factor(g):I(20240101 + t)", "gaussian", {}),
        ("count ~ factor(id %% 250):I(20240101 + t) + fe(id)", "poisson", {}),
        ("y ~ factor(g):I(20240101 + t) + fe(id) + fe(g) + fe(t)", "gaussian", {}),
    ],
)
def test_no_dummies_are_written_out(formula, family, options, monkeypatch):
    monkeypatch.setattr(_dummies, "BLOCK", 2**17)
    monkeypatch.setattr(conditioned_likelihoods, "EXACT_ROWS", 45_000)
    # Those units are long, and the kernel writes out one in each of up to eight lanes.
    data = panel(4500 if "team" in formula else 3000, 10, 250)
    peak = peak_of(lambda: pg.fit(formula, data, family, threads=1, **options))
    assert peak < 0.5 * 8 * 250 * len(data)


def test_no_dummies_are_written_out_after_the_fit():
    data = panel(2000, 10, 250)
    fixed, random = (pg.fit(f"y ~ factor(g) + {own}", data) for own in ("fe(id)", "(1 | id)"))
    fits = pg.fit_many("y ~ factor(g)", data, by="treated")
    summed = pg.fit("y ~ x + I(2 * x) + C(g, sum)", data)
    for run in (
        lambda: summed.predict(data, interval=0.9),
        lambda: fixed.predict(interval=0.9),
        lambda: pg.hausman(fixed, random),
        lambda: fits.predict(data),
    ):
        assert peak_of(run) < 0.5 * 8 * 250 * len(data)


@pytest.mark.parametrize("batch", [{"by": "treated"}, {"responses": ["count", "wins"]}])
def test_a_batch_predicts_from_codes(batch, keep_codes):
    data = panel()
    fits = pg.fit_many(
        ("count" if "by" in batch else "") + " ~ factor(g) * x", data, "poisson", **batch
    )
    dense = fits.predict(data)
    keep_codes()
    assert_allclose(fits.predict(data), dense, 1e-12)


def peak_of(run):
    import_module("scipy.sparse"), import_module("scipy.stats")  # whose code would count
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_batches_and_partitions_of_data_with_codes(family):
    dd = pytest.importorskip("dask.dataframe")
    data, formula = panel(1500, 20, 150), "count ~ x + factor(g) + fe(id)"
    whole = pg.fit(formula, data, family)
    parted = pg.fit(formula, dd.from_pandas(data.sort_values("id"), 2, sort=False), family)
    assert_allclose([parted.coef, parted.se], [whole.coef, whole.se], rtol=1e-5, atol=1e-7)
    alone = pg.fit(formula, data[data.region == 2], family)
    assert_allclose(pg.fit_many(formula, data, family, by="region").coef.loc[2], alone.coef, 1e-5)
