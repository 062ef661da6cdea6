"""`recmill forget`: takes ids out of the store, the checkpoints, the stream's files and the champion."""

from collections import Counter
from contextlib import nullcontext
from typing import Any

from features.runtime.console import plural, say, warn
from features.runtime.errors import RecmillError
from features.store.maintenance.writer_lease import hold_writer_lease
from features.store.store import Store
from features.store.suppression import SuppressionList
from recmill import environment
from recmill.id_files import read_ids
from trainer.checkpoint.records import newest_checkpoints
from trainer.config.pipeline import Pipeline


def forget(
    pipeline: Pipeline,
    feature: str,
    ids_file: str,
    dry_run: bool = False,
    master: str = "local[*]",
    verbose: bool = False,
) -> dict[str, Any]:
    data, store = pipeline.data, Store(pipeline.data.store)
    if data.built_by:
        raise RecmillError(
            f"With features_from, {data.name} may not change the store. Run recmill forget on {data.built_by}'s file, "
            "and then recmill promote on this one, which cleans its champion."
        )
    environment.require_everything()
    from spark_jobs.forgetting.id_usage import IdUsage
    from spark_jobs.forgetting.job import ForgetJob
    from spark_jobs.runtime.session import job_settings, launched_session
    from trainer.forgetting.checkpoints import clean_checkpoints

    column = IdUsage.from_feature(data, feature, list(store.manifests().values())).column
    ids = read_ids(ids_file, [column, feature], column in data.source.normalize_ids)
    with nullcontext() if dry_run else hold_writer_lease(store.root, "forget") as claim:
        say(f"Looking for {plural(len(ids), 'id')} of {feature} in {store.root}.")
        with launched_session(master, verbose, "recmill forget") as spark, job_settings(spark, data.source.timezone):
            suppression, strangers = (job := ForgetJob(spark, data, store, claim)).run(feature, ids)
        removed = job.removed + Counter({"vectors in checkpoints": clean_checkpoints(store, suppression, dry_run)})
        remains = ["the dense weights, and other ids' vectors, which learnt from their rows too", *job.remains]
        remains += _in_the_stream(pipeline, suppression, removed, dry_run)
        champion, older, kept = _champion(pipeline, suppression, dry_run)
        if claim:
            suppression.finish(store.root)

    if older:
        remains.append(f"older versions ({', '.join(map(str, older))}), until gc expires them by retention.versions")
    if kept:
        remains.append(f"of those, gc spares {', '.join(map(str, kept))} for an alias or for promote.keep_champions")
    remains += _of_killed_jobs(pipeline, store)
    checkpoints = newest_checkpoints(store)
    remains += [
        f"the versions of {name}, whose champion its next recmill promote cleans, and any stream.folder of its own"
        for name in checkpoints
        if name != data.name
    ]
    remains.append("the source's own files, and any exports and scores that were written elsewhere")
    for name in (name for name, own in checkpoints.items() if own.progress and removed["rows"] and not dry_run):
        warn(f"{name} is in the midst of a job. Rows have moved, so it may repeat or miss some when it goes on.")
    if strangers:
        warn(f"{strangers:,} of these ids had no rows and no map entry. If they should have, check their spelling.")
    listed = "".join(f"\n  {count:,} {what}" for what, count in (+removed).items())
    say(f"{'Would remove' if dry_run else 'Removed'}:{listed}" if listed else "The store has nothing of theirs.")
    say(f"What {'would remain' if dry_run else 'remains'}:" + "".join(f"\n  {own}" for own in remains))
    return {
        "ids": len(ids),
        "not_found": strangers,
        "removed": {what.replace(" ", "_"): count for what, count in (+removed).items()},
        "champion": champion,
        "older_versions": older,
        "remains": remains,
    }


def _champion(
    pipeline: Pipeline, suppression: SuppressionList, dry_run: bool
) -> tuple[int | None, list[int], list[int]]:
    """The champion from now on, the versions that still have the ids, and those of them that gc would keep."""
    from trainer.forgetting.versions import is_clean
    from trainer.gate.champions import protected, set_champion
    from trainer.tracking.registry import Registry

    registry = Registry(pipeline)
    if (champion := registry.champion()) and not dry_run:
        champion = set_champion(pipeline, champion)
        say(f"Version {champion.number} is the champion.")
    older = [own.number for own in registry.versions() if dry_run or not is_clean(own, suppression)]
    kept = {own.number for own in protected(pipeline) if own != champion}.intersection(older)
    return champion.number if champion else None, sorted(older), sorted(kept)


def _of_killed_jobs(pipeline: Pipeline, store: Store) -> list[str]:
    """What a job that lives would have too, so that only a person can tell whether it may go."""
    from trainer.forgetting.checkpoints import unfinished_checkpoints
    from trainer.tracking.registry import Registry

    found = [f"the checkpoint {folder}, which is unfinished" for folder in unfinished_checkpoints(store)]
    found += [f"MLflow's logged model {own}, which is no version" for own in Registry(pipeline).unregistered()]
    return [f"{own}: delete its files, unless a job is writing them" for own in found]


def _in_the_stream(pipeline: Pipeline, suppression: SuppressionList, removed: Counter[str], dry_run: bool) -> list[str]:
    from trainer.stream.base import stream_root
    from trainer.stream.rejects import clean_rejects

    try:
        folder = stream_root(pipeline).parent
    except RecmillError:  # there can be none
        return []
    names, remains = {pipeline.data.name, *newest_checkpoints(Store(pipeline.data.store))}, []
    for root in (folder / name for name in sorted(names) if (folder / name).exists()):
        try:
            with nullcontext() if dry_run else hold_writer_lease(root, "forget"):
                removed["rows of rejects"] += clean_rejects(root, suppression, dry_run)
                if not dry_run:
                    (root / "checkpoints").remove()
        except RecmillError:
            remains.append(f"the files of the stream in {root}, until it has begun again, as a running one soon does")
    return remains
