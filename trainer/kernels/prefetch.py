"""Lets a compiled loop ask for memory that it will soon read, so that its misses of the cache overlap."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

PREFETCH_DISTANCE = 16
"""Turns of a loop between asking and reading."""
LINE = 64


@intrinsic
def prefetch(_: Any, array: Any, first: Any, count: Any) -> Any:
    """Some items of a contiguous array, as if it were flat. It is only a hint, so they need not exist."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        data, word, byte = context.make_array(array)(context, builder, arguments[0]).data, ir.IntType(32), ir.IntType(8)
        size = context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(array.dtype)))
        start = builder.add(builder.ptrtoint(data, size.type), builder.mul(arguments[1], size))
        stop = builder.add(start, builder.mul(arguments[2], size))
        signature = ir.FunctionType(ir.VoidType(), [byte.as_pointer(), word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        with cgutils.for_range_slice(builder, builder.and_(start, size.type(-LINE)), stop, size.type(LINE)) as (
            line,
            _,
        ):
            builder.call(hint, [builder.inttoptr(line, byte.as_pointer()), word(0), word(3), word(1)])  # to read, data

    return types.void(array, types.intp, types.intp), generate
