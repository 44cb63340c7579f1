"""Saving a fit."""

from panelglm._results.results import Results


class Saving(Results):
    pass
