"""A user's stack, checked once and then read block by block as float32 (B, C, Z, Y, X)."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .layout import Layout
from .parallel import drain, run
from .source import ImageList, Run, as_array, is_lazy, runs
from .units import Units

SMALL_BLOCK, LARGE_BLOCK = 2**18, 2**19  # values
Rows = slice | np.ndarray
ALL = slice(None)


@dataclass
class Calibration:
    """The size of a pixel and its unit, by axis letter.

    Examples:
        >>> Calibration({"T": 2.0, "Y": 0.1, "X": 0.1}, {"T": "s", "Y": "µm", "X": "µm"}).spacing["X"]
        0.1
    """

    spacing: dict[str, float] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Block:
    """A run of consecutive images, small enough to work on at once. It holds no pixels of its own."""

    index: np.ndarray
    layout: Layout
    pixels: Run
    mask: tuple[Layout, Run] | None
    units: Units | None

    def read(self, rows: Rows = ALL) -> np.ndarray:
        """Float32 (B, C, Z, Y, X), NaN where masked out or padded. It may be a view: never write to it."""
        raw, present = self.raw()
        values = self.floats(raw[rows], None if present is None else present[rows])
        if self.mask is not None:
            layout, mask = self.mask
            counted = layout.ordered(mask.read()[0])[rows if "T" in layout.axes else ALL]
            split = values.reshape(len(values), *map(self.layout.size, "CSZYX"))
            split = split + np.where(counted, np.float32(0), np.float32(np.nan))
            values = np.ascontiguousarray(split).reshape(values.shape)
        return values

    def raw(self) -> tuple[np.ndarray, np.ndarray | None]:
        """(B, C, Z, Y, X) in the input's dtype, with no mask, and which pixels are not padding."""
        pixels, present = self.pixels.read()
        return self.layout.inward(pixels), None if present is None else self.layout.inward(present)

    def floats(self, raw: np.ndarray, present: np.ndarray | None) -> np.ndarray:
        """What `raw` gave, as float32 with NaN for padding."""
        with np.errstate(over="ignore"):  # a stray huge value becomes infinite, and is then left out
            values = np.ascontiguousarray(self.units.reduce(raw) if self.units else raw, np.float32)
        return values if present is None else np.ascontiguousarray(np.where(present, values, np.nan))


class Stack:
    """Images to align: a numpy, dask, zarr or memory-mapped array, or a list of images of any sizes."""

    def __init__(self, data: Any, axes: str | None = None, *, planar: bool = False, mask: Any = None) -> None:
        self.data = as_array(data)
        shape = tuple(map(int, self.data.shape))
        if 0 in shape:
            raise ValueError(f"The stack is empty: its shape is {shape}. Give two or more images.")
        self.layout = Layout.of(shape, axes, planar)
        self.axes, self.dtype = self.layout.axes, self.data.dtype
        self.count, self.channels = self.layout.inner[:2]
        self.shape = self.layout.inner[2:]
        self.ndim = 3 if self.shape[0] > 1 else 2
        self.lazy = is_lazy(self.data)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.sizes = self._own_sizes()
        if mask is None and np.ma.is_masked(self.data):
            mask = ~self.data.mask
        self.mask = None if mask is None else self._checked_mask(mask)
        self._rgba = self.axes[-1] in "CS" and shape[-1] == 4 and (axes is None or self.dtype == np.uint8)

    @cached_property
    def units(self) -> Units | None:
        """How values are shifted and scaled on reading. None, unless float32 could not hold them."""
        if self.dtype.itemsize <= 2:
            return None
        chosen = np.unique(np.linspace(0, self.count - 1, 4).astype(int))
        blocks = self._blocks([range(i, i + 1) for i in chosen], None)
        # Reading a few scattered values is quicker than waking the pool.
        samples = drain(run(self, _sample, blocks)) if self.lazy else list(map(_sample, blocks))
        return Units.needed_for(np.hstack(samples))

    def in_units(self, units: Units | None) -> "Stack":
        """The same images, read as those of an earlier alignment were."""
        other = copy.copy(self)
        other.units = units
        return other

    def select(self, channels: Sequence[int] | None) -> list[int]:
        """The solver's channel indices for the user's. None means all of them but RGBA's alpha."""
        count = self.layout.size("C") * self.layout.size("S")
        if channels is None:
            channels = [c for c in range(count) if not (self._rgba and c % 4 == 3)]
        if not len(channels) or not all(isinstance(c, int | np.integer) and 0 <= c < count for c in channels):
            raise ValueError(f"channels must be chosen from 0 to {count - 1}, not {channels}.")
        return np.arange(self.channels).reshape(count, -1)[sorted(set(channels))].ravel().tolist()

    def block(self, start: int, stop: int) -> Block:
        """The images from `start` up to `stop`."""
        return self._blocks([range(start, stop)], self.units)[0]

    def blocks(self, limit: int | None = None, size: int | None = None) -> list[Block]:
        """All images in order or, with `limit`, about that many, spread evenly from first to last.

        A block has up to `size` values, or one image. By default it is as large as pays for threads, while
        its working copies stay small beside the stack.
        """
        size = size or min(max(self.nbytes // 96, SMALL_BLOCK), LARGE_BLOCK)
        wanted = min(self.count, limit or self.count)
        fewest = 2 if wanted == self.count else 32  # a sample needs many short runs to stand for the stack
        pairs = math.ceil(wanted / max(1, size // self.layout.image_size) / 2)
        number = min(wanted, max(fewest, 2 * pairs))  # an odd block would leave threads idle
        edges = np.arange(number + 1) * wanted // number
        gaps = np.linspace(0, self.count - wanted, number).round().astype(int)
        return self._blocks(list(map(range, edges[:-1] + gaps, edges[1:] + gaps)), self.units)

    def _blocks(self, ranges: list[range], units: Units | None) -> list[Block]:
        masks: list[Any] = [None] * len(ranges)
        if self.mask is not None:
            layout = self.layout.part(tuple(self.mask.shape))
            if "T" in layout.axes:
                masks = [(layout, each) for each in runs(self.mask, layout.axes.index("T"), ranges)]
            else:
                masks = [(layout, runs(self.mask, 0, [range(layout.shape[0])])[0])] * len(ranges)
        parts = zip(ranges, runs(self.data, self.axes.index("T"), ranges), masks, strict=True)
        return [
            Block(np.arange(r.start, r.stop), self.layout, pixels, mask, units) for r, pixels, mask in parts
        ]

    def _own_sizes(self) -> np.ndarray:
        """Each image's (Z, Y, X) without its padding, (K, 3)."""
        sizes = np.tile(self.shape, (self.count, 1))
        if isinstance(self.data, ImageList):
            if self.axes[0] != "T":
                raise ValueError(f"A list runs along T, so axes must start with T, not {self.axes!r}.")
            for letter, column in zip(self.axes[1:], self.data.sizes.T, strict=True):
                if letter in "ZYX"[-self.ndim :]:
                    sizes[:, "ZYX".index(letter)] = column
                elif letter != "Z" and np.ptp(column):
                    raise ValueError("The images have different numbers of channels. Give them all the same.")
        return sizes

    def _checked_mask(self, mask: Any) -> Any:
        mask = as_array(mask)
        if "T" not in self.layout.part(tuple(mask.shape)).axes:  # small, and wanted by every block
            mask = np.asarray(mask.images if isinstance(mask, ImageList) else mask, bool)
        if isinstance(mask, np.ndarray) and not is_lazy(mask) and not mask.any():
            raise ValueError("The mask leaves no pixel. It must be True where pixels count.")
        return mask


def _sample(block: Block) -> np.ndarray:
    """A few hundred values from each channel of a block's one image."""
    raw, present = block.raw()
    where: Any = (
        0,
        slice(None),
        *np.unravel_index(np.arange(509) * 1_000_003 % raw[0, 0].size, raw.shape[2:]),
    )
    values = raw[where].astype(np.float64)
    return (values if present is None else np.where(present[where], values, np.nan)).T
