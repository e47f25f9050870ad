"""What a run holds in memory, and when it lets go."""

import gc
import weakref

import lightning as L
import pytest

from lit_rlhf.generation import builtin as sampler
from tests.runs import fit, make_data, make_module
from tests.tiny import make_model


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_step_begins_without_the_samplers_weights_or_the_last_gradients(family, monkeypatch, request):
    held = []
    replicate = sampler.for_decoding
    steps = []

    def watched(model, **options):
        assert all(parameter.grad is None for parameter in model.parameters())
        replica = replicate(model, **options)
        held.extend(weakref.ref(part) for part in (*replica.modules(), *replica.parameters()))
        return replica

    class Checks(L.Callback):
        def on_before_zero_grad(self, trainer, module, optimizer):  # after a step's first forward pass
            steps.append(any(ref() is not None for ref in held) or any(p.grad is not None for p in module.parameters()))

    monkeypatch.setattr(sampler, "for_decoding", watched)
    gc.disable()
    request.addfinalizer(gc.enable)
    module = make_module(policy=make_model(family, vocab_size=16))
    fit(module, make_data(epochs_per_round=2), callbacks=[Checks()], max_epochs=2, accumulate_grad_batches=2)
    assert held and steps == [False] * 4
