"""Progressive layered extraction (Tang et al., 2020): task-specific experts beside shared ones, in several levels."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from trainer.models.base import Sizes
from trainer.models.inputs import ModelInputs, flatten_inputs
from trainer.models.multitask.base import MultiTaskModel
from trainer.models.multitask.layers import ExpertGate


class ExtractionLevel(nn.Module):
    """A task's gate mixes that task's experts and the shared ones. The shared gate mixes all experts."""

    def __init__(
        self, config: "PLE.Config", task_count: int, width: int, make_expert: Callable[[], nn.Module], is_last: bool
    ) -> None:
        super().__init__()
        # `experts` has a list for each task, followed by the list of shared experts.
        expert_counts = [config.task_experts] * task_count + [config.shared_experts]
        self.experts = nn.ModuleList(nn.ModuleList(make_expert() for _ in range(count)) for count in expert_counts)
        experts_per_task = config.task_experts + config.shared_experts
        self.gates = nn.ModuleList(ExpertGate(width, experts_per_task) for _ in range(task_count))
        self.shared_gate = None if is_last else ExpertGate(width, sum(expert_counts))

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """[batch, width] for each task, then a shared one -> [batch, expert width] for each gate, in that order."""
        expert_outputs = [
            [expert(x) for expert in experts.children()] for experts, x in zip(self.experts, inputs, strict=True)
        ]
        shared_outputs = expert_outputs[-1]
        outputs = [gate(inputs[task], expert_outputs[task] + shared_outputs) for task, gate in enumerate(self.gates)]
        if self.shared_gate:
            outputs.append(self.shared_gate(inputs[-1], list(chain(*expert_outputs))))
        return outputs


class PLE(MultiTaskModel):
    """Extraction levels, and then a tower for each task."""

    class Config(MultiTaskModel.Config):
        """Progressive layered extraction (Tang et al., 2020) has levels of shared and task-specific experts.

        ```yaml
        model: {type: ple, hidden: [128, 64], task_experts: 1, shared_experts: 2}
        ```
        """

        hidden: Sizes = Field((64, 32), min_length=1)
        """Each width makes one level, whose experts are single layers of that width."""
        task_experts: PositiveInt = 1
        """The number of experts that each task has to itself in each level."""
        shared_experts: PositiveInt = 2
        """The number of experts that all tasks share in each level."""

    flat_input_weights = ("levels.0.experts.*.*.0.weight", "levels.0.*gate*")

    def __init__(self, config: Config, inputs: ModelInputs) -> None:
        super().__init__(config, inputs)
        self.levels = nn.Sequential()
        for level, (input_width, width) in enumerate(pairwise((inputs.width, *config.hidden))):
            make_expert = partial(self.mlp, input_width, width)
            is_last = level == len(config.hidden) - 1
            self.levels.append(ExtractionLevel(config, len(inputs.tasks), input_width, make_expert, is_last))
        self.towers = self.task_towers(config.hidden[-1], inputs)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        """[batch, fields, dim], [batch, numbers] -> [batch, outputs]"""
        x = flatten_inputs(embeddings, numbers)
        return self.towers(self.levels([x] * (len(self.towers) + 1)))
