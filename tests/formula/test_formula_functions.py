"""Splines, cut(), interaction(), C(), i() and ranges of lags, in every kind of fit."""

import json
import warnings
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg
from panelglm._formula import Recipe, build_design, quantiles
from panelglm._formula.splines import Spline

# R 4.5.3 and fixest: colSums(model.matrix(y ~ <right side>) * row number), on DATA and on NEW.
FROM_R = json.loads(Path(__file__).with_name("stored_r_columns.json").read_text())
K = np.arange(1, 61)
DATA = pd.DataFrame(
    {
        "y": np.sin(K),
        "x": K * 37 % 61 / 7,
        "z": np.maximum(K * 11 % 17 - 6, 0),
        "a": np.array(["p", "q", "r"])[K % 3],
        "b": np.array(["u", "v"])[K // 4 % 2],
        "t": K % 6,
        "on": (K > 30) * 1.0,
        "id": K // 6,
    }
)
NEW = DATA[:7].assign(x=[-2, 0.5, 3, 4.4, 8, 8.5, 12])
TERMS = [
    "ns(x, 4)",
    "bs(x, 5) + a",
    "cut(x, 3)",
    "cut(x, quantile(x), include.lowest = TRUE)",
    "cut(x, c(-Inf, median(x), Inf))",
    "interaction(a, b)",
    "C(a, sum) * x",
    "i(t, on, ref = 3) + i(a)",
]


def sums(design):
    return design.main.dense(design.rows) @ np.arange(1, design.rows + 1)


@pytest.mark.filterwarnings("ignore:bs")
@pytest.mark.parametrize("right", FROM_R)
def test_columns_are_those_of_r(right):
    design, recipe = build_design(f"y ~ {right}", DATA)
    assert list(design.main.labels) == FROM_R[right]["names"]
    assert_allclose(sums(design), FROM_R[right]["sums"], atol=1e-8)
    loaded = Recipe.from_json(json.loads(json.dumps(recipe.to_json(), allow_nan=False)))
    assert loaded.outline().main.labels == design.main.labels
    assert_allclose(sums(loaded.apply(DATA)), sums(design))
    if "new" in FROM_R[right]:
        assert_allclose(sums(loaded.apply(NEW)), FROM_R[right]["new"], atol=1e-8)


@pytest.mark.parametrize("right", TERMS)
def test_saved_batch_and_dask_fits_agree(right, tmp_path):
    formula, data = f"y ~ {right}", DATA.sort_values(["a", "x"])
    fit = pg.fit(formula, data)
    fit.save(tmp_path / "fit")
    assert_allclose(pg.load(tmp_path / "fit").predict(data[:1]), fit.predict()[:1])
    parted = pg.fit(formula, dd.from_pandas(data.reset_index(drop=True), npartitions=4))
    pd.testing.assert_series_equal(parted.coef, fit.coef, atol=1e-9)
    twice = pd.concat([data.assign(site=site) for site in "AB"], ignore_index=True)
    if "quantile" not in right:  # those of the doubled rows differ
        assert_allclose(pg.fit_many(formula, twice, by="site").coef, [fit.coef] * 2, atol=1e-9)


def test_quantiles_over_partitions_are_exact(monkeypatch):
    monkeypatch.setattr(quantiles, "_PIVOTS", 5)
    rng = np.random.default_rng(1)
    x = np.concatenate([np.sort(rng.normal(size=300)), np.zeros(90), rng.integers(3, size=50)])
    frame = dd.from_pandas(pd.DataFrame({"y": rng.normal(size=len(x)), "x": x}), npartitions=5)
    knots = pg.fit("y ~ ns(x, 4)", frame)._fitted.recipe.constants.numbers["ns(x, 4)"]
    assert_allclose(knots, np.quantile(x, np.linspace(0, 1, 5)), rtol=1e-14)


def test_a_batch_shares_its_intervals_and_gives_no_contrast_without_a_level():
    fits = pg.fit_many("y ~ cut(x, 2)", DATA, by="b")
    alone = pg.fit("y ~ I(x > 4.357)", DATA[DATA.b == "u"])
    assert_allclose(fits.coef.loc["u"], alone.coef)
    with warnings.catch_warnings(action="ignore"):
        fits = pg.fit_many("y ~ C(a, sum) + x", DATA[(DATA.b == "u") | (DATA.a != "r")], by="b")
    assert fits.coef.notna().to_numpy().tolist() == [[True] * 4, [False, False, False, True]]


@pytest.mark.parametrize("natural", [True, False])
def test_spline_derivatives(natural):
    spline, x = Spline(np.array([0, 1, 2.5, 4]), 3, natural, False), np.linspace(-1.05, 5, 23)
    change = np.subtract(spline.columns(x + 1e-6), spline.columns(x - 1e-6)) / 2e-6
    assert_allclose(spline.columns(x, 1), change, atol=1e-7)


def test_bs_warns_beyond_its_knots_and_missing_rows_stay_missing():
    fit = pg.fit("y ~ splines::bs(x, 4)", DATA.assign(x=DATA.x.where(K != 5)))
    assert fit.nobs == 59 and fit.coef.index[1] == "bs(x, 4)1"
    assert fit.predict({"x": [1, np.nan]}).isna().tolist() == [False, True]
    with pytest.warns(pg.PanelGLMWarning, match="extended as a polynomial in 1 row"):
        fit.predict({"x": [1, 20]})


def test_indicators_are_of_the_rows_used_and_allow_units_never_treated():
    data = DATA.assign(y=DATA.y.where(DATA.t > 0), e=np.where(DATA.id < 5, DATA.t - 3, np.inf))
    assert pg.fit("y ~ i(t)", data).coef.index[1] == "t::2"
    design, recipe = build_design("y ~ i(e, ref = c(-1, Inf))", data)
    assert design.main.names == ("e::-2", "e::0", "e::1", "e::2")
    loaded = Recipe.from_json(json.loads(json.dumps(recipe.to_json(), allow_nan=False)))
    assert np.array(loaded.apply({"e": [np.inf, 0]}).main.columns).T.tolist() == [
        [0] * 4,
        [0, 1, 0, 0],
    ]


@pytest.mark.parametrize(
    ("ranged", "plain"),
    [
        ("lag(x, 0:2)", "lag(x, 0) + lag(x, 1) + lag(x, 2)"),
        ("lag(x, k = -1:0):a", "(lag(x, -1) + lag(x, 0)):a"),
        ("log(lead(x, c(1, 3))) + fe(id)", "log(lead(x, 1)) + log(lead(x, 3)) + fe(id)"),
        ("lag(x, 1:3) - lag(x, 2)", "lag(x, 1) + lag(x, 3)"),
    ],
)
def test_ranges_of_lags(ranged, plain):
    one, other = (pg.fit(f"y ~ {right}", DATA, panel=("id", "t")) for right in (ranged, plain))
    assert_allclose(one.coef, other.coef)
    assert list(one.coef.index) == list(other.coef.index)


@pytest.mark.parametrize("coded", ["text", "category"])
def test_levels_that_are_numbers_have_their_order(coded, tmp_path):
    data = DATA.assign(n=np.array([1, 2, 10])[K * K % 7 % 3])
    data["text"], data["category"] = data.n.astype(str), pd.Categorical(data.n, [10, 1, 2])
    fit, plain = (pg.fit(f"{y} ~ x", data, "ordinal") for y in (f"factor({coded})", "n"))
    pd.testing.assert_series_equal(fit.coef, plain.coef)
    fit.save(tmp_path / "fit")
    assert_allclose(pg.load(tmp_path / "fit").predict(data), plain.predict())
    assert fit.predict(type="class").astype(int).equals(plain.predict(type="class"))
    assert_allclose(
        pg.fit_many(f"factor({coded}) ~ x", data.assign(s=1), "ordinal", by="s").coef.iloc[0],
        plain.coef,
        atol=1e-6,
    )


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("ns(t, 6)", "needs 7 distinct values, but has 6"),
        ("mgcv::s(x)", "no functions of this package"),
        ("x | id + t", r'Write "y ~ x \+ fe\(id\) \+ fe\(t\)" for'),
        ("x | 0", r'Write "y ~ x" for no fixed'),
        ("ns(x, 0)", "df of ns"),
        ("ns(x, 1e9)", "df of ns"),
        ("bs(x, 2)", "from 3 to"),
        ("bs(x, degree = 0)", "degree"),
        ("ns(x, 5, knots = 2)", "give df = 2"),
        ("ns(x, knots = c(2, 99))", "strictly between"),
        ("bs(x, knots = c(2, 2), degree = 1)", "in one place"),
        ("ns(x, knots = z)", "constants"),
        ("ns(x, 3, Boundary.knots = 1)", "two different"),
        ("ns(x, 3, Boundary.knots = c(50, 60))", "No row lies"),
        ("ns(pmax(z, 7), 2)", "every knot"),
        ("ns(a, 2)", "must be numeric"),
        ("cut(x, c(1, 5, 9))", r"outside the breaks .* 7 rows .* widen"),
        ("cut(z, c(0, 5, 10))", "include.lowest = TRUE"),
        ("cut(x, c(0, 5, 5, 9))", "not all different"),
        ("cut(x, 1)", "2 to 5,000"),
        ("cut(x, 2.5)", "whole number"),
        ('cut(x, 3, c("a", "b"))', "2 labels for 3"),
        ("cut(x, seq(0, 9, -1))", "check its step"),
        ("cut(x, seq(0, 9, 0))", "check its step"),
        ("cut(x, quantile(x, 2))", "from 0 to 1"),
        ("interaction(a, order = 1)", "unnamed"),
        ("C(a, helmet)", "Did you mean helmert"),
        ("C(a, sum, base = 2)", "only to treatment"),
        ("within(C(a, sum), id)", "cannot be an argument"),
        ("log(i(t))", "cannot be an argument"),
        ("i(t, ref = 7)", "the nearest is 5"),
        ('i(a, ref = "qq")', "Did you mean 'q'"),
        ("i(t, ref = 0:5)", "no level left"),
        ("i(t, x, ref2 = 1)", "ref2 needs"),
        ("lag(y, 0:1)", "also a predictor"),
        ("lag(x, 0:1e9)", "at most 1,000 lags"),
        ("lag(x, c(1, 0.5))", "whole number"),
    ],
)
def test_bad_input(right, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        build_design(f"y ~ {right}", DATA, panel=("id", "t"))
