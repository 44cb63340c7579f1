"""The example data sets."""

from importlib.resources import files

import pandas as pd

from panelglm._errors import DataError

_NO_YES = ["no", "yes"]
# Each data set's factors, with their levels spelt and ordered as in R.
_LEVELS: dict[str, dict[str, list[str]]] = {
    "males": {
        "union": _NO_YES,
        "ethn": ["other", "black", "hisp"],
        "married": _NO_YES,
        "health": _NO_YES,
        "industry": [
            "Agricultural",
            "Mining",
            "Construction",
            "Trade",
            "Transportation",
            "Finance",
            "Business_and_Repair_Service",
            "Personal_Service",
            "Entertainment",
            "Manufacturing",
            "Professional_and_Related Service",
            "Public_Administration",
        ],
        "occupation": [
            "Professional, Technical_and_kindred",
            "Managers, Officials_and_Proprietors",
            "Sales_Workers",
            "Clerical_and_kindred",
            "Craftsmen, Foremen_and_kindred",
            "Operatives_and_kindred",
            "Laborers_and_farmers",
            "Farm_Laborers_and_Foreman",
            "Service_Workers",
        ],
        "residence": ["rural_area", "north_east", "nothern_central", "south"],
    },
    "wine": {
        "rating": list("12345"),
        "temp": ["cold", "warm"],
        "contact": _NO_YES,
        "bottle": list("12345678"),
        "judge": list("123456789"),
    },
    "epil": {"trt": ["placebo", "progabide"]},
}
_ORDERED = {("wine", "rating")}


def dataset(name: str) -> pd.DataFrame:
    """Load an example panel, with its factors' levels in R's order.

    Parameters
    ----------
    name : {"males", "wine", "epil"}
        ``"males"``: union membership and wages of 545 men (``nr``) over 8 years, from Vella and
        Verbeek (1998), as ``Males`` in the R package plm 2.6-7 (GPL >= 2).
        ``"wine"``: bitterness (``rating``, ordered) of 8 bottles by 9 judges, from Randall
        (1989), as ``wine`` in ordinal 2025.12-29 (GPL >= 2).
        ``"epil"``: seizure counts (``y``) of 59 patients over 4 periods, from Thall and Vail
        (1990), as ``epil`` in MASS 7.3-66 (GPL-2 or GPL-3).

    Returns
    -------
    pandas.DataFrame
        A new frame at each call.

    Examples
    --------
    >>> import panelglm as pg
    >>> pg.dataset("males").shape
    (4360, 12)
    """
    if not isinstance(name, str) or name not in _LEVELS:
        raise DataError(f"there is no data set {name!r}; choose {', '.join(map(repr, _LEVELS))}.")
    factors = {
        column: pd.CategoricalDtype(levels, ordered=(name, column) in _ORDERED)
        for column, levels in _LEVELS[name].items()
    }
    with (files(__name__) / f"{name}.csv").open("rb") as source:
        return pd.read_csv(source, dtype=factors)
