"""Kernels that put a small matrix in each vector lane."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from panelglm._kernels import core


@pytest.mark.parametrize("size", [1, 2, 3, 8, 16, 17])
def test_eigenvalues_of_every_rank_and_scale(size):
    rng = np.random.default_rng(size)
    roots = [rng.normal(size=(size, rank)) for rank in range(size + 2)]
    plane = np.linalg.qr(roots[size])[0][:, : size // 2]
    matrices = [own @ own.T for own in (*roots, plane, 1e-40 * roots[-1], 1e40 * roots[-1])]
    matrices += [np.eye(size), np.ones((size, size)), roots[size] + roots[size].T]
    for matrix, values, axes in zip(matrices, *core.eigen(np.array(matrices)), strict=True):
        error = 1e-13 * np.abs(matrix).max()
        assert_allclose(np.sort(values), np.linalg.eigvalsh(matrix), 0, error)
        assert_allclose(axes * values @ axes.T, matrix, 0, error)
        assert_allclose(axes.T @ axes, np.eye(size), 0, 1e-13)


def test_a_matrix_of_nan_leaves_its_neighbours_alone():
    roots = np.random.default_rng(0).normal(size=(5, 4, 4))
    matrices = roots @ roots.swapaxes(1, 2)
    before, matrices[2] = core.eigen(matrices)[0], np.nan
    after = core.eigen(matrices)[0]
    assert np.isnan(after[2]).all()
    assert_array_equal(np.delete(after, 2, 0), np.delete(before, 2, 0))


@pytest.mark.parametrize("size", [1, 3, 9])
def test_one_matrix_exceeds_a_multiple_of_another(size):
    roots = np.random.default_rng(size).normal(size=(2, 11, size, size + 2))
    a, b = roots @ roots.swapaxes(2, 3)
    least, below = np.linalg.eigvals(np.linalg.solve(b, a)).real.min(axis=1), np.arange(11) % 3 == 0
    assert_array_equal(core.exceeds(a, b, least * np.where(below, 0.999, 1.001)), below)


@pytest.mark.parametrize("height", [1, 3, 8, 9, 16, 21])
@pytest.mark.parametrize("width", [1, 5, 8, 13, 16, 17])
def test_congruent_matrices_of_every_shape(height, width):
    rng = np.random.default_rng(0)
    left, middle = rng.normal(size=(3, height, width)), rng.normal(size=(3, width, width))
    for a, b in (left, middle), (left[0], middle), (left, middle[0]), (left[0], middle[0]):
        assert_allclose(core.congruent(a, b), a @ b @ a.swapaxes(-1, -2), 0, 1e-12)
