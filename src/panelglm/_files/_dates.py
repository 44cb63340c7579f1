"""Recognise written dates, and settle which number is the day."""

import re
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from functools import reduce

import pandas as pd

from panelglm._errors import DataError

_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:tember|t)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th)?", r"(?:\d\d)?\d\d"
_SHAPES = [
    r"\d{4}(?:[-/]|\. ?)\d\d?(?:[-/]|\. ?)\d\d?|\d{4}年 ?\d\d?月(?: ?\d\d?日)?",
    rf"\d\d?[-/]\d\d?[-/]{_YEAR}|\d\d?\. ?\d\d?\. ?\d{{4}}|\d\d\.\d\d\.\d\d",
    rf"(?:{_DAY}|\d{{4}})[-/. ]*{_MONTH}[-/., ]*{_YEAR}|{_MONTH}[-/. ]+{_DAY}[-/, ]+{_YEAR}",
    rf"{_MONTH}(?:[-/., ]*\d{{4}}|-\d\d)|\d\d?/(?:19|20)\d\d|(?:19|20)\d\dm\d\d?",  # months
    r"q[1-4][-/ ]?(?:19|20)\d\d|(?:19|20)\d\d(?-i:w)(?:[1-4]\d|5[0-3]|0?[1-9])",
]
# Times finer than a microsecond do not match, since rounding could merge them.
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d{1,6}0*)?)?(?: ?[ap]m)?(?: ?(?:z|utc|[-+][\d:]+))?"
_DATE = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?({'|'.join(_SHAPES)})(?:[t :,]+({_CLOCK}))?",
    re.IGNORECASE,
)
_YEAR_MONTH = re.compile(r"(?:19|20)\d\d[-/](?:0?[1-9]|1[0-2])")
_CERTAIN = ["%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y"]
_CERTAIN += ["%Y %m", "%m %Y", "%b %Y", "%b %y"]
ORDERS = {"dmy": ["%d %m %Y", "%d %m %y"], "mdy": ["%m %d %Y", "%m %d %y"], "ymd": ["%y %m %d"]}


def to_dates(
    name: str, texts: dict[int, str], order: str | None, cite: Callable[[int], str]
) -> dict[int, object] | None:
    """The time that each text stands for, by code; None unless most of them are dates."""
    # 2011-12 may be a season, and sorts by time as text; 2011-9 beside it does not.
    if all(map(_YEAR_MONTH.fullmatch, texts.values())) and len({*map(len, texts.values())}) > 1:
        texts = {code: f"{text}-1" for code, text in texts.items()}
    matches = {code: match for code, text in texts.items() if (match := _DATE.fullmatch(text))}
    if 3 * len(matches) < 2 * len(texts):
        return None
    found = pd.DataFrame([m.groups() for m in matches.values()], list(matches), dtype=object)
    days = found[0].map({day: _fields(day) for day in found[0].unique()}).reindex(list(texts))
    as_text = f"keep the column as text with text=[{name!r}]"
    stamps = "1970-01-01 " + found[1].fillna("00:00").str.upper()
    clocks = pd.to_datetime(stamps, format="mixed", utc=True, errors="coerce")
    # In nanoseconds the sum would overflow for 9999-12-31, which databases write for "no end".
    since_midnight = (clocks - pd.Timestamp(0, tz="UTC")).dt.as_unit("us")
    certain = _parse(days, _CERTAIN)
    readings = {
        key: certain.fillna(_parse(days, ORDERS[key])) + since_midnight
        for key in ([order] if order else ORDERS)
    }
    first, *others = sorted(readings, key=lambda key: -readings[key].count())
    dates = readings[first]
    if 2 * dates.count() < len(texts) and not order:
        return None  # codes with the shape of dates, such as 40-17-23
    if dates.hasnans:
        raise DataError(
            f"{name!r} has {cite(dates.isna().idxmax())}, which is no date with day and month "
            f"placed as in the others; correct it, give it in na= if it is missing, or {as_text}."
        )
    for other in others:
        if not readings[other].hasnans and (differs := readings[other] != dates).any():
            code = differs.idxmax()
            raise DataError(
                f"{name!r} has {cite(code)}, where the order of day, month and year is ambiguous: "
                f"give date_order={first!r} for {dates[code]:%d %B %Y} or date_order={other!r} "
                f"for {readings[other][code]:%d %B %Y}, or {as_text}."
            )
    return dict(zip(dates.index, dates.to_numpy("M8[us]"), strict=True))


def _fields(day: str) -> str:
    """A date's numbers, and the first letters of its month's name."""
    if day[0] in "Qq":
        return f"{day[-4:]} {3 * int(day[1]) - 2}"
    if "w" in day:  # Stata's weeks count from 1 January
        return f"{date(int(day[:4]), 1, 1) + timedelta(weeks=int(day[5:]) - 1):%Y %m %d}"
    return " ".join(
        part if part.isdigit() else part[:3] for part in re.findall(rf"\d+|{_MONTH}", day.lower())
    )


def _parse(days: pd.Series, formats: Sequence[str]) -> pd.Series:
    parsed = (pd.to_datetime(days, format=form, errors="coerce") for form in formats)
    return reduce(pd.Series.fillna, (dates.dt.as_unit("us") for dates in parsed))
