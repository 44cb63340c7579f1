"""Fits over a Dask frame, against the same fits in memory."""

import os
import warnings

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from pipeline_models import MODELS, make_panel

import panelglm as pg
from panelglm._dask import data as partitioned
from panelglm._results import group_errors

PANEL = make_panel()
SHUFFLED = PANEL.sample(frac=1, random_state=1)
MORE = {
    "gamma": ("size ~ x + I(z - mean(z)) + I(x > max(z) / 2)", "gamma", {"link": "log"}),
    "no-intercept": ("count ~ 0 + w + size", "quasipoisson", {}),
    "trials": ("cbind(count, w) ~ x + relevel(factor(g), 'b') + fe(unit)", "binomial", {}),
    "cauchit": ("grade ~ x", "ordinal", {"link": "cauchit", "thresholds": "equidistant"}),
    "conditional-poisson": ("sparse ~ x + strata(unit)", "poisson", {}),
    "conditional-multinomial": ("grade ~ x + strata(unit)", "multinomial", {}),
    "corrected": ("yes ~ x + fe(unit)", "binomial", {"bias_correction": True}),
    "uneven-weights": ("yes ~ x + fe(unit)", "binomial", {"weights": "size"}),
    "within": ("y ~ x + fe(h:t)", "gaussian", {}),
    "laplace": ("count ~ x + (1 | unit)", "negbin", {"quadrature": 1}),
    "random-ordinal": ("grade ~ x + (1 | unit)", "ordinal", {"quadrature": 9}),
    "zero-variance": ("z ~ x + offset(x) + (1 | t)", "gaussian", {}),
    "aliased": ("y ~ x + I(2 * x) + I(1e9 + t) + I(0 * z + 0.1)", "gaussian", {}),
    "collinear": ("yes ~ x + I(x + 1e-5 * z) + (1 | unit)", "binomial", {}),
    "constant-within": ("yes ~ I(unit / 7) + x + strata(unit)", "binomial", {}),
    "absorbed-column": ("y ~ I(unit / 7) + x + fe(unit)", "gaussian", {}),
    "aliased-zero": ("sparse ~ x + I(-x) | z + I(-z)", "hurdle_poisson", {}),
    "aliased-nominal": ("grade ~ x + z", "ordinal", {"nominal": "~ z"}),
    "separated": ("yes ~ x + I(yes & t == 0)", "binomial", {}),
    "no-excess-zeros": ("grade ~ x | z", "zip", {}),
}


@pytest.fixture(autouse=True)
def _without_a_cluster():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "processes": True, "dashboard_address": None}
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, **settings)
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client
        client.wait_for_workers(2, timeout=60)  # closing can hang while a killed one restarts


def spread(frame, count=3):
    return dd.from_pandas(frame, npartitions=count, sort=False)


def fit_noting_warnings(formula, data, family, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pg.PanelGLMWarning)
        return pg.fit(formula, data, family, **options), [str(w.message) for w in caught]


def compare(formula, family, options, frame=PANEL, count=3):
    expected, expected_warnings = fit_noting_warnings(formula, frame, family, options)
    fit, found_warnings = fit_noting_warnings(formula, spread(frame, count), family, options)
    assert found_warnings == expected_warnings
    # The solver's last step, at which the errors are not renewed, is up to 1e-4 errors long.
    pd.testing.assert_series_equal(fit.coef, expected.coef, rtol=1e-5, atol=1e-6)
    pd.testing.assert_series_equal(fit.se, expected.se, rtol=1e-4)
    np.testing.assert_allclose(fit.loglik, expected.loglik, rtol=1e-8)
    np.testing.assert_allclose(fit.deviance, expected.deviance, rtol=1e-6)
    assert (fit.nobs, fit.df_resid, fit.converged) == (expected.nobs, expected.df_resid, True)
    assert fit._fitted.estimates.notes == expected._fitted.estimates.notes
    assert fit.sample[1:] == expected.sample[1:]
    np.testing.assert_array_equal(fit.sample.used, expected.sample.used)
    np.testing.assert_allclose(
        fit.predict(frame, type="link").clip(-12, 12),
        expected.predict(frame, type="link").clip(-12, 12),
        atol=1e-4,
    )
    if not fit.re_cov:
        pd.testing.assert_frame_equal(fit.tests(), expected.tests(), rtol=1e-3, atol=1e-9)
    assert formula.split()[0] in fit.summary()
    return fit, expected


@pytest.mark.parametrize("name", MODELS | MORE)
def test_matches_the_fit_in_memory(name):
    compare(*(MODELS | MORE)[name])


@pytest.mark.parametrize("name", ["conditional", "absorbed", "hybrid"])
def test_scattered_units_are_brought_together(name):
    compare(*MODELS[name], SHUFFLED)


@pytest.mark.parametrize(
    ("name", "by"), [("multinomial", "grade"), ("ordinal", "grade"), ("hurdle", "sparse")]
)
def test_partitions_may_lack_outcomes(name, by):
    compare(*MODELS[name], PANEL.sort_values(by), 4)


@pytest.mark.parametrize("term", ["strata(unit)", "fe(unit)", "(1 | unit)"])
def test_partitions_may_be_uninformative(term):
    frame = PANEL.assign(yes=PANEL["yes"] & (PANEL["unit"] >= 10))
    compare(f"yes ~ x + {term}", "binomial", {"quadrature": 25} if "|" in term else {}, frame, 4)
    with pytest.raises(pg.PanelGLMError, match="informative"):
        pg.fit(f"yes ~ x + {term}", spread(frame.assign(yes=frame["unit"] > 9)), "binomial")


@pytest.mark.parametrize("name", ["linear", "ordinal", "zip", "probit", "slopes"])
def test_partitions_may_have_no_weight(name):
    formula, family, options = MODELS[name]
    frame = PANEL.assign(w=PANEL["w"] * ~PANEL["unit"].between(10, 19))
    compare(formula, family, options | {"weights": "w"}, frame, 4)


def test_partitions_of_different_types():
    def joined(**types):
        parts = [SHUFFLED[:100], SHUFFLED[:0], SHUFFLED[100:].astype(types)]
        return dd.from_delayed(list(map(dask.delayed, parts)), parts[1], verify_meta=False)

    formula = "y ~ yes + factor(t) + fe(unit)"
    fit = pg.fit(formula, joined(unit=float, t=float))
    pd.testing.assert_series_equal(fit.coef, pg.fit(formula, PANEL).coef)
    for name, kind, term in [
        ("unit", str, "fe(unit)"),
        ("t", str, "factor(t)"),
        ("yes", int, "yes"),
    ]:
        with pytest.raises(pg.PanelGLMError, match="different types"):
            pg.fit(f"y ~ {term}", joined(**{name: kind}))


def test_missing_values_and_categories():
    frame = PANEL.assign(
        h=PANEL["h"].where(PANEL["unit"] >= 10),
        g=pd.Categorical(PANEL["g"], ["unused", "b", "None", "a"]),
        id=pd.Categorical(PANEL["id"], PANEL["id"].unique()[::-1]),
    )
    fit, expected = compare("y ~ scale(x) + g + h + (1 | id)", "gaussian", {}, frame, 4)
    pd.testing.assert_frame_equal(fit.ranef()["id"], expected.ranef()["id"], atol=1e-5)


def test_the_index_may_be_the_group():
    compare("yes ~ . + strata(unit)", "binomial", {}, PANEL[["yes", "x", "unit"]].set_index("unit"))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + fe(id) + fe(t)", {}, "one grouping factor"),
        ("y ~ x + (1 | g/id)", {}, "one grouping factor"),
        ("y ~ within(x, t) + (1 | id)", {}, "one grouping factor"),
        ("y ~ x + fe(floor(unit / 2))", {}, "must be a column"),
        ("y ~ x", {"cluster": "nowhere"}, "nowhere"),
        ("y ~ x", {"reml": True}, "reml= applies only"),
        ("y ~ sise", {}, "did you mean 'size'"),
        ("y ~ log(count)", {}, "infinite"),
        ("y ~ id", {}, "text column"),
        ("y ~ I(x + NA)", {}, "No rows"),
        ("grade ~ offset(x)", {"family": "multinomial"}, "no offset"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.fit(formula, spread(PANEL), **options)


def test_the_fit_holds_no_rows(tmp_path):
    fit = pg.fit("yes ~ x + (1 | id)", spread(PANEL), "binomial")
    with pytest.raises(pg.PanelGLMError, match="needs the rows"):
        fit.residuals()
    fit.save(tmp_path / "fit")
    assert pg.load(tmp_path / "fit").predict(PANEL).equals(fit.predict(PANEL))


@pytest.mark.filterwarnings("ignore:A saved file lacks")
@pytest.mark.parametrize("small", [False, True])
def test_sums_by_group_are_found_once_unless_a_file_must_hide_rows(small, tmp_path, monkeypatch):
    rng, unit = np.random.default_rng(0), np.arange(300 - 9 * small) // 10
    data = pd.DataFrame({"id": unit, "x": rng.normal(size=len(unit))})
    data["y"] = rng.poisson(np.exp(data.x / 3 + rng.normal(size=30)[unit]))
    calls, sums = [], group_errors.group_curvature
    monkeypatch.setattr(group_errors, "group_curvature", lambda *a: calls.append(1) or sums(*a))
    parts = from_parts(data[:100], data[100:200], data[200:])
    fits = [pg.fit("y ~ x + (1 | id)", own, "poisson") for own in (parts, data)]
    assert len(calls) == 3 + small
    fits[0].save(tmp_path / "fit")
    fits.append(pg.load(tmp_path / "fit"))
    bands = [fit.predict(data, interval=0.9).to_numpy() for fit in fits]
    np.testing.assert_allclose(bands[0], bands[1], rtol=1e-4)
    np.testing.assert_allclose(bands[2][:290], bands[0][:290], rtol=1e-4)
    assert (bands[2][-1, -1] > 1.001 * bands[0][-1, -1]) == small


def test_a_killed_worker_costs_no_results(client, monkeypatch):
    formula = "yes ~ x + g + (1 | id)"
    calls, gather = [], partitioned.gather

    def gather_and_kill(function, parts):
        calls.append(None)
        if len(calls) == 9:
            holder = max(client.has_what().items(), key=lambda item: len(item[1]))[0]
            killed.append(client.run(os.getpid, workers=[holder])[holder])
            os.kill(killed[0], 9)
        return gather(function, parts)

    killed = []
    monkeypatch.setattr(partitioned, "gather", gather_and_kill)
    with client.as_current(), dask.config.set(scheduler="distributed"):
        fit = pg.fit(formula, spread(SHUFFLED, 4), "binomial", quadrature=15)
    assert killed and len(calls) > 9
    expected = pg.fit(formula, SHUFFLED, "binomial", quadrature=15)
    pd.testing.assert_series_equal(fit.coef, expected.coef, rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "family"),
    [("y ~ x + (x | unit)", "gaussian"), ("yes ~ x + (1 | unit)", "binomial")],
)
def test_degrees_of_freedom_and_known_groups(formula, family):
    fit, expected = (pg.fit(formula, own, family) for own in (dd.from_pandas(SHUFFLED, 3), PANEL))
    assert fit.method == expected.method
    np.testing.assert_allclose(fit.tidy().df, expected.tidy().df, rtol=1e-3)
    bands = [own.predict(PANEL, interval=0.9) for own in (fit, expected)]
    np.testing.assert_allclose(*bands, atol=1e-4)


def from_parts(*parts):
    return dd.from_delayed(list(map(dask.delayed, parts)), parts[0][:0], verify_meta=False)


def graded(*orders):
    rng = np.random.default_rng(0)
    return [
        pd.DataFrame({"x": rng.normal(size=60), "r": pd.Categorical(rng.choice(o, 60), o, True)})
        for o in orders
    ]


@pytest.mark.parametrize(
    ("first", "second", "order"),
    [("zxw", "zyx", "zyxw"), ([1, 3, 4], [1, 2, 4], [1, 2, 3, 4])],
)
def test_levels_keep_their_order_across_partitions(first, second, order):
    parts = graded(list(first), list(second))
    whole = pd.concat(parts).astype({"r": pd.CategoricalDtype(list(order), True)})
    fit, expected = (pg.fit("r ~ x", own, "ordinal") for own in (from_parts(*parts), whole))
    pd.testing.assert_series_equal(fit.coef, expected.coef, atol=1e-6)


@pytest.mark.parametrize("second", ["cba", "adc"])
def test_an_order_that_the_partitions_do_not_settle_is_refused(second):
    with pytest.raises(pg.PanelGLMError, match="do not settle"):
        pg.fit("r ~ x", from_parts(*graded(list("abc"), list(second))), "ordinal")


@pytest.mark.parametrize(
    "types", [("M8[ns]", "M8[us]"), ("m8[s]", "m8[ms]"), ("Int32", float), (object, "category")]
)
def test_equal_ids_of_different_types_stay_together(types):
    frame = PANEL[["yes", "x"]].assign(unit=1000 * PANEL["unit"]).astype({"unit": types[0]})
    parts = frame[::2], frame[1::2].astype({"unit": types[1]})
    formula = "yes ~ x + strata(unit)"
    with dask.config.set({"dataframe.convert-string": False}):
        fit = pg.fit(formula, from_parts(*parts), "binomial")
    assert fit.loglik == pytest.approx(pg.fit(formula, PANEL, "binomial").loglik)


@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
@pytest.mark.parametrize("terms", ["x", "x + apart"])
@pytest.mark.parametrize("family", ["quasipoisson", "negbin", "tobit"])
def test_rows_that_absorbed_slopes_separate_count_for_nothing(family, terms):
    rng, (unit, t) = np.random.default_rng(0), np.divmod(np.arange(180), 6)
    data = pd.DataFrame({"unit": unit, "t": t, "x": rng.normal(size=180)})
    data["apart"] = 1.0 * ((unit > 26) & (t == 2))
    data["n"] = (1 + rng.poisson(rng.gamma(2, 3, 180))) * ((unit > 1) | (t == 5)) * (1 - data.apart)
    options = {"vcov": "model"} | ({} if family == "quasipoisson" else {"bias_correction": False})
    formula = f"n ~ {terms} + fe(unit[t])"
    with pytest.warns(pg.SeparationWarning, match="predict 10 rows"):
        parted = pg.fit(formula, spread(data), family, **options)
    whole = pg.fit(formula, data, family, **options)
    assert parted.df_resid == whole.df_resid
    np.testing.assert_allclose(parted.se, whole.se, rtol=1e-5)
    np.testing.assert_allclose(parted.predict(data, "link"), whole.predict(data, "link"), atol=1e-4)


@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
@pytest.mark.parametrize("terms", ["(1 | unit)", "(x | unit)", "I(count == 0) + (1 | unit)"])
@pytest.mark.parametrize(("y", "family"), [("count", "poisson"), ("cbind(count, w)", "binomial")])
def test_a_summary_with_random_effects_has_the_pearson_dispersion(y, family, terms):
    whole, parted = (pg.fit(f"{y} ~ x + {terms}", own, family) for own in (PANEL, spread(SHUFFLED)))
    wanted = (whole.residuals("pearson") ** 2).sum() / whole.df_resid
    for fit in (whole, parted):
        stated = str(fit.summary()).split("Pearson dispersion: ")[1].split()[0]
        assert float(stated) == pytest.approx(wanted, abs=2e-3)


@pytest.mark.parametrize("terms", ["b * day + fe(unit)", "C(b, sum) + (1 | unit)"])
def test_partitions_of_unequal_size_hold_their_dummies_alike(terms, monkeypatch):
    limit = "panelglm._formula.matrix.repay_codes_beside_effects"
    monkeypatch.setattr(limit, lambda rows, dummies: rows > 1000)
    rng, rows = np.random.default_rng(0), 2400
    frame = pd.DataFrame(
        {
            "y": rng.poisson(3, rows),
            "b": pd.Categorical(rng.integers(36, size=rows)),
            "day": 20240101.0 + rng.integers(9, size=rows),
            "unit": np.arange(rows) // 12,
        }
    )
    uneven = dd.concat([spread(frame[:1800], 1), spread(frame[1800:], 1)])
    expected, fit = (pg.fit(f"y ~ {terms}", own, "poisson") for own in (frame, uneven))
    pd.testing.assert_series_equal(fit.coef, expected.coef, rtol=1e-5, atol=1e-6)
