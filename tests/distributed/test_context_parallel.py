"""Splitting each micro-batch's tokens over ranks changes nothing but memory and time."""

import functools
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_rlhf import DPO, GRPO, KTO, PPO, SFT, Distillation, ExampleDataModule, OnlineDPO, RewardModeling, UsageError
from lit_rlhf.models import split_packing
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.split_packing import deal_heads
from tests.algorithms.offline.common import encoder, make_examples, make_stage
from tests.branching import experience_of, random_episodes
from tests.distributed.test_methods import PAIRS
from tests.families import make_family, save_family
from tests.images import test_training as with_images
from tests.images.conftest import vlm  # noqa: F401
from tests.models.common import awkward_batch, eager, gradients, row_by_row, verified, with_biases
from tests.processes.jobs import LORA, SaveEachStep, largest_difference, make_strategy
from tests.processes.launch import Job, World, launch_shared
from tests.runs import PROMPTS, Recorder, fit, full_tensor, make_data, make_module, make_trainer, sgd
from tests.tiny import LETTERS, make_model, make_tokenizer, save_model


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8, 16])
@pytest.mark.parametrize(("query_heads", "key_heads"), [(4, 4), (8, 2), (9, 3), (14, 2), (28, 4), (2, 1), (32, 8)])
def test_every_query_head_is_dealt_with_the_kv_head_that_it_reads(query_heads, key_heads, ranks):
    queries, keys = deal_heads(query_heads, key_heads, ranks, "cpu")
    assert queries.flatten().tolist()[:query_heads] == list(range(query_heads))
    keys_as_read = keys.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
    assert torch.equal(keys_as_read, queries // (query_heads // key_heads))
    if key_heads % ranks == 0:
        assert keys.flatten().tolist() == list(range(key_heads))  # Nothing is sent twice.


# One pass, against the stock model on each sequence alone

MODELS = {
    "learned positions": lambda: make_model("gpt2", vocab_size=16),
    "windows, and two KV heads": lambda: make_model("qwen3", vocab_size=16),
    "soft caps": lambda: make_model("gemma2", vocab_size=16),
    "nine heads": lambda: make_model(vocab_size=16, num_attention_heads=9, num_key_value_heads=3, hidden_size=36),
    "sinks": lambda: make_family("gpt_oss"),
    "chunks, and queries scaled by position": lambda: make_family("llama4_text"),
    "keys shared among layers": lambda: make_family("gemma3n_text"),
}
BATCHES = {
    "groups": lambda: awkward_batch(16),
    "tree": lambda: experience_of(random_episodes(0, episodes=2, sequences=4)),
    "one token": lambda: awkward_batch(16).select(torch.tensor([7])),
}


def loss_of(logprobs, entropy):
    return (logprobs * torch.arange(len(logprobs)).cos()).mean() + entropy.mean()


def split_passes():
    """Return the log-probs of each case, and the mean of the ranks' gradients."""
    dist.init_process_group("gloo")
    results = {}
    for name, make in MODELS.items():
        policy = verified(Policy(with_biases(make()), gradient_checkpointing="KV" in name))
        for kind, size in itertools.product(BATCHES, (2, 4)):
            batch = BATCHES[kind]()
            batch.context_parallel_size = size
            output = policy(batch)
            assert all(tensor._base is None for tensor in output[:4])  # FSDP2 warns of views.
            found = gradients(loss_of(output.logprobs, output.entropy), policy.model)
            joined = torch.cat([gradient.flatten() for gradient in found.values()])
            dist.all_reduce(joined)
            results[name, kind, size] = (output.logprobs.detach(), list(found), joined / 4)
    return results


@pytest.mark.slow
def test_split_passes_give_the_stock_models_logprobs_and_gradients():
    by_rank = Job(split_passes, 4).results()
    for (name, make), kind in itertools.product(MODELS.items(), BATCHES):
        model = eager(with_biases(make()))
        batch = BATCHES[kind]().by_sequence()
        all_logprobs = row_by_row(model, batch).log_softmax(-1)
        logprobs = all_logprobs.gather(1, batch.ids[:, None])[:, 0]
        expected = gradients(loss_of(logprobs, -(all_logprobs.exp() * all_logprobs).sum(-1)), model)
        for results, size in itertools.product(by_rank, (2, 4)):
            found_logprobs, names, joined = results[name, kind, size]
            assert names == list(expected), (name, kind, size)
            assert (found_logprobs - logprobs).abs().max() < 1e-5, (name, kind, size)
            expected_joined = torch.cat([gradient.flatten() for gradient in expected.values()])
            assert (joined - expected_joined).abs().max() < 1e-5 * expected_joined.abs().max(), (name, kind, size)


# Whole runs, against one process

RUNS = {
    "grpo": (GRPO, {"kl_coef": 0.1, "entropy_coef": 0.01, "micro_batch_tokens": 20}),
    "grpo full kl lora": (GRPO, {"kl_estimator": "full", "kl_coef": 0.1, "lora": LORA, "gradient_checkpointing": True}),
    "grpo experts": (GRPO, {"router_aux_loss_coef": 0.1, "routing_replay": True, "gradient_checkpointing": True}),
    "ppo": (PPO, {"value_init": "orthogonal", "optimizer": functools.partial(torch.optim.SGD, lr=0.02)}),
    "ppo critic": (PPO, {"value_init": "orthogonal", "critic": "other", "lora": LORA}),
    "distillation": (Distillation, {"teacher": "other", "divergence": "jsd"}),
    "online dpo": (OnlineDPO, {"beta": 0.5}),
    "sft": (SFT, {}),
    "dpo": (DPO, {"beta": 0.5}),
    "kto": (KTO, {"beta": 0.5}),
    "reward model": (RewardModeling, {}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The policy has a sliding window, and a single KV head."""
    folder = tmp_path_factory.mktemp("context_parallel")
    tokenizer = make_tokenizer(LETTERS)
    return (
        save_model(folder / "policy", "qwen3", tokenizer=tokenizer, num_key_value_heads=1),
        save_model(folder / "other", tokenizer=tokenizer, seed=1),
        save_family(folder / "experts", "qwen3_moe"),
    )


def run(models, strategy, name, size=1, *, save_in=None, ckpt_path=None, **trainer_options):
    policy, other, experts = models
    algorithm, options = RUNS[name]
    options = {key: other if value == "other" else value for key, value in options.items()}
    options = {"optimizer": sgd, "context_parallel_size": size, **options}
    if algorithm in (SFT, DPO, KTO, RewardModeling):
        module = algorithm(policy, seed=0, **options)
        data = ExampleDataModule(PAIRS, val_examples=PAIRS[:3], examples_per_step=7)
    else:
        module = make_module(algorithm, experts if "experts" in name else policy, **options)
        data = make_data(updates_per_round=2, val_prompts=PROMPTS[:2])
    recorder = Recorder()
    trainer = make_trainer(
        max_epochs=2,
        strategy=make_strategy(strategy),
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        callbacks=[recorder, *([SaveEachStep(save_in)] if save_in else [])],
        **trainer_options,
    )
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return {
        "weights": {key: full_tensor(p).float() for key, p in module.named_parameters() if p.requires_grad},
        "metrics": {
            key: value for key, value in recorder.metrics[-1].items() if not key.startswith(("time/", "speed/"))
        },
    }


@functools.cache
def alone(models, name):
    return run(models, "single", name)


def assert_same_as_alone(found, models, name):
    expected = alone(models, name)
    assert largest_difference(found, expected) < 1e-5
    assert expected["metrics"]["optimizer/grad_norm"] > 1e-2  # So a gradient of another size would show.
    assert found["metrics"] == pytest.approx(expected["metrics"], rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "name"), [*itertools.product(["fsdp2", "zero3"], RUNS), ("ddp", "ppo"), ("zero2", "grpo")]
)
def test_two_ranks_that_split_the_tokens_give_the_run_of_one(models, strategy, name):
    assert_same_as_alone(launch_shared(run, models, strategy, name, 2), models, name)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_four_ranks_as_two_by_two_give_the_run_of_one_and_resume_exactly(models, strategy, tmp_path):
    ranks = World(4)
    try:
        whole = ranks.run(run, models, strategy, "grpo", 2, save_in=tmp_path)[0]
        resumed = ranks.run(run, models, strategy, "grpo", 2, ckpt_path=tmp_path / "step-1.ckpt")[0]
        offline = ranks.run(run, models, strategy, "dpo", 2)[0]
    finally:
        ranks.close()
    assert_same_as_alone(whole, models, "grpo")
    assert largest_difference(whole, resumed) == 0
    assert_same_as_alone(offline, models, "dpo")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_two_ranks_resume_exactly_and_may_stop_splitting(models, strategy, tmp_path):
    whole = launch_shared(run, models, strategy, "ppo", 2, save_in=tmp_path)
    resume = functools.partial(launch_shared, run, models, strategy, "ppo", ckpt_path=tmp_path / "step-1.ckpt")
    assert largest_difference(whole, resume(2)) == 0
    assert largest_difference(whole, resume(1)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "family", "method"), [("fsdp2", "qwen3_vl", "grpo tower"), ("zero3", "gemma3", "dpo lora")]
)
def test_an_image_may_lie_on_two_ranks(vlm, strategy, family, method):  # noqa: F811
    folders = (vlm(family), None)
    found = launch_shared(with_images.run, folders, method, strategy, context_parallel_size=2)
    assert largest_difference(found, with_images.run(folders, method)) < 1e-5


def tokens_in_training_passes(base, strategy, size):
    """Return how many tokens went through this rank's embedding, in each pass with gradients."""
    lengths = []
    module = make_module(policy=base, context_parallel_size=size)
    module.configure_model()
    embedding = module.policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, __, output: lengths.append((output.requires_grad, output.shape[1])))
    fit(module, strategy=make_strategy(strategy), devices=int(os.environ.get("WORLD_SIZE", 1)))
    return [length for trains, length in lengths if trains]


@pytest.mark.slow
def test_each_rank_runs_the_model_on_half_of_the_row(base):
    (whole,) = tokens_in_training_passes(base, "single", 1)
    assert launch_shared(tokens_in_training_passes, base, "ddp", 2) == [(whole + 1) // 2]


# Refusals


def refusal_of(base, strategy, *, breaks_backward):
    """Return the error of a run whose exchange is wrong in forward or in backward."""
    exchange = split_packing.all_to_all

    def wrong_exchange(pieces, ranks):
        received = exchange(pieces, ranks)
        return received.detach() + 0 * received if breaks_backward else received.flip(0)

    with pytest.MonkeyPatch.context() as patches, pytest.raises(UsageError) as error:
        patches.setattr(split_packing, "all_to_all", wrong_exchange)
        fit(make_module(policy=base, context_parallel_size=2), strategy=strategy, devices=2)
    return str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize("breaks_backward", [False, True])
def test_the_start_up_check_refuses_a_split_that_is_wrong(base, breaks_backward):
    message = launch_shared(refusal_of, base, "ddp", breaks_backward=breaks_backward)
    assert "cannot split the policy: the output or gradient of split attention is off" in message


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda **size: make_module(policy=make_family("lfm2"), **size), "the policy: its recurrent layers"),
        (lambda **size: make_module(reference=make_family("mamba"), **size), "the reference: its recurrent layers"),
        (lambda **size: make_module(policy=make_model("bloom", vocab_size=16), **size), "another attention function"),
        (lambda **size: make_module(fast_path=False, **size), "`fast_path=False`"),
        (lambda **size: make_stage("pairs", encoder(), **size), "it is an encoder"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_with_the_reason(make, reason):
    with pytest.raises(UsageError, match=reason):
        make(context_parallel_size=2).configure_model()


def test_training_needs_whole_groups_of_devices_and_evaluation_does_not():
    with pytest.raises(UsageError, match=r"`context_parallel_size` is 2, which does not divide the Trainer's 1 device"):
        fit(make_module(context_parallel_size=2))
    split, whole = (
        make_trainer().validate(
            make_stage("sft", context_parallel_size=size),
            datamodule=make_examples("sft", val_examples=PAIRS),
            verbose=False,
        )
        for size in (2, 1)
    )
    assert split == whole


def test_tensor_parallelism_is_refused_before_any_process_starts():
    strategy = ModelParallelStrategy(tensor_parallel_size=2)
    with pytest.raises(UsageError, match=r"`tensor_parallel_size` is 2.*`context_parallel_size`"):
        fit(make_module(), strategy=strategy, devices=1)
