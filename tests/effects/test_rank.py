"""The rank of absorbed slopes whose dependence is hidden by rounding."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")


@pytest.fixture(scope="module")
def people():
    rng, rows = np.random.default_rng(0), 240
    data = pd.DataFrame({"id": np.arange(rows) // 6, "year": np.arange(rows) % 6})
    data["x"], data["y"], data["z"] = rng.normal(size=(3, rows))
    data["age"] = (rng.integers(7000, 20000, 40)[data.id] + 365 * data.year) / 365.25
    data["height"] = rng.uniform(1.5, 2, 40)[data.id] * (1 + 2e-16 * data.year)
    data["date"], data["day"] = 1950 + data.age, 20240101 + data.year
    return data.assign(state=data.id % 10, squared=data.age**2, months=12 * data.age)


@pytest.mark.parametrize(
    ("absorbed", "dummies"),
    [
        ("fe(id[age]) + fe(year)", "factor(id) * age + factor(year)"),
        ("fe(id[age, squared]) + fe(year)", "factor(id) * (age + squared) + factor(year)"),
        ("fe(id[age]) + fe(state:year)", "factor(id) * age + factor(state) * factor(year)"),
        ("fe(id) + fe(state[age]) + fe(year)", "factor(id) + factor(state) * age + factor(year)"),
        ("fe(id) + fe(state[date]) + fe(year)", "factor(id) + factor(state) * age + factor(year)"),
        ("fe(id) + fe(state[day])", "factor(id) + factor(state) * year"),
        ("fe(id[age, months]) + fe(year)", "factor(id) * age + factor(year)"),
        ("fe(id[age, months])", "factor(id) * age"),
        ("fe(id[height]) + fe(year)", "factor(id) + factor(year)"),
        ("fe(id) + fe(state[height])", "factor(id)"),
        ("fe(id[z]) + fe(year)", "factor(id) * z + factor(year)"),
    ],
)
def test_fractional_slopes_spend_what_their_dummies_do(people, absorbed, dummies):
    ours, theirs = (
        pg.fit(f"y ~ x + {terms}", people, "gaussian", vcov="model")
        for terms in (absorbed, dummies)
    )
    assert ours.df_resid == theirs.df_resid
    assert_allclose(ours.se["x"], theirs.se["x"])
    assert_allclose(*(own.predict(people, interval=0.9) for own in (ours, theirs)), atol=1e-6)


def test_an_age_that_a_person_cannot_have_in_that_year_is_not_predicted(people):
    fit = pg.fit("y ~ x + fe(id[age]) + fe(year)", people, "gaussian")
    new = people[:2].assign(age=people.age[:2] + [0, 1])
    assert fit.predict(new).isna().tolist() == [False, True]


def test_a_hidden_dependence_is_found_among_hundreds_of_plain_ones():
    """Each state's intercept is its people's, and the years' trend is that of the ages."""
    rng, states, people, years = np.random.default_rng(0), 300, 600, 4
    person, year = np.divmod(np.arange(people * years), years)
    data = pd.DataFrame({"id": person, "year": year, "state": person % states})
    data["age"] = (rng.integers(7000, 20000, people)[person] + 365 * year) / 365.25
    data["x"], data["y"] = rng.normal(size=(2, len(data)))
    fit = pg.fit("y ~ x + fe(id) + fe(state[age]) + fe(year)", data, "gaussian")
    assert fit.df_resid == len(data) - 1 - people - states - (years - 2)
