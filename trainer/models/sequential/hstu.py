"""HSTU for next-item retrieval (Zhai et al., 2024), as in the paper's experiments on public data."""

import torch
from torch import Tensor, nn

from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.batch.uploads import upload
from trainer.models.attention.masks import AttentionMask
from trainer.models.inputs import ModelInputs
from trainer.models.sequential.hstu_layers import ResearchLayer, run
from trainer.models.sequential.jagged import JaggedConcat
from trainer.models.sequential.next_item import NextItemModel


class HSTU(NextItemModel):
    def __init__(self, config: NextItemModel.Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        shape = config.dim, config.heads, config.head_width(config.dim), config.dropout, self.longest
        self.layers = nn.ModuleList(ResearchLayer(*shape) for _ in range(config.layers))

    def stack(self, tokens: Tensor, weave: JaggedConcat, history: TimelineTensors) -> Tensor:
        """A token is asked at the time of the next event. The last is asked by each of its rows, at that row's time."""
        device, ends, final = tokens.device, weave.lengths.cumsum(0) - 1, history.future_events == 0
        finals = torch.bincount(history.sequence_ids[final], minlength=len(ends))
        asking = JaggedConcat(torch.device("cpu"), history.lengths, finals)
        inner = torch.arange(len(history.times)) + torch.repeat_interleave(history.lengths)
        chosen = asking(inner, ends[history.sequence_ids[final]])
        reads = (asking.lengths.cumsum(0) - finals)[history.sequence_ids] - history.future_events
        reads[final], mask = asking.destinations[1], AttentionMask(asking.lengths, finals)

        asked = torch.cat([history.times, history.row_times[upload(final.nonzero()[:, 0], device)]])
        asked = asked[upload(asking(*torch.arange(len(asked)).split([len(inner), int(finals.sum())])), device)]
        # An event's time is that at which the token before it was asked. The first token has no gap.
        own, before = torch.arange(len(asked)), mask.offsets[mask.owners] + mask.places - 1
        times = asked[upload(torch.where(mask.places > 0, before, own), device)]

        tokens = tokens.index_select(0, upload(chosen, device))
        for layer in self.layers:
            tokens = run(layer, self.config.recompute, tokens, mask, times, asked)
        return tokens.index_select(0, upload(reads, device))
