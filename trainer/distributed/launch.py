"""`--nproc`: runs a function as several ranks on this machine."""

import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import torch

from features.runtime.errors import RecmillError
from trainer.distributed.failures import GRACE_SECONDS, RankLost, RankOutcome
from trainer.distributed.rendezvous import FileRendezvous
from trainer.distributed.sigterm import on_sigterm


def run_local_ranks(count: int, function: Callable[[FileRendezvous], Any], device: torch.device) -> Any:
    """Runs the function in `count` processes, and returns rank 0's result.

    If a rank fails, the others are ended and its error is raised.
    """
    if device.type == "cuda" and count > torch.cuda.device_count():
        raise RecmillError(f"--nproc {count} needs as many GPUs, and there are {torch.cuda.device_count()}.")
    # The ranks are forks of one process that has imported torch for them all. CUDA does not survive a fork.
    context: Any = multiprocessing.get_context("spawn" if device.type == "cuda" else "forkserver")
    context.set_forkserver_preload(["trainer.jobs.train"])
    pickled_function = cloudpickle.dumps(function)
    processes, receivers = [], []
    with tempfile.TemporaryDirectory(prefix="recmill-ranks-") as folder:
        try:
            for rank in range(count):
                receiver, sender = context.Pipe(duplex=False)
                rendezvous = FileRendezvous(f"{folder}/rendezvous", rank, count)
                arguments = (pickled_function, rendezvous, dict(os.environ), sender)
                processes.append(context.Process(target=_run_rank, args=arguments))
                receivers.append(receiver)
                processes[rank].start()
                sender.close()
            with on_sigterm(lambda: [process.terminate() for process in processes]):
                outcomes = _wait_for_outcomes(receivers)
            for rank in outcomes:
                processes[rank].join(GRACE_SECONDS)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()

    errors: list[Exception] = []
    for rank, outcome in outcomes.items():
        if outcome.died:
            errors.append(_death_error(rank, processes[rank].exitcode))
        elif outcome.error:
            errors.append(outcome.error)
    if errors:
        raise min(errors, key=lambda error: isinstance(error, RankLost))  # a cause, rather than a consequence
    return outcomes[0].result


def _death_error(rank: int, exit_code: int) -> RecmillError:
    if exit_code >= 0:
        return RecmillError(f"Rank {rank} ended with code {exit_code}.")
    hint = ", perhaps for want of memory" if exit_code == -signal.SIGKILL else ""
    return RecmillError(f"Rank {rank} was killed by {signal.Signals(-exit_code).name}{hint}.")


def _wait_for_outcomes(receivers: list[Connection]) -> dict[int, RankOutcome]:
    """Returns the outcomes by rank, in the order in which ranks end. After a failure it waits only GRACE_SECONDS."""
    outcomes: dict[int, RankOutcome] = {}
    deadline = math.inf
    while waiting := [receiver for rank, receiver in enumerate(receivers) if rank not in outcomes]:
        timeout = None if deadline == math.inf else max(0, deadline - time.monotonic())
        ready: list[Any] = wait(waiting, timeout)
        if not ready:
            break
        rank = receivers.index(ready[0])
        try:
            outcomes[rank] = ready[0].recv()
        except EOFError:
            outcomes[rank] = RankOutcome(died=True)
        if outcomes[rank].may_block_others:
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    return outcomes


def _run_rank(
    pickled_function: bytes, rendezvous: FileRendezvous, environment: dict[str, str], sender: Connection
) -> None:
    os.environ.clear()
    os.environ.update(environment, LOCAL_RANK=str(rendezvous.rank), LOCAL_WORLD_SIZE=str(rendezvous.count))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets Ctrl-C too, and ends the ranks
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // rendezvous.count))
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    sender.send(RankOutcome.of(lambda: cloudpickle.loads(pickled_function)(rendezvous), rendezvous.rank))
    sys.stderr.flush()
    os._exit(0)  # without waiting for threads that may be waiting for a dead rank


def _exit_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(1)
