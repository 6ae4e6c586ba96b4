"""Between layers and files: opening stacks and saved alignments, and saving what a run made."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Image

import napari_congeal as nc
from napari_congeal import io
from napari_congeal.core.atomic import atomic
from napari_congeal.core.parallel import drain
from napari_congeal.core.source import is_lazy
from napari_congeal.io.table import write_quality
from napari_congeal.plugin.layers import KEY, Origin
from napari_congeal.plugin.outputs import IMAGES, repeat
from napari_congeal.plugin.source import as_dask

if TYPE_CHECKING:
    from napari.components import ViewerModel

SAVED = {**dict.fromkeys(IMAGES, ".ome.tif"), "alignment": ".congeal", "matrices": ".csv", "quality": ".csv"}
FILE = "napari-congeal file"  # the metadata key of the path that a layer was read from
CHANNELS = "napari-congeal channels"  # and of the names that the file gave its channels


def calibrated(
    axes: str, shape: tuple[int, ...], calibration: nc.Calibration, origin: Any = (0, 0, 0)
) -> dict:
    """The attributes of an Image layer for an array with these axes."""
    rgb = axes[-1] in "CS" and shape[-1] in (3, 4)
    axes, corner = axes[: len(axes) - rgb], dict(zip("ZYX", origin, strict=True))
    scale = [calibration.spacing.get(letter, 1.0) for letter in axes]
    return {
        "rgb": rgb,
        "axis_labels": tuple(axes),
        "scale": scale,
        "translate": [size * corner.get(letter, 0) for letter, size in zip(axes, scale, strict=True)],
        "units": [calibration.units.get(letter, "pixel") for letter in axes],
    }


def open_stack(viewer: ViewerModel, path: str | os.PathLike[str], axes: str | None = None) -> list[Image]:
    """Add what `io.read_stack` reads as a layer, with its axes, pixel size and units.

    Returns:
        A list of that one layer, or of a layer for each image if their sizes differ.
    """
    layers = drain(open_steps(path, axes))
    viewer.layers.extend(layers)
    return layers


def open_steps(path: str | os.PathLike[str], axes: str | None = None) -> Generator[float, None, list[Image]]:
    """The work of `open_stack`, as a generator of progress that leaves the viewer alone."""
    yield 0.0
    path = Path(path)
    stack, name = io.read_stack(path, axes), path.stem.removesuffix(".ome")
    several = isinstance(stack.data, list)
    return [
        Image(
            as_dask(data, stack.axes[several:]) if is_lazy(data) else data,
            name=f"{name} {number}" if several else name,
            metadata={FILE: path, CHANNELS: stack.channels},
            **calibrated(stack.axes[several:], data.shape, stack.calibration),
        )
        for number, data in enumerate(stack.data if several else [stack.data])
    ]


def get_reader(path: str | list[str]) -> Callable[[str], list] | None:
    """napari's entry to dropped .congeal files."""
    return read_alignment if isinstance(path, str) and path.lower().endswith(".congeal") else None


def read_alignment(path: str) -> list[tuple[Any, dict[str, Any], str]]:
    """The consensus image of a saved alignment, in a layer that carries the alignment."""
    result, name = nc.load(path), f"{Path(path).stem} alignment"
    axes = result.axes.removeprefix("T")  # napari matches axes from the last, so only a first T can go
    mean = repeat(result.mean, axes.replace("T", ""), axes, result.layout)
    attributes = calibrated(axes, mean.shape, result.calibration, result.grid.origin)
    if attributes["rgb"]:  # napari takes floats in colour to run from 0 to 1
        mean, attributes["contrast_limits"] = mean[..., :3], (0, float(np.nanmax(mean)) or 1)
    metadata = {KEY: Origin(name, name, result, None)}
    return [(mean, {"name": name, "metadata": metadata, **attributes}, "image")]


def save_steps(
    run: Origin | None, path: str | os.PathLike[str], what: str, *, overwrite: bool = False
) -> Generator[Any, None, Path]:
    """Write one of `SAVED`, yielding progress. The path gains the right suffix if it lacks it."""
    if run is None or run.result is None or run.source is None:
        raise ValueError("There is nothing to save yet. Run an alignment first.")
    result, path = run.result, Path(path)
    if not has_suffix(path, what):
        path = path.with_name(path.name + SAVED[what])
    inputs = [layer.metadata.get(FILE) or layer.source.path for layer in run.source.layers]
    if path.exists() and any(each and os.path.exists(each) and path.samefile(each) for each in inputs):
        raise FileExistsError(f"{path.name} is the stack that was aligned. Choose another name.")
    if what in IMAGES:
        yield from result.compute(what)
        data = getattr(result, what)
        axes = result.axes if data.ndim == len(result.axes) else result.axes.replace("T", "")
        names = run.source.names if run.source.split else run.source.layers[0].metadata.get(CHANNELS, ())
        names = names if len(names) == result.layout.size("C") else ()  # the axes may have been renamed
        yield from io.write_steps(path, data, axes, result.calibration, overwrite, channels=names)
    elif what == "alignment":
        result.save(path, overwrite=overwrite)
    elif what == "matrices":
        result.transforms.to_csv(path, overwrite=overwrite)
    else:
        with atomic(path, overwrite) as draft:
            write_quality(draft, result)
    return path


def has_suffix(path: str | os.PathLike[str], what: str) -> bool:
    """Whether `save_steps` will write to this very path."""
    return Path(path).suffix.lower() in ((".tif", ".tiff", ".zarr") if what in IMAGES else (SAVED[what],))
