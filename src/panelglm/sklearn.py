"""panelglm's models as scikit-learn estimators."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from panelglm._api import fit
from panelglm._design import MAIN
from panelglm._ensembles import Labels, labels_for_clone, labels_for_pickle, labels_of
from panelglm._errors import DataError, ModelError, inapplicable
from panelglm._extras import require
from panelglm._families import get_family
from panelglm._formula import Recipe, parse
from panelglm._formula.evaluate import find_groups
from panelglm._formula.frame import Frame
from panelglm._formula.groups import match_groups
from panelglm._formula.syntax import Name, name_node
from panelglm._formula.table import open_table
from panelglm._options import Options
from panelglm._parameters import Block
from panelglm._results.estimability import Doubt
from panelglm._results.new_rows import design_for
from panelglm._results.predict import predict

require("sklearn", "sklearn")
# ruff: noqa: E402

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["Classifier", "Regressor"]

_WEIGHTS = "(weights)"


def _numbers(name: str, values: Any) -> np.ndarray:
    try:
        if np.asarray(values).dtype.kind == "c":
            raise TypeError("it has complex numbers")
        return np.asarray(values, float)
    except (OverflowError, TypeError, ValueError) as error:
        raise DataError(f"{name} must hold real numbers: {error}.") from None


class InputError(DataError, TypeError):
    """scikit-learn's callers expect a TypeError of some input, and a ValueError of the rest."""


@contextmanager
def _in_our_errors() -> Iterator[None]:
    """Around scikit-learn's checks of the input, whose messages its users know."""
    try:
        yield
    except (NotImplementedError, OverflowError, TypeError, ValueError) as error:
        raise InputError(str(error)) from None


class NoCoefficientsError(ModelError, AttributeError):
    """scikit-learn asks with hasattr() whether an estimator has a coefficient for each feature."""


def _reads_other_rows(where: str, remedy: str) -> ModelError:
    return ModelError(
        f"{where} a row's prediction depends on the other rows, which scikit-learn does not allow; "
        f"{remedy}, or call fit_.predict(X)."
    )


def _has_new_means(recipe: Recipe, columns: dict[str, Any]) -> bool:
    """Whether some group's means would come from these rows, and not from the fit's."""
    plan, known = recipe.plan, recipe.constants.groups
    frame = Frame(plan, open_table(columns), recipe.constants, False)
    return any(
        (match_groups(find_groups(frame, group)[1], known[group.name]) < 0).any()
        for group in map(plan.hybrid_group, plan.hybrids)
    )


class _Estimator(BaseEstimator):
    def __init__(
        self,
        formula: str = "y ~ .",
        family: str | None = None,
        *,
        link: str | None = None,
        effects: str = "estimated",
        options: dict[str, Any] | None = None,
    ) -> None:
        self.formula = formula
        self.family = family
        self.link = link
        self.effects = effects
        self.options = options

    def _columns(self, X: Any, reset: bool) -> dict[str, Any]:
        """A frame keeps its names and types. An array's columns are x0, x1 and so on."""
        if hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns):
            with _in_our_errors():
                table = open_table(validate_data(self, X, reset=reset, skip_check_array=True))
            arrays = [table.array(name) for name in table.names()]
        else:
            with _in_our_errors():
                arrays = list(validate_data(self, X, reset=reset, dtype=np.float64).T)
        names = getattr(self, "feature_names_in_", [f"x{k}" for k in range(len(arrays))])
        return dict(zip(names, arrays, strict=True))

    def _target(self, y: Any) -> Any:
        if y is None:
            raise DataError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        with _in_our_errors():
            y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        return y.astype(y.dtype.newbyteorder("="), copy=False)  # as pandas needs

    def _fit(self, X: Any, y: Any, sample_weight: Any, family: str) -> Self:
        if not isinstance(self.options, Mapping | None):
            raise ModelError('options maps those of fit() to values, as in {"cluster": "id"}.')
        columns, options = self._columns(X, True), dict(self.options or {})
        with _in_our_errors():
            check_consistent_length(X, y)
        left = parse(self.formula).left
        if not isinstance(left, Name):
            raise ModelError("The left side of the formula must be one name, which stands for y.")
        if left.name in columns:
            raise DataError(
                f"X has a column {left.name!r}, which is the formula's name for the target; "
                "drop it from X, or write another name before the ~."
            )
        if unknown := set(options) - (set(Options._fields) - {"link"}):
            raise ModelError(
                f"options has {unknown.pop()!r}, which is not one that fit() takes here."
            )
        if sample_weight is not None:
            if "weights" in options:
                raise ModelError("Give sample_weight or the option weights, not both.")
            weights = _numbers("sample_weight", sample_weight)
            if weights.shape not in ((), np.shape(y)):
                raise DataError(f"sample_weight has the shape {weights.shape}, not {np.shape(y)}.")
            if not weights.any():
                raise DataError("Sample weights must contain at least one non-zero number.")
            columns[_WEIGHTS], options["weights"] = weights, _WEIGHTS
        self.fit_ = fit(self.formula, columns | {left.name: y}, family, link=self.link, **options)
        self.n_iter_ = self.fit_.iterations
        return self

    def _by_predictor(self, value_of: Callable[[Block], Any]) -> Any:
        """One value, or one for each class, with zero for the base class."""
        fitted = self.fit_._fitted
        blocks = [block for block in fitted.parameters.of(MAIN) if block.shift is None]
        if blocks[0].level is None:
            return value_of(blocks[0])
        values = {block.level: value_of(block) for block in blocks}
        zero = np.zeros_like(values[blocks[0].level])
        by_class = [values.get(level, zero) for level in fitted.family.levels]
        rows = pd.DataFrame(by_class, fitted.target.classes)
        return rows.reindex(self.classes_, fill_value=0.0).to_numpy().reshape(-1, *zero.shape)

    @property
    def coef_(self) -> Any:
        """A slope for each column of ``X``; in a multinomial model, a row for each class."""
        check_is_fitted(self, "fit_")
        names = getattr(self, "feature_names_in_", [f"x{k}" for k in range(self.n_features_in_)])
        features = {name_node(name).label: k for k, name in enumerate(names)}
        parts = self.fit_._fitted.recipe.outline().parts
        for part, matrix in parts.items():
            for label, span in matrix.terms.items():
                if part != MAIN or label not in features or len(span) != 1:
                    raise NoCoefficientsError(
                        f"coef_ has one slope for each column of X, which the term {label} does "
                        "not give; read fit_.coef, or code the term in an earlier step."
                    )
        coef, places = self.fit_.coef.to_numpy(), [features[term] for term in parts[MAIN].terms]

        def slopes(block: Block) -> Any:
            values = np.zeros(len(names))
            values[places] = coef[block.slopes]
            return np.where(np.isnan(values), 0.0, values)

        found = self._by_predictor(slopes)
        return pd.Series(found, names) if found.ndim == 1 else found

    @property
    def intercept_(self) -> Any:
        """The intercept, or zero without one; in a multinomial model, one for each class."""
        check_is_fitted(self, "fit_")
        coef = self.fit_.coef.to_numpy()
        return self._by_predictor(lambda own: coef[own.positions.start] if own.intercept else 0.0)

    def _predict(self, X: Any) -> Any:
        check_is_fitted(self, "fit_")
        fitted, columns = self.fit_._fitted, self._columns(X, False)
        if fitted.recipe.plan.strata is not None:
            raise _reads_other_rows("Under strata()", "use fe() or (1 | id)")
        if fitted.recipe.plan.reads_periods:
            raise _reads_other_rows("With lag() and its like", "store those terms as columns of X")
        # Any plane between separated classes is a classifier, so the one that was found serves.
        # With more columns than rows they are always separated, and some columns are aliased.
        wide = fitted.parameters.count > fitted.estimates.size and fitted.family.has_classes
        kept = Doubt.SEPARATED | Doubt.ALIASED * wide
        predicted = predict(fitted, columns, "response", self.effects, 0.5, kept)
        if np.isnan(predicted.to_numpy()).any():
            used = design_for(fitted, columns, self.effects).used
            if used is not None and not used.all():
                raise DataError(
                    f"X has NaN in {(~used).sum()} rows (first at row {used.argmin()}), which "
                    "cannot be predicted; impute or drop them."
                )
        if _has_new_means(fitted.recipe, columns):
            where = "With within() or between(), in a group that the fit has not seen,"
            raise _reads_other_rows(where, "store the groups' means as columns of X")
        return predicted


class Regressor(RegressorMixin, _Estimator):
    """A regression for a numeric outcome.

    Parameters
    ----------
    formula : str
        Its left side is a name for ``y``. The right side reads the columns of ``X``, which in an
        array are ``x0``, ``x1`` and so on. Keep the group of ``(1 | id)`` as a column of ``X``.
    family : str, optional
        Any with a numeric outcome; gaussian by default.
    link : str, optional
        By default the family's.
    effects : {"estimated", "zero", "average"}
        How predictions treat random effects. New groups are integrated over.
    options : dict, optional
        Other arguments of `pg.fit`.

    Attributes
    ----------
    fit_ : Fit
        The fitted model, with all its methods.
    coef_ : pandas.Series
        A slope for each column of ``X``: zero for a group, or an unused or aliased column. It is
        absent unless each term is one such column; ``fit_.coef`` has every coefficient.
    intercept_ : float
        Zero if the model has none.

    Examples
    --------
    >>> import panelglm as pg
    >>> from panelglm.sklearn import Regressor
    >>> males = pg.dataset("males")
    >>> model = Regressor("y ~ exper + (1 | nr)").fit(males[["exper", "nr"]], males["wage"])
    >>> round(float(model.coef_["exper"]), 2)
    0.06
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the formula to the columns of ``X`` and a numeric ``y``, and return the estimator."""
        family = "gaussian" if self.family is None else self.family
        if get_family(family).has_levels:
            raise ModelError(f'family="{family}" predicts classes; use Classifier.')
        return self._fit(X, _numbers("y", self._target(y)), sample_weight, family)

    def predict(self, X: Any) -> Any:
        """The expected outcome of each row."""
        return self._predict(X).to_numpy(copy=True)


class Classifier(ClassifierMixin, _Estimator):
    """A binomial, multinomial or ordinal regression, without a penalty.

    Parameters
    ----------
    formula, link, effects, options
        As for `Regressor`.
    family : {"binomial", "multinomial", "ordinal"}, optional
        By default binomial for two classes, and multinomial for more. An ordinal ``y`` is numeric
        or an ordered categorical, unless `levels` gives the order.
    levels : list, optional
        The ordinal classes, lowest first. By default they have the order of ``y``, in an ensemble
        too.

    Attributes
    ----------
    fit_ : Fit
        The fitted model, with all its methods.
    coef_, intercept_ : Series, array or float
        As for `Regressor`; in a multinomial model, arrays with a row for each class.
    classes_ : ndarray
        Sorted, as scikit-learn's metrics expect, whatever the order of the model's levels.

    Examples
    --------
    >>> import panelglm as pg
    >>> from panelglm.sklearn import Classifier
    >>> males = pg.dataset("males")
    >>> model = Classifier().fit(males[["wage", "married"]], males["union"])
    >>> round(float(model.coef_["wage"]), 5)
    0.69119
    """

    _labels: Labels | None = None  # in an ensemble, the class that each code stands for

    def __init__(
        self,
        formula: str = "y ~ .",
        family: str | None = None,
        *,
        link: str | None = None,
        effects: str = "estimated",
        options: dict[str, Any] | None = None,
        levels: Any = None,
    ) -> None:
        super().__init__(formula, family, link=link, effects=effects, options=options)
        self.levels = levels

    def __sklearn_clone__(self) -> Self:
        clone: Self = super().__sklearn_clone__()
        if (labels := labels_for_clone(self._labels)) is not None:
            clone._labels = labels
        return clone

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        labels = labels_for_pickle(self._labels)
        return state if labels is None else state | {"_labels": labels}

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the formula to the columns of ``X`` and the classes ``y``; return the estimator."""
        values = self._target(y)
        with _in_our_errors():
            check_classification_targets(values)
            self.classes_, codes = np.unique(values, return_inverse=True)
            target = pd.Categorical.from_codes(codes, self.classes_)
        weights = _numbers("sample_weight", 1.0 if sample_weight is None else sample_weight)
        counted = weights != 0 if weights.shape == codes.shape else True
        if len(np.unique(codes[counted])) == 1:
            raise DataError("y has only one class; a classifier needs two or more.")
        family = "binomial" if len(self.classes_) == 2 else "multinomial"
        family = family if self.family is None else self.family
        if not get_family(family).has_classes:
            raise ModelError(f'family="{family}" predicts a number; use Regressor.')
        ordered = get_family(family).ordered
        if self.levels is not None and not ordered:
            raise inapplicable("levels", 'family="ordinal"')
        if ordered:
            target = target.reorder_categories(
                self.classes_[self._ranks(y).argsort()], ordered=True
            )
        return self._fit(X, target, sample_weight, family)

    def _ranks(self, y: Any) -> np.ndarray:
        """Numbers that put `classes_` in their ordinal order."""
        labels = labels_of(self.classes_, y, self._labels)
        if self.levels is None:
            if isinstance(labels, pd.CategoricalIndex):
                return labels.codes
            if labels.dtype.kind in "fiub":
                return labels.to_numpy()
            raise DataError(
                "The classes have no order that this classifier can see; give levels=, or make y "
                "numeric or an ordered categorical."
            )
        order = pd.Index(list(self.levels) if is_list_like(self.levels) else [])
        if len(order) < 2 or not order.is_unique or "mixed" in order.inferred_type:
            raise ModelError("levels= lists the classes once each, lowest first.")
        if labels.empty and self.classes_[-1] != len(order) - 1:
            raise DataError("levels= must list just the classes that the ensemble's y has.")
        labels = order.sort_values()[self.classes_] if labels.empty else labels
        if ((ranks := order.get_indexer(labels)) < 0).any():
            raise DataError(
                f"y has the class {labels[ranks < 0].tolist()[0]!r}; add it to levels=."
            )
        return ranks

    def predict_proba(self, X: Any) -> Any:
        """Each row's probabilities, with a column for each of `classes_`."""
        predicted = self._predict(X).to_numpy()
        if predicted.ndim == 1:
            return np.column_stack([1 - predicted, predicted])
        # A class whose rows all have weight zero, or are incomplete, is not in the model.
        chances = pd.DataFrame(predicted, columns=self.fit_._fitted.target.classes)
        return chances.reindex(columns=self.classes_, fill_value=0.0).to_numpy(copy=True)

    def predict(self, X: Any) -> Any:
        """The likeliest class of each row."""
        chances = self.predict_proba(X)
        if (lost := np.isnan(chances).any(axis=1)).any():
            raise DataError(
                f"The fit does not identify the class of {lost.sum()} rows (first at row "
                f"{lost.argmax()}), such as those in an empty cell; use predict_proba(), which is "
                "NaN there, or fewer terms."
            )
        return self.classes_[chances.argmax(axis=1)]

    def decision_function(self, X: Any) -> Any:
        """The log odds of the second of two classes; with more, each one's log probability."""
        logs = np.log(self.predict_proba(X).clip(np.finfo(float).tiny))  # metrics refuse infinity
        return logs[:, 1] - logs[:, 0] if len(self.classes_) == 2 else logs
