"""The "Shape-intensity model" dock widget."""

from collections.abc import Callable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

from magicgui.widgets import CheckBox, ComboBox, FloatSpinBox, PushButton
from napari.components import ViewerModel
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QFileDialog

from napari_congeal.model.fit import VARIANCE
from napari_congeal.plugin.browser import ModelBrowser
from napari_congeal.plugin.layers import alignment_of, holds_alignment, origin_of
from napari_congeal.plugin.model import load_steps, model_steps
from napari_congeal.plugin.source import pixels
from napari_congeal.widgets.model_plots import ModelPlots
from napari_congeal.widgets.model_sliders import ModeSliders
from napari_congeal.widgets.panel import Panel, fold, form, row
from napari_congeal.widgets.stack_picker import StackPicker

_PARTS = [("Vary both", "both"), ("Shape only", "shape"), ("Intensity only", "intensity")]


class ModelWidget(Panel):
    """Fits a shape-intensity model in the background, and browses its modes.

    Attributes:
        browser: The `ModelBrowser` of the model on show, or None.
    """

    browser: Any = None

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.stack = StackPicker(self.viewer)
        self.stack.box.tooltip = (
            "The specimens, as they were recorded. Select several layers to use them all."
        )
        self.alignment = self.layer_box(
            holds_alignment,
            nullable=True,
            label="Alignment",
            tooltip="An earlier alignment of this stack. With none, it is aligned with B-splines.",
        )
        self.variance = FloatSpinBox(
            value=100 * VARIANCE, min=1, max=100, step=1, label="Variance kept, %",
            tooltip="Keep as many modes as hold this much of the variance.",
        )  # fmt: skip
        self.balance = FloatSpinBox(
            value=1, min=0.01, max=100, label="Weight of shape",
            tooltip="At 1, shape and intensity count by how much they change the pixels. "
            "At 10 the first modes are those of shape, and at 0.1 those of intensity.",
        )  # fmt: skip
        self.refine = CheckBox(
            value=True, text="Refine to B-splines", tooltip="A linear alignment holds little or no shape."
        )
        self.part = ComboBox(choices=_PARTS, tooltip="What the sliders vary. The rest stays at its mean.")
        self.magnify = ComboBox(
            choices=[(f"× {n}", n) for n in (1, 2, 5, 10)],
            tooltip="Exaggerate differences that are too small to see.",
        )
        self.grid = CheckBox(text="Grid", tooltip="Draw a grid that bends with the shape.")
        self.fit_button = self._button("Fit", "Fit the model. The stack is not changed.", self.fit)
        self.load_button = self._button("Open model…", "Open a saved model.", self._ask_and_load)
        self.reset_button = self._button(
            "Reset", "Go back to the mean.", lambda: self._draw(self.browser.show, [])
        )
        self.random_button = self._button(
            "Random", "Draw a specimen at random.", lambda: self._draw(self.browser.random)
        )
        self.play_button = self._button("Play 1", "Swing the mode that you moved last to and fro.", self.play)
        self.montage_button = self._button(
            "Montage",
            "Show the first five modes, a row each, from -2 to +2 standard deviations.",
            self.montage,
        )
        self.export_button = self._button(
            "Export scores…", "Write a CSV file, one row an image.", self._ask_and_export
        )
        self.save_button = self._button(
            "Save model…", "Write the model and its alignment.", self._ask_and_save
        )
        self.sliders, self.plots = ModeSliders(), ModelPlots(self.viewer)
        self._mode = 0
        self._frames: Iterator[float] = iter(())
        self._timer = QTimer(self.native)
        self._timer.setInterval(33)
        self._last: tuple[list[Any], Any] = ([], None)  # what was fitted last, and its alignment

        self.magnify.max_width = 70
        self.task.buttons.insert(0, self.fit_button)
        self.task.buttons.append(self.load_button)
        self._rows = (
            row(self.part, self.magnify, self.grid),
            row(self.reset_button, self.random_button, self.play_button, self.montage_button),
            row(self.export_button, self.save_button),
        )
        self._browsing = [
            self.sliders,
            self._rows[0].native,
            self._rows[1].native,
            self.plots,
            self._rows[2].native,
        ]
        self.more = fold(
            "More settings",
            form(self.stack.axes, self.stack.meaning, self.variance, self.balance, self.refine),
        )
        self.lay_out(form(self.stack.box, self.alignment), self.more, self.task, *self._browsing)
        for each in self._browsing:
            each.hide()

        self.sliders.moved.connect(self._set_weight)
        self.plots.picked.connect(self.compare)
        for control in (self.part, self.magnify, self.grid):
            control.changed.connect(self._restyle)
        self._timer.timeout.connect(lambda: self._redraw(next, self._frames))
        self.native_parent_changed.connect(self._stop)
        self.stack.changed.connect(self._offer_alignment)
        self.viewer.layers.events.inserted.connect(self._follow_new_layer)
        self.viewer.layers.events.removed.connect(self._follow_removal)
        self._offer_alignment()

    def fit(self) -> None:
        """Start fitting, as the Fit button does. `task.running` tells when it is over."""
        self._stop()
        with self.task.reporting():
            source, layer = self.stack.source, self.alignment.value
            alignment = None if layer is None else alignment_of(layer)
            # Trying another variance or weight need not align again.
            inputs = [alignment, self.refine.value, source.layout, *map(pixels, source.layers)]
            if _same(inputs, self._last[0]):
                alignment = self._last[1]
            options = {"variance": self.variance.value / 100, "balance": self.balance.value}

            def done(fitted: tuple[Any, Any]) -> None:
                self._last = inputs, fitted[0].alignment
                self.browse(ModelBrowser(self.viewer, *fitted))

            self.task.start(
                model_steps(source, alignment, refine=self.refine.value, **options), done, "Starting"
            )

    def browse(self, browser: ModelBrowser) -> None:
        """Put the controls on a model, such as one that `model_layer` returned."""
        self._stop()
        self.browser, self._mode = browser, 0
        for each in self._browsing:
            each.show()
        self.sliders.display(browser.model)
        self.plots.display(browser.model)
        self.task.say(browser.model.summary, problem=not browser.model.used.all())
        self._restyle()

    def play(self) -> None:
        """Start or stop swinging the mode that was moved last."""
        if self._timer.isActive():
            return self._stop()
        self._frames = chain.from_iterable(self.browser.play(self._mode) for _ in count())
        self._timer.start()
        self.play_button.text = "Stop"

    def montage(self) -> None:
        """Show the montage, until a slider or a button redraws the model."""
        self._draw(self.browser.montage)
        reach = 2 * self.browser.magnify
        self.task.say(f"Rows: the first modes, from the top. Columns: from -{reach:g} to +{reach:g} sd.")

    def compare(self, image: int) -> None:
        """Set the sliders to the scores of an image, and show it beside its reconstruction."""
        model = self.browser.model
        if model.alignment.stack is None:
            self.task.say(
                f"The scores of image {image}. Open the model with its stack chosen to see the image."
            )
            self._draw(self.browser.show, model.scores[image])
        else:
            name = self.browser.image_names[image] if self.browser.image_names else f"image {image}"
            self.task.say(f"Below the model: {name} on the left, its reconstruction on the right.")
            self._draw(self.browser.compare, image)

    def load(self, path: str | Path) -> None:
        """Start opening a saved model. The chosen stack is taken for its own if the axes and sizes agree."""
        steps = load_steps(path, self.stack.source if self.stack.layers else None)
        self.task.start(
            steps, lambda read: self.browse(ModelBrowser(self.viewer, read[0], read[1], Path(path).stem))
        )

    def close(self) -> None:
        """Stop playing and fitting, and close the widget."""
        self._stop()
        super().close()

    def _button(self, text: str, tooltip: str, action: Callable[[], Any]) -> PushButton:
        button = PushButton(text=text, tooltip=tooltip)
        button.min_width = 56  # four must fit across a narrow dock
        button.changed.connect(lambda: action())
        return button

    def _stop(self) -> None:
        self._timer.stop()
        self.play_button.text = f"Play {self._mode + 1}"

    def _draw(self, action: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        self._stop()
        self._redraw(action, *arguments, **options)

    def _redraw(self, action: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        with self.task.reporting():
            action(*arguments, **options)
            self.sliders.set_weights(self.browser.weights)
            self.plots.mark(self.browser.weights)

    def _restyle(self) -> None:
        if self.browser:
            self._redraw(
                self.browser.show, part=self.part.value, grid=self.grid.value, magnify=self.magnify.value
            )

    def _set_weight(self, mode: int, weight: float) -> None:
        weights, self._mode = self.browser.weights.copy(), mode
        weights[mode] = weight
        self._draw(self.browser.show, weights)

    def _offer_alignment(self) -> None:
        """Choose the latest alignment of the chosen stack, if it has one."""
        self.alignment.reset_choices()
        self.alignment.value = next(filter(self._aligns_stack, self.alignment.choices), None)

    def _aligns_stack(self, layer: Any) -> bool:
        origin = None if layer is None else origin_of(layer)
        return bool(origin and origin.source and self.stack.layers in ((layer,), origin.source.layers))

    def _follow_new_layer(self, event: Any) -> None:
        if holds_alignment(event.value):
            self._offer_alignment()

    def _follow_removal(self, event: Any) -> None:
        if (origin := origin_of(event.value)) and origin.wanted.endswith(" model"):
            self._stop()  # or the next frame would bring the layer back

    def _ask(self, title: str, ending: str, write: Callable[..., None]) -> None:
        name = f"{self.browser.name} {ending}"
        if path := QFileDialog.getSaveFileName(self.native, title, name, f"*{Path(name).suffix}")[0]:
            # The dialog has asked about replacing this very name, but not about one that gains a suffix.
            whole = path.lower().endswith(Path(name).suffix)
            target = Path(path if whole else path + Path(name).suffix)
            with self.task.reporting():
                write(target, overwrite=whole)
                self.task.say(f"Saved {target.name}.")

    def _ask_and_export(self) -> None:
        self._ask("Export the scores", "scores.csv", self.browser.to_csv)

    def _ask_and_save(self) -> None:
        self._ask("Save the model", "model.congeal", self.browser.model.save)

    def _ask_and_load(self) -> None:
        if path := QFileDialog.getOpenFileName(self.native, "Open a model", "", "*.congeal")[0]:
            self.load(path)


def _same(inputs: list[Any], earlier: list[Any]) -> bool:
    """The first three are compared by value, and the arrays after them by identity."""
    return inputs[:3] == earlier[:3] and list(map(id, inputs[3:])) == list(map(id, earlier[3:]))
