"""Connecting to MLflow leaves the process as it was."""

import os
import threading

from trainer.tracking.connection import connected


def test_two_threads_leave_no_tracking_uri_behind(shop):
    uri = shop.load().tracking_uri
    entered = threading.Event()
    left = threading.Event()

    def other():
        with connected(uri):
            entered.set()
            left.wait()

    with connected(uri):
        thread = threading.Thread(target=other)
        thread.start()
        entered.wait(0.5)  # it must not get in before this one is out
    left.set()
    thread.join()
    assert "MLFLOW_TRACKING_URI" not in os.environ
