"""The example data sets match their R originals."""

import pytest

from panelglm._datasets import dataset
from panelglm._errors import DataError


@pytest.mark.parametrize(
    ("name", "shape", "missing"),
    [("males", (4360, 12), {"residence": 1245}), ("wine", (72, 6), {}), ("epil", (236, 9), {})],
)
def test_no_row_or_level_is_lost(name, shape, missing):
    frame = dataset(name)
    assert frame.shape == shape
    assert {column: n for column, n in frame.isna().sum().items() if n} == missing


def test_levels_keep_r_order():
    males, wine = dataset("males"), dataset("wine")
    assert list(males["ethn"].cat.categories) == ["other", "black", "hisp"]
    assert list(males["married"].cat.categories) == ["no", "yes"]
    assert wine["rating"].cat.ordered and not wine["judge"].cat.ordered
    assert wine["rating"].value_counts(sort=False).tolist() == [5, 22, 26, 12, 7]


def test_each_call_gives_a_new_frame():
    changed = dataset("epil")
    changed["y"] = 0
    assert dataset("epil")["y"].iloc[0] == 5


def test_unknown_name_lists_the_choices():
    with pytest.raises(DataError, match="'Males'.*'males', 'wine', 'epil'"):
        dataset("Males")
