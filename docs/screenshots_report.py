"""The command line's report.png, on the sample with one image blanked."""

from io import BytesIO
from pathlib import Path

from PIL import Image

import napari_congeal as nc
from napari_congeal.cli.report import write_report


def shoot(*_):
    stack = nc.datasets.drifting_micrograph().data
    stack[17] = stack.min()
    report = BytesIO()
    write_report(report, nc.align(stack), "timelapse.ome.tif")
    picture = Image.open(report).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=2)
    picture.save(Path(__file__).parent / "images" / "report.png", optimize=True)
