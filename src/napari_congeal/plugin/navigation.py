"""Between an image's number in a stack and the position of the viewer's slider."""

import numpy as np
from napari.components import ViewerModel

from napari_congeal.plugin.layers import to_world
from napari_congeal.plugin.source import Source


def _slider(viewer: ViewerModel, source: Source) -> tuple[int, float, float]:
    """The viewer's axis along the stack, where its first image lies, and the step to the next."""
    axes = source.shown_axes
    along = axes.index("T")
    matrix = to_world(source.placement(axes))
    return viewer.dims.ndim - len(axes) + along, matrix[along, -1], matrix[along, along]


def current_image(viewer: ViewerModel, source: Source) -> int:
    """The number of the image in view, counted from 0."""
    axis, first, step = _slider(viewer, source)
    position = viewer.dims.point[axis] if 0 <= axis < len(viewer.dims.point) else first
    return int(np.clip(round((position - first) / step), 0, source.layout.size("T") - 1))


def go_to_image(viewer: ViewerModel, source: Source, index: int) -> None:
    """Move the viewer's slider to an image."""
    axis, first, step = _slider(viewer, source)
    viewer.dims.set_point(axis, first + index * step)
