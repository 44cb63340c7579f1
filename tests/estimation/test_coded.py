"""Large factors stay codes, and give what their dummies give when written out."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import panelglm as pg
from panelglm._dummies import any_coded
from panelglm._formula import matrix
from panelglm._kernels import core

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 2500
    d = pd.DataFrame({"a": rng.integers(36, size=n), "b": rng.integers(6, size=n)})
    d = d.assign(x=rng.normal(size=n), w=rng.integers(1, 4, n), id=rng.integers(80, size=n))
    eta = 0.4 * d.x + 0.3 * rng.normal(size=36)[d.a]
    return d.assign(
        a=d.a.map("a{:02}".format),
        b=d.b.map("b{}".format),
        region=(d.a // 6).map("r{}".format),
        year=rng.integers(2000, 2010, n),
        day=20240101 + rng.integers(9, size=n),
        g=eta + rng.normal(size=n),
        c=rng.poisson(np.exp(1 + eta) * rng.gamma(3, 1 / 3, n)) * (rng.random(n) < 0.8),
        rare=rng.poisson(np.exp(eta)) * (d.a != 7),
        o=np.digitize(eta + rng.logistic(size=n), [-0.7, 0.7]),
    )


# Margins that are no column of their own, and recoded columns that are aliased.
STAYING = [
    "b / C(a, sum)",
    "0 + year + b + C(a, helmert)",
    "C(w, poly) / C(a, sum)",
    "b * x + b:x:C(a, sum)",
    "region / C(a, sum)",
    "I(0 * x) + region + C(a, poly)",
    "region + a * day",
    "region + C(a, sum) * day",
]
MODELS = [
    ("g ~ x + a + b", "gaussian", {"weights": "w"}),
    ("g ~ 0 + a + b:poly(x, 2)", "gaussian", {"vcov": "HC3"}),
    ("g ~ a * b", "gaussian", {}),  # large enough for LAPACK
    ("g ~ region + x + a + I(2 * x)", "gaussian", {"cluster": "id"}),
    ("g ~ a * year", "gaussian", {}),
    ("g ~ a * day", "gaussian", {}),  # too nearly collinear for cross-products
    ("c ~ a + a:day", "poisson", {"cluster": "id"}),  # the first level has no dummy of its own
    ("c ~ x + a:day", "poisson", {}),
    ("g ~ region + a * day", "gaussian", {}),  # some of those dummies are aliased
    ("g ~ C(a, sum) * day", "gaussian", {}),
    ("c ~ x * C(a, helmert) + C(b, sum)", "poisson", {"cluster": "id"}),
    ("g ~ C(w, sum) * C(a, poly) + x:C(a, poly) + x + I(2 * x)", "gaussian", {"vcov": "HC1"}),
    ("g ~ 0 + C(w, sum) * C(a, sum)", "gaussian", {}),  # one name, for a dummy and for a contrast
    ("g ~ region + C(a, sum)", "gaussian", {}),
    *((f"c ~ {terms}", "poisson", {}) for terms in STAYING),
    ("o ~ region + C(a, helmert)", "ordinal", {}),
    ("c ~ region + C(a, sum) | b / C(a, sum)", "hurdle_poisson", {}),
    ("rare ~ x + C(a, helmert)", "poisson", {}),
    ("c ~ C(a, sum) | C(a, helmert)", "hurdle_poisson", {}),
    ("o ~ x + C(a, sum)", "ordinal", {}),
    ("o ~ x + C(a, sum)", "multinomial", {}),
    ("c ~ a * x + offset(x / 10)", "poisson", {"cluster": ["id", "year"]}),
    ("rare ~ x + a", "poisson", {}),
    ("c ~ x + a + b", "negbin", {"vcov": "HC1"}),
    ("c ~ x + a | a + x", "hurdle_poisson", {"cluster": "id"}),
    ("o ~ x + a", "multinomial", {"cluster": "id"}),
    ("o ~ x + a", "ordinal", {"thresholds": "symmetric", "cluster": "id"}),
    ("o ~ x + b", "ordinal", {"nominal": "~ a", "vcov": "HC0"}),
]


@pytest.mark.parametrize(("formula", "family", "options"), MODELS)
def test_codes_give_the_fit_of_dummies(data, monkeypatch, formula, family, options):
    coded = pg.fit(formula, data, family, **options)
    assert any(any_coded(own.columns) for own in coded._fitted.held.design.parts.values())
    predicted = coded.predict(data.head(50))
    monkeypatch.setattr(matrix, "MANY_DUMMIES", 10**9)
    plain = pg.fit(formula, data, family, **options)
    assert coded.converged
    assert coded.loglik == pytest.approx(plain.loglik, abs=1e-6)
    pd.testing.assert_series_equal(coded.coef, plain.coef, rtol=1e-5, atol=1e-6)
    pd.testing.assert_series_equal(coded.se, plain.se, rtol=1e-5)
    np.testing.assert_allclose(predicted, plain.predict(data.head(50)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("terms", ["a", "C(a, sum)", "C(a, helmert) * year", "region + C(a, sum)"])
def test_what_follows_a_fit_takes_codes(data, monkeypatch, terms):
    def results():
        fit = pickle.loads(pickle.dumps(pg.fit(f"c ~ x + {terms} + b", data, "poisson")))
        many = pg.fit_many(f"c ~ x + {terms}", data, "poisson", by="w")
        yield from (fit.margins(), fit.drop1(), fit.anova(), fit.tests(), many.coef, many.se)
        yield from (fit.predict(data.head(), interval=0.95), fit.bootstrap(4, seed=1).draws)

    coded = list(results())
    monkeypatch.setattr(matrix, "MANY_DUMMIES", 10**9)
    for own, plain in zip(coded, results(), strict=True):
        pd.testing.assert_frame_equal(own, plain, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("terms", ["a * day", "a + a:day", "C(a, sum) * day"])
def test_dates_times_a_factor_predict_as_days_do(data, terms):
    dated, counted = (
        pg.fit(f"c ~ {terms}", own, "poisson").predict(own.head(40), interval=0.95)
        for own in (data, data.assign(day=data.day - 20240101))
    )
    pd.testing.assert_frame_equal(dated, counted, rtol=1e-5)


@pytest.mark.parametrize("terms", ["x + I(2 * x) + C(a, sum) * day", "region + a * day"])
def test_aliased_columns_leave_a_date_its_margin(data, terms):
    dated, counted = (
        pg.fit(f"c ~ {terms}", own, "poisson").margins(terms="day")[["estimate", "se"]]
        for own in (data, data.assign(day=data.day - 20240101))
    )
    assert counted.notna().all(axis=None)
    pd.testing.assert_frame_equal(dated, counted, rtol=1e-4)


@pytest.mark.parametrize("terms", ["region + a * x", "C(a, sum) * day"])
def test_partitions_share_their_codes(data, terms):
    frame = pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=3)
    whole, parts = (pg.fit(f"c ~ {terms}", own, "poisson") for own in (data, frame))
    pd.testing.assert_frame_equal(whole.tidy(), parts.tidy(), rtol=1e-5, atol=1e-7)


def test_memory_does_not_grow_with_rows_times_levels():
    rng, n = np.random.default_rng(1), 60_000
    a = rng.integers(1100, size=n)
    table = {"a": a, "y": rng.normal(size=n)}
    tracemalloc.start()
    fit = pg.fit("y ~ 0 + factor(a)", table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n * 1100 / 5
    np.testing.assert_allclose(fit.coef, np.bincount(a, table["y"]) / np.bincount(a), atol=1e-10)


@pytest.mark.parametrize("terms", STAYING)
def test_contrasts_and_dates_are_not_written_out(data, terms, monkeypatch):
    monkeypatch.setattr("panelglm._estimation.basis.MOST_BYTES", 0)
    monkeypatch.setattr("panelglm._dummies.MOST_CONTRAST_BYTES", 0)
    assert pg.fit(f"c ~ {terms}", data, "poisson").converged


def test_an_aliased_dummy_times_a_date_predicts_as_days_do(data):
    dated, counted = (
        pg.fit("c ~ region + a * day", own, "poisson")
        for own in (data, data.assign(day=data.day - 20240101))
    )
    np.testing.assert_allclose(dated.predict(), counted.predict(), rtol=1e-6)
    pd.testing.assert_series_equal(dated.coef.isna(), counted.coef.isna())


@pytest.mark.parametrize(
    ("limit", "terms", "advice"),
    [
        ("_estimation.basis.MOST_BYTES", "region + a * day + x + I(x + w / 1e5)", "centre numbers"),
        ("_dummies.MOST_CONTRAST_BYTES", "b * day + b:day:C(a, sum)", "treatment contrasts"),
    ],
)
def test_columns_that_cannot_stay_codes_have_a_limit(data, limit, terms, advice, monkeypatch):
    monkeypatch.setattr(f"panelglm.{limit}", 1000)
    with pytest.raises(pg.DataError, match=advice):
        pg.fit(f"c ~ {terms}", data, "poisson")


def test_threads_leave_the_bits_alone(data):
    large = pd.concat([data] * 16)
    one, two = (pg.fit("c ~ x + a + b", large, "poisson", threads=k) for k in (1, 2))
    assert one.tidy().equals(two.tidy())


def test_a_large_inverse_is_zero_where_a_column_is_aliased():
    x = np.random.default_rng(2).normal(size=(400, 210))
    x[:, 70] = 0.0
    kept, inverse = np.arange(210) != 70, core.invert(x.T @ x)
    assert not inverse[70].any()
    expected = np.linalg.inv(x[:, kept].T @ x[:, kept])
    np.testing.assert_allclose(inverse[np.ix_(kept, kept)], expected, atol=1e-12)


@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
@pytest.mark.parametrize(
    "extra",
    ["I(2 * x - z)", "I(0 * x + 3)", "I(x + 1e9)", "I(x + 1e-6 * e)", "I(x + e / 1e3) + I(z + x)"],
)
@pytest.mark.parametrize("effects", ["", " + (1 | id)"])
def test_many_rows_are_screened_as_few_are(extra, effects, monkeypatch):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(400, 4)), columns=list("xzey"))
    data = data.assign(id=np.arange(400) // 8, w=rng.integers(0, 3, 400))
    formula = f"y ~ x + z + {extra}{effects}"
    by_qr = pg.fit(formula, data, weights="w").tidy()
    monkeypatch.setattr("panelglm._estimation.model.MANY_ROWS", 0)
    pd.testing.assert_frame_equal(pg.fit(formula, data, weights="w").tidy(), by_qr, rtol=1e-6)


@pytest.mark.parametrize(
    "terms",
    ["x + a + b", "region + a", "b * factor(a == 'a03') + a", "a + region:b", "a + offset(x)"],
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_many_counts_with_unequal_rates_fit_as_their_pattern_does(data, terms, weights):
    """Only a large fit starts from its factors' totals. Some levels are empty or never count."""
    scaled = data.rare * np.where(data.a < "a05", 300, 1)
    few = data.assign(y=scaled).query("region != 'r1' or b != 'b2'")
    small, large = (
        pg.fit(f"y ~ {terms}", own, "poisson", weights=weights, vcov="model")
        for own in (few, pd.concat([few] * 16))
    )
    assert large.converged
    np.testing.assert_array_equal(large.coef.isna(), small.coef.isna())
    np.testing.assert_allclose(large.predict()[: len(few)], small.predict(), rtol=1e-6, atol=1e-6)
