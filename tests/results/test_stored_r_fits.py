"""Fits to the bundled data against R's. Each stored result has its call and package version."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

STORED = json.loads(Path(__file__).with_name("stored_r_fits.json").read_text())


@pytest.mark.parametrize("r", STORED, ids=lambda r: f"{r['family']}: {r['formula']}")
def test_fit_matches_r(r):
    options = ({} if "cluster" in r["options"] else {"vcov": "model"}) | r["options"]
    fit = pg.fit(r["formula"], pg.dataset(r["data"]), r["family"], **{"reml": False} | options)
    # Outside glm, R stops sooner than we do and differences its Hessians.
    tolerance = 1e-6 if "deviance" in r else 1e-3
    assert fit.converged
    assert_allclose((fit.coef - r["coef"]) / fit.se, 0, atol=tolerance)
    assert_allclose(fit.se, r["se"], rtol=tolerance)
    assert_allclose(fit.loglik, r["loglik"] or np.nan, atol=1e-5)
    if "deviance" in r:
        found = [fit.deviance, (fit.residuals("pearson") ** 2).sum(), fit.predict().iloc[0]]
        assert_allclose(found, [r["deviance"], r["pearson"], r["first_mean"]], rtol=tolerance)
