"""The probability of each count or class."""

import numpy as np
import pytest
from panels import CELLS, Cell, panel
from scipy import integrate, stats

import panelglm as pg

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
COUNTS = ("poisson", "negbin", "zip", "zinb", "hurdle_poisson", "hurdle_negbin")
EFFECTS = ("pooled", "strata", "fe", "exact")


@pytest.mark.parametrize(
    "cell",
    [c for c in CELLS if c.family in COUNTS and c.link == "log" and c.effects in EFFECTS],
    ids=str,
)
def test_the_probabilities_add_up_to_one_and_to_the_mean(cell):
    data = panel(cell, [8] * 25, sd=0.5)
    fit, new = cell.fit(data), data[:3].drop(columns="y")
    for effects in ("estimated", "average")[: 1 + cell.random]:
        chances = fit.predict(new, "probability", effects, values=range(250))
        np.testing.assert_allclose(chances.sum(axis=1), 1, atol=1e-6)
        np.testing.assert_allclose(
            chances @ np.arange(250), fit.predict(new, effects=effects), 1e-4
        )


def test_large_counts_are_integrated_accurately():
    cell = Cell("poisson", "log", "exact")
    fit = cell.fit(panel(cell, [8] * 25, sd=1.5))
    eta, sd = fit.coef.iloc[0] + 3 * fit.coef["x"], fit.variances().estimate.iloc[0]
    found = fit.predict({"x": [3.0, np.nan], "z": 0}, "probability", values=[0, 400])
    assert found.loc[1].isna().all()

    def exact(count):
        def density(log_mean):
            return stats.poisson.pmf(count, np.exp(log_mean)) * stats.norm.pdf(log_mean, eta, sd)

        return integrate.quad(density, -15, 15, points=[0, 6], epsabs=0)[0]

    assert found.loc[0].tolist() == pytest.approx([exact(0), exact(400)], rel=1e-7)


def test_the_values_default_to_those_of_the_data():
    epil, males = pg.dataset("epil"), pg.dataset("males")
    fit = pg.fit("y ~ lbase", epil, "poisson")
    wanted = stats.poisson.pmf(np.arange(epil.y.max() + 1), fit.predict().to_numpy()[:, None])
    np.testing.assert_allclose(fit.predict(type="probability"), wanted, atol=1e-14)
    fit = pg.fit("union ~ wage", males, "binomial")
    np.testing.assert_allclose(fit.predict(type="probability")["no"], 1 - fit.predict())
    fit = pg.fit("ethn ~ wage", males, "multinomial")
    found = fit.predict(type="probability", values="hisp")
    np.testing.assert_allclose(found, fit.predict()[["hisp"]])


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("quasipoisson", {}, "needs a distribution"),
        ("poisson", {"values": [1.5]}, "whole numbers"),
        ("poisson", {"values": [-1]}, "whole numbers"),
        ("poisson", {"values": range(10**12)}, "1 to 10,000"),
        ("poisson", {"values": [1], "type": "link"}, "values= is for"),
        ("poisson", {"interval": 0.95}, "interval="),
        ("poisson", {"threshold": 0.3}, "threshold="),
    ],
)
def test_refusals(family, arguments, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.fit("y ~ lbase", pg.dataset("epil"), family).predict(
            **{"type": "probability"} | arguments
        )
