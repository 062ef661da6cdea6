"""The exports that the tests of sharding share."""

import pytest

from recmill.api import commands
from trainer.serving.stored.row_format import BITS


@pytest.fixture(scope="session")
def exports(market, build_once):
    """The market's model in a folder for each precision, with about 40 rows in each file of a table."""

    def build(folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("trainer.export.tables.PIECE_BYTES", 40 * 80)
            for precision in BITS:
                commands.export(market.load(f"export.precision={precision}"), output=str(folder / precision))

    folder = build_once("market_exports", build)
    return {precision: str(folder / precision) for precision in BITS}
