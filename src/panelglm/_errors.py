"""The errors and warnings that panelglm raises."""

import os
import sys
import warnings
from contextvars import ContextVar
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep


class PanelGLMError(ValueError):
    """Base of every error that panelglm raises on purpose."""


class FormulaError(PanelGLMError):
    """A formula that cannot be read or has no meaning."""


class DataError(PanelGLMError):
    """Data that the model cannot use."""


class NoRowsError(DataError):
    """No row is left to fit."""


class UninformativeError(DataError):
    """No group says anything of the coefficients."""


class ModelError(PanelGLMError):
    """A model, option or method that is not defined."""


class PanelGLMWarning(UserWarning):
    """Base of every warning that panelglm gives."""


class AliasWarning(PanelGLMWarning):
    """A column adds nothing to the others, so its coefficient is NaN."""


class SeparationWarning(PanelGLMWarning):
    """Some outcomes are predicted perfectly, so some coefficients are infinite."""


class ConvergenceWarning(PanelGLMWarning):
    """The solver or an integral did not settle."""


class BiasWarning(PanelGLMWarning):
    """The estimator is biased on a panel this short."""


# Where a batch gathers each fit's warnings; `warnings.catch_warnings` is not safe in threads.
COLLECTED: ContextVar[list[PanelGLMWarning] | None] = ContextVar("collected", default=None)


def warn(warning: PanelGLMWarning) -> None:
    """Give a warning at the caller's line, however deep in the package it arose."""
    if (found := COLLECTED.get()) is not None:
        found.append(warning)
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
