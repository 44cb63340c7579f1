"""Column names, order and values against R's model.matrix."""

import numpy as np
import pandas as pd
import pytest

from panelglm._formula import build_design

# R 4.5.3: colSums(model.matrix(y ~ <right side>, d) * 1:24), with d as below.
FROM_R = {
    "x * a": {
        "(Intercept)": 300.0,
        "x": 1755.0,
        "aq": 100.0,
        "ar": 108.0,
        "x:aq": 324.0,
        "x:ar": 786.0,
    },
    "0 + a + b": {"ap": 92.0, "aq": 100.0, "ar": 108.0, "bv": 162.0},
    "0 + x:a + b": {"bu": 138.0, "bv": 162.0, "x:ap": 645.0, "x:aq": 324.0, "x:ar": 786.0},
    "a:b": {
        "(Intercept)": 300.0,
        "ap:bu": 46.0,
        "aq:bu": 38.0,
        "ar:bu": 54.0,
        "ap:bv": 46.0,
        "aq:bv": 62.0,
        "ar:bv": 54.0,
    },
    "a/(x + b)": {
        "(Intercept)": 300.0,
        "aq": 100.0,
        "ar": 108.0,
        "ap:x": 645.0,
        "aq:x": 324.0,
        "ar:x": 786.0,
        "ap:bv": 46.0,
        "aq:bv": 62.0,
        "ar:bv": 54.0,
    },
    "b %in% a + a": {
        "(Intercept)": 300.0,
        "aq": 100.0,
        "ar": 108.0,
        "bv:ap": 46.0,
        "bv:aq": 62.0,
        "bv:ar": 54.0,
    },
    "(x + a + b)^2 - a:b": {
        "(Intercept)": 300.0,
        "x": 1755.0,
        "aq": 100.0,
        "ar": 108.0,
        "bv": 162.0,
        "x:aq": 324.0,
        "x:ar": 786.0,
        "x:bv": 887.0,
    },
    "z:x + . - k": {
        "(Intercept)": 300.0,
        "x": 1755.0,
        "z": 1.54432096,
        "aq": 100.0,
        "ar": 108.0,
        "bv": 162.0,
        "lTRUE": 115.0,
        "z:x": 50.34702321,
    },
    "-1 + l + a": {"lFALSE": 185.0, "lTRUE": 115.0, "aq": 100.0, "ar": 108.0},
    "x:l": {"(Intercept)": 300.0, "x:lFALSE": 1121.0, "x:lTRUE": 634.0},
    "a + a:b:x": {
        "(Intercept)": 300.0,
        "aq": 100.0,
        "ar": 108.0,
        "ap:bu:x": 305.0,
        "aq:bu:x": 158.0,
        "ar:bu:x": 405.0,
        "ap:bv:x": 340.0,
        "aq:bv:x": 166.0,
        "ar:bv:x": 381.0,
    },
    "poly(x, 2):b + scale(z)": {
        "(Intercept)": 300.0,
        "scale(z)": -15.02391425,
        "poly(x, 2)1:bu": 3.630806405,
        "poly(x, 2)2:bu": -7.393351644,
        "poly(x, 2)1:bv": -4.1064579,
        "poly(x, 2)2:bv": 4.851063858,
    },
    "poly(x, 1) + poly(z, degree = 2, raw = T)": {
        "(Intercept)": 300.0,
        "poly(x, 1)": -0.4756514942,
        "poly(z, degree = 2, raw = T)1": 1.54432096,
        "poly(z, degree = 2, raw = T)2": 149.1217079,
    },
    "I(x*1e5) + I(x/0.0001) + I(-x**2) + I(k%%2) + I(k%/%2)": {
        "(Intercept)": 300.0,
        "I(x * 1e+05)": 175500000.0,
        "I(x/1e-04)": 17550000.0,
        "I(-x^2)": -13263.0,
        "I(k%%2)": 200.0,
        "I(k%/%2)": 232.0,
    },
    "I(a%in%c('p','q')) + I(!l&x>3|z<0)": {
        "(Intercept)": 300.0,
        'I(a %in% c("p", "q"))TRUE': 192.0,
        "I(!l & x > 3 | z < 0)TRUE": 209.0,
    },
    "ifelse(z > 0, log(z), 0) + pmin(x, z, 0.3) + round(z, 1)": {
        "(Intercept)": 300.0,
        "ifelse(z > 0, log(z), 0)": -83.74592578,
        "pmin(x, z, 0.3)": -53.87214376,
        "round(z, 1)": -3.330669074e-16,
    },
    "log(x, 2) + log1p(x) + sin(2*pi*x/7) + I(x - mean(x))": {
        "(Intercept)": 300.0,
        "log(x, 2)": 668.8712837,
        "log1p(x)": 535.6266831,
        "sin(2 * pi * x/7)": 69.05756966,
        "I(x - mean(x))": -7.5,
    },
    "factor(k, levels = c(3, 1, 2), labels = c('c', 'a', 'b'))": {
        "(Intercept)": 300.0,
        'factor(k, levels = c(3, 1, 2), labels = c("c", "a", "b"))a': 68.0,
        'factor(k, levels = c(3, 1, 2), labels = c("c", "a", "b"))b': 100.0,
    },
    "relevel(factor(a), 'q') + relevel(factor(k), 2)": {
        "(Intercept)": 300.0,
        'relevel(factor(a), "q")p': 92.0,
        'relevel(factor(a), "q")r': 108.0,
        "relevel(factor(k), 2)1": 68.0,
        "relevel(factor(k), 2)3": 132.0,
    },
    "as.numeric(factor(a)) + factor(k/2) + I(a == 'p')": {
        "(Intercept)": 300.0,
        "as.numeric(factor(a))": 616.0,
        "factor(k/2)1": 100.0,
        "factor(k/2)1.5": 132.0,
        'I(a == "p")TRUE': 92.0,
    },
    "ifelse(x > 5, 'hi', 'lo') + scale(x, center = FALSE)": {
        "(Intercept)": 300.0,
        'ifelse(x > 5, "hi", "lo")lo': 138.0,
        "scale(x, center = FALSE)": 256.4680012,
    },
}


@pytest.mark.parametrize("right", FROM_R)
def test_matches_model_matrix(right):
    i = np.arange(24)
    data = pd.DataFrame(
        {
            "y": i % 5,
            "x": 1 + i * 7 % 11,
            "z": np.sin(i),
            "a": np.array(["p", "q", "r"])[i % 3],
            "b": np.array(["u", "v"])[i // 2 % 2],
            "k": 1 + i // 4 % 3,
            "l": i % 5 < 2,
        }
    )
    main = build_design(f"y ~ {right}", data)[0].main
    columns = np.array([np.ones(24)] * main.intercept + list(main.columns))
    assert main.labels == tuple(FROM_R[right])
    assert columns @ (i + 1) == pytest.approx(list(FROM_R[right].values()), abs=1e-9, rel=1e-9)
