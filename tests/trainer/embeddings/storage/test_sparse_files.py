"""Training with `train.table_files`, against training in memory."""

from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.distributed import fit_distributed
from tests.support.models import registered_model
from tests.support.project import DAY1, DAY2, DAY3, DAY4
from tests.support.simulated.tastes import MODEL_OVERRIDES
from trainer.embeddings.storage.shard_store import EmbeddingShardStore
from trainer.models.retrieval.item_tree import ItemTree

FILES, DENSE_SGD = "train.table_files=scratch", "train.dense_optimizer={type: sgd, lr: 0.05}"


def test_from_the_same_first_rows_it_trains_what_memory_does(shop):
    settings = ["train.holdout=0d", DENSE_SGD, "features.user.zch={size: 200, buckets: 2}"]
    shop.fit(*settings, "name=first", "train.shuffle=true")  # every id has its row
    for name, storage in (("memory", []), ("test", [FILES])):
        shop.fit(*settings, *storage, f"name={name}", "train.shuffle=true", init_from="first", start=DAY1)
    from_files = {name: tensor for name, tensor in read_checkpoint(shop).items() if not name.endswith("/rows")}
    assert_same_tensors(from_files, read_checkpoint(shop, "memory"), 1e-5)


def test_it_resumes_bit_for_bit_and_two_ranks_train_what_one_does(shop):
    """Ids are evicted on the way, and then the table grows."""
    settings, grown = [FILES, DENSE_SGD, "train.holdout=0d"], "features.user.zch={size: 200, buckets: 5}"
    shop.fit(*settings, "name=whole", end=DAY3)
    shop.fit(*settings, end=DAY1)
    shop.fit(*settings, end=DAY3)
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))
    assert checkpoint_records(shop)[-1]["sparse"]
    shop.fit(*settings, grown, "name=whole")
    fit_distributed(shop, *settings, grown, "train.pipelined=true", nproc=2)
    assert len(checkpoint_records(shop)[-1]["pieces"]["user"]) == 2
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"), 1e-5)


def test_a_first_tree_is_built_from_initialized_rows_and_not_from_zeros(tastes, monkeypatch):
    vectors_read, real_read = [], EmbeddingShardStore.read

    def recording_read(*arguments, **options):
        vectors_read.append(real_read(*arguments, **options))
        return vectors_read[-1]

    monkeypatch.setattr(EmbeddingShardStore, "read", recording_read)
    monkeypatch.setattr(ItemTree, "rebuild", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        tastes.fit("model.type=tdm", *MODEL_OVERRIDES["tdm"], FILES)
    vectors = torch.cat(vectors_read)
    assert len(vectors) > 1 and vectors.any(1).all()


def test_tables_in_memory_resume_from_a_checkpoint_of_files(shop):
    shop.fit(FILES, end=DAY2)
    shop.fit("train.sparse_optimizer.lr=1e-30", end=DAY3)
    sparse, dense = read_checkpoint(shop, index=0), read_checkpoint(shop)
    assert len(rows := sparse["table-tags/rows"]) == 2
    assert torch.equal(dense["table-tags/weight"][rows], sparse["table-tags/weight"])
    assert dense["table-tags/weight"].ne(0).all() and not checkpoint_records(shop)[-1]["sparse"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_tables_far_past_memory_train_export_and_score(project, precision):
    """16 billion values. The holdout has ids that training never met, whose rows are zeros."""
    rng = np.random.default_rng(0)
    for day, ids in zip((DAY1, DAY2, DAY3, DAY4), (60, 60, 60, 70), strict=True):
        user = rng.integers(ids, size=500)
        project.write_events(day, user=user, clicked=rng.random(500) < np.where(user % 2, 0.9, 0.1))
    project.configure(
        features={"user": {"type": "id", "hash_bucket_size": 32_000_000}},
        model={"type": "deepfm", "embedding_dim": 508},
        train={"table_files": "scratch", "batch_size": 50, "sparse_optimizer": {"type": "rowwise_adagrad"}},
        export={"precision": precision},
    ).fg()
    result = project.train()
    assert result["metrics"]["auc"] > 0.8 and result["usage"]["table_disk_bytes"] < 2**26
    assert sum(path.stat().st_size for path in project.folder.rglob("*.safetensors")) < 2**23
    assert len(read_checkpoint(project)["table-user/rows"]) == 60
    scores = registered_model(project, result).predict(pq.read_table(project.folder / f"events/{DAY4}/part.parquet"))
    held_out = project.holdout_scores(result)["score"]
    np.testing.assert_allclose(np.sort(scores["score"]), np.sort(held_out), atol=1e-5 if precision == "fp32" else 0.01)
