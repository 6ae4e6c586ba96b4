"""Moving a user's pixels: resampled once, and given back in their own dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .gaps import has_gaps
from .grid import Grid
from .jit import jit
from .resample import Sampler
from .stack import Block
from .warps import Lookup, Warps


def holds(dtype: np.dtype, fill: float) -> bool:
    low, high = _range(dtype)
    if dtype.kind == "f":
        return low <= fill <= high or not np.isfinite(fill)
    return low <= fill <= high and fill % 1 == 0


def check_fill(fill: Any, dtype: np.dtype) -> None:
    """Refuse a fill value that the dtype cannot hold."""
    if not isinstance(fill, int | float | np.number):
        raise TypeError(f"fill must be a number, not {fill!r}.")
    if not holds(dtype, float(fill)):
        raise ValueError(
            f"{dtype.name} cannot hold fill={fill}. Choose another, or convert the stack to float."
        )


@jit
def finish(values: np.ndarray, fill: float, low: float, high: float, whole: bool) -> None:
    """Round and clip a flat array in place, and replace its NaN."""
    for i in range(len(values)):
        value = values[i]
        clipped = min(max(np.rint(value) if whole else value, low), high)
        values[i] = clipped if value == value else fill


def filled(values: np.ndarray, fill: float, dtype: Any = None) -> np.ndarray:
    """Make floats ready to be cast to `dtype`, in place if they are contiguous."""
    values, dtype = np.ascontiguousarray(values), np.dtype(dtype or values.dtype)
    finish(values.reshape(-1), *map(values.dtype.type, (fill, *_range(dtype))), dtype.kind != "f")
    return values


@dataclass(frozen=True)
class Mover:
    """Takes blocks of images to the aligned `grid` or, with `inverse`, from there to their own `shape`."""

    warps: Warps
    grid: Grid
    shape: tuple[int, ...]
    order: int = 3
    fill: float = 0.0
    inverse: bool = False

    def __call__(self, block: Block, names: Sequence[str]) -> dict[str, np.ndarray]:
        raw, present = block.raw()
        warps, outputs = self.warps[block.index], {}
        if "aligned" in names:
            outputs["aligned"] = self._moved(warps, block, raw, present)
        if "valid" in names:
            outputs["valid"] = ~np.isnan(self._resample(warps, _finite(block.floats(raw, present)), 1))
        return outputs

    def _moved(self, warps: Warps, block: Block, raw: np.ndarray, present: np.ndarray | None) -> np.ndarray:
        dtype = raw.dtype.newbyteorder("=")
        padded = raw if present is None else np.where(present, raw, dtype.type(self.fill))
        exact = _whole_shifts(warps) | (self.order == 0)
        if exact.all():
            return self._nearest(warps, padded)
        floats = block.floats(raw, present)
        finite = _finite(floats) if dtype.kind == "f" else floats
        values = self._resample(warps, finite, self.order)
        holes = np.isnan(values) if finite is not floats else None
        if block.units:
            values = block.units.restore(values)
        elif not np.can_cast(dtype, np.float32):
            values = values.astype(np.float64)
        values = filled(values, self.fill, dtype)
        if holes is not None:  # NaN and infinity move with the image, and do not spread
            np.copyto(values, self._nearest(warps, padded), where=holes)
        if exact.any():
            values = values.astype(dtype, copy=False)
            values[exact] = self._nearest(warps[exact], padded[exact])
        return values

    def _lookup(self, warps: Warps) -> Lookup:
        return warps.back(self.grid, self.shape) if self.inverse else warps.onto(self.grid)

    def _resample(self, warps: Warps, values: np.ndarray, order: int) -> np.ndarray:
        return Sampler.of(values, order)(*self._lookup(warps))

    def _nearest(self, warps: Warps, raw: np.ndarray) -> np.ndarray:
        """Copy the nearest pixel's bits, so that labels and counts of any size stay what they are."""
        matrices, shape, field = self._lookup(warps)
        moved, index = np.empty((*raw.shape[:2], *shape), raw.dtype), np.empty(shape, np.intp)
        source = np.full((raw.shape[1], raw[0, 0].size + 1), self.fill, raw.dtype)  # ends in the fill
        for i, image in enumerate(raw):
            source[:, :-1] = image.reshape(len(image), -1)
            _flat_index(
                matrices[i],
                np.empty((0, *shape), np.float32) if field is None else field[i],
                raw.shape[2:],
                index,
            )
            source.take(index, 1, moved[i], "wrap")
        return moved


@jit
def _flat_index(matrix: np.ndarray, field: np.ndarray, shape: tuple[int, ...], index: np.ndarray) -> None:
    """For one image of a `Lookup`, the nearest pixels in a source of `shape`, or -1 outside it."""
    for k in range(index.shape[0]):
        for j in range(index.shape[1]):
            row = index[k, j]
            for x in range(len(row)):
                row[x] = 0
            for axis in range(3):
                start, step = (
                    matrix[axis, 0] * k + matrix[axis, 1] * j + matrix[axis, 3] + 0.5,
                    matrix[axis, 2],
                )
                own, size = axis - 3 + len(field), shape[axis]
                for x in range(len(row)):
                    place = np.floor(start + step * x + (field[own, k, j, x] if own >= 0 else 0))
                    inside = (place >= 0) & (place < size) & (row[x] >= 0)
                    row[x] = row[x] * size + int(place) if inside else -1


def _whole_shifts(warps: Warps) -> np.ndarray:
    """Which warps only shift by whole pixels, and so need no interpolation."""
    shifts = np.tile(np.eye(4), (len(warps), 1, 1))
    shifts[:, :3, 3] = warps.matrices[:, :3, 3].round()
    whole = np.abs(warps.matrices - shifts).max(axis=(1, 2)) < 1e-9
    if warps.spline:  # a pinned image keeps some rounding error
        whole &= np.abs(warps.spline.coefficients).max(axis=(1, 2, 3, 4)) < 1e-3
    return whole


def _finite(values: np.ndarray) -> np.ndarray:
    """`values` itself if all are finite, or else a copy with NaN for the rest."""
    return np.where(np.isfinite(values), values, np.nan) if has_gaps(values) else values


def _range(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest float64 that survive a cast to the dtype."""
    if dtype.kind == "f":
        high = float(np.finfo(dtype if dtype.itemsize < 8 else np.float64).max)
        return -high, high
    if dtype.kind == "b":
        return 0.0, 1.0
    info = np.iinfo(dtype)
    return float(info.min), float(info.max if dtype.itemsize < 8 else np.nextafter(float(info.max), 0))
