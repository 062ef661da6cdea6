"""What `check` and `init` say of ids, side tables and days. They read as the feature job does."""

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
from tests.support.project import DAY1, DAY2, DAY3, MIDNIGHT, Project, hash_key

ZCH = {"type": "id", "zch": {"size": 4096}}
TWO_SPELLINGS_OF_ONE_ID = [
    ("1001", "1,001"),
    ("101", "101.0"),
    ("101.0", "101"),
    ("a", " a"),
    ("a\u00a0", "a"),
    ("caf\u00e9", "cafe\u0301"),
]


@pytest.fixture
def shop(tmp_path):
    return Project(tmp_path).configure(features={"item": ZCH})


def computed(project, *overrides):
    with ExitStack() as stack:
        return DataSample(project.load(*overrides), stack, False).compute()[0].to_pydict()


@pytest.mark.parametrize("same_file", [True, False])
@pytest.mark.parametrize(("first", "second"), TWO_SPELLINGS_OF_ONE_ID)
def test_one_id_in_two_spellings_is_refused_until_the_user_chooses(shop, first, second, same_file):
    shop.day(DAY1, item=["other" if same_file else first])
    shop.day(DAY2, item=[first, second] if same_file else [second, second])
    with pytest.raises(RecmillError, match=f"{DAY2}/part.parquet, row .: column item has .*normalize_ids.*exact_ids"):
        computed(shop)
    assert computed(shop, "source.exact_ids=item")["item__key"][1] == hash_key(second)
    assert computed(shop, "source.normalize_ids=item")["item__key"] == [hash_key(min(first, second, key=len))] * 2


@pytest.mark.parametrize(("event", "side"), [*TWO_SPELLINGS_OF_ONE_ID, (101, "101.0")])
def test_a_join_is_not_emptied_by_spelling(shop, event, side):
    shop.day(DAY1, item=[event]), shop.write("items.csv", f'sku,price\n"{side}",7\nother,1\n')
    source = {"path": "events/{dt}", "joins": [{"path": "items.csv", "key": {"item": "sku"}}]}
    shop.configure(source=source, features={"price": {"type": "raw"}})
    with pytest.raises(RecmillError, match="items.csv has .*add item to source.normalize_ids"):
        computed(shop)
    assert computed(shop, "source.normalize_ids=item") == {"price": [7]}


@pytest.mark.parametrize("spelling", ["{}.0", "{}  "])
def test_outcomes_keys_are_compared_though_the_samples_share_none(shop, spelling):
    shop.write("log.parquet", {"item": [1, 2], "clicked": [0, 1], "ts": [MIDNIGHT] * 2})
    shop.write("sales.parquet", {"item": [spelling.format(n) for n in (8, 9)], "ts": [MIDNIGHT] * 2})
    outcomes = {"sold": {"path": "sales.parquet", "key": "item", "time": "ts", "window": "1d"}}
    with pytest.raises(RecmillError, match='sales.parquet has "8'):
        computed(shop.configure(source={"path": "log.parquet", "time": "ts"}, outcomes=outcomes))


def test_versions_and_small_codes_are_not_floats_but_many_ids_are(shop):
    for before, ids in ((["10", "9"], ["10", "10.0", "10.1"]), (["1.0"], ["1.0", "2.0", None]), (["1.1"], ["2.0"])):
        shop.day(DAY1, item=before), shop.day(DAY2, item=ids)
        assert computed(shop)["item__key"] == [text and hash_key(text) for text in ids]
    shop.day(DAY2, item=[f"{n}.0" for n in range(1000, 1200)])
    with pytest.raises(RecmillError, match='"1000.0", which would not match 1000. Some ids were written as floats'):
        computed(shop)


def test_printed_lists_are_read_once_normalized(shop):
    shop.day(DAY1, tags=["['a', \"b's\"]", "[]", "[a, b c]"], seen=["[1, 2.0]", "[3 4]", "[np.int64(5), None]"])
    steps = ZCH | {"sequence": {"delimiter": ","}}
    shop.configure(features={"tags": ZCH, "cut": ZCH | {"input": "tags", "separator": "|"}, "seen": steps})
    with pytest.raises(RecmillError, match="column seen: 3 of 3 values are lists printed as text"):
        computed(shop)
    features = computed(shop, "source.normalize_ids=[tags, seen]")
    assert (
        features["tags__key"]
        == features["cut__key"]
        == [[hash_key("a"), hash_key("b's")], [], [hash_key("a"), hash_key("b c")]]
    )
    assert features["seen__key"] == [
        [[hash_key(1)], [hash_key(2)]],
        [[hash_key(3)], [hash_key(4)]],
        [[hash_key(5)], []],
    ]


def test_spaces_after_a_separator_are_refused_until_normalized(shop):
    shop.day(DAY1, tags=["a, b", "b"], more=[["c ", None], ["c"]])
    shop.configure(features={"tags": ZCH | {"separator": ","}, "more": ZCH})
    with pytest.raises(RecmillError, match='row 1: column (tags has " b"|more has "c ")'):
        computed(shop)
    assert computed(shop, "source.normalize_ids=[tags, more]") == {
        "tags__key": [[hash_key("a"), hash_key("b")], [hash_key("b")]],
        "more__key": [[hash_key("c")], [hash_key("c")]],
    }


def test_an_id_to_forget_is_found_under_its_normalized_spelling(shop):
    assert read_ids(str(shop.write("ids", "101.0\n7\n")), ["item"], normalized=True).to_pylist() == [
        "101.0",
        "7",
        "101",
    ]


def test_a_bad_value_is_blamed_on_its_side_table(shop):
    shop.day(DAY1, item=["a", "b", "b"]), shop.write("items.csv", "item,price\na,4.5\nb,ask us\nc,1\nd,2\n")
    shop.configure(source={"path": "events/{dt}", "joins": [{"path": "items.csv", "key": "item"}]})
    message = re.escape('items.csv, column price: 1 of 4 values are not numbers (first: "ask us", line 3)')
    with pytest.raises(RecmillError, match=message):
        computed(shop, "features.price={type: raw}")


def test_check_shows_the_days_of_all_files(shop, capsys):
    for number in range(3):
        shop.day(f"2025-04-0{number + 1}", item=[1, 2], ts=[MIDNIGHT + number * 86_400] * 2)
    assert check_pipeline(shop.load())["days"] == {"first": "2025-04-01", "last": "2025-04-03", "sampled": False}
    check_pipeline(shop.load("source={path: events, time: ts}"))
    assert f"The rows span 3 days, from {DAY1} to {DAY3}." in capsys.readouterr().err


def test_init_asks_for_the_encoding_and_the_time_format_and_shows_the_days(shop, capsys):
    rows = "".join(f"14102{1 + n % 2}0{n % 10},{'Łódź' if n % 3 else 'Ełk'},{n % 2}\n" for n in range(30))
    path, output = str(shop.write("log.csv", f"hour,city,click\n{rows}".encode("cp1250"))), shop.folder / "draft.yaml"
    with pytest.raises(RecmillError, match="not UTF-8 text.*--encoding"):
        draft_pipeline(path, output, None, None)
    with pytest.raises(RecmillError, match='--time-format to "%y%m%d%H".*--time hour'):
        draft_pipeline(path, output, None, None, encoding="cp1250")
    draft_pipeline(path, output, None, "hour", "%y%m%d%H", "cp1250")
    assert "from 2014-10-21 to 2014-10-22" in capsys.readouterr().err
    shop.path.write_text(output.read_text())
    assert set(computed(shop)["city__key"]) == {hash_key("Łódź"), hash_key("Ełk")}


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16), pa.binary()], ids=str)
def test_init_drafts_a_binary_column_as_an_id(shop, kind):
    users = [uuid.uuid5(uuid.NAMESPACE_OID, str(n % 6)) for n in range(24)]
    path = shop.write(
        "log.parquet", {"who": pa.array([user.bytes for user in users], kind), "click": [0, 1] * 4 + [1] * 16}
    )
    shop.path.unlink()
    assert draft_pipeline(str(path), shop.path, None, None)["features"] == ["who"]
    assert computed(shop)["who__key"] == list(map(hash_key, users))
