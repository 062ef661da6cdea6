"""What all models have in common."""

from collections.abc import Hashable, Sequence
from fnmatch import fnmatchcase
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, Protocol

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from features.runtime.sections import Section
from trainer.batch.timelines.sequences import TimelineSequencer
from trainer.batch.timelines.timeline_tensors import TimelineTensors
from trainer.models.inputs import ModelInputs
from trainer.models.layers.input_encoder import InputEncoder
from trainer.models.layers.mlp import Mlp

Sizes = tuple[PositiveInt, ...]
EmbeddingDim = Annotated[int, Field(gt=0, le=1024, multiple_of=4)]  # fbgemm's kernels want a multiple of 4
Activation = Literal["relu", "prelu", "dice", "gelu", "silu", "tanh"]
NORM_EPSILON = 1.0
"""For a layer norm of embeddings. With torch's 1e-5, a rare id's faint vector gets full size, and overfits."""


class TaskLosses(Protocol):
    """A batch's labels and weights. Its results are sums over the rows, for each task: [tasks]."""

    def losses(self, outputs: Tensor) -> Tensor: ...

    def distances(self, outputs: Tensor, others: Tensor) -> Tensor:
        """Squared."""
        ...


class RankingModel(nn.Module):
    """The dense part of a model. The tables are outside it: sharded in training, plain in scoring."""

    class Config(Section):
        embedding_dim: EmbeddingDim = 16
        hidden: Sizes = (64, 32)
        activation: Activation = "relu"
        norm: Literal["none", "batch", "layer"] = "none"
        dropout: float = Field(0, ge=0, lt=1)

    first_order: ClassVar[bool] = False
    """Whether an id has a weight for each output. Those follow its vector in the same row, which saves a lookup."""
    starts_as_he: ClassVar[bool] = True
    """Not for DeepFM and DLRM, whose dot products need no help, and whose seeds go on giving the same models."""
    reads_flat: tuple[str, ...] = ()
    """Patterns of the weights that have a column for each of the flattened inputs. None, if others know their order."""
    free_options: ClassVar[tuple[str, ...]] = ()
    """Those that may change from one job to the next, as no weight depends on them."""
    reading: TimelineSequencer | None = None
    """For a model of timelines, which is also given a `History` of each."""
    front: InputEncoder
    table_dim: int

    def __init__(self, config: Any, inputs: ModelInputs) -> None:
        super().__init__()
        self.config, self.grouped = config, bool(inputs.groups)

    @classmethod
    def extra_columns(cls, config: Any, outputs: int) -> int:
        """What a table's row holds after an id's vector."""
        return outputs * cls.first_order

    def mlp(self, *sizes: int, outputs: int | None = None) -> Mlp:
        """With the model's activation, norm and dropout."""
        style = self.config.model_dump(include={"activation", "norm", "dropout"})
        return Mlp(*sizes, outputs=outputs, he=self.starts_as_he, **style)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """From embeddings [batch, fields, table_dim] and numbers [batch, numbers] to [batch, outputs]."""
        raise NotImplementedError

    def losses(self, embeddings: Tensor, numbers: Tensor, objective: TaskLosses) -> Tensor:
        return objective.losses(self(embeddings, numbers))

    def input_columns(self, fields: Sequence[str], numbers: Sequence[str]) -> dict[str, Sequence[Hashable]]:
        """For each weight that reads all inputs, what each of its columns would stand for, given these inputs' names.

        Fine-tuning with other features keeps the columns that both models have. If this is empty, it keeps no weights.
        """
        columns = [*product(fields, range(self.config.embedding_dim)), *numbers]
        names = [name for name in self.state_dict() if any(fnmatchcase(name, each) for each in self.reads_flat)]
        return {"wide.weight": numbers} | dict.fromkeys(names, columns) if names and not self.grouped else {}


class Whole(nn.Module):
    """A model behind its front: from the arrays of an `InputLayout` to its outputs."""

    def __init__(self, model: RankingModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, embeddings: Tensor, numbers: Tensor, *histories: TimelineTensors) -> Tensor:
        return self.model(*self.model.front(embeddings, numbers), *histories)
