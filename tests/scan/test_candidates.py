"""The kinds of candidates, those that have no test, and long scans."""

import _thread
import io
import sys
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special

import panelglm as pg
from panelglm import _progress
from panelglm._errors import DataError, ModelError, SeparationWarning
from panelglm._scan.api import Scanner


def people(count=600, seed=0, cases=0.4):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    y = rng.random(count) < special.expit(special.logit(cases) + 0.3 * x)
    return pd.DataFrame({"y": y * 1, "x": x, "id": np.arange(count) // 6})


DATA, DOSES = people(), np.random.default_rng(1).binomial(2, 0.2, (600, 7))


def scan(candidates, formula="y ~ x", data=DATA, family="binomial", **options):
    return pg.scan(formula, data, family, candidates, **options)


@pytest.mark.parametrize("test", ["lr", "score"])
def test_every_kind_of_candidates_gives_the_same(tmp_path, test):
    polars, names = pytest.importorskip("polars"), list("abcdefg")
    frame = pd.DataFrame(DOSES, columns=names)
    np.save(tmp_path / "doses.npy", DOSES.astype(np.int8))
    mapped, whole = np.load(tmp_path / "doses.npy", mmap_mode="r"), DATA.join(frame)
    expected = scan(names, data=whole, test=test)
    assert list(expected) == ["estimate", "se", "statistic", "p_value", "nobs", "error"]
    assert list(expected.index) == names
    matrices = mapped, DOSES.astype("f4"), sparse.csr_array(DOSES), sparse.csc_matrix(DOSES)
    others = [scan(own, test=test) for own in (*matrices, frame, polars.from_pandas(frame))]
    others.append(scan(names, data=polars.from_pandas(whole).lazy(), test=test))
    others.append(scan(names, "y ~ . - id", whole, test=test))
    for found in others:
        np.testing.assert_array_equal(found.iloc[:, :5], expected.iloc[:, :5])
    assert list(others[0].index) == list(range(7))


def test_columns_of_other_types():
    flag = DOSES[:, 0] > 0
    data = DATA.assign(
        plain=flag * 1.0,
        flag=flag,
        text=np.where(flag, "yes", "no"),
        nullable=pd.Series(flag, dtype="Int8").mask(DATA.index < 9),
        three=DOSES[:, 0].astype(str),
    )
    found = scan(["plain", "flag", "text", "nullable", "three"], data=data)
    np.testing.assert_allclose(found.estimate[:3], found.estimate["plain"])
    assert found.nobs["nullable"] == 591
    assert "factor of 3 levels" in found.error["three"]


@pytest.mark.parametrize("test", ["lr", "wald", "score"])
@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x", "binomial"),
        ("y ~ x", "gaussian"),
        ("y ~ x + strata(id)", "binomial"),
        ("y ~ x + (1 | id)", "gaussian"),
    ],
)
@pytest.mark.filterwarnings("ignore:REML")
def test_a_candidate_without_a_test_says_why_and_stops_no_other(formula, family, test):
    some = np.arange(600) % 5 > 0
    reasons = {
        "constant": np.full(600, 0.1),
        "constant in the rows": np.where(some, 3.0, np.nan),
        "missing in every row": np.full(600, np.nan),
        "infinite": np.where(some, DOSES[:, 0], -np.inf),
        "aliased": 2 - 3 * DATA.x,
        "aliased with": np.where(some, DATA.x, np.nan),
    }
    given = np.column_stack([*reasons.values(), DOSES])
    before, found = given.copy(), scan(given, formula, family=family, test=test)
    for error, words in zip(found.error, reasons, strict=False):
        assert words in error
    assert found.iloc[:6, :4].isna().all(axis=None) and found.error[6:].isna().all()
    assert found.nobs.tolist()[:3] == [600, 480, 0]
    alone = scan(DOSES, formula, family=family, test=test)
    np.testing.assert_allclose(found.iloc[6:, :5], alone.iloc[:, :5], 1e-5)
    np.testing.assert_array_equal(given, before)


@pytest.mark.parametrize("test", ["wald", "score"])
def test_a_candidate_that_the_effects_absorb_says_so(test):
    given = np.column_stack([np.sqrt(DATA.id), DOSES[:, :2]])
    found = scan(given, "y ~ x + fe(id)", family="gaussian", test=test, vcov="model")
    assert "absorbed by fe()" in found.error[0] and found.error[1:].isna().all()


def test_missing_rows_that_leave_one_outcome_say_so():
    given = np.column_stack([np.where(DATA.y, np.nan, DOSES[:, 0]), DOSES[:, :2]])
    found = scan(given, "y ~ x + strata(id)")
    assert "never varies" in found.error[0] and found.error[1:].isna().all()


def test_a_separated_candidate_has_a_likelihood_ratio_and_firths_estimate():
    data = DATA.assign(rare=(DATA.y.cumsum() <= 9) * DATA.y, other=DOSES[:, 0])
    with pytest.warns(SeparationWarning, match="With candidate 'rare'"):
        lr, wald, score = (
            scan(["other", "rare"], data=data, test=test).loc["rare"]
            for test in ("lr", "wald", "score")
        )
    rest = pg.fit("y ~ x", data[data.rare == 0], "binomial")
    gain = 2 * (rest.loglik - pg.fit("y ~ x", data, "binomial").loglik)
    assert lr.estimate == np.inf and np.isnan(lr.se) and lr.error is None
    assert (lr.statistic, score.statistic) == pytest.approx((gain, gain))
    assert np.isnan(wald.p_value) and "separated" in wald.error
    firth = scan(["other", "rare"], data=data, bias_correction="firth").loc["rare"]
    fit = pg.fit("y ~ x + rare", data, "binomial", bias_correction="firth")
    assert firth.estimate == pytest.approx(fit.coef["rare"])
    assert firth.p_value == pytest.approx(fit.drop1(test="lr").p_value["rare"], 1e-5)


@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
@pytest.mark.parametrize("family", ["binomial", "poisson", "negbin"])
def test_separated_candidates_of_any_coding_are_the_single_fits(family):
    carried = np.where((DATA.y == 0) & (DATA.index < 40), 1 + DATA.index % 2, 0)
    given = {
        "dose": carried,
        "flipped": 2 - carried,
        "gaps": np.where(DATA.index % 7 == 0, np.nan, carried),
        "both ways": carried * (1 - DATA.index % 4 // 2 * 2),  # which is not separated
    }
    data = DATA.assign(y=DATA.y * (1 if family == "binomial" else 1 + DATA.index % 6), **given)
    found = scan(list(given), data=data, family=family)
    for name, row in found.iterrows():
        fit = pg.fit(f"y ~ x + `{name}`", data, family)
        assert row.estimate == pytest.approx(fit.coef.iloc[-1], abs=1e-6)
        assert row.statistic == pytest.approx(fit.drop1().statistic.iloc[-1], abs=1e-6)


def test_mismatched_rows_and_other_bad_requests_raise():
    frame = pd.DataFrame(DOSES)
    for given in DOSES[1:], DOSES.T, sparse.csc_array(DOSES[1:]), frame[1:]:
        with pytest.raises(DataError, match="rows and the data has 600"):
            scan(given)
    with pytest.raises(DataError, match="different index"):
        scan(frame[::-1])
    with pytest.raises(DataError, match="more than one column named '1'"):
        scan(pd.DataFrame(DOSES[:, :2], columns=[1, "1"]))
    with pytest.raises(DataError, match="no column 'idd'"):
        scan(["idd"])
    for given in DOSES[:, 0], None, [1, 2], np.zeros((600, 2, 2)):
        with pytest.raises(ModelError, match="list of column names, or a matrix"):
            scan(given)
    with pytest.raises(ModelError, match="lr, wald, score"):
        scan(DOSES, test="rao")
    with pytest.raises(ModelError, match="not an option"):
        scan(DOSES, thread=1)
    assert scan([]).shape == scan(DOSES[:, :0]).shape == (0, 6)


@pytest.mark.parametrize("test", ["lr", "score"])
@pytest.mark.parametrize("effects", ["", " + strata(id)"])
def test_threads_change_no_bit(test, effects):
    rng = np.random.default_rng(2)
    given = np.where(rng.random((600, 200)) < 1e-3, np.nan, rng.normal(size=(600, 200)))
    one, three = (scan(given, f"y ~ x{effects}", test=test, threads=k) for k in (1, 3))
    pd.testing.assert_frame_equal(one, three, check_exact=True)


@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")
def test_rare_variants_of_a_rare_disease_are_not_called_too_often():
    """Of these 4,000, the normal approximation to the score would put about 30 below 0.001."""
    data, rng, count = people(2000, 3, 0.02), np.random.default_rng(4), 4000
    rows = np.concatenate([rng.choice(2000, 20, replace=False) for _ in range(count)])
    carriers = sparse.csc_array((np.ones(len(rows), np.int8), rows, np.arange(count + 1) * 20))
    found = scan(carriers, data=data, test="score")
    assert found.error.isna().all() and (found.p_value < 0.001).mean() <= 0.002
    small = np.flatnonzero(found.p_value < 0.01)
    np.testing.assert_allclose(found.p_value[small], scan(carriers[:, small], data=data).p_value)


def test_the_candidates_are_not_copied_whole():
    data = people(4000)
    doses = np.broadcast_to(np.int8(data.x > 0)[:, None], (4000, 20_000))  # 80 MB as they are
    tracemalloc.start()
    scan(doses, data=data, family="gaussian", threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6


def endless():
    return np.broadcast_to(DOSES[:, :1], (600, 3_000_000))


@pytest.mark.parametrize("threads", [1, 2])
def test_an_interrupt_stops_a_scan_and_its_threads(threads, interruptible, monkeypatch):
    before, widths, test = set(threading.enumerate()), [], Scanner._test

    def counted(scanner, block):
        if not widths:
            _thread.interrupt_main()
        widths.append(len(block.places))
        test(scanner, block)

    monkeypatch.setattr(Scanner, "_test", counted)
    with pytest.raises(KeyboardInterrupt):
        scan(endless(), threads=threads)
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert sum(widths) < endless().shape[1] / 10


def test_a_long_scan_shows_its_progress_to_the_end(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    totals, stop = [], _progress.Progress.stop
    monkeypatch.setattr(
        _progress.Progress, "stop", lambda own: (totals.append(own.done), stop(own))
    )
    monkeypatch.setattr(_progress, "BAR_DELAY", 0.0)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    scan(np.column_stack([DOSES, DATA.x, 0 * DATA.x]), test="score")
    assert "/9 " in screen.getvalue() and totals == [9]
