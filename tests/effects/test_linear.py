"""Linear mixed models: REML, Satterthwaite's degrees of freedom, and singular optima."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import panelglm as pg

# Written by bench/validation/linear_mixed.py --store.
DESIGNS = json.loads(Path(__file__).with_name("lmer_designs.json").read_text())


@pytest.mark.parametrize("case", DESIGNS, ids=lambda case: f"{case['seed']}: {case['formula']}")
def test_seeded_designs_are_no_worse_than_lmer(case):
    fit, r = pg.fit(case["formula"], case["data"], weights="w", reml=case["reml"]), case["lmer"]
    assert fit.converged
    assert fit.loglik > r["loglik"] - 1e-6
    if fit.loglik < r["loglik"] + 1e-7:  # else lmer stopped short, and its Hessian is elsewhere
        assert_allclose((fit.coef - r["coef"]) / fit.se, 0, atol=1e-3)
        assert_allclose(fit.se, r["se"], rtol=1e-3)
        assert_allclose(fit.tidy().df, r["df"], rtol=5e-3)
        joint = fit._fitted.reference.joint(np.eye(3)[1:])
        assert joint == pytest.approx(r["joint_df"], rel=5e-3)
