"""Series by term, made quickly: pandas' constructor would take a seventh of a small fit's time."""

import warnings
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from panelglm._design import Floats

_SAMPLE: Any = pd.Series([1.0, 2.0], pd.Index(["a", "b"], dtype=object))


@lru_cache(maxsize=256)
def _index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names, dtype=object)


def term_index(names: tuple[str, ...]) -> pd.Index:
    """A view, so that renaming one fit's index leaves the others alone."""
    return _index(names).view()


def _unchecked(values: Floats, index: pd.Index) -> pd.Series:
    return _SAMPLE._constructor_from_mgr(_SAMPLE._mgr.from_array(values, index), [index])


def _unchecked_works() -> bool:
    """It rests on pandas' internals, which any version may change."""
    try:
        with warnings.catch_warnings(action="error"):
            made = _unchecked(np.array([1.0, 2.0]), _SAMPLE.index)
            return made.equals(_SAMPLE) and made.name is None
    except Exception:
        return False


_IS_QUICK = _unchecked_works()


def by_term(values: Floats, names: tuple[str, ...]) -> pd.Series:
    """The Series takes `values` as its own."""
    if _IS_QUICK and values.shape == (len(names),):
        return _unchecked(values, term_index(names))
    return pd.Series(values, term_index(names), copy=False)
