"""`align` on the values, shapes and mistakes that users bring."""

import numpy as np
import pytest
from moving_scenes import error, moving_scene

import napari_congeal as nc
from napari_congeal.core import memory
from napari_congeal.core.align import align_steps

SHAPE = (48, 56)
STACK, TRUTH = moving_scene()
STACK.flags.writeable = False  # so that no test passes by changing its input
OUTPUTS = ("aligned", "valid", "templates", "residuals", "mean", "entropy", "distortion", "area_change")


@pytest.fixture(scope="module")
def plain():
    return nc.align(STACK)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("u1", 250, 0),
        ("u2", 200, 60_000),
        ("i2", 20_000, -15_000),
        (">u2", 4000, 0),
        (">f4", 1, -0.5),
        ("f2", 1, 0),
        ("i4", 1e4, 2e9),
        ("u8", 1e6, 1e17),
        ("f4", 1e-30, 0),
        ("f4", 1e37, 0),
        ("f8", 1, 1e12),
        ("f8", 1e-200, 0),
        ("f8", 1e120, -1e125),
    ],
)
def test_every_dtype_and_range_gives_the_same_motion_and_keeps_its_values(plain, dtype, scale, offset):
    stack = (STACK.astype(float) * scale + offset).astype(dtype)
    result = nc.align(stack)
    np.testing.assert_allclose(result.transforms.matrices, plain.transforms.matrices, atol=0.02)
    assert result.aligned.dtype == stack.dtype and not result.flagged.any()
    inner = (..., slice(6, -6), slice(6, -6))
    for name in ("aligned", "templates", "mean"):
        values = (getattr(result, name)[inner].astype(float) - offset) / scale
        np.testing.assert_allclose(values, getattr(plain, name)[inner], atol=0.02)
    assert np.abs(result.residuals[inner] / scale).max() < 0.03


def test_binary_images_stay_binary():
    result = nc.align(STACK > 0.5, "translation")
    assert result.aligned.dtype == bool and error(result.transforms, TRUTH, SHAPE) < 0.15


@pytest.mark.parametrize("colours", [3, 4])
def test_colour_has_one_warp_an_image(colours):
    still = np.broadcast_to(moving_scene(1, seed=1)[0], STACK.shape)  # an alpha that must not hold it still
    stack = (np.stack([STACK, 1 - STACK, STACK**2, still][:colours], -1).clip(0, 1) * 255).astype(np.uint8)
    result = nc.align(stack)
    assert (
        result.aligned.shape == result.templates.shape == stack.shape and result.mean.shape == stack.shape[1:]
    )
    assert error(result.transforms, TRUTH, SHAPE) < 0.03


def test_the_chosen_channel_steers_and_all_are_moved():
    other, other_truth = moving_scene(seed=1)
    stack = np.stack([STACK, other], 1)
    for channel, truth in enumerate([TRUTH, other_truth]):
        result = nc.align(stack, axes="TCYX", channels=channel)
        assert error(result.transforms, truth, SHAPE) < 0.03
        assert (result.aligned[:, 0] == result.transforms.apply(STACK)).all()


@pytest.mark.parametrize("seed", range(8))
def test_the_order_of_the_axes_changes_nothing_but_the_order_of_the_outputs(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(20, 45, 2).tolist())
    stack = moving_scene(int(rng.integers(2, 6)), shape, reach=1.5, seed=seed)[0]
    stack = (100 * np.stack([stack, 1 - stack], 1)).astype(rng.choice(["u1", ">i2", "f4", "f8"]))
    order = rng.permutation(4)
    axes = "".join("TCYX"[i] for i in order)
    first, second = nc.align(stack, axes="TCYX"), nc.align(stack.transpose(order), axes=axes.lower())
    for name in OUTPUTS:
        own = [a for a in axes if a != {"area_change": "C"}.get(name, "T" if name in OUTPUTS[4:] else "")]
        back = [own.index(a) for a in "TCYX" if a in own]
        np.testing.assert_array_equal(getattr(second, name).transpose(back), getattr(first, name))
    swap = [0, 1, 2] if axes.index("Y") < axes.index("X") else [1, 0, 2]
    np.testing.assert_array_equal(second.transforms.matrices[:, swap][:, :, swap], first.transforms.matrices)


@pytest.mark.parametrize("family", ["translation", "rigid", "similarity", "affine", "bspline"])
def test_volumes_with_long_voxels_align_in_three_dimensions(family):
    shape = (16, 36, 40)
    stack, truth = moving_scene(4, shape, family, spacing=(2, 1, 1))
    sizes = nc.Calibration({"Z": 0.6, "Y": 0.3, "X": 0.3})
    result = nc.align(stack, family, axes="TZYX", calibration=sizes)
    assert result.transforms.matrices.shape == (4, 4, 4) and result.aligned.shape == stack.shape
    assert error(result.transforms, truth, shape) < 0.05
    assert "shift_z" in result.quality and result.calibration == sizes


def test_planes_can_share_one_motion_in_the_plane():
    result = nc.align(np.stack([STACK, STACK**2, 1 - STACK], 1), axes="TZYX", planar=True)
    matrices = result.transforms.matrices
    assert (matrices[:, 0] == [1, 0, 0, 0]).all() and result.mean.shape == (3, *SHAPE)
    np.testing.assert_allclose(np.ptp(matrices[:, 1:3, 3] - TRUTH[:, :2, 2], axis=0), 0, atol=0.1)
    assert (result.aligned[:, 0] == result.transforms.apply(STACK)).all()
    assert result.transforms.map_points([1, 2, 10, 10])[1] == 2


def test_images_of_different_sizes():
    sizes = [(48, 56), (40, 56), (48, 44), (37, 41), (45, 50)]
    images = [(1000 * image[:h, :w]).astype(np.uint16) for image, (h, w) in zip(STACK, sizes, strict=True)]
    result = nc.align(images, fill=9999)
    assert error(result.transforms, TRUTH, SHAPE) < 0.05 and result.aligned.shape == STACK.shape
    assert ((result.aligned == 9999) == ~result.valid).all() and result.valid[3].sum() <= 38 * 42
    assert nc.align(images, canvas="crop").valid.all()


@pytest.mark.parametrize("each", [False, True])
def test_a_mask_chooses_what_is_followed_but_everything_moves(each):
    stack, mask = STACK.copy(), np.zeros(SHAPE, bool)
    stack[..., 24:], mask[:, :24] = 3 * moving_scene(seed=1)[0][..., 24:], True
    result = nc.align(stack, "translation", mask=np.stack([mask] * 5) if each else mask)
    assert error(result.transforms, TRUTH, SHAPE) < 0.05
    assert (result.aligned == result.transforms.apply(stack)).all() and result.valid[:, 10:-10, 30:50].all()


@pytest.mark.filterwarnings("ignore::napari_congeal.AlignmentWarning")
@pytest.mark.parametrize("seed", range(30))
def test_odd_small_stacks_give_finite_outputs_of_the_right_shapes(seed):
    rng = np.random.default_rng(seed)
    axes = ["TYX", "TZYX", "TCYX"][seed % 3]
    shape = [int(rng.integers(*((4, 30) if a in "YX" else (1 + (a == "T"), 5)))) for a in axes]
    stack = [rng.random(shape), np.zeros(shape), rng.random(shape) > 0.97, np.resize(STACK, shape)][seed % 4]
    family = ["translation", "rigid", "similarity", "affine", "bspline"][seed % 5]
    result = nc.align((9 * stack).astype(rng.choice(["u1", "f4"])), family, axes=axes)
    assert result.aligned.shape == stack.shape and np.isfinite(result.transforms.matrices).all()
    assert all(np.isfinite(getattr(result, name)).all() for name in OUTPUTS)


@pytest.mark.parametrize(
    ("stack", "options", "message"),
    [
        (STACK[0], {}, "single image"),
        (STACK[:1], {}, "single image"),
        (np.zeros((48, 56, 3)), {}, "single image"),
        (STACK[:0], {}, "empty"),
        ([], {}, "empty"),
        (STACK.astype(complex), {}, "complex"),
        (STACK.astype(str), {}, "real numbers"),
        ("stack.tif", {}, "read_stack"),
        (["a.tif", "b.tif"], {}, "real numbers|read_stack"),
        ([STACK[0], STACK], {}, "different numbers of axes"),
        ([np.zeros((8, 8, 3)), np.zeros((8, 8, 4))], {}, "different numbers of channels"),
        (STACK[:, :2], {}, "too small"),
        (STACK[:, None], {}, 'Give axes, such as "TCYX" or "TZYX"'),
        (STACK, {"axes": "TCYX"}, "names 4 axes"),
        (STACK, {"axes": "ZYX"}, "must hold T"),
        (STACK, {"lam": -1}, "0 or more"),
        (STACK, {"lam": "auto"}, "Leave it out"),
        (STACK, {"lam": np.nan}, "0 or more"),
        (STACK, {"transform": "elastic"}, "must be one of"),
        (STACK, {"mask": np.ones((56, 48))}, r"one image's shape \(48, 56\)"),
        (STACK, {"mask": np.zeros(SHAPE)}, "leaves no pixel"),
        (STACK, {"channels": [1]}, "from 0 to 0"),
        (STACK, {"pin": 5}, "from 0 to 4"),
        (STACK, {"spacing": (2, 1, 1)}, "one size for each of Y, X"),
        (STACK, {"calibration": nc.Calibration({"Y": 1, "X": 999}, {"Y": "µm", "X": "nm"})}, "one unit"),
        (STACK, {"reference": STACK[0]}, "use pin="),
        (STACK, {"crop": True}, "no setting 'crop'"),
        (STACK.astype("u2"), {"fill": np.nan}, "uint16 cannot hold"),
    ],
)
def test_bad_input_is_refused_before_any_work(stack, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        align_steps(stack, **options)


def test_a_job_too_large_for_memory_is_refused_with_the_way_out(monkeypatch):
    assert memory.available() > 0
    monkeypatch.setattr(memory, "available", lambda: 2**30)
    with pytest.raises(MemoryError, match=r"GiB is free\. Give it as a zarr"):
        align_steps(np.broadcast_to(STACK[0], (200_000, *SHAPE)))
    with pytest.raises(MemoryError, match="Crop or bin"):
        align_steps(np.broadcast_to(np.uint8(0), (2, 50_000, 50_000)))
