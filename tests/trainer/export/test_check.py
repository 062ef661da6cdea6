"""An export is compared with its checkpoint before it is kept."""

import pytest

from recmill import RecmillError
from recmill.api import commands
from trainer.export import table_files, writing
from trainer.tracking.registry import Registry


@pytest.mark.parametrize(
    ("module", "name", "fault", "message"),
    [
        (
            table_files,
            "encode_rows",
            lambda real: lambda rows, row_format: real(rows.roll(1, 0), row_format),
            "other vectors",
        ),
        (table_files, "scoring_map", lambda real: lambda row_keys, updated: real(row_keys, ~updated), "other rows"),
        (writing, "trained_model", lambda real: lambda source: writing.new_model(source.pipeline), "dense part"),
    ],
)
def test_an_export_that_differs_from_its_checkpoint_is_not_kept(market_copy, monkeypatch, module, name, fault, message):
    monkeypatch.setattr(module, name, fault(getattr(module, name)))
    for output in (None, str(market_copy.folder / "out")):
        with pytest.raises(RecmillError, match=f"differs from its checkpoint.*{message}"):
            commands.export(market_copy.load("export.precision=int8"), output=output)
    assert Registry(market_copy.load()).newest() is None
    assert not [path for path in market_copy.folder.rglob("*.safetensors") if "store" not in path.parts]
