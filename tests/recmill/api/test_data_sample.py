"""What `check` and `init` report about ids, side tables and days. Both read the data as the feature job does."""

import re
import uuid
from contextlib import ExitStack

import pyarrow as pa
import pytest

from recmill import RecmillError
from recmill.api.check import check_pipeline
from recmill.api.data_sample import DataSample
from recmill.api.id_files import read_ids
from recmill.drafting.from_sample import draft_pipeline
from tests.support.project import DAY1, DAY1_START, DAY2, DAY3, Project, hash_key

ZCH_ID = {"type": "id", "zch": {"size": 4096}}
TWO_SPELLINGS_OF_ONE_ID = [
    ("1001", "1,001"),
    ("101", "101.0"),
    ("101.0", "101"),
    ("a", " a"),
    ("a\u00a0", "a"),
    ("caf\u00e9", "cafe\u0301"),
]


@pytest.fixture
def item_project(tmp_path):
    """A project whose one feature is the id `item`, with no events yet."""
    return Project(tmp_path).configure(features={"item": ZCH_ID})


def compute_sample(project, *overrides):
    """Returns the feature columns that `check` computes from its sample."""
    with ExitStack() as stack:
        return DataSample(project.load(*overrides), stack, verbose=False).compute().features.to_pydict()


@pytest.mark.parametrize("same_file", [True, False])
@pytest.mark.parametrize(("first", "second"), TWO_SPELLINGS_OF_ONE_ID)
def test_one_id_in_two_spellings_is_refused_until_the_user_chooses(item_project, first, second, same_file):
    item_project.write_events(DAY1, item=["other" if same_file else first])
    item_project.write_events(DAY2, item=[first, second] if same_file else [second, second])
    with pytest.raises(RecmillError, match=f"{DAY2}/part.parquet, row .: column item has .*normalize_ids.*exact_ids"):
        compute_sample(item_project)
    assert compute_sample(item_project, "source.exact_ids=item")["item__key"][1] == hash_key(second)
    # The normalized spelling is the shorter one.
    assert (
        compute_sample(item_project, "source.normalize_ids=item")["item__key"]
        == [hash_key(min(first, second, key=len))] * 2
    )


@pytest.mark.parametrize(("event", "side"), [*TWO_SPELLINGS_OF_ONE_ID, (101, "101.0")])
def test_a_join_is_not_emptied_by_spelling(item_project, event, side):
    item_project.write_events(DAY1, item=[event])
    item_project.write("items.csv", f'sku,price\n"{side}",7\nother,1\n')
    source = {"path": "events/{dt}", "joins": [{"path": "items.csv", "key": {"item": "sku"}}]}
    item_project.configure(source=source, features={"price": {"type": "raw"}})
    with pytest.raises(RecmillError, match="items.csv has .*add item to source.normalize_ids"):
        compute_sample(item_project)
    assert compute_sample(item_project, "source.normalize_ids=item") == {"price": [7]}


@pytest.mark.parametrize("spelling", ["{}.0", "{}  "])
def test_outcome_key_spelling_is_checked_though_no_sampled_id_matches(item_project, spelling):
    item_project.write("log.parquet", {"item": [1, 2], "clicked": [0, 1], "ts": [DAY1_START] * 2})
    item_project.write("sales.parquet", {"item": [spelling.format(n) for n in (8, 9)], "ts": [DAY1_START] * 2})
    outcomes = {"sold": {"path": "sales.parquet", "key": "item", "time": "ts", "window": "1d"}}
    with pytest.raises(RecmillError, match='sales.parquet has "8'):
        compute_sample(item_project.configure(source={"path": "log.parquet", "time": "ts"}, outcomes=outcomes))


def test_a_few_ids_ending_in_point_zero_pass_but_many_are_refused_as_floats(item_project):
    for first_day_ids, ids in (
        (["10", "9"], ["10", "10.0", "10.1"]),
        (["1.0"], ["1.0", "2.0", None]),
        (["1.1"], ["2.0"]),
    ):
        item_project.write_events(DAY1, item=first_day_ids)
        item_project.write_events(DAY2, item=ids)
        assert compute_sample(item_project)["item__key"] == [None if text is None else hash_key(text) for text in ids]
    item_project.write_events(DAY2, item=[f"{n}.0" for n in range(1000, 1200)])
    with pytest.raises(RecmillError, match='"1000.0", which would not match 1000. Some ids were written as floats'):
        compute_sample(item_project)


def test_lists_printed_as_text_are_refused_until_normalized(item_project):
    item_project.write_events(
        DAY1, tags=["['a', \"b's\"]", "[]", "[a, b c]"], seen=["[1, 2.0]", "[3 4]", "[np.int64(5), None]"]
    )
    sequence_feature = ZCH_ID | {"sequence": {"delimiter": ","}}
    item_project.configure(
        features={
            "tags": ZCH_ID,
            "tags_with_separator": ZCH_ID | {"input": "tags", "separator": "|"},
            "seen": sequence_feature,
        }
    )
    with pytest.raises(RecmillError, match="column seen: 3 of 3 values are lists printed as text"):
        compute_sample(item_project)
    features = compute_sample(item_project, "source.normalize_ids=[tags, seen]")
    assert (
        features["tags__key"]
        == features["tags_with_separator__key"]
        == [[hash_key("a"), hash_key("b's")], [], [hash_key("a"), hash_key("b c")]]
    )
    assert features["seen__key"] == [
        [[hash_key(1)], [hash_key(2)]],
        [[hash_key(3)], [hash_key(4)]],
        [[hash_key(5)], []],
    ]


def test_spaces_after_a_separator_are_refused_until_normalized(item_project):
    item_project.write_events(DAY1, tags=["a, b", "b"], more=[["c ", None], ["c"]])
    item_project.configure(features={"tags": ZCH_ID | {"separator": ","}, "more": ZCH_ID})
    with pytest.raises(RecmillError, match='row 1: column (tags has " b"|more has "c ")'):
        compute_sample(item_project)
    assert compute_sample(item_project, "source.normalize_ids=[tags, more]") == {
        "tags__key": [[hash_key("a"), hash_key("b")], [hash_key("b")]],
        "more__key": [[hash_key("c")], [hash_key("c")]],
    }


def test_an_id_to_forget_is_found_under_its_normalized_spelling(item_project):
    assert read_ids(str(item_project.write("ids", "101.0\n7\n")), ["item"], normalized=True).to_pylist() == [
        "101.0",
        "7",
        "101",
    ]


def test_a_bad_value_is_blamed_on_its_side_table(item_project):
    item_project.write_events(DAY1, item=["a", "b", "b"])
    item_project.write("items.csv", "item,price\na,4.5\nb,ask us\nc,1\nd,2\n")
    item_project.configure(source={"path": "events/{dt}", "joins": [{"path": "items.csv", "key": "item"}]})
    message = re.escape('items.csv, column price: 1 of 4 values are not numbers (first: "ask us", line 3)')
    with pytest.raises(RecmillError, match=message):
        compute_sample(item_project, "features.price={type: raw}")


def test_check_shows_the_days_of_all_files(item_project, capsys):
    for number in range(3):
        item_project.write_events(f"2025-04-0{number + 1}", item=[1, 2], ts=[DAY1_START + number * 86_400] * 2)
    assert check_pipeline(item_project.load())["days"] == {
        "first": "2025-04-01",
        "last": "2025-04-03",
        "sampled": False,
    }
    check_pipeline(item_project.load("source={path: events, time: ts}"))
    assert f"The rows span 3 days, from {DAY1} to {DAY3}." in capsys.readouterr().err


def test_init_asks_for_the_encoding_and_the_time_format_and_shows_the_days(item_project, capsys):
    # The times are written as yymmddHH, on 21 and 22 October 2014.
    rows = "".join(f"14102{1 + n % 2}0{n % 10},{'Łódź' if n % 3 else 'Ełk'},{n % 2}\n" for n in range(30))
    path = str(item_project.write("log.csv", f"hour,city,click\n{rows}".encode("cp1250")))
    output = item_project.folder / "draft.yaml"
    with pytest.raises(RecmillError, match="not UTF-8 text.*--encoding"):
        draft_pipeline(path, output, None, None)
    with pytest.raises(RecmillError, match='--time-format to "%y%m%d%H".*--time hour'):
        draft_pipeline(path, output, None, None, encoding="cp1250")
    draft_pipeline(path, output, None, "hour", "%y%m%d%H", "cp1250")
    assert "from 2014-10-21 to 2014-10-22" in capsys.readouterr().err
    item_project.path.write_text(output.read_text())
    assert set(compute_sample(item_project)["city__key"]) == {hash_key("Łódź"), hash_key("Ełk")}


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16), pa.binary()], ids=str)
def test_init_drafts_a_binary_column_as_an_id(item_project, kind):
    users = [uuid.uuid5(uuid.NAMESPACE_OID, str(n % 6)) for n in range(24)]
    path = item_project.write(
        "log.parquet", {"who": pa.array([user.bytes for user in users], kind), "click": [0, 1] * 4 + [1] * 16}
    )
    item_project.path.unlink()
    assert draft_pipeline(str(path), item_project.path, None, None)["features"] == ["who"]
    assert compute_sample(item_project)["who__key"] == list(map(hash_key, users))
