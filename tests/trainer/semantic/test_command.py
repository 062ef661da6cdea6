import json
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import yaml
from scipy.stats import entropy
from typer.testing import CliRunner

from features.io.locations import Location
from features.runtime.errors import RecmillError
from features.store.maintenance.writer_lease import hold_writer_lease
from recmill.cli import app
from tests.support.project import DAY1, Project, hash_key
from tests.trainer.semantic.simulated import DIM, clustered
from trainer.semantic.job import code_items

IDS, VECTORS, _, _ = clustered(500)
VAE = {"method": "rq_vae", "vae": {"hidden": [16], "latent_dim": 4, "steps": 20, "batch_size": 32}}
FITS = "store/semantic_ids/sid"


class Shop(Project):
    def vectors(self, rows=slice(400), vectors=VECTORS):
        self.write("vectors.parquet", {"id": IDS[rows], "vector": list(vectors[rows])})
        return self

    def settle(self, **settings):
        return self.configure(semantic_ids={"vectors": "vectors.parquet", "codebooks": [4, 4, 4]} | settings)

    def code(self, *overrides, **options):
        return code_items(self.load(*overrides), **options)

    def codes(self, name="semantic_ids.parquet"):
        return {row.pop("id"): row for row in pq.read_table(self.folder / name).to_pylist()}

    def refuses(self, message, *overrides, **options):
        """And changes no file."""
        before = {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}
        with pytest.raises(RecmillError, match=message):
            self.code(*overrides, **options)
        assert {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()} == before


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path).vectors().settle()


def test_the_report_is_that_of_the_table(shop):
    report, rows = shop.code(), shop.codes()
    codes = np.array([[rows[id][f"sid_{level}"] for level in (1, 2, 3)] for id in IDS[:400]])
    residual = VECTORS[:400] / np.linalg.norm(VECTORS[:400], axis=1, keepdims=True)
    total = residual.var(axis=0).sum()
    for level, found in zip(codes.T, report["levels"], strict=True):
        counts = list(Counter(level).values())
        for code in set(level):
            residual[level == code] -= residual[level == code].mean(axis=0)
        shares = {"used": len(counts) / 4, "perplexity": np.exp(entropy(counts)), "largest_share": max(counts) / 400}
        assert found == pytest.approx({"codes": 4, "error": residual.var(axis=0).sum() / total} | shares, rel=1e-3)
    sizes = Counter(map(tuple, codes))
    assert (report["collision_rate"], report["largest_bucket"]) == (1 - len(sizes) / 400, max(sizes.values()))
    assert len({row["sid"] for row in rows.values()}) == 400
    for a, b, c, ordinal, whole, prefixes in map(dict.values, rows.values()):
        assert (whole, prefixes) == (f"{a}_{b}_{c}_{ordinal}", f"{a}|{a}_{b}|{a}_{b}_{c}")


def test_codes_join_back_as_features_by_the_printed_lines(spark, shop):
    shop.day(DAY1, user=[1, 2, 3], item=["0007", "0002", "7"])
    printed = CliRunner().invoke(app, ["semantic-ids", str(shop.path), "--verbose"]).stdout
    assert "perplexity" in printed
    added = yaml.safe_load(printed[printed.index("source:") :].replace("YOUR_ITEM_COLUMN", "item"))
    shop.configure(**{section: shop.sections[section] | lines for section, lines in added.items()}).fg()
    rows, codes = shop.rows(), shop.codes()
    assert rows["sid_1"] == [codes["0007"]["sid_1"], codes["0002"]["sid_1"], None]
    prefixes = [[hash_key(prefix) for prefix in codes[id]["sid_prefixes"].split("|")] for id in ("0007", "0002")]
    assert rows["sid_prefixes__key"] == [*prefixes, []]
    shop.gc()
    again = json.loads(CliRunner().invoke(app, ["semantic-ids", str(shop.path), "--json", "--verbose"]).stdout)
    assert (again["fitted"], again["new"], again["agreement"]) == (False, 0, [1, 1, 1])


@pytest.mark.parametrize(
    "settings", [{}, {"collisions": "reassign", "codebooks": [8, 128]}, {"normalize_residuals": True}, VAE]
)
def test_a_rerun_keeps_every_code_and_adds_new_items(shop, settings):
    shop.settle(**settings).code()
    before = shop.codes()
    twins = np.concatenate([VECTORS[:400], VECTORS[:100]])
    report, after = shop.vectors(slice(None, 49, -1), twins).code(), shop.codes()
    assert (report["fitted"], report["new"], report["absent"], min(report["agreement"])) == (False, 100, 50, 1)
    assert {id: after[id] for id in before} == before and len({row["sid"] for row in after.values()}) == 500
    assert [after[id]["sid_1"] for id in IDS[400:]] == [before[id]["sid_1"] for id in IDS[:100]]


def test_a_full_prefix_overflows_into_ordinals(shop, capsys):
    report = shop.settle(collisions="reassign", codebooks=[4, 64]).code()
    lengths = Counter(row["sid"].count("_") + 1 for row in shop.codes().values())
    assert lengths == {2: 256, 3: 144} and len({row["sid"] for row in shop.codes().values()}) == 400
    assert report["with_ordinal"] == 144 and "No last code was free for 144 items" in capsys.readouterr().err


def test_the_order_of_rows_changes_nothing(shop):
    shop.code()
    shop.vectors(slice(399, None, -1)).code("store=other", output=str(shop.folder / "other.parquet"))
    assert shop.codes("other.parquet") == shop.codes()


def test_vectors_of_another_space_need_a_refit(shop, capsys):
    shop.code()
    before = shop.codes()
    shop.vectors(slice(500), VECTORS[:, :8]).refuses("have 8 numbers, and the codebooks were fitted on 12.*--refit")
    turned = VECTORS @ np.linalg.qr(np.random.default_rng(0).normal(size=(DIM, DIM)))[0]
    shop.vectors(slice(390, 500), turned).refuses("has 10 items with codes, too few.*min_agreement to 0")
    shop.vectors(slice(500), turned).refuses("The vectors have moved.*of the 400 items with codes.*--refit")
    assert shop.code(refit=True)["new"] == 500 and "--rebuild --restart" in capsys.readouterr().err
    assert shop.codes()["0001"] != before["0001"] and len(list((shop.folder / FITS).iterdir())) == 2


def test_a_few_moved_items_keep_their_codes_and_strangers_are_pointed_out(shop, capsys):
    shop.code()
    before, changed = shop.codes(), np.concatenate([VECTORS[1:5], VECTORS[4:400], -VECTORS[400:]])
    assert shop.vectors(slice(500), changed).code()["agreement"] == [0.99] * 3
    said = capsys.readouterr().err
    assert "4 of 400 items with codes have moved" in said and "new items lie far from every code" in said
    assert before.items() <= shop.codes().items()


def test_new_items_alone_are_coded_on_the_users_word(shop):
    shop.code()
    report = shop.vectors(slice(400, 500)).code("semantic_ids.min_agreement=0")
    assert (report["items"], report["agreement"]) == (500, None)


def test_other_settings_need_a_refit(shop):
    shop.code()
    shop.settle(codebooks=[8, 4], seed=1).refuses(r"codebooks was \[4, 4, 4\], seed was the default.*--refit")
    assert not shop.settle(codebooks=None).code()["fitted"]


def test_a_lost_or_damaged_fit_is_never_replaced_unasked(shop):
    shop.code()
    file = shop.folder / FITS / "fit-000001.safetensors"
    older = file.read_bytes()
    shop.vectors(slice(500)).code()
    future = safetensors.numpy.save({"mean": np.ones(1)}, {"recmill.semantic_ids": '{"format_version": 2}'})
    for content, message in (
        (older[:-1] + b"x", "damaged .its checksum"),
        (older[:100], "damaged"),
        (future, "format version 2.*Upgrade"),
        (older, "did not give. Restore"),
    ):
        file.write_bytes(content)
        shop.refuses(message)
    file.unlink()
    shop.refuses("did not give. Restore")


def test_a_rerun_finishes_a_refit_whose_table_could_not_be_written(shop, monkeypatch):
    def fill_the_disk(place, content, real=Location.write):
        if ".parquet" in place.name:
            real(place, b"PAR1")
            raise OSError("No space left on device")
        real(place, content)

    shop.code()
    before = shop.codes()
    with monkeypatch.context() as patch, pytest.raises(RecmillError, match="Cannot write.*No space"):
        patch.setattr(Location, "write", fill_the_disk)
        shop.settle(seed=1).code(refit=True)
    assert shop.codes() == before and not [*shop.folder.glob(".*"), *shop.folder.glob("_draft-*")]
    assert not shop.code()["fitted"] and shop.codes() != before


def test_one_writer_at_a_time(shop):
    with hold_writer_lease(Location.of(shop.folder / FITS), "semantic-ids"):
        shop.refuses("recmill semantic-ids is writing")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("vectors.parquet", "would be part of the input"),
        (f"events/{DAY1}/part.parquet", "exists, and is not a table of codes"),
        ("events", "is a folder"),
        ("codes.csv", "written as parquet"),
        ("{dt}/codes.parquet", "snapshot's date"),
    ],
)
def test_no_other_file_is_overwritten(shop, output, message):
    shop.day(DAY1, user=[1])
    shop.refuses(message, output=str(shop.folder / output), refit=True)


@pytest.mark.parametrize(
    "spell",
    [
        lambda numbers: '"' + ",".join(numbers) + '"',
        lambda numbers: '"[' + ", ".join(numbers) + ']"',
        lambda numbers: "[ " + "  ".join(numbers) + "]",
        lambda numbers: "|".join(numbers),
        lambda numbers: '"' + " ".join(numbers).replace(".", ",") + '"',
    ],
)
def test_vectors_as_text_give_the_same_codes(shop, spell):
    shop.code()
    lines = [f"{id},{spell(list(map(str, vector.tolist())))}\n" for id, vector in zip(IDS[:400], VECTORS, strict=False)]
    text = shop.write("vectors.csv", "ID,Vector\n" + "".join(lines))
    shop.code("store=other", vectors=str(text), output=str(shop.folder / "other.parquet"))
    assert shop.codes("other.parquet") == shop.codes()


def three(last, id="c"):
    return {"id": ["a", "b", id], "vector": [[1.0, 2.0], [2.0, 1.0], last]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (three([np.nan, 1]), '1 of 3 vectors hold NaN.*"c"'),
        (three([-np.inf, 1]), '1 of 3 vectors hold NaN.*"c"'),
        (three([1e300, 1]), '1 of 3 vectors hold NaN.*"c"'),
        (three([None, 1]), '1 of 3 vectors hold NaN.*"c"'),
        (three([0, 0]), "all zeros.*normalize to false"),
        (three([1, 2, 3]), "column vector: 1 of 3 values are not 2 long.*row 3"),
        (three(None), "column vector: 1 of 3 values are missing.*row 3"),
        (three([3, 1], id=None), "column id: 1 of 3 values are missing.*row 3"),
        (three([3, 1], id="a"), 'on several rows .first: "a"'),
        (three([2, 4]), "2 distinct vectors among 3 items cannot fill a codebook of 4"),
        ({"item": ["a"], "vector": [[1, 2]]}, 'no column "id", which semantic_ids.vectors.id needs'),
        ({"id": ["a"], "vector": [1.5]}, "one number a row"),
        ({"id": ["a"], "vector": [[[1], [2]]]}, "cannot be read as numbers"),
        ({"id": [], "vector": []}, "has no items"),
        ("id,vector\na,1 2\nb,1 x\n", 'are not numbers .first: "x", line 3'),
        ("id,vector\na,1|2\nb,1|\n", 'hold NaN.*"b"'),
        ('{"id": 1, "embedding": [1, 2]}\n', "column vector: 1 of 1 values are missing"),
        ("", "is empty"),
    ],
)
def test_bad_vectors_are_refused(shop, content, message):
    shop.refuses(message, vectors=str(shop.write("bad", content)))


def test_pairs_with_unknown_ids_are_refused_or_counted(shop, capsys):
    shop.settle(method="rq_vae", vae=VAE["vae"] | {"pairs": {"path": "pairs.csv"}})
    shop.write("pairs.csv", "left,right\n0001,0001\n0002,0003\n0004,5\n")
    shop.refuses('column right: 1 of 3 values are not ids of .*"5", line 4.*unknown to skip')
    shop.refuses("has 1 pair of two items", "semantic_ids.vae.pairs.unknown=skip")
    assert "left out 1 of 3 pairs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vae": {"steps": 5}}, "vae applies to `method: rq_vae`"),
        ({"method": "rq_vae", "normalize_residuals": True}, "applies to `method: rq_kmeans`"),
        ({"method": "rq_vae", "vae": {"temperature": 1}}, "applies to `estimator: gumbel`"),
        ({"method": "rq_vae", "vae": {"estimator": "gumbel", "balance": True}}, "balance does not apply"),
        ({"sample": 3}, "sample must be at least 4"),
        ({"column": "ID"}, "Change semantic_ids.column"),
        ({"vectors": None}, "has no champion yet.*give --vectors FILE"),
    ],
)
def test_settings_that_cannot_work_are_refused(shop, settings, message):
    shop.settle(**settings).refuses(message)
