"""The .congeal file: what it keeps, and what happens when it is damaged."""

import errno
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from moving_scenes import error, moving_scene

import napari_congeal as nc

STACK, TRUTH = moving_scene(4, (32, 36), "rigid", reach=1.5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run.congeal"
    nc.align(STACK).save(path)
    return path


def rewritten(source, target, name, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return target


@pytest.mark.parametrize(
    ("stack", "options"),
    [
        (STACK, {"transform": "bspline", "canvas": "full", "fill": np.nan, "lam": 0.01}),
        (STACK.astype(float) + 1e12, {"mask": np.tri(32, 36, 20) > 0, "pin": np.int64(1)}),
        (np.stack([STACK, -STACK]), {"axes": "CTYX", "channels": [1], "spacing": np.ones(2)}),
    ],
)
def test_a_loaded_result_is_the_same(tmp_path, stack, options):
    sizes = nc.Calibration({"T": 2.0, "X": np.float32(0.25)}, {"T": "s", "X": 'µm "é"'})
    result = nc.align(stack, calibration=sizes, **options)
    result.save(tmp_path / "é.congeal")
    loaded = nc.load(tmp_path / "é.congeal", stack)
    for name in ("aligned", "valid", "templates", "residuals", "mean", "entropy", "distortion", "flagged"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(result, name))
    pd.testing.assert_frame_equal(loaded.quality, result.quality)
    pd.testing.assert_frame_equal(loaded.history, result.history)
    assert (repr(loaded.settings), loaded.calibration, loaded.lam) == (
        repr(result.settings),
        sizes,
        result.lam,
    )
    bare = nc.load(tmp_path / "é.congeal")
    np.testing.assert_array_equal(bare.transforms.apply(stack), result.aligned)
    np.testing.assert_allclose(bare.mean[..., 12:24, 8:24] - result.mean[..., 12:24, 8:24], 0, atol=0.05)
    bare.with_lam(result.settings.lam).save(tmp_path / "again.congeal")
    assert (tmp_path / "again.congeal").read_bytes() == (tmp_path / "é.congeal").read_bytes()


def test_without_its_stack_a_result_says_so(saved):
    with pytest.raises(ValueError, match=r"does not hold the images.*load\(path, stack\)"):
        _ = nc.load(saved).aligned
    with pytest.raises(ValueError, match=r"shape \(4, 32, 36\), not \(3, 32, 36\)"):
        nc.load(saved, STACK[:3])


def test_numpy_alone_reads_the_matrices(saved):
    with np.load(saved, allow_pickle=False) as file:
        assert (file["matrices"] == nc.load(saved).transforms.matrices).all()


def test_damage_is_reported_or_harmless(saved, tmp_path):
    sound, rng, path = saved.read_bytes(), np.random.default_rng(0), tmp_path / "bad.congeal"
    expected, refused = nc.load(saved).pack(), 0
    for trial in range(300):
        content = bytearray(sound)
        # The zip's directory is at the end, and has no checksum of its own.
        at = len(sound) - 1 - rng.integers(len(sound) if trial % 2 else 2000)
        if trial % 5:
            content[at] ^= rng.integers(1, 256)
        else:
            del content[at:]
        path.write_bytes(content)
        try:
            np.testing.assert_equal(nc.load(path).pack(), expected)
        except ValueError as refusal:
            assert str(refusal).startswith("bad.congeal is damaged")
            refused += 1
    assert refused > 150


def test_newer_versions_pickles_and_other_files_are_refused(saved, tmp_path):
    path, pickled = tmp_path / "bad.congeal", io.BytesIO()
    np.save(pickled, np.array([{}]))
    with pytest.raises(ValueError, match=r"format version 2.*Update"):
        nc.load(
            rewritten(saved, path, "header.json", lambda text: json.dumps(json.loads(text) | {"version": 2}))
        )
    with pytest.raises(ValueError, match="damaged"):
        nc.load(rewritten(saved, path, "matrices.npy", lambda _: pickled.getvalue()))
    with pytest.raises(ValueError, match="not a saved alignment"):
        nc.load(__file__)
    with pytest.raises(FileNotFoundError):
        nc.load(tmp_path / "missing.congeal")


def test_a_full_disk_or_a_wrong_name_loses_nothing(saved, tmp_path, monkeypatch):
    result, old, images = nc.load(saved), tmp_path / "old.congeal", tmp_path / "stack.tif"
    old.write_text("earlier")
    images.write_text("pixels")
    with pytest.raises(FileExistsError):
        result.save(images)

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(np, "save", full)
        result.save(old)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        old.name: "earlier",
        images.name: "pixels",
    }
    result.save(old)
    assert old.read_bytes() == saved.read_bytes()


def test_a_version_1_file_still_opens():
    """The file must never be made anew. It is of `moving_scene(4, (32, 36), "rigid", reach=1.5)`."""
    result = nc.load(Path(__file__).with_name("data") / "version-1.congeal", STACK)
    assert (result.settings.transform, result.settings.pin, result.axes) == ("bspline", 0, "TYX")
    assert result.calibration.units == {"Y": "µm", "X": "µm"} and not result.quality.flagged.any()
    assert error(result.transforms, TRUTH, (32, 36)) < 0.05
    assert np.abs(result.templates - STACK[0])[:, 6:-6, 6:-6].max() < 0.05
    again = nc.align(STACK[:1], reference=result)
    np.testing.assert_allclose(again.transforms.map_points([0, 16, 18]), [0, 16, 18], atol=0.05)
