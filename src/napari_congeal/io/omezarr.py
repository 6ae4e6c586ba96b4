"""OME-Zarr and plain zarr arrays in, OME-Zarr 0.5 out."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from yaozarrs import DimSpec, v05
from yaozarrs.write.v05 import prepare_image

from ..core.parallel import THREADS
from .stored import BATCH_BYTES, Refused, Scales, Stored, reading
from .units import unit_of

_CHUNK_BYTES = 2**21  # images share a chunk, since each file and its folders have a price
_UPDATES = 50
_COLOURS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")


class _Array(zarr.Array):
    """A zarr array that names its store when a chunk is damaged."""

    def __getitem__(self, selection: Any) -> Any:
        np.broadcast_to(0, self.shape)[selection]  # a wrong index is not the file's fault
        with reading(Path(str(self.store))):
            return super().__getitem__(selection)


def open_zarr(path: Path, number: int | None = None) -> Stored:
    """Describe an array, or the finest level of an OME-Zarr image. No pixels are read."""
    node: Any = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array):
        names = getattr(node.metadata, "dimension_names", None) or node.attrs.get("_ARRAY_DIMENSIONS")
        return Stored(_Array(node.async_array), "".join(map(_letter, names or [None] * node.ndim)))  # type: ignore[arg-type]
    if "bioformats2raw.layout" in node.attrs.get("ome", node.attrs):
        node = node[str(number or 0)]
    pyramids = node.attrs.get("ome", node.attrs).get("multiscales")
    if not pyramids:
        raise Refused(f"it is a group of {sorted(node)[:8]}, not an image. Give the path of one in it")
    pyramid = v05.Multiscale.model_validate(pyramids[0])  # version 0.4 has the same fields
    finest = pyramid.datasets[0]
    transforms = [*finest.coordinateTransformations, *(pyramid.coordinateTransformations or [])]
    sizes = np.prod([each.scale for each in transforms if isinstance(each, v05.ScaleTransformation)], axis=0)
    axes = "".join(_letter(axis.name if axis.type in ("space", None) else axis.type) for axis in pyramid.axes)
    scales = {
        a: (float(size), axis.unit or "") for a, size, axis in zip(axes, sizes, pyramid.axes, strict=True)
    }
    labels: tuple[str, ...] = ()
    match node.attrs.get("ome", dict(node.attrs)):  # faulty display settings must not bar the pixels
        case {"omero": {"channels": [*channels]}} if all(isinstance(each, dict) for each in channels):
            labels = tuple(str(each.get("label") or "") for each in channels)
    return Stored(_Array(node[finest.path].async_array), axes, scales, labels)


def _letter(name: str | None) -> str:
    name = str(name).upper()
    return name[0] if name in ("T", "TIME", "C", "CHANNEL", "Z", "Y", "X") else "Q"


def _display(first: np.ndarray, axes: str, channels: Sequence[str]) -> v05.Omero:
    """The format names a channel only along with a colour and a contrast, here those of the first image."""
    planes = np.moveaxis(first, axes.index("C"), 0) if "C" in axes else [first]
    colours = cycle(_COLOURS if len(channels) > 1 else ["FFFFFF"])
    described = []
    for name, plane, colour in zip(channels, planes, colours, strict=False):
        seen = plane[np.isfinite(plane)]
        low, high = (float(seen.min()), float(seen.max())) if seen.size else (0, 0)
        high = high if high > low else low + max(1, abs(low))
        window = v05.OmeroWindow(start=low, end=high, min=low, max=high)
        described.append(v05.OmeroChannel(label=name, color=colour, window=window))
    return v05.Omero(channels=described)


def write_zarr(
    path: Path, data: Any, axes: str, scales: Scales, along: int, channels: Sequence[str]
) -> Iterator[float]:
    """Write one level, in the order TCZYX that the format demands. On a cluster, the workers write."""
    if "C" in axes and "S" in axes:
        raise ValueError("OME-Zarr cannot hold both channels and colours. Write a .ome.tif instead.")
    axes = axes.replace("S", "C")
    stored = "".join(letter for letter in "TCZYX" if letter in axes)
    dims = []
    for letter in stored:
        size, text = scales.get(letter, (1.0, ""))
        unit = unit_of(text)
        dims.append(DimSpec(name=letter.lower(), scale=size, unit=unit.name if unit else None))
    image = v05.Image(multiscales=[v05.Multiscale.from_dims(dims, name=path.name.split(".")[0])])
    if channels:
        image.omero = _display(np.asarray(data[(slice(None),) * along + (slice(1),)]), axes, channels)

    order, position = [axes.index(letter) for letter in stored], stored.index(axes[along])
    shape, count = tuple(data.shape[i] for i in order), data.shape[along]
    image_bytes = math.prod(shape) // count * data.dtype.itemsize
    chunks = [1] * (len(shape) - 2) + [min(size, 2048) for size in shape[-2:]]
    run = chunks[position] = min(count, max(1, _CHUNK_BYTES // image_bytes))
    layout = (shape, data.dtype.newbyteorder("="))
    _, arrays = prepare_image(
        path, image, layout, chunks=tuple(chunks), writer="zarr", compression="blosc-lz4"
    )
    made: Any = arrays["0"]
    # zarr would search every chunk for the fill value on its one thread, which takes as long as writing.
    target: Any = zarr.Array(zarr.AsyncArray(made.metadata, made.store_path, {"write_empty_chunks": True}))

    lazy = hasattr(data, "dask")
    if lazy:  # each task fills whole chunks, so that none needs a lock
        run *= max(1, data.chunksize[along] // run)
        data = data.rechunk({axis: run if axis == along else -1 for axis in range(data.ndim)})
    step = run * (max(8, count // (run * _UPDATES)) if lazy else max(1, BATCH_BYTES // (run * image_bytes)))
    # Leaving the pool waits for the writes under way, which would otherwise outlast a cancelled draft.
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, count, step):
            batch = data[(slice(None),) * along + (slice(start, start + step),)].transpose(order)
            region = (slice(None),) * position + (slice(start, start + step),)
            if lazy:
                batch.store(target, regions=region, lock=False, pool=pool)
            else:
                pool.submit(target.__setitem__, region, batch).result()
            yield min(1, (start + step) / count)
