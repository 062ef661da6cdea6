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

LEARNS = ["train.dense_optimizer.lr=0.003", "train.sparse_optimizer.lr=0.05", "train.schedule.warmup_steps=0"]
SIZE_AND_TARGET = {
    ("train_samples", "v['value'] == s['train_samples']"),
    ("eval_samples", "v['value'] == 2058204"),
    ("max_sequence_length", "v['value'] == 4096"),
    # The grid of evaluations is a share of the full count of samples.
    ("eval_accuracy", "v['metadata']['samples_count'] % s['eval_interval_samples'] == 0"),
    ("eval_accuracy", "int(v['metadata']['samples_count']) == s['first_eval_samples']"),
    ("eval_accuracy", "v['value'] >= s['target_accuracy']"),
}


@pytest.fixture(scope="module")
def small(spark, built, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("yambda"))
    project.path.unlink()
    yambda.simulate(project.folder, users=16, days=5)
    assert get_dataset("yambda-simulated", project.folder)["ready"]
    shutil.copy(built.folder / "mlflow.db", project.folder)
    project.fg()
    return project


def broken_rules(log, monkeypatch):
    checker, found = make_checker("training", "6.1.0", True, False), set()

    def note(message, key=None):
        if message.startswith("Failed checks for"):
            found.add(tuple(part.strip() for part in message.removeprefix("Failed checks for").split(" : ")))
        else:
            found.add((key, message.partition("failed test:")[2].partition("\n")[0].strip() or message))

    monkeypatch.setattr(checker, "put_message", note)
    checker.check_file(str(log), "training_6.1.0/common.yaml")
    return found


def events_of(log):
    return [json.loads(line.partition(" ")[2]) for line in log.read_text().splitlines()]


def test_samples_histories_and_crosses_are_the_references(small):
    def last(kind):
        return {
            row["item_id"]: row[f"{kind}_id"]
            for row in pq.read_table(small.folder / f"{kind}_item_mapping.parquet").to_pylist()
        }

    artists, albums, earlier, expected = last("artist"), last("album"), defaultdict(list), []
    for row in pq.read_table(small.folder / yambda.EVENTS_FILE).to_pylist():
        user, item, time, listen = row["uid"], row["item_id"], row["timestamp"], row["event_type"] == "listen"
        artist, album, hour, long = (
            artists.get(item, 0),
            albums.get(item, 0),
            time // 3600 % 24,
            listen and row["played_ratio_pct"] >= 50,
        )
        if listen and len(earlier[user]) >= 54:
            window = list(enumerate(earlier[user][-200:]))
            pools = sorted(each for action in range(3) for each in [own for own in window if own[1][3] == action][-18:])
            crosses = [
                (user, artist),
                (user, album),
                (user, hour),
                (item, hour),
                (artist, hour),
                (user, row["is_organic"]),
                (user, artist, hour),
            ]
            hashed = [xxhash.xxh64_intdigest(struct.pack(f"<{len(own)}q", *own)) for own in crosses]
            rows = tuple(own % (1000 * size) for own, size in zip(hashed, (100, 40, 24, 40, 32, 2, 40), strict=True))
            expected.append((time, hash_key(item), float(long), rows, tuple(own for _, own in pools)))
        action = (0 if long else 2) if listen else 1 if row["event_type"] == "like" else None
        earlier[user].append((hash_key(item), hash_key(artist), hash_key(album), action, time))

    pipeline, manifests, found = small.load(), small.store.manifests(), []
    features, model = features_for_model(pipeline.data, pipeline.model), new_model(pipeline)
    crosses, segments = pipeline.model.groups["context"][1:], [Segment(day) for day in manifests]
    columns = ["item__key", "long_listen", *crosses]
    for batch in StoredRows(small.store, manifests, features, "long_listen").batches(segments, columns, {}, 500):
        sequences = model.sequencer.group_rows(batch.packed.unpack(), {}, np.arange(len(batch)))
        events = sequences.select(np.arange(len(batch)))[1]["heard"]
        fields = [events.events.bags[f"heard_{name}"].ids.tolist() for name in ("item", "artist", "album", "action")]
        tokens = list(zip(*fields, (events.times // 10**6).tolist(), strict=True))
        for row, now, stop, length in zip(
            batch.extras.to_pylist(), events.row_times, events.lengths.cumsum(), events.lengths, strict=True
        ):
            history = tuple(tokens[stop - length : stop])
            found.append((now // 10**6, row["item__key"], row["long_listen"], tuple(row[n] for n in crosses), history))
    assert Counter(found) == Counter(expected) and len(found) > 1000
    assert check_pipeline(pipeline)["rows"] == len(expected)
    assert any(hash_key(0) in event for *_, history in found for event in history)


def test_a_small_run_fails_the_checker_only_on_size_and_target_and_says_so(small, monkeypatch, capsys):
    result = small.train("tracking.report=false")
    log = small.folder / result["mlperf"]["log"]
    assert broken_rules(log, monkeypatch) == SIZE_AND_TARGET
    assert "not a compliant MLPerf result: train_samples is" in capsys.readouterr().err
    values = {event["key"]: event["value"] for event in events_of(log)}
    assert (values["train_samples"], values["eval_samples"]) == (result["trained_rows"], result["eval_rows"])
    assert values["eval_accuracy"] == result["metrics"]["auc"] and "did not reach" in values["not_a_compliant_result"]


def test_a_run_ends_at_the_target_and_cannot_be_continued_as_one(small, monkeypatch):
    settings = ["name=learns", "tracking.report=false", *LEARNS, "train.mlperf={eval_every: 0.1, target: 0.7}"]
    result = small.train(*settings, "train.batch_size=32", "train.pipelined=true")
    events = events_of(small.folder / result["mlperf"]["log"])
    *before, last = [event["value"] for event in events if event["key"] == "eval_accuracy"]
    assert max(before, default=0) < 0.7 <= last == result["metrics"]["auc"] and result["mlperf"]["reached"]
    assert [event["metadata"]["status"] for event in events if event["key"] == "run_stop"] == ["success"]
    assert result["trained_rows"] < sum(own.rows for own in small.store.manifests().values()) - result["eval_rows"]
    with pytest.raises(RecmillError, match="begins with a new model"):
        small.train(*settings)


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

    log, (first, every) = ResultLog(str(tmp_path)), eval_grid(FULL_SIZE["train_samples"], 8192, 0.001)
    log.events.event("cache_clear", False), log.events.start("init_start")
    for name, value in (logged_settings(pipeline, 8, True) | FULL_SIZE).items():
        log.events.event(name, value)
    log.events.end("init_stop"), log.events.start("run_start")
    for step, auc in ((first, 0.74), (first + every, 0.75)):  # made up, to hold the settings and the grid to the rules
        for name in ("block_start", "block_stop", "eval_accuracy"):
            log.events.event(name, auc, {"samples_count": step * 8192})
    log.events.end("run_stop", metadata={"status": "success"}), log.flush()
    assert not broken_rules(tmp_path / "result_0.txt", monkeypatch)
