"""The promotion gate's decisions, as pure functions of evaluation results. Each returns its reasons as sentences.

`usual_auc` is what the pipeline's models reach on sound data, or None if that is not known yet.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from trainer.config.sections.promote import PromoteSpec, Rule
from trainer.evaluation.baselines import ConstantBaseline
from trainer.evaluation.result import DayScore, EvalResult
from trainer.metrics.names import higher_is_better
from trainer.metrics.top_k import is_top_k

SIGMAS = 3
"""How many standard errors make a difference clear."""
MIN_LOG_LIKELIHOOD_RATIO = SIGMAS**2 / 2
"""The log-likelihood ratio that corresponds to `SIGMAS` standard deviations."""
RARE_ROWS = 30
"""A task after the first is not judged if it has fewer rows outside its most common label."""
MAX_LOSS_RATIO = 1.25
"""How many times a constant's loss a task after the first may have."""


def objections(
    rules: PromoteSpec, challenger: EvalResult, champion: EvalResult | None, usual_auc: float | None = None
) -> list[str]:
    """Returns every reason not to promote the challenger, given both models' results on the same rows."""
    if challenger.judged_rows < rules.min_rows:
        return [f"it has {challenger.judged_rows:,} rows to be judged on, under promote.min_rows ({rules.min_rows:,})"]
    if not challenger.rows:
        return []
    if challenger.main_metric not in challenger.metrics:
        problem = "do not include both labels" if challenger.main_metric == "auc" else "have no labels"
        return [f"the holdout rows that no model has trained on {problem}"]
    if champion and near_chance(rules, usual_auc, champion.overall, challenger.overall):
        auc = champion.metrics["auc"]
        return [f"even the champion is near chance on these rows (AUC {auc:.4f}), so the data may be broken"]
    reasons = list(_bound_violations(rules, challenger))
    if rules.requires_skill:
        reasons += _baseline_failures(rules, challenger)
    if champion:
        reasons += _regressions(rules, challenger, champion)
        for index, rule in enumerate(rules.rules):
            reasons += [f"{reason} (promote.rules.{index})" for reason in _rule_violations(rule, challenger, champion)]
    return reasons


def near_chance(rules: PromoteSpec, usual_auc: float | None, *scores: DayScore) -> bool:
    """Returns whether no model's AUC on some rows is clearly over 0.5. The bar is at most halfway to `usual_auc`."""
    aucs = [score.auc for score in scores if score.auc is not None]
    if rules.chance_margin is None or not aucs:
        return False
    margin = rules.chance_margin
    if usual_auc is not None:
        margin = min(max(margin, SIGMAS * scores[0].standard_error), (usual_auc - 0.5) / 2)
    return max(aucs) < 0.5 + margin


def why_broken(
    rules: PromoteSpec, usual_auc: float | None, score: DayScore, *other_scores: DayScore, who: str = "the champion"
) -> str | None:
    """Returns why a day is broken, or None. `score` and `usual_auc` belong to the model that `who` names.

    Every model must be near chance on the day. Since a broken day stops training, the drop must also be significant.
    """
    if usual_auc is None or score.auc is None or not near_chance(rules, usual_auc, score, *other_scores):
        return None
    if usual_auc - score.auc <= SIGMAS * score.standard_error:
        return None
    return (
        f"{who} has an AUC of {score.auc:.3f} on it, and {usual_auc:.3f} elsewhere, so its labels or features are wrong"
    )


def changed_score(challenger: Mapping[str, str], champion: Mapping[str, str]) -> str | None:
    """Returns how the challenger drops or redefines a score column that clients read from the champion, or None.

    Each argument says what each of that model's score columns predicts.
    """
    for name, subject in champion.items():
        if name not in challenger:
            return f"it lacks the champion's {name}"
        if challenger[name] != subject:
            return f"its {name} is of {challenger[name]}, and the champion's of {subject}, so they cannot be compared"
    return None


def weak_task_warnings(challenger: EvalResult) -> list[str]:
    """Returns a warning for each task after the first whose scores are no better than a constant."""
    return [
        f"task {task} does not beat a constant score: {_describe_losses(baseline)}"
        for task, baseline in challenger.constants.items()
        if baseline is not challenger.main_constant and baseline.loss >= baseline.constant_loss > 0
    ]


def display_name(metric: str) -> str:
    """Returns a metric's name as it is written in messages."""
    return "AUC" if metric == "auc" else metric


def _is_rare(result: EvalResult, task: str) -> bool:
    return task in result.constants and result.constants[task].minority_rows < RARE_ROWS


def _bound_violations(rules: PromoteSpec, challenger: EvalResult) -> Iterator[str]:
    metric = challenger.main_metric
    value = challenger.metrics[metric]
    if metric == "auc" and value < rules.min_auc:
        yield f"AUC {value:.4f} is under promote.min_auc ({rules.min_auc})"
    if metric == "auc" and rules.calibration:
        ratio = challenger.metrics["calibration"]
        if not rules.calibration[0] <= ratio <= rules.calibration[1]:
            yield f"calibration {ratio:.3f} is outside promote.calibration {list(rules.calibration)}"
    if is_top_k(metric) and value <= rules.min_recall:
        yield f"{metric} {value:.4f} is not over promote.min_recall ({rules.min_recall})"


def _baseline_failures(rules: PromoteSpec, challenger: EvalResult) -> Iterator[str]:
    """The main task must clearly beat its baseline. The others may be weak or rare, and must only not be far worse."""
    metric, popularity, main_constant = challenger.main_metric, challenger.popularity, challenger.main_constant
    value = challenger.metrics[metric]
    if popularity and popularity.z_score <= SIGMAS:
        yield (
            f"it does not clearly beat recommending the most popular items: {metric} is {value:.4f} against their "
            f"{popularity.recall:.4f}, on {popularity.queries:,} queries"
        )
    if main_constant and metric == "auc":
        min_auc = 0.5 + max(rules.chance_margin or 0, SIGMAS * challenger.overall.standard_error)
        if value < min_auc:
            yield (
                f"it does not clearly beat chance: its AUC is {value:.4f}, and {main_constant.rows:,} rows with "
                f"{challenger.overall.positives:,} positives need at least {min_auc:.4f}"
            )
        elif not main_constant.loss < main_constant.constant_loss:
            yield f"it does not beat a constant score: {_describe_losses(main_constant)}"
    elif main_constant and not main_constant.log_likelihood_ratio > MIN_LOG_LIKELIHOOD_RATIO:
        yield f"it does not clearly beat a constant score: {_describe_losses(main_constant)}"
    for task, baseline in challenger.constants.items():
        far_worse = baseline.loss > MAX_LOSS_RATIO * baseline.constant_loss > 0
        beyond_chance = baseline.log_likelihood_ratio < -MIN_LOG_LIKELIHOOD_RATIO
        if baseline is not main_constant and far_worse and beyond_chance and not _is_rare(challenger, task):
            yield f"its task {task} is far worse than a constant score: {_describe_losses(baseline)}"


def _describe_losses(baseline: ConstantBaseline) -> str:
    losses = f"{baseline.loss:.4f} against the constant's {baseline.constant_loss:.4f}"
    return f"{baseline.loss_name} is {losses}, on {baseline.rows:,} rows"


def _regressions(rules: PromoteSpec, challenger: EvalResult, champion: EvalResult) -> Iterator[str]:
    """Compares the main task, and each later one that both models have, unless it is rare or has a rule of its own."""
    metric = challenger.main_metric
    yield from _regression(rules, display_name(metric), metric, challenger.metrics[metric], champion.metrics[metric])
    with_rules = {rule.metric for rule in rules.rules if not rule.slice}
    for task, (metric, new) in list(challenger.main_metrics.items())[1:]:
        if _is_rare(challenger, task) or f"{metric}/{task}" in with_rules:
            continue
        champion_metric, old = champion.main_metrics.get(task, ("", None))
        if champion_metric == metric and new is not None and old is not None:
            yield from _regression(rules, f"{display_name(metric)} of {task}", metric, new, old)


def _regression(rules: PromoteSpec, title: str, metric: str, new: float, old: float) -> Iterator[str]:
    comparison = f"{title} {new:.4f} against the champion's {old:.4f}"
    if metric == "auc" and old - new > rules.max_auc_drop:
        yield f"{comparison} breaks promote.max_auc_drop ({rules.max_auc_drop})"
    if is_top_k(metric) and new < old * (1 - rules.max_recall_drop):
        yield f"{comparison} breaks promote.max_recall_drop ({rules.max_recall_drop})"
    if not higher_is_better(metric) and new > old * (1 + rules.max_loss_rise):
        yield f"{comparison} breaks promote.max_loss_rise ({rules.max_loss_rise})"


def _rule_violations(rule: Rule, challenger: EvalResult, champion: EvalResult) -> Iterator[str]:
    """Applies one of the user's `promote.rules`, to all rows or to each value of its slice."""
    plain_metric, _, task = rule.metric.partition("/")
    if task and task not in champion.main_metrics:
        return  # the task is new, so there is nothing to compare it with
    champion_metric = rule.metric if len(champion.main_metrics) > 1 else plain_metric
    cases: dict[str, tuple[Mapping[str, Any], Mapping[str, Any]]] = {"": (challenger.metrics, champion.metrics)}
    if rule.slice:
        new_slices, old_slices = challenger.slices[rule.slice], champion.slices[rule.slice]
        large_enough = [value for value, metrics in new_slices.items() if metrics["rows"] >= rule.min_rows]
        cases = {
            f" where {rule.slice} is {value}": (new_slices.get(value, {}), old_slices.get(value, {}))
            for value in (large_enough if rule.value is None else [rule.value])
        }
    for where, (new, old) in cases.items():
        if rule.metric not in new or champion_metric not in old:
            if not rule.slice or rule.value is not None:
                yield f"these rows give no {rule.metric}{where}"
            continue
        gain = (new[rule.metric] - old[champion_metric]) * (1 if higher_is_better(rule.metric) else -1)
        if gain < rule.least_gain:
            limit = f"loses over {rule.max_loss}" if rule.min_gain is None else f"gains under {rule.min_gain}"
            comparison = f"{new[rule.metric]:.4f} against the champion's {old[champion_metric]:.4f}"
            yield f"{rule.metric}{where} is {comparison}, which {limit}"
