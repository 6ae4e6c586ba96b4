"""Adds our layers to a viewer, or updates them, and remembers where each came from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Image, Layer
from napari.utils.transforms import CompositeAffine
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from napari.components import ViewerModel

    from napari_congeal import Alignment
    from napari_congeal.plugin.source import Source

KEY = "napari-congeal"

# How a layer is drawn is the user's to change, so an update leaves these alone.
LOOK = frozenset({"visible", "opacity", "blending", "colormap", "gamma"})


@dataclass(frozen=True, eq=False)
class Origin:
    """What a layer of ours carries in its metadata."""

    wanted: str
    name: str  # differs from `wanted` if that was taken, and from the layer's if the user renamed it
    result: Alignment | None
    source: Source | None

    def __deepcopy__(self, memo: dict) -> Origin:
        return self  # duplicating a layer must not copy the whole stack behind it


def origin_of(layer: Layer) -> Origin | None:
    """The record on a layer that this plugin added, or None for any other layer."""
    return layer.metadata.get(KEY)


def alignment_of(layer: Layer) -> Alignment | None:
    """The alignment behind a layer that this plugin added, or None for any other layer."""
    origin = origin_of(layer)
    return origin.result if origin else None


def holds_alignment(layer: Layer) -> bool:
    """Whether this is the layer that stands for a run in a list: its aligned stack, or its file's layer."""
    origin = origin_of(layer)
    return bool(origin and origin.result and origin.wanted.endswith((" aligned", " alignment")))


def own_first(viewer: ViewerModel) -> list[Layer]:
    """The layers from the top down, with the user's own before those that this plugin added."""
    return sorted(reversed(viewer.layers), key=lambda layer: origin_of(layer) is not None)


def find(viewer: ViewerModel, name: str, source: Source | None = None) -> Layer | None:
    """Our latest layer of this name from this source, unless the user has renamed it."""
    for layer in reversed(viewer.layers):
        origin = origin_of(layer)
        if origin and (origin.wanted, origin.name, origin.source) == (name, layer.name, source):
            return layer
    return None


def show(
    viewer: ViewerModel,
    name: str,
    data: Any,
    kind: str = "image",
    *,
    result: Alignment | None = None,
    source: Source | None = None,
    select: bool = True,
    **attributes: Any,
) -> Layer:
    """Add a layer, or update the one that an earlier call added under this name from this source.

    Layers that the user made or renamed are never touched. `attributes` go to the layer's constructor,
    for instance `**placement(layer)`, `rgb=False` and `contrast_limits=(0, 1)`. A new layer becomes the
    selected one, unless `select` is False.
    """
    layer = find(viewer, name, source)
    if layer is not None and kind == "image" and _fits(layer, data, attributes.get("rgb", False)):
        layer.data = data
        for key in attributes.keys() - LOOK - {"rgb"}:
            if not _same(getattr(layer, key), attributes[key]):  # each change makes the viewer lay out again
                setattr(layer, key, attributes[key])
    else:
        old, layer = layer, Layer.create(data, {"name": name, **attributes}, kind)
        layer.metadata[KEY] = Origin(name, name, result, source)  # layer boxes look at it on insertion
        index = len(viewer.layers)
        if old is not None:
            index, layer.visible = viewer.layers.index(old), old.visible
            viewer.layers.remove(old)
        with nullcontext() if select else _selection_held(viewer):
            viewer.layers.insert(index, layer)
    layer.metadata[KEY] = Origin(name, layer.name, result, source)
    return layer


@contextmanager
def _selection_held(viewer: ViewerModel) -> Iterator[None]:
    """napari selects each layer that it is given, and swapping its controls in is a fifth of the cost."""
    selection = viewer.layers.selection
    before = list(selection)
    with selection.events.blocker_all():
        yield
        selection.clear()
        selection.update(before)


def set_visible(layer: Layer, visible: bool) -> None:
    """napari lays out the whole scene again even if nothing changes."""
    if layer.visible != visible:
        layer.visible = visible


def _same(now: Any, wanted: Any) -> bool:
    return bool(np.array_equal(getattr(now, "affine_matrix", now), wanted))


def _fits(layer: Any, data: Any, rgb: bool) -> bool:
    return isinstance(layer, Image) and (layer.data.ndim, layer.data.dtype, layer.rgb) == (
        data.ndim,
        data.dtype,
        rgb,
    )


def placement(
    layer: Layer, axes: Sequence[int | None] | None = None, origin: ArrayLike | None = None
) -> dict[str, Any]:
    """The attributes that put a new layer where `layer` is, in the same units.

    Args:
        layer: The layer to copy the calibration from.
        axes: For each axis of the new layer, the axis of `layer` that it matches, in order, or None for a
            new one. By default, all of them.
        origin: Where the new layer's first pixel lies, in the pixels of `layer`, along each new axis.
    """
    axes = range(layer.ndim) if axes is None else axes
    kept = [axis for axis in axes if axis is not None]
    new = [position for position, axis in enumerate(axes) if axis is None]
    whole = CompositeAffine(layer.scale, layer.translate, rotate=layer.rotate, shear=layer.shear)
    part = whole.set_slice(kept).expand_dims(new)
    return {
        "scale": part.scale,
        "translate": part(np.zeros(len(axes)) if origin is None else np.asarray(origin, float)),
        "rotate": part.rotate,
        "shear": part.shear,
        "affine": layer.affine.set_slice(kept).expand_dims(new).affine_matrix,
        "units": tuple("pixel" if axis is None else layer.units[axis] for axis in axes),
        "axis_labels": tuple(
            str(position - len(axes)) if axis is None else layer.axis_labels[axis]
            for position, axis in enumerate(axes)
        ),
    }


def to_world(place: dict[str, Any]) -> np.ndarray:
    """The homogeneous matrix from data to world coordinates, for what `placement` returned."""
    physical = CompositeAffine(
        place["scale"], place["translate"], rotate=place["rotate"], shear=place["shear"]
    )
    return place["affine"] @ physical.affine_matrix
