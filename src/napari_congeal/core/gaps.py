"""Values that are not finite: finding them, and filling them in so that filters can pass over."""

from typing import Any

import numpy as np

from .jit import inlined, jit
from .simd import WIDTH, any_less, if_less, load_some, store_some


def readable(block: np.ndarray) -> np.ndarray:
    """A read-only float32 view or copy, so that one compiled kernel serves writable input too."""
    view = np.ascontiguousarray(block, np.float32).view()
    view.flags.writeable = False
    return view


def has_gaps(block: np.ndarray) -> bool:
    """Whether any value is NaN or infinite."""
    flat = block.reshape(-1)
    with np.errstate(all="ignore"):
        return not np.isfinite(flat @ flat) and not np.isfinite(flat).all()


@jit
def _split(values: np.ndarray, zeroed: np.ndarray, seen: np.ndarray) -> None:
    for at in range(0, len(values), WIDTH):
        count = len(values) - at
        value = load_some(values, at, count, 0)
        store_some(zeroed, at, if_less(abs(value), np.inf, value, 0), count)
        store_some(seen, at, if_less(abs(value), np.inf, 1, 0), count)


def split(block: np.ndarray) -> np.ndarray:
    """(2, *block.shape): the block with 0 in its gaps, and 1 where it has none."""
    out = np.empty((2, block.size), np.float32)
    _split(readable(block).reshape(-1), *out)
    return out.reshape(2, *block.shape)


@inlined
def _neighbours(at: int, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Along each axis, both ways. Past an edge, a pixel is its own neighbour."""
    depth, height, width = shape
    row = np.int64(np.uint64(at) // np.uint64(width))
    plane = np.int64(np.uint64(row) // np.uint64(height))
    z, y, x = plane % depth if depth > 1 else 0, row - plane * height, at - row * width
    return (
        at - (x > 0), at + (x < width - 1), at - width * (y > 0), at + width * (y < height - 1),
        at - height * width * (z > 0), at + height * width * (z < depth - 1),
    )  # fmt: skip


@jit
def _spread(
    source: np.ndarray,
    shape: tuple[int, ...],
    rings: int,
    queue: np.ndarray,
    found: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill ring by ring from the outside in. In `out`, NaN marks a gap, and infinity one in the `queue`."""
    size, end = len(source), 0
    for first in range(0, size, WIDTH):
        value = load_some(source, first, size - first, 0)
        store_some(out, first, if_less(abs(value), np.inf, value, np.nan), size - first)
        if any_less(if_less(abs(value), np.inf, 1, 0), 1):
            shore = False
            for step in (1, shape[2], shape[1] * shape[2] * (shape[0] > 1)):
                for at in (max(first - step, 0), min(first + step, size - 1)):
                    shore |= any_less(abs(load_some(source, at, size - at, np.nan)), np.inf)
            for at in range(first, min(first + WIDTH, size) if shore else 0):
                if np.isnan(out[at]):
                    for near in _neighbours(at, shape):
                        if abs(source[near]) < np.inf:
                            queue[end], out[at], end = at, np.inf, end + 1
                            break
    begin = 0
    while begin < end and rings:
        last = end
        for n in range(begin, last):
            total, count = 0.0, 0
            for near in _neighbours(queue[n], shape):
                if np.isnan(out[near]):
                    queue[end], out[near], end = near, np.inf, end + 1
                elif out[near] < np.inf:
                    total, count = total + out[near], count + 1
            found[n - begin] = total / count
        for n in range(begin, last):
            out[queue[n]] = found[n - begin]
        begin, rings = last, rings - 1
    for first in range(0, size, WIDTH):
        value = load_some(out, first, size - first, 0)
        if any_less(if_less(abs(value), np.inf, 1, 0), 1):
            store_some(out, first, if_less(abs(value), np.inf, value, 0), size - first)


def fill(block: np.ndarray, reach: int = -1) -> np.ndarray:
    """A copy in which each gap is the mean of its neighbours that are nearer to a value.

    Gaps are 0 in an image with no value, and further than `reach` steps from one, if that is given.
    """
    out = np.empty(block.shape, np.float32)
    scratch = (
        np.empty(block.size, np.min_scalar_type(-max(block.size, 2**30))),
        np.empty(block.size, np.float32),
    )
    _spread(readable(block).reshape(-1), block.shape[-3:], reach, *scratch, out.reshape(-1))
    return out
