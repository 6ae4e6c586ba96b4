"""One or more Image layers, read as a stack with named axes and a pixel size."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import numpy as np
from napari.layers import Image, Layer

from napari_congeal.core.layout import Layout
from napari_congeal.core.source import as_array, is_lazy
from napari_congeal.core.stack import Calibration
from napari_congeal.plugin.layers import placement

_NAMES = {"T": "t time frame", "C": "c ch channel", "Z": "z depth plane slice", "Y": "y", "X": "x"}
_LETTER = {name: letter for letter, names in _NAMES.items() for name in names.split()}


def pixels(layer: Any) -> Any:
    """The data of an Image or Labels layer at full resolution, unread if it is lazy."""
    return layer.data[0] if layer.multiscale else layer.data


class _Unread:
    """An array without its `copy` method, with which dask would load a whole memory map."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, len(array.shape)

    def __getitem__(self, key: Any) -> Any:
        return self.array[key]


def as_dask(array: Any, axes: str) -> da.Array:
    """Any array as a dask array, in its own chunks or else a plane at a time, with nothing read."""
    chunks = getattr(array, "chunks", None) or tuple(1 if letter in "TZ" else -1 for letter in axes)
    return array if isinstance(array, da.Array) else da.from_array(_Unread(array), chunks, name=False)


def named_axes(layer: Any) -> str | None:
    """The axis letters of a layer, colour left out, if its labels or its shape leave no doubt."""
    letters = [_LETTER.get(label.lower(), "") for label in layer.axis_labels]
    if all(letters) and len(set(letters)) == layer.ndim:
        axes = "".join(letters)
        if dict(zip(axes, pixels(layer).shape, strict=False)).get("T", 1) == 1:
            return axes.translate(str.maketrans("ZT", "TZ"))  # with no time, the planes are the stack
        return axes
    return "TYX"[-layer.ndim :] if layer.ndim <= 3 else None


def _likely_axes(layer: Any) -> str:
    """Beside time, a short axis is more likely to be channels, and a long one planes."""
    sizes = pixels(layer).shape[: layer.ndim - 2]
    if len(sizes) == 2:
        return "TCYX" if sizes[1] <= 4 and sizes[0] > 1 else "CTYX" if sizes[0] <= 4 else "TZYX"
    return "TCZYX" if sizes[1] <= sizes[2] else "TZCYX"


@dataclass(frozen=True)
class Source:
    """The layers that make up a stack. Several layers run along its first axis, T or C."""

    layers: tuple[Image, ...]
    axes: str = field(compare=False)
    names: tuple[str, ...] = field(compare=False)  # as they were, so that the outputs' names hold still

    @classmethod
    def of(cls, layers: Layer | Sequence[Layer], axes: str | None = None, *, guess: bool = False) -> "Source":
        """Name the axes of layers. Several single images are a stack; several stacks are its channels.

        Axes that are in doubt raise an error, unless `guess` is set because the user will see them.
        """
        chosen: tuple[Any, ...] = (layers,) if isinstance(layers, Layer) else tuple(layers)
        if not chosen or not all(isinstance(layer, Image) for layer in chosen):
            raise TypeError("Choose an Image layer that holds a stack, or several Image layers.")
        first = chosen[0]
        if axes is None:
            axes = named_axes(first) or (_likely_axes(first) if guess else None)
            if axes is None:
                raise ValueError(
                    f"The axes of {first.name!r}, shaped {pixels(first).shape}, are ambiguous. "
                    'Give axes, such as "TCYX" or "TZYX", or set the layer\'s axis_labels.'
                )
            if len(chosen) > 1:
                axes = ("C" if "T" in axes else "T") + axes
            if first.rgb:
                axes += "S" if "C" in axes else "C"
        return cls(chosen, axes.strip().upper(), tuple(layer.name for layer in chosen))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def split(self) -> bool:
        """Whether each layer is a channel, and so gets outputs of its own."""
        return len(self.layers) > 1 and not self.axes.startswith("T")

    @property
    def layout(self) -> Layout:
        """The stack's axes and sizes. Raises if the layers and axes make no stack."""
        arrays = [pixels(layer) for layer in self.layers]
        shape = tuple(as_array(arrays if len(arrays) > 1 else arrays[0]).shape)
        if "T" not in self.axes and len(shape) - self.layers[0].rgb == 2:
            raise ValueError(f"{self.name!r} is a single image. Choose a stack, or select several layers.")
        if self.split and len({array.shape for array in arrays}) > 1:
            raise ValueError("Layers that are channels must have one shape. Select only the matching layers.")
        layout = Layout.of(shape, self.axes)
        if self.layers[0].rgb and self.axes[-1] not in "CS":
            raise ValueError(f"{self.name!r} is in colour, so its axes must end with C, not {self.axes!r}.")
        if len(arrays) > 1 and self.axes[0] not in "TC":
            raise ValueError(f"Layers are images or channels: start the axes with T or C, not {self.axes!r}.")
        return layout

    @property
    def data(self) -> Any:
        """What to pass to `align`, with `axes`. Channels in memory are copied into one array."""
        arrays = [pixels(layer) for layer in self.layers]
        if not self.split:
            return arrays if len(arrays) > 1 else arrays[0]
        if any(map(is_lazy, arrays)):
            return da.stack([as_dask(array, self._own_axes) for array in arrays])
        return np.stack(arrays)

    @property
    def calibration(self) -> Calibration:
        """The first layer's scale and units, by axis letter."""
        layer, found = self.layers[0], Calibration()
        common = layer.units[self._own_axes.index("X")]
        for letter, size, unit in zip(self._own_axes, layer.scale, layer.units, strict=False):
            if letter in "ZY" and unit.is_compatible_with(common):  # only their ratios shape the warps
                size, unit = (size * unit).m_as(common), common
            if letter in "TZYX":
                found.spacing[letter] = abs(float(size))
                if str(unit) not in ("pixel", "dimensionless"):
                    found.units[letter] = f"{unit:~}"
        return found

    def placement(self, axes: str, origin: Sequence[float] = (0, 0, 0), part: int = 0) -> dict[str, Any]:
        """The calibration for a new layer with these axis letters, whose first pixel is at (z, y, x)."""
        start = dict(zip("ZYX", origin, strict=True))
        matching = [self._own_axes.index(letter) if letter in self._own_axes else None for letter in axes]
        return placement(self.layers[part], matching, [start.get(letter, 0) for letter in axes])

    @property
    def shown_axes(self) -> str:
        """The axes of an aligned layer as the viewer counts them: without colour, or channels in layers."""
        return self.axes[self.split : len(self.axes) - self.layers[0].rgb]

    @property
    def _own_axes(self) -> str:
        return self.axes[len(self.layers) > 1 :]
