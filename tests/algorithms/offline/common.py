"""Each offline stage on a tiny model, with examples of uneven length."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rlhf import DPO, KTO, SFT, ExampleDataModule, RewardModeling
from tests.runs import make_trainer, sgd
from tests.tiny import make_model, make_tokenizer

CLASSIFIER = transformers.AutoModelForSequenceClassification
TOKENIZER = make_tokenizer()
WORDS = ["a", "be", "sea", "deer", "eagle", "falcon", "gazelle"]
DIALOGUES = [
    {
        "messages": [
            {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, turns, strict=False)
        ]
    }
    for turns in ([WORDS[i], WORDS[-i], "and?", WORDS[i - 2]][: 2 + 2 * (i % 2)] for i in range(7))
]
PAIRS = [{"prompt": f"{word}?", "chosen": WORDS[i - 1], "rejected": WORDS[i - 3] * 2} for i, word in enumerate(WORDS)]
LABELLED = [{"text": word, "label": ["short", 1, "2"][i % 3]} for i, word in enumerate(WORDS)]
RATED = [{"prompt": f"{word}?", "completion": WORDS[i - 2], "label": i % 3 > 0} for i, word in enumerate(WORDS)]
SCORED = [{"prompt": "say", "completion": word, "score": len(word) / 4} for word in WORDS]


def classifier(outputs=1, family="llama", **overrides):
    return make_model(family, kind=CLASSIFIER, num_labels=outputs, **overrides)


def encoder(outputs=1):
    return classifier(outputs, "distilbert", hidden_dim=48, pad_token_id=0)


# The module, its model, its options and its examples.
STAGES = {
    "sft": (SFT, make_model, {}, DIALOGUES),
    "dpo": (DPO, make_model, {"beta": 0.5}, PAIRS),
    "kto": (KTO, make_model, {"beta": 0.5}, RATED),
    "pairs": (RewardModeling, classifier, {}, PAIRS),
    "labels": (RewardModeling, lambda: encoder(3), {"labels": ["short", "middle", "long"]}, LABELLED),
    "bins": (RewardModeling, lambda: classifier(3), {"bin_values": [0.0, 1.0, 1.9]}, SCORED),
}


def make_stage(name, policy=None, **options):
    algorithm, make_policy, stage_options, _ = STAGES[name]
    defaults = {"seed": 0, "optimizer": sgd}
    if not isinstance(policy, str):
        defaults["tokenizer"] = make_tokenizer()
    if policy is None:
        policy = make_policy()
    return algorithm(policy, **defaults | stage_options | options)


def make_examples(name, **options):
    return ExampleDataModule(**{"examples": STAGES[name][3], "examples_per_step": 3, **options})


def train(module, data, ckpt_path=None, **options):
    trainer = make_trainer(**options)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return trainer


def assert_same_weights(first, second, atol=0.0):
    torch.testing.assert_close(dict(first.state_dict()), dict(second.state_dict()), rtol=0, atol=atol)


def saving(folder):
    """Return the Trainer options that save a checkpoint after every step."""
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    return {"callbacks": [saver], "enable_checkpointing": True}


def ids_of(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def reply_logprobs(model, context, reply):
    start = len(ids_of(context))
    ids = torch.tensor(ids_of(context + reply + "</s>"))
    return -F.cross_entropy(model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none")


def check_step(name, model, plain_loss, rows=None, shuffle=True, **options):
    """Check that one step of a stage gives the loss and the weights that `plain_loss` does."""
    plain = copy.deepcopy(model).eval()
    module = make_stage(name, model, **options)
    data = make_examples(name, examples=rows or STAGES[name][3], examples_per_step=7, shuffle=shuffle)
    trainer = train(module, data, accumulate_grad_batches=2)
    loss = plain_loss(plain)
    loss.backward()
    sgd(plain.parameters()).step()
    assert float(trainer.callback_metrics["loss/mean"]) == pytest.approx(loss.item(), abs=1e-5)
    assert_same_weights(model, plain, atol=2e-6)
    return module, trainer.callback_metrics
