"""Short float32 vectors for kernels, where numba's loop vectoriser cannot find them.

A vector supports `a + b` and `a * b`, with a number or a vector on the right. LLVM maps it to whatever
registers the processor has. Nothing checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # its own annotation counts the typing context as an argument
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.lanes))


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any, lanes: int) -> Any:
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(first, ir.VectorType(_FLOAT, lanes).as_pointer())


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _pack(context: Any, builder: Any, values: Any, kinds: Any) -> Any:
    vector = ir.Constant(ir.VectorType(_FLOAT, len(values)), None)
    for lane, (value, kind) in enumerate(zip(values, kinds, strict=True)):
        vector = builder.insert_element(vector, context.cast(builder, value, kind, types.float32), _INT(lane))
    return vector


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> Any:
    """A vector of zeros."""
    return Vector(lanes.literal_value)(lanes), lambda context, _, signature, __: context.get_constant_null(
        signature.return_type
    )


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`array.flat[index : index + lanes]` of a contiguous float32 array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args[0], args[1], lanes.literal_value), align=4)

    return (
        (Vector(lanes.literal_value)(array, types.intp, lanes), emit)
        if array.dtype == types.float32
        else None
    )


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """`array.flat[index : index + lanes] = vector`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, args[0], args[1], vector.lanes), align=4)

    return (types.void(array, types.intp, vector), emit) if array.dtype == types.float32 else None


@intrinsic
def quad(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """A vector of four numbers."""
    return Vector(4)(a, b, c, d), lambda context, builder, _, args: _pack(
        context, builder, args, (a, b, c, d)
    )


@intrinsic
def outer(_: Any, a: Any, b: Any) -> Any:
    """`np.outer(a, b).ravel()`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        rows, columns = zip(*(divmod(k, b.lanes) for k in range(a.lanes * b.lanes)), strict=True)
        left, right = _shuffle(builder, args[0], list(rows)), _shuffle(builder, args[1], list(columns))
        return builder.fmul(left, right, flags=["contract"])

    return Vector(a.lanes * b.lanes)(a, b), emit


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            right = args[1]
            if b != a:
                right = _shuffle(builder, _pack(context, builder, [right], [b]), [0] * a.lanes)
            return getattr(builder, instruction)(args[0], right, flags=["contract"])

        return a(a, b), emit

    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None)


_define(operator.add, "fadd")
_define(operator.mul, "fmul")
