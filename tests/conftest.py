import warnings

import pytest

import panelglm as pg


@pytest.fixture
def quiet():
    """For tests whose small panels draw warnings that are not their subject."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pg.PanelGLMWarning)
        yield
