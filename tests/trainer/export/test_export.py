import weakref

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score

import recmill
from features.columns.days import Days
from features.zch.layout import Layout
from recmill import RecmillError
from recmill.api import commands
from tests.support.models import registered_model
from tests.support.project import DAY2, DAY3, DAY4
from tests.support.simulated.shop import spoil, with_column
from trainer.embeddings.blocks import Block
from trainer.export import tables, writing
from trainer.serving.stored.row_format import RowFormat
from trainer.tracking.registry import Registry


@pytest.mark.parametrize("precision", ["int8", "int4", "int2"])
@pytest.mark.parametrize("dim", [4, 16, 20])
def test_each_value_goes_to_the_nearest_of_its_rows_even_steps(precision, dim):
    rows, form = np.random.default_rng(0).normal(size=(50, dim)).astype(np.float32), RowFormat(precision, dim)
    rows[0], rows[1] = 0, 0.25
    stored = tables.encode_rows(torch.from_numpy(rows), form).numpy()
    assert stored.shape == (50, form.bytes)
    for row, found in zip(rows, form.decode(stored), strict=True):
        steps = np.linspace(row.min(), row.max(), 2**form.bits)
        np.testing.assert_allclose(abs(found - row), abs(steps[:, None] - row).min(0), atol=0.006)
    assert (
        tables.encode_rows(torch.full((1, dim), 1e6), form)
        is tables.encode_rows(torch.full((1, 4), 1e6), RowFormat("fp16", 4))
        is None
    )


def test_files_end_on_bucket_boundaries(monkeypatch):
    monkeypatch.setattr(tables, "PIECE_BYTES", 100 * 16)
    assert tables.piece_starts(Layout(7, 30), 4) == [0, 90, 180]
    assert tables.piece_starts(Layout(2, 250), 4) == [0, 100, 200, 250, 350, 450]


def test_a_table_is_read_once_and_only_a_few_of_its_pieces_are_held():
    table, alive, most = torch.arange(8000.0).view(1000, 8), [], []

    def reader(block):
        def read():
            alive.append(weakref.ref(weight := table[block.within(Block(0, 1000, 0, 8))].clone()))
            most.append(sum(each() is not None for each in alive))
            return {"weight": weight}

        return block, read

    pieces = [reader(block) for column in (0, 4) for block in Block(0, 1000, column, 4).cut(70)]
    assert torch.equal(torch.cat(list(tables.recut_dense(pieces, [*range(0, 1000, 45), 1000], 8))), table)
    assert (len(alive), max(most)) == (len(pieces), 2)


def test_precisions_of_a_checkpoint_in_pieces_log_their_true_change_in_auc(shop, monkeypatch):
    monkeypatch.setattr("trainer.checkpoint.writer.PIECE_BYTES", 1500)
    monkeypatch.setattr(tables, "PIECE_BYTES", 900)
    trained, raw = shop.train(), pq.read_table(shop.folder / f"events/{DAY4}")
    exact = shop.holdout_scores(trained).sort_by("__row_id")["score"].to_numpy()
    np.testing.assert_allclose(registered_model(shop, trained).predict(raw)["score"], exact, rtol=0, atol=1e-5)
    assert (registered_model(shop, trained).record.precision, trained["export"]["auc_change"]) == ("fp32", 0)

    moved, registry = [], Registry(shop.load())
    for precision in ("fp16", "int8", "int4", "int2"):
        result = commands.export(shop.load(f"export.precision={precision}"))
        scores, logged = registered_model(shop, result).predict(raw)["score"], registry.metrics(registry.newest())
        change = roc_auc_score(raw["clicked"], scores) - roc_auc_score(raw["clicked"], exact)
        assert logged["export_auc_change"] == result["export"]["auc_change"] == pytest.approx(change, abs=2e-5)
        assert registry.newest().tags["precision"] == precision
        moved.append(abs(scores.to_numpy() - exact).max())
    assert moved == sorted(moved) and 0 < moved[0] < 1e-3

    assert shop.train()["version"] == trained["version"]
    assert shop.train("export.precision=int8")["version"] == 6 == shop.train("export.precision=int8")["version"]
    # This model is as good as the data allows, so rounding moves its AUC either way. With the labels flipped, a rise
    # is a fall.
    if change > 0:
        spoil(shop, DAY4, lambda rows: with_column(rows, "clicked", pc.invert(rows["clicked"]))), shop.fg(day=DAY4)
    with pytest.raises(RecmillError, match="As int2, the AUC falls"):
        commands.export(shop.load("export.precision=int2", "export.max_auc_drop=0"))


def test_an_earlier_and_the_best_checkpoint(shop):
    raw, first, second = pq.read_table(shop.folder / f"events/{DAY4}"), shop.train(end=DAY2), shop.train()
    best = max((first, second), key=lambda result: result["metrics"]["auc"])
    for name, trained in (("1", first), ("best", best), ("latest", second)):
        assert registered_model(shop, commands.export(shop.load(), name)).predict(raw) == registered_model(
            shop, trained
        ).predict(raw)
    assert commands.promote(shop.load())["auc"] == pytest.approx(second["metrics"]["auc"])
    with pytest.raises(RecmillError, match='no checkpoint "7"'):
        commands.export(shop.load(), "7")


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("encode_rows", lambda real: lambda rows, form: real(rows.roll(1, 0), form), "other vectors"),
        ("scoring_map", lambda real: lambda owners, updated: real(owners, ~updated), "other rows"),
        ("trained_model", lambda real: lambda origin: writing.new_model(origin.pipeline), "dense part"),
    ],
)
def test_an_export_that_differs_from_its_checkpoint_is_not_kept(own_market, monkeypatch, name, fault, message):
    monkeypatch.setattr(writing, name, fault(getattr(writing, name)))
    for output in (None, str(own_market.folder / "out")):
        with pytest.raises(RecmillError, match=f"differs from its checkpoint.*{message}"):
            commands.export(own_market.load("export.precision=int8"), output=output)
    assert Registry(own_market.load()).newest() is None
    assert not [path for path in own_market.folder.rglob("*.safetensors") if "store" not in path.parts]


def test_a_damaged_or_a_later_export_is_refused_by_name(own_market, tmp_path):
    commands.export(own_market.load(), output=str(tmp_path / "model"))
    with pytest.raises(RecmillError, match="exists"):
        commands.export(own_market.load(), output=str(tmp_path / "model"))
    folder = tmp_path / "model/artifacts/export"
    for name, change, message in [
        ("table-user.0.safetensors", lambda own: own[:-1] + bytes([own[-1] ^ 1]), "table-user.0.* is damaged"),
        ("side-0.parquet", lambda own: own[:-9], "side-0.parquet .* is damaged"),
        ("recmill.json", lambda own: own.replace(b'"format_version": 5', b'"format_version": 6'), "Upgrade recmill"),
        ("recmill.json", lambda own: own.replace(b'"format_version": 5', b'"format_version": 2'), "no release"),
        ("recmill.json", lambda own: own.replace(b'"precision"', b'"accuracy"'), 'unknown key "accuracy"'),
    ]:
        (folder / name).write_bytes(change(sound := (folder / name).read_bytes()))
        with pytest.raises(RecmillError, match=message):
            recmill.load_model(tmp_path / "model")
        (folder / name).write_bytes(sound)


@pytest.mark.parametrize("dense", ["export", pytest.param("aot", marks=pytest.mark.slow)])
def test_the_dense_part_as_a_program(own_market, champion, new_rows, tmp_path, monkeypatch, dense):
    commands.refresh(
        own_market.load(),
        Days.parse(DAY3),
        commands.export(own_market.load(f"export.dense={dense}"), output=str(tmp_path / "model"))["output"],
    )
    model = recmill.load_model(tmp_path / "model")
    assert model.warning is None and type(model.dense) is not type(champion.dense)
    many = pa.Table.from_pylist(new_rows * 110)
    for rows in (many[:1], many[:2], many):
        np.testing.assert_allclose(model.predict(rows)["score"], champion.predict(rows)["score"], rtol=0, atol=1e-5)

    monkeypatch.setattr(torch, "__version__", "9.0")
    elsewhere = recmill.load_model(tmp_path / "model")
    assert "this is torch 9.0" in elsewhere.warning
    assert elsewhere.predict(new_rows) == champion.predict(new_rows)
