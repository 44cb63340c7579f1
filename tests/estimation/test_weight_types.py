"""What each type of weights means, which is the default, and that every interface agrees."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats

import panelglm as pg
from panelglm._cli import main
from panelglm.sklearn import Regressor


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(5)
    unit, time = np.divmod(np.arange(180), 6)
    x, trials = rng.normal(size=180), rng.integers(1, 5, 180)
    eta = 0.4 * x + 0.6 * rng.normal(size=30)[unit]
    columns = {"id": unit, "t": time, "top": unit // 3, "half": unit // 15, "x": x, "k": trials}
    return pd.DataFrame(columns).assign(
        w=rng.uniform(50, 900, 180),
        copies=rng.integers(1, 4, 30)[unit],
        y=eta + rng.normal(size=180),
        g=rng.gamma(3 * trials, np.exp(eta) / (3 * trials)),
        n=rng.poisson(np.exp(1 + eta)),
        b=1 * (eta + rng.logistic(size=180) > 0),
        share=rng.binomial(trials, 1 / (1 + np.exp(-eta))) / trials,
    )


@pytest.mark.parametrize(
    ("response", "family", "options", "wanted"),
    [
        ("y", "gaussian", {"weights": "k"}, "precision"),
        ("g", "gamma", {"weights": "w", "link": "log", "vcov": "HC1"}, "precision"),
        ("n", "quasipoisson", {"weights": "w"}, "precision"),
        ("share", "binomial", {"weights": "k", "cluster": "id"}, "precision"),
        ("b", "binomial", {"weights": "k"}, "frequency"),
        ("cbind(n, k)", "binomial", {"weights": "k"}, "frequency"),
        ("n", "negbin", {"weights": "w", "vcov": "model"}, "frequency"),
        ("n", "poisson", {"weights": "w"}, "sampling"),
        ("n", "poisson", {"weights": "k", "cluster": "id"}, "sampling"),
        ("b", "ordinal", {"weights": "k", "vcov": "HC0"}, "sampling"),
        ("n", "poisson", {}, None),
    ],
)
def test_defaults(data, response, family, options, wanted, tmp_path):
    fit = pg.fit(f"{response} ~ x", data, family, **options)
    assert fit.weight_type == wanted
    assert wanted is None or f"{options['weights']} ({wanted})" in fit.summary()
    fit.save(tmp_path / "fit")
    loaded = pg.load(tmp_path / "fit")
    assert (loaded.weight_type, loaded.summary()) == (wanted, fit.summary())


def test_sampling_weights_get_the_survey_sandwich(data):
    fit = pg.fit("n ~ x", data, "poisson", weights="w")
    x, mean, w = np.c_[np.ones(180), data.x], fit.predict().to_numpy(), data.w.to_numpy()
    influence = np.linalg.solve(x.T * (w * mean) @ x, x.T * (w * (data.n.to_numpy() - mean)))
    np.testing.assert_allclose(fit.vcov, influence @ influence.T * 180 / 179, rtol=1e-6)
    assert "robust (sampling weights)" in fit.summary() and fit.drop1().attrs["test"] == "wald"
    plain = fit.update(vcov="model")
    np.testing.assert_allclose(plain.vcov, np.linalg.inv(x.T * (w * mean) @ x), rtol=1e-6)


def test_frequencies_of_any_size(data, tmp_path):
    fit, huge = (
        pg.fit("n ~ x", data.assign(k=data.k * s), "poisson", weights="k") for s in (1, 1e18)
    )
    huge.save(tmp_path / "fit")
    np.testing.assert_allclose(pg.load(tmp_path / "fit").se, fit.se / 1e9, rtol=1e-6)
    assert pg.load(tmp_path / "fit").summary() == huge.summary()
    with pytest.warns(pg.PanelGLMWarning, match="add up to only 1 "):
        pg.fit("y ~ x", data.assign(k=1 / 180), weights="k", weight_type="frequency")


def test_a_default_sandwich_forbids_no_likelihood_method(data):
    fit = pg.fit("n ~ x + t", data, "poisson", weights="w")
    for call in (
        lambda: fit.confint(method="profile"),
        lambda: fit.drop1(test="lr"),
        lambda: fit.step().coef,
        lambda: pg.anova(fit.update(". ~ . - t"), fit).p_value[1:],
    ):
        with pytest.warns(pg.PanelGLMWarning, match="ignores.*sampling weights"):
            assert np.isfinite(call()).all(axis=None)


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ x + (1 | id)", "gaussian", {"reml": False}),
        ("y ~ x + (1 + x | id)", "gaussian", {"reml": False}),
        ("b ~ x + (1 | id)", "binomial", {}),
        ("n ~ x + (1 + x | id)", "poisson", {"quadrature": 1}),
        ("g ~ x + (1 | id)", "gamma", {"link": "log"}),
        ("n ~ x + (1 | id) | 1", "hurdle_negbin", {}),
        ("n ~ x + (1 | id) + (1 | id:factor(t > 2))", "poisson", {"quadrature": 1}),
        ("y ~ x + (1 | id) + (1 | id:factor(t > 2))", "gaussian", {"reml": False}),
    ],
)
def test_a_group_counts_by_its_mean_weight(data, formula, family, options):
    fit = pg.fit(formula, data, family, weights="copies", weight_type="sampling", **options)
    rows = data.loc[data.index.repeat(data.copies)]
    rows = rows.assign(id=rows.id + 100 * rows.groupby(level=0).cumcount(), original=rows.id)
    other = pg.fit(formula, rows, family, cluster="original", **options)
    np.testing.assert_allclose(fit.tidy(), other.tidy(), rtol=2e-3, atol=1e-5)
    np.testing.assert_allclose(fit.variances().estimate, other.variances().estimate, atol=1e-3)
    assert fit.loglik == pytest.approx(other.loglik / data.copies.mean(), rel=1e-5)


def integrated(fit, data, log_density, group_weights):
    """The log-likelihood of a random intercept, by brute force."""
    u = np.linspace(-6, 6, 401)[:, None] * np.sqrt(fit.re_cov["id"].iloc[0, 0])
    eta = fit.coef.iloc[0] + fit.coef["x"] * data.x.to_numpy() + u
    logs = log_density(eta).reshape(401, 30, 6).sum(axis=2) + stats.norm.logpdf(u, 0, u[-1] / 6)
    return group_weights @ np.log(integrate.trapezoid(np.exp(logs), u, axis=0))


def test_rows_count_by_their_share_of_the_groups_weight(data):
    fit = pg.fit("n ~ x + (1 | id)", data, "poisson", weights="w")
    means = data.groupby("id").w.mean().to_numpy()
    shares = data.w.to_numpy() / means[data.id]
    wanted = integrated(
        fit,
        data,
        lambda eta: shares * stats.poisson.logpmf(data.n, np.exp(eta)),
        means / means.mean(),
    )
    assert fit.loglik == pytest.approx(wanted, abs=1e-3)


DENSITIES = {
    "gaussian": lambda y, mean, spread: stats.norm.logpdf(y, mean, np.sqrt(spread)),
    "gamma": lambda y, mean, spread: stats.gamma.logpdf(y, 1 / spread, scale=mean * spread),
    "inverse_gaussian": lambda y, mean, spread: stats.invgauss.logpdf(
        y, mean * spread, scale=1 / spread
    ),
}


@pytest.mark.parametrize("family", DENSITIES)
def test_precisions_divide_the_variance(data, family):
    y, k, density = data.g.to_numpy(), data.k.to_numpy(), DENSITIES[family]
    pooled = pg.fit("g ~ x", data, family, link="log", weights="k")
    wanted = density(y, pooled.predict().to_numpy(), pooled.deviance / 180 / k).sum()
    assert pooled.loglik == pytest.approx(wanted)
    mixed = pooled.update(". ~ . + (1 | id)")

    def loglik(spread):
        return integrated(mixed, data, lambda eta: density(y, np.exp(eta), spread / k), np.ones(30))

    assert mixed.loglik == pytest.approx(loglik(mixed.dispersion), abs=2e-3)
    best = optimize.minimize_scalar(lambda s: -loglik(s), bounds=mixed.dispersion * np.r_[0.8, 1.2])
    assert mixed.dispersion == pytest.approx(best.x, rel=2e-3)
    # They say nothing of how common a row is.
    slopes = pooled.coef["x"] * pooled.predict()
    assert pooled.margins().estimate["x"] == pytest.approx(slopes.mean(), rel=1e-5)


def test_a_poisson_precision_is_an_exposure(data):
    rates = pg.fit("I(n / k) ~ x", data, "poisson", weights="k", weight_type="precision")
    counts = pg.fit("n ~ x + offset(log(k))", data, "poisson")
    pd.testing.assert_frame_equal(rates.tidy(), counts.tidy(), rtol=1e-6)
    assert rates.bic == pytest.approx(counts.bic)
    np.testing.assert_allclose(rates.simulate(seed=1).sim_1 * data.k, counts.simulate(seed=1).sim_1)


def test_a_row_of_weight_zero_gives_no_level_lag_or_scale(data):
    odd = data.assign(f=np.where(data.t % 2, "b", "c"), k=data.k * (data.index % 17 > 0))
    odd.loc[odd.k == 0, ["f", "x"]] = "a", 1e9
    formula, options = "n ~ f + scale(x) + lag(x)", {"panel": ("id", "t"), "weights": "k"}
    fit, kept = (pg.fit(formula, own, "poisson", **options) for own in (odd, odd[odd.k > 0]))
    pd.testing.assert_frame_equal(fit.tidy(), kept.tidy())
    pd.testing.assert_frame_equal(fit.margins(), kept.margins())
    pd.testing.assert_series_equal(fit.predict(), kept.predict())


@pytest.mark.parametrize(
    ("formula", "family", "options", "message"),
    [
        ("n ~ x", "poisson", {"weight_type": "frequency"}, "weights="),
        ("n ~ x", "poisson", {"weights": "k", "weight_type": "survey"}, "must be one of"),
        ("n ~ x", "negbin", {"weights": "k", "weight_type": "precision"}, "no variance"),
        ("n ~ x + strata(id)", "poisson", {"weights": "id", "weight_type": "precision"}, "strata"),
        ("n ~ x + (1 | id) + (1 | t)", "poisson", {"weights": "w"}, "crossed.*frequency"),
    ],
)
def test_refusals(data, formula, family, options, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.fit(formula, data, family, **options)


@pytest.mark.parametrize("weight_type", [None, "frequency", "sampling"])
@pytest.mark.parametrize(
    ("formula", "family", "weights"),
    [
        ("n ~ x", "poisson", "w"),
        ("g ~ x", "gamma", "k"),
        ("y ~ x + fe(id)", "gaussian", "k"),
        ("b ~ x + strata(id)", "binomial", "copies"),
        ("y ~ x + (1 | id)", "gaussian", "k"),
        ("n ~ x + (1 | id)", "poisson", "w"),
    ],
)
def test_batches_and_dask_agree(data, formula, family, weights, weight_type):
    data = data.assign(**{weights: data[weights] * (data.id % 7 > 0)})
    options = {"weights": weights, "weight_type": weight_type}
    options |= {"link": "log"} if family == "gamma" else {}
    fit = pg.fit(formula, data, family, **options)
    shared = pg.fit(formula, dd.from_pandas(data, npartitions=3), family, **options)
    pd.testing.assert_frame_equal(shared.tidy(), fit.tidy(), rtol=1e-3)
    assert (shared.bic, shared.sample[1:]) == (pytest.approx(fit.bic), fit.sample[1:])
    fits = pg.fit_many(formula, data, family, by="half", **options)
    for half, rows in data.groupby("half"):
        alone = pg.fit(formula, rows, family, **options)
        pd.testing.assert_frame_equal(fits.tidy().loc[half], alone.tidy(), rtol=2e-3)
        assert fits.loglik[half] == pytest.approx(alone.loglik)


@pytest.mark.parametrize("vcov", ["HC0", "HC1", "HC3"])
def test_dask_has_the_sandwiches(data, vcov):
    options = {"weights": "k", "weight_type": "frequency", "vcov": vcov}
    frames = dd.from_pandas(data, npartitions=3), data
    pd.testing.assert_frame_equal(
        *(pg.fit("n ~ x + t", d, "poisson", **options).tidy() for d in frames)
    )


def test_each_fit_of_a_batch_has_its_own_default(data):
    x, y = np.c_[np.ones(180), data.x], data.n.to_numpy()
    weights = np.array([data.k, data.w, data.k - 1, data.k / 2])
    fits = pg.fit_arrays(x, np.tile(y, (4, 1)), "poisson", weights=weights)
    for k, wanted in enumerate(["frequency", "sampling"] * 2):
        alone = pg.fit_arrays(x, y, "poisson", weights=weights[k])
        assert fits[k].weight_type == alone.weight_type == wanted
        np.testing.assert_allclose(fits.se.loc[k], alone.se, rtol=1e-5)


def test_other_interfaces(data, tmp_path, capsys):
    options = {"weight_type": "sampling"}
    fit = pg.fit("y ~ x", data, weights="k", **options)
    arrays = pg.fit_arrays(np.c_[np.ones(180), data.x], data.y, weights=data.k, **options)
    learner = Regressor("y ~ x", options=options).fit(data[["x"]], data.y, sample_weight=data.k)
    data.to_csv(tmp_path / "data.csv")
    flags = ["--weights", "k", "--weight-type", "sampling", "--format", "json"]
    main(["fit", str(tmp_path / "data.csv"), "y ~ x", *flags])
    printed = json.loads(capsys.readouterr().out)
    for se in (arrays.se, learner.fit_.se, list(printed["se"].values())):
        np.testing.assert_allclose(se, fit.se)


@pytest.mark.parametrize(
    ("formula", "family"), [("y ~ x", "gaussian"), ("n ~ x + (1 | id)", "poisson")]
)
def test_sampling_reads_the_weights_as_the_fit_does(data, formula, family):
    def drawn(rows, **options):
        table = pg.sample(formula, rows, family, seed=1, chains=2, draws=1500, **options).summary()
        return table[["mean", "sd"]]

    counted = drawn(data, weights="k", weight_type="frequency")
    written_out = drawn(data.loc[data.index.repeat(data.k)])
    assert (counted - written_out).div(counted.sd, axis=0).abs().max(axis=None) < 0.25
    with pytest.warns(pg.PanelGLMWarning, match="does not allow for the design"):
        small, large = (
            drawn(data.assign(w=data.w * scale), weights="w", weight_type="sampling")
            for scale in (2.0**-20, 1.0)
        )
    pd.testing.assert_frame_equal(small, large)


@pytest.mark.parametrize("effects", ["", "+ fe(id)", "+ strata(id)", "+ (1 | id)"])
def test_the_summary_states_overdispersion(data, effects):
    wide = data.assign(n=data.n * np.random.default_rng(0).integers(0, 8, 180))
    fit = pg.fit(f"n ~ x {effects}", wide, "poisson", vcov="model")
    assert "Pearson dispersion" in fit.summary() and "plainly above 1" in fit.summary()
    if "|" not in effects:
        quasi = pg.fit(f"n ~ x {effects.replace('strata', 'fe')}", wide, "quasipoisson")
        assert f"Pearson dispersion: {quasi.dispersion:.4g}" in fit.summary()
    assert not effects or "plainly" not in fit.update(data=data).summary()


def test_single_trials_have_no_pearson_dispersion(data):
    assert "Pearson" not in pg.fit("b ~ x", data, "binomial", weights="k").summary()
    assert "Pearson dispersion" in pg.fit("share ~ x", data, "binomial", weights="k").summary()
