"""Joins jagged tensors, in which the tokens of all sequences lie end to end without padding."""

import torch
from torch import Tensor

from trainer.batch.uploads import upload


class JaggedConcat:
    """Concatenates jagged tensors sequence by sequence: [a0 a0 | a1] and [b0 | b1] give [a0 a0 b0 | a1 b1].

    It is made from each part's lengths [sequences], on the CPU, and can then join any tensors of those lengths.
    """

    def __init__(self, device: torch.device, *part_lengths: Tensor) -> None:
        self.lengths = torch.stack(part_lengths).sum(0)
        sequence_ids = torch.cat([torch.repeat_interleave(lengths) for lengths in part_lengths])
        order = sequence_ids.argsort(stable=True)
        destinations = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order)))
        self._order = upload(order, device)
        self.destinations = upload(destinations, device).split([int(lengths.sum()) for lengths in part_lengths])
        """For each part, the indices of its tokens in the result."""

    def __call__(self, *parts: Tensor) -> Tensor:
        """Joins the parts, each [tokens of the part, ...], into [all tokens, ...]."""
        return torch.cat(parts).index_select(0, self._order)
