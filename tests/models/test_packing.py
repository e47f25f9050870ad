"""The packed row, and attention over it."""

import torch

from lit_rlhf.models.packing import Packing
from tests.models.common import awkward_batch

CPU = torch.device("cpu")


def test_each_token_of_the_row_is_found_by_its_sequence_and_position():
    batch = awkward_batch()
    packing = Packing(batch, CPU)
    completions = batch.ids.split(batch.lengths.tolist())
    sequences = [batch.prompts[group] + ids.tolist() for group, ids in zip(batch.groups, completions, strict=True)]
    places = list(zip(packing.sequences.tolist(), packing.positions[0].tolist(), strict=True))
    assert [sequences[row][position] for row, position in places] == packing.ids[0].tolist()
    assert len(set(places)) == sum(map(len, batch.prompts)) + len(batch.ids) - len(batch)
