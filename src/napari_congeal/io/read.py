"""From a path to a stack with named axes and a calibration, whatever the format."""

import math
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..core.layout import Layout
from ..core.parallel import each
from ..core.stack import Calibration
from . import folder, tiff
from .stored import Pages, Scales, Stored, reading
from .units import unit_of

IN_MEMORY_BYTES = 2**27


@dataclass(frozen=True)
class StackFile:
    """A stack as read from a file.

    Attributes:
        data: An array, or a list of images if their sizes differ. A lazy array is read where it is indexed.
        axes: A letter for each axis, as `align` takes them.
        calibration: The pixel sizes and the step between images, where the file gives them.
        sections: Whether the file calls the axis of the images Z. Pass it on to `write_stack`.
        channels: The name of each channel, or () if the file gives none. Pass it on to `write_stack`.
    """

    data: Any
    axes: str
    calibration: Calibration
    sections: bool = False
    channels: tuple[str, ...] = ()

    @property
    def nbytes(self) -> int:
        """The size of the pixels, uncompressed."""
        arrays = self.data if isinstance(self.data, list) else [self.data]
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def read_stack(
    path: str | os.PathLike[str],
    axes: str | None = None,
    *,
    series: int | None = None,
    lazy: bool | None = None,
) -> StackFile:
    """Read a TIFF, an OME-Zarr image, a zarr array, or a folder of PNG, JPEG or TIFF images.

    Args:
        path: The file or folder.
        axes: Names for the axes, such as "TCYX", if the file has none or the wrong ones.
        series: Which of several stacks in one file to read, counted from 0.
        lazy: Whether to leave the pixels on disk. By default, for zarr and for files over 128 MiB.

    Raises:
        ValueError: If the file is damaged or is no stack. The message gives the cause.

    Examples:
        >>> from napari_congeal import io
        >>> io.write_stack("two.ome.tif", np.zeros((5, 2, 16, 16), "uint8"), "TCYX")
        >>> stack = io.read_stack("two.ome.tif")
        >>> stack.axes, stack.data.shape
        ('TCYX', (5, 2, 16, 16))
    """
    path = Path(path).absolute()  # workers may run in another folder
    stored = _open(path, series)
    named = _name_axes(path, stored) if axes is None else Layout.of(stored.shape, axes).axes
    if stored.shape[named.index("T")] < 2:
        raise ValueError(f"{path.name} holds a single image. Give a stack of two or more.")
    # A stack of sections keeps its Z step. ImageJ also calls the frames of a time-lapse slices.
    sections = stored.axes[named.index("T")] == "Z" and ("Z" in stored.scales or "T" not in stored.scales)
    scales = dict(stored.scales)
    if sections:
        scales["T"] = scales.pop("Z", (1.0, ""))
    count = stored.shape[named.index("C")] if "C" in named else 1
    channels = stored.channels if any(stored.channels) and len(stored.channels) == count else ()
    stack = StackFile(stored.data, named, _calibration(scales, named), sections, channels)
    if lazy is None:
        lazy = is_zarr(path) or stack.nbytes > IN_MEMORY_BYTES
    return stack if lazy else replace(stack, data=_load(stack.data))


def read_mask(path: str | os.PathLike[str]) -> np.ndarray:
    """Read one image or a stack as booleans: True where it is not 0, or, in colour, not black."""
    stored = _open(Path(path))
    mask = np.asarray(_load(stored.data)) != 0
    if "S" not in stored.axes:
        return mask
    colours = np.moveaxis(mask, stored.axes.index("S"), 0)
    return colours[:-1].any(axis=0) & colours[-1] if len(colours) in (2, 4) else colours.any(axis=0)


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def _load(data: Any) -> Any:
    """Decoding is most of the work, so the images are shared out among the cores."""
    if isinstance(data, list):
        return each(lambda image: image[...], data)
    if not (isinstance(data, Pages) and data.leading):
        return data[...]
    whole, step = np.empty(data.shape, data.dtype), -(-len(data) // 16)

    def read(start: int) -> None:
        whole[start : start + step] = data[start : start + step]

    each(read, range(0, len(data), step))
    return whole


def _open(path: Path, series: int | None = None) -> Stored:
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    if is_zarr(path):
        from .omezarr import open_zarr  # zarr takes long to import

        with reading(path):
            return open_zarr(path, series)
    if path.is_dir():
        paths = folder.image_files(path)
        if "T" in _open(paths[0]).axes:
            raise ValueError(f"{paths[0].name} is a time-lapse by itself. Give that file, not its folder.")
        return folder.join(paths, list(map(_open, paths)))
    if path.suffix.lower() not in tiff.SUFFIXES + folder.PICTURES:
        raise ValueError(f"Cannot read {path.name}. Give a TIFF, an OME-Zarr or a folder of images.")
    with reading(path):
        stored = (
            tiff.open_tiff(path, series)
            if path.suffix.lower() in tiff.SUFFIXES
            else folder.open_picture(path)
        )
    if isinstance(stored.data, Pages):
        return replace(stored, data=replace(stored.data, read=partial(_read_page, path, stored.data.read)))
    return stored


def _read_page(path: Path, read: Any, number: int) -> np.ndarray:
    with reading(path):
        return read(number)


def _name_axes(path: Path, stored: Stored) -> str:
    """Find the axis of the images: T, or else the one other axis that is neither channels nor colour."""
    axes, shape = "".join(a if a in "TCSZYX" else "Q" for a in stored.axes), stored.shape
    if set(axes) <= set("QYX") and len(axes) >= 2:  # only position tells what unnamed axes are
        colour = len(axes) > 2 and shape[-1] in (3, 4) and "X" not in axes[:-1]
        if colour or "X" not in axes:
            axes = ("Q" * len(axes) + "YX" + "S" * colour)[-len(axes) :]
    extra = [i for i, (a, size) in enumerate(zip(axes, shape, strict=True)) if a in "TZQ" and size > 1]
    if not extra:
        channels = math.prod(size for a, size in zip(axes, shape, strict=True) if a in "CS")
        hint = f" with {channels} channels or colours" if channels > 1 else ""
        if axes in ("CYX", "SYX"):  # as programs save three or four grey images by mistake
            hint += ". If those are the images to align, give axes TYX"
        raise ValueError(f"{path.name} is no stack, but a single image{hint}.")
    if len(extra) == 1:
        # A length-1 axis that was called T takes over the old letter.
        axes = "".join(
            "T" if i == extra[0] else axes[extra[0]] if a == "T" else a for i, a in enumerate(axes)
        )
    for i in [i for i, a in enumerate(axes) if a == "Q" and shape[i] == 1]:
        axes = axes[:i] + next((a for a in "ZCS" if a not in axes), "Q") + axes[i + 1 :]
    if "Q" in axes or "T" not in axes or len(set(axes)) < len(axes):
        example = "TCYX or TZYX" if len(axes) == 4 else "TZCYX"
        raise ValueError(
            f"{path.name} has shape {shape}, and does not name its axes. Give axes, such as {example}."
        )
    return axes if "C" in axes else axes.replace("S", "C")


def _calibration(scales: Scales, axes: str) -> Calibration:
    """Keep what says something, with Z, Y and X in one unit, since their ratios shape the warps."""
    calibration, common = Calibration(), unit_of(scales.get("X", (1, ""))[1])
    for letter, (size, text) in scales.items():
        unit = unit_of(text)
        if letter in "ZY" and unit and unit.metres and common and common.metres and unit != common:
            size, unit = size * unit.metres / common.metres, common
        if letter in axes and letter in "TZYX" and 0 < abs(size) < math.inf and (unit or size != 1):
            calibration.spacing[letter] = abs(size)
            if unit:
                calibration.units[letter] = unit.name
    return calibration
