"""All that a stream carries from chunk to chunk, from the daily model or from its own checkpoint."""

from dataclasses import dataclass
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import safetensors.numpy

from features.columns.arrays import split_by_group
from features.columns.days import day_from_number, day_numbers, day_to_number
from features.columns.times import SECOND
from features.store.manifest import TIME
from features.store.zch_maps import MapFiles
from trainer.checkpoint import restore
from trainer.checkpoint.writer import CheckpointWriter
from trainer.config.sections.stream import StreamSpec
from trainer.config.segments import TrainedDay
from trainer.distributed.ranks import Ranks
from trainer.embeddings.planning import plan_tables, show_plan
from trainer.export.state_files import parquet_bytes
from trainer.planning.plan import new_model
from trainer.serving.scorer import Scorer
from trainer.serving.stored.export import Export
from trainer.step.devices import machine_of
from trainer.step.train_step import TrainStep
from trainer.stream.admission import Admission
from trainer.stream.base import Base
from trainer.stream.dead_letter import Reject
from trainer.stream.deduplication import SeenEventIds
from trainer.stream.featurizer import StreamFeaturizer
from trainer.stream.judge import Judge
from trainer.stream.merging import Chunk
from trainer.stream.model import StreamedModel
from trainer.stream.point_in_time import StreamFeatureState, load_feature_states
from trainer.stream.progress import DELIVERED_FILE, PROGRESS_FILE, WINDOW_FILE, StreamCheckpoint, StreamProgress
from trainer.stream.side_tables import SideTableCache


@dataclass
class StreamState:
    base: Base
    progress: StreamProgress
    computer: StreamFeaturizer
    model: StreamedModel
    judge: Judge | None

    @classmethod
    def of(
        cls,
        base: Base,
        spec: StreamSpec,
        progress: StreamProgress,
        saved: StreamCheckpoint | None,
        ranks: Ranks,
        export: Export | None,
    ) -> "StreamState":
        """Only the first rank is given the daily model's `export`."""
        origin, data, zone = base.origin, base.origin.pipeline.data, base.origin.pipeline.data.source.timezone
        network, machine, lateness = (
            new_model(origin.pipeline),
            machine_of(ranks),
            int(spec.lateness_minutes * 60 * SECOND),
        )
        show_plan(
            plan := ranks.run_on_rank0(lambda: plan_tables(data, network.table_dim, origin.pipeline.train, machine)),
            None,
        )
        learner = TrainStep(origin.pipeline, network, plan, ranks)
        restore.resume(
            learner, saved.folder if saved else origin.folder, saved.record if saved else origin.checkpoint, {}
        )
        for table in learner.tables.values():
            table.end_epochs()

        kept = {name: saved.arrays(f"stream-{name}.safetensors") for name in data.tables} if saved else {}
        mapped, admissions = origin.manifests.get(origin.checkpoint.map_day), {}
        for name, own in data.zch_tables().items():
            stored = MapFiles(origin.store.root, name), mapped.maps.get(name) if mapped else None
            admissions[name] = (
                Admission.of_saved(own, zone, kept[name])
                if saved
                else Admission.of_model(own, zone, learner.tables.maps[name].owners, base.since, *stored)
            )
        if saved:
            events = {name: saved.table(f"past-{name}.parquet") for name in data.point_in_time}
            past = {
                k: StreamFeatureState(own, zone, lateness, events[k], *progress.past[k])
                for k, own in data.point_in_time.items()
            }
        else:
            last = origin.manifests.get(max(origin.checkpoint.seen_days))
            past = load_feature_states(data.point_in_time, origin.store, last, base.since, zone, lateness)

        sides = SideTableCache(data, origin.store, origin.state_manifest, ranks.run_on_rank0)
        delivered = SeenEventIds(saved.table(DELIVERED_FILE) if saved else None)
        computer = StreamFeaturizer(origin.pipeline, sides, past, base.suppression, delivered)
        model = StreamedModel(learner, admissions, {name: own["changed"] for name, own in kept.items()})
        judge = Judge(base, Scorer(export), spec, saved.table(WINDOW_FILE) if saved else None) if export else None
        ranks.all_gather(None)  # the next checkpoint may remove the one that a slower rank is still reading
        return cls(base, progress, computer, model, judge)

    def take_in(self, chunk: Chunk) -> list[Reject]:
        """Events that the daily model has learnt are passed over, as are those of broken or excluded days."""
        progress, zone = self.progress, self.computer.data.source.timezone
        rejects, by_day = list(chunk.rejects), dict[int, list[pa.Table]]()
        for table in chunk.tables:
            times, days = table[TIME].to_numpy(), day_numbers(table[TIME], zone).to_numpy()
            new = np.flatnonzero(
                (times >= self.base.since) & ~np.isin(days, list(map(day_to_number, self.base.bad_days)))
            )
            progress.counts["passed_over"] += len(table) - len(new)
            for number, rows in split_by_group(new, days[new]):
                by_day.setdefault(number, []).append(table.take(rows))
        progress.reach([table[TIME].to_numpy() for own in by_day.values() for table in own])
        today = day_from_number(day_numbers(pa.array([progress.time]), zone)[0].as_py())
        for number, tables in sorted(by_day.items()):
            if (stored := self.computer.rows(tables, day_from_number(number), rejects)) is not None:
                self._learn(stored, day_from_number(number), today, rejects)
        progress.counts["messages"] += chunk.messages
        progress.counts["rejected"] += len(rejects)
        for name in list(self.computer.counts):
            progress.counts[name] += self.computer.counts.pop(name)
        return rejects

    def _learn(self, rows: pa.Table, day: date, today: date, rejects: list[Reject]) -> None:
        learnt, outputs = self.model.learn(rows, min(day, today), rejects)
        self.progress.counts["trained_rows"] += len(learnt)
        self.progress.days = sorted({*self.progress.days, day})
        if self.judge and len(learnt):
            self.judge.add(learnt, outputs)

    def save(self, writer: CheckpointWriter, run_id: str | None) -> None:
        """All is copied before training goes on."""
        progress, daily, past, files = self.progress, self.base.origin.checkpoint, self.computer.past, {}
        if self.judge:
            progress.past = {name: (len(own.settled), own.horizon) for name, own in past.items()}
            files = {
                PROGRESS_FILE: partial(bytes, progress.encode()),
                WINDOW_FILE: partial(parquet_bytes, self.judge.window),
            }
            files[DELIVERED_FILE] = partial(parquet_bytes, self.computer.delivered.events)
            files |= {f"past-{name}.parquet": partial(parquet_bytes, own.events) for name, own in past.items()}
            for name in self.model.marks:
                arrays = own.saved() if (own := self.model.admissions.get(name)) else {}
                arrays |= {"changed": self.model.changed(name)}
                files[f"stream-{name}.safetensors"] = partial(safetensors.numpy.save, arrays)
        inherited = daily.inherited | dict.fromkeys(progress.days, TrainedDay("stream"))
        changes: dict[str, object] = {
            "inherited": inherited,
            "trained": daily.started_days,
            "progress": None,
            "abandoned": [],
            "run_id": run_id,
        }
        writer.save(daily.model_copy(update=changes), extra_files=files)
