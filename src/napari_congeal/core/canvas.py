"""The part of the aligned frame that the outputs show."""

import numpy as np

from .grid import Grid
from .warps import Warps


def canvas_of(kind: str, warps: Warps, sizes: np.ndarray) -> Grid | None:
    """The grid that holds all images ("full") or that they all cover ("crop"), if there is one.

    `sizes` gives each image's (Z, Y, X). The grid's origin is whole, so a pinned image is not resampled.
    """
    unit = _surface(33 if warps.spline else 3, flat=sizes[:, 0].max() == 1)
    index = np.repeat(np.arange(len(warps)), len(unit))
    outlines = warps.to_aligned(index, (unit * sizes[:, None] - 0.5).reshape(-1, 3)).reshape(
        len(warps), -1, 3
    )
    lows, highs = np.ceil(outlines.min(axis=1) - 1e-6), np.floor(outlines.max(axis=1) + 1e-6)
    if kind == "full":
        return _between(lows.min(axis=0), highs.max(axis=0))
    # Start from the overlap of the bounding boxes, and keep pulling in the point that sticks out most.
    box = np.array([lows.max(axis=0), highs.min(axis=0)])
    margin = 0.1 if warps.spline else 1e-3  # a spline may bulge between the points that are tried
    while (box[0] <= box[1]).all():
        points = np.tile(box[0] + unit * (box[1] - box[0]), (len(warps), 1))
        beyond = warps.to_image(index, points).reshape(len(warps), -1, 3) - (sizes[:, None] - 1) / 2
        excess = np.abs(beyond) - sizes[:, None] / 2 + margin
        image, point, edge = worst = np.unravel_index(excess.argmax(), excess.shape)
        if excess[worst] <= 0:
            return _between(*box)
        # Of the faces that it lies on, move the one that gains most for the area that is lost.
        outward = np.sign(beyond[worst]) * warps.matrices[image, edge, :3] * (box[1] - box[0] + 1)
        gains = np.where([unit[point] == 0, unit[point] == 1], [-outward, outward], -np.inf)
        side, axis = divmod(gains.argmax(), 3)
        box[side, axis] += (1 - 2 * side) * max(1, excess[worst] // 4)
    return None


def _surface(count: int, flat: bool) -> np.ndarray:
    """Points on the faces of the unit cube, or on the sides of the square at its middle."""
    count = count if flat else min(count, 17)
    steps = np.linspace(0, 1, count)
    points = np.stack(np.meshgrid([0.5] if flat else steps, steps, steps), -1).reshape(-1, 3)
    return points[(points % 1 == 0).any(axis=1)]


def _between(low: np.ndarray, high: np.ndarray) -> Grid:
    return Grid(tuple((high - low + 1).astype(int).tolist()), tuple((low + 0.0).tolist()))
