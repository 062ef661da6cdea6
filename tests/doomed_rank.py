"""The recmill command, for torchrun. FAULT, as rank:step:kind, has that rank kill itself, raise or stand still."""

import os
import signal
import sys

from recmill.cli import main
from trainer.distributed import ranks
from trainer.loop.train_step import TrainStep


def step(learner, *arguments, real=TrainStep.step):
    rank, at, kind = os.environ.get("FAULT", "-1:0:").split(":")
    if (learner.ranks.rank, learner.steps) == (int(rank), int(at)):
        if kind == "raise":
            raise ValueError("a fault that the test planted")
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[kind])
    return real(learner, *arguments)


if __name__ == "__main__":
    TrainStep.step, ranks.SILENCE_SECONDS = step, 15
    sys.exit(main())
