"""The projects and the commands whose results are recorded. Together they reach every model family."""

from dataclasses import dataclass

SMALL_STEPS = ["--set", "train.batch_size=1024"]
RANKERS = [
    "wide_and_deep",
    "deepfm",
    "dlrm",
    "dcn",
    "dcn_v2",
    "xdeepfm",
    "masknet",
    "wukong",
    "multi_tower",
    "din",
    "rocket_launching",
]
MULTI_TASK_RANKERS = ["shared_bottom", "mmoe", "ple", "dbmtl", "dc2vr", "pepnet"]
DAY2, DAY3, DAY4 = "2025-03-02", "2025-03-03", "2025-03-04"


@dataclass(frozen=True)
class Case:
    project: str
    commands: list[list[str]]
    """Each is a command's name and its options. The pipeline file goes between them."""
    builds_store: bool = False
    """Whether it starts from raw events. Other cases start from the store that was built when recording."""


def setting(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def scored(command, day):
    rows = f"events/{day}/part.parquet"
    return [command, "--model", "models:/test/1", "--input", rows, "--output", f"{command}.parquet"]


def ranker(*overrides):
    return Case("tasks", [["train", *SMALL_STEPS, *setting(*overrides)], scored("predict", DAY2)])


def retriever(*overrides):
    options = setting("train.batch_size=128", *overrides)
    return Case("tastes", [["train", *options], ["recommend", *scored("recommend", DAY4)[1:3], *USERS]])


def sequential(model, *overrides):
    options = setting(f"model={model}", *overrides)
    return Case("listens", [["train", *options], ["eval", "--model", "models:/test/1", *options]])


def daily(*overrides):
    """Two versions, each through the gate, and then every way to evaluate them."""
    options = setting(*overrides)
    commands = [
        ["train", "--end", DAY3],
        ["promote"],
        ["train", "--scheduled"],
        ["promote"],
        ["eval", "--model", "models:/test/1"],
        ["eval", "--checkpoint", "latest"],
    ]
    return [[*command, *options] for command in commands]


USERS = ["--input", "users.parquet", "--output", "recommend.parquet"]
NEXT_ITEM = "embedding_dim: 10, heads: 2, dropout: 0.05, temperature: 0.2, label: played"
DLRM_HSTU = "{type: dlrm_hstu, embedding_dim: 8, width: 16, heads: 2, tasks: [keen, loud]}"
COMPARE = ["compare", "models:/test/1", "models:/test/2"]

PROJECTS = ("shop", "tasks", "tastes", "listens", "market", "outcomes")
CASES = {f"store/{project}": Case(project, [["fg"]], builds_store=True) for project in PROJECTS}
CASES |= {f"ranking/{name}": ranker(f"model={{type: {name}, tasks: [click]}}") for name in RANKERS}
CASES |= {f"multitask/{name}": ranker(f"model={{type: {name}, tasks: [click, buy]}}") for name in MULTI_TASK_RANKERS}
CASES |= {f"retrieval/{name}": retriever(f"model.type={name}") for name in ("dssm", "dat", "mind")}
CASES |= {
    "retrieval/tdm": retriever("model.type=tdm", "model.depth=4", "model.beam=16", "model.dropout=0.05"),
    "retrieval/epochs": retriever("model.selection=true", "model.norm=batch", "train.epochs=2", "train.shuffle=false"),
    "sequential/hstu": sequential(f"{{type: hstu, {NEXT_ITEM}}}", "train.batch_size=8", "train.embedding_l2=0.01"),
    "sequential/sasrec": sequential(f"{{type: sasrec, {NEXT_ITEM}}}", "train.batch_size=8"),
    "sequential/dlrm_hstu": sequential(DLRM_HSTU, "train.batch_size=128"),
    "sequential/accumulated": sequential(
        DLRM_HSTU, "train.batch_size=64", "train.accumulate=2", "model.task_weights=pareto", "model.selection=true"
    ),
    "sequential/mlperf": sequential(DLRM_HSTU, "train.batch_size=128", "train.mlperf={eval_every: 0.3, target: 0.99}"),
    "options/layers": ranker(
        "model={type: xdeepfm, tasks: {click: {loss: focal}, buy: {loss: {type: jrc, session: user}}},"
        " task_weights: pareto, number_embeddings: [{type: autodis, features: price}, mlp], selection: true,"
        " groups: {wide: [user, item]}, norm: batch, dropout: 0.1}"
    ),
    "options/tasks": ranker(
        "model={type: mmoe, encoder: self_attention,"
        " tasks: {click: {}, watch: {loss: l2}, stars: {loss: {type: softmax_cross_entropy, classes: 3}}}}",
        "metrics={group_by: user, slices: [noise]}",
    ),
    "options/user_class": ranker("model={type: 'user_model.py:Linear', tasks: [click]}"),
    "options/accumulated": ranker("train.accumulate=3", "train.clip_norm=0.05", "train.negative_rate=0.5"),
    "options/fp16": ranker("train.precision=fp16", "train.table_precision=fp16", "export.precision=int8"),
    "options/table_files": ranker("train.table_files=tables", "train.embedding_l2=null"),
    "options/validation": ranker("train.epochs=3", "train.patience=1", "train.split={type: random, validation: 0.1}"),
    "options/feature_types": Case("market", [["train"], ["eval", "--model", "models:/test/1"], ["check"]]),
    "options/outcomes": Case("outcomes", [["train", *SMALL_STEPS]]),
    "daily/ranking": Case("shop", [*daily("train.embedding_l2=null"), COMPARE]),
    "daily/retrieval": Case("tastes", [*daily("train.batch_size=128"), COMPARE]),
    "daily/stream": Case("shop", [["train", "--end", DAY3], ["promote"], ["stream", "--until-caught-up"]]),
    "semantic/kmeans": Case("shop", [["semantic-ids"]]),
    "semantic/vae": Case(
        "shop", [["semantic-ids", *setting("semantic_ids.method=rq_vae", "semantic_ids.vae.steps=20")]]
    ),
    "ranks/ranking": Case("shop", [["train", "--nproc", "2", *setting("train.sharding=row_wise")]]),
    "ranks/retrieval": Case("tastes", [["train", "--nproc", "2", *setting("train.batch_size=128")]]),
}
