import tracemalloc
import zipfile
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from scipy.linalg import expm, subspace_angles

import napari_congeal as nc
from napari_congeal.core.grid import Grid
from napari_congeal.core.parallel import drain
from napari_congeal.core.resample import Sampler
from napari_congeal.core.stack import Stack
from napari_congeal.core.warps import Warps
from napari_congeal.model import modes
from napari_congeal.model.fit import fit_steps
from napari_congeal.model.frame import Frame
from napari_congeal.model.matching import Matcher
from napari_congeal.model.mismatch import Mismatch
from napari_congeal.model.pca import Pca


def leaves(count, seed, size=48):
    """Outlines that taper and brighten with one hidden factor, in random poses, and that factor."""
    rng = np.random.default_rng(seed)
    factor, images = rng.uniform(-1, 1, count), []
    for f in factor:
        y, x = np.mgrid[:size, :size] - (size - 1) / 2 - rng.uniform(-2, 2, (2, 1, 1))
        point = (x + 1j * y) * np.exp(1j * rng.uniform(-0.15, 0.15)) / rng.uniform(0.94, 1.06) / size
        angle = np.angle(point)
        edge = 0.27 + 0.05 * np.cos(2 * angle) + (0.035 + 0.025 * f) * np.cos(3 * angle)
        images.append((0.7 + 0.15 * f) / (1 + np.exp((abs(point) - edge) * size)))
    return (images + rng.normal(0, 0.005, (count, size, size))).astype(np.float32), factor


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.fixture(scope="module")
def stack():
    return leaves(30, 0)[0]


@pytest.fixture(scope="module")
def model(stack):
    return nc.fit_model(stack, variance=1)


@pytest.mark.parametrize("shape", [(7, 40), (40, 7)])
def test_pca_agrees_with_the_svd(shape):
    rows = np.random.default_rng(0).normal(size=shape)
    pca, (_, values, axes) = drain(Pca.fit([rows[:3], rows[3:]])), np.linalg.svd(rows, full_matrices=False)
    np.testing.assert_allclose(pca.energy, values**2)
    np.testing.assert_allclose(abs(pca.axes @ axes.T), np.eye(7), atol=1e-9)


def test_mode_one_is_the_hidden_factor(model):
    assert abs(np.corrcoef(model.scores[:, 0], leaves(30, 0)[1])[0, 1]) > 0.99
    assert model.explained_variance_ratio[0] > 0.8
    assert 0.05 < model.shape_share[0] < 0.95


def test_scores_are_uncorrelated_and_in_standard_deviations(model):
    np.testing.assert_allclose(np.cov(model.scores.T), np.eye(29), atol=1e-3)
    assert model.explained_variance_ratio.sum() == pytest.approx(1, abs=1e-4)


def test_all_modes_give_back_the_training_shapes_and_textures(model):
    for i in (0, 17):
        shape, texture = model.measured(i)
        np.testing.assert_allclose(
            model.shape().ravel() + model.Q_s @ model.scores[i], shape.ravel(), atol=1e-4
        )
        np.testing.assert_allclose(
            model.texture().ravel() + model.Q_g @ model.scores[i], texture.ravel(), atol=1e-4
        )
        np.testing.assert_allclose(model.shape(model.scores[i]), shape, atol=1e-4)
        image, drawn = np.hsplit(model.compare(i), 2)
        assert rms(image - drawn) < 0.005


def test_the_weighting_puts_shape_in_intensity_units(model):
    small = 0.05
    change = model.synthesize([small], "shape") - model.synthesize()
    energy = np.square(change / model.alignment.solution.span / small).sum()
    assert energy == pytest.approx(model.shape_share[0] * model.modes.variances[0], rel=0.25)


def test_shape_and_intensity_vary_alone(model):
    mean, shape, intensity = (
        model.synthesize([c], p) for c, p in [(0, "both"), (2, "shape"), (2, "intensity")]
    )
    assert shape[24, 24] == pytest.approx(mean[24, 24], abs=0.01)
    assert abs(intensity[24, 24] - mean[24, 24]) > 0.1
    outline = [image > image[24, 24] / 2 for image in (mean, shape, intensity)]
    assert (outline[0] != outline[1]).sum() > 3 * (outline[0] != outline[2]).sum()


def test_variance_and_balance(stack, model):
    few = nc.fit_model(stack, model.alignment, variance=0.9)
    assert few.explained_variance_ratio.sum() >= 0.9 > few.explained_variance_ratio[:-1].sum()
    assert nc.fit_model(stack, model.alignment, balance=20).shape_share[0] > 0.95
    assert nc.fit_model(stack, model.alignment, balance=0.05).shape_share[0] < 0.05


def test_unseen_images(model):
    images, factor = leaves(6, 1)
    assert abs(np.corrcoef(model.encode(images, modes=2)[:, 0], factor)[0, 1]) > 0.99
    assert rms(model.reconstruct(images, modes=2) - images) < 0.01
    assert model.encode(model.synthesize([1.5]), modes=1) == pytest.approx([1.5], abs=0.05)
    assert model.reconstruct(images[0], modes=1).shape == (48, 48)


@pytest.mark.filterwarnings("ignore::napari_congeal.AlignmentWarning")
def test_masked_cropped_and_blank_images_are_encoded(model):
    images, mask = leaves(4, 2)[0], np.ones((48, 48), bool)
    whole, mask[:, 30:34] = model.encode(images, 1), False
    np.testing.assert_allclose(model.encode(np.where(mask, images, 9), 1, mask=mask), whole, atol=0.15)
    np.testing.assert_allclose(model.encode(images[:, :45, :43], 1), whole, atol=0.15)
    images[0], images[1] = np.nan, 0
    assert np.isfinite(model.reconstruct(images)).all()
    np.testing.assert_allclose(model.encode(images, 1)[2:], whole[2:], atol=0.15)


def test_a_misleading_alignment_does_not_spoil_the_match(stack, model):
    images = Stack(stack[:1])
    astray = Warps.identity(1)
    astray.matrices[0, 2, 3] = 30
    matcher = Matcher(model.frame, model.modes, 1, model.alignment.solution.span)
    assert matcher.match(images.block(0, 1), astray)[0] == pytest.approx(model.scores[:1, :1], abs=0.1)


@pytest.mark.parametrize("shape", [(1, 40, 36), (18, 22, 20)])
def test_the_gradient_of_the_mismatch_agrees_with_differences(shape):
    rng, grid = np.random.default_rng(0), Grid(shape)
    moves = np.array(shape) > 1
    frame = Frame(
        shape, grid, Grid(tuple(np.where(moves, 7, 1)), (-12.0, -12.0, -12.0), (10.0,) * 3), np.ones(3)
    )
    # Smooth patterns that fade at the rim, across which the gradient counts no flow.
    window = np.exp(-np.square((np.indices(shape).T + 0.5) / shape - 0.5).sum(-1).T * 20)
    patterns = (ndimage.gaussian_filter(rng.normal(size=(4, 2, *shape)), (0, 0, 4, 4, 4)) * window).astype(
        "f"
    )
    shapes = (rng.normal(0, 1, (3, 3, frame.points.shape[1])) * moves[:, None]).reshape(3, -1)
    mismatch = Mismatch(frame, grid, shapes, patterns[:3], np.ones_like(patterns[0]), np.array([1.0, 2.0]))
    image = Sampler.of(patterns[3:], endless=True)

    def at(change):
        pose = expm(np.tensordot(change[2:], frame.pose_generators, 1))
        return mismatch(image, 0.3 + change[None, :2], pose[None])

    # The area that is averaged over changes too, which the gradient leaves out: most of all in the zoom.
    units = np.eye(2 + len(frame.pose_generators))[:-1]
    differences = np.ravel([at(0.01 * unit)[0] - at(-0.01 * unit)[0] for unit in units]) / 0.04
    np.testing.assert_allclose(at(0 * units[0])[1][0, :-1], differences, rtol=0.15)


def test_digits_are_drawn_better_than_by_pixel_pca():
    digits = nc.datasets.digits().data.astype(np.float32)
    known, unseen = digits[:120], digits[180:]
    axes = np.linalg.svd((known - known.mean(0)).reshape(120, -1), full_matrices=False)[2][:14]
    rest = (unseen - known.mean(0)).reshape(20, -1)
    assert rms(nc.fit_model(known).reconstruct(unseen, 10) - unseen) < 0.7 * rms(rest - rest @ axes.T @ axes)


def test_a_linear_alignment_is_refined_unless_told_not_to(stack):
    affine = nc.align(stack, "affine")
    assert nc.fit_model(stack, affine).alignment.settings.transform == "bspline"
    assert affine.settings.transform == "affine"
    assert nc.fit_model(stack, affine, refine=False).W_s.shape == (2, 2)
    rigid = nc.fit_model(stack, nc.align(stack), refine=False)
    assert abs(rigid.Q_s).max() == 0
    assert rms(rigid.reconstruct(stack[:2]) - stack[:2]) < 0.02


@pytest.mark.parametrize("axes", ["TYXC", "CTYX"])
def test_channels_keep_their_place_and_units(stack, axes):
    colour = np.stack([200 * stack[:10], 90 - 50 * stack[:10], 1e4 + 900 * stack[:10]], axes.index("C"))
    model = nc.fit_model(colour, axes=axes, variance=1)
    assert model.synthesize([1]).shape == colour.take(0, axes.index("T")).shape
    assert rms(model.reconstruct(colour) - colour) < 5


def test_volumes():
    rng = np.random.default_rng(0)
    scene = ndimage.gaussian_filter(rng.normal(size=(16, 24, 24)), 1.5)
    spot, factor = np.exp(-((np.indices(scene.shape) - 10.0) ** 2).sum(0) / 18), np.linspace(-1, 1, 5)
    volumes = np.array(
        [ndimage.shift(scene + 0.05 * f * spot, rng.uniform(-1, 1, 3), mode="mirror") for f in factor]
    )
    model = nc.fit_model(volumes, axes="TZYX", transform="affine", refine=False)
    assert model.shape().shape[-1] == model.grid_lines().shape[-1] == 3
    assert rms(model.reconstruct(volumes[0]) - volumes[0]) < 0.15 * scene.std()


def test_a_lazy_stack_is_streamed(stack, model, monkeypatch):
    monkeypatch.setitem(modes.BATCH_BYTES, "lazy", 0)
    monkeypatch.setattr(modes, "FEWEST_STREAMED", 8)
    streamed = nc.fit_model(da.from_array(stack, (4, 20, 48)), model.alignment, variance=0.999)
    assert streamed.n_modes == 8
    np.testing.assert_allclose(
        streamed.explained_variance_ratio[:2], model.explained_variance_ratio[:2], rtol=0.03
    )
    assert subspace_angles(streamed.scores[:, :2], model.scores[:, :2]).max() < 0.05


def test_memory_follows_the_data():
    large = leaves(4, 0, 256)[0]
    alignment = nc.align(large, "affine")
    tracemalloc.start()
    nc.fit_model(large, alignment, refine=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * large.nbytes


def test_images_that_could_not_be_aligned_are_left_out(stack, model):
    used = np.arange(30) != 4
    alignment = replace(model.alignment, solution=replace(model.alignment.solution, used=used))
    spoiled = np.where(used[:, None, None], stack, 9)
    with pytest.warns(nc.AlignmentWarning, match="Left out 1"):
        other = nc.fit_model(spoiled, alignment)
    assert abs(np.corrcoef(other.scores[used, 0], model.scores[used, 0])[0, 1]) > 0.999
    assert not other.table["used"][4]


def test_saving(stack, model, tmp_path):
    path = tmp_path / "leaves.congeal"
    model.save(path)
    loaded = nc.load_model(path)
    np.testing.assert_array_equal(loaded.synthesize([1, 2]), model.synthesize([1, 2]))
    np.testing.assert_array_equal(loaded.encode(stack[:2], 3), model.encode(stack[:2], 3))
    np.testing.assert_array_equal(nc.load_model(path, stack).compare(1), model.compare(1))
    np.testing.assert_array_equal(nc.load(path).transforms.matrices, model.alignment.transforms.matrices)
    with pytest.raises(ValueError, match="does not hold the images"):
        loaded.compare(0)

    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(tmp_path / "mixed", "w") as mixed:
        for name in whole.namelist():
            mixed.writestr(name, whole.read(name.replace("model/scores", "model/poses")))
    path.write_bytes(path.read_bytes()[:-100])
    for broken in (path, tmp_path / "mixed"):
        with pytest.raises(ValueError, match="damaged"):
            nc.load_model(broken)
    model.alignment.save(path)
    with pytest.raises(ValueError, match="no model"):
        nc.load_model(path)


def test_scores_as_csv(model, tmp_path):
    model.to_csv(path := tmp_path / "scores.csv", names=["=1+1", 'a, "b"', *"x" * 28])
    table = pd.read_csv(path)
    np.testing.assert_allclose(table.filter(like="mode_"), model.scores)
    assert list(table["name"][:2]) == ["'=1+1", 'a, "b"']
    assert 0.85 < table["size"].min() < 0.98 and 1.02 < table["size"].max() < 1.15
    with pytest.raises(FileExistsError):
        model.to_csv(path)


def test_progress(stack, model):
    reports = list(fit_steps(stack, model.alignment))
    assert len({report.stage for report in reports}) > 3
    assert all(0 <= report.fraction <= 1 for report in reports)


def test_bad_input(stack, model):
    for call, message in [
        (lambda: nc.fit_model(stack[:2]), "at least 3"),
        (lambda: nc.fit_model(np.repeat(stack[:1], 5, 0)), "do not vary"),
        (lambda: nc.fit_model(np.full((5, 20, 20), 7, np.uint8)), "do not vary"),
        (lambda: nc.fit_model(stack[:9], model.alignment), "shape"),
        (lambda: nc.fit_model(stack, variance=95), "such as 0.95"),
        (lambda: nc.fit_model(stack, balance=0), "above 0"),
        (lambda: nc.fit_model(model.alignment), "images first"),
        (lambda: nc.fit_model(stack, model.alignment, stiffness=1), "own settings"),
        (lambda: model.synthesize(np.zeros(99)), "up to 29"),
        (lambda: model.synthesize([1], "colour"), "part must be"),
        (lambda: model.encode(stack, modes=0), "whole number"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
