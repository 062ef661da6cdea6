"""The `model:` section, except for each model's own options, which its class checks."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from features.operators.base import Feature
from features.runtime.errors import did_you_mean
from features.runtime.sections import Names, Section, TypedSection, fingerprint
from trainer.config.sections.tasks import Loss, TaskSpecs
from trainer.families.family import ModelFamily
from trainer.families.registry import MODEL_CLASSES, family_of


class Encoder(TypedSection):
    """How a sequence's steps are turned into one vector, or a few."""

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
    def uses_query(self) -> bool:
        """Whether it attends to the steps by comparing them with other features of the row."""
        return self.type in ("din", "multi_window_din", "dot")


class SequenceEncoderSpec(Encoder):
    """An entry of `model.sequences`: an encoder, the features that it reads, and its query."""

    features: Names | None = Field(None, min_length=1)
    query: Names | None = None

    common_keys = ("features", "query")

    @model_validator(mode="after")
    def _query_applies(self) -> Self:
        if self.query and not self.uses_query:
            raise ValueError(f"{self.type} takes no query.")
        return self


class NumberEmbedding(TypedSection):
    """How numeric features are turned into vectors, like ids. Without `features`, it embeds all the rest."""

    type: str
    features: Names | None = Field(None, min_length=1)
    buckets: int = Field(16, ge=2)
    temperature: float = Field(1, gt=0)
    skip: float = Field(1, ge=0)
    """The weight of AutoDis's skip connection."""
    hidden: tuple[PositiveInt, ...] = (16,)

    keys_by_type = {"autodis": ("buckets", "temperature", "skip"), "mlp": ("hidden",)}  # noqa: RUF012
    common_keys = ("features",)


class Selection(Section):
    """`model.selection`: learns a gate for each feature, with this penalty for keeping one."""

    penalty: float = Field(0.01, gt=0)


class InputEncoderSpec(Section):
    """The keys that any model takes, for the `InputEncoder` in front of it."""

    groups: dict[str, Annotated[Names, Field(min_length=1)]] = Field({})
    encoder: Encoder | None = None
    sequences: dict[str, SequenceEncoderSpec] = Field({})
    number_embeddings: Annotated[
        list[NumberEmbedding], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
    ] = Field([])
    selection: Annotated[
        Selection | None, BeforeValidator(lambda value: {} if value is True else None if value is False else value)
    ] = None


class ModelSpec(InputEncoderSpec):
    """The `model:` section. Keys that are not named here are the model's own options."""

    model_config = ConfigDict(extra="allow")

    type: str
    code: str | None = Field(None, repr=False)
    """For a user's model class, the source text of its file. recmill fills it in."""
    label: str | None = None
    loss: Loss = Loss()
    tasks: TaskSpecs = Field({})
    task_weights: Literal["fixed", "pareto"] = "fixed"

    @model_validator(mode="before")
    @classmethod
    def _read_user_code(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, dict) or "code" in value or ".py:" not in str(value.get("type")).lower():
            return value
        return value | {"code": Feature.read_file("type", value["type"].rpartition(":")[0], info)}

    @field_validator("type")
    @classmethod
    def _check_type(cls, model_type: str) -> str:
        if model_type.lower().endswith(".py"):
            raise ValueError(f"name the class too, as in {model_type}:MyModel.")
        if model_type not in MODEL_CLASSES and ".py:" not in model_type.lower():
            raise ValueError(f'unknown type "{model_type}". {did_you_mean(model_type, MODEL_CLASSES, "types")}')
        return model_type

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.label and self.tasks:
            raise ValueError("give either label or tasks, not both.")
        if self.code and self.type in MODEL_CLASSES:
            raise ValueError('unknown key "code". A class of your own is named in `type`, as file.py:Class.')
        return self

    @property
    def name(self) -> str:
        """The model's type, or for a user's class its name without the file."""
        return self.type.rpartition(":")[2]

    @property
    def options(self) -> dict[str, Any]:
        """The keys that are left for the model's class to check."""
        return self.model_extra or {}

    @property
    def default_encoder(self) -> Encoder | None:
        """The encoder of the sequence features that `sequences` does not name. None pools them as bags."""
        encoder_type = self.family.default_encoders.get(self.type)
        return self.encoder or (Encoder(type=encoder_type) if encoder_type else None)

    @property
    def family(self) -> ModelFamily:
        """The record that says how this model is trained, evaluated, exported and served."""
        return family_of(self.type)

    def parts(self) -> dict[str, Any]:
        """Returns the `InputEncoderSpec` keys and `code` for an export, defaults included in case one changes."""
        return self.model_dump(mode="json", include={*InputEncoderSpec.model_fields, "code"})

    def structure(self) -> dict[str, Any]:
        """Returns the settings that a checkpoint's weights depend on, besides the model's own options and its tasks."""
        structure: dict[str, Any] = {"type": self.name}
        structure |= self.model_dump(mode="json", include=set(InputEncoderSpec.model_fields), exclude_defaults=True)
        changes: dict[str, Any] = {}
        if self.selection:  # its penalty may change between jobs
            changes["selection"] = True
        for key in ("groups", "sequences"):  # as lists of pairs, since their order matters
            if entries := structure.get(key):
                changes[key] = [list(entry) for entry in entries.items()]
        if self.code:
            changes["code"] = fingerprint(self.code)
        return structure | changes
