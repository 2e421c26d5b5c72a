"""Define float32 vectors for Numba, which LLVM maps to the CPU's SIMD registers.

Numba does not keep a matrix product's accumulators in registers by itself, and BLAS calls cost
more than these small products do. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
# A tile of vectors twice as wide needs fewer loads, but only AVX-512 has the registers for it.
MAX_LANES = 2 * LANES if "+avx512f" in codegen.get_host_cpu_features() else LANES
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT_VECTOR = ir.VectorType(ir.IntType(32), LANES)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"Vector{lanes}")
        self.lanes = lanes


def _get_llvm_type(vector_type: Vector) -> Any:
    return ir.VectorType(ir.FloatType(), vector_type.lanes)


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        super().__init__(manager, vector_type, _get_llvm_type(vector_type))


def _broadcast(context: Any, builder: Any, value_type: Any, value: Any, vector_type: Vector) -> Any:
    if value_type == vector_type:
        return value
    first = builder.insert_element(
        _get_llvm_type(vector_type)(None),
        context.cast(builder, value, value_type, types.float32),
        ir.IntType(32)(0),
    )
    return builder.shuffle_vector(
        first, first, ir.VectorType(ir.IntType(32), vector_type.lanes)(None)
    )


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the address of `matrix[row, column]`, which are the first three `arguments`."""
    matrix_type = signature.args[0]
    matrix = context.make_array(matrix_type)(context, builder, arguments[0])
    index = [context.cast(builder, arguments[i], signature.args[i], types.intp) for i in (1, 2)]
    return cgutils.get_item_pointer(context, builder, matrix_type, matrix, index)


def _call_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v16f32")
    return builder.call(function, arguments, fastmath=("reassoc", "nsz"))


def make_load(lanes: int) -> Any:
    vector_type = Vector(lanes)

    @intrinsic
    def load(typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
        """Load `matrix[row, column : column + lanes]`, which must be contiguous."""

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = _get_pointer(context, builder, signature, arguments)
            return builder.load(
                builder.bitcast(address, _get_llvm_type(vector_type).as_pointer()), align=4
            )

        return vector_type(matrix, row, column), emit

    return load


load = make_load(LANES)


@intrinsic
def store(typing_context: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _get_pointer(context, builder, signature, arguments)
        builder.store(
            arguments[3], builder.bitcast(address, _get_llvm_type(value).as_pointer()), align=4
        )

    return types.void(matrix, row, column, value), emit


@intrinsic
def load_scalar(typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Load `matrix[row, column]` without checking for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature, arguments))

    return types.float32(matrix, row, column), emit


@intrinsic
def sum_lanes(typing_context: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call_intrinsic(
            builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(0), *arguments
        )

    return types.float32(value), emit


@intrinsic
def split_exponent(typing_context: Any, value: Any) -> Any:
    """Return `2**n` and `value - n` for n = round(value). Clip `value` to ±60, and keep NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        clipped = arguments[0]
        for comparison, bound in ((">", FLOAT_VECTOR(60.0)), ("<", FLOAT_VECTOR(-60.0))):
            clipped = builder.select(
                builder.fcmp_ordered(comparison, clipped, bound), bound, clipped
            )
        rounded = _call_intrinsic(builder, "rint", FLOAT_VECTOR, clipped)
        exponent = builder.add(builder.fptosi(rounded, INT_VECTOR), INT_VECTOR(127))
        power = builder.bitcast(builder.shl(exponent, INT_VECTOR(23)), FLOAT_VECTOR)
        parts = [power, builder.fsub(clipped, rounded)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(Vector(LANES), 2)(value), emit


def _overload_operator(operation: Callable[..., Any], instruction: str) -> None:
    """Overload `operation` for two vectors, or for a vector and a scalar."""

    @intrinsic
    def apply(typing_context: Any, left: Any, right: Any) -> Any:
        result_type = left if isinstance(left, Vector) else right

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            typed_arguments = zip(signature.args, arguments, strict=True)
            operands = [
                _broadcast(context, builder, operand_type, value, result_type)
                for operand_type, value in typed_arguments
            ]
            return getattr(builder, instruction)(*operands, flags=("contract",))

        return result_type(left, right), emit

    @overload(operation)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        # Numba requires this signature to equal the lambda's, annotations included.
        has_vector = isinstance(left, Vector) or isinstance(right, Vector)
        return (lambda left, right: apply(left, right)) if has_vector else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.iadd, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")
