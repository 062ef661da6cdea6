"""Converts what a TorchEasyRec model learns and reports: labels, losses, sample weights and metrics."""

from dataclasses import dataclass, field

from features.runtime.errors import did_you_mean, excerpt
from recmill.drafting.tzrec.feature_configs.feature_list import FeatureList, unused_name
from recmill.drafting.tzrec.message import Message
from recmill.drafting.tzrec.pipeline_text import Spec

_LOSSES = ("binary_cross_entropy", "softmax_cross_entropy", "l2_loss", "jrc_loss", "binary_focal_loss")
_ERROR_METRICS = ("mean_absolute_error", "mean_squared_error")
_METRICS_BY_TASK_KIND = {
    "binary": ("auc", "grouped_auc", "accuracy", "normalized_entropy", *_ERROR_METRICS),
    "classes": ("accuracy",),
    "number": ("xauc", "grouped_xauc", *_ERROR_METRICS),
}
UNSCALED_WEIGHTS = "Sample weights are not divided by their batch's mean. Bring their mean to about 1."


@dataclass
class TaskConverter:
    """Converts a model's tasks, and collects the other sections of the pipeline file that they need."""

    features: FeatureList
    labels: dict[str, str]
    """recmill's name for each of label_fields."""
    weights: list[str]
    metrics: Spec = field(default_factory=dict)
    """The `metrics:` section."""
    sections: Spec = field(default_factory=dict)
    """A retrieval model's `catalogue:` and `retrieval:`."""
    added_features: Spec = field(default_factory=dict)
    """The features that `sections` need, and that the configuration lacks."""

    def convert_single_task(self, model: Message) -> Spec:
        """The `label` and `loss` keys of a model without task towers."""
        loss = self._loss(model)
        return {"label": next(iter(self.labels.values()))} | ({"loss": loss} if loss else {})

    def convert_task_towers(self, model: Message, towers: list[Message]) -> Spec:
        """The `tasks` key, with a task for each tower. The nth tower's default label is the nth label."""
        pareto = model.flag("use_pareto_loss_weight")
        task_specs = {}
        model.mark_read("num_class")  # each tower has its own
        for tower, default_label in zip(towers, [*self.labels, *[None] * len(towers)], strict=False):
            if (name := unused_name(tower.text("tower_name"), ())) in task_specs:
                raise tower.error(f"there is a tower {excerpt(name)} already.")
            task_specs[name] = self._task(tower, self._label(tower, "label_name", default_label), pareto)
        return {"tasks": task_specs} | ({"task_weights": "pareto"} if pareto else {})

    def _label(self, tower: Message, name: str, default: str | None = None) -> str:
        if (label := tower.text(name, default)) not in self.labels:
            raise tower.error(
                f"{excerpt(label)} is not in label_fields. {did_you_mean(label, self.labels, 'labels')}", name
            )
        return self.labels[label]

    def _task(self, tower: Message, label: str, pareto: bool) -> Spec:
        task: Spec = {"label": label} | ({"loss": loss} if (loss := self._loss(tower)) else {})
        weight = tower.number("weight", 1)
        min_weight = tower.number("pareto_min_loss_weight", 0)
        if weight != 1:
            task |= {"weight": weight}
        if pareto:
            task["min_weight"] = min(min_weight, weight)
            tower.add_note("recmill computes Pareto weights by a different method.", "pareto_min_loss_weight")
        if column := tower.text("sample_weight_name", ""):
            if column not in self.weights:
                raise tower.error(f"{excerpt(column)} is not in sample_weight_fields.", "sample_weight_name")
            task["sample_weight"] = self.labels.get(column, column)
            tower.add_note(UNSCALED_WEIGHTS, "sample_weight_name")
        weight_in_space = tower.number("in_task_space_weight", 1)
        weight_outside = tower.number("out_task_space_weight", 1)
        if tower.has(name := "task_space_indicator_label"):
            space = self._label(tower, name)
            if weight_in_space and not weight_outside:
                task["space"] = space
                tower.add_note(
                    "Rows outside the space are left out of this task's metrics too, not only its loss.", name
                )
                tower.add_note(
                    "Its loss is a mean over all rows. For the same effect, divide `weight` by the share "
                    "of rows in the space.",
                    name,
                )
            elif weight_in_space != weight_outside:
                tower.add_note(
                    "recmill's spaces have no partial weights, so all rows count. Use a sample_weight.", name
                )
        return task

    def _loss(self, task_config: Message) -> Spec:
        """The task's `loss`, empty for plain binary cross entropy. It converts the task's metrics too."""
        spec = Spec()
        classes = task_config.integer("num_class", 1)
        has_loss = False
        for entry in task_config.children("losses"):
            loss = entry.one_of(_LOSSES)
            if has_loss or loss is None:
                entry.discard("A task has one loss." if has_loss else "recmill has no such loss.")
            else:
                entry.accept_defaults(weight=1)
                spec = self._loss_options(loss, classes)
                has_loss = True
        kind = "number" if spec.get("type") == "l2" else "classes" if spec.get("classes", 2) > 2 else "binary"
        for entry in task_config.children("metrics"):
            if metric := entry.one_of(_METRICS_BY_TASK_KIND[kind]):
                self._metric(metric)
            else:
                entry.discard("recmill does not report this metric for such a task.")
        return spec

    def _loss_options(self, loss: Message, classes: int) -> Spec:
        smoothing = {"label_smoothing": share} if (share := loss.number("label_smoothing", 0)) else {}
        if loss.name == "binary_cross_entropy":
            return {"type": loss.name} | smoothing if smoothing else {}
        if loss.name == "softmax_cross_entropy":
            return {"type": loss.name, "classes": max(2, classes)} | smoothing
        if loss.name == "binary_focal_loss":
            return {"type": "focal", "gamma": loss.number("gamma", 2), "alpha": loss.number("alpha", 0.5)}
        if loss.name == "l2_loss":
            return {"type": "l2"}
        if session := self.features.group_key(loss.text("session_name")):
            return {"type": "jrc", "session": session, "alpha": loss.number("alpha", 0.5)}
        loss.discard("Its session gives no exact id, so the loss is binary cross entropy.")
        return {}

    def _metric(self, metric: Message) -> None:
        if metric.name == "accuracy":
            metric.accept_defaults(threshold=0.5, top_k=1)
        if not metric.name.startswith("grouped"):
            return
        if (key := self.features.group_key(metric.text("grouping_key"))) is None:
            metric.discard(
                "Its key gives no exact id. Put its column in source.keep, and name that in metrics.group_by."
            )
        elif self.metrics.setdefault("group_by", key) != key:
            metric.discard("A pipeline has one metrics.group_by, and an earlier metric has set it.")
        elif metric.name == "grouped_auc":
            metric.add_note("recmill's gauc weighs each group by its rows.")
