"""Formats that store their types: Parquet, Feather, Stata, SPSS and SAS."""

import sys

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import panelglm as pg
from panelglm import read
from panelglm._errors import DataError


@pytest.mark.parametrize(
    "suffix", [".xlsx", ".parquet", ".dta", ".sav", ".rds", ".feather", ".xpt", ".sas7bdat"]
)
def test_absent_or_damaged_file(tmp_path, suffix):
    path = tmp_path / f"data{suffix}"
    with pytest.raises(DataError, match="cannot be read"):
        read(path)
    path.write_text("id,x\n1,2\n", encoding="utf-8")
    with pytest.raises(pg.PanelGLMError, match="cannot be read|install"):
        read(path)


def test_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    (tmp_path / "data.dta").touch()
    with pytest.raises(pg.PanelGLMError, match=r"panelglm\[files\]"):
        read(tmp_path / "data.dta")


ORDER = ["low", "mid", "high"]
GRADES = ["high", "low", "mid"]


@pytest.mark.parametrize("suffix", [".parquet", ".feather", ".dta", ".sav", ".rds", ".rda"])
def test_level_order_is_kept(tmp_path, suffix):
    path = tmp_path / f"data{suffix}"
    frame = pd.DataFrame({"id": ["01", "001", "01 "], "x": [0.5, np.nan, 2.0]}).astype(
        {"id": object}
    )
    frame["grade"] = pd.Categorical(GRADES, ORDER, ordered=True)
    if suffix == ".parquet":
        pytest.importorskip("pyarrow")
        frame.set_index("id").to_parquet(path)
    elif suffix == ".feather":
        pytest.importorskip("pyarrow")
        frame.to_feather(path)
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


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize("twin", ["Lake", "Lake ", "Ｌａｋｅ"])
def test_codes_that_share_a_label_stay_apart(tmp_path, suffix, twin):
    write, path = (
        getattr(pytest.importorskip("pyreadstat"), f"write_{suffix}"),
        tmp_path / f"a.{suffix}",
    )
    labels = {"id": {1: "Lake", 2: "Clay", 3: twin}}
    write(pd.DataFrame({"id": [3, 1, 2, 3]}), str(path), variable_value_labels=labels)
    found = read(path)["id"]
    assert list(found.cat.categories) == ["Lake (1)", "Clay", "Lake (3)"]
    assert found.cat.codes.tolist() == [2, 0, 1, 2]
    assert read(path, labels=False)["id"].tolist() == [3, 1, 2, 3]


def test_missing_codes_that_spss_declares(tmp_path):
    frame = pd.DataFrame({"x": [1.0, -99, 2], "z": [1.0, 98, 99], "s": ["a", "?", "b"]})
    declared = {"x": [-99], "z": [{"lo": 90, "hi": 99}], "s": ["?"]}
    pytest.importorskip("pyreadstat").write_sav(
        frame, str(tmp_path / "a.sav"), missing_ranges=declared
    )
    assert read(tmp_path / "a.sav", labels=False).isna().sum().tolist() == [1, 2, 1]


def test_sas_transport_file(tmp_path):
    frame = pd.DataFrame({"x": [0.5, np.nan, 0], "job": ["a", "b", "a"]})
    pytest.importorskip("pyreadstat").write_xport(frame, str(tmp_path / "a.xpt"))
    assert_frame_equal(read(tmp_path / "a.xpt"), frame)
    assert list(read(tmp_path / "a.xpt", columns=["job"])) == ["job"]


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_index_of_consecutive_ids_is_a_column(tmp_path, suffix):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"x": [0.5, 1.5]}, pd.RangeIndex(101, 103, name="id"))
    getattr(frame, f"to_{suffix}")(tmp_path / f"a.{suffix}")
    assert read(tmp_path / f"a.{suffix}").to_dict("list") == {"x": [0.5, 1.5], "id": [101, 102]}
    assert read(tmp_path / f"a.{suffix}", columns=["id"])["id"].tolist() == [101, 102]


@pytest.mark.parametrize("step", [1, -1])
def test_a_folder_whose_index_is_consecutive_in_some_files(tmp_path, step):
    pytest.importorskip("pyarrow")
    indexes = [pd.RangeIndex(1, 4), pd.Index([5, 9, 10]), pd.RangeIndex(20, 26, 2)][::step]
    for k, ids in enumerate(indexes):
        pd.DataFrame({"x": ids / 2}, ids.rename("id")).to_parquet(tmp_path / f"{k}.parquet")
    found = read(tmp_path)
    assert found["id"].tolist() == (2 * found["x"]).tolist() == [*np.concatenate(indexes)]


def folder_of(folder, *parts, ordered=True):
    pytest.importorskip("pyarrow")
    for k, levels in enumerate(parts):
        grades = pd.Categorical(levels[::-1], levels, ordered=ordered)
        pd.DataFrame({"grade": grades}).to_parquet(folder / f"{k}.parquet")
    return folder


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("parts", [(["low", "high"], ORDER), (["mid", "high"], ["low", "mid"])])
def test_a_folder_keeps_the_order_of_levels_that_a_file_lacks(tmp_path, parts, ordered):
    found = read(folder_of(tmp_path, *parts, ordered=ordered))["grade"]
    assert found.dtype.ordered == ordered and list(found.cat.categories) == ORDER
    assert found.tolist() == [*parts[0][::-1], *parts[1][::-1]]


@pytest.mark.parametrize("other", [["low", "high"], ["mid", "low"]])
def test_a_folder_that_does_not_settle_the_order(tmp_path, other):
    with pytest.raises(DataError, match="order of the levels of 'grade'.*text="):
        read(folder_of(tmp_path, ["low", "mid"], other))
    assert read(tmp_path, text=["grade"])["grade"].tolist() == ["mid", "low", *other[::-1]]


def test_partition_keys(tmp_path):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame(
        {"year": [9, 10, 10], "grade": pd.Categorical(GRADES, ORDER, True), "x": 0.5}
    )
    frame.to_parquet(tmp_path / "years", partition_cols=["year"])
    found = read(tmp_path / "years")
    assert found["year"].sort_values().tolist() == [9, 10, 10]
    assert list(found["grade"].cat.categories) == ORDER
    frame.to_parquet(tmp_path / "grades", partition_cols=["grade"])
    with pytest.raises(DataError, match="order of the levels of 'grade'"):
        read(tmp_path / "grades")


@pytest.mark.parametrize("suffix", ["parquet", "ipc"])
def test_files_that_polars_writes(tmp_path, suffix):
    pl, path = pytest.importorskip("polars"), tmp_path / f"a.{suffix}"
    frame = pl.DataFrame(
        {"job": ["a", None, "b"], "grade": pl.Series(GRADES, dtype=pl.Enum(ORDER))}
    )
    getattr(frame, f"write_{suffix}")(path)
    found = read(path)
    assert found["job"].dropna().tolist() == ["a", "b"]
    assert found["grade"].tolist() == GRADES and list(found["grade"].cat.categories) == ORDER


@pytest.mark.parametrize("holder", ["pandas", "arrow", "dictionary"])
def test_string_views_are_fitted_as_text(holder):
    pa = pytest.importorskip("pyarrow", "18")
    views = pa.array(["b", "a", "b", "a", None], pa.string_view())
    if holder == "dictionary":
        views = pa.DictionaryArray.from_arrays([1, 0, 1, 0, None], pa.array(["a", "b"], views.type))
    data = pa.table({"y": [4.0, 1, 6, 3, 9], "s": views})
    fit = pg.fit("y ~ s", data if holder == "arrow" else data.to_pandas(types_mapper=pd.ArrowDtype))
    assert fit.coef.tolist() == pytest.approx([2, 3])


def test_a_parquet_frame_can_be_edited(tmp_path):
    pytest.importorskip("pyarrow")
    pd.DataFrame({"x": [0.5, 1.5]}).to_parquet(tmp_path / "a.parquet")
    frame = read(tmp_path / "a.parquet")
    frame.loc[0, "x"] = 2.5
    assert frame["x"].tolist() == [2.5, 1.5]
