"""Templates and maps, on images that are aligned already, against the cost written out in numpy."""

import pickle
from dataclasses import dataclass

import dask.array as da
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.optimize import minimize

import napari_congeal as nc
from napari_congeal.core import templates as module
from napari_congeal.core.grid import Grid
from napari_congeal.core.stack import Stack
from napari_congeal.core.templates import Templates


@dataclass
class Still:
    """A solution in which nothing moves and nothing is scaled."""

    used: np.ndarray
    noise: float
    low = (0.0,)
    span = (1.0,)

    def pull(self, block, index, grid):
        return block.copy()


def fitted(images, noise, lam=None, used=None, **options):
    stack = Stack(images, "TYX")
    solution = Still(np.ones(len(images), bool) if used is None else used, noise)
    return Templates(stack, solution, Grid(stack.shape), 2 * noise**2 if lam is None else lam, **options)


def stack_of(templates):
    return np.concatenate([templates.block(block) for block in templates.stack.blocks()])[:, 0, 0]


def parzen_entropy(values, sigma):
    kernel = np.exp(-0.5 * ((values[:, None] - values) / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))
    return -np.log(kernel.mean(1)).mean(0)


def populations(count, size, gap, noise=0.02, seed=0):
    rng = np.random.default_rng(seed)
    clean = 0.3 * rng.random((size, size)) + gap * (np.arange(count) % 3 == 0)[:, None, None]
    return clean, (clean + rng.normal(0, noise, clean.shape)).astype(np.float32)


def decibels(clean, before, after):
    return 10 * np.log10(np.mean((before - clean) ** 2) / np.mean((after - clean) ** 2))


@pytest.mark.parametrize(("count", "size"), [(8, 250), (40, 15), (60, 130), (600, 20)])
def test_templates_are_denoised(count, size):
    clean, images = populations(count, size, 0)
    assert decibels(clean, images, stack_of(fitted(images, 0.02))) > 4.5


@pytest.mark.parametrize("gap", [0.12, 0.3, 0.7, 20])
@pytest.mark.parametrize(("count", "size"), [(12, 9), (45, 130), (300, 11)])
def test_two_populations_are_kept_and_the_maps_match_direct_sums(count, size, gap):
    clean, images = populations(count, size, gap)
    templates = fitted(images, 0.02)
    values = stack_of(templates)
    assert (values[::3].mean() - values[1::3].mean()) == pytest.approx(gap, abs=0.003)
    assert decibels(clean, images, values) > 3
    values, images = values[:, :8].astype(float), images[:, :8]
    np.testing.assert_allclose(templates.entropy[0, 0, :8], parzen_entropy(values, 0.02), atol=0.03)
    np.testing.assert_allclose(templates.mean[0, 0, :8], values.mean(0), atol=1e-3)
    assert templates.distortion[0, 0, :8].sum() == pytest.approx(np.var(values - images, 0).sum(), rel=0.05)


def test_the_cost_is_as_low_as_a_general_optimiser_finds():
    images = np.random.default_rng(1).normal(0.5, 0.04, (10, 2, 3)).astype(np.float32)
    templates = fitted(images, 0.03, lam=1e-3, sigma=0.03)

    def cost(values):
        values = values.reshape(images.shape)
        return np.mean((values - images) ** 2, 0).sum() + 1e-3 * parzen_entropy(values, 0.03).sum()

    start = images.ravel().astype(float)
    best = minimize(lambda values: 1e3 * cost(values), start).fun / 1e3
    assert cost(stack_of(templates)) - best < 0.02 * (cost(start) - best)


def test_lambda_trades_rate_for_distortion_at_slope_minus_lambda():
    images = np.random.default_rng(2).beta(0.3, 0.6, (80, 12, 12)).astype(np.float32)
    templates = fitted(images, 0.03)

    def point(lam):
        other = templates.with_lam(lam)
        return other.entropy.sum(), other.distortion.sum()

    rate, distortion = np.transpose([point(lam) for lam in [0, *np.logspace(-4, 0, 9)]])
    assert (np.diff(rate) < 0).all() and (np.diff(distortion) > 0).all()
    for lam in (3e-4, 3e-3, 3e-2):
        step = np.subtract(point(lam * 1.25), point(lam / 1.25))
        assert step[1] / step[0] == pytest.approx(-lam, rel=0.2)


def test_the_ends_of_the_lambda_range_give_the_images_and_their_mean():
    _, images = populations(50, 10, 0.4)
    np.testing.assert_allclose(stack_of(fitted(images, 0.02, lam=0)), images, atol=1e-6)
    np.testing.assert_allclose(stack_of(fitted(images, 0.02, lam=1e6)) - images.mean(0), 0, atol=1e-4)


def test_a_rare_event_survives():
    clean, images = populations(600, 130, 0)
    images[500] += 0.2
    assert np.mean(stack_of(fitted(images, 0.02))[500] - clean[500]) == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize("density", ["parzen", "histogram"])
def test_unseen_pixels_and_unused_images_do_not_count(density):
    _, images = populations(12, 9, 0)
    images[:, 0, 0], images[:5, 1], images[3] = np.nan, np.nan, 0.9
    used = np.arange(12) != 3
    templates, without = (
        fitted(images, 0.02, used=used, density=density),
        fitted(images[used], 0.02, density=density),
    )
    for name in ("mean", "entropy", "distortion"):
        np.testing.assert_allclose(getattr(templates, name), getattr(without, name), atol=1e-5)
        assert np.argwhere(np.isnan(getattr(templates, name))).tolist() == [[0, 0, 0, 0]]
    np.testing.assert_array_equal(np.isnan(stack_of(templates)), np.isnan(images))


def test_sigma_is_the_noise_unless_there_is_none():
    assert fitted(populations(30, 9, 0, noise=0.004)[1], 0.004).sigma == 0.004
    assert fitted(np.random.default_rng(0).random((30, 9, 9)), 1e-4).sigma == pytest.approx(0.03, rel=0.01)


def test_a_histogram_gives_discrete_templates_and_entropy():
    images = (np.random.default_rng(3).random((40, 9, 9)) < np.linspace(0.05, 0.95, 9)).astype(np.uint8)
    templates, p = fitted(images, 1e-3, lam=0, density="histogram"), images.mean(0).clip(1e-9, 1 - 1e-9)
    np.testing.assert_array_equal(stack_of(templates), images)
    np.testing.assert_allclose(templates.entropy[0, 0], -p * np.log(p) - (1 - p) * np.log(1 - p), atol=1e-5)
    # The rarer value gives way where λ times the log-odds is over its distortion of 1.
    simpler = np.where(0.6 * abs(np.log(p / (1 - p))) > 1, p.round(), images)
    np.testing.assert_array_equal(stack_of(templates.with_lam(0.6)), simpler)


def test_threads_laziness_and_pickling_change_nothing(monkeypatch):
    _, images = populations(300, 70, 0.1)
    templates = fitted(images, 0.02)
    expected = stack_of(templates)
    monkeypatch.setattr(module, "BATCH", 1)
    np.testing.assert_array_equal(
        stack_of(fitted(da.from_array(images, chunks=(50, 70, 70)), 0.02)), expected
    )
    block = templates.stack.block(7, 8)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(templates)).block(block)[0, 0, 0], expected[7])


def test_closing_the_preparation_leaves_it_usable():
    _, images = populations(20, 9, 0)
    templates = fitted(images, 0.02)
    steps = templates.prepare()
    next(steps)
    steps.close()
    fractions = list(templates.prepare())
    assert fractions == sorted(fractions) and fractions[-1] == pytest.approx(1)
    np.testing.assert_array_equal(templates.mean, fitted(images, 0.02).mean)


def test_a_cluster_gives_the_same_maps():
    distributed = pytest.importorskip("distributed")
    _, images = populations(600, 30, 0.1)
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, n_workers=2, threads_per_worker=1, **loopback):
        entropy = fitted(da.from_array(images, chunks=(50, 30, 30)), 0.02).entropy
    np.testing.assert_array_equal(entropy, fitted(images, 0.02).entropy)


def test_align_gives_templates_3_db_closer_to_the_scene_than_the_aligned_images():
    rng = np.random.default_rng(4)
    scene = gaussian_filter(rng.normal(size=(104, 104)), 2)
    clean = np.array([scene[y : y + 96, x : x + 96] for y, x in rng.integers(0, 8, (20, 2))])
    result = nc.align(clean + rng.normal(0, 0.04, clean.shape))
    stacks = (result.transforms.apply(clean), result.aligned, result.templates)
    assert decibels(*(stack[:, 12:-12, 12:-12] for stack in stacks)) > 3


@pytest.mark.filterwarnings("ignore::napari_congeal.AlignmentWarning")
def test_align_keeps_the_templates_of_masks_binary():
    masks = 7 * (nc.datasets.digits(0).data[:40] > 127).astype(np.uint8)
    result = nc.align(masks, "affine", density="histogram")
    assert np.unique(result.templates.round(4)).tolist() == [0, 7]
    assert result.entropy.min() == 0 and result.entropy.max() == pytest.approx(np.log(2), abs=0.01)


@pytest.mark.parametrize("density", ["parzen", "histogram"])
def test_a_few_large_images_need_no_stored_summary(monkeypatch, density):
    stack = nc.datasets.drifting_micrograph(7, 150).data.astype("f4")
    stack[3] = 0  # which does not count
    with pytest.warns(nc.AlignmentWarning):
        stored = nc.align(stack, density=density)
    few = stored.with_stack(stack)
    list(stored.compute("mean"))
    monkeypatch.setattr("napari_congeal.core.templates.LARGE", 0)
    for name in ("templates", "residuals", "mean", "entropy", "distortion"):
        np.testing.assert_array_equal(getattr(few, name), getattr(stored, name))
    assert "summary" not in few.patterns._shared
    np.testing.assert_array_equal(few.with_lam(0.1).templates_at(2), stored.with_lam(0.1).templates[2])
    window = np.s_[:, 3:90:7, 5::4]
    np.testing.assert_array_equal(few.patterns.within(window).mean, stored.patterns.within(window).mean)
    for lam in (0.02, 0.03):  # from the images that the window has left behind
        np.testing.assert_array_equal(few.with_lam(lam).templates, stored.with_lam(lam).templates)
