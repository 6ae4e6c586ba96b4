"""What the dock widgets have in common: a scrolling column, layer boxes, forms and folds."""

from collections.abc import Callable
from typing import Any

from magicgui.widgets import ComboBox, Container, Label, Widget
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtCore import Qt, QTimer
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import (
    QComboBox,
    QDockWidget,
    QFormLayout,
    QFrame,
    QMainWindow,
    QScrollArea,
    QVBoxLayout,
    QWidget,
)
from superqt import QCollapsible

from napari_congeal.plugin.layers import own_first
from napari_congeal.widgets.task import Task

Row = Widget | QWidget
_PANEL = "napari-congeal panel"


def _native(row: Row) -> QWidget:
    return row.native if isinstance(row, Widget) else row


def form(*controls: Widget) -> QWidget:
    """Controls beside their labels."""
    box = QWidget()
    layout = QFormLayout(box)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setVerticalSpacing(4)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for control in controls:
        if isinstance(control, Label):
            layout.addRow(control.native)
        else:
            layout.addRow("" if hasattr(control, "text") else control.label, control.native)
    return box


def row(*controls: Widget, label: str = "", tooltip: str | None = None) -> Container:
    """Controls side by side, without their labels."""
    box = Container(widgets=controls, layout="horizontal", labels=False, label=label, tooltip=tooltip)
    box.margins = (0, 0, 0, 0)
    return box


def fold(title: str, *rows: Row) -> QCollapsible:
    """Rows that stay folded away until the title is clicked."""
    # The arrow is text, since an icon would keep its colour when the theme changes.
    blank = QPixmap(1, 1)  # superqt takes a null icon for none at all under PySide6
    blank.fill(QColor(0, 0, 0, 0))
    box: Any = QCollapsible(f"▸ {title}", expandedIcon=QIcon(blank), collapsedIcon=QIcon(blank))
    box.toggled.connect(lambda shown: box.setText(f"{'▾' if shown else '▸'} {title}"))
    box.layout().setContentsMargins(0, 0, 0, 0)
    box.content().layout().setContentsMargins(0, 0, 0, 0)
    for each in rows:
        box.addWidget(_native(each))
    return box


class Panel(Container):
    """A dock widget that scrolls on a small screen, and stops its job when it is closed.

    Attributes:
        viewer: The viewer, or a bare `ViewerModel`.
        task: Runs the widget's jobs. Pass it to `lay_out` with the other rows.
    """

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(labels=False)
        # napari hands plugins a proxy, whose layers are new objects at each look and cannot be told by `is`.
        self.viewer: ViewerModel = getattr(napari_viewer, "__wrapped__", napari_viewer)
        self.task = Task()
        self._boxes: list[ComboBox] = []
        self.margins = (0, 0, 0, 0)
        events = self.viewer.layers.events
        for event in (events.inserted, events.removed, events.renamed):
            event.connect(self.reset_choices)
        self.native.setObjectName(_PANEL)
        self._docked = QTimer(self.native)  # napari places the dock only after it has put the widget in it
        self._docked.setSingleShot(True)
        self._docked.timeout.connect(self._settle)
        self.native_parent_changed.connect(self._follow_parent)

    def lay_out(self, *rows: Row) -> None:
        """Fill the widget with magicgui or Qt widgets, from the top."""
        body = QWidget()
        column = QVBoxLayout(body)
        column.setContentsMargins(6, 4, 6, 4)
        for each in rows:
            column.addWidget(_native(each))
        column.addStretch()
        # A long layer name is cut short rather than widening the dock.
        for box in body.findChildren(QComboBox):
            box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        area = QScrollArea()
        area.setWidget(body)
        area.setWidgetResizable(True)
        area.setFrameShape(QFrame.Shape.NoFrame)
        area.setMinimumSize(320, 150)
        self.native.layout().addWidget(area)

    def layer_box(self, accept: Callable[[Layer], Any], **options: Any) -> ComboBox:
        """A box of the layers that `accept` likes, the user's own first, that follows the layer list."""

        def choices(_: Any) -> list[tuple[str, Layer]]:
            return [(layer.name, layer) for layer in own_first(self.viewer) if accept(layer)]

        self._boxes.append(ComboBox(choices=choices, **options))
        return self._boxes[-1]

    def reset_choices(self, *_: Any) -> None:
        """Bring the layer boxes up to date."""
        for box in self._boxes:
            box.reset_choices()

    def close(self) -> None:
        """Stop the job and close the widget."""
        self.task.cancel()
        super().close()

    def _follow_parent(self, parent: Any) -> None:
        if parent is None:
            self.task.cancel()
        else:
            self._docked.start()

    def _settle(self) -> None:
        dock: Any = self.native.parentWidget()
        if isinstance(dock, QDockWidget) and isinstance(window := dock.parentWidget(), QMainWindow):
            _join_tabs(window, dock)
            # Qt sizes a dock for its content alone, and napari adds the plugin's name to the title.
            title: Any = dock.titleBarWidget()
            if title and (short := title.layout().sizeHint().width() - title.width()) > 0:
                window.resizeDocks([dock], [dock.width() + short], Qt.Orientation.Horizontal)


def _join_tabs(window: QMainWindow, dock: QDockWidget) -> None:
    """Become a tab beside another of our panels: one above the other, neither fits a small screen."""
    area = window.dockWidgetArea
    for other in window.findChildren(QDockWidget):
        beside = other.isVisible() and not other.isFloating() and area(other) == area(dock)
        if other is not dock and beside and other.findChild(QWidget, _PANEL):
            window.tabifyDockWidget(other, dock)
            dock.show()
            dock.raise_()
            return
