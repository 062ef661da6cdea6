"""`raw`: a number, or a vector of them."""

from collections.abc import Sequence

from features.columns.column import Column
from features.operators.base import Feature


class RawFeature(Feature):
    """A number, or a vector of `value_dim` numbers.

    The model gets it as a dense input. With `boundaries` or `quantiles`, it gets an embedding of the number's bucket
    instead. An infinite value is an error.

    ```yaml
    features:
      price: {type: raw, normalizer: log1p}
      price_band: {type: raw, input: price, quantiles: 10}
    ```
    """

    type_name = "raw"
    output_kind = "numbers"
    is_plain_number = True

    def compute(self, inputs: Sequence[Column]) -> Column:
        return inputs[0]
