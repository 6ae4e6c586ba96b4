"""What the dock widgets have in common: a scrolling column, layer boxes, forms and folds."""

from collections.abc import Callable
from typing import Any

from magicgui.widgets import ComboBox, Container, Label, Widget
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QComboBox, QFormLayout, QFrame, QScrollArea, QVBoxLayout, QWidget
from superqt import QCollapsible

from napari_congeal.widgets.task import Task

Row = Widget | QWidget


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
    box: Any = QCollapsible(title, expandedIcon="▾", collapsedIcon="▸")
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
        self.native_parent_changed.connect(self._stop_if_undocked)

    def lay_out(self, *rows: Row) -> None:
        """Fill the widget with magicgui or Qt widgets, from the top."""
        body = QWidget()
        column = QVBoxLayout(body)
        column.setContentsMargins(6, 4, 6, 4)
        for each in rows:
            column.addWidget(_native(each))
        column.addStretch()
        for box in body.findChildren(
            QComboBox
        ):  # a long layer name is cut short rather than widening the dock
            box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        area = QScrollArea()
        area.setWidget(body)
        area.setWidgetResizable(True)
        area.setFrameShape(QFrame.Shape.NoFrame)
        area.setMinimumSize(320, 150)
        self.native.layout().addWidget(area)

    def layer_box(self, accept: Callable[[Layer], Any], **options: Any) -> ComboBox:
        """A box of the layers that `accept` likes, topmost first, that follows the layer list."""

        def choices(_: Any) -> list[tuple[str, Layer]]:
            return [(layer.name, layer) for layer in reversed(self.viewer.layers) if accept(layer)]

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

    def _stop_if_undocked(self, parent: Any) -> None:
        if parent is None:
            self.task.cancel()
