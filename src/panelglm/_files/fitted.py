"""Read a second file, so that its ids and levels are spelt as a fit knows them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from panelglm._errors import DataError, PanelGLMWarning, warn
from panelglm._files import read_with
from panelglm._files._options import FileOptions
from panelglm._files._spelling import fold_letters, fold_width, level_key, to_number
from panelglm._formula.values import level_name

_WHOLE = re.compile(r"(-?)0*([0-9]+)(?:\.0*)?")
# Just as `level_name` writes a date, which leaves out midnight and a fraction of zero.
_DATE_NAME = re.compile(r"\d{4}-\d\d-\d\d(?: (?!00:00:00$)\d\d:\d\d:\d\d(?:\.(?!0{6})\d{6})?)?")


def are_words(levels: Sequence[Any]) -> bool:
    """A saved fit holds dates by name, but a file may spell them in any way."""
    return isinstance(levels[0], str) and not all(_DATE_NAME.fullmatch(str(v)) for v in levels)


def read_like(
    path: str | os.PathLike[str], options: FileOptions, fitted: Mapping[str, Sequence[Any]]
) -> pd.DataFrame:
    """`fitted` has the known levels by column. Columns in `options.text` stay as written."""
    worded = [name for name, levels in fitted.items() if are_words(levels)]
    frame = read_with(path, replace(options, text=(*options.text, *worded)))
    for name, levels in fitted.items():
        if name not in frame or options.is_text(name):
            continue
        if isinstance(levels[0], str) or pd.api.types.infer_dtype(frame[name]) == "string":
            codes, spellings = pd.factorize(frame[name])
            labels = _respell(name, spellings.tolist(), levels, options)
            frame[name] = np.array([*labels, None], object)[codes]
    return frame


def _loosely(value: Any, decimal: str) -> object:
    """What is left of a label without its letter case, or of a number without its format."""
    text = fold_width(str(value))
    if whole := _WHOLE.fullmatch(text):  # not through a float, which would merge long ids
        return int(whole[1] + whole[2][:4000])
    number = to_number(text, decimal if isinstance(value, str) else ".")
    return level_key(text) if number is None else number


def _respell(
    name: str, spellings: list[Any], levels: Sequence[Any], options: FileOptions
) -> list[Any]:
    decimal = options.decimal or "."
    same = {fold_width(str(level)): level for level in levels} | {str(v): v for v in levels}
    alike: dict[object, list[Any]] = {}
    for level in levels:
        alike.setdefault(_loosely(level, decimal), []).append(level)
    labels, guesses = [], []
    unseen: dict[str, str] = {}
    for spelling in (level_name(v) if isinstance(v, datetime) else str(v) for v in spellings):
        text = fold_width(spelling)
        near = alike.get(_loosely(spelling, decimal), [])
        if spelling in same or text in same:
            labels.append(same.get(spelling, same.get(text)))
        elif not text or text in options.missing():
            labels.append(None)
        elif not near:
            labels.append(unseen.setdefault(text, fold_letters(spelling)))
        elif len(near) == 1:
            labels.append(near[0])
            guesses.append(f"{spelling!r} as {near[0]!r}")
        else:
            raise DataError(
                f"{name!r} has {spelling!r}, which may be the fitted {near[0]!r} or {near[1]!r}; "
                f"correct it, or take the column as written with text=[{name!r}]."
            )
    if guesses:
        warn(
            PanelGLMWarning(
                f"In {name!r}, {len(guesses)} spelling(s) are read as fitted levels, such as "
                f"{guesses[0]}; to keep them apart, give text=[{name!r}]."
            )
        )
    return labels
