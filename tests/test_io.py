import contextlib
import errno
import pickle
import shutil
import threading
import time

import dask.array as da
import imagecodecs
import imageio.v3 as iio
import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr

from napari_congeal import io
from napari_congeal.core.atomic import atomic
from napari_congeal.core.stack import Calibration

SIZES = Calibration({"T": 2.5, "Y": 0.25, "X": 0.5}, {"T": "second", "Y": "micrometer", "X": "micrometer"})


def pixels(*shape, dtype="u2", seed=0):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(dtype)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("name", ["out.ome.tif", "out.zarr"])
def test_any_axes_and_dtype_come_back(tmp_path, name, seed):
    rng = np.random.default_rng(seed)
    axes = "".join(rng.permutation(list(rng.choice(["TYX", "TCYX", "TZYX", "TZCYX"]))))
    dtype = rng.choice(["u1", "i1", "u2", ">i2", "u4", "i8", "f2", "f4", ">f4", "f8"])
    data = pixels(*rng.integers(2, 8, len(axes)), dtype=dtype)
    io.write_stack(tmp_path / name, da.from_array(data, chunks=3) if seed % 2 else data, axes, SIZES)
    back = io.read_stack(tmp_path / name, lazy=bool(seed % 3))
    np.testing.assert_array_equal(back.data[...], data.transpose([axes.index(a) for a in back.axes]))
    assert back.data.dtype == data.dtype.newbyteorder("=")
    assert back.calibration == SIZES


@pytest.mark.parametrize("axes", ["CTYX", "TZCYX", "TYXC"])
def test_tiff_keeps_the_axis_order_across_batches(tmp_path, monkeypatch, axes):
    monkeypatch.setattr(io.tiff, "BATCH_BYTES", 1500)
    data = pixels(*({"T": 7, "C": 3, "Z": 2, "Y": 9, "X": 8}[a] for a in axes))
    assert len(list(io.write_steps(tmp_path / "a.tif", data, axes))) > 1
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), data)
    assert io.read_stack(tmp_path / "a.tif").axes == axes


LAYOUTS = {
    "plain": {},
    "no metadata": {"metadata": None},
    "big-endian": {"byteorder": ">"},
    "lzw": {"compression": "lzw", "predictor": True, "metadata": None},
    "tiled zstd": {"compression": "zstd", "tile": (16, 16)},
    "bigtiff": {"bigtiff": True},
    "ome": {"ome": True, "metadata": {"axes": "TYX"}, "compression": "zlib"},
    "imagej": {"imagej": True, "metadata": {"axes": "ZYX"}},
    "imagej, one directory": {"imagej": True, "truncate": True, "metadata": {"axes": "TYX"}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiff_layouts_are_read_whole_or_refused(tmp_path, layout):
    data, path = pixels(6, 20, 24), tmp_path / "Pré stack.TIF"
    tifffile.imwrite(path, data, **LAYOUTS[layout])
    stack = io.read_stack(path, lazy=True)
    assert stack.axes == "TYX"
    for key in [..., 3, np.s_[1:5:2, 4], np.s_[..., 2:5]]:
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(stack.data))[key], data[key])

    whole = path.read_bytes()
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        try:
            np.testing.assert_array_equal(io.read_stack(path, lazy=True).data, data)  # only padding was cut
        except ValueError as error:
            assert "Pré stack.TIF" in str(error) and "truncated" in str(error)


def test_imagej_calibration_reaches_the_output(tmp_path):
    metadata = {
        "axes": "TZYX",
        "unit": "micron",
        "spacing": 800,
        "zunit": "nm",
        "finterval": 3,
        "tunit": "min",
    }
    tifffile.imwrite(
        tmp_path / "a.tif", pixels(3, 2, 8, 9), imagej=True, resolution=(4, 5), metadata=metadata
    )
    stack = io.read_stack(tmp_path / "a.tif")
    assert stack.calibration.spacing == pytest.approx({"T": 3, "Z": 0.8, "Y": 0.2, "X": 0.25})
    assert stack.calibration.units == {"T": "minute", **dict.fromkeys("ZYX", "micrometer")}
    io.write_stack(tmp_path / "b.ome.tif", stack.data, stack.axes, stack.calibration)
    with tifffile.TiffFile(tmp_path / "b.ome.tif") as file:
        assert 'PhysicalSizeX="0.25"' in file.ome_metadata and 'TimeIncrementUnit="min"' in file.ome_metadata


def test_sections_are_aligned_along_z_and_stay_sections(tmp_path):
    metadata = {"axes": "ZCYX", "unit": "nm", "spacing": 50}
    tifffile.imwrite(tmp_path / "a.tif", pixels(5, 2, 8, 9), imagej=True, metadata=metadata)
    stack = io.read_stack(tmp_path / "a.tif")
    assert (stack.axes, stack.sections, stack.calibration.spacing["T"]) == ("TCYX", True, 50)
    for name in ("b.ome.tif", "b.zarr"):
        io.write_stack(tmp_path / name, stack.data, stack.axes, stack.calibration)
        back = io.read_stack(tmp_path / name)
        assert back.sections and back.calibration == stack.calibration


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((8, 9), {}, "single image"),
        ((8, 9, 3), {"photometric": "rgb"}, "3 channels or colours"),
        ((5, 8, 9), {"imagej": True, "metadata": {"axes": "CYX"}}, "give axes TYX"),
        ((5, 2, 8, 9), {}, "Give axes"),
    ],
)
def test_what_is_no_stack_is_refused_with_the_cause(tmp_path, shape, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", pixels(*shape), **options)
    with pytest.raises(ValueError, match=cause):
        io.read_stack(tmp_path / "a.tif")


def test_given_axes_overrule_the_file(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", pixels(5, 8, 9), imagej=True, metadata={"axes": "CYX"})
    assert io.read_stack(tmp_path / "a.tif", "tyx").axes == "TYX"
    with pytest.raises(ValueError, match="names 4 axes"):
        io.read_stack(tmp_path / "a.tif", "TCYX")


@pytest.mark.parametrize("widths", [(9, 9, 9), (9, 7, 9)])
@pytest.mark.parametrize("metadata", [{}, None])
def test_appended_pages_are_a_stack_in_their_order(tmp_path, widths, metadata):
    images = [pixels(8, width, seed=i) for i, width in enumerate(widths)]
    for image in images:
        tifffile.imwrite(tmp_path / "a.tif", image, append=True, metadata=metadata)
    for read, image in zip(io.read_stack(tmp_path / "a.tif").data, images, strict=True):
        np.testing.assert_array_equal(read, image)


def test_a_second_series_is_mentioned_and_can_be_chosen(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        for count in (5, 6):
            file.write(pixels(count, 8, 9), metadata={"axes": "TYX", "PhysicalSizeX": count})
    with pytest.warns(UserWarning, match="2 series"):
        assert len(io.read_stack(tmp_path / "a.ome.tif").data) == 5
    assert io.read_stack(tmp_path / "a.ome.tif", series=1).calibration.spacing == {"X": 6}


def test_folder_in_natural_order_without_stray_files(tmp_path):
    for number, name in [(1, "été 1.png"), (2, "Été 2.JPG"), (10, "été 10.PNG"), (11, "été 11.tif")]:
        iio.imwrite(tmp_path / name, np.full((8, 9), number, "u1"), extension="." + name[-3:].lower())
    for stray in ("notes.txt", "Thumbs.db", "._été 1.png"):
        (tmp_path / stray).write_text("not an image")
    stack = io.read_stack(tmp_path)
    assert (stack.axes, stack.data[:, 0, 0].tolist()) == ("TYX", [1, 2, 10, 11])

    iio.imwrite(tmp_path / "été 12.png", pixels(5, 6, dtype="u1"))
    assert io.read_stack(tmp_path).data[-1].shape == (5, 6)
    iio.imwrite(tmp_path / "été 12.png", pixels(8, 9, 3, dtype="u1"))
    with pytest.raises(ValueError, match=r"été 12\.png.*one kind"):
        io.read_stack(tmp_path)
    (tmp_path / "été 12.png").write_bytes((tmp_path / "été 1.png").read_bytes()[:45])
    with pytest.raises(ValueError, match=r"été 12\.png.*damaged"):
        io.read_stack(tmp_path)


@pytest.mark.parametrize("colour", [255, (0, 9, 0), (0, 9, 0, 255)])
def test_a_painted_mask_is_one_plane(tmp_path, colour):
    mask = pixels(8, 9) > 60
    picture = np.multiply.outer(mask, colour).astype("u1")
    if np.size(colour) == 4:
        picture[..., 3] = 255
    iio.imwrite(tmp_path / "mask.png", picture)
    np.testing.assert_array_equal(io.read_mask(tmp_path / "mask.png"), mask)


def test_a_folder_of_volumes_is_a_stack_but_one_of_movies_is_not(tmp_path):
    data = pixels(2, 5, 8, 9)
    for i, volume in enumerate(data):
        tifffile.imwrite(tmp_path / f"{i}.tif", volume, imagej=True, metadata={"axes": "ZYX"})
    stack = io.read_stack(tmp_path, lazy=True)
    assert stack.axes == "TZYX"
    np.testing.assert_array_equal(stack.data, data)
    io.write_stack(tmp_path / "0.tif", data[0], "TYX", overwrite=True)
    with pytest.raises(ValueError, match="Give that file"):
        io.read_stack(tmp_path)


def test_sixteen_bit_colour_png_keeps_its_depth(tmp_path):
    data = pixels(2, 8, 9, 3) * 500
    for i, image in enumerate(data):
        (tmp_path / f"{i}.png").write_bytes(imagecodecs.png_encode(image))
    stack = io.read_stack(tmp_path)
    assert stack.axes == "TYXC"
    np.testing.assert_array_equal(stack.data, data)


def test_plain_zarr_and_version_4_with_one_time_point(tmp_path):
    zarr.create_array(tmp_path / "plain", data=pixels(5, 8, 9, 3))
    assert io.read_stack(tmp_path / "plain").axes == "TYXC"

    group = zarr.create_group(tmp_path / "old.zarr", zarr_format=2)
    group.create_array("s0", data=pixels(1, 1, 6, 8, 9))
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    level = {"path": "s0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 50, 4, 4]}]}
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [level]}]
    stack = io.read_stack(tmp_path / "old.zarr")
    assert (stack.axes, stack.calibration.spacing) == ("ZCTYX", {"T": 50, "Y": 4, "X": 4})
    io.write_stack(tmp_path / "new.zarr", stack.data, stack.axes, stack.calibration)
    assert zarr.open(tmp_path / "new.zarr")["0"].shape == (1, 1, 6, 8, 9)


def test_a_damaged_chunk_names_its_store(tmp_path):
    io.write_stack(tmp_path / "a.zarr", pixels(5, 8, 9), "TYX")
    (tmp_path / "a.zarr/0/c/0/0/0").write_bytes(b"not a chunk at all, but text")
    with pytest.raises(ValueError, match=r"a\.zarr.*damaged"):
        pickle.loads(pickle.dumps(io.read_stack(tmp_path / "a.zarr").data))[0]


def test_naparis_reader_opens_the_zarr(tmp_path):
    data = pixels(5, 8, 9)
    io.write_stack(tmp_path / "a.zarr", data, "TYX", SIZES)
    yaozarrs.validate_zarr_store(str(tmp_path / "a.zarr"))
    reader = pytest.importorskip("napari_ome_zarr").napari_get_reader(str(tmp_path / "a.zarr"))
    ((levels, options, _),) = reader(str(tmp_path / "a.zarr"))
    np.testing.assert_array_equal(levels[0], data)
    assert tuple(options["scale"]) == (2.5, 0.25, 0.5)


@pytest.mark.parametrize("name", ["a.ome.tif", "a.zarr"])
def test_nothing_is_overwritten_unasked_or_left_half_written(tmp_path, name):
    old, new = pixels(5, 8, 9), pixels(5, 8, 9, seed=1)
    io.write_stack(tmp_path / name, old, "TYX")
    with pytest.raises(FileExistsError):
        io.write_stack(tmp_path / name, new, "TYX")
    with contextlib.closing(io.write_steps(tmp_path / name, new, "TYX", overwrite=True)) as steps:
        next(steps)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    np.testing.assert_array_equal(io.read_stack(tmp_path / name).data, old)
    io.write_stack(tmp_path / name, new, "TYX", overwrite=True)
    np.testing.assert_array_equal(io.read_stack(tmp_path / name).data, new)


def test_a_failed_write_leaves_no_task_to_write_later(tmp_path):
    started, finished = threading.Event(), threading.Event()

    def image(block, block_id):
        if block_id[0] == 0:
            started.wait(1)
            raise KeyboardInterrupt
        started.set()
        time.sleep(0.1)
        finished.set()
        return block

    data = da.zeros((2, 512, 512), chunks=(1, 512, 512)).map_blocks(image, meta=np.empty((0, 0, 0)))
    with pytest.raises(KeyboardInterrupt):
        io.write_stack(tmp_path / "a.zarr", data, "TYX")
    assert finished.is_set() == started.is_set()
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    with pytest.raises(OSError, match=r"a\.tif"), atomic(tmp_path / "a.tif"):
        raise OSError(errno.ENOSPC, "No space left on device")
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="Free some space") as caught:
        io.write_stack(tmp_path / "a.tif", pixels(5, 8, 9), "TYX")
    assert caught.value.errno == errno.ENOSPC
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.ome.tif", "a.zarr"])
@pytest.mark.parametrize(
    ("axes", "shape", "dtype", "names"),
    [
        ("TCYX", (4, 3, 8, 9), "u2", ('<a & "b">', "", "α-tubulin 微管")),
        ("CTYX", (2, 4, 8, 9), "i8", ("DAPI", "GFP")),
        ("TYX", (4, 8, 9), "f4", ("GFP",)),
        ("TCYX", (4, 2, 8, 9), "u1", ()),
    ],
)
def test_channel_names_come_back_as_written(tmp_path, name, axes, shape, dtype, names):
    io.write_stack(tmp_path / name, da.from_array(pixels(*shape, dtype=dtype)), axes, channels=names)
    assert io.read_stack(tmp_path / name).channels == names


def test_channel_names_that_do_not_fit_are_refused_or_left_out(tmp_path):
    with pytest.raises(ValueError, match="2 names"):
        io.write_stack(tmp_path / "a.tif", pixels(4, 2, 8, 9), "TCYX", channels=["one"])
    io.write_stack(tmp_path / "a.tif", pixels(4, 2, 8, 9), "TCYX", channels=["a\0b", "c"])
    assert io.read_stack(tmp_path / "a.tif").channels == ("a b", "c")
    assert io.read_stack(tmp_path / "a.tif", "TZYX").channels == ()
    tifffile.imwrite(tmp_path / "b.tif", pixels(5, 8, 9), metadata={"Channel": 3})
    assert io.read_stack(tmp_path / "b.tif").channels == ()


def test_naparis_reader_shows_the_channel_names(tmp_path):
    data, path = pixels(5, 2, 8, 9) * np.array([1, 0], "u2")[:, None, None], str(tmp_path / "a.zarr")
    io.write_stack(path, data, "TCYX", channels=["DAPI", "GFP"])
    yaozarrs.validate_zarr_store(path)
    ((_, options, _),) = pytest.importorskip("napari_ome_zarr").napari_get_reader(path)(path)
    assert [name.split()[-1] for name in options["name"]] == ["DAPI", "GFP"]
    assert options["contrast_limits"] == [[data[0, 0].min(), data[0, 0].max()], [0, 1]]


def test_the_name_of_a_channel_with_two_samples_is_left_out(tmp_path):
    data = np.arange(3 * 16 * 16 * 2, dtype="u2").reshape(3, 16, 16, 2)
    io.write_stack(tmp_path / "two.ome.tif", data, "TYXS", channels=["green"])
    back = io.read_stack(tmp_path / "two.ome.tif")
    assert not back.channels and np.array_equal(np.moveaxis(back.data, back.axes.index("C"), -1), data)
