"""`recmill stream`: sets the stream up on the champion, and again whenever there is a new one."""

import math
from collections import Counter
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from features.columns.days import describe_days
from features.columns.times import to_datetime
from features.runtime.console import plural, say, warn
from features.runtime.errors import RecmillError
from features.store.maintenance.writer_lease import hold_writer_lease
from trainer.checkpoint.records import CheckpointRecords
from trainer.checkpoint.writer import CheckpointWriter
from trainer.config.pipeline import Pipeline
from trainer.config.sections.stream import StreamSpec
from trainer.distributed.process_group import join_ranks
from trainer.distributed.ranks import Ranks
from trainer.distributed.rendezvous import Rendezvous
from trainer.distributed.sigterm import on_sigterm
from trainer.serving.stored.deltas import remove_deltas
from trainer.serving.stored.export import Export
from trainer.step.devices import choose_device
from trainer.stream.base import Base, ChampionWatcher, find_base, stream_root
from trainer.stream.delta_publisher import DeltaPublisher
from trainer.stream.featurizer import require_plain_sql
from trainer.stream.feed import Feed
from trainer.stream.kafka import Topic
from trainer.stream.messages import Decoder
from trainer.stream.progress import COUNT_NAMES, StreamCheckpoint, StreamProgress, stream_checkpoints
from trainer.stream.rejects import RejectFiles, clean_rejects
from trainer.stream.reporting import Reporter
from trainer.stream.running import Lead, Running
from trainer.stream.starting import Start, checked_offsets, first_offsets
from trainer.stream.state import StreamState
from trainer.tracking.description import code_tags
from trainer.tracking.registry import Registry
from trainer.tracking.run import end_run, tracked_run


@dataclass(frozen=True)
class Request:
    start: Start | None = None
    restart: bool = False
    until_caught_up: bool = False


def check_stream(pipeline: Pipeline) -> StreamSpec:
    if not (spec := pipeline.stream):
        raise RecmillError(
            f"{pipeline.path.name} has no `stream:`. Add one, such as {{brokers: HOST:9092, topic: events}}."
        )
    if obstacle := pipeline.model.family.stream_obstacle:
        raise RecmillError(f"The stream cannot train {pipeline.model.type}{obstacle}.")
    data = pipeline.data
    if late := [
        *(name for task in pipeline.tasks for name in task.waits or ()),
        *filter(None, map(data.outcome_of, data.point_in_time)),
    ]:
        raise RecmillError(
            f"The stream cannot use the outcome {late[0]}, which comes later than its events and in another table. "
            "Stream a pipeline with features_from that leaves it out of its tasks and features."
        )
    require_plain_sql(pipeline)
    return spec


def stream(pipeline: Pipeline, request: Request, rendezvous: Rendezvous | None = None) -> dict[str, Any]:
    """Every rank calls this, and gets the same result."""
    spec = check_stream(pipeline)
    with join_ranks(choose_device(pipeline.train.device), rendezvous) as ranks, torch.random.fork_rng([]):
        job = _Job(pipeline, spec, request, ranks)
        with on_sigterm(job.stop), hold_writer_lease(job.root, "stream") if ranks.is_rank0 else nullcontext():
            while (result := job.on_the_champion()) is None:
                job.request, job.patience = replace(request, start=None, restart=False), math.inf
            return result


class _Job:
    def __init__(self, pipeline: Pipeline, spec: StreamSpec, request: Request, ranks: Ranks) -> None:
        self.pipeline, self.spec, self.request, self.ranks = pipeline, spec, request, ranks
        self.root, self.registry, self.patience = stream_root(pipeline), Registry(pipeline), spec.connect_seconds
        self.counts, self.stopping, self.former = Counter[str](), False, list[Export]()

    def stop(self) -> None:
        self.stopping = True

    def on_the_champion(self) -> dict[str, Any] | None:
        """None once there is another."""
        ranks, spec = self.ranks, self.spec
        with ExitStack() as stack:
            name, base = self.pipeline.data.name, ranks.run_on_rank0(lambda: find_base(self.pipeline))
            topic = stack.enter_context(closing(Topic(spec, name, self.patience, lambda: self.stopping)))
            records = stream_checkpoints(self.root, base)
            saved, progress = ranks.run_on_rank0(lambda: self._beginning(base, records, topic))
            export = self.registry.export(base.version) if ranks.is_rank0 else None
            state = StreamState.of(base, spec, progress, saved, ranks, export)
            if state.model.learner.settings.has_no_rate(state.model.learner.steps):
                raise RecmillError(
                    "The schedule has brought a rate down to 0, so events would teach nothing. Give it a `floor`."
                )
            lead = self._lead(stack, state, saved, records, export) if export else None
            run_id = ranks.run_on_rank0(lambda: lead.reporter.run.id if lead else None)
            ranks.on_failure = partial(end_run, self.registry, run_id, "FAILED")
            writer = stack.enter_context(closing(CheckpointWriter(records, state.model.learner)))
            feed = Feed(
                topic, Decoder(spec.format, self.pipeline.data.source, state.computer.fields), progress.offsets, ranks
            )
            running, before = Running(state, spec, feed, writer, lead), Counter(progress.counts)
            if not saved:  # or after a crash, `latest` would mean a later place
                running.save()
                writer.wait()
            ranks.run_on_rank0(lambda: self._leave_the_others(records))
            rebases = running.run(self.request.until_caught_up, lambda: self.stopping)
            self.counts += Counter(progress.counts) - before
            if rebases:
                self.former = [export] if export else []
                return None
            return dict(ranks.run_on_rank0(lambda: self._result(running)))

    def _beginning(
        self, base: Base, records: CheckpointRecords, topic: Topic
    ) -> tuple[StreamCheckpoint | None, StreamProgress]:
        request, version = self.request, base.version.number
        unused = " --from takes effect only with --restart." * bool(request.start)
        saved = StreamCheckpoint(records, record) if not request.restart and (record := records.newest()) else None
        if saved and (bad := base.bad_days.intersection(saved.progress.days)):
            warn(f"the stream has learnt {describe_days(list(bad))}, which is broken or excluded. So it begins again.")
        elif saved and saved.progress.forgotten != base.suppression.number:
            say("Ids have been forgotten since the stream's checkpoint, so it begins again.")
        elif saved:
            if saved.progress.topic != topic.name:
                raise RecmillError(f"The stream's checkpoint is of the topic {saved.progress.topic}. Add --restart.")
            saved.progress.offsets = checked_offsets(topic, saved.progress.offsets)
            say(f"Continuing on version {version} from the stream's checkpoint {saved.record.number}.{unused}")
            return saved, saved.progress
        earlier = (CheckpointRecords(self.root.at(info.path)) for info in records.root.parent.children())
        start = request.start or Start(self.spec.start)
        if not request.restart and any(own.numbers() for own in earlier):
            start = Start("model", lenient=self.spec.start == "earliest")
        offsets, ends = first_offsets(topic, start, base.since), f"{to_datetime(base.since):%Y-%m-%d %H:%M} UTC"
        ignored = unused * (start != request.start)
        say(f"Streaming {topic.name} onto version {version}, whose data ends at {ends}.{ignored}")
        return None, StreamProgress(
            topic=topic.name, offsets=offsets, time=base.since, forgotten=base.suppression.number
        )

    def _lead(
        self,
        stack: ExitStack,
        state: StreamState,
        saved: StreamCheckpoint | None,
        records: CheckpointRecords,
        export: Export,
    ) -> Lead:
        spec, version, progress = self.spec, state.base.version.number, state.progress
        if not saved:
            remove_deltas(export.files)
            clean_rejects(self.root, state.base.suppression)
            for number in records.numbers():  # the oldest first, so that an interruption leaves the newest
                records.record_file(number).remove()
            records.root.remove()
        earlier = saved.record.run_id if saved else None
        run = stack.enter_context(tracked_run(self.registry, f"stream on version {version}", earlier, bool(saved)))
        settings = {"stream": spec.model_dump(exclude={"options", "folder"}), "ranks": self.ranks.count}
        run.log_params_and_tags(settings, code_tags(self.pipeline) | {"recmill.streams_on": version})
        return Lead(
            stack.enter_context(closing(DeltaPublisher(export.files, spec.whole_every))),
            stack.enter_context(closing(ChampionWatcher(state.base, run.client, spec.publish_seconds))),
            RejectFiles(
                self.root,
                spec.topic,
                version,
                progress.tag,
                saved.record.number if saved else 0,
                state.base.suppression,
            ),
            Reporter(run, progress),
        )

    def _leave_the_others(self, records: CheckpointRecords) -> None:
        """What belongs to earlier daily models. If it cannot be removed, it does no harm."""
        with suppress(OSError, RecmillError):
            for former in self.former:
                remove_deltas(former.files)
            for info in (info for info in records.root.parent.children() if info.base_name != records.root.name):
                records.root.at(info.path).remove()
                for version in self.registry.versions({"checkpoint": info.base_name}):
                    remove_deltas(self.registry.export(version).files)

    def _result(self, running: Running) -> dict[str, Any]:
        result = {name: self.counts[name] for name in COUNT_NAMES} | running.result()
        behind = f"{plural(result['lag'], 'message')} behind" if result["lag"] else "caught up"
        learnt = plural(result["trained_rows"], "event")
        say(f"Stopped, {behind}, after learning {learnt}. Checkpoint {result['checkpoint']} is saved.")
        return result
