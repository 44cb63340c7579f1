"""An intercept that only repeats others brings no bias, so none is taken off for it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

pytestmark = pytest.mark.usefixtures("quiet")
ESTIMATORS = [{}, {"weights": "w"}, {"link": "probit"}, {"bias_correction": True}]


def register(workers, movers, link="logit", size=2):
    """Firms of that size, and a slope of 1."""
    rng, rows = np.random.default_rng(0), 8 * workers
    worker, year = np.divmod(np.arange(rows), 8)
    moved = (rng.random(workers) < movers)[worker] & (year >= 4)
    firm = np.where(moved, rng.integers(workers // size, size=workers)[worker], worker // size)
    effects = rng.normal(0, 0.5, workers)[worker] + rng.normal(0, 0.4, workers // size)[firm]
    x, w = rng.normal(effects / 2), rng.lognormal(0, 0.3, rows)
    y = 1 * (x + effects + (rng.logistic if link == "logit" else rng.normal)(size=rows) > 0)
    return pd.DataFrame({"id": worker, "firm": firm, "x": x, "w": w, "y": y})


@pytest.mark.parametrize("options", ESTIMATORS)
def test_a_factor_that_holds_whole_units_changes_nothing(options):
    data = register(600, 0.0)
    alone, both = (
        pg.fit("y ~ x + fe(id)" + more, data, "binomial", **options) for more in ("", " + fe(firm)")
    )
    for one, other in ((alone.tidy(), both.tidy()), (alone.margins(), both.margins())):
        assert_allclose(other[["estimate", "se"]], one[["estimate", "se"]], rtol=1e-5)


@pytest.mark.parametrize(
    ("movers", "options"), [(0.02, own) for own in ESTIMATORS[:3]] + [(0.1, {}), (0.3, {})]
)
def test_slopes_are_centred_where_many_firms_have_no_mover(movers, options):
    data = register(4000, movers, options.get("link", "logit"))
    fit = pg.fit("y ~ x + fe(id) + fe(firm)", data, "binomial", **options)
    assert abs(fit.coef["x"] - 1) < 2.6 * fit.se["x"] < 0.06


def test_weighted_pairs_refuse_many_firms_that_rest_on_a_few_movers():
    """Their own scores would show only a sixth of those firms' bias."""
    model = "y ~ x + fe(id) + fe(firm)"
    assert pg.fit(model, register(1500, 1.0, size=10), "binomial", weights="w").converged
    with pytest.raises(pg.ModelError, match="uneven weights count for less"):
        pg.fit(model, register(1500, 0.3, size=6), "binomial", weights="w")
