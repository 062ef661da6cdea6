"""Neither a password nor a user's escape sequence is printed."""

import sys

import pytest
from typer.testing import CliRunner

from features.runtime.console import say, warn
from features.runtime.errors import RecmillError, excerpt
from recmill import cli, environment
from recmill.api import commands
from recmill.cli.views.metrics import show_metrics
from spark_jobs.runtime import submit_script
from tests.support.project import Project

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"
PRINTABLE_ESCAPES = r"\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"


@pytest.fixture(autouse=True)
def logging_left_on(monkeypatch):
    monkeypatch.setattr(environment, "silence_libraries", lambda: None)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://ann:sesame@db:5432/runs: refused", "postgresql://(hidden)@db:5432/runs: refused"),
        ("s3://ann:se/s@m#e@bucket/key", "s3://(hidden)@bucket/key"),
        ("https://sesame@host/path", "https://(hidden)@host/path"),
        ("at http://host:5000/?token=sesame&sig=sesame: no", "at http://host:5000/?token=(hidden)&sig=(hidden): no"),
        ("exceeded with url: /api?k=sesame (Caused by", "exceeded with url: /api?k=(hidden) (Caused by"),
        ("host=db password='open sesame' user=ann", "host=db password=(hidden) user=ann"),
        ("AWS_SECRET_ACCESS_KEY=sesame recmill", "AWS_SECRET_ACCESS_KEY=(hidden) recmill"),
    ],
)
def test_errors_and_warnings_hide_secrets(text, shown, capsys):
    assert str(RecmillError(text)) == str(RecmillError(shown)) == shown
    warn(text)
    assert capsys.readouterr().err == f"Warning: {shown}\n"


@pytest.mark.parametrize(
    "text",
    [
        "models:/shop@champion at http://host:5000/a@b",
        "abfss://container@account.dfs.core.windows.net/dt=2025-03-01/part-?.csv",
        "http://127.0.0.1:5000/#/experiments?workflowType=machine_learning",
        'Did you mean "size"? Set features.tokens.tokenizer=words.json, or leave --token out.',
        "Łódź, 東京 and 👩‍👩‍👧\n\tindented",
    ],
)
def test_other_text_is_left_as_it_is(text):
    assert str(RecmillError(text)) == text


def test_a_secret_is_hidden_before_a_value_is_cut_short():
    assert "sesame" not in excerpt(f"https://ann:{'sesame' * 20}@host")


@pytest.mark.parametrize(
    "override",
    [
        "stream={brokers: b, topic: t, options: sesame}",
        "stream.options.sasl=[sesame",
        "tracking.uri=[postgresql://ann:" + "sesame" * 20 + "@db]",
        "tracking=https://host/?token=sesame",
    ],
)
def test_a_slip_in_the_pipeline_file_quotes_no_secret(tmp_path, override):
    with pytest.raises(RecmillError) as error:
        Project(tmp_path).load(override)
    assert "sesame" not in str(error.value)


def test_ui_names_the_server_without_its_credentials(tmp_path):
    uri = "tracking.uri=http://ann:sesame@127.0.0.1:9/?token=sesame"
    result = CliRunner().invoke(cli.app, ["ui", str(Project(tmp_path).path), "--set", uri])
    assert result.exit_code == 0 and "127.0.0.1:9" in result.output and "sesame" not in result.output


def test_messages_and_tables_spell_escape_sequences_out(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    say(ESCAPES)
    warn(ESCAPES)
    show_metrics({"eval_rows": 9, "metrics": {"auc": 0.5}, "slices": {"shop": {ESCAPES: {"rows": 9, "auc": 0.5}}}})
    printed = "".join(capsys.readouterr())
    assert printed.count(PRINTABLE_ESCAPES) == 3 and printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(("kind", "status"), [(RecmillError, 2), (OSError, 2), (ValueError, 1)])
def test_every_way_in_which_a_command_fails_is_safe_to_print(kind, status, capsys, monkeypatch):
    def fail(*_):
        raise kind(f"{ESCAPES} at https://host/?token=sesame")

    monkeypatch.setattr(commands, "load_pipeline", fail)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
    monkeypatch.setattr(cli.gc, "set_threshold", lambda _: None)
    monkeypatch.setattr(sys, "argv", ["recmill", "status", "pipeline.yaml"])
    with pytest.raises(SystemExit) as system_exit:
        cli.main()
    monkeypatch.setattr(sys, "argv", ["fg.py", "--config", "pipeline.yaml"])
    assert system_exit.value.code == submit_script.run_job(submit_script.common_parser("fg.py", ""), fail) == status
    printed = capsys.readouterr().err
    assert printed.count(f"{PRINTABLE_ESCAPES} at https://host/?token=(hidden)") == 2 and "sesame" not in printed
