"""The per-pixel Parzen density of the aligned images, as a sum that each image adds to."""

import math
import threading
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .grid import Grid
from .jit import jit
from .parallel import each

_TILE = 256  # pixels whose bins lie together in memory
# Sums are in fixed point, so that their order cannot matter. This many images fit in int32.
MOST_IMAGES, _UNIT, _LIMIT = 256, 2.0**16, 127
_LOCKS = [threading.Lock() for _ in range(8)]


@jit
def _place(value: float, first: float, width: float, bins: int) -> Any:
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
def _share(place: float, centre: int) -> Any:
    return max(np.float32(1) - abs(place - np.float32(centre)), np.float32(0))


@jit
def _add(
    table: np.ndarray, images: np.ndarray, weights: np.ndarray, first: float, width: float, begin: int,
    end: int, value: np.ndarray, place: np.ndarray,
) -> None:  # fmt: skip
    tiles, bins = table.shape[1:3]
    for row in range(begin, end):
        channel, tile = row // tiles, row % tiles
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
def _shift(
    table: np.ndarray,
    images: np.ndarray,
    first: float,
    width: float,
    floor: np.ndarray,
    shift: np.ndarray,
    scratch: np.ndarray,
) -> None:
    value, place, mass, moment = scratch[0], scratch[1], scratch[2], scratch[3]
    channels, tiles, bins = table.shape[:3]
    for channel in range(channels):
        for tile in range(tiles):
            part = slice(tile * _TILE, (tile + 1) * _TILE)
            for i in range(len(images)):
                out, own = shift[i, channel, part], floor[i]
                _bin(images[i, channel, part], first, width, bins, value, place)
                for j in range(len(out)):
                    mass[j], moment[j] = 0, 0
                for b in range(bins):
                    counts, sums = table[channel, tile, b, 0], table[channel, tile, b, 1]
                    for j in range(len(out)):
                        share = _share(place[j], b)
                        mass[j] += share * np.float32(counts[j])
                        moment[j] += share * np.float32(sums[j])
                for j in range(len(out)):
                    out[j] = (value[j] * mass[j] - moment[j]) / (mass[j] + own)


@jit
def _saving(
    table: np.ndarray, images: np.ndarray, own: np.ndarray, weights: np.ndarray, first: float, width: float,
    use: np.ndarray, stride: int, scratch: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    value, place, before, mass, total = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    channels, tiles, bins = table.shape[:3]
    for channel in range(channels):
        for tile in range(0, tiles if use[channel] else 0, stride):
            part = slice(tile * _TILE, (tile + 1) * _TILE)
            for i in range(len(images)):
                values, weight = images[i, channel, part], weights[i]
                _bin(own[i, channel, part], first, width, bins, value, before)
                _bin(values, first, width, bins, value, place)
                for j in range(len(values)):
                    mass[j], total[j] = 0, 0
                for b in range(bins):
                    counts = table[channel, tile, b, 0]
                    for j in range(len(values)):
                        others = np.float32(counts[j]) * np.float32(1 / _UNIT) - weight * _share(before[j], b)
                        mass[j] += _share(place[j], b) * max(others, np.float32(0))
                        total[j] += max(others, np.float32(0))
                seen = np.float32(0)
                for j in range(len(values)):
                    # One image's worth of a flat density, and a fiftieth of the rest, keep p above zero.
                    ratio = (mass[j] / width + np.float32(1) + total[j] * np.float32(0.02)) / (
                        total[j] + np.float32(1)
                    )
                    mass[j] = ratio if place[j] >= 0 else np.float32(1)
                    seen += np.float32(place[j] >= 0)
                for start in range(0, len(values), 64):  # few logarithms, of products that cannot overflow
                    product, run = 1.0, mass[start : min(start + 64, len(values))]
                    for j in range(len(run)):
                        product *= run[j]
                    out[0, i] += np.log(product)
                out[1, i] += seen


@jit
def _centre(
    table: np.ndarray,
    reach: float,
    count: np.ndarray,
    typical: np.ndarray,
    weight: np.ndarray,
    total: np.ndarray,
) -> None:
    tiles, bins = table.shape[:2]
    for tile in range(tiles):
        centre, seen = typical[tile], count[tile]
        for j in range(_TILE):
            centre[j] = 0
        for turn in range(4 if bins > 4 else 1):  # the plain mean, then reweighted means about the last
            narrow = np.float32(turn > 0) / reach
            for j in range(_TILE):
                weight[j], total[j] = 0, 0
            for b in range(bins):
                counts, sums = table[tile, b, 0], table[tile, b, 1]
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

    def shift(self, images: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each value t less its mean-shift point m, and each image's mean of −log p on a sample.

        The density holds the images with `weights`. Each is made up to a full weight at its own value, so
        that a value far from all others is pulled nowhere.
        """
        flat = images.reshape(*images.shape[:2], -1)
        shift, floor = np.empty_like(flat), ((0.7 * (1 - weights) + 0.001) * _UNIT).astype(np.float32)
        _shift(self.table, flat, *self._scale, floor, shift, np.empty((4, _TILE), np.float32))
        nats, pixels = self.saving(
            images, images, weights, np.ones(self.channels, np.float32), 1 + self.table.shape[1] // 8
        )
        return shift.reshape(images.shape), -nats / np.maximum(pixels, 1)

    def saving(
        self, images: np.ndarray, own: np.ndarray, weights: np.ndarray, use: np.ndarray, stride: int = 1
    ) -> np.ndarray:
        """Σ log p over each image's values in the channels to `use`, and how many those are: (2, B).

        `own` is how the images were added, with `weights`; each is left out of its own density.
        """
        images, own = (a.reshape(*a.shape[:2], -1) for a in (images, own))
        out, scratch = np.zeros((2, len(images))), np.empty((5, _TILE), np.float32)
        _saving(self.table, images, own, weights.astype(np.float32), *self._scale, use, stride, scratch, out)
        return out

    def centre(self) -> tuple[np.ndarray, np.ndarray]:
        """The weight of the images that saw each pixel, and their typical value or NaN: (C, Z, Y, X).

        The typical value is the mean, but for values a few kernel widths from the bulk, which hardly count.
        """
        out = np.empty((2, self.channels, self.table.shape[1], _TILE), np.float32)
        table, rows = self.table.reshape(-1, *self.table.shape[2:]), out.reshape(2, -1, _TILE)
        cuts = [slice(start, start + 512) for start in range(0, len(table), 512)]
        each(
            lambda cut: _centre(
                table[cut], np.float32(1.5 * self.width), *rows[:, cut], *np.empty((2, _TILE), np.float32)
            ),
            cuts,
        )
        flat = out.reshape(2, self.channels, -1)[..., : math.prod(self.grid.shape)]
        count, typical = (np.ascontiguousarray(part).reshape(-1, *self.grid.shape) for part in flat)
        return count, typical
