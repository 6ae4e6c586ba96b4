"""Sampling blocks of images at warped positions, with linear or cubic B-spline weights."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .coefficients import PAD, REACH, pad, prefiltered
from .gaps import fill, has_gaps
from .jit import inlined, jit
from .simd import (
    WIDTH,
    any_less,
    every,
    floor,
    gather,
    head,
    if_less,
    load,
    load_some,
    prefetch,
    ramp,
    repeat,
    spread,
    store_some,
)

_NOTHING = np.empty((0, 0, 0, 0, 0), np.float32)


@inlined
def _weights(t: Any, cubic: bool) -> tuple[Any, ...]:
    """Of five taps, for positions from 0 to 2 past the second."""
    before, after = max(1 - t, 0), max(t - 1, 0)
    a = e = spread(0, WIDTH)
    b, d = before, after
    if cubic:
        a, e = before * before * (before * (1 / 6)), after * after * (after * (1 / 6))
        b, d = (2 - t) * (2 - t) * (1 / 3 - t * (1 / 6)) - 4 * a, t * t * (t * (1 / 6)) - 4 * e
    return a, b, 1 - a - b - (d + e), d, e


@inlined
def _inside(position: Any, size: int, margin: float) -> tuple[Any, Any]:
    """The nearest positions within an axis, and NaN for those that had to move."""
    inside = min(max(position, margin), size - 2 * PAD - 1 - margin)
    return inside, if_less(0, abs(inside - position), np.nan, position - position)


@inlined
def _shared(position: Any) -> tuple[int, int, Any]:
    """The first tap that any lane needs, how many they need in all, and each one's position among them.

    Six stands for any more than five.
    """
    ends = min(repeat(every(position, 15, WIDTH), WIDTH), repeat(every(position, 0, WIDTH), WIDTH))
    first = floor(min(max(ends, -(2**24)), 2**24))  # which is an integer, whatever the position
    t = position - first
    return int(head(first)) + PAD - 1, 6 if any_less(1, abs(t - 1)) else 4 + any_less(1, t), t


@inlined
def _abreast(source: np.ndarray, at: int, width: int, rows: int, down: Any, columns: int, across: Any) -> Any:
    """In one plane, samples that lie side by side in the source too. A vector is one tap of each."""
    value = spread(0, WIDTH)
    for row in range(5):
        if row < 4 or rows > 4:
            line = load(source, at) * across[0] + load(source, at + 1) * across[1]
            line = line + load(source, at + 2) * across[2] + load(source, at + 3) * across[3]
            if columns > 4:
                line += load(source, at + 4) * across[4]
            value, at = value + line * down[row], at + width
    prefetch(source, at + 3 * width)
    return value


@inlined
def _scattered(source: np.ndarray, at: int, width: int, lines: Any, down: Any, x: Any, across: Any) -> Any:
    """In one plane, samples that lie anywhere. Four lanes are the taps of one."""
    taps = repeat(spread(0, WIDTH), 4)
    for row in range(4):
        taps += gather(source, at + row * width, lines, width, x) * repeat(down[row], 4)
    left = every(taps, 0, 4) * across[0] + every(taps, 1, 4) * across[1]
    return left + every(taps, 2, 4) * across[2] + every(taps, 3, 4) * across[3]


@inlined
def _any_gap(gaps: np.ndarray, at: int, width: int) -> bool:
    """Among the middle three of the five taps, along both axes."""
    sizes = spread(0, WIDTH)
    for row in range(1, 4):
        sizes += abs(load(gaps, at + row * width + 1)) + abs(load(gaps, at + row * width + 3))
    return any_less(if_less(sizes, np.inf, 1, 0), 1)


@jit
def _sample(
    source: np.ndarray, gaps: np.ndarray, matrices: np.ndarray, field: np.ndarray, margins: tuple[float, ...],
    endless: bool, cubic: bool, out: np.ndarray,
) -> None:  # fmt: skip
    images, channels, depth, height, width = source.shape
    planes, rows, columns = out.shape[2:]
    area, size, zero, deep = height * width, planes * rows * columns, spread(0, WIDTH), depth > 1
    for c in range(images * channels):
        i, base, k, j = c // channels, c * depth * area, 0, -1
        last = (i + 1) * field.shape[1] - 1
        corner = base + (PAD - 1) * (deep * area + width + 1)  # the first tap of position 0
        zk, zj, zx, zc = matrices[i, 0, 0], matrices[i, 0, 1], matrices[i, 0, 2], matrices[i, 0, 3]
        yk, yj, yx, yc = matrices[i, 1, 0], matrices[i, 1, 1], matrices[i, 1, 2], matrices[i, 1, 3]
        xk, xj, xx, xc = matrices[i, 2, 0], matrices[i, 2, 1], matrices[i, 2, 2], matrices[i, 2, 3]
        for line in range(0, size, columns):
            k, j = (k, j + 1) if j + 1 < rows else (k + 1, 0)
            z0, y0, x0 = zk * k + zj * j + zc, yk * k + yj * j + yc, xk * k + xj * j + xc
            along = ramp() - WIDTH
            for start in range(0, columns, WIDTH):
                at, count, along = line + start, columns - start, along + WIDTH
                y, x = along * yx + y0, along * xx + x0
                if len(field):
                    y += load_some(field, (last - 1) * size + at, count, np.nan)
                    x += load_some(field, last * size + at, count, np.nan)
                down, outside = _inside(y, height, margins[1])
                across, aside = _inside(x, width, margins[2])
                # Lanes that have no value follow the others, so that the ends of rows are no slower.
                top, tall, ty = _shared(down + (y - y))
                left, wide, tx = _shared((across if endless else x) - ramp())
                z, front, thick, tz = zero, 0, 1, zero
                if deep:
                    free = along * zx + z0
                    if field.shape[1] == 3:
                        free += load_some(field, (last - 2) * size + at, count, np.nan)
                    z, beyond = _inside(free, depth, margins[0])
                    (front, thick, tz), aside = _shared(z + (free - free)), aside + beyond
                value = zero if endless else outside + aside
                first = base + front * area + top * width + left
                end = first + (thick - 1) * area + (tall - 1) * width + wide + WIDTH
                near = len(gaps) > 0
                # Taps of no weight may lie in the next row.
                if thick < 6 and tall < 6 and wide < 6 and base <= first and end <= base + depth * area:
                    near = near and (deep or _any_gap(gaps, first, width))
                    downs, acrosses = _weights(ty, cubic), _weights(tx, cubic)
                    if not deep:
                        value += _abreast(source, first, width, tall, downs, wide, acrosses)
                    for n in range(thick if deep else 0):
                        part = _abreast(source, first + n * area, width, tall, downs, wide, acrosses)
                        value += part * _weights(tz, cubic)[n]
                elif any_less(value, 1):
                    lines = floor(z) * height + floor(down)
                    downs = _weights(down - floor(down), cubic)
                    acrosses = _weights(across - floor(across), cubic)
                    for n in range(4 if deep else 1):
                        part = _scattered(
                            source, corner + n * area, width, lines, downs, floor(across), acrosses
                        )
                        value += part * _weights(z - floor(z), cubic)[n] if deep else part
                if near:  # is the nearest pixel a gap?
                    lines = floor(z + 1.5 * deep) * height + floor(down + 1.5)
                    nearest = every(gather(gaps, corner, lines, width, floor(across + 0.5)), 1, 4)
                    value += nearest - nearest
                store_some(out, c * size + at, value, count)


@dataclass(frozen=True)
class Sampler:
    """A block of images, (B, C, Z, Y, X), made ready to be sampled."""

    coefficients: np.ndarray  # padded by mirroring
    gaps: np.ndarray  # the images themselves, padded alike; empty if they have no gap
    margins: tuple[float, ...]  # how far inside the outermost pixel centres an image ends
    endless: bool
    cubic: bool

    @classmethod
    def of(
        cls, block: np.ndarray, order: int = 3, *, smooth: bool = False, endless: bool = False
    ) -> "Sampler":
        """Interpolate as scipy does at `order` 1 or 3.

        `smooth` is for fitting. It leaves out the cubic prefilter, which the solver applies once to the
        shared gradient instead, and it leaves out the rim, where mirroring would make up values.
        `endless` continues the rim's values outwards, for a specimen on an empty background.
        """
        margins = [(0.5 if size > 12 else -0.2) if smooth else -0.5 for size in block.shape[2:]]
        gaps = pad(block) if has_gaps(block) else _NOTHING
        if order == 3 and not smooth:
            coefficients = prefiltered(fill(block, REACH + 4) if len(gaps) else block)
        else:  # a sample that is nearest to a value has its taps within two pixels of it, along each axis
            coefficients = fill(gaps, 4 + 2 * (block.shape[2] > 1)) if len(gaps) else pad(block)
        return cls(coefficients, gaps, (0.0, 0.0, 0.0) if endless else tuple(margins), endless, order == 3)

    def __getitem__(self, index: np.ndarray) -> "Sampler":
        gaps = self.gaps[index] if len(self.gaps) else self.gaps
        return replace(self, coefficients=self.coefficients[index], gaps=gaps)

    def __call__(
        self, matrices: np.ndarray, shape: tuple[int, ...], field: np.ndarray | None = None
    ) -> np.ndarray:
        """Sample image i at `matrices[i] @ j + field[i, :, j]` for each index j of an array of `shape`.

        The field may leave out z. Samples outside the image, or nearest to one of its gaps, are NaN.
        """
        out = np.empty((*self.coefficients.shape[:2], *shape), np.float32)
        moves = _NOTHING if field is None else np.ascontiguousarray(field, np.float32)
        _sample(
            self.coefficients, self.gaps, np.ascontiguousarray(matrices, float), moves, self.margins,
            self.endless, self.cubic, out,
        )  # fmt: skip
        return out
