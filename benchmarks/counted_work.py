"""Counts the work of a bf16 update on a GPU, and the launches of a decode step. It needs no GPU and measures no time.

    python -m benchmarks.counted_work

The policy's forward and backward pass runs on tensors that have shapes and no values. They are on the tests' simulated
GPU, which has CUDA's autocast rules. Every time is a roofline ESTIMATE for an H100: an operation takes as long as its
arithmetic at 650 TFLOP/s or its memory traffic at 2.7 TB/s, whichever is longer. Its traffic is one read of each input
and one write of each output, so caches and launch overheads are left out. A fused kernel that is not a matmul counts as
elementwise work, and so do the casts of weights.

The micro-batch is the one that the memory plan picks, filled with groups of eight completions. It is not its step's
first, so its gradients are added to earlier ones. The optimizer and the loss's few operations per token are left out.
"""

import argparse
import os
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from unittest.mock import patch

os.environ.update(TRITON_INTERPRET="1", USE_HUB_KERNELS="0")  # Both libraries read these when they are imported.

import torch
import transformers
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from lit_rlhf import Experience, LoRA
from lit_rlhf.data.steps import Workload
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.memory import footprint
from lit_rlhf.memory.job import Job
from lit_rlhf.memory.plan import make_plan
from lit_rlhf.memory.shapes import ModelShape
from lit_rlhf.models import head, varlen
from lit_rlhf.models.attention import fuse_layers_on
from lit_rlhf.models.fused_head import FusedHead
from lit_rlhf.models.layers import cast_frozen_to_16_bits
from lit_rlhf.models.lora import add_adapter
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.policy import Policy
from tests.cuda.simulated import cuda
from tests.cuda.simulated.device import DEVICE, NAME, _run, aten, library
from tests.cuda.simulated.launches import DECODE_CASES, launches_per_layer

FLOPS_PER_SECOND = 650e12
BYTES_PER_SECOND = 2.7e12
H100 = Hardware(gpu_bytes=80e9, host_bytes=1e12)

# A round of `gpu_check`: 64 prompts, with completions of geometric lengths.
PROMPTS = 64
GROUP_SIZE = 8
PROMPT_TOKENS = 300
MEAN_TOKENS = 600
NEW_TOKENS = 2048

KINDS = ("large matmuls", "LoRA's thin matmuls", "attention", "head softmax", "casts and elementwise")
LARGE, THIN, ATTENTION, SOFTMAX, ELEMENTWISE = KINDS
_MOVE_NO_DATA = {"_unsafe_view", "detach", "lift_fresh", "device"}
_DO_NOT_READ_THEIR_FIRST_ARGUMENT = {"copy_", "fill_", "zero_", "new_zeros", "zeros_like", "ones_like"}
_READ_ONLY_WHAT_THEY_RETURN = {"embedding", "index_select", "gather"}


@dataclass(frozen=True)
class Model:
    """A model's family and config, and whether it trains with LoRA."""

    family: str
    sizes: dict[str, Any]
    lora: bool = False


def _sizes(hidden: int, intermediate: int, heads: int, key_heads: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    widths = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocabulary}
    return {"num_hidden_layers": 28, "num_attention_heads": heads, "num_key_value_heads": key_heads, **widths, **more}


MODELS = {
    "1.5B": Model("qwen2", _sizes(1536, 8960, 12, 2, 151936, tie_word_embeddings=True)),
    "7B": Model("qwen2", _sizes(3584, 18944, 28, 4, 152064), lora=True),
    "4B": Model("qwen3", _sizes(2560, 9728, 32, 8, 151936, num_hidden_layers=36, tie_word_embeddings=True), lora=True),
}


@dataclass
class Work:
    """The sums over some operations."""

    operations: int = 0
    flops: float = 0.0
    traffic: float = 0.0
    seconds: float = 0.0

    def add(self, flops: float, traffic: float) -> None:
        self.operations += 1
        self.flops += flops
        self.traffic += traffic
        self.seconds += max(flops / FLOPS_PER_SECOND, traffic / BYTES_PER_SECOND)


@dataclass
class Count:
    """The work of one micro-batch, and the bytes of activations that its backward pass needs."""

    tokens: int
    by_kind: dict[str, Work] = field(default_factory=lambda: {kind: Work() for kind in KINDS})
    elementwise_by_name: dict[str, Work] = field(default_factory=lambda: defaultdict(Work))
    saved_bytes: int = 0
    planned_bytes: float = 0.0

    @property
    def seconds(self) -> float:
        return sum(work.seconds for work in self.by_kind.values())

    def add(self, kind: str, name: str, flops: float, traffic: float) -> None:
        self.by_kind[kind].add(flops, traffic)
        if kind == ELEMENTWISE:
            self.elementwise_by_name[name].add(flops, traffic)


def _bytes(values: object) -> int:
    """Return the size of the tensors among `values`. A dimension that is only broadcast counts once."""
    total = 0
    for tensor in filter(torch.is_tensor, tree_leaves(values)):
        sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
        total += torch.Size(sizes).numel() * tensor.itemsize
    return total


class Counter(TorchDispatchMode):
    """Adds each of torch's operations and each Triton launch to a `Count`.

    Args:
        count: Where the work is added.
        batch: The micro-batch, whose lengths decide the work of attention.
        module: The model, whose sizes tell logits and weights from other tensors.
    """

    def __init__(self, count: Count, batch: Experience, module: Any) -> None:
        super().__init__()
        self._count = count
        self._hidden_size = module.config.hidden_size
        self._weight_shapes = {weight.shape for weight in module.parameters()}
        self.is_in_head = False
        # These are the pairs of a query and a key that it sees. A completion's last token is not in the row.
        lengths = [length - 1 for length in batch.lengths.tolist()]
        self._pairs = len(batch.prompts) * PROMPT_TOKENS * (PROMPT_TOKENS + 1) // 2
        self._pairs += sum(length * PROMPT_TOKENS + length * (length + 1) // 2 for length in lengths)

    def __torch_dispatch__(self, operation: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        name = operation.overloadpacket.__name__
        if operation.is_view or name in _MOVE_NO_DATA or "empty" in name:
            return result
        read = [*args, *(value for key, value in kwargs.items() if key != "out")]
        if name in _DO_NOT_READ_THEIR_FIRST_ARGUMENT:
            read = read[1:]
        elif name in _READ_ONLY_WHAT_THEY_RETURN:
            read = [result]
        traffic = _bytes(read) + _bytes(result)

        if name in ("mm", "addmm", "addmm_"):
            left, right = list(filter(torch.is_tensor, args))[-2:]
            sizes = (*left.shape, right.shape[1])
            is_thin = min(sizes) <= 3 * LoRA().r and not self.is_in_head
            self._count.add(THIN if is_thin else LARGE, name, 2 * torch.Size(sizes).numel(), traffic)
        elif name.startswith("_varlen_attn"):
            matmuls = 5 if "backward" in name else 2  # FlashAttention computes the scores again in backward.
            _, heads, width = args[0].shape
            self._count.add(ATTENTION, name, 2 * matmuls * self._pairs * heads * width, traffic)
        elif self._is_softmax([read, result]):
            self._count.add(SOFTMAX, name, 0, traffic)
        else:
            is_for_a_weight = torch.is_tensor(result) and {result.shape, result.shape[::-1]} & self._weight_shapes
            self._count.add(ELEMENTWISE, "weights and their gradients" if is_for_a_weight else name, 0, traffic)
        return result

    def _is_softmax(self, values: list) -> bool:
        """Return whether an operation works on logits. The head's other operations count as elementwise work."""
        matrices = [tensor for tensor in filter(torch.is_tensor, tree_leaves(values)) if tensor.ndim == 2]
        return self.is_in_head and any(self._hidden_size not in matrix.shape for matrix in matrices)

    def launch(self, kernel: InterpretedFunction, *arguments: object, **options: object) -> None:
        """Count a Triton kernel. It reads or writes each of its tensors once, except where it works in place."""
        name = kernel.fn.__name__
        traffic = _bytes(arguments)
        if name == "_to_gradient":
            traffic += _bytes(arguments[0])
        self._count.add(SOFTMAX if self.is_in_head else ELEMENTWISE, f"Triton{name}", 0, traffic)


@cache
def _keep_cudas_kernels_whole() -> None:
    """Stop torch from splitting up, on the simulated GPU, the operations for which CUDA has one kernel."""
    for operation in (aten.silu_backward.default, aten._fused_rms_norm.default):
        library.impl(operation, partial(_run, operation), "PrivateUse1")


def _cudas_rms_norm(inputs: Tensor, shape: torch.Size, weight: Tensor, epsilon: float) -> Tensor:
    return aten._fused_rms_norm(inputs, shape, weight, epsilon)[0]


@contextmanager
def _noting_the_head(counter: Counter) -> Iterator[None]:
    """Tell the counter while either head's forward or backward runs."""

    def noted(function: Any) -> staticmethod:
        def run(*arguments: object) -> object:
            with patch.object(counter, "is_in_head", True):
                return function(*arguments)

        return staticmethod(run)

    with (
        patch.multiple(FusedHead, forward=noted(FusedHead.forward), backward=noted(FusedHead.backward)),
        patch.multiple(
            head._ChunkedHead, forward=noted(head._ChunkedHead.forward), backward=noted(head._ChunkedHead.backward)
        ),
    ):
        yield


def outline(model: Model) -> Any:
    """Return the model without weights, as a run in `bf16-mixed` holds it."""
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model.family, **model.sizes)
        )
        if model.lora:
            add_adapter(module, LoRA())
    cast_frozen_to_16_bits(module, torch.bfloat16)
    return module


def job_of(module: nn.Module) -> Job:
    """Return the job of GRPO with its defaults on one H100. Without LoRA, it has a reference of its own."""
    shape = ModelShape.of(module)
    models = {"policy": shape}
    if not shape.has_adapter:
        models["reference"] = shape.frozen(mixed_precision=True)
    group = PROMPT_TOKENS + GROUP_SIZE * NEW_TOKENS
    tokens = PROMPTS * group
    workload = Workload(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS, tokens, group, PROMPTS * GROUP_SIZE, tokens)
    return Job(models=models, hardware=H100, workload=workload, half_precision=True, samples_locally=True)


def micro_batch(budget: int) -> Experience:
    """Return as many completions as fit a budget of tokens."""
    generator = random.Random(0)
    groups: list[list[list[int]]] = []
    room = budget
    while True:
        length = min(NEW_TOKENS, 1 + int(generator.expovariate(1 / MEAN_TOKENS)))
        starts_a_group = not groups or len(groups[-1]) == GROUP_SIZE
        room -= length + starts_a_group * PROMPT_TOKENS
        if room < 0:
            return Experience.from_ids([[0] * PROMPT_TOKENS for _ in groups], groups)
        if starts_a_group:
            groups.append([])
        groups[-1].append([0] * length)


def _move_without_values(module: nn.Module) -> None:
    """Put the outline's tensors on the simulated GPU, and give its trained weights the gradient of an earlier pass."""
    moved = {weight: nn.Parameter(_on_device(weight), weight.requires_grad) for weight in module.parameters()}
    for weight in moved.values():
        if weight.requires_grad:
            weight.grad = _on_device(weight)
    for owner in module.modules():
        owner._parameters.update({name: moved[weight] for name, weight in owner.named_parameters(recurse=False)})
        owner._buffers.update({name: _on_device(buffer) for name, buffer in owner._buffers.items()})


def _on_device(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=DEVICE)


def count_update(model: Model, *, fused: bool, tokens: int | None = None) -> Count:
    """Count a micro-batch's forward and backward pass. By default, its size is the memory plan's."""
    _keep_cudas_kernels_whole()
    module = outline(model)
    fuse_layers_on(DEVICE if fused else None, module)
    job = job_of(module)
    batch = micro_batch(tokens or make_plan(job).budget.tokens)
    packing = Packing(batch, torch.device("cpu"))
    attention = packing.by_varlen
    count = Count(packing.ids.shape[1])
    count.planned_bytes = count.tokens * footprint.bytes_per_token(job, "none")
    counter = Counter(count, batch, module)
    heads = {(DEVICE, torch.bfloat16): FusedHead.apply} if fused else {}
    saved: dict[int, Any] = {}

    def save(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with FakeTensorMode(allow_non_fake_inputs=True):
        _move_without_values(module)
        for holder in (packing, attention):
            for name, value in vars(holder).items():
                if torch.is_tensor(value):
                    vars(holder)[name] = _on_device(value)
        targets = batch.replace(ids=_on_device(batch.ids))
        policy = Policy(module)
        with (
            patch.object(head, "FUSED", heads),
            patch.object(varlen, "VERIFIED_DEVICES", {DEVICE}),
            patch.object(InterpretedFunction, "run", lambda *arguments, **options: counter.launch(*arguments)),
            patch("torch.nn.functional.rms_norm", _cudas_rms_norm),
            _noting_the_head(counter),
            torch.autograd.set_multithreading_enabled(False),
            counter,
        ):
            with torch.autocast(NAME, torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
                logprobs = policy.probe(targets, packing)
            logprobs.sum().backward()

    weight_sizes = {weight.numel() for weight in module.parameters()}  # The plan counts their 16-bit copies apart.
    activations = [tensor for tensor in saved.values() if tensor.numel() not in weight_sizes]
    count.saved_bytes = sum(tensor.untyped_storage().nbytes() for tensor in activations)
    return count


def report(title: str, count: Count, *, details: bool) -> None:
    print(f"\n{title}: a micro-batch of {count.tokens:,} tokens")
    print(f"  {'Kind':<32}{'Operations':>11}{'TFLOP':>9}{'GB':>9}{'Estimated ms':>14}{'Share':>8}")
    rows = list(count.by_kind.items())
    if details:
        by_time = sorted(count.elementwise_by_name.items(), key=lambda item: -item[1].seconds)
        rows += [(f"  {name}", work) for name, work in by_time if work.seconds > count.seconds / 2000]
    for name, work in rows:
        amounts = f"{work.operations:>11,}{work.flops / 1e12:>9.1f}{work.traffic / 1e9:>9.1f}"
        print(f"  {name:<32}{amounts}{1000 * work.seconds:>14.1f}{work.seconds / count.seconds:>8.1%}")
    print(f"  Estimated tokens per second: {count.tokens / count.seconds:,.0f}")
    saved = count.saved_bytes / count.tokens / 1e6
    print(f"  Activations, MB per token: {saved:.2f} saved, {count.planned_bytes / count.tokens / 1e6:.2f} planned")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=list(MODELS), default=["1.5B", "7B"])
    parser.add_argument("--details", action="store_true", help="also list the elementwise work by operation")
    options = parser.parse_args()
    cuda.install()
    print("All times are roofline estimates for an H100, at 650 TFLOP/s and 2.7 TB/s. Nothing here was timed.")
    for name in options.models:
        model = MODELS[name]
        trained = "with LoRA" if model.lora else "with all weights"
        for fused in (True, False):
            title = f"{name} {trained}, fusions {'on' if fused else 'off'}"
            report(title, count_update(model, fused=fused), details=options.details)

    print(f"\n{'Launches of a layer in a decode step':<48}{'Fusions on':>12}{'Off':>6}")
    for case in DECODE_CASES:
        print(f"  {case:<46}{launches_per_layer(case, fused=True):>12}{launches_per_layer(case, fused=False):>6}")


if __name__ == "__main__":
    main()
