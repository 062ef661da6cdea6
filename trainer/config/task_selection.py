"""Works out a model's tasks from the pipeline file, and checks what other sections ask of them."""

from features.config.pipeline import DataPipeline
from features.runtime.errors import RecmillError, did_you_mean
from trainer.config.sections.model import ModelSpec
from trainer.config.sections.tasks import METRICS, TaskSpec
from trainer.config.sections.train import MetricsSpec
from trainer.config.stored_columns import stored_column
from trainer.config.tasks import Task, Tasks


def tasks_of(model: ModelSpec, data: DataPipeline, learnable: list[str], group_by: str | None, file: str) -> Tasks:
    """Those of `model.tasks`, or one for `model.label`, or else one for each label that is `learnable`."""
    specs = model.tasks or dict.fromkeys([model.label] if model.label else learnable, TaskSpec())
    if not any(spec.weight for spec in specs.values()):
        raise RecmillError(f"{file}: model.tasks: every weight is 0.")
    found = []
    for name, spec in specs.items():
        key, label, loss = f"{file}: model.tasks.{name}", spec.label or name, spec.loss or model.loss
        if label not in data.labels:
            where = key if model.tasks else f"{file}: model.label"
            raise RecmillError(f'{where}: no label "{label}". {did_you_mean(label, data.labels, "labels")}')
        if loss.type == "jrc":
            where = f"{key}.loss" if spec.loss else f"{file}: model.loss"
            if not (session := loss.session or group_by):
                raise RecmillError(f"{where}: jrc needs `session`, the id within which rows are ranked, such as user.")
            loss = loss.model_copy(update={"session": stored_column(data, session, f"{where}.session", "id")})
        for metric in (each for each in spec.metrics or () if each not in METRICS[loss.kind]):
            hint = did_you_mean(metric, METRICS[loss.kind], "metrics of such a task")
            raise RecmillError(f'{key}.metrics: no metric "{metric}". {hint}')
        if spec.space in data.stored:
            raise RecmillError(
                f"{key}.space: {spec.space} is a feature, whose normalizer or default could hide its zeros. Name a "
                "label, or a column of source.keep."
            )
        if spec.space == label and loss.kind == "binary":
            raise RecmillError(f"{key}.space: with its own label as its space, it would see only positives.")
        found.append(
            Task(
                name=name,
                label=label,
                loss=loss,
                weight=spec.weight,
                min_weight=spec.weight / 2 if spec.min_weight is None else spec.min_weight,
                space=spec.space and stored_column(data, spec.space, f"{key}.space", "number"),
                sample_weight=spec.sample_weight
                and stored_column(data, spec.sample_weight, f"{key}.sample_weight", "number"),
                metrics=spec.metrics,
            )
        )
    waits = [sorted(data.outcomes.keys() & {own.label, own.space, own.sample_weight}) for own in found]
    return Tasks([own.model_copy(update={"waits": waits[n]}) for n, own in enumerate(found)] if any(waits) else found)


def check_metric(name: str, tasks: Tasks, wanted: MetricsSpec, where: str) -> None:
    """Raises unless scoring gives a metric of that name."""
    metric, _, of = name.partition("/")
    if of and len(tasks) == 1:
        raise RecmillError(f"{where}: the model has one task, so write just {metric}.")
    if not (task := next((each for each in tasks if each.name == of), None) if of else tasks.main):
        raise RecmillError(f'{where}: no task "{of}". {did_you_mean(of, tasks.outputs, "tasks")}')
    if metric not in (known := task.reported if of else METRICS[task.loss.kind]):
        raise RecmillError(f"{where}: task {task.name} has no {metric}. It has {', '.join(known)}.")
    group, target = wanted.group_by, wanted.target or task.loss.kind == "number"
    if not {"gauc": group, "xauc": target, "grouped_xauc": group and target}.get(metric, True):
        raise RecmillError(f"{where}: {metric} needs metrics.group_by or metrics.target.")
