"""pg.table in every format."""

import dataclasses
import html
import re
import unicodedata
from xml.etree import ElementTree

import numpy as np
import pytest

import panelglm as pg
from panelglm._report.column import describe

MALES = pg.dataset("males")
AWKWARD = ["<b>", "50%", "a_b", "$x$", "a|b", "[1]", "*a*", "R&D #1", "a\\b", "{~^}", "賃金"]


@pytest.fixture(scope="module")
def fits():
    effects = {"pooled": "", "within": " + strata(nr)", "random": " + (1 | nr)"}
    return {
        name: pg.fit(f"union ~ wage + married{term}", MALES, "binomial")
        for name, term in effects.items()
    }


@pytest.fixture(scope="module")
def awkward():
    rng = np.random.default_rng(1)
    fit = pg.fit("y ~ g", {"y": rng.normal(size=48), "g": ["!", *AWKWARD] * 4})
    return pg.table(dict.fromkeys(AWKWARD, fit), note=" ".join(AWKWARD))


def test_cells_hold_estimates_variances_and_counts(fits):
    frame = pg.table(fits).to_frame()
    assert frame.loc["wage"].tolist() == ["0.691***", "0.510***", "0.667***"]
    assert frame.loc["wage (se)", "within"] == "(0.154)"
    assert frame.loc["marriedyes", "pooled"] == "0.057"
    assert frame.loc["(Intercept)", "within"] == ""
    assert frame.loc["sd(nr)"].tolist() == ["", "", "3.022"]
    assert frame.loc["Groups: nr"].tolist() == ["", "545", "545"]
    assert frame.loc["Informative groups: nr", "within"] == "246"
    assert frame.index.is_unique and set(frame.loc["Rows"]) == {"4,360"}


def test_layout_options(fits):
    table = pg.table(
        [fits["within"]], True, single_row=True, intervals=True, digits=2, note="Mine."
    )
    assert table.to_frame().loc["wage", "(1)"] == "1.67*** [1.23, 2.25]"
    assert str(table).endswith("Mine.")


@pytest.mark.parametrize(
    ("omit", "left"),
    [
        ("factor(year)", ["(Intercept)", "exper", "I(exper^2)"]),
        (["(Intercept)", "exper", r"year\)\d+$"], ["I(exper^2)"]),
    ],
)
def test_omit_takes_names_parts_and_patterns(omit, left):
    fit = pg.fit("wage ~ exper + I(exper^2) + factor(year)", MALES)
    labels = pg.table(fit, omit=omit).to_frame().index
    assert [name for name in fit.coef.index if name in labels] == left


def test_conditional_likelihood_shares_no_row_with_the_others(fits):
    frame = pg.table(fits).to_frame()
    assert frame.loc[["Log-likelihood", "AIC", "BIC"], "within"].tolist() == [""] * 3
    assert frame.loc["Conditional log-likelihood (nr)"].tolist() == ["", "-734.52", ""]
    alike = pg.table([fits["within"], fits["within"].update(". ~ . - married")])
    assert alike.to_frame().loc["AIC"].iloc[0] == "1473.05" and "compared" not in str(alike)


def test_reml_is_compared_only_under_one_fixed_part():
    base = pg.fit("wage ~ exper + (1 | nr)", MALES, reml=True)
    assert all(pg.table([base, base.update(". ~ . + (1 | year)")]).to_frame().loc["AIC"])
    differing = pg.table([base, base.update(". ~ . + school")])
    assert not differing.to_frame().index.str.contains("likelihood|AIC").any()
    assert pg.table([base, base.update(reml=False)]).to_frame().loc["AIC"].iloc[0] == ""


def test_different_rows_are_pointed_out(fits):
    fewer = fits["pooled"].update(". ~ . + residence")
    assert "rows differ" in str(pg.table([fits["pooled"], fewer]))


def test_exponentiated_intercept_is_odds(fits):
    pooled, linear = fits["pooled"], pg.fit("exper ~ wage", MALES)
    frame = pg.table([pooled, linear], exponentiate=True).to_frame()
    assert frame.loc["(Intercept): baseline odds", "(1)"] == "0.097***"
    assert frame.loc["Scale"].tolist() == ["odds ratio", "coefficient"]
    assert frame.loc["wage"].tolist() == ["1.996***", f"{linear.coef['wage']:.3f}***"]
    assert frame.loc["wage (se)", "(1)"] == f"({pooled.tidy(True).loc['wage', 'se']:.3f})"
    with pytest.raises(pg.PanelGLMError, match="not ratios"):
        pg.table(linear, exponentiate=True)


def test_anything_that_gives_a_column_can_stand_in_the_table(fits):
    class Draws:
        def _table_column(self):
            column = describe(
                fits["pooled"]._fitted, 1, fits["pooled"].tidy().assign(p_value=np.nan)
            )
            return dataclasses.replace(column, notes=("posterior medians.",))

    table = pg.table({"Bayes": Draws()})
    assert "*" not in str(table) and "Bayes: posterior medians." in str(table)


def test_japanese_names_line_up():
    fit = pg.fit("wage ~ 経験 + school", MALES.assign(経験=MALES["exper"]))
    lines = str(pg.table({"結果": fit})).splitlines()
    starts = [line[: line.index(".")] for line in lines if line.startswith(("経験", "school"))]
    widths = [sum(1 + (unicodedata.east_asian_width(c) == "W") for c in s) for s in starts]
    assert len(widths) == 2 and widths[0] == widths[1]


def test_names_stay_text_in_html(awkward):
    root = ElementTree.fromstring(awkward.to_html())
    assert [cell.text for cell in root.findall("thead/tr/th")] == AWKWARD
    assert {f"g{name}" for name in AWKWARD} <= {cell.text for cell in root.findall("tbody/tr/th")}
    assert root.findall("tfoot//br")[-1].tail == " ".join(AWKWARD) and root.find(".//b") is None


def test_names_stay_text_in_markdown(awkward):
    lines = awkward.to_markdown().split("\n\n")[0].splitlines()
    bare = [re.sub(r"\\.", "", line) for line in lines]
    assert {line.count("|") for line in bare} == {len(AWKWARD) + 2}
    assert not re.search(r"[<>*_$\[\]`~]", "".join(bare))
    header = [re.sub(r"\\(.)", r"\1", cell).strip() for cell in re.split(r"(?<!\\)\|", lines[0])]
    assert list(map(html.unescape, header[2:-1])) == AWKWARD


def test_names_stay_text_in_latex(awkward):
    assert awkward.to_latex().splitlines()[2] == (
        r" & \textless{}b\textgreater{} & 50\% & a\_b & \$x\$ & a\textbar{}b & {[}1{]} & {*}a{*}"
        r" & R\&D \#1 & a\textbackslash{}b & \{\textasciitilde{}\textasciicircum{}\} & 賃金 \\"
    )


def test_line_breaks_in_names_do_not_break_rows(fits):
    broken, plain = (pg.table({name: fits["pooled"]}) for name in ("a\nb", "a b"))
    assert broken.to_markdown() == plain.to_markdown() and str(broken) == str(plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fits": []}, "at least one"),
        ({"fits": ["pooled"]}, "is str"),
        ({"fits": MALES}, "is DataFrame"),
        ({"omit": "wage("}, "matches none"),
        ({"omit": 3}, "omit must be"),
        ({"note": 3}, "note must be"),
        ({"digits": 99}, "digits must be"),
        ({"intervals": 0.9}, "True or False"),
    ],
)
def test_bad_arguments(fits, options, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.table(**{"fits": fits, **options})
