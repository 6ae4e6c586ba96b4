"""The work around an alignment: canvases, pins, references, λ, progress and the verdict."""

import numpy as np
import pytest
from moving_scenes import error, moving_scene

import napari_congeal as nc

SHAPE = (48, 56)
STACK, TRUTH = moving_scene(8, family="rigid")


@pytest.fixture(scope="module")
def result():
    return nc.align(STACK)


def test_two_runs_are_identical_and_leave_the_input_alone(result):
    stack = STACK.copy()
    again = nc.align(stack)
    for name in ("aligned", "templates", "residuals", "entropy"):
        assert (getattr(again, name) == getattr(result, name)).all()
    assert (stack == STACK).all() and not np.shares_memory(again.aligned, stack)


def test_the_outputs_agree_with_each_other(result):
    seen = result.valid.all(axis=0)
    assert (result.aligned[~result.valid] == 0).all() and (result.templates[~result.valid] == 0).all()
    np.testing.assert_allclose(result.mean[seen], result.templates.mean(axis=0)[seen], atol=2e-3)
    squares = ((result.aligned - result.templates) ** 2).mean(axis=0)
    assert result.distortion[seen].mean() == pytest.approx(squares[seen].mean(), rel=0.3)
    assert 0.001 < result.residuals[:, 6:-6, 6:-6].std() < 0.007
    np.testing.assert_allclose(result.templates_at(-1), result.templates[-1], atol=1e-6)
    np.testing.assert_allclose(result.area_change, 1, atol=1e-5)


def test_another_lambda_keeps_the_warps_and_the_first_result(result):
    before, simple = result.templates.copy(), result.with_lam(100 * result.lam)
    assert simple.lam == simple.settings.lam == 100 * result.lam and simple.solution is result.solution
    assert simple.distortion.sum() > result.distortion.sum() and (result.templates == before).all()
    assert simple.with_lam(None).lam == nc.align(STACK, lam=0.3).with_lam(None).lam == result.lam
    with pytest.raises(ValueError, match="0 or more"):
        result.with_lam(-1)


@pytest.mark.parametrize("family", ["rigid", "bspline"])
def test_a_pinned_image_is_untouched_on_any_canvas(family):
    assert (nc.align(STACK, family, pin=-1).aligned[-1] == STACK[-1]).all()
    full = nc.align(STACK, family, pin=2, canvas="full", fill=np.nan)
    _, top, left = full.transforms.map_points([2, 0, 0]).round().astype(int)
    assert (full.aligned[2, top : top + 48, left : left + 56] == STACK[2]).all()
    assert (np.isnan(full.aligned) == ~full.valid).all() and full.valid[2].sum() == 48 * 56
    assert full.mean.shape == full.aligned.shape[1:] and full.residuals.shape == STACK.shape


def test_whole_pixels_interpolate_nothing():
    stack, truth = moving_scene()
    result = nc.align(stack, "translation", whole_pixels=True, canvas="crop")
    assert result.valid.all() and error(result.transforms, truth, SHAPE) < 0.5
    assert all(np.isin(after, before).all() for after, before in zip(result.aligned, stack, strict=True))


def test_drift_that_leaves_no_common_pixel_aligns_and_says_why_it_is_not_cropped():
    scene = moving_scene(1, (64, 200))[0][0]
    stack = np.stack([scene[:, x : x + 64] for x in range(0, 100, 5)])
    with pytest.warns(nc.AlignmentWarning, match="no pixel is common to all"):
        result = nc.align(stack, "translation", canvas="crop")
    np.testing.assert_allclose(np.diff(result.quality.shift_x), 5, atol=0.05)
    assert result.aligned.shape == stack.shape and "lie mostly off the canvas" in result.verdict
    assert nc.align(stack, "translation", canvas="full").verdict.endswith("px.")


@pytest.mark.parametrize("options", [{}, {"transform": "affine", "pin": 1}, {"canvas": "crop"}])
def test_new_images_join_an_earlier_frame_even_a_saved_one(tmp_path, options):
    whole = nc.align(STACK[:5], **options)
    whole.save(tmp_path / "day 1.congeal")
    later = nc.align(2 * STACK[4:].astype(float) + 1e12, reference=nc.load(tmp_path / "day 1.congeal"))
    assert later.settings.transform == whole.settings.transform and later.mean.shape == whole.mean.shape
    expected = whole.transforms.matrices[4] @ np.linalg.inv(TRUTH[4]) @ TRUTH[4:]
    np.testing.assert_allclose((later.transforms.matrices - expected) @ [24, 28, 1], 0, atol=0.04)
    single = nc.align(STACK[7:], reference=whole)
    np.testing.assert_allclose((single.transforms.matrices - expected[-1]) @ [24, 28, 1], 0, atol=0.04)


def test_a_reference_may_have_another_size_but_not_other_channels(result):
    smaller = nc.align(STACK[:3, :40, :45], reference=result)
    assert smaller.aligned.shape == (3, *SHAPE)
    np.testing.assert_allclose(
        (smaller.transforms.matrices - result.transforms.matrices[:3]) @ [20, 22, 1], 0, atol=0.05
    )
    with pytest.raises(ValueError, match="same channels"):
        nc.align(np.stack([STACK] * 3, -1), reference=result)


def test_the_verdict_names_flagged_images_and_scripts_are_warned(result):
    assert result.verdict.startswith("Aligned all 8 images") and len(result.quality) == 8
    stack = STACK.copy()
    stack[3] = 0.5
    with pytest.warns(nc.AlignmentWarning, match="7 of 8 images. Do not trust 3: ."):
        spoilt = nc.align(stack)
    assert spoilt.quality.index[spoilt.quality.reason != ""].tolist() == [3]


def test_progress_is_reported_and_a_cancelled_output_can_be_made_later(result, capsys):
    reports = []
    fresh = nc.align(STACK, progress=reports.append)
    assert len(reports) > 3 and all(0 <= report.fraction <= 1 for report in reports)
    assert capsys.readouterr().err == ""
    steps = fresh.compute("aligned", "templates")
    next(steps)
    steps.close()
    assert (fresh.templates == result.templates).all()
    nc.align(STACK, progress=True)
    assert "%|" in capsys.readouterr().err
