"""Moving a user's pixels: resampled once, and given back in their own dtype."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .gaps import has_gaps
from .grid import Grid
from .jit import jit
from .stack import Block
from .warps import Lookup, Warps

_NO_FIELD = np.empty((0, 0, 0), np.float32)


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

    def _resample(self, warps: Warps, values: np.ndarray, order: int) -> np.ndarray:
        if self.inverse:
            return warps.push(values, self.grid, self.shape, order)
        return warps.pull(values, self.grid, order)

    def _nearest(self, warps: Warps, raw: np.ndarray) -> np.ndarray:
        """Copy the nearest pixel's bits, so that labels and counts of any size stay what they are."""
        shape, sign = (self.shape, -1) if self.inverse else (self.grid.shape, 1)
        moved, index = np.full((*raw.shape[:2], *shape), self.fill, raw.dtype), np.empty(shape[1:], np.intp)
        shifts = sign * (warps.matrices[:, :3, 3] + self.grid.origin).round().astype(int)
        for i, whole in enumerate(_whole_shifts(warps)):
            if whole:
                start = np.maximum(0, -shifts[i])
                stop = np.maximum(start, np.minimum(shape, raw.shape[2:] - shifts[i]))
                source: Any = (i, ..., *map(slice, start + shifts[i], stop + shifts[i]))
                target: Any = (i, ..., *map(slice, start, stop))
                moved[target] = raw[source]
                continue
            flat = np.ascontiguousarray(raw[i]).reshape(raw.shape[1], -1)
            for z in range(shape[0]):  # by plane, since indices take far more room than pixels
                (matrix,), _, field = self._plane(warps[i : i + 1], z)
                _flat_index(matrix, _NO_FIELD if field is None else field[0, :, 0], raw.shape[2:], index)
                np.copyto(moved[i, :, z], flat.take(index, 1, mode="clip"), where=index >= 0)
        return moved

    def _plane(self, warps: Warps, z: int) -> Lookup:
        """Where one plane of the output lies in the input."""
        if self.inverse:
            plane = Grid((1, *self.shape[1:]), (z, 0, 0))
            return replace(warps, matrices=plane.inverse @ warps.matrices).back(self.grid, plane.shape)
        top, *corner = self.grid.origin
        return warps.onto(Grid((1, *self.grid.shape[1:]), (top + z, *corner)))


@jit
def _flat_index(matrix: np.ndarray, field: np.ndarray, shape: tuple[int, ...], index: np.ndarray) -> None:
    """For one plane of a `Lookup`, the nearest pixels in a source of `shape`, or -1 outside it."""
    for y, row in enumerate(index):
        for x in range(len(row)):
            row[x] = 0
        for axis in range(3):
            start, step = matrix[axis, 1] * y + matrix[axis, 3] + 0.5, matrix[axis, 2]
            own, size = axis - 3 + len(field), shape[axis]
            for x in range(len(row)):
                place = np.floor(start + step * x + (field[own, y, x] if own >= 0 else 0))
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
