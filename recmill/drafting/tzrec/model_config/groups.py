"""Converts TorchEasyRec's feature groups: which features a model reads, and the encoders of its sequences."""

from features.runtime.errors import did_you_mean, excerpt
from recmill.drafting.tzrec.feature_configs.feature_list import FeatureList, unused_name
from recmill.drafting.tzrec.message import Message
from recmill.drafting.tzrec.pipeline_text import Spec

_ENCODERS = {
    "din_encoder": "din",
    "multi_window_din_encoder": "multi_window_din",
    "simple_attention": "dot",
    "pooling_encoder": "pooling",
    "self_attention_encoder": "self_attention",
}


class FeatureGroups:
    """A model's feature groups. Reading a group marks its features as used, and adds its encoders to `sequences`."""

    def __init__(self, model: Message, features: FeatureList) -> None:
        self.model = model
        self.features = features
        self.by_name = {group.text("group_name"): group for group in model.children("feature_groups")}
        self._members: dict[str, list[str]] = {}
        self.used_features: set[str] = set()
        """TorchEasyRec's names of all the features that the model reads."""
        self.encoder_features: set[str] = set()
        """TorchEasyRec's names of the features that a sequence encoder reads step by step."""
        self.sequences: dict[str, Spec] = {}

    def read_group(self, name: str) -> list[str]:
        """Marks a group as used, and returns recmill's names of its features and encoded sequences."""
        if name not in self._members:
            group = self._group(name)
            members = self.features.stored(self._read_features(group))
            sequence_groups = {block.text("group_name", ""): block for block in group.children("sequence_groups")}
            for entry in group.children("sequence_encoders"):
                if (encoder := entry.one_of()) is None:
                    raise entry.error("it holds no encoder.")
                source = encoder.text("input", next(iter(sequence_groups)) if len(sequence_groups) == 1 else None)
                if source not in sequence_groups:
                    raise encoder.error(
                        f"no sequence group {excerpt(source)}. {did_you_mean(source, sequence_groups, 'groups')}"
                    )
                members += self._convert_encoder(
                    sequence_groups[source], source or name, encoder, _ENCODERS.get(encoder.name)
                )
            self._members[name] = members
        return self._members[name]

    def read_first_group(self) -> None:
        """Reads the first group, which is the whole input of a model that names none."""
        if not self.by_name:
            raise self.model.error("feature_groups is missing.")
        self.read_group(next(iter(self.by_name)))

    def read_sequence_group(self, name: str, encoder: Message, kind: str) -> list[str]:
        """Like `read_group`, for a group whose encoder is in the model's block, such as one of `din_towers`."""
        self._members[name] = self._convert_encoder(self._group(name), name, encoder, kind)
        return self._members[name]

    def discard_unread(self) -> None:
        """Notes the groups that the model never asked for."""
        for name, group in self.by_name.items():
            if name not in self._members:
                group.discard("The model does not read this group.")

    def _group(self, name: str) -> Message:
        if name not in self.by_name:
            raise self.model.error(
                f"the model needs a feature group {excerpt(name)}. {did_you_mean(name, self.by_name, 'groups')}"
            )
        self.by_name[name].mark_read("group_type")  # the model's type decides what a group is for
        return self.by_name[name]

    def _read_features(self, group: Message) -> list[str]:
        names = group.texts("feature_names")
        known = self.features.declared
        for name in names:
            if name not in known and name not in self.features.unknown_kind_names:
                raise group.error(f"there is no feature {excerpt(name)}. {did_you_mean(name, known, 'features')}")
        self.used_features.update(names)
        return [name for name in dict.fromkeys(names) if self.features.stored([name])]

    def _convert_encoder(self, group: Message, title: str, encoder: Message, kind: str | None) -> list[str]:
        """Adds the encoder to `sequences` and returns its name, or returns the plain features if it has no match."""
        used_before = set(self.used_features)
        listed = self._read_features(group)
        specs = self.features.specs
        step_features = [name for name in listed if "sequence" in specs[name]]
        lengths = {specs[name]["sequence"]["length"] for name in step_features}
        query_features = [name for name in listed if name not in step_features]
        if not kind or len(lengths) != 1:
            why = "Its sequences differ in length" if lengths else "None of its sequences is carried over"
            encoder.discard(f"{why if kind else 'recmill has no such encoder'}. What is left is pooled by its mean.")
            return self.features.stored(step_features)
        encoder.mark_read("name")
        if kind == "capsules":  # TorchEasyRec's capsules do not read the query either
            self.used_features -= set(query_features) - used_before
        elif query_only := [
            name for name in query_features if self.model.find_values("feature_names").count(name) == 1
        ]:
            group.add_note(f"The model also reads the query's {', '.join(query_only)} directly.")
        self.encoder_features.update(step_features)
        spec: Spec = {"type": kind, "features": self.features.stored(step_features)}
        if query_features and kind not in ("pooling", "self_attention", "capsules", "steps"):
            spec["query"] = self.features.stored(query_features)
        name = unused_name(title, [*self.sequences, *self.features.names.values()], "_sequence")
        self.sequences[name] = spec | _encoder_options(encoder, kind, min(lengths))
        return [name]


def _encoder_options(encoder: Message, kind: str, length: int) -> Spec:
    if kind == "pooling":
        return {"combiner": encoder.text("pooling_type", "mean")}
    if kind in ("dot", "steps"):
        return {}
    if kind == "capsules":
        encoder.accept_defaults(const_caps_num=False, routing_logits_stddev=1, squash_pow=1)
        encoder.add_note("An interest vector is as wide as a step, and recmill's routing has a fixed scale.")
        encoder.mark_read("high_dim", "routing_logits_scale")
        if encoder.integer("max_seq_len", length) < length:
            encoder.add_note(f"All {length} steps are routed.", "max_seq_len")
        return {"interests": encoder.integer("max_k", 5), "iterations": encoder.integer("num_iters", 3)}
    if kind == "self_attention":
        encoder.add_note(
            "recmill's self-attention has learned positions and a residual connection, and is as wide as a step."
        )
        return {"heads": encoder.integer("num_heads", 8)}
    attention_mlp = encoder.child("attn_mlp")
    attention_mlp.add_note("The attention's activation is PReLU.", "activation")
    spec: Spec = {"hidden": attention_mlp.integers("hidden_units")}
    if kind == "din":
        return spec | {"softmax": True}
    encoder.add_note(
        "A window gives the sum of its weighted steps, not the mean. Any remaining steps form one more window."
    )
    windows: list[int] = []
    for size in encoder.integers("windows_len"):
        windows.append(min(size, length - sum(windows)))
    return spec | {"windows": list(filter(None, windows))}
