"""A file as people save it gives the clean file's frame, or an error that says what to do."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from panelglm import read
from panelglm._errors import DataError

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
    "no units": CLEAN.replace("pay\n", "pay\n,,-,-\n"),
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


def test_a_total_is_seen_above_many_empty_rows(load):
    content = "g,x\na,1\nb,2\nTotal,3\n" + ",\n" * 1000
    with pytest.raises(DataError, match="'Total'.*footer=1"):
        load(content)
    assert load(content, footer=1)["x"].tolist() == [1, 2]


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


def test_words_in_the_first_rows_are_not_a_second_header(load):
    assert load("kids\n3+\n3+\n2\n1\n")["kids"].tolist() == ["3+", "3+", "2", "1"]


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


@pytest.mark.parametrize("columns", [None, ["dose"]])
@pytest.mark.parametrize(
    ("dose", "weight", "expected"),
    [
        ("1,234", "0,5", 1.234),
        ("1.234", "0,5", 1234),
        ("1,234", "0.5", 1234),
        ("1.234", "5", 1.234),
    ],
)
def test_a_decimal_mark_counts_wherever_it_shows(load, dose, weight, expected, columns):
    content = "id\tdose\tweight\n" + "1\t1\t2\n" * 300 + f"2\t{dose}\t3\n3\t1\t{weight}\n"
    assert load(content, columns=columns)["dose"].iloc[-2] == expected


def test_a_late_comma_with_nothing_to_settle_it(load):
    with pytest.raises(DataError, match=r"'1,234' \(line 302\).*decimal="):
        load("id\tdose\n" + "1\t1\n" * 300 + "2\t1,234\n")


def test_missing_code_with_a_decimal_comma(load):
    assert load("g;x\na;0,5\nb;-9,9\n", na=["-9,9"])["x"].isna().tolist() == [False, True]


@pytest.mark.parametrize(
    "content",
    [
        '"g" "x"\n"1" "a b" 0.5\n"2" "c, d" NA\n"3" "e" 2\n',
        '"g" "x"\n"1" "a b" 0,5\n"2" "c, d" NA\n"3" "e" 2,0\n',
        '"g","x"\n"Ann","a b",0.5\n"Bo","c, d",NA\n"Cy","e",2\n',
        "g\tx\nAnn\ta b\t0.5\nBo\tc, d\tNA\nCy\te\t2\n",
        "g x\n1 a 0.5\n2 c NA\n3 e 2\n",
    ],
)
def test_row_names_of_write_table(load, content):
    frame = load(content)
    assert frame.columns[0] == "column1"
    np.testing.assert_equal(frame["x"].tolist(), [0.5, np.nan, 2])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('"x"\n"1" 0.5\n"2" 2\n', [0.5, 2]),
        ('"g"\t"x"\n"Ann"\t"a"\tNA\n"Bo"\t"c"\t2\n', [np.nan, 2]),
        ('"g"\t"x"\n"Ann"\t"a"\tTRUE\n"Bo"\t"c"\tFALSE\n', [True, False]),
        ('"w" "x"\n1,5 0,5\n2,5 1,5\n', [0.5, 1.5]),
    ],
)
def test_other_shapes_of_write_table(load, content, expected):
    np.testing.assert_equal(load(content)["x"].tolist(), expected)


@pytest.mark.parametrize("sep", [" ", ",", "\t", ";"])
@pytest.mark.parametrize("above", [0, 300])
@pytest.mark.parametrize("quote", ['\\"', '""'])
@pytest.mark.parametrize(
    "labels",
    [['q"z'], ['5" disk, "big"'], ['end"', 'end"'], ["C:\\a\\", "b"], ["C:\\a\\", 'q"z']],
    ids=str,
)
def test_a_quote_in_a_label_is_escaped_or_doubled(load, sep, above, quote, labels):
    labels = ["a"] * above + labels
    cells = [label.replace('"', quote) for label in labels]
    rows = [f'"{k + 1}"{sep}"{cell}"{sep}0.5\n' for k, cell in enumerate(cells)]
    assert load(f'"g"{sep}"x"\n' + "".join(rows))["g"].tolist() == labels


def test_csv_keeps_a_backslash_before_a_doubled_quote(load):
    assert load('g,x\n"a\\""b",1\n"c\\""",2\n')["g"].tolist() == ['a\\"b', 'c\\"']


@pytest.mark.parametrize("quote", ["", '"'])
def test_the_half_of_a_time_is_not_taken_for_row_names(load, quote):
    rows = [f"{quote}{k}{quote} 0.5 2020-01-01 0{k}:00:00\n" for k in range(1, 4)]
    with pytest.raises(DataError, match="line 2 has 4 cells.*put quotes"):
        load('"id" "x" "time"\n' + "".join(rows))


@pytest.mark.parametrize("above", [1, 300])
def test_statas_kinds_of_missing_value(load, above):
    frame = load("kids,wage\n" + "2,0.5\n" * above + ".a,.z\n")
    assert frame.dtypes.eq(float).all() and frame.iloc[-1].isna().all()


def test_unquoted_decimal_commas_are_not_taken_for_row_names(load):
    with pytest.raises(DataError, match="line 2 has 3 cells.*R's row names"):
        load("id,x\n1,2,5\n2,3,5\n3,4,5\n")


@pytest.mark.parametrize("sep", [" ", ",", "\t", ";"])
@pytest.mark.parametrize("above", ["", "A survey, in two waves\n"])
def test_savetxt(tmp_path, sep, above):
    path, rows = tmp_path / "array.txt", [[1, 0.5], [2, np.nan], [3, -2.5]]
    np.savetxt(path, rows, delimiter=sep, header=f"{above}id{sep}x", footer="the end")
    assert_frame_equal(read(path), pd.DataFrame(rows, columns=["id", "x"]))


@pytest.mark.parametrize("suffix", [".gz", ".GZ", ".bz2", ".xz", ".zip", ".zst"])
@pytest.mark.parametrize("copies", [1, 100])
def test_compressed_text(tmp_path, suffix, copies):
    names, rows = CLEAN.split("\n", 1)
    path, content = tmp_path / f"data.csv{suffix}", f"{names}\n{rows * copies}".encode("cp932")
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data.csv", content)
            archive.writestr("__MACOSX/._data.csv", b"\0")
    elif suffix == ".zst":
        path.write_bytes(pytest.importorskip("pyarrow").compress(content, "zstd", asbytes=True))
    else:
        path.write_bytes({".gz": gzip, ".bz2": bz2, ".xz": lzma}[suffix.lower()].compress(content))
    assert_frame_equal(read(path, "cp932"), pd.concat([EXPECTED] * copies, ignore_index=True))
    with pytest.raises(DataError, match="encoding="):
        read(path)


@pytest.mark.parametrize("name", ["data.csv", "data.bin", "data.dta.gz"])
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_binary_file_is_not_blamed_on_its_encoding(tmp_path, name, encoding):
    EXPECTED[["wage"]].to_stata(tmp_path / "data.dta.gz")
    (tmp_path / "data.dta.gz").rename(tmp_path / name)
    with pytest.raises(DataError, match="compressed") as caught:
        read(tmp_path / name, encoding)
    assert "encoding=" not in str(caught.value)


def test_a_binary_file_may_begin_with_text(tmp_path):
    (tmp_path / "data.pdf").write_bytes(b"%PDF-1.4\n" + b"1 0 obj\n" * 900 + bytes(range(256)))
    with pytest.raises(DataError, match="binary file"):
        read(tmp_path / "data.pdf")


LONG = "id,job,wage,pay\n" + "".join(f"{k},j{k % 3},{k}.25,{k - 5}\n" for k in range(300))
ENDINGS = [
    "",
    "00,j1,0.5,-100\n",
    "007,j1,0.5,1\n",
    "9007199254740993,j1,0.5,1\n",
    "1,NA,NA,NA\n",
    "1,j1,.,-\n",
    "1,j1,-99.0,-99\n",
    "1,j1,0.5,1.5\n",
    '1,j1,"1,000.5",1\n',
    '1, "j1",0.5,1\n',
    '1,"j\n1",0.5,1\n2,j1,0.5,1\n',
    "1,J1,0.5,1\n",
    ",,,\n1,j1,0.5,1\n",
    ",\r\n, ,\n1,j1,0.5,1\r\n",
    '1,"j\n,,\n1",0.5,1\n,,,\n' + "2,j1,0.5,1\n" * 300,
    "\n\n",
    "Total,,0.5,1\n",
    "Source: a survey,,,\n",
    "id,job,wage,pay\n1,j1,0.5,1\n",
    "1,j1,0.5\n",
    '1,j1,0.5,"1\n2,j1,0.5,1\n',
    "1,j1,0.5,1\x1a",
    "1,j1,0.5,0x1F\n",
    "1,j1,0.5,0XFFFFF\n",
    "1,j1,0.5,1,\n",
    "1,j1,0.5,-007\n",
    ",,,\n" * 2000,
    "1,j1,TRUE,1\n",
    "1,j1,0.5,\n",
    "1,j1,0.5,1,2\n",
    "1,j\0,0.5,1\n",
    '\n"Source: a\nsurvey"\n',
]


@pytest.mark.parametrize("ending", ENDINGS, ids=lambda ending: repr(ending[:30]))
@pytest.mark.parametrize(
    "options",
    [{}, {"columns": ["wage"]}, {"na": ["-99"]}, {"text": ["id"]}, {"footer": 1}],
    ids=str,
)
def test_libraries_read_a_long_file_as_it_is_read_row_by_row(load, monkeypatch, ending, options):
    check_readers_agree(load, monkeypatch, "Wages\n\n" + LONG + ending, **options)


NAMES, ROWS = LONG.split("\n", 1)
UNTIDY = {
    "rows end with a separator": NAMES + "\n" + ROWS.replace("\n", ",\n"),
    "rows end with several": NAMES + ",\n" + ROWS.replace("\n", ",,,\r\n"),
    "the header ends with one": NAMES + ",\n" + ROWS,
    "all lines end with one": LONG.replace("\n", ",\n"),
    "a space follows each": LONG.replace(",", ", "),
    "lines end with a space": LONG.replace(",", " ").replace("\n", " \n"),
    "empty rows within": LONG.replace("\n250,", "\n,,,\n,,,\n250,"),
    "an empty row first": NAMES + "\n,,,\n" + ROWS,
    "many empty rows below": LONG + ",,,\n" * 2000,
}


@pytest.mark.parametrize("name", UNTIDY)
@pytest.mark.parametrize(
    "ending", ["1,j1,0.5,1,2\n", "1,j1,0.5,\n", "1,j1,0.5\n", '1,j1,0.5,1,"\n']
)
def test_readers_agree_on_an_odd_row_of_an_untidy_file(load, monkeypatch, name, ending):
    ending = ending if "," in UNTIDY[name] else ending.replace(",", " ")
    check_readers_agree(load, monkeypatch, UNTIDY[name] + ending)


def check_readers_agree(load, monkeypatch, content, **options):
    def outcome():
        try:
            frame = load(content, **options)
        except DataError as error:
            return str(error)
        return frame.dtypes.to_dict(), frame.to_csv()

    first = outcome()
    monkeypatch.setattr("panelglm._files._clean.find_spec", lambda name: None)
    assert outcome() == first
    monkeypatch.setattr("panelglm._files._table.WrittenTable.only_data", lambda *_: False)
    assert outcome() == first


@pytest.mark.parametrize("pyarrow", [True, False])
@pytest.mark.parametrize("note", ["", '\n"Source: a survey"\n'])
@pytest.mark.parametrize(
    "sep, decimal, newline", [(",", ".", "\n"), (";", ",", "\r\n"), (" ", ".", "\r")]
)
def test_a_clean_file_is_not_read_row_by_row(
    load, monkeypatch, sep, decimal, newline, note, pyarrow
):
    if not pyarrow:
        monkeypatch.setattr("panelglm._files._clean.find_spec", lambda name: None)
    monkeypatch.delattr("panelglm._files._table.WrittenTable.from_rows")
    frame = pd.DataFrame({"id": np.arange(500), "x": np.random.default_rng(0).normal(size=500)})
    frame["x"] = frame["x"].round(9)  # older pandas may miss the last of 17 digits
    frame["job"] = ["a, b", "c"] * 250
    frame["day"] = pd.date_range("2020-01-01", periods=500, unit="us")
    content = frame.to_csv(index=False, sep=sep, decimal=decimal, lineterminator=newline)
    assert_frame_equal(load("\ufeff" + content + note), frame, check_exact=True)


@pytest.mark.parametrize("pyarrow", [True, False])
@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_file_is_not_read_row_by_row(load, monkeypatch, name, pyarrow):
    if not pyarrow:
        monkeypatch.setattr("panelglm._files._clean.find_spec", lambda name: None)
    monkeypatch.delattr("panelglm._files._table.WrittenTable.from_rows")
    assert_frame_equal(load(UNTIDY[name]), load(LONG))


@pytest.mark.parametrize(
    ("column", "plain", "written", "expected"),
    [("job", ",j1,", ',"j\n1",', "j 1"), ("wage", ",1.25,", ',"1,001.25",', 1001.25)],
)
def test_quoted_cells_are_not_read_row_by_row(load, monkeypatch, column, plain, written, expected):
    monkeypatch.delattr("panelglm._files._table.WrittenTable.from_rows")
    assert load(LONG.replace(plain, written))[column][1] == expected


@pytest.mark.parametrize("columns", [None, ["wage"]])
def test_a_late_byte_of_another_encoding(load, columns):
    with pytest.raises(DataError, match="encoding="):
        load(LONG + "1,é,0.5,1\n" + ROWS * 2, saved_as="cp1252", columns=columns)


def test_a_frame_outlives_its_large_file(load):
    frame = load(NAMES + "\n" + ROWS * 300)
    expected = pd.concat([load(LONG)] * 300, ignore_index=True)  # which overwrites the file
    assert_frame_equal(frame, expected)


@pytest.mark.parametrize("sep, mark", [(",", "."), (";", ",")])
def test_a_measurement_that_begins_late_is_read_at_once(load, monkeypatch, sep, mark):
    monkeypatch.setattr("panelglm._files._cells._numbers", None)
    content = "id,x\n" + "1,\n" * 300 + "2,0.5\n3,1.234\n4,-99.0\n"
    frame = load(content.replace(",", sep).replace(".", mark), na=["-99"], columns=["x"])
    assert frame["x"].dropna().tolist() == [0.5, 1.234]


def test_the_frame_can_be_edited(load):
    frame = load(LONG)
    frame.loc[0, "id"], frame.loc[0, "wage"] = 7, 0.5
    assert frame.loc[0, ["id", "wage"]].tolist() == [7, 0.5]
