"""The per-pixel Parzen density of the aligned images, as a sum that each image adds to."""

import math
import threading
from dataclasses import dataclass, field, replace

import numpy as np

from .grid import Grid
from .jit import jit

_TILE = 256  # pixels whose bins lie together in memory
# Sums are in fixed point, so that their order cannot matter. 256 images of values up to 127 fit in int32.
_UNIT, _LIMIT = 2.0**16, 127
_LOCKS = [threading.Lock() for _ in range(8)]


@jit
def _place(value: float, first: float, width: float, bins: int) -> float:
    """A value's position among the bins. A NaN is placed where it touches none."""
    inside = min(max((value - first) / width, np.float32(0)), np.float32(bins - 1))
    return inside if value == value else np.float32(-2)


@jit
def _bin(
    values: np.ndarray, first: float, width: float, bins: int, value: np.ndarray, place: np.ndarray
) -> None:
    for j in range(len(values)):
        t = values[j]
        value[j] = min(max(t, np.float32(-_LIMIT)), np.float32(_LIMIT)) if t == t else np.float32(0)
        place[j] = _place(t, first, width, bins)


@jit
def _share(place: float, centre: int) -> float:
    return max(np.float32(1) - abs(place - np.float32(centre)), np.float32(0))


@jit
def _add(
    table: np.ndarray, images: np.ndarray, weights: np.ndarray, first: float, width: float, begin: int, end: int,
    value: np.ndarray, place: np.ndarray,
) -> None:  # fmt: skip
    channels, tiles, bins = table.shape[:3]
    for each in range(begin, end):
        channel, tile = each // tiles, each % tiles
        for i in range(len(images)):
            values = images[i, channel, tile * _TILE : (tile + 1) * _TILE]
            _bin(values, first, width, bins, value, place)
            for b in range(bins):
                counts, sums = table[channel, tile, b, 0], table[channel, tile, b, 1]
                for j in range(len(values)):
                    share = _share(place[j], b) * weights[i]
                    counts[j] += np.int32(np.rint(share))
                    sums[j] += np.int32(np.rint(share * value[j]))


@jit
def _read(
    table: np.ndarray, images: np.ndarray, first: float, width: float, floor: np.ndarray, shift: np.ndarray,
    mass: np.ndarray, value: np.ndarray, place: np.ndarray, moment: np.ndarray,
) -> None:  # fmt: skip
    channels, tiles, bins = table.shape[:3]
    for channel in range(channels):
        for tile in range(tiles):
            part = slice(tile * _TILE, (tile + 1) * _TILE)
            for i in range(len(images)):
                values, near, pull = images[i, channel, part], mass[i, channel, part], shift[i, channel, part]
                _bin(values, first, width, bins, value, place)
                own = floor[i]
                for j in range(len(values)):
                    near[j], moment[j] = 0, 0
                for b in range(bins):
                    counts, sums = table[channel, tile, b, 0], table[channel, tile, b, 1]
                    for j in range(len(values)):
                        share = _share(place[j], b) * np.float32(1 / _UNIT)
                        near[j] += share * np.float32(counts[j])
                        moment[j] += share * np.float32(sums[j])
                for j in range(len(values)):
                    pull[j] = (value[j] * near[j] - moment[j]) / (near[j] + own)


@jit
def _leave_out(
    mass: np.ndarray,
    images: np.ndarray,
    own: np.ndarray,
    weights: np.ndarray,
    first: float,
    width: float,
    bins: int,
) -> None:
    for i in range(len(mass)):
        weight = np.float32(weights[i])
        for j in range(mass.shape[1]):
            here, there = _place(images[i, j], first, width, bins), _place(own[i, j], first, width, bins)
            below = np.floor(here)
            overlap = _share(here, below) * _share(there, below) + (here - below) * _share(
                there, below + np.float32(1)
            )
            mass[i, j] = max(mass[i, j] - weight * overlap, np.float32(0))


@jit
def _centre(
    table: np.ndarray,
    reach: float,
    count: np.ndarray,
    typical: np.ndarray,
    weight: np.ndarray,
    total: np.ndarray,
) -> None:
    channels, tiles, bins = table.shape[:3]
    for channel in range(channels):
        for tile in range(tiles):
            centre, seen = typical[channel, tile], count[channel, tile]
            for j in range(_TILE):
                centre[j] = 0
            for turn in range(4 if bins > 3 else 1):  # the plain mean, then reweighted means about the last
                narrow = np.float32(turn > 0) / reach
                for j in range(_TILE):
                    weight[j], total[j] = 0, 0
                for b in range(bins):
                    counts, sums = table[channel, tile, b, 0], table[channel, tile, b, 1]
                    for j in range(_TILE):
                        n, s = np.float32(counts[j]), np.float32(sums[j])
                        far = (s / (n + np.float32(1e-3)) - centre[j]) * narrow
                        say = np.float32(1) / (np.float32(1) + (far * far) * (far * far))
                        weight[j] += say * n
                        total[j] += say * s
                for j in range(_TILE):
                    centre[j] = total[j] / weight[j]
                    seen[j] = seen[j] if turn else weight[j] * np.float32(1 / _UNIT)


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
    table: np.ndarray = field(init=False, repr=False)

    def __post_init__(self) -> None:
        tiles = -(-int(np.prod(self.grid.shape)) // _TILE)
        self.table = np.zeros((self.channels, tiles, self.bins, 2, _TILE), np.int32)

    @classmethod
    def around(cls, grid: Grid, channels: int, sigma: float, most: int) -> "Density":
        """An empty density over [0, 1]. Its kernel is wider than `sigma` if `most` bins are too few."""
        width = max(np.sqrt(3) * sigma, 1 / (most - 1))
        return cls(grid, channels, int(np.clip(np.ceil(1 / width - 0.25) + 1, 2, most)), float(width))

    @property
    def sigma(self) -> float:
        return self.width / np.sqrt(3)

    @property
    def _scale(self) -> tuple[np.float32, np.float32]:
        return np.float32(0.5 - self.width * (self.bins - 1) / 2), np.float32(self.width)

    def empty(self) -> "Density":
        return replace(self)

    def __iadd__(self, other: "Density") -> "Density":
        self.table += other.table
        return self

    def add(self, images: np.ndarray, weights: np.ndarray) -> None:
        """Count (B, C, *grid.shape) images, with weights of at most 1. Threads may call this at once."""
        edges = np.linspace(0, self.channels * self.table.shape[1], len(_LOCKS) + 1).astype(int).tolist()
        flat, scaled = images.reshape(*images.shape[:2], -1), (weights * _UNIT).astype(np.float32)
        scratch = np.empty((2, _TILE), np.float32)
        for lock, begin, end in zip(_LOCKS, edges[:-1], edges[1:], strict=True):
            with lock:
                _add(self.table, flat, scaled, *self._scale, begin, end, *scratch)

    def read(self, images: np.ndarray, floor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each value t's distance t − m from its mean-shift point, and the weight of the values near it.

        `floor` (B,) is a weight of values just like t, so that a value far from all others is pulled nowhere.
        """
        flat = images.reshape(*images.shape[:2], -1)
        shift, mass = np.empty_like(flat), np.empty_like(flat)
        _read(
            self.table,
            flat,
            *self._scale,
            floor.astype(np.float32),
            shift,
            mass,
            *np.empty((3, _TILE), np.float32),
        )
        return shift.reshape(images.shape), mass.reshape(images.shape)

    def mass(self, images: np.ndarray, own: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weight of the values near each value, leaving out `own`, which was added with `weights`."""
        mass = self.read(images, weights)[1]
        _leave_out(*(a.reshape(len(a), -1) for a in (mass, images, own)), weights, *self._scale, self.bins)
        return mass

    def centre(self) -> tuple[np.ndarray, np.ndarray]:
        """The weight of the images that saw each pixel, and their typical value or NaN, each (C, *grid.shape).

        The typical value is the mean, but for values a few kernel widths from the bulk, which hardly count.
        """
        out = np.empty((2, self.channels, self.table.shape[1], _TILE), np.float32)
        _centre(self.table, np.float32(1.5 * self.width), *out, *np.empty((2, _TILE), np.float32))
        count, typical = out.reshape(2, self.channels, -1)[..., : math.prod(self.grid.shape)]
        return count.reshape(-1, *self.grid.shape), typical.reshape(-1, *self.grid.shape)
