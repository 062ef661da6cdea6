"""`recmill init --from-tzrec`: the values that converted features give, the models, and the list of what is lost."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest
from google.protobuf import descriptor_pb2, text_format
from tokenizers import Tokenizer, models, pre_tokenizers

import recmill
from features.runtime.errors import RecmillError
from recmill.api import commands
from recmill.drafting.tzrec.convert import convert_config
from recmill.drafting.tzrec.text_format import parse
from tests.support.commands import recmill_command
from tests.support.project import DAY1, DAY2, hash_key
from trainer.models.building import build_model

DATA = 'data_config { fg_mode: FG_DAG label_fields: ["click", "buy"] }'


def feature(kind, name, rest, holder="feature_configs"):
    return f'{holder} {{ {kind} {{ feature_name: "{name}" {rest} }} }}\n'


def group(name, *features, rest=""):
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
    def __init__(self, folder, text):
        (folder / "in.config").write_text(text)
        self.result = convert_config(folder / "in.config", None, folder / "out.yaml")
        self.pipeline = commands.load(folder / "out.yaml")
        self.content = self.pipeline.content
        self.model, self.train = self.content["model"], self.content["train"]

    def values(self, **columns):
        rows = len(next(iter(columns.values())))
        return recmill.transform(self.content["features"], pa.table({"user": [1] * rows} | columns)).to_pydict()

    def reason(self, place):
        """What is said of the places that end so."""
        return " ".join(note["reason"] for note in self.result["not_carried"] if note["place"].endswith(place))

    def built(self):
        return build_model(self.pipeline.model, self.pipeline.tasks, self.pipeline.data)


def flat(values):
    """Row by row, whether a column holds lists or not."""
    return [np.ravel([] if row is None else row).tolist() for row in values]


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda features, model="", data=DATA, rest="": Converted(
        tmp_path, f"{features}\n{data}\nmodel_config {{ {model} }}\n{rest}"
    )


def test_the_parser_reads_what_protobuf_reads():
    text = r"""
        name: 'a\x1d\003"' "\346\227\245本\\ # not a comment"  # a comment
        dependency: ["x", 'y'], dependency: "z";
        public_dependency: [0x10, 010, 10] weak_dependency: []
        message_type: [{name: "one"}, <name: "two">] message_type { name: "three" }
        options { deprecated: True } options: { java_package: "p" }
    """
    theirs, ours = text_format.Merge(text, descriptor_pb2.FileDescriptorProto()), parse(text, "f")
    assert ours.text("name") == theirs.name
    assert ours.texts("dependency") == theirs.dependency
    assert ours.integers("public_dependency") == theirs.public_dependency
    assert [each.text("name") for each in ours.children("message_type")] == [m.name for m in theirs.message_type]
    assert (ours.child("options").flag("deprecated"), ours.child("options").text("java_package")) == (True, "p")
    assert not list(ours.collect_notes({}, "unread"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("feature_configs {\n id_feature {\n}", r'line 2: feature_configs: .* has no "}"'),
        ("\n}", r'line 3: expected the name of a field, not "}"'),
        ('model_dir: "a\n', "line 2: expected a value for model_dir, not a quote that is not closed"),
        ("model_dir 7", 'line 2: expected ":" or "{" after model_dir'),
        ("model_dir:\ntrain_config {}", "line 3: expected a value for model_dir"),
        ("a: [1 2]", 'line 2: expected "," or "]"'),
        ("a {" * 60, "line 2: blocks are nested"),
        ('train_config {\n num_epochs: "two" }', 'line 3: train_config.num_epochs: expected a whole number, not "two"'),
        ("train_config: 3", "line 2: train_config: expected fields in braces"),
        ("data_config { fg_mode: FG_DAGG }", 'Did you mean "FG_DAG"'),
        (USER, 'line 2: .* there is a feature "user" already'),
        (feature("raw_feature", "a", ""), r"line 2: feature_configs.raw_feature\[a\]: expression is missing"),
        (feature("raw_feature", "a", 'expression: "a"'), "line 2: .* expected a side and a name"),
        (feature("raw_feature", "a", 'expression: "feature:a"'), "line 2: .* in a circle"),
        (feature("raw_feature", "a", 'expression: "item:a" normalizer: "log"'), "line 2: .*normalizer: expected"),
        (f"model_config {{ {group('all', 'usr')} mmoe {{}} }}", 'line 2: .* no feature "usr". Did you mean "user"'),
    ],
)
def test_a_broken_configuration_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(RecmillError, match=message):
        Converted(tmp_path, f"{DATA} {USER}{text}")
    assert not (tmp_path / "out.yaml").exists()


def test_ids_vocabularies_and_their_defaults(convert, tmp_path):
    (tmp_path / "words.txt").write_text("x\ny\n")
    (tmp_path / "rows.txt").write_text("x 0\ny 5\n")
    word = 'expression: "item:word" '
    converted = convert(
        feature("id_feature", "listed", word + 'vocab_list: ["1e3", "y", "no"] default_value: "none"')
        + feature("id_feature", "mapped", word + 'vocab_dict: [{key: "y" value: 3}, {key: "1e3" value: 3}]')
        + feature("id_feature", "filed", word + 'vocab_file: "words.txt" default_bucketize_value: 0')
        + feature("id_feature", "numbered", word + 'vocab_file: "rows.txt" default_bucketize_value: 1')
        + feature("id_feature", "tags", r'expression: "item:tags" separator: "\x02" weighted: true num_buckets: 9')
        + feature("combo_feature", "pair", 'expression: ["user:user", "item:word"] vocab_list: ["1_y"]')
        + feature("id_feature", "hashed", word + "hash_bucket_size: 97")
    )
    values = converted.values(word=["1e3", "y", None], tags=["3:0.5\x024:2", "", "1"])
    assert {name: flat(own) for name, own in values.items()} == {
        "listed": [[2], [3], [0]],
        "mapped": [[3], [3], []],
        "filed": [[1], [3], []],
        "numbered": [[1], [7], []],
        "tags": [[3, 4], [], [1]],
        "tags__weight": [[0.5, 2], [], [1]],
        "pair": [[1], [2], []],
        "hashed": [[hash_key("1e3") % 97], [hash_key("y") % 97], []],
    }
    assert "another hash" in converted.reason("[hashed].hash_bucket_size")
    assert "Unknown words" in converted.reason("[filed].default_bucketize_value")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ('normalizer: "method=log10,threshold=1,default=-3"', [[2], [-3], [0]]),
        ('normalizer: "method=zscore,mean=50,standard_deviation=25" default_value: "7"', [[2], [-2], [7]]),
        ('normalizer: "method=minmax,min=0,max=200"', [[0.5], [0], [0]]),
        ('normalizer: "method=expression,expr=x >= 1 ? min(x, 8) : -1"', [[8], [-1], [0]]),
        ("boundaries: [0, 100, 100]", [[2], [1], [1]]),
        ('boundaries: [0, 100] default_value: ""', [[2], [1], []]),
    ],
)
def test_numbers(convert, options, expected):
    converted = convert(USER + feature("raw_feature", "a", f'expression: "item:price" {options}'))
    assert flat(converted.values(price=[100.0, 0.0, None])["a"]) == expected


@pytest.mark.parametrize(
    ("formula", "oracle"),
    [
        ("a - b - 2 * (a + 1) / 4", lambda a, b: a - b - 2 * (a + 1) / 4),
        ("a - (b - 1) - -a", lambda a, b: a - (b - 1) + a),
        ("-a^2 + 2^b^2", lambda a, b: -(a**2) + 2 ** (b**2)),
        ("a == b ? 1 : a > b && b != 0 || a < -5 ? 2 : 3", lambda a, b: 1 if a == b else 2 if a > b != 0 else 3),
        ("(a > b) * 3 + (a ? 1 : 0)", lambda a, b: (a > b) * 3 + bool(a)),
        ("sigmoid(a - b) + log(_e) + tan(b)", lambda a, b: 1 / (1 + math.exp(b - a)) + 1 + math.tan(b)),
        ("trunc(a / 2) + avg(a, b, 1) * max(a, b)", lambda a, b: math.trunc(a / 2) + (a + b + 1) / 3 * max(a, b)),
    ],
)
def test_formulas(convert, formula, oracle):
    options = f'expression: "{formula}" variables: ["user:a", "item:b"]'
    a, b = ["1", "3", "-3", "0"], ["1.0", "2", "0.5", "1.5"]
    values = convert(USER + feature("expr_feature", "x", options)).values(a=a, b=b)["x"]
    assert np.ravel(values) == pytest.approx([oracle(float(x), float(y)) for x, y in zip(a, b, strict=True)], rel=1e-6)


def test_features_of_several_inputs(convert, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "tea": 1, "jam": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokens.json"))
    maps, bar = 'map: "user:counts" key: "item:words" ', 'separator: "|" '
    converted = convert(
        feature("lookup_feature", "most", maps + bar + 'combiner: "MAX"')
        + feature("lookup_feature", "found", maps + bar + "num_buckets: 9")
        + feature("match_feature", "matched", 'nested_map: "user:nested" pkey: "user:user" skey: "item:word"')
        + feature("overlap_feature", "shared", bar + 'query: "user:words" title: "item:word" method: "is_equal"')
        + feature("kv_dot_product", "dotted", bar + 'query: "user:counts" document: "item:words"')
        + feature("bool_mask_feature", "masked", bar + 'expression: ["user:words", "user:mask"] vocab_list: "jam"')
        + feature("combine_feature", "worth", bar + 'expression: "user:words" value_map { key: "jam" value: 1.5 }')
        + feature("tokenize_feature", "tokens", 'expression: "item:title" vocab_file: "tokens.json"')
    )
    values = converted.values(
        counts=["tea:2|jam:5", "tea:2"],
        words=["tea|jam", "egg"],
        word=["tea", "egg"],
        nested=["1^tea:4,jam:6|2^tea:8", ""],
        mask=["false|true", "true"],
        title=["jam tea", "egg"],
    )
    assert {name: flat(own) for name, own in values.items()} == {
        "most": [[5], [0]],
        "found": [[2, 5], [0]],  # a lookup's default is "0" there, and no id here
        "matched": [[4], [0]],
        "shared": [[0], [1]],
        "dotted": [[7], [0]],
        "masked": [[2], [1]],
        "worth": [[1.5], [0]],
        "tokens": [[2, 1], [0]],
    }


def test_a_column_stays_a_column_though_a_feature_has_its_name(convert):
    converted = convert(
        USER
        + feature("raw_feature", "age", 'expression: "user:years" boundaries: [18, 30] stub_type: true')
        + feature("raw_feature", "click", 'expression: "user:age"')
        + feature("expr_feature", "twice", 'expression: "age * 2" variables: "feature:age"')
    )
    values = converted.values(years=[20, 40], age=[7, 8])
    assert (flat(values["click_feature"]), flat(values["twice"])) == ([[7], [8]], [[2], [4]])
    assert "age_feature" in converted.reason("[age].feature_name")


def test_sequences(convert):
    formula = 'operator_params { fields { key: "formula" value { string_value: "now - times" } } }'
    converted = convert(
        'feature_configs { sequence_feature { sequence_name: "seen" sequence_length: 3 sequence_delim: "|"\n'
        + feature("id_feature", "item", 'expression: "item:iid" num_buckets: 9', "features")
        + feature("lookup_feature", "liking", 'map: "user:likes" key: "item:iid"', "features")
        + feature("expr_feature", "more", 'expression: "liking + 1" variables: "feature:liking"', "features")
        + "} }"
        + feature(
            "sequence_custom_feature",
            "ago",
            f'operator_name: "SeqExpr" expression: ["user:now", "item:times"] {formula}',
        )
    )
    values = converted.values(seen__iid=["4||5|6"], likes=["5:2"], now=[10], times=["7;9"])
    assert {name: flat(own) for name, own in values.items()} == {
        "seen_item": [[4, 0, 5]],
        "seen_liking": [[0, 0, 2]],
        "seen_more": [[1, 1, 3]],
        "ago": [[3, 1]],
    }
    assert "first 50 steps" in converted.reason("[ago].sequence_length")


@pytest.mark.parametrize(
    ("mode", "row", "missing"),
    [("", 2, 1), ("fg_mode: FG_DAG fg_encoded: true", 2, 1), ("fg_mode: FG_BUCKETIZE", 1, 0)],
)
def test_input_that_is_encoded_already(convert, mode, row, missing):
    band = 'map: "user:m" key: "item:k" boundaries: [1, 5] fg_encoded_default_value: "1"'
    converted = convert(
        feature("lookup_feature", "band", band)
        + feature("combo_feature", "pair", "hash_bucket_size: 9")
        + feature("raw_feature", "vector", 'value_dim: 2 separator: "," normalizer: "method=minmax,min=0,max=9"')
        + feature("custom_feature", "own", 'operator_name: "Mine" operator_lib_file: "mine.so"'),
        data=f'data_config {{ {mode} label_fields: "click" }}',
    )
    values = converted.values(band=[2, None], pair=["3\x034", ""], vector=["1\x032", "3\x034"], own=[0.5, 1])
    pairs = [hash_key(3) % 9, hash_key(4) % 9] if "BUCKETIZE" in mode else [3, 4]
    assert {name: flat(own) for name, own in values.items()} == {
        "band": [[row], [missing]],
        "pair": [pairs, []],
        "vector": [[1, 2], [3, 4]],
        "own": [[0.5], [1]],
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ('lfu {} threshold_filtering_func: "lambda n: (n > 10, 10)"', {"half_life": None, "min_count": 11}),
        ("distance_lfu { decay_exponent: 2 }", {"evict": "distance_lfu", "decay_exponent": 2}),
        ('threshold_filtering_func: "lambda x: dynamic_threshold_filter(x, 1.5)"', {"min_mean_multiple": 1.5}),
        ('threshold_filtering_func: "lambda x: probabilistic_threshold_filter(x)"', {"admit_probability": 0.01}),
    ],
)
def test_zch(convert, options, expected):
    converted = convert(feature("id_feature", "a", f'expression: "user:a" zch {{ zch_size: 100 {options} }}'))
    assert converted.pipeline.data.features["a"].zch.model_dump().items() >= (expected | {"size": 100}).items()


def test_what_is_lost_is_listed(convert, tmp_path):
    shared = 'expression: "user:a" embedding_name: "user_emb" '
    converted = convert(
        USER
        + feature("id_feature", "same", shared + 'num_buckets: 20 embedding_dim: 8 init_fn: "f" trainable: false')
        + feature("id_feature", "other", shared + "hash_bucket_size: 20 embedding_dim: 6")
        + feature("custom_feature", "own", 'expression: "user:a" operator_name: "Mine"')
        + feature("raw_feature", "fed", 'expression: "feature:own"')
        + feature("match_feature", "every", 'nested_map: "user:a" pkey: "ALL" skey: "item:b"')
        + feature("overlap_feature", "near", 'query: "user:a" title: "item:b" method: "proximity_min_dist"')
        + feature("expr_feature", "luck", 'expression: "a * rnd()" variables: "user:a"')
        + feature("future_feature", "new", "")
        + feature("raw_feature", "idle", 'expression: "user:a" boundaries: 0.7'),
        group("all", "user", "same", "other", "own", "fed", "new")
        + group("spare", "idle")
        + "dcn_v2 { backbone { hidden_units: 8 } final { hidden_units: 8 bias: false } }",
        rest='train_input_path: "kafka://broker/topic" train_config { num_epochs: 5 num_epochs: 2 novelty { a: 1 } }',
    )
    assert converted.result["features"] == ["user", "same", "other", "idle"]
    assert converted.pipeline.data.tables == {"user": ["user", "same"], "other": ["other"]}
    assert (converted.train["tables"], converted.train["epochs"]) == ({"user": {"frozen": True}}, 2)
    expected = {
        "[same].init_fn": "no such setting",
        "[other].embedding_name": "its own table",
        "[other].embedding_dim": "Here it is 8",
        "[own]": "compiled operator",
        "[fed]": "reads own, which is left out",
        "[every]": "no ALL",
        "[near]": "proximity_min_dist",
        "[luck]": "rnd()",
        "[new]": "does not know this kind",
        "[idle]": "stub",
        "[idle].boundaries": "float32",
        "[spare]": "does not read this group",
        "dcn_v2": "weights are not carried",
        "dcn_v2.backbone": "no such setting",
        "final.bias": "no such setting",
        "train_input_path": "Kafka topic, which recmill cannot read",
        "num_epochs": "sets it again",
        "novelty": "no such setting",
    }
    assert {
        place: converted.reason(place) for place, words in expected.items() if words not in converted.reason(place)
    } == {}
    comments = (tmp_path / "out.yaml").read_text().partition("\nname:")[0]
    assert all(f"{note['place']} (line {note['line']})" in comments for note in converted.result["not_carried"])


def mlp(name, *sizes, rest=""):
    return f"{name} {{ hidden_units: {list(sizes)} {rest} }} "


def towers(later=""):
    first = f'task_towers {{ tower_name: "ctr" label_name: "click" {mlp("mlp", 6)} }} '
    return first + f'task_towers {{ tower_name: "cvr" label_name: "buy" {mlp("mlp", 6)} {later} }} '


WIDE = group("wide", "user") + group("deep", "user", "item", "price")
SEEN = 'sequence_groups { group_name: "s" feature_names: ["item", "seen__item"] } '
WUKONG = f"wukong_layers {{ lcb_feature_num: 2 fmb_feature_num: 3 {mlp('feature_num_mlp', 5)} }} "
LEVEL = f"extraction_networks {{ expert_num_per_task: 2 share_num: 3 {mlp('task_expert_net', 7)} }} "
MODELS = [
    (
        WIDE + f"deepfm {{ {mlp('deep', 9, rest='use_bn: true dropout_ratio: 0.25')} }}",
        {"type": "deepfm", "hidden": [9], "groups": {"wide": ["user"]}, "norm": "batch", "dropout": 0.25},
    ),
    (WIDE + f"wide_and_deep {{ {mlp('deep', 9)} {mlp('final', 4)} }}", {"type": "wide_and_deep", "hidden": [9, 4]}),
    (
        WIDE + "xdeepfm { cin { cin_layer_size: [3, 2] } }",
        {"cin": [3, 2], "groups": {"wide": ["user"], "cin": ["user"]}},
    ),
    (ALL + f"dlrm {{ {mlp('dense_mlp', 5, 8)} {mlp('final', 4)} }}", {"dense_hidden": [5], "hidden": [4]}),
    (ALL + f"dcn_v1 {{ cross {{ cross_num: 2 }} {mlp('deep', 9)} }}", {"type": "dcn", "cross_layers": 2}),
    (ALL + f"dcn_v2 {{ {mlp('final', 4)} }}", {"cross_layers": 3, "rank": 32, "structure": "stacked"}),
    (
        ALL + "mask_net { mask_net_module { n_mask_blocks: 2 mask_block { hidden_dim: 5 } use_parallel: false } }",
        {"type": "masknet", "blocks": 2, "block_dim": 5, "structure": "serial"},
    ),
    (ALL + f"wukong {{ {WUKONG * 3} }}", {"layers": 3, "linear_vectors": 2, "fm_vectors": 3, "rank": 16}),
    (
        ALL + f"rocket_launching {{ {mlp('booster_mlp', 9)} {mlp('light_mlp', 3)} }} variational_dropout {{}}",
        {"booster": [9], "hidden": [3], "shared": [], "selection": {"penalty": 0.01}},
    ),
    (
        ALL + f"simple_multi_task {{ {towers('weight: 2 losses { l2_loss {} }')} }}",
        {"tasks": {"ctr": {"label": "click"}, "cvr": {"label": "buy", "weight": 2, "loss": {"type": "l2"}}}},
    ),
    (
        ALL + f"mmoe {{ {mlp('expert_mlp', 9)} {towers()} }} use_pareto_loss_weight: true",
        {"type": "mmoe", "experts": 3, "hidden": [9], "tower": [6], "task_weights": "pareto"},
    ),
    (ALL + f"ple {{ {LEVEL * 2} {towers()} }}", {"hidden": [7, 7], "task_experts": 2, "shared_experts": 3}),
    (
        ALL + "dbmtl { " + towers('relation_tower_names: "ctr" ' + mlp("relation_mlp", 4)) + "}",
        {"relations": {"cvr": ["ctr"]}, "relation_hidden": [4], "hidden": []},
    ),
    (
        ALL + "dc2vr { " + mlp("expert_mlp", 9) + towers('intervention_tower_names: "ctr" low_rank_dim: 2') + "}",
        {"interventions": {"cvr": ["ctr"]}, "rank": 2, "experts": 3, "expert": [9]},
    ),
    (
        ALL + group("domain", "user") + group("uia", "item") + f"pepnet {{ ppnet_hidden_units: 9 {towers()} }}",
        {"groups": {"domain": ["user"], "prior": ["item"]}, "hidden": [9, 6]},
    ),
    (
        group(
            "all", "user", "item", rest=SEEN + "sequence_encoders { multi_window_din_encoder { windows_len: [1, 9] } }"
        )
        + "dcn_v1 {} num_class: 3 losses { softmax_cross_entropy {} }",
        {
            "loss": {"type": "softmax_cross_entropy", "classes": 3},
            "sequences": {
                "s": {
                    "type": "multi_window_din",
                    "features": ["seen_item"],
                    "query": ["item"],
                    "hidden": [],
                    "windows": [1, 3],
                }
            },
        },
    ),
    (ALL + "hstu_match { output_dim: 4 } losses { softmax_cross_entropy {} }", {"type": "deepfm", "label": "click"}),
]


@pytest.mark.parametrize(("model", "expected"), MODELS, ids=range(len(MODELS)))
def test_models(convert, model, expected):
    converted = convert(SHOP, model)
    assert {name: converted.model.get(name) for name in expected} == expected
    assert converted.built().config.embedding_dim == 8
    assert not [note for note in converted.result["not_carried"] if "no such setting" in note["reason"]]
    assert ("does not have this model" in converted.reason("hstu_match")) == ("hstu_match" in model)


def test_sessions_weights_spaces_and_embedded_numbers(convert):
    later = (
        'task_space_indicator_label: "click" out_task_space_weight: 0 sample_weight_name: "w" '
        'losses { jrc_loss { session_name: "user" } } metrics { grouped_auc { grouping_key: "user" } }'
    )
    converted = convert(
        feature("id_feature", "user", 'expression: "user:user" hash_bucket_size: 9')
        + feature("raw_feature", "price", 'expression: "item:price" autodis { num_channels: 3 }'),
        group("all", "user", "price") + f"simple_multi_task {{ {towers(later)} }}",
        DATA + ' data_config { sample_weight_fields: "w" }',
    )
    task = converted.pipeline.tasks.all[1]
    assert (task.space, task.sample_weight, task.loss.session) == ("click", "w", "user")
    assert (converted.content["source"]["keep"], converted.pipeline.metrics.group_by) == (["w", "user"], "user")
    assert converted.model["number_embeddings"] == [
        {"type": "autodis", "buckets": 3, "temperature": 0.1, "skip": 0.8, "features": ["price"]}
    ]
    converted.built()


def test_optimizers_take_torcheasyrecs_defaults(convert):
    decay = "decay_size: 10 decay_factor: 0.5 warmup_size: 5 min_learning_rate: 0.02"
    converted = convert(
        USER,
        rest=f"""train_config {{
            sparse_optimizer {{ adagrad_optimizer {{ lr: 1e-1 }} exponential_decay_learning_rate {{ {decay} }} }}
            dense_optimizer {{ sgd_optimizer {{}} manual_step_learning_rate {{ schedule_sizes: 5 }} }}
            num_epochs: 3 mixed_precision: "BF16" grad_clipping {{ clipping_type: "norm" max_gradient: 4 }}
        }}""",
    )
    train = converted.pipeline.train
    assert [train.sparse_optimizer.schedule.at(step) for step in (5, 14, 15, 25, 35)] == [1, 1, 0.5, 0.25, 0.2]
    assert (train.dense_optimizer.lr, train.dense_optimizer.momentum, train.dense_optimizer.schedule) == (
        0.002,
        0.9,
        None,
    )
    assert (train.batch_size, train.shuffled, train.embedding_l2) == (1024, False, 0)
    assert (train.precision, train.clip_norm) == ("bf16", 4)
    assert "stays constant" in converted.reason("manual_step_learning_rate")


def test_the_command(tmp_path):
    (tmp_path / "a.config").write_text(f'train_input_path: "odps://p/tables/t"\n{DATA}\n{USER}')
    done = recmill_command("init", "--from-tzrec", "a.config", "--json", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (result["pipeline"], result["features"], result["model"]) == ("pipeline.yaml", ["user"], "deepfm")
    assert result["not_carried"][0] | {"reason": ""} == {"place": "train_input_path", "line": 1, "reason": ""}
    assert "MaxCompute (ODPS) table, which recmill cannot read" in done.stderr

    written = (tmp_path / "pipeline.yaml").read_text()
    again = recmill_command("init", "--from-tzrec", "a.config", cwd=tmp_path)
    assert (again.returncode, again.stderr) == (
        2,
        "Error: pipeline.yaml exists already. Name another file with --output.\n",
    )
    assert (tmp_path / "pipeline.yaml").read_text() == written
    assert "Name a FILE" in recmill_command("init", cwd=tmp_path).stderr


def test_a_converted_pipeline_learns(project):
    random = np.random.default_rng(0)
    for day in (DAY1, DAY2):
        rows = [
            f"{int(item < 5)};{user};{item};{price:.2f};{item}|3"
            for user, item, price in zip(*random.integers(10, size=(2, 600)), random.random(600), strict=True)
        ]
        project.write(f"events/{day}/part.csv", "\n".join(rows))
    columns = " ".join(
        f'input_fields {{ input_name: "{name}" }}' for name in ("click", "user", "item", "price", "seen__item")
    )
    config = project.write(
        "pipeline.config",
        f"""{SHOP}
        data_config {{ dataset_type: CsvDataset delimiter: ";" {columns}
            fg_mode: FG_DAG label_fields: "click" batch_size: 32 }}
        train_config {{ dense_optimizer {{ adam_optimizer {{ lr: 0.01 }} }} }}
        model_config {{
            {ALL} {group("seq", "item", "seen__item", rest="group_type: SEQUENCE")}
            multi_tower_din {{
                towers {{ input: "all" {mlp("mlp", 16)} }}
                din_towers {{ input: "seq" {mlp("attn_mlp", 8)} }} {mlp("final", 16)}
            }}
        }}""",
    )
    project.path.unlink()
    convert_config(config, str(project.folder / "events/{dt}"), project.path)
    assert project.load().data.tables["item"] == ["item", "seen_item"]
    project.fg()
    assert project.train("tracking.report=false")["metrics"]["auc"] > 0.95
