"""Draws the first vectors of a table's rows, so that they are the same however the table is sharded."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from features.runtime.sections import fingerprint
from trainer.embeddings.blocks import Block

INITIAL_STD = 0.01
"""Larger first vectors are noise that one pass over the data does not wash out."""
CHUNK_ROWS = 2**16
"""Tables are initialized and copied in chunks of this many rows. Each chunk has its own random generator."""


@dataclass(frozen=True)
class RowInitializer:
    """Normal noise that depends only on the seed, the table, the salt and the chunk."""

    seed: int
    table: str
    full_block: Block
    salt: str = ""
    """It names the ZCH map under which rows got new owners, so training day by day draws what one long job does."""

    def with_salt(self, salt: str) -> "RowInitializer":
        """Returns an initializer that draws other vectors for the same table."""
        return replace(self, salt=salt)

    def chunk_seed(self, chunk: int = 0) -> int:
        """Returns the seed of this chunk's generator."""
        return int(fingerprint([self.seed, self.table, f"{self.salt}{chunk or ''}"]), 16)

    def draw(self, chunk: int, rows: int) -> Tensor:
        """Returns the first `rows` vectors of this chunk's generator: [rows, columns of the whole table]."""
        generator = torch.Generator().manual_seed(self.chunk_seed(chunk))
        return torch.randn(rows, self.full_block.columns, generator=generator).mul_(INITIAL_STD)
