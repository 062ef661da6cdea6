"""The projects and the commands whose results are recorded. Together they reach every model family."""

from dataclasses import dataclass

BATCH_OPTIONS = ["--set", "train.batch_size=1024"]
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


def set_options(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def ranker_case(*overrides):
    files = ["--input", f"events/{DAY2}/part.parquet", "--output", "predict.parquet"]
    predict = ["predict", "--model", "models:/test/1", *files]
    return Case("tasks", [["train", *BATCH_OPTIONS, *set_options(*overrides)], predict])


def retriever_case(*overrides):
    options = set_options("train.batch_size=128", *overrides)
    return Case("tastes", [["train", *options], ["recommend", "--model", "models:/test/1", *RECOMMEND_FILES]])


def sequential_case(model, *overrides):
    options = set_options(f"model={model}", *overrides)
    return Case("listens", [["train", *options], ["eval", "--model", "models:/test/1", *options]])


def daily_commands(*overrides):
    """Commands that train and promote two versions, and then evaluate the first one and the latest checkpoint."""
    options = set_options(*overrides)
    commands = [
        ["train", "--end", DAY3],
        ["promote"],
        ["train", "--scheduled"],
        ["promote"],
        ["eval", "--model", "models:/test/1"],
        ["eval", "--checkpoint", "latest"],
    ]
    return [[*command, *options] for command in commands]


RECOMMEND_FILES = ["--input", "users.parquet", "--output", "recommend.parquet"]
NEXT_ITEM_OPTIONS = "embedding_dim: 10, heads: 2, dropout: 0.05, temperature: 0.2, label: played"
DLRM_HSTU = "{type: dlrm_hstu, embedding_dim: 8, width: 16, heads: 2, tasks: [keen, loud]}"
COMPARE = ["compare", "models:/test/1", "models:/test/2"]

PROJECTS = ("shop", "tasks", "tastes", "listens", "market", "outcomes")
CASES = {f"store/{project}": Case(project, [["fg"]], builds_store=True) for project in PROJECTS}
CASES |= {f"ranking/{name}": ranker_case(f"model={{type: {name}, tasks: [click]}}") for name in RANKERS}
CASES |= {
    f"multitask/{name}": ranker_case(f"model={{type: {name}, tasks: [click, buy]}}") for name in MULTI_TASK_RANKERS
}
CASES |= {f"retrieval/{name}": retriever_case(f"model.type={name}") for name in ("dssm", "dat", "mind")}
CASES |= {
    "retrieval/tdm": retriever_case("model.type=tdm", "model.depth=4", "model.beam=16", "model.dropout=0.05"),
    "retrieval/epochs": retriever_case(
        "model.selection=true", "model.norm=batch", "train.epochs=2", "train.shuffle=false"
    ),
    "sequential/hstu": sequential_case(
        f"{{type: hstu, {NEXT_ITEM_OPTIONS}}}", "train.batch_size=8", "train.embedding_l2=0.01"
    ),
    "sequential/sasrec": sequential_case(f"{{type: sasrec, {NEXT_ITEM_OPTIONS}}}", "train.batch_size=8"),
    "sequential/dlrm_hstu": sequential_case(DLRM_HSTU, "train.batch_size=128"),
    "sequential/accumulated": sequential_case(
        DLRM_HSTU, "train.batch_size=64", "train.accumulate=2", "model.task_weights=pareto", "model.selection=true"
    ),
    "sequential/mlperf": sequential_case(
        DLRM_HSTU, "train.batch_size=128", "train.mlperf={eval_every: 0.3, target: 0.99}"
    ),
    "options/layers": ranker_case(
        "model={type: xdeepfm, tasks: {click: {loss: focal}, buy: {loss: {type: jrc, session: user}}},"
        " task_weights: pareto, number_embeddings: [{type: autodis, features: price}, mlp], selection: true,"
        " groups: {wide: [user, item]}, norm: batch, dropout: 0.1}"
    ),
    "options/tasks": ranker_case(
        "model={type: mmoe, encoder: self_attention,"
        " tasks: {click: {}, watch: {loss: l2}, stars: {loss: {type: softmax_cross_entropy, classes: 3}}}}",
        "metrics={group_by: user, slices: [noise]}",
    ),
    "options/user_class": ranker_case("model={type: 'user_model.py:Linear', tasks: [click]}"),
    "options/accumulated": ranker_case("train.accumulate=3", "train.clip_norm=0.05", "train.negative_rate=0.5"),
    "options/fp16": ranker_case("train.precision=fp16", "train.table_precision=fp16", "export.precision=int8"),
    "options/table_files": ranker_case("train.table_files=tables", "train.embedding_l2=null"),
    "options/validation": ranker_case(
        "train.epochs=3", "train.patience=1", "train.split={type: random, validation: 0.1}"
    ),
    "options/feature_types": Case("market", [["train"], ["eval", "--model", "models:/test/1"], ["check"]]),
    "options/outcomes": Case("outcomes", [["train", *BATCH_OPTIONS]]),
    "daily/ranking": Case("shop", [*daily_commands("train.embedding_l2=null"), COMPARE]),
    "daily/retrieval": Case("tastes", [*daily_commands("train.batch_size=128"), COMPARE]),
    "daily/stream": Case("shop", [["train", "--end", DAY3], ["promote"], ["stream", "--until-caught-up"]]),
    "semantic/kmeans": Case("shop", [["semantic-ids"]]),
    "semantic/vae": Case(
        "shop", [["semantic-ids", *set_options("semantic_ids.method=rq_vae", "semantic_ids.vae.steps=20")]]
    ),
    "ranks/ranking": Case("shop", [["train", "--nproc", "2", *set_options("train.sharding=row_wise")]]),
    "ranks/retrieval": Case("tastes", [["train", "--nproc", "2", *set_options("train.batch_size=128")]]),
}
