"""Which axis is what, and the way between a user's axis order and the solver's (T, C, Z, Y, X)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

ORDER = "TCSZYX"  # S is a second channel axis: the colour samples of a TIFF
_LETTERS = "T is the images to align, C channels, and Z, Y and X space"


@dataclass(frozen=True)
class Layout:
    """The names and sizes of an array's axes. With `planar`, the solver sees Z as more channels."""

    axes: str
    shape: tuple[int, ...]
    planar: bool = False

    @classmethod
    def of(cls, shape: tuple[int, ...], axes: str | None, planar: bool = False) -> "Layout":
        """Check the user's `axes` against `shape`, or name the axes where that needs no guessing."""
        if axes is None:
            return cls(_plain_axes(shape), shape, planar)
        if not isinstance(axes, str):
            raise TypeError(f'axes must be a string such as "TCYX", not {axes!r}.')
        axes = axes.upper()
        if len(set(axes)) < len(axes) or not set("TYX") <= set(axes) <= set(ORDER):
            raise ValueError(f"axes must hold T, Y and X, and no letter twice, not {axes!r}: {_LETTERS}.")
        if len(axes) != len(shape):
            raise ValueError(f"axes {axes!r} names {len(axes)} axes, but the stack has shape {shape}.")
        return cls(axes, shape, planar)

    def size(self, letter: str) -> int:
        return self.shape[self.axes.index(letter)] if letter in self.axes else 1

    @property
    def spatial(self) -> str:
        """The spatial axes, in the array's order."""
        return "".join(letter for letter in self.axes if letter in "ZYX")

    @property
    def inner(self) -> tuple[int, int, int, int, int]:
        """The sizes (T, C, Z, Y, X) that the solver sees."""
        t, c, s, z, y, x = map(self.size, ORDER)
        return (t, c * s * z, 1, y, x) if self.planar else (t, c * s, z, y, x)

    def resized(self, **sizes: int) -> "Layout":
        return replace(self, shape=tuple(sizes.get(a, n) for a, n in zip(self.axes, self.shape, strict=True)))

    def without(self, letters: str) -> "Layout":
        axes = "".join(letter for letter in self.axes if letter not in letters)
        return Layout(axes, tuple(map(self.size, axes)))

    def on(self, shape: tuple[int, ...]) -> "Layout":
        """The same images on a lattice of the solver's shape (Z, Y, X)."""
        return self.resized(Z=self.size("Z") if self.planar else shape[0], Y=shape[1], X=shape[2])

    def ordered(self, array: np.ndarray) -> np.ndarray:
        """View an array with these axes as (T, C, S, Z, Y, X)."""
        array = array.transpose([self.axes.index(a) for a in ORDER if a in self.axes])
        return array[tuple(slice(None) if a in self.axes else None for a in ORDER)]

    def inward(self, array: np.ndarray) -> np.ndarray:
        """Any number of images, from these axes to (T, C, Z, Y, X)."""
        array = self.ordered(array)
        return array.reshape(len(array), *self.inner[1:])

    def outward(self, array: Any) -> Any:
        """From (T, C, Z, Y, X) to these axes. A map (C, Z, Y, X) comes back without T."""
        axes = self.axes if array.ndim == 5 else self.axes.replace("T", "")
        present = [a for a in ORDER if a in axes]
        sizes = self.on(array.shape[-3:]).resized(T=array.shape[0])
        return array.reshape([sizes.size(a) for a in present]).transpose([present.index(a) for a in axes])

    def part(self, shape: tuple[int, ...]) -> "Layout":
        """Name the axes of a mask, which may leave out T, the channels or Z."""
        for layout in map(self.without, ("", "TCS", "T", "CS", "TCSZ", "CSZ")):
            if layout.shape == shape:
                return layout
        image = tuple(map(self.size, self.spatial))
        raise ValueError(
            f"The mask has shape {shape}. Give it one image's shape {image} or the stack's {self.shape}."
        )

    @property
    def image_size(self) -> int:
        """The number of values in one image."""
        return math.prod(self.inner[1:])


def _plain_axes(shape: tuple[int, ...]) -> str:
    colour = len(shape) > 2 and shape[-1] in (3, 4)
    if len(shape) - colour < 3:
        raise ValueError(
            f"An array of shape {shape} is a single image at most. Give a stack of two or more images, "
            "shaped (T, Y, X), or name the axes with axes=."
        )
    if len(shape) - colour > 3:
        examples = {4: '"TCYX" or "TZYX"'}.get(len(shape), '"TZCYX" or "TZYXC"')
        raise ValueError(f"Shape {shape} is ambiguous. Give axes, such as {examples}: {_LETTERS}.")
    return "TYXC" if colour else "TYX"
