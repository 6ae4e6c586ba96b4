"""Sampling blocks of images at warped positions, with linear or cubic B-spline weights."""

from dataclasses import dataclass

import numpy as np

from .filters import correlate, fill, has_gaps, mirror, readable
from .jit import jit
from .simd import load, store, zeros

_PAD = 2
# The inverse of the cubic B-spline's [1, 4, 1] / 6, cut where it falls under float32's precision.
_POLE = np.sqrt(3) - 2
PREFILTER = np.sqrt(3) * _POLE ** np.abs(np.arange(-12, 13))
PREFILTER /= PREFILTER.sum()
# The weights of the four nearest samples, a row each, as polynomials in the fractional position.
_CUBIC = np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]], np.float32) / 6
_LINEAR = np.array([[0, 0, 0, 0], [1, -1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]], np.float32)
_NO_FIELD = np.empty((0, 3, 0), np.float32)
_RUN = 256


@jit
def _locate(
    position: np.ndarray, count: int, size: int, margin: float, stride: int, polynomials: np.ndarray,
    weights: np.ndarray, offsets: np.ndarray, outside: np.ndarray,
) -> None:  # fmt: skip
    """Add one axis' part to the offsets of a run's first taps, and find the four weights."""
    endless = margin < -1
    low, high = np.float32(0 if endless else margin), np.float32(size - 1 - (0 if endless else margin))
    beyond = np.float32(0 if endless else np.nan)
    for j in range(count):
        clamped = position[j] if position[j] > low else low
        clamped = clamped if clamped < high else high
        whole = np.floor(clamped)
        outside[j] += np.float32(0) if clamped == position[j] else beyond
        offsets[j] += np.int32(stride) * np.int32(whole + np.float32(_PAD - 1))
        position[j] = clamped - whole
    for k in range(4):
        a, b, c, d = polynomials[k, 0], polynomials[k, 1], polynomials[k, 2], polynomials[k, 3]
        for j in range(count):
            t = position[j]
            weights[k, j] = a + t * (b + t * (c + t * d))


@jit
def _plane(
    source: np.ndarray, base: int, width: int, offsets: np.ndarray, count: int, weights: np.ndarray,
    columns: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """The 4 x 4 weighted sums of a run of samples."""
    down, across, abreast = weights[1], weights[2], 0
    for group in range(0, count, 16):
        astray = np.int32(group + 16 > count)
        for j in range(16):
            astray |= (offsets[np.uint64(group + j)] - offsets[group]) ^ np.int32(j)
        abreast |= (astray == 0) << (group // 16)
        for j in range(group, min(group + 16, count) if astray else 0):  # a vector is four taps of one sample
            k = np.uint64(j)
            at = base + offsets[k]
            upper = load(source, at, 4) * down[0, k] + load(source, at + width, 4) * down[1, k]
            lower = (
                load(source, at + 2 * width, 4) * down[2, k] + load(source, at + 3 * width, 4) * down[3, k]
            )
            store(columns, 4 * j, upper + lower)
    for j in range(count if abreast + 1 < 1 << (count + 15) // 16 else 0):
        left = columns[4 * j] * across[0, j] + columns[4 * j + 1] * across[1, j]
        out[j] = left + columns[4 * j + 2] * across[2, j] + columns[4 * j + 3] * across[3, j]
    # Under a small warp most samples lie abreast in the source too, and a vector is one tap of 16 samples.
    for group in range(0, count, 16):
        if abreast >> (group // 16) & 1:
            total = zeros(16)
            for row in range(4):
                at, line = base + offsets[group] + row * width, zeros(16)
                for column in range(4):
                    line = line + load(source, at + column, 16) * load(across, column * _RUN + group, 16)
                total = total + line * load(down, row * _RUN + group, 16)
            store(out, group, total)


@jit
def _sample(
    source: np.ndarray, gaps: np.ndarray, matrices: np.ndarray, field: np.ndarray, margins: np.ndarray,
    polynomials: np.ndarray, out: np.ndarray, scratch: np.ndarray, weights: np.ndarray, offsets: np.ndarray,
    columns: np.ndarray,
) -> None:  # fmt: skip
    images, channels, depth, height, width = source.shape
    total = out.shape[2] * out.shape[3] * out.shape[4]
    flat = out.reshape(-1)
    outside, position, lattice = scratch[0], scratch[1], scratch[2:]
    strides = (height * width, width, 1)
    z = y = x = 0
    for start in range(0, total, _RUN):  # runs ignore the ends of rows, so that small images vectorise too
        count = min(_RUN, total - start)
        done = 0
        while done < count:
            part = min(count - done, out.shape[4] - x)
            zs, ys, xs = lattice[0, done:], lattice[1, done:], lattice[2, done:]
            for j in range(part):
                zs[j], ys[j], xs[j] = z, y, np.int32(x + j)
            done, x = done + part, (x + part) % out.shape[4]
            if x == 0:
                y = (y + 1) % out.shape[3]
                z += y == 0
        for i in range(images):
            for j in range(count):
                outside[j], offsets[j] = 0, 0
            for axis in range(1 if depth == 1 else 0, 3):
                a, b, c, d = (
                    matrices[i, axis, 0],
                    matrices[i, axis, 1],
                    matrices[i, axis, 2],
                    matrices[i, axis, 3],
                )
                for j in range(count):
                    position[j] = a * lattice[0, j] + b * lattice[1, j] + c * lattice[2, j] + d
                if len(field):
                    moved = field[i, axis, start:]
                    for j in range(count):
                        position[j] += moved[j]
                size = source.shape[2 + axis] - 2 * _PAD
                _locate(
                    position,
                    count,
                    size,
                    margins[axis],
                    strides[axis],
                    polynomials,
                    weights[axis],
                    offsets,
                    outside,
                )
            for channel in range(channels):
                target = flat[(i * channels + channel) * total + start :]
                for plane in range(1 if depth == 1 else 4):
                    base = ((i * channels + channel) * depth + plane) * height * width
                    _plane(source, base, width, offsets, count, weights, columns, position)
                    if depth == 1:
                        for j in range(count):
                            target[j] = position[j] + outside[j]
                    else:
                        before, share = target if plane else outside, weights[0, plane]
                        for j in range(count):
                            target[j] = before[j] + position[j] * share[j]
                for j in range(count if gaps.size else 0):  # is the nearest pixel a gap?
                    at = (i * channels + channel) * depth * height * width + offsets[j]
                    for axis in range(1 if depth == 1 else 0, 3):
                        at += strides[axis] * (1 + (weights[axis, 2, j] > weights[axis, 1, j]))
                    target[j] += gaps.flat[np.uint64(at)]


@dataclass(frozen=True)
class Sampler:
    """A block of images, (B, C, Z, Y, X), made ready to be sampled."""

    coefficients: np.ndarray  # padded by mirroring
    polynomials: np.ndarray
    margins: np.ndarray  # how far inside the outermost pixel centres an image ends
    gaps: np.ndarray  # padded alike: NaN at a gap and 0 elsewhere; empty if there is none

    @classmethod
    def of(
        cls, block: np.ndarray, order: int = 3, *, smooth: bool = False, endless: bool = False
    ) -> "Sampler":
        """Interpolate as scipy does at `order` 1 or 3.

        `smooth` is for fitting. It leaves out the cubic prefilter, which the solver applies once to the
        shared gradient instead, and it leaves out the rim, where mirroring would make up values.
        `endless` continues the rim's values outwards, for a specimen on an empty background.
        """
        axes, gaps = (
            (2, 3, 4) if block.shape[2] > 1 else (3, 4),
            np.empty((len(block), 0, 0, 0, 0), np.float32),
        )
        if has_gaps(block):
            with np.errstate(invalid="ignore"):
                gaps, block = _padded(block * np.float32(0), axes), fill(block)
        margins = np.array([(0.5 if size > 12 else -0.2) if smooth else -0.5 for size in block.shape[2:]])
        margins -= 100 * endless
        if order == 3 and not smooth:
            block = correlate(block, PREFILTER, 4, pad=_PAD)
            for axis in axes[:-1]:
                block = _recursive(block, axis)
        else:
            block = _padded(block, axes)
        return cls(block, _CUBIC if order == 3 else _LINEAR, margins, gaps)

    def __getitem__(self, index: np.ndarray) -> "Sampler":
        return Sampler(self.coefficients[index], self.polynomials, self.margins, self.gaps[index])

    def __call__(
        self, matrices: np.ndarray, shape: tuple[int, ...], field: np.ndarray | None = None
    ) -> np.ndarray:
        """Sample image i at `matrices[i] @ j + field[i, :, j]` for each index j of an array of `shape`.

        Samples outside the image, or nearest to one of its gaps, are NaN.
        """
        out = np.empty((*self.coefficients.shape[:2], *shape), np.float32)
        moves = (
            _NO_FIELD if field is None else np.ascontiguousarray(field, np.float32).reshape(len(out), 3, -1)
        )
        scratch = [np.empty(size, np.float32) for size in ((5, _RUN), (3, 4, _RUN), 4 * _RUN)]
        _sample(
            self.coefficients, self.gaps, np.ascontiguousarray(matrices, np.float32), moves, self.margins,
            self.polynomials, out, scratch[0], scratch[1], np.empty(_RUN, np.int32), scratch[2],
        )  # fmt: skip
        return out


@jit
def _pad(block: np.ndarray, out: np.ndarray) -> None:
    depth, height, width = block.shape[1:]
    for i in range(len(block)):
        for z in range(out.shape[1]):
            for y in range(out.shape[2]):
                row, target = block[i, mirror(z - _PAD, depth), mirror(y - _PAD, height)], out[i, z, y]
                for x in range(width):
                    target[x + _PAD] = row[x]
                for x in range(_PAD):
                    target[x], target[width + _PAD + x] = (
                        row[mirror(x - _PAD, width)],
                        row[mirror(width + x, width)],
                    )


@jit
def _down_and_up(source: np.ndarray, out: np.ndarray) -> None:
    size, pole = source.shape[1], np.float32(_POLE)
    for o in range(len(source)):
        rows, last = out[o], out[o, -1]
        last[:] = 0  # as scratch: the causal sum runs in from far enough outside to have forgotten its start
        for j in range(-13, size):
            row, target = source[o, mirror(j, size)], rows[j + _PAD] if j >= 0 else last
            before = rows[j + _PAD - 1] if j > 0 else last
            for x in range(len(row)):
                target[x] = np.float32(6) * row[x] + pole * before[x]
        end, before = rows[size + _PAD - 1], rows[mirror(size - 2, size) + _PAD]
        for x in range(len(end)):
            end[x] = (end[x] + pole * before[x]) * pole / (pole * pole - np.float32(1))
        for j in range(size + _PAD - 2, _PAD - 1, -1):
            target, after = rows[j], rows[j + 1]
            for x in range(len(target)):
                target[x] = pole * (after[x] - target[x])
        for j in range(2 * _PAD):
            outer = j - _PAD if j < _PAD else size + j - _PAD
            target, row = rows[outer + _PAD], rows[mirror(outer, size) + _PAD]
            for x in range(len(row)):
                target[x] = row[x]


def _recursive(block: np.ndarray, axis: int) -> np.ndarray:
    """PREFILTER and padding along an axis that is not the last, where its recursive form vectorises."""
    shape, outer = list(block.shape), int(np.prod(block.shape[:axis]))
    shape[axis] += 2 * _PAD
    out = np.empty(shape, np.float32)
    _down_and_up(block.reshape(outer, block.shape[axis], -1), out.reshape(outer, shape[axis], -1))
    return out


def _padded(block: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    out = np.empty([size + 2 * _PAD * (axis in axes) for axis, size in enumerate(block.shape)], np.float32)
    _pad(readable(block).reshape(-1, *block.shape[2:]), out.reshape(-1, *out.shape[2:]))
    return out
