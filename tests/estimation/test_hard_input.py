"""Bad input is refused with its cause, in every cell that it can reach."""

import numpy as np
import pytest
from panels import LINKS, TWO_PART, Cell
from test_hard import cells, sample

import panelglm as pg

pytestmark = pytest.mark.usefixtures("quiet")


@cells()
def test_missing_rows_are_dropped_and_counted(cell):
    data = sample(cell).astype({"y": float, "id": float}).assign(unused=np.nan)
    data.loc[3, "y"] = data.loc[20, "x"] = np.nan
    fit = cell.fit(data)
    assert (fit.nobs, fit.sample.missing) == (len(data) - 2, 2)
    assert list(np.flatnonzero(~fit.sample.used)) == [3, 20]
    assert fit.loglik == pytest.approx(cell.fit(data.drop([3, 20])).loglik, nan_ok=True)


@cells()
def test_bad_columns_are_named(cell):
    data = sample(cell)
    for bad, message in [
        (data.assign(x=data.x.mask(data.index == 4, np.inf)), "x.* is infinite.*row 4"),
        (data.assign(y=np.where(data.index == 4, np.inf, data.y)), "y.* is infinite.*row 4"),
        (data.rename(columns={"x": "xx"}), "'x'.*'xx'"),
        (data.iloc[:0], "[Nn]o rows"),
        (data.assign(x=np.nan), "[Nn]o rows"),
        (
            data.assign(x=data.x.astype(str).mask(data.index == 4, "n/a")),
            "x.* is a text column.*n/a",
        ),
    ]:
        with pytest.raises(pg.PanelGLMError, match=message):
            cell.fit(bad)


@pytest.mark.parametrize(
    ("family", "value"),
    [("binomial", 2), ("binomial", -1), ("gamma", 0), ("inverse_gaussian", 0), ("zip", 0.5)]
    + [(family, -1) for family in ("poisson", "negbin", "quasipoisson", *TWO_PART)],
)
def test_a_response_out_of_range_is_located(family, value):
    cell = Cell(family, LINKS[family][0], "pooled")
    data = sample(cell).astype({"y": float})
    data.loc[17, "y"] = value
    with pytest.raises(pg.PanelGLMError, match="'y' has 1 .*row 17"):
        cell.fit(data)


@pytest.mark.parametrize(
    ("formula", "family", "options", "message"),
    [
        ("y ~ x", "binomial", {"quadrature": 5}, "quadrature= applies only"),
        ("y ~ x + (1 | id)", "binomial", {"quadrature": 0}, "quadrature must be"),
        ("y ~ x + (1 | id)", "binomial", {"quadrature": 2.5}, "quadrature must be"),
        ("y ~ x + (1 | id)", "binomial", {"quadrature": 10**9}, "limit"),
        ("y ~ x + (1 | id)", "binomial", {"reml": True}, "reml= applies only"),
        ("y ~ x", "gaussian", {"reml": True}, "reml= applies only"),
        ("y ~ x", "binomial", {"thresholds": "symmetric"}, "thresholds= applies only"),
        ("y ~ x", "ordinal", {"thresholds": "equidistant"}, "three or more"),
        ("y ~ x + strata(id)", "ordinal", {"nominal": "~ z"}, "nominal= applies only"),
        ("y ~ x", "ordinal", {"reference": 1}, "reference= applies only"),
        ("y ~ x", "multinomial", {"reference": 9}, "not a level"),
        ("y ~ x", "poisson", {"variance": "mu"}, "variance= applies"),
        ("y ~ x", "binomial", {"bias_correction": True}, "bias_correction= applies only"),
        ("y ~ x + fe(id)", "poisson", {"bias_correction": True}, "bias_correction= applies only"),
        ("y ~ x", "binomial", {"threads": 0}, "threads must be"),
        ("y ~ x", "binomal", {}, "Did you mean 'binomial'"),
        ("y ~ x", "poisson", {"link": "probit"}, "link of poisson"),
        ("y ~ x + (1 | id)", "poisson", {"link": "identity"}, "range"),
        ("y ~ x", "binomial", {"weights": "x"}, "negative"),
        ("y ~ x + strata(id)", "binomial", {"weights": "t"}, "vary within"),
        ("y ~ x | id", "poisson", {}, r"fe\("),
        ("y ~ x + offset(z)", "multinomial", {}, "offset"),
        ("y ~ x + strata(id) + (1 | t)", "binomial", {}, "strata"),
        ("y ~ x + (1 | one)", "binomial", {}, "one level"),
        ("x ~ z + (1 | row)", "gaussian", {}, "random effects for"),
        ("y ~ x + strata(row)", "binomial", {}, "informative"),
        ("y ~ x + strata(row)", "poisson", {}, "informative"),
        ("y ~ x + fe(row)", "binomial", {}, "informative"),
        ("text ~ x", "binomial", {}, "two levels"),
        ("text ~ x", "ordinal", {}, "levels = c"),
        ("t ~ x + strata(one)", "multinomial", {}, "GB"),
    ],
)
def test_what_cannot_apply_raises(formula, family, options, message):
    data = sample(Cell("binomial", "logit", "pooled")).assign(
        one=1, row=lambda d: d.index, text=lambda d: "t" + d.t.astype(str)
    )
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.fit(formula, data, family, **options)


def test_sizes_past_the_limits_are_refused():
    rng = np.random.default_rng(0)
    data = {name: rng.integers(0, 40_000, 200_000) for name in "ab"} | {
        "y": rng.random(200_000) < 0.5
    }
    with pytest.raises(pg.PanelGLMError, match=r"fe\("):
        pg.fit("y ~ factor(a)", data, "binomial")
    with pytest.raises(pg.PanelGLMError, match="GB"):
        pg.fit("y ~ (1 | a) + (1 | b)", data, "binomial")
