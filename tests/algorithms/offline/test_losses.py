"""One SGD step of each stage against the same loss in plain PyTorch, one text at a time."""

import pytest
import torch
import torch.nn.functional as F

from lit_rlhf import RewardModeling
from lit_rlhf.models.packing import Packing
from tests.algorithms.offline.common import (
    DIALOGUES,
    PAIRS,
    SCORED,
    STAGES,
    TOKENIZER,
    WORDS,
    assert_same_weights,
    check_step,
    classifier,
    encoder,
    ids_of,
    make_examples,
    make_stage,
    reply_logprobs,
    train,
)
from tests.runs import make_trainer
from tests.tiny import make_model, make_tokenizer


def logits_of(model, text):
    return model(torch.tensor([ids_of(text)])).logits[0]


@pytest.mark.parametrize("fast_path", [True, False])
def test_sft_learns_the_assistants_turns_only(fast_path):
    def loss(model):
        logprobs = []
        for row in DIALOGUES:
            for index in range(1, len(row["messages"]), 2):
                context = TOKENIZER.apply_chat_template(
                    row["messages"][:index], tokenize=False, add_generation_prompt=True
                )
                logprobs.append(reply_logprobs(model, context, row["messages"][index]["content"]))
        return -torch.cat(logprobs).mean()

    module, _ = check_step("sft", make_model(), loss, fast_path=fast_path)
    assert module.policy.fast == fast_path


def test_dpo():
    reference = make_model(seed=1)

    def reward(model, row, side):
        ours, theirs = (reply_logprobs(each, row["prompt"], row[side]).sum() for each in (model, reference))
        return 0.5 * (ours - theirs.detach())

    def loss(model):
        return -F.logsigmoid(
            torch.stack([reward(model, r, "chosen") - reward(model, r, "rejected") for r in PAIRS])
        ).mean()

    check_step("dpo", make_model(), loss, reference=reference)


@pytest.mark.parametrize(
    ("make", "template", "packed"),
    [
        (classifier, "Q: {prompt} A: {response}", True),
        (classifier, "{response}", True),  # the two texts share no start
        (lambda: classifier(pad_token_id=0), "{prompt}{response}</s>", True),  # the head reads the token before
        (lambda: classifier(family="gpt2"), "{prompt}{response}</s>", True),
        (lambda: classifier(family="bloom"), "{prompt}{response}</s>", False),
        (encoder, "{prompt}{response}", False),
    ],
)
def test_bradley_terry(make, template, packed):
    margins = []

    def loss(model):
        for row in PAIRS:
            texts = (template.format(prompt=row["prompt"], response=row[side]) for side in ("chosen", "rejected"))
            chosen, rejected = (logits_of(model, text)[0] for text in texts)
            margins.append(chosen - rejected)
        return -F.logsigmoid(torch.stack(margins)).mean()

    module, metrics = check_step("pairs", make(), loss, template=template)
    assert module.policy.fast == packed
    assert float(metrics["reward/accuracy"]) == pytest.approx(sum(bool(margin > 0) for margin in margins) / 7)


def test_an_encoder_gets_the_token_types_of_a_sentence_pair():
    tokenizer = make_tokenizer(chat=False)
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]

    def loss(model):
        def score(row, side):
            inputs = tokenizer(row["prompt"], row[side], return_tensors="pt")
            assert inputs["token_type_ids"].any()
            return model(**inputs).logits[0, 0]

        return -F.logsigmoid(torch.stack([score(row, "chosen") - score(row, "rejected") for row in PAIRS])).mean()

    check_step("pairs", classifier(family="bert", intermediate_size=48, pad_token_id=0), loss, tokenizer=tokenizer)


def test_class_labels_by_name_or_index():
    def loss(model):
        return F.cross_entropy(torch.stack([logits_of(model, word) for word in WORDS]), torch.arange(7) % 3)

    check_step("labels", encoder(3), loss)


def test_a_score_counts_as_its_nearest_bin():
    def loss(model):
        logits = torch.stack([logits_of(model, f"say: {row['completion']}") for row in SCORED])
        return F.cross_entropy(logits, torch.tensor([0, 0, 1, 1, 1, 2, 2]))

    check_step("bins", classifier(3), loss, template="{prompt}: {response}")


@pytest.mark.parametrize("name", STAGES)
def test_accumulation_changes_no_result(name):
    """Five slots for three examples, and then for one: most get a filler."""
    whole = make_stage(name)
    cut = make_stage(name)
    metrics = [
        train(module, make_examples(name, val_examples=STAGES[name][3]), accumulate_grad_batches=count).callback_metrics
        for module, count in ((whole, 1), (cut, 5))
    ]
    assert_same_weights(whole, cut, atol=2e-6)
    assert "val/loss/mean" in metrics[0]
    torch.testing.assert_close(metrics[0], metrics[1], rtol=1e-4, atol=1e-5)


def test_validation_and_test_are_means_over_all_examples():
    module = make_stage("pairs")
    val = make_trainer().validate(module, make_examples("pairs", val_examples=PAIRS), verbose=False)[0]
    test = make_trainer().test(module, make_examples("pairs", test_examples=PAIRS, examples_per_step=7), verbose=False)
    assert {name.replace("val/", "test/"): value for name, value in val.items()} == pytest.approx(test[0], abs=1e-6)


@pytest.mark.parametrize(("name", "options"), [("dpo", {}), ("pairs", {"template": "{prompt}{response}"})])
def test_a_pair_reads_its_prompt_once(name, options):
    rows = [{"prompt": "x" * 100, "chosen": "yes", "rejected": "no"}]
    data = make_examples(name, examples=rows)
    train(make_stage(name, **options), data)
    (batch,) = data.train_dataloader()
    assert Packing(batch, torch.device("cpu")).ids.shape == (1, 100 + len("yes") + len("no"))


@pytest.mark.parametrize(("chosen", "rejected"), [(1.0, 1.0), (torch.nan, 1.0), (1.0, torch.nan)])
def test_a_pair_that_ties_or_has_no_score_is_not_won(chosen, rejected):
    class Fixed(RewardModeling):
        def training_step(self, batch, batch_idx):
            return self.preference_loss(batch, torch.tensor([chosen, rejected, 2.0, 1.0]))

    data = make_examples("pairs", val_examples=PAIRS[:2])
    (metrics,) = make_trainer().validate(Fixed(classifier(), tokenizer=TOKENIZER), datamodule=data, verbose=False)
    assert metrics["val/reward/accuracy"] == 0.5
