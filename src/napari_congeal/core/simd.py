"""Short float32 vectors for kernels, where numba's loop vectoriser cannot find them.

A vector takes `+ - * /`, `abs`, `min` and `max`, with a number or a vector on either side. Where either is
NaN, `min` and `max` give their second argument. LLVM maps vectors to whatever registers the processor has.
Arrays must be contiguous, indices are flat, and nothing checks bounds.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # its own annotation counts the typing context as an argument
literal = intrinsic(prefer_literal=True)
WIDTH = 16  # of one AVX-512 register
_FLOAT, _INT, _BIT = ir.FloatType(), ir.IntType(32), ir.IntType(1)
_FAST = ["contract", "arcp"]


def aligned(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Zeros of four bytes each that start on a cache line, so that no vector straddles two."""
    spare: np.ndarray = np.zeros(math.prod(shape) + WIDTH, dtype)
    first = -spare.__array_interface__["data"][0] // 4 % WIDTH
    return spare[first : first - WIDTH].reshape(shape)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.lanes))


def _constant(values: Iterable[Any], kind: Any = _INT) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(kind, len(values)), values)


def _splat(to: Any, value: Any, lanes: int) -> Any:
    vector = to.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, _INT(0))
    return to.shuffle_vector(vector, vector, _constant([0] * lanes))


def _joined(to: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [to.shuffle_vector(a, b, _constant(range(2 * a.type.count))) for a, b in pairs]
    return parts[0]


def _call(to: Any, name: str, returns: Any, *args: Any) -> Any:
    signature = ir.FunctionType(returns, [each.type for each in args])
    return to.call(cgutils.get_or_insert_function(to.module, signature, f"llvm.{name}"), args)


def widened(context: Any, to: Any, value: Any, kind: Any, lanes: int) -> Any:
    """The code for a vector, from that for a number or a vector."""
    if isinstance(kind, Vector):
        return value
    return _splat(to, context.cast(to, value, kind, types.float32), lanes)


def _address(context: Any, to: Any, kind: Any, args: Any, lanes: int) -> Any:
    if kind.layout != "C" or kind.dtype.bitwidth != 32:
        raise TypeError(f"Vectors cannot lie in an {kind}.")
    first = to.gep(context.make_array(kind)(context, to, args[0]).data, [args[1]])
    return to.bitcast(first, ir.VectorType(context.get_data_type(kind.dtype), lanes).as_pointer())


def _first(to: Any, count: Any, lanes: int) -> Any:
    return to.icmp_signed("<", _constant(range(lanes)), _splat(to, to.trunc(count, _INT), lanes))


@literal
def spread(_: Any, number: Any, lanes: Any) -> Any:
    """`np.full(lanes, number)`."""
    if not (count := getattr(lanes, "literal_value", 0)):
        return None
    return Vector(count)(types.float32, lanes), lambda _, to, __, args: _splat(to, args[0], count)


@intrinsic
def ramp(_: Any) -> Any:
    """`np.arange(WIDTH)`."""
    return Vector(WIDTH)(), lambda *_: _constant(map(float, range(WIDTH)), _FLOAT)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """`array.flat[index : index + WIDTH]`, of float32 or int32."""

    def emit(context: Any, to: Any, _: Any, args: Any) -> Any:
        values = to.load(_address(context, to, array, args, WIDTH), align=4)
        return to.sitofp(values, ir.VectorType(_FLOAT, WIDTH)) if array.dtype == types.int32 else values

    return Vector(WIDTH)(array, types.intp), emit


@intrinsic
def load_some(_: Any, array: Any, index: Any, count: Any, fill: Any) -> Any:
    """As `load`, but of `count` float32 at most, and `fill` after them."""

    def emit(context: Any, to: Any, _: Any, args: Any) -> Any:
        address, rest = _address(context, to, array, args, WIDTH), _splat(to, args[3], WIDTH)
        out = cgutils.alloca_once(to, rest.type)
        # Some processors have no masks, and then take the lanes one by one.
        with to.if_else(to.icmp_signed(">=", args[2], args[2].type(WIDTH)), likely=True) as (whole, part):
            with whole:
                to.store(to.load(address, align=4), out)
            with part:
                masked = address, _INT(4), _first(to, args[2], WIDTH), rest
                to.store(_call(to, f"masked.load.v{WIDTH}f32.p0", rest.type, *masked), out)
        return to.load(out)

    return Vector(WIDTH)(array, types.intp, types.intp, types.float32), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """`array.flat[index : index + len(vector)] = vector`, of float32."""

    def emit(context: Any, to: Any, _: Any, args: Any) -> None:
        to.store(args[2], _address(context, to, array, args, vector.lanes), align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def store_some(_: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """As `store`, but of `count` lanes at most."""

    def emit(context: Any, to: Any, _: Any, args: Any) -> None:
        lanes, values = vector.lanes, args[2]
        address = _address(context, to, array, args, lanes)
        with to.if_else(to.icmp_signed(">=", args[3], args[3].type(lanes)), likely=True) as (whole, part):
            with whole:
                to.store(values, address, align=4)
            with part:
                mask = _first(to, args[3], lanes)
                _call(to, f"masked.store.v{lanes}f32.p0", ir.VoidType(), values, address, _INT(4), mask)

    return types.void(array, types.intp, vector, types.intp), emit


@intrinsic
def add_rounded(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """`array.flat[index : index + len(vector)] += np.rint(vector)`, of int32."""

    def emit(context: Any, to: Any, _: Any, args: Any) -> None:
        address = _address(context, to, array, args, vector.lanes)
        before, whole = to.load(address, align=4), _unary("rint")(to, args[2])
        to.store(to.add(before, to.fptosi(whole, before.type)), address, align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def gather(_: Any, array: Any, index: Any, rows: Any, width: Any, columns: Any) -> Any:
    """For each lane in turn, the four float32 from `index + rows * width + columns`."""

    def emit(context: Any, to: Any, _: Any, args: Any) -> Any:
        down, across = (to.fptosi(args[n], ir.VectorType(_INT, rows.lanes)) for n in (2, 4))
        offsets = to.add(to.mul(down, _splat(to, args[3], rows.lanes)), across)
        first, fours = to.bitcast(_address(context, to, array, args, 1), _FLOAT.as_pointer()), []
        for lane in range(rows.lanes):
            address = to.gep(first, [to.extract_element(offsets, _INT(lane))])
            fours.append(to.load(to.bitcast(address, ir.VectorType(_FLOAT, 4).as_pointer()), align=4))
        return _joined(to, fours)

    return Vector(4 * rows.lanes)(array, types.intp, rows, types.int32, columns), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring `array.flat[index]` into the cache. It may lie outside the array."""

    def emit(context: Any, to: Any, _: Any, args: Any) -> None:
        address = to.bitcast(_address(context, to, array, args, 1), cgutils.voidptr_t)
        _call(to, "prefetch.p0", ir.VoidType(), address, _INT(0), _INT(3), _INT(1))

    return types.void(array, types.intp), emit


@intrinsic
def joined(_: Any, vectors: Any) -> Any:
    """`np.concatenate(vectors)`, for a tuple of 2, 4, 8 or 16."""
    kind = Vector(vectors.count * vectors.dtype.lanes)
    return kind(vectors), lambda _, to, __, args: _joined(to, cgutils.unpack_tuple(to, args[0]))


def _shuffled(order: Callable[..., Iterable[int]], *kinds: Any) -> Any:
    if not all(isinstance(kind, types.Literal) for kind in kinds[1:]):
        return None
    mask = _constant(order(kinds[0].lanes, *(kind.literal_value for kind in kinds[1:])))
    return Vector(mask.type.count)(*kinds), lambda _, to, __, args: to.shuffle_vector(args[0], args[0], mask)


@literal
def every(_: Any, vector: Any, start: Any, step: Any) -> Any:
    """`vector[start::step]`."""
    return _shuffled(lambda lanes, start, step: range(start, lanes, step), vector, start, step)


@intrinsic
def delayed(_: Any, vector: Any) -> Any:
    """`vector[[0, 0, 1, 2, ...]]`."""
    return _shuffled(lambda lanes: [0, *range(lanes - 1)], vector)


@literal
def repeat(_: Any, vector: Any, times: Any) -> Any:
    """`np.repeat(vector, times)`."""
    return _shuffled(lambda lanes, times: sorted([*range(lanes)] * times), vector, times)


def _lanewise(build: Callable[..., Any], *kinds: Any, returns: Any = None) -> Any:
    """The signature and the code of a function whose arguments are all made vectors."""
    vector = next(kind for kind in kinds if isinstance(kind, Vector))

    def emit(context: Any, to: Any, _: Any, args: Any) -> Any:
        return build(
            to, *(widened(context, to, *pair, vector.lanes) for pair in zip(args, kinds, strict=True))
        )

    return (returns or vector)(*kinds), emit


def _unary(name: str, returns: Any = None) -> Callable[[Any, Any], Any]:
    return lambda to, a: _call(to, f"{name}.v{a.type.count}f32", returns or a.type, a)


def _choose(to: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return to.select(to.fcmp_ordered("<", a, b), then, otherwise)


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`np.where(a < b, then, otherwise)`."""
    return _lanewise(_choose, a, b, then, otherwise)


@intrinsic
def any_less(_: Any, a: Any, b: Any) -> Any:
    """`np.any(a < b)`."""

    def build(to: Any, a: Any, b: Any) -> Any:
        return _call(to, f"vector.reduce.or.v{a.type.count}i1", _BIT, to.fcmp_ordered("<", a, b))

    return _lanewise(build, a, b, returns=types.boolean)


@intrinsic
def floor(_: Any, a: Any) -> Any:
    """`np.floor(a)`."""
    return _lanewise(_unary("floor"), a)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    """`np.sqrt(a)`."""
    return _lanewise(_unary("sqrt"), a)


@intrinsic
def log(_: Any, a: Any) -> Any:
    """`np.log(a)`, for positive a."""

    def build(to: Any, a: Any) -> Any:
        def number(value: Any, kind: Any = _FLOAT) -> Any:
            return _constant([value] * a.type.count, kind)

        # a = 2ⁿ m, with m from √½ to √2, and log m = 2 atanh s, whose series is short.
        bits, shift = to.bitcast(a, number(0, _INT).type), number(23, _INT)
        n = to.ashr(to.sub(bits, number(0x3F3504F3, _INT)), shift)
        m = to.bitcast(to.sub(bits, to.shl(n, shift)), a.type)
        s = to.fdiv(to.fsub(m, number(1.0)), to.fadd(m, number(1.0)))
        series = number(2 / 7)
        for term in (2 / 5, 2 / 3, 2.0):
            series = to.fadd(to.fmul(series, to.fmul(s, s), flags=_FAST), number(term), flags=_FAST)
        return to.fadd(to.fmul(to.sitofp(n, a.type), number(0.6931471805599453)), to.fmul(s, series))

    return _lanewise(build, a)


@intrinsic
def head(_: Any, a: Any) -> Any:
    """`a[0]`."""
    return _lanewise(lambda to, a: to.extract_element(a, _INT(0)), a, returns=types.float32)


@intrinsic
def largest(_: Any, a: Any) -> Any:
    """`np.nanmax(a)`."""
    return _lanewise(_unary("vector.reduce.fmax", _FLOAT), a, returns=types.float32)


@intrinsic
def total(_: Any, a: Any) -> Any:
    """`np.sum(a)`."""

    def build(to: Any, a: Any) -> Any:
        while (half := a.type.count // 2) > 0:
            a = to.fadd(*(to.shuffle_vector(a, a, _constant(range(n, n + half))) for n in (0, half)))
        return to.fpext(to.extract_element(a, _INT(0)), ir.DoubleType())

    return _lanewise(build, a, returns=types.float64)


def _define(build: Callable[..., Any], *functions: Any) -> None:
    """Teach numba a function of two arguments. An `overload` is compiled anew for each pair of types."""
    for function in functions:
        type_callable(function)(
            lambda _: lambda a, b: next((k for k in (a, b) if isinstance(k, Vector)), None)
        )
        for kinds in ((Vector, Vector), (Vector, types.Any), (types.Any, Vector)):
            lower_builtin(function, *kinds)(lambda *args: _lanewise(build, *args[2].args)[1](*args))


_define(lambda to, a, b: to.fadd(a, b, flags=_FAST), operator.add, operator.iadd)
_define(lambda to, a, b: to.fsub(a, b, flags=_FAST), operator.sub, operator.isub)
_define(lambda to, a, b: to.fmul(a, b, flags=_FAST), operator.mul, operator.imul)
_define(lambda to, a, b: to.fdiv(a, b, flags=_FAST), operator.truediv)
_define(lambda to, a, b: _choose(to, a, b, a, b), min)
_define(lambda to, a, b: _choose(to, b, a, a, b), max)
type_callable(abs)(lambda _: lambda a: a if isinstance(a, Vector) else None)
lower_builtin(abs, Vector)(lambda _, to, __, args: _unary("fabs")(to, args[0]))
