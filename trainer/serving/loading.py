"""Opens an export as the class for its kind of model. From then on, that class decides what the model can do."""

from trainer.serving.recommender import Recommender
from trainer.serving.scorer import Scorer
from trainer.serving.stored.export import Export
from trainer.serving.stored.items import not_a_retrieval_model
from trainer.serving.weights.tables import TableSharder


def open_scorer(export: Export, sharder: TableSharder | None = None) -> Scorer:
    """Returns a `Recommender` for a retrieval model and a `Scorer` for any other, ready for raw rows."""
    model_class = Recommender if export.record.retrieval else Scorer
    return model_class(export, sharder).load_inputs()


def as_recommender(model: Scorer) -> Recommender:
    """Returns the model itself, or raises `NotARetrievalModel` if it has no items to recommend."""
    if not isinstance(model, Recommender):
        raise not_a_retrieval_model(model.export)
    return model
