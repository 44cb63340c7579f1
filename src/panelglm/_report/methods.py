"""A fit's summary and plots."""

from panelglm._inference.methods import Inference


class Reports(Inference):
    pass
