"""Converts TorchEasyRec's retrieval models: their options, and their two towers as `catalogue:` and `retrieval:`."""

from recmill.drafting.tzrec.feature_configs.feature_list import unused_name
from recmill.drafting.tzrec.feature_configs.operators import parse_feature
from recmill.drafting.tzrec.message import Message
from recmill.drafting.tzrec.model_config.groups import FeatureGroups
from recmill.drafting.tzrec.model_config.mlps import MlpConverter, commonest_setting
from recmill.drafting.tzrec.model_config.samplers import SAMPLERS, convert_negatives, hard_negatives, tree_options
from recmill.drafting.tzrec.model_config.tasks import TaskConverter
from recmill.drafting.tzrec.pipeline_text import Spec

RETRIEVAL_TYPES = {"dssm": "dssm", "dssm_v2": "dssm", "dat": "dat", "mind": "mind", "tdm": "tdm"}
_SIMILARITIES = {"INNER_PRODUCT": "dot", "COSINE": "cosine"}
_ROWS_OF_AN_ADDED_ID = 2**20
"""The ZCH table size of an id feature that the conversion adds."""


class RetrievalConverter:
    """Converts one retrieval model's block, working out which features are the user's and which the item's."""

    def __init__(self, model: Message, groups: FeatureGroups, mlps: MlpConverter, tasks: TaskConverter) -> None:
        self.model = model
        self.groups = groups
        self.mlps = mlps
        self.tasks = tasks
        self.features = groups.features
        self.data = groups.features.config.child("data_config")
        self.sampler = self.data.one_of(SAMPLERS)
        self.tzrec_names = {recmill_name: name for name, recmill_name in self.features.names.items()}
        self.tower_features: dict[str, list[str]] = {"user": [], "item": []}
        """Each tower's features, by recmill's names."""

    def convert(self) -> Spec:
        """Returns the model's options. The other sections, and the id features that they need, go to `tasks`."""
        model = self.model
        sampler = self.sampler
        spec: Spec = {"type": RETRIEVAL_TYPES[model.name]} | (
            self._tdm() if model.name == "tdm" else self._two_towers()
        )
        for side, names in self.tower_features.items():
            if not names:
                raise model.error(f"no feature of the {side} is carried over, and its tower needs one.")
        unencoded = self.groups.used_features - self.groups.encoder_features
        if model.name in ("mind", "tdm") and any("sequence" in self.features.specs.get(name, ()) for name in unencoded):
            spec["encoder"] = {"type": "pooling"}

        item = self._ensure_id_feature("item", sampler.text("item_id_field") if sampler else self._likeliest_item())
        user = (
            self._ensure_id_feature("user", sampler.text("user_id_field"))
            if sampler and sampler.has("user_id_field")
            else None
        )
        negatives = convert_negatives(model, sampler)
        if sampler and sampler.name.startswith("hard") and (hard := hard_negatives(sampler)):
            negatives["hard"] = hard
        others = {
            side: [name for name in names if name not in (user, item)] for side, names in self.tower_features.items()
        }
        retrieval = {"user": user, "features": others["user"], "negatives": negatives, "k": self._recall_cutoffs()}
        self.tasks.sections = {
            "catalogue": {"item": item, "features": others["item"]},
            "retrieval": {key: value for key, value in retrieval.items() if value},
        }
        self.data.add_note(
            "Only rows whose first label is 1 are positives. TorchEasyRec takes every row.", "label_fields"
        )
        added = {
            side: self.tower_features[side]
            for side, name in (("user", user), ("item", item))
            if name in self.tasks.added_features
        }
        return spec | {"groups": spec.get("groups", {}) | added}

    def _add_to_tower(self, side: str, members: list[str]) -> None:
        for member in members:
            sequence = self.groups.sequences.get(member, {"features": [member]})
            self.tower_features[side] = list(
                dict.fromkeys(self.tower_features[side] + sequence["features"] + sequence.get("query", []))
            )

    def _two_towers(self) -> Spec:
        model = self.model
        towers = {side: self.model.child(f"{side}_tower") for side in self.tower_features}
        spec = self._mind(towers["user"]) if model.name == "mind" else {}
        for side, tower in towers.items():
            self._add_to_tower(side, self.groups.read_group(tower.text("input")))
        if model.name == "dat":
            spec |= self._dat(towers)
        spec |= commonest_setting(
            "hidden",
            list(towers.values()),
            lambda tower: self.mlps.sizes(tower, "concat_mlp" if tower.has("history_input") else "mlp"),
        )
        if width := model.integer("output_dim"):
            spec["output_dim"] = width
        elif spec["hidden"]:
            model.add_note("The last hidden layer is the output, and has no activation.", "output_dim")
            *spec["hidden"], spec["output_dim"] = spec["hidden"]
        model.add_note("A tower has a linear path beside its hidden layers.")
        user_tables, item_tables = (
            {self._table_name(name) for name in names} for names in self.tower_features.values()
        )
        if user_tables & item_tables and model.name != "dssm_v2":
            model.add_note("Features of one embedding_name can share a table across the towers, as in dssm_v2.")
        default_similarity = "COSINE" if model.name == "mind" else "INNER_PRODUCT"
        similarity = _SIMILARITIES[model.enum("similarity", _SIMILARITIES, default_similarity)]
        return spec | {"similarity": similarity, "temperature": model.number("temperature", 1)}

    def _mind(self, tower: Message) -> Spec:
        """Returns MIND's options. It puts the history first among the user's features, where the model expects it."""
        history = self.groups.read_sequence_group(
            tower.text("history_input"), tower.child("capsule_config"), "capsules"
        )
        if not history:
            raise tower.error("no sequence of the history is carried over, and mind needs one.", "history_input")
        self._add_to_tower("user", history)
        for name in filter(tower.has, ("user_mlp", "hist_seq_mlp")):
            tower.add_note("The user's tower is one MLP, which reads an interest beside the other features.", name)
        if tower.enum("user_seq_combine", ("CONCAT", "SUM"), "SUM") == "SUM" and len(self.tower_features["user"]) > 1:
            tower.add_note("A step's features are concatenated, as with CONCAT.", "user_seq_combine")
        return {"sharpness": self.model.number("simi_pow", 10)}

    def _dat(self, towers: dict[str, Message]) -> Spec:
        spec: Spec = {"groups": {}}
        for side, tower in towers.items():
            augment_features = self.groups.read_group(tower.text("augment_input"))
            if extra_features := [name for name in augment_features if name not in self.tower_features[side]]:
                tower.add_note(f"The tower also reads {', '.join(extra_features)} directly.", "augment_input")
            self._add_to_tower(side, augment_features)
            spec["groups"][f"{side}_augment"] = ids = [name for name in augment_features if self._table_size(name)]
            if ids != augment_features or not ids:
                reason = (
                    "A sequence cannot have an augmented vector. This group's other id features have "
                    "them, or else the tower's first."
                )
                tower.add_note(reason, "augment_input")
            spec[f"{side}_mimic"] = self.model.number(f"amm_{side[0]}_weight", 0.5)
        self.model.add_note(
            "An augmented vector is the sum of one vector for each id, and is not normalized. Its loss "
            "is a mean over the rows, so the mimic weights may need other values."
        )
        return spec

    def _tdm(self) -> Spec:
        """Returns TDM's options. TorchEasyRec's TDM has no towers, so item features are those that the sampler sets."""
        if not self.sampler:
            raise self.data.error("tdm needs a tdm_sampler, which tells the item's columns from the user's.")
        item_columns = {self.sampler.text("item_id_field"), *self.sampler.texts("attr_fields")}
        attention = self.model.child("multiwindow_din")
        user_features = []
        attention.discard(
            "A node attends to all steps of the history by their inner products with it, without windows."
        )
        for name in sorted(self.groups.by_name, key=lambda group: not self._is_history(group)):
            user_features += (
                self.groups.read_sequence_group(name, attention, "steps")
                if self._is_history(name)
                else self.groups.read_group(name)
            )
        self._add_to_tower("user", user_features)
        for name in dict.fromkeys([*self.tower_features["user"], *self.features.stored(self._used_features())]):
            columns = self.features.columns(self.tzrec_names[name])
            if columns & item_columns and name in self.tower_features["user"]:
                self.tower_features["user"].remove(name)
            if columns <= item_columns:
                self.tower_features["item"].append(name)
            elif columns & item_columns:
                self._drop_cross_feature(name)
            else:
                self._add_to_tower("user", [name])
        self.model.add_note("The final layers read the user's vector and the node's vector, not their features.")
        return {"scorer": self.mlps.sizes(self.model, "final")} | tree_options(self.sampler)

    def _is_history(self, group: str) -> bool:
        return self.groups.by_name[group].find_values("group_type")[-1:] == ["SEQUENCE"]

    def _used_features(self) -> list[str]:
        return [name for name in self.features.specs if name in self.groups.used_features]

    def _drop_cross_feature(self, name: str) -> None:
        feature = self.features.declared[self.tzrec_names[name]].message
        if self.tzrec_names[name] in self.groups.encoder_features:
            raise feature.error("a history cannot read the item's columns in recmill. Take it out of its group.")
        feature.add_note("It reads both the user and the item, and a tower can read only one of them.")
        self.groups.used_features.remove(self.tzrec_names[name])

    def _table_name(self, name: str) -> str:
        embedding_names = self.features.declared[self.tzrec_names[name]].message.find_values("embedding_name")
        return embedding_names[-1] if embedding_names else f"{self.tzrec_names[name]}_emb"

    def _table_size(self, name: str) -> int:
        """The size of a feature's table, and 0 for numbers and sequences."""
        spec = self.features.specs.get(self.tzrec_names.get(name, ""))
        if not spec or "sequence" in spec:
            return 0
        return parse_feature(spec).table_rows or 0

    def _plain_ids(self, side: str) -> dict[str, str]:
        """A tower's unweighted id features by their columns, the largest table first."""
        by_column: dict[str, str] = {}
        for name in sorted(filter(self._table_size, self.tower_features[side]), key=self._table_size, reverse=True):
            spec = self.features.specs[self.tzrec_names[name]]
            if spec["type"] == "id" and not {"weighted", "boundaries"} & spec.keys():
                by_column.setdefault(spec["input"], name)
        return {
            column: name
            for column, name in by_column.items()
            if column in self.features.columns(self.tzrec_names[name])
        }

    def _likeliest_item(self) -> str:
        if not (column := next(iter(self._plain_ids("item")), None)):
            raise self.model.error("recmill needs the item's id. Add an id_feature of it to the item's group.")
        self.model.add_note(f"No sampler names the item's id. It is taken to be {column}, which has the largest table.")
        return column

    def _ensure_id_feature(self, side: str, column: str) -> str:
        """Returns the id feature of the user or item, after adding it or giving it a ZCH table if need be."""
        specs = self.features.specs
        name = self._plain_ids(side).get(column)
        if not name:
            name = unused_name(f"{column}_id", [*self.tzrec_names, *self.tasks.labels.values()])
            self.tasks.added_features[name] = {"type": "id", "input": column, "zch": {"size": _ROWS_OF_AN_ADDED_ID}}
            (self.sampler or self.model).add_note(f"{name} is added to tell {side}s apart, and no tower reads it.")
            return name
        if specs[self.tzrec_names[name]].pop("separator", None):
            self.features.declared[self.tzrec_names[name]].message.add_note(f"A cell is one {side}, and is not split.")
        sharing = [
            other
            for other in self._used_features()
            if self._table_name(self.features.names[other]) == self._table_name(name)
        ]
        self.features.convert_to_zch(self.tzrec_names[name], sharing, f"The {side}'s id needs a ZCH table")
        return name

    def _recall_cutoffs(self) -> list[int]:
        """The k of each recall metric. Other metrics and losses get notes."""
        config = self.groups.model
        cutoffs = set()
        config.mark_read("num_class")
        for entry in config.children("losses"):
            if self.model.name == "tdm" or not (loss := entry.one_of(["softmax_cross_entropy"])):
                entry.discard("The loss is a softmax over the chosen item or node and its negatives.")
            elif loss.number("label_smoothing", 0):
                loss.add_note("A retrieval model's loss is not smoothed.", "label_smoothing")
        for entry in config.children("metrics"):
            if metric := entry.one_of(["recall_at_k"]):
                cutoffs.add(metric.integer("top_k", 5))
                metric.add_note("recmill's recall is among all items, not among the drawn ones, so it is lower.")
            else:
                entry.discard("recmill does not report this metric for a retrieval model.")
        return sorted(cutoffs)
