"""A small panel and a model of each kind, for the tests of saved files and Dask frames."""

import numpy as np
import pandas as pd


def make_panel(units=40, periods=6, seed=5):
    rng = np.random.default_rng(seed)
    rows = units * periods
    unit = np.repeat(np.arange(units), periods)
    x, z = rng.normal(size=(2, rows))
    eta = 0.6 * x - 0.3 * z + rng.normal(size=units)[unit]
    latent = eta + rng.logistic(size=rows)
    count = rng.poisson(np.exp(0.5 + 0.6 * eta) * rng.gamma(3, 1 / 3, rows))
    return pd.DataFrame(
        {
            "id": [f"{k:03}" for k in unit],
            "unit": unit,
            "t": np.tile(np.arange(periods), units),
            "x": x,
            "z": z,
            "g": np.array(["a", "b", "None"])[np.sort(rng.integers(3, size=rows))],
            "h": rng.choice(["左", "右"], rows),
            "w": rng.integers(1, 4, rows).astype(float),
            "y": eta + rng.normal(size=rows),
            "yes": latent > 0,
            "grade": np.digitize(latent, [-1, 1]),
            "count": count,
            "sparse": count * (rng.random(rows) < 0.7),
            "size": rng.gamma(4, np.exp(0.3 * eta) / 4),
        }
    )


MODELS = {
    "linear": ("y ~ poly(x, 2) + scale(z) + g", "gaussian", {"weights": "w"}),
    "probit": ("yes ~ x + h + factor(t)", "binomial", {"link": "probit"}),
    "negbin": ("count ~ x + offset(log(w))", "negbin", {}),
    "ordinal": ("grade ~ x", "ordinal", {"nominal": "~ h"}),
    "multinomial": ("grade ~ x + h", "multinomial", {"reference": 1}),
    "zip": ("sparse ~ x | z", "zip", {}),
    "hurdle": ("sparse ~ x + h", "hurdle_negbin", {}),
    "conditional": ("yes ~ x + h + strata(id)", "binomial", {}),
    "conditional-ordinal": ("grade ~ x + z + strata(id)", "ordinal", {}),
    "absorbed": ("count ~ x + lag(z) + fe(id)", "poisson", {"panel": ("id", "t")}),
    "hybrid": ("yes ~ within(x) + between(x) + within(h) + (1 | id)", "binomial", {}),
    "slopes": ("y ~ x + (1 + x | id)", "gaussian", {"reml": True}),
}
