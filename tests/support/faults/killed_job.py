"""The `recmill` command, or under spark-submit the feature job, with `faulty://` registered.

If DIE_AT_STEP is set, it kills itself before that step of committing to the store, counted from 0.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import tests.support.faults.faulty_disk  # noqa: F401
from features.io.locations import Location


def watch_commit(patch, before_step):
    """Calls `before_step(description)` before each change that the driver makes, from the first manifest on.

    `patch` is `setattr`, or that of a monkeypatch.
    """
    committing = False

    def watch(owner, name, changed_path, only_if_exists=False):
        change = getattr(owner, name)

        def watched_change(*arguments):
            nonlocal committing
            path = changed_path(*arguments)
            if "_manifest" in path:
                committing = True
            renews_lease = "_draft" in path and "claim" in path
            if committing and not renews_lease and (not only_if_exists or Path(path).exists()):
                before_step(f"{name} {Path(path).name}")
            return change(*arguments)

        patch(owner, name, watched_change)

    watch(Location, "write", lambda file, content: file.path)
    watch(Location, "remove", lambda file: file.path, only_if_exists=True)
    watch(os, "link", lambda source, target: target)


if __name__ == "__main__":
    steps = itertools.count()

    def die_at_chosen_step(description):
        if next(steps) == int(os.environ.get("DIE_AT_STEP", -1)):
            os.kill(os.getpid(), signal.SIGKILL)

    watch_commit(setattr, die_at_chosen_step)
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        from spark_jobs.fg import main
    else:
        from recmill.cli import main
    sys.exit(main())
