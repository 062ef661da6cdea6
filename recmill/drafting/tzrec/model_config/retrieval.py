"""TorchEasyRec's retrieval models: their own options, and their two sides as `catalogue:` and `retrieval:`."""

from recmill.drafting.tzrec.feature_configs.encodings import Spec
from recmill.drafting.tzrec.feature_configs.feature_list import fresh_name
from recmill.drafting.tzrec.feature_configs.operators import checked
from recmill.drafting.tzrec.message import Message
from recmill.drafting.tzrec.model_config.groups import Groups
from recmill.drafting.tzrec.model_config.mlps import Layers, one_for_all
from recmill.drafting.tzrec.model_config.samplers import SAMPLERS, convert_negatives, hard_negatives, tree_options
from recmill.drafting.tzrec.model_config.tasks import Objectives

MATCHING = {"dssm": "dssm", "dssm_v2": "dssm", "dat": "dat", "mind": "mind", "tdm": "tdm"}
_SIMILARITIES = {"INNER_PRODUCT": "dot", "COSINE": "cosine"}
_ROWS_OF_AN_ADDED_ID = 2**20


class Matching:
    def __init__(self, model: Message, groups: Groups, layers: Layers, objectives: Objectives) -> None:
        self.model, self.groups, self.layers, self.objectives = model, groups, layers, objectives
        self.features, self.data = groups.features, groups.features.config.child("data_config")
        self.sampler = self.data.one_of(SAMPLERS)
        self.theirs = {ours: name for name, ours in self.features.names.items()}
        self.sides: dict[str, list[str]] = {"user": [], "item": []}
        """By recmill's names."""

    def convert(self) -> Spec:
        """The model's options. The other sections, and the ids that they add, go to `objectives`."""
        model, sampler = self.model, self.sampler
        spec: Spec = {"type": MATCHING[model.name]} | (self._tdm() if model.name == "tdm" else self._two_towers())
        for side in (side for side, own in self.sides.items() if not own):
            raise model.error(f"no feature of the {side} is carried over, and its tower needs one.")
        loose = self.groups.read - self.groups.stepped
        if model.name in ("mind", "tdm") and any("sequence" in self.features.specs.get(name, ()) for name in loose):
            spec["encoder"] = {"type": "pooling"}

        item = self._id("item", sampler.text("item_id_field") if sampler else self._likeliest_item())
        user = self._id("user", sampler.text("user_id_field")) if sampler and sampler.has("user_id_field") else None
        negatives = convert_negatives(model, sampler)
        if sampler and sampler.name.startswith("hard") and (hard := hard_negatives(sampler)):
            negatives["hard"] = hard
        others = {side: [name for name in own if name not in (user, item)] for side, own in self.sides.items()}
        retrieval = {"user": user, "features": others["user"], "negatives": negatives, "k": self._ks()}
        self.objectives.sections = {
            "catalogue": {"item": item, "features": others["item"]},
            "retrieval": {key: own for key, own in retrieval.items() if own},
        }
        self.data.note("Only rows whose first label is 1 are positives. TorchEasyRec takes every row.", "label_fields")
        added = {
            side: self.sides[side] for side, name in (("user", user), ("item", item)) if name in self.objectives.ids
        }
        return spec | {"groups": spec.get("groups", {}) | added}

    def _read(self, side: str, members: list[str]) -> None:
        for member in members:
            sequence = self.groups.sequences.get(member, {"features": [member]})
            self.sides[side] = list(dict.fromkeys(self.sides[side] + sequence["features"] + sequence.get("query", [])))

    def _two_towers(self) -> Spec:
        model, towers = self.model, {side: self.model.child(f"{side}_tower") for side in self.sides}
        spec = self._mind(towers["user"]) if model.name == "mind" else {}
        for side, tower in towers.items():
            self._read(side, self.groups.members(tower.text("input")))
        spec |= self._dat(towers) if model.name == "dat" else {}
        spec |= one_for_all(
            "hidden",
            list(towers.values()),
            lambda each: self.layers.of(each, "concat_mlp" if each.has("history_input") else "mlp"),
        )
        if width := model.count("output_dim"):
            spec["output_dim"] = width
        elif spec["hidden"]:
            model.note("The last hidden layer is the output, and has no activation.", "output_dim")
            *spec["hidden"], spec["output_dim"] = spec["hidden"]
        model.note("A tower has a linear path beside its hidden layers.")
        user, item = ({self._table(name) for name in own} for own in self.sides.values())
        if user & item and model.name != "dssm_v2":
            model.note("Features of one embedding_name can share a table across the towers, as in dssm_v2.")
        usual = "COSINE" if model.name == "mind" else "INNER_PRODUCT"
        similarity = _SIMILARITIES[model.word("similarity", _SIMILARITIES, usual)]
        return spec | {"similarity": similarity, "temperature": model.number("temperature", 1)}

    def _mind(self, tower: Message) -> Spec:
        """The history comes first among the user's features, which is where the model looks for it."""
        history = self.groups.encoded(tower.text("history_input"), tower.child("capsule_config"), "capsules")
        if not history:
            raise tower.error("no sequence of the history is carried over, and mind needs one.", "history_input")
        self._read("user", history)
        for name in filter(tower.has, ("user_mlp", "hist_seq_mlp")):
            tower.note("The user's tower is one MLP, which reads an interest beside the other features.", name)
        if tower.word("user_seq_combine", ("CONCAT", "SUM"), "SUM") == "SUM" and self.sides["user"][1:]:
            tower.note("A step's features lie side by side, as with CONCAT.", "user_seq_combine")
        return {"sharpness": self.model.number("simi_pow", 10)}

    def _dat(self, towers: dict[str, Message]) -> Spec:
        spec: Spec = {"groups": {}}
        for side, tower in towers.items():
            given = self.groups.members(tower.text("augment_input"))
            if new := [name for name in given if name not in self.sides[side]]:
                tower.note(f"The tower also reads {', '.join(new)} directly.", "augment_input")
            self._read(side, given)
            spec["groups"][f"{side}_augment"] = ids = [name for name in given if self._rows(name)]
            if ids != given or not ids:
                reason = (
                    "Only ids that are no sequence have augmented vectors: this group's, or else the tower's first."
                )
                tower.note(reason, "augment_input")
            spec[f"{side}_mimic"] = self.model.number(f"amm_{side[0]}_weight", 0.5)
        self.model.note(
            "An augmented vector is the sum of its ids' own, and is not normalized. Its loss is a mean over the rows, "
            "so the mimic weights may need other values."
        )
        return spec

    def _tdm(self) -> Spec:
        """TorchEasyRec's has no towers. The item's features are those that its sampler replaces."""
        if not self.sampler:
            raise self.data.error("tdm needs a tdm_sampler, which tells the item's columns from the user's.")
        of_items = {self.sampler.text("item_id_field"), *self.sampler.texts("attr_fields")}
        unit, found = self.model.child("multiwindow_din"), []
        unit.drop("A node attends to all steps of the history by their inner products with it, without windows.")
        for name in sorted(self.groups.all, key=lambda each: not self._is_history(each)):
            found += self.groups.encoded(name, unit, "steps") if self._is_history(name) else self.groups.members(name)
        self._read("user", found)
        for name in dict.fromkeys([*self.sides["user"], *self.features.stored(self._all_read())]):
            columns = self.features.columns(self.theirs[name])
            if columns & of_items and name in self.sides["user"]:
                self.sides["user"].remove(name)
            if columns <= of_items:
                self.sides["item"].append(name)
            elif columns & of_items:
                self._leave_out(name)
            else:
                self._read("user", [name])
        self.model.note("The final layers read a vector of the user's and one of the node's, not their features.")
        return {"scorer": self.layers.of(self.model, "final")} | tree_options(self.sampler)

    def _is_history(self, group: str) -> bool:
        return self.groups.all[group].peek("group_type")[-1:] == ["SEQUENCE"]

    def _all_read(self) -> list[str]:
        return [name for name in self.features.specs if name in self.groups.read]

    def _leave_out(self, name: str) -> None:
        feature = self.features.declared[self.theirs[name]].message
        if self.theirs[name] in self.groups.stepped:
            raise feature.error("a history cannot read the item's columns in recmill. Take it out of its group.")
        feature.note("It reads both the user and the item, and a tower sees one side alone.")
        self.groups.read.remove(self.theirs[name])

    def _table(self, name: str) -> str:
        given = self.features.declared[self.theirs[name]].message.peek("embedding_name")
        return given[-1] if given else f"{self.theirs[name]}_emb"

    def _rows(self, name: str) -> int:
        """Of its table, and 0 for numbers and sequences."""
        spec = self.features.specs.get(self.theirs.get(name, ""))
        return checked(spec).table_rows or 0 if spec and "sequence" not in spec else 0

    def _plain_ids(self, side: str) -> dict[str, str]:
        """By their columns, the largest table first."""
        found: dict[str, str] = {}
        for name in sorted(filter(self._rows, self.sides[side]), key=self._rows, reverse=True):
            spec = self.features.specs[self.theirs[name]]
            if spec["type"] == "id" and not {"weighted", "boundaries"} & spec.keys():
                found.setdefault(spec["input"], name)
        return {column: name for column, name in found.items() if column in self.features.columns(self.theirs[name])}

    def _likeliest_item(self) -> str:
        if not (column := next(iter(self._plain_ids("item")), None)):
            raise self.model.error("recmill needs the item's id. Add an id_feature of it to the item's group.")
        self.model.note(f"No sampler names the item's id. It is taken to be {column}, which has the largest table.")
        return column

    def _id(self, side: str, column: str) -> str:
        """The feature that tells which item or user a row has. It needs a ZCH table."""
        specs, name = self.features.specs, self._plain_ids(side).get(column)
        if not name:
            name = fresh_name(f"{column}_id", [*self.theirs, *self.objectives.labels.values()])
            self.objectives.ids[name] = {"type": "id", "input": column, "zch": {"size": _ROWS_OF_AN_ADDED_ID}}
            (self.sampler or self.model).note(f"{name} is added to tell {side}s apart, and no tower reads it.")
            return name
        if specs[self.theirs[name]].pop("separator", None):
            self.features.declared[self.theirs[name]].message.note(f"A cell is one {side}, and is not split.")
        sharing = [own for own in self._all_read() if self._table(self.features.names[own]) == self._table(name)]
        self.features.give_zch(self.theirs[name], sharing, f"The {side}'s id needs a ZCH table")
        return name

    def _ks(self) -> list[int]:
        config, found = self.groups.model, set()
        config.settle("num_class")
        for entry in config.children("losses"):
            if self.model.name == "tdm" or not (loss := entry.one_of(["softmax_cross_entropy"])):
                entry.drop("The loss is a softmax over the chosen item or node and its negatives.")
            elif loss.number("label_smoothing", 0):
                loss.note("A retrieval model's loss is not smoothed.", "label_smoothing")
        for entry in config.children("metrics"):
            if metric := entry.one_of(["recall_at_k"]):
                found.add(metric.count("top_k", 5))
                metric.note("recmill's recall is among all items, not among the drawn ones, so it is lower.")
            else:
                entry.drop("recmill does not report this metric for a retrieval model.")
        return sorted(found)
