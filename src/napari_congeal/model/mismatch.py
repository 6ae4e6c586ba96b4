"""How far a model's drawing is from an image, and which way its weights and pose should move.

Texture and shape are linear in the weights. So for a whole block of images the error takes a few matrix
products and one resampling, and its gradient their transposes: no step forms a Jacobian.
"""

import math
from typing import Any

import numpy as np

from napari_congeal.core.grid import Grid
from napari_congeal.core.jit import inlined, jit
from napari_congeal.core.resample import Sampler
from napari_congeal.core.simd import WIDTH, delayed, if_less, load_some, ramp, spread, store_some, total
from napari_congeal.core.spline import separable
from napari_congeal.model.frame import Frame

_SAMPLES = 2**14  # at least so many go into the first guess at the Hessian


class Mismatch:
    """A model on the lattice of one level of a pyramid.

    Args:
        frame: The model's frame.
        grid: The lattice.
        shapes: (1 + m, 3 * knots): the mean, then the modes.
        textures: (1 + m, C, *grid.shape), likewise.
        coverage: (C, *grid.shape): the share of images that see each sample.
        span: (C,): the range of each channel.

    Attributes:
        inverse_hessian: That of Gauss-Newton at the mean, in the weights and then the pose.
    """

    def __init__(
        self, frame: Frame, grid: Grid, shapes: np.ndarray, textures: np.ndarray, coverage: np.ndarray,
        span: np.ndarray,
    ) -> None:  # fmt: skip
        self.grid, self.knots, self.emphasis = grid, frame.knots, (1 / span**2).astype(np.float32)
        self.axes, self.generators, self.textures = (
            frame.axes,
            frame.pose_generators,
            textures.reshape(len(shapes), -1),
        )
        self.bases = [basis.astype(np.float32) for basis in frame.spline(shapes).bases(grid)]
        # A B-spline reproduces affine maps, so poses act on its control points: (1 + m, 4, knots).
        self.points = np.pad(shapes.reshape(len(shapes), 3, -1), ((0, 0), (0, 1), (0, 0)))
        self.points[0] += frame.knots.points().T

        stride = max(1, int((math.prod(grid.shape) / _SAMPLES) ** (1 / len(self.axes))))
        some = np.s_[..., ::stride, ::stride, ::stride]
        slopes = np.array([np.gradient(textures[0], grid.step[a], axis=a - 3)[some] for a in self.axes])
        moves = np.concatenate([self.points[1:], self.generators @ self.points[0]])[:, self.axes]
        moves = separable(self._on_knots(moves), [basis[::stride] for basis in self.bases])
        jacobian = np.einsum("dc...,pd...->pc...", slopes, moves)
        jacobian[: len(shapes) - 1] -= textures[1:][some]
        jacobian *= np.sqrt(coverage[some] * self.emphasis[:, None, None, None])
        jacobian = jacobian.reshape(len(moves), -1)
        normal = (jacobian @ jacobian.T).astype(float) / coverage[some].sum()
        self.inverse_hessian = np.linalg.inv(normal + np.diag(1e-3 * normal.diagonal() + 1e-12))

    def __call__(
        self, images: Sampler, weights: np.ndarray, poses: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each image's mean squared error (B,), and half its gradient in the weights and then the pose.

        `poses` lead to the samples of `images`. An image that the model does not touch has infinite error.
        """
        count, weights = len(weights), np.column_stack([np.ones(len(weights)), weights])
        points = np.tensordot(weights, self.points, 1)
        bent = separable(self._on_knots(poses[:, :3] @ points), self.bases)
        residual = images(np.zeros_like(poses), self.grid.shape, bent)
        force, sums = np.empty((count, len(self.axes), *self.grid.shape), np.float32), np.zeros((count, 2))
        textures = weights.astype(np.float32) @ self.textures
        _weigh(residual, textures, bent, self.emphasis, self.grid.step, force, sums)
        pulls = separable(force, [basis.T for basis in self.bases]).reshape(count, len(self.axes), -1)
        pulls = poses[:, self.axes].swapaxes(1, 2) @ pulls
        gradient = np.hstack([
            pulls.reshape(count, -1) @ self.points[1:].reshape(len(self.points) - 1, -1).T
            - residual.reshape(count, -1) @ self.textures[1:].T,
            np.einsum("bij,pij->bp", pulls @ points.swapaxes(1, 2), self.generators),
        ])  # fmt: skip
        area = np.maximum(sums[:, 1:], 1e-30)
        return np.where(sums[:, 1] > 0, sums[:, 0] / area[:, 0], np.inf), gradient / area

    def _on_knots(self, points: np.ndarray) -> np.ndarray:
        return points.astype(np.float32).reshape(*points.shape[:2], *self.knots.shape)


@inlined
def _slope(values: np.ndarray, at: int, count: int, z: tuple, y: tuple, x: tuple) -> tuple[Any, Any, Any]:
    """Central differences of a vector in a flat array, with `count` values left in its row.

    z and y give their two neighbours' offsets, and x which lanes have each. All end in 1 / their gap.
    """
    here = load_some(values, at, count, 0)
    before = if_less(0, x[0], load_some(values, at - 1, count, 0) if at else delayed(here), here)
    after = if_less(0, x[1], load_some(values, at + 1, count - 1, 0), here)
    return (
        (load_some(values, at + z[1], count, 0) - load_some(values, at + z[0], count, 0)) * z[2],
        (load_some(values, at + y[1], count, 0) - load_some(values, at + y[0], count, 0)) * y[2],
        (after - before) * x[2],
    )


@inlined
def _neighbours(index: int, size: int, stride: int, step: float) -> tuple[int, int, float]:
    before, after = int(index > 0), int(index < size - 1)
    return -stride * before, stride * after, 1 / (step * max(before + after, 1))


@jit
def _weigh(
    images: np.ndarray, textures: np.ndarray, bent: np.ndarray, weights: np.ndarray, step: tuple,
    force: np.ndarray, sums: np.ndarray,
) -> None:  # fmt: skip
    """Turn sampled `images` into weighted residuals, and find the `force` that they put on each `bent` point.

    A sample counts by the area that it covers in its image, which makes the error that image's own.
    `sums` gets each image's squared error and area.
    """
    channels, depth, height, width = images.shape[1:]
    size, zero = depth * height * width, spread(0, WIDTH)
    for i in range(len(images)):
        image, texture, points, out = images[i], textures[i], bent[i], force[i]
        last = out.size - size
        for row in range(depth * height):
            z = _neighbours(row // height, depth, height * width, step[0])
            y = _neighbours(row % height, height, width, step[1])
            error = covered = zero
            for column in range(0, width, WIDTH):
                at, count, before = row * width + column, width - column, min(ramp() + column, 1)
                after = min(count - 1 - ramp(), 1)
                x = before, after, 1 / (step[2] * max(before + after, 1))
                a0, a1, a2 = _slope(points, at, count, z, y, x) if depth > 1 else (zero + 1, zero, zero)
                b0, b1, b2 = _slope(points, size + at, count, z, y, x)
                c0, c1, c2 = _slope(points, 2 * size + at, count, z, y, x)
                volume = a0 * (b1 * c2 - b2 * c1) + a1 * (b2 * c0 - b0 * c2) + a2 * (b0 * c1 - b1 * c0)
                area, p, q, r = abs(volume), zero, zero, zero
                for c in range(channels):
                    k = c * size + at
                    residual = load_some(image, k, count, np.nan) - load_some(texture, k, count, 0)
                    covered += if_less(abs(residual), np.inf, area, 0)
                    residual = if_less(abs(residual), np.inf, residual, 0)
                    pull = residual * weights[c]
                    store_some(image, k, pull * area, count)
                    error, pull = error + pull * area * residual, if_less(0, volume, pull, 0 - pull)
                    dz, dy, dx = _slope(texture, k, count, z, y, x)
                    p, q, r = p + pull * dz, q + pull * dy, r + pull * dx
                # The gradient after bending is ∇g (∂bent/∂y)⁻¹: Cramer's rule, whose denominator is the area.
                if depth > 1:
                    deep = p * (b1 * c2 - b2 * c1) + q * (b2 * c0 - b0 * c2) + r * (b0 * c1 - b1 * c0)
                    store_some(out, at, deep, count)
                down = a0 * (q * c2 - r * c1) + a1 * (r * c0 - p * c2) + a2 * (p * c1 - q * c0)
                across = a0 * (b1 * r - b2 * q) + a1 * (b2 * p - b0 * r) + a2 * (b0 * q - b1 * p)
                store_some(out, last - size + at, down, count)
                store_some(out, last + at, across, count)
            sums[i, 0] += total(error)
            sums[i, 1] += total(covered)
