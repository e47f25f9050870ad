from functools import partial

import pytest

from lit_rlhf import Episode, OnlineDPO, UsageError
from tests.algorithms.common import Scripted, Witness, check_against_plain, completions_of
from tests.algorithms.plain import PlainOnlineDPO
from tests.runs import fit, make_data, make_module, never_ties
from tests.tiny import EOS, make_model


def check(options=None, extra=None, **settings):
    plain_kind = partial(PlainOnlineDPO, pair_options=options or {})
    extra = (options or {}) | (extra or {})
    return check_against_plain(OnlineDPO, plain_kind=plain_kind, extra=extra, **settings)


@pytest.mark.parametrize(
    "options",
    [{"beta": 0.5}, {"loss": "ipo", "beta": 2.0, "length_normalized": True}, {"loss": "orpo", "label_smoothing": 0.1}],
    ids=str,
)
def test_the_gradient_is_dpos_on_each_groups_best_and_worst(options):
    reference = {}
    if options.get("loss") != "orpo":
        reference["reference"] = make_model(vocab_size=16, seed=1)
    module, run, _ = check(options, rounds=2, lr=0.03, **reference)
    assert len(run.rounds[0]) == 6 and (module.reference is None) == (not reference)
    assert 0 <= run.metrics[0]["pair/accuracy"] <= 1


def test_a_pair_stays_whole_when_a_round_is_cut_into_steps():
    check({"beta": 0.5}, updates=2, rounds=2, reference_refresh=1, entropy_coef=0.2)


def test_ties_unscored_and_truncated_completions_make_no_pair_and_a_tools_tokens_do_not_count():
    def first_token(completion_ids):
        return [None if ids[0] == 15 else float(ids[0]) for ids in completion_ids]

    with_reply = Episode(ids=[9, 3, 4, 5, EOS], chosen=[True, False, False, True, True])
    groups = (
        [[15, EOS], [14, 4], with_reply, [6, 7, EOS]],
        [[5, EOS], [5, 6, EOS], [15, EOS], [3, 3]],
        [[4, EOS], [8, EOS]] * 2,
    )
    sampler = Scripted(*(each for group in groups for each in group))
    _, run, plain = check({"beta": 0.5}, {"sampler": sampler}, reward=first_token, mask_truncated=True)
    pairs = completions_of(run.rounds[0])
    assert (pairs[:2], pairs[4:], plain.bites["tied"]) == ([with_reply.ids, [6, 7, EOS]], [[8, EOS], [4, EOS]], 1)


def test_a_round_of_zero_variance_groups_reads_no_completion_in_the_update():
    witness = Witness()
    run = fit(make_module(OnlineDPO, reward=lambda completions: [1.0] * len(completions)), callbacks=[witness])
    assert witness.steps == {0: []} and not any(each.any() for step in run.gradients for each in step.values())


def test_what_cannot_give_pairs_is_refused():
    with pytest.raises(UsageError, match="at least 2"):
        OnlineDPO("model", never_ties, group_size=1)
    with pytest.raises(UsageError, match="each prompt gives one pair"):
        fit(make_module(OnlineDPO), make_data(updates_per_round=4))
