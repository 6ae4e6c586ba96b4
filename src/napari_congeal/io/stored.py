"""What every format's reader returns: an array that is not yet read, and what the file says about it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

BATCH_BYTES = 2**24  # what a writer holds at a time
Scales = dict[str, tuple[float, str]]  # for each axis letter, the size of a step and its unit, or ""


class Refused(ValueError):
    """A sound file that does not hold what was asked of it."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever a decoder raises: on damaged bytes that can be nearly any exception."""
    try:
        yield
    except (PermissionError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).rstrip(".")
        advice = "" if isinstance(error, Refused) else " It is truncated or damaged: copy or export it again."
        raise ValueError(f"Cannot read {path.name}: {cause}.{advice}") from error


@dataclass(frozen=True)
class Stored:
    """An array, or a list of images of unequal size, with the file's own axis letters: Q for unnamed."""

    data: Any
    axes: str
    scales: Scales = field(default_factory=dict)
    channels: tuple[str, ...] = ()  # their names, with "" for one that has none

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.data), *self.data[0].shape) if isinstance(self.data, list) else self.data.shape


@dataclass(frozen=True)
class Pages:
    """An array whose pages are read when it is indexed. It holds no open file, so workers can be sent it.

    `read` returns the page with a given number. Pages are counted in C order over the `leading` axes.
    """

    read: Callable[[int], np.ndarray]
    leading: tuple[int, ...]
    page: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leading + self.page

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        key = list(np.index_exp[key])
        if any(not isinstance(part, int | np.integer | slice | type(...)) for part in key):
            raise TypeError("Index a file with integers and slices, or wrap it with dask.array.from_array.")
        if ... in key:
            key[key.index(...) : key.index(...) + 1] = [slice(None)] * (self.ndim + 1 - len(key))
        outer, inner = tuple(key[: len(self.leading)]), tuple(key[len(self.leading) :])
        numbers = np.arange(math.prod(self.leading)).reshape(self.leading)[outer]
        out = np.empty(numbers.shape + np.broadcast_to(0, self.page)[inner].shape, self.dtype)
        for where, number in np.ndenumerate(numbers):
            out[where] = self.read(int(number))[inner]
        return out

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)
