import io
import warnings

import numpy as np
import pytest
from PIL import Image

import napari_congeal as nc
from napari_congeal.cli.page import Page, ticks
from napari_congeal.cli.report import means_of, report_png
from napari_congeal.io.table import write_quality

STACK = nc.datasets.drifting_micrograph(count=8, size=96).data
FLAG = (238, 138, 158)


def aligned(stack, **options):
    with warnings.catch_warnings(action="ignore", category=nc.AlignmentWarning):
        return nc.align(stack, **options)


def spoiled():
    stack = STACK.copy()
    stack[3] = 100
    return aligned(stack)


def test_the_means_are_of_the_recorded_and_the_aligned_images():
    result = aligned(STACK, transform="translation", whole_pixels=True, canvas="full")
    before, after, count = means_of(result)
    assert count == 8
    np.testing.assert_allclose(before, STACK.mean(axis=0), rtol=1e-5)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(after, result.aligned.sum(axis=0) / result.valid.sum(axis=0), rtol=1e-4)


def test_large_images_are_averaged_at_the_size_of_the_page_and_more_of_them_if_noisy():
    clean = nc.datasets.drifting_micrograph(24, 400).data[:, :333]
    result = aligned(clean)
    _, after, count = means_of(result)
    small = np.asarray(Image.fromarray(result.mean).resize(after.shape[::-1]))
    assert after.shape == (321, 386) and count < 24
    assert np.corrcoef(after[20:-20, 20:-20].ravel(), small[20:-20, 20:-20].ravel())[0, 1] > 0.98
    assert means_of(aligned(np.random.default_rng(0).normal(clean, clean.std())))[2] == 24


@pytest.mark.parametrize(
    ("stack", "options", "flagged"),
    [
        (STACK, {}, False),
        (STACK[[0, 0], :5], {}, None),
        (np.stack([STACK] * 3, -1), {"channels": (1,)}, False),
        (np.stack([STACK] * 6, 1), {"axes": "TZYX"}, None),
        (np.zeros_like(STACK), {}, True),
        (np.where(np.arange(8)[:, None, None] == 2, np.nan, STACK), {}, True),
    ],
)
def test_any_result_makes_a_picture_that_marks_flagged_images(stack, options, flagged):
    pixels = np.asarray(Image.open(io.BytesIO(report_png(aligned(stack, **options), "Größe $λ$.tif"))))
    assert pixels.shape == (850, 1100, 3)
    assert flagged in (None, (pixels == FLAG).all(axis=-1).any())


def test_a_curve_passes_through_its_values_and_breaks_at_a_gap():
    page = Page(300, 200)
    page.plot((80, 10, 200, 112), "", {"red": np.array([0, 1, np.nan, 1, 0.5])}, np.zeros(5, bool), "blue")
    red = (np.asarray(page.image) == (255, 0, 0)).all(axis=-1)
    assert red[116, 91] and red[16, 135] and red[66, 269] and not red[:, 145:215].any()


def test_ticks_are_round_numbers():
    assert list(ticks(-0.031, 0.052, 5).values()) == ["−0.02", "0.00", "0.02", "0.04"]
    assert list(ticks(0, 2, 10, 1).values()) == ["0", "1", "2"]


def test_the_quality_table_is_written_as_pandas_would(tmp_path):
    for result in (spoiled(), aligned(np.zeros_like(STACK))):
        write_quality(tmp_path / "ours.csv", result)
        result.quality.to_csv(tmp_path / "theirs.csv")
        assert (tmp_path / "ours.csv").read_bytes() == (tmp_path / "theirs.csv").read_bytes()
