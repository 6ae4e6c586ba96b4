"""Plane waves or stripes over every image that have nothing to do with the specimen.

A scanner's ripple, a fibre bundle's honeycomb, a light sheet's shadows and a flickering lamp all give them.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft

from .filters import blur, gradient
from .gaps import has_gaps

_MOST_WAVES = 3


@lru_cache(8)
def _spectral(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """A window, and the power gain of a gradient for waves of which several fit in it."""
    down, across = fft.fftfreq(shape[0])[:, None], fft.rfftfreq(shape[1])
    steep = (down**2 + across**2) * (np.hypot(down * shape[0], across * shape[1]) > 4)
    return np.outer(*map(np.hanning, shape)).astype(np.float32), steep.astype(np.float32)


def _centred(images: np.ndarray) -> np.ndarray:
    """Each plane less its mean, and 0 in its gaps."""
    seen = np.isfinite(images)
    values, count = np.where(seen, images, 0), seen.sum((-2, -1), np.float32, keepdims=True)
    return values - seen * (values.sum((-2, -1), keepdims=True) / np.maximum(count, 1))


@lru_cache(16)
def _basis(wave: float, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A wave along one axis under a quadratic envelope, for it is never quite even, and its fit."""
    basis = np.exp(1j * wave * np.arange(size))[:, None] * np.vander(np.linspace(-1, 1, size), 3, True)
    tapered = basis.conj().T * np.hanning(size)  # or the slopes of the scene would leak in at the rim
    return basis.astype(np.complex64), np.linalg.solve(tapered @ basis, tapered).astype(np.complex64)


class _Wave(NamedTuple):
    down: float  # radians a pixel
    across: float

    @classmethod
    def near(cls, peak: tuple[int, int], windowed: np.ndarray) -> "_Wave":
        """The strongest within a bin of a peak of the spectrum."""
        down, across = (
            2 * np.pi * (at + np.linspace(-1, 1, 101)) / size
            for at, size in zip(peak, windowed.shape, strict=True)
        )
        fine = np.exp(-1j * np.outer(down, range(len(windowed)))) @ windowed
        fine = np.abs(fine @ np.exp(-1j * np.outer(range(windowed.shape[1]), across)))
        row, column = np.unravel_index(fine.argmax(), fine.shape)
        return cls(down[row], across[column])

    def _envelope(self, images: np.ndarray) -> np.ndarray:
        """(..., 3, 3), by least squares over the pixels that were seen."""
        (down, fit_down), (across, fit_across) = map(_basis, self, images.shape[-2:])
        envelope = fit_down @ _centred(images) @ fit_across.T
        if not has_gaps(images):
            return envelope
        rows = (fit_down[:, None] * down.T).real.reshape(9, -1)
        columns = (fit_across[:, None] * across.T).real.reshape(9, -1)
        shown = (rows @ np.isfinite(images) @ columns.T).reshape(-1, 3, 3, 3, 3).swapaxes(2, 3)
        whole = np.linalg.solve(shown.reshape(-1, 9, 9) + 0.003 * np.eye(9), envelope.reshape(-1, 9, 1))
        return whole.reshape(envelope.shape).astype(np.complex64)

    def even(self, image: np.ndarray) -> bool:
        """Whether it covers the image. One of the scene's own comes and goes."""
        envelope = np.abs(self._envelope(image))
        return bool(envelope[0, 1:].sum() + envelope[1:, 0].sum() < 2 * envelope[0, 0])

    def __call__(self, images: np.ndarray) -> np.ndarray:
        (down, _), (across, _) = map(_basis, self, images.shape[-2:])
        return 2 * (down @ self._envelope(images) @ across.T).real


class _Stripes(NamedTuple):
    axis: int  # that they run along

    def __call__(self, images: np.ndarray) -> np.ndarray:
        count = np.isfinite(images).sum(self.axis, np.float32, keepdims=True)
        return _centred(images).sum(self.axis, keepdims=True) / np.maximum(count, 1)


@dataclass(frozen=True, eq=False)
class Ripple:
    parts: tuple[_Wave | _Stripes, ...]

    @property
    def striped(self) -> bool:
        return isinstance(self.parts[0], _Stripes)

    @classmethod
    def of(cls, image: np.ndarray, stripes: bool) -> "Ripple | None":
        """The few waves that stand far above all else in a (Y, X) image or, if wanted, strong `stripes`."""
        if min(image.shape) < 64:  # one edge of the scene would pass for a wave
            return None
        window, steep = _spectral(image.shape)
        windowed = _centred(image) * window
        power, near = np.abs(fft.rfft2(windowed)) ** 2 * steep, np.arange(-2, 3)
        peaks: list[tuple[int, int]] = []
        rows, columns = power.sum(1), power.sum(0)
        line, axis = max(((columns[0] - columns[2:5].mean()) / 2, -1), (rows[0] - rows[2:5].mean(), -2))
        stripes &= line > 0.05 * rows.sum()
        for _ in range(_MOST_WAVES):
            row, column = divmod(int(power.argmax()), power.shape[1])
            top, peaks = power[row, column], [*peaks, (row, column)]
            for sign in (1, -1)[: 1 + (column < 3)]:  # a wave along y shows twice
                power[(sign * row + near) % len(power), max(column - 2, 0) : column + 3] = 0
            if top > 4 * power.max():
                waves = tuple(_Wave.near(peak, windowed) for peak in peaks)
                if has_gaps(image) or all(wave.even(image) for wave in waves):
                    return cls(waves)
        return cls((_Stripes(axis),)) if stripes else None

    def __call__(self, images: np.ndarray, index: np.ndarray) -> np.ndarray:
        """The (B, C, Z, Y, X) images without it."""
        share = np.sum([part(images) for part in self.parts], 0)
        rest = _centred(images - share)
        # Uneven light multiplies the scene, and so leaves a product of the two, as far as its slopes show.
        slopes, product = gradient(rest), gradient(share * blur(rest, 1.5))
        planes = (0, -2, -1)
        depth = (slopes * product).sum(planes) / ((product**2).sum(planes) + np.float32(1e-30))
        light = np.maximum(1 + depth.clip(0)[..., None, None] * share, 0.3)
        return images - share + rest * (1 / light - 1)
