"""Writes the raw events and the pipeline file of each project that the cases run on. All data is simulated."""

import pyarrow as pa

from benchmarks import late_outcomes
from tests.support.project import Project
from tests.support.simulated.listens import write_listens
from tests.support.simulated.market import STATELESS_FEATURES, random_rows, write_feature_files
from tests.support.simulated.shop import write_shop
from tests.support.simulated.tasks import write_tasks
from tests.support.simulated.tastes import write_tastes
from tests.trainer.semantic.simulated import clustered_items

USER_MODEL = """
import torch


class Linear(torch.nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.top = torch.nn.Linear(inputs.width, inputs.outputs)

    def forward(self, embeddings, numbers):
        return self.top(torch.cat([embeddings.flatten(1), numbers], 1))
"""
FITTED_AND_POINT_IN_TIME = {
    "word": {"type": "id", "vocab": {"size": 3}, "default": "oat"},
    "level": {"type": "raw", "input": "price", "quantiles": 4},
    "scaled": {"type": "raw", "input": "price", "normalizer": "zscore"},
    "shelf": {"type": "id", "hash_bucket_size": 300},
    "seen": {"type": "history", "input": "item", "by": "user", "length": 5},
    "eager": {"type": "rate", "input": "click", "by": "user", "window": "2d", "normalizer": "zscore"},
    "views": {"type": "count", "by": ["item", "word"], "boundaries": [1, 3]},
}


def write_filtered_market(folder):
    project = Project(folder)
    write_feature_files(project)
    project.write("log.parquet", pa.Table.from_pylist(random_rows(0, 800, 4)))
    project.write("items.csv", "item,shelf\n" + "".join(f"{item},s{item % 4}\n" for item in range(17)))
    joins = [{"path": "items.csv", "key": "item"}]
    source = {"path": "log.parquet", "time": "ts", "joins": joins, "where": "price is null or price < 9"}
    project.configure(source=source, features=STATELESS_FEATURES | FITTED_AND_POINT_IN_TIME, train={"batch_size": 32})


def write_projects(root):
    for name in ("shop", "tasks", "tastes", "listens", "market", "outcomes"):
        (root / name).mkdir(parents=True)
    item_ids, vectors, _, _ = clustered_items(200)
    shop = write_shop(root / "shop").configure(semantic_ids={"vectors": "vectors.parquet", "codebooks": [4, 4]})
    shop.write("vectors.parquet", {"id": item_ids, "vector": list(vectors)})
    write_tasks(root / "tasks").write("user_model.py", USER_MODEL)
    write_tastes(root / "tastes").write("users.parquet", {"user": list(range(70)), "hour": [0.05] * 70})
    write_listens(root / "listens")
    write_filtered_market(root / "market")
    Project(root / "outcomes").configure(**late_outcomes.PIPELINE)
    late_outcomes.simulate(root / "outcomes", 10, 1000, 0)
