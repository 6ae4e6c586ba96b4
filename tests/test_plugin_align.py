import copy
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage
from skimage.draw import polygon2mask

import napari_congeal as nc
from napari_congeal import datasets
from napari_congeal.plugin import align_layer, alignment_of, set_lam
from napari_congeal.plugin.masks import mask_from
from napari_congeal.plugin.shapes import fill
from napari_congeal.plugin.source import Source

ROLES = ["aligned", "templates", "mean", "entropy", "distortion", "residuals"]
SAMPLE = datasets.drifting_micrograph(count=6, size=64)
STACK = SAMPLE.data
Y, X = np.indices((64, 64))
BENT = np.stack(
    [
        ndimage.map_coordinates(STACK[0], [Y + bend * np.sin(X / 12), X], mode="mirror")
        for bend in (-2, -1, 0, 1, 2)
    ]
)


def names(viewer):
    return [layer.name for layer in viewer.layers]


def test_the_plugin_imports_no_qt():
    code = "import sys, napari_congeal.plugin; sys.exit('qtpy.QtWidgets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_six_calibrated_layers_of_which_only_the_aligned_shows(viewer):
    place = {"scale": (30, 0.5, 0.5), "translate": (0, 7, -3), "rotate": 20, "units": ("s", "um", "um")}
    layer = viewer.add_image(STACK.copy(), name="x", colormap="green", axis_labels=("t", "y", "x"), **place)
    result = align_layer(viewer, layer)
    assert SAMPLE.error(result.transforms.matrices) < 0.2
    assert names(viewer) == ["x"] + [f"x {role}" for role in ROLES]
    assert [each.name for each in viewer.layers if each.visible] == ["x aligned"]
    np.testing.assert_array_equal(layer.data, STACK)
    for role in ROLES:
        output = viewer.layers[f"x {role}"]
        n = output.ndim
        np.testing.assert_array_equal(output.data, getattr(result, role))
        np.testing.assert_allclose(output.data_to_world((2, 5, 9)[-n:]), layer.data_to_world((2, 5, 9))[-n:])
        assert (output.units, output.axis_labels) == (layer.units[-n:], layer.axis_labels[-n:])
        assert output.colorbar.visible == (role in ROLES[3:])
        assert (output.colormap.name == "green") == (role in ROLES[:3])
        assert alignment_of(output) is result
    assert alignment_of(layer) is None and result.calibration.spacing["X"] == 0.5
    assert copy.deepcopy(output.metadata) == output.metadata  # so a duplicate shares the result


def test_a_second_run_updates_all_but_the_users_own_renamed_and_kept_layers(viewer):
    layer = viewer.add_image(STACK, name="x")
    own = viewer.add_image(np.ones((64, 64)), name="x mean")
    first = align_layer(viewer, layer)
    aligned, entropy = viewer.layers["x aligned"], viewer.layers["x entropy"]
    entropy.name = "mine"
    second = align_layer(viewer, layer, "translation")
    assert len(viewer.layers) == 9 and viewer.layers["x aligned"] is aligned and (own.data == 1).all()
    assert alignment_of(aligned) is second and alignment_of(entropy) is first
    align_layer(viewer, layer, keep=True)
    assert len(viewer.layers) == 15 and alignment_of(viewer.layers["x aligned (translation)"]) is second


def test_a_new_lam_changes_the_templates_and_not_the_warps(viewer):
    first = align_layer(viewer, viewer.add_image(STACK, name="x"))
    viewer.layers.remove("x residuals")
    second = set_lam(viewer, viewer.layers["x aligned"], 0.5)
    assert second.lam == 0.5 and second.solution is first.solution and len(viewer.layers) == 6
    assert alignment_of(viewer.layers["x aligned"]) is second
    assert np.nanmean(viewer.layers["x distortion"].data) > np.nanmean(first.distortion)


def test_bspline_adds_area_change_and_arrows_and_a_linear_run_takes_them_away(viewer):
    layer = viewer.add_image(BENT, name="x")
    result = align_layer(viewer, layer, "bspline", vectors=True)
    np.testing.assert_array_equal(viewer.layers["x area change"].data, result.area_change)
    start, arrow = viewer.layers["x displacement"].data.transpose(1, 0, 2)
    # The affine part takes an arrow's tip to the image's own point.
    own = result.transforms.map_points(start, inverse=True)
    matrices = result.transforms.matrices[start[:, 0].astype(int)]
    tips = np.einsum("nij,nj->ni", matrices[:, :2, :2], own[:, 1:]) + matrices[:, :2, 2]
    assert np.abs(arrow).max() > 0.1
    np.testing.assert_allclose((start + arrow)[:, 1:], tips, atol=1e-3)
    align_layer(viewer, layer)
    assert len(viewer.layers) == 7


def test_a_grown_canvas_stays_in_place_in_the_world(viewer):
    layer = viewer.add_image(STACK, name="x", scale=(1, 2, 2))
    align_layer(viewer, layer, "translation", pin=0, canvas="full", whole_pixels=True)
    aligned = viewer.layers["x aligned"]
    _, y, x = np.round(aligned.world_to_data((0, 0, 0))).astype(int)
    assert aligned.data.shape[1] > 64
    np.testing.assert_array_equal(aligned.data[0, y : y + 64, x : x + 64], STACK[0])


def test_channels_in_a_layer_each_share_one_warp(viewer):
    red = viewer.add_image(STACK, name="red", colormap="red", blending="additive")
    blue = viewer.add_image(STACK.astype("float32") / 7, name="blue", colormap="blue", blending="additive")
    result = align_layer(viewer, [red, blue], channels=[0])
    assert result.axes == "CTYX" and SAMPLE.error(result.transforms.matrices) < 0.2
    moved = [each for each in viewer.layers if each.visible]
    assert [(each.name, each.colormap.name, each.dtype) for each in moved] == [
        ("red aligned", "red", np.uint16),
        ("blue aligned", "blue", np.float32),
    ]
    np.testing.assert_allclose(moved[0].data, moved[1].data * 7, atol=0.51)


def test_single_images_of_different_sizes_make_a_stack(viewer):
    layers = [viewer.add_image(image[: 64 - i], name=f"{i}", scale=(2, 2)) for i, image in enumerate(STACK)]
    result = align_layer(viewer, layers)
    assert SAMPLE.error(result.transforms.matrices) < 0.2
    assert viewer.layers["0 aligned"].data.shape == (6, 64, 64)
    assert tuple(viewer.layers["0 aligned"].scale) == (1, 2, 2)


@pytest.mark.parametrize("transform", ["rigid", "bspline"])
@pytest.mark.parametrize("axes", ["CTYX", "TCYX", "TYXC"])
def test_outputs_keep_the_viewers_sliders_in_step(viewer, axes, transform):
    data = np.stack([(STACK // n).astype("uint8") for n in (2, 3, 4)], axes.index("C"))
    layer = viewer.add_image(data, name="x", rgb=axes == "TYXC")
    steps = viewer.dims.nsteps
    align_layer(viewer, layer, transform, axes=axes, vectors=True)
    for output in viewer.layers[1:7] + viewer.layers[7:8]:
        assert output.data.shape[: output.ndim] == steps[-output.ndim :]
    assert viewer.layers["x aligned"].rgb == layer.rgb and not viewer.layers["x entropy"].rgb


def test_multiscale_and_lazy_layers_are_aligned_at_full_size_and_stay_lazy(viewer):
    levels = [da.from_array(STACK[:, ::n, ::n], chunks=(1, -1, -1)) for n in (1, 2)]
    align_layer(viewer, viewer.add_image(levels, name="x", multiscale=True))
    for role in ("aligned", "templates", "residuals"):
        assert isinstance(viewer.layers[f"x {role}"].data, da.Array)
    np.testing.assert_allclose(np.asarray(viewer.layers["x aligned"].data), nc.align(STACK).aligned, atol=1)


def test_outputs_that_would_not_fit_in_memory_are_lazy(viewer, monkeypatch):
    monkeypatch.setattr("napari_congeal.core.memory.available", lambda: 2 * STACK.nbytes)
    align_layer(viewer, viewer.add_image(STACK, name="x"))
    assert isinstance(viewer.layers["x templates"].data, da.Array)
    np.testing.assert_allclose(
        np.asarray(viewer.layers["x templates"].data), nc.align(STACK).templates, rtol=1e-5
    )


def test_memory_mapped_channels_are_not_copied(viewer, tmp_path):
    mapped = np.memmap(tmp_path / "raw", "uint16", "w+", shape=STACK.shape)
    data = Source.of([viewer.add_image(mapped), viewer.add_image(STACK)]).data
    mapped[:] = STACK
    np.testing.assert_array_equal(data.compute(), [STACK, STACK])


def test_the_layers_scale_gives_the_voxel_shape(viewer):
    volumes = np.stack([STACK[:3, z : z + 32, :32] for z in range(8)], axis=1)
    layer = viewer.add_image(
        volumes, scale=(1, 2, 500, 500), units=("s", "um", "nm", "nm"), axis_labels="TZYX"
    )
    z, y, x = align_layer(viewer, layer, "translation").settings.spacing
    assert z / x == pytest.approx(4) and y == x


@pytest.mark.parametrize(
    ("shape", "labels", "axes"),
    [
        ((5, 8, 9), None, "TYX"),
        ((5, 8, 9), "zyx", "TYX"),
        ((5, 2, 8, 9), None, "TCYX"),
        ((2, 20, 8, 9), None, "CTYX"),
        ((5, 20, 8, 9), None, "TZYX"),
        ((5, 2, 8, 9), ("Time", "Z", "Y", "X"), "TZYX"),
        ((1, 2, 7, 8, 9), "tczyx", "ZCTYX"),
        ((5, 7, 2, 8, 9), None, "TZCYX"),
    ],
)
def test_axes_come_from_the_labels_or_the_shape(viewer, shape, labels, axes):
    layer = viewer.add_image(np.zeros(shape), axis_labels=labels and tuple(labels))
    assert Source.of(layer, guess=True).axes == axes


def test_masks_from_labels_and_shapes(viewer):
    source = Source.of(viewer.add_image(STACK, scale=(1, 0.5, 0.5), translate=(0, 10, 0)))
    wanted = np.zeros((64, 64), bool)
    wanted[10:30, 20:50] = True
    labels = viewer.add_labels(np.zeros(STACK.shape, int))
    with pytest.raises(ValueError, match="is empty"):
        mask_from(labels, source)
    labels.data[3] = 70_000 * wanted
    np.testing.assert_array_equal(mask_from(labels, source), wanted)
    labels.data[4] = 1
    np.testing.assert_array_equal(mask_from(labels, source), labels.data > 0)
    corners = np.array([[9.5, 19.5], [9.5, 49.5], [29.5, 49.5], [29.5, 19.5]]) / 2 + (10, 0)
    for outline in (corners, np.column_stack([[2] * 4, corners])):
        np.testing.assert_array_equal(mask_from(viewer.add_shapes([outline]), source), wanted)


def test_a_mask_picks_which_motion_is_followed(viewer):
    stack = STACK.copy()
    stack[:, :, 32:] = STACK[::-1, :, 32:]
    layer, mask = viewer.add_image(stack), viewer.add_shapes([[[-1, -1], [64, 31]]], shape_type="rectangle")
    assert SAMPLE.error(align_layer(viewer, layer, mask=mask).transforms.matrices) < 0.3


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 9), {}, "single image"),
        ((5, 2, 8, 9), {}, "ambiguous"),
        ((5, 8, 9), {"axes": "TCYX"}, "4 axes"),
        ((5, 8, 9), {"lam": -1}, "0 or more"),
        ((5, 8, 9), {"mask": np.ones((3, 3))}, "mask has shape"),
    ],
)
def test_bad_input_adds_nothing(viewer, shape, options, message):
    layer = viewer.add_image(np.zeros(shape))
    with pytest.raises(ValueError, match=message):
        align_layer(viewer, layer, **options)
    assert len(viewer.layers) == 1 and layer.visible


def test_polygons_are_filled_as_scikit_image_fills_them():
    rng = np.random.default_rng(0)
    for turn in range(200):
        vertices = rng.uniform(-10, 45, (rng.integers(3, 9), 2))
        if turn % 2:  # a box on whole pixels, perhaps off the image
            vertices = vertices.round()[[[0, 0], [0, 1], [1, 1], [1, 0]], [0, 1]]
        fill(mask := np.zeros((31, 37), bool), vertices)
        assert not np.ptp(vertices, axis=0).all() or (mask == polygon2mask(mask.shape, vertices)).all()
