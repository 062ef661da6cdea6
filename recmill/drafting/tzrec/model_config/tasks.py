"""What the model learns, and how it is judged: labels, losses, weights and metrics."""

from dataclasses import dataclass, field

from features.runtime.errors import did_you_mean, excerpt
from recmill.drafting.tzrec.feature_configs.encodings import Spec
from recmill.drafting.tzrec.feature_configs.feature_list import FeatureList, fresh_name
from recmill.drafting.tzrec.message import Message

_LOSSES = ("binary_cross_entropy", "softmax_cross_entropy", "l2_loss", "jrc_loss", "binary_focal_loss")
_OF_ANY_SCORE = ("mean_absolute_error", "mean_squared_error")
_REPORTED = {
    "binary": ("auc", "grouped_auc", "accuracy", "normalized_entropy", *_OF_ANY_SCORE),
    "classes": ("accuracy",),
    "number": ("xauc", "grouped_xauc", *_OF_ANY_SCORE),
}
UNSCALED_WEIGHTS = "Sample weights are not divided by their batch's mean. Bring their mean to about 1."


@dataclass
class Objectives:
    features: FeatureList
    labels: dict[str, str]
    """recmill's name for each of label_fields."""
    weights: list[str]
    metrics: Spec = field(default_factory=dict)
    """The `metrics:` section."""
    sections: Spec = field(default_factory=dict)
    """A retrieval model's `catalogue:` and `retrieval:`."""
    ids: Spec = field(default_factory=dict)
    """The features that those need, and the configuration lacks."""

    def single(self, model: Message) -> Spec:
        loss = self._loss(model)
        return {"label": next(iter(self.labels.values()))} | ({"loss": loss} if loss else {})

    def several(self, model: Message, towers: list[Message]) -> Spec:
        pareto, tasks = model.flag("use_pareto_loss_weight"), {}
        model.settle("num_class")  # each tower has its own
        for tower, by_order in zip(towers, [*self.labels, *[None] * len(towers)], strict=False):
            if (name := fresh_name(tower.text("tower_name"), ())) in tasks:
                raise tower.error(f"there is a tower {excerpt(name)} already.")
            tasks[name] = self._task(tower, self._label(tower, "label_name", by_order), pareto)
        return {"tasks": tasks} | ({"task_weights": "pareto"} if pareto else {})

    def _label(self, tower: Message, name: str, default: str | None = None) -> str:
        if (label := tower.text(name, default)) not in self.labels:
            raise tower.error(
                f"{excerpt(label)} is not in label_fields. {did_you_mean(label, self.labels, 'labels')}", name
            )
        return self.labels[label]

    def _task(self, tower: Message, label: str, pareto: bool) -> Spec:
        task: Spec = {"label": label} | ({"loss": loss} if (loss := self._loss(tower)) else {})
        weight, least = tower.number("weight", 1), tower.number("pareto_min_loss_weight", 0)
        task |= {"weight": weight} if weight != 1 else {}
        if pareto:
            task["min_weight"] = min(least, weight)
            tower.note("recmill finds Pareto weights in its own way.", "pareto_min_loss_weight")
        if column := tower.text("sample_weight_name", ""):
            if column not in self.weights:
                raise tower.error(f"{excerpt(column)} is not in sample_weight_fields.", "sample_weight_name")
            task["sample_weight"] = self.labels.get(column, column)
            tower.note(UNSCALED_WEIGHTS, "sample_weight_name")
        inside, outside = tower.number("in_task_space_weight", 1), tower.number("out_task_space_weight", 1)
        if tower.has(name := "task_space_indicator_label"):
            space = self._label(tower, name)
            if inside and not outside:
                task["space"] = space
                tower.note("Rows outside the space are left out of this task's metrics too, not only its loss.", name)
                tower.note(
                    "Its loss is a mean over all rows. For the same pull, divide `weight` by the space's share.", name
                )
            elif inside != outside:
                tower.note("A row counts wholly or not at all, so all rows count. Use a sample_weight.", name)
        return task

    def _loss(self, holder: Message) -> Spec:
        """Empty for plain binary cross entropy."""
        spec, classes, found = Spec(), holder.count("num_class", 1), False
        for entry in holder.children("losses"):
            loss = entry.one_of(_LOSSES)
            if found or loss is None:
                entry.drop("A task has one loss." if found else "recmill has no such loss.")
            else:
                entry.usual(weight=1)
                spec, found = self._options(loss, classes), True
        kind = "number" if spec.get("type") == "l2" else "classes" if spec.get("classes", 2) > 2 else "binary"
        for entry in holder.children("metrics"):
            if metric := entry.one_of(_REPORTED[kind]):
                self._metric(metric)
            else:
                entry.drop("recmill does not report this metric for such a task.")
        return spec

    def _options(self, loss: Message, classes: int) -> Spec:
        smoothing = {"label_smoothing": share} if (share := loss.number("label_smoothing", 0)) else {}
        if loss.name == "binary_cross_entropy":
            return smoothing and {"type": loss.name} | smoothing
        if loss.name == "softmax_cross_entropy":
            return {"type": loss.name, "classes": max(2, classes)} | smoothing
        if loss.name == "binary_focal_loss":
            return {"type": "focal", "gamma": loss.number("gamma", 2), "alpha": loss.number("alpha", 0.5)}
        if loss.name == "l2_loss":
            return {"type": "l2"}
        if session := self.features.key(loss.text("session_name")):
            return {"type": "jrc", "session": session, "alpha": loss.number("alpha", 0.5)}
        loss.drop("Its session gives no exact id, so the loss is binary cross entropy.")
        return {}

    def _metric(self, metric: Message) -> None:
        if metric.name == "accuracy":
            metric.usual(threshold=0.5, top_k=1)
        if not metric.name.startswith("grouped"):
            return
        if (key := self.features.key(metric.text("grouping_key"))) is None:
            metric.drop("Its key gives no exact id. Put its column in source.keep, and name that in metrics.group_by.")
        elif self.metrics.setdefault("group_by", key) != key:
            metric.drop("A pipeline has one metrics.group_by, and an earlier metric has set it.")
        elif metric.name == "grouped_auc":
            metric.note("recmill's gauc weighs each group by its rows.")
