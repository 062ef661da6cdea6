"""The `retrieval:` section: a retrieval model's user features, its negatives, its evaluation and its index."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from features.io.file_layout import FileLayout
from features.runtime.sections import Names, PathOrUri, Section, TypedSection

MAX_FLAT_INDEX_ITEMS = 50_000
CANDIDATES = 100
"""How many retrieved items a ranker reorders, by default."""


class HardNegatives(FileLayout):
    """A user's table of hard negatives. Its path alone may stand for the whole section."""

    path: PathOrUri
    by: str | None = None
    """The feature whose ids the table is keyed by. By default `retrieval.user`."""
    column: str | None = None
    """The column of the negatives. By default the item's column, or `negative` if the table is keyed by item."""
    separator: str | None = Field(None, min_length=1)
    count: PositiveInt = 4

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class Negatives(Section):
    """Where a batch's negatives come from. `popular` negatives are drawn in proportion to event count ** `power`."""

    in_batch: bool = True
    uniform: int = Field(256, ge=0)
    popular: int = Field(0, ge=0)
    power: float = Field(0.75, ge=0, le=4)
    hard: HardNegatives | None = None
    log_q: bool = True

    @model_validator(mode="after")
    def _check_has_source(self) -> Self:
        if not (self.in_batch or self.uniform or self.popular):
            raise ValueError("without in_batch, give uniform or popular ones, or most items are never a negative.")
        return self


class IndexSpec(TypedSection):
    """The FAISS index that an export is searched by. `links` and `effort` are HNSW's M and ef."""

    type: str = "auto"
    links: int = Field(32, ge=4, le=512)
    effort: PositiveInt = 256
    lists: PositiveInt | None = None
    probes: PositiveInt = 32
    min_recall: float | None = Field(None, ge=0, le=1)

    keys_by_type = {"auto": (), "flat": (), "hnsw": ("links", "effort"), "ivf": ("lists", "probes")}  # noqa: RUF012
    common_keys = ("min_recall",)

    def kind_for(self, item_count: int) -> Literal["flat", "hnsw", "ivf"]:
        """Returns the type of index for a catalogue of this size, which resolves `auto`."""
        if self.type == "flat" or (self.type == "auto" and item_count <= MAX_FLAT_INDEX_ITEMS):
            return "flat"
        return "ivf" if self.type == "ivf" else "hnsw"


class RetrievalSpec(Section):
    """The `retrieval:` section."""

    user: str | None = None
    features: Names = Field([])
    """The user's other features."""
    negatives: Negatives = Negatives()
    k: Annotated[list[PositiveInt], BeforeValidator(lambda value: value if isinstance(value, list) else [value])] = (
        Field([10], min_length=1)
    )
    exclude_seen: bool = False
    max_queries: PositiveInt = 100_000
    index: IndexSpec = IndexSpec()
    ranker: str | None = None
    candidates: PositiveInt = CANDIDATES

    @property
    def hard_by(self) -> str | None:
        """The feature that the table of hard negatives is keyed by, if there is such a table."""
        return (self.negatives.hard.by or self.user) if self.negatives.hard else None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not (self.user or self.features):
            raise ValueError("give `user`, `features` or both: the user's tower needs something to read.")
        if self.exclude_seen and not self.user:
            raise ValueError("exclude_seen needs `user`, the feature that tells whose events they are.")
        if self.negatives.hard and not self.hard_by:
            raise ValueError("negatives.hard needs `by`, the feature that its table is keyed by.")
        return self
