"""The `catalogue:` section: which items a retrieval model chooses among, and which features describe them."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from features.columns.side_table import SideTableSchema, required_input_columns
from features.config.feature_set import FeatureSet
from features.runtime.errors import did_you_mean
from features.runtime.sections import Names, Section


class CatalogueSpec(Section):
    """The items that a retrieval model can recommend, and the features that describe them.

    Items come from the events and from the item table, which is the first side table that is joined on the item's
    column alone. `catalogue: item` is short for `catalogue: {item: item}`.

    ```yaml
    catalogue: {item: item, features: [category, tags], days: 30}
    ```
    """

    item: str
    """The feature that identifies an item. It must be an `id` feature with `zch`, and have one id in each row."""
    features: Names = Field([])
    """The item's other features. Their inputs come from side tables, from the item's latest event or from point-in-time
    state. They cannot read the event's time.
    """
    items: Literal["all", "events", "table"] = "all"
    """Which items can be recommended: those that occur in the `events`, those in the item `table`, or `all` of both."""
    days: int | None = Field(None, gt=0)
    """How many days of events count, both for the catalogue and for the items that a user has seen. If unset, all days
    in the store count. Days that are excluded from training never count.
    """
    parts: int = Field(1, gt=0, le=100_000)
    """How many Spark tasks share the counting of a day's items."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, section: Any) -> Any:
        return {"item": section} if isinstance(section, str) else section

    def feature_names(self, features: FeatureSet) -> list[str]:
        """Returns the `item` feature and then the item's other features, leaving out any that `features` lacks.

        `features` lacks a feature on the days before its `since`.
        """
        return [name for name in dict.fromkeys([self.item, *self.features]) if name in features.stored]

    def columns(self, features: FeatureSet, side_tables: Sequence[SideTableSchema]) -> list[str]:
        """Returns the raw columns that an item's features need, given the side tables. The id column is first."""
        id_column = features.features[self.item].input[0]
        inputs = features.scoring_inputs(names=self.feature_names(features))
        return list(dict.fromkeys([id_column, *required_input_columns(inputs, side_tables, [id_column])]))

    def restricted_to(self, names: Collection[str]) -> Self | None:
        """Returns the catalogue with only these features, or None if the item is not among them."""
        if self.item not in names:
            return None
        return self.model_copy(update={"features": [name for name in self.features if name in names]})

    def check(self, features: FeatureSet, time_column: str | None) -> None:
        """Raises ValueError unless an item can have the listed features. `features` is the pipeline's whole set."""
        for key, name in (("item", self.item), *(("features", name) for name in self.features)):
            if name not in features.stored:
                hint = (
                    "It has stub_type: true, so it is not stored."
                    if name in features.features
                    else did_you_mean(name, features.stored, "features")
                )
                raise ValueError(f'catalogue.{key}: no feature "{name}". {hint}')
            if time_column in features.scoring_inputs(names=[name]):
                raise ValueError(f"catalogue.{key}: {name} reads the event's time, which an item does not have.")
        item = features.features[self.item]
        if not (item.is_single_id and item.zch) or item.since or features.dependencies(self.item):
            raise ValueError(
                f"catalogue.item: {self.item} must have one id in each row, read directly from a column, and a ZCH "
                "table: {type: id, zch: {size: …}}."
            )
