"""DLRM-HSTU (Zhai et al., 2024), the ranker of MLPerf's DLRMv4, with ULTRA-HSTU's parts as options.

A sequence is the context's tokens, a timeline's events and the candidates. No candidate sees another, so any number
share one pass. Each timeline has a stack of its own, which makes several a mixture of transducers.
"""

from dataclasses import replace
from typing import Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from features.operators.point_in_time.timeline import Timeline
from features.runtime.errors import RecmillError, did_you_mean
from features.runtime.sections import Section
from trainer.batch.timelines.sequences import EventQuota, TimelineSequencer
from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.batch.uploads import upload
from trainer.models.attention.masks import AttentionMask
from trainer.models.base import Activation, RankingModel, Sizes
from trainer.models.inputs import FeatureGroup, ModelInputs, flatten_inputs
from trainer.models.sequential.hstu_layers import ProductionLayer, run
from trainer.models.sequential.jagged import JaggedConcat
from trainer.models.sequential.next_item import StackConfig

AGE_BUCKETS, MOST_KINDS = 2048, 1024


class QuotaSpec(Section):
    of: str
    events: PositiveInt


class SemiLocal(Section):
    window: PositiveInt
    first: NonNegativeInt = 0


class Truncation(Section):
    after: PositiveInt
    events: NonNegativeInt


class DLRMHSTU(RankingModel):
    class Config(StackConfig, RankingModel.Config):
        width: PositiveInt = 32
        hidden: Sizes = (32,)
        token_hidden: Sizes = (32,)
        activation: Activation = "silu"
        layer_dropout: float = Field(0.1, ge=0, lt=1)
        input_dropout: float = Field(0, ge=0, lt=1)
        longest: PositiveInt | None = None
        quota: QuotaSpec | None = None
        semi_local: SemiLocal | None = None
        truncation: Truncation | None = None

        @model_validator(mode="after")
        def _coherent(self) -> Self:
            self.head_width(self.width)
            if self.truncation and self.truncation.after >= self.layers:
                raise ValueError(f"truncation.after must be less than the {self.layers} layers.")
            if self.norm == "batch" or self.activation == "dice":
                raise ValueError("a batch norm, which dice has too, would mix a batch's sequences. Use norm: layer.")
            return self

    free_options = ("stochastic_length", "recompute")
    reading: TimelineSequencer

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        features, timelines = inputs.all_features, inputs.all_features.timelines.values()
        keys = {each for own in timelines for each in features.point_in_time[own.time_feature].by}
        usual = [name for name, own in inputs.features.items() if own.inputs and keys.issuperset(own.inputs)]
        context = inputs.groups.get("context", [n for n in usual if n not in inputs.groups.get("candidate", ())])
        candidate = inputs.groups.get("candidate", [name for name in inputs.features if name not in context])
        inputs.asked += ["context", "candidate"]
        self.context, self.candidate = FeatureGroup(inputs, context), FeatureGroup(inputs, candidate)
        if not self.candidate.width:
            raise RecmillError("model: dlrm_hstu needs a feature of the candidate, such as its id.")
        # An encoder's query, or selection, may bring other features into the context's vectors.
        alike = (
            list(inputs.features)
            if any(inputs.features[n].stepped for n in context if n in inputs.features)
            else context
        )
        self.reading = TimelineSequencer(
            features, config.width, alike, _quota(config.quota, inputs), config.stochastic_length
        )

        stacks = [Transducer(self, inputs, own, list(candidate)) for own in timelines]
        self.stacks, self.longest = nn.ModuleList(stacks), max(len(own.places) for own in stacks)
        self.item = self.mlp(self.candidate.width, *config.hidden, outputs=config.width * len(self.stacks))
        self.head = self.mlp(self.item.width, *config.hidden, outputs=inputs.outputs)

    def forward(self, embeddings: Tensor, numbers: Tensor, *histories: TimelineTensors) -> Tensor:
        context = self.context(embeddings, numbers)
        users = [stack(embeddings, numbers, *context, own) for stack, own in zip(self.stacks, histories, strict=True)]
        return self.head(torch.cat(users, 1) * self.item(self.candidate.flat(embeddings, numbers)))


class Transducer(nn.Module):
    """An event's token is its content and its action. The content is the fields that a candidate has too."""

    shared: Tensor
    acted: Tensor
    opposite: Tensor

    def __init__(self, model: DLRMHSTU, inputs: ModelInputs, timeline: Timeline, candidate: list[str]) -> None:
        super().__init__()
        config, features, context = model.config, inputs.all_features, model.context
        self.config, width, dim = config, config.width, inputs.dim
        sources = [features.resolve_input(name) for name in timeline.fields if features.features[name].table_rows]
        shared = [n for n, name in enumerate(sources) if name in candidate and name in inputs.field_names]
        acted = [n for n in range(len(sources)) if n not in shared]
        opposite = [inputs.field_names.index(str(sources[n])) for n in shared]
        # Indexing with a list would copy it to the device, and wait, in every step.
        for name, fields in {"shared": shared, "acted": acted, "opposite": opposite}.items():
            self.register_buffer(name, torch.tensor(fields, dtype=torch.int64), persistent=False)
        self.rest = FeatureGroup(inputs, [name for name in candidate if name not in (sources[n] for n in shared)])
        self.content, self.action, self.of_rest = (
            model.mlp(size, *config.token_hidden, outputs=width) if size else None
            for size in (
                len(shared) * dim,
                len(acted) * dim + inputs.timeline_numbers(timeline.name),
                self.rest.width,
            )
        )
        self.asking = nn.Parameter(torch.randn(width) * 0.02)
        self.contextual = context.fields + bool(context.numbers)
        self.of_context = nn.ModuleList(
            nn.Linear(size, width) for size in [dim] * context.fields + [context.numbers] if size
        )

        most = self.contextual + model.reading.max_events(timeline.name) + 1
        if (longest := config.longest or most) < most:
            raise RecmillError(f"model.longest: a sequence of {timeline.name} has up to {most:,} tokens.")
        self.places, self.ages = (nn.Parameter(torch.randn(size, width) * 0.02) for size in (longest, AGE_BUCKETS))
        shape = width, config.heads, config.head_width(width), config.layer_dropout, longest
        self.layers = nn.ModuleList(ProductionLayer(*shape) for _ in range(config.layers))
        self.dropout, self.norm = nn.Dropout(config.input_dropout), nn.LayerNorm(width)

    def forward(
        self, embeddings: Tensor, numbers: Tensor, context: Tensor, context_numbers: Tensor, history: TimelineTensors
    ) -> Tensor:
        """Each row's [width]."""
        config, device, rows = self.config, embeddings.device, history.row_counts
        firsts, owners = upload(rows.cumsum(0) - rows, device), torch.repeat_interleave(history.lengths)
        parts = [own.index_select(0, firsts) for own in (*context.unbind(1), context_numbers)]
        contextual = [layer(own) for layer, own in zip(self.of_context, parts, strict=False)]
        candidates, events = self.asking.expand(len(embeddings), -1), embeddings.new_zeros(len(owners), 1)
        if self.content:
            candidates = candidates + self.content(embeddings.index_select(1, self.opposite).flatten(1))
            events = events + self.content(history.embeddings.index_select(1, self.shared).flatten(1))
        if self.of_rest:
            candidates = candidates + self.of_rest(self.rest.flat(embeddings, numbers))
        if self.action:
            events = events + self.action(
                flatten_inputs(history.embeddings.index_select(1, self.acted), history.numbers)
            )

        # A candidate is at place 0 and of age 0, and its own token has learnt that.
        places = upload(history.lengths.cumsum(0)[owners] - torch.arange(len(owners)), device)
        ages = (history.row_times[firsts][upload(owners, device)] - history.times).clamp(min=0) // 60
        ages = ages.double().sqrt().long().clamp(max=AGE_BUCKETS - 1)
        events = events * config.width**0.5 + self.places.index_select(0, places) + self.ages.index_select(0, ages)
        weave = JaggedConcat(device, torch.full_like(rows, self.contextual), history.lengths, rows)
        leading = torch.stack(contextual, 1).flatten(0, 1) if contextual else events[:0]
        tokens = self.dropout(weave(leading * config.width**0.5, events, candidates * config.width**0.5))

        local = config.semi_local
        mask = AttentionMask(weave.lengths, rows, self.contextual, *((local.window, local.first) if local else ()))
        for number, layer in enumerate(self.layers):
            if config.truncation and number == config.truncation.after:
                kept = (mask.numbers < mask.contextual) | (mask.numbers >= mask.ends - config.truncation.events)
                tokens = tokens.index_select(0, upload(kept.nonzero()[:, 0], device))
                mask = replace(mask, lengths=torch.bincount(mask.owners[kept], minlength=len(rows)))
            tokens = run(layer, config.recompute, tokens, mask)
        return self.norm(tokens.index_select(0, upload((mask.numbers >= mask.ends).nonzero()[:, 0], device)))


def _quota(spec: QuotaSpec | None, inputs: ModelInputs) -> EventQuota | None:
    if spec is None:
        return None
    features = inputs.all_features
    if spec.of not in (fields := [name for own in features.timelines.values() for name in own.fields]):
        raise RecmillError(f'model.quota.of: no timeline has "{spec.of}". {did_you_mean(spec.of, fields, "fields")}')
    field = features.features[spec.of]
    if field.zch or field.mean_pooled or not 0 < (field.table_rows or 0) <= MOST_KINDS:
        raise RecmillError(f"model.quota.of: {spec.of} must be one of up to {MOST_KINDS:,} ids, without zch.")
    return EventQuota(spec.of, field.table_rows or 0, spec.events)
