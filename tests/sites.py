"""Several panels with every kind of response, for the tests of batches."""

import numpy as np
import pandas as pd


def sites(count=4, units=40, periods=6, seed=0):
    """Panels with the same ids, in shuffled rows, whose `far` column has a centre of its own."""
    rng = np.random.default_rng(seed)
    rows = count * units * periods
    site, unit = np.arange(rows) // (units * periods), np.arange(rows) // periods
    x, z = rng.normal(size=(2, rows))
    effect = rng.normal(size=(3, count * units))[:, unit]
    eta = 0.2 * site + (0.5 + 0.4 * effect[1]) * x - 0.3 * z + 0.9 * effect[0]
    latent, mean = eta + rng.logistic(size=rows), np.exp(0.6 * eta + 0.6)
    counts = rng.poisson(mean * rng.gamma(2, 0.5, rows))
    choice = np.array([0 * eta, eta, 0.5 * x + effect[2]]) + rng.gumbel(size=(3, rows))
    frame = {
        "site": np.array(list("abcdefgh"))[site],
        "id": unit % units,
        "t": np.arange(rows) % periods,
        "x": x,
        "z": z,
        "far": z + 300 * site,
        "f": rng.choice(["p", "q", "r"], rows),
        "w": 1.0 + unit % 3,
        "real": eta + rng.normal(size=rows),
        "positive": mean * rng.gamma(4, 0.25, rows),
        "share": 1 / (1 + np.exp(-0.4 * latent)),
        "binary": (latent > 0).astype(int),
        "wins": rng.binomial(5, 1 / (1 + np.exp(-eta))),
        "count": counts,
        "zeros": counts * (rng.random(rows) < 0.7),
        "grade": np.digitize(latent, [-1, 0.3, 1.5]),
        "choice": np.array(["u", "v", "w"])[choice.argmax(axis=0)],
    }
    return pd.DataFrame(frame).sample(frac=1, random_state=1)


DATA = sites()
RESPONSES = {
    "gaussian": "real",
    "binomial": "binary",
    "poisson": "count",
    "negbin": "count",
    "gamma": "positive",
    "inverse_gaussian": "positive",
    "quasipoisson": "count",
    "quasibinomial": "binary",
    "beta": "share",
    "ordinal": "grade",
    "multinomial": "choice",
    "zip": "zeros",
    "zinb": "zeros",
    "hurdle_poisson": "zeros",
    "hurdle_negbin": "zeros",
}
FAMILIES = {
    "": list(RESPONSES),
    " + strata(id)": ["binomial", "poisson", "ordinal", "multinomial"],
    " + fe(id)": list(RESPONSES)[:9],
    " + (1 | id)": [name for name in RESPONSES if "quasi" not in name],
    " + (1 + x | id)": ["gaussian", "poisson"],
    " + fe(id) + fe(t)": ["poisson"],
    " + (1 | id) + (1 | t)": ["binomial"],
}
GRID = [(f"{RESPONSES[f]} ~ x + z{e}", f, {}) for e, names in FAMILIES.items() for f in names]
GRID += [
    (f"{RESPONSES[f]} ~ x + f{e}", f, {"weights": "w"})
    for e in ("", " + strata(id)", " + fe(id)", " + (1 | id)")
    for f in ("gaussian", "binomial", "poisson")
    if f in FAMILIES[e]
]
GRID += [
    ("binary ~ x + far", "binomial", {"link": "probit"}),
    ("real ~ x + far", "gaussian", {}),
    ("grade ~ far + x", "ordinal", {"thresholds": "symmetric", "nominal": "~ w"}),
    ("choice ~ far + x", "multinomial", {}),
    ("zeros ~ x + far | x", "hurdle_negbin", {}),
    ("count ~ x + far", "quasipoisson", {}),
    ("real ~ x + far + (1 | id)", "gaussian", {}),
    ("count ~ x + far + offset(log(w))", "poisson", {}),
    ("count ~ 0 + x + w", "poisson", {}),
    ("positive ~ x", "gamma", {"link": "log", "weights": "w"}),
    ("cbind(wins, 5 - wins) ~ x * f", "binomial", {}),
    ("binary ~ x + far + (1 | id)", "binomial", {"quadrature": 1}),
    ("binary ~ x + (1 | id)", "binomial", {"quadrature": 7}),
    ("real ~ x + (1 | id)", "gaussian", {"reml": True}),
    ("binary ~ x + fe(id)", "binomial", {"bias_correction": True}),
    ("real ~ x", "gaussian", {"cluster": "id"}),
    ("count ~ x", "poisson", {"vcov": "HC1"}),
    ("grade ~ x", "ordinal", {"nominal": "~ z", "thresholds": "equidistant"}),
    ("choice ~ x", "multinomial", {"reference": "w"}),
    ("count ~ poly(x, 2) + scale(far)", "poisson", {}),
    ("binary ~ within(x) + between(x) + (1 | id)", "binomial", {}),
    ("count ~ lag(x) + f + strata(id)", "poisson", {"panel": ("id", "t")}),
]
