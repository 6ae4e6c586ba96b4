"""Filters, resampling and warps against scipy."""

import numba
import numpy as np
import pytest
from scipy import ndimage as ndi

from napari_congeal.core import simd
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


def test_a_fine_mask_leaves_something_on_the_next_level():
    block = np.full((2, 1, 20, 22), 5, "f4")
    block[0, :, ::2], block[1] = np.nan, np.nan
    half = halve(block, (False, True, True))
    np.testing.assert_allclose(half[0], 5, rtol=1e-6)
    assert np.isnan(half[1]).all()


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


def test_one_plane_of_a_bent_volume_is_pushed_as_in_the_whole():
    shape, plane = (12, 20, 21), Grid((1, 20, 21), (5, 0, 0))
    warps, grid = random_warps(np.random.default_rng(1), shape, 1.0), Grid(shape)
    block = np.tile(np.indices(shape, "f4"), (2, 1, 1, 1, 1))
    part = Warps(plane.inverse @ warps.matrices, warps.spline).push(block, grid, plane.shape, 1)
    assert np.nanmax(np.abs(part - warps.push(block, grid, shape, 1)[:, :, 5:6])) < 0.02


def test_area_change_is_the_determinant_of_the_coordinates():
    warps, grid = random_warps(np.random.default_rng(0), (1, 30, 30), 1.0), Grid((1, 20, 20), (0, 2, 2))
    (yy, yx), (xy, xx) = (np.gradient(warps.coordinates(grid)[0, axis, 0]) for axis in (1, 2))
    expected = (yy * xx - yx * xy)[1:-1, 1:-1]
    np.testing.assert_allclose(warps.area_change(grid)[0, 0, 1:-1, 1:-1], expected, atol=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_a_sample_is_missing_only_where_its_nearest_pixel_is(seed):
    rng = np.random.default_rng(seed)
    shape = (rng.choice([1, 1, 6]), *rng.choice([5, 16, 37], 2))
    block = np.where(rng.random((2, 2, *shape)) < 0.03, rng.choice([np.nan, np.inf]), 7).astype("f4")
    warps, grid = random_warps(rng, shape, strain=rng.choice([0, 0.03, 0.5])), Grid(shape)
    for order in (1, 3):
        for image, result, where in zip(
            block, warps.pull(block, grid, order), warps.coordinates(grid), strict=True
        ):
            nearest = [
                ndi.map_coordinates(np.isfinite(each), where, order=0, mode="grid-constant") for each in image
            ]
            np.testing.assert_allclose(result, np.where(nearest, 7, np.nan), rtol=1e-5)


def test_a_gap_is_filled_from_the_outside_in_and_no_further_than_asked():
    line = np.array([[[1, np.nan, np.nan, np.inf, np.nan, np.nan, 5]], [[np.nan] * 7]], "f4")[:, None]
    np.testing.assert_array_equal(fill(line)[:, 0, 0], [[1, 1, 1, 3, 5, 5, 5], [0] * 7])
    np.testing.assert_array_equal(fill(line, 1)[0, 0, 0], [1, 1, 0, 0, 0, 5, 5])


def test_vectors_compute_as_numpy_does_and_stop_at_the_end_of_an_array():
    @numba.njit
    def kernel(values, out):
        for at in range(0, len(values), simd.WIDTH):
            vector = simd.load_some(values, at, len(values) - at, 1)
            simd.store_some(out, at, max(simd.log(vector), -50) / 2, len(values) - at)

    values, out = np.geomspace(1e-30, 1e30, 203, dtype="f4"), np.zeros(220, "f4")
    kernel(values, out)
    np.testing.assert_allclose(
        out, np.pad(np.maximum(np.log(values), -50) / 2, (0, 17)), rtol=1e-6, atol=1e-6
    )
    with pytest.raises(TypeError, match="cannot lie"):
        kernel(values[::2], out)
