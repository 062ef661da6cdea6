"""The feature job, with `faulty://` known, that kills itself at a step of the commit if DIE_AT_STEP gives one."""

import itertools
import os
import signal
import sys
from pathlib import Path

import tests.faulty_disk  # noqa: F401
from features.io.locations import Location


def watch_commit(patch, before_step):
    """Calls `before_step` before each change that the driver makes to the store, from the first manifest on."""
    begun = []

    def watched(change, path_of, needs_file=False):
        def call(*arguments):
            path = path_of(*arguments)
            begun.extend([True] * ("_manifest" in path))
            if begun and not ("_draft" in path and "claim" in path) and (not needs_file or Path(path).exists()):
                before_step(f"{change.__name__} {Path(path).name}")
            return change(*arguments)

        return call

    patch(Location, "write", watched(Location.write, lambda file, _: file.path))
    patch(Location, "remove", watched(Location.remove, lambda file: file.path, needs_file=True))
    patch(os, "link", watched(os.link, lambda _, target: target))


if __name__ == "__main__":
    steps, fatal = itertools.count(), int(os.environ.get("DIE_AT_STEP", -1))
    watch_commit(setattr, lambda _: next(steps) == fatal and os.kill(os.getpid(), signal.SIGKILL))
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        from spark_jobs.fg import main
    else:
        from recmill.cli import main
    sys.exit(main())
