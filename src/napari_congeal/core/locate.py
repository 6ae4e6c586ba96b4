"""The search over all shifts at once, by FFT. It brings the images within reach of the local steps."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import fft

from .filters import blur
from .gaps import has_gaps
from .grid import Grid
from .jit import inlined, jit
from .parallel import Steps, each
from .ranks import median, quantile
from .resample import Sampler
from .simd import WIDTH, largest, load_some, spread, store_some

FOUND = 3.5  # the score, in standard deviations of chance, from which a peak at the expected place counts
SURE = 11.0  # the score that no likeness of mere parts reaches
_SAMPLE = 2.3  # pixels along each axis to one independent sample of the features


def features(
    images: np.ndarray, use: np.ndarray, stripes: tuple[int, ...] = (), even: bool = True
) -> np.ndarray:
    """Band-passed (B, C, Z, Y, X) images of unit variance, 0 where nothing was seen.

    `even` contrast keeps bright debris from deciding, but drowns a few faint spots in the noise around them.
    """
    images = images if use.all() else images[:, use > 0]
    seen = np.isfinite(images) if has_gaps(images) else None

    def smooth(values: np.ndarray, sigma: float) -> np.ndarray:
        if seen is None:
            return blur(values, sigma)
        return np.where(
            seen, blur(np.where(seen, values, 0), sigma) / (blur(seen, sigma) + np.float32(1e-9)), 0
        )

    band = smooth(images, 0.6) - smooth(images, 2.6)
    for axis in stripes:
        band -= np.median(band, axis, keepdims=True) * (True if seen is None else seen)
    peak = np.abs(band).max((2, 3, 4), keepdims=True)
    size = np.abs(images if seen is None else np.where(seen, images, 0)).max((2, 3, 4), keepdims=True)
    band *= (peak > 4e-6 * size) / (peak + np.float32(1e-37))  # a constant image leaves only rounding
    if even:
        contrast = smooth(np.abs(band), 2.6)
        band /= contrast + contrast.mean((2, 3, 4), keepdims=True) / 2 + np.float32(1e-9)
    for axis in (2, 3, 4):
        if (
            size := band.shape[axis]
        ) > 8:  # mirroring bends a slope at the rim, and the bend would hold still
            rim = np.minimum(np.arange(size), np.arange(size)[::-1])
            band *= np.minimum((rim + 0.5) / 4, 1).astype(np.float32).reshape(-1, *[1] * (4 - axis))
    return band / (np.sqrt((band**2).mean((2, 3, 4), keepdims=True)) + np.float32(1e-9))


@jit
def _peaks(
    scores: np.ndarray, scale: np.ndarray, expected: np.ndarray, tops: np.ndarray, out: np.ndarray
) -> None:
    """Of the peaks of each periodic map that tie for best, the nearest to `expected`: (z, y, x, score).

    The maps are multiplied by `scale` in place.
    """
    _, depth, height, width = scores.shape
    for i in range(len(scores)):
        score, top = scores[i], np.float32(0)
        for row in range(depth * height):
            best = spread(0, WIDTH)
            for x in range(0, width, WIDTH):
                at = row * width + x
                values = load_some(score, at, width - x, 0) * load_some(scale, at, width - x, 0)
                store_some(score, at, values, width - x)
                best = max(values, best)
            tops[row] = largest(best)
            top = max(top, tops[row])
        out[i, 3], nearest, highest = 0, np.inf, 0.0
        for axis in range(3):
            out[i, axis] = expected[i, axis]
        for choosing in range(2):
            for z in range(depth):
                for y in range(height):
                    for x in range(width if tops[z * height + y] > top / 2 else 0):
                        value = score[z, y, x]
                        if value <= top / 2:
                            continue
                        dz, hz = _summit(score[z - 1, y, x], value, score[z + 1 - depth, y, x])
                        dy, hy = _summit(score[z, y - 1, x], value, score[z, y + 1 - height, x])
                        dx, hx = _summit(score[z, y, x - 1], value, score[z, y, x + 1 - width])
                        if hz + hy + hx < 0:
                            continue
                        dz = (z + dz - expected[i, 0] + depth / 2) % depth - depth / 2
                        dy = (y + dy - expected[i, 1] + height / 2) % height - height / 2
                        dx = (x + dx - expected[i, 2] + width / 2) % width - width / 2
                        distance = dz * dz + dy * dy + dx * dx
                        # Further off there are more chances for a false peak, so it has to be higher.
                        merit = value + hz + hy + hx - 0.4 * np.log1p(distance)
                        if not choosing:
                            highest = max(highest, merit)
                        elif merit > min(0.88 * highest, max(highest - 2.5, FOUND)) and distance < nearest:
                            nearest, out[i, 3] = distance, merit
                            if merit > FOUND:
                                out[i, 0], out[i, 1] = expected[i, 0] + dz, expected[i, 1] + dy
                                out[i, 2] = expected[i, 2] + dx


@inlined
def _summit(before: float, value: float, after: float) -> tuple[float, float]:
    """Where the parabola through three samples peaks, and how far above the middle one."""
    if before > value or after > value:
        return 0.0, -1e9
    offset = (after - before) / (2 * (2 * value - before - after) + 1e-9)
    return offset, offset * (after - before) / 4


@dataclass(frozen=True, eq=False)
class Target:
    """Features to locate images in. Shifts are from the aligned frame to the image, in samples."""

    spectrum: np.ndarray
    scale: np.ndarray  # turns a correlation at each shift into a score
    origin: np.ndarray

    @classmethod
    def of(cls, canvas: np.ndarray, origin: np.ndarray, shape: tuple[int, ...]) -> "Target":
        """From (B or 1, C, Z, Y, X) features whose first sample is at `origin`, for images of `shape`."""
        size = _period(canvas.shape[2:], shape)
        return cls(_forward(canvas, size).conj(), _scale(canvas, shape, size), origin)

    def find(self, images: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shift of each image's features, and its score. One that is not found stays at `expected`."""
        return self.match(_forward(images, self.scale.shape), expected)

    def match(self, spectra: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `find`, from the features' spectra, which it overwrites."""
        spectra *= self.spectrum
        scores = _backward(spectra[:, 0] if spectra.shape[1] == 1 else spectra.sum(1), self.scale.shape)
        peaks, rows = np.empty((len(scores), 4)), np.empty(self.scale[..., 0].size, np.float32)
        _peaks(scores, self.scale, expected + self.origin, rows, peaks)
        return peaks[:, :3] - self.origin, peaks[:, 3]


def _period(canvas: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(fft.next_fast_len(n + m // 2, True) for n, m in zip(canvas, shape, strict=True))


def _scale(canvas: np.ndarray, shape: tuple[int, ...], size: tuple[int, ...]) -> np.ndarray:
    power = np.einsum("bc...,bc...->...", canvas, canvas) / len(canvas)
    energy = _backward(_window(shape, size) * _forward(power, size).conj(), size)
    chance = np.maximum(energy, 0.15 * energy.max() + 1e-9) * _SAMPLE ** Grid(shape).ndim
    scale = 1 / np.sqrt(chance, dtype=np.float32)
    scale[1:] *= 0 in Grid(shape).free
    return scale


@lru_cache(2)
def _window(shape: tuple[int, ...], size: tuple[int, ...]) -> np.ndarray:
    return _forward(np.ones(shape, np.float32), size)


def _forward(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """An axis at a time, so that the rows of padding are not transformed."""
    values = fft.rfft(values, size[2])
    for axis in (-2, -3)[: 1 + (size[0] > 1)]:
        values = fft.fft(values, size[axis], axis, overwrite_x=True)
    return values


def _backward(spectrum: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """It overwrites the spectrum."""
    return fft.irfft(fft.ifftn(spectrum, axes=(-2, -3)[: 1 + (size[0] > 1)], overwrite_x=True), size[2])


def _link(images: np.ndarray, rows: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each of the images `rows`, but the first, in the one before it."""
    images, shape = images[rows], images.shape[2:]
    spectra = _forward(images, size := _period(shape, shape))
    target = Target(spectra[:-1].conj(), _scale(images[:-1], shape, size), np.zeros(3))
    return target.match(spectra[1:], np.zeros((len(images) - 1, 3)))


def best_score(images: np.ndarray) -> float:
    """That of features which match perfectly."""
    return math.sqrt(images[0].size / _SAMPLE ** Grid(images.shape[2:]).ndim)


def link_scores(images: np.ndarray) -> np.ndarray:
    """How surely each image's features are found in those of the one before it."""
    return _link(images, slice(None))[1]


def _find(
    target: Target, images: np.ndarray, expected: np.ndarray, rows: slice
) -> tuple[np.ndarray, np.ndarray]:
    return target.find(images[rows], expected[rows])


@jit
def _stack(images: np.ndarray, corners: np.ndarray, total: np.ndarray, count: np.ndarray) -> None:
    (_, channels, depth, height, width), at = images.shape, 0
    for i in range(len(images)):
        for c in range(channels):
            for z in range(corners[i, 0], corners[i, 0] + depth):
                for y in range(corners[i, 1], corners[i, 1] + height):
                    for x in range(0, width, WIDTH):
                        here, some = (z * count.shape[1] + y) * count.shape[2] + corners[i, 2] + x, width - x
                        own = c * count.size + here
                        store_some(
                            total,
                            own,
                            load_some(total, own, some, 0) + load_some(images, at + x, some, 0),
                            some,
                        )
                        store_some(count, here, load_some(count, here, some, 0) + (c == 0), some)
                    at += width


def _pile(images: np.ndarray, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sum of the shifted features, how many lie on each sample, and the origin."""
    corners = -np.rint(shifts).astype(int)
    origin, shape = corners.min(0), images.shape[2:]
    total = np.zeros((images.shape[1], *(np.ptp(corners, axis=0) + shape)), np.float32)
    count = np.zeros(total.shape[1:], np.float32)
    _stack(np.ascontiguousarray(images), corners - origin, total, count)
    return total, count, origin


def _heap(images: np.ndarray, shifts: np.ndarray) -> float:
    """How well shifts pile the features up: the sum of the products of different images."""
    return float((_pile(images, shifts)[0] ** 2).sum() - images.ravel() @ images.ravel())


class Located(NamedTuple):
    shifts: np.ndarray  # (K, 3)
    scores: np.ndarray  # each image's, against the others
    ordered: bool  # neighbours match better than distant images
    evolving: bool  # distant images share nothing, as in serial sections


def locate(images: np.ndarray) -> Steps[Located]:
    """Find the shifts that bring features together."""
    shifts, scores = np.zeros((len(images), 3)), np.zeros(len(images))
    rows = np.flatnonzero(images.any((1, 2, 3, 4)))
    if len(rows) < 2:
        return Located(shifts, scores, False, False)
    images, shape = images[rows] if len(rows) < len(images) else images, images.shape[2:]
    count, work = len(rows), 4 * images.size
    pieces = min(count // 2, 2 + 2 * (images.size // 2**18))
    chunks = list(
        pairwise(2 * (n * (count // 2) // pieces) + count % 2 * (n == pieces) for n in range(pieces + 1))
    )

    # Neighbours give a first guess, which is kept if it piles the images up better than leaving them be.
    lag = max(count // 3, 1)
    leaps = np.concatenate([np.arange(first, count, lag)[:3] for first in range(0, lag, -(-lag // 4))])
    *parts, (_, distant) = each(
        partial(_link, images), [*(slice(max(a - 1, 0), b) for a, b in chunks), leaps], work
    )
    links, nearby = map(np.concatenate, zip(*parts, strict=True))
    sure = nearby > FOUND + 1
    links[~sure] = median(links[sure]) if sure.mean() > 0.5 else 0
    still, found = shifts[rows], np.cumsum([np.zeros(3), *links], 0)
    heaps = _heap(images, still), _heap(images, found)
    found = found if heaps[1] > heaps[0] else still

    score = np.zeros(count)
    for _ in range(5):
        yield 0.5
        before = found.copy()
        for half in (0, 1):  # no image meets its own noise
            total, seen, origin = _pile(images[1 - half :: 2], found[1 - half :: 2])
            target = Target.of(total[None] / (seen + 1), origin, shape)
            find = partial(_find, target, images, found)
            parts = each(find, [slice(a + half, b, 2) for a, b in chunks], work)
            found[half::2], score[half::2] = map(np.concatenate, zip(*parts, strict=True))
        if np.abs(found - before).max() < 1.5:
            break
    found -= median(found)
    # Specimens that someone has centred are better left so than moved by a weak likeness of their parts.
    weak = score < SURE
    if weak.mean() < 0.2:
        weak &= (np.abs(found) > np.abs(found[~weak]).max(0) + 1).any(1)
    if weak.any() and heaps[0] > 0.4 * _heap(images, found):
        found[weak] = 0
    shifts[rows], scores[rows] = found, score
    ordered = count > 5 and median(nearby) > max(1.1 * median(distant), 2 * FOUND)
    evolving = ordered and median(distant) < FOUND + 1 and median(nearby) > 1.3 * median(score)
    return Located(shifts, scores, bool(ordered), bool(evolving))


def at_any_angle(
    target: Target, image: np.ndarray, spacing: np.ndarray, count: int = 48
) -> tuple[np.ndarray, float]:
    """The best of `count` turns in the plane and all shifts, for one image's features, and its score."""
    shape, angles = image.shape[2:], np.arange(count) * 2 * np.pi / count
    centred = Grid(shape, tuple((1 - np.array(shape)) / 2 * spacing), tuple(spacing)).matrix
    turns, move = np.tile(np.eye(4), (count, 1, 1)), np.eye(4)
    turns[:, 1:3, 1:3] = np.transpose([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]])
    turns = np.linalg.inv(centred) @ turns @ centred
    sampler, found = Sampler.of(image, 1), []
    for some in np.array_split(turns, min(count, 1 + count * image.size // 2**20)):
        turned = np.nan_to_num(sampler[np.zeros(len(some), int)](some, shape))
        found.append(target.find(turned, np.zeros((len(some), 3))))
    shifts, scores = map(np.concatenate, zip(*found, strict=True))
    move[:3, 3] = shifts[best := np.argmax(scores)]
    return turns[best] @ move, scores[best]


def only_turned(images: np.ndarray, spacing: np.ndarray) -> bool:
    """Whether distant images, which no shift brings together, do match at some angle."""
    first, *others = images[np.linspace(0, len(images) - 1, 5).astype(int)[[2, 0, 1, 3, 4]], None]
    target = Target.of(first, np.zeros(3), images.shape[2:])
    return any(at_any_angle(target, other, spacing)[1] > 0.8 * SURE for other in others)


def turn(
    images: np.ndarray, matrices: np.ndarray, scores: np.ndarray, spacing: np.ndarray
) -> Steps[tuple[np.ndarray, np.ndarray]]:
    """Try the images that scored poorly at every angle in the plane, and keep what is clearly better."""
    shape, top = images.shape[2:], quantile(scores, 0.9)
    poor = np.flatnonzero((scores < max(0.6 * top, SURE)) & images.any((1, 2, 3, 4)))
    if not len(poor) or np.prod(shape) < (1.5 * SURE * _SAMPLE) ** 2:
        return matrices, scores
    good = np.setdiff1d(np.arange(len(images)), poor)
    if len(good) < 2 * len(poor):  # those that scored well may be several groups, each at its own angle
        good, poor = np.argsort(scores)[-1:], np.flatnonzero(images.any((1, 2, 3, 4)))
    total, count, origin = _pile(images[good], matrices[good, :3, 3])
    target = Target.of(total[None] / (count + 1), origin, shape)
    matrices, scores, misses = matrices.copy(), scores.copy(), 0
    for i in sorted(np.setdiff1d(poor, good), key=lambda i: scores[i]):
        yield 0.5
        matrix, score = at_any_angle(target, images[i : i + 1], spacing)
        if score > max(1.3 * target.find(images[i : i + 1], matrices[i : i + 1, :3, 3])[1][0], 0.8 * SURE):
            matrices[i], scores[i], misses = matrix, score, 0
        elif (misses := misses + 1) > 5:  # they are only noisy, or unlike
            break
    return matrices, scores
