"""A placement says what the shards take, and `recmill shard-plan` prints it."""

import json

import pytest
from typer.testing import CliRunner

import recmill
from recmill.cli import app
from trainer.serving.stored.row_format import BITS


@pytest.mark.parametrize("precision", BITS)
def test_the_plan_counts_what_each_shard_holds(exports, precision):
    model = recmill.load_model(exports[precision], memory=[2, 0, 1, 1])
    for device_index, shard in enumerate(model.tables.shards):
        modules = filter(None, (shard.bag_module, shard.sequence_module))
        allocated = sum(module.tbes[0].weights_host.nbytes for module in modules)
        allocated += sum(keys.nbytes for keys in shard.row_keys.values())
        planned = model.tables.placement.bytes_on(device_index) - model.tables.placement.dense_bytes * (
            device_index == 0
        )
        assert 0 <= planned - allocated <= 128 * len(shard.spans)
        for table, keys in shard.row_keys.items():
            buckets = model.features.zch_tables()[table].layout.buckets
            first_bucket = sum(model.tables.placement.tables[table].buckets[:device_index])
            assert {int(key) % buckets for key in keys if key >= 0} <= set(
                range(first_bucket, first_bucket + model.tables.placement.tables[table].buckets[device_index])
            )
    assert not model.tables.shards[1].spans


def test_shard_plan_prints_the_placement_of_buckets_or_of_a_model(market):
    def plan(*arguments):
        return json.loads(CliRunner().invoke(app, ["shard-plan", *map(str, arguments), "--json"]).stdout)

    assert plan("--buckets", 10, "--memory", "80,40,40")["buckets"] == [5, 3, 2]
    assert plan("--buckets", 15, "--memory", ",".join(["512MiB"] * 8))["buckets"] == [2] * 7 + [1]
    model_plan = plan(market.path, "--memory", "2,1,1,0")
    assert model_plan["model"] == "models:/test/1"
    assert model_plan["tables"]["taste"] == {
        "buckets": [2, 1, 1, 0],
        "rows": [60, 30, 30, 0],
        "bytes": [5280, 2640, 2640, 0],
        "zch": True,
    }
    assert sorted(model_plan["tables"]["hour"]["rows"]) == [0, 0, 0, 24]
    assert plan(market.path, "--memory", "1", "--set", "export.precision=int4")["tables"]["taste"]["bytes"] == [
        120 * 24
    ]
    assert "taste (buckets)" in CliRunner().invoke(app, ["shard-plan", str(market.path), "--memory", "2,1"]).stdout
