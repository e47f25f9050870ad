"""DPO's losses and KTO, against their formulas in plain PyTorch."""

import pytest
import torch

from lit_rlhf import DPO, KTO, UsageError
from lit_rlhf.data.examples import ExampleReader
from tests.algorithms.offline.common import (
    PAIRS,
    RATED,
    TOKENIZER,
    assert_same_weights,
    check_step,
    ids_of,
    make_examples,
    make_stage,
    reply_logprobs,
    train,
)
from tests.algorithms.plain import pair_loss
from tests.runs import make_trainer
from tests.tiny import make_model


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.2, "sft_coef": 0.3},
        {"length_normalized": True},
        {"loss": "hinge"},
        {"loss": "hinge", "label_smoothing": 0.2},
        {"loss": "ipo", "length_normalized": True, "label_smoothing": 0.1},
        {"loss": "simpo", "beta": 2.0, "simpo_gamma": 0.8, "label_smoothing": 0.1},
        {"loss": "orpo"},
        {"loss": "orpo", "sft_coef": 0.0, "label_smoothing": 0.1},
        {"loss": "cpo", "beta": 0.1},
        {"loss": {"sigmoid": 0.8, "orpo": 0.2}},
        {"loss": {"sigmoid": 0.8, "bco_pair": 0.2, "simpo": 0.5}, "sft_coef": 1.0},
    ],
    ids=str,
)
def test_each_loss_of_dpo(options):
    reference = make_model(seed=1)
    each = []

    def loss(model):
        for row in PAIRS:
            sides = ("chosen", "rejected")
            logprobs = [reply_logprobs(by, row["prompt"], row[side]) for by in (model, reference) for side in sides]
            each.append(pair_loss(*logprobs, **{"beta": 0.5, **options}))
        return torch.stack(each).mean()

    is_free = options.get("loss") in ("simpo", "orpo", "cpo")
    module, _ = check_step("dpo", make_model(), loss, reference=None if is_free else reference, **options)
    assert (module.reference is None) == is_free
    if options == {"loss": "hinge"}:
        assert 0 < sum(float(value.detach()) == 0 for value in each) < len(PAIRS)


def test_ipo_is_the_papers_squared_error_of_summed_log_ratios():
    module = make_stage("dpo", loss="ipo", reference=make_model(seed=1), beta=0.25)
    (found,) = make_trainer().validate(module, datamodule=make_examples("dpo", val_examples=PAIRS[:1]), verbose=False)
    chosen, rejected = (
        sum(
            sign * reply_logprobs(make_model(seed=seed), "a?", PAIRS[0][side]).sum() for seed, sign in ((0, 1), (1, -1))
        )
        for side in ("chosen", "rejected")
    )
    assert found["val/loss/mean"] == pytest.approx((chosen - rejected - 2).square().item(), rel=1e-4)


@pytest.mark.parametrize("loss", ["orpo", "ipo"])
def test_a_slot_without_a_pair_changes_nothing(loss):
    modules = [make_stage("dpo", loss=loss, length_normalized=True) for _ in range(2)]
    for module, count in zip(modules, (1, 5), strict=True):
        train(module, make_examples("dpo"), accumulate_grad_batches=count)
    assert_same_weights(*modules, atol=1e-5)


def log_ratio(model, reference, prompt, reply, room=None):
    ours, theirs = (reply_logprobs(each, prompt, reply)[:room].sum() for each in (model, reference))
    return ours - theirs.detach()


@pytest.mark.parametrize(
    ("seeds", "is_positive", "context"), [((1, 0), True, 256), ((0, 1), False, 256), ((1, 0), True, 14)]
)
def test_kto(seeds, is_positive, context):
    policy, reference = (make_model(seed=seed, max_position_embeddings=context) for seed in seeds)
    rows = [RATED[at] for at in (6, 0, 5, 1, 2, 3, 4)]
    points = []

    def loss(model):
        shifted = zip(rows, rows[1:] + rows[:1], strict=True)
        rooms = [(a["prompt"], b["completion"], context - len(ids_of(a["prompt"]))) for a, b in shifted]
        assert any(len(reply) >= room for _, reply, room in rooms) == (context == 14)
        points.append(sum(log_ratio(model, reference, *each).item() for each in rooms) / len(rows))
        point = max(0.0, points[0])
        losses = []
        for row in rows:
            reward = log_ratio(model, reference, row["prompt"], row["completion"])
            if row["label"]:
                weight = 1.5
                gain = reward - point
            else:
                weight = 0.7
                gain = point - reward
            losses.append(weight - weight * torch.sigmoid(0.5 * gain))
        return torch.stack(losses).mean()

    options = {"reference": reference, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    _, metrics = check_step("kto", policy, loss, rows, shuffle=False, **options)
    if is_positive:
        assert points[0] > 0.1
    else:
        assert points[0] < -0.1
    assert float(metrics["kl/reference_point"]) == pytest.approx(max(0.0, points[0]), abs=1e-5)


def test_kto_counts_no_token_of_a_reply_that_the_assistant_did_not_write():
    reference = make_model(seed=1)
    roles = ["user", "assistant", "user", "assistant"]
    turns = [{"role": role, "content": text} for role, text in zip(roles, ["q", "a", "and?", "b"], strict=True)]

    def loss(model):
        asked = (TOKENIZER.apply_chat_template(turns[:at], tokenize=False, add_generation_prompt=True) for at in (1, 3))
        reward = sum(log_ratio(model, reference, prompt, reply) for prompt, reply in zip(asked, "ab", strict=True))
        return torch.sigmoid(-0.5 * reward)  # a step of one example has no reference point

    check_step(
        "kto", make_model(), loss, [{"prompt": turns[:1], "completion": turns[1:], "label": 1}], reference=reference
    )


def test_kto_is_the_same_under_any_accumulation_and_moves_each_kind_its_way():
    modules = [make_stage("kto") for _ in range(2)]
    for module, count in zip(modules, (1, 4), strict=True):
        data = make_examples("kto", val_examples=RATED)
        metrics = train(module, data, accumulate_grad_batches=count, max_epochs=3).callback_metrics
    assert_same_weights(*modules, atol=1e-5)
    assert metrics["val/reward/chosen"] > 0.3 and metrics["val/reward/rejected"] < -0.3


def read(data, **options):
    lines = []
    rated = ExampleReader(TOKENIZER, report=lines.append, **options).rated(data)
    return [(TOKENIZER.decode(each.prompt_ids), TOKENIZER.decode(each.ids), each.desirable) for each in rated], lines


def test_labels_are_read_as_people_write_them(tmp_path):
    labels = ["True", "FALSE", " yes", "no", "1", "0", "1.0", "0.0"]
    rows = "".join(f"q,a,{label}\r\n" for label in [*labels, ""])
    (tmp_path / "rows.csv").write_text("Prompt,Completion,Label\r\n" + rows, "utf-8-sig")
    found, (line,) = read(str(tmp_path / "rows.csv"))
    assert found == [("q", "a</s>", at % 2 == 0) for at in range(8)]
    assert "1 dropped for lack of a `label`" in line


def test_a_dialogue_is_judged_by_its_last_reply_and_a_pair_gives_one_of_each():
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    (found,), _ = read([{"messages": turns, "good": False}], answer_column="good")
    assert found == ("<s><user>a</s><assistant>b</s><user>c</s><assistant>", "d</s>", False)
    assert read([{"instruction": "q", "input": "", "output": "y", "kto_tag": True}])[0][0][1:] == ("y</s>", True)
    assert read([{"prompt": "q", "chosen": "y", "rejected": "n"}])[0] == [("q", "y</s>", True), ("q", "n</s>", False)]


@pytest.mark.parametrize("label", [0.5, "maybe", 2, -1, [True]])
def test_any_other_label_is_refused_with_its_row(label):
    with pytest.raises(UsageError, match=r"index 1.*must be true or false"):
        read([RATED[0], RATED[1] | {"label": label}])


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        (DPO, {"loss": "dpo"}, "choose one of sigmoid"),
        (DPO, {"loss": ["ipo", "hinge"]}, "a dict with a weight"),
        (DPO, {"loss": {}}, "empty"),
        (DPO, {"loss": {"ipo": -1}}, "loss.ipo"),
        (DPO, {"loss": "simpo", "reference": "other"}, "no use for a reference"),
        (DPO, {"label_smoothing": 0.5}, "below 0.5"),
        (KTO, {"undesirable_weight": -1}, "undesirable_weight"),
    ],
)
def test_a_bad_option_is_named(kind, options, named):
    with pytest.raises(UsageError, match=named):
        kind("model", **options)
