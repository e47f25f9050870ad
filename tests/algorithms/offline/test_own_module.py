"""A module and a tokenizer that are not from transformers, with an input format of their own."""

import pytest
import torch
from torch import nn

from lit_rlhf import GRPO, PPO, ModuleAdapter
from tests.algorithms.offline.common import assert_same_weights, make_examples, make_stage, saving, train
from tests.runs import make_data, make_module


class Bytes:
    eos_token_id = 0

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()


class SegmentModel(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.embeddings = nn.ModuleDict({"text": nn.Embedding(128, 16)})
            self.recurrence = nn.GRU(16, 16, batch_first=True)
            self.head = nn.Linear(16, 128)

    def forward(self, inputs):
        embedded = [self.embeddings[segment["type"]](segment["ids"]) for segment in inputs["segments"]]
        hidden, _ = self.recurrence(torch.cat(embedded, dim=1))
        return {"logits": self.head(hidden), "last_hidden_state": hidden}


def adapted(seed=0):
    return ModuleAdapter(SegmentModel(seed), lambda ids: {"segments": [{"type": "text", "ids": ids}]})


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_it_trains_resumes_mid_round_and_exports(tmp_path, algorithm):
    def run(**options):
        module = make_module(algorithm, adapted(), reference=adapted(seed=1), tokenizer=Bytes())
        train(module, make_data(updates_per_round=2), max_epochs=3, **options)
        return module

    whole = run(**saving(tmp_path))
    assert_same_weights(whole, run(ckpt_path=tmp_path / "step=3.ckpt"))
    whole.export(tmp_path / "export")
    loaded = SegmentModel()
    loaded.load_state_dict(torch.load(tmp_path / "export" / "weights.pt"))
    assert_same_weights(loaded, whole.policy.model.module)
    assert not torch.equal(loaded.head.weight, SegmentModel().head.weight)


def test_it_learns_preferences():
    module = make_stage("dpo", adapted(), tokenizer=Bytes())
    data = make_examples("dpo", examples_per_step=7)
    assert train(module, data, max_epochs=5).callback_metrics["reward/accuracy"] == 1
