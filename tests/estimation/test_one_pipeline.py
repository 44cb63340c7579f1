"""Single, batch and Dask fits give the same numbers and the same warnings, over the grid."""

import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import panels
import pytest
from numpy.testing import assert_allclose
from panels import LINKS, Cell, panel

import panelglm as pg

ONE_FACTOR = ("pooled", "strata", "fe", "exact", "laplace")
CELLS = [
    cell
    for cell in panels.CELLS
    if not cell.fragile
    and (cell.link == LINKS[cell.family][0] or cell.effects == "pooled")
    and (cell.effects in ONE_FACTOR or cell.family in ("gaussian", "poisson"))
]


def noting(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pg.PanelGLMWarning)
        return call(), [(w.category, str(w.message)) for w in caught]


def assert_agree(coef, se, loglik, fit):
    """The solver stops within about 1e-4 standard errors, and the ladder may end a rule apart."""
    finite = np.isfinite(fit.coef)
    assert_allclose(coef[~finite], fit.coef[~finite])
    assert_allclose(((coef - fit.coef) / fit.se)[finite], 0, atol=1e-3)
    assert_allclose(se, fit.se, rtol=1e-3)
    assert_allclose(loglik, fit.loglik, atol=1e-3 if fit.re_cov else 1e-6)


def check(formula, parts, family, options, dask=True):
    singles = [noting(lambda p=p: pg.fit(formula, p, family, **options)) for p in parts]
    whole = pd.concat([part.assign(k=k) for k, part in enumerate(parts)], ignore_index=True)
    fits, found = noting(lambda: pg.fit_many(formula, whole, family, by="k", **options))
    first = {}
    for k, (fit, own) in enumerate(singles):
        assert_agree(fits.coef.loc[k], fits.se.loc[k], fits.loglik[k], fit)
        for kind, text in own:
            first.setdefault(kind, f"In fit {k}, and perhaps later ones: {text}")
    assert dict(found) == first
    if dask:
        frame, (single, own) = dd.from_pandas(parts[-1], npartitions=3), singles[-1]
        fit, found = noting(lambda: pg.fit(formula, frame, family, **options))
        assert_agree(fit.coef, fit.se, fit.loglik, single)
        assert (found, fit.df_resid, fit.sample[1:]) == (own, single.df_resid, single.sample[1:])
    return first


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_every_cell(cell):
    """The first panel is long, the second short, and the last has an aliased column."""
    parts = [panel(cell, [rows] * 30, seed, sd=0.6) for seed, rows in enumerate((24, 6, 7))]
    parts[-1]["z"] = 2 * parts[-1]["x"] if cell.family not in panels.TWO_PART else 1.0
    first = check(cell.formula(), parts, cell.family, cell.options, cell.effects in ONE_FACTOR)
    assert any("No coefficient" in text for text in first.values())


@pytest.mark.parametrize("effects", ["pooled", "strata", "fe", "exact"])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_separation(family, effects):
    cell = Cell(family, LINKS[family][0], effects)
    parts = [panel(cell, [21] * 20, seed) for seed in range(3)]
    parts[-1]["z"] *= parts[-1]["y"] == 0
    first = check(cell.formula(), parts, family, {})
    assert any(text.startswith("In fit 2") and "Separation" in text for text in first.values())


def test_counts_that_are_not_whole():
    parts = [panel(Cell("poisson", "log", "pooled"), [5] * 20, seed) for seed in range(3)]
    parts[-1]["y"] = parts[-1]["y"] + 0.5 * (parts[-1].index % 9 == 0)
    assert "gives 12 counts" in str(check("y ~ x", parts, "poisson", {}))


def test_thresholds_that_cross():
    parts = [panel(Cell("ordinal", "logit", "pooled"), [5] * 60, seed) for seed in range(3)]
    parts[-1].loc[0, ["x", "y"]] = 200.0, 3
    parts[-1].loc[1, ["x", "y"]] = -200.0, 0
    assert "thresholds cross" in str(check("y ~ z", parts, "ordinal", {"nominal": "~ x"}))


@pytest.mark.parametrize("formula", ["y ~ 0 + (1 | id)", "y ~ 0 + fe(id)", "y ~ 1"])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_without_fixed_terms(formula, family):
    cell = Cell(family, LINKS[family][0], "exact")
    assert check(formula, [panel(cell, [6] * 20, seed) for seed in range(3)], family, {}) == {}
