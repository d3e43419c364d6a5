"""Numba intrinsics for SIMD operations that LLVM does not generate by itself, on its portable vector types.

A vector of 16 lanes occupies one, two or four registers, depending on the CPU. Indices count the elements of
a contiguous array and are not bounds-checked. Each intrinsic returns its signature and a function that emits
its LLVM IR. The public aliases at the end of the module list the signatures.
"""

import math
import operator
import os
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
# Without AVX-512 VBMI2, `expand_bytes` is correct but slow.
HAS_FAST_BYTE_EXPAND = "NUMBA_CPU_NAME" not in os.environ and bool(
    binding.get_host_cpu_features().get("avx512vbmi2")
)
_WORD_IR_TYPE = ir.IntType(64)
_FMA_FLAGS = ("contract",)
_MIN_EXPONENT = -40.0  # keeps products of the result clear of denormals, which are slow


class _FloatVectorType(types.Type):
    """The numba type of a vector of 16 floats."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(name=f"{dtype}x{LANES}")


def _get_vector_ir_type(dtype: types.Float) -> ir.VectorType:
    return ir.VectorType(ir.FloatType() if dtype == types.float32 else ir.DoubleType(), LANES)


@register_model(_FloatVectorType)
class _FloatVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, _get_vector_ir_type(vector_type.dtype))


def _emit_address(context: Any, builder: Any, signature: Any, args: Any, ir_type: Any) -> Any:
    """Emit a pointer of `ir_type` to the element `args[1]` of the array `args[0]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), ir_type.as_pointer())


def _make_load_emitter(ir_type: Any) -> Any:
    """Return a code generator that loads an unaligned value of `ir_type` from (array, index) arguments."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, args, ir_type), align=1, typ=ir_type)

    return emit


def _emit_store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Emit an unaligned store of `args[2]` at the element `args[1]` of the array `args[0]`."""
    builder.store(args[2], _emit_address(context, builder, signature, args, args[2].type), align=1)


@intrinsic
def _load(_: Any, array: Any, index: Any) -> Any:
    return _FloatVectorType(array.dtype)(array, types.intp), _make_load_emitter(
        _get_vector_ir_type(array.dtype)
    )


@intrinsic
def _load_word(_: Any, array: Any, index: Any) -> Any:
    return types.uint64(array, types.intp), _make_load_emitter(_WORD_IR_TYPE)


@intrinsic
def _store(_: Any, array: Any, index: Any, value: Any) -> Any:
    return types.void(array, types.intp, value), _emit_store


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    """Emit a vector that has `scalar` in every lane."""
    first_lane = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _WORD_IR_TYPE(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(ir.IntType(32), LANES)(None))


@intrinsic
def _add(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: builder.fadd(*args, flags=_FMA_FLAGS)


@intrinsic
def _subtract(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: builder.fsub(*args)


@intrinsic
def _multiply(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: builder.fmul(*args, flags=_FMA_FLAGS)


@intrinsic
def _divide(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: builder.fdiv(*args)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@intrinsic
def _maximum(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: _emit_maximum(builder, *args)


@intrinsic
def _multiply_scalar(_: Any, lanes: Any, factor: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fmul(args[0], _emit_broadcast(builder, args[1]), flags=_FMA_FLAGS)

    return lanes(lanes, lanes.dtype), emit


@intrinsic
def _broadcast(_: Any, scalar: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_broadcast(builder, args[0])

    return _FloatVectorType(types.float32)(types.float32), emit


@intrinsic
def _compare_less(_: Any, left: Any, right: Any) -> Any:
    """Return an integer mask whose bit i is set if `left` is less than `right` in lane i."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(
            builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(LANES)), _WORD_IR_TYPE
        )

    return types.int64(left, left), emit


@intrinsic
def _where(_: Any, mask: Any, if_set: Any, if_clear: Any) -> Any:
    """Select lane i from `if_set` if bit i of `mask` is set, and otherwise from `if_clear`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lane_bits = builder.trunc(args[0], ir.IntType(LANES))
        return builder.select(builder.bitcast(lane_bits, ir.VectorType(ir.IntType(1), LANES)), *args[1:])

    return if_set(types.int64, if_set, if_set), emit


@intrinsic
def _exp_nonpositive(_: Any, lanes: Any) -> Any:
    """Compute exp(x) for float32 lanes x <= 0, as 2^k times a degree-5 Taylor series of 2^f.

    k and f are the integer and fractional parts of x log2(e). x is clamped at `_MIN_EXPONENT`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        float_vector = args[0].type
        int_vector = ir.VectorType(ir.IntType(32), LANES)
        exponent = builder.fmul(
            _emit_maximum(builder, args[0], float_vector(_MIN_EXPONENT)), float_vector(math.log2(math.e))
        )
        integer_part = builder.fptosi(builder.fsub(exponent, float_vector(0.5)), int_vector)
        fractional_part = builder.fsub(exponent, builder.sitofp(integer_part, float_vector))
        series = float_vector(0.0)
        for degree in range(5, -1, -1):
            term = float_vector(math.log(2) ** degree / math.factorial(degree))
            series = builder.fadd(
                builder.fmul(series, fractional_part, flags=_FMA_FLAGS), term, flags=_FMA_FLAGS
            )
        result_bits = builder.add(
            builder.bitcast(series, int_vector), builder.shl(integer_part, int_vector(23))
        )
        return builder.bitcast(result_bits, float_vector)

    return lanes(lanes), emit


@intrinsic
def _mirror_tile(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Transpose the 16 x 16 tile at (`row`, `column`) of float32 `matrix` into (`column`, `row`)."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        ir_type = _get_vector_ir_type(types.float32)
        width = builder.extract_value(context.make_array(matrix)(context, builder, args[0]).shape, 1)

        def emit_row_address(row: Any, row_offset: int, column: Any) -> Any:
            index = builder.add(builder.mul(builder.add(row, _WORD_IR_TYPE(row_offset)), width), column)
            return _emit_address(context, builder, signature, [args[0], index], ir_type)

        rows = [
            builder.load(emit_row_address(args[1], row_offset, args[2]), align=1, typ=ir_type)
            for row_offset in range(LANES)
        ]
        half = LANES // 2
        orders = [
            [start_lane + lane // 2 + LANES * (lane % 2) for lane in range(LANES)] for start_lane in (0, half)
        ]
        masks = [ir.VectorType(ir.IntType(32), LANES)(order) for order in orders]
        for _ in range(4):  # each interleaving rotates an element's 8-bit index by one bit
            rows = [
                builder.shuffle_vector(rows[k], rows[k + half], mask) for k in range(half) for mask in masks
            ]
        for row_offset, lanes in enumerate(rows):
            builder.store(lanes, emit_row_address(args[2], row_offset, args[1]), align=1)

    return types.void(matrix, types.intp, types.intp), emit


@intrinsic
def _to_float64(_: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(args[0], _get_vector_ir_type(types.float64))

    return _FloatVectorType(types.float64)(lanes), emit


@intrinsic
def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of `array[index]` for reading."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, signature, args, ir.IntType(8))
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, int32(0), int32(3), int32(1)])

    return types.void(array, types.intp), emit


@intrinsic
def _load_scalar(_: Any, table: Any, index: Any) -> Any:
    """Load `table[index]` as a one-lane vector, which LLVM does not merge into a slow vector gather."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        single_lane_type = ir.VectorType(ir.DoubleType(), 1)
        return builder.extract_element(
            _make_load_emitter(single_lane_type)(context, builder, signature, args), _WORD_IR_TYPE(0)
        )

    return types.float64(table, types.intp), emit


@intrinsic
def _count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def _shuffle_bytes(_: Any, word: Any, order: Any) -> Any:
    """Return the word whose byte i is byte `order[i]` of `word`, or 0 where `order[i]` is 8."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte_vector = ir.VectorType(ir.IntType(8), 16)
        word_vector = ir.VectorType(_WORD_IR_TYPE, 2)
        source, byte_indices = (
            builder.bitcast(builder.insert_element(word_vector([0, 0]), arg, _WORD_IR_TYPE(0)), byte_vector)
            for arg in args
        )
        out = byte_vector(None)
        for lane in range(16):
            byte = builder.extract_element(source, builder.extract_element(byte_indices, _WORD_IR_TYPE(lane)))
            out = builder.insert_element(out, byte, _WORD_IR_TYPE(lane))
        return builder.extract_element(builder.bitcast(out, word_vector), _WORD_IR_TYPE(0))

    return types.uint64(types.uint64, types.uint64), emit


@intrinsic
def _expand_bytes(
    _: Any, source: Any, start: Any, mask: Any, fill_byte: Any, out: Any, out_offset: Any
) -> Any:
    """Write 64 bytes to `out` at `out_offset`, expanding the bytes of `source` from `start` on.

    Byte i is `fill_byte`, XOR the next byte of `source` if bit i of `mask` is set.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        ir_type = ir.VectorType(ir.IntType(8), 64)
        mask_type = ir.VectorType(ir.IntType(1), 64)
        data = builder.gep(context.make_array(source)(context, builder, args[0]).data, [args[1]])
        function_type = ir.FunctionType(ir_type, [data.type, mask_type, ir_type])
        function = cgutils.get_or_insert_function(
            builder.module, function_type, "llvm.masked.expandload.v64i8"
        )
        expanded = builder.call(function, [data, builder.bitcast(args[2], mask_type), ir_type(None)])
        first_lane = builder.insert_element(ir_type(None), args[3], _WORD_IR_TYPE(0))
        filled = builder.xor(
            expanded, builder.shuffle_vector(first_lane, first_lane, ir.VectorType(ir.IntType(32), 64)(None))
        )
        target = builder.gep(context.make_array(out)(context, builder, args[4]).data, [args[5]])
        builder.store(filled, builder.bitcast(target, ir_type.as_pointer()), align=1)

    return types.void(source, types.intp, types.uint64, types.uint8, out, types.intp), emit


class _WordVectorType(types.Type):
    """The numba type of a vector of 32 uint64 words, which supports the operators &, |, ^ and ~."""

    def __init__(self) -> None:
        super().__init__(name="uint64x32")


_WORD_VECTOR_IR_TYPE = ir.VectorType(_WORD_IR_TYPE, 32)


@register_model(_WordVectorType)
class _WordVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, _WORD_VECTOR_IR_TYPE)


@intrinsic
def _load_words(_: Any, array: Any, index: Any) -> Any:
    return _WordVectorType()(array, types.intp), _make_load_emitter(_WORD_VECTOR_IR_TYPE)


@intrinsic
def _count_vector_bits(_: Any, words: Any) -> Any:
    """Return the total number of set bits in a vector of 32 `words`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        popcount = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_WORD_VECTOR_IR_TYPE, [_WORD_VECTOR_IR_TYPE]), "llvm.ctpop.v32i64"
        )
        function_type = ir.FunctionType(_WORD_IR_TYPE, [_WORD_VECTOR_IR_TYPE])
        reduce_add = cgutils.get_or_insert_function(
            builder.module, function_type, "llvm.vector.reduce.add.v32i64"
        )
        return builder.call(reduce_add, [builder.call(popcount, args)])

    return types.int64(words), emit


def _overload_bitwise_operator(operation: Any, instruction: str) -> None:
    """Implement the binary operator `operation` for word vectors by the LLVM `instruction`."""

    @intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args)

        return left(left, left), emit

    # numba requires this signature to equal that of the returned lambda, so it has no annotations.
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        if not isinstance(left, _WordVectorType):
            return None
        return lambda left, right: apply_instruction(left, right)

    overload(operation)(select_implementation)


@intrinsic
def _invert_words(_: Any, words: Any) -> Any:
    return words(words), lambda context, builder, signature, args: builder.xor(
        args[0], _WORD_VECTOR_IR_TYPE([-1] * 32)
    )


_overload_bitwise_operator(operator.and_, "and_")
_overload_bitwise_operator(operator.or_, "or_")
_overload_bitwise_operator(operator.xor, "xor")
overload(operator.invert)(lambda a: (lambda a: _invert_words(a)) if isinstance(a, _WordVectorType) else None)  # type: ignore[call-arg]

# numba supplies each first parameter itself, which a type checker cannot know.
load: Any = _load  # (float array, index) -> 16 lanes
load_word: Any = _load_word  # (byte array, index) -> the 8 bytes there as uint64
store: Any = _store  # (array, index, lanes or word)
add: Any = _add  # (lanes, lanes) -> lanes
subtract: Any = _subtract
multiply: Any = _multiply
divide: Any = _divide
maximum: Any = _maximum
broadcast: Any = _broadcast  # (number) -> float32 lanes
# (lanes, lanes) -> a mask whose bit i is set if left < right in lane i.
compare_less: Any = _compare_less
where: Any = _where  # (mask, lanes, lanes) -> the first lanes where the bit is set, else the second
exp_nonpositive: Any = _exp_nonpositive  # exp of float32 lanes <= 0, with a relative error of 4e-6
multiply_scalar: Any = _multiply_scalar  # (lanes, number) -> lanes
# (float32 matrix, row, column): copy the transpose of that 16 x 16 tile to (column, row).
mirror_tile: Any = _mirror_tile
to_float64: Any = _to_float64  # float32 lanes -> float64 lanes
prefetch: Any = _prefetch  # (array, index): start loading that cache line
# (float64 array, index) -> the element, by a scalar load that LLVM never turns into a slow vector gather.
load_scalar: Any = _load_scalar
count_trailing_zeros: Any = trailing_zeros  # (mask) -> the index of the lowest set bit
count_bits: Any = _count_bits  # (uint64) -> the number of set bits
load_words: Any = _load_words  # (uint64 array, index) -> 32 words
count_vector_bits: Any = _count_vector_bits  # (32 words) -> the number of set bits
shuffle_bytes: Any = _shuffle_bytes  # (word, order): byte i is byte order[i] of word, or 0 for 8
# (source, start, mask, fill_byte, out, out_offset): write 64 bytes. Byte i is `fill_byte`, XOR the next byte
# of `source` if bit i of `mask` is set.
expand_bytes: Any = _expand_bytes


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Return an array of zeros that is aligned to a 64-byte cache line, so that no vector spans two lines."""
    size = math.prod(shape)
    buffer: np.ndarray = np.zeros(size + LANES, dtype)
    start = -buffer.ctypes.data % 64 // buffer.itemsize
    return buffer[start : start + size].reshape(shape)
