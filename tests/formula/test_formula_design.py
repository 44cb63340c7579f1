"""Designs from data, and recipes on new data."""

import contextlib
import json
import pickle
import random

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from panelglm._errors import DataError, PanelGLMError
from panelglm._formula import Recipe, build_design
from panelglm._formula.snapshots import check_shared


@pytest.fixture
def data():
    return pd.DataFrame(
        {
            "y": [0.0, 1, 1, 0, 1, 0],
            "x": [1.0, 2, 6, 3, 5, 10],
            "f": ["b", "a", "B", "a", "b", "b"],
            "id": [7, 7, 7, 3, 3, 3],
            "t": [1, 2, 4, 3, 2, 1],
            "w": [1, 2, 1, 3, 1, 1],
        }
    )


def columns(design):
    return {n: c.tolist() for n, c in zip(design.main.names, design.main.columns, strict=True)}


def made(formula, data, **options):
    return columns(build_design(formula, data, **options)[0])


@pytest.mark.parametrize("edit", [lambda x: x.put(50, 0.5), lambda x: x.sort()])
def test_floats_are_viewed_and_edits_noticed(edit):
    x = np.arange(100.0)[::-1].copy()
    design, recipe = build_design("y ~ x", {"y": np.ones(100), "x": x})
    assert np.shares_memory(design.main.columns[0], x)
    assert x.flags.writeable
    assert not design.main.columns[0].flags.writeable
    check_shared(design)
    edit(x)
    with pytest.raises(DataError, match="'x' has been changed"):
        check_shared(design)


def test_missing_rows_go_after_scale_and_before_levels_and_means(data):
    data.loc[2, "y"] = np.nan
    design, _ = build_design("y ~ scale(x) + f + between(x, id)", data)
    assert design.used.tolist() == [True, True, False, True, True, True]
    found = columns(design)
    assert list(found) == ["scale(x)", "fb", "between(x, id)"]
    assert_allclose(found["scale(x)"], ((data.x - data.x.mean()) / data.x.std())[design.used])
    assert found["between(x, id)"] == [1.5, 1.5, 6, 6, 6]
    subset = build_design("x ~ t", data, subset=design.used)[0]
    assert_array_equal(subset.used, design.used)


def _arrow(frame):
    return pytest.importorskip("pyarrow").Table.from_pandas(frame)


def _polars(frame):
    return pytest.importorskip("polars").from_arrow(_arrow(frame))


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.astype(object),
        lambda d: d.convert_dtypes(),
        lambda d: _arrow(d).to_pandas(types_mapper=pd.ArrowDtype),
        lambda d: d.to_dict("list"),
        lambda d: d.to_dict("series"),
        lambda d: d.set_index(["id", "t"]),
        _arrow,
        _polars,
    ],
)
def test_every_kind_of_table_agrees(data, convert):
    data = pd.concat([data, data], ignore_index=True)
    data["flag"] = pd.Series([True, False, None] + [True] * 9, dtype=object)
    data["c"] = pd.Categorical(["u", "v"] * 6)
    data.loc[0, "x"], data.loc[1, "f"] = np.nan, None
    formula = "y ~ x + f + flag + t + c + (1 | id)"
    design = build_design(formula, convert(data))[0]
    assert design.rows == 9
    assert design.main.names == ("x", "fa", "fb", "flagTRUE", "t", "cv")
    assert columns(design) == made(formula, data)
    assert design.random[0].group.labels.tolist() == [3, 7]


def test_categoricals_keep_their_order(data):
    data["f"] = pd.Categorical(data.f, ["b", "unused", "a", "B"], ordered=True)
    for table in (data, _arrow(data)):
        assert list(made("y ~ f", table)) == ["fa", "fB"]
    design, recipe = build_design("y ~ I(f > 'b') + as.numeric(f)", data)
    assert columns(recipe.apply({"f": ["a"]})) == {'I(f > "b")TRUE': [1], "as.numeric(f)": [3]}


def test_polars_enums_and_structs():
    pl = pytest.importorskip("polars")
    levels = pl.Series(["b", "a"], dtype=pl.Enum(["b", "a"]))
    table = pl.DataFrame({"y": [1, 2], "f": levels, "s": [{"a": 1}] * 2})
    assert made("y ~ f", table) == {"fa": [0, 1]}
    with pytest.raises(DataError, match="lists"):
        build_design("y ~ s", table)


def test_responses(data):
    def response(left, **options):
        return build_design(f"{left} ~ 1", data, **options)[0].response

    assert response("y").levels is None
    assert response("x", categorical=True).levels == ("1", "2", "3", "5", "6", "10")
    assert (response("f").levels, response("f").ordered) == (("B", "a", "b"), False)
    assert response("factor(f, levels = c('b', 'z', 'a', 'B'))").levels == ("b", "a", "B")
    assert response("factor(t)").ordered
    assert response("factor(t)").classes.tolist() == [1, 2, 3, 4]
    assert response("x > 0").levels == ("FALSE", "TRUE")
    assert response("cbind(y, w - y)").second.tolist() == [1, 1, 0, 3, 0, 1]


def test_dot_leaves_out_columns_with_a_role(data):
    assert build_design("y ~ . - f + fe(id)", data, weights="w")[1].formula == "y ~ x + t + fe(id)"
    with pytest.raises(DataError, match="did you mean 'id'"):
        build_design("y ~ . - idd", data)


def test_parts(data):
    design, _ = build_design("y ~ x + offset(t) + (1 | id)", data, two_part=True)
    assert design.parts["zero"].names == ("x",)
    assert_array_equal(design.parts["zero"].offset, data.t)
    design, _ = build_design("y ~ x + offset(t) | 1", data, two_part=True)
    assert (design.parts["zero"].labels, design.parts["zero"].offset) == (("(Intercept)",), None)
    design, _ = build_design("y ~ f - 1", data, force_intercept=True, nominal="~ x")
    assert (design.main.labels, design.parts["nominal"].names) == (
        ("(Intercept)", "fa", "fb"),
        ("x",),
    )


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("(x || id)", [("id", ("(Intercept)", "x"), (1, 1))]),
        ("(0 + x + t | id) + (1 | id)", [("id", ("(Intercept)", "x", "t"), (1, 2))]),
        ("(f | id)", [("id", ("(Intercept)", "fa", "fb"), (3,))]),
        ("(1 | id/f)", [("f:id", ("(Intercept)",), (1,)), ("id", ("(Intercept)",), (1,))]),
    ],
)
def test_random_terms(data, right, expected):
    terms = build_design(f"y ~ {right}", data)[0].random
    assert [(term.group.name, term.matrix.labels, term.blocks) for term in terms] == expected


@pytest.mark.parametrize(
    "ids",
    [
        [5, -2, 5, 9],
        [2**62 + 1, 2**62, 2**62 + 1, 2**62 + 2],
        [1.5, 0.5, 1.5, 2],
        np.array([5, -128, 5, 127], np.int8),
        ["b", "B", "b", "é"],
        pd.to_datetime(["2021", "2020", "2021", "2022"]),
    ],
)
def test_groups_are_numbered_in_sorted_order(ids):
    table = {"y": np.ones(4), "id": ids}
    design, recipe = build_design("y ~ fe(id)", table)
    assert design.absorbed[0].codes.tolist() == [1, 0, 1, 2]
    assert design.absorbed[0].labels.tolist() == sorted(set(ids))
    loaded = Recipe.from_json(json.loads(json.dumps(recipe.to_json())))
    assert loaded.apply(table).absorbed[0].codes.tolist() == [1, 0, 1, 2]


def test_weighted_means_equal_repeated_rows(data):
    formula = "y ~ within(x) * between(f) + I(within(x)^2) + (1 | id)"
    weighted = pd.DataFrame(made(formula, data, weights="w"))
    repeated = pd.DataFrame(made(formula, data.loc[data.index.repeat(data.w)]))
    assert "within(x):between(f)a" in weighted
    assert_allclose(weighted.loc[data.index.repeat(data.w)], repeated, atol=1e-14)


def test_within_of_a_constant_is_exactly_zero(data):
    assert made("y ~ within(I(id/10), id)", data) == {"within(I(id/10), id)": [0] * 6}


def test_lags_follow_time_not_position(data):
    def shifted(term):
        design, _ = build_design(f"y ~ {term}", data, panel=("id", "t"))
        return dict(zip(np.flatnonzero(design.used), design.main.columns[0], strict=True))

    assert shifted("lag(x)") == {1: 1, 3: 5, 4: 10}
    assert shifted("lag(x, 2)") == {2: 2, 3: 10}
    assert shifted("lead(x)") == {0: 2, 4: 3, 5: 5}
    assert shifted("diff(x)") == {1: 1, 3: -2, 4: -5}
    assert build_design("y ~ lag(y)", data, panel=("id", "t"))[0].lagged_response
    with pytest.raises(DataError, match="duplicate.*id = 3, w = 1"):
        build_design("y ~ lag(x)", data, panel=("id", "w"))
    with pytest.raises(DataError, match="whole time steps"):
        build_design("y ~ lag(x)", data.assign(t=data.t / 2), panel=("id", "t"))


@pytest.mark.parametrize(
    ("right", "change", "message"),
    [
        ("x", {"x": [1, 2, np.inf, -np.inf, 1, 1]}, r"x is infinite in 2 rows \(first at row 2\)"),
        ("log(x - 1)", {}, r"log\(x - 1\) is infinite"),
        ("sqrt(x - 2)", {}, r"sqrt\(x - 2\) is not a number"),
        ("I(log(x - 2) > 0)", {}, "not a number"),
        ("x:t", {"x": 1e200, "t": 1e200}, "x:t is infinite"),
        ("x", {"x": np.nan}, "No rows.*x is missing in 6"),
        ("x", {"x": ["1", "2", "3.5", "n/a", "5", "6"]}, "text column.*'n/a'"),
        ("x", {"x": pd.Timestamp("2020-01-01")}, "dates"),
        ("x", {"x": [[1]] * 6}, "lists"),
        ("log(f)", {}, "f must be numeric"),
        ("f", {"f": "a"}, "only one level"),
        ("f + fa", {"fa": 1}, "both be named 'fa'"),
        ("X", {}, "did you mean 'x'"),
        ("poly(y, 2)", {}, "distinct values"),
        ("x", {"w": -1}, "weights must not be negative"),
    ],
)
def test_bad_data(data, right, change, message):
    with pytest.raises(DataError, match=message):
        build_design(f"y ~ {right}", data.assign(**change), weights="w")


def test_bad_tables(data):
    for table, message in [
        (data[:0], "no rows"),
        (data[["y", "x", "x"]], "more than one column"),
        ({"y": [1, 2], "x": [1]}, "same number of rows"),
        ([1, 2], "not list"),
    ]:
        with pytest.raises(DataError, match=message):
            build_design("y ~ x", table)


def test_size_limits():
    i = np.arange(2_000_000)
    table = {"y": i, "id": i % 5001, "a": i % 100, "b": i % 900}
    for right, message in [
        ("factor(id)", r"fe\(id\)"),
        ("factor(a):factor(b)", "90,000 columns"),
        ("poly(a, 9):poly(b, 9):poly(id, 9)", "10.9 GB"),
    ]:
        with pytest.raises(DataError, match=message):
            build_design(f"y ~ {right}", table)


def test_recipe_on_new_rows(data):
    design, recipe = build_design("y ~ poly(x, 2) + f + factor(t) + within(x) + (1 | id)", data)
    assert recipe.variables == {"x": None, "f": ("B", "a", "b"), "t": (1, 2, 3, 4)}
    assert set(recipe.columns) == {"y", "x", "f", "t", "id"}
    new = {"x": [1, 4, 8, None], "f": "b", "t": 1.0, "id": [7.0, 9, 9, 3]}
    stored = json.loads(json.dumps(recipe.to_json()))
    for copy in (recipe, pickle.loads(pickle.dumps(recipe)), Recipe.from_json(stored)):
        found = copy.apply(new)
        assert found.used.tolist() == [True, True, True, False]
        assert found.random[0].group.codes.tolist() == [1, -1, -1]
        assert columns(found)["within(x)"] == [-2, -2, 2]
        assert_allclose(np.array(found.main.columns)[:, 0], np.array(design.main.columns)[:, 0])
    assert recipe.apply(data[:0]).rows == 0
    with pytest.raises(DataError, match="'z'"):
        recipe.apply(new | {"f": "z"})


def test_groups_in_new_rows(data):
    recipe = build_design("y ~ x + (1 | id:f)", data)[1]
    new = {"x": 1, "id": [3, 3, "7"], "f": ["b", "B", "B"]}
    assert recipe.apply(new).random[0].group.codes.tolist() == [1, -1, 2]
    assert recipe.apply(new, groups=False).random[0].group.codes.tolist() == [-1] * 3
    assert recipe.apply({"x": [1]}).random[0].group.codes.tolist() == [-1]
    recipe = build_design("f ~ x + strata(id)", data)[1]
    found = recipe.apply({"x": 1, "id": [99, 98], "f": ["b", "a"]})
    assert (found.strata.codes.tolist(), found.response.values.tolist()) == ([1, 0], [2, 1])
    assert recipe.apply({"x": 1, "id": [99]}).response is None


def test_damaged_recipes_raise(data):
    stored = build_design("y ~ poly(x, 2) + f + within(x) + (1 | id)", data)[1].to_json()
    for section, content in stored.items():
        with pytest.raises(PanelGLMError, match="damaged"):
            Recipe.from_json(stored | {section: 3})
        for key in content if isinstance(content, dict) else ():
            for junk in (None, "x", [], [1], [[]], [1e999], {}, [10**400]):
                with contextlib.suppress(PanelGLMError):
                    Recipe.from_json(stored | {section: content | {key: junk}}).apply(data)


UNARY = "log exp I factor scale within between lag diff mean as.numeric is.na offset strata fe c"
BINARY = "poly relevel pmax round factor within lag c"
OPERATORS = "+ - * / : ^ | || & > == %in% %%"
TEMPLATES = [
    *(name + "({})" for name in UNARY.split()),
    *(name + "({}, {})" for name in BINARY.split()),
    *(f"({{}} {symbol} {{}})" for symbol in OPERATORS.split()),
    *("ifelse({}, {}, {})", "I(!{})", "I(-{})", "I({} > {})", "I({} / {})"),
]
ATOMS = [*"xxxfftwygbd120", "id", "'a'", "TRUE", "NA", "Inf", "pi"]


def random_expression(generator, depth):
    if depth == 0 or generator.random() < 0.3:
        return generator.choice(ATOMS)
    template = generator.choice(TEMPLATES)
    return template.format(*(random_expression(generator, depth - 1) for _ in range(3)))


def test_any_formula_gives_a_finite_design_or_raises(data, count=1500):
    data["g"] = [1.5, np.nan, 0, -1, 2, 2]
    data["b"] = pd.array([True, False, None, True, True, False])
    data["d"] = pd.to_datetime(["2020", "2021", None] * 2)
    generator = random.Random(1)
    for _ in range(count):
        left = random_expression(generator, 1) if generator.random() < 0.2 else "y"
        formula = f"{left} ~ {random_expression(generator, 3)}"
        try:
            design, recipe = build_design(formula, data, panel=("id", "t"))
        except PanelGLMError:
            continue
        assert np.isfinite([*design.main.columns, design.response.values]).all(), formula
        loaded = Recipe.from_json(json.loads(json.dumps(recipe.to_json(), allow_nan=False)))
        if design.used is None:
            assert columns(loaded.apply(data)) == columns(design), formula
        for rows in (0, 1, 6):
            with contextlib.suppress(PanelGLMError):
                loaded.apply(data[:rows])
