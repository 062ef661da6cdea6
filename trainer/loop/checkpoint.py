"""Checkpoints: whole tables and their maps as safetensors, committed by a numbered record that is written last."""

import uuid
from collections.abc import Iterable

import safetensors
import safetensors.torch
from torch import Tensor

from features.errors import RecmillError
from trainer.loop.checkpoint_records import Checkpoint, CheckpointRecords


class Checkpoints(CheckpointRecords):
    def save(self, record: Checkpoint, files: Iterable[tuple[str, dict[str, Tensor]]]) -> Checkpoint:
        number = 1 + max(self.numbers(), default=0)
        record = record.model_copy(update={"number": number, "folder": f"{number:06d}-{uuid.uuid4().hex[:12]}"})
        folder = self.root / record.folder
        try:
            folder.make_folder()
            for name, tensors in files:
                (folder / f"{name}.safetensors").write(safetensors.torch.save(tensors))
            self.file(number).publish(record.encode())
        except OSError as error:
            folder.remove()
            raise RecmillError(
                f"Cannot write the checkpoint {folder}: {error}. The one before it still stands."
            ) from None
        return record

    def tensors(self, record: Checkpoint, name: str) -> dict[str, Tensor]:
        file = self.root / record.folder / f"{name}.safetensors"
        try:
            return safetensors.torch.load(file.read())
        except (OSError, safetensors.SafetensorError) as error:
            raise RecmillError(f"Cannot read the checkpoint {file}: {error}. Restore it, or add --restart.") from None
