"""`recmill semantic-ids`: its table and report, reruns, and the input that it refuses."""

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
from tests.trainer.semantic.simulated import DIM, clustered_items
from trainer.semantic.job import assign_codes

IDS, VECTORS, _, _ = clustered_items(500)
VAE = {"method": "rq_vae", "vae": {"hidden": [16], "latent_dim": 4, "steps": 20, "batch_size": 32}}
FIT_FOLDER = "store/semantic_ids/sid"


class SemanticProject(Project):
    """A project with item vectors. The `with_` methods write a file and return the project."""

    def with_vectors(self, rows=slice(400), vectors=VECTORS):
        self.write("vectors.parquet", {"id": IDS[rows], "vector": list(vectors[rows])})
        return self

    def with_settings(self, **settings):
        return self.configure(semantic_ids={"vectors": "vectors.parquet", "codebooks": [4, 4, 4]} | settings)

    def assign_codes(self, *overrides, **options):
        return assign_codes(self.load(*overrides), **options)

    def read_codes(self, name="semantic_ids.parquet"):
        return {row.pop("id"): row for row in pq.read_table(self.folder / name).to_pylist()}

    def assert_refused(self, message, *overrides, **options):
        """Checks that the command fails with the message, and changes no file."""
        before = {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}
        with pytest.raises(RecmillError, match=message):
            self.assign_codes(*overrides, **options)
        assert {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()} == before


@pytest.fixture
def project(tmp_path):
    return SemanticProject(tmp_path).with_vectors().with_settings()


def test_the_report_matches_the_table(project):
    report = project.assign_codes()
    rows = project.read_codes()
    codes = np.array([[rows[id][f"sid_{level}"] for level in (1, 2, 3)] for id in IDS[:400]])
    residual = VECTORS[:400] / np.linalg.norm(VECTORS[:400], axis=1, keepdims=True)
    total_variance = residual.var(axis=0).sum()
    for level_codes, measures in zip(codes.T, report["levels"], strict=True):
        counts = list(Counter(level_codes).values())
        for code in set(level_codes):
            residual[level_codes == code] -= residual[level_codes == code].mean(axis=0)
        code_usage = {
            "used": len(counts) / 4,
            "perplexity": np.exp(entropy(counts)),
            "largest_share": max(counts) / 400,
        }
        assert measures == pytest.approx(
            {"codes": 4, "error": residual.var(axis=0).sum() / total_variance} | code_usage, rel=1e-3
        )
    sizes = Counter(map(tuple, codes))
    assert (report["collision_rate"], report["largest_bucket"]) == (1 - len(sizes) / 400, max(sizes.values()))
    assert len({row["sid"] for row in rows.values()}) == 400
    for row in rows.values():
        assert list(row) == ["sid_1", "sid_2", "sid_3", "sid_ordinal", "sid", "sid_prefixes"]
        assert row["sid"] == "{sid_1}_{sid_2}_{sid_3}_{sid_ordinal}".format(**row)
        assert row["sid_prefixes"] == "{sid_1}|{sid_1}_{sid_2}|{sid_1}_{sid_2}_{sid_3}".format(**row)


@pytest.mark.slow
def test_codes_join_back_as_features_using_the_printed_yaml(spark, project):
    project.write_events(DAY1, user=[1, 2, 3], item=["0007", "0002", "7"])
    printed = CliRunner().invoke(app, ["semantic-ids", str(project.path), "--verbose"]).stdout
    assert "perplexity" in printed
    added = yaml.safe_load(printed[printed.index("source:") :].replace("YOUR_ITEM_COLUMN", "item"))
    project.configure(**{section: project.sections[section] | lines for section, lines in added.items()}).fg()
    rows = project.stored_columns()
    codes = project.read_codes()
    assert rows["sid_1"] == [codes["0007"]["sid_1"], codes["0002"]["sid_1"], None]
    prefixes = [[hash_key(prefix) for prefix in codes[id]["sid_prefixes"].split("|")] for id in ("0007", "0002")]
    assert rows["sid_prefixes__key"] == [*prefixes, []]
    project.gc()
    again = json.loads(CliRunner().invoke(app, ["semantic-ids", str(project.path), "--json", "--verbose"]).stdout)
    # This run fits nothing, and at each level every item's vector still gives its stored code.
    assert (again["fitted"], again["new"], again["agreement"]) == (False, 0, [1, 1, 1])


@pytest.mark.parametrize(
    "settings", [{}, {"collisions": "reassign", "codebooks": [8, 128]}, {"normalize_residuals": True}, VAE]
)
def test_a_rerun_keeps_every_code_and_adds_new_items(project, settings):
    project.with_settings(**settings).assign_codes()
    before = project.read_codes()
    vectors_with_duplicates = np.concatenate([VECTORS[:400], VECTORS[:100]])
    # Items 499 down to 50: the order is reversed, 100 items are new, and 50 are absent from the vectors.
    report = project.with_vectors(slice(None, 49, -1), vectors_with_duplicates).assign_codes()
    after = project.read_codes()
    assert (report["fitted"], report["new"], report["absent"], min(report["agreement"])) == (False, 100, 50, 1)
    assert {id: after[id] for id in before} == before and len({row["sid"] for row in after.values()}) == 500
    assert [after[id]["sid_1"] for id in IDS[400:]] == [before[id]["sid_1"] for id in IDS[:100]]


def test_a_full_prefix_overflows_into_ordinals(project, capsys):
    report = project.with_settings(collisions="reassign", codebooks=[4, 64]).assign_codes()
    lengths = Counter(row["sid"].count("_") + 1 for row in project.read_codes().values())
    assert lengths == {2: 256, 3: 144} and len({row["sid"] for row in project.read_codes().values()}) == 400
    assert report["with_ordinal"] == 144 and "No last code was free for 144 items" in capsys.readouterr().err


def test_the_order_of_rows_changes_nothing(project):
    project.assign_codes()
    project.with_vectors(slice(399, None, -1)).assign_codes("store=other", output=str(project.folder / "other.parquet"))
    assert project.read_codes("other.parquet") == project.read_codes()


def test_vectors_of_another_space_need_a_refit(project, capsys):
    project.assign_codes()
    before = project.read_codes()
    project.with_vectors(slice(500), VECTORS[:, :8]).assert_refused(
        "have 8 numbers, and the codebooks were fitted on 12.*--refit"
    )
    rotated = VECTORS @ np.linalg.qr(np.random.default_rng(0).normal(size=(DIM, DIM)))[0]
    project.with_vectors(slice(390, 500), rotated).assert_refused(
        "has 10 items with codes, too few.*min_agreement to 0"
    )
    project.with_vectors(slice(500), rotated).assert_refused(
        "The vectors have moved.*of the 400 items with codes.*--refit"
    )
    assert project.assign_codes(refit=True)["new"] == 500 and "--rebuild --restart" in capsys.readouterr().err
    assert project.read_codes()["0001"] != before["0001"] and len(list((project.folder / FIT_FOLDER).iterdir())) == 2


def test_a_few_moved_items_keep_their_codes_and_outlying_new_items_get_a_warning(project, capsys):
    project.assign_codes()
    before = project.read_codes()
    # Items 0 to 3 take the next item's vector, and the new items point away from the clusters.
    changed = np.concatenate([VECTORS[1:5], VECTORS[4:400], -VECTORS[400:]])
    assert project.with_vectors(slice(500), changed).assign_codes()["agreement"] == [0.99] * 3
    stderr = capsys.readouterr().err
    assert "4 of 400 items with codes have moved" in stderr and "new items lie far from every code" in stderr
    assert before.items() <= project.read_codes().items()


def test_a_file_of_only_new_items_is_coded_when_min_agreement_is_0(project):
    project.assign_codes()
    report = project.with_vectors(slice(400, 500)).assign_codes("semantic_ids.min_agreement=0")
    assert (report["items"], report["agreement"]) == (500, None)


def test_other_settings_need_a_refit(project):
    project.assign_codes()
    project.with_settings(codebooks=[8, 4], seed=1).assert_refused(
        r"codebooks was \[4, 4, 4\], seed was the default.*--refit"
    )
    assert not project.with_settings(codebooks=None).assign_codes()["fitted"]


def test_a_lost_or_damaged_fit_is_never_replaced_unasked(project):
    project.assign_codes()
    file = project.folder / FIT_FOLDER / "fit-000001.safetensors"
    older = file.read_bytes()
    project.with_vectors(slice(500)).assign_codes()
    newer_format_bytes = safetensors.numpy.save({"mean": np.ones(1)}, {"recmill.semantic_ids": '{"format_version": 2}'})
    for content, message in (
        (older[:-1] + b"x", r"damaged \(its checksum"),
        (older[:100], "damaged"),
        (newer_format_bytes, "format version 2.*Upgrade"),
        (older, "has codes that the newest fit .* did not give. Restore"),
    ):
        file.write_bytes(content)
        project.assert_refused(message)
    file.unlink()
    project.assert_refused("has codes that the newest fit .* did not give. Restore")


def test_a_rerun_finishes_a_refit_whose_table_could_not_be_written(project, monkeypatch):
    def fill_the_disk(location, content, real=Location.write):
        if ".parquet" in location.name:
            real(location, b"PAR1")
            raise OSError("No space left on device")
        real(location, content)

    project.assign_codes()
    before = project.read_codes()
    with monkeypatch.context() as patch, pytest.raises(RecmillError, match="Cannot write.*No space"):
        patch.setattr(Location, "write", fill_the_disk)
        project.with_settings(seed=1).assign_codes(refit=True)
    assert project.read_codes() == before and not [*project.folder.glob(".*"), *project.folder.glob("_draft-*")]
    assert not project.assign_codes()["fitted"] and project.read_codes() != before


def test_one_writer_at_a_time(project):
    with hold_writer_lease(Location.of(project.folder / FIT_FOLDER), "semantic-ids"):
        project.assert_refused("recmill semantic-ids is writing")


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
def test_no_other_file_is_overwritten(project, output, message):
    project.write_events(DAY1, user=[1])
    project.assert_refused(message, output=str(project.folder / output), refit=True)


@pytest.mark.parametrize(
    "format_vector",
    [
        lambda numbers: '"' + ",".join(numbers) + '"',
        lambda numbers: '"[' + ", ".join(numbers) + ']"',
        lambda numbers: "[ " + "  ".join(numbers) + "]",
        lambda numbers: "|".join(numbers),
        lambda numbers: '"' + " ".join(numbers).replace(".", ",") + '"',
    ],
)
def test_vectors_as_text_give_the_same_codes(project, format_vector):
    project.assign_codes()
    lines = [
        f"{id},{format_vector(list(map(str, vector.tolist())))}\n"
        for id, vector in zip(IDS[:400], VECTORS, strict=False)
    ]
    path = project.write("vectors.csv", "ID,Vector\n" + "".join(lines))
    project.assign_codes("store=other", vectors=str(path), output=str(project.folder / "other.parquet"))
    assert project.read_codes("other.parquet") == project.read_codes()


def three_items(third_vector, id="c"):
    """Returns the columns of two valid items and a third, which has the vector `third_vector` and this id."""
    return {"id": ["a", "b", id], "vector": [[1.0, 2.0], [2.0, 1.0], third_vector]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (three_items([np.nan, 1]), '1 of 3 vectors hold NaN.*"c"'),
        (three_items([-np.inf, 1]), '1 of 3 vectors hold NaN.*"c"'),
        (three_items([1e300, 1]), '1 of 3 vectors hold NaN.*"c"'),
        (three_items([None, 1]), '1 of 3 vectors hold NaN.*"c"'),
        (three_items([0, 0]), "all zeros.*normalize to false"),
        (three_items([1, 2, 3]), "column vector: 1 of 3 values are not 2 long.*row 3"),
        (three_items(None), "column vector: 1 of 3 values are missing.*row 3"),
        (three_items([3, 1], id=None), "column id: 1 of 3 values are missing.*row 3"),
        (three_items([3, 1], id="a"), r'on several rows \(first: "a"'),
        (three_items([2, 4]), "2 distinct vectors among 3 items cannot fill a codebook of 4"),
        ({"item": ["a"], "vector": [[1, 2]]}, 'no column "id", which semantic_ids.vectors.id needs'),
        ({"id": ["a"], "vector": [1.5]}, "one number a row"),
        ({"id": ["a"], "vector": [[[1], [2]]]}, "cannot be read as numbers"),
        ({"id": [], "vector": []}, "has no items"),
        ("id,vector\na,1 2\nb,1 x\n", r'are not numbers \(first: "x", line 3'),
        ("id,vector\na,1|2\nb,1|\n", 'hold NaN.*"b"'),
        ('{"id": 1, "embedding": [1, 2]}\n', "column vector: 1 of 1 values are missing"),
        ("", "is empty"),
    ],
)
def test_bad_vectors_are_refused(project, content, message):
    project.assert_refused(message, vectors=str(project.write("bad", content)))


def test_pairs_with_unknown_ids_are_refused_or_counted(project, capsys):
    project.with_settings(method="rq_vae", vae=VAE["vae"] | {"pairs": {"path": "pairs.csv"}})
    project.write("pairs.csv", "left,right\n0001,0001\n0002,0003\n0004,5\n")
    project.assert_refused('column right: 1 of 3 values are not ids of .*"5", line 4.*unknown to skip')
    project.assert_refused("has 1 pair of two items", "semantic_ids.vae.pairs.unknown=skip")
    assert "left out 1 of 3 pairs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vae": {"steps": 5}}, "vae applies only to `method: rq_vae`"),
        ({"method": "rq_vae", "normalize_residuals": True}, "applies only to `method: rq_kmeans`"),
        ({"method": "rq_vae", "vae": {"temperature": 1}}, "applies only to `estimator: gumbel`"),
        ({"method": "rq_vae", "vae": {"estimator": "gumbel", "balance": True}}, "balance does not apply"),
        ({"sample": 3}, "sample must be at least 4"),
        ({"column": "ID"}, "Change semantic_ids.column"),
        ({"vectors": None}, "has no champion yet.*give --vectors FILE"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, settings, message):
    project.with_settings(**settings).assert_refused(message)
