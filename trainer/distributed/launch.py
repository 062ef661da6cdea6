"""`--nproc`: runs a function as several ranks on this machine."""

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

from features.runtime.errors import JobStopped, RecmillError
from trainer.distributed.ranks import GRACE_SECONDS, FileRendezvous, RankLost, outcome_of
from trainer.distributed.sigterm import on_sigterm


def on_this_machine(count: int, function: Callable[[FileRendezvous], Any], device: torch.device) -> Any:
    """Gives the first rank's result. If a rank fails, the others are ended and its error is raised."""
    if device.type == "cuda" and count > torch.cuda.device_count():
        raise RecmillError(f"--nproc {count} needs as many GPUs, and there are {torch.cuda.device_count()}.")
    # The ranks are forks of one process that has imported torch for them all. CUDA does not survive a fork.
    context: Any = multiprocessing.get_context("spawn" if device.type == "cuda" else "forkserver")
    context.set_forkserver_preload(["trainer.jobs.train"])
    with tempfile.TemporaryDirectory(prefix="recmill-ranks-") as folder:
        pipes, work = [context.Pipe(duplex=False) for _ in range(count)], cloudpickle.dumps(function)
        processes = [
            context.Process(
                target=_rank,
                args=(work, FileRendezvous(f"{folder}/meeting", rank, count), dict(os.environ), sender),
            )
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for process, (_, sender) in zip(processes, pipes, strict=True):
                process.start()
                sender.close()
            with on_sigterm(lambda: [process.terminate() for process in processes]):
                outcomes = _outcomes([receiver for receiver, _ in pipes])
            for rank in outcomes:
                processes[rank].join(GRACE_SECONDS)
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
                process.join()

    errors = []
    for rank, outcome in outcomes.items():
        code = processes[rank].exitcode
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with code {code}"
        hint = ", perhaps for want of memory" * (code == -signal.SIGKILL)
        errors.append(outcome[1] if outcome else RecmillError(f"Rank {rank} {how}{hint}."))
    if failed := list(filter(None, errors)):
        raise min(failed, key=lambda error: isinstance(error, RankLost))
    return outcomes[0][0]


def _outcomes(receivers: list[Connection]) -> dict[int, Any]:
    """In the order in which ranks end, each one's result and error, or None if it died."""
    outcomes, deadline = dict[int, Any](), None
    while waiting := [receiver for rank, receiver in enumerate(receivers) if rank not in outcomes]:
        ready: list[Any] = wait(waiting, deadline and max(0, deadline - time.monotonic()))
        if not ready:
            break
        rank = receivers.index(ready[0])
        try:
            outcomes[rank] = ready[0].recv()
        except EOFError:
            outcomes[rank] = None
        if not outcomes[rank] or (outcomes[rank][1] and not isinstance(outcomes[rank][1], JobStopped)):
            deadline = deadline or time.monotonic() + GRACE_SECONDS
    return outcomes


def _rank(work: bytes, rendezvous: FileRendezvous, environment: dict[str, str], sender: Connection) -> None:
    os.environ.clear()
    os.environ.update(environment, LOCAL_RANK=str(rendezvous.rank), LOCAL_WORLD_SIZE=str(rendezvous.count))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher has it too, and ends the ranks
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // rendezvous.count))
    threading.Thread(target=_end_with_the_launcher, daemon=True).start()
    sender.send(outcome_of(lambda: cloudpickle.loads(work)(rendezvous), rendezvous.rank))
    sys.stderr.flush()
    os._exit(0)  # without waiting for threads that may be waiting for a dead rank


def _end_with_the_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(1)
