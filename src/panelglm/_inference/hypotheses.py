"""Wald tests of linear hypotheses written as text, such as "a - 2 * b = 1"."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from panelglm._design import Floats
from panelglm._errors import ModelError
from panelglm._results.coefficients import coefficients, quadratic_form
from panelglm._results.distributions import wald_tail
from panelglm._results.fitted import Fitted
from panelglm._rows import ByFit

MOST_CHARACTERS = 20_000
MOST_HYPOTHESES = 5_000
MOST_DEPTH = 50
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SYMBOL = re.compile(r"==|[-+*/()=]")
_QUOTED = re.compile(r"`([^`]+)`")
_UNKNOWN = re.compile(r"[^-+*/=]+")


class _Reader:
    """An expression's value is its weight on each coefficient, and then its constant."""

    def __init__(self, text: str, names: dict[str, int]) -> None:
        self.text, self.names = text, names
        self.tokens = [*self._split(), ""][::-1]

    def fail(self, reason: str) -> NoReturn:
        shown = self.text if len(self.text) < 200 else self.text[:200] + "..."
        raise ModelError(f"Cannot test {shown!r}: {reason}.")

    def _split(self) -> Iterator[str | int | float]:
        """Symbols, coefficients' positions and numbers. Names hold symbols, so they go first."""
        text, at = self.text, 0
        lengths = sorted({len(name) for name in self.names}, reverse=True)
        while at < len(text):
            if text[at].isspace():
                at += 1
                continue
            name = next((text[at : at + n] for n in lengths if self._is_name(at, at + n)), None)
            found = None
            if name is not None:
                yield self.names[name]
            elif (found := _QUOTED.match(text, at)) and found[1] in self.names:
                yield self.names[found[1]]
            elif found := _NUMBER.match(text, at):
                yield float(found[0])
            elif found := _SYMBOL.match(text, at):
                yield found[0][0]
            else:
                word = _UNKNOWN.findall(text, at)[0].strip()[:80]
                if word[0] in "<>!^":
                    self.fail("a hypothesis is a linear equation, made with + - * / and =")
                near = get_close_matches(word, list(self.names), 1)
                self.fail(
                    f"there is no coefficient {word!r}; "
                    + (f"the nearest is {near[0]!r}" if near else "see coef for the names")
                )
            at = found.end() if found else at + len(name or "")

    def _is_name(self, start: int, end: int) -> bool:
        return self.text[start:end] in self.names and not re.match(
            r"[\w.]", self.text[end : end + 1]
        )

    def restrictions(self) -> list[Floats]:
        """Each is zero under the hypothesis. Without an equals sign, the expression is."""
        sides = [self._sum(0)]
        while (token := self.tokens.pop()) == "=":
            sides.append(self._sum(0))
        if token != "":
            self.fail("an operator is missing or a bracket is unmatched; write products as 2 * x")
        rows = [a - b for a, b in pairwise(sides)] or sides
        if not np.isfinite(rows).all():
            self.fail("it divides by zero, or its numbers are too large")
        if not all(row[:-1].any() for row in rows):
            self.fail("it restricts no coefficient")
        return rows

    def _sum(self, depth: int) -> Floats:
        value = self._product(depth)
        while self.tokens[-1] in ("+", "-"):
            value = value + self._product(depth)  # the sign is read as the product's own
        return value

    def _product(self, depth: int) -> Floats:
        value = self._signed(depth)
        while self.tokens[-1] in ("*", "/"):
            divide, other = self.tokens.pop() == "/", self._signed(depth)
            if not other[:-1].any():
                value = value / other[-1] if divide else value * other[-1]
            elif divide or value[:-1].any():
                self.fail("it must be linear; multiply or divide coefficients by numbers only")
            else:
                value = other * value[-1]
        return value

    def _signed(self, depth: int) -> Floats:
        sign, value = 1.0, np.zeros(len(self.names) + 1)
        while (token := self.tokens.pop()) in ("+", "-"):
            sign *= -1 if token == "-" else 1
        if isinstance(token, int):
            value[token] = 1.0
        elif isinstance(token, float):
            value[-1] = token
        elif token != "(":
            self.fail("a coefficient or a number is missing")
        elif depth >= MOST_DEPTH:
            self.fail(f"brackets may nest {MOST_DEPTH} deep")
        else:
            value = self._sum(depth + 1)
            if self.tokens.pop() != ")":
                self.fail("a bracket is not closed")
        return sign * value


def read_hypotheses(hypotheses: str | Sequence[str], names: tuple[str, ...]) -> Floats:
    texts: Any = hypotheses if isinstance(hypotheses, list | tuple | pd.Index) else [hypotheses]
    if not len(texts) or not all(isinstance(text, str) for text in texts):
        raise ModelError('wald() takes a hypothesis such as "a = b", or a list of them.')
    if max(map(len, texts)) > MOST_CHARACTERS or (
        sum(max(text.count("="), 1) for text in texts) > MOST_HYPOTHESES
    ):
        raise ModelError(
            f"wald() takes at most {MOST_HYPOTHESES:,} hypotheses of {MOST_CHARACTERS:,} "
            "characters each; test fewer at a time."
        )
    positions = {name: j for j, name in enumerate(names)}
    with np.errstate(all="ignore"):
        return np.array([row for text in texts for row in _Reader(text, positions).restrictions()])


def restricted(rows: Floats, values: Floats, covariance: Floats) -> tuple[ByFit, Floats]:
    """Wald's statistic, and independent contrasts that say what the rows do.

    The values and their covariance may have a leading axis of fits.
    """
    # In standard errors and at unit length, so that the rank does not depend on the units.
    se = np.sqrt(np.abs(covariance.diagonal(0, -2, -1)))
    se = np.where(se > 0, se, 1.0)[..., None, :]
    with np.errstate(all="ignore"):
        rows = rows / np.abs(rows[:, :-1]).max(axis=1, keepdims=True)
        lengths = np.linalg.norm(rows[:, :-1] * se, axis=-1, keepdims=True)
        gaps = (values @ rows[:, :-1].T + rows[:, -1])[..., None] / lengths
        left, sizes, right = np.linalg.svd(rows[:, :-1] * se / lengths, full_matrices=False)
        rank = int((sizes > 1e-10 * sizes[..., :1]).sum(axis=-1).max())
        left, right = left[..., :rank], right[..., :rank, :] / se
        along = left.swapaxes(-1, -2) @ gaps
        if (np.abs(gaps - left @ along).max(-2) > 1e-8 * np.abs(gaps).max(-2, initial=1)).any():
            raise ModelError("The hypotheses contradict one another; test them separately.")
        own = right @ covariance @ right.swapaxes(-1, -2)
        return quadratic_form(along[..., 0] / sizes[..., :rank], own), right


def wald(fitted: Fitted, hypotheses: str | Sequence[str]) -> pd.Series:
    return single_test(*wald_numbers(fitted, read_hypotheses(hypotheses, fitted.parameters.names)))


def wald_numbers(fitted: Fitted, rows: Floats) -> tuple[float, int, float]:
    estimates, names = fitted.estimates, fitted.parameters.names
    involved = np.flatnonzero(rows[:, :-1].any(axis=0))
    values, covariance = coefficients(fitted)[involved], estimates.covariance.matrix
    for j, value in zip(involved, values, strict=True):
        if not np.isfinite(value):
            reason = "aliased or not identified (NaN)" if np.isnan(value) else "infinite"
            raise ModelError(
                f"{names[j]} is {reason}, so it has no Wald test; leave it out, or "
                "compare two fits with pg.anova()."
            )
    if estimates.covariance.lacks(rows[:, :-1]).any():
        raise ModelError(
            "The sandwich gives no variance for this hypothesis, as the fit's warning explains; "
            'test other terms, or fit with vcov="model".'
        )
    own = covariance[np.ix_(involved, involved)]
    statistic, right = restricted(rows[:, [*involved, -1]], values, own)
    rank = len(right)
    if estimates.covariance.factored is not None and rank == len(rows):
        gaps = rows[:, involved] @ values + rows[:, -1]
        statistic = quadratic_form(*estimates.covariance.uncancelled(rows[:, :-1], gaps))
    if np.isnan(statistic):
        raise ModelError(
            f"The covariance of these {rank} restrictions is singular, as it is when there are no "
            "more clusters than restrictions, or negative, as several ways of clusters can leave "
            "it; test fewer at a time, or cluster by one column."
        )
    contrasts = np.zeros((rank, len(names)))
    contrasts[:, involved] = right
    p_value = wald_tail(statistic, fitted.reference, contrasts)
    if np.isnan(p_value) and np.isnan(fitted.reference.joint(contrasts)):
        raise ModelError(
            f"Too few clusters bear on these {rank} restrictions; test fewer at a time."
        )
    return float(statistic), rank, float(p_value)


def single_test(statistic: float, df: int, p_value: float) -> pd.Series:
    return pd.Series({"statistic": statistic, "df": df, "p_value": p_value})
