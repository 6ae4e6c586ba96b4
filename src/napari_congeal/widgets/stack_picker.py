"""The choice of what to align: a layer or the selected layers, and what their axes are."""

from typing import Any

from magicgui.widgets import ComboBox, LineEdit
from napari.components import ViewerModel
from napari.layers import Image
from psygnal import Signal

from napari_congeal.plugin.layers import origin_of, own_first
from napari_congeal.plugin.source import Source
from napari_congeal.widgets.task import note

_MEANINGS = {"T": "images", "C": "channels", "S": "colours", "Z": "planes", "Y": "rows", "X": "columns"}


def _alignable(layer: Any) -> bool:
    """Any Image layer but the templates, maps and the like that this plugin adds."""
    origin = origin_of(layer)
    return isinstance(layer, Image) and (origin is None or origin.wanted.endswith(" aligned"))


class StackPicker:
    """A layer box that follows the user's selection, the axis letters, and a line that spells them out."""

    changed = Signal()

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer = viewer
        self._several: tuple[Image, ...] = ()
        self._layers: tuple[Image, ...] = ()
        self._axes: dict[Any, str] = {}  # what the user typed for layers that are not in the box now
        self.box = ComboBox(
            choices=self._choices,
            label="Stack",
            tooltip="The layer to align. Select several in the layer list to align them as one: "
            "single images make a stack, and stacks are its channels.",
        )
        self.axes = LineEdit(
            label="Axes",
            tooltip="A letter for each axis: T the images to align, C channels, and Z, Y and X space. "
            "With several layers, the first letter is theirs.",
        )
        self.meaning = note(tooltip="What each axis is taken for. Change the letters if this is wrong.")
        self.box.changed.connect(self._adopt)
        self.axes.changed.connect(self._explain)
        for event in (
            viewer.layers.events.inserted,
            viewer.layers.events.removed,
            viewer.layers.events.renamed,
        ):
            event.connect(self._refresh)
        viewer.layers.selection.events.changed.connect(self._follow_selection)
        self._follow_selection()
        # Opened after a run, it starts on the stack of that run.
        active = viewer.layers.selection.active
        if active is not None and (origin := origin_of(active)) and origin.source:
            self._choose(origin.source.layers)
        self._explain()

    @property
    def layers(self) -> tuple[Image, ...]:
        return self._layers

    @property
    def source(self) -> Source:
        """The chosen stack. Raises if there is none."""
        if not self._layers:
            raise ValueError("Open a stack first, or try one under File > Open Sample > Congeal.")
        return Source.of(self._layers, self.axes.value or None, guess=True)

    def _choices(self, _: Any) -> list[tuple[str, Any]]:
        several = [(f"{len(self._several)} selected layers", self._several)] if self._several else []
        return several + [(layer.name, layer) for layer in own_first(self._viewer) if _alignable(layer)]

    def _refresh(self, choose: Any = None) -> None:
        if not all(layer in self._viewer.layers for layer in self._several):
            self._several = ()
        with self.box.changed.blocked():
            self.box.reset_choices()
            for wanted in (choose, self._layers, *self._layers):
                if wanted in self.box.choices:
                    self.box.value = wanted
                    break
        self._adopt()

    def _follow_selection(self) -> None:
        """The user's own layers move the box; the outputs that a run selects do not."""
        layers = self._viewer.layers
        self._choose(tuple(x for x in layers if x in layers.selection and _alignable(x) and not origin_of(x)))

    def _choose(self, selected: tuple[Image, ...]) -> None:
        if len(selected) > 1:
            self._several = selected
        self._refresh(selected[0] if len(selected) == 1 else selected)

    def _adopt(self) -> None:
        value = self.box.value
        layers = () if value is None else value if isinstance(value, tuple) else (value,)
        if layers != self._layers:
            self._axes[_key(self._layers)], self._layers = self.axes.value, layers
            with self.axes.changed.blocked():
                self.axes.value = self._axes.get(_key(layers)) or (
                    Source.of(layers, guess=True).axes if layers else ""
                )
            self._explain()
            self.changed.emit()

    def _explain(self) -> None:
        try:
            layout = self.source.layout
            parts = [f"{n} {_MEANINGS[letter]}" for letter, n in zip(layout.axes, layout.shape, strict=True)]
            self.meaning.value = " × ".join(parts)
        except (ValueError, TypeError) as error:
            self.meaning.value = str(error)


def _key(layers: tuple[Image, ...]) -> tuple:
    return tuple((layer.unique_id, layer.ndim) for layer in layers)
