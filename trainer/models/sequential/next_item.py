"""What HSTU and SASRec have in common: a causal stack over a timeline, whose every place predicts the next item."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from features.runtime.sections import Section
from trainer.batch.timelines.sequences import TimelineSequencer
from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.batch.uploads import upload
from trainer.models.base import Sizes
from trainer.models.inputs import FeatureGroup, ModelInputs
from trainer.models.retrieval.base import TwoTowerModel
from trainer.models.sequential.jagged import JaggedConcat

MASKED = -1e4


class StackConfig(Section):
    layers: PositiveInt = 2
    heads: PositiveInt = 1
    head_dim: int | None = Field(None, gt=0, le=256)
    stochastic_length: float | None = Field(None, gt=1, le=2)
    recompute: bool = False

    def head_width(self, width: int) -> int:
        if not self.head_dim and (width % self.heads or width > 256 * self.heads):
            raise ValueError(
                f"{self.heads} heads do not share a width of {width} evenly, up to 256 each. Give head_dim."
            )
        return self.head_dim or width // self.heads


@dataclass(frozen=True)
class SampledItems:
    """Rows against negatives that they share, which are the first of the items."""

    targets: Tensor
    """[rows]. Which item each chose."""
    offsets: Tensor
    """[items]: -log Q."""
    negatives: int
    hits: Tensor
    """Places in [rows, negatives] where the negative is the row's own item."""


class NextItemModel(TwoTowerModel):
    """A sequence begins with a learnt token, so that an empty one has a vector too. An event's token is the sum of its
    fields, and an item's vector that of its features. The user's other features are added after the stack."""

    class Config(StackConfig, TwoTowerModel.Config):
        embedding_dim: int = Field(64, gt=0, le=1024)
        hidden: Sizes = ()
        output_dim: None = None
        dropout: float = Field(0.2, ge=0, lt=1)
        temperature: float = Field(0.05, gt=0)

        @model_validator(mode="after")
        def _heads_fit(self) -> Self:
            self.head_width(self.embedding_dim)
            return self

    free_options = ("stochastic_length", "recompute")
    reading: TimelineSequencer

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.reading = TimelineSequencer(inputs.all_features, config.dim, stochastic_length=config.stochastic_length)
        (timeline,) = inputs.all_features.timelines
        self.longest, numbers = self.reading.max_events(timeline) + 1, inputs.timeline_numbers(timeline)
        self.start = nn.Parameter(torch.randn(config.dim) * 0.02)
        self.places = nn.Parameter(torch.randn(self.longest, config.dim) * config.dim**-0.5)
        self.event_numbers, self.item_numbers = (_faint(count, config.dim) for count in (numbers, self.item.numbers))
        self.user_tower = self.tower(self.user.width) if self.user.width else None
        self.dropout = nn.Dropout(config.dropout)

    def user_group(self, inputs: ModelInputs) -> FeatureGroup:
        inputs.asked.append("user")
        return FeatureGroup(inputs, inputs.groups["user"])

    def stack(self, tokens: Tensor, weave: JaggedConcat, history: TimelineTensors) -> Tensor:
        """From the sequences' tokens to each row's output."""
        raise NotImplementedError

    def users(self, embeddings: Tensor, numbers: Tensor, *histories: TimelineTensors) -> Tensor:
        (history,), dim = histories, self.config.dim
        weave = JaggedConcat(embeddings.device, torch.ones_like(history.lengths), history.lengths)
        events = _summed(history.embeddings[..., :dim], history.numbers, self.event_numbers)
        tokens = weave(self.start.expand(len(history.lengths), -1), events)
        places = torch.arange(len(tokens), device=tokens.device) - weave.destinations[0].repeat_interleave(
            upload(weave.lengths, tokens.device), output_size=len(tokens)
        )
        found = self.stack(self.dropout(tokens * dim**0.5 + self.places.index_select(0, places)), weave, history)
        if self.user_tower:
            found = found + self.user_tower(self.user.flat(embeddings, numbers))
        return self.scaled(found.float())[:, None]

    def items(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        vectors, numbers = self.item(embeddings, numbers)
        return self.scaled(_summed(vectors[..., : self.config.dim], numbers, self.item_numbers))

    def forward(self, embeddings: Tensor, numbers: Tensor, *histories: TimelineTensors) -> Tensor:
        return self.paired(self.users(embeddings, numbers, *histories), self.items(embeddings, numbers)[:, None])

    def sampled_softmax(self, users: Tensor, items: Tensor, choice: SampledItems) -> Tensor:
        """For each row."""
        with torch.autocast(users.device.type, enabled=False):
            users, items, shared = users.float() / self.config.temperature, items.float(), slice(choice.negatives)
            own = (users * items.index_select(0, choice.targets)).sum(1) + choice.offsets[choice.targets]
            others = torch.addmm(choice.offsets[shared], users, items[shared].T)
            others.detach().view(-1).index_fill_(0, choice.hits, MASKED)  # which leaves it no gradient
            return torch.logaddexp(own, others.logsumexp(1)) - own


def _faint(numbers: int, dim: int) -> nn.Linear | None:
    """It begins as small as an embedding does."""
    if layer := nn.Linear(numbers, dim, bias=False) if numbers else None:
        nn.init.normal_(layer.weight, std=0.01)
    return layer


def _summed(vectors: Tensor, numbers: Tensor, project: nn.Linear | None) -> Tensor:
    return vectors.sum(1) + project(numbers) if project else vectors.sum(1)
