"""What stands between the tables and any model: sequence encoders, embeddings of numbers, and feature selection."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from features.config.feature_set import FeatureSet
from trainer.batch.input_layout import InputLayout
from trainer.config.sections.model import ModelSpec
from trainer.config.sequences import Sequence, members, sequences_of
from trainer.models.layers.feature_selection import FeatureGates
from trainer.models.layers.number_embeddings import NUMBER_EMBEDDINGS
from trainer.models.layers.sequence_encoders import ENCODERS


class EncodedSequence(nn.Module):
    """Lays a sequence's features side by side for its encoder, and cuts the result up among them again."""

    def __init__(self, sequence: Sequence, features: FeatureSet, dim: int) -> None:
        super().__init__()
        stored, self.length = features.stored, features.stored[sequence.features[0]].step_count
        self.widths = {name: stored[name].width or dim for name in sequence.features}
        self.encoder = ENCODERS[sequence.encoder.type](sequence.encoder, self.length, sum(self.widths.values()))
        # A query's id from a step's own table is compared with it as it is. The rest of the query is projected.
        query = sequence.query if sequence.encoder.queried else []
        by_table = {features.table_of(name): name for name in reversed(query) if stored[name].table_rows}
        self.opposite = {name: by_table.get(features.table_of(name)) for name in sequence.features}
        self.others = [name for name in query if name not in self.opposite.values()]
        width = sum(stored[name].width or dim for name in self.others)
        self.project = nn.Linear(width, sum(self.widths.values()), bias=False) if self.others else None

    def forward(self, given: Mapping[str, Tensor], counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each feature's [batch, vectors, its width]."""
        steps = torch.cat([given[name] for name in self.widths], 2)
        count = torch.cat([counts[name] for name in self.widths], 1).amax(1, keepdim=True)
        opposite = [
            given[other][:, 0] if other else torch.zeros_like(given[name][:, 0])
            for name, other in self.opposite.items()
        ]
        query = torch.cat(opposite, 1)
        if self.project:
            query = query + self.project(torch.cat([given[name].flatten(1) for name in self.others], 1))
        encoded = self.encoder(steps, torch.arange(self.length, device=steps.device) < count, query)
        return dict(zip(self.widths, encoded.split(list(self.widths.values()), 2), strict=True))


class InputEncoder(nn.Module):
    """From the arrays of an `InputLayout` to vectors [batch, fields, dim] and numbers [batch, numbers].

    With none of the parts it has no weights, and hands the arrays on as they are.
    """

    def __init__(self, spec: ModelSpec, features: FeatureSet, dim: int) -> None:
        super().__init__()
        self.layout, self.names, stored = InputLayout(features), list(features.stored), features.stored
        sequences = [EncodedSequence(each, features, dim) for each in sequences_of(spec, features)]
        self.sequences = nn.ModuleList(sequences)
        copies = {
            name: sum(each.encoder.vectors for each in sequences if name in each.widths) or 1 for name in self.names
        }
        self.field_counts = {name: copies[name] for name in self.layout.slot_counts}
        self.number_counts = {name: copies[name] * stored[name].width for name in self.layout.number_widths}

        self.embedded, self.embeddings = list[str](), nn.ModuleList()
        for own in sorted(spec.number_embeddings, key=lambda each: not each.features):
            for name in members(own.features, spec, features) if own.features else list(self.number_counts):
                self.embeddings.append(layer := NUMBER_EMBEDDINGS[own.type](own, self.number_counts.pop(name), dim))
                self.embedded.append(name)
                self.field_counts[name] = layer.vectors
        self.gates = FeatureGates(len(self.names), spec.selection.penalty) if spec.selection else None

        self.fields = [
            f"{name}[{n}]" if count > 1 else name for name, count in self.field_counts.items() for n in range(count)
        ]
        self.numbers = [f"{name}[{n}]" for name, count in self.number_counts.items() for n in range(count)]

    def forward(self, embeddings: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        if not (self.sequences or self.embedded or self.gates):
            return embeddings, numbers
        given, counts = self._by_feature(embeddings, numbers)
        if self.gates:
            gates = dict(zip(self.names, self.gates(embeddings.shape[0])[..., None].split(1, 1), strict=True))
            # Before the encoders, as a query would carry a dropped feature past its gate. A number's embedding has a
            # bias, so there the gate comes after it.
            given |= {name: own * gates[name] for name, own in given.items() if name not in self.embedded}
        encoded = [sequence(given, counts) for sequence in self.sequences]
        for name in counts:
            given[name] = torch.cat([each[name] for each in encoded if name in each], 1)
        for name, embed in zip(self.embedded, self.embeddings, strict=True):
            given[name] = embed(given[name].flatten(1)) * (gates[name] if self.gates else 1)
        return (
            torch.cat([given[name] for name in self.field_counts], 1),
            torch.cat([numbers[:, :0], *(given[name].flatten(1) for name in self.number_counts)], 1),
        )

    def _by_feature(self, embeddings: Tensor, numbers: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Each feature's [batch, steps or 1, width], and for those with steps how many each row has [batch, 1]."""
        layout = self.layout
        given = dict(zip(layout.slot_counts, embeddings.split(list(layout.slot_counts.values()), 1), strict=True))
        sizes = [*layout.number_widths.values(), *[1] * len(layout.stepped_id_features)]
        parts = numbers.split(sizes, 1) if sizes else ()
        counts = dict(zip(layout.stepped_id_features, parts[len(layout.number_widths) :], strict=True))
        for name, own in zip(layout.number_widths, parts, strict=False):
            if name in layout.step_counts:
                own, counts[name] = own[:, :-1], own[:, -1:]
            given[name] = own.unflatten(1, (layout.step_counts.get(name, 1), -1))
        return given, counts

    def selection(self) -> dict[str, float]:
        """Each feature's chance of being kept, the highest first."""
        chances = zip(self.names, self.gates.chances().tolist(), strict=True) if self.gates else ()
        return dict(sorted(chances, key=lambda item: -item[1]))
