"""The engine: continuous batching over a KV cache in which a group's sequences share their prompt."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_rlhf.errors import require
from lit_rlhf.experience import Experience
from lit_rlhf.generation.drawing import draw_fused
from lit_rlhf.generation.layouts import Decode, DecodeShape, Extend, Prefill, Row
from lit_rlhf.generation.replay import Recorder, Replayed
from lit_rlhf.generation.scheduler import Scheduler
from lit_rlhf.generation.sequence import Sequence, Sequences
from lit_rlhf.models.attention import run_trunk
from lit_rlhf.models.head import LogitRule
from lit_rlhf.models.packing import Packing
from lit_rlhf.types import Request

_GPU_STEPS_PER_READ = 8  # reading the tokens makes the host wait for the GPU
_MIN_RECORDED_WIDTH = 64  # completion tokens


class Engine:
    """`add` requests, `step` while the engine is `ready`, and `extend` or `release` each sequence that stops."""

    def __init__(
        self,
        model: PreTrainedModel,
        sequences: Sequences,
        *,
        cache_tokens: int,
        steps_per_read: int | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self._model, self._sequences, self._max_new_tokens = model, sequences, sequences.sampling.max_new_tokens
        self._head, self._rule = model.get_output_embeddings(), LogitRule.of(model.config)
        self._device = next(model.parameters()).device
        self._steps_per_read = steps_per_read or (_GPU_STEPS_PER_READ if self._device.type == "cuda" else 1)
        self._forward, self._recorded_width = partial(_decode_forward, model), _MIN_RECORDED_WIDTH
        self.replayed = Replayed(self._forward, recorder)
        self.scheduler = Scheduler(cache_tokens, self._max_new_tokens)
        self._caches = self.scheduler.prompts, self.scheduler.completions

    @property
    def ready(self) -> bool:
        """Whether `step` has work. Queued requests may also be waiting for the slots of paused sequences."""
        return self.scheduler.ready

    def add(self, request: Request) -> list[Sequence]:
        """Queues one sequence per seed."""
        require(request.prompt_ids and request.seeds, "A request needs at least one prompt token and one seed.")
        self.scheduler.add(group := self._sequences.start(request))
        return list(group)

    @torch.no_grad()
    def step(self) -> list[Sequence]:
        """One prefill, or else one decode. Returns the sequences that stopped in it, which are now paused."""
        self.scheduler.free_released()
        if batch := self.scheduler.extended():
            self._prefill_replies(batch)
        elif groups := self.scheduler.admit():
            batch = self._prefill(groups)
        else:
            batch = self.scheduler.running()
            require(batch, "The engine has nothing to run: add a request, or extend or release a paused sequence.")
            self._decode(batch)
        return [sequence for sequence in batch if sequence.status == "paused"]

    def extend(self, sequence: Sequence, ids: list[int]) -> None:
        """Appends tokens that the policy did not choose, such as a tool's reply, and lets the sequence sample on."""
        require(sequence.status == "paused", f"Only a paused sequence can be extended; this one is {sequence.status}.")
        left = f"`max_new_tokens` leaves room for {sequence.room}"
        require(len(ids) < sequence.room, f"A reply of {len(ids)} tokens and one more to sample do not fit: {left}.")
        self._sequences.append_reply(sequence, ids)

    def release(self, sequence: Sequence) -> None:
        """Ends a paused sequence, and frees its part of the KV cache."""
        require(sequence.status == "paused", f"Only a paused sequence can be released; this one is {sequence.status}.")
        sequence.status = "released"

    def _prefill(self, groups: list[list[Sequence]]) -> list[Sequence]:
        prompts = [group[0].prompt for group in groups]
        packing = Packing(Experience.from_ids(prompts, [[[0]]] * len(prompts)), self._device)  # the prompts alone
        layout = Prefill(*self._caches, packing, first_slot=len(self.scheduler.groups) - len(groups))
        self._sequences.before_forward()
        logits = self._logits(run_trunk(self._model, packing.ids, packing.positions, layout)[0, packing.predictors])
        batch = [sequence for group in groups for sequence in group]
        self._sequences.draw_next(batch, logits[[index for index, group in enumerate(groups) for _ in group]])
        return batch

    def _prefill_replies(self, batch: list[Sequence]) -> None:
        lengths = [len(sequence.ids) - sequence.cached for sequence in batch]
        ids = torch.tensor([[token for s in batch for token in s.ids[s.cached :]]], device=self._device)
        self.scheduler.completions.reserve(max(len(sequence.ids) for sequence in batch), self._max_new_tokens)
        layout = Extend(*self._caches, self._rows(batch), lengths, self._device)
        self._sequences.before_forward()
        hidden = run_trunk(self._model, ids, layout.positions, layout)[0, [end - 1 for end in accumulate(lengths)]]
        self._sequences.draw_next(batch, self._logits(hidden))

    def _decode(self, batch: list[Sequence]) -> None:
        steps = min(self._steps_per_read, *(sequence.room for sequence in batch))
        rows, shape, forward = self._plan_decode(batch, steps)
        self.scheduler.completions.reserve(shape.completion_width, self._max_new_tokens)
        layout = Decode(*self._caches, rows, shape, self._device)
        tokens = torch.tensor([sequence.ids[-1] for sequence in batch], device=self._device)
        drawn = []
        for uniforms in self._sequences.next_uniforms(batch, steps, self._device):
            self._sequences.before_forward()
            tokens, logprobs = draw_fused(self._logits(forward(tokens, layout)), uniforms, self._sequences.sampling)
            drawn.append((tokens, logprobs))
            layout.advance(len(batch))
        self._sequences.append(batch, *(torch.stack(steps, 1) for steps in zip(*drawn, strict=True)))

    def _plan_decode(
        self, batch: list[Sequence], steps: int
    ) -> tuple[list[Row], DecodeShape, Callable[[Tensor, Decode], Tensor]]:
        scheduler, (prompts, completions) = self.scheduler, self._caches
        # A new shape costs a recording, so pauses do not change the rows, and the width only doubles.
        padded = self.replayed.padded(completions.slots if scheduler.waiting else len(scheduler.sequences))
        # A padded step writes to paused sequences' slots too: at their next offset, which `extend` will overwrite.
        rows = self._rows(scheduler.sequences if padded else batch)
        prompt_slots, prompt_lengths, offsets, _ = zip(*rows, strict=True)
        width = max(offsets) + steps
        if not padded:
            size = max(Counter(prompt_slots).values())
            return rows, DecodeShape(len(rows), len(scheduler.groups), size, max(prompt_lengths), width), self._forward
        while self._recorded_width < width:
            self._recorded_width *= 2
        padded, width = min(padded, completions.slots), min(self._recorded_width, self._max_new_tokens)
        shape = DecodeShape(padded, min(padded, prompts.slots), scheduler.group_size, prompts.width, width)
        return rows, shape, self.replayed

    def _rows(self, batch: list[Sequence]) -> list[Row]:
        prompt_slots = {sequence: slot for slot, group in enumerate(self.scheduler.groups) for sequence in group}
        slots = {sequence: slot for slot, sequence in enumerate(self.scheduler.sequences)}
        return [Row(prompt_slots[s], len(s.prompt), s.cached, slots[s]) for s in batch]

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._rule.apply_(self._head(hidden).float())


def _decode_forward(model: nn.Module, tokens: Tensor, layout: Decode) -> Tensor:
    return run_trunk(model, tokens[:, None], layout.begin(), layout)[:, 0]
