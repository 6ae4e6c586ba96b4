"""The "Align points" dock widget."""

from functools import partial

from magicgui.widgets import ComboBox, PushButton
from napari.components import ViewerModel
from napari.layers import Points

from napari_congeal.core.points import PointAlignment, point_steps
from napari_congeal.core.settings import Settings
from napari_congeal.plugin.layers import origin_of
from napari_congeal.plugin.points import rows_of, show_points
from napari_congeal.widgets.panel import Panel, form
from napari_congeal.widgets.task import note


class PointsWidget(Panel):
    """Aligns the point sets along a Points layer's first axis, in the background."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.layer = self.layer_box(
            lambda layer: isinstance(layer, Points) and layer.ndim > 2 and not origin_of(layer),
            label="Points",
            tooltip="Its first axis counts the sets. The points need not be matched from set to set.",
        )
        self.transform = ComboBox(
            choices=("translation", "rigid"), label="Warp", tooltip="The motion to undo."
        )
        self.run_button = PushButton(text="Run", tooltip="Add the aligned points as a new layer.")
        self.task.buttons.insert(0, self.run_button)
        hint = note("Aligns the points of each time point, such as detected beads, with those of the others.")
        self.lay_out(hint, form(self.layer, self.transform), self.task)
        self.run_button.changed.connect(self.run)

    def run(self) -> None:
        """Start aligning, as the Run button does."""
        with self.task.reporting():
            steps = point_steps(rows_of(self.layer.value), Settings(self.transform.value))
            self.task.start(steps, partial(self._show, self.layer.value), "Aligning")

    def _show(self, layer: Points, result: PointAlignment) -> None:
        show_points(self.viewer, layer, result)
        self.task.say(
            f"Aligned {len(result.matrices)} sets. Their points agree to about {result.sigma:.2g} px."
        )
