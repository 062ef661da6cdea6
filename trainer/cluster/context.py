"""What a trainer on Ray has beside its own process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.cluster.readers import RemoteReaders
from trainer.cluster.served import ServerHolders
from trainer.config.sections.train import TrainSpec
from trainer.distributed.ranks import Ranks
from trainer.embeddings.planning import TablePlan


@dataclass(frozen=True)
class RayContext:
    servers: Sequence[Any] = ()
    memories: Sequence[int] = ()
    """The servers'."""
    share: Callable[[list[Any]], list[Any]] = list
    """Gives every rank the first rank's references."""
    announce: Callable[[str | None], None] = lambda _: None
    """Tells the supervisor the MLflow run, which it ends if the trainers cannot."""

    def holders(self, plan: TablePlan, dim: int, settings: TrainSpec, ranks: Ranks) -> ServerHolders:
        return ServerHolders(self.servers, plan, dim, settings, ranks)

    def readers(self, settings: TrainSpec, ranks: Ranks) -> RemoteReaders | None:
        seconds = settings.ray_spec.wait_minutes * 60
        return RemoteReaders(settings.readers, seconds, ranks.is_rank0, self.share) if settings.readers else None
