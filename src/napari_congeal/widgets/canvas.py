"""A matplotlib canvas that follows napari's theme."""

from collections.abc import Callable
from typing import Any

from matplotlib import rc_context
from matplotlib.backends.backend_qtagg import FigureCanvasQTAgg
from matplotlib.figure import Figure
from napari.components import ViewerModel
from napari.utils.theme import get_theme


class Canvas(FigureCanvasQTAgg):
    """Shows what a drawing function of `napari_congeal.figures` draws, and leaves the wheel to the dock."""

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__(Figure(layout="constrained"))
        self._viewer = viewer
        self.drawing: Callable[[Figure], Any] | None = None
        self.setMinimumSize(290, 440)
        viewer.events.theme.connect(self._redraw)
        self._redraw()

    def display(self, drawing: Callable[[Figure], Any] | None) -> None:
        self.drawing = drawing
        self._redraw()

    def sizeHint(self) -> Any:
        return self.minimumSize()  # matplotlib's own would take half of a small screen

    def wheelEvent(self, event: Any) -> None:
        event.ignore()

    def _redraw(self) -> None:
        theme = get_theme(self._viewer.theme)
        inks = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")
        style: Any = dict.fromkeys(inks, theme.text.as_hex())
        self.figure.clear()
        self.figure.set_facecolor(theme.background.as_hex())
        with rc_context(style | {"axes.facecolor": "none", "grid.color": "#8886", "font.size": 8}):
            if self.drawing:
                self.drawing(self.figure)
            self.draw()  # ticks are made when first drawn, and take their style then
