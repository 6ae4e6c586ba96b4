"""A slider for each mode of a model."""

import numpy as np
from qtpy.QtCore import QSignalBlocker, Qt, Signal
from qtpy.QtWidgets import QFrame, QGridLayout, QLabel, QScrollArea, QSlider, QWidget

from napari_congeal import ShapeIntensityModel
from napari_congeal.plugin.browser import REACH

_TICKS = 100  # to a standard deviation
_IN_VIEW = 6


class _Slider(QSlider):
    def wheelEvent(self, event) -> None:  # type: ignore[no-untyped-def]
        event.ignore()  # the wheel scrolls the list, and must not change the modes that pass under it


class ModeSliders(QScrollArea):
    """A scrolling list: each mode's number and variance, its slider, and its weight.

    Attributes:
        moved: Emits the mode, counted from 0, and its weight when the user moves a slider.
    """

    moved = Signal(int, float)

    def __init__(self) -> None:
        super().__init__()
        self.sliders: list[QSlider] = []
        self.labels: list[QLabel] = []
        self._values: list[QLabel] = []
        self.setWidgetResizable(True)
        self.setFrameShape(QFrame.Shape.NoFrame)

    def display(self, model: ShapeIntensityModel) -> None:
        """Make the sliders of a model."""
        body = QWidget()
        table = QGridLayout(body)
        table.setContentsMargins(0, 0, 4, 0)
        table.setVerticalSpacing(2)
        self.sliders, self.labels, self._values = [], [], []
        for mode, (ratio, shape) in enumerate(
            zip(model.explained_variance_ratio, model.shape_share, strict=True)
        ):
            label, slider, value = (
                QLabel(f"{mode + 1}: {ratio:.1%}"),
                _Slider(Qt.Orientation.Horizontal),
                QLabel(),
            )
            slider.setRange(round(-REACH * _TICKS), round(REACH * _TICKS))
            slider.setSingleStep(_TICKS // 10)
            slider.setPageStep(_TICKS)
            slider.valueChanged.connect(lambda ticks, mode=mode: self.moved.emit(mode, ticks / _TICKS))
            value.setFixedWidth(64)
            value.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
            for column, each in enumerate((label, slider, value)):
                each.setToolTip(
                    f"In standard deviations. This mode holds {ratio:.1%} of the variance, "
                    f"and is {shape:.0%} shape and {1 - shape:.0%} intensity."
                )
                table.addWidget(each, mode, column)
            self.sliders.append(slider)
            self.labels.append(label)
            self._values.append(value)
        self.setWidget(body)
        self.setFixedHeight(body.sizeHint().height() * min(_IN_VIEW, model.n_modes) // model.n_modes + 2)

    def set_weights(self, weights: np.ndarray) -> None:
        """Move the sliders without emitting `moved`."""
        for slider, value, weight in zip(self.sliders, self._values, weights.tolist(), strict=True):
            if value.text() != (text := f"{weight:+z.2f} sd"):
                value.setText(text)
                with QSignalBlocker(slider):
                    slider.setValue(round(weight * _TICKS))
