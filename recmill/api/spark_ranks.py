"""`recmill train --spark`: runs the training ranks on Spark's executors, through Spark's `TorchDistributor`."""

from collections.abc import Callable
from typing import Any

from pyspark.ml.torch.distributor import TorchDistributor

from features.runtime.errors import JobStopped, RecmillError
from spark_jobs.runtime.session import get_or_open_session, plain_spark_message


def run_ranks_on_spark(
    world_size: int, train_rank: Callable[[], Any], use_gpu: bool, master: str | None, verbose: bool
) -> Any:
    """Calls `train_rank` in `world_size` tasks of a barrier stage. Returns rank 0's result, or raises its error."""

    def train_or_return_error() -> tuple[Any, RecmillError | None]:
        """Returns (result, error), since Spark would bury a raised error in the task's log."""
        try:
            return train_rank(), None
        except JobStopped as stop:
            return None, stop
        except RecmillError as error:
            return None, RecmillError(str(error))  # a subclass may not survive pickling

    with get_or_open_session(master, verbose, "recmill train"):
        try:
            outcome: Any = TorchDistributor(world_size, local_mode=False, use_gpu=use_gpu).run(train_or_return_error)
        except Exception as failure:
            raise RecmillError(
                f"Training on Spark failed: {plain_spark_message(failure)}\n"
                f"It needs {world_size} free task slots, and recmill on every executor. The ranks' own output is above."
            ) from None
    result, error = outcome
    if error:
        raise error
    return result
