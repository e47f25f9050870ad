"""`ExampleDataModule` serves, splits and limits its examples, and refuses bad input."""

import pytest

from lit_rlhf import UsageError
from lit_rlhf.tasks import new_model
from tests.algorithms.offline.common import LABELLED, PAIRS, classifier, make_examples, make_stage, train
from tests.runs import make_data, make_module
from tests.tiny import make_model


def prompts_of(loader):
    return [tuple(batch.prompts[group]) for batch in loader for group in batch.groups[::2]]


def test_an_epoch_serves_each_example_once_in_a_new_order():
    orders = []
    for epochs in (1, 2):
        data = make_examples("dpo")
        train(make_stage("dpo"), data, max_epochs=epochs)
        orders.append(prompts_of(data.train_dataloader()))
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(set(orders[1]))
    assert len(orders[0]) == len(PAIRS)


def test_val_share_keeps_the_pairs_of_a_prompt_on_one_side():
    data = make_examples("dpo", examples=PAIRS + [{**row, "rejected": "no"} for row in PAIRS], val_share=0.4)
    train(make_stage("dpo"), data)
    trained = prompts_of(data.train_dataloader())
    held_out = prompts_of(data.val_dataloader())
    assert len(trained) + len(held_out) == 14
    assert held_out and not set(trained) & set(held_out)


@pytest.mark.parametrize(("overlong", "count"), [("drop", 7), ("cut", 8)])
@pytest.mark.parametrize("name", ["dpo", "pairs"])
def test_examples_longer_than_the_context(name, overlong, count):
    rows = [*PAIRS, {"prompt": "x" * 300, "chosen": "yes", "rejected": "no"}]
    data = make_examples(name, examples=rows, overlong=overlong, examples_per_step=8)
    train(make_stage(name), data)
    (batch,) = data.train_dataloader()
    assert len(batch) == 2 * count
    assert max(len(batch.prompts[g]) + n for g, n in zip(batch.groups, batch.lengths, strict=True)) <= 257


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (make_stage("sft"), make_data()), "ExampleDataModule"),
        (lambda: (make_module(), make_examples("sft")), "ExperienceDataModule"),
        (lambda: (make_stage("sft"), make_examples("sft", examples=None)), "nothing to train on"),
        (lambda: (make_stage("sft", make_model(vocab_size=16)), make_examples("sft")), "has 16 tokens"),
        (lambda: (make_stage("dpo"), make_examples("dpo", val_share=1e-9)), "holds out no example"),
        (lambda: (make_stage("dpo"), make_examples("labels")), "`chosen` and `rejected`"),
        (lambda: (make_stage("sft"), make_examples("sft", template="Answer:")), "must hold {prompt}"),
        (lambda: make_stage("dpo", beta=0), "`beta`"),
        (lambda: make_stage("bins", labels=["a", "b"]), "not both"),
        (lambda: make_stage("labels", labels=["a", "a"]), "all different"),
        (lambda: (make_stage("pairs", make_model()), make_examples("pairs")), "sequence classifier"),
        (lambda: (make_stage("pairs", classifier(2)), make_examples("pairs")), "1 output"),
        (lambda: (make_stage("pairs"), make_examples("pairs", max_tokens=30)), "`overlong`"),
        (lambda: (make_stage("pairs"), make_examples("pairs", template="Q: {prompt}")), "its own `template`"),
        (lambda: (make_stage("labels", labels=list("abc")), make_examples("labels")), "no label 'short'"),
        (lambda: (make_stage("bins"), make_examples("bins", examples=LABELLED)), "finite number"),
        (lambda: new_model("unused", hidden_size=20), "multiple of 16"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(UsageError, match=message):
        train(*make())
