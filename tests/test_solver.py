"""The solver against known warps and plain references."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import linalg, sparse
from scipy.sparse.linalg import spsolve
from test_recordings import align, error, shifts
from yardstick.cases import scene, simulate
from yardstick.scores import likeness

from napari_congeal import datasets
from napari_congeal.core.camera import survey
from napari_congeal.core.consensus import Consensus
from napari_congeal.core.density import Density
from napari_congeal.core.exposure import exposure
from napari_congeal.core.families import Linear
from napari_congeal.core.fit import Fit
from napari_congeal.core.gauss_newton import step
from napari_congeal.core.grid import Grid
from napari_congeal.core.matrices import advanced, undone
from napari_congeal.core.parallel import drain
from napari_congeal.core.stack import Stack
from napari_congeal.core.tiles import Tiles
from napari_congeal.core.warps import Warps


@pytest.mark.parametrize(
    ("transform", "motion"),
    [("translation", "translation"), ("rigid", "rigid"), ("similarity", "rigid"), ("affine", "affine")],
)
def test_linear_warps_are_recovered_near_the_statistical_limit(transform, motion):
    case = simulate(scene("coins", 180), 40, 128, motion, 0.4, 1)
    assert error(case, align(case.stack, transform)) < 1.4 * case.bound


def test_a_zoom_is_recovered():
    rng = np.random.default_rng(0)
    zooms, matrices = np.exp(rng.uniform(-0.08, 0.08, 12)), np.tile(np.eye(4), (12, 1, 1))
    matrices[:, 1, 1] = matrices[:, 2, 2] = zooms
    matrices[:, 1:3, 3] = 150 - 64 * zooms[:, None]
    stack = Warps(matrices).pull(
        np.tile(scene("coins", 0).astype("f4"), (12, 1, 1, 1, 1)), Grid((1, 128, 128))
    )
    found = align(stack[:, 0, 0], "similarity").transforms.matrices[:, 0, 0]
    np.testing.assert_allclose(found, zooms / np.exp(np.log(zooms).mean()), atol=5e-4)


@pytest.mark.parametrize(("motion", "limit"), [("bspline", 0.15), ("rigid", 0.04)])
def test_the_spline_bends_only_as_far_as_the_data_do(motion, limit):
    case = simulate(scene("grass", 180), 16, 128, motion, 0.3, 2)
    assert error(case, align(case.stack, "bspline")) < limit


def test_a_limp_spline_on_unlike_images_does_not_fold():
    result = align(datasets.faces().data[:30], "bspline", stiffness=1e-3)
    assert result.solution.warps.area_change(Grid((1, 97, 97), step=(1, 0.25, 0.25))).min() > 0


def test_a_subpixel_shift_in_noise_is_not_locked_to_zero():
    matrices = np.tile(np.eye(4), (40, 1, 1))
    matrices[:, 1:3, 3], matrices[20:, 2, 3] = 20, 20.3
    stack = Warps(matrices).pull(
        np.tile(scene("grass", 0)[:180, :180].astype("f4"), (40, 1, 1, 1, 1)), Grid((1, 128, 128))
    )
    found = shifts(
        align((stack + np.random.default_rng(0).normal(0, stack.std(), stack.shape))[:, 0, 0], "translation")
    )
    assert found[20:, 1].mean() - found[:20, 1].mean() == pytest.approx(0.3, abs=0.02)


def test_digits_align_and_none_collapses():
    digits = datasets.digits(2).data / np.float32(255)
    result = align(digits, "affine")
    alike, degenerate = likeness(digits, result.transforms.matrices)
    assert alike > likeness(digits, np.tile(np.eye(3), (len(digits), 1, 1)))[0] + 0.25
    assert degenerate == 0 and result.flagged.mean() < 0.03
    assert result.quality.gain.between(0.3, 3).all()


@pytest.mark.parametrize("stages", ["both", "search", "gauss-newton"])
def test_history_shows_the_stages_that_ran(stages):
    case = simulate(scene("coins", 140), 12, 96, "rigid", 0.2, 0, 3)
    result = align(case.stack, stages=stages)
    assert list(dict.fromkeys(result.history.stage)) == (
        ["search", "gauss-newton"] if stages == "both" else [stages]
    )
    assert result.history.level.iloc[-1] == 0 and np.isfinite(result.history.cost).all()
    assert error(case, result) < (0.15 if stages == "search" else 0.03)


def test_a_long_stack_follows_its_key_images(monkeypatch):
    monkeypatch.setattr("napari_congeal.core.coarse._KEY_PIXELS", 1)
    case = simulate(scene("coins", 200), 150, 96, "rigid", 0.3, 0, 3, (30, -20))
    result = align(case.stack)
    assert len(result.solution.keys) == 32
    assert error(case, result) < 1.5 * case.bound and not result.flagged.any()


def test_the_number_of_threads_does_not_matter():
    script = (
        "import hashlib, napari_congeal as nc; from napari_congeal import datasets;"
        "r = nc.align(datasets.drifting_micrograph(40, 128).data, 'affine');"
        "outputs = r.aligned, r.transforms.matrices, r.entropy;"
        "print([hashlib.sha1(each.tobytes()).hexdigest() for each in outputs])"
    )
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", script],
            env=os.environ | {"NUMBA_NUM_THREADS": n, "NUMBA_THREADING_LAYER": "workqueue"},
        )
        for n in "15"
    ]
    assert outputs[0] == outputs[1] != b""


def test_small_matrices_match_scipy():
    motions = np.random.default_rng(0).normal(0, 0.2, (2, 20, 4, 4)) * [1, 1, 1, 50] * [[1], [1], [1], [0]]
    first, second = linalg.expm(motions)
    np.testing.assert_allclose(advanced(first, motions[1]), first @ second, atol=1e-8)
    np.testing.assert_allclose(undone(first), np.linalg.inv(first), atol=1e-10)


def kernel(density, values, weights):
    """(K, K, ...): the weight that each image gives to each other's value."""
    centres = 0.5 + density.width * (np.arange(density.bins) - (density.bins - 1) / 2)
    offsets = (values.clip(centres[0], centres[-1])[..., None] - centres) / density.width
    hats = np.nan_to_num(np.maximum(1 - np.abs(offsets), 0))
    return np.einsum("i...b,j...b,j->ij...", hats, hats, weights)


def mean_shift(density, values, weights):
    near, floor = kernel(density, values, weights), 0.7 * (1 - weights) + 0.001
    return (np.nansum(near * (values[:, None] - values), 1).T / (near.sum(1).T + floor)).T


def random_density(shape):
    rng = np.random.default_rng(0)
    values, weights = rng.normal(0.5, 0.2, (9, 2, *shape)).astype("f4"), rng.uniform(0.2, 1, 9)
    values[rng.random(values.shape) < 0.1] = np.nan
    density = Density.around(Grid(shape), 2, 0.06, 12)
    density.add(values, weights)
    return density, values, weights


def test_the_rate_matches_the_kernel_sum():
    density, values, weights = random_density((2, 7, 21))
    others = 1 - np.eye(len(values))
    mass = np.einsum("ij...,ij->i...", kernel(density, values, weights), others)
    count = np.einsum("j...,ij->i...", np.isfinite(values), others * weights)
    nats = np.log((mass / density.width + 1 + 0.02 * count) / (count + 1)) + 0 * values
    expected = np.nansum(nats[:, 1], (1, 2, 3)), np.isfinite(nats[:, 1]).sum((1, 2, 3))
    np.testing.assert_allclose(density.saving(values, values, weights, np.array([0, 1])), expected, atol=5e-3)


@pytest.mark.parametrize(
    ("shape", "side"),
    [((1, 20, 21), 2), ((1, 37, 70), 7), ((1, 65, 81), 16), ((9, 13, 19), 4), ((1, 5, 6), 2)],
)
def test_the_sums_of_a_tile_match_numpy(shape, side):
    density, values, weights = random_density(shape)
    camera = drain(survey(Stack(values, "TCZYX"), [density.grid], np.ones(2, "f4")))
    consensus = Consensus.of(density, np.full(2, 1e-3), camera, density.grid, side, 1)
    *gradient, u = consensus.guide
    r, s = values - u, mean_shift(density, values, weights)
    terms, earlier = [1, u, r, s, u * u, r * u, r * r, s * s, s * r], []
    for g in gradient[::-1][: 2 + (shape[0] > 1)]:
        earlier.append(g)
        terms += [g * other for other in (1, u, s, *earlier)]
    expected = np.nan_to_num(np.stack([term + 0 * r for term in terms], 2))
    for axis, step_ in enumerate(consensus.tile, 3):
        expected = np.add.reduceat(expected, range(0, expected.shape[axis], step_), axis)
    expected, sums = expected.reshape(*expected.shape[:3], -1), Tiles.of(values, consensus, weights).sums
    np.testing.assert_allclose(sums[..., : expected.shape[-1]], expected, rtol=1e-3, atol=2e-3)
    assert not sums[..., expected.shape[-1] :].any()


@pytest.mark.parametrize("alpha", [0.1, 1, 30])
def test_the_step_solves_the_full_sparse_system(alpha):
    """Unknowns: the warp q, an offset b for each tile, and every pixel of the template T."""
    size, side, grid = 32, 4, Grid((1, 32, 32))
    case = simulate(scene("coins", 0)[::3, ::3], 12, size, "affine", 0.1, 0, 0.4)
    patterns = np.ascontiguousarray(case.stack[:, None, None])
    density, fit = Density.around(grid, 1, 0.1, 12), Fit.plain(Warps.identity(12), np.zeros(1), np.ones(1))
    density.add(patterns, fit.weight)
    camera = drain(survey(Stack(case.stack), [grid], np.ones(1, "f4")))
    consensus = Consensus.of(density, np.array([1e-3]), camera, grid, side, 1)
    family = Linear.named("affine", grid.shape, np.ones(3))
    after, report = step(patterns, fit, consensus, family, np.ones(1, "f4"))

    shift, tiles = mean_shift(density, patterns, fit.weight), Tiles.of(patterns, consensus, fit.weight)
    light, summary = exposure(tiles, consensus.tiles, fit, consensus.noise), tiles.summary
    tile = (np.arange(size)[:, None] // side * (size // side) + np.arange(size) // side).ravel()
    gradient = np.stack([plane.ravel() for plane in consensus.guide[:3]], 1)
    jacobian = np.einsum("nd,pdm,nm->np", gradient, family.generators[:, :3], consensus.tiles.points()[tile])
    change, offset = light.change[0, 0], summary.offset[0, 0]
    image = patterns[0].ravel()
    distance = (
        shift[0].ravel() / summary.slope[0, 0] - change * consensus.mean.ravel() - light.level[0, 0, tile]
    )
    target = image - distance / max(1 + change, 0.7)  # the mean-shift point, at this image's exposure
    trust = tiles.trust[0, 0] / (summary.variance[0, 0] * consensus.colour[0] * report.excess[0])

    identity, weight = sparse.eye_array(size**2), sparse.diags_array(trust[tile] * (1 + alpha) / alpha)
    member = sparse.csr_array((np.ones(size**2), (np.arange(size**2), tile)))
    data = sparse.hstack([jacobian, -member, -identity])
    prior = sparse.hstack([sparse.csr_array((size**2, 6 + len(trust))), identity])
    damping = np.r_[
        np.full(6, 1 / side**2), trust * side**2 * (1 - offset) / max(offset, 1e-12), np.zeros(size**2)
    ]
    system = data.T @ weight @ data + alpha * prior.T @ weight @ prior + sparse.diags_array(damping)
    solved = spsolve(system.tocsc(), alpha * prior.T @ weight @ target - data.T @ weight @ image)

    assert np.abs(solved[:6]).max() > 0.05
    np.testing.assert_allclose(
        after.warps.matrices[0], linalg.expm(np.tensordot(solved[:6], family.generators, 1)), atol=1e-4
    )
