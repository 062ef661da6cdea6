"""The feature types by name. They are found by importing every module of this package."""

import importlib
import pkgutil

import features.operators
from features.operators.base import Feature, FeatureEntry


def _find_feature_types() -> dict[str, type[Feature]]:
    types: dict[str, type[Feature]] = {}
    for module in pkgutil.walk_packages(features.operators.__path__, "features.operators."):
        for member in vars(importlib.import_module(module.name)).values():
            if not (isinstance(member, type) and issubclass(member, Feature) and "type_name" in vars(member)):
                continue
            if types.setdefault(member.type_name, member) is not member:
                raise TypeError(f'Two feature classes have the type_name "{member.type_name}".')
    return dict(sorted(types.items()))


FEATURE_TYPES = _find_feature_types()


def feature_class(entry: FeatureEntry) -> type[Feature]:
    """Returns the class of an entry's `type`. An unknown type gives the base class, and fails later, in validation."""
    return FEATURE_TYPES.get(str(entry.get("type")), Feature)
