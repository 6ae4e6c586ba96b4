"""Did it work? The verdict, and each image's motion and match, tied to the viewer's slider."""

from typing import Any

import numpy as np
import pyqtgraph as pg
from napari.components import ViewerModel
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_congeal.core.colours import BLUE, GREEN, GREY, ORANGE, PINK
from napari_congeal.core.result import quality_columns
from napari_congeal.plugin.layers import Origin
from napari_congeal.plugin.navigation import current_image, go_to_image
from napari_congeal.widgets.plots import Plot
from napari_congeal.widgets.task import note

_CURVES = {"motion": ("total", GREY), "shift_z": ("z", PINK), "shift_y": ("y", BLUE), "shift_x": ("x", GREEN)}


class Verdict(QWidget):
    """Shows one run, or nothing."""

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self._viewer = viewer
        self._run: Any = None
        self._quality: dict[str, np.ndarray] = {}
        self.line = note(tooltip="Flagged images are crossed in the plots, and left out of the maps.")
        self.detail = note(tooltip="The image in view: its motion, with the standard error, and its match.")
        self.motion, self.match = (
            Plot(viewer, y="motion, px", height=150),
            Plot(viewer, y="match", height=100),
        )
        self.motion.setToolTip("How far each image was moved. Click to go to an image.")
        self.match.setToolTip("How well each aligned image matches the others. Click to go to an image.")
        self.motion.getAxis("bottom").setStyle(showValues=False)
        self._cursors = [pg.InfiniteLine(pen=GREY) for _ in range(2)]
        self.flags = [pg.ScatterPlotItem(symbol="x", size=10, pen=None, brush=ORANGE) for _ in range(2)]
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(2)
        for each in (self.line.native, self.motion, self.match, self.detail.native):
            column.addWidget(each)
        # The items last, and get new data: making them takes longer than aligning a small stack.
        self._curves = {name: self.motion.plot(pen=colour) for name, (_, colour) in _CURVES.items()}
        self._curves["match"] = self.match.plot(pen=BLUE)
        for plot, flags, cursor in zip((self.motion, self.match), self.flags, self._cursors, strict=True):
            plot.addItem(flags)
            plot.addItem(cursor, ignoreBounds=True)
            plot.getAxis("left").setWidth(48)
            plot.clicked.connect(self._go_to)
        viewer.dims.events.point.connect(self._follow_slider)

    def display(self, run: Origin | None) -> None:
        """Plot the quality table of a run."""
        before, self._run = self._run, run if run and run.result else None
        if not self._run or (before and before.result.solution is self._run.result.solution):
            return  # a new λ changes nothing here
        result = self._run.result
        quality = self._quality = quality_columns(result)
        flagged = np.flatnonzero(result.flagged)
        self.line.value = result.verdict
        curves = [look for column, look in _CURVES.items() if column in quality]
        key = (f'<span style="color: {colour}">━ {name}</span>' for name, colour in curves)
        self.motion.setTitle(" &nbsp; ".join(key), size="9pt")
        self.match.setYRange(min(0, float(np.nan_to_num(quality["match"]).min())), 1, padding=0.1)
        smooth = len(result.flagged) <= 1000  # it slows the slider, and a longer curve is a blur anyway
        for column, curve in self._curves.items():
            curve.setData(np.asarray(quality.get(column, []), float), connect="finite", antialias=smooth)
        for column, plot, flags in zip(
            ("motion", "match"), (self.motion, self.match), self.flags, strict=True
        ):
            flags.setData(flagged, np.nan_to_num(quality[column][flagged]))
            plot.setXRange(0, len(result.flagged) - 1, padding=0.03)
        self._follow_slider()

    def _go_to(self, x: float, _: float) -> None:
        if self._run:
            count, flagged = len(self._run.result.flagged), np.flatnonzero(self._run.result.flagged)
            # In a long stack a cross is wider than an image, so a click on it means that image.
            near = flagged[np.abs(flagged - x) < count / 60]
            index = near[np.abs(near - x).argmin()] if near.size else np.clip(round(x), 0, count - 1)
            go_to_image(self._viewer, self._run.source, int(index))

    def _follow_slider(self) -> None:
        if self._run:
            index = min(current_image(self._viewer, self._run.source), len(self._run.result.flagged) - 1)
            row = {name: column[index] for name, column in self._quality.items()}
            for cursor in self._cursors:
                cursor.setValue(index)
            facts = f"{row['motion']:.2f} ± {row['standard_error']:.2g} px, match {row['match']:.2f}"
            self.detail.value = f"Image {index}: " + (
                f"flagged, {row['reason']}" if row["flagged"] else facts
            )
