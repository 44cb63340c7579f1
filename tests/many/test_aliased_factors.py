"""A formula's own aliasing is not a missing baseline."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")

rng, row = np.random.default_rng(0), np.arange(720)
DATA = pd.DataFrame(
    {
        "y": rng.poisson(3, len(row)),
        "x": rng.normal(size=len(row)),
        "day": rng.uniform(1, 9, len(row)),
        "b": pd.Categorical(row % 6),
        "region": pd.Categorical(row % 6 // 3),
        "site": row // 240,
    }
)
TERMS = ["region / C(b, sum)", "region + C(b, poly)", "region + b / day", "region:b"]


@pytest.mark.parametrize("terms", TERMS)
def test_fits_that_have_every_cell_equal_single_fits(terms):
    formula, data = f"y ~ x + {terms}", DATA[(DATA.site != 2) | (DATA.b != 0)]
    fits = pg.fit_many(formula, data, "poisson", by="site")
    for site in 0, 1:
        expected = pg.fit(formula, data[data.site == site], "poisson").coef
        assert_allclose(fits.coef.loc[site], expected, atol=1e-6)
        assert_allclose(fits[site].coef, expected, atol=1e-6)
    lacking = fits.coef.loc[2]
    assert np.isnan(lacking["(Intercept)"]) and np.isfinite(lacking["x"])


@pytest.mark.parametrize("terms", TERMS)
def test_responses_equal_single_fits(terms):
    data = DATA.assign(gaps=DATA.y.where(row % 7 > 0))
    fits = pg.fit_many(f"~ x + {terms}", data, "poisson", responses=["y", "gaps"])
    for name in "y", "gaps":
        expected = pg.fit(f"{name} ~ x + {terms}", data, "poisson").coef
        assert_allclose(fits.coef.loc[name], expected, atol=1e-6)
