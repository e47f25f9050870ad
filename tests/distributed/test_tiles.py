"""Two ranks whose MLPs work in different numbers of tiles make the same collectives, and give the run of one."""

from unittest.mock import patch

import pytest

from lit_rlhf import LoRA, Sampling
from lit_rlhf._patches.torch import collectives_begun
from lit_rlhf.models import tiles
from lit_rlhf.models.network import Network
from tests.algorithms.common import Scripted
from tests.families import save_family
from tests.processes.jobs import largest_difference, train
from tests.processes.launch import shared_ranks
from tests.runs import sgd
from tests.tiny import EOS

pytestmark = pytest.mark.slow

COMPLETIONS = [[3 + index % 11 for index in range(length)] + [EOS] for length in (30, 12, 1)]


def train_on_scripts(base, *strategy, **options):
    """Train on three completions a step. On two ranks, one then gets a filler of one token."""
    module = {"optimizer": sgd, "sampler": Scripted(*COMPLETIONS), "sampling": Sampling(max_new_tokens=32), **options}
    data = {"prompts_per_round": 1, "updates_per_round": 1}
    return train(base, *strategy, module={**module, "group_size": 3}, data=data, accumulate_grad_batches=1)


def train_counting(*arguments, **options):
    """Return the run, the tiles of each MLP call, and the number of collectives that had begun before each call."""
    counts = []
    collectives = []
    start = sum(collectives_begun())

    def note(self, *inputs, init=tiles._Tiles.__init__):
        init(self, *inputs)
        counts.append(len(self.slices))
        collectives.append(sum(collectives_begun()) - start)

    def offloading(network, tile_tokens, offloading_above, checkpointing=Network.checkpointing):
        return checkpointing(network, tile_tokens, 20)  # A CPU never offloads by itself. Here, only one rank does.

    with patch.object(tiles._Tiles, "__init__", note), patch.object(Network, "checkpointing", offloading):
        return train_on_scripts(*arguments, **options), counts, collectives


@pytest.mark.parametrize("options", [{"router_aux_loss_coef": 0.1}, {"lora": LoRA(r=2)}], ids=["full", "lora"])
@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_ranks_with_unequal_lengths_stay_in_step(strategy, options, tmp_path):
    base = save_family(tmp_path, "glm4_moe")  # It has a dense MLP, routed experts and a shared expert.
    options = {"kl_coef": 0.1, **options}
    first, second = shared_ranks(strategy).run(train_counting, base, strategy, micro_batch_tokens=5, **options)
    (found, counts, collectives), (_, other_counts, other_collectives) = first, second
    assert max(abs(one - other) for one, other in zip(counts, other_counts, strict=True)) >= 3
    assert 1 in counts + other_counts
    assert collectives == other_collectives
    expected = train_on_scripts(base, **options)
    assert found["rounds"] == expected["rounds"]
    assert largest_difference(found, expected) < 1e-5
    norms = [run["metrics"][-1]["optimizer/grad_norm"] for run in (found, expected)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3) and norms[1] > 1e-3


def test_the_parts_of_a_split_sequence_work_in_tiles(tmp_path):
    base = save_family(tmp_path, "glm4_moe")
    options = {"micro_batch_tokens": 10, "context_parallel_size": 2}
    (found, counts, _), _ = shared_ranks("fsdp2").run(train_counting, base, "fsdp2", **options)
    assert max(counts) == 4  # Each rank has half of about 35 tokens, in tiles of half the budget.
    assert largest_difference(found, train_on_scripts(base)) < 1e-5
