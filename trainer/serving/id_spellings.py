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
    """Raises if the model would know more of an id column's values once they were normalized."""
    for name, rules in scorer.record.id_columns.items():
        if rules.normalize or not (column_name := match_column(name, rows.column_names)):
            continue
        column = Column.of(rows, column_name)
        if not may_have_odd_spellings(ids := column.array, rules):
            continue
        normalized = rules.canonicalize(ids)
        if ids.type == pa.string() and _count_known(scorer, name, normalized) > _count_known(scorer, name, ids):
            fix = (
                "Write them as the model's events had them: without a float's .0 or surrounding spaces, and in "
                f"Unicode's NFC. Or add {name} to source.normalize_ids, and export the model again."
            )
            misspelt = to_mask(pc.not_equal(normalized, ids))
            column.refuse_rows(misspelt, "are spelt differently from the ids that the model knows", fix)


def _count_known(scorer: Scorer, column: str, ids: pa.Array) -> int:
    """How many of a column's ids have a row in a side table or a ZCH map."""
    side_tables = [side_table for side_table in scorer.inputs.side_tables if side_table.key == [column]]
    count = sum(len(ids) - side_table.index.index_in(ids).null_count for side_table in side_tables)
    for name, feature in scorer.features.stored.items():
        if feature.zch and feature.type == "id" and scorer.features.references(name) == [(column, None)]:
            computed = scorer.inputs.featurize({column: ids}, len(ids), {}, (name,))
            bags = read_feature(computed, name, scorer.features, scorer.maps)
            if isinstance(bags, Bags):
                count += len(bags.ids) - feature.zch.layout.count_unknown(bags.ids)
    return count
