"""Sampling weights that vary within the units of fe() leave no bias, or the fit is refused."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import expit, ndtr
from scipy.stats import gmean

import panelglm as pg

ONE_WAY, TWO_WAY = "y ~ x + fe(id)", "y ~ x + fe(id) + fe(t)"
WEIGHTS = ["independent", "by x", "by y", "by both"]
SAMPLED = {"weights": "w", "weight_type": "sampling"}


def survey(kind, units, waves, law="logit", seed=0):
    """The slope is 1 and theta 2. Where the weights go with y, rows are lost as they say."""
    rng, n = np.random.default_rng(seed), units * waves
    unit, wave = np.divmod(np.arange(n), waves)
    effect = rng.normal(0, 0.8, units)[unit]
    eta = effect + (x := rng.normal(effect / 2))
    if law == "negbin":
        y = rng.poisson(rng.gamma(2, np.exp(eta + 1) / 2))
    else:
        y = 1 * (rng.random(n) < {"logit": expit, "probit": ndtr}[law](eta))
    high = y > 2 * (law == "negbin")
    chance = {"by y": 0.25 + 0.55 * high, "by both": 0.9 - 0.6 * (high == (x > 0))}.get(kind, 1.0)
    logs = {"independent": rng.normal(size=n), "by x": rng.normal(0.7 * x, 0.5)}.get(kind, 0.0)
    data = {"id": unit, "t": wave, "x": x, "eta": eta, "y": y, "w": np.exp(logs) / chance}
    return pd.DataFrame(data)[rng.random(n) < chance].reset_index(drop=True)


def binary(data, formula=ONE_WAY, **options):
    return pg.fit(formula, data, "binomial", **SAMPLED | options)


@pytest.mark.parametrize("formula", [ONE_WAY, TWO_WAY])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_logit_is_centred_on_the_truth_with_the_right_errors(kind, formula):
    fits = [binary(survey(kind, 1000, 6, seed=seed), formula) for seed in range(40)]
    slopes, errors = np.array([(fit.coef["x"], fit.se["x"]) for fit in fits]).T
    assert "weighted pairs" in fits[0].method
    assert abs(slopes.mean() - 1) < 3 * slopes.std() / len(fits) ** 0.5
    assert_allclose(errors.mean(), slopes.std(), rtol=0.3)


@pytest.mark.parametrize("waves", [2, 3, 4])
def test_units_of_unequal_weight_whose_rows_are_lost_by_their_outcomes(waves):
    data = survey("by both", 40_000, waves)
    data["w"] *= np.random.default_rng(1).lognormal(0, 0.5, 40_000)[data.id]
    fit = binary(data)
    assert abs(fit.coef["x"] - 1) < 2.6 * fit.se["x"] < 0.2


def two_kinds(waves, jitter, units=20_000):
    """The heavy units have the steeper slope, and the weights' jitter goes with nothing."""
    rng, n = np.random.default_rng(0), units * waves
    unit, x = np.arange(n) // waves, rng.normal(size=n)
    heavy = unit % 4 == 0
    y = (0.5 + heavy) * x + rng.normal(size=units)[unit] + rng.logistic(size=n) > 0
    weights = (1 + 4 * heavy) * rng.lognormal(0, jitter, n)
    return pd.DataFrame({"id": unit, "x": x, "y": 1 * y, "w": weights})


@pytest.mark.parametrize(("waves", "jitter"), [(2, 0.02), (2, 0.3), (3, 0.3)])
def test_jitter_in_the_weights_leaves_the_design_weighted_slope(waves, jitter):
    fit, steady = binary(two_kinds(waves, jitter)), binary(two_kinds(waves, 1e-6 * (waves > 2)))
    assert abs(fit.coef["x"] - steady.coef["x"]) < steady.se["x"]
    assert fit.se["x"] < 1.1 * steady.se["x"]


@pytest.mark.parametrize("tie", ["linear", "tails", "heavy units", "second wave", "age"])
def test_a_tie_to_outcome_and_predictor_is_found_beneath_jitter(tie):
    data, rng = survey("independent", 40_000, 2), np.random.default_rng(1)
    heavy = data.id % 4 == 0
    if tie == "second wave":
        data["x"] = data.t * (data.id % 3 == 0)
        data["y"] = 1 * (data.x + rng.logistic(size=len(data)) > 0)
    if tie == "age":  # which differs far more between units than within them
        data["x"] = data.t + rng.normal(0, 8, 40_000)[data.id]
        data["y"] = 1 * (data.t + rng.logistic(size=len(data)) > 0.5)
    chance = {
        "age": 0.9 - 0.5 * data.y * data.t,
        "linear": np.exp(-0.3 * data.y * (data.x + 3).clip(0)),
        "tails": 0.9 - 0.6 * data.y * (data.x > 1),
        "heavy units": 0.9 - 0.6 * heavy * (data.y == (data.x > 0)),
        "second wave": 0.9 - 0.5 * data.y * data.x,
    }[tie]
    data["w"] = (1 + 4 * heavy) * rng.lognormal(0, 0.1, len(data)) / chance
    fit = binary(data[rng.random(len(data)) < chance])
    assert abs(fit.coef["x"] - 1) < 2.6 * fit.se["x"] < 0.35


@pytest.mark.parametrize("formula", [ONE_WAY, TWO_WAY])
@pytest.mark.parametrize("waves", [2, 3])
@pytest.mark.parametrize("by", ["t", "x", "y"])
def test_rows_lost_by_one_column_leave_the_design_weighted_slope(by, waves, formula):
    """Were units to count by their weights squared, the slope would be a quarter too steep."""
    rng, data = np.random.default_rng(1), two_kinds(waves, 1e-6, 40_000)
    data["t"] = data.index % waves
    chance = 0.4 + 0.55 * expit(2 * (data[by] - data[by].mean()) / data[by].std())
    sample = data.assign(w=data.w / chance)[rng.random(len(data)) < chance]
    fit = binary(sample, formula)
    assert abs(fit.coef["x"] - binary(data, formula).coef["x"]) < 2.6 * fit.se["x"] < 0.12


@pytest.mark.parametrize("units", [4000, 40_000])
def test_it_is_refused_where_the_slope_depends_on_how_the_weights_are_split(units):
    rng, data = np.random.default_rng(1), two_kinds(2, 0.2, units)
    chance = 0.9 - 0.6 * (data.id % 4 == 0) * (data.y == (data.x > 0))
    sample = data.assign(w=data.w / chance)[rng.random(len(data)) < chance]
    with pytest.raises(pg.ModelError, match=r"levels of 'id'.*Give each unit one weight"):
        binary(sample)


def dropout(units, waves, jitter=0.0):
    """The trend is 0.2. Units leave more often after a success, and weights make up for that."""
    rng, n = np.random.default_rng(0), units * waves
    unit, wave = np.divmod(np.arange(n), waves)
    x = rng.normal(size=n)
    y = 1 * (0.2 * wave + x + rng.normal(-0.8, 1, units)[unit] + rng.logistic(size=n) > 0)
    stays = np.where(wave > 0, 0.92 - 0.25 * np.roll(y, 1), 1).reshape(units, waves)
    weights = rng.lognormal(0, 0.5, units)[unit] * rng.lognormal(0, jitter, n)
    data = {"id": unit, "t": wave, "x": x, "y": y, "w": weights / stays.cumprod(1).ravel()}
    data["age"] = wave + rng.integers(20, 60, units)[unit]
    return pd.DataFrame(data)[(rng.random(stays.shape) < stays).cumprod(1).ravel() > 0]


@pytest.mark.parametrize("jitter", [0.0, 0.1])
@pytest.mark.parametrize("waves", [2, 5])
def test_weights_for_dropout_leave_a_trend_without_bias(waves, jitter):
    data = dropout(20_000, waves, jitter).sample(frac=1, random_state=0)
    fit = binary(data, "y ~ t + x + fe(id)")
    assert (abs(fit.coef - [0.2, 1]) < 2.6 * fit.se).all()
    by_age = binary(data, "y ~ age + x + fe(id)", panel=("id", "t"))
    assert_allclose(by_age.tidy(), fit.tidy(), rtol=1e-6)


@pytest.mark.parametrize("waves", [2, 5])
def test_weights_for_dropout_may_be_scaled_in_each_wave(waves):
    data = dropout(20_000, waves, 0.1)
    data["w"] /= data.groupby("t").w.transform("mean")
    fit = binary(data, "y ~ t + x + fe(id)")
    assert (abs(fit.coef - [0.2, 1]) < 2.6 * fit.se).all()


def test_the_waves_may_be_a_factor_among_the_terms():
    data, formula = dropout(4000, 5, 0.2), "y ~ C(t) + x + fe(id)"
    fit = binary(data, formula)
    assert (abs(fit.coef - [0.2, 0.4, 0.6, 0.8, 1]) < 2.6 * fit.se).all()
    assert_allclose(fit.coef, binary(data, formula, panel=("id", "t")).coef, rtol=1e-6)


@pytest.mark.parametrize("time", ["t", "C(t)"])
def test_partitions_read_dropout_alike(time):
    dd = pytest.importorskip("dask.dataframe")
    data, formula = dropout(2000, 4), f"y ~ {time} + x + fe(id)"
    parted = binary(dd.from_pandas(data, npartitions=3), formula)
    assert_allclose(parted.tidy(), binary(data, formula).tidy(), rtol=1e-6)


@pytest.mark.parametrize("time", ["C(t, base=3)", "C(t, Sum)", "C(month)", "age"])
def test_the_waves_are_ordered_by_their_sizes_whatever_their_labels(time):
    data = dropout(3000, 5, 0.2)
    data["month"] = np.array(["jan", "feb", "mar", "apr", "may"])[data.t]
    options = {"panel": ("id", "month")} if time == "age" else {}
    fit = binary(data, f"y ~ x + {time} + fe(id)", **options)
    assert_allclose(fit.tidy(), binary(data, fit.formula, panel=("id", "t")).tidy(), rtol=1e-6)


def test_leavers_may_stay_as_rows_of_no_trials():
    data, formula = dropout(3000, 5, 0.2).assign(n=1), "cbind(y, n - y) ~ t + x + fe(id)"
    cells = pd.MultiIndex.from_product([range(3000), range(5)], names=["id", "t"])
    full = data.set_index(["id", "t"]).reindex(cells).fillna({"w": 1.0}).fillna(0).reset_index()
    assert_allclose(binary(full, formula).coef, binary(data, formula).coef, rtol=1e-6)


@pytest.mark.parametrize("time", ["t", "label"])
def test_partitions_that_lack_some_waves_number_them_alike(time):
    dd, dask = pytest.importorskip("dask.dataframe"), pytest.importorskip("dask")
    data = dropout(2000, 4, 0.2).assign(label=lambda own: "w" + (own.t + 8).astype(str))
    data = data[(data.t > 0) | (data.id >= 20)]  # a few start late
    kinds = data.groupby("id").t.transform("size").where(data.id >= 20, 0)
    parts = [dask.delayed(own) for _, own in data.groupby(kinds)]
    frames = dd.from_delayed(parts, meta=data.iloc[:0]), data
    fits = [binary(own, "y ~ age + x + fe(id)", panel=("id", time)) for own in frames]
    assert_allclose(*(fit.tidy() for fit in fits), rtol=1e-6)


@pytest.mark.parametrize("waves", [2, 3])
@pytest.mark.parametrize("column", ["age", "date", "countdown"])
def test_weights_for_dropout_are_refused_without_a_time(column, waves):
    data = dropout(8000, waves, 0.2)
    data["w"] /= data.groupby("t").w.transform("mean")
    data["date"] = np.random.default_rng(1).normal(data.t, 0.1)
    data = data.assign(age=data.age + data.id % 997 / 997, countdown=-data.t)
    with pytest.raises(pg.ModelError, match=r"for dropout.*panel="):
        binary(data, formula := f"y ~ {column} + x + fe(id)")
    fit = binary(data, formula, panel=("id", "t"))
    assert abs(abs(fit.coef[column]) - 0.2) < 2.6 * fit.se[column]


@pytest.mark.parametrize("time", ["t", "age"])
def test_dropout_is_refused_beneath_weights_by_the_rows_own_outcome(time):
    data = dropout(6000, 4, 0.1)
    chance = 0.92 - 0.2 * data.y
    data = data.assign(w=data.w / chance)[np.random.default_rng(1).random(len(data)) < chance]
    with pytest.raises(pg.ModelError, match="for dropout"):
        binary(data, f"y ~ {time} + x + fe(id)")


@pytest.mark.parametrize("seed", [14, 29, 36])
def test_weights_scaled_by_wave_are_not_taken_for_dropout_along_an_age(seed):
    rng, (unit, t) = np.random.default_rng(seed), np.divmod(np.arange(7500), 5)
    x, age = rng.normal(size=7500), rng.integers(20, 70, 1500)[unit] + t
    y = 1 * (rng.logistic(size=7500) < x + 0.3 * t + rng.normal(-0.5, 1, 1500)[unit])
    w = rng.lognormal(0, 0.6, 1500)[unit] * (1 + 0.1 * t)
    data = pd.DataFrame({"id": unit, "x": x, "age": age, "y": y, "w": w})
    fit = binary(data, "y ~ x + age + fe(id)")
    assert abs(fit.coef["age"] - 0.3) < 3 * fit.se["age"]


def test_weights_that_grow_with_the_units_effect_are_not_taken_for_a_tie():
    data = survey("independent", 20_000, 4).sample(frac=0.8, random_state=0)
    growth = np.exp(0.15 * data.t * (data.x - data.eta))
    fit = binary(data.assign(w=data.w**0.1 * growth), "y ~ t + x + fe(id)")
    assert abs(fit.coef["t"]) < 2.6 * fit.se["t"]


def test_a_tie_that_leaves_few_and_very_heavy_rows_is_found():
    """Were they to count by their unit's geometric mean, the slope would be a seventh too flat."""
    slopes = []
    for seed in range(12):
        data = survey("independent", 30_000, 4, seed=seed)
        chance = np.where(data.y * data.x > 0, 0.004, 1)
        kept = np.random.default_rng(seed + 100).random(len(data)) < chance
        slopes.append(binary(data.assign(w=1 / chance)[kept]).coef["x"])
    assert abs(np.mean(slopes) - 1) < 3 * np.std(slopes) / len(slopes) ** 0.5


def test_weights_for_dropout_are_refused_where_the_waves_do_not_show():
    data = dropout(5000, 5)
    with pytest.raises(pg.ModelError, match=r"for dropout.*panel="):
        binary(data, "y ~ age + x + fe(id)")
    stayed = data[data.groupby("id").t.transform("max") == 4]
    with pytest.raises(pg.ModelError, match="its last weight"):
        binary(stayed, "y ~ t + x + fe(id)")
    fit = binary(stayed.assign(w=stayed.groupby("id").w.transform("last")), "y ~ t + x + fe(id)")
    assert abs(fit.coef["t"] - 0.2) < 2.6 * fit.se["t"]


@pytest.mark.parametrize(("time", "kept"), [("age", 1.0), ("t", 0.75), ("age", 0.8)])
def test_scaled_weights_for_dropout_are_refused_where_no_pattern_shows(time, kept):
    data = dropout(5000, 5, 0.2).sample(frac=kept, random_state=0)
    data["w"] /= data.groupby("t").w.transform("mean")
    with pytest.raises(pg.ModelError, match="for dropout"):
        binary(data, f"y ~ {time} + x + fe(id)")


def test_noisy_weights_for_dropout_are_refused_where_some_rows_are_missing_too():
    data = dropout(5000, 5, 0.2).sample(frac=0.97, random_state=0)
    with pytest.raises(pg.ModelError, match="no gap"):
        binary(data, "y ~ t + x + fe(id)")
    waves = data.groupby("id").t
    fit = binary(data[waves.transform("max") + 1 == waves.transform("size")], "y ~ t + x + fe(id)")
    assert abs(fit.coef["t"] - 0.2) < 2.6 * fit.se["t"]


@pytest.mark.parametrize("growth", [1, 3])
def test_weights_by_the_outcome_are_not_taken_for_dropout(growth):
    data = survey("independent", 5000, 5)
    data = data[data.t <= data.id % 5].assign(w=lambda own: (1 + 1.5 * own.y) * growth**own.t)
    fit = binary(data, "y ~ t + x + fe(id)")
    assert abs(fit.coef["t"]) < 2.6 * fit.se["t"]


@pytest.mark.parametrize("options", [{}, {"vcov": "model"}, {"cluster": ["id", "cell"]}])
def test_errors_allow_for_fitting_the_tie(options):
    """Without that they are a tenth too small here."""
    panels = (survey("independent", 1500, 2, seed=seed) for seed in range(150))
    fits = [binary(own.assign(cell=own.index // 3), **options) for own in panels]
    slopes, errors = np.array([(fit.coef["x"], fit.se["x"]) for fit in fits]).T
    assert_allclose(errors.mean(), slopes.std(), rtol=0.08)


def test_errors_of_a_steep_slope_beside_many_other_levels():
    """Taken at the corrected slope, they are a seventh smaller than without those levels."""
    data, rng = survey("independent", 700, 6), np.random.default_rng(1)
    data["y"] = 1 * (data.eta + 2 * data.x + rng.logistic(size=len(data)) > 0)
    data = data.assign(w=data.w**0.5, job=rng.integers(60, size=len(data)))
    assert binary(data, ONE_WAY + " + fe(job)").se["x"] > 0.97 * binary(data).se["x"]


def test_errors_allow_for_each_units_say_in_the_slope():
    data = survey("independent", 80, 2).assign(w=lambda own: np.exp(own.x / 2))
    fit = binary(data, vcov="model")
    mixed = data[data.groupby("id").y.transform("sum") == 1].sort_values(["y", "id"])
    lost, won = mixed.x.to_numpy().reshape(2, -1)
    weights, chances = np.exp((won + lost) / 4), expit(fit.coef["x"] * (won - lost))
    information = weights * chances * (1 - chances) * (won - lost) ** 2
    moves = weights * (1 - chances) * (won - lost) / (information.sum() - information)
    assert_allclose(fit.se["x"], np.linalg.norm(moves), rtol=1e-6)


@pytest.mark.parametrize("formula", [ONE_WAY, TWO_WAY])
@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
def test_columns_without_a_finite_slope_leave_the_others(formula):
    data = survey("by both", 2000, 4)
    data = data.assign(group=data.id % 3 / 7, rare=data.y * (data.index % 400 == 0))
    fit, plain = binary(data, formula + " + group + rare"), binary(data, formula)
    assert np.isnan(fit.coef["group"])
    assert fit.coef["rare"] == np.inf
    assert_allclose(fit.tidy().loc["x", ["estimate", "se"]], [plain.coef["x"], plain.se["x"]], 0.03)


def test_rows_of_next_to_no_weight_count_about_as_those_of_none():
    data = survey("by y", 2000, 6)
    slight = np.random.default_rng(1).random(len(data)) < 0.05
    fit, without = binary(data.assign(w=np.where(slight, 1e-9, data.w))), binary(data[~slight])
    assert abs(fit.coef["x"] - without.coef["x"]) < 2 * fit.se["x"] < 3 * without.se["x"]


def test_a_tie_without_a_trend_is_found():
    data, rng = two_kinds(2, 0.0, 300_000), np.random.default_rng(1)
    data["y"] = 1 * (data.x + rng.logistic(size=len(data)) > 0)
    chance = 0.55 + 0.4 * (2 * data.y - 1) * np.sin(3.5 * data.x)
    fit = binary(data.assign(w=data.w / chance)[rng.random(len(data)) < chance])
    assert abs(fit.coef["x"] - 1) < 2.6 * fit.se["x"]


def test_a_weak_tie_is_measured_alike_in_any_units_and_partitions():
    dd = pytest.importorskip("dask.dataframe")
    data = two_kinds(2, 0.3, 4000)
    data["w"] *= np.exp(0.05 * data.x * data.y)
    fit = binary(data)
    assert_allclose(binary(data.assign(x=1e3 * data.x + 2e9)).coef * 1e3, fit.coef, rtol=1e-6)
    assert_allclose(binary(data.assign(x=1e155 * data.x)).coef * 1e155, fit.coef, rtol=1e-6)
    assert_allclose(binary(dd.from_pandas(data, npartitions=4)).coef, fit.coef, rtol=1e-6)


@pytest.mark.parametrize("formula", [ONE_WAY, TWO_WAY])
@pytest.mark.parametrize("options", [SAMPLED, {"vcov": "HC1"}, {}])
def test_complete_separation_is_reported_as_it_is_without_weights(formula, options):
    data = survey("independent", 30, 6).assign(y=lambda own: 1 * (own.x > 0))
    with pytest.warns(pg.SeparationWarning):
        fit = pg.fit(formula, data, "binomial", **options)
    assert fit.coef["x"] == np.inf
    assert np.isnan(fit.se["x"])


def test_the_slope_solves_the_weighted_pairs_equation():
    """These weights have no tie, so a unit's own is their geometric mean."""
    data = survey("independent", 60, 4)
    data["w"] = (1.0 + data.id % 4) * np.exp(data.x / 2)
    pairs = [
        (won.w * lost.w / gmean(rows.w), won.x - lost.x)
        for _, rows in data.groupby("id")
        for won, lost in product(rows.itertuples(), repeat=2)
        if won.y > lost.y
    ]
    weights, gaps = np.transpose(pairs)
    slope = brentq(lambda b: weights * gaps @ expit(-b * gaps), -5, 5)
    assert_allclose(binary(data).coef["x"], slope, rtol=1e-7)


@pytest.mark.parametrize("formula", [ONE_WAY, TWO_WAY])
def test_the_order_the_weights_scale_and_weightless_rows_do_not_matter(formula):
    data = survey("by y", 200, 10)
    other = pd.concat([data.assign(w=1e6 * data.w), data[::3].assign(w=0.0, y=1)])
    other = other.sample(frac=1, random_state=0)
    assert_allclose(binary(other, formula).tidy(), binary(data, formula).tidy(), rtol=1e-5)


def test_margins_pass_over_rows_of_no_trials():
    data = survey("independent", 100, 8).assign(n=lambda own: 1 * (own.index % 9 > 0))
    data["y"] *= data.n
    fits = (binary(own, "cbind(y, n - y) ~ x + fe(id)") for own in (data, data[data.n > 0]))
    assert_allclose(*(fit.margins().estimate for fit in fits), rtol=0.02)


def test_trials_are_the_rows_written_out():
    data = survey("independent", 100, 3)
    again = data.assign(y=1 * (np.random.default_rng(1).random(len(data)) < expit(data.eta)))
    grouped = binary(data.assign(y=data.y + again.y), "cbind(y, 2 - y) ~ x + fe(id)")
    written = binary(pd.concat([data, again]))
    assert_allclose(grouped.coef, written.coef, rtol=1e-7)
    assert_allclose(grouped.se, written.se, rtol=0.01)


@pytest.mark.parametrize("formula", [ONE_WAY, TWO_WAY])
def test_batches_scans_and_saved_fits_agree(formula, tmp_path):
    data = survey("by both", 200, 8).assign(site=lambda own: own.id % 2)
    fit = binary(own := data[data.site == 0], formula)
    fits = pg.fit_many(formula, data, "binomial", by="site", **SAMPLED)
    assert_allclose(fits.tidy().loc[0], fit.tidy(), rtol=1e-6)
    found = pg.scan(formula.replace("x + ", ""), own, "binomial", ["x"], test="wald", **SAMPLED)
    assert_allclose(found.loc["x", ["estimate", "se"]], [fit.coef["x"], fit.se["x"]], rtol=1e-6)
    fit.save(tmp_path / "fit")
    loaded = pg.load(tmp_path / "fit")
    assert loaded.method == fit.method
    assert_allclose(loaded.tidy(), fit.tidy())
    assert_allclose(loaded.predict(own), fit.predict())


def test_margins_are_those_of_the_population():
    data = survey("by both", 2000, 30)
    estimate, se = binary(data).margins().loc["x", ["estimate", "se"]]
    truth = np.average(expit(data.eta) * expit(-data.eta), weights=data.w)
    with pytest.warns(pg.BiasWarning):
        plain = binary(data, bias_correction=False).margins().loc["x", "estimate"]
    assert abs(estimate - truth) < min(2 * se, abs(plain - truth) / 3)


def test_a_long_probit_is_centred_on_the_truth():
    fit = binary(survey("by both", 1000, 60, "probit"), link="probit")
    assert abs(fit.coef["x"] - 1) < 2.6 * fit.se["x"]


@pytest.mark.parametrize("link", ["probit", "cloglog", "cauchit"])
def test_other_links_refuse_what_the_weights_make_short(link):
    data = survey("independent", 60, 20, "probit")
    assert binary(data.assign(w=1.5), link=link).converged
    with pytest.raises(pg.ModelError, match=r"uneven weights count for less.*a logit"):
        binary(data, link=link)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_negbin_is_centred_on_the_truth_or_refused(kind):
    fit = pg.fit(ONE_WAY, survey(kind, 600, 30, "negbin"), "negbin", **SAMPLED)
    assert abs(fit.coef["x"] - 1) < 2.6 * fit.se["x"]
    assert abs(fit.theta - 2) < 2.6 * fit.theta_se
    short = survey(kind, 3000, 5, "negbin")
    with pytest.raises(pg.ModelError, match="Give each unit one weight"):
        pg.fit(ONE_WAY, short, "negbin", **SAMPLED)
    assert pg.fit(ONE_WAY, short, "negbin", bias_correction=False, **SAMPLED).converged
