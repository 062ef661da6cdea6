"""Tables on embedding servers, with the trainer in the tests' own process."""

from collections import defaultdict
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

from features.io.locations import Location
from features.runtime.errors import RecmillError
from tests.support.checkpoints import assert_same_tensors, checkpoint_records, read_checkpoint
from tests.support.project import DAY2
from tests.support.simulated.listens import VARIANTS
from tests.support.simulated.shop import DAY_ROWS
from tests.support.simulated.tastes import MODEL_OVERRIDES
from tests.trainer.models.test_every_model import CASES
from trainer.cluster.served import ServerHolders, ShardOnServer
from trainer.cluster.wire import unwired, wired

IN_STEP = "train.hybrid.staleness=1"
# Adam, and Adagrad in its first step, turn the rounding of a gradient near 0 into a whole step.
DENSE_SGD = "train.dense_optimizer={type: sgd, lr: 0.05}"
SGD = [DENSE_SGD, "train.sparse_optimizer={type: sgd, lr: 0.5}"]


def test_the_embedded_ray_listens_on_the_loopback_alone_and_has_no_dashboard(servers):
    commands, hosts = [], set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # it has ended, and may be a zombie
            if "ray" in (command := " ".join(process.cmdline()[:3])).lower():
                commands.append(command)
                hosts |= {own.laddr.ip for own in process.net_connections() if own.status == "LISTEN"}
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not [each for each in commands if "dashboard.py" in each]


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad", "sgd"])
def test_with_a_staleness_of_one_it_is_synchronous_training(shop, on_servers, optimizer):
    settings = [f"train.sparse_optimizer.type={optimizer}"]
    plain, hybrid = shop.train(*settings, "name=plain"), on_servers(shop, *settings, IN_STEP)
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "plain"), 1e-5)
    assert hybrid["metrics"] == pytest.approx(plain["metrics"], abs=1e-5)
    assert (hybrid["usage"]["staleness_max"], hybrid["trained_rows"]) == (1, 3 * DAY_ROWS)
    assert [(each["row"], each["rows"]) for each in checkpoint_records(shop)[-1]["pieces"]["user"]] == [
        (0, 28),
        (28, 28),
    ]


@pytest.mark.parametrize("case", ["parts", "din", "pepnet"])
def test_rankers_train_unchanged(store, on_servers, case):
    settings = [*SGD, "train.batch_size=601", "train.accumulate=2", "train.clip_norm=0.5"]
    store.configure(model=CASES[case]).train(*settings, "name=plain"), on_servers(store, *settings, IN_STEP)
    assert_same_tensors(read_checkpoint(store), read_checkpoint(store, "plain"), 1e-5)


@pytest.mark.parametrize(
    ("fixture", "settings"),
    [
        ("tastes", ["model.type=mind"]),
        ("tastes", ["model.type=tdm", *MODEL_OVERRIDES["tdm"]]),
        ("listens", VARIANTS["hstu"]),
        ("listens", VARIANTS["dlrm_hstu"]),
    ],
    ids=["mind", "tdm", "hstu", "dlrm_hstu"],
)
def test_retrieval_and_timeline_models_train_unchanged(request, on_servers, fixture, settings):
    project = request.getfixturevalue(fixture)
    slowly = ["train.dense_optimizer={type: sgd, lr: 0.001}", "train.sparse_optimizer={type: sgd, lr: 0.001}"]
    settings = [*settings, *slowly, "train.epochs=1", "train.batch_size=1024"]
    project.train(*settings, "name=plain"), on_servers(project, *settings, IN_STEP)
    assert_same_tensors(read_checkpoint(project), read_checkpoint(project, "plain"), 1e-5)
    assert on_servers(project, *settings, "name=stale", "train.batch_size=64")["usage"]["staleness_max"] > 1


@pytest.mark.parametrize("staleness", [2, 8])
def test_a_batch_sees_every_gradient_but_those_that_its_staleness_allows(shop, on_servers, monkeypatch, staleness):
    """With SGD, a row that a server gives is its first vector less the gradients that have been applied."""
    asked, sent, ask, update = [], [], ServerHolders.ask, ServerHolders.update

    def asking(holders, places, training):
        vectors = ask(holders, places, training)
        asked.extend([(places[0], vectors)] * training)
        return vectors

    def updating(holders, places, gradients, rate):
        sent.append(dict(zip(places[0].tolist(), gradients * rate, strict=True)))
        update(holders, places, gradients, rate)

    monkeypatch.setattr(ServerHolders, "ask", asking), monkeypatch.setattr(ServerHolders, "update", updating)
    result = on_servers(shop, *SGD, f"train.hybrid.staleness={staleness}", memories=[2**30], end=DAY2)
    first, moved = {}, defaultdict(float)
    for batch, (places, vectors) in enumerate(asked):
        for place, change in sent[batch - staleness].items() if batch >= staleness else ():
            moved[place] -= change
        for place, vector in zip(places.tolist(), vectors(), strict=True):
            torch.testing.assert_close(vector, first.setdefault(place, vector) + moved[place], atol=1e-6, rtol=0)
    assert len(asked) == len(sent) == 24
    assert result["usage"]["staleness_max"] == staleness
    assert result["usage"]["staleness_mean"] == pytest.approx(np.minimum(np.arange(1, 25), staleness).mean())


def test_it_learns_with_stale_rows_and_half_precision_on_the_wire(shop, on_servers):
    full, half = on_servers(shop, "name=full"), on_servers(shop, "train.hybrid.wire=fp16")
    assert 0.8 < half["metrics"]["auc"] == pytest.approx(full["metrics"]["auc"], abs=0.002)
    assert not torch.equal(
        read_checkpoint(shop)["table-user/weight"], read_checkpoint(shop, "full")["table-user/weight"]
    )


def test_half_precision_keeps_rows_that_are_tiny_huge_or_zero():
    rows = torch.randn(4, 16, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e-12], [1], [1e9], [0]])
    assert wired(rows, True)[0].dtype == np.float16
    assert ((unwired(*wired(rows, True)) - rows).abs() <= rows.abs().amax(1, keepdim=True) / 2048).all()


def test_one_checkpoint_goes_from_servers_to_one_process_and_on_to_more_servers(shop, on_servers):
    """On the way the table of users grows, which moves rows from one server to another."""
    days, grown = ["train.holdout=0d", DENSE_SGD], "features.user.zch={size: 200, buckets: 5}"
    shop.train(*days, "name=plain", end="2025-03-02"), shop.train(*days, "name=plain", grown)
    on_servers(shop, *days, IN_STEP, end="2025-03-01"), shop.train(*days, end="2025-03-02")
    on_servers(shop, *days, IN_STEP, grown, memories=[3 * 2**30, 2**30, 2**30])
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "plain"), 1e-5)
    assert [each["rows"] for each in checkpoint_records(shop)[-1]["pieces"]["user"]] == [120, 40, 40]


def test_servers_keep_tables_in_files_as_a_trainer_does(shop, on_servers):
    files = ["train.table_files=scratch", DENSE_SGD]
    plain, hybrid = shop.train(*files, "name=plain"), on_servers(shop, *files, IN_STEP)
    assert_same_tensors(read_checkpoint(shop), read_checkpoint(shop, "plain"), 1e-5)
    assert hybrid["metrics"] == pytest.approx(plain["metrics"], abs=1e-5)
    assert hybrid["usage"]["table_disk_bytes"] > 0


def test_a_servers_errors_reach_the_user_plainly(shop, on_servers):
    with pytest.raises(RecmillError, match="do not fit on 2 servers.*\n.*Add servers"):
        on_servers(shop, memories=[4000, 4000])
    with pytest.raises(RecmillError, match="^train.table_files: cannot make a sparse file"):
        on_servers(shop, "train.table_files=items.csv/scratch")
    on_servers(shop, end=DAY2)
    next(shop.folder.glob("store/checkpoints/test/*/table-user.28.0.safetensors")).write_bytes(b"torn")
    with pytest.raises(RecmillError, match="^Cannot read the checkpoint .*table-user.28.0"):
        on_servers(shop)


def test_a_server_that_cannot_see_the_store_fails_the_checkpoint(shop, on_servers, monkeypatch):
    saver, elsewhere = ShardOnServer.saver, Location.of(shop.folder / "not-mounted")
    monkeypatch.setattr(ShardOnServer, "saver", lambda *given: lambda _, name: saver(*given)(elsewhere, name))
    with pytest.raises(RecmillError, match="Cannot write the checkpoint.*not-mounted"):
        on_servers(shop, end=DAY2)
    assert checkpoint_records(shop) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.hybrid={servers: 2, memory: [1GB]}"], "memory has 1 sizes, and servers is 2"),
        (["train.hybrid={}", "train.sharding=row_wise"], "Leave out sharding"),
        (["train.hybrid={}", "train.pipelined=true"], "Leave out pipelined"),
        (["train.table_files=s3://bucket/x"], "not a URI"),
        (["train.readers={least: 5}"], "least is 5, which is over most, 4"),
    ],
)
def test_settings_that_cannot_hold_are_refused(built, settings, message):
    with pytest.raises(RecmillError, match=message):
        built.load(*settings)
