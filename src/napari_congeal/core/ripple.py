"""A scanner's ripple: one plane wave over every image, whose phase has nothing to do with the specimen."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import fft

from .grid import Grid
from .warps import Warps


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


@dataclass(frozen=True, eq=False)
class Ripple:
    wave: np.ndarray  # radians a pixel, along y and x

    @classmethod
    def of(cls, image: np.ndarray) -> "Ripple | None":
        """The wave that stands far above all else in the spectrum of a (Y, X) image, if there is just one."""
        if min(image.shape) < 64:  # one edge of the scene would pass for a wave
            return None
        window, steep = _spectral(image.shape)
        image = _centred(image)
        power = np.abs(fft.rfft2(image * window)) ** 2 * steep
        row, column = np.unravel_index(power.argmax(), power.shape)
        top, near = power[row, column], np.arange(-2, 3)
        for sign in (1, -1):  # a wave along y shows twice
            if sign > 0 or column < 3:
                power[(sign * row + near) % len(power), max(column - 2, 0) : column + 3] = 0
        if not top > 4 * power.max():
            return None
        # A few bins around the peak, finely.
        down, across = (
            2 * np.pi * (at + np.linspace(-1, 1, 101)) / size
            for at, size in zip((row, column), image.shape, strict=True)
        )
        fine = np.exp(-1j * np.outer(down, range(len(image)))) @ (image * window)
        fine = np.abs(fine @ np.exp(-1j * np.outer(range(image.shape[1]), across)))
        row, column = np.unravel_index(fine.argmax(), fine.shape)
        return cls((np.array([down[row], across[column]]) + np.pi) % (2 * np.pi) - np.pi)

    def _bases(self, shape: tuple[int, ...]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Along y and x, the wave under a quadratic envelope, for it is never quite even, and its fit."""
        for k, size in zip(self.wave, shape[-2:], strict=True):
            basis = np.exp(1j * k * np.arange(size))[:, None] * np.vander(np.linspace(-1, 1, size), 3, True)
            tapered = basis.conj().T * np.hanning(size)  # or the slopes of the scene would leak in at the rim
            yield basis, np.linalg.solve(tapered @ basis, tapered)

    def _amounts(self, images: np.ndarray) -> np.ndarray:
        (_, down), (_, across) = self._bases(images.shape)
        return down @ _centred(images) @ across.T

    def __call__(self, images: np.ndarray, index: np.ndarray) -> np.ndarray:
        """The (B, C, Z, Y, X) images without it."""
        (down, _), (across, _) = self._bases(images.shape)
        return images - (2 * (down @ self._amounts(images) @ across.T).real).astype(np.float32)

    def carried(self, images: np.ndarray, warps: Warps) -> np.ndarray:
        """Its envelope in each image and plane, as (..., 3, 3) coefficients, phased in the aligned frame."""
        shifts = (warps.matrices - np.eye(4)) @ Grid(images.shape[2:]).middle
        return self._amounts(images) * np.exp(1j * shifts[:, 1:3] @ self.wave).reshape(-1, 1, 1, 1, 1)
