"""Decides whether the newest version becomes the champion."""

from dataclasses import dataclass
from typing import Any

from features.console import say
from features.errors import RecmillError
from features.store import Store
from trainer.evaluation import score_stored
from trainer.export.origin import lacking
from trainer.segments import untrained
from trainer.serving.scorer import Scorer
from trainer.settings import MetricColumns, Pipeline, PromoteSpec
from trainer.tracking.registry import Registry


@dataclass(frozen=True)
class Verdict:
    promoted: bool
    reason: str
    auc: float | None = None
    champion_auc: float | None = None


def judge(rules: PromoteSpec, challenger: float | None, champion: float | None) -> Verdict:
    """From the AUC of each on the same rows."""
    if challenger is None:
        return Verdict(False, "the holdout rows that no model has trained on do not include both labels")
    if challenger < rules.min_auc:
        promoted, reason = False, f"is under promote.min_auc ({rules.min_auc})"
    elif champion is None:
        promoted, reason = True, "passes, and there was no champion"
    elif champion - challenger > rules.max_auc_drop:
        promoted, reason = (
            False,
            f"against the champion's {champion:.4f} breaks promote.max_auc_drop ({rules.max_auc_drop})",
        )
    else:
        promoted, reason = True, f"against the last champion's {champion:.4f} on the same rows"
    return Verdict(promoted, f"AUC {challenger:.4f} {reason}", challenger, champion)


def promote(pipeline: Pipeline, force: bool = False) -> dict[str, Any]:
    registry, name = Registry(pipeline), pipeline.data.name
    newest, champion = registry.newest(), registry.champion()
    if newest is None:
        raise RecmillError(f"{name} has no versions yet. Train one with recmill train or recmill run.")
    if newest == champion:
        verdict = Verdict(False, "it is the champion already")
        say(f"Version {newest.number} is the champion already.")
    else:
        scorers = (registry.scorer(version) for version in (newest, champion) if version)
        verdict = Verdict(True, "by --force") if force else _contest(pipeline, *scorers)
        registry.record_verdict(newest, verdict.promoted, verdict.reason)
        if verdict.promoted:
            champion = newest
            say(f"Version {newest.number} is now the champion: {verdict.reason}.")
        else:
            say(f"Version {newest.number} was not promoted: {verdict.reason}. recmill promote --force overrides this.")
    return {"version": newest.number, "champion": champion and champion.number} | vars(verdict)


def _contest(pipeline: Pipeline, challenger: Scorer, champion: Scorer | None = None) -> Verdict:
    """Both score the challenger's holdout, less what the champion was trained on, each through its own maps."""
    store = Store(pipeline.data.store)
    manifests = store.manifests()
    segments = untrained(challenger.record.holdout, champion.record.trained if champion else {})
    if not segments:
        return Verdict(False, "it has no holdout rows that are new to the champion too (see train.holdout)")
    for role, scorer in (("its", challenger), ("the champion's", champion)):
        if scorer and (changes := lacking(scorer.record, segments, manifests)):
            return Verdict(
                False, f"the store's holdout no longer has {role} {', '.join(changes)}, so it cannot be judged"
            )
    scored = (s and score_stored(s, store, manifests, segments, MetricColumns()) for s in (challenger, champion))
    return judge(pipeline.promote, *(each["metrics"].get("auc") if each else None for each in scored))
