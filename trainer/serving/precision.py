"""How an export stores a table's rows, which is how fbgemm's inference kernels hold them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Precision = Literal["fp32", "fp16", "int8", "int4", "int2"]
BITS: dict[Precision, int] = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4, "int2": 2}
SCALE_AND_BIAS = 4


@dataclass(frozen=True)
class RowFormat:
    """A row of integers is a float16 scale, a float16 bias, and then the codes, the first in the lowest bits."""

    precision: Precision
    dim: int

    @property
    def bits(self) -> int:
        return BITS[self.precision]

    @property
    def padded_dim(self) -> int:
        """On a GPU, fbgemm reads whole 32-bit words."""
        return self.dim + -self.dim % (32 // self.bits)

    @property
    def bytes(self) -> int:
        return self.padded_dim * self.bits // 8 + SCALE_AND_BIAS * (self.bits <= 8)

    @property
    def bytes_in_a_shard(self) -> int:
        """torchrec aligns each row to 16 bytes."""
        return self.bytes + -self.bytes % 16

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """From bytes [rows, bytes] to float32 [rows, dim]."""
        if self.bits > 8:
            return rows.view(np.float32 if self.bits == 32 else np.float16).astype(np.float32, copy=False)
        scale, bias = np.ascontiguousarray(rows[:, :SCALE_AND_BIAS]).view(np.float16).astype(np.float32).T
        codes = (rows[:, SCALE_AND_BIAS:, None] >> np.arange(0, 8, self.bits, dtype=np.uint8)) & (2**self.bits - 1)
        return codes.reshape(len(rows), self.padded_dim)[:, : self.dim] * scale[:, None] + bias[:, None]
