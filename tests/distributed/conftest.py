import pytest

from tests.tiny import LETTERS, make_tokenizer, save_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama with tied embeddings, in a folder."""
    return save_model(tmp_path_factory.mktemp("base"), tokenizer=make_tokenizer(LETTERS), tie_word_embeddings=True)
