import pytest

from tests.tiny import LETTERS, make_tokenizer, save_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama with tied embeddings, in a folder. One layer, because ZeRO-3 makes a collective for each module."""
    options = {"tokenizer": make_tokenizer(LETTERS), "tie_word_embeddings": True, "num_hidden_layers": 1}
    return save_model(tmp_path_factory.mktemp("base"), **options)
