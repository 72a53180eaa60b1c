"""Vector and bit operations that Numba does not expose.

They are portable LLVM operations, which become AVX-512, AVX2 or NEON as the processor allows.
Indices count elements from an array's start, whatever its shape.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.extending import models, overload, register_model

LANE_COUNT = 8
WORD_COUNT = 4

# Their declared types describe Python calls, and not those made inside a kernel.
intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic
to_int64: Any = np.int64  # `int` would leave a narrow or unsigned integer as it is
to_index: Any = np.uint64  # Numba tests a signed index for being negative

_INT64 = ir.IntType(64)


class VectorType(types.Type):
    """Several scalars in registers."""

    def __init__(self, scalar: Any, llvm_type: Any) -> None:
        super().__init__(f"vector({llvm_type})")
        self.scalar, self.llvm_type = scalar, llvm_type


LANES = VectorType(types.float64, ir.VectorType(ir.DoubleType(), LANE_COUNT))  # with +, - and *
WORDS = VectorType(types.int64, ir.VectorType(_INT64, WORD_COUNT))  # with bitwise operators


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


def _emit_address(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, element_type: Any
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), element_type.as_pointer())


def _emit_broadcast(builder: Any, vector: Any, value: Any) -> Any:
    first = builder.insert_element(vector(ir.Undefined), value, _INT64(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.count)(None))


def _emit_bitmask(builder: Any, flags: Any) -> Any:
    bits = builder.bitcast(flags, ir.IntType(flags.type.count))
    return bits if bits.type == _INT64 else builder.zext(bits, _INT64)


def _make_vector_intrinsics(vector: VectorType) -> tuple[Any, Any, Any]:
    """Return `broadcast(value)`, `load(array, index)` and `store(array, index, vector)`."""

    @intrinsic
    def broadcast(_: Any, value: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _emit_broadcast(builder, vector.llvm_type, arguments[0])

        return vector(vector.scalar), emit_code

    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data, offset = arguments
            address = _emit_address(context, builder, array, data, offset, vector.llvm_type)
            return builder.load(address, align=8)

        return vector(array, types.int64), emit_code

    @intrinsic
    def store(_: Any, array: Any, index: Any, values: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data, offset, stored = arguments
            address = _emit_address(context, builder, array, data, offset, vector.llvm_type)
            builder.store(stored, address, align=8)

        return types.void(array, types.int64, vector), emit_code

    return broadcast, load, store


broadcast_lanes, load_lanes, store_lanes = _make_vector_intrinsics(LANES)
broadcast_words, load_words, store_words = _make_vector_intrinsics(WORDS)


def _make_binary_intrinsic(
    result: Any, operand: Any, operation: Callable[[Any, Any, Any], Any]
) -> Any:
    @intrinsic
    def apply_operation(_: Any, a: Any, b: Any) -> Any:
        return result(operand, operand), lambda c, builder, s, values: operation(builder, *values)

    return apply_operation


def _emit_minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


select_minimum = _make_binary_intrinsic(LANES, LANES, _emit_minimum)
# Unlike `min`, this needs no test for NaN.
select_smaller = _make_binary_intrinsic(types.float64, types.float64, _emit_minimum)
# A bit for each lane in which the first is greater than the second.
compare_greater = _make_binary_intrinsic(
    types.int64,
    LANES,
    lambda builder, a, b: _emit_bitmask(builder, builder.fcmp_ordered(">", a, b)),
)
# A bit for each word in which the two differ.
compare_unequal = _make_binary_intrinsic(
    types.int64,
    WORDS,
    lambda builder, a, b: _emit_bitmask(builder, builder.icmp_unsigned("!=", a, b)),
)
# Words are signed, since Numba turns mixed signs into floats; this shift brings in zeros.
shift_right_logical = _make_binary_intrinsic(types.int64, types.int64, ir.IRBuilder.lshr)


def _define_operator(vector: Any, symbol: Any, operation: Callable[[Any, Any, Any], Any]) -> None:
    apply_operation = _make_binary_intrinsic(vector, vector, operation)

    @overload(symbol, strict=False)
    def select_implementation(a: Any, b: Any) -> Any:
        return (lambda a, b: apply_operation(a, b)) if a == b == vector else None


_define_operator(LANES, operator.add, ir.IRBuilder.fadd)
_define_operator(LANES, operator.sub, ir.IRBuilder.fsub)
_define_operator(LANES, operator.mul, ir.IRBuilder.fmul)
_define_operator(WORDS, operator.and_, ir.IRBuilder.and_)
_define_operator(WORDS, operator.or_, ir.IRBuilder.or_)
_define_operator(WORDS, operator.xor, ir.IRBuilder.xor)
_define_operator(WORDS, operator.lshift, ir.IRBuilder.shl)
_define_operator(WORDS, operator.rshift, ir.IRBuilder.lshr)


def _make_unary_intrinsic(operation: Callable[[Any, Any], Any]) -> Any:
    @intrinsic
    def apply_operation(_: Any, word: Any) -> Any:
        return types.int64(types.int64), lambda c, builder, s, words: operation(builder, *words)

    return apply_operation


count_bits = _make_unary_intrinsic(ir.IRBuilder.ctpop)
find_lowest_bit = _make_unary_intrinsic(lambda builder, word: builder.cttz(word, ir.IntType(1)(0)))
count_leading_zeros = _make_unary_intrinsic(
    lambda builder, word: builder.ctlz(word, ir.IntType(1)(0))
)


@intrinsic
def find_differing_bytes(_: Any, data: Any, first: Any, second: Any) -> Any:
    """Return a bitmask of the differences between the 64 bytes at `first` and at `second`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = ir.VectorType(ir.IntType(8), 64)
        a, b = (
            builder.load(_emit_address(context, builder, data, arguments[0], index, block), align=1)
            for index in arguments[1:]
        )
        return _emit_bitmask(builder, builder.icmp_unsigned("!=", a, b))

    return types.int64(data, types.int64, types.int64), emit_code


@intrinsic
def is_repeated_word(_: Any, data: Any, first: Any, word: Any) -> Any:
    """Return whether the 256 bytes at `first` consist of repetitions of `word`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = ir.VectorType(_INT64, 8)
        start = _emit_address(context, builder, data, arguments[0], arguments[1], block)
        expected, differences = _emit_broadcast(builder, block, arguments[2]), block(None)
        for line in range(4):
            words = builder.load(builder.gep(start, [_INT64(line)]), align=1)
            differences = builder.or_(differences, builder.xor(words, expected))
        difference_mask = _emit_bitmask(
            builder, builder.icmp_unsigned("!=", differences, block(None))
        )
        return builder.icmp_unsigned("==", difference_mask, _INT64(0))

    return types.boolean(data, types.int64, types.int64), emit_code


@intrinsic
def match_eight_words(_: Any, words: Any, bit: Any) -> Any:
    """Return a bitmask of which of the eight `words` have `bit` set."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = ir.VectorType(_INT64, 8)
        vector = block(ir.Undefined)
        for index in range(8):
            word = builder.extract_value(arguments[0], index)
            vector = builder.insert_element(vector, word, _INT64(index))
        bits = _emit_broadcast(builder, block, arguments[1])
        masked = builder.and_(vector, bits)
        return _emit_bitmask(builder, builder.icmp_unsigned("==", masked, bits))

    return types.int64(types.UniTuple(types.int64, 8), types.int64), emit_code


@intrinsic
def load_word(_: Any, array: Any, index: Any, byte_offset: Any) -> Any:
    """Return the eight bytes that start `byte_offset` bytes after the element at `index`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = _emit_address(context, builder, array, arguments[0], arguments[1], ir.IntType(8))
        address = builder.bitcast(builder.gep(start, [arguments[2]]), _INT64.as_pointer())
        return builder.load(address, align=1)

    return types.int64(array, types.int64, types.int64), emit_code


@intrinsic
def claim_index(_: Any, counter: Any) -> Any:
    """Atomically increment `counter`, and return its previous value."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, counter, arguments[0], _INT64(0), _INT64)
        return builder.atomic_rmw("add", address, _INT64(1), "monotonic")

    return types.int64(counter), emit_code


@intrinsic
def borrow_arrays(_: Any, value: Any) -> Any:
    """Return an array, or nested tuples of arrays, as views without reference counts.

    Passing such views to helpers costs no atomic operation. They do not keep their memory alive,
    so use this only on a function's arguments, and never return the views.
    """

    def emit_view(context: Any, builder: Any, value_type: Any, struct: Any) -> Any:
        if isinstance(value_type, types.Array):
            model = context.data_model_manager[value_type]
            null = model.get(builder, struct, "meminfo").type(None)
            return model.set(builder, struct, null, "meminfo")
        for index, item_type in enumerate(getattr(value_type, "types", ())):
            item = emit_view(context, builder, item_type, builder.extract_value(struct, index))
            struct = builder.insert_value(struct, item, index)
        return struct

    return value(value), lambda c, builder, s, values: emit_view(c, builder, value, values[0])
