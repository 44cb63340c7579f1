"""A unit whose own slope only just parts its outcomes is separated like any other."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")


@pytest.mark.parametrize("gap", [1e-4, 3e-7, 1e-8, 1e-10, -3e-7])
@pytest.mark.parametrize("more", ["", " + fe(t)"])
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_the_fit_is_that_of_the_other_units(link, more, gap):
    """A negative gap has the successes below the failures."""
    rng, (unit, wave) = np.random.default_rng(0), np.divmod(np.arange(1400), 14)
    x, z = rng.normal(size=(2, 1400))
    y = 1 * (x + z / 2 + rng.logistic(size=1400) > 0)
    x[:14], y[:14] = (
        np.sign(gap) * np.r_[-1, -1 + abs(gap), np.linspace(-0.5, 2, 12)],
        wave[:14] > 0,
    )
    data = pd.DataFrame({"id": unit, "t": wave, "x": x, "z": z, "y": y})
    fit, without = (
        pg.fit("y ~ z + fe(id[x])" + more, own, "binomial", link=link, bias_correction=False)
        for own in (data, data[14:])
    )
    assert fit.converged
    assert_allclose(fit.coef, without.coef, rtol=1e-6)
    assert_allclose(fit.predict(), np.r_[y[:14], without.predict()], atol=1e-5)
    assert_allclose(fit.predict(data), fit.predict(), atol=1e-5)
