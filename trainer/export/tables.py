"""Cuts a checkpoint's tables into an export's files, holding only the pieces that the next file overlaps."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import fbgemm_gpu  # noqa: F401  (it registers torch.ops.fbgemm)
import torch
from torch import Tensor

from features.zch.layout import Layout
from trainer.embeddings.blocks import Block
from trainer.embeddings.shards import ROWS, Piece
from trainer.serving.stored.row_format import SCALE_AND_BIAS_BYTES, RowFormat

PIECE_BYTES = 2**26
"""Of a file's rows while they are still float32."""


def piece_starts(layout: Layout, dim: int) -> list[int]:
    """A file has a run of whole buckets, or a part of one bucket that is too large for a file."""
    most = max(1, PIECE_BYTES // (4 * dim))
    if layout.bucket_rows <= most:
        return list(range(0, layout.rows, most - most % layout.bucket_rows))
    buckets = range(0, layout.rows, layout.bucket_rows)
    return [bucket + row for bucket in buckets for row in range(0, layout.bucket_rows, most)]


def runs_of_rows(pieces: Sequence[Piece], edges: Sequence[int], dim: int) -> Iterator[Tensor]:
    """The float32 rows between each edge and the next."""
    held: dict[Block, Tensor] = {}
    for start, stop in pairwise(edges):
        wanted, rows = Block(start, stop - start, 0, dim), torch.empty(stop - start, dim)
        for block, read in sorted(pieces, key=lambda piece: piece[0].row):
            if both := block.overlap(wanted):
                held[block] = held[block] if block in held else read()["weight"]
                rows[both.within(wanted)] = held[block][both.within(block)]
                if block.row + block.rows <= stop:
                    del held[block]
        yield rows


def sparse_runs(pieces: Sequence[Piece], edges: Sequence[int]) -> Iterator[dict[str, Tensor]]:
    """Likewise of sparse pieces: the rows that there are, and their places after the edge."""
    held: dict[Block, Mapping[str, Tensor]] = {}
    for start, stop in pairwise(edges):
        rows, vectors = [], []
        for block, read in sorted(pieces, key=lambda piece: piece[0].row):
            if block.row < stop and start < block.row + block.rows:
                saved = held[block] = held[block] if block in held else read()
                own = slice(*torch.searchsorted(saved[ROWS], torch.tensor([start, stop]) - block.row).tolist())
                rows.append(saved[ROWS][own] + (block.row - start))
                vectors.append(saved["weight"][own].float())
                if block.row + block.rows <= stop:
                    del held[block]
        yield {ROWS: torch.cat(rows), "weight": torch.cat(vectors)}


def encoded(rows: Tensor, form: RowFormat) -> Tensor | None:
    """None if a value is past what float16 holds."""
    if form.precision == "fp32":
        return rows
    if not len(rows) and form.bits <= 8:
        return torch.empty(0, form.bytes, dtype=torch.uint8)
    if form.precision == "fp16":
        packed = halves = rows.half()
    else:
        # Padding repeats a value, so it leaves the row's range as it is.
        padded = torch.cat([rows, rows[:, :1].expand(-1, form.padded_dim - form.dim)], 1)
        fused = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(padded, form.bits)
        packed, halves = (
            fused.roll(SCALE_AND_BIAS_BYTES, 1),
            fused[:, -SCALE_AND_BIAS_BYTES:].contiguous().view(torch.float16),
        )
    return packed if halves.isfinite().all() else None
