"""Matrices of responses: each fit is the one that its column gives alone."""

import pickle
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sites import DATA, GRID

import panelglm as pg
from panelglm._batch import records

pytestmark = pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
SITE = DATA[DATA.site == "a"]
COUNTS = SITE[["count", "zeros", "wins"]].to_numpy()
LINEAR = [
    ("real ~ x + f + far", "gaussian", {}),
    ("real ~ x + I(2 * x) + offset(z)", "gaussian", {"weights": "w"}),
    ("real ~ 0 + x", "gaussian", {"weights": "w", "weight_type": "frequency"}),
    ("real ~ x", "gaussian", {"weights": "w", "weight_type": "sampling"}),
    ("real ~ ns(x, 3) + lag(z)", "gaussian", {"panel": ("id", "t"), "vcov": "model"}),
    ("real ~ x + I(x + 1e-6 * z)", "gaussian", {}),
    ("real ~ x", "quasi", {}),
    ("real ~ x + f", "gaussian", {"vcov": "HC3", "weights": "w"}),
    ("real ~ x", "gaussian", {"vcov": "HC1", "weights": "w", "weight_type": "frequency"}),
    ("real ~ x + I(2 * x)", "gaussian", {"cluster": "id"}),
    ("real ~ x", "gaussian", {"cluster": "id", "vcov": "CR2"}),
    ("real ~ x", "gaussian", {"cluster": ["id", "t"]}),
    ("real ~ 1", "gaussian", {"cluster": ["id", "t"]}),
    ("real ~ 1", "gaussian", {"panel": ("id", "t"), "vcov": "NW(2)"}),
    ("real ~ 1", "gaussian", {"vcov": "HC1", "weights": "w", "weight_type": "frequency"}),
    ("real ~ x", "gaussian", {"panel": ("id", "t")}),
]


def assert_same(fits, key, fit, tolerance):
    assert (fits.error[key], fits.nobs[key]) == (None, fit.nobs)
    found = fits.tidy().loc[key].loc[fit.coef.index]
    np.testing.assert_allclose(found, fit.tidy(), tolerance, tolerance)
    np.testing.assert_allclose(fits.loglik[key], fit.loglik, tolerance)


@pytest.mark.parametrize(("formula", "family", "options"), GRID + LINEAR)
def test_each_column_is_its_own_fit(formula, family, options):
    name, right = formula.split(" ~ ")
    if name not in SITE or name == "choice":
        name, options = "grade", {} if "reference" in options else options
        family = "multinomial" if family == "multinomial" else "poisson"
    y = SITE[name].to_numpy(float)
    matrix = np.column_stack(
        [y, y[np.lexsort((SITE.t, SITE.id))], np.where(SITE.t == 2, np.nan, y)]
    )
    fits = pg.fit_many(f"~ {right}", SITE, family, responses=matrix, **options)
    for k in (0, 2):
        fit = pg.fit(f"y ~ {right}", SITE.assign(y=matrix[:, k]), family, **options)
        assert_same(fits, k, fit, 1e-3 if "|" in right else 1e-5)
    np.testing.assert_allclose(fits[2].coef, fit.coef)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil"])
@pytest.mark.parametrize("family", ["gaussian", "poisson", "ordinal"])
def test_sparse_responses_give_the_dense_numbers(form, family):
    held = sparse.csr_array(COUNTS.clip(0, 3)).asformat(form)
    dense = pg.fit_many("~ x + z", SITE, family, responses=COUNTS.clip(0, 3))
    x = np.column_stack([np.ones(len(SITE)), SITE.x, SITE.z])
    for fits in (
        pg.fit_many("~ x + z", SITE, family, responses=held),
        pg.fit_arrays(x, held.T, family),
    ):
        np.testing.assert_allclose(fits.se, dense.se, 1e-6)
        np.testing.assert_allclose(fits[1].coef, dense.coef.loc[1], 1e-6)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_sparse_matrix_is_not_made_dense(family):
    rng = np.random.default_rng(0)
    held = sparse.random_array((20_000, 400), density=0.002, rng=rng, format="csr").ceil()
    tracemalloc.start()
    fits = pg.fit_many("~ x", {"x": rng.normal(size=20_000)}, family, responses=held, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not fits.failed and peak < 20_000 * 400 * 8 / 4


@pytest.mark.parametrize("right", ["x", "0 + x", "x + fe(id)", "poly(x, 2)"])
def test_a_bad_response_stops_no_other(right):
    y = SITE.real.to_numpy()
    columns = [np.full(len(y), 2.0), np.nan * y, 3 * SITE.x, np.where(y > 2, np.inf, y), y, 0 * y]
    fits = pg.fit_many(f"~ {right}", SITE, responses=np.column_stack(columns))
    for k, cause in enumerate(["constant", "No rows", "aliased", "infinite", None, "constant"]):
        assert fits.error[k] is None if cause is None else cause in fits.error[k]
    assert fits.coef.drop(4).isna().all(axis=None)
    assert_same(fits, 4, pg.fit(f"real ~ {right}", SITE), 1e-8)


def test_an_empty_gene_records_its_reason():
    held = sparse.csc_array(COUNTS * [1, 0, 1])
    fits = pg.fit_many("~ x + (1 | id)", SITE, "negbin", responses=held)
    assert fits.failed == 1 and "constant" in fits.error[1] and np.isnan(fits.theta[1])


def test_linear_responses_share_one_factor(monkeypatch, tmp_path):
    monkeypatch.delattr(records, "_fit_alone")
    monkeypatch.delattr(records, "_fit_together")
    data = SITE.assign(x=SITE.x.where(SITE.t > 0))
    matrix = SITE.real.to_numpy()[:, None] * [1, 1e-9, 1e9, 1] + [0, 0, 0, 1e7]
    with pytest.warns(pg.PanelGLMWarning, match="No coefficient"):
        fits = pg.fit_many("~ x + z + I(2 * z)", data, responses=matrix)
    fits.save(tmp_path / "fits.pglm")
    for own in fits, pg.load(tmp_path / "fits.pglm"), pickle.loads(pickle.dumps(fits)):
        for k, y in enumerate(matrix.T):
            fit = pg.fit("y ~ x + z + I(2 * z)", data.assign(y=y))
            np.testing.assert_allclose(own.se.loc[k], fit.se, 1e-7)
            np.testing.assert_allclose(own.wald(["x", "z"]).loc[k], fit.wald(["x", "z"]), 1e-5)
            np.testing.assert_allclose(own.predict(data)[k], fit.predict(data), 1e-7)
            assert own[k].sample.missing == 40 and own[k].formula.startswith(f"response_{k} ~")


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_any_workers_give_the_same_bits(family):
    rng = np.random.default_rng(0)
    data, matrix = {"x": rng.normal(size=4000)}, rng.poisson(2.0, (4000, 600))
    one = pg.fit_many("~ x", data, family, responses=matrix, threads=1).tidy()
    assert one.equals(pg.fit_many("~ x", data, family, responses=matrix, threads=2).tidy())
    with ThreadPoolExecutor(2) as pool:
        assert one.equals(pg.fit_many("~ x", data, family, responses=matrix, executor=pool).tidy())


@pytest.mark.parametrize("options", [{"vcov": "HC1"}, {"vcov": "HC2"}, {"cluster": "id"}])
def test_simple_sandwiches_share_the_factor(options, monkeypatch):
    monkeypatch.delattr(records, "_fit_together")
    fits = pg.fit_many("~ x + z", SITE, responses=COUNTS, **options)
    fit = pg.fit("wins ~ x + z", SITE, **options)
    np.testing.assert_allclose(fits.wald(["x", "z"]).loc[2], fit.wald(["x", "z"]))


def test_multinomial_responses_share_their_base():
    data = SITE.assign(rare=SITE.choice.replace("u", "v"), other=SITE.f)
    fits = pg.fit_many("~ x", data, "multinomial", responses=["rare", "choice", "other"])
    assert fits.failed == 1 and "base level, 'u'" in fits.error["rare"]
    assert fits.coef.loc["rare"].isna().all() and fits.predict(data)["rare"].isna().all(axis=None)


def test_a_frame_of_responses_keeps_its_names():
    fits = pg.fit_many("~ x", SITE[["x"]], "poisson", responses=SITE[["count", "wins"]])
    assert_same(fits, "wins", pg.fit("wins ~ x", SITE, "poisson"), 1e-6)
    assert fits["wins"].formula == "wins ~ x"


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        (COUNTS[1:], "239 rows"),
        (sparse.csr_array(COUNTS.T), "transposing"),
        (COUNTS[:, :0], "no columns"),
        (COUNTS.astype(str), "real numbers"),
        (SITE[["count"]].sort_index(), "same index"),
        (pd.DataFrame(COUNTS[1:]), "239 rows"),
    ],
)
def test_mismatched_responses_raise(responses, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        pg.fit_many("~ x", SITE, responses=responses)


@pytest.mark.parametrize("options", [{"vcov": "HC2"}, {"cluster": "run"}, {"cluster": "any"}])
@pytest.mark.parametrize("layout", ["C", "F", "reversed"])
def test_shared_sandwiches_take_any_layout_and_clusters(options, layout):
    rng, rows = np.random.default_rng(3), 301
    data = {f"x{j}": rng.normal(size=rows) for j in range(9)}
    right, matrix = " + ".join(data), rng.normal(size=(rows, 11))
    data |= {"run": np.sort(rng.integers(70, size=rows)), "any": rng.integers(40, size=rows)}
    matrix = matrix[::-1, ::-1] if layout == "reversed" else np.asarray(matrix, order=layout)
    fits = pg.fit_many(f"~ {right}", data, responses=matrix, **options)
    for k in (0, 7, 10):
        assert_same(fits, k, pg.fit(f"y ~ {right}", data | {"y": matrix[:, k]}, **options), 1e-8)


LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "reversed": lambda y: y[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda y: y.repeat(2, axis=1)[:, ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rows", "count", "size"),
    [(3, 1, 1), (3, 9, 2), (50, 3, 3), (33, 803, 4), (259, 26, 8), (1030, 131, 30)],
)
def test_linear_responses_of_any_shape_are_least_squares(rows, count, size, layout):
    rng = np.random.default_rng(5)
    x, y = rng.normal(size=(rows, size)), rng.normal(size=(rows, count))
    data, y = {f"x{j}": x[:, j] for j in range(size)}, LAYOUTS[layout](y)
    formula = f"~ 0 + {' + '.join(data)}"
    fits, (coef, squares, *_) = pg.fit_many(formula, data, responses=y), np.linalg.lstsq(x, y, None)
    variances = np.outer(squares / (rows - size), np.linalg.inv(x.T @ x).diagonal())
    np.testing.assert_allclose(fits.coef, coef.T, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(fits.se, np.sqrt(variances), rtol=1e-9)
    with ThreadPoolExecutor(2) as pool:
        assert fits.tidy().equals(pg.fit_many(formula, data, responses=y, executor=pool).tidy())


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6])
def test_linear_responses_keep_their_digits_on_a_poor_design(gap):
    rng, rows = np.random.default_rng(6), 400
    a, b = rng.normal(size=(2, rows))
    data = {"a": a, "b": a + gap * b, "w": np.exp(4 * rng.normal(size=rows))}
    matrix = 50 * a[:, None] + rng.normal(size=(rows, 5))
    fits = pg.fit_many("~ a + b", data, responses=matrix, weights="w")
    assert_same(fits, 4, pg.fit("y ~ a + b", data | {"y": matrix[:, 4]}, weights="w"), 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cluster", [None, "short", "long", "any"])
@pytest.mark.parametrize(
    ("rows", "count", "size"), [(64, 1, 1), (67, 9, 3), (128, 24, 4), (259, 59, 5), (700, 25, 14)]
)
def test_shared_sandwiches_of_any_shape(rows, count, size, cluster, layout):
    rng, row = np.random.default_rng(7), np.arange(rows)
    x, y = rng.normal(size=(rows, size)), rng.normal(size=(rows, count))
    ids = {None: row, "short": row // 2, "long": 9 * row**2 // rows**2, "any": row % 32}[cluster]
    options = {"vcov": "HC1"} if cluster is None else {"cluster": ids}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pg.PanelGLMWarning)  # of few clusters
        fits = pg.fit_arrays(x, LAYOUTS[layout](y).T, **options)
    moves, members = np.linalg.pinv(x), np.unique(ids)[:, None] == ids
    scores = np.einsum("gi,ji,ik->kgj", members, moves, y - x @ moves @ y, optimize=True)
    factor = len(members) / (len(members) - 1) * (rows - 1) / (rows - size)
    expected = factor * scores.swapaxes(1, 2) @ scores
    np.testing.assert_allclose(fits.se**2, expected.diagonal(0, 1, 2), rtol=1e-9)
    if size > 1:
        gap = fits.coef["x0"] - fits.coef[f"x{size - 1}"]
        variance = expected[:, 0, 0] + expected[:, -1, -1] - 2 * expected[:, 0, -1]
        np.testing.assert_allclose(fits.wald(f"x0 = x{size - 1}").statistic, gap**2 / variance)


@pytest.mark.parametrize("options", [{}, {"vcov": "HC1"}, {"cluster": "id"}])
def test_huge_means_and_close_fits_equal_the_single_fit(options):
    rng, rows = np.random.default_rng(8), 200
    x, noise = rng.normal(size=(2, rows))
    data = {"x": x, "id": np.arange(rows) // 4}
    columns = [mean + noise for mean in (0, 300, 1e4, 1e7)] + [1 + 2 * x + 1e-7 * noise]
    fits = pg.fit_many("~ x", data, responses=np.column_stack(columns), **options)
    for k, y in enumerate(columns):
        assert_same(fits, k, pg.fit("y ~ x", data | {"y": y}, **options), 1e-7)


@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize("options", [{}, {"vcov": "HC1"}])
def test_a_constant_added_to_long_responses_of_few_values_changes_no_slope(options, layout):
    """Equal values round the same way, so the errors of their sums add up and do not cancel."""
    rows = 50_003
    y = 1.0 * (np.random.default_rng(9).random(rows) < 0.3)
    data = {"x": 1.0 * (np.arange(rows) > rows // 3), "y": y}
    matrix = LAYOUTS[layout](y[:, None] + [1.1, 14.1, 141.1, 1e4 + 0.1, 4e6 + 0.1, 1.7e9 + 0.1])
    fits = pg.fit_many("~ x", data, responses=matrix, **options)
    alone = pg.fit("y ~ x", data, **options)
    np.testing.assert_allclose(fits.coef["x"], alone.coef["x"], 0, 1e-6 * alone.se["x"])
    np.testing.assert_allclose(fits.se["x"], alone.se["x"], 1e-9)
    np.testing.assert_allclose(fits.loglik, alone.loglik, 1e-9)


def test_sandwiches_by_row_with_an_aliased_column():
    right, matrix = "x + I(2 * x) + f", np.random.default_rng(4).normal(size=(len(SITE), 5))
    fits = pg.fit_many(f"~ {right}", SITE, responses=matrix, vcov="HC3")
    alone = pg.fit(f"y ~ {right}", SITE.assign(y=matrix[:, 3]), vcov="HC3")
    assert_same(fits, 3, alone, 1e-8)
    assert fits.wald("fq = fr").statistic[3] == pytest.approx(alone.wald("fq = fr").statistic)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("kind", ["float64", "float32", "mixed"])
def test_a_frame_of_responses_gives_the_fits_of_its_columns(kind, family):
    frame = pd.DataFrame(COUNTS[:, :3].astype(float), SITE.index, ["a", "b", 7])
    frame.iloc[5, 0] = np.nan
    frame = frame.astype({"b": int} if kind == "mixed" else kind)
    fits = pg.fit_many("~ x", SITE, family, responses=frame)
    assert fits.coef.index.tolist() == ["a", "b", "7"] and fits["b"].formula == "b ~ x"
    for name, column in frame.items():
        assert_same(fits, str(name), pg.fit("y ~ x", SITE.assign(y=column), family), 1e-8)
    with pytest.raises(pg.DataError, match="more than one column named 'a'"):
        pg.fit_many("~ x", SITE, family, responses=frame.set_axis(["a", "b", "a"], axis=1))
