"""The stream reads an id as the feature job does."""

import json
from datetime import date

from features.io.locations import Location
from features.store.suppression import SuppressionList
from tests.support.project import DAY1, MIDNIGHT, Project, hash_key
from trainer.stream.featurizing.deduplication import SeenEventIds
from trainer.stream.featurizing.featurizer import StreamFeaturizer
from trainer.stream.featurizing.side_tables import SideTableCache
from trainer.stream.reading.decoding import MessageDecoder
from trainer.stream.reading.kafka import KafkaMessage


def test_ids_are_normalized_before_the_join_and_a_rounded_one_is_rejected(tmp_path):
    project = Project(tmp_path)
    project.write("users.csv", "user,age\n101.0,3\n102.0,5\n")
    source = {"path": "events/{dt}", "normalize_ids": "user", "joins": [{"path": "users.csv", "key": "user"}]}
    features = project.sections["features"] | {"age": {"type": "raw"}}
    pipeline = project.configure(source=source, features=features).load()
    sides = SideTableCache(pipeline.data, project.store, None, lambda read: read())
    computer = StreamFeaturizer(
        pipeline, sides, {}, SuppressionList.read(Location.of(tmp_path / "store")), SeenEventIds(None)
    )

    messages = [
        KafkaMessage(0, offset, MIDNIGHT * 1000, json.dumps({"user": user, "clicked": 1}).encode())
        for offset, user in enumerate([101, "102.0", "1.23456E+17"])
    ]
    rejects = []
    tables = MessageDecoder("json", pipeline.data.source, computer.fields).decode(messages, rejects)
    rows = computer.rows(tables, date.fromisoformat(DAY1), rejects).to_pydict()
    assert (rows["user__key"], rows["age"]) == ([hash_key(101), hash_key(102)], [3, 5])
    assert [(reject.offset, "rounded" in reject.reason) for reject in rejects] == [(2, True)]
