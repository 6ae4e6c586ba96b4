"""Checks an installed copy: its files, its place in napari's plugin list, and the demo in a real window.

Run it outside the checkout, with a display. It saves what the demo shows as demo-window.png.
"""

from importlib.resources import files

import napari
from npe2 import PluginManager
from qtpy.QtWidgets import QApplication

from napari_congeal.cli import main

package = files("napari_congeal")
assert "site-packages" in str(package), package
for name in ("py.typed", "__init__.pyi", "datasets/digits.npz", "datasets/CREDITS.txt"):
    assert (package / name).is_file(), name

napari.run = QApplication.processEvents  # go on from where the user would take over
assert main(["demo", "--traceback"]) == 0
viewer = napari.current_viewer()
assert viewer is not None, "the demo opened no window"
assert viewer.layers.selection.active.name.endswith(" aligned")
assert any("Align stack" in name for name in viewer.window.dock_widgets)
assert viewer.screenshot(flash=False)[..., :3].std() > 10, "the canvas is blank"
viewer.screenshot("demo-window.png", canvas_only=False, flash=False)

contributions = PluginManager.instance().get_manifest("napari-congeal").contributions
for widget in contributions.widgets:
    viewer.window.add_plugin_dock_widget("napari-congeal", widget.display_name)
for sample in contributions.sample_data:
    assert viewer.open_sample("napari-congeal", sample.key)
viewer.close()
print(f"{len(contributions.widgets)} widgets and {len(contributions.sample_data)} samples open.")
