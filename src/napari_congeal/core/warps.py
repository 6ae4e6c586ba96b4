"""The warps of a stack: from the aligned frame to each image, x = M (y + u(y))."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .grid import Grid
from .matrices import undone
from .resample import Sampler
from .spline import Spline


class Lookup(NamedTuple):
    """Index j of an array of `shape` comes from `matrices[i] @ j + field[i, :, j]` in source i."""

    matrices: np.ndarray
    shape: tuple[int, ...]
    field: np.ndarray | None  # along the last 2 or 3 axes


@dataclass(frozen=True)
class Warps:
    matrices: np.ndarray  # (K, 4, 4), on (z, y, x, 1)
    spline: Spline | None = None

    @classmethod
    def identity(cls, count: int) -> "Warps":
        return cls(np.tile(np.eye(4), (count, 1, 1)))

    @classmethod
    def join(cls, parts: list["Warps"]) -> "Warps":
        """The images of all the parts, in order."""
        splines = [part.spline for part in parts if part.spline]
        spline = (
            Spline(np.concatenate([s.coefficients for s in splines]), splines[0].knots) if splines else None
        )
        return cls(np.concatenate([part.matrices for part in parts]), spline)

    def __len__(self) -> int:
        return len(self.matrices)

    def __getitem__(self, index: np.ndarray | slice) -> "Warps":
        return Warps(self.matrices[index], self.spline and self.spline[index])

    @property
    def inverses(self) -> np.ndarray:
        """(K, 4, 4): from each image to the aligned frame, but for the spline."""
        return undone(self.matrices)

    def lattice(self, pixels: Grid, spare: int = 1) -> Grid:
        """A grid with a level's step that holds the images, but for the `spare` outermost on each side."""
        middle, spare = pixels.middle, min(spare, (len(self) - 1) // 2)
        centres = np.sort((self.inverses @ middle - middle)[:, :3] / pixels.step, 0)
        low, high = np.rint(centres[[spare, -1 - spare]]).astype(int)
        shape, origin = pixels.shape + high - low, pixels.origin + low * pixels.step
        return Grid(tuple(shape.tolist()), tuple(origin), pixels.step)

    def onto(self, grid: Grid, pixels: Grid | None = None) -> Lookup:
        """Where a grid of the aligned frame lies in each image. `pixels` says where a reduced image's lie."""
        matrices, field = self.matrices if pixels is None else pixels.inverse @ self.matrices, None
        if self.spline:
            moving = matrices[:, int(grid.shape[0] == self.spline.knots.shape[0] == 1) : 3, :3]
            field = Spline(
                np.einsum("kab,kb...->ka...", moving, self.spline.coefficients), self.spline.knots
            ).field(grid)
        return Lookup(matrices @ grid.matrix, grid.shape, field)

    def sample(self, images: Sampler, grid: Grid, pixels: Grid | None = None) -> np.ndarray:
        """The images on a grid of the aligned frame."""
        return images(*self.onto(grid, pixels))

    def pull(self, block: np.ndarray, grid: Grid, order: int = 3) -> np.ndarray:
        """Resample (B, C, Z, Y, X) images onto a grid of the aligned frame. What they did not see is NaN."""
        return self.sample(Sampler.of(block, order), grid)

    def push(self, block: np.ndarray, grid: Grid, shape: tuple[int, ...], order: int = 3) -> np.ndarray:
        """Resample patterns on a grid of the aligned frame back into each image's own frame."""
        return Sampler.of(block, order)(*self.back(grid, shape))

    def back(self, grid: Grid, shape: tuple[int, ...]) -> Lookup:
        """Where each image's pixels lie on a grid of the aligned frame."""
        matrices, field = grid.inverse @ self.inverses, None
        if self.spline:
            # The inverse displacement is smooth: solve for it at a few points to a cell, and interpolate.
            step = np.maximum(1.0, np.array(self.spline.knots.step) / 4)
            rim = np.where(np.array(shape) > 1, 3, 0)
            nodes = Grid(
                tuple(np.ceil((np.array(shape) - 1) / step).astype(int) + 1 + 2 * rim),
                tuple(-rim * step),
                tuple(step),
            )
            targets = (nodes.points() @ self.inverses.swapaxes(1, 2))[..., :3].reshape(-1, 3)
            index = np.repeat(np.arange(len(self)), np.prod(nodes.shape))
            moves = ((self.spline.undo(index, targets) - targets) / grid.step).reshape(
                len(self), *nodes.shape, 3
            )
            moves = np.ascontiguousarray(
                np.moveaxis(moves, -1, 1)[:, int(shape[0] == self.spline.knots.shape[0] == 1) :], np.float32
            )
            coefficients = Sampler.of(moves).coefficients
            first = nodes.origin - np.subtract(coefficients.shape[2:], nodes.shape) / 2 * step
            field = Spline(coefficients, Grid(coefficients.shape[2:], tuple(first), nodes.step)).field(
                Grid(shape)
            )
        return Lookup(matrices, shape, field)

    def to_image(self, index: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Map (n, 3) aligned points into the images `index`."""
        if self.spline:
            points = points + self.spline.at(index, points)
        return _transform(self.matrices[index], points)

    def to_aligned(self, index: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Map (n, 3) points of the images `index` into the aligned frame."""
        points = _transform(self.inverses[index], points)
        return self.spline.undo(index, points) if self.spline else points

    def coordinates(self, grid: Grid) -> np.ndarray:
        """Where each sample of the grid lies in each image, (B, 3, *grid.shape)."""
        points = grid.points().T[:3]
        if self.spline:
            points = points + self.spline.field(grid).reshape(len(self), 3, -1)
        return (self.matrices[:, :3, :3] @ points + self.matrices[:, :3, 3:]).reshape(
            len(self), 3, *grid.shape
        )

    def area_change(self, grid: Grid) -> np.ndarray:
        """The area in each image of one unit of aligned area, (B, *grid.shape)."""
        local = self.spline.determinant(grid) if self.spline else np.ones(grid.shape, np.float32)
        return local * np.linalg.det(self.matrices).astype(np.float32)[:, None, None, None]


def _transform(matrices: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.einsum("nab,nb->na", matrices[:, :3, :3], points) + matrices[:, :3, 3]
