"""Makes the archive of what a release stores, which the tests in this folder open with today's code.

Run it once for each release, from outside this repository, with a checkout of that release on the path:

    PYTHONPATH=CHECKOUT python -P tests/released/make_archive.py CHECKOUT tests/released/VERSION.tar.xz

It uses the command line and `recmill.load_model`. Only `weight_shapes` calls internals, by their names in 0.1.0.
All data is simulated. The archive has these folders:

    project/   six pipelines with their stores, checkpoints, MLflow database and exports
    later/     the input that arrives afterwards: a fifth day, and more vectors
    expected/  what the release answered, and what it went on to store from `project/` and `later/`
"""

import csv
import io
import json
import os
import pkgutil
import runpy
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

import confluent_kafka
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from pyspark.sql import SparkSession

import recmill

DAYS = [f"2025-03-0{number}" for number in range(1, 6)]
MIDNIGHT = 1_740_787_200  # of the first day, in UTC
DAY_ROWS, USER_COUNT, ITEM_COUNT, FORGOTTEN_USER = 160, 14, 24, 3

TRAIN = {"batch_size": 32, "embedding_l2": 0.001, "dense_optimizer": {"lr": 0.01}}
SMALL_MODEL = {"embedding_dim": 4, "hidden": [8]}
SOURCE = {"path": "events/{dt}.csv", "time": "ts"}
ID_FEATURES = {
    "user": {"type": "id", "zch": {"size": 64, "buckets": 2}},
    "item": {"type": "id", "zch": {"size": 64, "min_count": 2}},
}
PIPELINES = {
    # Format versions: manifest 1, checkpoint 2 and export 3. It also has the stream, forgetting and semantic ids.
    "shop": {
        "store": "shop-store",
        "source": SOURCE | {"joins": [{"path": "items.csv", "key": "item"}], "max_rejects": 0.05},
        "unique": "event",
        "labels": {"click": "clicked = 1", "like": "liked = 1"},
        "features": ID_FEATURES
        | {
            "shelf": {"type": "id", "hash_bucket_size": 11},
            "word": {"type": "id", "vocab": {"size": 3}},
            "listed": {"type": "id", "input": "word", "vocab_file": "words.txt"},
            "price": {"type": "raw", "normalizer": "zscore"},
            "level": {"type": "raw", "input": "price", "quantiles": 4},
            "seen": {"type": "history", "input": "item", "by": "user", "length": 4},
            "eager": {"type": "rate", "input": "click", "by": "user", "window": "2d"},
        },
        "catalogue": {"item": "item", "features": ["shelf"]},
        "model": {"type": "deepfm", "label": "click"} | SMALL_MODEL,
        "train": TRAIN,
        "stream": {
            "brokers": "127.0.0.1:1",
            "topic": "events",
            "start": "earliest",
            # With these, chunks depend on the messages alone.
            "wait_seconds": 600,
            "publish_seconds": 600,
            "checkpoint": {"every_event_minutes": None},
        },
        "semantic_ids": {"vectors": "vectors.parquet", "codebooks": [2, 2]},
    },
    # Format versions: checkpoint 3 and export 5. Its holdout is a random split.
    "sparse": {
        "features_from": "shop.yaml",
        "features": ["user", "item", "price"],
        "model": {"type": "dlrm", "label": "click", "dense_hidden": [4]} | SMALL_MODEL,
        "train": TRAIN | {"table_files": "tables", "embedding_l2": 0, "split": {"type": "random", "test": 0.2}},
        "export": {"precision": "int8"},
    },
    # Export format 4. Its holdout is part of a day.
    "towers": {
        "features_from": "shop.yaml",
        "features": ["user", "item", "shelf", "seen"],
        "retrieval": {"user": "user", "features": ["seen"], "k": 5, "exclude_seen": True},
        "model": {"type": "dssm", "label": "click"} | SMALL_MODEL,
        "train": TRAIN | {"holdout": "20%"},
    },
    # Its quality gate fails, so verdicts are stored.
    "strict": {
        "features_from": "shop.yaml",
        "features": ["user", "item"],
        "model": {"type": "wide_and_deep", "label": "click"} | SMALL_MODEL,
        "train": TRAIN,
        "quality": {"min_rows": 1000},
    },
    # Manifest format 2, Pareto weights, and checkpoints from the middle of a job.
    "orders": {
        "store": "orders-store",
        "source": SOURCE,
        "labels": {"click": "clicked = 1"},
        "outcomes": {"buy": {"path": "orders/{dt}.csv", "time": "ts", "key": "event", "window": "1d", "parts": 1}},
        "features": ID_FEATURES,
        "model": {"type": "mmoe", "tasks": ["click", "buy"], "task_weights": "pareto", "tower": [4]} | SMALL_MODEL,
        "train": TRAIN | {"checkpoint": {"every_steps": 7, "keep_last": 10}},
    },
    # Timelines.
    "listens": {
        "store": "listens-store",
        "source": SOURCE,
        "labels": {"click": "clicked = 1"},
        "features": ID_FEATURES
        | {"seen": {"type": "timeline", "input": "item", "by": "user", "length": 8, "parts": 1}},
        "catalogue": {"item": "item"},
        "retrieval": {"user": "user", "features": ["seen"], "k": 5, "negatives": {"uniform": 8}},
        "model": {"type": "hstu", "embedding_dim": 8, "heads": 2},
        "train": TRAIN | {"batch_size": 8},
    },
}
STORES = ("shop", "orders", "listens")
MODELS = ("shop", "sparse", "towers", "orders", "listens")

RANKERS = "wide_and_deep deepfm dlrm dcn dcn_v2 xdeepfm masknet wukong multi_tower din rocket_launching"
MULTI_TASK_RANKERS = "shared_bottom mmoe ple dbmtl dc2vr pepnet"
ENCODERS = "pooling dot din multi_window_din self_attention capsules steps"
TWO_TASKS = "tasks: [click, like]"
SHAPE_CASES = {
    "shop": [
        *(f"type: {name}, label: click" for name in RANKERS.split()),
        *(f"type: {name}, {TWO_TASKS}" for name in f"{RANKERS} {MULTI_TASK_RANKERS}".split()),
        *(f"type: dlrm, label: click, encoder: {name}" for name in ENCODERS.split()),
        "type: dcn_v2, label: click, rank: 4, structure: stacked, norm: layer, activation: prelu",
        "type: masknet, label: click, structure: serial, norm: batch, dropout: 0.1",
        "type: rocket_launching, label: click, shared: [16]",
        "type: deepfm, label: click, selection: true, number_embeddings: [{type: autodis, features: price}, mlp]",
        f"type: dbmtl, {TWO_TASKS}, experts: 2",
        f"type: dc2vr, {TWO_TASKS}, experts: 2",
        "type: 'user_model.py:Linear', label: click",
    ],
    "towers": [f"type: {name}, label: click" for name in ("dssm", "dat", "mind", "tdm")],
    "listens": [f"type: {name}" for name in ("hstu", "sasrec", "dlrm_hstu")],
}
USER_MODEL = """
import torch


class Linear(torch.nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.top = torch.nn.Linear(inputs.width, inputs.outputs)

    def forward(self, embeddings, numbers):
        return self.top(torch.cat([embeddings.flatten(1), numbers], 1))
"""


def simulate_events(number):
    """One day's events in order of time. Each day brings new users, and repeats one event."""
    rng = np.random.default_rng(number)
    events = []
    for row, second in enumerate(np.sort(rng.choice(86_400, DAY_ROWS, replace=False))):
        user, item = int(rng.integers(USER_COUNT + 2 * number)), int(rng.integers(ITEM_COUNT))
        events.append(
            {
                "event": number * 1000 + row,
                "ts": MIDNIGHT + number * 86_400 + int(second),
                "user": user,
                "item": f"sku-{item}",
                "word": ["tea", "jam", "oat", "fig"][rng.integers(4)],
                "price": int(rng.integers(40)) / 4,
                "clicked": int(rng.random() < (0.85 if user % 2 == item % 2 else 0.15)),
                "liked": int(rng.random() < 0.3),
            }
        )
    return [*events, events[-1]]


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def write_inputs(project, later):
    events = [simulate_events(number) for number in range(len(DAYS))]
    events[0][5]["price"] = "dear"  # for rejects/
    orders = [{"event": row["event"], "ts": row["ts"] + 30_000} for day in events for row in day if row["liked"]]
    for number, day in enumerate(DAYS):
        folder = later if day == DAYS[-1] else project
        write_csv(folder / f"events/{day}.csv", events[number])
        write_csv(folder / f"orders/{day}.csv", [row for row in orders if (row["ts"] - MIDNIGHT) // 86_400 == number])
    write_csv(
        project / "items.csv", [{"item": f"sku-{item}", "shelf": f"s{item % 5}"} for item in range(ITEM_COUNT - 1)]
    )
    (project / "words.txt").write_text("tea\njam\n")
    (project / "leavers.txt").write_text(f"{FORGOTTEN_USER}\n")
    (project / "user_model.py").write_text(USER_MODEL)
    vectors = np.random.default_rng(0).normal(size=(70, 4)).round(2).tolist()
    for folder, count in ((project, 60), (later, 70)):
        table = pa.table({"id": [f"sku-{item}" for item in range(count)], "vector": vectors[:count]})
        pq.write_table(table, folder / "vectors.parquet")
    for name, sections in PIPELINES.items():
        content = {"name": name} | sections | {"tracking": {"report": False}}
        (project / f"{name}.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(content)), sort_keys=False))
    # Fingerprints hold the input files' times, and tar keeps whole seconds exactly.
    for path in (*project.rglob("*"), *later.rglob("*")):
        os.utime(path, (MIDNIGHT + 30 * 86_400,) * 2)
    return events


def run(command, pipeline, *options, exit_code=0):
    """Runs `python -m recmill` in this process, so that all commands share one Spark session. Returns its JSON."""
    sys.argv = ["recmill", command, f"{pipeline}.yaml", *options, "--json"]
    print(*sys.argv, file=sys.stderr)
    with redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_module("recmill", run_name="__main__")
        except SystemExit as end:
            assert (end.code or 0) == exit_code
    return json.loads(printed.getvalue())


def model_answers(uri, name, rows):
    """A ranker's scores, or a retrieval model's recommendations."""
    model = recmill.load_model(uri, "sqlite:///mlflow.db")
    return (model.recommend(rows, 5) if "retrieval" in PIPELINES[name] else model.predict(rows)).to_pydict()


def weight_shapes():
    """For each pipeline and `model:` section, the names and shapes of the dense weights, in their order."""
    load = pkgutil.resolve_name("recmill.commands:load")
    new_model = pkgutil.resolve_name("trainer.loop.course:new_model")
    shapes = {}
    for name, sections in SHAPE_CASES.items():
        for section in sections:
            overrides = [f"model={{{section}}}"]
            weights = new_model(load(Path(f"{name}.yaml").absolute(), overrides)).state_dict()
            shapes.setdefault(name, {})[overrides[0]] = {key: list(tensor.shape) for key, tensor in weights.items()}
    return shapes


class MockKafka:
    """librdkafka's mock cluster on loopback. It makes topics of four partitions."""

    def __init__(self):
        self.producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
        (broker,) = self.producer.list_topics("events", timeout=30).brokers.values()
        self.address = f"{broker.host}:{broker.port}"

    def stream(self, messages):
        """Sends the messages, runs the stream until it has caught up, and returns its result."""
        for partition, text in messages:
            self.producer.produce("events", text.encode(), partition=partition)
        assert not self.producer.flush(30)
        return run("stream", "shop", "--until-caught-up", "--set", f"stream.brokers={self.address}")


def streamed_scores(rows, scratch):
    """Scores `rows` with an export of the stream's checkpoint, which scores as the version with its deltas does."""
    folder = tempfile.mkdtemp(dir=scratch)
    run("export", "shop", "--stream", "--output", folder)
    return model_answers(folder, "shop", rows)


def store_everything(expected, kafka, scratch):
    """Runs every command that stores something, in the working folder, and adds the results to `expected`."""
    rows = expected["rows"]
    for name in STORES:
        run("fg", name)
    for name in MODELS:
        run("train", name, "--end", DAYS[2])
        run("promote", name, "--force")
    run("forget", "shop", "--feature", "user", "--ids", "leavers.txt")
    run("refresh", "shop")
    run("score", "shop", "--date", DAYS[3])
    run("semantic-ids", "shop")
    run("quality", "shop")
    run("quality", "strict", "--start", DAYS[1], "--end", DAYS[2], exit_code=3)
    run("accept", "strict", "--date", DAYS[1])
    expected["trained"] = {name: run("train", name, "--end", DAYS[2]) for name in MODELS}
    kafka.stream(expected["messages"][0])
    expected["answers"] = {name: model_answers(f"models:/{name}@champion", name, rows) for name in MODELS}
    expected["scores_with_deltas"] = streamed_scores(rows, scratch)


def record_continuation(expected, kafka, root, scratch):
    """Does with the release what the tests will do with today's code, and notes the results."""
    rows, folder = expected["rows"], root / "expected"
    expected["resumed_stream"] = kafka.stream(expected["messages"][1])
    expected["resumed_stream_scores"] = streamed_scores(rows, scratch)
    expected["strict_training"] = run("train", "strict")
    expected["continued_answers"] = {}
    for name in MODELS:
        version = run("train", name)["version"]
        expected["continued_answers"][name] = model_answers(f"models:/{name}/{version}", name, rows)
        record = max(Path().glob(f"*-store/checkpoints/{name}/_checkpoint-*.json"))
        for file in ("dense.safetensors", "optimizer.safetensors"):
            shutil.copy(record.parent / json.loads(record.read_text())["folder"] / file, folder / f"{name}-{file}")
    shutil.copytree(root / "later", ".", dirs_exist_ok=True)
    for name in STORES:
        run("fg", name)
        pq.write_table(pq.read_table(f"{name}-store/features/dt={DAYS[4]}"), folder / f"{name}-next-day.parquet")
    pq.write_table(pq.read_table("orders-store/labels/buy"), folder / "labels.parquet")
    run("semantic-ids", "shop")
    shutil.copy("semantic_ids.parquet", folder)


def pack(root, checkout, archive):
    """Writes the archive, without this machine's user name or the checkout's path (which MLflow only records)."""
    for path in root.rglob("MLmodel"):
        path.write_text(path.read_text().replace(str(checkout), "/recmill"))

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for folder in sorted(root.iterdir()):
            tar.add(folder, folder.name, filter=anonymous)


def main(checkout, archive):
    assert Path(recmill.__file__).is_relative_to(checkout), f"recmill comes from {recmill.__file__}"
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true", LOGNAME="user", SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable
    )
    scratch = Path(tempfile.mkdtemp(prefix="recmill-"))
    project, root = scratch / "project", scratch / "archive"
    (root / "expected").mkdir(parents=True)
    events = write_inputs(project, root / "later")
    messages = [[(row["event"] % 4, json.dumps(row)) for row in day] for day in events[2:4]]
    messages[0].append((0, "not JSON"))
    expected = {"rows": events[4][:40], "messages": messages, "forgotten_user": FORGOTTEN_USER}
    settings = {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1", "spark.sql.shuffle.partitions": "1"}
    with chdir(project):
        (root / "expected/weight_shapes.json").write_text(json.dumps(weight_shapes()))
        kafka = MockKafka()
        with SparkSession.builder.master("local[1]").config(map=settings).getOrCreate():
            store_everything(expected, kafka, scratch)
            shutil.copytree(project, root / "project", ignore=shutil.ignore_patterns("__pycache__"))
            record_continuation(expected, kafka, root, scratch)
    (root / "expected/results.json").write_text(json.dumps(expected))
    pack(root, checkout, archive)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
