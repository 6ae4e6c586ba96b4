"""A small pyqtgraph plot that follows napari's theme."""

from typing import Any

import pyqtgraph as pg
from napari.components import ViewerModel
from napari.utils.theme import get_theme
from qtpy.QtCore import Qt, Signal

from napari_congeal.core.colours import GREY


class Plot(pg.PlotWidget):
    """A plot of fixed height that leaves the mouse wheel to the dock around it.

    Attributes:
        clicked: Emits the (x, y) of a click, in the plot's view coordinates.
    """

    clicked = Signal(float, float)

    def __init__(self, viewer: ViewerModel, x: str = "", y: str = "", height: int = 150) -> None:
        super().__init__(enableMenu=False)
        self._viewer = viewer
        self.setFixedHeight(height)
        self.setMouseEnabled(False, False)
        self.hideButtons()
        self.setStyleSheet("padding: 0; border: none")
        for side, text in (("bottom", x), ("left", y)):
            self.getAxis(side).enableAutoSIPrefix(False)
            if text:
                self.setLabel(side, text)
        self.scene().sigMouseClicked.connect(self._report_click)
        viewer.events.theme.connect(self._follow_theme)
        self._follow_theme()

    def wheelEvent(self, event: Any) -> None:
        event.ignore()

    def _follow_theme(self) -> None:
        theme = get_theme(self._viewer.theme)
        self.setBackground(theme.background.as_hex())
        for side in ("bottom", "left"):
            self.getAxis(side).setPen(GREY)
            self.getAxis(side).setTextPen(theme.text.as_hex())

    def _report_click(self, event: Any) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            point = self.getViewBox().mapSceneToView(event.scenePos())
            self.clicked.emit(point.x(), point.y())
