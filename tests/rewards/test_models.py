"""RewardModel and ClassifierReward, compared with a plain forward pass over one text."""

import functools
import string
from dataclasses import replace

import PIL.Image
import pytest
import torch
import transformers
from tokenizers import processors

from lit_rlhf import UsageError
from lit_rlhf.chat.template import template_text
from lit_rlhf.core.images import LazyImage, PlacedImage
from lit_rlhf.rewards import ClassifierReward, Reward, RewardModel
from lit_rlhf.rewards.classifier_input import ClassifierInput
from lit_rlhf.rewards.scorer import Scorer
from tests.rewards.samples import sample, score, totals
from tests.tiny import BOS, EOS, make_model, make_tokenizer, save_model

AUTO_CLASS = transformers.AutoModelForSequenceClassification
REPLIES = ["ok", "a much longer reply than that", "", "no"]
DIALOGUE = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "first"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "second"},
]
MOODS = {"id2label": {0: "SAD", 1: "CALM", 2: "GLAD"}, "num_labels": 3}


def classifier(family="gpt2", **overrides):
    return make_model(family, kind=AUTO_CLASS, **{"num_labels": 1, **overrides}).eval()


def plain_logits(model, ids, **inputs):
    """Return the logits of one text, without a batch or padding."""
    with torch.no_grad():
        return model(torch.tensor([ids]), **inputs).logits[0]


def pair_tokenizer():
    tokenizer = make_tokenizer(chat=False)
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return tokenizer


def read(template, prompt, reply, max_length=None, tokenizer=None):
    """Return the text that a reward model reads."""
    tokenizer = tokenizer or make_tokenizer(adds_bos=True)
    return tokenizer.decode(ClassifierInput(tokenizer, template, max_length)(prompt, reply)["input_ids"])


@pytest.mark.parametrize("pad_token_id", [None, EOS, 5])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_model_with_another_vocabulary_scores_each_text_as_a_plain_forward_pass_does(side, pad_token_id):
    tokenizer = make_tokenizer((string.ascii_lowercase + " <>")[::-1], pad_token=None)
    tokenizer.padding_side = side
    model = classifier(vocab_size=len(tokenizer), pad_token_id=pad_token_id)  # GPT-2 has learned positions.
    expected = [
        plain_logits(model, tokenizer.encode(f"<s><user>hi</s><assistant>{reply}</s>")).item() for reply in REPLIES
    ]
    samples = [sample(reply, [{"role": "user", "content": "hi"}]) for reply in REPLIES]
    assert totals(RewardModel(model.train(), tokenizer=tokenizer), samples) == pytest.approx(expected, abs=1e-5)
    assert model.training  # The forward pass was in eval mode, but the model itself was not changed.
    assert model.config.pad_token_id == pad_token_id


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("family", ["bert", "deberta-v2", "fnet"])  # FNet takes no attention mask.
def test_an_encoder_reads_a_pair_as_in_a_plain_forward_pass(family):
    tokenizer = pair_tokenizer()
    model = classifier(family, intermediate_size=32, pad_token_id=EOS, type_vocab_size=2, pooler_hidden_size=32)
    pairs = [tokenizer(["Q:"], [reply], return_tensors="pt") for reply in REPLIES]
    expected = []
    for pair in pairs:
        logits = plain_logits(model, pair.input_ids[0].tolist(), token_type_ids=pair.token_type_ids)
        expected.append(logits.item())
    assert totals(RewardModel(model, tokenizer=tokenizer), REPLIES) == pytest.approx(expected, abs=1e-5)


def test_texts_of_uneven_length_share_batches_of_the_given_size():
    model = classifier()
    sizes = []
    reward = RewardModel(model, tokenizer=make_tokenizer(), batch_size=3)
    reward(completions=["warm"])
    model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output.logits)))
    reward(completions=REPLIES)
    assert sizes == [3, 1]


def test_running_out_of_memory_names_the_settings_to_lower():
    def exhaust(module, inputs):
        raise torch.OutOfMemoryError

    model = classifier()
    model.register_forward_pre_hook(exhaust)
    with pytest.raises(UsageError, match="`batch_size` or `max_length`"):
        totals(RewardModel(model, tokenizer=make_tokenizer()), REPLIES)


@pytest.mark.parametrize("template", ["chat", "{prompt}{response}", "<s>{prompt}{response}"])
@pytest.mark.parametrize("prompt", ["hi", DIALOGUE])
def test_the_model_reads_exactly_one_bos(template, prompt):
    text = read(template, prompt, "ok")
    assert text.startswith("<s>")
    assert text.count("<s>") == 1


def test_a_text_template_keeps_the_history_and_braces_as_typed():
    assert read("{x} {prompt}|{response}", "{response}", "{prompt}") == "<s>{x} {response}|{prompt}"
    text = read("Human: {prompt}\n\nAssistant: {response}", DIALOGUE[1:], "ok")
    assert text == "<s>Human: first\n\nAssistant: yes\n\nHuman: second\n\nAssistant: ok"


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(14, "<s>H:abcde A:xyz"), (11, "<s>H:de A:xyz"), (9, "<s>H: A:xyz"), (8, "<s>H: A:xy")],
)
def test_the_prompt_is_cut_before_the_reply_and_the_template_never(limit, expected):
    assert read("H:{prompt} A:{response}", "abcde", "xyz", limit) == expected


def test_a_pair_and_a_dialogue_lose_their_oldest_parts_first():
    assert read("pair", "abcde", "xyz", 8, pair_tokenizer()) == "<s>de</s>xyz</s>"
    assert read("chat", DIALOGUE, "ok", 45) == "<s><system>S</s><user>second</s><assistant>ok</s>"
    assert read("chat", DIALOGUE, "ok", 25) == "<s><user>ond</s><assistant>ok</s>"


@pytest.mark.parametrize("family", ["gpt2", "roberta"])
def test_the_default_limit_is_the_models_own(family):
    model = classifier(family, max_position_embeddings=16, pad_token_id=EOS)
    reward = RewardModel(model, tokenizer=make_tokenizer(), template="{prompt}{response}")
    assert reward(prompts=["a" * 99], completions=["ok"]) == reward(prompts=["a" * 14], completions=["ok"])


def test_a_folder_loads_at_setup_silently_with_its_stored_template_and_bins(tmp_path, capfd):
    stored = {"num_labels": 3, "bin_values": [-1, 0, 4], "reward_template": "{response}!"}
    folder = save_model(tmp_path, "gpt2", kind=AUTO_CLASS, **stored)
    capfd.readouterr()
    spec = {"class_path": "lit_rlhf.rewards.RewardModel", "init_args": {"model": folder}}
    scores = totals(spec, ["ok"])
    assert capfd.readouterr() == ("", "")
    assert transformers.utils.logging.is_progress_bar_enabled()
    probabilities = plain_logits(classifier(**stored), make_tokenizer().encode("ok!")).softmax(-1)
    assert scores == pytest.approx([4 * probabilities[2].item() - probabilities[0].item()], abs=1e-5)
    in_16_bits = totals(RewardModel(folder, dtype="bfloat16"), ["ok"])
    assert in_16_bits != scores
    assert in_16_bits == pytest.approx(scores, abs=0.1)
    assert totals(Reward(RewardModel(folder), timeout=30), ["ok"]) == pytest.approx(scores, abs=1e-5)


def test_a_sampled_bin_follows_the_head_and_only_its_own_seed():
    model = classifier(num_labels=3)
    tokenizer = make_tokenizer()
    options = {"tokenizer": tokenizer, "template": "{response}", "bin_values": [0, 1, 2], "batch_size": 500}
    reward = RewardModel(model, bin_score="sample", **options)
    state = torch.get_rng_state()
    drawn = reward(completions=["ok"] * 1000, sample_seeds=range(1000))
    probabilities = plain_logits(model, tokenizer.encode("ok")).softmax(-1).tolist()
    assert [drawn.count(value) / 1000 for value in range(3)] == pytest.approx(probabilities, abs=0.05)
    assert totals(reward, ["ok"] * 20, seeds=range(50, 30, -1)) == drawn[50:30:-1]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("label", ["GLAD", "glad", 2, "2"])
def test_a_fixed_label_gives_its_probability_for_prompt_and_completion(label):
    model = classifier(**MOODS)
    tokenizer = make_tokenizer()
    expected = plain_logits(model, tokenizer.encode("Q:ok")).softmax(-1)[2].item()
    assert totals(ClassifierReward(model, label, tokenizer=tokenizer), ["ok"]) == pytest.approx([expected])


def test_each_prompt_may_name_its_own_label():
    model = classifier(**MOODS)
    tokenizer = make_tokenizer()
    reward = ClassifierReward(model, label_column="mood", output="logit", tokenizer=tokenizer, template="{response}")
    logits = plain_logits(model, tokenizer.encode("ok")).tolist()
    scores = totals(reward, [sample("ok", mood=mood) for mood in ("CALM", 0, None)] + [sample("", mood=0)])
    assert scores[:3] == pytest.approx([logits[1], logits[0], None], abs=1e-5)
    # An empty text has no token to pool, so it is read as one EOS.
    assert scores[3] == pytest.approx(plain_logits(model, [EOS])[0].item(), abs=1e-5)
    with pytest.raises(UsageError, match="`label_column` is 'mood'"):
        totals(reward, [sample("ok", feeling=1)])


def test_independent_labels_get_a_sigmoid():
    model = classifier(problem_type="multi_label_classification", **MOODS)
    tokenizer = make_tokenizer()
    expected = plain_logits(model, tokenizer.encode("Q:ok"))[1].sigmoid().item()
    assert totals(ClassifierReward(model, 1, tokenizer=tokenizer), ["ok"]) == pytest.approx([expected])


def test_a_missing_or_untrained_model_fails_at_setup(tmp_path):
    classifier().save_pretrained(tmp_path / "bare")
    for folder, message in [
        (tmp_path / "misspelt", "Cannot load the reward model .*misspelt"),
        (save_model(tmp_path / "causal"), "not a trained sequence classifier.*score.weight"),
        (tmp_path / "bare", "tokenizer"),
    ]:
        scorer = Scorer(RewardModel(str(folder)))
        with pytest.raises(UsageError, match=message):
            scorer.setup("cpu")


@pytest.mark.parametrize(
    ("reward_class", "settings", "message"),
    [
        (RewardModel, {}, "3 outputs.*ClassifierReward"),
        (RewardModel, {"bin_values": [0, 1]}, "`bin_values` has 2"),
        (RewardModel, {"template": "{completion}"}, "`template`"),
        (RewardModel, {"max_length": 5}, "`max_length` is 5.*template alone"),
        (RewardModel, {"max_length": 999}, "`max_length` is 999.*256 positions"),
        (RewardModel, {"dtype": "int8"}, "`dtype`"),
        (ClassifierReward, {}, "one of `label` and `label_column`"),
        (ClassifierReward, {"label": "HAPPY"}, "no label 'HAPPY'.*GLAD"),
    ],
)
def test_a_setting_that_does_not_fit_the_model_is_named(reward_class, settings, message):
    with pytest.raises(UsageError, match=message):
        reward_class(classifier(**MOODS), tokenizer=make_tokenizer(), **settings).setup("cpu")


def test_a_reward_model_sees_the_tools_of_a_prompt_of_text():
    tokenizer = make_tokenizer()
    tools = [{"type": "function", "function": {"name": "add"}}]
    tokenizer.chat_template = template_text("chatml_tools")
    model = classifier("llama", vocab_size=len(tokenizer), max_position_embeddings=1024)
    dialogue = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}]
    ids = tokenizer.apply_chat_template(dialogue, tools=tools, return_dict=False)
    samples = [sample("ok", "hi", tools=given) for given in (tools, None)]
    offered, bare = totals(RewardModel(model, tokenizer=tokenizer), samples)
    assert offered == pytest.approx(plain_logits(model, ids).item(), abs=1e-5)
    assert offered != bare


@pytest.mark.parametrize("reward_class", [RewardModel, functools.partial(ClassifierReward, label=0)])
def test_a_reply_that_the_model_cannot_read_whole_gets_no_score_and_no_total(reward_class):
    reward = reward_class(classifier(max_position_embeddings=40), tokenizer=make_tokenizer())
    texts = [sample("a" * 50 + ending) for ending in ("thanks", "idiot")] + [sample("ok", "a long prompt " * 9)]
    scores, metrics = score([reward, lambda completions: [1.0] * len(completions)], texts)
    assert [result.total is None for result in scores] == [True, True, False]
    assert metrics[f"reward/{type(reward).__name__}/unscored"] == [1, 1, 0]
    assert "more than the 40 tokens" in str(scores[0].failures)
    assert not scores[0].extras


def test_a_reward_model_that_reads_the_prompt_refuses_its_image():
    shown = sample("a")
    image = PlacedImage(LazyImage.of(PIL.Image.new("RGB", (4, 4))), 0, 1)
    shown = replace(shown, prompt=replace(shown.prompt, images=(image,)))
    with pytest.raises(UsageError, match="images, which RewardModel cannot see"):
        totals(RewardModel(classifier(), tokenizer=make_tokenizer()), [shown])
    assert totals(RewardModel(classifier(), tokenizer=make_tokenizer(), template="{response}"), [shown]) != [None]


def test_a_class_label_counts_by_its_name_where_the_classifier_has_it():
    reward = ClassifierReward(classifier(**MOODS), label_column="mood", tokenizer=make_tokenizer())
    by_name, by_index, expected = totals(
        reward, [sample("a", mood=0, mood_name="glad"), sample("a", mood=2, mood_name="pos"), sample("a", mood="GLAD")]
    )
    assert by_name == pytest.approx(expected) == by_index
