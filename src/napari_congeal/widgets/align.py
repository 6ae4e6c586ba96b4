"""The "Align stack" dock widget."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from magicgui.widgets import CheckBox, ComboBox, PushButton
from napari.components import ViewerModel
from napari.layers import Labels, Shapes
from qtpy.QtWidgets import QFileDialog

from napari_congeal.plugin.align import layer_steps, require_alignment, show_run
from napari_congeal.plugin.explore import preview_steps, reveal_lam
from napari_congeal.plugin.files import SAVED, has_suffix, open_steps, save_steps
from napari_congeal.plugin.layers import Origin, holds_alignment, origin_of
from napari_congeal.plugin.outputs import IMAGES, layer_name
from napari_congeal.plugin.samples import PRESET
from napari_congeal.widgets.panel import Panel, fold, form, row
from napari_congeal.widgets.settings import make_controls, read_controls
from napari_congeal.widgets.stack_picker import StackPicker
from napari_congeal.widgets.verdict import Verdict


class AlignWidget(Panel):
    """Aligns a stack in the background, adds its layers, and says how well it went.

    Attributes:
        stack: The layer box, `stack.box`, and the axis letters, `stack.axes`.
        settings: A control for each field of `Settings`, by name.
    """

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.stack = StackPicker(self.viewer)
        self.settings = make_controls()
        self.transform, self.lam = self.settings["transform"], self.settings["lam"]
        self.mask = self.layer_box(
            lambda layer: isinstance(layer, Labels | Shapes),
            nullable=True,
            label="Mask",
            tooltip="Align on the pixels inside these labels or shapes. One image's mask holds for all.",
        )
        self.reference = self.layer_box(
            holds_alignment,
            nullable=True,
            label="Reference",
            tooltip="Align into the frame of an earlier run, or of a .congeal file dropped on the viewer.",
        )
        self.vectors = CheckBox(text="Displacement arrows", tooltip="Draw how a B-spline bends each image.")
        self.keep = CheckBox(text="Keep earlier layers", tooltip="Keep the last run's layers, to compare.")
        self.open_button = PushButton(text="Open…", tooltip="Open a TIFF with its axes and pixel size.")
        self.run_button = PushButton(text="Run", tooltip="Align the stack. The layer itself is not changed.")
        self.saved = ComboBox(choices=list(SAVED), tooltip="What to save. Images go to calibrated OME-TIFF.")
        self.save_button = PushButton(text="Save…", tooltip="Write it to a file.")
        self.verdict = Verdict(self.viewer)
        self._run: Origin | None = None

        self.task.buttons.insert(0, self.run_button)
        self._saving = row(self.saved, self.save_button)
        self.open_button.max_width = 70
        self._top = row(self.stack.box, self.open_button, label="Stack")
        rare = [control for control in self.settings.values() if control not in (self.transform, self.lam)]
        self.more = fold("More settings", form(self.mask, self.reference, *rare, self.vectors, self.keep))
        self.lay_out(
            form(self._top, self.stack.axes, self.stack.meaning, self.transform, self.lam),
            self.task,
            self.more,
            self.verdict,
            self._saving,
        )

        self.run_button.changed.connect(self.run)
        self.open_button.changed.connect(self._ask_and_open)
        self.save_button.changed.connect(self._ask_and_save)
        self.lam.edited.connect(self._apply_lam)
        self.stack.changed.connect(self._preset)
        self.reference.changed.connect(self._follow_reference)
        self.viewer.layers.events.connect(self._follow_layers)
        self._preset()

    @property
    def result(self) -> Any:
        """The alignment of the chosen stack whose layers are in the viewer, or None."""
        return self._run.result if self._run else None

    def run(self) -> None:
        """Start aligning, as the Run button does. `task.running` tells when it is over."""
        with self.task.reporting():
            settings = read_controls(self.settings)
            inputs = {
                "mask": self.mask.value,
                "reference": self.reference.value,
                "vectors": self.vectors.value,
            }
            steps = layer_steps(self.stack.source, **inputs, **settings)
            self._start(steps, lambda made: show_run(self.viewer, made, keep=self.keep.value))

    def open(self, path: str | Path) -> None:
        """Start reading a file or a folder of images into the viewer."""
        self.task.start(open_steps(path), self.viewer.layers.extend, "Reading")

    def save(self, path: str | Path, what: str = "aligned", *, overwrite: bool = False) -> None:
        """Start writing one of the choices in the box beside Save."""
        steps = save_steps(self._run, path, what, overwrite=overwrite)
        self._start(steps, lambda written: self.task.say(f"Saved {written.name}."), "Saving")

    def _start(self, steps: Any, show: Callable[[Any], Any], stage: str = "Starting") -> None:
        def done(outcome: Any) -> None:
            wanted = self.lam.value
            show(outcome)
            self._follow_layers()
            if self.result and wanted != self.result.settings.lam:  # the slider moved on meanwhile
                self.lam.value = wanted

        self.task.start(steps, done, stage)

    def _apply_lam(self) -> None:
        if (layer := self._output()) is not None and not self.task.running:
            self._start(preview_steps(layer, self.lam.value), lambda made: reveal_lam(self.viewer, made))

    def _output(self) -> Any:
        """A layer of the chosen stack's latest run."""
        for layer in reversed(self.viewer.layers):
            origin = origin_of(layer)
            if origin and origin.source and origin.source.layers == self.stack.layers and origin.result:
                ours = origin.wanted in {layer_name(origin.source, role) for role in IMAGES}
                if ours and origin.name == layer.name:
                    return layer
        return None

    def _follow_layers(self, event: Any = None) -> None:
        """Runs also come from scripts and other widgets, and go when their layers are deleted."""
        if event is not None and event.type not in ("inserted", "removed", "data"):
            return
        before, layer = self.result, self._output()
        self._run = None if layer is None else origin_of(layer)
        self.verdict.setVisible(self._run is not None)
        self._saving.native.setVisible(self._run is not None)
        if self.result is not before:
            self.verdict.display(self._run)
            if self.result:
                self.lam.display(self.result.lam, auto=self.result.settings.lam is None)
            else:
                self.lam.reset()  # a λ that suited one stack says little about the next

    def _preset(self) -> None:
        self.task.say("")  # it was about the stack before
        if self.stack.layers and PRESET in (metadata := self.stack.layers[0].metadata):
            self.transform.value = metadata[PRESET]
        self._follow_layers()

    def _follow_reference(self, layer: Any) -> None:
        if layer is not None:
            self.transform.value = require_alignment(layer).settings.transform

    def _ask_and_open(self) -> None:
        if path := QFileDialog.getOpenFileName(
            self.native, "Open a stack", "", "TIFF (*.tif *.tiff);;All (*)"
        )[0]:
            self.open(path)

    def _ask_and_save(self) -> None:
        what = self.saved.value
        name = f"{self.stack.layers[0].name} {what}{SAVED[what]}"
        if path := QFileDialog.getSaveFileName(self.native, f"Save {what}", name, f"*{SAVED[what]}")[0]:
            # The dialog has asked about replacing this very name, but not about one that gains a suffix.
            self.save(path, what, overwrite=has_suffix(path, what))
