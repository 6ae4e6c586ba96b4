"""What the images share in one sweep: the density, and the gradient that steers every warp."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import fft

from .density import Density
from .filters import correlate, gaussian, in_plane, mirrored
from .gaps import fill, has_gaps
from .grid import Grid
from .jit import jit
from .lanes import padded
from .parallel import each

if TYPE_CHECKING:
    from .camera import Camera

_DERIVATIVE = np.array([-1, 9, -45, 0, 45, -9, 1]) / 60
# From undoing the blur of the sampler's B-spline, for clean data, to smoothing much further, for noisy data.
_FILTERS = [np.array([-a, 1 + 2 * a, -a]) for a in (0.25, 0.0)]
_FILTERS += [np.convolve([-a, 1 + 2 * a, -a], [0.25, 0.5, 0.25]) for a in (0.8, 0.5, 0.25)]
_FILTERS += [gaussian(sigma) for sigma in (0.6, 0.9, 1.3, 1.9, 2.8, 4, 5.6)]
_PATCH = 48
_REACH = 2 * _PATCH  # how far into what no image saw the filters and the patches look


def _response(taps: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """The gain of a symmetric or antisymmetric filter."""
    waves = np.exp(1j * np.outer(frequencies, np.arange(len(taps)) - len(taps) // 2)) @ taps
    return waves.real + waves.imag


class _Filter(NamedTuple):
    taps: np.ndarray
    scale: float  # makes Σ G² equal Σ G · (the true gradient), so that steps have the right length
    colour: float  # the noise power that G meets, per unit of an image's variance
    grain: float  # the part of G² that is the mean's own noise


@jit
def _change(mean: np.ndarray, count: np.ndarray, out: np.ndarray) -> None:
    """The squared slope at every second pixel, held back where few images saw it and it is only noisy."""
    for z in range(len(mean)):
        for y in range(1, (mean.shape[1] - 1) // 2):
            above, below, seen, row = mean[z, 2 * y - 2], mean[z, 2 * y + 2], count[z, 2 * y], out[z, y]
            for x in range((mean.shape[2] - 1) // 2 - 1):
                down, up, n = (
                    below[2 * x + 4] - above[2 * x],
                    below[2 * x] - above[2 * x + 4],
                    seen[2 * x + 2],
                )
                row[x + 1] = (down * down + up * up) * n * n * n


def _patches(mean: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Patches of a (Z, Y, X) mean, and how many like it each stands for.

    The busiest are all taken, since the detail may be a few specks, and the emptier ones ever more sparsely.
    """
    halved = -(-np.array(mean.shape[1:]) // _PATCH) * (_PATCH // 2)
    busy = np.zeros((len(mean), *halved), np.float32)
    _change(mean, count, busy)
    # Each patch-sized box offers the busiest of its nine cells.
    cell = _PATCH // 6
    boxes = (np.array(busy.shape) // [1, 3 * cell, 3 * cell]).tolist()
    sums = busy.reshape(-1, cell, busy.shape[-1]).sum(1).reshape(-1, cell) @ np.ones(cell, np.float32)
    cells = sums.reshape(-1, 3, boxes[2], 3).swapaxes(1, 2).reshape(*boxes, 9)
    ranked = np.argsort(-cells.max(-1), axis=None, kind="stable")
    edges = np.array([0, *sorted({int(len(ranked) ** (n / 16)) for n in range(17)})])
    chosen = np.unravel_index(ranked[(edges[:-1] + edges[1:]) // 2], boxes)
    at = 3 * np.array(chosen[1:]) + divmod(cells[chosen].argmax(-1), 3)
    inside = busy.reshape(len(busy), -1, cell, 3 * boxes[2], cell)[chosen[0], at[0], :, at[1]]
    peaks = 2 * (cell * at + divmod(inside.reshape(len(inside), -1).argmax(1), cell))
    sizes = np.array(mean.shape[1:])[:, None]
    lengths = np.minimum(sizes, _PATCH)
    starts = np.minimum(np.maximum(2 * cell * at + cell - lengths // 2, 0), sizes - lengths)
    # A patch reaches past the rim if its window would else hide the very detail that it was picked for.
    starts = np.minimum(np.maximum(starts, peaks - lengths * 3 // 4), peaks - lengths // 4) + _PATCH
    rows, columns = (mirrored(size, _PATCH, 2 * _PATCH) for size in mean.shape[1:])
    height, width = lengths.ravel().tolist()
    corners = zip(chosen[0].tolist(), *starts.tolist(), strict=True)
    patches = [mean[z, rows[y : y + height]].take(columns[x : x + width], 1) for z, y, x in corners]
    return np.array(patches), np.diff(edges)


class _Spectral(NamedTuple):
    """What a patch's shape decides. All but the window and the filters' gains are by frequency (Y, X)."""

    window: np.ndarray
    down: np.ndarray  # (filters, Y)
    across: np.ndarray  # (filters, X)
    colour: np.ndarray  # of white noise, after the sampler
    top: np.ndarray  # True near the Nyquist frequency
    steep: np.ndarray  # the power gain of the derivative
    true: np.ndarray  # its product with the exact derivative
    alias: np.ndarray  # its product with the false shift that aliasing makes, in the camera and the sampler


@lru_cache(32)
def _spectral(shape: tuple[int, ...]) -> _Spectral:
    def along(size: int) -> tuple[np.ndarray, ...]:
        k = 2 * np.pi * fft.fftfreq(size)
        slope, spline = _response(_DERIVATIVE, k), _response(np.array([1, 4, 1]) / 6, k) ** 2
        gains, window = np.array([_response(taps, k) for taps in _FILTERS]), np.hanning(size + 2)[1:-1]
        alias = np.abs(slope) * (np.abs(k) / (2 * np.pi - np.abs(k))) ** 4
        window = (window / np.linalg.norm(window)).astype(np.float32)
        return gains, window, spline / spline.mean(), np.abs(k) > 1.8, slope**2, slope * k, alias

    (down, across), *pairs = zip(*map(along, shape), strict=True)
    window, colour, top = (np.outer(*pair) for pair in pairs[:3])
    return _Spectral(window, down, across, colour, top, *(np.add.outer(*pair) for pair in pairs[3:]))


def _best_filter(mean: np.ndarray, count: np.ndarray, single: float, noise: float) -> _Filter:
    """The in-plane filter that gives the most informative gradient G of a noisy mean (Z, Y, X).

    `noise` is the mean's variance. `single` is an image's, raised as far as aliasing averages out.
    """
    patches, weights = _patches(mean, count)
    window, down, across, colour, top, steep, true, alias = _spectral(patches.shape[1:])
    spectra = fft.fft2((patches - patches.mean((1, 2), keepdims=True)) * window)
    power = np.tensordot(weights / weights.sum(), spectra.real**2 + spectra.imag**2, 1)
    # Shot noise is louder where the scene is bright. The top of the spectrum shows how loud it is here.
    louder = min(max(power[top].sum() / (noise * colour[top].sum() + 1e-30), 1), 10)
    single, floor, energy = single * louder, noise * louder * colour, steep * power + 1e-30
    signal, bias = (down @ (np.array([true, alias]) * (power - floor)) * across).sum(-1)
    squares = np.array([(true * floor) ** 2, energy, energy * colour, steep * floor])
    doubt, total, variance, grain = (down**2 @ squares * across**2).sum(-1)
    # The patches were picked for being busy, and the spectrum is only a sample: count on the least it shows.
    signal -= np.sqrt(doubt)
    error = (2 * single * variance * power.size / mean.size + 2 * bias**2) / np.maximum(signal, 1e-15) ** 2
    error[(signal <= 0) | (signal > 4 * total)] = np.inf  # such a filter leaves a mere trace of the scene
    best = np.argmin(error) if np.isfinite(error).any() else -1 if (signal <= 0).all() else 0
    scale = min(max(signal[best] / total[best], 0.5), 4)
    return _Filter(_FILTERS[best], scale, variance[best] / total[best], min(grain[best] / total[best], 1))


def _slope(image: np.ndarray, count: np.ndarray, best: _Filter, axis: int, step: float) -> np.ndarray:
    """The derivative of a (Z, Y, X) image along an axis, filtered in the plane."""
    derivative = _DERIVATIVE * best.scale / step
    down, across = (np.convolve(best.taps, derivative) if a == axis else best.taps for a in (1, 2))
    image = in_plane(image, down, across)
    if not axis:
        image = correlate(image, derivative, 0)
    if best.grain > 0.15:  # it is noisier still where few images saw it
        image *= count / (count + np.float32(best.grain) * (count.max() - count) + np.float32(1e-9))
    return image


@dataclass(frozen=True, eq=False)
class Consensus:
    density: Density
    guide: tuple[np.ndarray, ...]  # each (C, Z, Y, X): the gradient along z, y and x, then the mean or NaN
    tile: tuple[int, ...]  # the box of samples over which a warp is taken to be one shift
    counts: np.ndarray  # (C, padded tiles): the weight of the images that saw each tile
    colour: np.ndarray  # (C,): the noise power that the gradient meets, per unit of residual variance
    variance: np.ndarray  # (C,): of a typical image about the mean
    noise: np.ndarray  # (C,): the variance that the camera's noise leaves at this level, in the input's units
    stripes: tuple[int, ...]  # the axes that the camera's stripes run along

    @classmethod
    def of(
        cls,
        density: Density,
        variance: np.ndarray,
        camera: "Camera",
        pixels: Grid,
        tile: int,
        aliasing: float,
    ) -> "Consensus":
        """Summarise a full density. `variance` is that of one image about the mean, for each channel."""
        count, mean = density.centre()
        grid = density.grid
        *box, across = (min(tile, max(1, size // 4)) for size in grid.shape)
        box.append(2 ** round(math.log2(across)))  # so that tiles fill a vector
        middles = np.ix_(
            *(np.minimum(np.arange(0, n, t) + t // 2, n - 1) for n, t in zip(grid.shape, box, strict=True))
        )
        counts = count[:, middles[0], middles[1], middles[2]].reshape(len(count), -1)
        noise, stripes = camera.noise_at(pixels), camera.stripes
        filled, noises = (
            fill(mean, _REACH) if has_gaps(mean) else mean,
            variance / np.maximum(counts.mean(1), 1),
        )
        filters = list(map(_best_filter, filled, count, variance / aliasing**2, noises))
        colour = np.array([best.colour for best in filters])

        def gradient(axis: int) -> np.ndarray:
            planes = [
                _slope(*channel, axis, grid.step[axis])
                for channel in zip(filled, count, filters, strict=True)
            ]
            slopes = np.stack(planes) if len(planes) > 1 else planes[0][None]
            for along in stripes:  # what is left of the camera's stripes then cannot steer
                seen = np.minimum(count, np.median(count))
                slopes -= (slopes * seen).sum(along, keepdims=True) / (seen.sum(along, keepdims=True) + 1e-9)
            return slopes

        *deep, down, along = each(gradient, range(grid.shape[0] == 1, 3), mean.size)
        guide = (deep[0] if deep else np.zeros(mean.shape, np.float32), down, along, mean)
        return cls(
            density,
            guide,
            tuple(box),
            padded(np.ascontiguousarray(counts)),
            colour,
            variance + 1e-9,
            noise * camera.span**2,
            stripes,
        )

    @classmethod
    def around(
        cls,
        mean: np.ndarray,
        grid: Grid,
        variance: np.ndarray,
        camera: "Camera",
        pixels: Grid,
        tile: int,
    ) -> "Consensus":
        """The consensus of many images that are all the (1, C, ...) `mean`."""
        density = Density.around(grid, mean.shape[1], 0.2, 4)
        density.add(mean, np.ones(1))
        density.table *= 32
        return cls.of(density, variance, camera, pixels, tile, aliasing=0.3)

    def without_stripes(self, patterns: np.ndarray) -> np.ndarray:
        """The patterns, less whatever part of their residual is constant along a stripe."""
        for axis in self.stripes:
            ordered = np.sort(patterns - self.mean, axis)  # NaN sorts last
            count = np.isfinite(ordered).sum(axis, np.int32, keepdims=True)
            median = np.nan_to_num(np.take_along_axis(ordered, count // 2, axis))
            background = (median * count).sum((2, 3, 4), keepdims=True) / (
                count.sum((2, 3, 4), keepdims=True) + 1
            )
            patterns = patterns - (median - background).astype(np.float32)
        return patterns

    @property
    def grid(self) -> Grid:
        return self.density.grid

    @cached_property
    def tiles(self) -> Grid:
        return self.grid.binned(self.tile)

    @property
    def mean(self) -> np.ndarray:
        return self.guide[3]
