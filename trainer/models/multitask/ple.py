"""Progressive layered extraction (Tang et al., 2020): each task has experts of its own beside the shared ones."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from trainer.models.base import Sizes
from trainer.models.inputs import ModelInputs, flatten_inputs
from trainer.models.multitask.base import MultiTaskModel
from trainer.models.multitask.layers import ExpertGate


class Extraction(nn.Module):
    """From an input for each task and last a shared one, to the same. The last level has no shared output."""

    def __init__(
        self, config: "PLE.Config", tasks: int, width: int, expert: Callable[[], nn.Module], last: bool
    ) -> None:
        super().__init__()
        counts = [*[config.task_experts] * tasks, config.shared_experts]
        self.experts = nn.ModuleList(nn.ModuleList(expert() for _ in range(count)) for count in counts)
        self.gates = nn.ModuleList(ExpertGate(width, config.task_experts + config.shared_experts) for _ in range(tasks))
        self.shared_gate = None if last else ExpertGate(width, sum(counts))

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        *own, shared = (
            [expert(values) for expert in experts.children()]
            for experts, values in zip(self.experts, inputs, strict=True)
        )
        outputs = [gate(values, [*ours, *shared]) for gate, values, ours in zip(self.gates, inputs, own, strict=False)]
        everyone = [opinion for ours in (*own, shared) for opinion in ours]
        return outputs + ([self.shared_gate(inputs[-1], everyone)] if self.shared_gate else [])


class PLE(MultiTaskModel):
    class Config(MultiTaskModel.Config):
        hidden: Sizes = Field((64, 32), min_length=1)
        """Each is one level, with experts of a layer that wide."""
        task_experts: PositiveInt = 1
        shared_experts: PositiveInt = 2

    reads_flat = ("levels.0.experts.*.*.0.weight", "levels.0.*gate*")

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.levels = nn.Sequential(
            *(
                Extraction(config, len(inputs.tasks), width, partial(self.mlp, width, own), n == len(config.hidden))
                for n, (width, own) in enumerate(pairwise((inputs.width, *config.hidden)), 1)
            )
        )
        self.towers = self.towers_over(config.hidden[-1], inputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return self.towers(self.levels([flatten_inputs(embeddings, numbers)] * (len(self.towers) + 1)))
