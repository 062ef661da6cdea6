"""Makes the model that a pipeline file or an export describes."""

import pkgutil
from pathlib import Path

from features.config.feature_set import FeatureSet
from features.runtime.errors import RecmillError, did_you_mean
from trainer.config.sections.model import ModelSpec
from trainer.config.sequences import features_for_model, resolve_features
from trainer.config.tasks import Tasks
from trainer.families.registry import MODEL_CLASSES
from trainer.models.base import RankingModel
from trainer.models.custom_model import CustomModel
from trainer.models.inputs import ModelInputs
from trainer.models.layers.input_encoder import InputEncoder


def build_model(spec: ModelSpec, tasks: Tasks, features: FeatureSet, file: Path | None = None) -> RankingModel:
    features, where = features_for_model(features, spec), f"{file.name}: " if file else ""
    if not features.sparse_features:
        raise RecmillError(
            "A model needs a feature with an embedding: an id, a combo, or a raw feature with boundaries."
        )
    kind: type[RankingModel] = CustomModel if spec.code else pkgutil.resolve_name(MODEL_CLASSES[spec.type])
    known = [*kind.Config.model_fields, *(key for key in ModelSpec.model_fields if key != "code")]
    for key in (key for key in spec.options if key not in known and not spec.code):
        raise RecmillError(f'{where}model: unknown key "{key}". {did_you_mean(key, known, f"keys of {spec.name}")}')
    config = kind.Config.parse(spec.options, file, under="model")

    # Unused columns keep a row a multiple of 4.
    table_dim = -(-(config.embedding_dim + kind.extra_columns(config, tasks.width)) // 4) * 4
    front, groups = (
        InputEncoder(spec, features, table_dim),
        {k: resolve_features(own, spec, features) for k, own in spec.groups.items()},
    )
    inputs = ModelInputs(features, front.fields, front.numbers, config.embedding_dim, groups, tasks)
    try:
        model = CustomModel(config, inputs, spec) if spec.code else kind(config, inputs)
        if isinstance(model, CustomModel) and file:  # an export has passed this already
            model.check_reloadable(inputs)
    except RecmillError as error:
        raise RecmillError(f"{where}{error}") from None
    for name in (name for name in groups if name not in inputs.used_groups):
        fix = (
            did_you_mean(name, inputs.used_groups, "groups")
            if inputs.used_groups
            else "It reads all features alike: leave groups out."
        )
        raise RecmillError(f'{where}model.groups: {spec.name} has no group "{name}". {fix}')
    model.front, model.table_dim = front, table_dim
    return model
