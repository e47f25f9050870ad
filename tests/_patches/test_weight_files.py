import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

from lit_rlhf._patches.weight_files import copy_out_of_file, reading_one_by_one, release_pages
from tests.families import make_family
from tests.tiny import make_model

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="It reads Linux's list of mappings.")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A bf16 file whose experts are stacked as they load, and whose routers have a buffer."""
    folder = tmp_path_factory.mktemp("stored")
    make_family("glm4_moe").bfloat16().save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def mappings_of(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


@pytest.mark.parametrize("keep_dtype", [True, False])
def test_each_parameter_is_reported_before_the_next_is_read_and_only_the_cast_is_left_out(stored, keep_dtype):
    reports = []

    def on_loaded(model, layer, name, dtype):
        reports.append((layer.get_parameter(name), dtype, mappings_of(stored)))

    with reading_one_by_one(on_loaded, keep_dtype=keep_dtype):
        model = load(stored)
    assert {weight for weight, _, _ in reports} == set(model.parameters())
    assert {dtype for _, dtype, _ in reports} == {torch.float32}
    assert reports[0][2] <= 2  # These are the first tensor's mapping, and safetensors' own of the whole file.
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16 if keep_dtype else torch.float32}
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32}
    torch.testing.assert_close(model.float().state_dict(), load(stored).state_dict(), rtol=0, atol=0)
    assert mappings_of(stored) == 0  # Each ended when its weight was cast.


def test_a_mapped_weight_can_be_changed_and_its_file_stays_as_it_is(stored):
    content = (stored / "model.safetensors").read_bytes()
    with reading_one_by_one(lambda *_: None, keep_dtype=True):
        model = load(stored)
    changed = model.lm_head.weight
    unchanged = model.model.embed_tokens.weight
    values = unchanged.detach().clone()
    with torch.no_grad():
        changed.fill_(3)
    release_pages(changed)
    release_pages(unchanged)
    assert (changed == 3).all()
    assert torch.equal(unchanged, values)
    assert (stored / "model.safetensors").read_bytes() == content


def resident_kilobytes(folder):
    sizes = re.findall(rf"{re.escape(str(folder))}.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.DOTALL)
    return sum(map(int, sizes))


def test_a_weight_that_is_copied_keeps_its_changes_and_is_not_held_twice(tmp_path, monkeypatch):
    monkeypatch.setattr("lit_rlhf._patches.weight_files._COPIED_AT_ONCE", 100_001)
    make_model(vocab_size=2**15).bfloat16().save_pretrained(tmp_path)
    with reading_one_by_one(lambda *_: None, keep_dtype=True):
        weight = load(tmp_path).lm_head.weight.data
    expected = weight.add_(1).float()
    before = resident_kilobytes(tmp_path)
    assert torch.equal(copy_out_of_file(weight, torch.float32), expected)
    assert before - resident_kilobytes(tmp_path) > 0.9 * weight.nbytes / 1024


def test_another_thread_loads_as_usual(stored):
    with reading_one_by_one(None, keep_dtype=True), ThreadPoolExecutor(1) as pool:
        model = pool.submit(load, stored).result()
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
