"""Binary models under fe() whose columns nearly predict the outcome."""

import numpy as np
import pandas as pd
import pytest

import panelglm as pg

pytestmark = pytest.mark.usefixtures("quiet")


@pytest.mark.parametrize("more", ["", " + fe(t)"])
def test_a_dummy_with_both_outcomes_far_out_is_not_infinite(more):
    """Its two rows say next to nothing, but each bounds it on one side."""
    rng, (unit, wave) = np.random.default_rng(0), np.divmod(np.arange(400), 10)
    x = np.append([12.0, -12.0], rng.normal(size=398))
    y = 1 * (2 * x + rng.logistic(size=400) > 0)
    data = pd.DataFrame({"id": unit, "t": wave, "x": x, "u": 1 * (np.abs(x) == 12), "y": y})
    fit, without = (
        pg.fit(f"y ~ {own} + fe(id){more}", data, "binomial", bias_correction=False)
        for own in ("x + u", "x")
    )
    assert np.isfinite(fit.coef["u"])
    assert fit.df_resid == without.df_resid - 1
    assert fit.coef["x"] == pytest.approx(without.coef["x"], rel=1e-4)
