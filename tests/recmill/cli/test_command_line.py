"""The command line as a process: exit codes, plain errors, quick start-up, spark-submit and the demo."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from tests.support.commands import recmill_in_fork
from tests.support.paths import ROOT
from tests.support.project import DAY1, DAY1_START, DAY2, DAY3, Project, hash_key
from tests.support.spark import spark_submit

NOISE = re.compile(r"Traceback|Exception|WARN|INFO|Warning|\bat org\.|py4j")


def assert_plain_error(process, message):
    assert (process.returncode, process.stdout) == (2, ""), process.stderr
    assert re.search(f"^Error: .*{message}", process.stderr, re.MULTILINE), process.stderr
    assert len(process.stderr.splitlines()) < 8
    assert not NOISE.search(process.stderr.replace("WARNING: Using incubator", ""))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fg absent.yaml", "Cannot read the pipeline file absent.yaml"),
        ("run pipeline.yaml --set trian.seed=1", 'Did you mean "train"'),
        ("fg pipeline.yaml --set source.path=gone.csv --json", "gone.csv does not exist"),
        ("fg pipeline.yaml --set features.user.input=usr", 'Did you mean "user"'),
        (f"fg pipeline.yaml --date {DAY2}", f"No rows for {DAY2}"),
        ("fg pipeline.yaml --date tomorrow", "not a date"),
        ("ui pipeline.yaml", "no runs to show"),
        ("demo .", "that the demo did not write"),
        ("data get criteoo", 'Did you mean "criteo"'),
    ],
)
def test_a_mistake_exits_2_with_a_plain_message_and_writes_nothing(tmp_path, arguments, message):
    Project(tmp_path).write_events(DAY1, user=[1])
    assert_plain_error(recmill_in_fork(*arguments.split(), cwd=tmp_path), message)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["events", "pipeline.yaml"]


@pytest.mark.parametrize(
    ("arguments", "unloaded_module"),
    [
        ("--help", "numpy"),
        ("run pipeline.yaml --set trian=1", "numpy"),
        ("run pipeline.yaml --set train.sed=1", "torch"),
    ],
)
def test_a_quick_answer_loads_nothing_heavy(tmp_path, arguments, unloaded_module):
    Project(tmp_path)
    process = recmill_in_fork(*arguments.split(), cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {unloaded_module, "pyspark", "mlflow"}


@pytest.mark.slow
def test_spark_submit_builds_days_on_separate_executors_and_reports_bad_rows(tmp_path):
    project = Project(tmp_path).configure(source={"path": "log.csv", "time": "ts"})
    project.write("log.csv", f"ts,user,clicked\n{DAY1_START},a,1\n{DAY2},b,0\n{DAY3},c,perhaps\n")

    def submit(master, *arguments):
        return spark_submit(tmp_path, master, ROOT / "spark_jobs/fg.py", "--config", "pipeline.yaml", *arguments)

    process = submit("local-cluster[2,1,1024]", "--end", DAY2, "--json")
    assert json.loads(process.stdout)["days"] == [DAY1, DAY2], process.stderr
    assert project.stored_columns()["user__key"] == [hash_key("a"), hash_key("b")]
    before = project.store_snapshot()
    process = submit("local[1]")
    assert process.returncode == 2
    assert re.search(r'Error: log.csv, column clicked: .*"perhaps", line 4', process.stdout + process.stderr)
    assert not re.search(r"Traceback|\bat org\.", process.stdout + process.stderr)
    assert project.store_snapshot() == before


@pytest.mark.slow
def test_the_demo_and_the_commands_that_it_suggests_work(tmp_path):
    (tmp_path / "features.py").write_text("raise SystemExit('a file of the user, which Spark must not import')")
    process = recmill_in_fork("demo", "--recommend", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert not NOISE.search(process.stdout + process.stderr)
    assert "simulated shop: 140,000 impressions over 14 days" in process.stdout
    model_auc, best_possible_auc = map(
        float, re.search(r"AUC on .*: (0\.\d+)\..* give (0\.\d+)", process.stdout).groups()
    )
    assert 0.72 < model_auc < best_possible_auc
    ui_arguments, *other_commands = (
        shlex.split(line, comments=True)[1:] for line in re.findall(r"^  recmill .*", process.stdout, re.MULTILINE)
    )
    rerun, scoring, recommended = (
        json.loads(recmill_in_fork(*arguments, "--json", cwd=tmp_path).stdout) for arguments in other_commands
    )
    assert (rerun["version"], rerun["trained_rows"], scoring["rows"]) == (2, 130_000, 10_000)
    assert (recommended["rows"], recommended["ranker"]) == (1, "models:/shop@champion")
    chances = re.findall(r"^ +\d +sku-\d+ +\w+ +sku-\d+ +\w+ +\d+ +(0\.\d\d) *$", process.stdout, re.MULTILINE)
    assert len(chances) == 8 and chances == sorted(chances, reverse=True)

    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        assert_plain_error(recmill_in_fork(*ui_arguments, "--port", port, cwd=tmp_path), f"port {port}")
    command = [sys.executable, "-P", "-m", "recmill", *ui_arguments, "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as server:
        try:
            answer = get_when_up(f"http://127.0.0.1:{port}/api/2.0/mlflow/registered-models/get?name=shop")
        finally:
            os.killpg(server.pid, signal.SIGTERM)
    assert answer["registered_model"]["aliases"] == [{"alias": "champion", "version": str(rerun["champion"])}]


def get_when_up(url):
    for _ in range(120):
        try:
            return json.load(urllib.request.urlopen(url, timeout=60))
        except OSError:
            time.sleep(1)
    pytest.fail(f"{url} never answered")
