"""The `model:` section, but for each model's own options, which its class checks. This needs no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from features.operators.base import Feature
from features.runtime.errors import did_you_mean
from features.runtime.sections import Names, Section, TypedSection, fingerprint
from trainer.config.sections.tasks import Loss, TaskSpecs
from trainer.models import ALL_TYPES, NEXT_ITEM_TYPES, RETRIEVAL_TYPES


class Encoder(TypedSection):
    """How a sequence's steps become one vector, or a few."""

    type: str
    combiner: Literal["mean", "sum", "max"] = "mean"
    hidden: tuple[PositiveInt, ...] = (32,)
    softmax: bool = False
    windows: tuple[PositiveInt, ...] = ()
    heads: PositiveInt = 2
    interests: PositiveInt = 4
    iterations: PositiveInt = 3

    keys_by_type = {  # noqa: RUF012
        "pooling": ("combiner",),
        "din": ("hidden", "softmax"),
        "multi_window_din": ("hidden", "softmax", "windows"),
        "dot": (),
        "self_attention": ("heads",),
        "capsules": ("interests", "iterations"),
        "steps": (),
    }

    @property
    def queried(self) -> bool:
        return self.type in ("din", "multi_window_din", "dot")


class SequenceSpec(Encoder):
    features: Names | None = Field(None, min_length=1)
    query: Names | None = None

    common_keys = ("features", "query")

    @model_validator(mode="after")
    def _query_applies(self) -> Self:
        if self.query and not self.queried:
            raise ValueError(f"{self.type} takes no query.")
        return self


class NumberEmbedding(TypedSection):
    type: str
    features: Names | None = Field(None, min_length=1)
    buckets: int = Field(16, ge=2)
    temperature: float = Field(1, gt=0)
    skip: float = Field(1, ge=0)
    hidden: tuple[PositiveInt, ...] = (16,)

    keys_by_type = {"autodis": ("buckets", "temperature", "skip"), "mlp": ("hidden",)}  # noqa: RUF012
    common_keys = ("features",)


class Selection(Section):
    penalty: float = Field(0.01, gt=0)


class Parts(Section):
    """What any model may have in front of it."""

    groups: dict[str, Annotated[Names, Field(min_length=1)]] = Field({})
    encoder: Encoder | None = None
    sequences: dict[str, SequenceSpec] = Field({})
    number_embeddings: Annotated[
        list[NumberEmbedding], BeforeValidator(lambda given: given if isinstance(given, list) else [given])
    ] = Field([])
    selection: Annotated[
        Selection | None, BeforeValidator(lambda given: {} if given is True else None if given is False else given)
    ] = None


class ModelSpec(Parts):
    """Keys that are not named here are the model's own options."""

    model_config = ConfigDict(extra="allow")

    type: str
    code: str | None = Field(None, repr=False)
    """Filled in by recmill: the text of the file of a user's own class."""
    label: str | None = None
    loss: Loss = Loss()
    tasks: TaskSpecs = Field({})
    task_weights: Literal["fixed", "pareto"] = "fixed"

    @model_validator(mode="before")
    @classmethod
    def _with_its_file_read(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict) or "code" in given or ".py:" not in str(given.get("type")).lower():
            return given
        return given | {"code": Feature.read_file("type", given["type"].rpartition(":")[0], info)}

    @field_validator("type")
    @classmethod
    def _known_type(cls, kind: str) -> str:
        if kind.lower().endswith(".py"):
            raise ValueError(f"name the class too, as in {kind}:MyModel.")
        if kind not in ALL_TYPES and ".py:" not in kind.lower():
            raise ValueError(f'unknown type "{kind}". {did_you_mean(kind, ALL_TYPES, "types")}')
        return kind

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.label and self.tasks:
            raise ValueError("give either label or tasks, not both.")
        if self.code and self.type in ALL_TYPES:
            raise ValueError('unknown key "code". A class of your own is named in `type`, as file.py:Class.')
        return self

    @property
    def name(self) -> str:
        """Its type, or the user's class, wherever that file lies."""
        return self.type.rpartition(":")[2]

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def default_encoder(self) -> Encoder | None:
        usual = {"din": "din", "mind": "capsules", "tdm": "steps"}.get(self.type)
        return self.encoder or (Encoder(type=usual) if usual else None)

    @property
    def retrieves(self) -> bool:
        return self.type in RETRIEVAL_TYPES or self.type in NEXT_ITEM_TYPES

    def parts(self) -> dict[str, Any]:
        """In full, so that an export stays the same if a default changes."""
        return self.model_dump(mode="json", include={*Parts.model_fields, "code"})

    def structure(self) -> dict[str, Any]:
        """What a checkpoint's weights depend on, beside the model's own options and its tasks."""
        given = self.model_dump(mode="json", include=set(Parts.model_fields), exclude_defaults=True)
        given |= {"selection": True} if self.selection else {}
        given |= {"groups": list(map(list, self.groups.items()))} if self.groups else {}  # their order counts
        given |= {"sequences": list(map(list, given["sequences"].items()))} if self.sequences else {}
        return {"type": self.name} | given | ({"code": fingerprint(self.code)} if self.code else {})
