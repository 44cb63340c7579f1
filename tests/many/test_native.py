"""Sandwiches and second starts are found for a whole stack, and equal those of each fit alone."""

import numpy as np
import pytest
from sites import DATA, RESPONSES

import panelglm as pg
from panelglm._batch import records

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
ROWS = DATA.assign(pair=DATA.id // 2, across=(DATA.id + 3 * DATA.t) % 17)
HC1, PAIRS = {"vcov": "HC1"}, {"cluster": "pair"}
PANEL = {"panel": ("id", "t")}
CASES = [
    *((family, "", HC1) for family in ("gaussian", "negbin", "ordinal", "multinomial", "beta")),
    ("ordinal", "", {"vcov": "HC0", "thresholds": "equidistant"}),
    ("poisson", "", {"weights": "positive"}),
    ("poisson", "", {"vcov": "HC1", "weights": "w", "weight_type": "frequency"}),
    ("gaussian", " + f", {"vcov": "HC2", "weights": "w"}),
    ("negbin", "", {"vcov": "HC3"}),
    ("gaussian", "", {"cluster": ["id", "across"]}),
    ("poisson", "", {"cluster": ["id", "across", "pair"]}),
    ("binomial", "", {"bias_correction": "firth", "vcov": "HC1"}),
    ("gaussian", " + (1 | id)", HC1),
    ("gaussian", " + (1 | id)", PAIRS),
    ("gaussian", " + (1 | id)", {"cluster": "id", "reml": False}),
    ("poisson", " + (1 | id)", PAIRS),
    ("binomial", " + (1 | id)", {"weights": "positive"}),
    ("gamma", " + fe(id)", {}),
    ("gamma", " + fe(id)", {"link": "log", "vcov": "model"}),
    ("quasipoisson", " + fe(id)", {}),
    *(
        (family, " + fe(id)", options)
        for family in ("gaussian", "binomial", "poisson", "negbin", "beta", "gamma")
        for options in (HC1, {"cluster": "across"})
    ),
    ("binomial", " + fe(id)", {"link": "probit", "cluster": "across", "bias_correction": True}),
    ("gaussian", " + fe(id)", {"cluster": ["id", "across"]}),
    ("quasibinomial", " + fe(id)", {}),
    ("gaussian", " + lag(x) + diff(z) + fe(id)", PANEL),
    ("poisson", " + lag(count)", PANEL),
    *(
        (family, terms, PANEL | {"vcov": vcov})
        for family, terms in (("gaussian", ""), ("binomial", " + fe(id)"), ("negbin", ""))
        for vcov in ("NW", "NW(3)", "DK(2)")
    ),
    ("binomial", " + fe(id)", {"weights": "w"}),
    ("binomial", " + fe(id)", {"weights": "w", "weight_type": "sampling"}),
    ("binomial", " + fe(pair)", {"weights": "positive", "bias_correction": True}),
    ("hurdle_poisson", "", PAIRS),
    ("zip", "", {}),
    ("zip", "", PAIRS),
    ("zip", " + (1 | id)", {}),
]


def assert_as_alone(fits, formula, data, family, options, tolerance):
    for key, rows in data.groupby("site"):
        expected = pg.fit(formula, rows, family, **options).tidy()
        np.testing.assert_allclose(fits.tidy().loc[key], expected, tolerance, tolerance)


@pytest.mark.parametrize(("family", "terms", "options"), CASES)
def test_they_stay_in_the_stack(family, terms, options, monkeypatch):
    formula = f"{RESPONSES[family]} ~ x + z{terms}"
    monkeypatch.delattr(records, "_fit_alone")
    fits = pg.fit_many(formula, ROWS, family, by="site", **options)
    assert_as_alone(fits, formula, ROWS, family, options, 1e-3 if "|" in terms else 2e-5)


@pytest.mark.parametrize(
    ("response", "family", "options"),
    [
        ("pmax(real, 0)", "tobit", {}),
        ("pmax(real, 0)", "tobit", HC1),
        ("cbind(count, 6 - wins)", "betabinomial", {}),
        ("count", "negbin1", {"weights": "w"}),
        ("I(count + 1)", "truncated_poisson", {}),
        ("share", "quasibinomial", {}),
        ("share", "binomial", {}),
        ("cbind(wins, 5 - wins)", "binomial", {}),
    ],
)
def test_corrections_stay_in_the_stack(response, family, options, monkeypatch):
    formula = f"{response} ~ x + z + fe(pair)"
    monkeypatch.delattr(records, "_fit_alone")
    fits = pg.fit_many(formula, ROWS, family, by="site", **options)
    assert_as_alone(fits, formula, ROWS, family, options, 2e-5)


def test_a_panel_that_is_too_short_or_on_another_scale_disturbs_no_other():
    data = ROWS.assign(real=ROWS.real.clip(0) * np.where(ROWS.site == "c", 1e6, 1.0))
    data = data[(data.site != "b") | (data.t < 3)]
    fits = pg.fit_many("real ~ x + fe(id)", data, "tobit", by="site")
    assert fits.failed == 1 and "informative rows" in fits.error["b"]
    assert_as_alone(fits, "real ~ x + fe(id)", data[data.site != "b"], "tobit", {}, 2e-5)


@pytest.mark.parametrize("odd", [0.5, 0.0, 1e7])
def test_each_fit_gets_the_estimator_that_its_own_trials_allow(odd):
    data = ROWS.assign(n=np.where(ROWS.site == "b", odd, 1.0))
    formula = "cbind(n * wins, n * (5 - wins)) ~ x + fe(id)"
    fits = pg.fit_many(formula, data, "binomial", by="site")
    assert fits.failed == (odd == 0)
    assert_as_alone(fits, formula, data[data.n > 0], "binomial", {}, 2e-5)


@pytest.mark.parametrize("vcov", ["NW", "DK", "DK(6)"])
def test_each_fit_gets_the_lags_that_its_own_periods_give(vcov):
    rng, options = np.random.default_rng(2), PANEL | {"vcov": vcov}
    lengths = [12, 20, 14, 6, 13, 1, 15]
    t = np.concatenate([np.tile(np.arange(n), 5) + 3 * k for k, n in enumerate(lengths)])
    data = ROWS.iloc[:0, :0].assign(site=np.arange(7).repeat(5 * np.array(lengths)), t=t * 1.0)
    data["id"] = data.groupby(["site", "t"]).cumcount()
    data[["x", "y"]] = rng.normal(size=(len(data), 2))
    data.loc[len(data) - 1, "t"] = np.nan
    data = data.drop(index=[3, 4, 70, 200])
    fits = pg.fit_many("y ~ x", data, by="site", **options)
    failed = [3, 5, 6] if vcov == "DK(6)" else [5, 6]
    assert fits.error.dropna().index.tolist() == failed and "every row" in fits.error[6]
    assert_as_alone(fits, "y ~ x", data[~data.site.isin(failed)], "gaussian", options, 1e-9)


def test_a_lag_does_not_reach_into_the_fit_before():
    later = ROWS.assign(t=ROWS.t + 6 * (ROWS.site == "b"), w=ROWS.w * (ROWS.z < 1.5))
    data = later.assign(t=later.t.where((later.site != "d") | (later.t > 0), 1))
    options = PANEL | {"weights": "w"}
    assert "duplicate" in pg.fit_many("real ~ lag(x)", data, by="site", **options).error["d"]
    fits = pg.fit_many("real ~ lag(x)", later, by="site", **options)
    assert_as_alone(fits, "real ~ lag(x)", later, "gaussian", options, 1e-9)


@pytest.mark.parametrize("options", [HC1, PAIRS])
@pytest.mark.parametrize("effects", ["", " + fe(t)"])
def test_a_term_that_one_cluster_of_one_fit_identifies(options, effects):
    rng = np.random.default_rng(0)
    data = ROWS.loc[ROWS.index.repeat(10)].assign(site=lambda d: np.arange(len(d)) % 400)
    data = data.assign(x=rng.normal(size=len(data)), real=rng.normal(size=len(data)))
    data["x"] = data.x.where(data.site != 7, np.arange(len(data)) == 7).astype(float)
    fits = pg.fit_many(f"real ~ x{effects}", data, by="site", **options)
    alone = pg.fit(f"real ~ x{effects}", data[data.site == 7], **options)
    np.testing.assert_allclose(fits.se.loc[7], alone.se, 1e-6)


def test_a_leverage_of_one_stops_only_its_fit():
    data = ROWS.assign(z=ROWS.z.where(ROWS.site != "b", ROWS.index == 300).astype(float))
    fits = pg.fit_many("real ~ x + z", data, by="site", vcov="HC3")
    assert fits.failed == 1 and "leverage 1" in fits.error["b"]


def test_zero_inflation_finds_the_maximum_that_it_finds_alone():
    rng, size = np.random.default_rng(3), 40 * 150
    x, z = rng.normal(size=size), rng.lognormal(size=size)
    y = rng.poisson(np.exp(0.3 + 0.4 * x)) * (rng.logistic(size=size) > 0.5 - z)
    data = ROWS.iloc[:0, :0].assign(site=np.arange(size) // 150, x=x, z=z, y=y)
    fits = pg.fit_many("y ~ x | z", data, "zip", by="site")
    alone = [pg.fit("y ~ x | z", rows, "zip").loglik for _, rows in data.groupby("site")]
    np.testing.assert_allclose(fits.loglik, alone, atol=1e-5)


def test_copies_of_few_strata_are_enough_clusters_in_a_batch_and_alone():
    few = ROWS[ROWS.id < 7]
    fits = pg.fit_many("count ~ x + strata(id)", few, "poisson", by="site", weights="w")
    assert_as_alone(fits, "count ~ x + strata(id)", few, "poisson", {"weights": "w"}, 1e-5)
    written = few.loc[few.index.repeat(few.w.astype(int))]
    written = written.assign(id=10 * written.id + written.groupby(level=0).cumcount())
    assert_as_alone(fits, "count ~ x + strata(id)", written, "poisson", {}, 1e-5)


def without_effects(units=15):
    rng, row = np.random.default_rng(1), np.arange(6 * units * 8)
    x, noise = rng.normal(size=(2, len(row)))
    columns = {"x": x, "real": x / 2 + noise, "count": rng.poisson(np.exp(x / 2))}
    return ROWS.iloc[:0, :0].assign(site=row // (units * 8), id=row // 8, **columns)


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("real ~ x + (1 | id)", "gaussian", {}),
        ("real ~ x + (x | id)", "gaussian", {}),
        ("real ~ x + (x || id)", "gaussian", HC1),
        ("count ~ x + (1 | id)", "poisson", {}),
        ("count ~ x + (x || id)", "poisson", {"cluster": "id"}),
    ],
)
def test_singular_fits_stay_in_the_stack(formula, family, options, monkeypatch, tmp_path):
    data = without_effects()
    monkeypatch.delattr(records, "_fit_alone")
    fits = pg.fit_many(formula, data, family, by="site", **options)
    assert_as_alone(fits, formula, data, family, options, 1e-3)
    fits.save(tmp_path / "fits.pgf")
    saved, singular = pg.load(tmp_path / "fits.pgf"), 0
    for key, rows in data.groupby("site"):
        alone = pg.fit(formula, rows, family, **options)
        notes = alone._fitted.estimates.notes
        assert saved[key]._fitted.estimates.notes == notes
        np.testing.assert_allclose(saved[key].variances(), alone.variances(), 1e-2)
        np.testing.assert_allclose(fits.predict(rows), alone.predict(rows), atol=1e-4)
        singular += any("boundary" in note for note in notes)
    assert singular


def test_a_singular_fit_on_a_ridge_is_still_told_apart():
    data = without_effects()
    data["x"] = data.x.where(data.site != 2, data.id % 2)
    with pytest.warns(pg.PanelGLMWarning, match="do not identify"):
        fits = pg.fit_many("real ~ x + (x | id)", data, by="site")
    assert_as_alone(fits, "real ~ x + (x | id)", data, "gaussian", {}, 1e-3)


def test_a_fit_with_too_few_clusters_keeps_its_warning_and_each_its_own_errors(tmp_path):
    data = ROWS[(ROWS.site != "b") | (ROWS.id < ROWS.id[ROWS.site == "b"].min() + 8)]
    with pytest.warns(pg.PanelGLMWarning, match="In fit 'b'.*not whole"):
        pg.fit_many("positive ~ x + fe(id)", data, "poisson", by="site")
    fits = pg.fit_many("real ~ x + fe(id)", data, by="site", weights="w", weight_type="sampling")
    fits.save(tmp_path / "fits.pgf")
    for key, rows in data.groupby("site"):
        alone = pg.fit("real ~ x + fe(id)", rows, weights="w", weight_type="sampling")
        both = alone, pg.load(tmp_path / "fits.pgf")[key]
        assert len({own._fitted.estimates.covariance.describe() for own in both}) == 1


def test_a_warning_outlives_the_failure_of_the_first_fit_that_has_it():
    data = ROWS[(ROWS.site != "a") | (ROWS.t < 2)]
    with pytest.warns(pg.PanelGLMWarning, match="In fit 'b'.*not whole"):
        fits = pg.fit_many("positive ~ x + fe(id)", data, "negbin1", by="site", vcov="model")
    assert fits.failed == 1


def test_one_plain_warning_does_not_hide_another():
    data = ROWS.assign(w=np.where(ROWS.site == "c", 1e-3, 1.0))
    data["count"] = data["count"] + 0.5 * (data.site == "b")
    with pytest.warns(pg.PanelGLMWarning) as found:
        pg.fit_many("count ~ x", data, "poisson", by="site", weights="w", weight_type="frequency")
    first, second = sorted(str(own.message) for own in found)
    assert "not whole" in first and "As frequencies" in second


def test_a_member_that_is_both_aliased_and_separated_can_be_loaded(tmp_path):
    data = ROWS.assign(z=ROWS.z.where(ROWS.site != "b", ROWS.x))
    data["y"] = np.where(data.site == "b", data.x > 0, data.real > 0).astype(float)
    fits = pg.fit_many("y ~ x + z + fe(id)", data, "binomial", by="site")
    fits.save(tmp_path / "fits.pgf")
    np.testing.assert_array_equal(pg.load(tmp_path / "fits.pgf").coef, fits.coef)


@pytest.mark.parametrize(("seed", "k"), [(295, 16), (359, 18), (673, 28)])
def test_a_rare_random_slope_reaches_the_maximum_of_the_fit_alone(seed, k):
    """Loose early steps led these to another, lower by 0.7 to 2.5."""
    rng, unit = np.random.default_rng(seed), np.arange(120) % 12
    data = {"b": 1.0 * (rng.random(120) < 0.06), "id": unit}
    y = rng.poisson(np.exp(1 + rng.normal(size=(12, 30))[unit] + 0.7 * rng.normal(size=(120, 30))))
    fits = pg.fit_many("~ b + (1 + b | id)", data, "poisson", responses=y)
    assert fits.loglik[k] == pytest.approx(fits[k].loglik, abs=1e-4)
    y[:, k] += 1
    with pytest.raises(pg.DataError, match=r"edited in place.*several maxima"):
        fits[k]
