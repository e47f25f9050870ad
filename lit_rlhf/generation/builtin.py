"""The built-in sampler. A start-up check picks the fastest decode loop that gives the model's own log-probs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_rlhf._patches.torch import temporary_copies
from lit_rlhf._patches.transformers import quietly
from lit_rlhf.core.images import Placed
from lit_rlhf.distributed.hardware import total_bytes
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import is_sharded, replicate
from lit_rlhf.generation.cache import DEFAULT_CACHE_TOKENS, cache_tokens_for, rows_for
from lit_rlhf.generation.checks import arithmetic_mismatch, logprob_mismatch, sample_with_replies
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.fallback import LOOPS, Loop, run_loop
from lit_rlhf.generation.graphs import graph_backend_for
from lit_rlhf.generation.scheduler import MAX_ROWS, MakeScheduler, Scheduler
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.kernels import ops
from lit_rlhf.models import varlen
from lit_rlhf.models.attention import fast_view
from lit_rlhf.models.checks import check_despite_router_ties, in_each_precision
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.experts import casting_class
from lit_rlhf.models.layers import Linear16Bit, like_activations
from lit_rlhf.models.lora import mergeable_layers
from lit_rlhf.models.packing import WITHOUT_CUDNN
from lit_rlhf.models.parts import contains_recurrent_layers, has_adapter, stacked_experts
from lit_rlhf.models.routing import Routers
from lit_rlhf.types import Episode, Request, Sampling, Tokenizer

# Weights with a merged adapter may take this share of the device's total memory. The limit ignores how much is free,
# because merging changes the rounding, and the samples must not depend on what else is running.
MOST_MERGED = 0.25
MOST_CAST = 0.5  # This is the same limit for the fp32 copies of frozen 16-bit weights, in a run without autocast.
_MAX_KERNEL_ROWS = 128  # With more rows, torch's matmul is as fast as our CPU kernel.
_LARGE_BIAS = 2
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # The mantissa bits that a cast from fp32 drops.


@dataclass(frozen=True)
class PolicyView:
    """The policy, as a sampler receives it.

    Attributes:
        model: The model with the current weights, in eval mode. It is unsharded unless `lockstep` is on. It is None
            for a sampler that gets its weights through `update_weights`.
        tokenizer: The policy's tokenizer.
        stop_ids: The tokens that end a turn.
        encode: The image encoder, which the built-in sampler uses.
        routers: The layers whose choices of experts the learner would replay. It is None if it would replay none.
    """

    model: nn.Module
    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    encode: Encode | None = None
    routers: Routers | None = None


class LocalSampler:
    """Samples with the policy's own weights, in this process.

    Attributes:
        loop: The fallback loop in use. It is None if the engine is used.
        triton: Whether the engine uses our Triton kernels to attend and to draw tokens.
        uses_graphs: Whether the engine may run decode steps as CUDA graphs, or on a CPU as traced steps.
        host_cache_tokens: The size of the KV cache on a CPU, unless `cache_tokens` is set. The memory plan lowers it.
        prefill_bytes: What a GPU's KV cache leaves free for reading the longest sequence. The memory plan sets it.
    """

    def __init__(
        self, cache_tokens: int | None, on_forward: Callable[[int, int], None] = lambda finished, total: None
    ) -> None:
        self.cache_tokens = cache_tokens
        self.on_forward = on_forward
        self.host_cache_tokens = DEFAULT_CACHE_TOKENS
        self.prefill_bytes = 0.0
        self.loop: Loop | None = LOOPS[-1]
        self.triton = False
        self.uses_graphs = False
        # The start-up check measures the KV cache of one token, and the recurrent states of one sequence.
        self._bytes_per_token = 0
        self._bytes_per_state = 0

    @property
    def path(self) -> str:
        """A short description of the decode loop in use, with its kernels and CUDA graphs."""
        if self.loop is not None:
            return "fallback"
        extras = []
        if self.triton:
            extras.append("Triton")
        if self.uses_graphs:
            extras.append("graphs")
        if not extras:
            return "fast"
        return "fast with " + " and ".join(extras)

    def sample(self, policy: PolicyView, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        """Return one episode for each seed, in the order of the requests."""
        return self._sample(policy.model, requests, self.sequences(policy, sampling))

    def sequences(self, policy: PolicyView, sampling: Sampling) -> Sequences:
        """Return what keeps the sequences of one call to the engine or the fallback."""
        return Sequences(sampling, policy.tokenizer, policy.stop_ids, self.on_forward, policy.encode, policy.routers)

    def idle_forward(self, policy: PolicyView, token: int) -> None:
        """Run one forward pass through the same modules as a real step, and discard its result."""
        request = Request(prompt_ids=[token], seeds=[0])
        self._sample(policy.model, [request], Sequences(Sampling(max_new_tokens=1)))

    def _sample(self, model: nn.Module, requests: Sequence[Request], sequences: Sequences) -> list[Episode]:
        if self.loop is None:
            with self.engine(model, sequences) as engine:
                engine.finish(requests)
        else:
            queued = []
            for request in requests:
                queued += sequences.start(request)
            with WITHOUT_CUDNN:
                run_loop(model, sequences, queued, self.loop, cache_tokens=self.cache_tokens or self.host_cache_tokens)
        return sequences.episodes()

    @contextmanager
    def engine(
        self,
        model: nn.Module,
        sequences: Sequences,
        *,
        batch_invariant: bool = False,
        make_scheduler: MakeScheduler = Scheduler,
    ) -> Iterator[Engine]:
        """Yield an engine on the model's current weights, which must not change meanwhile. `loop` must be None."""
        with temporary_copies():
            engine = self._new_engine(model, sequences, batch_invariant, make_scheduler)
            # ZeRO-3 keeps the weights that it gathers, so they must not become inference tensors.
            with nullcontext() if is_sharded(model) else torch.inference_mode():
                yield engine

        self._bytes_per_token = engine.cache.bytes_per_token or self._bytes_per_token
        self._bytes_per_state = engine.states.bytes_per_sequence or self._bytes_per_state
        if engine.graphed_step.failure:
            self._disable_graphs(engine.graphed_step.failure)

    def _new_engine(
        self, model: nn.Module, sequences: Sequences, batch_invariant: bool, make_scheduler: MakeScheduler
    ) -> Engine:
        sharded = is_sharded(model)
        model = fast_view(model) if sharded else for_decoding(model, batch_invariant=batch_invariant)
        assert isinstance(model, PreTrainedModel)
        graphs = None
        if self.uses_graphs and not sharded:
            graphs = graph_backend_for(model)
        device = next(model.parameters()).device
        rows = rows_for(device, self._bytes_per_state, MAX_ROWS)
        tokens = self._cache_size(device, rows, model.config.get_text_config().vocab_size)
        return Engine(
            model,
            sequences,
            cache_tokens=tokens,
            max_rows=rows,
            graphs=graphs,
            triton=self.triton,
            make_scheduler=make_scheduler,
        )

    def _cache_size(self, device: torch.device, rows: int, vocabulary: int) -> int:
        """Return the number of tokens that the engine's KV cache may hold."""
        if self.cache_tokens:
            return self.cache_tokens
        if device.type == "cpu" and self._bytes_per_token:
            return self.host_cache_tokens
        logits = MAX_ROWS * vocabulary
        state_bytes = rows * self._bytes_per_state
        return cache_tokens_for(
            device,
            self._bytes_per_token,
            logits,
            triton=self.triton,
            state_bytes=state_bytes,
            prefill_bytes=self.prefill_bytes,
        )

    def _disable_graphs(self, reason: str) -> None:
        self.uses_graphs = False
        rank_zero_info(f"Sampling runs without CUDA graphs or traced steps, which is slower: {reason}.")

    def choose_loop(
        self,
        model: nn.Module,
        prompts: list[list[int]],
        ranks: Ranks,
        *,
        try_engine: bool,
        images: Placed = (),
        encode: Encode | None = None,
    ) -> None:
        """Run the start-up check, and keep the fastest loop that passes it on every rank.

        Call this in the run's precision. Any `images` belong to the last prompt.
        """
        requests = [Request(prompt_ids=ids, seeds=[2 * index, 2 * index + 1]) for index, ids in enumerate(prompts)]
        requests[-1] = replace(requests[-1], images=images)
        check = partial(self._mismatch, requests, encode)

        def check_in_each_precision(checked: nn.Module) -> str | None:
            return in_each_precision(partial(check, checked), torch.device(ranks.device))

        self.triton = False
        self.uses_graphs = False
        with quietly():
            for loop in _candidate_loops(model, try_engine=try_engine):
                self.loop = loop
                reason = check_despite_router_ties(check_in_each_precision, model, ranks)
                if reason is None:
                    if loop is None:
                        self._choose_kernels_and_graphs(model, check, ranks)
                    return
                if loop is None:
                    rank_zero_info(f"Sampling uses the fallback, which is slower: {reason}.")
        self.loop = LOOPS[-1]

    def _choose_kernels_and_graphs(
        self, model: nn.Module, check: Callable[[nn.Module], str | None], ranks: Ranks
    ) -> None:
        """Switch on the Triton kernels and then the CUDA graphs, and keep each only if the check still passes."""
        # With sharded weights, a rank that failed in a kernel would leave the others waiting in a collective.
        is_unsharded = not is_sharded(model)

        self.triton = is_unsharded and next(model.parameters()).is_cuda
        if self.triton:
            reason = check_despite_router_ties(check, model, ranks)
            if reason:
                self.triton = False
                rank_zero_info(f"Sampling runs without its Triton kernels, which is slower: {reason}.")

        supports_graphs = is_unsharded and graph_backend_for(model) is not None
        self.uses_graphs = all(ranks.gather(supports_graphs))
        if self.uses_graphs:
            reason = check_despite_router_ties(check, model, ranks)
            if reason:
                self._disable_graphs(reason)

    def _mismatch(self, requests: list[Request], encode: Encode | None, model: nn.Module) -> str | None:
        """Return why the current settings do not give the model's own log-probs, or None if they do."""
        sequences = Sequences(Sampling(max_new_tokens=4), encode=encode)
        if self.loop is not None:
            episodes = self._sample(model, requests, sequences)
            return logprob_mismatch(model, requests, episodes, encode)

        arithmetic_reason = None
        with self.engine(model, sequences) as engine:
            engine.finish(requests)
            if not self.uses_graphs:
                arithmetic_reason = arithmetic_mismatch(engine)
        episodes = sequences.episodes()

        # Check several turns too where they run other code: a recurrent layer's own, which decides whether it resumes
        # from a state, or the variable-length kernel. Triton and graphs do not change how that kernel reads a reply.
        checks_varlen = engine.device in varlen.VERIFIED_DEVICES and not (self.triton or self.uses_graphs)
        if contains_recurrent_layers(model) or checks_varlen:
            every_token = frozenset(range(engine.vocabulary))
            sequences = Sequences(Sampling(max_new_tokens=7), stop_ids=every_token, encode=encode)
            with self.engine(model, sequences) as engine:
                sample_with_replies(engine, requests, reply=requests[0].prompt_ids[:2])
            requests = requests + requests
            episodes += sequences.episodes()
        return logprob_mismatch(model, requests, episodes, encode) or arithmetic_reason


def _candidate_loops(model: nn.Module, *, try_engine: bool) -> list[Loop | None]:
    """Return the loops that need the start-up check, fastest first. None stands for the engine."""
    if not isinstance(model, PreTrainedModel):
        return []
    if try_engine:
        return [None, *LOOPS[:-1]]
    return list(LOOPS[:-1])


@torch.no_grad()
def for_decoding(model: nn.Module, *, batch_invariant: bool = False) -> nn.Module:
    """Return a replica of the model whose weights are prepared once for many decode steps.

    Otherwise autocast would cast every weight again for each token, and a CPU would rearrange it for each matmul.
    `batch_invariant` uses the CPU kernel for any number of rows, because it rounds a row the same in every batch.
    """
    replica = replicate(model)
    device = next(replica.parameters()).device
    autocast_dtype = None
    if torch.is_autocast_enabled(device.type):
        autocast_dtype = torch.get_autocast_dtype(device.type)

    with torch.autocast(device.type, enabled=False):
        if has_adapter(replica):
            _merge_adapter(replica, device, autocast_dtype)
    if autocast_dtype is not None:
        _cast_for_autocast(replica, autocast_dtype)
    else:
        _cast_16_bit_layers(replica, device)
        _use_linear_kernel(replica, math.inf if batch_invariant else _MAX_KERNEL_ROWS)
    return fast_view(replica)


def _cast_for_autocast(replica: nn.Module, dtype: torch.dtype) -> None:
    """Cast the experts and the linear layers to 16 bits, as autocast would in each step."""
    for experts in stacked_experts(replica):
        experts.__class__ = casting_class(experts)
        _cast(experts, dtype)
    for layer in replica.modules():
        if _is_plain_linear(layer):
            _cast(layer, dtype)


def _cast_16_bit_layers(replica: nn.Module, device: torch.device) -> None:
    """Cast the layers that would cast their 16-bit weight in each step. If they do not all fit, cast only the head."""
    dtype = like_activations(replica).dtype
    layers = [layer for layer in replica.modules() if isinstance(layer, Linear16Bit)]
    cast_bytes = sum(layer.weight.numel() for layer in layers) * dtype.itemsize
    if layers and cast_bytes > MOST_CAST * total_bytes(device):
        head = replica.get_output_embeddings()  # type: ignore[operator]
        layers = [layer for layer in layers if layer is head]
    for layer in layers:
        _cast(layer, dtype)


def _cast(layer: nn.Module, dtype: torch.dtype) -> None:
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if parameter.is_floating_point():
            setattr(layer, name, nn.Parameter(parameter.to(dtype), requires_grad=False))


def _is_plain_linear(layer: nn.Module) -> bool:
    """Return whether this is a linear layer, and not another library's subclass, such as a quantised layer."""
    return type(layer) in (nn.Linear, Conv1D) or isinstance(layer, Linear16Bit)


def _use_linear_kernel(replica: nn.Module, max_rows: float) -> None:
    """Run each linear layer that suits our CPU kernel through it, for inputs of up to `max_rows` rows."""
    for layer in replica.modules():
        if not _is_plain_linear(layer):
            continue
        weight: Any = layer.weight
        bias: Any = layer.bias
        if ops.available(weight) and min(weight.shape) >= ops.FEWEST_OUTPUTS:
            outputs_by_inputs = ops.transpose(weight) if type(layer) is Conv1D else weight.contiguous()
            layer.forward = partial(_linear, outputs_by_inputs, bias, max_rows)


def _linear(weight: Tensor, bias: Tensor | None, max_rows: float, inputs: Tensor) -> Tensor:
    if inputs.numel() <= max_rows * weight.shape[1]:
        return ops.linear(inputs, weight, bias)
    return ops.large_linear(inputs, weight, bias)


def _merge_adapter(replica: nn.Module, device: torch.device, autocast_dtype: torch.dtype | None) -> None:
    """Merge the LoRA adapter into copies of the base weights, if they fit. An adapter triples a layer's matmuls."""
    activation_dtype = like_activations(replica).dtype
    layers = []
    for layer, adapter in mergeable_layers(replica):
        base = layer.get_base_layer()
        if autocast_dtype is not None:
            dtype = autocast_dtype
        elif isinstance(base, Linear16Bit):
            dtype = activation_dtype
        else:
            dtype = base.weight.dtype
        if _is_plain_linear(base) and _merges_accurately(base, dtype):
            layers.append((layer, base, adapter, dtype))

    needed_bytes = sum(base.weight.numel() * dtype.itemsize for _, base, adapter, dtype in layers if adapter)
    if not layers or needed_bytes > MOST_MERGED * total_bytes(device):
        return
    for layer, base, adapter, dtype in layers:
        if adapter:
            learner_weight = base.weight.to(dtype)
            merged = _rounded_without_bias(layer.get_delta_weight(adapter).float().add(learner_weight), dtype)
            base.weight = nn.Parameter(merged, requires_grad=False)
        layer.forward = base.__call__


def _merges_accurately(base: nn.Module, dtype: torch.dtype) -> bool:
    """Return whether a merged layer would still round closely enough to the learner.

    A large bias, as on Qwen2's queries and keys, leaves few of 16 bits for the rest of the output. The sampler must
    then round exactly as the learner does: once before the adapter's output is added, and once after.
    """
    bias = base.bias
    if dtype not in _DROPPED_BITS or not isinstance(bias, Tensor):
        return True
    return bool(bias.abs().max() <= _LARGE_BIAS)


def _rounded_without_bias(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast an fp32 matrix to `dtype` with stochastic rounding, from a fixed seed.

    The nearest 16-bit float to a weight plus a small update is the weight itself, so the sampler would lag behind the
    learner. A fixed dither rounds up as often as the update calls for, and leaves a weight without an update as it is.
    """
    if dtype not in _DROPPED_BITS:
        return matrix.to(dtype)
    step = 1 << _DROPPED_BITS[dtype]
    generator = torch.Generator().manual_seed(0)
    dither = torch.randint(step, (sum(matrix.shape),), generator=generator, dtype=torch.int32).to(matrix.device)
    row_dither = dither[: len(matrix), None]
    column_dither = dither[len(matrix) :]
    bits = (row_dither ^ column_dither).add_(matrix.view(torch.int32))
    return bits.bitwise_and_(-step).view(torch.float32).to(dtype)
