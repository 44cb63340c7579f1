"""Written dates become dates, or the error says what is in doubt."""

import numpy as np
import pandas as pd
import pytest

import panelglm as pg
from panelglm import read
from panelglm._errors import DataError

DAYS = pd.to_datetime(["2020-10-02", "2019-12-31", "2020-02-10"])


def load(folder, days, **options):
    path = folder / "data.csv"
    pd.DataFrame({"day": days, "y": np.arange(len(days)) ** 2}).to_csv(path, index=False)
    return read(path, **options)


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m/%d/%y"]
    + ["%d%b%Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y", "%Y-%m-%dT00:00:00Z"]
    + ["%d%b%Y:00:00:00", "%m/%d/%Y 12:00 AM"],
)
def test_every_spelling_gives_the_same_dates(tmp_path, spelling):
    assert load(tmp_path, DAYS.strftime(spelling))["day"].tolist() == DAYS.tolist()


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["2020年1月5日", "2020/1/5", "5th Jan 2020", " 2020-01-05"], ["2020-01-05"] * 4),
        (["Feb 2020", "Feb-20", "2/2020", "2020m2"], ["2020-02-01"] * 4),
        (["2020-01-05 1:30 pm", "2020-01-05T15:30:00+02:00"], ["2020-01-05 13:30"] * 2),
        (["2020-10", "2020-9"], ["2020-10-01", "2020-09-01"]),
        (["2020w2", "2020w10", "2019w52"], ["2020-01-08", "2020-03-04", "2019-12-24"]),
        (["Q1 2020", "q4-2019"], ["2020-01-01", "2019-10-01"]),
        (["2020-01-05", "NA", ".", ""], ["2020-01-05", None, None, None]),
        (["01/01/2020", "01/01/2021"], ["2020-01-01", "2021-01-01"]),
    ],
)
def test_mixed_spellings_months_and_times(tmp_path, written, expected):
    assert load(tmp_path, written)["day"].tolist() == pd.to_datetime(expected).tolist()


@pytest.mark.skipif(pd.__version__ < "3", reason="Older pandas parses the years 1677 to 2262 only.")
def test_a_date_that_stands_for_no_end(tmp_path):
    days = load(tmp_path, ["2020-01-05", "9999-12-31 23:59:59", "1600-01-01"])["day"]
    assert days.dt.year.tolist() == [2020, 9999, 1600]


def test_levels_sort_by_time(tmp_path):
    frame = load(tmp_path, DAYS.repeat(2).strftime("%d %b %Y"))
    fit = pg.fit("y ~ factor(day)", frame)
    assert list(fit.coef.index[1:]) == ["factor(day)2020-02-10", "factor(day)2020-10-02"]


@pytest.mark.parametrize(
    ("written", "order", "expected"),
    [("01/02/2024", "dmy", "2024-02-01"), ("01/02/2024", "mdy", "2024-01-02")]
    + [("24/01/15", "ymd", "2024-01-15"), ("24/01/15", "dmy", "2015-01-24")],
)
def test_day_or_month_in_doubt(tmp_path, written, order, expected):
    with pytest.raises(DataError, match=rf"\(line 2\).*day, month.*date_order='{order}'"):
        load(tmp_path, [written])
    assert load(tmp_path, [written], date_order=order)["day"][0] == pd.Timestamp(expected)
    assert load(tmp_path, [written], text=["day"])["day"][0] == written


@pytest.mark.parametrize("bad", ["31/02/2020", "01/25/2020", "unknown"])
def test_a_cell_that_is_no_date_is_located(tmp_path, bad):
    with pytest.raises(DataError, match=rf"'{bad}' \(line 4\)"):
        load(tmp_path, ["13/01/2020", "14/01/2020", bad])


@pytest.mark.parametrize(
    "codes",
    [["2010-11", "2011-12"], ["40-17-23", "41-55-99"], ["1.2.3", "1.2.10"], ["May", "June"]]
    + [["SEPT10", "MARCH11"], ["1/2", "3/4"]],
)
def test_codes_stay_text(tmp_path, codes):
    assert load(tmp_path, codes)["day"].tolist() == codes


def test_times_that_differ_below_a_microsecond_stay_apart(tmp_path):
    texts = [f"2020-01-01 00:00:00.00000000{k}" for k in range(3)]
    assert load(tmp_path, texts)["day"].tolist() == texts
    with pytest.raises(DataError, match=r"line 4.*text="):
        load(tmp_path, ["2020-01-01", "2020-01-02", texts[1]])
    assert load(tmp_path, ["2020-01-01 00:00:00.000001000"])["day"][0].microsecond == 1
