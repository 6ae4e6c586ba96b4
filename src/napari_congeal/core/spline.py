"""Cubic B-spline displacement fields, one for each image, on a shared grid of control points."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import sparse

from .grid import Grid
from .jit import jit


def _weights(position: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The control points that reach each position, and their weights. The field is level past the ends."""
    if count == 1:
        return np.zeros((len(position), 1), int), np.ones((len(position), 1))
    position = np.clip(position, 1, count - 2)
    index = np.minimum(np.nan_to_num(position, nan=1).astype(int), count - 3)[:, None] + np.arange(-1, 3)
    distance = np.abs(position[:, None] - index)
    return index, ((2 - distance) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6


@jit
def _undo(
    coefficients: np.ndarray, index: np.ndarray, points: np.ndarray, step: np.ndarray,
    first: np.ndarray, taps: np.ndarray, slope: np.ndarray,
) -> None:  # fmt: skip
    """Solve y + u(y) = point in place, in units of the knots' `step`."""
    counts = coefficients.shape[2:]
    for n in range(len(points)):
        y, own = points[n], coefficients[index[n]]
        target = (y[0], y[1], y[2])
        for _ in range(60 if abs(y[0]) + abs(y[1]) + abs(y[2]) < np.inf else 0):
            for a in range(3):  # the weights of the four nearest knots, and their derivatives
                level = min(max(y[a], 1.0), counts[a] - 2.0)
                first[a] = max(min(int(level), counts[a] - 3) - 1, 0)
                for k in range(4):
                    offset = level - first[a] - k if counts[a] > 1 else 0.0
                    far, near = 2 - abs(offset), max(1 - abs(offset), 0.0)
                    taps[a, k, 0] = (far**3 - 4 * near**3) / 6 if counts[a] > 1 else 1.0
                    taps[a, k, 1] = np.sign(offset) * (4 * near**2 - far**2) / 2 * (level == y[a])
            z0, y0, x0 = first[0], first[1], first[2]
            p = q = r = 0.0
            for a in range(3):
                u = dz = dy = dx = 0.0
                for k in range(min(counts[0], 4)):
                    for j in range(4):
                        value = change = 0.0
                        for i in range(4):
                            value += own[a, z0 + k, y0 + j, x0 + i] * taps[2, i, 0]
                            change += own[a, z0 + k, y0 + j, x0 + i] * taps[2, i, 1]
                        u += value * taps[0, k, 0] * taps[1, j, 0]
                        dz += value * taps[0, k, 1] * taps[1, j, 0]
                        dy += value * taps[0, k, 0] * taps[1, j, 1]
                        dx += change * taps[0, k, 0] * taps[1, j, 0]
                slope[a, 0], slope[a, 1], slope[a, 2] = dz / step[a], dy / step[a], dx / step[a]
                slope[a, a] += 1
                p, q, r = q, r, y[a] + u / step[a] - target[a]
            if max(abs(p), abs(q), abs(r)) < 1e-10:
                break
            # Cramer's rule. Where a model's shape folds, a plain step towards the target stands in.
            a0, a1, a2, b0, b1, b2 = (
                slope[0, 0],
                slope[0, 1],
                slope[0, 2],
                slope[1, 0],
                slope[1, 1],
                slope[1, 2],
            )
            c0, c1, c2 = slope[2, 0], slope[2, 1], slope[2, 2]
            det = a0 * (b1 * c2 - b2 * c1) - a1 * (b0 * c2 - b2 * c0) + a2 * (b0 * c1 - b1 * c0)
            if det > 0.01:
                p, q, r = (
                    (p * (b1 * c2 - b2 * c1) - a1 * (q * c2 - b2 * r) + a2 * (q * c1 - b1 * r)) / det,
                    (a0 * (q * c2 - b2 * r) - p * (b0 * c2 - b2 * c0) + a2 * (b0 * r - q * c0)) / det,
                    (a0 * (b1 * r - q * c1) - a1 * (b0 * r - q * c0) + p * (b0 * c1 - b1 * c0)) / det,
                )
            cap = max(1.0, 2 * max(abs(p), abs(q), abs(r)))
            y[0], y[1], y[2] = y[0] - p / cap, y[1] - q / cap, y[2] - r / cap


def separable(values: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
    """Apply one matrix along each of the last three axes."""
    z, y, x = (matrix.astype(values.dtype, copy=False) for matrix in matrices)
    shape = values.shape
    values = values * z if z.size == 1 else z @ values.reshape(*shape[:-2], -1)
    return y @ (values.reshape(-1, shape[-1]) @ x.T).reshape(*shape[:-3], len(z), shape[-2], len(x))


def _along(knots: Grid, axis: int, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _weights((coordinates - knots.origin[axis]) / knots.step[axis], knots.shape[axis])


@lru_cache(64)
def bases(knots: Grid, grid: Grid) -> list[np.ndarray]:
    """For each axis, the (samples, control points) matrix of spline weights. They are shared: never write."""
    matrices = [np.zeros(shape) for shape in zip(grid.shape, knots.shape, strict=True)]
    for axis, coordinates in enumerate(grid.axes()):
        np.put_along_axis(matrices[axis], *_along(knots, axis, coordinates), axis=1)
    return matrices


@dataclass(frozen=True)
class Spline:
    coefficients: np.ndarray  # (K, 3, nz, ny, nx): the displacements of the control points, in pixels
    knots: Grid  # the control points, in the aligned frame

    def __getitem__(self, index: np.ndarray | slice) -> "Spline":
        return Spline(self.coefficients[index], self.knots)

    def bases(self, grid: Grid) -> list[np.ndarray]:
        return bases(self.knots, grid)

    def field(self, grid: Grid) -> np.ndarray:
        """The displacements on a grid, (K, 3, *grid.shape)."""
        return separable(self.coefficients.astype(np.float32), bases(self.knots, grid))

    def _near(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat indices of the control points that reach each of (n, 3) points, and their weights."""
        (z, wz), (y, wy), (x, wx) = (_along(self.knots, axis, points[:, axis]) for axis in range(3))
        index = np.ravel_multi_index(
            (z[:, :, None, None], y[:, None, :, None], x[:, None, None]), self.knots.shape
        )
        shape = len(points), math.prod(index.shape[1:])
        return index.reshape(shape), np.einsum("nz,ny,nx->nzyx", wz, wy, wx).reshape(shape)

    def at(self, index: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The displacement of image `index[n]` at `points[n]`, (n, 3)."""
        near, weights = self._near(points)
        flat = self.coefficients.reshape(len(self.coefficients), 3, -1)
        return np.einsum("nkd,nk->nd", flat[index[:, None], :, near], weights)

    def weights(self, points: np.ndarray) -> sparse.csr_array:
        """The matrix that takes any image's flat coefficients to its displacements at (n, 3) points."""
        near, weights = self._near(points)
        rows = np.arange(0, near.size + 1, near.shape[1])
        return sparse.csr_array(
            (weights.ravel(), near.ravel(), rows), (len(points), math.prod(self.knots.shape))
        )

    def determinant(self, grid: Grid) -> np.ndarray:
        """The local change of area or volume on a grid, (K, *grid.shape). It folds where this is negative."""
        axes, columns = range(int(self.knots.shape[0] == 1), 3), []
        moves = self.coefficients[:, axes].astype(np.float32)
        for n, axis in enumerate(axes):
            ahead, behind = (
                bases(self.knots, Grid(grid.shape, tuple(grid.origin + nudge * np.eye(3)[axis]), grid.step))[
                    axis
                ]
                for nudge in (0.01, -0.01)
            )
            weights = [
                (ahead - behind) / 0.02 if a == axis else w for a, w in enumerate(bases(self.knots, grid))
            ]
            columns.append(separable(moves, weights).swapaxes(0, 1))
            columns[n][n] += 1
        if len(columns) == 2:
            (a, b), (c, d) = columns
            return a * d - b * c
        (a, b, c), (d, e, f), (g, h, i) = columns
        return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)

    def undo(self, index: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The points y with y + u(y) = target, by Newton's method with a capped step."""
        step = np.array(self.knots.step, float)
        cells = np.ascontiguousarray((targets - self.knots.origin) / step)
        coefficients = np.ascontiguousarray(self.coefficients, float)
        scratch = np.empty(3, np.intp), np.empty((3, 4, 2)), np.empty((3, 3))
        _undo(coefficients, index.astype(np.intp), cells, step, *scratch)
        return cells * step + self.knots.origin
