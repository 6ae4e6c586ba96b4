"""The "Explore λ" dock widget."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from magicgui.widgets import ComboBox, PushButton, SpinBox
from matplotlib.figure import Figure
from napari.components import ViewerModel
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QFileDialog

from napari_congeal import figures
from napari_congeal.core.atomic import atomic
from napari_congeal.core.tradeoff import Curve, Scan, Sheet, Tradeoff
from napari_congeal.plugin.align import lam_steps
from napari_congeal.plugin.explore import is_large, preview_steps, reveal_lam
from napari_congeal.plugin.layers import alignment_of, holds_alignment
from napari_congeal.plugin.outputs import Output
from napari_congeal.widgets.canvas import Canvas
from napari_congeal.widgets.panel import Panel, form
from napari_congeal.widgets.settings import LamControl
from napari_congeal.widgets.task import note

# For each figure: the method of Tradeoff that measures it, what draws it, and a hint.
VIEWS: dict[str, tuple[str, Callable[..., Any], str]] = {
    "D(R) curve": ("curve", figures.draw_curve, "Click the curve to set λ. To the left is simpler."),
    "Optimiser's path": ("path", figures.draw_path, "The cost falls towards the lower left."),
    "Scan line": ("scan", figures.draw_scan, "Click the picture for a row, or drag for any line."),
    "Images by λ, aligned": ("sheet", partial(figures.draw_sheet, frames=["aligned"]), "Click to set λ."),
    "Images by λ, own frame": ("sheet", partial(figures.draw_sheet, frames=["own"]), "Click to set λ."),
    "Entropy": ("entropy", figures.draw_entropy, "Drag the surface to turn it."),
}


class ExploreWidget(Panel):
    """Shows what λ does to an alignment, and sets it.

    Attributes:
        data: The numbers of the figure on show.
    """

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.layer = self.layer_box(
            lambda layer: holds_alignment(layer) and (run := alignment_of(layer)) and run.stack,
            label="Run",
            tooltip="The aligned layer of the run to explore.",
        )
        self.lam = LamControl("λ", "Larger values give simpler templates, further from the data.")
        self.view = ComboBox(choices=list(VIEWS), label="Figure", tooltip="What to show.")
        self.channel = SpinBox(max=0, label="Channel", tooltip="The channel in the pictures, counted from 0.")
        self.save_button = PushButton(text="Save figure…", tooltip="Write the figure as PNG, PDF or SVG.")
        self.canvas, self.hint = Canvas(self.viewer), note()
        self.data: Any = None
        self._tradeoff: Tradeoff | None = None
        self._line: tuple[Any, Any] = (None, None)
        self._pressed: tuple[float, float] | None = None
        self._stage = "figure"  # what the job is for: that, or the "first" or the "rest" of a new λ
        # Drawing takes longer than new templates do, so the figure waits until the slider rests.
        self._rest = QTimer(self.native)
        self._rest.setSingleShot(True)
        self._rest.setInterval(150)

        self.task.buttons.insert(0, self.save_button)
        self._form: Any = form(self.layer, self.lam, self.view, self.channel)
        self.lay_out(self._form, self.canvas, self.hint, self.task)
        self._rest.timeout.connect(self._refresh)
        self.lam.edited.connect(self._set_lam)
        self.save_button.changed.connect(self._ask_and_save)
        for changed in (self.layer.changed, self.view.changed, self.channel.changed):
            changed.connect(self._refresh)
        self.viewer.layers.events.connect(self._follow_layers)
        self.canvas.mpl_connect("button_press_event", self._press)
        self.canvas.mpl_connect("button_release_event", self._release)
        self._refresh()

    @property
    def result(self) -> Any:
        """The chosen alignment, at its present λ, or None."""
        return None if self.layer.value is None else alignment_of(self.layer.value)

    @property
    def busy(self) -> bool:
        """Whether the layers or the figure have yet to catch up."""
        return self.task.running or self._rest.isActive()

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the figure on show, on white, in the format of the path's extension."""
        with self.task.reporting(), atomic(path, overwrite) as draft:
            if self.canvas.drawing is None:
                raise ValueError("There is no figure yet. Align a stack first.")
            self.canvas.drawing(figure := Figure((4.8, 5), layout="constrained"))
            figure.savefig(draft, dpi=200, format=draft.suffix[1:] or "png")
            self.task.say(f"Saved {draft.name}.")

    def _set_lam(self) -> None:
        # A job that has shown nothing yet is left to end, or a moving slider would never show anything.
        if self.result is not None and not (self.task.running and self._stage == "first"):
            self._rest.stop()
            self._start_lam(preview_steps, "first")

    def _start_lam(self, steps: Callable[..., Any], stage: str) -> None:
        layer, lam = self.layer.value, self.lam.value

        def show(outputs: list[Output]) -> None:
            reveal_lam(self.viewer, outputs)
            if self.lam.value != lam:
                self._set_lam()
            elif stage == "first" and is_large(outputs[0].result):
                self._start_lam(lam_steps, "rest")

        self._stage = stage
        self.task.start(steps(layer, lam), show, "Making templates")
        self._rest.start()

    def _follow_layers(self, event: Any) -> None:
        """Runs and λ also change through scripts and the Align widget."""
        if event.type == "data" and alignment_of(event.sources[0]) is not None:
            self._rest.start()

    def _refresh(self) -> None:
        result, (method, draw, hint) = self.result, VIEWS[self.view.value]
        if result is not None and self.task.running and self._stage != "figure":
            self._rest.start()
            return
        self.lam.enabled = self.save_button.enabled = result is not None
        self.channel.max = result.layout.size("C") * result.layout.size("S") - 1 if result else 0
        self._form.layout().setRowVisible(self.channel.native, self.channel.max > 0)
        if result is None:
            self.task.cancel()
            self._tradeoff = self.data = None
            self.canvas.display(None)
            self.hint.value = 'Run "Align stack" first.'
            return
        if self._tradeoff is None or self._tradeoff.result.solution is not result.solution:
            self._tradeoff, self._line = Tradeoff(result), (None, None)
        self._tradeoff.result = result
        self.lam.display(result.lam, auto=result.settings.lam is None)

        def show(data: Any) -> None:
            self.data, self.hint.value = data, hint
            self.canvas.display(lambda figure: draw(figure, data))

        options = {} if method in ("curve", "path") else {"channel": self.channel.value}
        steps = getattr(self._tradeoff, method)(*self._line if method == "scan" else (), **options)
        self._stage = "figure"
        self.task.start(steps, show, "Measuring")

    def _press(self, event: Any) -> None:
        self._pressed = None
        if event.inaxes is None or event.inaxes is not self.canvas.figure.axes[0] or event.button != 1:
            return
        if isinstance(self.data, Curve):
            self.lam.value = self.data.lam_near(event.xdata, event.ydata)
        elif isinstance(self.data, Sheet):
            self.lam.value = float(self.data.lams.take(round(event.xdata), mode="clip"))
        elif isinstance(self.data, Scan):
            self._pressed = (event.x, event.y)

    def _release(self, event: Any) -> None:
        if self._pressed and isinstance(self.data, Scan):
            ends = np.array([self._pressed, (event.x, event.y)])
            start, end = self.canvas.figure.axes[0].transData.inverted().transform(ends)[:, ::-1]
            self._line = (start, end) if np.ptp(ends, axis=0).max() > 4 else ((start[0], 0), None)
            self._refresh()

    def _ask_and_save(self) -> None:
        kinds = "PNG (*.png);;PDF (*.pdf);;SVG (*.svg)"
        if path := QFileDialog.getSaveFileName(self.native, "Save the figure", "figure.png", kinds)[0]:
            self.save(path, overwrite=True)  # the dialog has asked
