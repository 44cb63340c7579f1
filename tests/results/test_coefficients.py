import pickle

import numpy as np
import pandas as pd
import pytest

from panelglm._results import coefficients


@pytest.mark.parametrize("internals", [True, False])
def test_series_by_term_are_those_of_the_public_constructor(internals, monkeypatch):
    if not internals:
        monkeypatch.setattr(coefficients, "_SERIES", object())
    names = ("(Intercept)", "x")
    expected = pd.Series([1.0, np.nan], pd.Index(names, dtype=object))
    edited, made = (coefficients.by_term(np.array([1.0, np.nan]), names) for _ in range(2))
    edited["x"], edited.name, edited.index.name, edited.attrs["unit"] = 2.0, "b", "term", "m"
    assert edited.tolist() == [1.0, 2.0]
    assert not made.attrs
    pd.testing.assert_series_equal(made, expected)
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(made)), expected)
