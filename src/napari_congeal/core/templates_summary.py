"""Each pixel's values over the whole stack, summarised in one pass as a few weighted components.

The parts are float32 (tiles, 3, components, LANES): the count, the mean and the sum of squared deviations of
each component, sorted by mean. A tile is LANES pixels.
"""

import math

import numpy as np

from .jit import jit
from .lanes import LANES, lanes, padded, vectors
from .simd import WIDTH, aligned, if_less, prefetch, spread

COUNT, MEAN, SCATTER = range(3)
VACANT = 1e15  # the mean of a component with no values: it sorts last, and its square fits float32


def components_for(count: int, pixels: int) -> int:
    """As many as the images, if that is cheap: the work for a pixel grows as their square."""
    in_step_with_the_data, at_no_cost = min(math.isqrt(2 * count), 8), min(math.isqrt(2**20 // pixels), 32)
    return min(count, max(in_step_with_the_data, at_no_cost, 4))


def tiled(images: np.ndarray) -> np.ndarray:
    """Images (B, ...) as (B, tiles, LANES), padded with NaN."""
    return vectors(padded(np.asarray(images, np.float32).reshape(len(images), -1), np.nan))


class Summary:
    """The summary of no images, to `add` images or `+=` other summaries to. The order matters a little."""

    def __init__(self, components: int, pixels: int) -> None:
        self.components, self.tiles = components, -(-pixels // LANES)
        self.parts = aligned((self.tiles, 3, components, LANES))
        self.parts[:, MEAN] = VACANT

    def at(self, tiles: slice | np.ndarray) -> np.ndarray:
        """The parts of some tiles."""
        return self.parts[tiles]

    def shares(self) -> list[slice]:
        """Runs of tiles for the threads to share out."""
        size = max(1, min(2**17 // (LANES * self.components), self.tiles // 4))
        return [slice(start, start + size) for start in range(0, self.tiles, size)]

    def add(self, blocks: list[np.ndarray], weights: list[np.ndarray], tiles: slice) -> None:
        """Add some tiles of tiled blocks, given a weight for each image."""
        for images, weight in zip(blocks, weights, strict=True):
            _absorb(self.parts, images, weight, *tiles.indices(len(self.parts))[:2])

    def __iadd__(self, other: "Summary") -> "Summary":
        rows = other.parts.reshape(-1, *other.parts.shape[2:])
        _absorb(self.parts, rows, np.empty(0, np.float32), 0, len(self.parts))
        return self

    def deviation(self) -> float:
        """The RMS distance of the values from their pixel's mean, over a sample of the pixels."""
        count, mean, scatter = self.at(slice(0, None, self.tiles // 512 | 1)).swapaxes(0, 1)
        centre = (count * mean).sum(1, keepdims=True) / np.maximum(count.sum(1, keepdims=True), 1)
        return math.sqrt((scatter + count * (mean - centre) ** 2).sum() / max(count.sum(), 1))


class Few(Summary):
    """Tiled images that take less room than their summary would. Its parts are made as they are needed."""

    def __init__(self, components: int, images: list[np.ndarray], weights: np.ndarray) -> None:
        self.components, self.tiles, self.images, self.weights = components, len(images[0]), images, weights

    def at(self, tiles: slice | np.ndarray) -> np.ndarray:
        values = np.array([image[tiles] for image in self.images])
        summary = Summary(self.components, values[0].size)
        summary.add([values], [self.weights], slice(None))
        return summary.parts


@jit
def _absorb(summary: np.ndarray, new: np.ndarray, weights: np.ndarray, start: int, stop: int) -> None:
    """Add tiled images with a weight each or, with no weights, the rows of another summary.

    Each value is sorted in among the components and, if that makes one too many, the two closest are
    joined. This needs no range in advance, and a rare value far from the rest keeps a component of its own.
    """
    parts, source, last = lanes(summary), lanes(new), summary.shape[2] - 1
    images = len(weights) > 0
    size = 3 * (last + 1) * LANES
    for tile in range(start, stop):
        for at in range((tile + 1) * size, (tile + 2) * size, WIDTH):
            prefetch(summary, at)
        for i in range(len(weights) if images else last + 1):
            if images:
                value = source[i, tile]
                count, scatter = if_less(abs(value), VACANT, weights[i], 0), spread(0, LANES)
            else:
                count, scatter = source[3 * tile + COUNT, i], source[3 * tile + SCATTER, i]
                value = source[3 * tile + MEAN, i]
            value = if_less(0, count, value, VACANT)
            closest, joined, below = spread(np.inf, LANES), spread(0, LANES), spread(-np.inf, LANES)
            for m in range(last + 1):  # the larger of the two is carried on upwards
                n, mean, own = parts[tile, COUNT, m], parts[tile, MEAN, m], parts[tile, SCATTER, m]
                parts[tile, COUNT, m], count = if_less(value, mean, count, n), if_less(value, mean, n, count)
                parts[tile, SCATTER, m] = if_less(value, mean, scatter, own)
                scatter = if_less(value, mean, own, scatter)
                mean, value = if_less(value, mean, value, mean), if_less(value, mean, mean, value)
                parts[tile, MEAN, m], gap, below = mean, mean - below, mean
                joined, closest = if_less(gap, closest, m - 1, joined), if_less(gap, closest, gap, closest)
            joined = if_less(if_less(0, count, value - below, -1), closest, last, joined)
            for m in range(last, -1, -1):  # and back down, as far as the pair to join
                n, mean, own = parts[tile, COUNT, m], parts[tile, MEAN, m], parts[tile, SCATTER, m]
                kept, taken = if_less(joined, m, 0, n), if_less(m, joined, 0, count)
                gap, both = value - mean, kept + taken
                shift = gap * taken / (both + 1e-20)
                parts[tile, COUNT, m], parts[tile, MEAN, m] = both, if_less(joined, m, value, mean + shift)
                joint = own + if_less(m, joined, 0, scatter + n * gap * shift)
                parts[tile, SCATTER, m] = if_less(joined, m, scatter, joint)
                count, value, scatter = n, mean, own
