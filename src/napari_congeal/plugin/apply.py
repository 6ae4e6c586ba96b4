"""Moves other layers with an alignment, into the aligned frame or back out of it."""

from __future__ import annotations

from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Image, Labels, Layer, Points, Shapes, Tracks

from napari_congeal.core.parallel import drain
from napari_congeal.plugin.align import require_alignment
from napari_congeal.plugin.layers import origin_of, placement, show, to_world
from napari_congeal.plugin.shapes import move_shapes
from napari_congeal.plugin.source import Source, named_axes, pixels

if TYPE_CHECKING:
    from collections.abc import Callable

    from napari.components import ViewerModel

    from napari_congeal import Alignment

MOVABLE = (Image, Labels, Points, Shapes, Tracks)


def apply_to_layer(
    viewer: ViewerModel,
    alignment: Alignment | Layer,
    layer: Layer,
    *,
    inverse: bool = False,
    order: int = 3,
    axes: str | None = None,
) -> Layer:
    """Add a copy of a layer that has moved with the images: "NAME aligned", or "NAME unaligned".

    Args:
        viewer: A `napari.Viewer`, or a `ViewerModel` with no window.
        alignment: A result, or any layer that holds one.
        layer: An Image, Labels, Points, Shapes or Tracks layer, with the stack's axis T.
        inverse: Go from the aligned frame back to each image's own.
        order: For an Image: 0 (nearest), 1 (linear) or 3 (cubic). Labels keep their ids exactly.
        axes: The letters of the layer's axes, if they are not the stack's.

    Returns:
        The new layer, or the updated one if this is a second call.

    Examples:
        >>> from napari.components import ViewerModel
        >>> from napari_congeal import datasets, plugin
        >>> viewer = ViewerModel()
        >>> result = plugin.align_layer(viewer, viewer.add_image(datasets.drifting_micrograph(6, 64).data))
        >>> spots = viewer.add_points([[0, 20, 30], [5, 22, 27]], name="spots")
        >>> apply_to_layer(viewer, result, spots).name
        'spots aligned'
    """
    return drain(apply_steps(viewer, alignment, layer, inverse=inverse, order=order, axes=axes))()


def apply_steps(
    viewer: ViewerModel,
    alignment: Alignment | Layer,
    layer: Any,
    *,
    inverse: bool,
    order: int,
    axes: str | None,
) -> Generator[Any, None, Callable[[], Layer]]:
    """The work of `apply_to_layer`, as a generator of progress. It returns the call that shows the layer."""
    if not isinstance(layer, MOVABLE):
        raise TypeError("Choose an Image, Labels, Points, Shapes or Tracks layer to move.")
    result = require_alignment(alignment) if isinstance(alignment, Layer) else alignment
    source = _source_of(viewer, result)
    axes = axes.strip().upper() if axes else _axes_of(layer, result, source)
    corner = dict(zip("ZYX", result.grid.origin, strict=True))
    offset = np.array([corner.get(letter, 0.0) for letter in axes[: layer.ndim]])
    data, attributes, kind = layer.as_layer_data_tuple()
    if isinstance(layer, Image | Labels):
        order = order if isinstance(layer, Image) else 0
        data = yield from result.transforms.apply_steps(pixels(layer), order, axes, inverse)
        keys = ("colormap", "opacity", "blending", "contrast_limits", "gamma", "rgb")
        attributes = {key: attributes[key] for key in keys if key in attributes}
    else:
        if len(axes) != layer.ndim or not set("TYX") <= set(axes):
            raise ValueError(f"Name the {layer.ndim} axes of {layer.name!r}, with T, Y and X; not {axes!r}.")
        # Annotations lie over the images in the world, though they may have a scale of their own.
        to_pixels = np.eye(layer.ndim + 1)
        if source is not None:
            frame = source.placement(axes, result.grid.origin if inverse else (0, 0, 0))
            to_pixels = np.linalg.inv(to_world(frame)) @ to_world(placement(layer))
        offset = np.linalg.solve(to_pixels[:-1, :-1], offset)
        move = partial(_move, result, axes, to_pixels, inverse)
        if isinstance(layer, Shapes):
            data, attributes["shape_type"] = move_shapes(layer, move, result.settings.transform)
        else:  # a track's rows begin with its id
            data = np.hstack([data[:, : -layer.ndim], move(data[:, -layer.ndim :])])
        if len(set(map(id, attributes.get("symbol", ())))) == 1:  # or napari looks each point's up in turn
            attributes["symbol"] = attributes["symbol"][0]
        del attributes["name"], attributes["metadata"]
    attributes |= placement(layer, origin=-offset if inverse else offset) | {"visible": True}
    name = f"{layer.name} {'unaligned' if inverse else 'aligned'}"
    return partial(show, viewer, name, data, kind, **attributes)


def _source_of(viewer: ViewerModel, result: Alignment) -> Source | None:
    for origin in map(origin_of, viewer.layers):
        if origin and origin.source and origin.result and origin.result.solution is result.solution:
            return origin.source
    return None


def _axes_of(layer: Any, result: Alignment, source: Source | None) -> str:
    """The stack's axes, or failing that the stack's without its channels, whichever the layer has."""
    colour = getattr(layer, "rgb", False)
    plain = "".join(letter for letter in result.axes if letter not in "CS")
    named = named_axes(layer) if isinstance(layer, Image | Labels) else None
    for axes in (plain, named, source and source.shown_axes, result.axes):
        if axes and len(axes) == layer.ndim and "T" in axes:
            return axes + ("S" if "C" in axes else "C") * colour
    raise ValueError(
        f"{layer.name!r} has {layer.ndim} axes, but the alignment is for {plain}, with T along the stack. "
        "Choose a layer that has those axes, or name the layer's own."
    )


def _move(
    result: Alignment, axes: str, to_pixels: np.ndarray, inverse: bool, points: np.ndarray
) -> np.ndarray:
    """Rows in a layer's own coordinates, moved. Only their spatial columns change."""
    linear, shift = to_pixels[:-1, :-1], to_pixels[:-1, -1]
    before = points @ linear.T + shift
    columns = [axes.index(letter) for letter in result.axes if letter in "ZYX" and letter in axes]
    rows = np.column_stack([before[:, axes.index("T")].round(), before[:, columns]])
    step = np.zeros(before.shape)
    step[:, columns] = result.transforms.map_points(rows, inverse=inverse)[:, 1:] - before[:, columns]
    return points + np.linalg.solve(linear, step.T).T
