"""Cubic B-spline displacement fields, one for each image, on a shared grid of control points."""

from dataclasses import dataclass

import numpy as np

from .grid import Grid


def _weights(position: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The control points that reach each position, and their weights. The field is level past the ends."""
    if count == 1:
        return np.zeros((len(position), 1), int), np.ones((len(position), 1))
    position = np.clip(position, 1, count - 2)
    index = np.minimum(np.nan_to_num(position, nan=1).astype(int), count - 3)[:, None] + np.arange(-1, 3)
    distance = np.abs(position[:, None] - index)
    return index, ((2 - distance) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6


def separable(values: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
    """Apply one matrix along each of the last three axes."""
    z, y, x = (matrix.astype(values.dtype, copy=False) for matrix in matrices)
    values = (z @ values.reshape(*values.shape[:-2], -1)).reshape(*values.shape[:-3], -1, *values.shape[-2:])
    return y @ (values @ x.T)


@dataclass(frozen=True)
class Spline:
    coefficients: np.ndarray  # (K, 3, nz, ny, nx): the displacements of the control points, in pixels
    knots: Grid  # the control points, in the aligned frame

    def __getitem__(self, index: np.ndarray | slice) -> "Spline":
        return Spline(self.coefficients[index], self.knots)

    def _along(self, axis: int, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _weights(
            (coordinates - self.knots.origin[axis]) / self.knots.step[axis], self.knots.shape[axis]
        )

    def bases(self, grid: Grid) -> list[np.ndarray]:
        """For each axis, the (samples, control points) matrix of spline weights."""
        bases = [np.zeros(shape) for shape in zip(grid.shape, self.knots.shape, strict=True)]
        for axis, coordinates in enumerate(grid.axes()):
            np.put_along_axis(bases[axis], *self._along(axis, coordinates), axis=1)
        return bases

    def field(self, grid: Grid) -> np.ndarray:
        """The displacements on a grid, (K, 3, *grid.shape)."""
        return separable(self.coefficients.astype(np.float32), self.bases(grid))

    def at(self, index: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The displacement of image `index[n]` at `points[n]`, (n, 3)."""
        (z, wz), (y, wy), (x, wx) = (self._along(axis, points[:, axis]) for axis in range(3))
        near = self.coefficients[
            index[:, None, None, None], :, z[:, :, None, None], y[:, None, :, None], x[:, None, None, :]
        ]
        return np.einsum("nzyxd,nzyx->nd", near, np.einsum("nz,ny,nx->nzyx", wz, wy, wx))

    def jacobian(self, grid: Grid) -> np.ndarray:
        """∂(y + u(y))/∂y on a grid, as (3, 3, K, *grid.shape)."""
        columns = []
        for axis, step in enumerate(0.01 * np.eye(3)):
            ahead, behind = (
                self.bases(Grid(grid.shape, tuple(grid.origin + s), grid.step)) for s in (step, -step)
            )
            bases = self.bases(grid)
            bases[axis] = (ahead[axis] - behind[axis]) / 0.02
            columns.append(separable(self.coefficients.astype(np.float32), bases))
            columns[axis][:, axis] += 1
        return np.array(columns).transpose(2, 0, 1, 3, 4, 5)

    def determinant(self, grid: Grid) -> np.ndarray:
        """The local change of area or volume on a grid, (K, *grid.shape). It folds where this is negative."""
        (a, b, c), (d, e, f), (g, h, i) = self.jacobian(grid)
        return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)

    def undo(self, index: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The points y with y + u(y) = target, by Newton's method with a capped step."""
        points = targets - self.at(index, targets)
        reach, todo = min(self.knots.step[1:]) / 2, np.arange(len(points))
        for _ in range(60):
            here = self.at(index[todo], points[todo])
            miss = points[todo] + here - targets[todo]
            far = np.abs(miss).max(1, initial=0) > 1e-7
            todo, here, miss = todo[far], here[far], miss[far]
            if not len(todo):
                break
            slopes = [(self.at(index[todo], points[todo] + step) - here) / 1e-4 for step in 1e-4 * np.eye(3)]
            move = np.linalg.solve(np.eye(3) + np.stack(slopes, -1), miss[..., None])[..., 0]
            points[todo] -= move / np.maximum(1, np.abs(move).max(1, keepdims=True) / reach)
        return points
