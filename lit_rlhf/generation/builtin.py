"""The built-in sampler: it picks the fastest loop that gives the model's own log-probs."""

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

from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed
from lit_rlhf.distributed.hardware import total_bytes
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.sharding import is_sharded, replicate
from lit_rlhf.generation.cache import DEFAULT_CACHE_TOKENS, cache_tokens_for, rows_for
from lit_rlhf.generation.checks import arithmetic_mismatch, converse, logprob_mismatch
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.fallback import LOOPS, Loop, run_loop
from lit_rlhf.generation.graphs import recorder_for
from lit_rlhf.generation.scheduler import MAX_ROWS
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.kernels import ops
from lit_rlhf.models.attention import fast_view
from lit_rlhf.models.checks import in_each_precision, past_ties
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.experts import casting_class
from lit_rlhf.models.layers import NarrowLinear, like_activations
from lit_rlhf.models.loading import quietly
from lit_rlhf.models.lora import mergeable_layers
from lit_rlhf.models.network import sampling_model as sampling_model
from lit_rlhf.models.parts import has_mixers, stacked_experts
from lit_rlhf.types import Episode, Request, Sampler, Sampling, Tokenizer

_MOST_ROWS = 128  # with more, torch's matmul is as fast as the kernel
MOST_MERGED = 0.25  # of the device's memory. Not of what is free: the samples' rounding must not depend on that
_LARGE_BIAS = 2
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of an fp32


@torch.no_grad()
def for_decoding(model: nn.Module, *, batch_invariant: bool = False) -> nn.Module:
    """Autocast would cast every weight again for each token, and a CPU would rearrange it for each matmul.

    `batch_invariant` uses the CPU kernel for any number of rows, because it rounds a row the same in every batch.
    """
    replica = replicate(model)
    device = next(replica.parameters()).device
    narrow = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    with torch.autocast(device.type, enabled=False):
        _merge_adapter(replica, device, narrow)
    for experts in stacked_experts(replica) if narrow else ():
        experts.__class__ = casting_class(experts)
        _cast(experts, narrow)
    if not narrow and isinstance(head := replica.get_output_embeddings(), NarrowLinear):  # type: ignore[operator]
        _cast(head, like_activations(replica).dtype)
    for layer in replica.modules():
        if not _is_plain(layer):
            continue
        weight: Any = layer.weight
        bias: Any = layer.bias
        if narrow:
            _cast(layer, narrow)
        elif ops.available(weight) and min(weight.shape) >= ops.FEWEST_OUTPUTS:
            by_output = ops.transpose(weight) if type(layer) is Conv1D else weight.contiguous()
            layer.forward = partial(_linear, by_output, bias, math.inf if batch_invariant else _MOST_ROWS)
    return fast_view(replica)


def _cast(layer: nn.Module, dtype: torch.dtype | None) -> None:
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if parameter.is_floating_point():
            setattr(layer, name, nn.Parameter(parameter.to(dtype), requires_grad=False))


def _is_plain(layer: nn.Module) -> bool:
    """Not a subclass of someone else's, such as a quantised layer."""
    return type(layer) in (nn.Linear, Conv1D) or isinstance(layer, NarrowLinear)


def _merge_adapter(replica: nn.Module, device: torch.device, narrow: torch.dtype | None) -> None:
    """Into copies of the base's weights, if there is room for those. An adapter triples a layer's matmuls."""
    activations = like_activations(replica).dtype
    layers = []
    for layer, adapter in mergeable_layers(replica):
        base = layer.get_base_layer()
        dtype = narrow or (activations if isinstance(base, NarrowLinear) else base.weight.dtype)
        if _is_plain(base) and _merges_well(base, dtype):
            layers.append((layer, base, adapter, dtype))
    needed = sum(base.weight.numel() * dtype.itemsize for _, base, adapter, dtype in layers if adapter)
    if not layers or needed > MOST_MERGED * total_bytes(device):
        return
    for layer, base, adapter, dtype in layers:
        if adapter:
            seen = base.weight.to(dtype)  # by the learner
            merged = _rounded_without_bias(layer.get_delta_weight(adapter).float().add(seen), dtype)
            base.weight = nn.Parameter(merged, requires_grad=False)
        layer.forward = base.__call__


def _merges_well(base: nn.Module, dtype: torch.dtype) -> bool:
    """A large bias, as on Qwen2's queries and keys, leaves few of 16 bits for the rest of the output.

    The sampler must then round as the learner does: before the adapter's part is added, and again after.
    """
    bias = base.bias
    return dtype not in _DROPPED_BITS or not isinstance(bias, Tensor) or bool(bias.abs().max() <= _LARGE_BIAS)


def _rounded_without_bias(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest 16-bit float to a weight plus a small update is the weight, so the sampler would lag the learner.

    A fixed dither rounds up as often as the update calls for, and leaves a weight without an update as it is.
    """
    if dtype not in _DROPPED_BITS:
        return matrix.to(dtype)
    size, generator = 1 << _DROPPED_BITS[dtype], torch.Generator().manual_seed(0)
    dither = torch.randint(size, (sum(matrix.shape),), generator=generator, dtype=torch.int32).to(matrix.device)
    bits = (dither[: len(matrix), None] ^ dither[len(matrix) :]).add_(matrix.view(torch.int32))
    return bits.bitwise_and_(-size).view(torch.float32).to(dtype)


def _linear(weight: Tensor, bias: Tensor | None, most_rows: float, inputs: Tensor) -> Tensor:
    few = inputs.numel() <= most_rows * weight.shape[1]
    return ops.linear(inputs, weight, bias) if few else ops.large_linear(inputs, weight, bias)


@dataclass(frozen=True)
class PolicyView:
    """What a sampler is given."""

    model: nn.Module  # in eval mode, with the current weights; whole unless in lockstep; None after `update_weights`
    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    encode: Encode | None = None  # of images, for the built-in sampler


class LocalSampler:
    """Samples with the policy's own weights, in this process.

    Attributes:
        loop: The general loop in use; None for the engine.
        triton: Whether the engine attends and draws with our Triton kernels.
        replays: Whether the engine may record its steps and replay them.
        host_cache_tokens: The size of the KV cache on a CPU, unless `cache_tokens` is set. The memory plan lowers it.
    """

    def __init__(
        self, cache_tokens: int | None, on_forward: Callable[[int, int], None] = lambda finished, total: None
    ) -> None:
        self.cache_tokens, self.on_forward = cache_tokens, on_forward
        self.host_cache_tokens = DEFAULT_CACHE_TOKENS
        self.loop: Loop | None = LOOPS[-1]
        self.triton = self.replays = False
        self._bytes_per_token = self._bytes_per_state = 0  # of the KV cache and of a sequence, as the proof found them

    @property
    def path(self) -> str:
        aids = " and ".join(["Triton"] * self.triton + ["replay"] * self.replays)
        return "general" if self.loop else f"fast with {aids}" if aids else "fast"

    def sample(self, policy: PolicyView, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        sequences = Sequences(sampling, policy.tokenizer, policy.stop_ids, self.on_forward, policy.encode)
        return self._sample(policy.model, requests, sequences)

    def idle_forward(self, policy: PolicyView, token: int) -> None:
        """One pass through the same modules as a real step."""
        self._sample(policy.model, [Request(prompt_ids=[token], seeds=[0])], Sequences(Sampling(max_new_tokens=1)))

    def _sample(self, model: nn.Module, requests: Sequence[Request], sequences: Sequences) -> list[Episode]:
        if self.loop is not None:
            queued = [sequence for request in requests for sequence in sequences.start(request)]
            run_loop(model, sequences, queued, self.loop, cache_tokens=self.cache_tokens or self.host_cache_tokens)
        else:
            with self.engine(model, sequences) as engine:
                engine.finish(requests)
        return sequences.episodes()

    @contextmanager
    def engine(self, model: nn.Module, sequences: Sequences, *, batch_invariant: bool = False) -> Iterator[Engine]:
        """An engine on the model's current weights, for as long as they stay the same. Needs `loop` to be None."""
        sharded = is_sharded(model)  # ZeRO-3 keeps what it gathers, so that needs ordinary tensors
        model = fast_view(model) if sharded else for_decoding(model, batch_invariant=batch_invariant)
        assert isinstance(model, PreTrainedModel)
        recorder = recorder_for(model) if self.replays and not sharded else None
        device, logits = next(model.parameters()).device, MAX_ROWS * model.config.get_text_config().vocab_size
        rows = rows_for(device, self._bytes_per_state, MAX_ROWS)
        tokens = self.cache_tokens or cache_tokens_for(
            device, self._bytes_per_token, logits, triton=self.triton, state_bytes=rows * self._bytes_per_state
        )
        if device.type == "cpu" and self._bytes_per_token and not self.cache_tokens:
            tokens = self.host_cache_tokens
        engine = Engine(model, sequences, cache_tokens=tokens, max_rows=rows, recorder=recorder, triton=self.triton)
        with nullcontext() if sharded else torch.inference_mode():
            yield engine
        self._bytes_per_token = engine.cache.bytes_per_token or self._bytes_per_token
        self._bytes_per_state = engine.states.bytes_per_sequence or self._bytes_per_state
        if engine.replayed.failure:
            self._stop_recording(engine.replayed.failure)

    def _stop_recording(self, reason: str) -> None:
        self.replays = False
        rank_zero_info(f"Sampling does not replay its steps, which is slower: {reason}.")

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
        """Call it in the run's precision. Any `images` are those of the last prompt."""
        requests = [Request(prompt_ids=prompt, seeds=[2 * at, 2 * at + 1]) for at, prompt in enumerate(prompts)]
        requests[-1] = replace(requests[-1], images=images)
        candidates: list[Loop | None] = (
            [*[None] * try_engine, *LOOPS[:-1]] if isinstance(model, PreTrainedModel) else []
        )
        attempt, device = partial(self._attempt, requests, encode), torch.device(ranks.device)
        self.triton = self.replays = False
        with quietly():
            for self.loop in candidates:
                reason = past_ties(lambda tried: in_each_precision(partial(attempt, tried), device), model, ranks)
                if reason is None:
                    return None if self.loop else self._choose_aids(model, attempt, ranks)
                if self.loop is None:
                    rank_zero_info(f"Sampling takes the general path, which is slower: {reason}.")
        self.loop = LOOPS[-1]

    def _choose_aids(self, model: nn.Module, attempt: Callable[[nn.Module], str | None], ranks: Ranks) -> None:
        is_whole = not is_sharded(model)  # a rank that failed in a kernel would leave the others in a collective
        self.triton = is_whole and next(model.parameters()).is_cuda
        if self.triton and (objection := past_ties(attempt, model, ranks)):
            self.triton = False
            rank_zero_info(f"Sampling runs without its Triton kernels, which is slower: {objection}.")
        self.replays = all(ranks.gather(is_whole and recorder_for(model) is not None))
        if self.replays and (objection := past_ties(attempt, model, ranks)):
            self._stop_recording(objection)

    def _attempt(self, requests: list[Request], encode: Encode | None, model: nn.Module) -> str | None:
        """Why the present settings do not give the model's own log-probs, if they do not."""
        sequences = Sequences(Sampling(max_new_tokens=4), encode=encode)
        if self.loop:
            self._sample(model, requests, sequences)
            return logprob_mismatch(model, requests, sequences.episodes(), encode)
        with self.engine(model, sequences) as engine:
            engine.finish(requests)
            reason = None if self.replays else arithmetic_mismatch(engine)
        episodes = sequences.episodes()
        if has_mixers(model):  # whether they take up a state again is up to their own code
            every_token = frozenset(range(engine.vocabulary))
            sequences = Sequences(Sampling(max_new_tokens=7), None, every_token, encode=encode)
            with self.engine(model, sequences) as engine:
                converse(engine, requests, reply=requests[0].prompt_ids[:2])
            requests, episodes = 2 * requests, episodes + sequences.episodes()
        return logprob_mismatch(model, requests, episodes, encode) or reason


def checked_sample(sampler: Sampler, policy: PolicyView, requests: list[Request], sampling: Sampling) -> list[Episode]:
    """Any sampler's episodes, or an error that says what is wrong with them."""
    episodes = list(sampler.sample(policy, requests, sampling))
    name, wanted = f"`sampler` ({type(sampler).__name__})", sum(len(request.seeds) for request in requests)
    require(len(episodes) == wanted, f"{name} returned {len(episodes)} episodes for {wanted} seeds.")
    for episode in episodes:
        require(isinstance(episode, Episode), f"{name} must return `Episode`s, not {type(episode).__name__}.")
        require(len(episode.ids), f"{name} returned an empty episode; one that stops at once holds its stop token.")
        for setting, values in (("logprobs", episode.logprobs), ("chosen", episode.chosen)):
            require(values is None or len(values) == len(episode.ids), f"{name} must give `{setting}` for each token.")
    return episodes
