import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from typer.testing import CliRunner

import recmill
from features.zch.layout import Layout
from recmill import RecmillError
from recmill.api import commands
from recmill.cli import app
from trainer.serving.stored.export import LocationFolder
from trainer.serving.stored.row_format import BITS, RowFormat
from trainer.sharded_serving.shard import ServingShard, look_up_on_device


@pytest.fixture(scope="module")
def exports(market, tmp_path_factory):
    """A folder for each precision, whose files hold 40 rows or so."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.export.tables.PIECE_BYTES", 40 * 80)
        folders = {precision: str(tmp_path_factory.mktemp("exports") / precision) for precision in BITS}
        for precision, folder in folders.items():
            commands.export(market.load(f"export.precision={precision}"), output=folder)
    return folders


@pytest.fixture(scope="module")
def rows(new_rows):
    return pa.Table.from_pylist([row | {"ts": row["ts"] + 86_400} for row in new_rows])


@pytest.mark.parametrize("precision", BITS)
@pytest.mark.parametrize("memory", [[80, 40, 40], [3, 0, 1, 2], [1] * 9, [1]], ids=str)
def test_sharded_scores_equal_unsharded_ones(exports, rows, precision, memory):
    whole, sharded = (recmill.load_model(exports[precision], memory=own) for own in (None, memory))
    examples = whole.unpack(rows)
    for name in ("user", "item", "tags"):
        assert (np.diff(examples.bags[name].offsets) == 0).any()
    assert whole.features.features["item"].zch.layout.count_unknown(examples.bags["item"].ids)
    assert len(memory) == 1 or np.count_nonzero(sharded.placement.tables["tags"].buckets) > 1

    for name, bags in sharded.unpack(rows).bags.items():
        np.testing.assert_array_equal(bags.ids, examples.bags[name].ids)
    torch.testing.assert_close(sharded.tables.pooled(examples.bags), whole.tables.pooled(examples.bags))
    for name in ("seen", "trail"):
        torch.testing.assert_close(*(model.tables.steps(name, examples.bags[name]) for model in (sharded, whole)))
    for some in (rows, rows[:1], rows[:0]):
        np.testing.assert_allclose(sharded.predict(some)["score"], whole.predict(some)["score"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("precision", BITS)
def test_the_plan_counts_what_each_shard_holds(exports, precision):
    model = recmill.load_model(exports[precision], memory=[2, 0, 1, 1])
    for number, shard in enumerate(model.tables.shards):
        modules = filter(None, (shard.bags, shard.sequences))
        held = sum(own.tbes[0].weights_host.nbytes for own in modules) + sum(own.nbytes for own in shard.keys.values())
        planned = model.placement.bytes_on(number) - model.placement.dense_bytes * (number == 0)
        assert 0 <= planned - held <= 128 * len(shard.spans)
        for table, keys in shard.keys.items():
            buckets = model.features.zch_tables()[table].layout.buckets
            first = sum(model.placement.tables[table].buckets[:number])
            assert {int(key) % buckets for key in keys if key >= 0} <= set(
                range(first, first + model.placement.tables[table].buckets[number])
            )
    assert not model.tables.shards[1].spans


def test_a_shard_reads_only_the_files_of_its_buckets(exports, monkeypatch):
    export, read = recmill.load_model(exports["int8"]).export, []
    monkeypatch.setattr(
        LocationFolder, "read", lambda self, name, real=LocationFolder.read: read.append(name) or real(self, name)
    )
    ServingShard(export, RowFormat("int8", 20), {"item": range(60, 120), "user": range(0)}, torch.device("cpu"))
    assert read == ["table-item.40.safetensors", "table-item.80.safetensors"]


def test_the_lookup_for_gpus_agrees_with_the_compiled_one():
    layout, rng = Layout(6, 150), np.random.default_rng(0)
    owners, keys = layout.empty(), rng.integers(2**63, size=3000)
    for key in keys[:700]:  # anywhere in its bucket, so that some lie past their probes
        owners[key % 6 * 150 + rng.integers(149)] = key
    own = keys[(keys % 6 >= 2) & (keys % 6 < 5)]
    expected = layout.lookup(owners, own)
    assert 100 < layout.count_unknown(expected) < len(own) - 100
    np.testing.assert_array_equal(look_up_on_device(layout, torch.from_numpy(owners[300:750]), own, 2), expected)


def test_devices_that_will_not_do(exports):
    for options, message in [
        ({"memory": ["150KiB", "1KiB"]}, "does not fit"),
        ({"memory": ["1KiB"]}, "dense part alone"),
        ({"memory": [1, 1], "devices": ["cpu"]}, "2 sizes and --devices has 1"),
        ({"devices": ["cpu", "cuda:99"]}, "no cuda:99"),
        ({"devices": ["tpu"]}, '"tpu" is not a device'),
        ({"memory": [1, -1]}, '"-1" is not a size'),
        ({"memory": [0, 0]}, "At least one device"),
    ]:
        with pytest.raises(RecmillError, match=message):
            recmill.load_model(exports["fp32"], **options)


def test_the_command(market):
    def plan(*arguments):
        return json.loads(CliRunner().invoke(app, ["shard-plan", *map(str, arguments), "--json"]).stdout)

    assert plan("--buckets", 10, "--memory", "80,40,40")["buckets"] == [5, 3, 2]
    assert plan("--buckets", 15, "--memory", ",".join(["512MiB"] * 8))["buckets"] == [2] * 7 + [1]
    real = plan(market.path, "--memory", "2,1,1,0")
    assert real["model"] == "models:/test/1"
    assert real["tables"]["taste"] == {
        "buckets": [2, 1, 1, 0],
        "rows": [60, 30, 30, 0],
        "bytes": [5280, 2640, 2640, 0],
        "zch": True,
    }
    assert sorted(real["tables"]["hour"]["rows"]) == [0, 0, 0, 24]
    assert plan(market.path, "--memory", "1", "--set", "export.precision=int4")["tables"]["taste"]["bytes"] == [
        120 * 24
    ]
    assert "taste (buckets)" in CliRunner().invoke(app, ["shard-plan", str(market.path), "--memory", "2,1"]).stdout
