"""Opens an export as the class for its kind of model. From then on, that class decides what the model can do."""

import pkgutil

from trainer.serving.recommender import Recommender
from trainer.serving.scorer import Scorer
from trainer.serving.stored.export import Export
from trainer.serving.stored.items import not_a_retrieval_model
from trainer.serving.weights.tables import TableSharder


def scorer_class(export: Export) -> type[Scorer]:
    """Returns the class that the export's model family is served by."""
    return pkgutil.resolve_name(export.model.family.scorer)


def open_scorer(export: Export, sharder: TableSharder | None = None) -> Scorer:
    """Returns a `Recommender` for a retrieval model and a `Scorer` for any other, ready for raw rows."""
    return scorer_class(export)(export, sharder).load_inputs()


def open_recommender(export: Export, sharder: TableSharder | None = None) -> Recommender:
    """Returns a retrieval model. For any other it raises `NotARetrievalModel`, before loading its tables."""
    model_class = scorer_class(export)
    if not issubclass(model_class, Recommender):
        raise not_a_retrieval_model(export)
    return model_class(export, sharder)


def as_recommender(model: Scorer) -> Recommender:
    """Returns the model itself, or raises `NotARetrievalModel` if it has no items to recommend."""
    if not isinstance(model, Recommender):
        raise not_a_retrieval_model(model.export)
    return model
