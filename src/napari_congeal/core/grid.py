"""Regular lattices of sample points."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Grid:
    """Sample j lies at `origin + j * step`, in pixels of the full-size frame, in (z, y, x) order."""

    shape: tuple[int, ...]
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    step: tuple[float, ...] = (1.0, 1.0, 1.0)

    @property
    def ndim(self) -> int:
        """The number of axes that have an extent."""
        return sum(size > 1 for size in self.shape)

    @property
    def free(self) -> list[int]:
        """The axes along which an image of this shape can show motion. A few planes cannot, along z."""
        return [axis for axis, least in enumerate((5, 2, 2)) if self.shape[axis] >= least]

    @property
    def matrix(self) -> np.ndarray:
        """The (4, 4) map from sample indices to coordinates."""
        (a, b, c), (z, y, x) = self.step, self.origin
        return np.array([a, 0, 0, z, 0, b, 0, y, 0, 0, c, x, 0, 0, 0, 1], float).reshape(4, 4)

    @property
    def inverse(self) -> np.ndarray:
        """The (4, 4) map from coordinates to sample indices."""
        origin = tuple(-o / s for o, s in zip(self.origin, self.step, strict=True))
        return Grid(self.shape, origin, tuple(1 / s for s in self.step)).matrix

    @property
    def middle(self) -> np.ndarray:
        """The centre as a homogeneous row."""
        return np.array(
            [*(o + s * (n - 1) / 2 for n, o, s in zip(self.shape, self.origin, self.step, strict=True)), 1]
        )

    def axes(self) -> list[np.ndarray]:
        """The coordinates along each axis."""
        return [o + s * np.arange(n) for n, o, s in zip(self.shape, self.origin, self.step, strict=True)]

    def points(self) -> np.ndarray:
        """All samples as homogeneous rows, (n, 4)."""
        points, (z, y, x) = np.ones((*self.shape, 4)), self.axes()
        points[..., 0], points[..., 1], points[..., 2] = z[:, None, None], y[:, None], x
        return points.reshape(-1, 4)

    def corners(self) -> np.ndarray:
        """The eight corner samples as homogeneous rows."""
        extent = tuple((n - 1) * s for n, s in zip(self.shape, self.step, strict=True))
        return Grid((2, 2, 2), self.origin, extent).points()

    def binned(self, factors: tuple[int, ...]) -> "Grid":
        """The centres of boxes of `factors` samples; the last box may be partial."""
        return Grid(
            tuple(-(-n // f) for n, f in zip(self.shape, factors, strict=True)),
            tuple(o + s * (f - 1) / 2 for o, s, f in zip(self.origin, self.step, factors, strict=True)),
            tuple(s * f for s, f in zip(self.step, factors, strict=True)),
        )
