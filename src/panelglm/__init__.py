"""Fast, exact regression for panel data with binary, ordered, categorical and count outcomes."""

from importlib import import_module
from typing import Any

from panelglm._api import fit
from panelglm._errors import PanelGLMError, PanelGLMWarning
from panelglm._fit import Fit

# Loaded on first use, so that importing panelglm stays quick.
_LATER = {
    "anova": "_inference.compare",
    "hausman": "_inference.compare",
    "table": "_report.table",
    "Fits": "_batch.fits",
    "fit_many": "_batch.many",
    "fit_arrays": "_batch.arrays",
    "power": "_batch.power",
    "load": "_storage.load",
    "Posterior": "_bayes.posterior",
    "sample": "_bayes.sample",
    "dataset": "_datasets",
    "read": "_files",
}

__all__ = ["Fit", "PanelGLMError", "PanelGLMWarning", "fit", *_LATER]


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module 'panelglm' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"panelglm.{_LATER[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
