"""Finds the parameters that are added to a model's outputs. It goes by gradients, so it serves a user's model too."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.models.base import RankingModel

PROBE_ROWS = 8


@dataclass(frozen=True)
class OutputBias:
    """The value at `index` of the flattened parameter is added to that output, and affects no other."""

    output: int
    name: str
    parameter: Tensor
    index: int


class _Recorder:
    """An `Objective` that keeps the outputs it is asked to judge. A model may train more of them than it serves."""

    def __init__(self) -> None:
        self.outputs = list[Tensor]()

    def losses(self, outputs: Tensor) -> Tensor:
        self.outputs.append(outputs)
        return outputs.new_zeros(())

    def distances(self, outputs: Tensor, others: Tensor) -> Tensor:
        return outputs.new_zeros(())


@torch.enable_grad()
def find_output_biases(model: RankingModel, device: torch.device) -> list[OutputBias]:
    """One for each output that has any. Of several that are added to the same output, it is the model's last."""
    generator, recorder = torch.Generator().manual_seed(0), _Recorder()
    embeddings = torch.rand(PROBE_ROWS, len(model.front.fields), model.table_dim, generator=generator)
    numbers = torch.rand(PROBE_ROWS, len(model.front.numbers), generator=generator)
    model.eval().losses(embeddings.to(device), numbers.to(device), recorder)
    model.train()

    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    row_factors, biases = torch.randint(1, 1000, (PROBE_ROWS, 1), generator=generator), list[OutputBias]()
    for outputs in filter(lambda outputs: outputs.requires_grad, recorder.outputs):
        # A bias's gradient is the sum of its output's factors. They are whole numbers, so the sum is exact.
        factors = (row_factors + torch.arange(outputs.shape[1])).to(outputs)
        output_by_sum = {total: output for output, total in enumerate(factors.sum(0).tolist())}
        gradients = torch.autograd.grad(outputs, [*parameters.values()], factors, retain_graph=True, allow_unused=True)
        found = {}
        for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
            if gradient is None or parameter.numel() > outputs.shape[1]:
                continue
            for index, total in enumerate(gradient.flatten().tolist()):
                if (output := output_by_sum.get(total)) is not None:
                    found[output] = OutputBias(output, name, parameter, index)
        biases += found.values()
    return biases
