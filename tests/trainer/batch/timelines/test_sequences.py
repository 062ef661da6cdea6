"""How rows are grouped into sequences, and sequences divided among ranks."""

from dataclasses import replace
from datetime import date

import numpy as np
import pytest
import torch

from features.config.feature_set import FeatureSet
from tests.support.project import DAY2, DAY3
from tests.support.simulated.listens import TIMELINE_LENGTH
from trainer.batch.feature_batch import EventLog, EventSpans, FeatureBatch
from trainer.batch.timelines.sequences import TimelineSequencer
from trainer.config.segments import ReadOrder, Segment
from trainer.data.stored_rows import StoredRows
from trainer.retrieval.next_item_dataset import RUN_COLUMN, Runs
from trainer.serving.weights.forward import run_forward


def sequences_of(lengths, **options):
    features = FeatureSet.parse({"features": {"seen": {"type": "timeline", "input": "x", "by": "u", "length": 1024}}})
    stops = np.cumsum(lengths)
    times = np.arange(sum(lengths))
    spans = EventSpans(
        EventLog(times, times, FeatureBatch({}, np.zeros((len(times), 0)))), stops - lengths, stops, stops
    )
    return TimelineSequencer(features, 64, **options).group_rows(
        FeatureBatch({}, np.zeros((len(lengths), 0)), {"seen": spans}), {}
    )


def test_ranks_get_equal_work_where_equal_rows_would_not():
    lengths = np.minimum(np.random.default_rng(0).lognormal(5, 1, 256).astype(int), 1024)
    shares, work = (
        sequences_of(lengths).split_by_work(8),
        lengths * (14 * 64 + 2 * lengths),
    )  # a layer's multiplications
    assert sorted(np.concatenate(shares)) == list(range(256))
    assert max(work[share].sum() for share in shares) < 1.03 * work.sum() / 8 < work.reshape(8, -1).sum(1).max() / 1.1


@pytest.mark.parametrize(("length", "whole"), [(200, 1), (512, 0.25), (1024, 0.0625)])
def test_stochastic_length_keeps_a_whole_history_with_the_papers_probability(length, whole):
    shortened = sequences_of(np.full(2000, length), stochastic_length_alpha=1.6).with_stochastic_length(
        np.random.default_rng(0)
    )
    events = shortened.select(np.arange(2000))[1]["seen"]
    assert {*events.lengths} <= {length, 256} and np.mean(events.lengths == length) == pytest.approx(whole, abs=0.025)
    assert (events.times[events.lengths.cumsum() - 1] % length == length - 1).all()


@pytest.mark.parametrize("name", ["hstu", "sasrec"])
@pytest.mark.parametrize("pointers", ["as stored", "days' starts", "other times"])
def test_a_row_within_a_run_gets_the_user_vector_that_it_would_get_alone(
    name, pointers, train_on_listens, listens_with_models, monkeypatch
):
    """A run is consecutive rows of one user that share a sequence. No row may see a later event or another's time."""
    model = train_on_listens(name)[1]
    stored = StoredRows(listens_with_models.store, listens_with_models.store.manifests(), model.features, "played")
    segments = [Segment(date.fromisoformat(day)) for day in (DAY2, DAY3)]
    real_spans = type(logs := stored.event_logs(segments)).spans

    def altered_spans(self, rows):
        if pointers == "days' starts":  # as with `refresh: daily`
            until = rows["seen__until"].fill_null(0).to_numpy() // 86_400_000_000 * 86_400_000_000
            rows = rows.drop_columns(["seen__until", "seen__ties"]).append_column("seen__until", [until])
            rows = rows.append_column("seen__ties", [until * 0])
        spans = real_spans(self, rows)["seen"]
        if pointers == "other times":  # a third of the rows
            spans = replace(spans, row_times=spans.row_times + (spans.stops % 3 == 0) * 10**9)
        return {"seen": spans}

    monkeypatch.setattr(type(logs), "spans", altered_spans)
    runs = Runs(stored, segments, [], model.maps)
    (batch,) = runs.batches(logs, 10**6, ReadOrder(shuffled=True), 0, 0)
    assert len(batch) == 1800 and len(runs) < (900 if pointers == "other times" else 250)

    rows = batch.packed.unpack()
    run_indices = batch.extras[RUN_COLUMN].to_numpy()
    sequencer = model.module.sequencer
    spans = rows.timelines["seen"]
    starts = sequencer.group_rows(rows, {}, run_indices).spans["seen"].starts[run_indices]
    assert (spans.stops - starts).max() == TIMELINE_LENGTH and (
        (spans.stops > starts) | (spans.stops == spans.starts)
    ).all()

    def user_tower(*inputs):
        return model.towers.run_tower("user", *inputs)

    with torch.no_grad():
        alone = run_forward(
            replace(rows, timelines={"seen": replace(spans, starts=starts)}),
            model.module,
            model.tables,
            user_tower,
            torch.device("cpu"),
        )
        monkeypatch.setattr(TimelineSequencer, "_group_equal_rows", lambda *_: run_indices)
        torch.testing.assert_close(
            run_forward(rows, model.module, model.tables, user_tower, torch.device("cpu")), alone
        )
