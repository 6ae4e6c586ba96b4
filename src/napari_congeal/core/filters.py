"""Separable filters on blocks of images. scipy.ndimage does the same, ten times more slowly."""

import math
from functools import lru_cache

import numpy as np

from .gaps import has_gaps, readable, split
from .jit import jit
from .simd import WIDTH, every, joined, load, load_some, spread, store, store_some

BINOMIAL = np.array([1, 3, 3, 1], np.float32) / 8
SAME = np.ones(1, np.float32)
_SLOPE = np.array([-1, 0, 1]) / 2


@lru_cache(256)
def mirrored(size: int, before: int, after: int) -> np.ndarray:
    """The indices of an axis, continued by mirroring."""
    return np.pad(np.arange(size), (before, after), "reflect")


@lru_cache(256)
def _ends(size: int, before: int, after: int) -> np.ndarray:
    """Only the mirrored ones, since a line may be a whole plane."""
    return np.delete(np.pad(np.arange(size), (before, after), "reflect"), np.s_[before : before + size])


@jit
def _correlate(
    source: np.ndarray, down: np.ndarray, rows: np.ndarray, across: np.ndarray, ends: np.ndarray,
    left: int, strides: tuple[int, int], lines: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """Filter a few `rows` into `lines`, continue them with the columns `ends`, and filter along them."""
    (_, height, width), (images, tall, wide), (run, pitch) = source.shape, out.shape, lines.shape
    for i in range(images):
        for top in range(0, tall, run):
            count = min(run, tall - top)
            for n in range(count):
                first = (top + n) * strides[0]
                for x in range(0, width, WIDTH):
                    value = spread(0, WIDTH)
                    for k in range(len(down)):
                        at = (i * height + rows[np.uint64(first + k)]) * width + x
                        value += load_some(source, at, width - x, 0) * down[k]
                    store(lines, n * pitch + left + x, value)
            for edge in range(len(ends)):
                outer, inner = np.uint64(edge if edge < left else edge + width), np.uint64(left + ends[edge])
                for n in range(count):
                    lines[n, outer] = lines[n, inner]
            for n in range(count):
                for x in range(0, wide * strides[1], 2 * WIDTH):
                    value = later = spread(0, WIDTH)
                    for k in range(len(across)):
                        value += load(lines, n * pitch + x + k) * across[k]
                        later += load(lines, n * pitch + x + k + WIDTH) * across[k]
                    at = (i * tall + top + n) * wide
                    if strides[1] == 2:
                        store_some(out, at + x // 2, every(joined((value, later)), 0, 2), wide - x // 2)
                    else:
                        store_some(out, at + x, value, wide - x)
                        store_some(out, at + x + WIDTH, later, wide - x - WIDTH)


def in_plane(block: np.ndarray, down: np.ndarray, across: np.ndarray, pad: int = 0) -> np.ndarray:
    """Correlate along the last two axes with centred taps, mirroring at the ends.

    An even number of taps, which centres them between two samples, keeps every second result. `pad` adds
    results at both ends.
    """
    *others, height, width = block.shape
    above, left = (len(down) - 1) // 2 + pad, (len(across) - 1) // 2 + pad
    strides = 2 - len(down) % 2, 2 - len(across) % 2
    shape = -(-height // strides[0]) + 2 * pad, -(-width // strides[1]) + 2 * pad
    out = np.empty((math.prod(others), *shape), np.float32)
    _correlate(
        readable(block).reshape(len(out), height, width),
        np.asarray(down, np.float32), mirrored(height, above, above + 1),
        np.asarray(across, np.float32), _ends(width, left, left + 1),
        left, strides, np.zeros((1 + 1024 // width, width + 2 * left + 3 * WIDTH), np.float32), out,
    )  # fmt: skip
    return out.reshape(*others, *shape)


def correlate(block: np.ndarray, taps: np.ndarray, axis: int) -> np.ndarray:
    """As `in_plane`, along any one axis."""
    axis %= block.ndim
    if axis == block.ndim - 1:
        return in_plane(block, SAME, taps)
    out = in_plane(block.reshape(*block.shape[: axis + 1], math.prod(block.shape[axis + 1 :])), taps, SAME)
    return out.reshape(*out.shape[:-1], *block.shape[axis + 1 :])


def gradient(block: np.ndarray) -> np.ndarray:
    """Central differences along y and x, on a new first axis."""
    return np.array([correlate(block, _SLOPE, axis) for axis in (-2, -1)])


@lru_cache(32)
def gaussian(sigma: float) -> np.ndarray:
    """The taps of a Gaussian."""
    reach = math.ceil(3 * sigma)
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    return taps / taps.sum()


def _along(block: np.ndarray, taps: np.ndarray, axes: tuple[bool, ...]) -> np.ndarray:
    """Filter along those of the last three axes that are marked."""
    block = in_plane(block, taps if axes[1] else SAME, taps if axes[2] else SAME)
    return correlate(block, taps, -3) if axes[0] else block


def blur(block: np.ndarray, sigma: float) -> np.ndarray:
    """Gaussian blur along those of the last three axes that have an extent."""
    return _along(block, gaussian(sigma), tuple(size > 1 for size in block.shape[-3:]))


def halve(block: np.ndarray, axes: tuple[bool, ...]) -> np.ndarray:
    """The next level of a pyramid, along the marked (z, y, x). A sample that is mostly gaps is NaN."""
    plain = _along(block, BINOMIAL, axes)
    if not has_gaps(plain):
        return plain
    total, weight = _along(split(block), BINOMIAL, axes)
    # Judged against what is usual in its image, or a fine mask, as of every other row, would leave nothing.
    flat = weight.reshape(*weight.shape[:-3], -1)
    flat[flat <= 0.6 * (np.vecdot(flat, flat) / (flat.sum(-1) + 1e-9))[..., None]] = np.nan
    return total / weight
