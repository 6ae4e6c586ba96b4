"""From a stack to a calibrated file, a few images at a time."""

import errno
import math
import os
import shutil
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from ..core.atomic import atomic
from ..core.layout import Layout
from ..core.parallel import drain
from ..core.stack import Calibration
from . import tiff
from .read import is_zarr
from .units import unit_of


def write_stack(
    path: str | os.PathLike[str],
    data: Any,
    axes: str,
    calibration: Calibration | None = None,
    overwrite: bool = False,
    *,
    sections: bool = False,
    channels: Sequence[str] = (),
) -> None:
    """Write OME-TIFF or OME-Zarr, whole or not at all. Lazy arrays are never loaded whole.

    Args:
        path: A name that ends in .ome.tif, .tif or .zarr.
        data: A numpy, dask or zarr array.
        axes: A letter for each axis. A map has no T. A last axis C of 3 or 4 is stored as colour.
        calibration: The pixel sizes and the step between images.
        overwrite: Whether to replace what is at `path`.
        sections: Store the images along Z instead of T. A step that is a length does so too.
        channels: A name for each channel. Colours are stored without names.

    Examples:
        >>> import numpy as np
        >>> from napari_congeal import Calibration
        >>> sizes = Calibration({"Y": 0.2, "X": 0.2}, {"Y": "µm", "X": "µm"})
        >>> write_stack("cells.ome.tif", np.zeros((5, 16, 16), "uint16"), "TYX", sizes)
    """
    drain(write_steps(path, data, axes, calibration, overwrite, sections=sections, channels=channels))


def write_steps(
    path: str | os.PathLike[str],
    data: Any,
    axes: str,
    calibration: Calibration | None = None,
    overwrite: bool = False,
    *,
    sections: bool = False,
    channels: Sequence[str] = (),
) -> Generator[float, None, None]:
    """`write_stack` as a generator of the fraction done. Closing it early leaves nothing behind."""
    path, axes, calibration = Path(path).absolute(), axes.upper(), calibration or Calibration()
    if isinstance(data, list):
        raise TypeError("A list cannot be written as one stack. Give an array.")
    if "T" not in axes:
        data, axes = data[None], "T" + axes
    layout, along = Layout.of(tuple(data.shape), axes), axes.index("T")
    if isinstance(channels, str) or len(channels) not in (0, layout.size("C")):
        raise ValueError(f"channels must be a list of {layout.size('C')} names, not {channels!r}.")
    scales = {
        a: (float(n), calibration.units.get(a, "")) for a, n in calibration.spacing.items() if a in axes
    }
    scales = {letter: scale for letter, scale in scales.items() if letter in "TZYX"}
    step = unit_of(scales.get("T", (1, ""))[1])
    if (sections or (step and step.metres)) and layout.size("Z") == 1:
        axes = axes.translate(str.maketrans("TZ", "ZT"))
        scales = {letter.replace("T", "Z"): scale for letter, scale in scales.items() if letter != "Z"}
    elif step and step.metres:
        del scales["T"]
    if axes[-1] == "C" and data.shape[-1] in (3, 4) and "S" not in axes:
        axes = axes[:-1] + "S"
    elif "C" not in axes and layout.size("S") not in (3, 4):
        axes = axes.replace("S", "C")
    named = len(channels) == data.shape[axes.index("C")] if "C" in axes else "S" not in axes
    names = list(map(str, channels)) if named else []
    with atomic(path, overwrite) as draft:
        check_target(path, math.prod(data.shape) * data.dtype.itemsize)
        if path.suffix.lower() in tiff.SUFFIXES:
            yield from tiff.write_tiff(draft, data, axes, scales, along, names)
        else:
            from .omezarr import write_zarr  # zarr takes long to import

            yield from write_zarr(draft, data, axes, scales, along, names)


def check_target(path: Path, nbytes: int) -> None:
    """Refuse a name of no known format, a folder of other things, or a TIFF that there is no room for."""
    if path.is_dir() and not is_zarr(path):
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file, such as aligned.ome.tif.")
    if path.suffix.lower() not in (*tiff.SUFFIXES, ".zarr"):
        raise ValueError(f"Cannot tell the format of {path.name}. End its name with .ome.tif or .zarr.")
    if path.suffix.lower() != ".zarr" and nbytes > (free := shutil.disk_usage(path.parent).free):
        sizes = f"{path.name} needs {nbytes / 1e6:,.1f} MB, but the disk has {free / 1e6:,.1f} MB left"
        raise OSError(errno.ENOSPC, f"{sizes}. Free some space, or write elsewhere.")
