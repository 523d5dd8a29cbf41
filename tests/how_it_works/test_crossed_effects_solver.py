"""The solver for crossed effects, against dense least squares on their indicators."""

import numpy as np
import pytest

from lsqformula.linalg import crossed, schur
from lsqformula.linalg.crossed import Crossed


def codes_of(shape, random, n=600):
    a = random.integers(0, 150, n)
    return {
        "two": [random.integers(0, 60, n), a],
        "chain": [a, a + random.integers(0, 2, n)],
        "islands": [a // 30 * 8 + random.integers(0, 8, n), a, random.integers(0, 5, n)],
        "nested": [a, a // 4, random.integers(0, 40, n), random.integers(0, 3, n)],
        "sum": [a % 20, a // 20, a % 20 + a // 20],
        "thin": list(random.integers(0, 230, (3, n))),
    }[shape]


@pytest.mark.parametrize("direct, partners", [(250, 12), (6, 12), (6, 2)])
@pytest.mark.parametrize("shape", ["two", "chain", "islands", "nested", "sum", "thin"])
def test_equals_least_squares_on_indicators(shape, direct, partners, monkeypatch):
    for module in (schur, crossed):
        monkeypatch.setattr(module, "DIRECT_LEVELS", direct)
    monkeypatch.setattr(crossed, "_MOST_PARTNERS", partners)
    random = np.random.default_rng(len(shape))
    codes = codes_of(shape, random)
    sizes = [int(own.max()) + 2 for own in codes]  # the last level has no rows
    weights, z = random.uniform(0.1, 10, 600), random.normal(size=(600, 2))
    root = np.sqrt(weights)[:, None]
    D = root * np.hstack([np.eye(size)[own] for own, size in zip(codes, sizes)])
    values, vectors = np.linalg.eigh(D @ D.T)
    span = vectors[:, values > 1e-9]
    fitted = span @ (span.T @ (root * z))

    solver = Crossed(codes, sizes, weights)
    effects, products = solver.solve(D.T @ (root * z), np.linalg.norm(root * z, axis=0))
    np.testing.assert_allclose(D @ effects, fitted, rtol=0, atol=1e-7)
    np.testing.assert_allclose(products, fitted.T @ fitted, rtol=1e-11)
    np.testing.assert_allclose(D @ solver.normalise(effects[:, 0]), fitted[:, 0], atol=1e-7)
    np.testing.assert_allclose(D @ solver.null(), 0, atol=1e-7)
    levels = np.array([own + where.start for own, where in zip(codes, solver.spans)])
    np.testing.assert_allclose(weights * solver.leverage(levels), (span**2).sum(axis=1), atol=1e-9)


@pytest.mark.parametrize("islands", [1, 2])
def test_busy_levels_past_the_first_few_still_decide_what_is_connected(islands, monkeypatch):
    monkeypatch.setattr(schur, "_FEW_BUSY", 2)
    random = np.random.default_rng(0)
    a = np.arange(200).repeat(15)
    island = a * islands // 200
    b = island * 50 + random.integers(0, 50, len(a))
    solver = Crossed([a, b], [200, 50 * islands], None)
    effects = solver.normalise(random.normal(size=200 + 50 * islands))
    assert np.flatnonzero(effects[200:] == 0).tolist() == [0, 50][:islands]
