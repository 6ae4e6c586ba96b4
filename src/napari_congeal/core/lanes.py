"""Kernels that treat a run of pixels as one number, so that branches and short loops need not vectorise.

`lanes(array)` views a C-contiguous float32 array (..., LANES) as an array of `simd` vectors. They take
`+ - * /` and the functions below, with plain numbers as further arguments. Nothing checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from .simd import Vector

intrinsic: Any = extending.intrinsic  # its own annotation counts the typing context as an argument
LANES = 32
_KIND, _IR = Vector(LANES), ir.VectorType(ir.FloatType(), LANES)
_FAST = ["contract", "arcp"]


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
    """View an array's last axis as vectors. Index the view by all its other axes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        context.nrt.incref(builder, array, args[0])
        return cgutils.pack_struct(builder, args)

    return (_View(array)(array), emit) if array.dtype == types.float32 and array.layout == "C" else None


def _address(context: Any, builder: Any, view: _View, args: Any, index: Any) -> Any:
    array = context.make_array(view.array)(context, builder, builder.extract_value(args[0], 0))
    steps = cgutils.unpack_tuple(builder, args[1]) if isinstance(index, types.BaseTuple) else [args[1]]
    offset = steps[0]
    for axis, step in enumerate(steps[1:], 1):
        offset = builder.add(builder.mul(offset, builder.extract_value(array.shape, axis)), step)
    return builder.gep(builder.bitcast(array.data, _IR.as_pointer()), [offset], source_etype=_IR)


def _spread(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _KIND:
        return value
    number = context.cast(builder, value, kind, types.float32)
    vector = builder.insert_element(ir.Constant(_IR, None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


@intrinsic
def _get(_: Any, view: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, view, args, index), align=4)

    return _KIND(view, index), emit


@intrinsic
def _set(_: Any, view: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = _spread(context, builder, args[2], value)
        builder.store(vector, _address(context, builder, view, args, index), align=4)
        return context.get_dummy_value()

    return types.void(view, index, value), emit


def _lanewise(build: Callable[..., Any], *kinds: Any, returns: Any = _KIND) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return build(builder, *(_spread(context, builder, *pair) for pair in zip(args, kinds, strict=True)))

    return returns(*kinds), emit


def _call(builder: Any, name: str, vector: Any, returns: Any = _IR) -> Any:
    signature = ir.FunctionType(returns, [_IR])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, [vector])


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`np.where(a < b, then, otherwise)`."""
    return _lanewise(
        lambda to, a, b, c, d: to.select(to.fcmp_ordered("<", a, b), c, d), a, b, then, otherwise
    )


@intrinsic
def spread(_: Any, number: Any) -> Any:
    """The vector that holds one number throughout."""
    return _lanewise(lambda _, a: a, number)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    """`np.sqrt(a)`."""
    return _lanewise(lambda to, a: _call(to, "sqrt", a), a)


@intrinsic
def magnitude(_: Any, a: Any) -> Any:
    """`np.abs(a)`."""
    return _lanewise(lambda to, a: _call(to, "fabs", a), a)


@intrinsic
def largest(_: Any, a: Any) -> Any:
    """`np.max(a)`."""
    return _lanewise(
        lambda to, a: _call(to, "vector.reduce.fmax", a, ir.FloatType()), a, returns=types.float32
    )


def _define(instruction: str, *operations: Any) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise(lambda to, a, b: getattr(to, instruction)(a, b, flags=_FAST), a, b)

    for operation in operations:
        overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if _KIND in (a, b) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv)
overload(operator.getitem)(lambda a, i: (lambda a, i: _get(a, i)) if isinstance(a, _View) else None)
overload(operator.setitem)(lambda a, i, v: (lambda a, i, v: _set(a, i, v)) if isinstance(a, _View) else None)
