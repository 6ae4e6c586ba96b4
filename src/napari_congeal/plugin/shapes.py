"""The outlines of a Shapes layer, as polygons that can be filled or bent."""

from collections.abc import Callable

import numpy as np
from napari.layers import Shapes

OPEN = ("line", "path")


def polygon(corners: np.ndarray, kind: str) -> np.ndarray:
    """A shape's vertices. napari stores an ellipse as the corners of its box."""
    if kind != "ellipse":
        return corners
    turn = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    radii = (corners[[1, 3]] - corners[0]) / 2
    return corners.mean(axis=0) + np.column_stack([np.cos(turn), np.sin(turn)]) @ radii


def move_shapes(layer: Shapes, move: Callable, transform: str) -> tuple[list[np.ndarray], list[str]]:
    """Shapes stay what they are while the warp keeps angles, and otherwise become polygons and paths."""
    outlines, kinds = [], []
    for corners, kind in zip(layer.data, layer.shape_type, strict=True):
        outline = corners
        if transform in ("affine", "bspline"):
            outline = polygon(corners, kind)
            if transform == "bspline" and kind != "ellipse":
                outline = _subdivide(corners, closed=kind not in OPEN)
            kind = "path" if kind in OPEN else "polygon"
        moved = move(outline)
        # napari shows a shape only if it lies in one plane, which a turn in 3-D would tilt it out of.
        flat = np.flatnonzero(np.ptp(corners[:, :-2], axis=0) == 0)
        moved[:, flat] = moved[:, flat].mean(axis=0)
        outlines.append(moved)
        kinds.append(kind)
    return outlines, kinds


def _subdivide(corners: np.ndarray, closed: bool) -> np.ndarray:
    """The same outline with a vertex about every 1% of its length, so that its edges can bend."""
    path = np.vstack([corners, corners[:1]]) if closed else corners
    lengths = np.linalg.norm(np.diff(path, axis=0), axis=1)
    counts = np.ceil(100 * lengths / (lengths.sum() or 1)).astype(int).clip(1)
    edges = [np.linspace(a, b, n, endpoint=False) for a, b, n in zip(path, path[1:], counts, strict=False)]
    return np.vstack(edges if closed else [*edges, path[-1]])
