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
        matrix = np.diag([*self.step, 1.0])
        matrix[:3, 3] = self.origin
        return matrix

    def axes(self) -> list[np.ndarray]:
        """The coordinates along each axis."""
        return [o + s * np.arange(n) for n, o, s in zip(self.shape, self.origin, self.step, strict=True)]

    def points(self) -> np.ndarray:
        """All samples as homogeneous rows, (n, 4)."""
        return np.stack(np.meshgrid(*self.axes(), [1.0], indexing="ij"), -1).reshape(-1, 4)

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
