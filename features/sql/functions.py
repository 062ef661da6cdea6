"""Spark SQL's functions of doubles and of text, on Arrow arrays. Where Spark gives null, so do these."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from features.columns.ragged import to_mask


def _where(condition: pa.Array, values: pa.Array) -> pa.Array:
    return pc.if_else(condition, values, None)


def _elementwise(function: Callable[..., np.ndarray]) -> Callable[..., pa.Array]:
    def apply(*arrays: pa.Array) -> pa.Array:
        with np.errstate(all="ignore"):
            values = function(*(array.to_numpy(zero_copy_only=False) for array in arrays))
        return pa.array(values, mask=np.any([to_mask(array.is_null()) for array in arrays], axis=0))

    return apply


def _nonzero(divisor: pa.Array) -> pa.Array:
    return _where(pc.not_equal(divisor, 0.0), divisor)


def _above(x: pa.Array, floor: float) -> pa.Array:
    return _where(pc.invert(pc.less_equal(x, floor)), x)


def _logarithm(base: pa.Array, x: pa.Array | None = None) -> pa.Array:
    return pc.ln(_above(base, 0)) if x is None else _elementwise(np.divide)(_logarithm(x), _logarithm(base))


def to_integer(rounding: Callable[[np.ndarray], np.ndarray], bits: int = 64) -> Callable[..., pa.Array]:
    return _elementwise(
        lambda x: np.clip(np.nan_to_num(rounding(x)), -(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1) + 0.0
    )


def _round(x: np.ndarray, digits: np.ndarray | float = 0.0) -> np.ndarray:
    """Halves go up, as the number is written: 2.675 gives 2.68, though its double is a little less."""
    up, down = 10.0 ** np.maximum(digits, 0), 10.0 ** np.maximum(-digits, 0)
    low = np.floor(np.abs(x) * up / down)
    rounded = (low + (np.abs(x) >= (low + 0.5) * down / up)) * down / up
    return np.where(low < 2**52, np.sign(x) * rounded, x)


def less(a: pa.Array, b: pa.Array) -> pa.Array:
    """NaN is the greatest number, and equals itself."""
    if not pa.types.is_floating(a.type):
        return pc.less(a, b)
    return pc.or_(pc.less(a, b), pc.and_not(pc.is_nan(b), pc.is_nan(a)))


def equal(a: pa.Array, b: pa.Array) -> pa.Array:
    return pc.invert(pc.or_(less(a, b), less(b, a)))


def _extreme(precedes: Callable[[pa.Array, pa.Array], pa.Array]) -> Callable[..., pa.Array]:
    return lambda *arrays: reduce(lambda a, b: pc.coalesce(pc.if_else(precedes(a, b), a, b), a, b), arrays)


def _between(x: pa.Array, low: pa.Array, high: pa.Array) -> pa.Array:
    return pc.invert(pc.or_kleene(less(x, low), less(high, x)))


Functions = dict[type[exp.Expr] | str, Callable[..., pa.Array]]

OF_NUMBERS: Functions = {
    exp.Add: pc.add,
    exp.Sub: pc.subtract,
    exp.Mul: pc.multiply,
    exp.Div: lambda a, b: pc.divide(a, _nonzero(b)),
    exp.Mod: lambda a, b: _elementwise(np.fmod)(a, _nonzero(b)),
    exp.Neg: pc.negate,
    exp.Abs: pc.abs,
    exp.Sign: _elementwise(np.sign),
    exp.Sqrt: pc.sqrt,
    exp.Exp: pc.exp,
    exp.Pow: _elementwise(lambda a, b: np.where((np.abs(a) == 1) & ~np.isfinite(b), np.nan, np.power(a, b))),
    exp.Ln: _logarithm,
    exp.Log: _logarithm,
    "log1p": lambda x: pc.log1p(_above(x, -1)),
    exp.Sin: pc.sin,
    exp.Cos: pc.cos,
    exp.Tanh: pc.tanh,
    exp.Floor: to_integer(np.floor),
    exp.Ceil: to_integer(np.ceil),
    exp.Round: _elementwise(_round),
    exp.IsNan: lambda x: pc.is_nan(x).fill_null(False),
}
OF_FLAGS: Functions = {exp.And: pc.and_kleene, exp.Or: pc.or_kleene, exp.Not: pc.invert}
OF_TEXT: Functions = {
    exp.Length: lambda text: pc.utf8_length(text).cast(pa.float64()),
    exp.Lower: pc.utf8_lower,
    exp.Upper: pc.utf8_upper,
    exp.Trim: lambda text: pc.ascii_trim(text, " "),
    exp.Concat: lambda *texts: pc.binary_join_element_wise(*texts, ""),
    exp.DPipe: lambda *texts: pc.binary_join_element_wise(*texts, ""),
}
OF_TEXT_AND_A_PATTERN: Functions = {
    exp.Like: pc.match_like,
    exp.StartsWith: pc.starts_with,
    exp.EndsWith: pc.ends_with,
    exp.Contains: pc.match_substring,
}
OF_ONE_TYPE: Functions = {
    exp.Paren: lambda x: x,
    exp.EQ: equal,
    exp.NEQ: lambda a, b: pc.invert(equal(a, b)),
    exp.NullSafeEQ: lambda a, b: pc.coalesce(equal(a, b), pc.and_(a.is_null(), b.is_null())),
    exp.LT: less,
    exp.GT: lambda a, b: less(b, a),
    exp.LTE: lambda a, b: pc.invert(less(b, a)),
    exp.GTE: lambda a, b: pc.invert(less(a, b)),
    exp.Between: _between,
    exp.In: lambda x, *choices: reduce(pc.or_kleene, (equal(x, choice) for choice in choices)),
    exp.Coalesce: pc.coalesce,
    exp.Nullif: lambda a, b: _where(pc.invert(equal(a, b).fill_null(False)), a),
    exp.Least: _extreme(less),
    exp.Greatest: _extreme(lambda a, b: less(b, a)),
}
