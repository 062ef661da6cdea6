"""The server is open beyond this machine only if it has a token, or the user says so."""

import pytest
from typer.testing import CliRunner

from recmill import cli
from tests.support.project import Project


@pytest.mark.parametrize(
    ("options", "token", "refused"),
    [
        ("--host 0.0.0.0", None, True),
        ("--host ::", None, True),
        ("--host 0", "", True),
        ("--host 0.0.0.0", "sesame", False),
        ("--host 0.0.0.0 --allow-unauthenticated", None, False),
        ("--host localhost", None, False),
        ("", None, False),
    ],
)
def test_an_address_beyond_loopback_needs_a_token_or_allow_unauthenticated(tmp_path, options, token, refused):
    """The project has no model, so a command that passes the check ends before it binds any address."""
    arguments = ["serve", str(Project(tmp_path).path), "--verbose", *options.split()]
    result = CliRunner().invoke(cli.app, arguments, env={"RECMILL_TOKEN": token})
    assert result.exit_code == 2
    assert ("Set RECMILL_TOKEN" if refused else "has no champion yet") in result.output
