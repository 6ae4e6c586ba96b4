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


def fill(mask: np.ndarray, vertices: np.ndarray) -> None:
    """Set the pixels in and on a polygon. Row by row: scikit-image tests every pixel, which takes seconds."""
    (y, x), (next_y, next_x) = vertices.T, np.roll(vertices, -1, axis=0).T
    rows = np.arange(max(0, np.ceil(y.min())), min(len(mask) - 1, y.max()) + 0.5).astype(int)[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = x + (rows - y) * (next_x - x) / (next_y - y)
    for side in (np.greater, np.greater_equal):  # a level edge belongs to the inside, be that above or below
        ends = np.sort(np.where(side(y, rows) != side(next_y, rows), crossings, np.inf), axis=1)
        row, column = np.nonzero(np.isfinite(ends))
        first, last = ends[row, column].reshape(-1, 2).T
        spans = np.array([rows[row[::2], 0], np.ceil(first - 1e-9), np.floor(last + 1e-9) + 1])
        for at, start, stop in spans.clip(0).astype(int).T.tolist():
            mask[at, start:stop] = True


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
        outlines.append(outline)
        kinds.append(kind)
    if outlines:  # all in one call, which has a price of its own
        outlines = np.split(move(np.vstack(outlines)), np.cumsum([len(each) for each in outlines])[:-1])
    for corners, moved in zip(layer.data, outlines, strict=True):
        # napari shows a shape only if it lies in one plane, which a turn in 3-D would tilt it out of.
        flat = np.flatnonzero(np.ptp(corners[:, :-2], axis=0) == 0)
        moved[:, flat] = moved[:, flat].mean(axis=0)
    return outlines, kinds


def _subdivide(corners: np.ndarray, closed: bool) -> np.ndarray:
    """The same outline with a vertex about every 1% of its length, so that its edges can bend."""
    path = np.vstack([corners, corners[:1]]) if closed else corners
    lengths = np.linalg.norm(np.diff(path, axis=0), axis=1)
    counts = np.ceil(100 * lengths / (lengths.sum() or 1)).astype(int).clip(1)
    edges = [np.linspace(a, b, n, endpoint=False) for a, b, n in zip(path, path[1:], counts, strict=False)]
    return np.vstack(edges if closed else [*edges, path[-1]])
