"""The side tables and point-in-time state that an export carries, so that it can score raw rows without the store."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from features.config.feature_set import FeatureSet
from features.engine.point_in_time import compact_events
from features.runtime.sections import fingerprint
from features.store.chains import ChainFiles
from features.store.manifest import Manifest, SideTableRecord
from features.store.store import Store


def state_files(
    store: Store, manifest: Manifest, features: FeatureSet, sides: Sequence[SideTableRecord], zone: str
) -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each file, as of the end of the manifest's day. `zone` is the time zone."""
    for index, side in enumerate(sides):
        rows = store.side_table(side).rows
        yield f"side-{index}.parquet", parquet_bytes(rows.select([*rows.column_names[: len(side.key)], *side.columns]))
    for name, feature in features.point_in_time.items():
        files, chain = ChainFiles(store.root / "past" / name), manifest.past[name].chain
        events = pa.concat_tables(link for part in range(feature.parts) for link in files.read_chain(chain, part))
        yield f"past-{name}.parquet", parquet_bytes(compact_events(feature, events, manifest.day, zone))


def state_fingerprint(manifest: Manifest, features: FeatureSet, sides: Sequence[SideTableRecord]) -> str:
    """Returns a digest of what `state_files` would read, to tell whether an export has that state already."""
    return fingerprint(
        [manifest.day, [side.folder for side in sides], [manifest.past[name].chain for name in features.point_in_time]]
    )


def parquet_bytes(table: pa.Table) -> bytes:
    """Returns a table as the content of a parquet file."""
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, use_compliant_nested_type=False)
    return bytes(buffer.getvalue())
