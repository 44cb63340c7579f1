"""A formula in fixest's notation is refused with one that works."""

import re

import pytest

import panelglm as pg


@pytest.mark.parametrize(
    ("given", "advised"),
    [
        ("nr", "fe(nr)"),
        ("nr[exper] + year", "fe(nr[exper]) + fe(year)"),
        ("nr + year^ethn", "fe(nr) + fe(year:ethn)"),
        ("year^ethn^union + nr", "fe(year:ethn:union) + fe(nr)"),
    ],
)
def test_the_advice_can_be_pasted(given, advised):
    males = pg.dataset("males")
    with pytest.raises(pg.PanelGLMError) as error:
        pg.fit(f"wage ~ married | {given}", males)
    formula = re.findall('"(.*?)"', str(error.value))[0]
    assert formula == f"wage ~ married + {advised}"
    assert pg.fit(formula, males).converged


def test_a_caret_in_a_group_is_not_taken_for_a_power():
    with pytest.raises(pg.PanelGLMError, match="write year:school"):
        pg.fit("wage ~ married + fe(year^school)", pg.dataset("males"))
