"""Edits to the caller's data are harmless or noticed, and a pickle holds no spare column."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import panelglm as pg

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
FORMULA = "count ~ x + small + flag + text + names + (1 | id)"


def columns():
    rng = np.random.default_rng(0)
    return {
        "count": rng.poisson(2, 90),
        "x": rng.normal(size=90),
        "small": rng.normal(size=90).astype(np.float32),
        "flag": rng.random(90) < 0.5,
        "text": rng.choice(["a", "b", "c"], 90),
        "names": rng.choice(["p", "q"], 90).astype(object),
        "id": (np.arange(90) // 6).astype(np.int16),
        "w": rng.integers(1, 4, 90),
    }


def swap_two(values):
    other = next(k for k in range(2, 90) if values[k] != values[1])
    values[1], values[other] = values[other], values[1]


@pytest.mark.parametrize("name", columns())
@pytest.mark.parametrize(
    "holder", ["arrays", "lists", "with a gap", "weightless", "records", "shared frame"]
)
def test_every_edit_in_place_is_noticed(name, holder):
    data = edited = columns()
    if holder == "with a gap":
        data["x"][0] = np.nan
    elif holder == "weightless":
        data["w"][0] = 0
    elif holder == "lists":
        data = edited = {key: values.tolist() for key, values in data.items()}
    elif holder == "records":
        data = edited = np.rec.fromarrays(list(data.values()), names=list(data))
    elif holder == "shared frame":
        data = pd.DataFrame(data, copy=False)
    fit = pg.fit(FORMULA, data, "poisson", weights="w", quadrature=1)
    assert fit.update().loglik == fit.loglik
    swap_two(edited[name])
    if holder == "shared frame" and name in ("text", "names"):  # pandas has made its own copy
        assert fit.update().loglik == fit.loglik
        return
    for method in (fit.update, fit.step, lambda: fit.bootstrap(3, cluster="id")):
        with pytest.raises(pg.PanelGLMError, match=f"'{name}' has been changed"):
            method()
    assert np.isfinite(fit.update(data=data).loglik)


def test_a_renamed_level_and_a_filled_gap_are_noticed():
    for edit in (lambda d: np.place(d["text"], d["text"] == "c", "d"), lambda d: d["x"].put(0, 1)):
        data = columns()
        data["x"][0] = np.nan
        fit = pg.fit("count ~ x + text", data)
        edit(data)
        with pytest.raises(pg.PanelGLMError, match="has been changed"):
            fit.update()


def test_a_polars_frame_may_be_edited():
    data = pl.DataFrame({name: columns()[name] for name in ("count", "x")})
    fit = pg.fit("count ~ x", data, "poisson")
    data[0, "count"] = 99
    assert fit.update().loglik == fit.loglik


def test_an_edit_does_not_reach_a_bootstrap():
    data = columns()
    first, second = (pg.fit("small ~ x", data).bootstrap(99, seed=1) for _ in range(2))
    before = first.confint("bca")
    data["x"] **= 3
    assert second.confint("bca").equals(before)


MAKERS = {
    "fit": lambda d: pg.fit("count ~ x + text", d, "poisson", cluster="id"),
    "by": lambda d: pg.fit_many("count ~ x + text", d, "poisson", by="flag"),
    "responses": lambda d: pg.fit_many("~ x", d, "poisson", responses=["count", "w"]),
    "power": lambda d: pg.power("y ~ x", d, "poisson", coef=[1, 0], reps=3, seed=1).fits,
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("kind", [dict, pl.DataFrame, lambda d: pd.DataFrame(d, range(5, 95))])
def test_a_pickle_holds_only_the_columns_of_the_model(maker, kind):
    data = {name: own.tolist() for name, own in columns().items()}
    made = MAKERS[maker](kind(data | {"note": [f"private-{k}" for k in range(90)]}))
    fit = made if maker == "fit" else made[made.keys()[0]]
    fit.tests()  # the null model, which it remembers, has the data too
    assert "small" in fit.update(". ~ . + small").coef
    for own in (made, fit, fit.bootstrap(3)):
        assert b"private" not in pickle.dumps(own)
    again = pickle.loads(pickle.dumps(made))
    again = again if maker == "fit" else again[made.keys()[0]]
    pd.testing.assert_series_equal(again.update().predict(), fit.predict())
    pd.testing.assert_frame_equal(again.margins(), fit.margins())
    with pytest.raises(pg.PanelGLMError, match="no column 'small'"):
        again.update(". ~ . + small")


@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
@pytest.mark.parametrize("effects", ["fe(id)", "fe(id) + fe(t)", "fe(id[z])", "(1 | id) + (1 | t)"])
@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial", "negbin"])
def test_a_fit_that_has_been_used_still_pickles(family, effects):
    rng = np.random.default_rng(0)
    unit, t = np.divmod(np.arange(600), 40)
    x, z = rng.normal(size=(2, 600))
    y = rng.negative_binomial(2, 2 / (2 + np.exp(0.3 * x + np.sin(unit) / 2)))
    data = {"y": y > 0 if family == "binomial" else y, "x": x, "z": z, "id": unit, "t": t}
    plain = {"bias_correction": False} if "[" in effects and family == "negbin" else {}
    fit = pg.fit(f"y ~ x + {effects}", data, family, **plain)
    margins, band, _ = fit.margins(), fit.predict(data, interval=0.9), fit.summary()
    again = pickle.loads(pickle.dumps(fit))
    np.testing.assert_allclose(again.margins(), margins, rtol=1e-6)
    np.testing.assert_allclose(again.predict(data, interval=0.9), band, rtol=1e-6)
