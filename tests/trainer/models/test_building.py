"""Building a model from its `model:` section."""

import pytest
import torch

from features.config.pipeline import MULTI_TASK_TYPES
from features.runtime.errors import RecmillError
from tests.trainer.models.tiny_models import IDS, TASKS, tiny_model
from trainer.families.ranking import RANKING_MODELS
from trainer.models.base import ModelWithEncoder


@pytest.mark.slow
@pytest.mark.parametrize("model_type", RANKING_MODELS)
def test_a_model_of_one_id_and_several_tasks_exports_with_a_dynamic_batch_size(model_type):
    model = tiny_model(model_type, {"a": IDS["a"]}, TASKS if model_type in MULTI_TASK_TYPES else TASKS[:2]).float()
    embeddings = torch.randn(5, 1, model.table_dim)
    numbers = torch.empty(5, 0)
    rows = {0: torch.export.Dim("rows", min=1, max=99)}
    program = torch.export.export(ModelWithEncoder(model), (embeddings, numbers), dynamic_shapes=(rows, rows)).module()
    torch.testing.assert_close(program(embeddings[:1], numbers[:1]), model(embeddings, numbers)[:1])


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("deepfm", {"hiden": [8]}, 'model: unknown key "hiden". Did you mean "hidden"'),
        ("mmoe", {"taks": ["click"]}, 'unknown key "taks". Did you mean "tasks"'),
        ("deepfm", {"embedding_dim": 10}, "model.embedding_dim: should be a multiple of 4"),
        ("deepfm", {"features": {"x": {"type": "raw"}}}, "needs a feature with an embedding"),
        ("deepfm", {"groups": {"wid": ["a"]}}, 'deepfm has no group "wid". Did you mean "wide"'),
        ("dcn", {"groups": {"deep": ["a"]}}, "reads all features together"),
        ("xdeepfm", {"groups": {"cin": ["x"]}}, "cin needs a feature with an embedding"),
        ("dbmtl", {"tasks": TASKS, "relations": {"click": "buy"}}, "click depends on buy, which must then come before"),
        ("dc2vr", {"tasks": TASKS, "interventions": {"buy": "clik"}}, 'no task "clik". Did you mean "click"'),
        ("dc2vr", {"rank": 33}, "greater than the width of a tower, which is 32"),
    ],
)
def test_a_bad_option_is_refused_with_its_reason(model_type, options, message):
    with pytest.raises(RecmillError, match=message):
        tiny_model(model_type, **options)
