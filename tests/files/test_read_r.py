"""R's classes of columns, in files built here by the rules of R's serialization, version 2."""

import gzip
import struct

import numpy as np
import pandas as pd
import pytest

from panelglm import read
from panelglm._errors import DataError

pytest.importorskip("rdata")
NA_INTEGER, LATIN_1, UTF_8 = -(2**31), 4, 8


def ints(*values):
    return struct.pack(f">{len(values)}i", *values)


def string(text, flag=UTF_8):
    if text is None:
        return ints(9, -1)
    raw = text.encode("utf-8" if flag == UTF_8 else "latin-1")
    return ints(9 | flag << 12, len(raw)) + raw


def pairlist(members):
    cells = [ints(0x402, 1) + string(name) + encode(value) for name, value in members.items()]
    return b"".join(cells) + ints(254)


def vector(kind, items, attributes):
    flags = kind | 0x200 * bool(attributes) | 0x100 * ("class" in attributes)
    return ints(flags, len(items)) + b"".join(items) + (pairlist(attributes) if attributes else b"")


def encode(values, classes=(), **attributes):
    if isinstance(values, bytes):
        return values
    attributes |= {"class": classes} if classes else {}
    kind, item = {
        float: (14, struct.Struct(">d").pack),
        int: (13, ints),
        bool: (10, ints),
        str: (16, string),
        bytes: (19, bytes),
    }[type(values[0])]
    return vector(kind, [*map(item, values)], attributes)


def frame(rows, **columns):
    attributes = {"names": [*columns], "row.names": [NA_INTEGER, -rows]}
    return encode([*map(encode, columns.values())], ["data.frame"], **attributes)


@pytest.fixture
def load(tmp_path):
    def write_and_read(content, **options):
        workspace = isinstance(content, dict)
        path = tmp_path / ("data.RData" if workspace else "data.rds")
        start = b"RDX2\n" * workspace + b"X\n" + ints(2, 0x40500, 0x20300)
        path.write_bytes(gzip.compress(start + (pairlist(content) if workspace else content)))
        return read(path, **options)

    return write_and_read


def integer64(*values):
    return vector(14, [struct.pack(">q", value) for value in values], {"class": ["integer64"]})


LABELLED = ["haven_labelled_spss", "haven_labelled", "vctrs_vctr"]
DAY, NOON = pd.Timestamp("2020-01-02"), pd.Timestamp("2020-01-02 12:00")
BROKEN_DOWN = [[0.0, np.nan], *([part, NA_INTEGER] for part in (0, 12, 2, 0, 120))]
COLUMNS = {
    "integer": (encode([7, NA_INTEGER]), [7, None]),
    "logical": (encode([True, NA_INTEGER]), [True, None]),
    "text": (encode(["é", None]), ["é", None]),
    "factor": (encode([2, NA_INTEGER], ["factor"], levels=["b", "a"]), ["a", None]),
    "shared level": (encode([2, 1], ["factor"], levels=["a", "a"]), ["a (2)", "a (1)"]),
    "NA as a level": (encode([2, 1], ["factor"], levels=["a", None]), ["NA", "a"]),
    "integer64": (integer64(2**53 + 1, -3), [2**53 + 1, -3]),
    "missing integer64": (integer64(2**53 + 1, -(2**63)), [2**53 + 1, None]),
    "missing code": (encode([1.0, -99.0], LABELLED, na_values=[-99.0, -98.0]), [1, None]),
    "missing integer code": (encode([1, -99], LABELLED, na_values=[-99]), [1, None]),
    "missing text code": (encode(["a", "?"], LABELLED, na_values=["?"]), ["a", None]),
    "missing range": (encode([89.0, 90.0], LABELLED, na_range=[90.0, np.inf]), [89, None]),
    "integer range": (encode([90, NA_INTEGER], LABELLED, na_range=[90, 99]), [None, None]),
    "Date": (encode([18263.0, np.nan], ["Date"]), [DAY, None]),
    "infinite Date": (encode([18263.0, np.inf], ["Date"]), [DAY, None]),
    "IDate": (encode([18263, NA_INTEGER], ["IDate", "Date"]), [DAY, None]),
    "POSIXct": (encode([1577966400.0, np.nan], ["POSIXct", "POSIXt"]), [NOON, None]),
    "zone": (encode([1577890800.0, 1577934000.0], ["POSIXct"], tzone=["Asia/Tokyo"]), [DAY, NOON]),
    "POSIXlt": (encode([*map(encode, BROKEN_DOWN)], ["POSIXlt", "POSIXt"]), [NOON, None]),
    "scaled": (encode([-0.5, 0.5], dim=[2, 1], **{"scaled:center": [3.0]}), [-0.5, 0.5]),
    "named": (encode([1.5, 2.5], names=["a", "b"]), [1.5, 2.5]),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_is_read_by_its_class(load, kind):
    column, expected = COLUMNS[kind]
    assert [None if pd.isna(v) else v for v in load(frame(2, x=column))["x"]] == expected


@pytest.mark.filterwarnings("error")
def test_rs_own_missing_number_draws_no_warning(load):
    missing = [bytes.fromhex("7ff00000000007a2")]
    found = load(frame(1, x=vector(14, missing, {}), day=vector(14, missing, {"class": ["Date"]})))
    assert np.log(found["x"]).isna().all() and found["day"].isna().all()


def test_a_matrix_or_frame_within_gives_several_columns(load):
    named = encode([1.0, 2.0, 3.0, 4.0], dim=[2, 2], dimnames=[ints(254), encode(["a", "b"])])
    found = load(frame(2, m=named, p=encode([5, 6, 7, 8], dim=[2, 2]), f=frame(2, z=[9, 0])))
    expected = {"m.a": [1, 2], "m.b": [3, 4], "p.1": [5, 6], "p.2": [7, 8], "f.z": [9, 0]}
    assert found.to_dict("list") == expected


def test_other_objects_of_a_workspace_are_left_alone(load):
    function = ints(0x403, 253, 254, 254)  # function() NULL
    objects = {"f": function, "first": frame(1, x=[1.5]), "seed": [1, 2]}
    assert load(objects)["x"].tolist() == [1.5]
    objects["second"] = frame(1, x=[2.5])
    with pytest.raises(DataError, match="sheet= to one of 'first', 'second'"):
        load(objects)
    assert load(objects, sheet="second")["x"].tolist() == [2.5]


def test_a_named_list_of_frames(load):
    frames = encode([frame(1, x=[1.5]), frame(1, x=[2.5])], names=["a", "b"])
    assert load(frames, sheet="b")["x"].tolist() == [2.5]


def test_only_unmarked_text_needs_its_encoding(load):
    marked, unmarked = (frame(1, x=vector(16, [string("é", flag)], {})) for flag in (LATIN_1, 0))
    assert load(marked)["x"].tolist() == load(unmarked, encoding="cp1252")["x"].tolist() == ["é"]
    with pytest.raises(DataError, match="encoding="), pytest.warns(UserWarning):
        load(unmarked)
