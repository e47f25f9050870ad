"""Stop strings are found where decoding at every token would find them, with little decoding."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lit_rlhf import Request, Sampling
from lit_rlhf.core.text import decode, decode_completion
from lit_rlhf.generation import sequence
from lit_rlhf.generation.sequence import Sequences
from tests.reading.common import seeded

TEXT = "the answer is é 猫 Question: then\n\nthe end. </answer> and so on"


def train(split, decoder, **options):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = split
    core.decoder = decoder
    core.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=45, show_progress=False, **options))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def with_byte_fallback():
    """Return a tokenizer that, like Llama 2's and Mistral's, spells line breaks and rare characters in bytes."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *" abcdefghijklmnopqrstuvwxyz"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


TOKENIZERS = [
    train(pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()),
    train(pre_tokenizers.Metaspace(), decoders.Metaspace()),
    train(pre_tokenizers.WhitespaceSplit(), decoders.WordPiece(cleanup=False), continuing_subword_prefix="##"),
]


def until_stopped(tokenizer, stop, ids):
    """Return the ids that a sequence keeps if it draws all of `ids`."""
    sequences = Sequences(Sampling(max_new_tokens=999, stop=[stop]), tokenizer)
    batch = sequences.start(Request(prompt_ids=[0], seeds=[0]))
    sequences.append(batch, torch.tensor([ids]), torch.zeros(1, len(ids)))
    return batch[0].ids


@seeded
@pytest.mark.parametrize("tokenizer", TOKENIZERS, ids=["bytes", "sentencepiece", "wordpiece"])
@given(st.integers(1, len(TEXT) - 1), st.integers(1, 9))
def test_a_sequence_stops_at_the_token_that_completes_the_string(tokenizer, start, length):
    ids = tokenizer.encode(TEXT)
    stop = TEXT[start : start + length]
    ends = (end for end in range(len(ids)) if stop in decode(tokenizer, ids[:end], keep_special=True))
    assert until_stopped(tokenizer, stop, ids) == ids[: next(ends, None)]


@pytest.mark.parametrize("stop", ["\n", "\n\n", "\nQ:"])
@pytest.mark.parametrize("before", ["é", "猫猫", "🙂"])
def test_text_that_is_spelt_in_bytes_is_never_read_from_the_middle_of_a_character(before, stop):
    tokenizer = with_byte_fallback()
    prompt = tokenizer.encode(f"so {before}{stop}")
    completion = tokenizer.encode(f"{before}\nthe end")
    assert until_stopped(tokenizer, stop, prompt + completion) == prompt
    assert decode_completion(tokenizer, prompt, completion) == f"{before}\nthe end"


def test_only_tokens_that_could_end_the_string_cost_a_decode(monkeypatch):
    tokenizer = TOKENIZERS[0]
    calls = []

    def counted_decode(*arguments, **options):
        calls.append(arguments)
        return decode(*arguments, **options)

    monkeypatch.setattr(sequence, "decode", counted_decode)
    ids = tokenizer.encode("the answer is the end. " * 9 + "Question:")
    assert until_stopped(tokenizer, "Question:", ids) == ids and len(calls) == 1
