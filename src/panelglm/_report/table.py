"""Fits side by side."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from panelglm._errors import ModelError, listed
from panelglm._inference.intervals import exponentiated
from panelglm._options import is_count
from panelglm._report import facts
from panelglm._report.column import Column
from panelglm._report.formats import Cell, RegressionTable, Row
from panelglm._report.text import STAR_LEGEND, count, fixed, one_line, stars

MOST_DIGITS = 15


def table(
    fits: Any,
    exponentiate: bool = False,
    omit: str | Sequence[str] | None = None,
    single_row: bool = False,
    intervals: bool = False,
    note: str | None = None,
    *,
    digits: int = 3,
) -> RegressionTable:
    """Fits side by side, with their variances, counts and fit statistics.

    Likelihoods that cannot be compared never share a row, and AIC and BIC are shown for one kind
    of likelihood only.

    Parameters
    ----------
    fits : mapping of names to fits, list of fits, or one fit
        Each a `Fit` or a `Posterior`.
    exponentiate : bool
        Show odds, rate or hazard ratios. A fit whose link gives none keeps its coefficients.
    omit : str or list of str
        Coefficients to leave out: each a whole name, or else a part of names or a regular
        expression, such as ``"factor(year)"`` or ``"^zero_"``.
    single_row : bool
        Put the standard error or interval beside the estimate, not under it.
    intervals : bool
        Show 95% intervals (Wald, for a `Fit`) in place of standard errors.
    note : str
        Text to put under the table.
    digits : int
        Decimals in the estimates.

    Returns
    -------
    RegressionTable
        It prints as text, and has ``to_markdown()``, ``to_html()``, ``to_latex()`` and
        ``to_frame()``.

    Examples
    --------
    >>> import panelglm as pg
    >>> males = pg.dataset("males")
    >>> pooled = pg.fit("union ~ wage", males, "binomial")
    >>> within = pg.fit("union ~ wage + strata(nr)", males, "binomial")
    >>> pg.table({"pooled": pooled, "within": within}).to_frame().loc["wage"].tolist()
    ['0.702***', '0.514***']
    """
    _check(note, digits, exponentiate=exponentiate, single_row=single_row, intervals=intervals)
    names, columns = _columns(fits)
    frames = [column.coefficients for column in columns]
    terms = _union(frame.index for frame in frames)
    omitted = _omitted(terms, omit)
    labels = {term: term for term in terms if term not in omitted}
    descriptions = [column.description for column in columns]
    notes = ["95% intervals in brackets." if intervals else "Standard errors in parentheses."]
    if any(frame["p_value"].notna().any() for frame in frames):
        notes.append(f"{STAR_LEGEND}.")
    if exponentiate:
        meanings = [column.meanings for column in columns]
        if not any(meanings):
            raise ModelError(
                "Under these links, exponentiated coefficients are not ratios of anything; "
                "leave out exponentiate=."
            )
        frames = [exponentiated(f) if m else f for f, m in zip(frames, meanings, strict=True)]
        scales = [facts.scale_name(each) or "coefficient" for each in meanings]
        descriptions = [{**d, "Scale": s} for d, s in zip(descriptions, scales, strict=True)]
        labels = {term: facts.term_label(term, meanings) for term in labels}
        if not intervals:
            notes.append("The standard errors of ratios are by the delta method.")
    likelihoods, cautions = _likelihoods(columns)
    decimal = partial(fixed, decimals=digits)
    blocks = (
        _coefficient_rows(frames, labels, decimal, single_row, intervals),
        _rows([column.variances for column in columns], decimal),
        _rows(descriptions, one_line, numeric=False)
        + _rows([column.counts for column in columns], count, numeric=False),
        _rows([column.statistics for column in columns], decimal)
        + _rows(likelihoods, partial(fixed, decimals=2)),
    )
    notes += [f"Coefficients not shown: {len(omitted):,}."] * bool(omitted) + cautions
    notes += [f"{name}: {text}" for name, c in zip(names, columns, strict=True) for text in c.notes]
    notes += filter(str.strip, (note or "").splitlines())
    return RegressionTable(names, tuple(filter(None, blocks)), tuple(map(one_line, notes)))


def _check(note: object, digits: int, **switches: object) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool | np.bool_):
            raise ModelError(f"{name} must be True or False, not {value!r}.")
    if not isinstance(note, str | None):
        raise ModelError(f"note must be text, not {type(note).__name__}.")
    if not (is_count(digits) and digits <= MOST_DIGITS):
        raise ModelError(f"digits must be a whole number from 1 to {MOST_DIGITS}, not {digits!r}.")


def _columns(fits: Any) -> tuple[tuple[str, ...], list[Column]]:
    if not isinstance(fits, Mapping):
        several = isinstance(fits, Iterable) and not isinstance(fits, str | pd.DataFrame)
        fits = {f"({k})": fit for k, fit in enumerate(fits if several else [fits], 1)}
    if not fits:
        raise ModelError('table() needs at least one fit, as in table({"pooled": fit}).')
    for name, fit in fits.items():
        if not hasattr(fit, "_table_column"):
            raise ModelError(
                f"table() takes results of fit() or sample(), but {name} is {type(fit).__name__}; "
                'pass them as in table({"pooled": fit}).'
            )
    return tuple(map(one_line, fits)), [fit._table_column() for fit in fits.values()]


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def _omitted(terms: list[str], omit: Any) -> set[str]:
    patterns = [] if omit is None else omit if isinstance(omit, list | tuple | set) else [omit]
    omitted: set[str] = set()
    for pattern in patterns:
        if not (isinstance(pattern, str) and pattern):
            raise ModelError(f"omit must be a name or pattern, or a list of them; not {pattern!r}.")
        found = _matching(terms, pattern)
        if not found:
            raise ModelError(f"omit={pattern!r} matches none of the terms: {listed(terms)}.")
        omitted.update(found)
    return omitted


def _matching(terms: list[str], pattern: str) -> list[str]:
    """Names are full of brackets and bars, so the literal readings come first."""
    literal = [pattern] if pattern in terms else [term for term in terms if pattern in term]
    try:
        return literal or list(filter(re.compile(pattern).search, terms))
    except re.error:
        return []


def _coefficient_rows(
    frames: Sequence[pd.DataFrame],
    labels: dict[str, str],
    decimal: Callable[[float], str],
    single_row: bool,
    intervals: bool,
) -> tuple[Row, ...]:
    def cell(entry: Any) -> Cell:
        if entry is None:
            return Cell()
        spread = f"[{decimal(entry.lower)}, {decimal(entry.upper)}]"
        spread = spread if intervals else f"({decimal(entry.se)})"
        return Cell(decimal(entry.estimate), stars(entry.p_value), spread * pd.notna(entry.se))

    entries = [dict(zip(frame.index, frame.itertuples(), strict=True)) for frame in frames]
    rows = []
    for term, label in labels.items():
        cells, label = tuple(cell(entry.get(term)) for entry in entries), one_line(label)
        if single_row:
            rows.append(Row(label, cells))
        else:
            below = f"{label} ({'interval' if intervals else 'se'})"
            rows.append(Row(label, tuple(c._replace(after="") for c in cells)))
            rows.append(Row(below, tuple(Cell(c.after) for c in cells), continues=True))
    return tuple(row for row in rows if any(cell.text for cell in row.cells))


def _rows(
    values: Sequence[Mapping[str, Any]], show: Callable[[Any], str], numeric: bool = True
) -> tuple[Row, ...]:
    return tuple(
        Row(
            one_line(key),
            tuple(Cell(show(v[key]), numeric=numeric) if key in v else Cell() for v in values),
        )
        for key in _union(values)
    )


def _likelihoods(columns: list[Column]) -> tuple[list[dict[str, float]], list[str]]:
    """For each column the rows that may be read across, and notes on those that may not."""
    known, notes = [column.likelihood for column in columns], []
    if len({each.fixed_part for each in known if each and each.fixed_part is not None}) > 1:
        known = [each if each and each.fixed_part is None else None for each in known]
        notes.append(
            "REML likelihoods are left out: with different fixed parts they cannot be compared."
        )
    kinds = {each.name for each in known if each}
    samples = {each.data for each in known if each}
    if len(kinds) > 1:
        notes.append("Log-likelihoods in different rows cannot be compared.")
    if len(samples) > 1:
        notes.append("The responses or rows differ, so likelihoods and AIC cannot be compared.")
    compared = kinds if len(kinds) == 1 else {"Log-likelihood"}
    rows = [
        {each.name: each.value, **(each.criteria if each.name in compared else {})} if each else {}
        for each in known
    ]
    return rows, notes
