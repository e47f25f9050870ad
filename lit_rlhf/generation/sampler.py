"""The built-in sampler: it picks the fastest loop that gives the model's own log-probs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from transformers import PreTrainedModel

from lit_rlhf.experience import Experience
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.general import LOOPS, Loop, run_loop
from lit_rlhf.generation.recorders import recorder_for
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.generation.weights import for_decoding
from lit_rlhf.models.attention import fast_view
from lit_rlhf.models.loading import quietly
from lit_rlhf.models.network import sampling_model as sampling_model
from lit_rlhf.models.padded import logits_and_hidden, pad
from lit_rlhf.models.proof import mismatch, verdict
from lit_rlhf.strategies.ranks import Ranks
from lit_rlhf.strategies.sharding import is_sharded
from lit_rlhf.types import Episode, Request, Sampling, Tokenizer


@dataclass(frozen=True)
class PolicyView:
    """What a sampler is given."""

    model: nn.Module  # in eval mode, with the current weights; whole unless sampling runs in lockstep
    tokenizer: Tokenizer
    stop_ids: frozenset[int]


class LocalSampler:
    """Samples with the policy's own weights, in this process.

    Attributes:
        loop: The general loop in use; None for the engine.
        replays: Whether the engine may record its steps and replay them.
    """

    def __init__(
        self, cache_tokens: int, on_forward: Callable[[int, int], None] = lambda finished, total: None
    ) -> None:
        self.cache_tokens, self.on_forward = cache_tokens, on_forward
        self.loop: Loop | None = LOOPS[-1]
        self.replays = False

    @property
    def path(self) -> str:
        return "general" if self.loop else "fast with replay" if self.replays else "fast"

    def sample(self, policy: PolicyView, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        sequences = Sequences(sampling, policy.tokenizer, policy.stop_ids, self.on_forward)
        return self._sample(policy.model, requests, sequences)

    def idle_forward(self, policy: PolicyView, token: int) -> None:
        """One pass through the same modules as a real step."""
        self._sample(policy.model, [Request(prompt_ids=[token], seeds=[0])], Sequences(Sampling(max_new_tokens=1)))

    def _sample(self, model: nn.Module, requests: Sequence[Request], sequences: Sequences) -> list[Episode]:
        if self.loop is not None:
            queued = [sequence for request in requests for sequence in sequences.start(request)]
            run_loop(model, sequences, queued, self.loop, cache_tokens=self.cache_tokens)
        else:
            with self.engine(model, sequences) as engine:
                for request in requests:
                    engine.add(request)
                while engine.ready:
                    for sequence in engine.step():
                        engine.release(sequence)
        return sequences.episodes()

    @contextmanager
    def engine(self, model: nn.Module, sequences: Sequences) -> Iterator[Engine]:
        """An engine on the model's current weights, for as long as they stay the same. Needs `loop` to be None."""
        sharded = is_sharded(model)  # ZeRO-3 keeps what it gathers, so that needs ordinary tensors
        model = fast_view(model) if sharded else for_decoding(model)
        assert isinstance(model, PreTrainedModel)
        recorder = recorder_for(model) if self.replays and not sharded else None
        engine = Engine(model, sequences, cache_tokens=self.cache_tokens, recorder=recorder)
        with nullcontext() if sharded else torch.inference_mode():
            yield engine
        if engine.replayed.failure:
            self._stop_recording(engine.replayed.failure)

    def _stop_recording(self, reason: str) -> None:
        self.replays = False
        rank_zero_info(f"Sampling does not replay its steps, which is slower: {reason}.")

    def choose_loop(self, model: nn.Module, prompts: list[list[int]], ranks: Ranks, *, try_engine: bool) -> None:
        def attempt(loop: Loop | None) -> str | None:
            self.loop = loop
            requests = [
                Request(prompt_ids=prompt, seeds=[2 * index, 2 * index + 1]) for index, prompt in enumerate(prompts)
            ]
            episodes = self._sample(model, requests, Sequences(Sampling(max_new_tokens=4)))
            device = next(model.parameters()).device
            drawn = Experience.from_ids([p for p in prompts for _ in range(2)], [[e.ids] for e in episodes]).to(device)
            logprobs = logits_and_hidden(model, pad(drawn, device))[0].log_softmax(-1)
            expected = logprobs.gather(1, drawn.ids[:, None])[:, 0].cpu()
            found = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs or ()])
            return mismatch(found, expected, model, spread=float(logprobs.clamp(min=-100).std()))

        candidates: list[Loop | None] = (
            [*[None] * try_engine, *LOOPS[:-1]] if isinstance(model, PreTrainedModel) else []
        )
        self.replays = False
        with quietly(), torch.autocast(torch.device(ranks.device).type, enabled=False):
            for loop in candidates:
                reason = verdict(partial(attempt, loop), ranks)
                if reason is None and loop is None:
                    self.replays = all(ranks.gather(not is_sharded(model) and recorder_for(model) is not None))
                    if self.replays and (objection := verdict(partial(attempt, None), ranks)):
                        self._stop_recording(objection)
                if reason is None:
                    return
                if loop is None:
                    rank_zero_info(f"Sampling takes the general path, which is slower: {reason}.")
        self.loop = LOOPS[-1]
