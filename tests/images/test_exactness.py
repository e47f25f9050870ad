"""Log-probs and gradients with images equal those of the stock model, given the pixels by its own processor."""

import os
from itertools import chain

import pytest
import torch

from lit_rlhf import (
    DPO,
    GRPO,
    KTO,
    SFT,
    ExampleDataModule,
    Experience,
    ExperienceDataModule,
    Sampling,
    UsageError,
    Vision,
)
from lit_rlhf.generation.fallback import LOOPS
from lit_rlhf.models import splicing
from lit_rlhf.tasks import Shapes
from tests.images.common import (
    EXACT,
    MESSAGES,
    ROWS,
    load_processor,
    load_stock,
    picture,
    question,
    stock_inputs,
    stock_logprobs,
)
from tests.runs import fit, make_module

TOLERANCE = 2e-5


def sampled(folder, *, loop=None, **options):
    """Return a module and a round of its samples. A `loop` replaces the one that the start-up checks chose."""
    module = make_module(GRPO, folder, **options)
    module.build()
    prompts = ExperienceDataModule().render(ROWS, module.tokenizer, room=None, processor=module.networks.processor)
    module.verify_fast_paths()
    if loop is not None:
        module.sampler.loop = loop
    return module, module.roll_out(prompts, key=("test",), scored=False).groups


def assert_as_stock(folder, module, groups):
    """Check that the sampler, the policy and the reference all give the stock model's log-probs."""
    model = load_stock(folder)
    processor = load_processor(folder)
    batch = Experience.from_samples(groups)
    with torch.no_grad():
        policy_logprobs = module.policy(batch).logprobs.split(batch.lengths.tolist())
        reference_logprobs = module.reference(batch).logprobs.split(batch.lengths.tolist())
    compared = 0
    for row, sample in enumerate(chain.from_iterable(groups)):
        inputs = stock_inputs(processor, MESSAGES[sample.prompt.columns["number"]])
        assert sample.prompt.ids == inputs["input_ids"][0].tolist()
        if model.config.image_token_id in sample.episode.ids:
            continue  # the stock model fails on a placeholder without an image
        expected = stock_logprobs(model, inputs, sample.episode.ids).detach()
        for actual in (torch.tensor(sample.episode.logprobs), policy_logprobs[row], reference_logprobs[row]):
            torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE)
        compared += 1
    assert compared > len(batch) // 2


@pytest.mark.parametrize(
    ("family", "build"),
    [
        *((family, "kernels") for family in [*EXACT, "qwen3_5", "llava"]),
        *((family, "no_kernels") for family in EXACT[2:]),
    ],
)
@pytest.mark.lengthy
def test_sampled_and_trained_logprobs_on_the_fast_path(vlm, family, build, request):
    request.getfixturevalue(build)
    module, groups = sampled(vlm(family))
    assert module.policy.fast
    assert module.sampler.loop is None
    assert_as_stock(vlm(family), module, groups)


@pytest.mark.parametrize("loop", [LOOPS[0], LOOPS[-1]])
@pytest.mark.parametrize("family", EXACT)
@pytest.mark.lengthy
def test_sampled_and_trained_logprobs_on_the_fallback(vlm, family, loop):
    module, groups = sampled(vlm(family), fast_path=False, loop=loop)
    assert_as_stock(vlm(family), module, groups)


@pytest.mark.parametrize("family", EXACT)
def test_these_models_look_at_the_image(vlm, family):
    model = load_stock(vlm(family))
    processor = load_processor(vlm(family))
    one = stock_logprobs(model, stock_inputs(processor, [question(picture(0), "a")]), [5, 6])
    other = stock_logprobs(model, stock_inputs(processor, [question(picture(1), "a")]), [5, 6])
    assert (one - other).abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("family", EXACT)
@pytest.mark.lengthy
def test_the_gradient_of_sft_reaches_the_tower_as_in_the_stock_model(vlm, family, fast_path):
    rows = [{"prompt": messages, "completion": "ab"} for messages in MESSAGES]
    module = SFT(vlm(family), vision=Vision(train=True), fast_path=fast_path, gradient_checkpointing=fast_path)
    (actual,) = fit(module, ExampleDataModule(rows, examples_per_step=4), accumulate_grad_batches=4).gradients
    model = load_stock(vlm(family))
    processor = load_processor(vlm(family))
    ids = processor.tokenizer.encode("ab</s>")
    logprobs = [stock_logprobs(model, stock_inputs(processor, messages), ids) for messages in MESSAGES]
    (-torch.cat(logprobs).mean()).backward()
    expected = {f"policy.model.{name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert any("vis" in name and gradient.abs().max() > 1e-3 for name, gradient in expected.items())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=TOLERANCE)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_sft_learns_every_turn_of_a_dialogue_whose_later_turn_has_an_image(vlm, family):
    dialogue = [*MESSAGES[3], question("so", role="assistant")]
    recorder = fit(SFT(vlm(family)), ExampleDataModule([{"messages": dialogue}]))
    model = load_stock(vlm(family))
    processor = load_processor(vlm(family))
    logprobs = []
    for history, reply in [(dialogue[:1], "yes</s>"), (dialogue[:3], "so</s>")]:
        logprobs.append(stock_logprobs(model, stock_inputs(processor, history), processor.tokenizer.encode(reply)))
    (-torch.cat(logprobs).mean()).backward()
    expected = {f"policy.model.{name}": p.grad for name, p in model.named_parameters()}
    assert not any("vis" in name for name in recorder.gradients[0])
    for name, gradient in recorder.gradients[0].items():
        torch.testing.assert_close(gradient, expected[name], rtol=1e-3, atol=TOLERANCE)


def test_ktos_reference_point_pairs_each_prompt_and_its_images_with_the_next_reply(vlm):
    folders = [vlm("qwen2_5_vl"), vlm("qwen2_5_vl", seed=1)]
    replies = ["ab", "c", "de", "f"]
    rows = [
        {"prompt": asked, "completion": reply, "label": True} for asked, reply in zip(MESSAGES, replies, strict=True)
    ]
    processor = load_processor(folders[0])
    models = [load_stock(folder) for folder in folders]
    points = []
    for asked, reply in zip(MESSAGES, replies[1:] + replies[:1], strict=True):
        ids = processor.tokenizer.encode(reply + "</s>")
        first, second = (stock_logprobs(model, stock_inputs(processor, asked), ids).sum().item() for model in models)
        points.append(first - second)
    if sum(points) <= 0:
        folders.reverse()  # a negative reference point would be clamped to 0
    policy, reference = folders
    (metrics,) = fit(KTO(policy, reference=reference), ExampleDataModule(rows, shuffle=False)).metrics
    assert metrics["kl/reference_point"] == pytest.approx(abs(sum(points)) / 4, abs=TOLERANCE)


def test_dpo_against_a_reference_with_a_tower_of_its_own(vlm):
    folders = [vlm("qwen2_5_vl"), vlm("qwen2_5_vl", seed=1)]
    rows = [{"prompt": messages, "chosen": "ab", "rejected": "c"} for messages in MESSAGES]
    (metrics,) = fit(DPO(folders[0], reference=folders[1], beta=0.5), ExampleDataModule(rows)).metrics
    processor = load_processor(folders[0])
    policy = load_stock(folders[0])
    reference = load_stock(folders[1])

    def log_ratio(messages, reply):
        inputs = stock_inputs(processor, messages)
        ids = processor.tokenizer.encode(reply)
        return stock_logprobs(policy, inputs, ids).sum() - stock_logprobs(reference, inputs, ids).sum()

    losses = []
    for messages in MESSAGES:
        margin = log_ratio(messages, "ab</s>") - log_ratio(messages, "c</s>")
        losses.append(-torch.nn.functional.logsigmoid(0.5 * margin).item())
    assert metrics["loss/mean"] == pytest.approx(sum(losses) / 4, abs=TOLERANCE)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("family", EXACT)
@pytest.mark.lengthy
def test_a_sampled_placeholder_is_a_token_like_any_other(vlm, family, fast_path):
    model = load_stock(vlm(family))
    slot = model.config.image_token_id
    head = model.get_output_embeddings()
    head.bias = torch.nn.Parameter(torch.zeros(head.out_features).index_fill(0, torch.tensor(slot), 4))
    options = {"tokenizer": load_processor(vlm(family)).tokenizer, "sampling": Sampling(max_new_tokens=5)}
    recorder = fit(
        make_module(GRPO, model, fast_path=fast_path, **options), ExperienceDataModule(ROWS, prompts_per_round=4)
    )
    assert (recorder.rounds[0].ids == slot).float().mean() > 0.2
    assert recorder.metrics[0]["policy/sampler_gap"] < TOLERANCE


@pytest.mark.parametrize(
    ("family", "method", "broken", "named"),
    [
        ("qwen2_5_vl", "positions", lambda self, places: places.expand(3, *self._shape), "position_ids"),
        ("qwen3_vl", "added_to", lambda self, text, inputs: inputs, "inputs_embeds"),
        ("gemma3", "keywords", lambda self: {}, "attention_mask"),
    ],
)
def test_the_check_refuses_images_that_reach_the_model_in_another_way(vlm, monkeypatch, family, method, broken, named):
    monkeypatch.setattr(splicing.Splice, method, broken)
    with pytest.raises(UsageError, match=f"The policy cannot be given images.*{named}"):
        sampled(vlm(family))


def test_the_check_rejects_a_fast_path_that_is_wrong_only_on_images(vlm, monkeypatch):
    monkeypatch.setattr(splicing.Splice, "blocks", lambda self, layer: [])
    module, groups = sampled(vlm("gemma3"))
    assert not module.policy.fast
    assert_as_stock(vlm("gemma3"), module, groups)


def test_the_check_rejects_an_engine_that_is_wrong_only_on_images(vlm, monkeypatch):
    monkeypatch.setattr("lit_rlhf.generation.engine._note_shifts", lambda batch, splice: None)
    module, groups = sampled(vlm("qwen2_5_vl"))
    assert module.policy.fast
    assert module.sampler.loop is not None
    assert_as_stock(vlm("qwen2_5_vl"), module, groups)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("LIT_RLHF_TEST_VLM"), reason="LIT_RLHF_TEST_VLM names a model to download")
def test_a_real_model():
    name = os.environ["LIT_RLHF_TEST_VLM"]
    image = Shapes()[3]["image"].resize((1024, 256))
    messages = [question("See ", image, " and describe it.")]
    module = make_module(GRPO, name, group_size=2, kl_coef=0)
    module.build()
    prompts = ExperienceDataModule().render(
        [messages], module.tokenizer, room=None, processor=module.networks.processor
    )
    (group,) = module.roll_out(prompts, key=(), scored=False).groups
    inputs = stock_inputs(load_processor(name), messages)
    sample = group[1]
    with torch.no_grad():
        expected = stock_logprobs(load_stock(name), inputs, sample.episode.ids)
        trained = module.policy(Experience.from_samples([group])).logprobs[-len(expected) :]
    gaps = [float((actual - expected).abs().max()) for actual in (torch.tensor(sample.episode.logprobs), trained)]
    print(f"{len(sample.prompt.ids)} tokens, {sample.text!r}: sampled and trained differ by {gaps}")
    assert module.policy.fast
    assert sample.prompt.ids == inputs["input_ids"][0].tolist()
    assert max(gaps) < 1e-3
