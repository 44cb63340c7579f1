"""Posteriors and their densities against numerical integration, written with scipy.stats alone."""

import dataclasses

import numpy as np
import pandas as pd
import panels
import pytest
from panels import CELLS, Cell, panel
from scipy import special, stats

import panelglm as pg
from panelglm._bayes.choice import choose_priors
from panelglm._bayes.density import PosteriorDensity
from panelglm._bayes.likelihood import SampledLikelihood
from panelglm._bayes.parameters import correlations, parameters
from panelglm._kernels import CONVERGED, GRADIENT

pytestmark = pytest.mark.filterwarnings("ignore:R-hat|There are fewer|.* divergence")
RUN = {"chains": 2, "draws": 2500, "tune": 200, "seed": 1, "threads": 1}


def grid(*axes):
    return [a.ravel() for a in np.meshgrid(*(np.linspace(*axis) for axis in axes), indexing="ij")]


def shares(log_density):
    return special.softmax(log_density)


def agree(draws, values, weights, effective):
    """Mean and mean absolute deviation, within four Monte Carlo errors."""
    mean = weights @ values
    sd = np.sqrt(weights @ (values - mean) ** 2)
    margin = 4 * sd / np.sqrt(min(effective, len(draws) / 2))
    assert np.mean(draws) == pytest.approx(mean, abs=margin)
    assert np.mean(np.abs(draws - mean)) == pytest.approx(weights @ abs(values - mean), abs=margin)


def check(posterior, values, log_density):
    table = posterior.summary()
    assert set(table.index) == set(values)
    for name, column in values.items():
        agree(posterior.draws[name], column, shares(log_density), table.loc[name, "ess_bulk"])


def test_logit_with_priors_on_the_scale_of_an_uncentred_column():
    x, y = np.arange(10.0, 22), np.array([0, 0, 0, 1, 0, 0, 1, 0, 1, 1, 1, 1])
    priors = {"(Intercept)": "student_t(5, -2, 2)", "x": "cauchy(0.1, 0.2)"}
    a, b = grid((-30, 10, 400), (-0.7, 2, 400))
    density = stats.bernoulli.logpmf(y, special.expit(a[:, None] + b[:, None] * x)).sum(axis=1)
    density += stats.t.logpdf(a, 5, -2, 2) + stats.cauchy.logpdf(b, 0.1, 0.2)
    posterior = pg.sample("y ~ x", {"x": x, "y": y}, "binomial", priors=priors, **RUN)
    check(posterior, {"(Intercept)": a, "x": b}, density)
    predicted = posterior.predict({"x": [15.0]}, interval=0.8).iloc[0]
    chances = special.expit(posterior.draws @ [1, 15])
    assert list(predicted) == pytest.approx([chances.mean(), *chances.quantile([0.1, 0.9])])


@pytest.mark.parametrize(
    ("family", "name", "law"),
    [
        ("gaussian", "sigma", lambda y, mu, s: stats.norm.logpdf(y, mu, s)),
        ("gamma", "dispersion", lambda y, mu, s: stats.gamma.logpdf(y, 1 / s, scale=mu * s)),
        (
            "inverse_gaussian",
            "dispersion",
            lambda y, mu, s: stats.invgauss.logpdf(y, mu * s, scale=1 / s),
        ),
        ("negbin", "theta", lambda y, mu, s: stats.nbinom.logpmf(y, s, s / (s + mu))),
    ],
)
def test_shape_parameters(family, name, law):
    y = np.array([1.0, 2, 1, 4, 7, 1, 3, 2])
    a, log_s = grid((-3, 4, 200), (-5, 3, 200))
    s = np.exp(log_s)
    density = law(y, np.exp(a)[:, None], s[:, None]).sum(axis=1) + log_s
    density += stats.norm.logpdf(a, 1, 0.7) + stats.expon.logpdf(s, scale=1 / 0.8)
    priors = {"(Intercept)": "normal(1, 0.7)", name: "exponential(0.8)"}
    posterior = pg.sample("y ~ 1", {"y": y}, family, link="log", priors=priors, **RUN)
    check(posterior, {"(Intercept)": a, name: s}, density)


def test_flat_thresholds_are_flat_on_the_ordered_set():
    a, b = grid((-8, 4, 300), (-5, 7, 300))
    a, b = a[a < b], b[a < b]
    density = np.log(np.diff(special.expit([a - 99, a, b, b + 99]), axis=0)).T @ [2, 1, 3]
    data = {"y": [0, 0, 1, 2, 2, 2]}
    posterior = pg.sample("y ~ 1", data, "ordinal", priors={"*": "flat"}, **RUN)
    check(posterior, {"0|1": a, "1|2": b}, density)


def test_conditional_logit():
    x = np.array([[0.0, 1], [2, 0.5], [1, 3], [0, -1], [1, 1.5], [4, 2]])  # the first is the case
    data = {"x": x.ravel(), "y": np.tile([1, 0], 6), "id": np.repeat(np.arange(6), 2)}
    (b,) = grid((-8, 8, 800))
    density = special.log_expit(np.outer(b, x[:, 0] - x[:, 1])).sum(axis=1)
    posterior = pg.sample("y ~ x + strata(id)", data, "binomial", priors={"x": "flat"}, **RUN)
    check(posterior, {"x": b}, density)


def inflated(y, eta):
    return np.log(0.5 * (y == 0) + 0.5 * stats.poisson.pmf(y, np.exp(eta)) + 1e-300)


@pytest.mark.parametrize(
    ("family", "y", "law", "pinned"),
    [
        (
            "binomial",
            [[0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0], [1, 1, 0, 1], [0, 0, 0, 0]],
            lambda y, eta: special.log_expit((2 * y - 1) * eta),
            {},
        ),
        (
            "gaussian",
            [[-2.0, -3.5], [1.0, 4.0], [0.5, -1.0], [3.0, 6.0]],
            lambda y, eta: stats.norm.logpdf(y, eta, 2),
            {"sigma": "normal(2, 1e-4)"},
        ),
        (
            "zip",
            [[0, 0, 0], [3, 0, 5], [0, 1, 2], [9, 0, 6]],
            inflated,
            {"zero_(Intercept)": "normal(0, 1e-4)"},
        ),
    ],
)
def test_random_intercept_and_the_first_groups_effect(family, y, law, pinned):
    y, u = np.array(y), np.linspace(-6, 6, 161)
    a, sd = grid((-5, 5, 41), (0.05, 7.95, 80))
    eta = a[:, None] + sd[:, None] * u
    joint = [sum(law(value, eta) for value in rows) - u**2 / 2 for rows in y]
    density = special.logsumexp(joint, axis=2).sum(axis=0) - a**2 / 2 - (sd / 2) ** 2 / 2
    name = "count_(Intercept)" if family == "zip" else "(Intercept)"
    priors = {name: "normal(0, 1)", "sd(id)": "normal(0, 2)"} | pinned
    data = {"y": y.ravel(), "id": np.repeat(np.arange(len(y)), y.shape[1])}
    posterior = pg.sample("y ~ 1 + (1 | id)", data, family, priors=priors, **RUN)
    effective = posterior.summary()["ess_bulk"].min()
    agree(posterior.draws[name], a, shares(density), effective)
    agree(posterior.draws["sd(id)"], sd, shares(density), effective)
    weights = shares(density)[:, None] * special.softmax(joint[0], axis=1)
    effect = posterior.ranef("draws")["id"]["(Intercept)", 0]
    agree(effect, np.outer(sd, u).ravel(), weights.ravel(), effective)


@pytest.mark.parametrize("family", ["poisson", "multinomial"])
def test_correlated_effects_given_the_parameters(family):
    cell = Cell(family, "log", "slope") if family == "poisson" else Cell(family, "logit", "exact")
    data = panel(cell, [4] * 30, sd=1.5)
    formula = cell.formula("1")
    posterior = pg.sample(formula, data, family, **RUN | {"draws": 10, "tune": 50})
    run, q = posterior._run, posterior.draws.iloc[0].to_numpy()
    run = dataclasses.replace(run, params_drawn=np.tile(run.params_drawn[0], (4000, 1)))
    drawn = np.array([effects["id"][5] for effects in run.effects(np.arange(4000))])
    u = np.column_stack(grid((-6, 6, 301), (-6, 6, 301)))
    b = u @ np.linalg.cholesky([[1, q[-1]], [q[-1], 1]]).T * q[-3:-1]
    rows = data[data.id == 5]
    if family == "poisson":
        terms = stats.poisson.logpmf(rows.y, np.exp(q[0] + b @ [np.ones(4), rows.x]))
    else:
        terms = special.log_softmax(np.insert(q[:2] + b, 0, 0, axis=1), axis=1)[:, rows.y]
    weights = shares(terms.sum(axis=1) - (u**2).sum(axis=1) / 2)
    for mix in ([1, 0], [0, 1], [1, 1]):
        agree(drawn @ mix, b @ mix, weights, 4000)


def make_target(formula, data, family, priors=None, **options):
    likelihood = SampledLikelihood(panels.model(formula, data, family, **options))
    named = parameters(likelihood.model)
    return PosteriorDensity(
        likelihood, named, choose_priors(likelihood.model, named, priors)
    ), named


def check_jacobian(target, named, log_density):
    """The sampled density is the user's, times the determinant of the map found by differences."""
    whitening, model = target.whiten(), target.likelihood.model
    size, density = len(whitening.centre), target._native()

    def users(points):
        thetas, values = target.expand(points)
        own = dict(zip((p.name for p in named), values.T, strict=True))
        return pd.DataFrame(own | correlations(model, thetas))

    gaps = []
    for v in whitening.points(0.5 * np.random.default_rng(0).normal(size=(4, size))):
        steps = 1e-5 * np.eye(size)
        volume = np.linalg.slogdet((users(v + steps) - users(v - steps)).to_numpy())[1]
        gaps.append(density.evaluate(v, GRADIENT)[0] - volume - log_density(users(v[None]).iloc[0]))
    assert np.ptp(gaps) < 1e-5  # the error of the differences


@pytest.mark.parametrize(
    ("term", "centred"), [("x + z | id", False), ("x + z || id", False), ("x + z | id", True)]
)
def test_sds_and_lkj_are_on_the_users_scale(term, centred):
    data = panel(Cell("gaussian", "identity", "slope"), [6] * 12)
    data = data.assign(x=3 * data.x + 4, y=5 * data.y)
    priors = {"(Intercept)": "flat", "sigma": "flat", "sd(x | id)": "exponential(2)"}
    priors["sd(z | id)"] = "normal(1, 2)"
    if not centred:
        priors |= {"sd(id)": "cauchy(0, 3)"} | ({} if "||" in term else {"cor(id)": "lkj(3.5)"})
    target, named = make_target(f"y ~ 1 + ({term})", data, "gaussian", priors)
    z = np.column_stack([np.ones(len(data)), data.x, data.z])
    shift = np.eye(3)
    shift[0] = z.mean(axis=0) if centred else shift[0]

    def log_density(q):
        sds, cor = q[["sd(id)", "sd(x | id)", "sd(z | id)"]].to_numpy(), np.eye(3)
        if "||" not in term:
            cor[[1, 2, 2], [0, 0, 1]] = cor[[0, 0, 1], [1, 2, 2]] = q.filter(like="cor(")
        effects, same = cor * np.outer(sds, sds), np.equal.outer(*[data.id.to_numpy()] * 2)
        covariance = z @ effects @ z.T * same + q["sigma"] ** 2 * np.eye(len(z))
        value = stats.multivariate_normal.logpdf(data.y - q["(Intercept)"], cov=covariance)
        value += stats.expon.logpdf(sds[1], scale=0.5) + stats.norm.logpdf(sds[2], 1, 2)
        if not centred:
            return value + stats.cauchy.logpdf(sds[0], 0, 3) + 2.5 * np.linalg.slogdet(cor)[1]
        moved = shift @ effects @ shift.T
        own = np.sqrt(moved.diagonal())
        value += stats.t.logpdf(own[0], *named[2].default.arguments)
        value += np.linalg.slogdet(moved / np.outer(own, own))[1]
        return value + 3 * np.log(sds[0] / own[0])  # from one set of sds and cors to the other

    check_jacobian(target, named, log_density)


@pytest.mark.parametrize(
    ("thresholds", "structure"),
    [
        ("flexible", np.eye(4)),
        ("equidistant", [[1, 0], [1, 1], [1, 2], [1, 3]]),
        ("symmetric", [[1, 0, -1], [1, 0, 0], [0, 1, 0], [0, 1, 1]]),
    ],
)
@pytest.mark.parametrize("nominal", [None, "~ z"])
def test_threshold_priors_are_on_the_users_scale(thresholds, structure, nominal):
    rng = np.random.default_rng(1)
    x, z, y = rng.normal(3, 2, 80), rng.uniform(1, 2, 80), rng.integers(0, 5, 80)
    options = {"thresholds": thresholds, "nominal": nominal}
    data = {"x": x, "y": y, "z": z}
    target, named = make_target("y ~ x", data, "ordinal", {"*": "normal(0.5, 2)"}, **options)

    def log_density(q):
        blocks = q.to_numpy()[:-1].reshape(1 + bool(nominal), -1) @ np.transpose(structure)
        cuts = blocks[0] + (np.outer(z, blocks[1]) if nominal else 0) - q["x"] * x[:, None]
        chances = np.diff(special.expit(cuts), prepend=0, append=1)
        assert (chances > 0).all()
        return np.log(chances[np.arange(80), y]).sum() + stats.norm.logpdf(q, 0.5, 2).sum()

    check_jacobian(target, named, log_density)


@pytest.mark.parametrize("family", ["poisson", "ordinal", "multinomial", "zip"])
def test_default_intercepts_hold_at_the_columns_means(family):
    data = panel(Cell(family, "log" if "p" in family else "logit", "pooled"), [8] * 40)
    options = {"nominal": "~ z", "thresholds": "equidistant"} if family == "ordinal" else {}
    modes = []
    for shift in (0, 1):  # centred columns in another order, then columns far from zero
        moved = data.assign(x=data.x - data.x.mean(), z=data.z - data.z.mean())
        moved = moved.assign(x=moved.x + 50, z=moved.z - 9) if shift else moved[::-1]
        target, named = make_target("y ~ x" + " + z" * (not options), moved, family, **options)
        thetas, values = target.expand(target.whiten().centre[None])
        held = [(p.sums if p.centred is None else p.centred) @ thetas[0] for p in named]
        modes.append(np.ravel(held) if shift else values[0])
    assert modes[1] == pytest.approx(modes[0], abs=1e-5)


SAMPLED = [
    cell
    for cell in CELLS
    if cell.effects in ("pooled", "strata", "exact", "slope")
    and not cell.family.startswith("quasi")
    and (cell.family, cell.effects) != ("ordinal", "strata")
]


@pytest.mark.parametrize("cell", SAMPLED, ids=str)
def test_the_density_has_its_gradient_and_no_memory(cell):
    target, _ = make_target(cell.formula(), panel(cell, [7] * 25), cell.family, link=cell.link)
    whitening = target.whiten()
    assert target.climb(whitening.centre).status == CONVERGED
    density, size = target.density(whitening), len(whitening.centre)
    z = 0.1 * np.random.default_rng(0).normal(size=size)
    value, gradient, _ = density.evaluate(z, GRADIENT)
    sides = [
        [density.evaluate(z + h * e, GRADIENT)[0] for e in np.eye(size)] for h in (1e-4, -1e-4)
    ]
    assert np.subtract(*sides) / 2e-4 == pytest.approx(gradient, abs=1e-4)
    for far in (8.0, -8.0, 1e3):
        density.evaluate(np.full(size, far), GRADIENT)
    for again in (density, target.density(whitening)):
        assert again.evaluate(z, GRADIENT)[0] == value
        assert np.array_equal(again.evaluate(z, GRADIENT)[1], gradient)
