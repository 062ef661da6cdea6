"""Lists what a pipeline file can have: its top-level keys, the feature types and the model types."""

import pkgutil
from dataclasses import dataclass

from docgen.keys import Key, class_docstring, keys_of
from docgen.value_schemas import reference
from features.config.pipeline import DataPipeline
from features.config.pipeline_file import SECTIONS
from features.operators.point_in_time import timeline
from features.operators.registry import FEATURE_TYPES
from trainer.config.pipeline import ModelSections
from trainer.families.registry import MODEL_CLASSES

# airflow_dags is a DAGs folder and not a package, so mypy would find a plain import's file under two names.
AirflowSettings = pkgutil.resolve_name("airflow_dags.recmill_airflow.settings:Settings")
_FEATURES_FROM = """\
The path of another pipeline file. This pipeline then trains on the days that the other one builds, and builds none.
Use it to try another model on a production pipeline's features without running Spark again.

Of the keys that describe data, such a file has only `name`, which must differ from the other pipeline's, and optionally
`features` and `retention`. Its `features` is a list of the names to use, and by default all are used. Its `retention`
can limit checkpoints and versions, but not days. The other file must not have `features_from` itself.

```yaml
name: shop_dcn
features_from: pipeline.yaml
model: {type: dcn_v2}
```"""


@dataclass(frozen=True)
class Variant:
    """A feature type or a model type: a value of `type`, which decides what other keys there are."""

    name: str
    description: str
    keys: tuple[Key, ...]


def top_level_keys() -> list[Key]:
    """Returns the keys in the order of `SECTIONS`."""
    keys = {key.name: key for section in (DataPipeline, ModelSections) for key in keys_of(section)}
    keys["features_from"] = Key("features_from", _FEATURES_FROM, {"type": "string"})
    keys["airflow"] = Key("airflow", "", reference(AirflowSettings.__name__), section=AirflowSettings)
    return [keys[name] for name in SECTIONS]


def feature_types() -> list[Variant]:
    """Returns each feature type with all its keys, including those that every type has."""
    variants = []
    for name, feature_class in FEATURE_TYPES.items():
        keys = keys_of(feature_class)
        if feature_class is timeline.TimelineFeature:  # the class is of the features that an entry expands to
            keys = tuple(key for key in keys if key.name in timeline.ENTRY_OPTIONS)
        variants.append(Variant(name, class_docstring(feature_class), keys))
    return variants


def model_types() -> list[Variant]:
    """Returns each built-in model type with the keys that it adds to those of `ModelSpec`."""
    variants = []
    for name, class_name in MODEL_CLASSES.items():
        model_class = pkgutil.resolve_name(class_name)
        documented = vars(model_class).get("Config")
        description = (documented and class_docstring(documented)) or class_docstring(model_class)
        variants.append(Variant(name, description, keys_of(model_class.Config)))
    return variants
