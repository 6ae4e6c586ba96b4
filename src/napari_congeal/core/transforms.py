"""The warps as users meet them: matrices, moved points, moved arrays and a table of the motion."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .assemble import assemble
from .atomic import atomic
from .grid import Grid
from .layout import Layout
from .moving import Mover, check_fill, holds
from .parallel import Steps, drain
from .source import as_array
from .stack import Stack
from .warps import Warps


@dataclass(frozen=True, eq=False, repr=False)
class Transforms:
    """One transform for each image, from its pixels to those of `aligned`.

    Coordinates are in the array's axis order, with pixel centres at integers.

    Examples:
        >>> import napari_congeal as nc
        >>> stack = nc.datasets.drifting_micrograph(count=4, size=64).data
        >>> transforms = nc.align(stack).transforms
        >>> transforms.matrices.shape, transforms.map_points([[2, 30.0, 40.0]]).shape
        ((4, 3, 3), (1, 3))
        >>> transforms.apply(stack > stack.mean(), order=0).dtype
        dtype('bool')
    """

    warps: Warps
    layout: Layout
    grid: Grid
    fill: float = 0.0

    def __len__(self) -> int:
        return len(self.warps)

    def __repr__(self) -> str:
        return f"<Transforms of {len(self)} images in {self.layout.spatial}>"

    @cached_property
    def matrices(self) -> np.ndarray:
        """(K, d+1, d+1) homogeneous matrices, for d spatial axes. For a B-spline, its affine part."""
        matrices = np.linalg.inv(self.warps.matrices @ self.grid.matrix)
        matrices[:, 3] = 0, 0, 0, 1
        kept = [*self._columns, 3]
        return np.ascontiguousarray(matrices[:, kept][:, :, kept]) + 0.0

    def map_points(self, rows: ArrayLike, inverse: bool = False) -> np.ndarray:
        """Move points with their images.

        Args:
            rows: (n, 1+d) rows of (image, [z,] y, x) in pixels, as in a Points layer, or one such row.
            inverse: Go from the aligned frame back to each image.

        Returns:
            The moved rows, as floats, in the same shape.
        """
        given = np.array(rows, float)
        width = 1 + len(self._columns)
        if given.size and (given.ndim not in (1, 2) or given.shape[-1] != width):
            names = ", ".join(self.layout.spatial.lower())
            raise ValueError(f"Points must be rows of (image, {names}), not of shape {given.shape}.")
        moved = given.reshape(-1, width)
        index = moved[:, 0].round()
        if not (known := (index >= 0) & (index < len(self))).all():
            raise ValueError(
                f"A point lies in image {index[~known][0]:g}, but the images run from 0 to {len(self) - 1}. "
                "The first column must be the image."
            )
        points = np.zeros((len(moved), 3))
        points[:, self._columns] = moved[:, 1:]
        if inverse:
            points = self.warps.to_image(index.astype(int), points + self.grid.origin)
        else:
            points = self.warps.to_aligned(index.astype(int), points) - self.grid.origin
        moved[:, 1:] = points[:, self._columns]
        return moved.reshape(given.shape)

    def apply(
        self,
        other: Any,
        order: int = 3,
        axes: str | None = None,
        inverse: bool = False,
        fill: float | None = None,
    ) -> Any:
        """Move another stack of the same length and size, such as a second channel or labels.

        Args:
            other: An array or a list of images. A lazy array gives a lazy dask array.
            order: 3 for cubic, 1 for linear, or 0 for the nearest pixel, which keeps labels exact.
            axes: The axes of `other`. By default those of the aligned stack, with or without its channels.
            inverse: Go from the aligned frame back to each image.
            fill: The value of uncovered pixels. By default the alignment's if it fits, and 0 for order 0.

        Returns:
            The moved stack, with the axes and dtype of `other`.
        """
        return drain(self.apply_steps(other, order, axes, inverse, fill))

    def apply_steps(
        self,
        other: Any,
        order: int = 3,
        axes: str | None = None,
        inverse: bool = False,
        fill: float | None = None,
    ) -> Steps[Any]:
        """As `apply`, as a generator of the fraction done. Closing it stops the work."""
        if order not in (0, 1, 3):
            raise ValueError(f"order must be 0 (nearest, for labels), 1 (linear) or 3 (cubic), not {order}.")
        own = self.layout.inner[2:]
        source, target = (self.grid.shape, own) if inverse else (own, self.grid.shape)
        other = as_array(other)
        stack = Stack(other, axes or self._axes_of(other.shape, source), planar=own[0] == 1)
        if stack.count != len(self):
            raise ValueError(
                f"The alignment has {len(self)} images, but this stack has {stack.count}. Apply it to a "
                "stack of the same length, or align the new images with reference=."
            )
        if stack.shape != source:
            sizes = [" × ".join(map(str, shape[shape[0] == 1 :])) for shape in (source, stack.shape)]
            raise ValueError(
                f"The alignment is for images of {sizes[0]} pixels, but these have {sizes[1]} "
                f"as {stack.axes}. Give images of that size, or check the axes."
            )
        if fill is None:  # NaN, say, suits the aligned floats but not the integers that go with them
            fill = self.fill if order and holds(stack.dtype, self.fill) else 0
        check_fill(fill, stack.dtype)
        mover = Mover(self.warps, self.grid, own, order, fill, inverse)

        def steps() -> Steps[Any]:
            return (yield from assemble(stack, mover, {"aligned": (stack.layout.on(target), stack.dtype)}))[
                "aligned"
            ]

        return steps()

    def motion(self, spacing: tuple[float, ...] | None = None) -> dict[str, np.ndarray]:
        """How each image was moved: the shift of its centre, the rotation, the scale and the RMS distance."""
        shape = np.array(self.layout.inner[2:])
        volume = bool(shape[0] > 1)
        points = Grid((5 if volume else 1, 5, 5), tuple((shape - 1) / 10), tuple((shape - 1) / 5)).points()[
            :, :3
        ]
        index, tiled = np.repeat(np.arange(len(self)), len(points)), np.tile(points, (len(self), 1))
        moves = (self.warps.to_aligned(index, tiled) - tiled).reshape(len(self), -1, 3)
        sizes = np.array([1.0, *(spacing or (1, 1, 1))])[-3:]
        linear = sizes[:, None] * np.linalg.inv(self.warps.matrices[:, :3, :3]) / sizes
        if volume:
            left, _, right = np.linalg.svd(linear)
            angle = np.arccos(np.clip((np.trace(left @ right, axis1=1, axis2=2) - 1) / 2, -1, 1))
        else:
            angle = np.arctan2(linear[:, 2, 1] - linear[:, 1, 2], linear[:, 1, 1] + linear[:, 2, 2])
        return {
            **{f"shift_{'zyx'[axis]}": moves[:, len(points) // 2, axis] for axis in range(1 - volume, 3)},
            "rotation": np.degrees(angle),
            "scale": np.abs(np.linalg.det(linear)) ** (1 / (2 + volume)),
            "motion": np.sqrt((moves**2).sum(axis=2).mean(axis=1)),
        }

    def to_csv(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the matrices, one row an image. Column `y_x` is the weight of x in the aligned y."""
        letters = self.layout.spatial.lower()
        names = [f"{row}_{column}" for row in letters for column in (*letters, "offset")]
        rows = self.matrices[:, :-1].reshape(len(self), -1).tolist()
        lines: list[list[Any]] = [["image", *names], *([i, *row] for i, row in enumerate(rows))]
        with atomic(path, overwrite) as draft:
            draft.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))

    @property
    def _columns(self) -> list[int]:
        return ["ZYX".index(letter) for letter in self.layout.spatial]

    def _axes_of(self, shape: tuple[int, ...], size: tuple[int, ...]) -> str | None:
        """The alignment's axes, with or without channels, if those explain `shape`."""
        expected = self.layout.on(size)
        grey = expected.without("CS").axes
        options = [expected.axes, grey, *([grey + "C"] if shape[-1:] in ((3,), (4,)) else [])]
        options = [axes for axes in [*options, "TYX"] if len(axes) == len(shape)]
        fitting = [axes for axes in options if all(shape[axes.index(a)] == expected.size(a) for a in "TYX")]
        return next(iter(fitting or options), None)
