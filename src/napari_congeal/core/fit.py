"""What each image keeps between sweeps."""

from dataclasses import dataclass

import numpy as np

from .grid import Grid
from .jit import jit
from .resample import Sampler
from .simd import WIDTH, load_some, ramp, store_some
from .warps import Warps


@jit
def _level(images: np.ndarray, scale: np.ndarray, forms: np.ndarray, out: np.ndarray) -> None:
    """out = scale · images + jᵀ form j, for j = (z, y, x, 1) and a symmetric form."""
    (count, channels, depth, height, width), at = images.shape, 0
    for i in range(count):
        for c in range(channels):
            q, gain = forms[i, c], scale[i, c]
            for z in range(depth):
                for y in range(height):
                    offset = (
                        q[3, 3]
                        + z * (2 * q[0, 3] + z * q[0, 0] + 2 * y * q[0, 1])
                        + y * (2 * q[1, 3] + y * q[1, 1])
                    )
                    slope, curve, x = 2 * (q[2, 3] + z * q[0, 2] + y * q[1, 2]), q[2, 2], ramp()
                    for j in range(0, width, WIDTH):
                        value = gain * load_some(images, at + j, width - j, 0) + (
                            offset + x * (slope + x * curve)
                        )
                        store_some(out, at + j, value, width - j)
                        x += WIDTH
                    at += width


@dataclass(frozen=True)
class Fit:
    """Image i, at the aligned point y, is modelled as gain_i · T_i(y) + yᵀ background_i y."""

    warps: Warps
    gain: np.ndarray  # (K, C), from scaled units to the input's
    background: np.ndarray  # (K, C, 4, 4): a quadratic form on (z, y, x, 1), in the input's units
    weight: np.ndarray  # (K,): the image's say in the density, from 0 to 1

    @classmethod
    def plain(cls, warps: Warps, low: np.ndarray, span: np.ndarray) -> "Fit":
        background = np.zeros((len(warps), len(low), 4, 4))
        background[..., 3, 3] = low
        return cls(warps, np.tile(span, (len(warps), 1)), background, np.ones(len(warps)))

    @classmethod
    def join(cls, parts: list["Fit"]) -> "Fit":
        arrays = (
            np.concatenate([getattr(p, name) for p in parts]) for name in ("gain", "background", "weight")
        )
        return cls(Warps.join([part.warps for part in parts]), *arrays)

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, index: np.ndarray | slice) -> "Fit":
        return Fit(self.warps[index], self.gain[index], self.background[index], self.weight[index])

    def patterns(self, images: Sampler, grid: Grid, pixels: Grid | None = None) -> np.ndarray:
        """The images on a grid of the aligned frame, less their gain and background."""
        pulled = self.warps.sample(images, grid, pixels)
        _level(pulled, 1 / self.gain, -self._forms(grid) / self.gain[..., None, None], pulled)
        return pulled

    def expose(self, patterns: np.ndarray, grid: Grid) -> np.ndarray:
        """Patterns on a grid, with each image's gain and background put back."""
        exposed = np.empty(patterns.shape, np.float32)
        _level(
            np.require(patterns, np.float32, ["C", "W"]),
            np.ascontiguousarray(self.gain),
            self._forms(grid),
            exposed,
        )
        return exposed

    def _forms(self, grid: Grid) -> np.ndarray:
        matrix = grid.matrix
        return matrix.T @ self.background @ matrix
