"""What a fit answers does not depend on what else it has been asked, or is being asked."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal
from panels import Cell, panel

pytestmark = pytest.mark.usefixtures("quiet")
CALLS = [
    lambda fit: fit.confint(),
    lambda fit: fit.predict(),
    lambda fit: fit.tests(),
    lambda fit: fit.residuals(),
    lambda fit: fit.drop1(),
]


@pytest.mark.parametrize("effects", ["strata", "fe", "fe2", "exact", "slope-laplace", "crossed"])
def test_several_threads_get_the_bits_of_a_fresh_fit(effects):
    cell = Cell("binomial", "logit", effects)
    data = panel(cell, [8] * 150)
    expected, fit = [call(cell.fit(data)) for call in CALLS], cell.fit(data)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda call: call(fit), CALLS * 3))
    finally:
        sys.setswitchinterval(interval)
    for own, right in zip(found, expected * 3, strict=True):
        assert_array_equal(own, right)
