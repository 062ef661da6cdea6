import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, read_checkpoint
from tests.support.project import DAY1, DAY2, Project, hash_key
from trainer.config.sections.optimizers import DenseOptimizer, Schedule
from trainer.planning.plan import new_model
from trainer.step.optimizers import OPTIMIZER_CLASSES, DenseOptimizers


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"type": "step", "steps": 7, "factor": 0.5}, lambda o: lr_scheduler.StepLR(o, 7, 0.5)),
        ({"type": "exponential", "steps": 10, "factor": 0.5}, lambda o: lr_scheduler.ExponentialLR(o, 0.5**0.1)),
        ({"type": "cosine", "steps": 40, "floor": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, 40, 0.1)),
        ({"type": "cosine", "steps": 6, "restarts": True}, lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 6)),
        (
            {"type": "cosine", "steps": 3, "restarts": True, "growth": 2},
            lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2),
        ),
    ],
)
def test_schedules_equal_torchs(ours, theirs):
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], 1), []
    scheduler = theirs(optimizer)
    for _ in range(40):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step(), scheduler.step()
    assert list(map(Schedule(**ours, warmup_steps=4).at, range(44))) == pytest.approx([0.25, 0.5, 0.75, 1, *rates])


@pytest.mark.parametrize("kind", OPTIMIZER_CLASSES)
def test_dense_optimizers_by_group_go_on_from_their_state(kind):
    settings = DenseOptimizer(type=kind, lr=0.1, weight_decay=0.1, groups=[{"match": "*ias", "type": "sgd", "lr": 2}])
    ours, theirs = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    theirs.load_state_dict(ours.state_dict())
    names = {
        "adam": "Adam",
        "adamw": "AdamW",
        "adagrad": "Adagrad",
        "adadelta": "Adadelta",
        "rmsprop": "RMSprop",
        "sgd": "SGD",
    }
    plain = [
        getattr(torch.optim, names[kind])([theirs.weight], 0.1, weight_decay=0.1),
        torch.optim.SGD([theirs.bias], 2, weight_decay=0.1),
    ]
    state = {}
    for step in range(3):
        for model in (ours, theirs):
            model.zero_grad(), model(torch.ones(2)).sin().backward()
        (optimizers := DenseOptimizers(ours, settings, Schedule())).load(state)
        optimizers.step(step), plain[0].step(), plain[1].step()
        state = optimizers.state()
    assert_same_tensors(ours.state_dict(), theirs.state_dict())


@pytest.fixture(scope="module")
def small_store(spark, tmp_path_factory):
    project, rng = Project(tmp_path_factory.mktemp("small")), np.random.default_rng(0)
    for day in (DAY1, DAY2):
        shop = rng.integers(4, size=3000)
        project.day(
            day,
            user=rng.integers(6, size=3000),
            shop=shop,
            w=rng.integers(3, size=3000),
            clicked=rng.random(3000) < 0.05 + shop / 20,
        )
    features = {"shop": {"type": "id", "num_buckets": 4}, "user": {"type": "id", "zch": {"size": 16}}}
    project.configure(source={"path": "events/{dt}", "keep": "w"}, features=features).fg()
    return project


@pytest.fixture
def small(small_store, request):
    name = request.node.name.replace("[", "_").strip("]")
    return Project(small_store.folder).configure(**small_store.sections | {"name": name})


def trained(project, *overrides):
    result = project.train(*overrides, restart=True)
    return result, read_checkpoint(project, project.sections["name"])


@pytest.mark.parametrize(("clip", "l2"), [(None, 0.1), (0.01, 0.1), (None, None)])
def test_steps_with_weights_accumulation_clipping_and_a_schedule_equal_plain_torch(small, clip, l2):
    settings = {
        "embedding_l2": l2,
        "batch_size": 500,
        "accumulate": 3,
        "clip_norm": clip,
        "sample_weight": "w",
        "schedule": {"warmup_steps": 4},
    }
    rates = {"sparse_optimizer": {"type": "sgd", "lr": 2}, "dense_optimizer": {"type": "sgd", "lr": 0.5}}
    small.configure(features={"shop": small.sections["features"]["shop"]}, train=settings | rates)
    model, rows = new_model(small.load()), small.rows(DAY1)
    table = trained(small, "train.tables.shop.frozen=true")[1]["table-shop/weight"].requires_grad_()
    log_odds = 0
    for step in range(2):
        # The bias follows the weighted base rate of the rows so far, with half a row more of each class.
        clicks, counts = (np.array(rows[name][: 1500 * (step + 1)]) for name in ("click", "w"))
        positives = np.average(clicks, weights=counts) * (counted := np.count_nonzero(counts))
        before, log_odds = log_odds, np.log((positives + 0.5) / (counted - positives + 0.5))
        model.deep[-1].bias.data += log_odds - before
        shop, labels, weights = (torch.tensor(rows[name][1500 * step :][:1500]) for name in ("shop", "click", "w"))
        (embeddings := table[shop][:, None]).retain_grad()
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            model(embeddings, torch.empty(1500, 0))[:, 0], labels, reduction="none"
        )
        penalty = l2 or 0.2 / (1 + 1500 * step / 100_000) ** 0.5 / shop.bincount()[shop]
        (weights * (losses + penalty / 2 * embeddings.square().sum((1, 2)))).mean().backward()
        norm = torch.cat([each.grad.flatten() for each in (embeddings, *model.parameters())]).norm()
        for rate, weight in [(2, table), *((0.5, each) for each in model.parameters())]:
            weight.data -= rate * (step + 1) / 4 * weight.grad * (clip / (norm + 1e-6) if clip else 1)
            weight.grad = None
    found = trained(small)[1]
    del found["optimizer/base rates/click"]
    assert_same_tensors(
        found, {"table-shop/weight": table.detach()} | {f"dense/{k}": v for k, v in model.state_dict().items()}, 1e-6
    )


def test_thinned_negatives_leave_the_scores_calibrated(small):
    result, _ = trained(small, "train={negative_rate: 0.25, batch_size: 64, epochs: 4, embedding_l2: 0.001}")
    positives = sum(small.rows(DAY1)["click"])
    assert result["trained_rows"] / 4 == pytest.approx(positives + (3000 - positives) / 4, rel=0.08)
    assert result["metrics"]["calibration"] == pytest.approx(1, abs=0.15)


def test_half_precision_learns_what_full_precision_does(shop):
    full, *halves = (
        shop.train(f"train.{each}", restart=True)["metrics"]
        for each in ("seed=0", "precision=bf16", "precision=fp16", "table_precision=fp16")
    )
    assert [each["auc"] for each in halves] == pytest.approx([full["auc"]] * 3, abs=0.02)
    assert full["logloss"] not in [each["logloss"] for each in halves]
    assert read_checkpoint(shop)["table-user/weight"].dtype == torch.float16


def test_tables_start_from_a_file_and_a_frozen_one_stays(small):
    vectors = np.random.default_rng(0).normal(size=(3, 16)).astype(np.float32)
    small.write("vectors.parquet", {"id": [3, 1, 2], "vector": list(vectors)})
    _, found = trained(
        small, "train.tables={user: {load: vectors.parquet, frozen: true}, shop: {load: vectors.parquet}}"
    )
    users = [found["table-user/keys"].tolist().index(hash_key(user)) for user in (3, 1, 2)]
    np.testing.assert_array_equal(found["table-user/weight"][users, :16], vectors)
    assert 0 < np.abs(found["table-shop/weight"][[3, 1, 2], :16].numpy() - vectors).max() < 0.5
    for content, message in [
        ({"id": [1, 1], "vector": list(vectors[:2])}, '"1" and "1", which share a row'),
        ({"id": [1], "vector": [[0.5]]}, "list of 16 numbers"),
        ({"id": [1]}, 'no column "vector"'),
    ]:
        small.write("vectors.parquet", content)
        with pytest.raises(RecmillError, match=f"train.tables.user.load: .*{message}"):
            trained(small, "train.tables.user.load=vectors.parquet")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.schedule.type=cosine", "needs `steps`"),
        ("train.schedule.steps=5", "steps does not apply to a constant schedule"),
        ("train.dense_optimizer.momentum=0.9", "momentum is for sgd and rmsprop"),
        ("train.dense_optimizer.groups=[{match: 'top.*'}]", "matches no parameter.*deep.0.weight"),
        ("train.tables.usr.frozen=true", 'Did you mean "user"'),
        ("train.sample_weight=user", "feature user does not give one number"),
        ("train.patience=2", "patience needs rows to judge by"),
        ("train.monitor=gauc", "gauc needs metrics.group_by"),
        ("train={split: {type: random}, holdout: 2d}", "either holdout or split"),
        ("train.split={type: last_event}", "needs `by`"),
        ("metrics.slices=usr", 'metrics.slices: "usr" is no label, feature or column'),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, override, message):
    with pytest.raises(RecmillError, match=message):
        Project(tmp_path).train(override)
