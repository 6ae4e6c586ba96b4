"""Filters, resampling and warps against scipy."""

import numpy as np
import pytest
from scipy import ndimage as ndi

from napari_congeal.core.filters import BINOMIAL, correlate, halve
from napari_congeal.core.gaps import fill
from napari_congeal.core.grid import Grid
from napari_congeal.core.spline import Spline
from napari_congeal.core.warps import Warps


@pytest.mark.parametrize("seed", range(30))
def test_correlate_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    block = rng.random(rng.choice([1, 2, 3, 15, 16, 17, 40], 3), "f4")
    taps = rng.normal(size=2 * rng.integers(0, 13) + 1)
    for axis in range(3):
        expected = ndi.correlate1d(block, taps, axis, mode="mirror")
        np.testing.assert_allclose(correlate(block, taps, axis), expected, atol=1e-5)
        expected = ndi.correlate1d(block, BINOMIAL, axis, mode="mirror", origin=-1)
        expected = expected.take(range(0, block.shape[axis], 2), axis)
        np.testing.assert_allclose(correlate(block, BINOMIAL, axis), expected, atol=1e-6)


def test_gaps_neither_spread_nor_darken():
    block = np.full((1, 20, 21), 5, "f4")
    block[0, 3, 4], block[0, 10:, 10:] = np.inf, np.nan
    np.testing.assert_allclose(fill(block), 5, rtol=1e-6)
    half = halve(block, (False, True, True))
    np.testing.assert_allclose(half[0, :5], 5, rtol=1e-6)
    assert np.isnan(half[0, 5:, 5:]).all()


def random_warps(rng, shape, bend=0.0, strain=0.1):
    moving = np.array(shape) > 1
    matrices = np.tile(np.eye(4), (2, 1, 1))
    matrices[:, :3] += rng.normal(size=(2, 3, 4)) * [strain, strain, strain, 1.5] * moving[:, None]
    knots = Grid(tuple(np.where(moving, 8, 1)), tuple(-16.0 * moving), (8.0, 8.0, 8.0))
    coefficients = rng.normal(0, bend, (2, 3, *knots.shape)) * moving[:, None, None, None]
    return Warps(matrices, Spline(coefficients, knots) if bend else None)


@pytest.mark.parametrize("shape", [(1, 31, 37), (1, 4, 64), (9, 14, 19), (2, 30, 5)])
@pytest.mark.parametrize(("order", "bend"), [(1, 0), (3, 0), (3, 0.2), (3, 1)])
@pytest.mark.parametrize("strain", [0, 0.02, 0.1, 1])  # samples lie side by side in the source, or not
def test_pull_matches_scipy(shape, order, bend, strain):
    rng = np.random.default_rng(order)
    block, warps = rng.random((2, 2, *shape), "f4"), random_warps(rng, shape, bend, strain)
    grid = Grid(shape, (0, -1.5, 2), (1, 1.1, 1 - strain / 2))
    pulled = warps.pull(block, grid, order)
    for image, result, where in zip(block, pulled, warps.coordinates(grid), strict=True):
        inside = (np.abs(where.T - (np.array(shape) - 1) / 2) <= np.array(shape) / 2).all(-1).T
        expected = [ndi.map_coordinates(channel, where, order=order, mode="mirror") for channel in image]
        np.testing.assert_allclose(result, np.where(inside, expected, np.nan), atol=2e-5)


@pytest.mark.parametrize("shape", [(1, 31, 37), (12, 20, 21)])
def test_push_and_points_undo_a_bent_warp(shape):
    rng = np.random.default_rng(0)
    warps, grid = random_warps(rng, shape, 1.0), Grid(shape)
    index, points = np.arange(50) % 2, rng.random((50, 3)) * (np.array(shape) - 1)
    np.testing.assert_allclose(warps.to_aligned(index, warps.to_image(index, points)), points, atol=1e-6)
    pushed = warps.push(warps.coordinates(grid).astype("f4"), grid, shape, order=1)
    assert np.nanmedian(np.abs(pushed - np.indices(shape))[:, 1:]) < 0.01


def test_area_change_is_the_determinant_of_the_coordinates():
    warps, grid = random_warps(np.random.default_rng(0), (1, 30, 30), 1.0), Grid((1, 20, 20), (0, 2, 2))
    (yy, yx), (xy, xx) = (np.gradient(warps.coordinates(grid)[0, axis, 0]) for axis in (1, 2))
    expected = (yy * xx - yx * xy)[1:-1, 1:-1]
    np.testing.assert_allclose(warps.area_change(grid)[0, 0, 1:-1, 1:-1], expected, atol=0.01)
