"""Arrays whose last axis is one `simd` vector, so that a kernel can treat a run of pixels as one number."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from .simd import WIDTH, Vector, intrinsic, widened

LANES = 2 * WIDTH  # two registers at once hide the latency of long chains of arithmetic
_IR = ir.VectorType(ir.FloatType(), LANES)


def padded(values: np.ndarray, fill: float = 0) -> np.ndarray:
    """A contiguous array whose last axis is filled up to a whole number of vectors."""
    if extra := -values.shape[-1] % LANES:
        return np.concatenate([values, np.full((*values.shape[:-1], extra), fill, values.dtype)], -1)
    return np.ascontiguousarray(values)


def vectors(values: np.ndarray) -> np.ndarray:
    """A padded array with its last axis split, as `lanes` takes it."""
    return values.reshape(*values.shape[:-1], -1, LANES)


class _View(types.Type):
    def __init__(self, array: Any) -> None:
        self.array = array
        super().__init__(f"lanes({array})")


@register_model(_View)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: _View) -> None:
        super().__init__(manager, kind, [("array", kind.array)])


@intrinsic
def lanes(_: Any, array: Any) -> Any:
    """View a contiguous float32 array (..., LANES) as vectors. Index the view by all its other axes."""

    def emit(context: Any, to: Any, _: Any, args: Any) -> Any:
        context.nrt.incref(to, array, args[0])
        return cgutils.pack_struct(to, args)

    return (_View(array)(array), emit) if array.dtype == types.float32 and array.layout == "C" else None


def _address(context: Any, to: Any, signature: Any, args: Any) -> Any:
    view, index = signature.args[:2]
    array = context.make_array(view.array)(context, to, to.extract_value(args[0], 0))
    steps = cgutils.unpack_tuple(to, args[1]) if isinstance(index, types.BaseTuple) else [args[1]]
    offset = steps[0]
    for axis, step in enumerate(steps[1:], 1):
        offset = to.add(to.mul(offset, to.extract_value(array.shape, axis)), step)
    return to.gep(to.bitcast(array.data, _IR.as_pointer()), [offset], source_etype=_IR)


@lower_builtin(operator.getitem, _View, types.Any)
def _get(context: Any, to: Any, signature: Any, args: Any) -> Any:
    return to.load(_address(context, to, signature, args), align=4)


@lower_builtin(operator.setitem, _View, types.Any, types.Any)
def _set(context: Any, to: Any, signature: Any, args: Any) -> Any:
    vector = widened(context, to, args[2], signature.args[2], LANES)
    to.store(vector, _address(context, to, signature, args), align=4)
    return context.get_dummy_value()


type_callable(operator.getitem)(lambda _: lambda a, i: Vector(LANES) if isinstance(a, _View) else None)
type_callable(operator.setitem)(lambda _: lambda a, i, v: types.void if isinstance(a, _View) else None)
