"""SIMD vectors of four or eight float32, for compiled loops. numba vectorizes long loops itself, but not short ones.

A `count` must be a compile-time constant, and a matrix must be contiguous. No bounds are checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8
"""How many float32 fit an AVX register."""


class _SimdType(types.Type):
    """The numba type of a vector of `count` float32."""

    def __init__(self, count: int) -> None:
        super().__init__(f"simd{count}")
        self.count = count

    @property
    def llvm_type(self) -> Any:
        return ir.VectorType(ir.FloatType(), self.count)


register_model(_SimdType)(lambda manager, simd: models.PrimitiveModel(manager, simd, simd.llvm_type))


def _address(context: Any, builder: Any, matrix: Any, arguments: Any, simd: _SimdType) -> Any:
    """Returns a vector pointer to `matrix[row, column]`. `arguments` begin with the matrix, the row and the column."""
    array = context.make_array(matrix)(context, builder, arguments[0])
    item = cgutils.get_item_pointer(context, builder, matrix, array, arguments[1:3])
    return builder.bitcast(item, simd.llvm_type.as_pointer())


@intrinsic(prefer_literal=True)
def load(_: Any, matrix: Any, row: Any, column: Any, count: Any) -> Any:
    """Returns `matrix[row, column : column + count]` as a vector."""
    simd = _SimdType(count.literal_value)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, matrix, arguments, simd), align=4)

    return simd(matrix, types.intp, types.intp, count), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Writes the vector to `matrix[row]`, from `column` on."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[3], _address(context, builder, matrix, arguments, vector), align=4)

    return types.void(matrix, types.intp, types.intp, vector), generate


@intrinsic
def multiply_add(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """Returns `total + factor * vector`, for two vectors and a scalar `factor`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        lane_zero = builder.insert_element(vector.llvm_type(None), arguments[1], ir.IntType(32)(0))
        factors = builder.shuffle_vector(lane_zero, lane_zero, ir.VectorType(ir.IntType(32), vector.count)(None))
        return builder.fadd(arguments[0], builder.fmul(factors, arguments[2], flags=["contract"]), flags=["contract"])

    return vector(vector, types.float32, vector), generate


@intrinsic(prefer_literal=True)
def zeros(_: Any, count: Any) -> Any:
    """Returns a vector of `count` zeros."""
    simd = _SimdType(count.literal_value)
    return simd(count), lambda *_: simd.llvm_type(None)
