"""Mapping positions in a completion's text to its sampled tokens."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lit_rlhf import UsageError
from lit_rlhf.core.text import decode_completion
from lit_rlhf.rewards import align_spans
from tests.rewards.samples import TOKENIZER, offsets_of, sample

SEEDED = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def train_tokenizer(pre_tokenizer, decoder, alphabet):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.decoder = decoder
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["Q: the cat sat on that mat"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


BYTES = train_tokenizer(
    pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
)
# This tokenizer drops the first space, as SentencePiece does.
PIECES = train_tokenizer(pre_tokenizers.Metaspace(), decoders.Metaspace(), [])


def test_a_word_lands_on_its_last_sampled_token_however_it_was_split():
    ids = PIECES.convert_tokens_to_ids(["▁", "c", "a", "t", "▁the", "</s>"])
    completion = sample(ids=ids, tokenizer=PIECES)
    assert completion.text == " cat the"
    assert align_spans(completion.text, offsets_of(completion, PIECES), [1, 2]) == [0, 0, 0, 1, 2, 0]


def test_a_character_lands_on_its_last_byte():
    completion = sample("年a", tokenizer=BYTES)
    assert align_spans(completion.text, offsets_of(completion, BYTES), [(0, 1, 5)]) == [0, 0, 5, 0, 0]


def test_offsets_count_the_prefill_and_a_span_within_it_goes_to_the_first_token():
    completion = sample("ab", prefill="<t> ")
    offsets = offsets_of(completion)
    assert offsets == [(4, 5), (5, 6), (6, 6)]
    assert align_spans(completion.text, offsets, [1, 2]) == [1, 2, 0]


@SEEDED
@given(st.text("the cat\né年🙂", max_size=20))
def test_offsets_end_where_the_tokenizers_own_do(text):
    their_offsets = BYTES(text, return_offsets_mapping=True)["offset_mapping"]
    last_token_ending_at = {end: index for index, (_, end) in enumerate(their_offsets)}
    our_offsets = offsets_of(sample(text, tokenizer=BYTES), BYTES)
    assert {end: index for index, (start, end) in enumerate(our_offsets) if start < end} == last_token_ending_at


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES, TOKENIZER], ids=["bytes", "pieces", "characters"])
@SEEDED
@given(data=st.data())
def test_for_any_ids_offsets_tile_the_text_and_no_reward_comes_early_or_is_lost(tokenizer, data):
    ids = data.draw(st.lists(st.integers(0, len(tokenizer) - 1), min_size=1, max_size=20))
    completion = sample(ids=ids, tokenizer=tokenizer)
    offsets = offsets_of(completion, tokenizer)
    assert "".join(completion.text[start:end] for start, end in offsets) == completion.text

    end = data.draw(st.integers(0, len(completion.text)))
    rewards = align_spans(completion.text, offsets, [(0, end, 1)])
    assert (len(rewards), sum(rewards)) == (len(ids), 1)
    written = [decode_completion(tokenizer, completion.prompt.ids, ids[: count + 1]) for count in range(len(ids))]
    assert rewards.index(1) == [text.startswith(completion.text[:end]) for text in written].index(True)


@pytest.mark.parametrize(("spans", "message"), [([1.0], "1 scores for the 2 words"), ([(0, 9, 1.0)], "outside")])
def test_spans_that_do_not_fit_the_text_are_refused(spans, message):
    with pytest.raises(UsageError, match=message):
        align_spans("a b", [(0, 3)], spans)
