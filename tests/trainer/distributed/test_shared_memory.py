"""The ranks of a machine share one copy of large arrays."""

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch

from benchmarks.speed.rank_counts import is_shared
from features.runtime.errors import RecmillError
from tests.support.distributed import fit_distributed
from tests.support.project import DAY2, DAY3
from tests.support.simulated.listens import VARIANTS
from trainer.distributed import ranks as ranks_module
from trainer.distributed.launch import run_local_ranks
from trainer.distributed.process_group import join_ranks
from trainer.distributed.shared_memory import SharedValue, memory_file
from trainer.loop.trainer import Trainer

CPU = torch.device("cpu")


def test_a_loaded_value_is_equal_and_writing_to_it_changes_no_other_copy():
    value = {"keys": np.arange(5), "none": np.empty(0), "odd": np.ones(3, bool), "rows": pa.table({"a": [1, None]})}
    with memory_file() as file:
        shared = SharedValue.write(value, file)
        first, second = shared.load(), shared.load()
    first["keys"][0] = 9
    assert (first["keys"].tolist(), second["keys"].tolist()) == ([9, 1, 2, 3, 4], [0, 1, 2, 3, 4])
    assert second["rows"].equals(value["rows"]) and second["odd"].all() and not len(second["none"])


def test_one_rank_of_each_machine_makes_the_value_and_the_others_take_no_memory_for_it():
    def work(rendezvous):
        real_machine_id = ranks_module.machine_id
        ranks_module.machine_id = lambda: f"{real_machine_id()} {rendezvous.rank // 2}"  # the third is alone

        def fail_on_second_machine():
            if rendezvous.rank == 2:
                raise RecmillError("The map is damaged.")

        with join_ranks(CPU, rendezvous) as ranks:
            values = ranks.per_machine(lambda: np.full(2**22, ranks.rank))
            total = int(values.sum())
            (mapping,) = (part for part in psutil.Process().memory_maps() if "recmill-shared" in part.path)
            with pytest.raises(RecmillError, match="The map is damaged"):
                ranks.per_machine(fail_on_second_machine)
            return ranks.all_gather((total // 2**22, mapping.rss >= values.nbytes, mapping.anonymous))

    assert run_local_ranks(3, work, CPU) == [(0, True, 0), (0, True, 0), (2, True, 0)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hstu", "dlrm_hstu"])
def test_training_ranks_share_their_maps_and_timelines(listens, name):
    def require_shared_at_save(patch):
        real_save = Trainer.save

        def save(trainer, *arguments):
            log = trainer.dataset.rows.event_logs(trainer.plan.training_segments).logs["seen"]
            ids = [bags.ids for bags in log.events.bags.values()]
            arrays = [*trainer.train_step.tables.owners.values(), log.keys, log.times, *ids]
            assert len(arrays) > 4 and all(map(is_shared, arrays))
            assert not is_shared(log.keys.copy())
            return real_save(trainer, *arguments)

        patch.setattr(Trainer, "save", save)

    for end in (DAY2, DAY3):  # the second job reads its maps from a checkpoint first
        assert fit_distributed(listens, *VARIANTS[name], end=end, nproc=2, set_up=require_shared_at_save)[
            "trained_rows"
        ]
