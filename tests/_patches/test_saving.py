import torch
import transformers
from safetensors.torch import load_file

from lit_rlhf._patches.saving import as_stored, converted_together, saved_state
from tests.families import make_family


def test_weights_that_are_converted_a_group_at_a_time_are_those_of_save_pretrained(tmp_path):
    make_family("qwen3_moe", tie_word_embeddings=True).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    state = saved_state(model)
    groups = converted_together(model, list(state))
    grouped = {name for group in groups for name in group}
    assert grouped == {name for name in state if ".experts." in name}

    stored = {}
    for group in [*groups, *([name] for name in state if name not in grouped)]:
        stored |= as_stored(model, {name: state[name].detach() for name in group})
    torch.testing.assert_close(stored, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)
