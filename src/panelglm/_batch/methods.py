"""Simulation from a fit, and its bootstrap."""

from panelglm._results.results import Results


class Resampling(Results):
    pass
