"""A class of the user's own, as a model. Its file's text travels with the pipeline, and into exports."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pydantic import ConfigDict
from torch import Tensor, nn

from features.runtime.errors import RecmillError, did_you_mean
from features.runtime.sections import Section
from features.runtime.user_code import load_user_module, user_module_name
from trainer.config.sections.model import ModelSpec
from trainer.models.base import EmbeddingDim, RankingModel
from trainer.models.inputs import ModelInputs


class CustomModel(RankingModel):
    class Config(Section):
        model_config = ConfigDict(extra="allow")

        embedding_dim: EmbeddingDim = 16

    def __init__(self, config: Section, inputs: ModelInputs, spec: ModelSpec) -> None:
        super().__init__(config, inputs)
        self.spec, self.outputs = spec, inputs.outputs
        with self._blamed():
            module = load_user_module(spec.code or "")
            kinds = {k: own for k, own in vars(module).items() if isinstance(own, type) and issubclass(own, nn.Module)}
            if spec.name not in kinds:
                hint = did_you_mean(spec.name, kinds, "ones there") if kinds else ""
                raise RecmillError(f"model.type: {spec.type} is no subclass of torch.nn.Module in that file. {hint}")
            self.own = kinds[spec.name](inputs, **(config.model_extra or {}))
        # Now, and not after Spark has run, or at the first request for one row. It also makes any lazy layers.
        with torch.no_grad():
            for rows in (3, 1):
                self.eval()(torch.zeros(rows, inputs.fields, inputs.dim), torch.zeros(rows, inputs.numbers))
        self.train()

    def require_saved_whole(self, inputs: ModelInputs) -> None:
        """Raises if another one with these weights would give other outputs, as the export then would."""
        if json.loads(json.dumps(self.config.model_extra, default=str)) != self.config.model_extra:
            raise RecmillError(
                "model: an export keeps the options as JSON. Quote any dates, and keys that are numbers."
            )
        with torch.no_grad(), torch.random.fork_rng([]):
            twin = CustomModel(self.config, inputs, self.spec)
            twin.load_state_dict(self.state_dict())
            given = torch.randn(3, inputs.fields, inputs.dim), torch.randn(3, inputs.numbers)
            if not torch.allclose(twin.eval()(*given), self.eval()(*given), equal_nan=True):
                raise RecmillError(
                    f"model.type: {self.spec.type} depends on random values that its state_dict lacks. Keep them with "
                    "register_buffer, and draw others only if self.training."
                )
        self.train()

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        with self._blamed():
            # Copies, as an edit in place would reach the tables' gradient or the next pass over these rows.
            outputs = self.own(embeddings.clone(), numbers.clone())
        rows = embeddings.shape[0]
        if isinstance(outputs, Tensor) and outputs.dim() < 2 and 1 in (rows, self.outputs):  # it was squeezed
            outputs = outputs.reshape(-1, 1) if self.outputs == 1 else outputs.reshape(1, -1)
        if not isinstance(outputs, Tensor) or outputs.shape != (rows, self.outputs):
            found = list(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise RecmillError(
                f"model.type: {self.spec.type} must give a tensor [{rows}, {self.outputs}], not {found}."
            )
        return outputs

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except RecmillError:
            raise
        except Exception as error:
            file = user_module_name(self.spec.code or "")
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            line, text = (error.lineno, error.msg) if isinstance(error, SyntaxError) else (lines and lines[-1], error)
            where = f", line {line}" if line else ""
            raise RecmillError(
                f"model.type: {self.spec.type}{where}: {type(error).__name__}: {' '.join(str(text).split())}"
            ) from error
