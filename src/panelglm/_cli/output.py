"""Results as strict JSON, and as CSV that a spreadsheet will not run."""

import json
import math
from typing import Any

import pandas as pd

from panelglm._fit import Fit

_FORMULA_STARTS = tuple("=+-@\t\r＝＋－＠")


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def as_csv(frame: pd.DataFrame) -> str:
    safe = frame.apply(lambda c: c if c.dtype.kind in "fiub" else c.astype(object).map(_inert))
    return str(safe.rename(columns=_inert).to_csv(index=False, lineterminator="\n")).rstrip("\n")


def _plain(value: Any) -> Any:
    if isinstance(value, dict | pd.Series | pd.DataFrame):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if pd.isna(value) or (isinstance(value, float) and math.isinf(value)):
        return None
    return value.item() if hasattr(value, "item") else value


def as_json(value: Any) -> str:
    """JSON has no NaN or infinity, so these are null."""
    return json.dumps(_plain(value), allow_nan=False, default=str, indent=2)


def describe(fit: Fit) -> dict[str, Any]:
    names = ("formula", "family", "link", "method", "coef", "se", "loglik", "aic", "bic", "nobs")
    return {name: getattr(fit, name) for name in names} | {
        "p_value": fit.tidy()["p_value"],
        "infinite": {term: f"{b:+}" for term, b in fit.coef.items() if math.isinf(b)},
        "weight_type": fit.weight_type,
        "converged": fit.converged,
        "missing": fit.sample.missing,
        "groups": fit.sample.groups,
        "dispersion": fit.dispersion,
        "theta": fit.theta,
        "re_cov": fit.re_cov,
    }
