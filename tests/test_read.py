"""A file as people save it gives the clean file's frame, or an error that says what to do."""

import sys

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from panelglm._errors import DataError, PanelGLMError
from panelglm._files import read

CLEAN = "id,job,wage,pay\n01,None,1.5,1200\n001,サービス,,980\n02,None,-2.25,1250000\n"
EXPECTED = pd.DataFrame(
    {
        "id": ["01", "001", "02"],
        "job": ["None", "サービス", "None"],
        "wage": [1.5, np.nan, -2.25],
        "pay": [1200, 980, 1250000],
    }
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def write_and_read(content, saved_as="utf-8", **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode(saved_as))
        return read(path, **options)

    return write_and_read


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",,", ",NA,").replace(",", "   "),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"').replace("1250000", '"1,250,000"'),
    "thousands spaces": GERMAN.replace("1250000", "1\u202f250\u202f000"),
    "currency": CLEAN.replace("1200", '"¥1,200"').replace("980", "980円"),
    "percent": CLEAN.replace("1.5", "150%"),
    "accounting": CLEAN.replace("-2.25", "(2.25)"),
    "trailing minus": CLEAN.replace("-2.25", "2.25-"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Wages, 2020\n\n" + GERMAN,
    "padded title": "Wages,,,\n,,,\n" + CLEAN,
    "note": CLEAN + "\nSource: a survey\n",
    "empty rows": CLEAN.replace("\n0", "\n,,,\n\n0") + ",,,\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "stray spaces": CLEAN.replace(",", " , ").replace("02", "\u300002\xa0"),
    "widths": CLEAN.replace("02,None,-2.25", "０２,Ｎｏｎｅ,－２．２５").replace(
        "サービス", "ｻｰﾋﾞｽ"
    ),
    **{na: CLEAN.replace(",,", f",{na},") for na in ["NA", "n/a", ".", "-", "#DIV/0!", "null"]},
}


@pytest.mark.parametrize("name", SAME)
def test_variant_gives_the_clean_frame(load, name):
    assert_frame_equal(load(SAME[name]), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message", "option", "expected"),
    [
        ("g;x\na;1.234\nb;5\n", r"'1.234' \(line 2\).*decimal=", {"decimal": ","}, [1234, 5]),
        ('g,x\na,"1,234"\nb,5\n', r"'1,234' \(line 2\).*decimal=", {"decimal": "."}, [1234, 5]),
        ("g,x\n1,a\n2,A\n3,a\n", r"'A' \(line 3\).*ignore_case", {"ignore_case": True}, ["a"] * 3),
        ("g,x\n1,a\n2,A\n", "text=", {"text": ["x"]}, ["a", "A"]),
        ("g,x\na,1\nb,None\n", r"'None' \(line 3\).*na=", {"na": ["None"]}, [1, np.nan]),
        ("g,x\na,1\nb,2\nTotal,3\n", "'Total'.*footer=1", {"footer": 1}, [1, 2]),
        ("g,x\na,1\nb,2\nTotal,3\n", "footer=0", {"footer": 0}, [1, 2, 3]),
        ("x,2020\na,1\nb,2\nc,3\n", "line 1 has numbers.*header=1", {"header": 1}, list("abc")),
        ("By,me\ng,x\n1,2\n3,4\n", "lines 1 and 2.*header=2", {"header": 2}, [2, 4]),
    ],
)
def test_ambiguity_names_the_option_that_settles_it(load, content, message, option, expected):
    with pytest.raises(DataError, match=message):
        load(content)
    np.testing.assert_equal(load(content, **option)["x"].tolist(), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("g,x\n", "no rows"),
        ("g,x\na,1\n\nb,2,5\nc,3\n", "line 4 has 3 cells"),
        ("g,x,z\na,1,2\nb,2\nc,3,4\n", "line 3 has 2 cells"),
        ('g,x\na,1\n"b,2\nc,3\n', "line 3 opens a quote"),
        ('g;x\n"a\nb";1,5\nc;2.5\n', r"mixes decimal marks.*'2.5' \(line 4\)"),
        ("g,x\na,1.5\nb,2\nc,3\nd,about 4\n", r"'about 4' \(line 5\)"),
        ("g,x\na,$1\nb,€2\n", "currencies"),
        ("g,x\n,kg\na,1\nb,2\n", "both look like headers"),
        ("g,x\na,1\ng,x\nb,2\n", "line 3 repeats the header"),
        ("x,x\na,1\n", "2 columns are called 'x'"),
        ("g,x\n山田 太郎,1\n山田太郎,2\n", "spacing"),
    ],
)
def test_faults_are_located(load, content, message):
    with pytest.raises(DataError, match=message):
        load(content)


@pytest.mark.parametrize("encoding", ["cp932", "utf-16"])
def test_encoding_is_asked_for_not_guessed(load, encoding):
    with pytest.raises(DataError, match="encoding=.*--encoding.*cp932"):
        load(CLEAN, saved_as=encoding)
    assert_frame_equal(load(CLEAN, saved_as=encoding, encoding=encoding), EXPECTED)


def test_long_ids_keep_their_digits(load):
    frame = load("id,x\n9007199254740993,1\n9007199254740992,2\n,3\n")
    assert frame["id"].tolist()[:2] == ["9007199254740993", "9007199254740992"]


def test_trouble_beyond_the_first_rows_is_seen(load):
    frame = load("id,x\n" + "1,0.5\n" * 1000 + '01,"1,000.5"\n')
    assert frame["id"].nunique() == 2 and frame["x"].iloc[-1] == 1000.5


def test_levels_that_look_missing_or_numeric(load):
    content = "country,kids,member\nNA,1,TRUE\nDE,3+,false\n-,2,\n"
    frame = load(content, na=[])
    assert frame["country"].tolist() == ["NA", "DE", "-"]
    assert frame["kids"].tolist() == ["1", "3+", "2"]
    assert frame["member"].tolist() == [True, False, pd.NA]
    assert load(content)["country"].isna().tolist() == [True, False, False]


def test_missing_code_matches_however_it_is_written(load):
    frame = load("x,z\n0.5,1\n-99.0,-99.0\n-99,-99\n", na=["-99"])
    assert frame.isna().sum().tolist() == [2, 2]


def test_only_the_chosen_columns_are_checked(load):
    content = "ｙ,g,z,z\n1,a,1,1\n2,A,None,2\n"
    assert load(content, columns=["y"]).to_dict("list") == {"y": [1, 2]}
    with pytest.raises(DataError, match="no column 'G'; did you mean 'g'"):
        load(content, columns=["G"])


@pytest.mark.parametrize(
    "option", [{"sheet": "a"}, {"decimal": ";"}, {"sep": ";;"}, {"header": 0}, {"columns": []}]
)
def test_unusable_option_is_named(load, option):
    with pytest.raises(DataError, match=f"{next(iter(option))}="):
        load(CLEAN, **option)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".dta", ".sav", ".rds"])
def test_absent_or_damaged_file(tmp_path, suffix):
    path = tmp_path / f"data{suffix}"
    with pytest.raises(DataError, match="cannot be read"):
        read(path)
    path.write_text(CLEAN, encoding="utf-8")
    with pytest.raises(PanelGLMError, match="cannot be read|install"):
        read(path)


def test_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    (tmp_path / "data.dta").touch()
    with pytest.raises(PanelGLMError, match=r"panelglm\[files\]"):
        read(tmp_path / "data.dta")


def test_workbook(tmp_path):
    path, book = tmp_path / "data.xlsx", pytest.importorskip("openpyxl").Workbook()
    for row in [["Wages"], [], [None, "id", "job", "wage", "pay"]]:
        book.active.append(row)
    book.active.append([None, "01", "None ", 1.5, "1,200"])
    book.active.append([None, "001", "サービス", "n/a", 980])
    book.active.append([None, "02", "None", -2.25, 1250000])
    book.create_sheet("unused")
    book.save(path)
    with pytest.raises(DataError, match=r"'1,200' \(row 4\)"):
        read(path)
    assert_frame_equal(read(path, decimal="."), EXPECTED)
    other = book.create_sheet("other")
    other.append(["x"])
    other.append([1.234])
    book.save(path)
    with pytest.raises(DataError, match="sheet=.*'other'"):
        read(path)
    assert read(path, sheet="other", decimal=",")["x"].tolist() == [1.234]


def test_merged_cell_applies_to_each_of_its_rows(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["id", "x"], ["a", 1], [None, 2], ["b", 3]]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "data.xlsx")
    assert read(tmp_path / "data.xlsx")["id"].tolist() == ["a", "a", "b"]


ORDER = ["low", "mid", "high"]
GRADES = ["high", "low", "mid"]


@pytest.mark.parametrize("suffix", [".parquet", ".dta", ".sav", ".rds", ".rda"])
def test_level_order_is_kept(tmp_path, suffix):
    path = tmp_path / f"data{suffix}"
    frame = pd.DataFrame({"id": ["01", "001", "01 "], "x": [0.5, np.nan, 2.0]}).astype(
        {"id": object}
    )
    frame["grade"] = pd.Categorical(GRADES, ORDER, ordered=True)
    if suffix == ".parquet":
        pytest.importorskip("pyarrow")
        frame.set_index("id").to_parquet(path)
    elif suffix in (".dta", ".sav"):
        write = getattr(pytest.importorskip("pyreadstat"), f"write_{suffix[1:]}")
        labels = {"grade": dict(enumerate(ORDER))}
        write(frame.assign(grade=[2, 0, 1]), str(path), variable_value_labels=labels)
    else:
        write = getattr(pytest.importorskip("rdata"), f"write_{suffix[1:]}")
        write(path, frame if suffix == ".rds" else {"panel": frame})
    found = read(path)
    assert found["grade"].tolist() == GRADES and list(found["grade"].cat.categories) == ORDER
    assert found["id"].tolist() == ["01", "001", "01"]
    assert found["x"].isna().tolist() == [False, True, False]
    assert list(read(path, columns=["x"])) == ["x"]


def test_parquet_ids_with_gaps_keep_their_digits(tmp_path):
    pytest.importorskip("pyarrow")
    ids = pd.array([2**53 + 1, None], dtype="Int64")
    pd.DataFrame({"id": ids}).to_parquet(tmp_path / "data.parquet")
    assert read(tmp_path / "data.parquet")["id"].tolist() == [2**53 + 1, pd.NA]
