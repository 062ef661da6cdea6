"""Works out a model's tasks from the pipeline file, and checks the metrics that other sections ask of them."""

from features.config.pipeline import DataPipeline
from features.runtime.errors import RecmillError, did_you_mean
from trainer.config.sections.model import ModelSpec
from trainer.config.sections.tasks import TaskSpec
from trainer.config.sections.train import MetricsSpec
from trainer.config.stored_columns import stored_column
from trainer.config.tasks import Task, Tasks
from trainer.metrics.names import inputs_needed
from trainer.metrics.registry import registered_metrics


def tasks_of(model: ModelSpec, data: DataPipeline, learnable: list[str], group_by: str | None, file: str) -> Tasks:
    """Returns the tasks of `model.tasks`, or one for `model.label`, or else one for each `learnable` label."""
    specs = model.tasks or dict.fromkeys([model.label] if model.label else learnable, TaskSpec())
    if not any(spec.weight for spec in specs.values()):
        raise RecmillError(f"{file}: model.tasks: every weight is 0.")
    tasks = [_task(name, spec, model, data, group_by, file) for name, spec in specs.items()]
    outcomes = {
        task.name: sorted(data.outcomes.keys() & {task.label, task.space, task.sample_weight}) for task in tasks
    }
    if any(outcomes.values()):
        tasks = [task.model_copy(update={"waits": outcomes[task.name]}) for task in tasks]
    return Tasks(tasks)


def _task(name: str, spec: TaskSpec, model: ModelSpec, data: DataPipeline, group_by: str | None, file: str) -> Task:
    setting = f"{file}: model.tasks.{name}"
    label = spec.label or name
    loss = spec.loss or model.loss
    if label not in data.labels:
        where = setting if model.tasks else f"{file}: model.label"
        raise RecmillError(f'{where}: no label "{label}". {did_you_mean(label, data.labels, "labels")}')
    if "session" in loss.function_class.option_names():
        where = f"{setting}.loss" if spec.loss else f"{file}: model.loss"
        if not (session := loss.session or group_by):
            raise RecmillError(
                f"{where}: {loss.type} needs `session`, the id within which rows are ranked, such as user."
            )
        loss = loss.model_copy(update={"session": stored_column(data, session, f"{where}.session", "id")})
    known_metrics = registered_metrics(loss.kind)
    for metric in spec.metrics or ():
        if metric not in known_metrics:
            hint = did_you_mean(metric, known_metrics, "metrics of such a task")
            raise RecmillError(f'{setting}.metrics: no metric "{metric}". {hint}')
    if spec.space in data.stored:
        raise RecmillError(
            f"{setting}.space: {spec.space} is a feature, whose normalizer or default could hide its zeros. Name a "
            "label, or a column of source.keep."
        )
    if spec.space == label and loss.kind == "binary":
        raise RecmillError(
            f"{setting}.space: a task's label cannot be its space, or the task would see only positives."
        )
    return Task(
        name=name,
        label=label,
        loss=loss,
        weight=spec.weight,
        min_weight=spec.weight / 2 if spec.min_weight is None else spec.min_weight,
        space=spec.space and stored_column(data, spec.space, f"{setting}.space", "number"),
        sample_weight=spec.sample_weight
        and stored_column(data, spec.sample_weight, f"{setting}.sample_weight", "number"),
        metrics=spec.metrics,
    )


def check_metric(name: str, tasks: Tasks, spec: MetricsSpec, where: str) -> None:
    """Raises unless evaluating a ranker with these tasks gives a metric of this name."""
    metric, _, task_name = name.partition("/")
    if task_name and len(tasks) == 1:
        raise RecmillError(f"{where}: the model has one task, so write just {metric}.")
    task = next((task for task in tasks if task.name == task_name), None) if task_name else tasks.main
    if not task:
        raise RecmillError(f'{where}: no task "{task_name}". {did_you_mean(task_name, tasks.outputs, "tasks")}')
    known = task.reported_metrics if task_name else task.computed_metrics
    if metric not in known:
        raise RecmillError(f"{where}: task {task.name} has no {metric}. It has {', '.join(known)}.")
    if not task.metric_inputs(spec.group_by, spec.target).issuperset(inputs_needed(metric)):
        raise RecmillError(f"{where}: {metric} needs metrics.group_by or metrics.target.")
