"""Feature groups: which features a model reads, and the encoders of its sequences."""

from features.runtime.errors import did_you_mean, excerpt
from recmill.drafting.tzrec.feature_configs.encodings import Spec
from recmill.drafting.tzrec.feature_configs.feature_list import FeatureList, fresh_name
from recmill.drafting.tzrec.message import Message

_ENCODERS = {
    "din_encoder": "din",
    "multi_window_din_encoder": "multi_window_din",
    "simple_attention": "dot",
    "pooling_encoder": "pooling",
    "self_attention_encoder": "self_attention",
}


class Groups:
    def __init__(self, model: Message, features: FeatureList) -> None:
        self.model, self.features = model, features
        self.all = {group.text("group_name"): group for group in model.children("feature_groups")}
        self.asked: dict[str, list[str]] = {}
        self.read: set[str] = set()
        self.stepped: set[str] = set()
        """Both by TorchEasyRec's names."""
        self.sequences: dict[str, Spec] = {}

    def members(self, name: str) -> list[str]:
        """A group's features, and its encoded sequences, by recmill's names. The model reads them from now on."""
        if name not in self.asked:
            group = self._group(name)
            found = self.features.stored(self._listed(group))
            inner = {each.text("group_name", ""): each for each in group.children("sequence_groups")}
            for entry in group.children("sequence_encoders"):
                if (encoder := entry.one_of()) is None:
                    raise entry.error("it holds no encoder.")
                source = encoder.text("input", next(iter(inner)) if len(inner) == 1 else None)
                if source not in inner:
                    raise encoder.error(f"no sequence group {excerpt(source)}. {did_you_mean(source, inner, 'groups')}")
                found += self._encoded(inner[source], source or name, encoder, _ENCODERS.get(encoder.name))
            self.asked[name] = found
        return self.asked[name]

    def first(self) -> None:
        if not self.all:
            raise self.model.error("feature_groups is missing.")
        self.members(next(iter(self.all)))

    def encoded(self, name: str, encoder: Message, kind: str) -> list[str]:
        """The sequence of a group whose encoder is a part of the model, such as one of `din_towers`."""
        self.asked[name] = self._encoded(self._group(name), name, encoder, kind)
        return self.asked[name]

    def drop_others(self) -> None:
        for name in (name for name in self.all if name not in self.asked):
            self.all[name].drop("The model does not read this group.")

    def _group(self, name: str) -> Message:
        if name not in self.all:
            raise self.model.error(
                f"the model needs a feature group {excerpt(name)}. {did_you_mean(name, self.all, 'groups')}"
            )
        self.all[name].settle("group_type")  # the model's type decides what a group is for
        return self.all[name]

    def _listed(self, group: Message) -> list[str]:
        names, known = group.texts("feature_names"), self.features.declared
        for name in (name for name in names if name not in known and name not in self.features.of_unknown_kinds):
            raise group.error(f"there is no feature {excerpt(name)}. {did_you_mean(name, known, 'features')}")
        self.read.update(names)
        return [name for name in dict.fromkeys(names) if self.features.stored([name])]

    def _encoded(self, group: Message, title: str, encoder: Message, kind: str | None) -> list[str]:
        before = set(self.read)
        listed, specs = self._listed(group), self.features.specs
        steps = [name for name in listed if "sequence" in specs[name]]
        lengths = {specs[name]["sequence"]["length"] for name in steps}
        query = [name for name in listed if name not in steps]
        if not kind or len(lengths) != 1:
            why = "Its sequences differ in length" if lengths else "None of its sequences is carried over"
            encoder.drop(f"{why if kind else 'recmill has no such encoder'}. What is left is pooled by its mean.")
            return self.features.stored(steps)
        encoder.settle("name")
        if kind == "capsules":  # TorchEasyRec's do not read the query either
            self.read -= set(query) - before
        elif alone := [name for name in query if self.model.peek("feature_names").count(name) == 1]:
            group.note(f"The model also reads the query's {', '.join(alone)} directly.")
        self.stepped.update(steps)
        spec: Spec = {"type": kind, "features": self.features.stored(steps)}
        if query and kind not in ("pooling", "self_attention", "capsules", "steps"):
            spec["query"] = self.features.stored(query)
        name = fresh_name(title, [*self.sequences, *self.features.names.values()], "_sequence")
        self.sequences[name] = spec | _options(encoder, kind, min(lengths))
        return [name]


def _options(encoder: Message, kind: str, length: int) -> Spec:
    if kind == "pooling":
        return {"combiner": encoder.text("pooling_type", "mean")}
    if kind in ("dot", "steps"):
        return {}
    if kind == "capsules":
        encoder.usual(const_caps_num=False, routing_logits_stddev=1, squash_pow=1)
        encoder.note("An interest is as wide as a step, and the routing has a scale of its own.")
        encoder.settle("high_dim", "routing_logits_scale")
        if encoder.count("max_seq_len", length) < length:
            encoder.note(f"All {length} steps are routed.", "max_seq_len")
        return {"interests": encoder.count("max_k", 5), "iterations": encoder.count("num_iters", 3)}
    if kind == "self_attention":
        encoder.note("recmill's has learnt positions and a residual, and is as wide as a step.")
        return {"heads": encoder.count("num_heads", 8)}
    unit = encoder.child("attn_mlp")
    unit.note("The attention's activation is PReLU.", "activation")
    spec: Spec = {"hidden": unit.counts("hidden_units")}
    if kind == "din":
        return spec | {"softmax": True}
    encoder.note("A window gives the sum of its weighted steps, not the mean. Steps past the last make one more.")
    windows: list[int] = []
    for size in encoder.counts("windows_len"):
        windows.append(min(size, length - sum(windows)))
    return spec | {"windows": list(filter(None, windows))}
