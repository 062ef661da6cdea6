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
    """A model's groups. Asking for one marks its features as read, and adds its encoders to `sequences`."""

    def __init__(self, model: Message, features: FeatureList) -> None:
        self.model, self.features = model, features
        self.by_name = {group.text("group_name"): group for group in model.children("feature_groups")}
        self._members: dict[str, list[str]] = {}
        self.read: set[str] = set()
        self.read_by_step: set[str] = set()
        """Both hold TorchEasyRec's names of features: all that the model reads, and those that an encoder reads."""
        self.sequences: dict[str, Spec] = {}

    def members(self, name: str) -> list[str]:
        """A group's features, and its encoded sequences, by recmill's names. The model reads them from now on."""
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
                members += self._encoded(sequence_groups[source], source or name, encoder, _ENCODERS.get(encoder.name))
            self._members[name] = members
        return self._members[name]

    def read_first(self) -> None:
        """Reads the first group, which is the whole input of a model that names none."""
        if not self.by_name:
            raise self.model.error("feature_groups is missing.")
        self.members(next(iter(self.by_name)))

    def encoded(self, name: str, encoder: Message, kind: str) -> list[str]:
        """The sequence of a group whose encoder is a part of the model, such as one of `din_towers`."""
        self._members[name] = self._encoded(self._group(name), name, encoder, kind)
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
        names, known = group.texts("feature_names"), self.features.declared
        for name in names:
            if name not in known and name not in self.features.unknown_kind_names:
                raise group.error(f"there is no feature {excerpt(name)}. {did_you_mean(name, known, 'features')}")
        self.read.update(names)
        return [name for name in dict.fromkeys(names) if self.features.stored([name])]

    def _encoded(self, group: Message, title: str, encoder: Message, kind: str | None) -> list[str]:
        read_before = set(self.read)
        listed, specs = self._read_features(group), self.features.specs
        steps = [name for name in listed if "sequence" in specs[name]]
        lengths = {specs[name]["sequence"]["length"] for name in steps}
        query = [name for name in listed if name not in steps]
        if not kind or len(lengths) != 1:
            why = "Its sequences differ in length" if lengths else "None of its sequences is carried over"
            encoder.discard(f"{why if kind else 'recmill has no such encoder'}. What is left is pooled by its mean.")
            return self.features.stored(steps)
        encoder.mark_read("name")
        if kind == "capsules":  # TorchEasyRec's do not read the query either
            self.read -= set(query) - read_before
        elif query_only := [name for name in query if self.model.find_values("feature_names").count(name) == 1]:
            group.add_note(f"The model also reads the query's {', '.join(query_only)} directly.")
        self.read_by_step.update(steps)
        spec: Spec = {"type": kind, "features": self.features.stored(steps)}
        if query and kind not in ("pooling", "self_attention", "capsules", "steps"):
            spec["query"] = self.features.stored(query)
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
        encoder.add_note("An interest is as wide as a step, and the routing has a scale of its own.")
        encoder.mark_read("high_dim", "routing_logits_scale")
        if encoder.integer("max_seq_len", length) < length:
            encoder.add_note(f"All {length} steps are routed.", "max_seq_len")
        return {"interests": encoder.integer("max_k", 5), "iterations": encoder.integer("num_iters", 3)}
    if kind == "self_attention":
        encoder.add_note("recmill's has learnt positions and a residual, and is as wide as a step.")
        return {"heads": encoder.integer("num_heads", 8)}
    unit = encoder.child("attn_mlp")
    unit.add_note("The attention's activation is PReLU.", "activation")
    spec: Spec = {"hidden": unit.integers("hidden_units")}
    if kind == "din":
        return spec | {"softmax": True}
    encoder.add_note("A window gives the sum of its weighted steps, not the mean. Steps past the last make one more.")
    windows: list[int] = []
    for size in encoder.integers("windows_len"):
        windows.append(min(size, length - sum(windows)))
    return spec | {"windows": list(filter(None, windows))}
