"""Lazy arrays in a form that can be sent to a worker without their pixels."""

import mmap
import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np


def portable(array: Any) -> Any:
    """Something that unpickles as `array`. zarr arrays and the like need no help."""
    if hasattr(array, "dask"):
        return flattened(array)
    root = array
    while isinstance(getattr(root, "base", None), np.ndarray):
        root = root.base
    # In mode "c" the file lacks what was written to the array.
    if (
        isinstance(root, np.memmap)
        and isinstance(root.base, mmap.mmap)
        and root.filename
        and root.mode != "c"
    ):
        offset = root.offset + array.ctypes.data - root.ctypes.data
        return _Mapped(str(root.filename), array.shape, array.dtype, offset, array.strides)
    return array


@dataclass(frozen=True)
class _Mapped:
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    strides: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, tuple(vars(self).values())


def _reopen(path: str, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


def flattened(array: Any) -> Any:
    """A dask array with only the tasks that it needs, in one layer, which any scheduler can run."""
    import dask.array as da
    from dask.core import flatten
    from dask.task_spec import Task

    graph = dict(array.__dask_optimize__(array.dask, array.__dask_keys__()))
    wants = (getattr(task, "dependencies", ()) for task in graph.values())  # a chunk may be a bare array
    needed = set(flatten(array.__dask_keys__())).union(*wants)
    graph |= {key: Task(key, _fetch, key) for key in needed - set(graph)}
    return da.Array(graph, array.name, array.chunks, meta=array._meta)


def fetches(array: Any) -> bool:
    """Whether a `flattened` array has chunks that were persisted on the cluster."""
    return any(getattr(task, "func", None) is _fetch for task in getattr(array, "dask", {}).values())


def _fetch(key: Any) -> Any:
    """A chunk that was persisted on the cluster."""
    from dask.task_spec import Task, TaskRef
    from distributed import get_client

    name = f"fetch-{uuid.uuid4().hex}"
    return get_client().get({name: Task(name, np.asarray, TaskRef(key))}, name)
