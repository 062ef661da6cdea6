"""The `semantic_ids:` section: how item vectors are quantized into short tuples of codes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from features.config.source import FileLayout
from features.runtime.sections import PathOrUri, Section

Size = Annotated[int, Field(ge=2, le=65_536)]
Width = Annotated[int, Field(gt=0)]


class _File(FileLayout):
    """A file's layout. Its path alone may stand for the whole section."""

    path: PathOrUri

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class VectorsFile(_File):
    """A file of item vectors, to use in place of a model's."""

    id: str = "id"
    vector: str = "vector"


class PairsFile(_File):
    """A file of pairs of items that belong together, for the contrastive loss."""

    left: str = "left"
    right: str = "right"
    weight: float = Field(0.1, gt=0)
    temperature: float = Field(0.1, gt=0)
    unknown: Literal["refuse", "skip"] = "refuse"


class VaeSpec(Section):
    """The network and the training of `method: rq_vae`."""

    estimator: Literal["straight_through", "gumbel"] = "straight_through"
    hidden: list[Width] = Field([256, 128])
    latent_dim: Width = 32
    steps: int = Field(2000, gt=0)
    batch_size: int = Field(512, ge=2)
    learning_rate: float = Field(0.001, gt=0)
    commitment: float = Field(0.25, ge=0)
    temperature: float = Field(0.2, gt=0)
    balance: bool = False
    pairs: PairsFile | None = None

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if self.estimator != "gumbel" and self.definition().get("temperature"):
            raise ValueError("temperature applies to `estimator: gumbel` alone.")
        if self.estimator == "gumbel" and self.balance:
            raise ValueError("balance does not apply to `estimator: gumbel`, which draws its codes at random.")
        return self


class SemanticIdsSpec(Section):
    """The `semantic_ids:` section."""

    method: Literal["rq_kmeans", "rq_vae"] = "rq_kmeans"
    codebooks: list[Size] | None = Field(None, min_length=1, max_length=16)
    """How many codes each level has. By default three levels, sized for the catalogue."""
    normalize: bool = True
    normalize_residuals: bool = False
    collisions: Literal["ordinal", "reassign"] = "ordinal"
    sample: int = Field(262_144, ge=2)
    iterations: int = Field(25, gt=0)
    seed: int = Field(0, ge=0, lt=2**30)
    vae: VaeSpec = VaeSpec()
    vectors: VectorsFile | None = None
    min_agreement: float = Field(0.9, ge=0, le=1)
    """The least share of the items with stored codes whose current vectors must still give the same first code."""
    column: str = Field("sid", pattern=r"^[A-Za-z][A-Za-z0-9_]*$")
    output: PathOrUri | None = None

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if self.method == "rq_kmeans" and self.vae.definition():
            raise ValueError("vae applies to `method: rq_vae` alone.")
        if self.method == "rq_vae" and self.normalize_residuals:
            raise ValueError("normalize_residuals applies to `method: rq_kmeans` alone.")
        if self.codebooks and self.sample < max(self.codebooks):
            raise ValueError(f"sample must be at least {max(self.codebooks):,}, the size of the largest codebook.")
        return self

    def meaning(self) -> dict[str, Any]:
        """Returns the settings that determine the codes, except the codebooks' sizes and any paths."""
        meaning = self.definition("codebooks", "vae", "vectors", "min_agreement", "column", "output")
        meaning |= {f"vae.{key}": value for key, value in self.vae.definition("pairs").items()}
        if pairs := self.vae.pairs:
            meaning |= {"vae.pairs.weight": pairs.weight, "vae.pairs.temperature": pairs.temperature}
        return meaning
