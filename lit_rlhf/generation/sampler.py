"""The built-in sampler: it picks the fastest loop that gives the model's own log-probs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from transformers import PreTrainedModel

from lit_rlhf.errors import require
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.general import LOOPS, Loop, run_loop
from lit_rlhf.generation.memory import DEFAULT_CACHE_TOKENS, cache_tokens_for, rows_for
from lit_rlhf.generation.proof import arithmetic_mismatch, converse, logprob_mismatch
from lit_rlhf.generation.recorders import recorder_for
from lit_rlhf.generation.scheduler import MAX_ROWS
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.generation.weights import for_decoding
from lit_rlhf.images import Placed
from lit_rlhf.models.attention import fast_view
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.loading import quietly
from lit_rlhf.models.mixers import has_mixers
from lit_rlhf.models.network import sampling_model as sampling_model
from lit_rlhf.models.proof import in_each_precision, past_ties
from lit_rlhf.strategies.ranks import Ranks
from lit_rlhf.strategies.sharding import is_sharded
from lit_rlhf.types import Episode, Request, Sampler, Sampling, Tokenizer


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
