"""The per-pixel Parzen density of the aligned images, as a sum that each image adds to."""

import math
import threading
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from .grid import Grid
from .jit import inlined, jit
from .parallel import each
from .simd import (
    WIDTH,
    add_rounded,
    aligned,
    if_less,
    load,
    load_some,
    log,
    prefetch,
    spread,
    store_some,
    total,
)

# Sums are in fixed point, so that their order cannot matter. This many images fit in int32.
MOST_IMAGES, _UNIT, _LIMIT = 256, 2.0**16, 127
_LOCKS = [threading.Lock() for _ in range(8)]
Scale = tuple[float, float]  # the first bin's value, and the bins to a unit


@inlined
def _binned(values: Any, scale: Scale, bins: int) -> tuple[Any, Any]:
    """The values as they are summed, and their places among the bins. That of NaN touches none."""
    place = min(max((values - scale[0]) * scale[1], 0), bins - 1)
    return min(max(values, -_LIMIT), _LIMIT), if_less(abs(values), np.inf, place, -2)


@inlined
def _share(offset: Any) -> Any:
    return max(1 - abs(offset), 0)


@inlined
def mean_shift(table: np.ndarray, row: int, x: int, scale: Scale, values: Any, weight: float) -> Any:
    """A vector of values less their mean-shift points, for an image that the table holds with `weight`.

    Each is made up to a full weight at its own value, so that a value far from all others is pulled nowhere.
    """
    _, groups, bins = table.shape[:3]
    value, place = _binned(values, scale, bins)
    first, mass, moment = (row * groups * WIDTH + x) * bins * 2, spread(0, WIDTH), spread(0, WIDTH)
    for at in range(first, first + bins * 2 * WIDTH, 2 * WIDTH):
        share, place = _share(place), place - 1
        mass, moment = mass + share * load(table, at), moment + share * load(table, at + WIDTH)
        prefetch(table, at + bins * 2 * WIDTH)
        prefetch(table, at + bins * 2 * WIDTH + WIDTH)
    return (value * mass - moment) / (mass + (0.7 * (1 - weight) + 0.001) * _UNIT)


@jit
def _add(
    table: np.ndarray, images: np.ndarray, weights: np.ndarray, scale: Scale, begin: int, end: int
) -> None:
    (rows, groups, bins), width = table.shape[:3], images.shape[-1]
    for row in range(begin, end):
        for i in range(len(images)):
            at, weight = row * groups * bins * 2 * WIDTH, spread(weights[i] * _UNIT, WIDTH)
            for x in range(0, width, WIDTH):
                value, place = _binned(
                    load_some(images, (i * rows + row) * width + x, width - x, np.nan), scale, bins
                )
                for _ in range(bins):
                    share, place = _share(place) * weight, place - 1
                    add_rounded(table, at, share)
                    add_rounded(table, at + WIDTH, share * value)
                    at += 2 * WIDTH


@jit
def _saving(
    table: np.ndarray, images: np.ndarray, own: np.ndarray, weights: np.ndarray, scale: Scale,
    chosen: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    (rows, groups, bins), width, zero = table.shape[:3], images.shape[-1], spread(0, WIDTH)
    for i in range(len(images)):
        nats, seen, weight = zero, zero, zero + weights[i]
        for row in chosen:
            at = row * groups * bins * 2 * WIDTH
            for x in range(0, width, WIDTH):
                first, mass, count = (i * rows + row) * width + x, zero, zero
                _, now = _binned(load_some(images, first, width - x, np.nan), scale, bins)
                _, before = _binned(load_some(own, first, width - x, np.nan), scale, bins)
                place = now
                for _ in range(bins):
                    others = max(load(table, at) * (1 / _UNIT) - weight * _share(before), 0)
                    mass, count = mass + _share(place) * others, count + others
                    place, before, at = place - 1, before - 1, at + 2 * WIDTH
                # One image's worth of a flat density, and a fiftieth of the rest, keep p above zero.
                nats += if_less(now, 0, 0, log((mass * scale[1] + 1 + count * 0.02) / (count + 1)))
                seen += if_less(now, 0, 0, 1)
        out[0, i], out[1, i] = total(nats), total(seen)


@jit
def _centre(
    table: np.ndarray, reach: float, begin: int, end: int, count: np.ndarray, typical: np.ndarray
) -> None:
    (_, groups, bins), width, zero = table.shape[:3], count.shape[-1], spread(0, WIDTH)
    for row in range(begin, end):
        for x in range(0, width, WIDTH):
            first, centre = (row * groups * WIDTH + x) * bins * 2, zero
            for turn in range(4 if bins > 4 else 1):  # the plain mean, then reweighted means about the last
                weight = summed = zero
                for at in range(first, first + bins * 2 * WIDTH, 2 * WIDTH):
                    n, s = load(table, at), load(table, at + WIDTH)
                    if turn:
                        far = (s - centre * (n + 1e-3)) / ((n + 1e-3) * reach)
                        say = 1 / (1 + (far * far) * (far * far))
                        n, s = n * say, s * say
                    weight, summed = weight + n, summed + s
                centre = summed / weight
                if not turn:
                    store_some(count, row * width + x, weight * (1 / _UNIT), width - x)
            store_some(typical, row * width + x, centre, width - x)


@dataclass(eq=False)
class Density:
    """For each pixel and channel, the weight and the weighted sum of the values near each of a few bins.

    A value is shared linearly between its two bins when it is added and again when it is read, which makes
    a bell-shaped Parzen kernel of σ = width / √3. Keeping the sums makes the mean shift free of binning
    error, and an image's own value drops out of it. Values past the end bins count towards them.
    """

    grid: Grid
    channels: int
    bins: int
    width: float
    table: np.ndarray = field(init=False, repr=False)  # (all rows, groups of pixels, bins, 2, WIDTH)

    def __post_init__(self) -> None:
        depth, height, width = self.grid.shape
        self.table = aligned(
            (self.channels * depth * height, -(-width // WIDTH), self.bins, 2, WIDTH), np.int32
        )

    @classmethod
    def around(cls, grid: Grid, channels: int, sigma: float, most: int) -> "Density":
        """An empty density over [0, 1]. Its kernel is wider than `sigma` if `most` bins are too few."""
        width = max(math.sqrt(3) * sigma, 1 / (most - 1))
        return cls(grid, channels, min(max(math.ceil(1 / width - 0.25) + 1, 2), most), float(width))

    @property
    def sigma(self) -> float:
        return self.width / math.sqrt(3)

    @property
    def scale(self) -> Scale:
        return 0.5 - self.width * (self.bins - 1) / 2, 1 / self.width

    def empty(self) -> "Density":
        return replace(self)

    def __iadd__(self, other: "Density") -> "Density":
        self.table += other.table
        return self

    def _parts(self, most: int) -> list[tuple[int, int]]:
        """Ranges of the table's rows, for threads to share out."""
        count = min(most, 1 + self.table.size // 2**18)
        return list(pairwise(n * len(self.table) // count for n in range(count + 1)))

    def add(self, images: np.ndarray, weights: np.ndarray) -> None:
        """Count (B, C, *grid.shape) images, with weights of at most 1. Threads may call this at once."""
        for lock, rows in zip(_LOCKS, self._parts(len(_LOCKS)), strict=False):
            with lock:
                _add(self.table, images, weights, self.scale, *rows)

    def saving(
        self, images: np.ndarray, own: np.ndarray, weights: np.ndarray, use: np.ndarray, stride: int = 1
    ) -> np.ndarray:
        """Σ log p over each image's values in the channels to `use`, and how many those are: (2, B).

        `own` is how the images were added, with `weights`; each is left out of its own density. Only every
        `stride`th row is looked at.
        """
        out, rows = np.empty((2, len(images))), np.arange(stride // 2, len(self.table), stride)
        _saving(
            self.table,
            images,
            own,
            weights,
            self.scale,
            rows[use[rows * len(use) // len(self.table)] > 0],
            out,
        )
        return out

    def centre(self) -> tuple[np.ndarray, np.ndarray]:
        """The weight of the images that saw each pixel, and their typical value or NaN: (C, Z, Y, X).

        The typical value is the mean, but for values a few kernel widths from the bulk, which hardly count.
        """
        count, typical = (np.empty((self.channels, *self.grid.shape), np.float32) for _ in range(2))
        each(
            lambda rows: _centre(self.table, 1.5 * self.width, *rows, count, typical),
            self._parts(8),
            count.size,
        )
        return count, typical
