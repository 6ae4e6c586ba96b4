"""Known warps, applied to arrays and points and compared with scipy and scikit-image."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from moving_scenes import moving_scene
from scipy import ndimage
from skimage import transform

from napari_congeal import Transforms
from napari_congeal.core.canvas import canvas_of
from napari_congeal.core.grid import Grid
from napari_congeal.core.layout import Layout
from napari_congeal.core.spline import Spline
from napari_congeal.core.warps import Warps

SHAPE = (40, 48)


def known(matrices, shape=SHAPE, canvas=None, bend=0.0):
    """Transforms from (K, d+1, d+1) matrices that map images to the aligned frame."""
    count, d = len(matrices), len(shape)
    full, size = np.tile(np.eye(4), (count, 1, 1)), (1, *shape)[-3:]
    full[:, 3 - d :, 3 - d :] = np.linalg.inv(matrices)
    moves = (
        np.random.default_rng(0).normal(0, bend, (count, 3, 1, 7, 7))
        * np.array([0, 1, 1])[:, None, None, None]
    )
    warps = Warps(full, Spline(moves, Grid((1, 7, 7), (0, -12, -12), (1, 12, 12))) if bend else None)
    grid = canvas_of(canvas, warps, np.tile(size, (count, 1))) if canvas else Grid(size)
    return Transforms(warps, Layout("T" + "ZYX"[-d:], (count, *shape)), grid)


def shifts(*rows):
    return np.array([[[1, 0, y], [0, 1, x], [0, 0, 1.0]] for y, x in rows])


def scene(shape=SHAPE, seed=0):
    stack, matrices = moving_scene(3, shape, "affine", seed=seed)
    matrices[:, :-1, -1] -= 16
    return stack, matrices


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize(("shape", "canvas"), [(SHAPE, None), (SHAPE, "full"), ((14, 20, 22), "crop")])
def test_the_matrices_do_the_same_in_scipy(shape, canvas, order):
    stack, matrices = scene(shape)
    transforms = known(matrices, shape, canvas)
    moved = transforms.apply(stack, order, fill=np.nan)
    assert (transforms.matrices[:, -1] == np.eye(len(shape) + 1)[-1]).all()
    for image, matrix, ours in zip(stack, transforms.matrices, moved, strict=True):
        theirs = ndimage.affine_transform(
            image, np.linalg.inv(matrix), 0, ours.shape, order=order, cval=np.nan
        )
        inside = ~np.isnan(theirs)
        assert inside.mean() > 0.6
        np.testing.assert_allclose(ours[inside], theirs[inside], atol=1e-3 * order)


def test_the_matrices_do_the_same_in_scikit_image():
    stack, matrices = scene()
    transforms = known(matrices)
    xy = transforms.matrices[1][[1, 0, 2]][:, [1, 0, 2]]
    theirs = transform.warp(stack[1], transform.AffineTransform(xy).inverse, order=1)
    np.testing.assert_allclose(transforms.apply(stack, 1)[1, 6:-6, 6:-6], theirs[6:-6, 6:-6], atol=1e-4)


@pytest.mark.parametrize("bend", [0, 1.0])
@pytest.mark.parametrize("canvas", [None, "crop", "full"])
def test_points_and_labels_move_together_both_ways(canvas, bend):
    transforms = known(scene()[1], canvas=canvas, bend=bend)
    rows = np.array([[0, 15, 20], [1, 22, 30], [2, 18, 25]])
    labels = np.zeros((3, *SHAPE), np.uint64)
    labels[tuple(rows.T)] = ids = np.array([70_000, 2**53 + 1, 2**64 - 1], np.uint64)
    labels = np.maximum.reduce([np.roll(labels, (y, x), (1, 2)) for y in (-1, 0, 1) for x in (-1, 0, 1)])
    points, moved = transforms.map_points(rows), transforms.apply(labels, order=0)
    assert moved.dtype == np.uint64 and set(np.unique(moved)) == {0, *ids}
    assert (moved[tuple(points.round().astype(int).T)] == ids).all()
    np.testing.assert_allclose(transforms.map_points(points, inverse=True), rows, atol=1e-5)
    assert (transforms.apply(moved, order=0, inverse=True)[tuple(rows.T)] == ids).all()
    assert transforms.map_points([]).size == 0 and transforms.map_points(rows[0]).shape == (3,)


def test_the_inverse_brings_images_back():
    stack, matrices = scene()
    transforms = known(matrices, canvas="full")
    back = transforms.apply(transforms.apply(stack, fill=np.nan), inverse=True)
    np.testing.assert_allclose(back[:, 4:-4, 4:-4], stack[:, 4:-4, 4:-4], atol=0.02)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", ">i2", "u4", "i4", "u8", "i8"])
def test_sharp_edges_do_not_wrap_round(dtype):
    low, high = (0, 1) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    stack = np.full((2, *SHAPE), low, dtype)
    stack[:, :, 20:] = high
    moved = known(shifts((0, 0.3), (0, -0.3))).apply(stack)
    assert moved.dtype == stack.dtype
    level = (moved.astype(float) - low) / (float(high) - low)
    assert level[..., :19].max() < 0.1 and level[..., 21:].min() > 0.9


def test_whole_shifts_copy_values_and_nothing_crosses_the_edge():
    stack = np.random.default_rng(0).normal(size=(3, *SHAPE))
    transforms = known(shifts((3, -5), (0.5, 0), (100, 0)))
    moved, expected = transforms.apply(stack, fill=7.1), np.full(SHAPE, 7.1)
    expected[3:, :-5] = stack[0, :-3, 5:]
    assert (moved[0] == expected).all() and (moved[2] == 7.1).all()
    assert (transforms.apply(moved, inverse=True)[0, :-3, 5:] == stack[0, :-3, 5:]).all()


def test_nan_and_infinity_move_without_spreading():
    stack = np.ones((2, *SHAPE), np.float32)
    stack[0, 10, 10], stack[1, 20, 20] = np.nan, np.inf
    moved = known(shifts((2.1, 0.1), (-3.1, 0.1))).apply(stack)
    assert np.argwhere(~np.isfinite(moved)).tolist() == [[0, 12, 10], [1, 17, 20]]
    assert (moved[0, :2] == 0).all() and np.nanmax(np.abs(moved[0, 2:] - 1)) < 1e-3


@pytest.mark.parametrize(("fill", "expected"), [(9, 9), (-1, 0), (np.nan, 0)])
def test_the_alignments_fill_is_used_where_it_fits_but_never_for_labels(fill, expected):
    transforms, ones = replace(known(shifts((2.5, 0))), fill=fill), np.ones((1, *SHAPE), np.uint8)
    assert transforms.apply(ones)[0, 0, 0] == expected and transforms.apply(ones, order=0)[0, 0, 0] == 0


def test_a_flat_alignment_moves_colours_channels_and_planes():
    stack, matrices = scene()
    transforms = known(matrices)
    grey = transforms.apply(stack)
    assert (transforms.apply(np.stack([stack] * 3, -1))[..., 2] == grey).all()
    assert (transforms.apply(np.stack([stack] * 2), axes="CTYX")[1] == grey).all()
    assert (transforms.apply(np.stack([stack] * 5, 1), axes="TZYX")[:, 4] == grey).all()


@pytest.mark.parametrize("seed", range(12))
def test_a_crop_is_covered_and_cannot_grow_much_and_a_full_canvas_loses_nothing(seed):
    shape, bend = [(SHAPE, 0), (SHAPE, 1.0), ((14, 20, 22), 0)][seed % 3]
    matrices, ones = scene(shape, seed)[1], np.ones((3, *shape), np.uint8)
    crop, full = (known(matrices, shape, canvas, bend).apply(ones) for canvas in ("crop", "full"))
    assert crop.all() and crop[0].size > (0.85 if len(shape) == 2 else 0.7) * full.all(axis=0).sum()
    wider = Grid(
        tuple(np.add((1, *shape)[-3:], [20 * (len(shape) - 2), 20, 20])), (-10.0 * (len(shape) - 2), -10, -10)
    )
    transforms = known(matrices, shape, bend=bend)
    assert full.sum() == Transforms(transforms.warps, transforms.layout, wider).apply(ones).sum()


def test_a_crop_of_turned_images_stays_square():
    turns = [transform.EuclideanTransform(rotation=angle).params for angle in np.radians([0, 45, 90])]
    centre = shifts((49.5, 49.5))[0]
    height, width = known(centre @ turns @ np.linalg.inv(centre), (100, 100), "crop").grid.shape[1:]
    assert height * width > 0.95 * 5000


def test_the_motion_table_and_the_csv(tmp_path):
    centre = shifts((19.5, 23.5))[0]
    turn = transform.SimilarityTransform(scale=1.1, rotation=np.radians(10)).params
    transforms = known(np.array([shifts((3, -4))[0], centre @ turn @ np.linalg.inv(centre)]))
    table = pd.DataFrame(transforms.motion())
    np.testing.assert_allclose(table.iloc[0], [3, -4, 0, 1, 5], atol=1e-9)
    np.testing.assert_allclose(table.iloc[1, :4], [0, 0, 10, 1.1], atol=1e-9)
    transforms.to_csv(tmp_path / "m.csv")
    saved = pd.read_csv(tmp_path / "m.csv", index_col="image")
    assert list(saved) == ["y_y", "y_x", "y_offset", "x_y", "x_x", "x_offset"]
    np.testing.assert_allclose(saved.to_numpy().reshape(2, 2, 3), transforms.matrices[:, :2], atol=1e-12)
    with pytest.raises(FileExistsError):
        transforms.to_csv(tmp_path / "m.csv")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.apply(np.zeros((4, *SHAPE))), "has 3 images, but this stack has 4"),
        (lambda t: t.apply(np.zeros((3, 20, 24))), "40 × 48 pixels, but these have 20 × 24"),
        (lambda t: t.apply(np.zeros((3, 2, *SHAPE))), "Give axes"),
        (lambda t: t.apply(np.zeros((3, *SHAPE)), order=2), "order must be"),
        (lambda t: t.apply(np.zeros((3, *SHAPE), "u1"), fill=-1), "uint8 cannot hold"),
        (lambda t: t.map_points([[1.0, 2.0]]), r"rows of \(image, y, x\)"),
        (lambda t: t.map_points([[3, 1, 1]]), "image 3, but the images run from 0 to 2"),
        (lambda t: t.map_points([[-1, 1, 1]]), "image -1"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(known(scene()[1]))
