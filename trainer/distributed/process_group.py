"""Joins this process to the other ranks of its job, and leaves them cleanly."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from features.runtime.console import console
from features.runtime.errors import JobStopped, RecmillError
from trainer.distributed.failures import FailureMonitor
from trainer.distributed.ranks import COLLECTIVE_TIMEOUT, Ranks
from trainer.distributed.rendezvous import Rendezvous, bind_gloo_to_loopback


@contextmanager
def join_ranks(device: torch.device, rendezvous: Rendezvous | None = None) -> Iterator[Ranks]:
    """Joins the ranks that `rendezvous` or torchrun's variables name, or else runs as the only rank.

    A process group that the caller has set up is used as it is. Only rank 0 prints.
    """
    store = None if dist.is_initialized() else _init_process_group(device, rendezvous)
    ranks = Ranks(device)
    was_quiet = console.quiet
    console.quiet = was_quiet or not ranks.is_rank0
    monitor = FailureMonitor(ranks, store if ranks.count > 1 else None)
    try:
        yield ranks
    except JobStopped:
        raise
    except BaseException as error:
        if lost := monitor.report(error):
            raise lost from None
        raise
    finally:
        if store is not None:
            dist.destroy_process_group()
        # A thread that is inside torch when Python exits aborts the process, so the monitor's and gloo's end here.
        monitor.stop()
        ranks.close()
        if ranks.count > 1:
            gc.collect()
        console.quiet = was_quiet


def _init_process_group(device: torch.device, rendezvous: Rendezvous | None) -> dist.Store:
    """Sets up torch's default group, with NCCL on a GPU and gloo on a CPU. Returns its store."""
    if rendezvous:
        store, rank, count = rendezvous.store(), rendezvous.rank, rendezvous.count
    elif int(os.environ.get("WORLD_SIZE", 1)) == 1:
        bind_gloo_to_loopback()
        store, rank, count = dist.HashStore(), 0, 1
    else:
        try:
            store, rank, count = next(dist.rendezvous("env://"))
        except ValueError as error:
            raise RecmillError(f"WORLD_SIZE asks for several ranks, but not as torchrun does: {error}") from None
    store = dist.PrefixStore(f"recmill/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=COLLECTIVE_TIMEOUT)
    return store
