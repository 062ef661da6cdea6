"""The `recmill` command, in which one rank fails. FAULT is rank:step:action, where action is kill, stop or raise."""

import os
import signal
import sys

from recmill.cli import main
from trainer.distributed import failures
from trainer.step.train_step import TrainStep

SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}
real_step = TrainStep.step


def failing_step(train_step, *arguments):
    rank, step, action = os.environ.get("FAULT", "-1:0:").split(":")
    if (train_step.ranks.rank, train_step.steps) == (int(rank), int(step)):
        if action == "raise":
            raise ValueError("a fault that the test planted")
        os.kill(os.getpid(), SIGNALS[action])
    return real_step(train_step, *arguments)


if __name__ == "__main__":
    TrainStep.step = failing_step
    failures.SILENCE_SECONDS = 15
    sys.exit(main())
