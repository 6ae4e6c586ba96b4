import re
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pandas as pd
import pytest
import tifffile

import napari_congeal as nc
from napari_congeal import datasets, io
from napari_congeal.cli import commands, main

SAMPLE = datasets.drifting_micrograph(count=8, size=96)
SIZES = nc.Calibration({"T": 2.0, "Y": 0.5, "X": 0.5}, {"T": "second", "Y": "micrometer", "X": "micrometer"})
OUTPUTS = ["aligned.ome.tif", "alignment.congeal", "quality.csv", "report.png"]


def run(command):
    return main(command.split())


def contents():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture(autouse=True)
def stack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    io.write_stack("in.tif", SAMPLE.data, "TYX", SIZES)


@pytest.fixture
def saved():
    result = nc.align(SAMPLE.data)
    result.save("run.congeal")
    return result


def test_align_writes_what_the_function_returns(saved, capsys):
    assert run("align in.tif -o out --strict") == 0
    assert saved.verdict in capsys.readouterr().out
    assert sorted(path.name for path in Path("out").iterdir()) == OUTPUTS
    written = io.read_stack("out/aligned.ome.tif")
    np.testing.assert_array_equal(written.data, saved.aligned)
    assert written.calibration == SIZES
    assert SAMPLE.error(nc.load("out/alignment.congeal").transforms.matrices) < 0.1
    np.testing.assert_allclose(pd.read_csv("out/quality.csv")["shift_x"], saved.quality["shift_x"])
    assert iio.imread("out/report.png").std() > 20


def test_every_setting_is_an_option(capsys):
    with pytest.raises(SystemExit):
        run("align --help")
    text = capsys.readouterr().out
    assert all(f"--{setting.name.replace('_', '-')}" in text for setting in fields(nc.Settings))

    iio.imwrite("mask.png", np.pad(np.full((80, 80), 255, "u1"), 8))
    options = "--transform translation --whole-pixels --pin 2 --channels 0 --fill 7 --mask mask.png"
    assert run(f"align in.tif -o out {options} --also mean valid matrices") == 0
    settings = nc.load("out/alignment.congeal").settings
    assert (settings.whole_pixels, settings.channels, settings.fill) == (True, (0,), 7)
    np.testing.assert_array_equal(tifffile.imread("out/aligned.ome.tif")[2], SAMPLE.data[2])
    assert tifffile.imread("out/mean.ome.tif").shape == (96, 96)
    assert Path("out/matrices.csv").exists()


def test_several_inputs_go_on_after_a_bad_one_and_zarr_gives_zarr(saved, capsys):
    Path("cut.tif").write_bytes(Path("in.tif").read_bytes()[:50_000])
    io.write_stack("$x^^$.ome.zarr", SAMPLE.data, "TYX", SIZES)
    assert run("align cut.tif $x^^$.ome.zarr -o out") == 1
    assert re.fullmatch(r"error: Cannot read cut.tif.*truncated.*\n", capsys.readouterr().err)
    assert [path.name for path in Path("out").iterdir()] == ["$x^^$"]
    written = io.read_stack("out/$x^^$/aligned.zarr")
    np.testing.assert_allclose(written.data[...], saved.aligned, atol=1)
    assert written.calibration == SIZES


def test_inputs_of_one_name_get_different_folders():
    folders = commands._folders([Path("a/x.tif"), Path("b/x.tif")], Path("out"))
    assert folders == [Path("out/a/x"), Path("out/b/x")]
    assert len(set(commands._folders([Path("x.tif"), Path("x.zarr")], Path("out")))) == 2


def test_a_folder_of_unequal_images():
    Path("pictures").mkdir()
    for i, image in enumerate(SAMPLE.data):
        iio.imwrite(f"pictures/t{i}.png", image[: 96 - i])
    assert run("align pictures -o pictures/out") == 0
    assert SAMPLE.error(nc.load("pictures/out/alignment.congeal").transforms.matrices) < 0.15
    assert tifffile.imread("pictures/out/aligned.ome.tif").shape == SAMPLE.data.shape


def test_flags_fail_only_when_strict():
    data = SAMPLE.data.copy()
    data[3] = 100
    io.write_stack("blank.tif", data, "TYX")
    assert run("align blank.tif -o out") == 0
    assert run("align blank.tif -o out --strict --overwrite") == 3
    assert pd.read_csv("out/quality.csv")["flagged"].tolist() == [i == 3 for i in range(8)]


def test_apply_keeps_label_ids(saved):
    labels = (SAMPLE.data > 200) * np.int64(2**40 + 1)
    io.write_stack("labels.tif", labels, "TYX")
    assert run("apply run.congeal labels.tif -o moved.tif --order 0") == 0
    np.testing.assert_array_equal(tifffile.imread("moved.tif"), saved.transforms.apply(labels, order=0))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("align missing.tif -o out", "no file"),
        ("align one.tif -o out", "single image"),
        ("align in.tif -o out --lam -1", "0 or more"),
        ("align in.tif -o new/out --mask one.tif", "mask has shape"),
        ("align in.tif -o old", "--overwrite"),
        ("align old/aligned.ome.tif -o old --overwrite", "change the input"),
        ("align pictures -o pictures", "change the input"),
        ("align in.tif -o one.tif", "one.tif"),
        ("apply run.congeal old/aligned.ome.tif -o out.tif", "5"),
        ("apply run.congeal in.tif -o in.tif --overwrite", "change the input"),
        ("apply run.congeal in.tif -o old --overwrite", "is a folder"),
        ("apply run.congeal in.tif -o out.avi", ".ome.tif or .zarr"),
        ("apply one.tif in.tif -o out.tif", "one.tif"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(saved, capsys, command, cause):
    tifffile.imwrite("one.tif", SAMPLE.data[0, :50])
    Path("old").mkdir()
    Path("pictures").mkdir()
    for i in range(2):
        iio.imwrite(f"pictures/{i}.png", SAMPLE.data[i])
    io.write_stack("old/aligned.ome.tif", SAMPLE.data[:5], "TYX")
    before = contents()
    assert run(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "--traceback" not in line
    assert contents() == before


@pytest.mark.parametrize("disk_full", [False, True])
def test_a_run_that_stops_while_writing_leaves_the_old_outputs(monkeypatch, capsys, disk_full):
    def stop(path, *_):
        path.write_bytes(b"half")
        if disk_full:
            raise OSError(28, "No space left on device")
        signal.raise_signal(signal.SIGTERM)

    Path("out").mkdir()
    for name in OUTPUTS:
        Path("out", name).write_text("old")
    before = contents()
    monkeypatch.setattr(io.tiff, "write_tiff", stop)
    assert run("align in.tif -o out --overwrite") == (1 if disk_full else 130)
    assert ("Free some space" if disk_full else "Interrupted") in capsys.readouterr().err
    assert contents() == before


def test_on_a_cluster(saved):
    distributed = pytest.importorskip("distributed")
    io.write_stack("in.zarr", SAMPLE.data, "TYX")
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options) as cluster:
        assert run(f"align in.tif in.zarr -o out --scheduler {cluster.scheduler_address}") == 0
        assert cluster.scheduler.n_tasks > 0
    for path in ("out/in.tif/aligned.ome.tif", "out/in.zarr/aligned.zarr"):
        np.testing.assert_allclose(io.read_stack(path).data[...], saved.aligned, atol=1)


def test_align_imports_no_qt_and_nothing_else_that_is_slow(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(nc.__file__).parents[1]))
    code = "import sys, napari_congeal.cli as c; c.main('align in.tif -o out'.split()); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert Path("out/report.png").exists()
    assert not {"napari", "qtpy", "PyQt6", "PySide6", "matplotlib", "pandas", "dask"} & set(modules)


def test_demo_without_a_display_writes_a_picture(monkeypatch, capsys):
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    Path("napari-congeal-demo.png").write_text("mine")
    assert run("demo") == 0
    text = capsys.readouterr().out
    before, after = map(float, re.findall(r"Error \w+: +([\d.]+) px", text))
    assert before > 5 and after < 0.05
    assert iio.imread(text.split("written to ")[1].strip()).std() > 20
    assert Path("napari-congeal-demo.png").read_text() == "mine"


def test_channel_names_reach_every_output():
    metadata = {"axes": "TCYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite("two.ome.tif", np.stack([SAMPLE.data] * 2, 1), metadata=metadata)
    assert run("align two.ome.tif -o out --also mean") == 0
    assert run("apply out/alignment.congeal two.ome.tif -o moved.zarr") == 0
    for path in ("out/aligned.ome.tif", "moved.zarr"):
        assert io.read_stack(path).channels == ("DAPI", "GFP")
    assert 'Name="GFP"' in tifffile.tiffcomment("out/mean.ome.tif")
