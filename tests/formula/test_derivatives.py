"""Derivatives of expressions, against differences of their values."""

import numpy as np
import pytest

from panelglm._formula import build_design
from panelglm._formula.derivatives import Moving, derivative, smooth_columns
from panelglm._formula.frame import Frame
from panelglm._formula.signatures import ELEMENTWISE
from panelglm._formula.table import open_table

X, Z = np.random.default_rng(0).uniform(0.2, 1.4, (2, 50))
DATA = {"x": X, "z": Z, "y": Z}
TERMS = [
    *(f"{function}(x * z)" for function in ELEMENTWISE),
    *("log(x)", "log(x, 3)", "log(z, x + 1)", "scale(x)", "as.numeric(x)", "round(x, 1)"),
    *("poly(x, 1)", "poly(log(x), 4)", "poly(x, 3, raw = TRUE)", "I(poly(x, 2))"),
    *("ns(x, 1)", "ns(log(x), 4)", "bs(x, 5, degree = 2)", "i(round(z), x^2, ref = 0)"),
    *("pmin(x, z, 1)", "pmax(x^2, 0.5)", "ifelse(x > 1, x^3, -x)", "I((x - 1) * (x > 1))"),
    *("I(x^z / z^x - x)", "I(x %% 0.3 + z %% x + x %/% 0.5)", "I(-(x - mean(x))^2)"),
]


@pytest.mark.parametrize("term", TERMS)
def test_derivatives_are_limits_of_differences(term):
    recipe = build_design(f"y ~ {term}", DATA)[1]
    below, above = (recipe.apply(DATA | {"x": X + h}).main.columns for h in (-1e-6, 1e-6))
    frame = Frame(recipe.plan, open_table(DATA), recipe.constants, False)
    found = derivative(frame, recipe.plan.predictors[0], Moving("x", [1.0], ())) or [0.0]
    for rate, low, high in zip(found, below, above, strict=True):
        np.testing.assert_allclose(rate + 0 * X, (high - low) / 2e-6, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("term", "columns"),
    [("ifelse(x > 1, z, 0)", {"z"}), ("I(1 * (x >= 1))", set()), ("I(x - floor(z))", {"x"})],
)
def test_columns_that_only_reach_a_step_are_not_smooth(term, columns):
    assert smooth_columns(build_design(f"y ~ {term}", DATA)[1].plan.predictors[0]) == columns
