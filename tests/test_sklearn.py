"""The scikit-learn estimators."""

import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.feature_selection import RFE, RFECV, SelectFromModel
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_predict
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import SelfTrainingClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import panelglm as pg
from panelglm import _ensembles
from panelglm.sklearn import Classifier, Regressor

MALES = pg.dataset("males")


@pytest.mark.filterwarnings("ignore::panelglm.PanelGLMWarning")  # toy data separate
@parametrize_with_checks([Regressor(), Classifier()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_arrays_agree_with_scikit_learn():
    rng = np.random.default_rng(1)
    x, weights = rng.normal(size=(300, 2)), rng.uniform(1, 3, 300)
    counts = rng.poisson(np.exp(x[:, 0] / 2))
    ours = Regressor(family="poisson").fit(x, counts, weights)
    theirs = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(x, counts, weights)
    np.testing.assert_allclose(ours.predict(x), theirs.predict(x), rtol=1e-7)
    labels = np.array(["c", "a", "b"])[counts.clip(max=2)]
    theirs = LogisticRegression(C=np.inf, tol=1e-12).fit(x, labels)
    np.testing.assert_allclose(
        Classifier().fit(x, labels).predict_proba(x), theirs.predict_proba(x), atol=1e-6
    )


def test_held_out_groups_are_integrated_over():
    x, y = MALES[["wage", "married", "nr"]], MALES["union"]
    scale = ColumnTransformer(
        [("scale", StandardScaler(), ["wage"])],
        remainder="passthrough",
        verbose_feature_names_out=False,
    ).set_output(transform="pandas")
    pipeline, folds = make_pipeline(scale, Classifier("y ~ . + (1 | nr)")), GroupKFold(3)
    got = cross_val_predict(pipeline, x, y, groups=x["nr"], cv=folds, method="predict_proba")
    train, test = next(folds.split(x, y, x["nr"]))
    fit = pg.fit("union ~ wage + married + (1 | nr)", MALES.iloc[train], "binomial")
    expected = fit.predict(MALES.iloc[test], effects="average")
    np.testing.assert_allclose(got[test, 1], expected, atol=1e-5)


def test_grid_search_over_formulas():
    search = GridSearchCV(
        Regressor(), {"formula": ["y ~ 1", "y ~ exper + school"]}, cv=GroupKFold(3)
    )
    search.fit(MALES[["exper", "school"]], MALES["wage"], groups=MALES["nr"])
    assert search.best_params_ == {"formula": "y ~ exper + school"}


def test_ordinal_keeps_its_order_but_sorts_its_columns():
    grade = pd.qcut(MALES["wage"], 3, ["low", "mid", "high"])
    model = Classifier(family="ordinal").fit(MALES[["school"]], grade)
    expected = pg.fit("grade ~ school", MALES.assign(grade=grade), "ordinal").predict()
    assert model.classes_.tolist() == ["high", "low", "mid"]
    np.testing.assert_allclose(model.predict_proba(MALES[["school"]]), expected[model.classes_])
    with pytest.raises(pg.PanelGLMError, match="no order"):
        model.fit(MALES[["school"]], grade.astype(str))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Regressor("exper ~ ."), "drop it from X"),
        (Regressor("log(y) ~ ."), "one name"),
        (Regressor(family="ordinal"), "use Classifier"),
        (Classifier(family="poisson"), "use Regressor"),
        (Regressor(options={"alpha": 1}), "alpha"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(pg.PanelGLMError, match=message):
        model.fit(MALES[["exper"]], MALES["school"])


@pytest.mark.parametrize("kind", [Classifier, Regressor])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [({"options": "cluster"}, None), ({"family": np.ones(2)}, None), ({}, list("abcd"))],
)
def test_odd_arguments_are_refused_in_our_own_words(kind, settings, weights):
    with pytest.raises(pg.PanelGLMError):
        kind(**settings).fit(np.arange(4.0)[:, None], [0, 1, 1, 0], weights)


@pytest.mark.parametrize(
    ("model", "classes"),
    [(Regressor(), 0), (Classifier(), 2), (Classifier(), 3), (Classifier(family="ordinal"), 3)],
)
def test_selectors_keep_the_feature_that_matters(model, classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3))
    y = 5 + 2 * x[:, 1] + rng.logistic(size=300)
    y = pd.qcut(y, classes, labels=False) if classes else y
    for selector in (SelectFromModel(model, max_features=1), RFE(model, n_features_to_select=1)):
        assert selector.fit(x, y).get_support().tolist() == [False, True, False]


def test_coef_follows_the_columns_of_x():
    x, y = MALES[["nr", "school", "exper"]], MALES["wage"]
    model = Regressor("y ~ exper + school + (1 | nr)").fit(x, y)
    intercept, exper, school = model.fit_.coef
    assert model.coef_.tolist() == [0, school, exper] and model.intercept_ == intercept
    assert not hasattr(Regressor("y ~ poly(exper, 2)").fit(x, y), "coef_")
    x = x[["school", "exper"]]
    model = Classifier().fit(x, pd.qcut(y, 3, ["low", "mid", "high"]))
    odds = np.exp(x.to_numpy() @ model.coef_.T + model.intercept_)
    np.testing.assert_allclose(odds / odds.sum(axis=1)[:, None], model.predict_proba(x))


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_no_prediction_depends_on_the_other_rows(kind):
    x, y = MALES[["wage", "nr"]], pd.factorize(MALES["union"])[0]
    model = kind("y ~ wage + strata(nr)", "binomial").fit(x, y)
    with pytest.raises(pg.PanelGLMError, match="other rows"):
        model.predict(x)


def test_means_and_lags_come_from_no_other_row_of_x():
    x, y = MALES[["exper", "nr", "year"]], MALES["wage"]
    hybrid = Regressor("y ~ within(exper) + between(exper) + (1 | nr)").fit(x[8:], y[8:])
    np.testing.assert_allclose(hybrid.predict(x[8:11]), hybrid.predict(x[8:])[:3])
    lagged = Regressor("y ~ lag(exper)", options={"panel": ("nr", "year")}).fit(x, y)
    for model in (hybrid, lagged):
        with pytest.raises(pg.PanelGLMError, match="other rows"):
            model.predict(x)


GRADES = ["poor", "fair", "good", "excellent"]


def voting(own, **options):
    return VotingClassifier([("only", own)], voting="soft", **options)


def chances_of(wrap):
    return lambda own, x, y: wrap(own).fit(x, y).predict_proba(x)


def out_of_fold(own, x, y, **options):
    return cross_val_predict(own, x, y=y, cv=KFold(9), method="predict_proba", **options)


RENUMBERING = {
    "voting": chances_of(voting),
    "bagging": chances_of(lambda own: BaggingClassifier(own, 2, bootstrap=False, n_jobs=2)),
    "stacking": chances_of(lambda own: StackingClassifier([("a", own)], Classifier("y ~ x0"))),
    "boosting": chances_of(lambda own: AdaBoostClassifier(own, n_estimators=1)),
    "boosting in voting": chances_of(lambda own: voting(AdaBoostClassifier(own, n_estimators=1))),
    "calibrated": chances_of(lambda own: CalibratedClassifierCV(own, ensemble=False)),
    "search in voting": chances_of(
        lambda own: voting(GridSearchCV(make_pipeline(own), {}, cv=2, n_jobs=2), n_jobs=2)
    ),
    "folds": out_of_fold,
    "folds on threads": lambda own, x, y: out_of_fold(own, x, y, n_jobs=2),
    "folds of voting": lambda own, x, y: out_of_fold(voting(own), x, y, n_jobs=2),
}


def weakly_graded():
    """The data say too little of the order for any rule to guess it."""
    rng = np.random.default_rng(3)
    x = rng.normal(size=(150, 1))
    return x, pd.Series(pd.qcut(0.3 * x[:, 0] + rng.logistic(size=150), 4, GRADES))


@pytest.fixture
def fitted_orders(monkeypatch):
    """The classes of each ordinal model that is fitted, lowest first."""
    orders = []

    def fit(formula, columns, family, **options):
        orders.extend([columns["y"].categories.tolist()] * (family == "ordinal"))
        return pg.fit(formula, columns, family, **options)

    monkeypatch.setattr("panelglm.sklearn.fit", fit)
    earlier = set(threading.enumerate())
    with parallel_config("threading"):
        yield orders
    for thread in set(threading.enumerate()) - earlier:  # joblib abandons them on an error
        thread.join(5)


@pytest.mark.parametrize("name", RENUMBERING)
def test_an_ensemble_keeps_the_order_of_the_classes(name, fitted_orders):
    (x, grade), run = weakly_graded(), RENUMBERING[name]
    codes = [sorted(GRADES).index(own) for own in GRADES]
    for y, levels, allowed in [
        (grade, None, [codes, GRADES]),
        (grade.astype(str), ["absent", *GRADES], [codes, GRADES]),
        (grade.cat.codes.to_numpy(), None, [[0, 1, 2, 3]]),
        (grade.cat.rename_categories([2, 1, 3, 4]), None, [[1, 0, 2, 3], [2, 1, 3, 4]]),
        (grade.cat.codes.to_numpy() + 1, [2, 1, 3, 4], [[1, 0, 2, 3], [2, 1, 3, 4]]),
    ]:
        fitted_orders.clear()
        run(Classifier(family="ordinal", levels=levels), x, y)
        assert fitted_orders
        assert all(order in allowed for order in fitted_orders)
    with pytest.raises(ValueError, match="give levels="):
        run(Classifier(family="ordinal"), x, grade.astype(str))


@pytest.mark.parametrize("name", sorted(set(RENUMBERING) - {"boosting"}))
@pytest.mark.parametrize("cloner_too", [True, False])
def test_an_ensemble_that_is_not_recognised_raises(name, cloner_too, fitted_orders, monkeypatch):
    renamed = {} if cloner_too else dict.fromkeys(_ensembles._CALLS, ("renamed", None))
    monkeypatch.setattr(_ensembles, "_CALLS", renamed)
    (x, grade), run = weakly_graded(), RENUMBERING[name]
    run(Classifier(family="ordinal", levels=GRADES), x, grade)
    assert fitted_orders
    if name == "bagging" and not cloner_too:  # which has the classes itself
        run(Classifier(family="ordinal"), x, grade)
    else:
        with pytest.raises(ValueError, match="give levels="):
            run(Classifier(family="ordinal"), x, grade)
    assert all(own in (GRADES, [3, 1, 2, 0]) for own in fitted_orders)


@pytest.mark.parametrize("jobs", [None, 2])
@pytest.mark.parametrize("searched", [False, True])
def test_a_member_forgets_the_classes_once_its_ensemble_is_fitted(searched, jobs):
    x, grade = weakly_graded()
    own, codes = Classifier(family="ordinal"), grade.cat.codes.to_numpy()
    wanted = clone(own).fit(x, codes).predict_proba(x)
    ensemble = voting(GridSearchCV(own, {}, cv=2) if searched else own, n_jobs=jobs).fit(x, grade)
    np.testing.assert_allclose(ensemble.predict_proba(x), wanted[:, np.argsort(GRADES)])
    member = ensemble.estimators_[0]
    for later in (
        clone(member),
        pickle.loads(pickle.dumps(member)),
        voting(member, n_jobs=jobs),
        member,
    ):
        np.testing.assert_allclose(later.fit(x, codes).predict_proba(x), wanted)


@pytest.mark.parametrize("in_voting", [False, True])
def test_bagging_in_processes_gives_the_true_order_or_raises(in_voting):
    x, grade = weakly_graded()
    alone = Classifier(family="ordinal").fit(x, grade).predict_proba(x)

    def bagged(y, **options):
        own = Classifier(family="ordinal", **options)
        bag = BaggingClassifier(own, 2, bootstrap=False, n_jobs=2)
        return (voting(bag) if in_voting else bag).fit(x, y).predict_proba(x)

    np.testing.assert_allclose(bagged(grade), alone)
    np.testing.assert_allclose(bagged(grade.cat.codes)[:, np.argsort(GRADES)], alone)
    numbered = bagged(grade.cat.rename_categories([2, 1, 3, 4]))[:, [1, 0, 2, 3]]
    np.testing.assert_allclose(numbered[:, np.argsort(GRADES)], alone)
    np.testing.assert_allclose(bagged(grade.astype(str), levels=GRADES), alone)
    with pytest.raises(ValueError, match="give levels="):
        bagged(grade.astype(str))


STRIPPING = {
    "elimination": lambda own, x, y: RFE(own, n_features_to_select=1).fit(x, y),
    "validated elimination": lambda own, x, y: RFECV(own, cv=2, n_jobs=2).fit(x, y=y),
    "self-training": lambda own, x, y: SelfTrainingClassifier(own).fit(x, y),
    "outputs": lambda own, x, y: MultiOutputClassifier(own).fit(
        x, pd.concat([y, y.cat.add_categories(5)], axis=1)
    ),
    "a frame of one column": lambda own, x, y: own.fit(x, y.to_frame()),
}


@pytest.mark.filterwarnings("ignore:y contains no unlabeled", "ignore:A column-vector y")
@pytest.mark.parametrize("name", STRIPPING)
def test_a_categorical_that_is_made_an_array_keeps_its_order(name, fitted_orders):
    x, grade = weakly_graded()
    x, y = np.hstack([x, x**2]), grade.cat.rename_categories([2, 1, 3, 4])
    STRIPPING[name](Classifier(family="ordinal"), x, y)
    assert {tuple(order) for order in fitted_orders} == {(2, 1, 3, 4)}
    Classifier(family="ordinal").fit(x, y.to_numpy())
    assert fitted_orders[-1] == [1, 2, 3, 4]


def test_elimination_in_processes_keeps_the_order():
    x, grade = weakly_graded()
    x, y = np.hstack([x, x**2]), grade.cat.rename_categories([2, 1, 3, 4])
    scores = [
        RFECV(Classifier(family="ordinal", levels=levels), cv=2, scoring="neg_log_loss", n_jobs=2)
        .fit(x, y)
        .cv_results_["mean_test_score"]
        for levels in (None, [2, 1, 3, 4])
    ]
    np.testing.assert_allclose(*scores)


def test_outputs_that_order_the_same_classes_in_two_ways_raise():
    x, grade = weakly_graded()
    y = pd.concat(
        [grade.cat.rename_categories(own) for own in ([2, 1, 3, 4], [1, 2, 3, 4])], axis=1
    )
    with pytest.raises(ValueError, match="give levels="):
        MultiOutputClassifier(Classifier(family="ordinal")).fit(x, y)


def test_codes_keep_their_order_although_another_fits_far_better(fitted_orders):
    x, grade = MALES[["school", "exper"]], pd.qcut(MALES["wage"], 4, labels=False)
    y = np.array([2, 0, 3, 1])[grade]
    Classifier(family="ordinal").fit(x, y)
    cross_val_predict(Classifier(family="ordinal"), x, y + 1, cv=2)
    assert fitted_orders == [[0, 1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 4]]
    with pytest.raises(pg.PanelGLMError, match="class 0; add it"):
        Classifier(family="ordinal", levels=GRADES).fit(x, y)


def test_levels_order_text_and_codes_keep_their_own_order():
    x, grade = MALES[["school"]], pd.qcut(MALES["wage"], 4, GRADES)
    wanted = Classifier(family="ordinal").fit(x, grade).coef_
    named = Classifier(family="ordinal", levels=GRADES)
    np.testing.assert_allclose(named.fit(x, grade.astype(str)).coef_, wanted)
    codes = grade.cat.codes.to_numpy()
    np.testing.assert_allclose(Classifier(family="ordinal").fit(x, codes).coef_, wanted)
    with pytest.raises(pg.PanelGLMError, match="'poor'; add it"):
        named.set_params(levels=GRADES[1:]).fit(x, grade)


def test_decision_function_is_the_linear_predictor_of_a_logit():
    x = MALES[["wage", "exper"]]
    model = Classifier().fit(x, MALES["union"])
    np.testing.assert_allclose(model.decision_function(x), x @ model.coef_ + model.intercept_)


def test_an_empty_cell_has_no_prediction():
    x = MALES[["married", "health"]]
    empty = ((x.married == "yes") & (x.health == "yes")).to_numpy()
    with pytest.warns(pg.PanelGLMWarning):
        model = Classifier("y ~ married * health").fit(x[~empty], MALES["union"][~empty])
        assert (np.isnan(model.predict_proba(x)[:, 0]) == empty).all()
        with pytest.raises(pg.PanelGLMError, match="does not identify the class"):
            model.predict(x)
