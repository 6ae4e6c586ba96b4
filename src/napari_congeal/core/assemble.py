"""Whole outputs from a function of one block: numpy arrays filled on all cores, or lazy dask arrays."""

import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import memory
from .layout import Layout
from .parallel import Steps, run
from .stack import Block, Stack

Render = Callable[[Block, Sequence[str]], dict[str, np.ndarray]]  # each named output, (B, C, Z, Y, X)
Form = tuple[Layout, np.dtype]
STREAM = "Give it as a zarr, dask or memory-mapped array, which is never loaded whole and has lazy outputs."


def assemble(stack: Stack, render: Render, forms: dict[str, Form]) -> Steps[dict[str, Any]]:
    """The named outputs, each in its own axis order and dtype."""
    if stack.lazy:
        return {name: _lazy(stack, render, name, form) for name, form in forms.items()}
    size = sum(math.prod(layout.shape) * dtype.itemsize for layout, dtype in forms.values())
    memory.require(size, f"Holding {' and '.join(forms)}", STREAM)
    outputs = {name: np.empty(layout.shape, dtype) for name, (layout, dtype) in forms.items()}

    def fill(block: Block) -> None:
        for name, values in render(block, list(forms)).items():
            target = forms[name][0].ordered(outputs[name])[block.index[0] : block.index[-1] + 1]
            target[...] = values.reshape(target.shape)

    yield from run(stack, fill, stack.blocks())
    return outputs


def one_block(render: Render, block: Block, name: str, form: Form) -> np.ndarray:
    """A block's part of one output."""
    layout, dtype = form
    block.pixels.renew()  # a lazy output that is read again shows what was edited in its input meanwhile
    return np.ascontiguousarray(layout.outward(render(block, [name])[name]), dtype)


def _lazy(stack: Stack, render: Render, name: str, form: Form) -> Any:
    import dask.array as da
    from dask.task_spec import DataNode, Task, TaskRef

    # Each task reads its own input. If tasks shared the input's chunks, dask would keep those alive:
    # all of them, where a chunk spans the whole of T.
    layout, blocks, key = form[0], stack.blocks(), f"{name}-{uuid.uuid4().hex}"
    graph: dict[Any, Any] = {f"render-{key}": DataNode(f"render-{key}", render)}
    for number, block in enumerate(blocks):
        at = (key, *(number if letter == "T" else 0 for letter in layout.axes))
        graph[at] = Task(at, one_block, TaskRef(f"render-{key}"), block, name, form)
    lengths = tuple(len(block.index) for block in blocks)
    chunks = [lengths if letter == "T" else (layout.size(letter),) for letter in layout.axes]
    return da.Array(graph, key, tuple(chunks), meta=np.empty((0,) * len(chunks), form[1]))
