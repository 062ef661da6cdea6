"""`train --spark`: the ranks as the tasks of a barrier stage, through Spark's `TorchDistributor`."""

from collections.abc import Callable
from typing import Any

from pyspark.ml.torch.distributor import TorchDistributor

from features.runtime.errors import JobStopped, RecmillError
from spark_jobs.runtime.session import launched_session, plain_spark_message


def on_spark(count: int, function: Callable[[], Any], gpus: bool, master: str | None, verbose: bool) -> Any:
    def guarded() -> tuple[Any, RecmillError | None]:
        """Spark would bury an error in the log of its task."""
        try:
            return function(), None
        except RecmillError as error:
            return None, error if isinstance(error, JobStopped) else RecmillError(str(error))

    with launched_session(master, verbose, "recmill train"):
        try:
            outcome: Any = TorchDistributor(count, local_mode=False, use_gpu=gpus).run(guarded)
        except Exception as failure:
            raise RecmillError(
                f"Training on Spark failed: {plain_spark_message(failure)}\n"
                f"It needs {count} free task slots, and recmill on every executor. The ranks' own output is above."
            ) from None
    result, error = outcome
    if error:
        raise error
    return result
