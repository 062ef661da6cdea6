"""The gate's decisions, as pure functions of figures."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainer.config.sections.promote import PromoteSpec, Rule
from trainer.evaluation.baselines import ConstantBaseline
from trainer.evaluation.result import DayScore, EvalResult
from trainer.metrics.names import higher_is_better
from trainer.metrics.top_k import is_top_k

SIGMAS = 3
LEAST_LOG_LIKELIHOOD_RATIO = SIGMAS**2 / 2
RARE_ROWS = 30
"""A task after the first is not judged if it has fewer rows outside its most common label."""
MOST_LOSS_RATIO = 1.25
"""How many times a constant's loss a task after the first may have."""


def is_rare(result: EvalResult, task: str) -> bool:
    """Whether a task has too few rows outside its most common label to be judged."""
    return task in result.constants and result.constants[task].minority_rows < RARE_ROWS


def near_chance(rules: PromoteSpec, usual: float | None, *scores: DayScore) -> bool:
    """Whether no model does better than chance could. The line is at most halfway to the champion's `usual` AUC."""
    aucs = [score.auc for score in scores if score.auc is not None]
    if rules.chance_margin is None or not aucs:
        return False
    margin = max(rules.chance_margin, SIGMAS * scores[0].standard_error)
    return max(aucs) < 0.5 + (rules.chance_margin if usual is None else min(margin, (usual - 0.5) / 2))


def why_broken(
    rules: PromoteSpec, usual: float | None, champion: DayScore, *others: DayScore, who: str = "the champion"
) -> str | None:
    """A day counts as broken only if it has rows enough to tell, as that holds training."""
    if usual is None or champion.auc is None or not near_chance(rules, usual, champion, *others):
        return None
    if usual - champion.auc <= SIGMAS * champion.standard_error:
        return None
    return (
        f"{who} has an AUC of {champion.auc:.3f} on it, and {usual:.3f} elsewhere, so its labels or features are wrong"
    )


def changed_score(challenger: Mapping[str, str], champion: Mapping[str, str]) -> str | None:
    """Each has what its scores predict. Clients read the champion's, so none may go, or come to mean another thing."""
    for name, subject in champion.items():
        if name not in challenger:
            return f"it lacks the champion's {name}"
        if challenger[name] != subject:
            return f"its {name} is of {challenger[name]}, and the champion's of {subject}, so they cannot be compared"
    return None


def objections(
    rules: PromoteSpec, challenger: EvalResult, champion: EvalResult | None, usual: float | None = None
) -> list[str]:
    """None if the challenger is to be promoted."""
    if (rows := challenger.judged_rows) < rules.min_rows:
        return [f"it has {rows:,} rows to be judged on, under promote.min_rows ({rules.min_rows:,})"]
    if not challenger.rows:
        return []
    if (lead := challenger.main_metric) not in challenger.metrics:
        problem = "do not include both labels" if lead == "auc" else "have no labels"
        return [f"the holdout rows that no model has trained on {problem}"]
    if champion and near_chance(rules, usual, champion.overall, challenger.overall):
        theirs = champion.metrics["auc"]
        return [f"even the champion is near chance on these rows (AUC {theirs:.4f}), so the data may be broken"]
    found = list(_out_of_bounds(rules, challenger.metrics)) if lead == "auc" else []
    if is_top_k(lead) and challenger.metrics[lead] <= rules.min_recall:
        found.append(f"{lead} {challenger.metrics[lead]:.4f} is not over promote.min_recall ({rules.min_recall})")
    if rules.requires_skill:
        found += _baseline_faults(rules, challenger)
    if champion:
        found += _setback(rules, "", lead, challenger.metrics[lead], champion.metrics[lead])
        ruled = {rule.metric for rule in rules.rules if not rule.slice}
        for task, (metric, ours) in list(challenger.main_metrics.items())[1:]:
            if is_rare(challenger, task):
                continue
            alike, before = champion.main_metrics.get(task, ("", None))
            if alike == metric and ours is not None and before is not None and f"{metric}/{task}" not in ruled:
                found += _setback(rules, f" of {task}", metric, ours, before)
        for number, rule in enumerate(rules.rules):
            found += [f"{fault} (promote.rules.{number})" for fault in _faults(rule, challenger, champion)]
    return found


def _baseline_faults(rules: PromoteSpec, challenger: EvalResult) -> Iterator[str]:
    """The main task must clearly beat its baseline. The others may be weak or rare, and must only not be far worse."""
    lead, popularity, main = challenger.main_metric, challenger.popularity, challenger.main_constant
    value = challenger.metrics[lead]
    if popularity and popularity.z_score <= SIGMAS:
        yield (
            f"it does not clearly beat recommending the most popular items: {lead} is {value:.4f} against their "
            f"{popularity.recall:.4f}, on {popularity.queries:,} queries"
        )
    if main and lead == "auc":
        least = 0.5 + max(rules.chance_margin or 0, SIGMAS * challenger.overall.standard_error)
        if value < least:
            yield (
                f"it does not clearly beat chance: its AUC is {value:.4f}, and {main.rows:,} rows with "
                f"{challenger.overall.positives:,} positives call for {least:.4f}"
            )
        elif not main.loss < main.constant_loss:
            yield f"it does not beat a constant score: {_against_constant(main)}"
    elif main and not main.log_likelihood_ratio > LEAST_LOG_LIKELIHOOD_RATIO:
        yield f"it does not clearly beat a constant score: {_against_constant(main)}"
    for task, constant in challenger.constants.items():
        far_worse = constant.loss > MOST_LOSS_RATIO * constant.constant_loss > 0
        beyond_chance = constant.log_likelihood_ratio < -LEAST_LOG_LIKELIHOOD_RATIO
        if constant is not main and far_worse and beyond_chance and not is_rare(challenger, task):
            yield f"its task {task} is far worse than a constant score: {_against_constant(constant)}"


def weak_tasks(challenger: EvalResult) -> list[str]:
    """What to tell of the tasks after the first whose scores are no better than a constant, but were let through."""
    return [
        f"task {task} does not beat a constant score: {_against_constant(constant)}"
        for task, constant in challenger.constants.items()
        if constant is not challenger.main_constant and constant.loss >= constant.constant_loss > 0
    ]


def _against_constant(found: ConstantBaseline) -> str:
    losses = f"{found.loss:.4f} against the constant's {found.constant_loss:.4f}"
    return f"{found.loss_name} is {losses}, on {found.rows:,} rows"


def _out_of_bounds(rules: PromoteSpec, metrics: Mapping[str, float]) -> Iterator[str]:
    if metrics["auc"] < rules.min_auc:
        yield f"AUC {metrics['auc']:.4f} is under promote.min_auc ({rules.min_auc})"
    if rules.calibration and not rules.calibration[0] <= (ratio := metrics["calibration"]) <= rules.calibration[1]:
        yield f"calibration {ratio:.3f} is outside promote.calibration {list(rules.calibration)}"


def _setback(rules: PromoteSpec, whose: str, metric: str, ours: float, theirs: float) -> Iterator[str]:
    both = f"{spelt(metric)}{whose} {ours:.4f} against the champion's {theirs:.4f}"
    if metric == "auc" and theirs - ours > rules.max_auc_drop:
        yield f"{both} breaks promote.max_auc_drop ({rules.max_auc_drop})"
    if is_top_k(metric) and ours < theirs * (1 - rules.max_recall_drop):
        yield f"{both} breaks promote.max_recall_drop ({rules.max_recall_drop})"
    if not higher_is_better(metric) and ours > theirs * (1 + rules.max_loss_rise):
        yield f"{both} breaks promote.max_loss_rise ({rules.max_loss_rise})"


def spelt(metric: str) -> str:
    return "AUC" if metric == "auc" else metric


def _faults(rule: Rule, challenger: EvalResult, champion: EvalResult) -> Iterator[str]:
    if (task := rule.metric.partition("/")[2]) and task not in champion.main_metrics:
        return  # the task is new, so there is nothing to hold it against
    of_champion = rule.metric if len(champion.main_metrics) > 1 else rule.metric.partition("/")[0]
    cases: dict[str, tuple[Mapping[str, Any], Mapping[str, Any]]] = {"": (challenger.metrics, champion.metrics)}
    if rule.slice:
        ours, theirs = challenger.slices[rule.slice], champion.slices[rule.slice]
        values = (
            [rule.value] if rule.value is not None else [v for v, own in ours.items() if own["rows"] >= rule.min_rows]
        )
        cases = {f" where {rule.slice} is {value}": (ours.get(value, {}), theirs.get(value, {})) for value in values}
    for where, (new, old) in cases.items():
        if rule.metric not in new or of_champion not in old:
            if not rule.slice or rule.value is not None:
                yield f"these rows give no {rule.metric}{where}"
            continue
        gain = (new[rule.metric] - old[of_champion]) * (1 if higher_is_better(rule.metric) else -1)
        if gain < rule.least_gain:
            limit = f"loses over {rule.max_loss}" if rule.min_gain is None else f"gains under {rule.min_gain}"
            both = f"{new[rule.metric]:.4f} against the champion's {old[of_champion]:.4f}"
            yield f"{rule.metric}{where} is {both}, which {limit}"
