"""Writes checkpoints in the background, and reads them. Each rank writes its own pieces, and the record comes last."""

import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from features.io.locations import Location
from features.runtime.errors import RecmillError
from trainer.checkpoint.records import Checkpoint, CheckpointRecords, SavedMap, piece_name
from trainer.checkpoint.tensor_files import Saver, read_tensors, write_tensors
from trainer.embeddings.blocks import Block
from trainer.embeddings.planning import row_bytes
from trainer.embeddings.shards import Piece, Shard
from trainer.loop.train_step import TrainStep

PIECE_BYTES = 2**28
Files = Iterator[tuple[str, dict[str, Tensor] | Saver]]
Contents = Mapping[str, Callable[[], bytes]]
"""By file name. Each is made as it is written, in the background."""


def read_table(folder: Location, record: Checkpoint, table: str) -> tuple[dict[str, Tensor], list[Piece]]:
    """The file that has a ZCH table's map, and the pieces of its vectors. A table of one piece has all in that file."""
    blocks = record.pieces.get(table, [])
    head = read_tensors(folder, f"table-{table}") if table in record.maps or len(blocks) <= 1 else {}
    if len(blocks) <= 1:
        (block,) = blocks or [Block(0, len(head["weight"]), 0, head["weight"].shape[1])]
        return head, [(block, lambda: head)]
    return head, [(block, partial(read_tensors, folder, piece_name(table, block))) for block in blocks]


class CheckpointWriter:
    """One checkpoint is written at a time. An error in writing it is raised by the next call."""

    def __init__(self, records: CheckpointRecords, learner: TrainStep) -> None:
        self.records, self.learner, self.ranks = records, learner, learner.ranks
        self.number, self.tag = self.ranks.decide(lambda: (max(records.numbers(), default=0), uuid.uuid4().hex[:12]))
        self._thread, self._pending = ThreadPoolExecutor(1), list[Future[None]]()
        self.pieces: dict[str, list[tuple[int, Block]]] = {}
        for number, (name, own) in enumerate(learner.plan.tables.items()):
            blocks = [own.blocks[number % len(own.blocks)]] if own.sharding == "replicated" else own.blocks
            self.pieces[name] = [
                (holder % self.ranks.count, piece)  # a server is looked after by one rank
                for holder, block in blocks
                for piece in block.cut(max(1, PIECE_BYTES // row_bytes(block.columns, learner.settings)))
            ]

    def save(
        self, record: Checkpoint, metrics: dict[str, float] | None = None, more: Contents | None = None
    ) -> Checkpoint:
        """Completes the record. Training goes on once the state is copied, or if no copy fits, once it is written.

        `more` has files of the first rank's that are committed with it.
        """
        self.wait()
        learner, self.number = self.learner, self.number + 1
        state = {
            "number": self.number,
            "folder": f"{self.number:06d}-{self.tag}",
            "steps": learner.steps,
            "loss_scale": learner.loss_scale,
            "maps": {
                name: SavedMap(layout=own.layout, fingerprint=own.fingerprint) for name, own in learner.maps.items()
            },
            "pieces": {name: [piece for _, piece in own] for name, own in self.pieces.items()},
            "optimizers": learner.optimizers.kinds,
            "sparse": bool(learner.settings.table_files),
        }
        record = record.model_copy(update=state)
        with learner.sharded.opened():
            learner.require_finite()
            files = iter(list(self._files())) if learner.plan.fits_twice else self._files()
            self._pending.append(self._thread.submit(self._write, record, files, more or {}, metrics))
            if not learner.plan.fits_twice:
                self.wait()
        return record

    @property
    def busy(self) -> bool:
        return not all(own.done() for own in self._pending)

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().result()

    def close(self) -> None:
        """Lets the one that is being written end, whatever has stopped the job."""
        self._thread.shutdown()

    def _files(self) -> Files:
        def copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: own.detach().to("cpu", copy=True).contiguous() for name, own in tensors.items()}

        if self.ranks.first:
            yield "dense", copied(self.learner.model.state_dict())
            state = self.learner.optimizers.state() | self.learner.task_weights.state()
            yield "optimizer", copied(state | self.learner.base_rates.state())
        for name, table in self.learner.tables.items():
            ownership = {"keys": table.map.owners} | table.marks if table.map else {}
            head, pieces = {part: torch.from_numpy(own) for part, own in ownership.items()}, self.pieces[name]
            if head and len(pieces) > 1 and self.ranks.rank == pieces[0][0]:
                yield f"table-{name}", copied(head)
            for piece in (piece for rank, piece in pieces if rank == self.ranks.rank):
                shard = next(shard for shard in table.shards if shard.block.overlap(piece))
                file, more = (piece_name(name, piece), {}) if len(pieces) > 1 else (f"table-{name}", head)
                yield file, copied(shard.piece(piece) | more) if isinstance(shard, Shard) else shard.saver(piece, more)

    def _write(self, record: Checkpoint, files: Files, more: Contents, metrics: dict[str, float] | None) -> None:
        folder, checksums = self.records.root / record.folder, dict[str, int]()

        def write() -> None:
            folder.make_folder()
            elsewhere = []
            for name, content in files:
                if callable(content):
                    elsewhere.append(content(folder, name))
                else:
                    write_tensors(folder, name, content)
            for name, make in more.items():
                folder.retrying(partial((folder / name).write, encoded := make()))
                checksums[name] = zlib.crc32(encoded)
            for wait in elsewhere:
                wait()

        def commit() -> None:
            if metrics:
                self.records.write_metrics(record, metrics)
            self.records.file(record.number).publish(record.model_copy(update={"checksums": checksums}).encode())

        self._together(write, record)
        self._together(commit if self.ranks.first else lambda: None, record)
        self.prune()

    def _together(self, step: Callable[[], None], record: Checkpoint) -> None:
        folder, failure = self.records.root / record.folder, None
        try:
            step()
        except FileExistsError:
            failure = "another job is training this model"
        except OSError as error:
            failure = str(error)
        if failure := next(filter(None, self.ranks.gather(failure, in_background=True)), None):
            with suppress(OSError):
                # A record's upload may have reached the storage though its answer was lost.
                if self.ranks.first and not self.records.is_committed(record):
                    folder.remove()
            raise RecmillError(f"Cannot write the checkpoint {folder}: {failure}. The one before it still stands.")

    def prune(self) -> None:
        if self.ranks.first:
            with suppress(OSError):  # the next checkpoint, or gc, tries again
                for entry in self.records.surplus(self.learner.settings):
                    entry.remove()
