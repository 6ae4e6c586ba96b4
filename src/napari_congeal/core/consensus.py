"""What the images share in one sweep: the density, and the gradient that steers every warp."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import fft

from .density import Density
from .filters import correlate, fill, gaussian, has_gaps
from .grid import Grid
from .jit import jit
from .parallel import each

if TYPE_CHECKING:
    from .camera import Camera

_DERIVATIVE = np.array([-1, 9, -45, 0, 45, -9, 1]) / 60
# From undoing the blur of the sampler's B-spline, for clean data, to smoothing much further, for noisy data.
_FILTERS = [np.array([-a, 1 + 2 * a, -a]) for a in (0.25, 0.0)]
_FILTERS += [np.convolve([-a, 1 + 2 * a, -a], [0.25, 0.5, 0.25]) for a in (0.8, 0.5, 0.25)]
_FILTERS += [gaussian(sigma) for sigma in (0.6, 0.9, 1.3, 1.9, 2.8, 4, 5.6)]
_PATCH = 48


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


def _patches(mean: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, list[int]]:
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
    strata = np.array_split(ranked, np.unique(np.geomspace(1, len(ranked), 16, endpoint=False).astype(int)))
    strata = [stratum for stratum in strata if len(stratum)]
    chosen = np.unravel_index([stratum[len(stratum) // 2] for stratum in strata], boxes)
    index = []
    for box, within, size in zip(
        chosen[1:], divmod(cells[chosen].argmax(-1), 3), mean.shape[1:], strict=True
    ):
        length = min(_PATCH, size)
        start = (3 * box + within) * 2 * cell + cell - length // 2
        index.append(np.add.outer(start.clip(0, size - length), np.arange(length)))
    return mean[chosen[0][:, None, None], index[0][:, :, None], index[1][:, None, :]], list(map(len, strata))


def _best_filter(mean: np.ndarray, count: np.ndarray, single: float, noise: float) -> _Filter:
    """The in-plane filter that gives the most informative gradient G of a noisy mean (Z, Y, X).

    `noise` is the mean's variance. `single` is an image's, raised as far as aliasing averages out.
    """
    patches, weights = _patches(mean, count)
    height, width = patches.shape[1:]
    window = np.outer(np.hanning(height + 2)[1:-1], np.hanning(width + 2)[1:-1]).astype(np.float32)
    spectra = fft.fft2((patches - patches.mean((1, 2), keepdims=True)) * window)
    power = np.average(spectra.real**2 + spectra.imag**2, 0, weights) / (window**2).sum()

    ky, kx = (2 * np.pi * fft.fftfreq(size) for size in (height, width))
    colour = np.outer(*(_response(np.array([1, 4, 1]) / 6, k) ** 2 for k in (ky, kx)))
    colour /= colour.mean()
    # Shot noise is louder where the scene is bright. The top of the spectrum shows how loud it is here.
    top = np.ix_(np.abs(ky) > 1.8, np.abs(kx) > 1.8)
    louder = np.clip(power[top].sum() / (noise * colour[top].sum() + 1e-30), 1, 10)
    single, noise = single * louder, noise * louder
    dy, dx = _response(_DERIVATIVE, ky), _response(_DERIVATIVE, kx)
    fy, fx = (np.array([_response(taps, k) for taps in _FILTERS]) for k in (ky, kx))
    energy = np.add.outer(dy**2, dx**2) * power + 1e-30
    signal = ((fy @ (np.add.outer(dy * ky, dx * kx) * (power - noise * colour))) * fx).sum(1)
    # The patches were picked for being busy, and the spectrum is only a sample: count on the least it shows.
    signal -= np.sqrt(((fy**2 @ (np.add.outer(dy * ky, dx * kx) * noise * colour) ** 2) * fx**2).sum(1))
    total, variance = (((fy**2 @ e) * fx**2).sum(1) for e in (energy, energy * colour))
    # Detail near the Nyquist frequency aliases, in the camera and in the sampler, and so shifts falsely.
    ay, ax = (np.abs(d) * (np.abs(k) / (2 * np.pi - np.abs(k))) ** 4 for d, k in ((dy, ky), (dx, kx)))
    bias = ((fy @ (np.add.outer(ay, ax) * (power - noise * colour))) * fx).sum(1)
    error = (2 * single * variance * power.size / mean.size + 2 * bias**2) / np.maximum(signal, 1e-15) ** 2
    error[(signal <= 0) | (signal > 4 * total)] = np.inf  # such a filter leaves a mere trace of the scene
    best = np.argmin(error) if np.isfinite(error).any() else -1 if (signal <= 0).all() else 0
    grain = fy[best] ** 2 @ (np.add.outer(dy**2, dx**2) * noise * colour) @ fx[best] ** 2
    scale = np.clip(signal[best] / total[best], 0.5, 4)
    return _Filter(_FILTERS[best], scale, variance[best] / total[best], min(grain / total[best], 1))


def _slope(image: np.ndarray, count: np.ndarray, best: _Filter, axis: int, step: float) -> np.ndarray:
    """The derivative of a (Z, Y, X) image along an axis, filtered in the plane."""
    for along in range(axis > 0, 3):
        taps = best.taps if along else np.ones(1)
        image = correlate(
            image, np.convolve(taps, _DERIVATIVE * best.scale / step) if along == axis else taps, along
        )
    if best.grain > 0.15:  # it is noisier still where few images saw it
        image *= count / (count + np.float32(best.grain) * (count.max() - count) + np.float32(1e-9))
    return image


@dataclass(frozen=True, eq=False)
class Consensus:
    density: Density
    guide: tuple[np.ndarray, ...]  # each (C, Z, Y, X): the gradient along z, y and x, then the mean or NaN
    tile: tuple[int, ...]  # the box of samples over which a warp is taken to be one shift
    counts: np.ndarray  # (C, tiles): the weight of the images that saw each tile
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
        box = tuple(min(tile, max(1, size // 4)) for size in grid.shape)
        middles = np.ix_(
            *(np.minimum(np.arange(0, n, t) + t // 2, n - 1) for n, t in zip(grid.shape, box, strict=True))
        )
        counts = np.ascontiguousarray(count[:, middles[0], middles[1], middles[2]].reshape(len(count), -1))
        noise, stripes = camera.noise_at(pixels), camera.stripes
        filled, noises = fill(mean) if has_gaps(mean) else mean, variance / np.maximum(counts.mean(1), 1)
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

        *deep, down, across = each(gradient, range(grid.shape[0] == 1, 3))
        guide = (deep[0] if deep else np.zeros(mean.shape, np.float32), down, across, mean)
        return cls(density, guide, box, counts, colour, variance + 1e-9, noise * camera.span**2, stripes)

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
