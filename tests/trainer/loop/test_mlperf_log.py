"""MLPerf's result file."""

import logging

from trainer.loop.mlperf_log import ResultLog


def test_events_are_written_though_the_command_has_silenced_the_libraries_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root.manager, "disable", logging.WARNING)
    log = ResultLog(str(tmp_path))
    log.events.event(key="eval_accuracy", value=0.8)
    log.flush()
    assert '"key": "eval_accuracy", "value": 0.8' in (tmp_path / "result_0.txt").read_text()
