"""Connecting to MLflow leaves the process as it was."""

import os
import threading

from trainer.tracking.connection import connected


def test_two_threads_leave_no_tracking_uri_behind(shop):
    uri = shop.load().tracking_uri
    entered = threading.Event()
    main_thread_left = threading.Event()

    def other():
        with connected(uri):
            entered.set()
            main_thread_left.wait()

    with connected(uri):
        thread = threading.Thread(target=other)
        thread.start()
        entered.wait(0.5)  # times out, as the other thread must wait until this block ends
    main_thread_left.set()
    thread.join()
    assert "MLFLOW_TRACKING_URI" not in os.environ
