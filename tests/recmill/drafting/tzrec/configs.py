"""Pieces of TorchEasyRec configurations, and a conversion to inspect."""

import json

import numpy as np
import pyarrow as pa

import recmill
from recmill.api import commands
from recmill.drafting.tzrec.convert import convert_config
from trainer.models.building import build_model

DATA = 'data_config { fg_mode: FG_DAG label_fields: ["click", "buy"] }'


def feature(kind, name, rest, holder="feature_configs"):
    """The text of one feature block."""
    return f'{holder} {{ {kind} {{ feature_name: "{name}" {rest} }} }}\n'


def group(name, *features, rest=""):
    """The text of one feature group."""
    return f'feature_groups {{ group_name: "{name}" feature_names: {json.dumps(features)} {rest} }}\n'


USER = feature("id_feature", "user", 'expression: "user:user" num_buckets: 20 embedding_dim: 8')

SHOP = (
    USER
    + feature("id_feature", "item", 'expression: "item:item" zch { zch_size: 64 lru {} } embedding_dim: 8')
    + feature("raw_feature", "price", 'expression: "item:price"')
    + 'feature_configs { sequence_feature { sequence_name: "seen" sequence_length: 4 sequence_delim: "|"\n'
    + feature(
        "id_feature",
        "item",
        'expression: "item:item" zch { zch_size: 64 lru {} } embedding_dim: 8 embedding_name: "item_emb"',
        "features",
    )
    + "} }\n"
)

ALL = group("all", "user", "item", "price")


class Converted:
    """A configuration's text, converted in `folder` and loaded as a pipeline."""

    def __init__(self, folder, text):
        (folder / "in.config").write_text(text)
        self.result = convert_config(folder / "in.config", None, folder / "out.yaml")
        self.pipeline = commands.load_pipeline(folder / "out.yaml")
        self.content = self.pipeline.content
        self.model, self.train = self.content["model"], self.content["train"]

    def values(self, **columns):
        """The converted features, computed on these columns."""
        rows = len(next(iter(columns.values())))
        return recmill.transform(self.content["features"], pa.table({"user": [1] * rows} | columns)).to_pydict()

    def reason(self, place):
        """The notes on the places whose path ends with `place`."""
        return " ".join(note["reason"] for note in self.result["not_carried"] if note["place"].endswith(place))

    def built(self):
        return build_model(self.pipeline.model, self.pipeline.tasks, self.pipeline.data)


def flat(values):
    """Row by row, whether a column holds lists or not."""
    return [np.ravel([] if row is None else row).tolist() for row in values]


def mlp(name, *sizes, rest=""):
    """The text of one MLP block."""
    return f"{name} {{ hidden_units: {list(sizes)} {rest} }} "
