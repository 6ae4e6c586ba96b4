"""Reading runs of images from whatever holds them: an array in memory, a lazy array, or a list."""

import itertools
import math
import threading
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cachetools
import numpy as np

from .portable import flattened, portable

CACHE_BYTES = 144 * 2**20
READ_BYTES = 2**22  # enough to outweigh what dask and zarr charge for a read


class ImageList:
    """Images of any sizes as one array. Each keeps its own pixel coordinates, and is padded at the end."""

    def __init__(self, images: Sequence[Any]) -> None:
        self.images = [as_array(image, nested=True) for image in images]
        if not self.images:
            raise ValueError("The stack is empty. Give two or more images.")
        if len({len(image.shape) for image in self.images}) > 1:
            raise ValueError("The images have different numbers of axes. Make them all grey, or all colour.")
        self.sizes = np.array([image.shape for image in self.images], int)
        if not self.sizes.all():
            raise ValueError(f"Image {self.sizes.min(axis=1).argmin()} is empty. Leave it out.")
        self.shape = (len(self.images), *self.sizes.max(axis=0).tolist())
        self.dtype = np.result_type(*{image.dtype for image in self.images})


def as_array(data: Any, nested: bool = False) -> Any:
    """Something with a shape and a real dtype, made without reading any pixels."""
    if isinstance(data, list | tuple):
        data = np.asarray(data) if nested else ImageList(data)
    if hasattr(data, "dims") and hasattr(data, "data"):  # xarray
        data = data.data
    if not isinstance(getattr(data, "dtype", None), np.dtype):
        if not hasattr(data, "__array__") and not hasattr(data, "__array_interface__"):
            raise TypeError(
                f"Expected an array or a list of images, not {type(data).__name__}. "
                "Read a file with napari_congeal.io.read_stack, and take a layer's .data."
            )
        data = np.asarray(data)
    if data.dtype.kind == "c":
        raise TypeError("The values are complex. Align their magnitude, numpy.abs(stack), instead.")
    if data.dtype.kind not in "biuf":
        raise TypeError(f"The values must be real numbers, not {data.dtype}. Convert them with astype.")
    if any(map(math.isnan, data.shape)):
        raise ValueError("The dask array's shape is unknown. Call its compute_chunk_sizes() first.")
    if hasattr(data, "dask") and len(data.dask.layers) > 100 and not nested:
        return flattened(data)  # with a layer for each file, every slice would take as long as the whole
    return data


def is_lazy(data: Any) -> bool:
    if isinstance(data, ImageList):
        return any(map(is_lazy, data.images))
    # A copy of a memory map keeps the class, but not the mapping.
    return not isinstance(data, np.ndarray) or getattr(data, "_mmap", None) is not None


@dataclass(eq=False)
class Slab:
    """Images that are read in one go, because they share chunks or because each read has a price."""

    data: Any
    axis: int
    ranges: list[range]
    name: str = ""
    share: float = 0.0  # of the cache; none for a slab that only one block reads

    def part(self) -> Any:
        """The images, still lazy if they are in a dask array."""
        index: Any = np.concatenate(self.ranges)
        if index[-1] - index[0] == len(index) - 1:
            index = slice(int(index[0]), int(index[-1]) + 1)
        return self.data[(slice(None),) * self.axis + (index,)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent the way to these images, and nothing of the others."""
        if not (hasattr(self.data, "dask") or isinstance(self.data, np.ndarray)):
            return Slab, (self.data, self.axis, self.ranges, self.name, self.share)
        edges = itertools.accumulate(map(len, self.ranges), initial=0)
        ranges = list(itertools.starmap(range, itertools.pairwise(edges)))
        return Slab, (portable(self.part()), self.axis, ranges, self.name, self.share)


# Neighbouring blocks are read at about the same time, and the key images in every sweep. One thread loads
# each slab while the others wait for it.
_CACHE: cachetools.LRUCache = cachetools.LRUCache(1.0, getsizeof=lambda entry: entry[1])
_LOADING = threading.Condition()


@cachetools.cached(_CACHE, key=lambda slab: slab.name, condition=_LOADING)
def _load_shared(slab: Slab) -> tuple[np.ndarray, float]:
    return _in_memory(slab.part()), slab.share


def _forget(name: str) -> None:
    with _LOADING:
        _CACHE.pop(name, None)


@dataclass(frozen=True)
class SlabRun:
    """Consecutive images of an array."""

    slab: Slab
    within: slice

    def read(self) -> tuple[np.ndarray, None]:
        pixels = _load_shared(self.slab)[0] if self.slab.share else _in_memory(self.slab.part())
        return pixels[(slice(None),) * self.slab.axis + (self.within,)], None


@dataclass(frozen=True)
class ListRun:
    """Consecutive images of a list, padded to one shape."""

    images: list[Any]
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self) -> tuple[np.ndarray, np.ndarray | None]:
        pixels = np.zeros((len(self.images), *self.shape), self.dtype)
        present = np.zeros(pixels.shape, bool)
        for i, image in enumerate(self.images):
            where: Any = (i, *map(slice, image.shape))
            pixels[where], present[where] = _in_memory(image), True
        return pixels, None if present.all() else present

    def __reduce__(self) -> tuple[Any, ...]:
        return ListRun, (list(map(portable, self.images)), self.shape, self.dtype)


Run = SlabRun | ListRun  # read() gives the pixels in their own dtype, and which are present (None for all)


def runs(data: Any, axis: int, ranges: list[range]) -> list[Run]:
    """A reader for each of the ascending `ranges` of images along `axis`."""
    if isinstance(data, ImageList):
        return [ListRun(data.images[r.start : r.stop], data.shape[1:], data.dtype) for r in ranges]
    found: list[Run] = []
    image = math.prod(data.shape) // data.shape[axis] * data.dtype.itemsize
    room = min(CACHE_BYTES / image, 0.75 * data.shape[axis])  # in images: never the whole stack
    most = min(room / 2, data.shape[axis] / 4)
    for group in _grouped(data, axis, ranges, min(READ_BYTES / image, most), most):
        slab = Slab(data, axis, group)
        if len(group) > 1:
            slab.name, slab.share = uuid.uuid4().hex, sum(map(len, group)) / room
            weakref.finalize(slab, _forget, slab.name)
        edges = itertools.accumulate(map(len, group), initial=0)
        found += [SlabRun(slab, slice(*pair)) for pair in itertools.pairwise(edges)]
    return found


def _grouped(data: Any, axis: int, ranges: list[range], fewest: float, most: float) -> list[list[range]]:
    """Put ranges together up to `fewest` images, or up to `most` if they share a chunk."""
    chunks, count = getattr(data, "chunks", None), data.shape[axis]
    if not chunks:
        return [[each] for each in ranges]
    lengths = chunks[axis] if isinstance(chunks[axis], tuple) else [chunks[axis]] * -(-count // chunks[axis])
    chunk_of = np.repeat(np.arange(len(lengths)), lengths)
    # dask passes a slice on to the array under a chunk, but reads the whole chunk for scattered images.
    single = getattr(data, "npartitions", 0) == 1
    groups, size = [[ranges[0]]], len(ranges[0])
    for last, each in itertools.pairwise(ranges):
        shared = chunk_of[last[-1]] == chunk_of[each[0]]
        if size + len(each) > (most if shared else fewest) or (single and last.stop < each.start):
            groups.append([])
            size = 0
        groups[-1].append(each)
        size += len(each)
    return groups


def _in_memory(array: Any) -> np.ndarray:
    if hasattr(array, "dask"):  # this runs on a thread of the pool or on a worker, which are parallel already
        array = flattened(array).compute(scheduler="synchronous", optimize_graph=False)
    return np.asarray(array)
