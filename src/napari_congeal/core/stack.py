"""A user's stack, checked once and then read block by block as float32 (B, C, Z, Y, X)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .layout import Layout
from .source import ImageList, Run, as_array, is_lazy

BLOCK_PIXELS = 2**18


@dataclass
class Calibration:
    """The size of a pixel and its unit, by axis letter: ``Calibration({"X": 0.2}, {"X": "µm"})``."""

    spacing: dict[str, float] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Block:
    """A run of consecutive images, small enough to work on at once. It holds no pixels of its own."""

    index: np.ndarray
    layout: Layout
    pixels: Run
    mask: tuple[Layout, Run] | None = None

    def read(self) -> np.ndarray:
        """Float32 (B, C, Z, Y, X), NaN where masked out or padded. It may be a view: never write to it."""
        pixels, present = self.pixels.read()
        ordered = self.layout.ordered(pixels)
        values = np.ascontiguousarray(ordered, np.float32)
        if present is not None:
            values = np.where(self.layout.ordered(present), values, np.float32(np.nan))
        if self.mask is not None:
            layout, run = self.mask
            values = np.where(layout.ordered(run.read()[0]), values, np.float32(np.nan))
        return np.ascontiguousarray(values.reshape(len(values), *self.layout.inner[1:]))


class Stack:
    """Images to align: a numpy, dask, zarr or memory-mapped array, or a list of images of any sizes."""

    def __init__(self, data: Any, axes: str | None = None, *, planar: bool = False, mask: Any = None) -> None:
        self.data = as_array(data)
        shape = tuple(self.data.shape)
        if 0 in shape:
            raise ValueError(f"The stack is empty: its shape is {shape}. Give two or more images.")
        self.layout = Layout.of(shape, axes, planar)
        self.axes, self.dtype = self.layout.axes, np.dtype(self.data.dtype)
        if isinstance(self.data, ImageList) and self.axes[0] != "T":
            raise ValueError(f"A list runs along T, so axes must start with T, not {self.axes!r}.")
        self.count, self.channels = self.layout.inner[:2]
        self.shape = self.layout.inner[2:]
        self.ndim = 3 if self.shape[0] > 1 else 2
        self.lazy = is_lazy(self.data)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.mask = None if mask is None else as_array(mask)
        self._mask_layout = None if self.mask is None else self.layout.part(tuple(self.mask.shape))
        self._rgba = self.axes[-1] in "CS" and shape[-1] == 4 and (axes is None or self.dtype == np.uint8)

    def select(self, channels: Sequence[int] | None) -> list[int]:
        """The solver's channel indices for the user's. None means all of them but RGBA's alpha."""
        count = self.layout.size("C") * self.layout.size("S")
        if channels is None:
            channels = [c for c in range(count) if not (self._rgba and c % 4 == 3)]
        if not len(channels) or not all(c in range(count) for c in channels):
            raise ValueError(f"channels must be chosen from 0 to {count - 1}, not {channels}.")
        return np.arange(self.channels).reshape(count, -1)[sorted(set(channels))].ravel().tolist()

    def block(self, start: int, stop: int) -> Block:
        """The images from `start` up to `stop`."""
        mask = None
        if (layout := self._mask_layout) is not None:
            extent = (layout.axes.index("T"), start, stop) if "T" in layout.axes else (0, 0, layout.shape[0])
            mask = layout, Run(self.mask, *extent)
        return Block(
            np.arange(start, stop), self.layout, Run(self.data, self.axes.index("T"), start, stop), mask
        )

    def blocks(self, limit: int | None = None) -> list[Block]:
        """All images in order or, with `limit`, about that many, spread evenly from first to last."""
        wanted = min(self.count, limit or self.count)
        # A sample needs many short runs to stand for the whole stack.
        fewest = 2 if wanted == self.count else 32
        number = min(wanted, max(fewest, math.ceil(wanted / max(1, BLOCK_PIXELS // self.layout.image_size))))
        edges = np.arange(number + 1) * wanted // number
        gaps = np.linspace(0, self.count - wanted, number).round().astype(int)
        return [self.block(int(a), int(b)) for a, b in zip(edges[:-1] + gaps, edges[1:] + gaps, strict=True)]
