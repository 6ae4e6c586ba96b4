"""Aligns the point sets of a Points layer."""

from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer, Points

from napari_congeal.core.points import PointAlignment, align_points
from napari_congeal.plugin.layers import placement, show


def align_points_layer(viewer: ViewerModel, layer: Points, *args: Any, **options: Any) -> PointAlignment:
    """Align the sets along a Points layer's first axis, and add or update "NAME aligned".

    Further arguments are those of `napari_congeal.align_points`. The points keep their features and looks.

    Examples:
        >>> viewer = ViewerModel()
        >>> layer = viewer.add_points([[0, 2, 2], [0, 9, 4], [1, 4, 2], [1, 11, 4]], name="beads")
        >>> result = align_points_layer(viewer, layer)
        >>> viewer.layers["beads aligned"].data[:, 1].round(2).tolist()
        [3.0, 10.0, 3.0, 10.0]
    """
    result = align_points(rows_of(layer), *args, **options)
    show_points(viewer, layer, result)
    return result


def _stretch(layer: Points) -> Any:
    """Rigid motion is rigid in the world, so pixels are made square first."""
    sizes = abs(layer.scale[1:])
    return [1, *sizes / sizes.min()]


def rows_of(layer: Points) -> Any:
    """The layer's points, in units of its smallest pixel side."""
    if not isinstance(layer, Points):
        raise TypeError("Choose a Points layer whose first axis counts the sets, such as time.")
    if not len(layer.data):
        raise ValueError(f"{layer.name!r} has no points. Add some at two or more time points.")
    return layer.data * _stretch(layer)


def show_points(viewer: ViewerModel, layer: Points, result: PointAlignment) -> Layer:
    """Add the aligned points over the original ones, which are hidden."""
    if len(layer.data) != len(result.aligned):
        raise ValueError(f"Points were added to or removed from {layer.name!r} meanwhile. Run it again.")
    looks = {name: getattr(layer, name).copy() for name in ("features", "size", "face_color", "symbol")}
    points = result.aligned / _stretch(layer)
    shown = show(viewer, f"{layer.name} aligned", points, "points", **placement(layer), **looks)
    layer.visible = False
    return shown
