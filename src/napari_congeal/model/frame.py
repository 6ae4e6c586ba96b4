"""Shape without landmarks: a warp is a similarity pose and a displaced grid of control points."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from napari_congeal.core.gaps import fill, has_gaps
from napari_congeal.core.grid import Grid
from napari_congeal.core.result import Alignment
from napari_congeal.core.spline import Spline, separable
from napari_congeal.core.warps import Warps

_MARGIN = 1 / 8  # specimens reach beyond the mean pose's frame
_RIDGE = 1e-3  # of the mean: keeps W_s invertible where the images are blank


@dataclass(frozen=True)
class Frame:
    """Where a model lives, in the aligned frame.

    Attributes:
        shape: (Z, Y, X) of the images.
        grid: The texture's pixels: that shape with a margin.
        knots: The control points, which support a B-spline over all of `grid`.
        spacing: (3,) relative pixel sizes, in which a pose is a similarity.
    """

    shape: tuple[int, ...]
    grid: Grid
    knots: Grid
    spacing: np.ndarray

    @classmethod
    def of(cls, alignment: Alignment) -> "Frame":
        """The frame whose knots continue those of an alignment's warps."""
        shape, warps, spacing = (
            alignment.layout.inner[2:],
            alignment.solution.warps,
            alignment.settings.spacing,
        )
        size = np.array(shape)
        moves = size > 1
        margin = np.where(moves, np.ceil(size * _MARGIN), 0).astype(int)
        if warps.spline is None:
            origin, step = np.zeros(3), np.where(moves, size / 8, 1)
        else:
            origin, step = np.array(warps.spline.knots.origin), np.array(warps.spline.knots.step)
        first = np.where(moves, np.floor((-margin - origin) / step) - 1, 0)
        last = np.where(moves, np.ceil((size - 1 + margin - origin) / step) + 1, 0)
        count = (last - first + 1).astype(int)
        sizes = np.array((1.0, 1.0, 1.0, *(spacing or ()))[-3:])
        return cls(
            tuple(shape),
            Grid(tuple((size + 2 * margin).tolist()), tuple((-margin).tolist())),
            Grid(tuple(count.tolist()), tuple((origin + first * step).tolist()), tuple(step.tolist())),
            sizes / sizes[-1],
        )

    @property
    def axes(self) -> list[int]:
        """The axes, of (z, y, x), along which images move."""
        return [0, 1, 2] if self.shape[0] > 1 else [1, 2]

    @cached_property
    def points(self) -> np.ndarray:
        """(3, knots): the control points at rest."""
        return self.knots.points().T[:3]

    def warps(self, poses: np.ndarray, shapes: np.ndarray) -> Warps:
        """Warps from poses (B, 4, 4) and displacements of the control points (B, 3 * knots)."""
        return Warps(poses, self.spline(shapes))

    def spline(self, shapes: np.ndarray) -> Spline:
        """The displacements (B, 3 * knots) as a B-spline."""
        return Spline(np.ascontiguousarray(shapes.reshape(-1, 3, *self.knots.shape), float), self.knots)

    def adopt(self, warps: Warps) -> Warps:
        """The same warps on this frame's knots; the outermost displacements continue into the margin."""
        if warps.spline is None:
            return self.warps(warps.matrices, np.zeros((len(warps), self.points.size)))
        own, coefficients = warps.spline.knots, warps.spline.coefficients
        for axis in range(3):
            first = round((self.knots.origin[axis] - own.origin[axis]) / own.step[axis])
            coefficients = coefficients.take(first + np.arange(self.knots.shape[axis]), axis + 2, mode="clip")
        return self.warps(warps.matrices, coefficients)

    def split(self, warps: Warps, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Poses and shapes of adopted warps, by Procrustes with `weights` (knots,) that sum to 1.

        A B-spline reproduces affine maps, so `self.warps(poses, shapes)` is the very same warp.
        """
        assert warps.spline is not None
        axes, size = self.axes, self.spacing[self.axes, None]
        bent = self.points + warps.spline.coefficients.reshape(len(warps), 3, -1)
        moved = warps.matrices[:, :3, :3] @ bent + warps.matrices[:, :3, 3:]
        rest = (self.points - (self.points @ weights)[:, None])[axes] * size
        left, stretch, right = np.linalg.svd((moved[:, axes] * size * weights) @ rest.T)
        mirrored = np.linalg.det(left @ right) < 0
        left[mirrored, :, -1] *= -1
        stretch[mirrored, -1] *= -1
        scale = stretch.sum(1) / (rest**2 @ weights).sum()
        poses = np.tile(np.eye(4), (len(warps), 1, 1))
        poses[:, axes[0] : 3, axes[0] : 3] = scale[:, None, None] * (left @ right) * size.T / size
        poses[:, :3, 3] = moved @ weights - poses[:, :3, :3] @ (self.points @ weights)
        shapes = np.linalg.solve(poses[:, :3, :3], moved - poses[:, :3, 3:]) - self.points
        return poses, shapes.reshape(len(warps), -1)

    @cached_property
    def pose_generators(self) -> np.ndarray:
        """(p, 4, 4): the shifts, the turns and the zoom about the centre, as matrix logarithms."""
        unit = np.eye(4)
        shifts = [np.outer(unit[a], unit[3]) for a in self.axes]
        ratio = self.spacing / self.spacing[:, None]
        turns = [
            np.outer(unit[a], unit[b]) * ratio[a, b] - np.outer(unit[b], unit[a]) * ratio[b, a]
            for a, b in combinations(self.axes, 2)
        ]
        generators = np.array([*shifts, *turns, np.diag(unit[self.axes].sum(0))])
        generators[:, :3, 3] -= generators[:, :3, :3] @ (np.array(self.shape) - 1) / 2
        return generators

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Bᵀ: values on the grid (..., Z, Y, X), summed into the control points (..., knots)."""
        bases = self.spline(np.zeros(self.points.size)).bases(self.grid)
        return separable(values, [basis.T for basis in bases]).reshape(*values.shape[:-3], -1)

    def textures(self, images: np.ndarray, warps: Warps) -> np.ndarray:
        """Images (B, C, Z, Y, X) on the grid. What an image did not see continues what it did."""
        return fill(warps.pull(images, self.grid))

    def draw(self, textures: np.ndarray, warps: Warps, shape: tuple[int, ...]) -> np.ndarray:
        """The reverse of `textures`: images of `shape`."""
        images = warps.push(textures, self.grid, shape)
        return fill(images) if has_gaps(images) else images

    def lines(self, shape: np.ndarray) -> np.ndarray:
        """A regular grid over the image, bent by `shape`, as (segments, 2, d)."""
        warps, extent, segments = self.warps(np.eye(4)[None], shape), np.array(self.shape) - 1, []
        lengths = extent * self.spacing
        cells = np.ceil(lengths / lengths.max() * (12 if len(self.axes) == 2 else 5)).astype(int)
        for axis in self.axes:
            parts = cells * np.where(np.arange(3) == axis, 2, 1)  # enough for a line to look curved
            grid = Grid(tuple(parts + 1), step=tuple(extent / np.maximum(parts, 1)))
            points = np.moveaxis(warps.coordinates(grid)[0, self.axes], (1 + axis, 0), (0, -1))
            segments.append(np.stack([points[:-1], points[1:]], -2).reshape(-1, 2, len(self.axes)))
        return np.concatenate(segments)

    def intensity_change(self, shapes: np.ndarray, structure: np.ndarray) -> np.ndarray:
        """G x, where xᵀ G x is the squared change of intensity that displacements x, (B, 3 * knots), make.

        `structure` (d, d, Z, Y, X) is ∇ḡ ∇ḡᵀ. G, of knots squared, is never formed.
        """
        fields = self.spline(shapes).field(self.grid)[:, self.axes]
        ridge = _RIDGE * np.trace(structure).mean()
        product = np.zeros((len(shapes), *self.points.shape))
        product[:, self.axes] = self.gather(
            np.einsum("ab...,nb...->na...", structure, fields) + ridge * fields
        )
        return product.reshape(len(shapes), -1)
