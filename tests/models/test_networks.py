import contextlib
import copy
import inspect
import pickle

import pytest
import transformers

from lit_rlhf import DPO, GRPO, PPO, SFT, LoRA, RewardModeling
from lit_rlhf.models.networks import Networks
from tests.runs import fit, make_module, never_ties
from tests.tiny import make_model


@pytest.fixture
def loads(monkeypatch):
    seen, load = [], transformers.PreTrainedModel.from_pretrained.__func__

    def counted(cls, source, *args, **options):
        seen.append(source)
        return load(cls, source, *args, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(counted))
    return seen


@pytest.mark.parametrize("kind", [GRPO, PPO, SFT, RewardModeling, DPO])
def test_no_attribute_read_loads_a_model(kind, base, loads):
    module = kind(base, never_ties) if kind in (GRPO, PPO) else kind(base)
    for name in [*dir(module), "policy", "reference", "critic"]:
        with contextlib.suppress(AttributeError, RuntimeError):
            getattr(module, name)
    with pytest.raises(AttributeError, match=r"`policy` is not loaded yet.*configure_model\(\)"):
        _ = module.policy
    assert module.tokenizer.decode([3]) == "a" and not loads
    module.configure_model()
    module.configure_model()
    assert module.policy is module.networks.policy and len(loads) == len(module.networks.by_name())


def test_a_model_in_memory_can_be_read_at_once_and_no_reference_is_copied_for_that():
    model = make_model(vocab_size=16)
    module = make_module(policy=model, lora=LoRA(r=2), reference_refresh=1)
    policy = module.policy
    assert policy.model is model and module.networks.reference is None
    policy.model.model.layers[0].requires_grad_(False)
    trained = fit(module).gradients[0]
    assert module.policy is policy and len(trained) == 14 and all("layers.1" in name for name in trained)


def test_they_load_without_a_module_and_survive_a_copy(base):
    networks = Networks(base)
    assert inspect.getmro(Networks) == (Networks, object)
    for each in (copy.deepcopy(networks), pickle.loads(pickle.dumps(networks))):
        each.load_policy()
        each.load_reference()
        each.load_critic(base)
        assert list(each.by_name()) == list(each.fingerprints) == ["policy", "reference", "critic"]
        batch = each.probe_batch()
        assert each.policy(batch).logprobs.tolist() == pytest.approx(each.reference(batch).logprobs.tolist(), abs=1e-6)
    assert not networks.fingerprints
