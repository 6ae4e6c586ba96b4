"""The faults of real recordings, with default settings, on scenes whose motion is known."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage as ndi
from yardstick.cases import FAULTS, Case, faulty, scene, simulate
from yardstick.scores import spread, strays
from yardstick.tools import mapper_of

import napari_congeal as nc
from napari_congeal.core.grid import Grid
from napari_congeal.core.groups import Features, join_groups
from napari_congeal.core.locate import features
from napari_congeal.core.warps import Warps

FAMILIES = ["translation", "rigid", "similarity", "affine", "bspline"]


def align(stack, *args, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", nc.AlignmentWarning)
        return nc.align(stack, *args, **settings)


def error(case, result):
    scored = np.setdiff1d(np.arange(len(case.stack)), case.spoiled)
    return spread(case.landmarks[scored], mapper_of(result)(case.landmarks)[scored])


def errors(case, result):
    return strays(mapper_of(result)(case.landmarks))


def shifts(result):
    return result.transforms.matrices[:, :2, 2]


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_aligned(fault):
    case = faulty("immunohistochemistry", fault, 11)
    result = align(case.stack)
    assert error(case, result) < (0.15 if fault in ("photon-noise", "slow-drift+fixed-pattern") else 0.05)
    assert tuple(np.flatnonzero(result.flagged)) == case.spoiled


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("coins", "long-drift+black-border+bleaching"),
        ("hubble_deep_field", "stage-jump+hot-pixels+blank-frames"),
        ("camera", "vignetting+debris+nan-pixels"),
        ("grass", "field-stop+fixed-pattern+activity"),
        ("cell", "field-stop"),
        ("cell", "slow-drift+field-stop"),
        ("cell", "activity"),
    ],
)
def test_other_scenes_and_mixtures(name, fault):
    case = faulty(name, fault, 12)
    result = align(case.stack, "translation")
    assert error(case, result) < 0.1
    assert tuple(np.flatnonzero(result.flagged)) == case.spoiled


def test_fading_stays_in_the_aligned_stack_and_leaves_the_templates():
    case = faulty("coins", "bleaching", 0)
    result = align(case.stack)
    aligned, templates = (each[:, 40:-40, 40:-40].std((1, 2)) for each in (result.aligned, result.templates))
    assert aligned[-1] < 0.3 * aligned[0]
    assert templates[-1] == pytest.approx(templates[0], rel=0.15)


def test_blank_frames_are_flagged_and_stay_out_of_the_maps():
    case = faulty("coins", "blank-frames", 0)
    with pytest.warns(nc.AlignmentWarning):
        result = nc.align(case.stack)
    good = align(np.delete(case.stack, case.spoiled, 0))
    assert all(result.quality.reason[list(case.spoiled)])
    assert np.abs(result.mean - good.mean)[30:-30, 30:-30].mean() < 0.01 * good.mean[30:-30, 30:-30].std()


@pytest.mark.parametrize(
    ("name", "transform", "noise"),
    [("coins", "rigid", 0.5), ("camera", "affine", 1.0), ("grass", "translation", 2.0)],
)
def test_the_standard_error_is_calibrated(name, transform, noise):
    case = simulate(scene(name, 180), 80, 128, transform, noise, 3)
    result = align(case.stack, transform)
    assert np.sqrt(np.mean((errors(case, result) / result.quality.standard_error) ** 2)) == pytest.approx(
        1, abs=0.25
    )


@pytest.mark.parametrize("transform", FAMILIES)
def test_a_still_stack_is_left_alone(transform):
    rng = np.random.default_rng(0)
    stack = scene("coins", 0)[:160, :200] + rng.normal(0, 0.02, (12, 160, 200))
    result = align(stack, transform)
    points = np.column_stack([np.arange(240) % 12, rng.uniform(10, 150, (240, 2))])
    assert np.abs(result.transforms.map_points(points) - points).max() < 0.08
    assert not result.flagged.any()


def test_things_that_move_over_a_still_scene_are_not_followed():
    rng = np.random.default_rng(0)
    stack = np.tile(scene("coins", 0)[:192, :192], (20, 1, 1))
    for y, x in rng.integers(20, 130, (4, 2)):
        for i, image in enumerate(stack):
            image[y + 2 * i : y + 2 * i + 14, x + i : x + i + 14] = 1.5
    assert np.abs(shifts(align(stack + rng.normal(0, 0.02, stack.shape), "translation"))).max() < 0.05


@pytest.mark.parametrize("transform", FAMILIES)
@pytest.mark.parametrize("shape", [(20, 96, 96), (150, 28, 28), (2, 64, 80)])
def test_pure_noise_is_flagged_and_not_moved(transform, shape):
    stack = np.random.default_rng(1).normal(size=shape).astype("f4")
    with pytest.warns(nc.AlignmentWarning):
        result = nc.align(stack, transform)
    assert result.flagged.all()
    np.testing.assert_array_equal(result.aligned, stack)
    assert result.mean.std() < 1.1 * stack.mean(0).std()


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("transform", ["translation", "rigid", "affine"])
def test_short_stacks(count, transform):
    case = simulate(scene("coins", 200), count, 128, transform, 0.1, count)
    result = align(case.stack, transform)
    assert error(case, result) < 0.03
    assert not result.flagged.any()


@pytest.mark.parametrize(
    ("size", "period", "pace"), [(128, 16, 0.35), (192, 9.3, 0.4), (400, 12, 0.3), (96, 24, 0.1)]
)
def test_a_drifting_lattice_does_not_jump_by_a_period(size, period, pace):
    rng = np.random.default_rng(2)
    path = np.cumsum(rng.uniform(0.6, 1, (16, 2)) * [pace, -pace / 2] * period, 0)
    y, x = np.mgrid[:size, :size]
    stack = np.array(
        [np.cos(2 * np.pi * (y + dy) / period) + np.cos(2 * np.pi * (x + dx) / period) for dy, dx in path]
    )
    result = align(stack + rng.normal(0, 0.2, stack.shape), "translation")
    np.testing.assert_allclose(shifts(result), path - path.mean(0), atol=0.1)


@pytest.mark.parametrize("transform", ["translation", "rigid", "affine"])
@pytest.mark.parametrize("turns", [1, 2])
def test_a_turned_image_is_recovered_or_flagged(transform, turns):
    case = simulate(scene("camera", 260), 12, 192, "translation", 0.2, 4)
    case.stack[5] = np.rot90(case.stack[5], turns).copy()
    for _ in range(turns):
        case.landmarks[5] = np.column_stack([191 - case.landmarks[5, :, 1], case.landmarks[5, :, 0]])
    result = align(case.stack, transform)
    lost = (np.arange(12) == 5) & (transform == "translation")
    np.testing.assert_array_equal(result.flagged, lost)
    assert errors(case, result)[~lost].max() < 0.1


def test_images_at_any_angle():
    rng = np.random.default_rng(5)
    angles, whole = rng.uniform(-180, 180, 10), scene("immunohistochemistry", 0)[100:400, 100:400]
    stack = np.array([ndi.rotate(whole, angle, reshape=False)[60:-60, 60:-60] for angle in angles])
    result = align(stack + rng.normal(0, 0.02, stack.shape))
    found = np.degrees(np.arctan2(*result.transforms.matrices[:, 0, 1::-1].T))
    assert np.ptp((found - found[0] - angles + angles[0] + 180) % 360) < 0.1


def test_an_image_of_something_else_is_flagged():
    case = simulate(scene("camera", 260), 12, 192, "rigid", 0.2, 4)
    case.stack[7] = scene("coins", 0)[:192, :192]
    result = align(case.stack)
    assert np.flatnonzero(result.flagged).tolist() == [7]
    assert np.delete(errors(case, result), 7).max() < 0.1


def test_drift_that_leaves_no_pixel_in_common():
    case = simulate(scene("immunohistochemistry", 0), 40, 96, "translation", 0.2, 6, 1, (150, -300))
    result = align(case.stack, "translation")
    assert error(case, result) < 0.1
    assert not result.flagged.any()


def test_sections_that_only_their_neighbours_resemble_stay_near():
    volume = ndi.gaussian_filter(np.random.default_rng(7).normal(size=(24, 256, 256)), (0.8, 4, 4))
    assert align(volume).quality.motion.max() < 8


def test_a_constant_frame_is_blank_and_takes_its_neighbours_pose():
    stack = nc.datasets.drifting_micrograph().data
    stack[17] = stack.min()
    result = align(stack)
    assert result.quality.reason[17] == "blank"
    np.testing.assert_allclose(shifts(result)[17], shifts(result)[[16, 18]].mean(0), atol=1.5)


def jumped(jump):
    case = simulate(scene("immunohistochemistry", 0), 20, 128, "translation", 0.2, 8, 2)
    after = simulate(np.roll(scene("immunohistochemistry", 0), jump, 1), 20, 128, "translation", 0.2, 9, 2)
    case.stack[12:], case.landmarks[12:] = after.stack[12:], after.landmarks[12:] + np.array([0, jump])
    return case, align(case.stack, "translation")


def test_a_jump_that_leaves_a_sliver_in_common_is_bridged():
    case, result = jumped(100)
    assert error(case, result) < 0.1 and not result.flagged.any()


def test_a_jump_to_another_field_is_flagged():
    assert np.flatnonzero(jumped(200)[1].flagged).tolist() == list(range(12, 20))


def test_a_steady_turn_is_followed():
    whole, angles = scene("gravel", 0)[:200, :200], np.linspace(-20, 20, 20)
    stack = np.array([ndi.rotate(whole, angle, reshape=False)[36:-36, 36:-36] for angle in angles])
    found = np.degrees(np.arctan2(*align(stack).transforms.matrices[:, 0, 1::-1].T))
    np.testing.assert_allclose(found, angles, atol=0.05)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("count", "size"), [(2, 128), (8, 400)])
def test_a_few_beads_on_a_dark_field(count, size, seed):
    rng = np.random.default_rng(seed)
    path, beads = np.cumsum(rng.normal(0.4, 0.4, (12, 2)), 0), rng.uniform(15, size - 15, (count, 2))
    y, x = (np.exp(-((np.arange(size) - (beads - path[:, None])[..., a, None]) ** 2) / 4.5) for a in (0, 1))
    result = align(rng.poisson(5 + 300 * np.einsum("kny,knx->kyx", y, x)), "translation")
    np.testing.assert_allclose(shifts(result), path - path.mean(0), atol=0.15)


def test_borders_left_by_an_earlier_alignment_are_ignored():
    case = faulty("cell", "none", 3)
    for image, (rows, columns) in zip(
        case.stack, np.random.default_rng(0).integers(0, 14, (24, 2)), strict=True
    ):
        image[:rows], image[:, :columns] = 0, 0
    assert error(case, align(case.stack)) < 0.1


def test_a_few_planes_do_not_move_in_depth():
    case = simulate(scene("coins", 140), 8, 96, "translation", 0.1, 0)
    result = align(np.stack([case.stack, case.stack[:, ::1] ** 2], 1), axes="TZYX")
    np.testing.assert_allclose(result.transforms.matrices[:, 0], np.tile([1, 0, 0, 0], (8, 1)), atol=1e-9)
    assert not result.flagged.any()


def spots(rng, places, size, peak=200):
    """Photon counts of beads at (K, n, 2) `places`."""
    y, x = (np.exp(-((np.arange(size) - places[..., a, None]) ** 2) / 4.5) for a in (0, 1))
    return rng.poisson(10 + peak * np.einsum("kny,knx->kyx", y, x)).astype("f4")


def assert_follows(result, path, atol):
    np.testing.assert_allclose(shifts(result), path - path.mean(0), atol=atol)
    assert not result.flagged.any()


@pytest.mark.parametrize("place", [(9, 50), (64, 64), (118, 116)])
@pytest.mark.parametrize("seed", range(3))
def test_one_bead_anywhere_is_followed_without_a_flag(place, seed):
    rng = np.random.default_rng(seed)
    path = rng.uniform(-2, 2, (20, 2))
    assert_follows(align(spots(rng, (place - path)[:, None], 128), "translation"), path, 0.2)


@pytest.mark.parametrize("seed", range(3))
def test_a_caption_with_a_counter_is_ignored(seed):
    rng = np.random.default_rng(seed)
    path = rng.uniform(-2, 2, (20, 2))
    stack = spots(rng, rng.uniform(28, 100, (8, 2)) - path[:, None], 128)
    letters = np.tile(rng.random((1, 5, 32)) < 0.5, (20, 1, 1))
    letters[:, :, 12:18] = rng.random((20, 5, 6)) < 0.5
    stack[:, 5:15, 4:68][letters.repeat(2, 1).repeat(2, 2)] = stack[:, 116:120, 80:120] = 400
    assert_follows(align(stack, "translation"), path, 0.15)


def test_two_groups_that_share_one_bead_are_united():
    rng = np.random.default_rng(0)
    path, pixels = rng.uniform(-2, 2, (20, 2)), Grid((1, 96, 96))
    beads = np.array([[30, 28], [50, 62], [70, 35], [22, 70], [64, 74]])
    stack = spots(rng, beads - path[:, None], 96)
    stack[9:11] += spots(rng, beads + (beads[1] - beads[0]) - path[9:11, None], 96)
    wrong = Warps.identity(20)
    wrong.matrices[:, 1:3, 3] = -path + (np.arange(20) >= 10)[:, None] * (beads[1] - beads[0])
    seen = Features(features(stack[:, None, None], np.ones(1), even=False), pixels)
    joined, groups = join_groups(seen, wrong, wrong)
    assert np.ptp(joined.matrices[:, 1:3, 3] + path, axis=0).max() < 1
    assert not groups.any()


@pytest.mark.parametrize(("name", "wave"), [("coins", (0.2, -1.1)), ("cell", (0.9, 0))])
@pytest.mark.parametrize("carried", [False, True])
def test_a_ripple_steers_only_if_it_is_the_specimens(name, wave, carried):
    case, rng = simulate(scene(name, 180), 16, 128, "translation", 0.15, 1, 1.2), np.random.default_rng(1)
    phases = -case.landmarks[:, 0] @ wave if carried else rng.uniform(0, 7, 16)
    ripple = np.sin(np.tensordot(wave, np.mgrid[:128, :128], 1) + phases[:, None, None])
    result = align(case.stack + case.stack.std() * ripple)
    assert error(case, result) < 0.06
    assert not result.flagged.any()


@pytest.mark.parametrize("name", ["cell", "retina"])
def test_debris_is_not_followed_or_taken_for_the_cameras_pattern(name):
    case = faulty(name, "bleaching+fixed-pattern+debris", 13)
    case.stack[9] = 100
    case = replace(case, spoiled=(9,))
    result = align(case.stack, "translation")
    assert error(case, result) < 0.3
    assert tuple(np.flatnonzero(result.flagged)) == case.spoiled


def test_images_that_went_astray_get_a_second_try():
    rng = np.random.default_rng(3)
    angles, whole = rng.uniform(-30, 30, 20), scene("cell", 0)[230:430, 175:375]
    stack = np.array([ndi.rotate(whole, angle, reshape=False)[36:-36, 36:-36] for angle in angles])
    result = align(stack + rng.normal(0, 0.15 * stack.std(), stack.shape))
    found = np.degrees(np.arctan2(*result.transforms.matrices[:, 0, 1::-1].T))
    assert np.ptp(found - angles) < 0.3
    assert not result.flagged.any()


@pytest.mark.parametrize("split", [False, True])
def test_a_changing_recording_is_flagged_only_where_it_breaks(split):
    volume = ndi.gaussian_filter(np.random.default_rng(7).normal(size=(30, 128, 128)), (2, 2, 2))
    if split:
        volume[19:] = volume[19:, ::-1]
    apart = align(volume).quality.reason == "not aligned with the largest group"
    assert np.flatnonzero(apart).tolist() == list(range(19, 30)) * split


def test_photon_noise_that_hides_the_scene_is_flagged():
    case = faulty("text", "vignetting+photon-noise", 5)
    result = align(case.stack)
    assert result.flagged[errors(case, result) > 1].all()


def test_an_image_that_is_half_overexposed_is_right_or_flagged():
    case = simulate(scene("cell", 180), 16, 128, "translation", 0.15, 2, 2)
    case.stack[3, :64] += 10 * case.stack.std()
    result = align(case.stack)
    assert not np.delete(result.flagged, 3).any()
    assert result.flagged[3] or errors(case, result)[3] < 0.5


def filmed(name, poses, size=128, seed=0):
    """Views of a scene at (K, 3) `poses` of (y, x, degrees), as a case."""
    image, centre = scene(name, 3 * size), (size - 1) / 2
    marks = np.mgrid[-40:41:40, -40:41:40].reshape(2, -1).T
    views, landmarks = [], []
    for *shift, angle in poses:
        cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
        turn = np.array([[cos, -sin], [sin, cos]])
        offset = np.array(image.shape) / 2 + shift - turn @ (centre, centre)
        views.append(ndi.affine_transform(image, turn, offset, (size, size)))
        landmarks.append((marks - shift) @ turn + centre)
    stack = np.array(views)
    return Case(
        stack + np.random.default_rng(seed).normal(0, 0.1 * stack.std(), stack.shape),
        np.array(landmarks),
        "rigid",
    )


def wandering(count, seed=0):
    return np.random.default_rng(seed).normal(0, [1.5, 1.5, 0], (count, 3)).cumsum(0)


def assert_aligned(case, result, most=0.1):
    assert errors(case, result).max() < most
    assert not result.flagged.any()


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("immunohistochemistry", "long-drift+bleaching+vignetting"),
        ("camera", "long-drift+bleaching+vignetting"),
        ("brick", "stage-jump+field-stop"),
        ("brick", "long-drift+black-border+activity"),
        ("coins", "stage-jump+debris"),
    ],
)
def test_a_far_move_is_followed_past_what_stays_put(name, fault):
    case = faulty(name, fault, 7)
    assert_aligned(case, align(case.stack), 0.5)


@pytest.mark.parametrize("name", ["gravel", "hubble_deep_field"])
@pytest.mark.parametrize("angle", [3, 5, 25])
def test_a_dish_that_is_put_back_turned(name, angle):
    poses = wandering(24)
    poses[16:] += 22, -25, angle
    case = filmed(name, poses)
    assert_aligned(case, align(case.stack))


@pytest.mark.parametrize("name", ["gravel", "hubble_deep_field"])
def test_a_turn_that_leaves_distant_images_unlike(name):
    case = filmed(name, wandering(24) + np.arange(24)[:, None] * [0, 0, 3])
    assert_aligned(case, align(case.stack))


def test_turned_images_find_a_reference_or_are_flagged():
    before, after = (
        filmed("gravel", wandering(8, seed) + np.array([0, 0, 20 * seed]), seed=seed) for seed in (0, 1)
    )
    reference = align(before.stack)
    result = align(after.stack, reference=reference)
    where = mapper_of(reference)(before.landmarks).mean(0)
    assert np.abs(mapper_of(result)(after.landmarks) - where).max() < 0.1
    assert not result.flagged.any()
    assert align(
        filmed("coins", wandering(8)).stack, reference=align(filmed("text", wandering(8)).stack)
    ).flagged.all()


def test_turned_images_follow_the_keys(monkeypatch):
    monkeypatch.setattr("napari_congeal.core.coarse._KEY_PIXELS", 1)
    case = filmed("gravel", np.random.default_rng(0).uniform(-1, 1, (70, 3)) * [3, 3, 15], 96)
    assert_aligned(case, align(case.stack))


def rippled():
    case, phases = filmed("coins", wandering(16)), np.random.default_rng(0).uniform(0, 7, (16, 1, 1))
    wave = np.sin(np.tensordot([0.3, 0.9], np.mgrid[:128, :128], 1) + phases)
    return replace(case, stack=case.stack + 1.5 * case.stack.std() * wave)


def test_a_ripple_under_a_mask():
    case = rippled()
    assert_aligned(case, align(case.stack, mask=np.hypot(*np.mgrid[-64:64, -64:64]) > 16), 0.2)


def test_a_ripple_under_a_scale_bar():
    case = rippled()
    case.stack[:, 112:118, 70:120] = 3
    assert_aligned(case, align(case.stack), 0.2)


@pytest.mark.parametrize("other", [100, np.nan])
def test_a_ripple_beside_a_channel_that_is_left_out(other):
    case = rippled()
    stack = np.stack([case.stack, other * filmed("gravel", wandering(16)).stack], 1)
    assert_aligned(case, align(stack, axes="TCYX", channels=[0]), 0.2)


@pytest.mark.parametrize("light", ["honeycomb", "shadows"])
def test_patterned_light_that_stays_put_does_not_steer(light):
    case, (y, x) = filmed("immunohistochemistry", wandering(20)), np.mgrid[:128, :128]
    if light == "honeycomb":
        gain = 1 + 0.25 * sum(
            np.cos(1.2 * (y * np.sin(a) + x * np.cos(a))) for a in 0.2 + np.arange(3) * np.pi / 3
        )
    else:
        gain = np.exp(ndi.gaussian_filter1d(np.random.default_rng(0).normal(size=128), 2))[y]
    assert_aligned(case, align(case.stack * gain), 0.4)


def blinking(count, size, frames, reach=3):
    rng = np.random.default_rng(4)
    path = rng.uniform(-reach, reach, (frames, 2))
    places = rng.uniform(0, size, (count, 2)) - path[:, None]
    places[rng.random((frames, count)) > 0.1] = -99
    return align(spots(rng, places, size), "translation"), path


def test_many_blinking_emitters_are_aligned():
    assert_follows(*blinking(800, 256, 40), 0.5)


def test_blinking_emitters_follow_the_keys(monkeypatch):
    monkeypatch.setattr("napari_congeal.core.coarse._KEY_PIXELS", 60 * 256**2)
    assert_follows(*blinking(800, 256, 130, reach=0.7), 0.6)


def test_a_few_blinking_emitters_are_flagged_and_not_moved():
    result, _ = blinking(60, 128, 60)
    assert result.flagged.all() and not shifts(result).any()


def test_a_blank_frame_is_not_rescued_by_its_neighbours_background():
    case = faulty("retina", "stage-jump+debris+blank-frames", 3)
    assert align(case.stack).flagged[list(case.spoiled)].all()


@pytest.mark.parametrize("seed", range(3))
def test_steady_beads_at_any_angle_with_dark_frames_do_not_pass_for_blinking(seed):
    rng = np.random.default_rng(seed)
    turns = np.exp(1j * rng.uniform(-0.5, 0.5, (20, 1)))
    places = (rng.uniform(-45, 45, 20) + 1j * rng.uniform(-45, 45, 20)) * turns
    places = np.stack([places.real, places.imag], -1) + rng.normal(64, 4, (20, 1, 2))
    case = Case(spots(rng, places, 128), places, "rigid", spoiled=(9, 11))
    case.stack[[9, 11]] = rng.poisson(10, (2, 128, 128))
    result = align(case.stack)
    assert error(case, result) < 0.1
    assert tuple(np.flatnonzero(result.flagged)) == case.spoiled


def test_unlike_specimens_keep_the_outline_that_they_share():
    fields = ndi.gaussian_filter(np.random.default_rng(0).normal(size=(11, 128, 128)), (0, 3, 3))
    stack = np.exp(3 * (0.6 * fields[0] + fields[1:])) * (np.hypot(*np.mgrid[-64:64, -64:64]) < 45)
    assert np.abs(shifts(align(stack, "translation"))).max() < 0.5


@pytest.mark.parametrize("keys", [False, True])
def test_blank_frames_do_not_pass_by_their_fitted_vignetting(keys, monkeypatch):
    case = faulty("coins", "vignetting+blank-frames", 3)
    if keys:
        monkeypatch.setattr("napari_congeal.core.coarse._KEY_PIXELS", 1)
    flagged = align(np.tile(case.stack, (3, 1, 1))).flagged
    assert np.flatnonzero(flagged).tolist() == [0, 9, 24, 33, 48, 57]


@pytest.mark.parametrize("name", ["cell", "page"])
def test_activity_that_outshines_a_fading_scene(name):
    case = faulty(name, "bleaching+activity", 8)
    assert_aligned(case, align(case.stack), 0.6)
