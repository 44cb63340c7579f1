"""The quick way to a Series gives what pandas' constructor would."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_series_equal

from panelglm._results import series


@pytest.mark.parametrize("names", [(), ("x",), ("(Intercept)", "x", "z")])
def test_a_series_by_term_is_an_ordinary_one(names):
    values = np.arange(len(names), dtype=float)
    made, expected = (
        series.by_term(values.copy(), names),
        pd.Series(values, pd.Index(names, object)),
    )
    assert_series_equal(made, expected)
    assert_series_equal(pickle.loads(pickle.dumps(made)), expected)
    made["new"] = expected["new"] = 7.0
    made.name = made.index.name = expected.name = expected.index.name = "edited"
    assert_series_equal(made, expected)
    assert series.by_term(values, names).index.name is None


def test_other_internals_are_noticed(monkeypatch):
    monkeypatch.setattr(pd.Series, "_constructor_from_mgr", None, raising=False)
    assert not series._unchecked_works()
