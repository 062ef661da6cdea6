"""The DLRMv4 pipelines on simulated events in Yambda's schema. The oracle builds each sample from its user's list."""

import json
import shutil
import struct
from collections import Counter, defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
from mlperf_logging.compliance_checker.mlp_compliance import make_checker

from features.runtime.errors import RecmillError
from recmill.api.check import check_pipeline
from recmill.examples import yambda
from recmill.examples.datasets import get_dataset
from recmill.examples.pipeline_files import copy_example_pipeline
from tests.support.project import Project, hash_key
from trainer.config.segments import Segment
from trainer.config.sequences import features_for_model
from trainer.data.stored_rows import StoredRows
from trainer.loop.mlperf import eval_grid
from trainer.loop.mlperf_log import FULL_SIZE, logged_settings
from trainer.planning.plan import new_model

LONG_LISTEN, LIKE, SKIP = 0, 1, 2
FAST_LEARNING = ["train.dense_optimizer.lr=0.003", "train.sparse_optimizer.lr=0.05", "train.schedule.warmup_steps=0"]
# The MLPerf checker's rules that no small run can meet, as (log key, test).
SIZE_AND_TARGET_RULES = {
    ("train_samples", "v['value'] == s['train_samples']"),
    ("eval_samples", "v['value'] == 2058204"),
    ("max_sequence_length", "v['value'] == 4096"),
    # The grid of evaluations is a share of the full count of samples.
    ("eval_accuracy", "v['metadata']['samples_count'] % s['eval_interval_samples'] == 0"),
    ("eval_accuracy", "int(v['metadata']['samples_count']) == s['first_eval_samples']"),
    ("eval_accuracy", "v['value'] >= s['target_accuracy']"),
}


@pytest.fixture(scope="module")
def small_yambda(spark, shared_shop, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("yambda"))
    project.path.unlink()
    yambda.simulate(project.folder, users=16, days=5)
    assert get_dataset("yambda-simulated", project.folder)["ready"]
    shutil.copy(shared_shop.folder / "mlflow.db", project.folder)
    project.fg()
    return project


def broken_rules(log, monkeypatch):
    """Runs MLPerf's compliance checker on a log. Returns the rules that fail, as (log key, test)."""
    checker = make_checker("training", "6.1.0", True, False)
    failures = set()

    def record_failure(message, key=None):
        if message.startswith("Failed checks for"):
            failures.add(tuple(part.strip() for part in message.removeprefix("Failed checks for").split(" : ")))
        else:
            failures.add((key, message.partition("failed test:")[2].partition("\n")[0].strip() or message))

    monkeypatch.setattr(checker, "put_message", record_failure)
    checker.check_file(str(log), "training_6.1.0/common.yaml")
    return failures


def read_log_events(log):
    return [json.loads(line.partition(" ")[2]) for line in log.read_text().splitlines()]


def reference_history(events):
    """The newest 18 events of each action among a user's last 200 events, oldest first."""
    window = events[-200:]
    positions = []
    for action in (LONG_LISTEN, LIKE, SKIP):
        positions += [position for position, (*_, event_action, _) in enumerate(window) if event_action == action][-18:]
    return tuple(window[position] for position in sorted(positions))


def test_samples_histories_and_crosses_match_the_reference(small_yambda):
    def last_id_by_item(kind):
        return {
            row["item_id"]: row[f"{kind}_id"]
            for row in pq.read_table(small_yambda.folder / f"{kind}_item_mapping.parquet").to_pylist()
        }

    artists, albums = last_id_by_item("artist"), last_id_by_item("album")
    events_by_user = defaultdict(list)  # each event is (item, artist, album, action, time)
    expected = []
    for row in pq.read_table(small_yambda.folder / yambda.EVENTS_FILE).to_pylist():
        user, item, time = row["uid"], row["item_id"], row["timestamp"]
        artist, album = artists.get(item, 0), albums.get(item, 0)
        hour = time // 3600 % 24
        is_listen = row["event_type"] == "listen"
        is_long_listen = is_listen and row["played_ratio_pct"] >= 50
        if is_listen and len(events_by_user[user]) >= 54:
            history = reference_history(events_by_user[user])
            crosses = [
                (user, artist),
                (user, album),
                (user, hour),
                (item, hour),
                (artist, hour),
                (user, row["is_organic"]),
                (user, artist, hour),
            ]
            hashed = [xxhash.xxh64_intdigest(struct.pack(f"<{len(cross)}q", *cross)) for cross in crosses]
            cross_rows = tuple(
                digest % (1000 * size) for digest, size in zip(hashed, (100, 40, 24, 40, 32, 2, 40), strict=True)
            )
            expected.append((time, hash_key(item), float(is_long_listen), cross_rows, history))
        if is_listen:
            action = LONG_LISTEN if is_long_listen else SKIP
        else:
            action = LIKE if row["event_type"] == "like" else None
        events_by_user[user].append((hash_key(item), hash_key(artist), hash_key(album), action, time))

    pipeline = small_yambda.load()
    manifests = small_yambda.store.manifests()
    actual = []
    features = features_for_model(pipeline.data, pipeline.model)
    model = new_model(pipeline)
    crosses = pipeline.model.groups["context"][1:]
    segments = [Segment(day) for day in manifests]
    columns = ["item__key", "long_listen", *crosses]
    for batch in StoredRows(small_yambda.store, manifests, features, "long_listen").batches(segments, columns, {}, 500):
        sequences = model.sequencer.group_rows(batch.packed.unpack(), {}, np.arange(len(batch)))
        events = sequences.select(np.arange(len(batch)))[1]["heard"]
        fields = [events.events.bags[f"heard_{name}"].ids.tolist() for name in ("item", "artist", "album", "action")]
        tokens = list(zip(*fields, (events.times // 10**6).tolist(), strict=True))
        for row, now, stop, length in zip(
            batch.extras.to_pylist(), events.row_times, events.lengths.cumsum(), events.lengths, strict=True
        ):
            history = tuple(tokens[stop - length : stop])
            actual.append((now // 10**6, row["item__key"], row["long_listen"], tuple(row[n] for n in crosses), history))
    assert Counter(actual) == Counter(expected) and len(actual) > 1000
    assert check_pipeline(pipeline)["rows"] == len(expected)
    assert any(hash_key(0) in event for *_, history in actual for event in history)


@pytest.mark.slow
def test_a_small_run_fails_the_checker_only_on_size_and_target_and_says_so(small_yambda, monkeypatch, capsys):
    result = small_yambda.train("tracking.report=false")
    log = small_yambda.folder / result["mlperf"]["log"]
    assert broken_rules(log, monkeypatch) == SIZE_AND_TARGET_RULES
    assert "not a compliant MLPerf result: train_samples is" in capsys.readouterr().err
    values = {event["key"]: event["value"] for event in read_log_events(log)}
    assert (values["train_samples"], values["eval_samples"]) == (result["trained_rows"], result["eval_rows"])
    assert values["eval_accuracy"] == result["metrics"]["auc"] and "did not reach" in values["not_a_compliant_result"]


@pytest.mark.slow
def test_a_run_ends_at_the_target_and_cannot_be_continued_as_one(small_yambda, monkeypatch):
    settings = ["name=learns", "tracking.report=false", *FAST_LEARNING, "train.mlperf={eval_every: 0.1, target: 0.7}"]
    result = small_yambda.train(*settings, "train.batch_size=32", "train.pipelined=true")
    events = read_log_events(small_yambda.folder / result["mlperf"]["log"])
    *earlier_aucs, last_auc = [event["value"] for event in events if event["key"] == "eval_accuracy"]
    assert max(earlier_aucs, default=0) < 0.7 <= last_auc == result["metrics"]["auc"] and result["mlperf"]["reached"]
    assert [event["metadata"]["status"] for event in events if event["key"] == "run_stop"] == ["success"]
    assert (
        result["trained_rows"]
        < sum(manifest.rows for manifest in small_yambda.store.manifests().values()) - result["eval_rows"]
    )
    with pytest.raises(RecmillError, match="begins with a new model"):
        small_yambda.train(*settings)


def test_the_full_pipeline_has_the_references_size_and_would_pass_the_checker(tmp_path, monkeypatch):
    from recmill.api import commands
    from trainer.loop.mlperf_log import ResultLog

    pipeline = commands.load_pipeline(copy_example_pipeline("yambda_full", tmp_path))
    (stack,) = new_model(pipeline).stacks
    assert sum(pipeline.data.table_heights().values()) == 293_051_712
    assert (len(stack.places), stack.context_length, len(stack.layers), stack.layers[0].project.weight.shape) == (
        4096,
        8,
        3,
        (2048, 512),
    )

    log = ResultLog(str(tmp_path))
    first_eval_step, eval_interval = eval_grid(FULL_SIZE["train_samples"], 1024, 0.001)
    log.events.event("cache_clear", False)
    log.events.start("init_start")
    for name, value in (logged_settings(pipeline, 8, True) | FULL_SIZE).items():
        log.events.event(name, value)
    log.events.end("init_stop")
    log.events.start("run_start")
    for step, auc in (
        (first_eval_step, 0.74),
        (first_eval_step + eval_interval, 0.75),
    ):  # made up, to hold the settings and the grid to the rules
        for name in ("block_start", "block_stop", "eval_accuracy"):
            log.events.event(name, auc, {"samples_count": step * 1024})
    log.events.end("run_stop", metadata={"status": "success"})
    log.flush()
    assert not broken_rules(tmp_path / "result_0.txt", monkeypatch)
