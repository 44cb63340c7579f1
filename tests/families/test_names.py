"""A family's name is only printed, and no meaning is read from a column's or a level's."""

from dataclasses import replace

import numpy as np
import panels
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from panels import LINKS, panel
from scipy import stats

import panelglm as pg
from panelglm._families import FAMILIES

pytestmark = pytest.mark.usefixtures("quiet")
CELLS = [
    cell
    for cell in panels.CELLS
    if cell.link == LINKS[cell.family][0] and cell.effects in ("pooled", "strata", "fe", "exact")
]
METHODS = [
    lambda fit: np.r_[fit.coef, fit.se, fit.loglik, fit.deviance, fit.null_deviance],
    lambda fit: fit.predict(interval=0.9),
    lambda fit: fit.residuals(),
    lambda fit: fit.residuals("pearson"),
    lambda fit: fit.margins(),
    lambda fit: fit.drop1(),
    lambda fit: fit.tidy(exponentiate=True),
    lambda fit: fit.simulate(seed=1),
    lambda fit: fit.bootstrap(4, seed=1).draws,
    lambda fit: pg.anova(fit.update(". ~ . - x"), fit),
]


def test_the_grid_has_every_family():
    assert set(LINKS) == set(FAMILIES)


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_the_same_numbers_under_another_name(cell, monkeypatch):
    name = f"other {cell.family[::-1]}"
    monkeypatch.setitem(FAMILIES, name, replace(FAMILIES[cell.family], name=name))
    data = panel(cell, [6] * 25)
    fit, other = cell.fit(data), pg.fit(cell.formula(), data, name, **cell.options)
    assert other.family == name
    for method in METHODS:
        try:
            expected = method(fit)
        except pg.PanelGLMError:
            with pytest.raises(pg.PanelGLMError):
                method(other)
        else:
            assert_array_equal(method(other), expected)


@pytest.mark.parametrize("name", ["spacing", "central", "threshold.1", "zero_x", "count_x"])
@pytest.mark.parametrize(
    ("family", "options"),
    [("ordinal", {"thresholds": "equidistant"}), ("poisson", {}), ("hurdle_poisson", {})],
)
def test_a_column_may_have_a_parameters_name(name, family, options):
    data = panel(panels.Cell(family, LINKS[family][0], "pooled"), [8] * 40)
    fit = pg.fit("y ~ x + z", data, family, **options)
    other = pg.fit(f"y ~ {name} + z", data.rename(columns={"x": name}), family, **options)
    assert_array_equal(other.tests(), fit.tests())
    assert_array_equal(other.tidy(exponentiate=True), fit.tidy(exponentiate=True))


def test_only_a_natural_logarithm_gives_geometric_mean_ratios():
    data = {"x": np.arange(9.0), "y": 2 + np.arange(9.0) % 4, "log(z)": np.arange(9.0) % 5}
    meanings = pg.fit("log(y) ~ x", data).tidy(exponentiate=True).attrs["meaning"]
    assert meanings["x"] == "geometric mean ratio"
    for response in ("log(y, 10)", "log(y) + 1", "`log(z)`"):
        with pytest.raises(pg.PanelGLMError, match="not ratios"):
            pg.fit(f"{response} ~ x", data).tidy(exponentiate=True)


@pytest.mark.parametrize("level", [0, 2])
def test_ordinal_residuals_and_chances_keep_both_tails(level):
    rng, sign = np.random.default_rng(0), level - 1
    x = rng.normal(size=5000)
    y = np.digitize(2 * x + rng.normal(size=5000), [-1, 1])
    x[0], y[0] = -5 * sign, level
    fit = pg.fit("y ~ x", {"y": y, "x": x}, "ordinal", link="probit")
    tail = stats.norm.logsf(sign * (fit.coef.iloc[level // 2] - fit.coef["x"] * x[0]))
    assert_allclose(fit.residuals().iloc[0], sign * np.sqrt(-2 * tail), rtol=1e-9)
    assert_allclose(np.log(fit.predict().iloc[0, level]), tail, rtol=1e-9)
    assert_allclose((fit.residuals() ** 2).sum(), fit.deviance, rtol=1e-9)


def test_another_package_s_name_for_a_family_is_translated():
    with pytest.raises(pg.PanelGLMError, match="is 'negbin' here"):
        pg.fit("y ~ 1", {"y": [0, 3, 9]}, "nbinom2")
