"""Eight or four float32 as one value, for compiled loops. numba vectorizes long loops itself, but not short ones."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8


class _Lanes(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"lanes{count}")
        self.count = count

    @property
    def vector(self) -> Any:
        return ir.VectorType(ir.FloatType(), self.count)


register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


def _address(context: Any, builder: Any, matrix: Any, arguments: Any, lanes: _Lanes) -> Any:
    array = context.make_array(matrix)(context, builder, arguments[0])
    first = cgutils.get_item_pointer(context, builder, matrix, array, arguments[1:3])
    return builder.bitcast(first, lanes.vector.as_pointer())


@intrinsic(prefer_literal=True)
def load(_: Any, matrix: Any, row: Any, column: Any, count: Any) -> Any:
    """From that column on. `count` is a constant, the matrix is contiguous, and nothing is checked."""
    lanes = _Lanes(count.literal_value)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, matrix, arguments, lanes), align=4)

    return lanes(matrix, types.intp, types.intp, count), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[3], _address(context, builder, matrix, arguments, values), align=4)

    return types.void(matrix, types.intp, types.intp, values), generate


@intrinsic
def multiply_add(_: Any, total: Any, factor: Any, values: Any) -> Any:
    """total + factor * values"""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        first = builder.insert_element(values.vector(None), arguments[1], ir.IntType(32)(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), values.count)(None))
        return builder.fadd(arguments[0], builder.fmul(factors, arguments[2], flags=["contract"]), flags=["contract"])

    return values(values, types.float32, values), generate


@intrinsic(prefer_literal=True)
def zeros(_: Any, count: Any) -> Any:
    lanes = _Lanes(count.literal_value)
    return lanes(count), lambda *_: lanes.vector(None)
