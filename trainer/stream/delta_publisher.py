"""Takes deltas to their version's files, in the background. The first rank has the only one."""

import uuid
from concurrent.futures import Future, ThreadPoolExecutor

from features.runtime.console import warn
from trainer.serving.stored.deltas import Delta, DeltaFile, name_delta, remove_deltas
from trainer.serving.stored.export import ExportFiles


class DeltaPublisher:
    def __init__(self, files: ExportFiles, whole_every: int) -> None:
        self.files, self.whole_every, self.line = files, whole_every, uuid.uuid4().hex[:8]
        self.number = max((own.number for own in DeltaFile.among(files.names())), default=0)
        self.chain = list[DeltaFile]()
        """The last whole delta and those since, as long as all are there."""
        self.sizes = list[int]()
        self._thread, self._pending = ThreadPoolExecutor(1), list[Future[None]]()
        self._trouble = False

    @property
    def busy(self) -> bool:
        return not all(own.done() for own in self._pending)

    @property
    def wants_whole(self) -> bool:
        return not 0 < len(self.chain) < self.whole_every

    def send(self, delta: Delta | None, whole: bool) -> None:
        """Without a delta, it only looks whether the earlier ones are still there."""
        self.wait()
        self._pending.append(self._thread.submit(self._deliver, delta, whole))

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().result()

    def close(self) -> None:
        self._thread.shutdown()

    def _deliver(self, delta: Delta | None, whole: bool) -> None:
        try:
            if delta:
                content, self.number, before = delta.encode(), self.number + 1, self.chain
                file, self.chain = name_delta(self.number, self.line, whole, content), []
                self.files.write(file.name, content)
                self.chain = [file] if whole else [*before, file]
                self.sizes.append(len(content))
                if whole:  # a server that is a few behind need not load anew
                    remove_deltas(self.files, before=(before or [file])[0].number)
            if not {own.name for own in self.chain} <= set(self.files.names()):
                self.chain = []
            self._trouble = False
        except OSError as error:
            if not self._trouble:
                warn(f"cannot publish to {self.files}: {error}. Training goes on, and the next delta makes up for it.")
            self._trouble = True
