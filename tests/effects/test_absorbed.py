"""The engine behind fe(): large and awkward panels, separation, rank, slopes and intervals."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

import panelglm as pg
from panelglm._errors import SeparationWarning

PLAIN = {"vcov": "model", "bias_correction": False}
pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")


def movers(seed, workers=40, years=6, levels=(15,), moving=0.3):
    rng, rows = np.random.default_rng(seed), workers * years
    data = pd.DataFrame({"id": np.arange(rows) // years, "t": np.arange(rows) % years})
    for name, count in zip("abc", levels, strict=False):
        spells = ((data.t == 0) | (rng.random(rows) < moving)).cumsum() - 1
        data[name] = rng.integers(count, size=rows)[spells]
    data["x"], data["z"] = rng.normal(size=(2, rows))
    eta = 0.4 * data.x + 0.5 * rng.normal(size=workers)[data.id]
    data["gaussian"], data["poisson"] = eta + rng.normal(size=rows), rng.poisson(np.exp(eta - 0.7))
    data["binomial"] = 1 * (rng.logistic(size=rows) < eta)
    return data.sample(frac=1, random_state=seed, ignore_index=True)


def absorbing(factors):
    return " + ".join(f"fe({name})" for name in factors)


def separated_by_lp(x, y, binary):
    sides = 1.0 * (y == 1) * binary - (y == 0)
    edge, size = sides != 0, x.shape[1]
    count = edge.sum()
    outward = np.hstack([-x[edge] * sides[edge, None], np.eye(count)])
    still = np.hstack([x[~edge], np.zeros((len(y) - count, count))])
    gain, bounds = np.r_[np.zeros(size), -np.ones(count)], [(None, None)] * size + [(0, 1)] * count
    edge[edge] = linprog(gain, outward, np.zeros(count), still, 0 * y[~edge], bounds).x[size:] > 0.5
    return edge


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("seed", range(9))
def test_separated_rows_are_those_of_a_linear_program(family, seed):
    factors = ["id", *"abc"[: 1 + seed % 3]]
    data = movers(seed, levels=(25, 12, 8))
    data["rare"] = 1.0 * (data.index < 3)
    fit = pg.fit(f"{family} ~ x + rare + {absorbing(factors)}", data, family, **PLAIN)
    x = pd.get_dummies(data[["x", "rare", *factors]], columns=factors, dtype=float).to_numpy()
    lost = separated_by_lp(x, data[family].to_numpy(float), family == "binomial")
    assert_array_equal(np.isinf(fit.predict(type="link")), lost)
    assert fit.df_resid == np.sum(~lost) - np.linalg.matrix_rank(x[~lost])
    terms = " + ".join(f"factor({name})" for name in factors)
    limit = pg.fit(f"{family} ~ x + rare + {terms}", data[~lost], family, **PLAIN)
    assert_allclose([fit.coef["x"], fit.se["x"]], [limit.coef["x"], limit.se["x"]], rtol=1e-4)


def test_separation_by_two_factors_is_reported_and_saved(tmp_path):
    data = {"a": [0, 0, 0, 1, 1, 1, 0], "b": [0, 0, 0, 1, 1, 1, 1], "y": [2, 4, 1, 3, 1, 2, 0]}
    data["x"] = [0.1, 0.9, -0.4, 0.3, -1.0, 0.6, 0.2]
    with pytest.warns(SeparationWarning, match="'a' and 'b' together predict 1 rows"):
        fit = pg.fit("y ~ x + fe(a) + fe(b)", data, "poisson")
    assert np.isinf(fit.fixef()["a"]).sum() == np.isinf(fit.fixef()["b"]).sum() == 1
    fit.save(tmp_path / "fit.pglm")
    means = pg.load(tmp_path / "fit.pglm").predict(data)
    assert means[6] == 0 and means[:3].sum() == pytest.approx(7)


@pytest.mark.parametrize("seed", range(12))
def test_the_rank_is_exact(seed):
    data = movers(seed, 60, 3, (50, 40, 30), 0.3 + seed / 20)
    factors = ["id", *"abc"[: 2 + seed % 2]]
    x = pd.get_dummies(data[["x", *factors]], columns=factors, dtype=float)
    fit = pg.fit(f"gaussian ~ x + {absorbing(factors)}", data, **PLAIN)
    assert fit.df_resid == len(data) - np.linalg.matrix_rank(x)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "negbin"])
@pytest.mark.parametrize(
    ("absorbed", "dummies"),
    [
        ("fe(id) + fe(a) + fe(t)", "factor(id) + factor(a) + factor(t)"),
        ("fe(id[t])", "factor(id) * t"),
        ("fe(id[t, z]) + fe(t)", "factor(id) * (t + z) + factor(t)"),
        ("fe(id) + fe(a[z])", "factor(id) + factor(a) * z"),
    ],
)
def test_slopes_and_intervals_are_those_of_dummies(family, absorbed, dummies):
    data = movers(1, 35, 9, (28,), 0.6)
    data["y"] = data.poisson * 3 + 1 + data.index % 4
    fit, other = (pg.fit(f"y ~ x + {own}", data, family, **PLAIN) for own in (absorbed, dummies))
    assert_allclose([fit.coef["x"], fit.se["x"]], [other.coef["x"], other.se["x"]], rtol=1e-4)
    assert fit.df_resid == other.df_resid
    new = data[:20].assign(x=1.0, a=data.a[20:40].to_numpy())
    assert_allclose(fit.predict(new, interval=0.9), other.predict(new, interval=0.9), rtol=1e-3)


def test_slopes_in_dates_are_returned_and_saved(tmp_path):
    data = movers(2).assign(day=lambda d: 20240301 + d.t)
    fit = pg.fit("gaussian ~ x + fe(id[day])", data)
    own = data[data.id == 7]
    line = np.polyfit(own.t, own.gaussian - fit.coef["x"] * own.x, 1)
    assert fit.fixef()["id[day]"][7] == pytest.approx(line[0])
    fit.save(tmp_path / "fit.pglm")
    assert_allclose(pg.load(tmp_path / "fit.pglm").predict(data), fit.predict(), atol=1e-6)


def test_a_slope_that_one_row_cannot_identify_predicts_nothing():
    data = movers(2).query("id > 0 or t == 2")
    fit = pg.fit("gaussian ~ x + fe(id[t])", data)
    found = fit.predict({"id": [0, 0, 1], "t": [2, 3, 9], "x": [0.0] * 3})
    assert list(found.isna()) == [False, True, False]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("gaussian ~ x[t]", "Brackets give an absorbed factor slopes"),
        ("gaussian ~ fe(id[t + z])", "is not a slope"),
        ("gaussian ~ fe(id[t)", "a comma or ]"),
        ("binomial ~ x + fe(id[t])", "bias_correction=False"),
    ],
)
def test_slopes_that_are_refused(formula, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.fit(formula, movers(0), formula.split()[0])


@pytest.mark.parametrize("spell", [1, 6])
def test_a_long_chain_is_solved(spell):
    """Each worker links a firm to the next, so the slope is that of deviations within spells."""
    rng, link = np.random.default_rng(0), np.arange(3000 * 2 * spell) // spell
    data = pd.DataFrame({"id": link // 2, "firm": (link + 1) // 2})
    data = pd.concat([data, data[data.index % (2 * spell) == 0]], ignore_index=True)
    data["x"] = rng.normal(size=len(data)) + data.firm / 100
    data["y"] = data.x + np.sin(data.firm) + rng.normal(size=len(data))
    left = data[["x", "y"]] - data.groupby(["id", "firm"])[["x", "y"]].transform("mean")
    fit = pg.fit("y ~ x + fe(id) + fe(firm)", data)
    assert fit.coef["x"] == pytest.approx(left.x @ left.y / (left.x @ left.x), rel=1e-9)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_threads_give_the_same_bits(family):
    data = movers(3, 9000, 8, (60,), 0.9)
    formula = f"{family} ~ x + z + fe(id) + fe(a) + fe(t)"
    one, three = (pg.fit(formula, data, family, threads=k) for k in (1, 3))
    assert_array_equal(one.tidy(), three.tidy())


@pytest.mark.parametrize(
    ("family", "options"),
    [("poisson", {}), ("binomial", {}), ("binomial", PLAIN), ("binomial", {"weights": "w"})],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_column_that_a_second_factor_absorbs_has_no_coefficient(family, options, seed):
    data = movers(seed, 800, 5, (40,), 1.0).assign(w=lambda own: np.exp(own.x / 3))
    fit, without = (
        pg.fit(f"{family} ~ {terms} + fe(id) + fe(a)", data, family, **options)
        for terms in ("x + a", "x")
    )
    assert np.isnan(fit.coef["a"])
    assert_allclose([fit.coef["x"], fit.se["x"]], [*without.coef, *without.se], rtol=1e-4)


def test_a_trend_in_dates_needs_no_rescaling():
    data = movers(4, 60, 8).assign(treated=lambda d: d.id % 2, day=lambda d: 20240301 + d.t)
    raw, small = (
        pg.fit(f"poisson ~ x + treated:{time} + fe(id) + fe(t)", data, "poisson")
        for time in ("day", "t")
    )
    assert_allclose([raw.coef, raw.se], [small.coef, small.se], rtol=1e-6)


def test_a_panel_that_is_mostly_separated():
    """Panel 7490 of bench/validation/absorbed.py, in which 111 of 203 rows are."""
    data = pd.read_csv(
        Path(__file__).with_name("nearly_saturated.csv"), float_precision="round_trip"
    )
    fit = pg.fit("y ~ x + rare + fe(f0[t]) + fe(f1) + fe(f2) + fe(f3)", data, "poisson", **PLAIN)
    kept = data[np.isfinite(fit.predict(type="link"))]
    dummies = "y ~ x + rare + factor(f0) * t - t + factor(f1) + factor(f2) + factor(f3)"
    assert len(kept) == 92
    assert fit.se["x"] == pytest.approx(pg.fit(dummies, kept, "poisson").se["x"], rel=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_nearly_saturated_logits_are_separated_as_by_a_linear_program(seed):
    data = movers(seed, 45, 6, (35, 30, 25), 0.5)
    fit = pg.fit(f"binomial ~ x + {absorbing(['id', *'abc'])}", data, "binomial", **PLAIN)
    x = pd.get_dummies(data[["x", "id", *"abc"]], columns=["id", *"abc"], dtype=float).to_numpy()
    lost = separated_by_lp(x, data.binomial.to_numpy(float), True)
    assert_array_equal(np.isinf(fit.predict(type="link")), lost)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("offset", [0.0, -30.0])
def test_one_separated_row_is_found_among_many(family, offset):
    """In all rows but the first, b modulo 3 is the sum of the parities of id and a."""
    rng, rows = np.random.default_rng(1), 60_000
    unit, shift = np.arange(rows) // 20, rng.integers(2, size=rows)
    a, b = rng.integers(10, size=(2, rows))
    data = pd.DataFrame({"id": unit, "a": 2 * a + shift, "b": 3 * b + shift + unit % 2})
    data["x"], data["y"], data["o"] = rng.normal(size=rows), rng.integers(2, size=rows), 0.0
    data.loc[0, ["y", "b", "o"]] = 0, data.b[0] + 1, offset
    with pytest.warns(SeparationWarning, match="together predict 1 rows"):
        pg.fit("y ~ x + offset(o) + fe(id) + fe(a) + fe(b)", data, family, **PLAIN)


@pytest.mark.parametrize("factors", [["id"], ["id", "t"]])
@pytest.mark.parametrize(
    ("response", "family", "options"),
    [
        ("binomial", "binomial", {}),
        ("binomial", "binomial", {"link": "probit"}),
        ("binomial", "binomial", {"bias_correction": False}),
        ("poisson", "poisson", {}),
        ("poisson", "quasipoisson", {}),
        ("spread", "negbin", {}),
        ("poisson", "negbin", {}),
        ("spread", "negbin", {"bias_correction": False}),
        ("poisson", "negbin", {"bias_correction": False}),
    ],
)
def test_rows_that_a_regressor_separates_are_as_if_absent(response, family, options, factors):
    """The regressor varies by unit too, so the intercepts must go to infinity with its slope."""
    data = movers(5, 60, 10)
    data["spread"] = data.poisson * np.random.default_rng(0).integers(1, 6, len(data))
    lost = (data[response] == 0) & (data.index < 60)
    data["rare"] = lost + data.id % 3
    fit = pg.fit(f"{response} ~ x + rare + {absorbing(factors)}", data, family, **options)
    rest = pg.fit(f"{response} ~ x + {absorbing(factors)}", data[~lost], family, **options)
    assert fit.coef["rare"] == -np.inf and fit.df_resid == rest.df_resid
    assert_allclose([fit.coef["x"], fit.se["x"]], [rest.coef["x"], rest.se["x"]], rtol=1e-4)
    link = fit.predict(type="link")
    assert (link[lost] == -np.inf).all()
    assert_allclose(link[~lost], rest.predict(type="link"), atol=1e-4)


@pytest.mark.parametrize("factors", [["id"], ["id", "t"]])
def test_units_that_are_always_zero_move_no_weighted_negbin(factors):
    data = movers(6, 80, 5).assign(w=lambda d: 0.3 + d.id % 7 + d.t / 9)
    data["y"] = data.poisson * (1 + data.index % 5) * (data.id >= 30)
    formula, options = f"y ~ x + {absorbing(factors)}", {"weights": "w", "weight_type": "sampling"}
    fit, rest = (pg.fit(formula, own, "negbin", **options) for own in (data, data[data.id >= 30]))
    assert_allclose([*fit.coef, *fit.se, fit.theta], [*rest.coef, *rest.se, rest.theta], rtol=1e-6)


@pytest.mark.parametrize(
    ("after", "dummies"),
    [
        ("id[t]", "factor(id) * t"),
        ("id + id[[t]]", "factor(id) * t"),
        ("a[[t]] + id", "factor(a):t + factor(id)"),
        ("a^b", "factor(a) * factor(b)"),
        ("a^b[t, z]", "factor(a) * factor(b) * (t + z)"),
    ],
)
def test_the_advice_for_a_fixest_formula_can_be_pasted(after, dummies):
    data = movers(0, levels=(3, 2))
    with pytest.raises(pg.FormulaError) as error:
        pg.fit(f"gaussian ~ x | {after}", data)
    pasted, other = (
        pg.fit(own, data) for own in (str(error.value).split('"')[1], f"gaussian ~ x + {dummies}")
    )
    assert pasted.coef["x"] == pytest.approx(other.coef["x"]) and pasted.df_resid == other.df_resid


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    ("absorbed", "dummies"),
    [
        ("fe(id[t])", "factor(id) * t"),
        ("t + x:t + fe(id[t]) + fe(a)", "factor(id) * t + x:t + factor(a)"),
        ("fe(id) + fe(a[t, v])", "factor(id) + factor(a) * (t + v)"),
    ],
)
def test_margins_of_absorbed_slopes_are_those_of_dummies(family, absorbed, dummies):
    data = movers(1, 25, 9, (5,), 0.6).assign(v=lambda d: d.index % 2, half=lambda d: d.id % 2)
    data["y"] = data.poisson * 3 + 1 + data.index % 4
    fits = [pg.fit(f"y ~ x + {own}", data, family, **PLAIN) for own in (absorbed, dummies)]
    terms = ["t", "v"] if "v" in absorbed else ["t"]
    for asked in [{"terms": terms}, {"terms": terms, "by": "half"}, {"terms": "x", "at": {"t": 2}}]:
        own, other = (fit.margins(**asked)[["estimate", "se"]] for fit in fits)
        assert np.isfinite(own).all(axis=None)
        assert_allclose(own, other, rtol=1e-4)


def test_margins_of_absorbed_slopes_that_the_data_do_not_settle():
    data = movers(2).assign(v=lambda d: d.t % 2, y=lambda d: d.poisson + 1)
    short = pg.fit("y ~ x + fe(id[t])", data.query("id > 0 or t == 2")).margins()
    assert np.isnan(short.estimate["t"]) and np.isfinite(short.estimate["x"])
    assert pg.fit("y ~ x + fe(id[t])", data).margins().se["t"] > 0.01  # though clustered by id
    data["y"] *= ((data.id != 3) | (data.v == 0)) & ((data.id != 4) | (data.v == 1))
    fit = pg.fit("y ~ x + fe(id[v])", data, "poisson")
    change = (fit.predict(data.assign(v=1)) - fit.predict(data.assign(v=0))).mean()
    assert fit.margins().estimate["v"] == pytest.approx(change)


@pytest.mark.parametrize("seed", [18, 27, 28, 39, 75])
def test_infinite_slopes_of_a_nearly_saturated_fit_are_those_that_separation_needs(seed):
    rng, rows = np.random.default_rng(seed), 200
    data = pd.DataFrame(rng.normal(size=(rows, 3)), columns=[*"xzw"])
    data["a"], data["b"] = rng.integers(90, size=(2, rows))
    x, y = pd.get_dummies(data, columns=[*"ab"], dtype=float), rng.poisson(np.exp(data.x / 2 - 0.7))
    fit = pg.fit("y ~ x + z + w + fe(a) + fe(b)", data.assign(y=y), "poisson")
    every = separated_by_lp(x.to_numpy(), 1.0 * y, False).sum()
    without = [separated_by_lp(x.drop(columns=k).to_numpy(), 1.0 * y, False).sum() for k in "xzw"]
    assert_array_equal(np.isinf(fit.coef), np.less(without, every))
