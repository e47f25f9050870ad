"""Tiny seeded models and tokenizers, built from configs."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
EOS, BOS, UNK = 0, 1, 2
LETTERS = "abcdefghijklm"  # with the three special tokens, a vocabulary of 16


def make_tokenizer(alphabet=string.printable, *, adds_bos=False, chat=True, pad_token="</s>"):
    """One token a character."""
    vocab = {token: index for index, token in enumerate(["</s>", "<s>", "<unk>", *alphabet])}
    core = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="</s>",
        bos_token="<s>",
        unk_token="<unk>",
        pad_token=pad_token,
        chat_template=CHAT_TEMPLATE if chat else None,
    )


_GQA = {"num_key_value_heads": 2, "intermediate_size": 48}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
FAST_FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "llama": _GQA,
    "mistral": {**_GQA, "sliding_window": 6},
    "qwen2": {**_GQA, **_WINDOWED},
    "qwen3": {**_GQA, **_WINDOWED, "head_dim": 8},
    "phi": {"intermediate_size": 48},
    "gemma2": {
        **_GQA,
        "head_dim": 8,
        "sliding_window": 6,
        "query_pre_attn_scalar": 4,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
}


def make_config(family="llama", *, vocab_size=103, **overrides):
    settings = {
        "vocab_size": vocab_size,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,  # large enough for attention and positions to matter
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    return transformers.AutoConfig.for_model(family, **{**settings, **FAST_FAMILIES.get(family, {}), **overrides})


def make_model(family="llama", *, seed=0, kind=transformers.AutoModelForCausalLM, **overrides):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return kind.from_config(make_config(family, **overrides))


def save_model(folder, family="llama", *, tokenizer=None, **overrides):
    """A folder that stands in for a hub model."""
    tokenizer = tokenizer or make_tokenizer()
    make_model(family, vocab_size=len(tokenizer), **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
