"""The default priors barely move the estimates, however the model is parameterised."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import panelglm as pg
from panelglm._bayes.choice import choose_priors
from panelglm._bayes.density import PosteriorDensity
from panelglm._bayes.likelihood import SampledLikelihood
from panelglm._bayes.parameters import parameters
from panelglm._options import Options
from panelglm._results.pipeline import make_model, read_design


def trial():
    rng, unit = np.random.default_rng(0), np.repeat(np.arange(150), 8)
    year, treated = rng.integers(2000, 2011, len(unit)) * 1.0, unit % 2 * 1.0
    step = rng.normal(size=len(unit))
    eta = 0.2 * (year - 2005) * treated + 0.5 * step + 0.4 * rng.normal(size=150)[unit]
    latent, counts = eta + rng.logistic(size=len(unit)), rng.poisson(np.exp(1 + eta))
    columns = {
        "id": unit,
        "million": 1e6,
        "year": year,
        "treated": treated,
        "size": step + 1e4 * rng.normal(size=150)[unit],  # it barely varies within a unit
        "arm": np.array(["a", "b"])[unit % 2],
        "y": eta + rng.normal(size=len(unit)),
        "yes": latent > 0,
        "grade": np.digitize(latent, [-1, 1]),
        "count": counts,
        "sparse": counts * (rng.random(len(unit)) < expit(1 + 0.3 * (year - 2005) * treated)),
    }
    return pd.DataFrame(columns)


DATA = trial()


def posterior_mode(formula, family, **options):
    options = Options(**options)
    model = make_model(*read_design(formula, DATA, family, options)[:2], options)
    likelihood = SampledLikelihood(model)
    named = parameters(likelihood.model)
    target = PosteriorDensity(likelihood, named, choose_priors(likelihood.model, named, None))
    values = target.expand(target.whiten().centre[None])[1][0]
    return pd.Series(values, [p.name for p in named]), {p.name: p.default for p in named}


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ year * treated", "gaussian", {}),
        ("y ~ year + I(year^2) + year:treated + treated", "gaussian", {}),
        ("y ~ 0 + arm + arm:year", "gaussian", {}),
        ("I(y + 1e6) ~ 0 + arm + arm:year", "gaussian", {}),
        ("y ~ year * treated + (1 | id)", "gaussian", {}),
        ("yes ~ year * treated", "binomial", {}),
        ("yes ~ size + year + year:treated + strata(id)", "binomial", {}),
        ("count ~ size + strata(id)", "poisson", {}),
        ("count ~ 0 + arm + arm:year", "negbin", {}),
        ("sparse ~ year * treated", "hurdle_poisson", {}),
        ("grade ~ year * treated", "multinomial", {}),
        ("grade ~ size + strata(id)", "multinomial", {}),
        ("grade ~ year + year:treated", "ordinal", {"nominal": "~ treated"}),
    ],
)
def test_the_posterior_mode_is_near_the_maximum_of_the_likelihood(formula, family, options):
    fit, (mode, _) = (
        pg.fit(formula, DATA, family, **options),
        posterior_mode(formula, family, **options),
    )
    assert ((mode[fit.coef.index] - fit.coef).abs() < 0.1 * fit.se).all()


def test_a_slope_is_scaled_by_its_residuals_on_the_other_columns():
    added = pg.fit("I(year * treated) ~ year + treated", DATA).residuals("response").std(ddof=0)
    prior = posterior_mode("yes ~ year * treated", "binomial")[1]["year:treated"]
    assert prior.arguments == pytest.approx((0, 2.5 / added), rel=0.05)  # it has two figures


def test_without_an_intercept_the_priors_have_room_for_the_level():
    for formula, family, level in [
        ("I(y + 1e6)", "gaussian", 1e6),
        ("I(count * 1e9)", "poisson", 21),
    ]:
        assert posterior_mode(f"{formula} ~ 0 + arm", family)[1]["arma"].arguments[2] > level


@pytest.mark.parametrize("family", ["gaussian", "gamma", "inverse_gaussian"])
def test_the_unit_of_precisions_moves_the_dispersion_and_its_prior_together(family):
    formula = "I(count + 1) ~ treated"
    plain, heavy = (posterior_mode(formula, family, weights=w)[0] for w in (None, "million"))
    assert heavy.iloc[-1] / plain.iloc[-1] == pytest.approx(
        1e3 if family == "gaussian" else 1e6, 1e-3
    )


def test_random_slopes_are_scaled_given_each_other():
    formula = "y ~ 1 + (0 + treated + treated:year | id)"
    assert posterior_mode(formula, "gaussian")[1]["sd(treated:year | id)"].arguments[2] > 0.5
