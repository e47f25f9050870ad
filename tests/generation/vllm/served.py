"""The model that the tests serve. To run them on a real vLLM: `python -m tests.generation.vllm.served FOLDER`."""

import sys

import torch

from tests.environments.common import END, LOOK_UP, chatml_tokenizer
from tests.tiny import make_model


def save_served(folder, **overrides):
    """A tied Llama, with heads that vLLM's kernels take. It often calls `look_up`, and often ends its turn."""
    tokenizer = chatml_tokenizer()
    tokenizer.add_tokens([LOOK_UP])
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 1}
    options = {"max_position_embeddings": 1024, "tie_word_embeddings": True, **sizes, **overrides}
    model = make_model(vocab_size=len(tokenizer), **options)
    with torch.no_grad():  # every hidden state has much of the first dimension, which the tied head then reads
        first = model.model.embed_tokens.weight[:, 0].fill_(4.0)
        first[tokenizer.convert_tokens_to_ids([LOOK_UP, END, "</s>"])] += torch.tensor([0.55, 0.6, 0.3])
    # What a server takes for every setting that a request leaves out.
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=3, top_p=0.7, repetition_penalty=1.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    save_served(sys.argv[1])
