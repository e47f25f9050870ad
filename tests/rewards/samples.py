"""Samples and scoring in one line each."""

import json
import os
from pathlib import Path

import pytest

from lit_rlhf import Episode, Prompt, Sample
from lit_rlhf.core.concurrency import CallingThread
from lit_rlhf.core.text import decode_completion
from lit_rlhf.rewards.scorer import Scorer
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer()


def sample(text="", prompt="Q:", *, ids=None, tokenizer=TOKENIZER, prefill="", truncated=False, **columns):
    if ids is None:
        ids = tokenizer.encode(text, add_special_tokens=False) + ([] if truncated else [tokenizer.eos_token_id])
    rendered = (prompt if isinstance(prompt, str) else prompt[-1]["content"]) + prefill
    prompt_ids = tokenizer.encode(rendered, add_special_tokens=False)
    return Sample(
        prompt=Prompt(ids=prompt_ids, text=rendered, content=prompt, columns=columns, prefill=prefill),
        episode=Episode(ids=ids, truncated=truncated),
        text=prefill + decode_completion(tokenizer, prompt_ids, ids),
    )


def score_with(scorer, samples, *, tokenizer=TOKENIZER, seeds=None, trainer_state=None):
    here = CallingThread()
    options = {"tokenizer": tokenizer, "seeds": seeds or range(len(samples)), "trainer_state": trainer_state}
    return here.result_of(scorer.score(samples, thread=here, **options))


def score(reward, samples, *, tokenizer=TOKENIZER, seeds=None, trainer_state=None):
    scorer = Scorer(reward)
    samples = [sample(each) if isinstance(each, str) else each for each in samples]
    try:
        scorer.setup("cpu")
        return score_with(scorer, samples, tokenizer=tokenizer, seeds=seeds, trainer_state=trainer_state)
    finally:
        scorer.close()


def totals(reward, samples, **options):
    return [each.total for each in score(reward, samples, **options)[0]]


def offsets_of(completion, tokenizer=TOKENIZER):
    """Return what a reward gets for this sample in the keyword `token_offsets`."""
    seen = []

    def keep(token_offsets):
        seen.extend(token_offsets)
        return [0]

    score(keep, [completion], tokenizer=tokenizer)
    return seen[0]


def real_rows(name):
    folder = os.environ.get("LIT_RLHF_TEST_DATA")
    if not folder:
        pytest.skip("set LIT_RLHF_TEST_DATA to the folder of real data")
    return [json.loads(line) for line in Path(folder, name).read_text("utf-8").splitlines()]
