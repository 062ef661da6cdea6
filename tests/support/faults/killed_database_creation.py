"""Creates MLflow's tables in the SQLite file that it is given, and is killed just before it commits them."""

import os
import signal
import sqlite3
import sys
from pathlib import Path

from trainer.tracking.connection import create_tables

real_connect = sqlite3.connect


def kill_at_commit(statement):
    if statement == "COMMIT":
        os.kill(os.getpid(), signal.SIGKILL)


def connect(file, **options):
    database = real_connect(file, **options)
    database.execute("PRAGMA cache_size = 1")  # so that part of the transaction reaches the file
    if str(file) == sys.argv[1]:
        database.set_trace_callback(kill_at_commit)
    return database


if __name__ == "__main__":
    sqlite3.connect = connect
    create_tables(Path(sys.argv[1]))
