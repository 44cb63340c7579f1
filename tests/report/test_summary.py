"""summary() and repr. Stored values are from R 4.5.3, survival 3.8.12 and lme4 2.0.6."""

import dataclasses
import re

import numpy as np
import pytest

import panelglm as pg
from panelglm._report import text

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
DATA = {name: pg.dataset(name) for name in ("males", "wine", "epil")}
MALES = DATA["males"]
GROUPS = {"males": "nr", "wine": "judge", "epil": "subject"}
OUTCOMES = {
    "gaussian": ("males", "wage ~ exper"),
    "binomial": ("males", "union ~ wage"),
    "gamma": ("males", "exp(wage) ~ exper"),
    "ordinal": ("wine", "rating ~ temp"),
    "multinomial": ("epil", "pmin ~ period"),
    **dict.fromkeys(
        ("poisson", "quasipoisson", "negbin", "zip", "zinb", "hurdle_poisson", "hurdle_negbin"),
        ("epil", "y ~ period"),
    ),
}
DATA["epil"]["pmin"] = np.digitize(DATA["epil"]["y"], (3, 8))
CELLS = [
    *((family, "") for family in OUTCOMES),
    *((family, " + (1 | {})") for family in OUTCOMES if family != "quasipoisson"),
    *((family, " + strata({})") for family in ("binomial", "poisson", "ordinal", "multinomial")),
    *((family, " + fe({})") for family in ("gaussian", "binomial", "quasipoisson", "negbin")),
]


def figures(summary, start, skip=0, occurrence=0):
    """The numbers in the line that begins so, or in one some lines later."""
    lines = summary.splitlines()
    at = [k for k, line in enumerate(lines) if line.startswith(start)][occurrence] + skip
    found = re.findall(r"-?\d[\d,]*\.?\d*(?:e-\d+)?", lines[at])
    return [float(value.replace(",", "")) for value in found]


@pytest.mark.parametrize(("family", "effects"), CELLS)
def test_every_model_reports_with_and_without_its_rows(family, effects):
    name, formula = OUTCOMES[family]
    fit = pg.fit(formula + effects.format(GROUPS[name]), DATA[name], family)
    summary = fit.summary()
    assert fit.method in summary and f"{fit.nobs:,} used" in summary
    for term, estimate in fit.coef.items():
        line = next(line for line in summary.splitlines() if line.startswith(f"{term} "))
        assert float(line[len(term) :].split()[0]) == pytest.approx(
            estimate, 1e-3, 1e-7, nan_ok=True
        )
        assert term in repr(fit) and term in str(pg.table(fit))

    bare = pg.Fit(dataclasses.replace(fit._fitted, known={}).without_rows())
    assert repr(bare) == repr(fit)
    assert set(bare.summary().splitlines()) <= set(summary.splitlines())
    assert pg.Fit(fit._fitted.without_rows()).summary() == summary


def test_linear_summary_matches_lm():
    summary = pg.fit("wage ~ school + exper + married", MALES).summary()
    assert figures(summary, "Deviance residuals", 2) == [-5.2712, -0.2571, 0.0279, 0.3069, 2.5655]
    assert figures(summary, "Residual standard error") == [0.4892, 4356]
    assert figures(summary, "R:") == [0.3962, 0.1570, 0.1564]
    assert figures(summary, "F-statistic")[:3] == [270.4, 3, 4356]
    assert "t value" in summary


def test_logit_summary_matches_glm():
    summary = pg.fit("union ~ wage + married", MALES, "binomial").summary()
    assert figures(summary, "Deviance residuals", 2) == [-1.383, -0.779, -0.688, -0.399, 2.428]
    assert figures(summary, "Null deviance") == [4845.60, 4359]
    assert figures(summary, "Residual deviance") == [4747.49, 4357]
    assert "AIC: 4753.49" in summary and "P(union = yes)" in summary and "1,064 events" in summary


def test_conditional_summary_matches_clogit():
    summary = pg.fit("union ~ wage + married + strata(nr)", MALES, "binomial").summary()
    ratios = figures(summary, "wage", occurrence=1)
    assert ratios == pytest.approx([1.6655, 0.60041, 1.23207, 2.2515], rel=4e-4)  # four figures
    tests = [figures(summary, name)[:2] for name in ("Likelihood ratio", "Wald", "Score")]
    assert tests == [[12.51, 2], [11.93, 2], [12.20, 2]]
    assert figures(summary, "Groups") == [545, 246, 299]


def test_random_slopes_match_lmer():
    summary = pg.fit("wage ~ exper + (exper | nr)", MALES, reml=False).summary()
    assert figures(summary, "nr ")[1] == pytest.approx(0.47996, rel=1e-4)
    assert figures(summary, "nr ", 1)[1:] == pytest.approx([0.05567, -0.5955], rel=1e-3)
    assert figures(summary, "Residual ")[1] == 0.32711
    assert "Corr" not in pg.fit("wage ~ exper + (exper || nr)", MALES).summary()


def test_hybrid_summary_tests_within_against_between():
    fit = pg.fit("union ~ within(wage) + between(wage) + (1 | nr)", MALES, "binomial")
    contrast = np.array([0, 1, -1])
    statistic = (contrast @ fit.coef) ** 2 / (contrast @ fit.vcov @ contrast)
    assert figures(fit.summary(), "within(wage) = ")[:2] == [round(statistic, 2), 1]


def test_clustered_summary_names_and_uses_its_covariance():
    fit = pg.fit("wage ~ exper", MALES, cluster="nr")
    assert "clustered by nr (545 clusters)" in fit.summary()
    f = (fit.coef["exper"] / fit.se["exper"]) ** 2
    assert figures(fit.summary(), "F-statistic")[:3] == pytest.approx([f, 1, 544], rel=1e-3)


def test_boundaries_separation_and_dropped_rows_are_stated():
    data = {"y": [0, 1, 0, 1] * 5, "g": np.repeat(range(5), 4)}
    assert "boundary" in pg.fit("y ~ 1 + (1 | g)", data, "binomial").summary()
    data = {"y": [0, 0, 1, 1, 1, 0], "x": [1, 2, 3, 4, np.nan, 9], "w": [1, 1, 1, 1, 1, 0]}
    summary = pg.fit("y ~ x", data, "binomial", weights="w").summary()
    assert "Separation" in summary and "Inf" in summary
    assert "4 used, 1 dropped for missing values, 1 dropped of weight zero" in summary


@pytest.mark.parametrize(
    ("formula", "rows"),
    [("y ~ x", 2), ("y ~ x", 4), ("y ~ 1", 1), ("y ~ 0", 4), ("I(0 * y) ~ x", 4)],
)
def test_degenerate_linear_fits_still_report(formula, rows):
    fit = pg.fit(formula, {"y": np.arange(rows) * 2.0, "x": np.arange(rows)})
    assert f"{rows} used" in fit.summary() and "Rows" in str(pg.table(fit))


def test_summary_displays_as_lines_and_escapes_html():
    summary = pg.fit("wage ~ `<b>`", MALES.assign(**{"<b>": MALES["exper"]})).summary()
    assert isinstance(summary, str) and repr(summary) == summary
    assert "&lt;b&gt;" in summary._repr_html_() and "<b>" not in summary._repr_html_()


def test_repr_is_short_for_many_coefficients():
    shown = repr(pg.fit("wage ~ factor(nr)", MALES.head(800)))
    assert "and 70 more" in shown and len(shown.splitlines()) < 45


def test_numbers_keep_their_figures_at_any_scale():
    for values in ([1e-12, 3.0], [123456789.0, 0.5], [1e300], [2.5e-5, 1.0], [0.0, -np.inf]):
        assert list(map(float, text.numbers(values))) == pytest.approx(values, rel=1e-3, abs=0)
    assert [text.width(name) for name in ("賃金", "ｶ", "e\u0301", "か\u3099")] == [4, 1, 1, 2]
