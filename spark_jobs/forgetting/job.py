"""Forgets ids in the store. The list is written first, and every later step follows from it, so any can be repeated."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from features.columns.hashing import hash_composite_ids, hash_texts
from features.columns.times import describe_days
from features.config.pipeline import DataPipeline
from features.runtime.console import say
from features.runtime.errors import RecmillError
from features.store.maintenance import orphan_files
from features.store.maintenance.ownership import require_same_source
from features.store.maintenance.writer_lease import WriterLease
from features.store.manifest import Manifest
from features.store.store import Store
from features.store.suppression import NO_KEYS, SuppressionList, SuppressionScope
from spark_jobs.feature_job.inputs import JobInputs
from spark_jobs.forgetting.composite_keys import joint_keys
from spark_jobs.forgetting.id_usage import IdUsage
from spark_jobs.forgetting.in_place_files import recount_scores, siftings
from spark_jobs.forgetting.partitions import Found, PartitionCleaner
from spark_jobs.forgetting.state import Area, Link, StateCleaner, by_layout, part_figures, recounted, renamed
from spark_jobs.runtime import tasks
from spark_jobs.stages.column_statistics import combine_columns

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class ForgetJob:
    """Without a claim it only counts."""

    spark: SparkSession
    pipeline: DataPipeline
    store: Store
    claim: WriterLease | None
    removed: Counter[str] = field(default_factory=Counter)
    remains: list[str] = field(default_factory=list)

    def run(self, name: str, ids: pa.Array) -> tuple[SuppressionList, int]:
        """Gives the list, and how many of the ids had no trace in rows or maps."""
        self.stored = self.store.manifests()
        require_same_source(self.pipeline, self.stored)
        reach, keys, before = (
            IdUsage.of(self.pipeline, name, list(self.stored.values())),
            hash_texts(ids),
            SuppressionList.read(self.store.root),
        )
        more: dict[SuppressionScope, np.ndarray] = {("id", name): keys, ("column", reach.column): keys}
        more |= {("table", self.pipeline.table_of(own)): keys for own in reach.holders}
        more |= {("past", own): hash_composite_ids([ids]) for own in reach.keyed(alone=True)}

        files = [(manifest, file) for manifest in self.stored.values() for file in manifest.files]
        cleaner = self._cleaner(
            before.with_keys(more), [self.pipeline.features[own].column(own) for own in reach.combos]
        )
        found = self._each(files, lambda own: cleaner.find(*own))
        for scope, own in self._derived(reach, keys, found):
            more[scope] = np.union1d(more.get(scope, NO_KEYS), own)
        if self.claim:
            self.claim.confirm()
        suppression = before.added(self.store.root, more) if self.claim else before.with_keys(more)

        changed, mapped = self._state(suppression)
        self._rows(suppression, found, changed)
        met = np.concatenate([mapped.get(("zch", self.pipeline.table_of(name)), NO_KEYS), *(own.ids for own in found)])
        if blind := [d for d, m in self.stored.items() if m.rows and not cleaner.finders.keys() & m.columns.keys()]:
            self.remains.append(f"their rows of {describe_days(blind)}, which was built without {name}")
        if reach.elsewhere:
            self.remains.append(
                f"these ids as the {' or '.join(reach.elsewhere)} of others' events, wherever a side table, the "
                "catalogue, source.keep, a combo or a point-in-time key has that column"
            )
        if reach.shared:
            self.remains.append(
                f"the rows and words of {', '.join(reach.shared)}, which have no ZCH table of their own"
            )
        return suppression, len(np.setdiff1d(keys, met))

    def _each(self, items: Sequence[Item], work: Callable[[Item], Result]) -> list[Result]:
        def run(number: int, item: Item) -> Iterator[pa.Table]:
            yield tasks.pickle_result((number, work(item)))

        count = max(self.spark.sparkContext.defaultParallelism, len(items) // 8)
        done = (
            dict(tasks.collect_results(tasks.map_items(self.spark, items, count, run, tasks.RESULT_SCHEMA)))
            if items
            else {}
        )
        return [done[number] for number in range(len(items))]

    def _cleaner(self, suppression: SuppressionList, gathered: list[str]) -> PartitionCleaner:
        finders = dict[str, np.ndarray]()
        for column, keys in suppression.columns(self.pipeline).items():
            finders |= {f"{name}__key": keys for name in IdUsage(self.pipeline, column).finders}
            finders |= {column: keys} if column in self.pipeline.source.keep else {}
        return PartitionCleaner(self.store, suppression, finders, gathered)

    def _derived(
        self, reach: IdUsage, ids: np.ndarray, found: list[Found]
    ) -> Iterator[tuple[SuppressionScope, np.ndarray]]:
        """The keys that are made of an id and something else."""
        pipeline, expired = self.pipeline, [day for day, own in self.stored.items() if own.expired_rows]
        for name in reach.combos:
            feature = pipeline.features[name]
            keys = np.concatenate([NO_KEYS, *(own.keys.get(feature.column(name), NO_KEYS) for own in found)])
            common = hash_texts(pa.array([feature.default_id])) if feature.default_id else NO_KEYS
            yield ("table", pipeline.table_of(name)), np.setdiff1d(keys, common)
        if reach.combos and expired:
            self.remains.append(f"any vectors of {', '.join(reach.combos)} that only days which gc has removed had")

        with_rows = {own.day for own in found if len(own.row_ids)}
        days = [day for day in self.stored if day in with_rows or day in expired or pipeline.source.samples]
        fit = max((own.fit for own in self.stored.values() if own.fit), default=None)
        for name in reach.keyed(alone=False):
            try:
                inputs, fitted = (
                    JobInputs(pipeline),
                    pipeline.with_fitted(self.store.fit(fit).values) if fit else pipeline,
                )
                inputs.suppression = SuppressionList()
                if self.claim:
                    inputs.land(self.spark, self.store.staging(self.claim.job))
                keys, gone = (
                    joint_keys(self.spark, inputs, fitted, name, reach.column, ids, days)
                    if inputs.listed
                    else (NO_KEYS, [])
                )
            except RecmillError as error:
                keys, gone = NO_KEYS, list(self.stored)
                say(f"The source cannot be read for {name}: {error}")
            if gone:
                self.remains.append(
                    f"their events of {describe_days(gone)} in {name}, under hashes that only the source could tell"
                )
            yield ("past", name), keys

    def _state(self, suppression: SuppressionList) -> tuple[dict[date, Manifest], dict[Area, np.ndarray]]:
        """Writes the chains anew. Gives the days as they are with those, and the keys that each area had."""
        pipeline, root = self.pipeline, self.store.root
        cleaner = StateCleaner(root, suppression, {name: pipeline.table_of(name) for name in pipeline.past})
        links = list(cleaner.links(self.stored))
        suspects, had, areas = (
            [own for own in links if cleaner.may_have_any(own[0])],
            dict[Area, np.ndarray](),
            set[Area](),
        )
        for (area, *_), (keys, changes) in zip(suspects, self._each(suspects, cleaner.find), strict=True):
            had[area] = np.union1d(had.get(area, NO_KEYS), keys)
            areas |= {area} if changes else set()
        for (kind, _), keys in had.items():
            self.removed["map entries" if kind == "zch" else "keys of carried state"] += len(keys)
        if not (self.claim and areas):
            return dict(self.stored), had

        for timeline in pipeline.timelines.values():  # its features must keep the same chain
            if areas & (own := {("past", name) for name in timeline.features}):
                areas |= own
        chosen: list[Link] = [link for link in links if link[0] in areas]
        old = sorted({name for _, name, _ in chosen})
        names = {name: f"{name[:10]}-{self.claim.job}{number:x}" for number, name in enumerate(old)}
        self.claim.untidy = True
        self._each(chosen, partial(cleaner.rewrite, names=names))
        changed = {day: renamed(manifest, areas, names) for day, manifest in self.stored.items()}
        units = [
            (table, part, records)
            for kind, table in sorted(areas)
            for layout, records in (by_layout(changed, table) if kind == "zch" else {}).items()
            for part in range(len(layout.parts))
        ]
        figures = dict[tuple[date, str], list[Any]]()
        for (table, *_), days in zip(units, self._each(units, lambda own: part_figures(root, *own)), strict=True):
            for day, own_figures in days.items():
                figures.setdefault((day, table), []).append(own_figures)
        for (day, table), parts in figures.items():
            changed[day].maps[table] = recounted(changed[day].maps[table], parts)
        return changed, had

    def _rows(self, suppression: SuppressionList, found: list[Found], changed: dict[date, Manifest]) -> None:
        """A day keeps its content's fingerprint, so that checkpoints and verdicts go on holding for it."""
        days = sorted({own.day for own in found if len(own.row_ids) or own.elsewhere})
        row_ids = {day: np.concatenate([own.row_ids for own in found if own.day == day]) for day in days}
        self.removed["rows"], claim = sum(map(len, row_ids.values())), self.claim
        others, dry_run = list(siftings(self.pipeline, self.store, self.stored, suppression, row_ids)), not claim
        for sifting, count in zip(others, self._each(others, lambda own: own(dry_run)), strict=True):
            self.removed[f"rows of {sifting.area}"] += count
        for staged in orphan_files.score_staging_folders(
            self.store.root / "scores"
        ):  # its files may be cut short, so all go
            self.removed["files of unfinished scoring jobs"] += len(staged.children())
            if claim:
                staged.remove()
        if not claim:
            return

        claim.untidy, cleaner, run = True, self._cleaner(suppression, []), f"{claim.job}0"
        files = [(self.stored[day], file) for day in days for file in self.stored[day].files]
        written = self._each(files, lambda own: cleaner.rewrite(*own, run))
        for day in days:
            left = [own for (manifest, _), own in zip(files, written, strict=True) if manifest.day == day and own]
            rows, columns = sum(sum(file.row_groups) for file, _ in left), combine_columns([own for _, own in left])
            nulls = {name: min(count, rows) for name, count in changed[day].nulls.items()}
            changes = {"files": [file for file, _ in left], "rows": rows, "columns": columns, "nulls": nulls}
            changed[day] = changed[day].model_copy(update=changes)
            recount_scores(self.store, changed[day])
        for day in (day for day in changed if changed[day] != self.stored[day]):
            claim.confirm()
            self.store.commit(manifest := changed[day].model_copy(update={"number": changed[day].number + 1}))
            self.store.sweep(manifest)
        claim.confirm()
        orphan_files.remove_files(self.store, orphan_files.find_orphans(self.store, self.store.manifests()))
        claim.untidy = False
