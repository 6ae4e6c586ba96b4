"""The "Apply alignment" dock widget."""

from magicgui.widgets import ComboBox, LineEdit, PushButton
from napari.components import ViewerModel
from napari.layers import Image, Layer

from napari_congeal.plugin.apply import MOVABLE, apply_steps
from napari_congeal.plugin.layers import holds_alignment, origin_of
from napari_congeal.widgets.panel import Panel, form


class ApplyWidget(Panel):
    """Moves another channel, labels, points, shapes or tracks with an earlier alignment, either way."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.alignment = self.layer_box(
            holds_alignment, label="Alignment", tooltip="A run, or a .congeal file dropped on the viewer."
        )
        self.layer = self.layer_box(
            lambda layer: isinstance(layer, MOVABLE) and layer.ndim > 2,
            label="Layer",
            tooltip="The Image, Labels, Points, Shapes or Tracks layer to move. A copy is made.",
        )
        self.inverse = ComboBox(
            choices=[("into the aligned frame", False), ("back to each image's frame", True)],
            label="Move",
            tooltip="Go back for what was drawn or segmented on the aligned stack.",
        )
        self.order = ComboBox(
            choices=[("cubic", 3), ("linear", 1), ("nearest", 0)],
            label="Interpolation",
            tooltip="For images. Labels always keep their ids exactly.",
        )
        self.axes = LineEdit(label="Axes", tooltip="The layer's axes, such as TCYX, if not the stack's.")
        self.axes.native.setPlaceholderText("auto")
        self.run_button = PushButton(text="Apply", tooltip="Add the moved copy.")
        self.task.buttons.insert(0, self.run_button)
        self.lay_out(form(self.alignment, self.layer, self.inverse, self.order, self.axes), self.task)

        self.run_button.changed.connect(self.run)
        self.layer.changed.connect(self._offer_order)
        self.viewer.layers.selection.events.active.connect(self._follow_selection)
        self._follow_selection()
        self._offer_order()

    def run(self) -> None:
        """Start moving the layer, as the Apply button does."""
        if self.alignment.value is None:
            self.task.say("Align a stack first, or drop a .congeal file on the viewer.", problem=True)
            return
        options = {"inverse": self.inverse.value, "order": self.order.value, "axes": self.axes.value}
        steps = apply_steps(self.viewer, self.alignment.value, self.layer.value, **options)
        self.task.start(steps, lambda show: self.task.say(f"The moved copy is {show().name!r}."), "Moving")

    def _follow_selection(self) -> None:
        layer: Layer | None = self.viewer.layers.selection.active
        if layer in self.alignment.choices:
            self.alignment.value = layer
        elif layer is not None and layer in self.layer.choices and origin_of(layer) is None:
            self.layer.value = layer

    def _offer_order(self) -> None:
        self.order.enabled = isinstance(self.layer.value, Image)
