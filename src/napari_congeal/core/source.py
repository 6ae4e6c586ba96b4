"""Reading runs of images from whatever holds them: an array in memory, a lazy array, or a list."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class ImageList:
    """Images of any sizes as one array. Each keeps its own pixel coordinates, and is padded at the end."""

    def __init__(self, images: Sequence[Any]) -> None:
        self.images = [as_array(image, nested=True) for image in images]
        if not self.images:
            raise ValueError("The stack is empty. Give two or more images.")
        if len({len(image.shape) for image in self.images}) > 1:
            raise ValueError(
                "The images have different numbers of axes. Make all of them grey, or all colour."
            )
        self.sizes = np.array([image.shape for image in self.images], int)
        self.shape = (len(self.images), *self.sizes.max(axis=0).tolist())
        self.dtype = np.result_type(*{image.dtype for image in self.images})


def as_array(data: Any, nested: bool = False) -> Any:
    """Something with a shape and a real dtype, made without reading any pixels."""
    if isinstance(data, list | tuple):
        data = np.asarray(data) if nested else ImageList(data)
    if not (hasattr(data, "shape") and hasattr(data, "dtype")):
        if not hasattr(data, "__array_interface__"):
            raise TypeError(
                f"Expected an array or a list of images, not {type(data).__name__}. "
                "Read a file with napari_congeal.io.read_stack, and take a layer's .data."
            )
        data = np.asarray(data)
    if np.dtype(data.dtype).kind == "c":
        raise TypeError("The values are complex. Align their magnitude, numpy.abs(stack), instead.")
    if np.dtype(data.dtype).kind not in "biuf":
        raise TypeError(f"The values must be real numbers, not {data.dtype}. Convert them with astype.")
    return data


def is_lazy(data: Any) -> bool:
    if isinstance(data, ImageList):
        return any(map(is_lazy, data.images))
    return isinstance(data, np.memmap) or not isinstance(data, np.ndarray)


class Run:
    """Consecutive images of an array, along `axis`, which are read on demand."""

    def __init__(self, data: Any, axis: int, start: int, stop: int) -> None:
        self.data, self.axis, self.start, self.stop = data, axis, start, stop

    def read(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The pixels in their own dtype, and where they are present (None for everywhere)."""
        if not isinstance(self.data, ImageList):
            return _load(self.data[(slice(None),) * self.axis + (slice(self.start, self.stop),)]), None
        pixels = np.zeros((self.stop - self.start, *self.data.shape[1:]), self.data.dtype)
        present = np.zeros(pixels.shape, bool)
        for i, image in enumerate(self.data.images[self.start : self.stop]):
            where = (i, *map(slice, image.shape))
            pixels[where], present[where] = _load(image), True
        return pixels, None if present.all() else present


def _load(array: Any) -> np.ndarray:
    # This already runs on a thread of the pool, or on a worker.
    return np.asarray(array.compute(scheduler="synchronous") if hasattr(array, "dask") else array)
