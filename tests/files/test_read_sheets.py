"""Workbooks, and the notes that stand above their tables."""

import csv
import zipfile

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from panelglm import read
from panelglm._errors import DataError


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
    expected = {"id": ["01", "001", "02"], "job": ["None", "サービス", "None"]}
    expected |= {"wage": [1.5, np.nan, -2.25], "pay": [1200, 980, 1250000]}
    assert_frame_equal(read(path, decimal="."), pd.DataFrame(expected))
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


def ods_cell(text="", rows=1, copies=1, tag="table-cell"):
    counts = f'table:number-rows-spanned="{rows}" table:number-columns-repeated="{copies}"'
    if not text:
        return f"<table:{tag} {counts}/>"
    return f'<table:{tag} {counts} office:value-type="string"><text:p>{text}</text:p></table:{tag}>'


def ods_row(*cells, copies=1):
    start = f'<table:table-row table:number-rows-repeated="{copies}">'
    return f"{start}{ods_cell(copies=2)}{''.join(cells)}{ods_cell(copies=16000)}</table:table-row>"


def write_ods(path, **sheets):
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ["office", "table", "text"]
    )
    tables = "".join(
        f'<table:table table:name="{name}">{"".join(rows)}</table:table>'
        for name, rows in sheets.items()
    )
    body = f"<office:body><office:spreadsheet>{tables}</office:spreadsheet></office:body>"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml", f"<office:document-content {spaces}>{body}</office:document-content>"
        )


def test_merged_cells_of_an_ods_sheet(tmp_path):
    pytest.importorskip("python_calamine")
    covered, names = ods_cell(tag="covered-table-cell"), map(ods_cell, ["id", "firm", "x"])
    top = [ods_row(copies=3), ods_row(*names)]
    merged = [
        ods_row(ods_cell("a", rows=3, copies=2), ods_cell("1")),
        ods_row(covered, covered, ods_cell("2"), copies=2),
        "<table:table-row-group>",
        ods_row(ods_cell("b", rows=2), ods_cell("c"), ods_cell("3")),
        ods_row(ods_cell("hidden", tag="covered-table-cell"), ods_cell(), ods_cell("4")),
        "</table:table-row-group>",
        ods_row(copies=1_000_000),
    ]
    gaps = [ods_row(ods_cell(unit, copies=2), ods_cell("1")) for unit in ["a", "", "b"]]
    write_ods(path := tmp_path / "data.ods", first=top + merged, gaps=top + gaps, last=top + merged)
    for sheet in ["first", "last"]:
        expected = {"id": [*"aaabb"], "firm": [*"aaac", "none"], "x": [1, 2, 2, 3, 4]}
        assert read(path, sheet=sheet).fillna("none").to_dict("list") == expected
    assert read(path, sheet="gaps")["id"].isna().tolist() == [False, True, False]


def test_an_ods_merge_ends_at_the_next_value(tmp_path):
    """pandas gives a merge the number of its last row for a span."""
    pytest.importorskip("python_calamine")
    ids = [ods_cell("a", rows=3), ods_cell(), ods_cell("b"), ods_cell("c", rows=6), ods_cell()]
    rows = [ods_row(cell, ods_cell("1")) for cell in ids]
    write_ods(tmp_path / "data.ods", only=[ods_row(ods_cell("id"), ods_cell("x")), *rows])
    assert read(tmp_path / "data.ods")["id"].tolist() == [*"aabcc"]


TABLE = [["id", "job", "wage"], [1, "a", 10], [2, "b", 20], [3, "a", 30]]
FACTS = [["Source", "A survey"], ["Year", 2020], ["Unit", "Euro"]]


@pytest.fixture(params=[".xlsx", ".csv"])
def load(request, tmp_path):
    def write_and_read(rows, **options):
        path = tmp_path / f"data{request.param}"
        if request.param == ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(rows)
        else:
            book = pytest.importorskip("openpyxl").Workbook()
            for row in rows:
                book.active.append(row)
            book.save(path)
        return read(path, **options)

    return write_and_read


@pytest.mark.parametrize(
    "notes",
    [
        FACTS,
        [*FACTS, []],
        [["Wages"], [], *FACTS, [], ["In euros"]],
        [[f"Note {k}"] for k in range(20)],
        [[f"Note {k}", "See below"] for k in range(20)],
    ],
)
def test_notes_above_the_table_are_left_out(load, notes):
    assert_frame_equal(load([*notes, *TABLE]), pd.DataFrame(TABLE[1:], columns=TABLE[0]))


@pytest.mark.parametrize(
    "notes",
    [
        [[*fact, "checked"] for fact in FACTS],
        [*([*fact, "checked"] for fact in FACTS), []],
        [["year", "place", "rate"], [2020, "here", 5], []],
    ],
)
def test_notes_as_wide_as_the_table_need_the_header_named(load, notes):
    with pytest.raises(DataError, match=f"header={len(notes) + 1} if"):
        load([*notes, *TABLE])
    assert load([*notes, *TABLE], header=len(notes) + 1)["wage"].tolist() == [10, 20, 30]
