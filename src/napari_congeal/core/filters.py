"""Separable filters on blocks of images. scipy.ndimage does the same, ten times more slowly."""

import math

import numpy as np

from .jit import jit
from .simd import load, store, zeros

BINOMIAL = np.array([1, 3, 3, 1]) / 8


@jit
def mirror(index: int, size: int) -> int:
    if 0 <= index < size:
        return index
    index = abs(index) % max(2 * size - 2, 1)
    return min(index, 2 * size - 2 - index)


@jit
def _combine(
    source: np.ndarray, offsets: np.ndarray, taps: np.ndarray, out: np.ndarray, at: int, width: int
) -> None:
    """out[at + x] = Σ_k taps[k] source[offsets[k] + x], for x under `width`."""
    if width < 16:
        for x in range(width):
            value = np.float32(0)
            for k in range(len(taps)):
                value += source[offsets[k] + x] * taps[k]
            out[at + x] = value
        return
    for start in range(0, width, 32):  # two sums at once hide the adder's latency
        x, x2 = min(start, width - 16), min(start + 16, width - 16)
        first, second = zeros(16), zeros(16)
        for k in range(len(taps)):
            first = first + load(source, offsets[k] + x, 16) * taps[k]
            second = second + load(source, offsets[k] + x2, 16) * taps[k]
        store(out, at + x, first)
        store(out, at + x2, second)


@jit
def _correlate(
    source: np.ndarray,
    out: np.ndarray,
    taps: np.ndarray,
    sizes: tuple[int, ...],
    offsets: np.ndarray,
    line: np.ndarray,
) -> None:
    outer, size, inner, length, first, stride = sizes
    span = (length - 1) * stride + len(taps)
    for o in range(outer):
        if inner > 1:
            for j in range(length):
                for k in range(len(taps)):
                    offsets[k] = (o * size + mirror(first + j * stride + k, size)) * inner
                _combine(source, offsets, taps, out, (o * length + j) * inner, inner)
            continue
        # Along the last axis the taps slide over a mirrored copy of the line, split by phase if strided.
        phase = (span + stride - 1) // stride
        begin = min((max(-first, 0) + 1) // stride * stride, span)
        count = max(min(span - begin, size - first - begin), 0) // stride
        row = source[o * size + first + begin :]
        even, odd = line[begin // stride :], line[phase + begin // stride :]
        if stride == 1:
            for j in range(count):
                even[j] = row[j]
        else:
            for j in range(count):
                even[j], odd[j] = row[2 * j], row[2 * j + 1]
        odds = stride - 1
        for edge in range(span - count * stride):
            j = edge if edge < begin else edge + count * stride
            line[(j & odds) * phase + (j >> odds)] = source[o * size + mirror(first + j, size)]
        for k in range(len(taps)):
            offsets[k] = (k & odds) * phase + (k >> odds)
        _combine(line, offsets, taps, out, o * length, length)


def readable(block: np.ndarray) -> np.ndarray:
    """A read-only float32 view or copy, so that one compiled kernel serves writable input too."""
    view = np.ascontiguousarray(block, np.float32).view()
    view.flags.writeable = False
    return view


def correlate(
    block: np.ndarray, taps: np.ndarray, axis: int, *, halve: bool = False, pad: int = 0
) -> np.ndarray:
    """Correlate along one axis with centred `taps`, mirroring at the ends.

    `halve` keeps every second sample, for an even number of taps. `pad` adds samples at both ends.
    """
    shape = list(block.shape)
    size, axis = shape[axis], axis % block.ndim
    shape[axis] = length = (size + 1) // 2 if halve else size + 2 * pad
    out = np.empty(shape, np.float32)
    first = -((len(taps) - 1) // 2) - pad
    sizes = (math.prod(shape[:axis]), size, math.prod(shape[axis + 1 :]), length, first, 1 + halve)
    scratch = np.empty(len(taps), np.intp), np.empty(2 * length + len(taps) + 2, np.float32)
    _correlate(readable(block).reshape(-1), out.reshape(-1), np.asarray(taps, np.float32), sizes, *scratch)
    return out


def gaussian(sigma: float) -> np.ndarray:
    """The taps of a Gaussian."""
    reach = math.ceil(3 * sigma)
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    return taps / taps.sum()


def blur(block: np.ndarray, sigma: float) -> np.ndarray:
    """Gaussian blur along those of the last three axes that have an extent."""
    for axis in (-3, -2, -1):
        if block.shape[axis] > 1:
            block = correlate(block, gaussian(sigma), axis)
    return block


def has_gaps(block: np.ndarray) -> bool:
    """Whether any value is NaN or infinite."""
    flat = block.reshape(-1)
    with np.errstate(all="ignore"):
        return not np.isfinite(flat @ flat) and not np.isfinite(flat).all()


def halve(block: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The next level of a pyramid. A sample is NaN unless most of its weight is finite."""

    def reduce(values: np.ndarray) -> np.ndarray:
        for axis in axes:
            values = correlate(values, BINOMIAL, axis, halve=True)
        return values

    plain = reduce(block)
    if not has_gaps(plain):
        return plain
    seen = np.isfinite(block)
    weight = reduce(seen)
    weight[weight <= 0.6] = np.nan
    return reduce(np.where(seen, block, 0)) / weight


@jit
def _spread(
    values: np.ndarray,
    shape: tuple[int, ...],
    gaps: np.ndarray,
    queued: np.ndarray,
    queue: np.ndarray,
    found: np.ndarray,
) -> None:
    """Fill the gaps of flat images ring by ring from the outside in, each with the mean of its neighbours."""
    strides = (shape[1] * shape[2], shape[2], 1)
    ring, begin, end = gaps, 0, 0
    while len(ring):  # the first turn only finds the outermost ring
        for n in range(len(ring)):
            at, total, count = ring[n], np.float32(0), 0
            for axis in range(3):
                place = at // strides[axis] % shape[axis]
                for near in (
                    at - strides[axis] * (place > 0),
                    at + strides[axis] * (place < shape[axis] - 1),
                ):
                    if np.isfinite(values[near]):
                        total, count = total + values[near], count + 1
                    elif begin and not queued[near]:
                        queue[end], queued[near], end = near, True, end + 1
            found[n] = total / max(count, 1)
            if not begin and count:
                queue[end], queued[at], end = at, True, end + 1
        for n in range(len(ring) if begin else 0):
            values[ring[n]] = found[n]
        ring, begin = queue[max(begin - 1, 0) : end], end + 1
    for at in gaps:
        values[at] = values[at] if queued[at] else 0


def fill(block: np.ndarray) -> np.ndarray:
    """A copy in which values that are not finite continue the nearest that are, or are 0 if none is."""
    filled = np.array(block, np.float32, order="C")
    values = filled.reshape(-1)
    gaps = np.flatnonzero(~np.isfinite(values))
    _spread(
        values,
        filled.shape[-3:],
        gaps,
        np.zeros(len(values), bool),
        np.empty_like(gaps),
        np.empty(len(gaps), np.float32),
    )
    return filled
