"""The camera's fixed pattern: an offset for each pixel, row and column that is the same in every image."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import fft, ndimage

from .coefficients import PREFILTER
from .consensus import Consensus
from .filters import blur, correlate, in_plane
from .fit import Fit
from .gaps import fill
from .grid import Grid
from .parallel import Steps, add_up
from .pyramid import Pyramid, Reader
from .stack import Block

_CURVATURE = np.array([1, -2, 1]) / np.sqrt(6)  # leaves white noise as it is, and little of a scene
_MARGIN = 24  # mirrored pixels, so that what is wrong at one rim does not wrap round to the other


def middle(images: np.ndarray) -> np.ndarray:
    """Enough of each image for a statistic."""
    z, y, x = (
        slice(max(0, n - most) // 2, (n + most) // 2)
        for n, most in zip(images.shape[-3:], (3, 192, 192), strict=True)
    )
    return images[..., z, y, x]


def roughness(images: np.ndarray) -> np.ndarray:
    """The variance that white noise would need to be as rough as (B, C, Z, Y, X) images, by channel."""
    rough = in_plane(images, _CURVATURE, _CURVATURE) ** 2
    rough = np.moveaxis(rough, 1, 0).reshape(images.shape[1], -1)
    length = min(64, rough.shape[1])
    runs = rough[:, : rough.shape[1] // length * length].reshape(len(rough), -1, length).mean(-1)
    return np.array([1.05 * np.median(run[run > 0]) if (run > 0).any() else 0.0 for run in runs])


def _smoothed(power: np.ndarray, sigma: float) -> np.ndarray:
    """An estimate of a spectrum from one sample of it. The two axes are kept apart from the rest."""
    smooth = blur(np.pad(power[None, 1:, 1:], ((0, 0), (1, 0), (1, 0)), "edge"), sigma)[0]
    smooth[0], smooth[:, 0] = (
        ndimage.gaussian_filter1d(line, 1.5 * sigma) for line in (power[0], power[:, 0])
    )
    return smooth + 1e-30


def _throughout(mean: np.ndarray, axis: int) -> bool:
    """Whether the fine stripes along an axis are the same at both ends, as a caption's strokes are not."""
    first, *_, last = np.array_split(mean, 3, axis)
    one, other, whole = (
        fft.dct(band.mean(axis))[mean.shape[1 - axis] // 2 :] for band in (first, last, mean)
    )
    return bool(one @ other > 0.5 * whole @ whole)


@dataclass(frozen=True)
class Spectrum:
    """A pattern's power: flat, and flat but higher on the two axes that columns and rows make."""

    white: float
    lines: tuple[float, float]  # of stripes that run along y, and along x

    @classmethod
    def of(cls, mean: np.ndarray, noise: float, count: int) -> "Spectrum | None":
        """From the time mean (Y, X) of `count` images whose roughness is `noise`.

        Optics blur a scene, so what is still there at the highest frequencies belongs to the camera.
        """
        rough = roughness(middle(mean[None, None, None]))[0] + 1e-30
        white = (count * rough - noise) / (count - 1)
        profiles = (fft.dct(mean.mean(axis), norm="ortho") ** 2 * mean.shape[axis] for axis in (0, 1))
        tops = [
            (np.median(p[len(p) // 4 : len(p) // 2]) / 0.45, np.median(p[len(p) // 2 :]) / 0.45)
            for p in profiles
        ]
        # Stripes far under the noise do no harm, and in a smooth mean are as likely chance.
        least = max(8 * rough, 0.05 * noise * max(mean.shape))
        along_y, along_x = (
            float(top) if top > least and lower < 5 * top and _throughout(mean, axis) else 0.0
            for axis, (lower, top) in enumerate(tops)
        )
        if white > max(0.05, 1 / count) * noise:
            power = fft.dctn(middle(mean[None])[0], norm="ortho")[1:, 1:] ** 2
            height, width = power.shape
            # A floor that still falls is a sharp scene, and one that nothing rises above is a grainy one.
            flat = power[height // 3 : 2 * height // 3, width // 3 : 2 * width // 3].mean() < 1.5 * rough
            if flat and power[:8, :8].mean() > 8 * rough:
                return cls(white, (along_y, along_x))
        return cls(0.0, (along_y, along_x)) if along_y or along_x else None

    def power(self, shape: tuple[int, ...]) -> np.ndarray:
        power = np.full(shape, self.white)
        power[0] += self.lines[0]
        power[:, 0] += self.lines[1]
        return power

    def share_of(self, mean: np.ndarray) -> np.ndarray:
        """The first guess at the pattern, by a Wiener filter of the time mean."""
        spectrum = fft.dctn(mean - mean.mean(), norm="ortho")
        return fft.idctn(
            np.minimum(self.power(mean.shape) / _smoothed(spectrum**2, 4), 1) * spectrum, norm="ortho"
        )


@dataclass(frozen=True, eq=False)
class Model:
    """The consensus, as sharp as the camera saw it."""

    scene: np.ndarray
    grid: Grid

    @classmethod
    def of(cls, consensus: Consensus) -> "Model":
        scene = fill(consensus.mean[None])
        for axis in np.flatnonzero(np.array(scene.shape[2:]) > 1):
            scene = correlate(scene, PREFILTER, int(axis) + 2)  # undoes the smoothing of the fit's sampler
        # That filter rings at the edges of what was seen.
        seen = ndimage.minimum_filter(np.isfinite(consensus.mean), (1, 1, 7, 7), mode="constant")
        return cls(np.where(seen, scene, np.float32(np.nan)), consensus.grid)

    def residual(self, images: np.ndarray, fit: Fit) -> np.ndarray:
        """In the camera's frame and the input's units."""
        exposed = fit.expose(self.scene.repeat(len(fit), 0), self.grid)
        return images - fit.warps.push(exposed, self.grid, images.shape[2:])


def _residuals(block: Block, fit: Fit, *, read: Reader, model: Model, noise: np.ndarray) -> np.ndarray:
    """The weighted sum of a block's residuals, and the sum of the weights."""
    residual = model.residual(read(block), fit)
    weight = (fit.weight > 0)[:, None, None, None, None] / (
        1 + (residual**2 / (9 * noise[:, None, None, None] + 1e-30)) ** 2
    )
    return np.nansum([weight * residual, weight], 1)


def refined(
    pyramid: Pyramid,
    fit: Fit,
    consensus: Consensus,
    spectra: dict[tuple[int, int], Spectrum],
    noise: np.ndarray,
) -> Steps[np.ndarray]:
    """The pyramid's pattern, corrected by the aligned images' mean residual in the camera's frame."""
    assert pyramid.read.pattern is not None
    call = partial(_residuals, read=pyramid.read, model=Model.of(consensus), noise=noise)
    ends = np.cumsum([len(block.index) for block in pyramid.blocks])
    total, weight = yield from add_up(
        pyramid.stack,
        call,
        pyramid.blocks,
        [fit[end - len(block.index) : end] for block, end in zip(pyramid.blocks, ends, strict=True)],
    )

    pattern, used = pyramid.read.pattern.copy(), fit[fit.weight > 0]
    height, width = (size + 2 * _MARGIN for size in pattern.shape[2:])
    shifts = (used.warps.matrices - np.eye(4)) @ pyramid.levels[0].middle
    down, across = (
        np.exp(2j * np.pi * np.outer(shifts[:, axis], k))
        for axis, k in ((1, fft.fftfreq(height)), (2, fft.rfftfreq(width)))
    )
    for (c, z), spectrum in spectra.items():
        # The consensus has taken up this part of what the pattern lacks, and so hides it.
        gain = used.gain[:, c]
        hidden = np.abs(down.T * gain @ across) ** 2 / (len(used) * (gain @ gain))
        power, shown = spectrum.power(hidden.shape), 1 - hidden
        residual = fft.rfft2(np.pad(total[c, z] / (weight[c, z] + 0.5), _MARGIN, "symmetric"), norm="ortho")
        # Where little shows, errors of the model would be amplified instead. And more power than the pattern
        # could have left is something else, such as debris.
        expected = (shown**2 + 0.2**2) * power + shown * noise[c] / len(used) / 4
        boost = shown * power / np.maximum(expected, 3 * _smoothed(np.abs(residual) ** 2, 2))
        change = fft.irfft2(boost * residual, (height, width), norm="ortho")
        pattern[c, z] += change[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    return pattern
