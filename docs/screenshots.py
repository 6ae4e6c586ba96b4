"""Regenerate the pictures in docs/images from real napari, on a 1366 × 768 window.

    python docs/screenshots.py [--theme light] [--into FOLDER] [SCENE ...]

With no display, put `xvfb-run -a -s "-screen 0 1600x900x24"` in front.
"""

import argparse
import warnings
from io import BytesIO
from pathlib import Path

import napari
from PIL import Image
from qtpy.QtTest import QTest

import napari_congeal as nc
from napari_congeal.cli.report import report_png
from napari_congeal.plugin import align_layer

HERE = Path(__file__).parent


def align(viewer, dock, wait, save):
    viewer.open_sample("napari-congeal", "drifting_micrograph")
    widget = dock("Align stack")
    widget.run()
    wait(widget)
    save("align-widget")


def apply(viewer, dock, wait, save):
    (layer,) = viewer.open_sample("napari-congeal", "drifting_micrograph")
    align_layer(viewer, layer)
    viewer.dims.set_current_step(0, 0)
    corners = [[0, 70, 60], [0, 70, 170], [0, 160, 170], [0, 160, 60]]
    viewer.add_shapes([corners], name="outline", face_color="transparent", edge_color="magenta", edge_width=2)
    widget = dock("Apply alignment")
    widget.run()
    wait(widget)
    viewer.layers["outline aligned"].edge_color = "cyan"
    save("apply-widget")


def explore(viewer, dock, wait, save):
    (layer,) = viewer.open_sample("napari-congeal", "digits")
    align_layer(viewer, layer, "affine")
    widget = dock("Explore λ")
    widget.lam.value = 0.03
    while widget.busy:
        QTest.qWait(50)
    save("explore-widget")


def model(viewer, dock, wait, save):
    viewer.open_sample("napari-congeal", "digits")
    widget = dock("Shape-intensity model")
    widget.fit()
    wait(widget)
    widget.grid.value = True
    widget.compare(int(widget.browser.model.scores[:, 0].argsort()[-20]))
    save("model-widget")
    viewer.theme = "light"
    widget.reset_button.native.click()
    widget.montage()
    widget.plots.setCurrentIndex(1)
    save("model-montage")


def report(viewer, dock, wait, save):
    stack = nc.datasets.drifting_micrograph().data
    stack[17] = stack.min()
    with warnings.catch_warnings(action="ignore", category=nc.AlignmentWarning):
        save("report", Image.open(BytesIO(report_png(nc.align(stack), "timelapse.ome.tif"))))


def take(scene, theme, folder):
    viewer = napari.Viewer()
    viewer.theme = theme
    viewer.window.resize(1366, 768)

    def dock(name):
        return viewer.window.add_plugin_dock_widget("napari-congeal", name)[1]

    def wait(widget):
        while widget.task.running:
            QTest.qWait(50)

    def save(name, picture=None):
        QTest.qWait(300)
        viewer.reset_view()
        QTest.qWait(300)
        picture = picture or Image.fromarray(viewer.window.screenshot(flash=False))
        picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(
            folder / f"{name}.png", optimize=True
        )
        print(folder / f"{name}.png")

    try:
        scene(viewer, dock, wait, save)
    finally:
        viewer.close()


def main():
    scenes = {scene.__name__: scene for scene in (align, apply, explore, model, report)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=f"of {', '.join(scenes)}; all by default")
    parser.add_argument("--theme", default="dark", choices=["dark", "light"])
    parser.add_argument("--into", type=Path, default=HERE / "images")
    options = parser.parse_args()
    options.into.mkdir(parents=True, exist_ok=True)
    for name in options.scenes or scenes:
        take(scenes[name], options.theme, options.into)


if __name__ == "__main__":
    main()
