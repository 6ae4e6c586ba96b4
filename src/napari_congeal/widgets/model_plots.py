"""The scree plot and the scatter plot of a model's scores."""

import numpy as np
import pyqtgraph as pg
from magicgui.widgets import ComboBox
from napari.components import ViewerModel
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QTabWidget, QVBoxLayout, QWidget

from napari_congeal import ShapeIntensityModel
from napari_congeal.core.colours import BLUE, GREEN, GREY, ORANGE
from napari_congeal.widgets.panel import row
from napari_congeal.widgets.plots import Plot

_BARS = 20


class ModelPlots(QTabWidget):
    """Two tabs, to leave room for the sliders on a small screen.

    Attributes:
        picked: Emits the image whose point is nearest to a click on the scores.
    """

    picked = Signal(int)

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self._scores = np.zeros((1, 1))
        self._weights = np.zeros(1)
        self._used = np.ones(1, bool)
        self.scatter, self.scree = Plot(viewer, height=160), Plot(viewer, "mode", "variance, %", height=190)
        self.scatter.setToolTip(
            "A point for each image, in standard deviations; crosses could not be aligned, and the ring is "
            "what the sliders show. Click a point to see that image beside its reconstruction."
        )
        self.scree.setToolTip("Each mode's part of the variance, split into shape and intensity.")
        self.across = ComboBox(tooltip="The mode along the horizontal axis.")
        self.up = ComboBox(tooltip="The mode along the vertical axis.")
        self.points = pg.ScatterPlotItem(size=6, pen=None, brush=BLUE + "b0")
        self.ring = pg.ScatterPlotItem(size=13, pen=pg.mkPen(ORANGE, width=2), brush=None)
        self.scatter.addItem(self.points)
        self.scatter.addItem(self.ring, ignoreBounds=True)
        self.scree.addLegend(offset=(-2, 2), labelTextColor=GREY, colCount=2)
        self._choice = row(self.across, self.up)
        page = QWidget()
        column = QVBoxLayout(page)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(0)
        column.addWidget(self.scatter)
        column.addWidget(self._choice.native)
        self.addTab(page, "Scores")
        self.addTab(self.scree, "Scree")
        self.setFixedHeight(self.scree.height() + 2 * self.fontMetrics().height())
        self.across.changed.connect(self._plot_scores)
        self.up.changed.connect(self._plot_scores)
        self.scatter.clicked.connect(self._pick)

    def display(self, model: ShapeIntensityModel) -> None:
        """Plot a model."""
        with self.across.changed.blocked(), self.up.changed.blocked():
            for box, way in ((self.across, "Across"), (self.up, "Up")):
                box.choices = [(f"{way}: mode {n}", n) for n in range(1, model.n_modes + 1)]
            self.across.value, self.up.value = 1, min(2, model.n_modes)
        self._scores, self._used, self._weights = model.scores, model.used, np.zeros(model.n_modes)
        self._plot_scores()
        whole = 100 * model.explained_variance_ratio[:_BARS]
        shape, numbers = whole * model.shape_share[:_BARS], np.arange(len(whole)) + 1
        self.scree.clear()
        for name, low, high, colour in (("shape", 0, shape, BLUE), ("intensity", shape, whole, GREEN)):
            self.scree.addItem(
                pg.BarGraphItem(x=numbers, y0=low, y1=high, width=0.8, brush=colour, pen=colour, name=name)
            )
        self.scree.getAxis("bottom").setTicks([[(n, str(n)) for n in numbers[:: 1 + len(numbers) // 11]]])

    def mark(self, weights: np.ndarray) -> None:
        """Put the ring at these weights."""
        self._weights = weights
        self.ring.setData(pos=weights[None, self._columns])

    @property
    def _columns(self) -> list[int]:
        return [self.across.value - 1, self.up.value - 1]

    def _plot_scores(self) -> None:
        self.points.setData(
            pos=self._scores[:, self._columns], symbol=np.where(self._used, "o", "x").tolist()
        )
        self.mark(self._weights)

    def _pick(self, x: float, y: float) -> None:
        on_screen = (self._scores[:, self._columns] - (x, y)) / self.scatter.getViewBox().viewPixelSize()
        self.picked.emit(int(np.hypot(*on_screen.T).argmin()))
