"""Eight float32 as one value, for compiled loops. numba vectorizes long loops by itself, but not ones this short."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Lanes(types.Type):
    pass


_lanes = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, signature.args[0], array, arguments[1:3]), _VECTOR.as_pointer()
    )


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """From that column on. The matrix must be contiguous, and nothing is checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _lanes(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _address(context, builder, signature, arguments), align=4)

    return types.void(matrix, types.intp, types.intp, _lanes), generate


@intrinsic
def add_times(_: Any, total: Any, factor: Any, values: Any) -> Any:
    """total + factor * values"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[1], ir.IntType(32)(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        return builder.fadd(arguments[0], builder.fmul(factors, arguments[2], flags=["contract"]), flags=["contract"])

    return _lanes(_lanes, types.float32, _lanes), generate


@intrinsic
def zeros(_: Any) -> Any:
    return _lanes(), lambda *_: _VECTOR(None)
