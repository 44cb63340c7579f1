"""Intervals and tests, against refits made by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import panelglm as pg

pytestmark = pytest.mark.filterwarnings("ignore:With an intercept for each level")
CUTOFF = stats.chi2.ppf(0.95, 1)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(2)
    unit = np.repeat(np.arange(50), 6)
    x, z = rng.normal(size=(2, 300))
    f = rng.choice(list("abc"), 300)
    eta = 0.6 * x + 0.8 * (f == "b") + rng.normal(size=50)[unit]
    return pd.DataFrame(
        {
            "id": unit,
            "t": np.tile(np.arange(6), 50),
            "x": x,
            "z": z,
            "f": f,
            "y": eta + rng.normal(size=300),
            "n": rng.negative_binomial(3, 3 / (3 + np.exp(1 + eta / 2))) * (rng.random(300) > 0.2),
            "b": (eta + rng.logistic(size=300) > 0).astype(int),
            "o": np.digitize(eta + rng.logistic(size=300), [-1, 0, 1]),
        }
    )


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("b ~ {} + f", "binomial", {"link": "probit"}),
        ("b ~ {} + strata(id)", "binomial", {}),
        ("n ~ {} + fe(id) + fe(t)", "poisson", {}),
        ("n ~ {} + z", "negbin", {}),
        ("n ~ {} | z", "zinb", {}),
        ("o ~ {} + (1 | id)", "ordinal", {}),
        ("b ~ {} + (1 | id)", "binomial", {"quadrature": 1}),
        ("y ~ {} + (1 | id) + (1 | t)", "gaussian", {"reml": False}),
        ("y ~ {} + (1 + z | id)", "gaussian", {"reml": False}),
    ],
)
def test_profile_limits_cost_the_cutoff(data, formula, family, options):
    fit = pg.fit(formula.format("x"), data, family, vcov="model", **options)
    term = "count_x" if family == "zinb" else "x"
    cutoff = stats.t.isf(0.025, fit.tidy().df[term]) ** 2
    for limit in fit.confint().loc[term]:
        held = fit.update(formula.format("offset(held)"), data=data.assign(held=limit * data.x))
        assert 2 * (fit.loglik - held.loglik) == pytest.approx(cutoff, abs=1e-4)


def test_profile_under_separation_and_aliasing(data):
    hard = data.assign(twice=2 * data.x, s=((data.b == 1) & (data.id < 3)).astype(int))
    with pytest.warns(pg.PanelGLMWarning):
        fit = pg.fit("b ~ x + twice + s", hard, "binomial")
    limits = fit.confint()
    assert limits.loc["twice"].isna().all()
    assert limits.loc["s", "upper"] == np.inf
    held = pg.fit("b ~ x + offset(h)", hard.assign(h=limits.lower["s"] * hard.s), "binomial")
    assert 2 * (fit.loglik - held.loglik) == pytest.approx(CUTOFF, abs=1e-4)
    assert fit.drop1()["df"].tolist() == [0, 0, 1]
    for name in ("twice", "s"):
        with pytest.raises(pg.PanelGLMError, match="no Wald test"):
            fit.wald(name)


def test_tidy_scales(data):
    fit = pg.fit("b ~ x + z", data, "binomial")
    ratios = fit.tidy(exponentiate=True, method="profile")
    np.testing.assert_allclose(ratios[["lower", "upper"]], np.exp(fit.confint()))
    assert ratios.attrs["meaning"] == {"(Intercept)": "odds", "x": "odds ratio", "z": "odds ratio"}
    np.testing.assert_allclose(
        pg.fit("y ~ x + z", data).tidy(standardize=True)[1:],
        pg.fit("scale(y) ~ scale(x) + scale(z)", data).tidy()[1:],
    )
    with pytest.raises(pg.PanelGLMError, match="not ratios"):
        fit.update(link="probit").tidy(exponentiate=True)


def test_wald_reads_any_names(data):
    fit = pg.fit(
        "o ~ I(x == 0 | x > 1) + I(z^2) + `a = b` * f", data.assign(**{"a = b": data.x}), "ordinal"
    )
    for name, z in fit.tidy()["statistic"].items():
        assert fit.wald(f"{name} = 0").statistic == pytest.approx(z**2)
    weights = pd.Series({"1|2": 1, "0|1": -1, "fb": -1.5}).reindex(fit.coef.index, fill_value=0)
    wanted = (weights @ fit.coef - 1) ** 2 / (weights @ fit.vcov @ weights)
    assert fit.wald("1|2 - 0|1 == (3*fb + 2e0) / 2").statistic == pytest.approx(wanted)
    pd.testing.assert_series_equal(fit.wald("fb = fc = 0"), fit.wald(["fb", "fc", "fb = -fc"]))


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("xx = 0", "no coefficient 'xx'"),
        ("x * z = 0", "linear"),
        ("1 / x", "linear"),
        ("x > 0", "linear equation"),
        ("x / 0", "divides by zero"),
        ("x = x", "restricts no"),
        ("x = ", "missing"),
        ("", "missing"),
        ("(x", "not closed"),
        ("2 x", "operator is missing"),
        ("(" * 500 + "x" + ")" * 500, "nest"),
        ("x + " * 10_000, "at most"),
        (["x = 0", "x = 1"], "contradict"),
        ([], "takes a hypothesis"),
        (3, "takes a hypothesis"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_wald_refusals(data, hypothesis, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.fit("y ~ x + z", data).wald(hypothesis)


@pytest.mark.parametrize(
    ("formula", "family", "label", "smaller"),
    [
        ("o ~ x + f", "multinomial", "f", "o ~ x"),
        ("n ~ x | f + z", "hurdle_negbin", "zero_z", "n ~ x | f"),
        ("b ~ z + x * f + (1 | id)", "binomial", "x:f", "b ~ z + x + f + (1 | id)"),
        ("b ~ x + strata(id)", "binomial", "x", "b ~ strata(id)"),
        ("y ~ x + f + fe(id)", "gaussian", "f", "y ~ x + fe(id)"),
    ],
)
def test_term_tests_are_comparisons_of_fits(data, formula, family, label, smaller):
    fit, columns = pg.fit(formula, data, family, vcov="model"), ["df", "statistic", "p_value"]
    wanted = pg.anova(pg.fit(smaller, data, family, vcov="model"), fit).loc[1, columns]
    np.testing.assert_allclose(fit.drop1().loc[label, columns], wanted, rtol=1e-5)
    np.testing.assert_allclose(fit.anova().loc[label, columns], wanted, rtol=1e-5)


def test_parallel_test_frees_each_term(data):
    fit = pg.fit("o ~ x + f", data, "ordinal")
    freed = pg.fit("o ~ x", data, "ordinal", nominal="~ f")
    row = fit.parallel_test().loc["f"]
    assert (row.df, row.statistic) == pytest.approx((4, 2 * (freed.loglik - fit.loglik)))
    equal = [f"0|1.f{level} = 1|2.f{level} = 2|3.f{level}" for level in "bc"]
    assert fit.update(cluster="id").parallel_test().loc["f", "statistic"] == pytest.approx(
        freed.update(cluster="id").wald(equal).statistic
    )


def test_step_keeps_rows_and_margins(data):
    gaps = data.assign(z=data.z.where(data.t > 0))
    chosen = pg.fit("b ~ x * z + (1 | id)", gaps, "binomial").step(k=6)
    assert (chosen.formula, chosen.nobs) == ("b ~ x + (1 | id)", 250)


@pytest.mark.parametrize(
    ("small", "large", "share"),
    [
        (("n ~ x", "poisson"), ("n ~ x", "negbin"), 0.5),
        (("n ~ x | 1", "zip"), ("n ~ x | 1", "zinb"), 0.5),
        (("y ~ x", "gaussian"), ("y ~ x + (1 | id)", "gaussian"), 0.5),
        (("n ~ x", "negbin"), ("n ~ x + z", "negbin"), 1),
    ],
)
def test_boundary_halves_the_p_value(data, small, large, share):
    a, b = (pg.fit(formula, data, family, reml=False) for formula, family in (small, large))
    wanted = share * stats.chi2.sf(2 * (b.loglik - a.loglik), 1)
    for fits in ((a, b), (b, a)):
        assert pg.anova(*fits).p_value[1] == pytest.approx(wanted, rel=1e-8, abs=0)


def test_fits_that_cannot_nest_get_no_test(data):
    table = pg.anova(
        pg.fit("b ~ x", data, "binomial"), pg.fit("b ~ x + f", data, "binomial", link="probit")
    )
    assert table.aic.notna().all()
    assert table.p_value.isna().all()


def test_laplace_is_compared_with_laplace(data):
    exact = pg.fit("b ~ x + (1 | id)", data, "binomial")
    with pytest.warns(pg.PanelGLMWarning, match="refitted by Laplace"):
        table = pg.anova(exact, exact.update(". ~ . + (1 | t)", quadrature=1))
    assert table.loglik[0] == pytest.approx(exact.update(quadrature=1).loglik)


def test_comparisons_that_are_refused(data):
    pooled = pg.fit("b ~ x", data, "binomial")
    for fits, message in [
        ((pooled,), "two or more"),
        ((pooled, "b ~ z"), "takes fits"),
        ((pooled, pooled.update(data=data[1:])), "different rows"),
        ((pooled, pooled.update(data=data.assign(b=1 - data.b))), "same rows, response"),
        ((pooled, pooled.update(". ~ . + strata(id)")), "conditional"),
        ((pooled, pooled.update(". ~ . + fe(id)", bias_correction=False)), "absorb different"),
        ((pooled, pooled.update(family="gaussian")), "one scale"),
    ]:
        with pytest.raises(pg.PanelGLMError, match=message):
            pg.anova(*fits)


def test_hausman(data):
    within, random = (pg.fit(f"b ~ x + {t}", data, "binomial") for t in ("strata(id)", "(1 | id)"))
    wanted = (within.coef["x"] - random.coef["x"]) ** 2 / (
        within.se["x"] ** 2 - random.se["x"] ** 2
    )
    assert pg.hausman(within, random).statistic == pytest.approx(wanted)
    for fits in ((random, within), (within, within)):
        with pytest.raises(pg.PanelGLMError, match="not positive definite"):
            pg.hausman(*fits)


def test_hausman_on_chosen_slopes():
    males = pg.dataset("males")
    within, random = (
        pg.fit(f"union ~ wage + married + factor(year) + {term}", males, "binomial")
        for term in ("strata(nr)", "(1 | nr)")
    )
    names = ["wage", "marriedyes"]
    assert pg.hausman(within, random).attrs["slopes"] == names
    with pytest.raises(pg.PanelGLMError, match="not positive definite.*slopes="):
        pg.hausman(within, random, slopes=within.coef.index)
    gap, spread = (within.coef - random.coef)[names], (within.vcov - random.vcov).loc[names, names]
    test = pg.hausman(within, random, slopes=names)
    assert (test.statistic, test.df) == pytest.approx((gap @ np.linalg.solve(spread, gap), 2))
    assert pg.hausman(within, random, slopes="wage").df == 1
    with pytest.raises(pg.PanelGLMError, match="comes first"):
        pg.hausman(random, within, slopes=names)
    for wrong in ("(Intercept)", [], 3):
        with pytest.raises(pg.PanelGLMError):
            pg.hausman(within, random, slopes=wrong)


def test_variances_of_a_balanced_linear_model(data):
    fit = pg.fit("y ~ 1 + (1 | id)", data, reml=False)
    table, z = fit.variances(), stats.norm.isf(0.025)
    between, within = table.estimate**2
    total = within + 6 * between
    errors = [np.sqrt(2 * (total**2 / 50 + within**2 / 250)) / 6 / between, np.sqrt(2 / 250)]
    np.testing.assert_allclose(np.log(table.upper / table.estimate), z / 2 * np.array(errors), 1e-4)
    assert fit.icc == pytest.approx(between / (between + within))
    y = data.y.to_numpy().reshape(50, 6) - data.y.mean()
    for sd in fit.variances(method="profile").loc["sd(id)", ["lower", "upper"]]:
        best = max(
            stats.multivariate_normal(cov=sd**2 + s * np.eye(6)).logpdf(y).sum()
            for s in within * np.linspace(0.95, 1.05, 41)
        )
        assert 2 * (fit.loglik - best) == pytest.approx(CUTOFF, abs=1e-3)  # the grid's error


def test_variances_on_the_boundary_and_of_slopes(data):
    flat = pg.fit("I(y - between(y, id)) ~ 1 + (1 | id)", data)
    for method in ("wald", "profile"):
        estimate, lower, upper = flat.variances(method=method).loc["sd(id)"]
        assert estimate == lower == flat.icc == 0 < upper < 1
    slopes = pg.fit("I(y + x * sin(id)) ~ x + (1 + x | id)", data)
    table, matrix = slopes.variances(), slopes.re_cov["id"].to_numpy()
    assert table.estimate["cor((Intercept), x | id)"] == pytest.approx(
        matrix[0, 1] / np.sqrt(matrix[0, 0] * matrix[1, 1])
    )
    assert ((table.lower < table.estimate) & (table.estimate < table.upper)).all()


def test_vif_is_the_inverse_correlation(data):
    data = data.assign(v=data.x + data.z / 2 + data.t)
    wanted = np.diag(np.linalg.inv(data[["x", "z", "v"]].corr()))
    np.testing.assert_allclose(pg.fit("y ~ x + z + v", data).vif(), wanted)
    assert pg.fit("y ~ x + f", data).vif()["Df"].tolist() == [1, 2]


def test_classification_counts_ties_and_trials(data):
    fit = pg.fit("b ~ f", data, "binomial")
    chance, found = fit.predict(), fit.classification(0.6)
    wins = stats.mannwhitneyu(chance[data.b == 1], chance[data.b == 0]).statistic
    assert found.auc == pytest.approx(wins / data.b.sum() / (1 - data.b).sum())
    np.testing.assert_array_equal(found.table, pd.crosstab(data.b, chance > 0.6))
    cells = data.groupby("f").b.agg(["sum", "size"]).set_axis(["s", "n"], axis=1).reset_index()
    grouped = pg.fit("cbind(s, n - s) ~ f", cells, "binomial").classification(0.6)
    assert grouped[1:] == pytest.approx(found[1:])
    levels = pg.fit("o ~ x", data, "multinomial", reference=2)
    assert levels.classification().accuracy == (levels.predict(type="class") == data.o).mean()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.variances(), "random term"),
        (lambda fit: fit.icc, "random term"),
        (lambda fit: fit.pseudo_r2(), "discrete"),
        (lambda fit: fit.parallel_test(), "ordinal"),
        (lambda fit: fit.classification(), "binary"),
        (lambda fit: fit.vif(), "two or more"),
        (lambda fit: fit.step(k=-1), "penalty"),
        (lambda fit: fit.confint(95), "between 0 and 1"),
        (lambda fit: fit.confint(method="boot"), "must be one of"),
        (lambda fit: fit.tidy(0.9), "True or False"),
    ],
)
def test_methods_without_meaning_say_so(data, call, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        call(pg.fit("y ~ x", data))


def test_a_fit_without_rows_keeps_what_needs_only_estimates(data):
    fit = pg.fit("b ~ x + f + (1 | id)", data, "binomial", cluster="id")
    state = fit._fitted.without_rows()
    for call in (
        lambda f: f.tidy(exponentiate=True),
        lambda f: f.confint(),
        lambda f: f.wald("x = fb").to_frame(),
        lambda f: f.variances(),
        lambda f: f.predict(data[:3], effects="average", interval=0.9),
    ):
        pd.testing.assert_frame_equal(call(pg.Fit(state)), call(fit))
    with pytest.raises(pg.PanelGLMError, match="needs the rows"):
        pg.Fit(state).margins()


@pytest.mark.filterwarnings("ignore:Separation")
def test_profile_under_narrow_complete_separation():
    x = np.r_[np.linspace(0, 0.4999, 20), np.linspace(0.5001, 1, 20)]
    fit = pg.fit("y ~ x", {"x": x, "y": x > 0.5}, "binomial")
    lower, upper = fit.confint().loc["x"]
    held = pg.fit("y ~ offset(h)", {"h": lower * x, "y": x > 0.5}, "binomial")
    assert (upper, -2 * held.loglik) == (np.inf, pytest.approx(CUTOFF, abs=1e-4))


def test_profile_that_meets_the_edge_of_a_link_says_so():
    rng = np.random.default_rng(4)
    x, z = rng.random(40), rng.normal(size=40)
    rows = {"x": x, "z": z, "y": rng.random(40) < 0.2 + 0.5 * x}
    fit = pg.fit("y ~ x + z", rows, "binomial", link="log")
    with pytest.warns(pg.PanelGLMWarning, match="not found"):
        assert np.isnan(fit.confint().loc["x", "upper"])
