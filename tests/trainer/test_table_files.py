"""Tables in sparse files."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.models import registered_model
from tests.support.project import DAY1, DAY2, DAY3, DAY4
from tests.support.simulated.tastes import MODEL_OVERRIDES
from trainer.config.sections.train import TrainSpec
from trainer.embeddings.blocks import Block
from trainer.embeddings.shard_store import EmbeddingShardStore
from trainer.embeddings.shards import Noise
from trainer.models.retrieval.item_tree import ItemTree

FILES, DENSE_SGD = "train.table_files=scratch", "train.dense_optimizer={type: sgd, lr: 0.05}"


def holder_of(folder, rows, dim, optimizer="adagrad", first=0):
    settings = TrainSpec(table_files=str(folder), sparse_optimizer={"type": optimizer})
    holder = EmbeddingShardStore({"t": Block(first, rows, 0, dim)}, dim, settings)
    holder.shards["t"].start(Noise(0, "t", Block(0, first + rows, 0, dim)))
    return holder


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adagrad", "sgd"])
def test_rows_past_4_gib_get_their_own_updates_and_no_others(tmp_path, optimizer):
    dim, edge = 128, 2**32 // 512
    holder = holder_of(tmp_path, 5 * edge, dim, optimizer)
    updated = np.array([3, edge - 2, edge - 1, edge, edge + 7, 2 * edge + 11, 4 * edge + 13, 5 * edge - 1])
    # Where an offset that has wrapped around would land, and the neighbours.
    near = {row % edge + lap * edge + step for row in updated for lap in range(5) for step in (-1, 0, 1)}
    others = np.array(sorted(row for row in near - set(updated) if 0 <= row < 5 * edge))
    before, others_before = holder.read(updated, True), holder.read(others, True)
    gradients = torch.randn(len(updated), dim, generator=torch.Generator().manual_seed(0))
    holder.update(np.tile(updated, 2), gradients.repeat(2, 1) / 2, 0.1)

    sizes = {"sgd": 1, "adagrad": gradients.abs(), "rowwise_adagrad": gradients.square().mean(1, keepdim=True).sqrt()}
    torch.testing.assert_close(
        holder.read(updated, False), before - 0.1 * gradients / sizes[optimizer], atol=1e-4, rtol=0
    )
    assert torch.equal(holder.read(others, False), others_before)
    assert not holder.shards["t"].take(others).get("momentum1", torch.zeros(1)).any()
    assert 0 < holder.disk_bytes < 2**26 and not list(tmp_path.iterdir())


def test_a_row_starts_when_training_touches_it_whatever_else_has_been_touched(tmp_path):
    whole, part, rows = holder_of(tmp_path, 5000, 16), holder_of(tmp_path, 1000, 16, first=4000), np.arange(5000)
    assert not whole.read(rows, False).any() and not whole.disk_bytes
    vectors = whole.read(rows, True)
    assert torch.equal(part.read(np.array([999, 7]), True), vectors[[4999, 4007]])
    assert (vectors.mean(), vectors.std()) == pytest.approx((0, 0.01), abs=2e-4)
    assert (torch.corrcoef(vectors.T) - torch.eye(16)).abs().max() < 0.06


def test_a_full_disk_is_an_error_and_not_a_crash(tmp_path, monkeypatch):
    holder = holder_of(tmp_path, 1000, 16)
    monkeypatch.setattr(os, "fstatvfs", lambda _: SimpleNamespace(f_bavail=10, f_frsize=4096))
    with pytest.raises(RecmillError, match="has only 41.0 kB free"):
        holder.read(np.arange(5), True)


def test_from_the_same_first_rows_it_trains_what_memory_does(shop):
    settings = ["train.holdout=0d", DENSE_SGD, "features.user.zch={size: 200, buckets: 2}"]
    shop.train(*settings, "name=first", "train.shuffle=true")  # every id has its row
    for name, where in (("memory", []), ("test", [FILES])):
        shop.train(*settings, *where, f"name={name}", "train.shuffle=true", init_from="first", start=DAY1)
    of_files = {name: own for name, own in read_checkpoint(shop).items() if not name.endswith("/rows")}
    assert_same_tensors(of_files, read_checkpoint(shop, "memory"), 1e-5)


def test_it_resumes_bit_for_bit_and_two_ranks_train_what_one_does(shop):
    """Ids are evicted on the way, and then the table grows."""
    settings, grown = [FILES, DENSE_SGD, "train.holdout=0d"], "features.user.zch={size: 200, buckets: 5}"
    shop.train(*settings, "name=whole", end=DAY3)
    shop.train(*settings, end=DAY1), shop.train(*settings, end=DAY3)
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"))
    assert checkpoint_records(shop)[-1]["sparse"]
    shop.train(*settings, grown, "name=whole"), shop.train(*settings, grown, "train.pipelined=true", nproc=2)
    assert len(checkpoint_records(shop)[-1]["pieces"]["user"]) == 2
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "whole"), 1e-5)


def test_a_first_tree_is_planted_from_started_rows_and_not_from_zeros(tastes, monkeypatch):
    found, read = [], EmbeddingShardStore.read
    monkeypatch.setattr(EmbeddingShardStore, "read", lambda *arguments: found.append(read(*arguments)) or found[-1])
    monkeypatch.setattr(ItemTree, "plant", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        tastes.train("model.type=tdm", *MODEL_OVERRIDES["tdm"], FILES)
    assert len(rows := torch.cat(found)) > 1 and rows.any(1).all()


def test_memory_goes_on_from_files(shop):
    shop.train(FILES, end=DAY2), shop.train("train.sparse_optimizer.lr=1e-30", end=DAY3)
    sparse, dense = read_checkpoint(shop, index=0), read_checkpoint(shop)
    assert len(rows := sparse["table-tags/rows"]) == 2
    assert torch.equal(dense["table-tags/weight"][rows], sparse["table-tags/weight"])
    assert dense["table-tags/weight"].ne(0).all() and not checkpoint_records(shop)[-1]["sparse"]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_tables_far_past_memory_train_export_and_score(project, precision):
    """16 billion values. The holdout has ids that training never met, whose rows are zeros."""
    rng = np.random.default_rng(0)
    for day, ids in zip((DAY1, DAY2, DAY3, DAY4), (60, 60, 60, 70), strict=True):
        user = rng.integers(ids, size=500)
        project.day(day, user=user, clicked=rng.random(500) < np.where(user % 2, 0.9, 0.1))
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
