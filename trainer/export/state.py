"""The side tables and point-in-time state that travel with a model, and newer ones for a model that is already out."""

import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from features.columns.days import Days
from features.config.feature_set import FeatureSet
from features.engine.point_in_time import compact_events
from features.runtime.console import say, warn
from features.runtime.errors import RecmillError
from features.runtime.sections import fingerprint
from features.store.chains import ChainFiles
from features.store.maintenance.ownership import require_same_source
from features.store.manifest import Manifest, SideTableRecord
from features.store.staleness import stale_days
from features.store.store import Store
from features.store.verdicts import VerdictLog
from trainer.config.pipeline import Pipeline
from trainer.data.holdout import filled_days, without_strays
from trainer.serving.stored.export import Export, StateRecord
from trainer.tracking.registry import Registry, open_export

KEPT_STATES = 2
"""The one before the newest stays for a server that is still reading it."""


def state_files(
    store: Store, day: Manifest, features: FeatureSet, sides: Sequence[SideTableRecord], zone: str
) -> Iterator[tuple[str, bytes]]:
    for number, side in enumerate(sides):
        rows = store.side_table(side).rows
        yield f"side-{number}.parquet", parquet_bytes(rows.select([*rows.column_names[: len(side.key)], *side.columns]))
    for name, feature in features.point_in_time.items():
        files, chain = ChainFiles(store.root / "past" / name), day.past[name].chain
        events = pa.concat_tables(link for part in range(feature.parts) for link in files.read_chain(chain, part))
        yield f"past-{name}.parquet", parquet_bytes(compact_events(feature, events, day.day, zone))


def state_fingerprint(day: Manifest, features: FeatureSet, sides: Sequence[SideTableRecord]) -> str:
    return fingerprint(
        [day.day, [side.folder for side in sides], [day.past[name].chain for name in features.point_in_time]]
    )


class IncompatibleState(RecmillError):
    """The store's state is not what the model was trained with."""


def refresh_model(pipeline: Pipeline, days: Days, model: str | None, scheduled: bool = False) -> dict[str, Any]:
    """`recmill refresh`: by default of the champion. If `scheduled`, state that does not fit is only an `alert`."""
    registry, store = Registry(pipeline), Store(pipeline.data.store)
    model, verdicts = model or registry.alias_uri(), VerdictLog.for_pipeline(store, pipeline.data)
    manifests, export = store.manifests(), open_export(model, registry.uri)
    require_same_source(pipeline.data, manifests)
    try:
        return _refresh(export, store, manifests if days else without_strays(manifests), days, verdicts) | {
            "model": model
        }
    except IncompatibleState as reason:
        if not scheduled:
            raise
        warn(alert := f"{model} keeps its old side tables and point-in-time state. {reason}")
        return {
            "refreshed": False,
            "day": str(_state_day(export, _current_state(export)[0])),
            "model": model,
            "alert": alert,
        }
    except OSError as error:
        raise RecmillError(f"Cannot add the new state to {model}, which keeps its old one: {error}") from None


def _refresh(
    export: Export, store: Store, manifests: Mapping[date, Manifest], days: Days, verdicts: VerdictLog
) -> dict[str, Any]:
    """Gives an export the state after the newest of these days. Its weights and maps stay as they are."""
    record, features = export.record, export.features
    held, skipped = verdicts.bad_days(manifests)
    first_bad = min((day for day in held if day > max(record.trained)), default=date.max)
    usable = {day: manifest for day, manifest in manifests.items() if day < first_bad and day not in skipped}
    if first_bad <= (days.end or date.max) and first_bad != date.max:
        warn(f"{first_bad} was found broken, so only the state from before it is used.")
        days = Days()
    # With `source.samples`, a day may have events and no rows.
    eventful = [d for d, m in usable.items() if m.expired_rows is None and any(own.events for own in m.past.values())]
    chosen = [each for each in eventful if each in days]
    chosen += [each for each in filled_days(usable, Days() if chosen else days) if each in days]
    day, (current, damaged) = manifests[max(chosen)], _current_state(export)
    now = _state_day(export, current)
    if not (features.point_in_time or record.side_keys):
        say("This model has neither side tables nor point-in-time features, so there is nothing to refresh.")
        return {"refreshed": False, "day": str(now)}
    if changes := day.mismatched_inputs(_state_definitions(export)):
        raise IncompatibleState(f"{day.day} was not built with the model's {', '.join(changes)}. Train a new model.")
    if features.point_in_time and day.day in stale_days(manifests):
        raise IncompatibleState(f"The point-in-time state of {day.day} is stale. recmill fg tells how to mend it.")
    sides = [_same_side(export, number, day) for number in range(len(record.side_keys))]
    origin = state_fingerprint(day, features, sides)
    is_current = origin == (current.origin if current else record.state_origin) or (day.day < now and not days)
    if is_current and not damaged:
        say(f"The model has the state of {now} already.")
        return {"refreshed": False, "day": str(now)}

    number = 1 + max((int(name[6:12]) for name in export.states()), default=0)
    prefix, checksums = f"state-{number:06d}-{uuid.uuid4().hex[:8]}-", {}
    for name, content in state_files(store, day, features, sides, record.clock.zone):
        export.files.write(prefix + name, content)
        checksums[prefix + name] = zlib.crc32(content)
    state = StateRecord(number=number, day=day.day, prefix=prefix, origin=origin, checksums=checksums)
    export.files.write(state.name, state.encode())
    with suppress(OSError):  # the next refresh tries again
        for name in export.files.names():
            if name.startswith("state-") and int(name[6:12]) <= number - KEPT_STATES:
                export.files.remove(name)

    say(f"The model now has the side tables and point-in-time state of {day.day}, in place of those of {now}.")
    return {"refreshed": True, "day": str(day.day)}


def _current_state(export: Export) -> tuple[StateRecord | None, bool]:
    """What the last refresh gave it, and whether that is damaged."""
    try:
        if state := export.newest_state():
            for name in state.checksums:
                export.read(name, state.checksums)
    except RecmillError as error:
        warn(f"{error} A new state takes its place.")
        return None, True
    return state, False


def _state_day(export: Export, state: StateRecord | None) -> date:
    return state.day if state else export.record.clock.day


def _state_definitions(export: Export) -> dict[str, Any]:
    """Those that decide what is in its point-in-time state. Its other features may have changed in the store."""
    features, definitions = export.features, export.scoring_definitions
    feeding = features.with_dependencies(features.point_in_time)
    feeding.update([features.table_owner(name) for name in feeding])
    return definitions | {
        section: {name: value for name, value in definitions[section].items() if name in feeding}
        for section in ("features", "fit")
    }


def _same_side(export: Export, number: int, day: Manifest) -> SideTableRecord:
    key = export.record.side_keys[number]
    columns = pq.read_schema(pa.BufferReader(export.read(f"side-{number}.parquet"))).names[len(key) :]
    for side in day.sides:
        if side.key == key and set(columns) <= set(side.columns):
            return side.model_copy(update={"columns": columns})
    raise IncompatibleState(
        f"{day.day} has no join on {', '.join(key)} that gives {', '.join(columns)}. Train a new model."
    )


def parquet_bytes(table: pa.Table) -> bytes:
    pq.write_table(table, content := pa.BufferOutputStream(), use_compliant_nested_type=False)
    return bytes(content.getvalue())
