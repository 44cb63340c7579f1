"""The formulas of docs/derivations.md, written out for one group, against the kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from panelglm._kernels import core

CELLS = [(0, 0), (1, 0), (1, 1)]


def one_group(family, y, x, effects, size):
    entries = [(0, j, -1) for j in range(x.shape[1])]
    centre, scale = np.zeros(len(entries)), np.ones(len(entries))
    source = core.Source(family, y, None, list(x.T.copy()), centre, scale, (), entries, effects)
    return core.Bundles(source, None, np.array([0, len(y)]), np.array([0]), size, False)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_quadrature(count):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 2)), rng.poisson(1.5, 6).astype(float)
    z = np.c_[np.ones(6), x[:, 0]]
    beta, factor, eye = np.array([0.3, -0.4]), np.array([[0.9, 0], [0.3, 0.7]]), np.eye(2)
    axis, mass = np.polynomial.hermite_e.hermegauss(count)
    nodes = np.array([(a, b) for a in axis for b in axis])
    log_weights = np.log(np.outer(mass, mass).ravel() / (2 * np.pi)) + (nodes**2).sum(axis=1) / 2

    def visit(u):
        """h, g, slope, curvature, d1 and d2, which for the Poisson is also d3."""
        eta = x @ beta + z @ factor @ u
        d1, d2 = y - np.exp(eta), -np.exp(eta)
        h = (y * eta + d2).sum() - u @ u / 2
        return h, factor.T @ z.T @ d1 - u, z.T @ d1, z.T * d2 @ z, d1, d2

    def root_of(curvature):
        return np.linalg.inv(np.linalg.cholesky(eye - factor.T @ curvature @ factor)).T

    mode = np.zeros(2)
    for _ in range(40):
        _, g, slope, curvature, _, d2 = visit(mode)
        root = root_of(curvature)
        mode += root @ root.T @ g
    us = mode + nodes @ root.T
    hs, gs, slopes, curvatures, d1s, d2s = map(np.array, zip(*map(visit, us), strict=True))
    terms = np.exp(hs + log_weights)
    w, value = terms / terms.sum(), np.log(np.linalg.det(root) * terms.sum())

    lower = np.tril((gs.T * w @ nodes).T @ root + eye) / 2
    lb = factor @ root @ (lower + np.tril(lower, -1).T) @ root.T
    term = d2 * np.einsum("ia,ac,ic->i", z, lb @ factor.T, z)
    tau = z.T @ term
    v = root @ root.T @ (w @ gs + factor.T @ tau)
    shift = factor @ v
    by_cell = slopes.T * w @ us + 2 * curvature @ lb + np.outer(slope, v)
    by_cell += np.outer(tau + curvature @ shift, mode)
    gradient = [*x.T @ (w @ d1s + term + d2 * (z @ shift)), *(by_cell[cell] for cell in CELLS)]

    # At a node, the cell (a, c) acts as the coefficient of the column z[:, a] u[c].
    columns = np.array([np.c_[x, *(z[:, a] * u[c] for a, c in CELLS)] for u in us])
    cross = factor.T @ np.einsum("q,ia,qi,qij->aj", w, z, d2s, columns)
    for k, (a, c) in enumerate(CELLS):
        cross[c, 2 + k] += w @ slopes[:, a]
    root = root_of(np.tensordot(w, curvatures, 1))
    link = root.T @ cross
    score = np.einsum("qi,qij->qj", d1s, columns) + gs @ root @ link
    score -= w @ score
    hessian = np.einsum("q,qij,qi,qik->jk", w, columns, d2s, columns)
    hessian += link.T @ link + score.T * w @ score

    bundles = one_group(("GLM", "LOG", "MU", 1, 0, False), y, x, [(0, -1, -1), (0, 0, -1)], 5)
    kernel = core.GroupedSum(bundles, np.zeros((1, 2)), CELLS, nodes, log_weights)
    found = kernel.evaluate(np.r_[beta, [factor[cell] for cell in CELLS]])
    for ours, derived in zip(found, (value, gradient, -hessian), strict=True):
        assert_allclose(ours, derived, rtol=1e-9)


@pytest.mark.parametrize("rows", [7, 300])
def test_roots_of_unity(rows):
    rng = np.random.default_rng(1)
    x, beta = rng.normal(size=(rows, 2)), np.array([0.5, -0.8])
    p = expit(x @ beta)
    y = (rng.random(rows) < p).astype(float)
    count = (rows + 1) | 1
    z = np.exp(2j * np.pi * np.arange(count) / count)[:, None]
    a = z[:, 0] ** -y.sum() * (1 - p + p * z).prod(axis=1) / count
    s, denominator = p * z / (1 - p + p * z), a.sum().real
    mean, square = (a @ s).real / denominator, (a @ s**2).real / denominator
    covariance = (s.T * a @ s).real / denominator + np.diag(mean - square) - np.outer(mean, mean)
    value = np.log(np.where(y, p, 1 - p)).sum() - np.log(denominator)

    bundles = one_group(("GLM", "LOGIT", "BERNOULLI", 1, 0, False), y, x, [(0, -1, -1)], 2)
    found = core.ConditionalLogit(bundles, np.zeros(1)).evaluate(beta)
    for ours, derived in zip(found, (value, x.T @ (y - mean), x.T @ covariance @ x), strict=True):
        assert_allclose(ours, derived, rtol=1e-9)
