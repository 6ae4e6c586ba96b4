"""Reading runs of images from whatever holds them: an array in memory, a lazy array, or a list."""

import bisect
import itertools
import math
import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .cache import Cache, Key
from .parallel import THREADS
from .portable import fetches, flattened, portable

CACHE_BYTES = 144 * 2**20
SMALL_BYTES = 2**25  # a stack of this size may be in the cache whole
READ_BYTES = 2**22  # enough to outweigh what dask and zarr charge for a read
_CACHE = Cache(in_use=3 * THREADS)  # a thread's slab, the one before it, and one read ahead


class LazyArray:
    """An array that has to be fetched or decoded. What is read stays cached no longer than this lives.

    Each job makes its own, so an array that was changed between two jobs is read anew.
    """

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.name = uuid.uuid4().hex
        weakref.finalize(self, _CACHE.forget, self.name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.array, dtype)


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
    if nested or isinstance(data, np.ndarray | ImageList | LazyArray):
        return data
    if hasattr(data, "dask") and len(data.dask.layers) > 100:
        data = flattened(data)  # with a layer for each file, every slice would take as long as the whole
    return LazyArray(data)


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
    index: np.ndarray
    key: Key | None = None  # none for a slab that is not cached
    owner: LazyArray | None = None  # kept alive for lazy outputs, which can outlive their stack
    ahead: list["Slab"] = field(default_factory=list, repr=False)
    served: set[int] = field(default_factory=set, repr=False)  # first rows, since it was last renewed

    def part(self) -> Any:
        """The images, still lazy if they are in a dask array."""
        index: Any = self.index
        if index[-1] - index[0] == len(index) - 1:
            index = slice(int(index[0]), int(index[-1]) + 1)
        return self.data[(slice(None),) * self.axis + (index,)]

    def read(self, wait: bool = True) -> Any:
        """The pixels, or None if another thread is loading them and we are not to `wait`."""
        if self.key is None:
            return self._load()
        if (pixels := _CACHE.get(self.key, self._load, wait=False)) is not None or not wait:
            return pixels
        with suppress(Exception):  # a damaged slab is left for the block that needs it to report
            any(slab.read(wait=False) is not None for slab in self.ahead)  # load one, rather than idle
        return _CACHE.get(self.key, self._load)

    def renew(self, row: int) -> None:
        """Drop what is cached, if it has served these rows before."""
        if self.key and row in self.served:
            self.served.clear()
            _CACHE.drop(self.key)
        self.served.add(row)

    def _load(self) -> np.ndarray:
        return _in_memory(self.part())

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent the way to these images, and nothing of the others."""
        if not (hasattr(self.data, "dask") or isinstance(self.data, np.ndarray)):
            return Slab, (self.data, self.axis, self.index, self.key)
        # A task that fetches persisted chunks gives up its thread, and the next would block it on the cache.
        part = portable(self.part())
        return Slab, (part, self.axis, np.arange(len(self.index)), None if fetches(part) else self.key)


@dataclass(frozen=True)
class SlabRun:
    """Consecutive images of an array: some rows of one slab, or of several."""

    parts: list[tuple[Slab, slice]]

    def renew(self) -> None:
        """Make sure that the next read does not repeat an earlier one from the cache."""
        for slab, rows in self.parts:
            slab.renew(rows.start)

    def read(self) -> tuple[np.ndarray, None]:
        axis = self.parts[0][0].axis
        pixels = [slab.read()[(slice(None),) * axis + (rows,)] for slab, rows in self.parts]
        return pixels[0] if len(pixels) == 1 else np.concatenate(pixels, axis, dtype=pixels[0].dtype), None


@dataclass(frozen=True)
class ListRun:
    """Consecutive images of a list, padded to one shape."""

    images: list[Any]
    shape: tuple[int, ...]
    dtype: np.dtype

    def renew(self) -> None:
        """Lists are not cached."""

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
    if not isinstance(data, LazyArray) or len(ranges) == 1:
        array = data.array if isinstance(data, LazyArray) else data
        return [SlabRun([(Slab(array, axis, _index([each])), slice(None))]) for each in ranges]
    slabs = _slabs(data, axis, ranges)
    firsts = [int(slab.index[0]) for slab in slabs]

    def run(each: range) -> SlabRun:
        met = slabs[bisect.bisect(firsts, each.start) - 1 : bisect.bisect_left(firsts, each.stop)]
        return SlabRun([(slab, slice(*slab.index.searchsorted([each.start, each.stop]))) for slab in met])

    return list(map(run, ranges))


def _slabs(data: LazyArray, axis: int, ranges: list[range]) -> list[Slab]:
    """Slabs that hold `ranges`. All passes over the whole stack get the same ones, whatever their blocks."""
    count = data.shape[axis]
    image = math.prod(data.shape) // count * data.dtype.itemsize
    room = min(CACHE_BYTES, max(SMALL_BYTES, 0.75 * count * image)) / image  # in images
    most = max(1, min(int(room / 2), math.ceil(count / 4)))
    if sum(map(len, ranges)) == count:
        chunks = itertools.starmap(range, itertools.pairwise(_chunk_edges(data.array, axis)))
        ranges = [chunk[start : start + most] for chunk in chunks for start in range(0, len(chunk), most)]
    groups = list(map(_index, _grouped(data.array, axis, ranges, min(READ_BYTES / image, most), most)))
    cycle = axis, sum(map(len, groups))
    slabs = [
        Slab(data.array, axis, index, Key(data.name, cycle, index.tobytes(), len(index) / room), data)
        for index in groups
    ]
    reach = min(THREADS, int(room / 4 / max(map(len, groups))))
    for number, slab in enumerate(slabs):
        slab.ahead = slabs[number + 1 : number + reach]
    return slabs


def _chunk_edges(array: Any, axis: int) -> list[int]:
    """Where the chunks along an axis start, and the last one ends. With no chunks, each image is one."""
    chunks, count = getattr(array, "chunks", None), array.shape[axis]
    if chunks and isinstance(chunks[axis], tuple):
        return list(itertools.accumulate(chunks[axis], initial=0))
    return [*range(0, count, chunks[axis] if chunks else 1), count]


def _grouped(array: Any, axis: int, ranges: list[range], fewest: float, most: float) -> list[list[range]]:
    """Put ranges together up to `fewest` images, or up to `most` if they share a chunk."""
    edges = _chunk_edges(array, axis)
    # An array with no chunks may take only slices. dask passes a slice on to the array under a chunk, but
    # reads the whole chunk for scattered images.
    sliced = not getattr(array, "chunks", None) or getattr(array, "npartitions", 0) == 1
    groups, size = [[ranges[0]]], len(ranges[0])
    for last, each in itertools.pairwise(ranges):
        shared = bisect.bisect(edges, last[-1]) == bisect.bisect(edges, each[0])
        if size + len(each) > (most if shared else fewest) or (sliced and last.stop < each.start):
            groups.append([])
            size = 0
        groups[-1].append(each)
        size += len(each)
    return groups


def _index(ranges: list[range]) -> np.ndarray:
    return np.fromiter(itertools.chain(*ranges), np.intp)


def _in_memory(array: Any) -> np.ndarray:
    if hasattr(array, "dask"):  # this runs on a thread of the pool or on a worker, which are parallel already
        array = flattened(array).compute(scheduler="synchronous", optimize_graph=False)
    return np.asarray(array)
