"""The stream's rejects files."""

import re
import uuid
from dataclasses import replace

import pyarrow as pa

from features.io.locations import Location
from features.runtime.console import plural, warn
from features.store.chains import FORMAT_VERSION, VERSION_KEY
from features.store.maintenance.row_deletion import drop_rows
from features.store.suppression import FORGOTTEN_ID, SuppressionList
from trainer.export.state_files import parquet_bytes
from trainer.stream.dead_letter import Reject

MOST_HELD = 10_000


def clean_rejects(root: Location, suppression: SuppressionList, dry_run: bool = False) -> int:
    """Drops those that name a forgotten id, and gives how many there were."""
    files = (root.at(own.path) for own in (root / "rejects").children() if own.base_name.startswith("part-"))
    return sum(drop_rows(file, suppression.mentioned_in_rejects, dry_run) for file in files) if suppression.keys else 0


class RejectFiles:
    """A file is named for the checkpoint that commits it, so those of messages that are read again can be dropped."""

    def __init__(
        self, root: Location, topic: str, version: int, tag: str, checkpoint: int, suppression: SuppressionList
    ) -> None:
        self.folder, self.topic, self.version, self.tag = root / "rejects", topic, version, tag
        self.held, self.suppression = list[Reject](), suppression
        for info in self.folder.children():
            if (own := re.match(rf"part-{tag}-(\d+)-", info.base_name)) and int(own[1]) > checkpoint:
                (self.folder / info.base_name).remove()

    def write(self, coming_checkpoint: int) -> None:
        forgotten = self.suppression.mentioned_in([own.record for own in self.held])
        self.held = [
            replace(own, reason=own.reason.partition(' ("')[0], record=FORGOTTEN_ID) if hidden else own
            for own, hidden in zip(self.held, forgotten, strict=True)
        ]
        if not (held := sorted(self.held)):
            return
        columns = {name: [getattr(own, name) for own in held] for name in ("partition", "offset", "reason", "record")}
        table = pa.table({"topic": [self.topic] * len(held)} | columns | {"version": [self.version] * len(held)})
        content = parquet_bytes(table.replace_schema_metadata({VERSION_KEY: str(FORMAT_VERSION)}))
        self.folder.make_folder()
        file = self.folder / f"part-{self.tag}-{coming_checkpoint:06d}-{uuid.uuid4().hex[:8]}.parquet"
        file.retrying(lambda: file.publish(content))
        first, self.held = held[0], []
        warn(
            f"{plural(len(held), 'bad event')} went to {self.folder}. The first is at offset {first.offset} of "
            f"partition {first.partition}: {first.reason.rstrip('.')}."
        )
