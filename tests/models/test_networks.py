"""When the networks of a run are loaded, and what they know about their tokens."""

import contextlib
import copy
import inspect
import pickle

import pytest
import transformers

from lit_rlhf import DPO, GRPO, PPO, SFT, LoRA, RewardModeling, UsageError
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models.networks import Networks
from tests.runs import fit, make_module, never_ties
from tests.tiny import make_model


@pytest.fixture
def loads(monkeypatch):
    """Return a list that gets the source of each model that is loaded."""
    sources = []
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def counted(cls, source, *args, **options):
        sources.append(source)
        return load(cls, source, *args, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(counted))
    return sources


@pytest.mark.parametrize("algorithm", [GRPO, PPO, SFT, RewardModeling, DPO])
def test_no_attribute_read_loads_a_model(algorithm, base, loads):
    module = algorithm(base, never_ties) if algorithm in (GRPO, PPO) else algorithm(base)
    for name in [*dir(module), "policy", "reference", "critic"]:
        with contextlib.suppress(AttributeError, RuntimeError):
            getattr(module, name)
    with pytest.raises(AttributeError, match=r"`policy` is not loaded yet.*configure_model\(\)"):
        _ = module.policy
    assert module.tokenizer.decode([3]) == "a"
    assert not loads
    module.configure_model()
    module.configure_model()
    assert module.policy is module.networks.policy
    assert len(loads) == len(module.networks.by_name())


def test_a_model_in_memory_can_be_read_at_once_and_no_reference_is_copied_for_that():
    model = make_model(vocab_size=16)
    module = make_module(policy=model, lora=LoRA(r=2), reference_refresh=1)
    policy = module.policy
    assert policy.model is model
    assert module.networks.reference is None
    policy.model.model.layers[0].requires_grad_(False)
    trained = fit(module).gradients[0]
    assert module.policy is policy
    assert len(trained) == 14
    assert all("layers.1" in name for name in trained)


def test_networks_load_without_a_module_and_survive_a_copy(base):
    networks = Networks(base)
    assert inspect.getmro(Networks) == (Networks, object)
    for copied in (copy.deepcopy(networks), pickle.loads(pickle.dumps(networks))):
        copied.load_policy()
        copied.load_reference()
        copied.load_critic(base)
        assert list(copied.by_name()) == list(copied.fingerprints) == ["policy", "reference", "critic"]
        batch = copied.probe_batch()
        expected = copied.reference(batch).logprobs.tolist()
        assert copied.policy(batch).logprobs.tolist() == pytest.approx(expected, abs=1e-6)
    assert not networks.fingerprints


def test_embeddings_may_be_resized_after_the_policy_is_loaded(base):
    networks = Networks(base)
    networks.load_policy()
    size = networks.policy.model.config.vocab_size
    with pytest.raises(UsageError, match=f"gave the id {size}, but `policy` has {size} tokens"):
        networks.require_known(size)
    networks.policy.model.resize_token_embeddings(size + 1, mean_resizing=False)
    networks.require_known(size)


def test_stop_tokens_may_be_changed_until_the_start_up_checks(base):
    networks = Networks(base)
    networks.load_policy()
    assert networks.stop_ids == {networks.tokenizer.eos_token_id}
    networks.policy.model.generation_config.eos_token_id = [7, 9]
    networks.verify_fast_paths(Ranks())
    assert networks.stop_ids == {networks.tokenizer.eos_token_id, 7, 9}
