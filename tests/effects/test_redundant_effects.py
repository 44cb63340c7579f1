"""An intercept that only repeats others brings no bias, so none is taken off for it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

pytestmark = pytest.mark.usefixtures("quiet")
ESTIMATORS = [{}, {"weights": "w"}, {"link": "probit"}, {"bias_correction": True}]


def register(workers, movers, link="logit"):
    """Firms of two, and a slope of 1."""
    rng, rows = np.random.default_rng(0), 8 * workers
    worker, year = np.divmod(np.arange(rows), 8)
    moved = (rng.random(workers) < movers)[worker] & (year >= 4)
    firm = np.where(moved, rng.integers(workers // 2, size=workers)[worker], worker // 2)
    effects = rng.normal(0, 0.5, workers)[worker] + rng.normal(0, 0.4, workers // 2)[firm]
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
