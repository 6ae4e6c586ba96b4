"""A Labels or Shapes layer, read as the mask of the pixels that count."""

from typing import Any

import numpy as np
from napari.layers import Labels, Shapes

from napari_congeal.core.source import is_lazy
from napari_congeal.plugin.shapes import OPEN, fill, polygon
from napari_congeal.plugin.source import Source, pixels


def mask_from(layer: Labels | Shapes, source: Source) -> Any:
    """True inside the labels or shapes. What is drawn on one image, plane or channel alone holds for all."""
    layout = source.layout
    if isinstance(layer, Shapes):
        axes, mask = _rasterised(layer, source)
    elif is_lazy(labels := pixels(layer)):
        return labels  # too large to have been painted by hand, and anything but 0 counts as True
    else:
        axes, mask = layout.part(labels.shape).axes, labels != 0
    if not mask.any():
        raise ValueError(f"The mask {layer.name!r} is empty. Draw over the part of the image to align on.")
    for axis, letter in enumerate(axes):
        others = tuple(other for other in range(mask.ndim) if other != axis)
        if letter not in "YX" and mask.any(axis=others).sum() == 1:
            mask = mask.any(axis=axis, keepdims=True)
    sizes = dict(zip(axes, mask.shape, strict=True))
    full = [letter for letter in layout.axes if letter != "T" or sizes.get("T", 1) > 1]
    return np.broadcast_to(mask.reshape([sizes.get(a, 1) for a in full]), [layout.size(a) for a in full])


def _rasterised(shapes: Shapes, source: Source) -> tuple[str, Any]:
    """Rasterise a plane at a time: napari's own n-D rasters take 8 bytes for each pixel of the stack."""
    layout, image, axes = source.layout, source.layers[0], source.shown_axes
    axes = axes[-min(shapes.ndim, image.ndim) :]
    if not axes.endswith("YX"):
        raise ValueError("Shapes can mask only a stack whose last axes are Y and X. Use a Labels layer.")
    padding = np.zeros(image.ndim)
    outlines = [
        np.array([image.world_to_data((*padding, *shapes.data_to_world(v)))[-len(axes) :] for v in outline])
        for outline in shapes.data
    ]
    sizes = np.array([layout.size(letter) for letter in axes])
    planes = np.reshape([outline[0, :-2] for outline in outlines], (len(outlines), len(axes) - 2))
    spread = np.where((planes == planes[:1]).all(axis=0), 1, sizes[:-2])
    mask = np.zeros((*spread, *sizes[-2:]), bool)
    for outline, kind, plane in zip(outlines, shapes.shape_type, planes, strict=True):
        where = tuple(plane.round().astype(int).clip(0, spread - 1))
        if kind not in OPEN:
            fill(mask[where], polygon(outline[:, -2:], kind))
    return axes, mask
