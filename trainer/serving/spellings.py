"""Refuses a file to score whose ids the model knows under another spelling, such as 101.0 for 101."""

import pyarrow as pa
import pyarrow.compute as pc

from features.columns.column import Column
from features.columns.ragged import to_mask
from features.engine.tables.id_spellings import may_have_odd_spellings
from features.io.reader import match_column
from trainer.batch.bags import Bags
from trainer.batch.columns import read_feature
from trainer.serving.scorer import Scorer


def require_spelt_as_trained(scorer: Scorer, rows: pa.Table) -> None:
    for name, rules in scorer.inputs.record.id_columns.items():
        given = match_column(name, rows.column_names)
        if rules.normalize or not given or not may_have_odd_spellings((column := Column.of(rows, given)).array, rules):
            continue
        normalized = rules.canonical(column.array)
        if column.array.type == pa.string() and _known(scorer, name, normalized) > _known(scorer, name, column.array):
            changed = to_mask(pc.not_equal(normalized, column.array))
            fix = (
                "Write them as the model's events had them: without a float's .0 or surrounding spaces, and in "
                f"Unicode's NFC. Or add {name} to source.normalize_ids, and export the model again."
            )
            column.refuse_rows(changed, "are spelt otherwise than the ids that the model knows", fix)


def _known(scorer: Scorer, name: str, ids: pa.Array) -> int:
    """How many of a column's ids have a row in a side table or a ZCH map."""
    sides = [side for side in scorer.inputs.sides if side.key == [name]]
    count = sum(len(ids) - side.index.index_in(ids).null_count for side in sides)
    for feature_name, feature in scorer.features.stored.items():
        if feature.zch and feature.type == "id" and scorer.features.references(feature_name) == [(name, None)]:
            stored = scorer.inputs.stored({name: ids}, len(ids), {}, (feature_name,))
            bags = read_feature(stored, feature_name, scorer.features, scorer.maps)
            if isinstance(bags, Bags):
                count += len(bags.ids) - feature.zch.layout.count_unknown(bags.ids)
    return count
