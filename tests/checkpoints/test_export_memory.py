"""An export holds a few weights at a time, wherever they come from, and is still what transformers would write."""

import gc
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from lit_rlhf import SFT, ExampleDataModule, LoRA, UsageError
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.checkpoints.rebuilding import saved_policy, unread_policy
from lit_rlhf.checkpoints.store import read_checkpoint
from lit_rlhf.distributed.ranks import Heartbeat, OtherRankFailed, Ranks
from lit_rlhf.generation.weight_sync import Weights
from lit_rlhf.models import tensor_files
from tests.checkpoints.common import on_strategy
from tests.families import make_family
from tests.processes.jobs import make_strategy
from tests.processes.launch import shared_ranks
from tests.runs import make_trainer, sgd
from tests.tiny import LETTERS, make_model, make_tokenizer

LAYERS = 6
LARGEST = 32 * 48 * 4  # These are the bytes of the largest weight in fp32. The model has 30 times as many.


class NewBytes(TorchDispatchMode):
    """Follows the memory that operations allocate. Views of a weight or of a mapped file take none."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._live = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation is not torch.ops.aten.lift_fresh.default:
            self._live |= storages(result) - storages((args, kwargs))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


def storages(values):
    tensors = (getattr(leaf, "_local_tensor", getattr(leaf, "elem", leaf)) for leaf in tree_leaves(values))
    return {tensor.untyped_storage() for tensor in tensors if torch.is_tensor(tensor) and not tensor.is_meta}


@contextmanager
def new_bytes():
    gc.disable()  # Weights that wait for the garbage collector count too.
    try:
        with NewBytes() as counter:
            yield counter
    finally:
        gc.enable()


def saved_base(folder, model):
    model.save_pretrained(folder)
    make_tokenizer(LETTERS).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def deep_base(tmp_path_factory):
    model = make_model(vocab_size=16, num_hidden_layers=LAYERS, tie_word_embeddings=True)
    return saved_base(tmp_path_factory.mktemp("deep"), model.bfloat16())


def trained(base, strategy="single", **options):
    devices = 1 if strategy == "single" else 2
    trainer = make_trainer(max_steps=1, devices=devices, strategy=make_strategy(strategy))
    module = SFT(base, optimizer=sgd, **options)
    trainer.fit(module, datamodule=ExampleDataModule(2 * [{"prompt": "ab", "completion": "cd"}]))
    return module


def weights_of(module):
    return Weights(module.networks, Heartbeat(Ranks.of(module.trainer)), 0, None, False)


def peaks_of_writing(base, strategy, folder, lora):
    module = trained(base, strategy, lora=lora)
    module.trainer.save_checkpoint(folder / "last.ckpt")
    with new_bytes() as export:
        module.export(folder / "live", dtype="bfloat16")
    with new_bytes() as sync:
        weights_of(module).save(folder / "sent", dtype="bfloat16")
    return export.peak, sync.peak


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    ("strategy", "lora"),
    [
        ("single", None),
        pytest.param("single", LoRA(r=1), marks=pytest.mark.lengthy),
        *slow(("zero2", None), ("zero3", None), ("zero3", LoRA(r=1)), ("fsdp2", None), ("fsdp2", LoRA(r=1))),
    ],
)
def test_exports_and_syncs_hold_a_few_weights_at_a_time_and_agree(deep_base, tmp_path, strategy, lora):
    peaks = on_strategy(strategy, peaks_of_writing, deep_base, tmp_path, lora)
    with new_bytes() as from_checkpoint:
        export_checkpoint(tmp_path / "last.ckpt", tmp_path / "saved", dtype="bfloat16")
    assert all(0 < peak < 7 * LARGEST for peak in (*peaks, from_checkpoint.peak)), (*peaks, from_checkpoint.peak)
    live, sent, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("live", "sent", "saved"))
    assert sum(weight.numel() for weight in live.values()) * 4 > 30 * LARGEST
    torch.testing.assert_close(sent, live, rtol=0, atol=0)
    torch.testing.assert_close(saved, live, rtol=0, atol=0)

    path = tmp_path / "last.ckpt"
    readers = files.weight_readers(path, files.read(path))
    whole = files.read_weights(path, files.read(path))  # DeepSpeed's or torch's own loader reads this.
    torch.testing.assert_close({name: read() for name, read in readers.items()}, dict(whole), rtol=0, atol=0)


def is_in_a_file(tensor):
    for region in psutil.Process().memory_maps(grouped=False):
        start, end = (int(address, 16) for address in region.addr.split("-"))
        if start <= tensor.data_ptr() < end:
            return region.path.startswith("/")
    return False


@pytest.mark.lengthy
@pytest.mark.skipif(not psutil.LINUX, reason="It reads Linux's map of the process.")
def test_a_base_stays_in_files_and_keeps_the_values_that_its_configs_dtype_would_round(tmp_path):
    base = saved_base(tmp_path / "base", make_family("qwen3_moe").bfloat16())
    file = Path(base, "model.safetensors")
    stored = load_file(file)
    exact = torch.randn(stored["lm_head.weight"].shape)
    save_file({name: weight.clone() for name, weight in stored.items()} | {"lm_head.weight": exact}, file)
    module = trained(
        base, lora=LoRA(r=2, target_parameters=["experts.gate_up_proj"]), model_kwargs={"dtype": "float32"}
    )
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")

    model = unread_policy(read_checkpoint(tmp_path / "last.ckpt", lazily=True), base, tmp_path)
    matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim > 1 and "lora_" not in name}
    assert any(weight.ndim == 3 for weight in matrices.values())
    assert [name for name, weight in matrices.items() if not is_in_a_file(weight)] == []

    export_checkpoint(tmp_path / "last.ckpt", tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"base", "last.ckpt", "out"}
    expected = saved_policy(read_checkpoint(tmp_path / "last.ckpt"))
    for layer in reversed(list(expected.modules())):
        if hasattr(layer, "merge"):
            layer.merge()
    expected = {name.replace(".base_layer", ""): weight for name, weight in expected.named_parameters()}
    found = dict(AutoModelForCausalLM.from_pretrained(tmp_path / "out").named_parameters())
    torch.testing.assert_close(found, {name: expected[name] for name in found}, rtol=0, atol=0)
    assert torch.equal(found["lm_head.weight"], exact)


@pytest.mark.lengthy
def test_embeddings_that_came_with_an_adapter_are_not_rounded_to_the_bases_dtype(deep_base, tmp_path):
    start = AutoModelForCausalLM.from_pretrained(deep_base, dtype=torch.float32)
    embeddings = start.get_input_embeddings().weight.data.normal_(std=0.1)
    adapter = get_peft_model(start, LoraConfig(r=1, target_modules=["q_proj"]))
    adapter.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    trained(str(tmp_path / "adapter")).trainer.save_checkpoint(tmp_path / "last.ckpt")
    export_checkpoint(tmp_path / "last.ckpt", tmp_path / "out")
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["model.embed_tokens.weight"], embeddings)


def test_a_checkpoint_that_lacks_a_weight_or_holds_a_bad_one_leaves_the_folder_as_it_was(base, tmp_path):
    module = trained(base)
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    module.export(tmp_path / "out")
    before = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    name = "policy.model.model.norm.weight"
    for replacement, error, message in [
        ({}, UsageError, "lacks weights"),
        ({name: torch.ones(3)}, UsageError, r"has shape \[3\]"),
        ({name: torch.full((32,), torch.inf)}, FloatingPointError, "nothing was exported"),
    ]:
        checkpoint = torch.load(tmp_path / "last.ckpt")
        del checkpoint["state_dict"][name]
        checkpoint["state_dict"].update(replacement)
        torch.save(checkpoint, tmp_path / "bad.ckpt")
        with pytest.raises(error, match=message):
            export_checkpoint(tmp_path / "bad.ckpt", tmp_path / "out")
        assert {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before


def fail_halfway(base, strategy, folder):
    """Return this rank's errors from an export and a sync whose disk fills up, and then export again."""
    module = trained(base, strategy, lora=LoRA(r=1))

    def write_some(tensors, layout, shards):
        for _ in zip(range(5), tensors, strict=False):
            pass
        raise OSError(28, "No space left on device")

    errors = []
    for write in (module.export, weights_of(module).save):
        try:
            with mock.patch.object(tensor_files, "_write_shards", write_some):
                write(folder / f"failed-{write.__name__}")
        except (UsageError, OSError, OtherRankFailed) as error:
            errors.append("No space left" in str(error))
    module.export(folder / "out")
    return errors


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_an_error_on_the_rank_that_writes_leaves_the_ranks_in_step(base, tmp_path, strategy):
    assert shared_ranks(strategy).run(fail_halfway, base, strategy, tmp_path) == [[True, True], [True]]
    assert not (tmp_path / "failed-export").exists()
    found, start = (load_file(Path(folder, "model.safetensors")) for folder in (tmp_path / "out", base))
    assert torch.equal(found["model.embed_tokens.weight"], start["model.embed_tokens.weight"])
