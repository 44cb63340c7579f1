"""Small awkward frames and formulas from a seed, and what must hold of any fit to them.

For a longer search than the suite's: python tests/awkward.py FIRST LAST
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from panels import CELLS, EFFECTS, FURTHER, LINKS, TWO_PART, panel

import panelglm as pg

TERMS = (
    *("1", "x", "x", "x + z", "x + z", "x * z", "x + f", "f", "0 + x", "0 + f", "x + copy"),
    *("x + steady", "x + year", "x + offset(z)", "x + factor(t)", "x + I(x^2)", "x + flat"),
    *("within(x, id) + between(x, id)", "x + rare"),
)

INFLATED = ("zip", "zinb")
SEEDED_EFFECTS = [name for name in EFFECTS if name != "gee"]
UNSEEDED = [
    c for c in CELLS if c.effects == "gee" or (c.family in FURTHER and c.effects in ("fe", "fe2"))
]


class Case(NamedTuple):
    formula: str
    data: pd.DataFrame
    family: str
    options: dict


def awkward_case(seed, among=None):
    """`among` are cells to choose from. Without it a seed keeps its case as the grid grows."""
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    family, effects = pick(list(LINKS)), pick(["pooled", "strata", "fe", *SEEDED_EFFECTS])
    cells = [cell for cell in CELLS if cell.family == family and cell not in UNSEEDED]
    cells = [cell for cell in cells if cell.effects == effects] or cells
    cell = cells[0] if rng.random() < 0.5 else pick(cells)
    cell = cell if among is None else pick(among)
    family = cell.family
    sizes = rng.integers(1, pick([2, 4, 7, 12]) + 1, pick([1, 2, 3, 5, 9, 12, 20]))
    data = panel(cell, sizes, seed, pick([0, 0.8, 0.8, 2]))
    n = len(data)
    data["f"] = rng.choice(list("abc"), n, p=[0.6, 0.3, 0.1])
    data["copy"], data["steady"], data["flat"] = 2 * data.x + 1, np.sin(data.id), 3.0
    data["year"], data["rare"] = 2000.0 + data.t, np.arange(n) == 0
    twist = pick(["constant", "sorted", "outlier", "scaled", "missing", *[None] * 7])
    if twist == "constant":
        data["y"] = data.y.iloc[0]
    elif twist == "sorted":
        data["y"] = np.sort(data.y)[data.x.argsort().argsort()]
    elif twist == "outlier":
        data.loc[0, "x"] = pick([30.0, -1e4])
    elif twist == "scaled":
        data["x"] *= pick([1e-9, 1e9])
        data["y"] *= 1 if "binomial" in family else pick([1, 1000, 1_000_000])
    elif twist == "missing":
        data["x"] = data.x.mask(rng.random(n) < 0.3)
    options = cell.options
    if rng.random() < 0.2:
        weights = rng.choice([0, 1, 1, 2, 5], n)
        data["w"] = weights[data.id] if cell.effects == "strata" else weights
        options["weights"] = "w"
    if cell.effects == "exact" and rng.random() < 0.2:
        options["quadrature"] = pick([2, 5, 20])
    if cell.random and cell[:2] == ("gaussian", "identity"):
        options["reml"] = pick([False, True])
    if family == "ordinal" and cell.effects != "strata" and rng.random() < 0.4:
        options |= pick(
            [{"thresholds": "equidistant"}, {"thresholds": "symmetric"}, {"nominal": "~ z"}]
        )
    if family == "binomial" and cell.effects in ("fe", "fe2"):
        options["bias_correction"] = pick([False, True])
    zero = pick(["1", "z", "x"]) if family in TWO_PART else ""
    return Case(cell.formula(pick(TERMS), zero), data, family, options)


def check_case(case):
    """Raise unless the case is refused, or fitted with nothing undefined that goes unmentioned."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        warnings.simplefilter("always", pg.PanelGLMWarning)
        try:
            fit = pg.fit(case.formula, case.data, case.family, **case.options)
        except pg.PanelGLMError:
            return None
        said = {warning.category.__name__ for warning in caught}
        said |= {str(warning.message).partition(" (NaN)")[0] for warning in caught}
        assert fit.converged or "ConvergenceWarning" in said, "silently not converged"
        _check_estimates(fit, said)
        if fit.converged:
            _check_rows(fit, case)
    return fit


def _check_estimates(fit, said):
    inflated = fit.coef.index.str.startswith("zero_") & (fit.family in INFLATED)
    coef = fit.coef[~inflated]
    explained = said & {"AliasWarning", "SeparationWarning"}
    assert not coef.isna().any() or explained, "silent NaN coefficient"
    assert not np.isinf(coef).any() or "SeparationWarning" in said or fit.theta == 0, (
        "silent infinity"
    )
    likelihood = not fit.family.startswith("quasi") and fit.correlation is None
    assert not (likelihood and np.isnan(fit.loglik)), "NaN loglik"
    if fit.converged and fit.df_resid > 0:
        se = fit.se[np.isfinite(fit.coef)]
        se = se.dropna() if "No standard error" in said else se
        assert np.isfinite(se).all(), "silent NaN standard error"
        exact = fit.dispersion is not None and fit.dispersion < 1e-12
        assert exact or (se > 0).all(), "zero standard error"
    assert all(np.isfinite(cov).all(axis=None) for cov in fit.re_cov.values()), "NaN variance"


def _check_rows(fit, case):
    jobs = {
        "link": lambda: fit.predict(type="link"),
        "response": fit.predict,
        "new rows": lambda: fit.predict(case.data[fit.sample.used]),
        "average": lambda: fit.predict(effects="average"),
        "deviance residuals": fit.residuals,
        "Pearson residuals": lambda: fit.residuals("pearson"),
        "deviances": lambda: [fit.deviance, fit.null_deviance] * (fit.correlation is None),
        "tests": lambda: fit.tests().df,
        "ranef": lambda: np.concatenate([v.to_numpy().ravel() for v in fit.ranef().values()]),
        "fixef": lambda: np.concatenate(list(fit.fixef().values())),
    }
    for name, job in jobs.items():
        try:
            values = np.asarray(job(), float)
        except pg.PanelGLMError:
            continue
        by_row = name not in ("deviances", "tests", "ranef", "fixef")
        # An excess zero that is certain has a mean, but like a hurdle's zeros no count predictor.
        silent = fit.family.startswith("hurdle") or (name == "link" and fit.family in INFLATED)
        if by_row and silent and fit.coef.isna().any():
            values = values[case.data.y[fit.sample.used] > 0]
        assert not np.isnan(values).any(), f"NaN in {name}"


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check_case(case := awkward_case(seed))
        except Exception as fault:
            print(seed, case.formula, case.family, case.options, repr(fault), flush=True)
