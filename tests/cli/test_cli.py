"""The command line."""

import csv
import io
import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pipeline_models import make_panel

import panelglm as pg
from panelglm._cli import arguments, main
from panelglm._kernels import SIMD
from panelglm._options import Options

PANEL = make_panel()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    PANEL.to_csv("panel.csv", index=False)

    def run(line, status=0):
        assert main(shlex.split(line)) == status
        out, run.err = capsys.readouterr()
        if status:
            assert not out and run.err.count("\n") == 1
        return run.err if status else out

    return run


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_demo():
    command = [sys.executable, "-m", "panelglm", "demo"]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = [float(x) for x in re.findall(r"wage\)? +([\d.]+) ", out)]
    np.testing.assert_allclose(found, [0.69119, 0.51015, 0.66722, 0.52243, 1.63486], atol=2e-5)
    assert out.count(" ms)") == 4 and SIMD in out


@pytest.mark.parametrize("command", ["", "fit", "predict"])
def test_the_examples_in_help_parse(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*command.split(), "--help"])
    examples = re.findall(r"^  panelglm ([^>\n]*)", capsys.readouterr().out, re.MULTILINE)
    assert stop.value.code == 0 and examples
    for example in examples:
        arguments.make_parser().parse_args(shlex.split(example))


def test_every_option_has_a_flag():
    assert set(arguments.MODEL) == set(Options._fields)


def test_three_formats(run):
    line = "fit panel.csv 'yes ~ x + lag(z)' --family binomial --panel id t --cluster id"
    fit = pg.fit("yes ~ x + lag(z)", PANEL, "binomial", panel=("id", "t"), cluster="id")
    assert run(line).strip() == fit.summary().strip()
    found = strict(run(f"{line} --format json"))
    assert found["coef"] == pytest.approx(fit.coef.to_dict())
    assert found["se"] == pytest.approx(fit.se.to_dict())
    assert (found["loglik"], found["nobs"]) == (pytest.approx(fit.loglik), 200)
    table = pd.read_csv(io.StringIO(run(f"{line} --format csv")), index_col="term")
    np.testing.assert_allclose(table, fit.tidy())


def test_json_has_no_nan_or_infinity(run):
    found = strict(
        run("fit panel.csv 'yes ~ x + I(-x) + I(yes & t == 0)' --family binomial --format json")
    )
    assert list(found["coef"].values())[2:] == [None, None]
    assert list(found["infinite"].values()) == ["+inf"]
    assert run.err.count("panelglm: warning: ") == run.err.count("\n") == 2


def test_by_reports_a_failed_group_and_keeps_names_as_text(run):
    shop = np.array(["=1+1", "@a", "-b", "bad"])[PANEL["unit"] % 4]
    PANEL.assign(shop=shop, count=np.where(shop == "bad", -1, PANEL["count"])).to_csv("by.csv")
    line = "fit by.csv 'count ~ x' --family poisson --by shop"
    rows = list(csv.reader(io.StringIO(run(f"{line} --format csv"))))
    assert {"'=1+1", "'@a", "'-b"} <= {row[0] for row in rows}
    assert "No fit for bad" in run.err
    found = strict(run(f"{line} --format json"))
    expected = pg.fit("count ~ x", PANEL[shop == "@a"], "poisson")
    assert found["coef"]["@a"] == pytest.approx(expected.coef.to_dict())
    assert found["nobs"]["@a"] == 60 and "negative" in found["error"]["bad"]
    assert "=1+1" in run(line)


def predictions(run, text, flags=""):
    with open("new.csv", "w", encoding="utf-8") as file:
        file.write(text)
    return pd.read_csv(io.StringIO(run(f"predict fit.pglm new.csv {flags}")))["prediction"]


def test_predict_finds_ids_and_levels_however_they_are_typed(run):
    run("fit panel.csv 'y ~ x + g + factor(t) + (1 | id)' --weights w --save fit.pglm")
    fit = pg.fit("y ~ x + g + factor(t) + (1 | id)", PANEL, weights="w")
    new = {"id": ["007", "012", "new"], "x": 0.5, "g": ["a", "None", "b"], "t": [1, 2, 3]}
    for text in [
        "id,x,g,t\n007,0.5,a,1\n012,0.5,None,2\nnew,0.5,b,3\n",
        "t;g;x;id\n1,0; ａ;0,5;００７\n２;None ;0,5; 012\n3;b;0,5;new\n",
        "id,x,g,t\n7,0.5,A,01\n12.0,0.5,none,02\n99,0.5,B,03\n",
    ]:
        np.testing.assert_allclose(predictions(run, text), fit.predict(new))
    assert "'7' as '007'" in run.err
    unknown = fit.predict(new, effects="zero")
    np.testing.assert_allclose(predictions(run, text, "--text id"), unknown)
    np.testing.assert_allclose(predictions(run, "x,g,t\n0.5,a,1\n"), unknown[0])


def test_predict_finds_known_strata_and_gives_probabilities(run):
    counts = PANEL.assign(n=np.arange(len(PANEL)) % 5)
    counts.to_csv("panel.csv", index=False)
    run("fit panel.csv 'n ~ x + strata(id)' --family poisson --save fit.pglm")
    mean = pg.fit("n ~ x + strata(id)", counts, "poisson").predict({"id": "007", "x": [0.5]})[0]
    np.testing.assert_allclose(predictions(run, "id,x\n7,0.5\n"), mean)
    found = strict(run("predict fit.pglm new.csv --type probability --values 0 1 --format json"))
    np.testing.assert_allclose([found["0"], found["1"]], np.exp(-mean) * np.array([[1], [mean]]))


def test_predict_keeps_ids_apart(run):
    ids = PANEL["id"].replace({"001": "01", "002": "001"})
    PANEL.assign(id=ids).to_csv("panel.csv", index=False)
    run("fit panel.csv 'y ~ x + fe(id)' --save fit.pglm")
    expected = pg.fit("y ~ x + fe(id)", PANEL).fixef()["id"][["001", "002"]]
    np.testing.assert_allclose(predictions(run, "id,x\n01,0\n001,0\n"), expected)
    pd.DataFrame({"id": [1], "x": [0]}).to_csv("new.csv", index=False)
    assert "--text 'id'" in run("predict fit.pglm new.csv", 2)


def test_predict_has_a_row_for_each_row(run):
    run("fit panel.csv 'grade ~ x' --family ordinal --save fit.pglm")
    pd.DataFrame({"name": ["+a", "b"], "x": [None, 1]}).to_csv("new.csv", index=False)
    lines = run("predict fit.pglm new.csv --keep name").splitlines()
    assert lines[:2] == ["name,0,1,2", "'+a,,,"] and len(lines) == 3
    found = strict(run("predict fit.pglm new.csv --interval 0.9 --format json"))
    assert found["lower:1"][0] is None and found["lower:1"][1] < found["upper:1"][1]
    assert run("predict fit.pglm new.csv --type class").splitlines()[1:] == ['""', "1"]


def test_other_encodings_and_unread_columns(run):
    PANEL.assign(note=["Ab", "ab"] * 120).to_csv("excel.csv", index=False, encoding="cp932")
    assert "--encoding" in run("fit excel.csv 'y ~ h'", 2)
    assert "h左" in run("fit excel.csv 'y ~ h' --encoding cp932")
    assert "--ignore-case" in run("fit excel.csv 'y ~ note' --encoding cp932", 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "--help"),
        ("fit panel.csv", "FORMULA"),
        ("fit absent.csv 'y ~ x'", "absent.csv"),
        ("fit panel.csv 'y ~ 左 + ) + z'", "左 + >>>) + z"),
        ("fit panel.csv 'y ~ sise'", "'size'"),
        ("fit panel.csv 'y ~ x' --family poison", "'poisson'"),
        ("fit panel.csv 'y ~ lag(x)'", '--panel "id" "year"'),
        ("fit panel.csv 'y ~ x' --reml", "--reml applies only"),
        ("fit panel.csv 'y ~ x' --by g --responses y", "either --by"),
        ("fit panel.csv 'y ~ x' --family poisson --by g", "negative"),
        ("fit panel.csv 'y ~ x' --save panel.csv", "replace the data"),
        ("fit panel.csv 'y ~ x' --save absent/fit", "cannot be written"),
        ("fit panel.csv 'y ~ \udce7'", "terminal's encoding"),
        ("fit panel.csv 'y ~ log(t)'", "first at row 1)"),
        ("predict panel.csv panel.csv", "not a saved fit"),
    ],
)
def test_bad_input_gets_one_line(run, line, message):
    assert message in run(line, 2)


def test_reml_is_the_default_and_has_a_way_out(run):
    line = "fit panel.csv 'y ~ x + (1 | id)'"
    assert "REML" in run(line) and "REML" not in run(f"{line} --no-reml")


def test_firth_is_the_one_value_of_bias_correction(run):
    model = "panel.csv 'yes ~ x' --family binomial"
    assert "Firth" in run(f"fit {model} --bias-correction firth")
    assert "Firth" in run(f"fit --bias-correction=firth {model}")
    assert "applies only" in run(f"fit --bias-correction {model}", 2)
    assert "twice" in run(f"fit {model} --bias-correction firth --no-bias-correction", 2)


def test_repeated_by_groups_by_every_column(run):
    PANEL.assign(a=PANEL["unit"] % 2, b=PANEL["unit"] % 3).to_csv("by.csv")
    line = "fit by.csv 'y ~ x' --by a --by b --format"
    found = pd.read_csv(io.StringIO(run(f"{line} csv")), index_col=["a", "b", "term"])
    expected = pg.fit("y ~ x", PANEL[PANEL["unit"] % 6 == 5]).coef["x"]
    assert len(found) == 12 and found.loc[(1, 2, "x"), "estimate"] == pytest.approx(expected)
    assert strict(run(f"{line} json"))["coef"]["(1, 2)"]["x"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "flags", ["--weights w --weights x", "--family gaussian --family gamma", "--reml --no-reml"]
)
def test_a_flag_of_one_value_refuses_a_second(run, flags):
    assert "given twice" in run(f"fit panel.csv 'y ~ x' {flags}", 2)


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"panelglm {pg.__version__}\n"


def test_standard_input(run, monkeypatch):
    def pipe(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode("cp932"))))

    pipe("売上\n\n" + PANEL.to_csv(index=False, sep=";", decimal=","))
    assert run("fit - 'y ~ x' --encoding cp932 --save fit") == run("fit panel.csv 'y ~ x'")
    pipe(PANEL.to_csv(index=False))
    assert run("predict fit - --encoding cp932") == run("predict fit panel.csv")
    pipe("")
    assert "Standard input" in run("fit - 'y ~ x'", 2)


def test_responses(run):
    text = run("fit panel.csv '~ x' --responses y z --responses size --format json --save fits")
    for name, coef in strict(text)["coef"].items():
        assert coef["x"] == pytest.approx(pg.fit(f"{name} ~ x", PANEL).coef["x"])
    predicted = pd.read_csv(io.StringIO(run("predict fits panel.csv")))
    assert predicted.columns.tolist() == ["y", "z", "size"]
    np.testing.assert_allclose(predicted.z, pg.fit("z ~ x", PANEL).predict(PANEL))


def test_a_saved_batch_predicts_each_row_by_its_own_group(run):
    data = PANEL.assign(shop=np.where(PANEL.unit % 2, "07", "7"))
    data.to_csv("panel.csv", index=False)
    run("fit panel.csv 'y ~ x + (1 | id)' --by shop --by h --save fits")
    data[data.shop == "7"].to_csv("new.csv", index=False)
    predicted = pd.read_csv(io.StringIO(run("predict fits new.csv"))).prediction
    own = data[data.shop == "7"].reset_index(drop=True)
    for _, rows in own.groupby("h"):
        wanted = pg.fit("y ~ x + (1 | id)", rows).predict(rows)
        np.testing.assert_allclose(predicted[rows.index], wanted, rtol=1e-5)
    assert "--interval" in run("predict fits new.csv --interval 0.9", 2)


@pytest.mark.parametrize(
    "model",
    ["x+factor(day)", "x+fe(day)", "x+(1|day)", "x+fe(day:g)", "x+strata(day) --family poisson"]
    + ["x --by day", "x+factor(day) --by g", "x+day --text day"],
)
@pytest.mark.parametrize("hours", [0, 6])
def test_predict_matches_dates_however_they_are_spelt(run, model, hours):
    days = pd.date_range("2020-01-20", periods=4, freq=f"{24 + hours}h", unit="us").repeat(12)
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"day": days, "g": ["a", "b"] * 24, "x": rng.normal(size=48)})
    data["y"] = rng.poisson(days.day - 18)
    data.to_csv("iso.csv", index=False)
    data.to_csv("dmy.csv", index=False, date_format="%d/%m/%Y %H:%M")
    run(f"fit iso.csv y~{model} --save fit.pglm")
    expected = run("predict fit.pglm iso.csv")
    assert not run.err and pd.read_csv(io.StringIO(expected)).notna().all(axis=None)
    if not (hours and "--text" in model):  # midnight is then written out, so the levels are words
        assert run("predict fit.pglm dmy.csv") == expected
