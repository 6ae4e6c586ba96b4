"""Regenerate the pictures in docs/images from real napari, on a 1366 × 768 window.

    python docs/screenshots.py [--theme light] [--into FOLDER] [SCENE ...]

With no display, put `xvfb-run -a -s "-screen 0 1600x900x24"` in front. Each `screenshots_NAME.py` beside this
file adds the scene NAME through its function `shoot`.
"""

import argparse
import runpy
from pathlib import Path

import napari
from PIL import Image
from qtpy.QtTest import QTest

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


def take(scene, theme, folder):
    viewer = napari.Viewer()
    viewer.theme = theme
    viewer.window.resize(1366, 768)

    def dock(name):
        return viewer.window.add_plugin_dock_widget("napari-congeal", name)[1]

    def wait(widget):
        while widget.task.running:
            QTest.qWait(50)

    def save(name):
        QTest.qWait(300)
        viewer.reset_view()
        QTest.qWait(300)
        picture = Image.fromarray(viewer.window.screenshot(flash=False)).convert("RGB")
        picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(
            folder / f"{name}.png", optimize=True
        )
        print(folder / f"{name}.png")

    try:
        scene(viewer, dock, wait, save)
    finally:
        viewer.close()


def main():
    scenes = {"align": align, "apply": apply}
    for path in sorted(HERE.glob("screenshots_*.py")):
        scenes[path.stem.removeprefix("screenshots_")] = runpy.run_path(str(path))["shoot"]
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
